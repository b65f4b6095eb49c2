//! A table's rows, now or at a bound.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::Result as DataFusionResult;
use datafusion::logical_expr::{Expr, LogicalPlan, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;

use super::bounded_scan::scan_bounded;
use super::changes::pushdown_of;
use super::named_scan::named_scan;
use super::origin::{Origin, projection_in};
use crate::catalog::TableSource;
use crate::model::{Bound, ChangesOptions, Error, Policy, Result, arrow_schema};
use crate::request::{BoundFeed, Bounds, Conjunct, Rule, Window};
use crate::sql::access::{TableRequest, hook_of, resolved};
use crate::sql::marks::Mark;
use crate::table::LoadedTable;

/// The rows of an Iceberg table, as a table. The change functions take the name that it is
/// registered under.
///
/// Its columns are fixed when it is made, and each query sees the latest commit.
///
/// ```
/// # use std::sync::Arc;
/// # use datafusion::prelude::SessionContext;
/// use datafusion_iceberg_changes::{TableRowsProvider, TableSource};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let ctx = SessionContext::new();
/// let table = TableSource::path("tests/fixtures/tables/copy_on_write/table");
/// let rows = TableRowsProvider::try_new(&ctx.state(), table).await?;
/// assert!(ctx.read_table(Arc::new(rows))?.count().await? > 0);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct TableRowsProvider {
    /// Its rows are the inserts of one step from the empty table.
    pub(crate) feed: Arc<BoundFeed>,
    pub(crate) origin: Origin,
    /// Whether its partitions may run on different machines.
    pub(crate) is_distributed: bool,
    mark: Arc<Mark>,
    /// Whether it stands for a call, which needs a [`named_scan`].
    needs_name: bool,
    /// Whether its bound is that of Spark's `AS OF`.
    must_exist: bool,
}

impl TableRowsProvider {
    /// Loads the table for its columns. It reads no manifest.
    pub async fn try_new(session: &dyn Session, source: impl Into<TableSource>) -> Result<Self> {
        let source = source.into();
        let table = source.load(session).await?;
        let name = resolved(source.name().into(), session);
        let mut rows =
            Self::current(TableRequest::new(name, Some(source.clone())), source, &table, None)?;
        rows.origin.needs_grant = hook_of(session).is_some();
        Ok(rows)
    }

    /// Where its table is.
    pub fn source(&self) -> &TableSource {
        &self.feed.source
    }

    /// The id of the Iceberg schema that its columns are from.
    pub fn schema_id(&self) -> i32 {
        self.feed.schema_id()
    }

    /// `table` is what `source` gave for `request`.
    pub(crate) fn current(
        request: TableRequest,
        source: TableSource,
        table: &LoadedTable,
        policy: Option<Arc<Policy>>,
    ) -> Result<Self> {
        let schema_id = table.current_schema_id();
        let feed = BoundFeed::whole_table(source, table, Bound::Open, schema_id, policy)?;
        Ok(Self::of(feed, Origin::of(request)))
    }

    /// The rows at `bound`, with the columns of a feed to it. Spark's `AS OF` takes no other name
    /// than a ref's, and no time before the first snapshot: it says that a snapshot `must_exist`.
    pub(crate) async fn at(
        request: TableRequest,
        source: TableSource,
        table: &LoadedTable,
        policy: Option<Arc<Policy>>,
        (bound, must_exist): (Bound, bool),
    ) -> Result<Self> {
        let bounds = Bounds { from: Bound::Open, to: bound.clone(), may_rewind: false };
        let window = Window::resolve(table, &bounds, &ChangesOptions::new().with_net(true)).await?;
        if must_exist {
            check_exists(&bound, &window)?;
        }
        let feed = BoundFeed::whole_table(source, table, bound, window.schema_id, policy)?;
        let mark = Mark::of_pinned_table(&arrow_schema(&feed.output.columns));
        Ok(Self { mark, needs_name: true, must_exist, ..Self::of(feed, Origin::of(request)) })
    }

    pub(crate) fn of(feed: BoundFeed, origin: Origin) -> Self {
        Self {
            mark: Mark::of_table(&arrow_schema(&feed.output.columns)),
            feed: Arc::new(feed),
            origin,
            is_distributed: false,
            needs_name: false,
            must_exist: false,
        }
    }
}

fn check_exists(bound: &Bound, window: &Window) -> Result<()> {
    match bound {
        // It stands in for a parameter.
        Bound::Open => Ok(()),
        Bound::Named(name) if window.table.refs().all(|(other, _)| other != name) => {
            Err(Error::invalid(format!(
                "the version {bound} is no snapshot id, branch or tag; table_at() takes any bound"
            )))
        }
        _ if window.to.is_none() => {
            Err(Error::invalid(format!("the table had no snapshot as of {bound}")))
        }
        _ => Ok(()),
    }
}

#[async_trait]
impl TableProvider for TableRowsProvider {
    fn schema(&self) -> SchemaRef {
        self.mark.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn get_logical_plan(&self) -> Option<Cow<'_, LogicalPlan>> {
        let named = self.needs_name.then(|| Self { needs_name: false, ..self.clone() })?;
        let name = format!("rows of {}", self.feed.name);
        named_scan(&name, &self.origin, named, None).ok().map(Cow::Owned)
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> DataFusionResult<Vec<TableProviderFilterPushDown>> {
        // A column that shares its name with a change column is ambiguous to the feed.
        Ok(match self.feed.output.check_names() {
            Ok(()) => filters.iter().copied().map(pushdown_of).collect(),
            Err(_) => vec![TableProviderFilterPushDown::Unsupported; filters.len()],
        })
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        let (opened, feed, filters) = self.origin.open_feed(&self.feed, filters, session).await?;
        if self.must_exist && self.origin.parameters.is_some() {
            check_exists(&feed.bounds.to, &feed.window(&opened.table).await?)?;
        }
        let columns = arrow_schema(&feed.output.columns);
        let projection = projection_in(&columns, &self.mark.schema, projection)?;
        let conjuncts = filters.into_iter().map(|expr| Conjunct { expr, rule: Rule::Plain });
        let query = feed.query(session, Some(&projection), &Vec::from_iter(conjuncts), limit)?;
        let operator = scan_bounded(&feed, query, &opened.table, session, self.is_distributed);
        let operator = operator.await?;
        Ok(opened.finish(operator))
    }
}
