//! What one query asks of a feed.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::logical_expr::execution_props::ExecutionProps;
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::filters::{Filters, column_names};
use crate::format::{row_id_field, viewed_if};
use crate::model::{Label, Output, Pairing, Result};

/// A feed with one query's filters, columns and limit pushed into it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Query {
    pub output: Output,
    /// All top-level columns of the table, which the `filter` option may read.
    pub table_columns: Vec<NestedFieldRef>,
    /// Indexes into the output schema.
    pub projection: Vec<usize>,
    pub limit: Option<usize>,
    /// The table's text columns that come out as `Utf8View`. No filter reads them.
    pub viewed: Vec<String>,
    /// Whether its reader is under a policy, so that plans, counts and errors must tell nothing.
    pub is_restricted: bool,
    /// Whether a row that is missed would lose a delete, so that no manifest's bounds may skip a file.
    pub doubts_bounds: bool,
    /// Expressions need a codec of their own.
    #[serde(skip)]
    pub filters: Filters,
    #[serde(skip)]
    pub props: ExecutionProps,
}

impl Query {
    pub fn is_viewed(&self, column: &str) -> bool {
        self.viewed.iter().any(|name| name == column)
    }

    /// The `columns` of the output, in the types that they come out in.
    pub fn schema_of(&self, columns: &[usize]) -> Result<SchemaRef> {
        let schema = self.output.schema().project(columns)?;
        let fields =
            schema.fields().iter().map(|field| viewed_if(field, self.is_viewed(field.name())));
        Ok(Arc::new(Schema::new(fields.collect_vec())))
    }

    /// The output columns that are selected or filtered on, in order.
    pub fn needed_columns(&self) -> Vec<usize> {
        let schema = self.output.schema();
        let names = self.filters.conjuncts.iter().flat_map(|conjunct| column_names(&conjunct.expr));
        let filtered = names.filter_map(|name| schema.index_of(name).ok());
        filtered.chain(self.projection.iter().copied()).sorted().dedup().collect()
    }

    /// The table columns that a row needs if it is not compared with others.
    pub fn streamed_columns(&self) -> Vec<NestedFieldRef> {
        let needed = self.needed_columns();
        let needs = |label| self.output.position(label).is_some_and(|at| needed.contains(&at));
        if needs(Label::Before) || needs(Label::After) {
            return self.output.columns.clone();
        }
        needed.iter().filter_map(|at| self.output.table_columns().get(*at)).cloned().collect()
    }

    /// The table columns that a row needs if it is: all watched ones, whatever is selected.
    pub fn compared_columns(&self) -> Vec<NestedFieldRef> {
        let row_id = (self.output.pairing == Pairing::RowId).then(row_id_field);
        self.output.columns.iter().cloned().chain(row_id).collect()
    }
}
