//! A feed as a DataFusion table.

use std::borrow::Cow;
use std::hash::BuildHasher;
use std::sync::Arc;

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
use futures::stream::BoxStream;
use iceberg::spec::{NestedFieldRef, SchemaRef as IcebergSchema};
use itertools::Itertools;

use super::expressions::{field_path, fields_read, is_self_contained, parse_filter, prepare};
use crate::exec::{Conjunct, Filters, Operators, Ordered, Query, Rule};
use crate::model::{
    Bound, ChangesOptions, Error, Output, Pairing, Result, Shape, arrow_schema, printable, promotes,
};
use crate::plan::{Bounds, DeltaPlan, Window};
use crate::storage::{LoadedTable, TableSource};

/// The changes of an Iceberg table between two bounds, as a table.
///
/// Its schema is fixed when it is made. Each scan loads the source and resolves the bounds
/// again, so an open `to` reaches the latest commit.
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
    pub(crate) feed: Arc<Feed>,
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
}

/// Marks a session whose physical plans run on several machines:
/// `SessionConfig::new().with_extension(Arc::new(Distributed))`.
///
/// Its feeds split a large group of rewritten files by a hash shuffle, where one process would
/// share the group among its cores.
#[derive(Clone, Copy, Debug)]
pub struct Distributed;

/// A request, bound to a schema of its table.
#[derive(Debug)]
pub(crate) struct Feed {
    pub source: TableSource,
    pub bounds: Bounds,
    pub options: ChangesOptions,
    /// The stores and caches of the session that bound it.
    #[cfg(feature = "proto")]
    pub files: crate::storage::Files,
    table_schema: IcebergSchema,
    /// Whether the caller chose `table_schema`, rather than the window.
    is_schema_chosen: bool,
    uuid: Option<String>,
    output: Output,
    schema: SchemaRef,
    watch: Vec<Expr>,
    /// Equal for two feeds only if they have the same rows.
    name: String,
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
        Self::bind(session, source, &table, bounds, options, None)
    }

    /// A feed that goes on from a cursor: `to` may lie before `from`, and the schema may be chosen.
    pub(crate) async fn resumed(
        session: &dyn Session,
        table: LoadedTable,
        from: Bound,
        to: Bound,
        options: ChangesOptions,
        schema_id: Option<i32>,
    ) -> Result<Self> {
        Self::bind(
            session,
            table.clone().into(),
            &table,
            Bounds { from, to, may_rewind: true },
            options,
            schema_id,
        )
    }

    pub(crate) fn bind(
        session: &dyn Session,
        source: TableSource,
        table: &LoadedTable,
        bounds: Bounds,
        options: ChangesOptions,
        schema_id: Option<i32>,
    ) -> Result<Self> {
        let bind = || {
            let window = Window::resolve(table, &bounds, options.net)?;
            let table_schema = table.schema(schema_id.unwrap_or(window.schema_id))?;
            let columns = arrow_schema(table_schema.as_struct().fields());
            let watch = options
                .filter
                .as_ref()
                .map_or(Ok(vec![]), |text| parse_filter(session, text, &columns))?;
            let mut feed = Feed::new(source, table, bounds, options, table_schema)?;
            (feed.watch, feed.is_schema_chosen) = (watch, schema_id.is_some());
            feed.output.check_names()?;
            feed.check(&window)?;
            Ok(feed.into())
        };
        bind().map_err(|error: Error| error.in_table(table.name()))
    }

    /// The current rows of `table`, as inserts that plain SQL filters.
    pub(super) fn whole_table(
        source: TableSource,
        table: &LoadedTable,
        schema_id: i32,
    ) -> Result<Self> {
        let bounds = Bounds { from: Bound::Open, to: Bound::Open, may_rewind: false };
        let schema = table.schema(schema_id)?;
        Ok(Feed::new(source, table, bounds, ChangesOptions::new().with_net(true), schema)?.into())
    }

    /// The id of the Iceberg schema that the output has.
    pub fn schema_id(&self) -> i32 {
        self.feed.table_schema.schema_id()
    }

    /// What a scan without filters would read now. It opens no data file.
    pub async fn plan(&self, session: &dyn Session) -> Result<DeltaPlan> {
        Ok(self.prepare(session, None, &[], None).await?.0)
    }

    /// The whole feed as one stream in apply order, computed on all cores.
    pub(crate) async fn in_apply_order(
        &self,
        session: &dyn Session,
    ) -> Result<(Arc<DeltaPlan>, BoxStream<'static, Result<Ordered>>)> {
        let (plan, operators) = self.prepare(session, None, &[], None).await?;
        let stream = operators.changes.in_apply_order(plan.steps.len(), session.task_ctx())?;
        Ok((Arc::new(plan), stream))
    }

    async fn prepare(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        pushed: &[Expr],
        limit: Option<usize>,
    ) -> Result<(DeltaPlan, Operators)> {
        let feed = &self.feed;
        let table_columns = feed.table_schema.as_struct().fields().to_vec();
        let watch = feed
            .watch
            .iter()
            .map(|expr| prepare(session, expr, &arrow_schema(&table_columns)))
            .try_collect()?;
        let moved = self.moved.iter().map(|expr| (expr, Rule::KeepDeletes));
        let conjuncts = moved.chain(pushed.iter().map(|expr| (expr, self.pushed)));
        let conjuncts = conjuncts.map(|(expr, rule)| {
            prepare(session, expr, &feed.schema).map(|expr| Conjunct { expr, rule })
        });
        let query = Query {
            output: feed.output.clone(),
            table_columns,
            projection: projection
                .cloned()
                .unwrap_or_else(|| (0..feed.schema.fields().len()).collect()),
            limit,
            filters: Filters { watch, conjuncts: conjuncts.try_collect()? },
            props: session.execution_props().clone(),
        };
        let (table, context) = (feed.source.load(session).await?, session.task_ctx());
        let planning = async {
            let window = Window::resolve(&table, &feed.bounds, feed.options.net)?;
            feed.check(&window)?;
            let plan = query.plan(&window, &context).await?;
            let operators = Operators::new(query, &window, &plan, &context, self.is_distributed)?;
            Ok((plan, operators))
        };
        planning.await.map_err(|error: Error| error.in_table(table.name()))
    }

    /// A scan whose name tells this feed from any other. DataFusion compares scans by name and
    /// not by provider, and would otherwise answer two feeds in one query with the same rows.
    pub(super) fn named_scan(self, like: Option<&TableScan>) -> DataFusionResult<LogicalPlan> {
        let conjuncts = self.moved.iter().map(|conjunct| format!(" WHERE {conjunct}")).join("");
        // An expression prints without its parentheses, so its text does not identify it.
        let hash = FixedState::default().hash_one(&self.moved);
        let hash = if self.moved.is_empty() { String::new() } else { format!(" #{hash:016x}") };
        let name = TableReference::bare(printable(&format!("{}{conjuncts}{hash}", self.feed.name)));
        let source = provider_as_source(Arc::new(Self { is_named: true, ..self }));
        let (projection, fetch) =
            like.map_or((None, None), |scan| (scan.projection.clone(), scan.fetch));
        let filters = like
            .into_iter()
            .flat_map(|scan| scan.filters.clone())
            .map(super::expressions::unqualified)
            .try_collect()?;
        TableScan::try_new(name, source, projection, filters, fetch).map(LogicalPlan::TableScan)
    }

    pub(crate) fn output(&self) -> &Output {
        &self.feed.output
    }
}

impl From<Feed> for ChangesTableProvider {
    fn from(feed: Feed) -> Self {
        Self {
            feed: Arc::new(feed),
            moved: vec![],
            pushed: Rule::KeepDeletes,
            is_named: false,
            is_distributed: false,
            was_analyzed_elsewhere: false,
        }
    }
}

impl Feed {
    fn new(
        source: TableSource,
        table: &LoadedTable,
        bounds: Bounds,
        options: ChangesOptions,
        table_schema: IcebergSchema,
    ) -> Result<Self> {
        let output = Output::bind(&options, &table_schema, table.metadata.format_version >= 3)?;
        let function = if options.shape == Shape::Events { "change_events" } else { "changes" };
        let arguments = [bounds.from.to_string(), bounds.to.to_string(), options.to_string()];
        let arguments = arguments.iter().filter(|argument| !argument.is_empty()).join(", ");
        // Two tables, or two versions of one, may share a name.
        let identity = (
            table.uuid(),
            table.last_updated_ms(),
            table.metadata.current_snapshot_id,
            table_schema.schema_id(),
        );
        let identity = FixedState::default().hash_one(identity) as u32;
        Ok(Self {
            name: format!("{function}({}@{identity:08x}, {arguments})", table.name()),
            uuid: table.uuid().map(str::to_owned),
            schema: output.schema(),
            is_schema_chosen: false,
            watch: vec![],
            #[cfg(feature = "proto")]
            files: table.files.clone(),
            source,
            bounds,
            options,
            table_schema,
            output,
        })
    }

    /// Checks that `window`, which may be of a later version of the table, still fits this feed.
    pub fn check(&self, window: &Window) -> Result<()> {
        let table = window.table;
        if table.uuid() != self.uuid.as_deref() && self.uuid.is_some() {
            return Err(Error::needs_full_reload("the table was dropped and created again"));
        }
        let columns = self.table_schema.as_struct();
        let filtered = self
            .watch
            .iter()
            .flat_map(Expr::column_refs)
            .filter_map(|column| columns.field_by_name(&column.name));

        let read: Vec<NestedFieldRef> =
            self.output.columns.iter().chain(filtered).cloned().collect();
        if !self.is_schema_chosen {
            let latest = table.schema(window.schema_id)?;
            let fits = |field: &&NestedFieldRef| {
                latest
                    .field_by_id(field.id)
                    .is_some_and(|latest| promotes(&latest.field_type, &field.field_type))
            };
            if let Some(field) = read.iter().find(|field| !fits(field)) {
                return Err(Error::invalid(format!(
                    "the column `{}` was dropped or widened since the view or provider was made; make it again",
                    field.name
                )));
            }
        }
        window.check_schema(&self.table_schema, &read, &self.named_fields()?)
    }

    /// The ids of the fields that the options name.
    pub fn named_fields(&self) -> Result<Vec<i32>> {
        let mut named = Vec::new();
        for expr in &self.watch {
            for (column, keys) in fields_read(expr)?.iter().filter_map(field_path) {
                let mut name = column.name.clone();
                named.extend(self.table_schema.field_id_by_name(&name));
                for key in keys {
                    name = format!("{name}.{key}");
                    named.extend(self.table_schema.field_id_by_name(&name));
                }
            }
        }
        if self.options.columns.is_some() {
            named.extend(self.output.columns.iter().map(|field| field.id));
        }
        if let Pairing::Key(ids) = &self.output.pairing {
            named.extend(ids);
        }
        Ok(named)
    }
}

#[async_trait]
impl TableProvider for ChangesTableProvider {
    fn schema(&self) -> SchemaRef {
        self.feed.schema.clone()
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
        let is_distributed =
            self.is_distributed || session.config().get_extension::<Distributed>().is_some();
        let scanned = Self { is_distributed, ..self.clone() };
        Ok(scanned.prepare(session, projection, filters, limit).await?.1.into_plan()?)
    }
}
