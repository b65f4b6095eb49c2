//! `history()`: each version of a row, with the commits that began and ended it.
//!
//! The rows at `from` and the feed's inserts begin versions, and its deletes end them. A delete
//! ends the oldest open version with equal values. So repeated keys are no special case, and a
//! filter on any of the table's columns can go down to the files.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::ScalarValue;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::functions_window::expr_fn::{lead, row_number};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, ScalarFunctionArgs,
    ScalarUDF, ScalarUDFImpl, Signature, TableProviderFilterPushDown, TableType, Volatility, ident,
    lit, when,
};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;
use itertools::Itertools;

use super::changes::ChangesTableProvider;
use super::named_scan::named_scan;
use super::origin::{Origin, projection_in};
use crate::exec::comparable;
use crate::model::{Bound, ChangeType, ChangesOptions, Dialect, Error, Result, arrow_schema};
use crate::request::{BoundFeed, Bounds, column_names, is_self_contained, unqualified};
use crate::sql::marks::Mark;
use crate::table::LoadedTable;

// The columns of the rows that begin and end versions, beside the table's.
const VALUES: &str = "__history_values";
const BEGINS: &str = "__history_begins";
const STEP: &str = "__history_step";
const SNAPSHOT: &str = "__history_snapshot";
const TIME: &str = "__history_time";
const COPY: &str = "__history_copy";
const END_SNAPSHOT: &str = "__history_end_snapshot";
const END_TIME: &str = "__history_end_time";

#[derive(Clone, Debug)]
pub(crate) struct History {
    feed: Arc<BoundFeed>,
    mark: Arc<Mark>,
    /// Whether this is the provider of a scan whose name tells it from other histories.
    is_named: bool,
    pub origin: Origin,
}

impl History {
    pub fn new(feed: Arc<BoundFeed>, origin: Origin) -> Result<Self> {
        let time = DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()));
        let added = [
            Field::new("_valid_from", time.clone(), true),
            Field::new("_valid_to", time, true),
            Field::new("_from_snapshot_id", DataType::Int64, true),
            Field::new("_to_snapshot_id", DataType::Int64, true),
            Field::new("_is_current", DataType::Boolean, true),
        ];
        let table = arrow_schema(&feed.output.columns);
        if let Some(taken) = added.iter().find(|field| table.index_of(field.name()).is_ok()) {
            return Err(Error::invalid(format!(
                "the table's column `{}` has the name of a history column; leave it out with `columns`",
                taken.name()
            )));
        }
        let fields: Fields = table.fields().iter().cloned().chain(added.map(Arc::new)).collect();
        let mark = Mark::of_table(&Schema::new(fields));
        Ok(Self { feed, mark, is_named: false, origin })
    }

    fn columns(&self) -> impl Iterator<Item = Expr> {
        self.feed.output.columns.iter().map(|column| ident(&column.name))
    }

    /// A row for each change within `bounds` that passes `filters`. If it `is_start`, they are the
    /// rows of one snapshot, which come before all steps.
    async fn changes(
        &self,
        session: &dyn Session,
        table: &LoadedTable,
        bounds: Bounds,
        is_start: bool,
        filters: &[Expr],
    ) -> DataFusionResult<LogicalPlanBuilder> {
        // Pairing would only rename the changes, and hold filters back.
        let options = self.feed.options.clone();
        let net = options.net || is_start;
        let options = ChangesOptions { key: None, updates: None, net, plain_sql: true, ..options };
        let (source, schema_id) = (table.clone().into(), Some(self.feed.schema_id()));
        let feed = BoundFeed::bind(session, source, table, bounds, options, schema_id).await?;
        let mut rows = LogicalPlanBuilder::from(ChangesTableProvider::from(feed).named_scan(None)?);
        for filter in filters {
            rows = rows.filter(unqualified(filter.clone())?)?;
        }
        let values = ScalarUDF::from(Values(Signature::variadic_any(Volatility::Immutable)));
        let is_insert = ident("_change_type").eq(lit(ChangeType::Insert.name(Dialect::Iceberg)));
        let labels = [
            values.call(self.columns().collect()).alias(VALUES),
            is_insert.alias(BEGINS),
            if is_start { lit(-1_i32) } else { ident("_change_ordinal") }.alias(STEP),
            ident("_commit_snapshot_id").alias(SNAPSHOT),
            ident("_commit_timestamp").alias(TIME),
        ];
        rows.project(self.columns().chain(labels))
    }

    async fn plan(
        &self,
        session: &dyn Session,
        table: &LoadedTable,
        projection: &[usize],
        filters: &[Expr],
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        let window = self.feed.window(table).await?;
        let Some(to) = window.to else {
            return Ok(Arc::new(EmptyExec::new(Arc::new(self.mark.schema.project(projection)?))));
        };
        let bounds = Bounds { from: window.from.into(), to: to.into(), may_rewind: false };
        let mut changes = self.changes(session, table, bounds, false, filters).await?;
        if let Some(from) = window.from {
            if table.snapshot(from).is_none() {
                let problem = format!("`from` (snapshot {from}) has expired, and its rows with it");
                return Err(Error::needs_full_reload(problem).in_table(table.name()).into());
            }
            let bounds = Bounds { from: Bound::Open, to: from.into(), may_rewind: false };
            let rows = self.changes(session, table, bounds, true, filters).await?;
            changes = changes.union(rows.build()?)?;
        }
        let selected = projection.iter().map(|at| ident(self.mark.schema.field(*at).name()));
        let plan = self.versions(changes)?.project(selected.collect_vec())?.build()?;
        let Some(state) = session.as_any().downcast_ref::<SessionState>() else {
            return session.create_physical_plan(&plan).await;
        };
        // It is optimized with the rest of the query, and not every rule can run twice.
        let planner = SessionStateBuilder::new_from_existing(state.clone());
        planner.with_physical_optimizer_rules(vec![]).build().create_physical_plan(&plan).await
    }

    /// All columns of the versions that `changes` begin.
    fn versions(&self, changes: LogicalPlanBuilder) -> DataFusionResult<LogicalPlanBuilder> {
        // Of equal rows, the n-th delete ends the n-th insert, and is sorted right after it.
        let copy = row_number()
            .partition_by(vec![ident(VALUES), ident(BEGINS)])
            .order_by(vec![ident(STEP).sort(true, false)])
            .build()?;
        let of_the_end = |column: &str| {
            lead(when(!ident(BEGINS), ident(column)).end()?, Some(1), None::<ScalarValue>)
                .partition_by(vec![ident(VALUES)])
                .order_by(vec![ident(COPY).sort(true, false), ident(BEGINS).sort(false, false)])
                .build()
        };
        let added = [
            ident(TIME),
            ident(END_TIME),
            ident(SNAPSHOT),
            ident(END_SNAPSHOT),
            ident(END_SNAPSHOT).is_null(),
        ];
        let columns = self.columns().chain(added).zip(self.mark.schema.fields());
        changes
            .window([copy.alias(COPY)])?
            .window([of_the_end(SNAPSHOT)?.alias(END_SNAPSHOT), of_the_end(TIME)?.alias(END_TIME)])?
            .filter(ident(BEGINS))?
            .project(columns.map(|(column, field)| column.alias(field.name())))
    }
}

#[async_trait]
impl TableProvider for History {
    fn schema(&self) -> SchemaRef {
        self.mark.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    fn get_logical_plan(&self) -> Option<Cow<'_, LogicalPlan>> {
        let named = (!self.is_named).then(|| Self { is_named: true, ..self.clone() })?;
        let name = format!("history of {}", self.feed.name);
        named_scan(&name, &self.origin, named, None).ok().map(Cow::Owned)
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> DataFusionResult<Vec<TableProviderFilterPushDown>> {
        let is_of_table = |name: &&str| self.feed.output.columns.iter().any(|c| c.name == *name);
        let support = |filter: &&Expr| {
            if is_self_contained(filter) && column_names(filter).iter().all(is_of_table) {
                TableProviderFilterPushDown::Exact
            } else {
                TableProviderFilterPushDown::Unsupported
            }
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        let (opened, feed, filters) = self.origin.open_feed(&self.feed, filters, session).await?;
        let now = Self::new(feed, Origin::default())?;
        let projection = projection_in(&now.mark.schema, &self.mark.schema, projection)?;
        let operator = now.plan(session, &opened.table, &projection, &filters).await?;
        Ok(opened.finish(operator))
    }
}

/// Bytes that are equal exactly when the feed takes its arguments for equal.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Values(Signature);

impl ScalarUDFImpl for Values {
    fn name(&self) -> &str {
        "row_values"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> DataFusionResult<DataType> {
        Ok(DataType::Binary)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> DataFusionResult<ColumnarValue> {
        let columns: Vec<_> =
            call.args.iter().map(|column| column.to_array(call.number_rows)).try_collect()?;
        Ok(ColumnarValue::Array(Arc::new(comparable(&columns)?.try_into_binary()?)))
    }
}
