//! Field ids for the columns of a query that are a table's own.
//!
//! They are added to the result alone: inside a query, they would make equal types differ.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Distinct, Expr, LogicalPlan, TableScan};
use itertools::Itertools;

use crate::model::field_with_ids;
use crate::sql::ChangesTableProvider;

/// `schema`, which is that of `plan`'s result, with field ids on the columns that come unchanged
/// from a feed. The ids of two feeds could clash, so such a mix gets none.
pub fn schema_with_field_ids(plan: &LogicalPlan, schema: &Schema) -> SchemaRef {
    let origins = (0..schema.fields().len()).map(|column| origin(plan, column)).collect_vec();
    let is_one_feed = origins.iter().flatten().map(|origin| origin.scan as *const _).all_equal();
    let mut taken = HashSet::new();
    let fields = schema.fields().iter().zip(origins).map(|(field, origin)| {
        let origin = origin.filter(|origin| is_one_feed && taken.insert(origin.column));
        origin.and_then(|origin| origin.label(field)).map_or_else(|| field.clone(), Arc::new)
    });
    Arc::new(Schema::new_with_metadata(fields.collect::<Fields>(), schema.metadata().clone()))
}

/// A column of a feed.
struct Origin<'a> {
    scan: &'a TableScan,
    feed: ChangesTableProvider,
    column: usize,
}

impl Origin<'_> {
    fn label(&self, field: &Field) -> Option<Field> {
        let output = self.feed.output();
        if output.schema().fields().get(self.column)?.data_type() != field.data_type() {
            return None;
        }
        if let Some(column) = output.table_columns().get(self.column) {
            return Some(field_with_ids(field, column));
        }
        let data_type = output.schema_with_field_ids().field(self.column).data_type().clone();
        Some(field.clone().with_data_type(data_type))
    }
}

fn origin(plan: &LogicalPlan, column: usize) -> Option<Origin<'_>> {
    match plan {
        LogicalPlan::TableScan(scan) => {
            let provider = source_as_provider(&scan.source).ok()?;
            let feed = provider.downcast_ref::<ChangesTableProvider>()?.clone();
            let column =
                scan.projection.as_ref().map_or(Some(column), |at| at.get(column).copied())?;
            Some(Origin { scan, feed, column })
        }
        LogicalPlan::Projection(projection) => {
            let Expr::Column(name) = projection.expr.get(column)?.clone().unalias() else {
                return None;
            };
            origin(&projection.input, projection.input.schema().maybe_index_of_column(&name)?)
        }
        LogicalPlan::SubqueryAlias(alias) => origin(&alias.input, column),
        LogicalPlan::Filter(_)
        | LogicalPlan::Sort(_)
        | LogicalPlan::Limit(_)
        | LogicalPlan::Window(_)
        | LogicalPlan::Join(_)
        | LogicalPlan::Distinct(Distinct::All(_)) => {
            let name = plan.schema().columns().into_iter().nth(column)?;
            let mut inputs = plan.inputs().into_iter();
            inputs.find_map(|input| origin(input, input.schema().maybe_index_of_column(&name)?))
        }
        _ => None,
    }
}
