//! What an operator has to do, as plain data.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::{Partitioning, PlanProperties};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::ordering::apply_order;
use crate::exec::schedule::Partitions;
use crate::model::{Result, arrow_schema};
use crate::plan::EqualityRun;
use crate::request::{Commit, Query};
use crate::table::Layouts;

/// What an operator does with a step's rows. All but the first take part in a shuffle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Role {
    Everything,
    Read,
    Cancel,
    Pair,
    CancelAndPair,
}

impl Role {
    /// Whether its output is the feed's, rather than tagged rows.
    pub fn is_last(self) -> bool {
        !matches!(self, Role::Read | Role::Cancel)
    }
}

/// Everything that a process needs to run any partition of an operator, but for access to files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ExecSpec {
    pub table: String,
    pub query: Query,
    pub(super) role: Role,
    pub(super) layouts: Arc<Layouts>,
    /// The steps that have work.
    pub(super) commits: Vec<Commit>,
    pub(super) equality_runs: Vec<Arc<EqualityRun>>,
    pub(super) partitions: Partitions,
    /// The decisions that `EXPLAIN` shows.
    pub(super) decisions: Vec<(String, String)>,
}

impl ExecSpec {
    /// In a feed, every partition has its steps in order, and in each step deletes first.
    pub(super) fn properties(&self, partitions: usize) -> Result<Arc<PlanProperties>> {
        let Query { output, projection, .. } = &self.query;
        let schema = if self.role.is_last() {
            self.query.schema_of(projection)?
        } else {
            tagged_schema(&self.query)
        };
        // Format v1 gives every commit the sequence number 0.
        let versions_grow = self.commits.is_sorted_by(|a, b| a.sequence_number < b.sequence_number);
        let ordering = match self.role.is_last() {
            true => apply_order(output, projection, &schema, versions_grow)?,
            false => vec![],
        };
        Ok(Arc::new(PlanProperties::new(
            EquivalenceProperties::new_with_orderings(schema, [ordering]),
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Incremental,
            Boundedness::Bounded,
        )))
    }
}

/// The schema of rows in a shuffle: the compared columns, then their tag, then their hash.
pub(super) fn tagged_schema(query: &Query) -> SchemaRef {
    let compared = arrow_schema(&query.compared_columns());
    // Numbers for names, since a table's column may have any name.
    let columns = compared.fields().iter().enumerate();
    let columns = columns.map(|(at, field)| Field::clone(field).with_name(at.to_string()));
    let tags =
        [Field::new("side", DataType::Int64, false), Field::new("hash", DataType::UInt32, false)];
    Arc::new(Schema::new(columns.chain(tags).collect_vec()))
}
