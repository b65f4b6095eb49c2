//! What a query asks of a feed, and the work that its plan comes to.

use std::sync::Arc;

use datafusion::execution::TaskContext;
use datafusion::logical_expr::execution_props::ExecutionProps;
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::Filters;
use super::filters::column_names;
use super::schedule::Work;
use crate::model::{Label, Output, Pairing, Result};
use crate::plan::{DeltaPlan, EqualityRun, Window};
use crate::read::{Layouts, Reader, row_id_field};
use crate::storage::Files;

/// A feed with one query's filters, columns and limit pushed into it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Query {
    pub output: Output,
    /// All top-level columns of the table, which the `filter` option may read.
    pub table_columns: Vec<NestedFieldRef>,
    /// Indexes into the output schema.
    pub projection: Vec<usize>,
    pub limit: Option<usize>,
    /// Expressions need a codec of their own.
    #[serde(skip)]
    pub filters: Filters,
    #[serde(skip)]
    pub props: ExecutionProps,
}

impl Query {
    /// Plans the reads of `window`.
    pub async fn plan(&self, window: &Window<'_>, context: &TaskContext) -> Result<DeltaPlan> {
        let table = window.table;
        let layouts = Arc::new(Layouts::of(&table.metadata));
        let reader = reader(table.files.clone(), layouts, context, u64::MAX);
        crate::plan::plan(window, &self.output, &self.pushdown(&window.commits())?, &reader).await
    }

    /// The output columns that are selected or filtered on, in order.
    pub(super) fn needed_columns(&self) -> Vec<usize> {
        let schema = self.output.schema();
        let names = self.filters.conjuncts.iter().flat_map(|conjunct| column_names(&conjunct.expr));
        let filtered = names.filter_map(|name| schema.index_of(name).ok());
        filtered.chain(self.projection.iter().copied()).sorted().dedup().collect()
    }

    /// The table columns that a row needs if it is not compared with others.
    pub(super) fn streamed_columns(&self) -> Vec<NestedFieldRef> {
        let needed = self.needed_columns();
        let needs = |label| self.output.position(label).is_some_and(|at| needed.contains(&at));
        if needs(Label::Before) || needs(Label::After) {
            return self.output.columns.clone();
        }
        needed.iter().filter_map(|at| self.output.table_columns().get(*at)).cloned().collect()
    }

    /// The table columns that a row needs if it is: all watched ones, whatever is selected.
    pub(super) fn compared_columns(&self) -> Vec<NestedFieldRef> {
        let row_id = (self.output.pairing == Pairing::RowId).then(row_id_field);
        self.output.columns.iter().cloned().chain(row_id).collect()
    }
}

/// Everything that a process needs to run any partition of a feed, but for access to its files.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Job {
    pub table: String,
    pub query: Query,
    pub layouts: Arc<Layouts>,
    pub equality_runs: Vec<Arc<EqualityRun>>,
    /// Each partition's share of the steps, in order.
    pub(super) partitions: Vec<Vec<Arc<Work>>>,
    /// The decisions that `EXPLAIN` shows.
    pub decisions: Vec<(String, String)>,
}

pub(super) fn reader(
    files: Files,
    layouts: Arc<Layouts>,
    context: &TaskContext,
    max_window_bytes: u64,
) -> Reader {
    let consumer = datafusion::execution::memory_pool::MemoryConsumer::new("ChangesExec[pages]");
    let memory = Arc::new(consumer.register(context.memory_pool()));
    Reader {
        files,
        layouts,
        batch_size: context.session_config().batch_size().max(1),
        max_window_bytes,
        memory,
    }
}
