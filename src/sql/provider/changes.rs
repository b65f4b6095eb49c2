//! A feed as a DataFusion table.

use std::borrow::Cow;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::TableReference;
use datafusion::datasource::provider_as_source;
use datafusion::error::Result as DataFusionResult;
use datafusion::logical_expr::{
    Expr, LogicalPlan, TableProviderFilterPushDown, TableScan, TableType,
};
use datafusion::physical_plan::ExecutionPlan;
use foldhash::quality::FixedState;
use itertools::Itertools;

use super::query_tables::{QueryTables, Run};
use crate::catalog::TableSource;
use crate::exec::{PlannedFeed, Replan};
use crate::model::{Bound, ChangesOptions, Error, Output, Result, printable};
use crate::plan::DeltaPlan;
use crate::request::{
    BoundFeed, Bounds, Conjunct, Query, Rule, Window, is_self_contained, unqualified,
};
use crate::sql::live::LiveChangesExec;
use crate::sql::marks::Mark;
use crate::sql::workaround::with_rules;
use crate::table::LoadedTable;

/// The changes of an Iceberg table between two bounds, as a table.
///
/// Its schema is fixed when it is made. Each query loads the source and resolves the bounds
/// again, so an open `to` reaches the latest commit. All scans of one query see one version.
///
/// ```
/// # use std::sync::Arc;
/// # use datafusion::prelude::{SessionContext, col, lit};
/// use datafusion_iceberg_changes::{Bound, ChangesOptions, ChangesTableProvider, TableSource};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let ctx = SessionContext::new();
/// let table = TableSource::path("tests/fixtures/tables/copy_on_write/table");
/// let options = ChangesOptions::new().with_key(["id"]);
/// let feed = ChangesTableProvider::try_new(&ctx.state(), table, "main~1", Bound::Open, options).await?;
///
/// let updates = ctx.read_table(Arc::new(feed))?.filter(col("_change_type").eq(lit("UPDATE_AFTER")))?;
/// assert_eq!(updates.count().await?, 2);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct ChangesTableProvider {
    pub(crate) feed: Arc<BoundFeed>,
    pub(crate) mark: Arc<Mark>,
    /// The `WHERE` conjuncts that the keep-deletes rule moved here.
    pub(crate) moved: Vec<Expr>,
    /// How the filters that DataFusion pushes down treat deletes.
    pub(crate) pushed: Rule,
    /// Whether this is the provider of a scan made by [`Self::named_scan`].
    pub(crate) is_named: bool,
    /// Whether its partitions may run on different machines.
    pub(crate) is_distributed: bool,
    /// Whether the keep-deletes rule ran before its plan was sent here. The filters that are left
    /// above it are then plain SQL.
    pub(crate) was_analyzed_elsewhere: bool,
    /// Those of the query that scans it, once the analyzer has run.
    pub(crate) tables: Option<Arc<QueryTables>>,
    /// How often it looks for new commits, if it follows its table.
    pub(crate) follow: Option<Duration>,
}

/// Marks a session whose physical plans run on several machines:
/// `SessionConfig::new().with_extension(Arc::new(Distributed))`.
///
/// Its feeds split a large group of rewritten files by a hash shuffle, where one process would
/// share the group among its cores.
#[derive(Clone, Copy, Debug)]
pub struct Distributed;

/// The snapshots that a feed's bounds stand for. `None` is the empty table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SnapshotRange {
    /// The snapshot that the feed starts after.
    pub from: Option<i64>,
    /// The snapshot that it ends at, and so the next `from`.
    pub to: Option<i64>,
}

impl ChangesTableProvider {
    /// Loads the table, and checks the bounds and options against it. It reads no manifest.
    pub async fn try_new(
        session: &dyn Session,
        source: impl Into<TableSource>,
        from: impl Into<Bound>,
        to: impl Into<Bound>,
        options: ChangesOptions,
    ) -> Result<Self> {
        let (source, bounds) =
            (source.into(), Bounds { from: from.into(), to: to.into(), may_rewind: false });
        let table = source.load(session).await?;
        Ok(BoundFeed::bind(session, source, &table, bounds, options, None).await?.into())
    }

    /// Makes it an unbounded source in apply order, which waits for commits on the branch `to`, as
    /// [`ChangeFeed::with_follow`](crate::ChangeFeed::with_follow) does. Dropping a query's stream
    /// stops it. Its session must be [registered](crate::register).
    pub fn with_follow(self, poll_interval: Duration) -> Self {
        let mark = Mark::of_feed(&self.feed.schema, true, true);
        Self { follow: Some(poll_interval), mark, ..self }
    }

    /// The id of the Iceberg schema that the output has.
    pub fn schema_id(&self) -> i32 {
        self.feed.schema_id()
    }

    /// What the bounds stand for now. It reads no manifest.
    pub async fn snapshot_range(&self, session: &dyn Session) -> Result<SnapshotRange> {
        let table = self.feed.source.load(session).await?;
        let window = self.feed.window(&table).await?;
        Ok(SnapshotRange { from: window.from, to: window.to })
    }

    /// What a scan without filters would read now. It opens no data file.
    pub async fn plan(&self, session: &dyn Session) -> Result<DeltaPlan> {
        Ok(self.prepare(session, None, &[], None).await?.plan)
    }

    fn query(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        pushed: &[Expr],
        limit: Option<usize>,
    ) -> Result<Query> {
        let moved = self.moved.iter().map(|expr| (expr.clone(), Rule::KeepDeletes));
        let conjuncts = moved.chain(pushed.iter().map(|expr| (expr.clone(), self.pushed)));
        let conjuncts = conjuncts.map(|(expr, rule)| Conjunct { expr, rule }).collect_vec();
        self.feed.query(session, projection, &conjuncts, limit)
    }

    async fn prepare(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        pushed: &[Expr],
        limit: Option<usize>,
    ) -> Result<PlannedFeed> {
        let query = self.query(session, projection, pushed, limit)?;
        let table =
            self.tables.clone().unwrap_or_default().load(&self.feed.source, session).await?;
        let window = self.feed.window(&table).await?;
        let planned =
            PlannedFeed::new(query.clone(), &window, &session.task_ctx(), self.is_distributed)
                .await?;
        // A column that shares its name with a change column is ambiguous to a conjunct.
        if self.is_distributed
            || with_rules(session).is_none()
            || self.output().check_names().is_err()
        {
            return Ok(planned);
        }
        // A bound such as '2 hours ago' would name another snapshot later.
        let bounds = Bounds { from: window.from.into(), to: window.to.into(), may_rewind: true };
        Ok(planned.with_replan(replan(table.clone(), bounds, self.feed.options.clone(), query)))
    }

    /// A scan whose name tells this feed from any other. DataFusion compares scans by name and
    /// not by provider, and would otherwise answer two feeds in one query with the same rows.
    pub(crate) fn named_scan(self, like: Option<&TableScan>) -> DataFusionResult<LogicalPlan> {
        let conjuncts = self.moved.iter().map(|conjunct| format!(" WHERE {conjunct}")).join("");
        // An expression prints without its parentheses, so its text does not identify it.
        let hash = FixedState::default().hash_one(&self.moved);
        let hash = if self.moved.is_empty() { String::new() } else { format!(" #{hash:016x}") };
        let live = if self.follow.is_some() { " followed" } else { "" };
        let name =
            TableReference::bare(printable(&format!("{}{live}{conjuncts}{hash}", self.feed.name)));
        let source = provider_as_source(Arc::new(Self { is_named: true, ..self }));
        let (projection, fetch) =
            like.map_or((None, None), |scan| (scan.projection.clone(), scan.fetch));
        let filters = like
            .into_iter()
            .flat_map(|scan| scan.filters.clone())
            .map(unqualified)
            .try_collect()?;
        TableScan::try_new(name, source, projection, filters, fetch).map(LogicalPlan::TableScan)
    }

    pub(crate) fn output(&self) -> &Output {
        &self.feed.output
    }
}

fn replan(table: LoadedTable, bounds: Bounds, options: ChangesOptions, query: Query) -> Replan {
    Arc::new(move |conjuncts, context| {
        let (table, bounds, options, mut query) =
            (table.clone(), bounds.clone(), options.clone(), query.clone());
        query.filters.conjuncts.extend(conjuncts);
        Box::pin(async move {
            let window = Window::resolve(&table, &bounds, &options).await?;
            Ok(PlannedFeed::new(query, &window, &context, false).await?.into_spec())
        })
    })
}

impl From<BoundFeed> for ChangesTableProvider {
    fn from(feed: BoundFeed) -> Self {
        Self {
            mark: Mark::of_feed(&feed.schema, true, false),
            feed: Arc::new(feed),
            moved: vec![],
            pushed: Rule::KeepDeletes,
            is_named: false,
            is_distributed: false,
            was_analyzed_elsewhere: false,
            tables: None,
            follow: None,
        }
    }
}

#[async_trait]
impl TableProvider for ChangesTableProvider {
    fn schema(&self) -> SchemaRef {
        self.mark.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    fn get_logical_plan(&self) -> Option<Cow<'_, LogicalPlan>> {
        if self.is_named { None } else { self.clone().named_scan(None).ok().map(Cow::Owned) }
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> DataFusionResult<Vec<TableProviderFilterPushDown>> {
        let support = |filter: &&Expr| match is_self_contained(filter) {
            true => TableProviderFilterPushDown::Exact,
            false => TableProviderFilterPushDown::Unsupported,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        if let Some(poll_interval) = self.follow {
            let state = with_rules(session).ok_or_else(|| {
                Error::invalid(
                    "a feed can follow its table only in a session that was given to `register`",
                )
            })?;
            let query = self.query(session, projection, filters, None)?;
            return Ok(Arc::new(LiveChangesExec::new(
                self.feed.clone(),
                query,
                poll_interval,
                state.clone(),
            )?));
        }
        let is_distributed =
            self.is_distributed || session.config().get_extension::<Distributed>().is_some();
        let scan = |tables| async move {
            let scanned = Self { is_distributed, tables: Some(tables), ..self.clone() };
            scanned.prepare(session, projection, filters, limit).await?.into_operator()
        };
        if let Some(tables) = &self.tables {
            return Ok(scan(tables.clone()).await?);
        }
        let run = Run::of(session);
        let operator = scan(run.tables.clone()).await?;
        run.add(&operator);
        Ok(operator)
    }
}
