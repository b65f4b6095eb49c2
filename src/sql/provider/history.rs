//! `history()`: each version of a row, with the commits that began and ended it.
//!
//! A delete ends the oldest open version with equal values. So repeated keys are no special case,
//! and a filter on any of the table's columns can go down to the files.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::Result as DataFusionResult;
use datafusion::logical_expr::{Expr, LogicalPlan, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;
use itertools::Itertools;

use super::bounded_scan::scan_bounded;
use super::named_scan::named_scan;
use super::origin::{Origin, projection_in};
use crate::exec::VersionsExec;
use crate::model::{Bound, ChangesOptions, Error, Result, arrow_schema};
use crate::request::{
    BoundFeed, Bounds, Conjunct, Rule, column_names, is_self_contained, unqualified,
};
use crate::sql::marks::Mark;
use crate::table::LoadedTable;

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

    /// The unpaired feed within `bounds`, of the rows that pass `filters`.
    async fn changes(
        &self,
        session: &dyn Session,
        table: &LoadedTable,
        bounds: Bounds,
        net: bool,
        filters: &[Conjunct],
    ) -> Result<Arc<dyn ExecutionPlan>> {
        // Pairing would only rename the changes, and hold filters back.
        let options = self.feed.options.clone();
        let options = ChangesOptions { key: None, updates: None, net, plain_sql: true, ..options };
        let (source, schema_id) = (table.clone().into(), Some(self.feed.schema_id()));
        let feed = BoundFeed::bind(session, source, table, bounds, options, schema_id).await?;
        scan_bounded(&feed, feed.query(session, None, filters, None)?, table, session, false).await
    }

    async fn plan(
        &self,
        session: &dyn Session,
        table: &LoadedTable,
        projection: &[usize],
        filters: &[Expr],
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        let (window, schema) = (self.feed.window(table).await?, &self.mark.schema);
        let Some(to) = window.to else {
            return Ok(Arc::new(EmptyExec::new(Arc::new(schema.project(projection)?))));
        };
        let plain = |filter| unqualified(filter).map(|expr| Conjunct { expr, rule: Rule::Plain });
        let filters: Vec<_> = filters.iter().cloned().map(plain).try_collect()?;
        let bounds = Bounds { from: window.from.into(), to: to.into(), may_rewind: false };
        let mut inputs = vec![self.changes(session, table, bounds, window.net, &filters).await?];
        if let Some(from) = window.from {
            if table.snapshot(from).is_none() {
                let problem = format!("`from` (snapshot {from}) has expired, and its rows with it");
                return Err(Error::needs_full_reload(problem).in_table(table.name()).into());
            }
            let bounds = Bounds { from: Bound::Open, to: from.into(), may_rewind: false };
            inputs.push(self.changes(session, table, bounds, true, &filters).await?);
        }
        Ok(Arc::new(VersionsExec::new(inputs, &self.feed.output, schema, projection.to_vec())?))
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
