//! Makes the operators above a live feed pass rows on at once.
//!
//! Filters, joins and repartitionings hold rows back until they have a full batch, which a quiet
//! table may never give them. Above a live feed, a full batch is one row.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::sanity_checker::check_finiteness_requirements;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use itertools::Itertools;

use super::exec::LiveChangesExec;
use crate::model::Error;

/// Whether `plan` reads a feed that follows its table, so that its rows should be shown as they come.
pub fn is_live(plan: &Arc<dyn ExecutionPlan>) -> bool {
    plan.is::<LiveChangesExec>() || plan.children().into_iter().any(is_live)
}

#[derive(Debug)]
pub(super) struct Unbuffer;

impl PhysicalOptimizerRule for Unbuffer {
    fn name(&self) -> &str {
        "iceberg_changes_unbuffer"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if !is_live(&plan) {
            return Ok(plan);
        }
        let input = plan.transform_up(|plan| unbuffered(plan, config))?.data;
        Ok(Arc::new(BatchSizeExec { input, rows: 1 }))
    }
}

fn unbuffered(
    plan: Arc<dyn ExecutionPlan>,
    config: &ConfigOptions,
) -> Result<Transformed<Arc<dyn ExecutionPlan>>> {
    if !plan.children().into_iter().any(is_live) {
        return Ok(Transformed::no(plan));
    }
    // DataFusion's own refusal prints the whole operator's internals.
    if check_finiteness_requirements(plan.as_ref(), &config.optimizer).is_err() {
        return Err(never_finishes(plan.name()).into());
    }
    if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        return Ok(Transformed::yes(Arc::new(filter.with_batch_size(1)?)));
    }
    // Spreading a commit's rows over the cores would lose their order.
    if let Some(spread) = plan.downcast_ref::<RepartitionExec>()
        && matches!(spread.partitioning(), Partitioning::RoundRobinBatch(_))
    {
        return Ok(Transformed::yes(spread.input().clone()));
    }
    let sized = |child: &Arc<dyn ExecutionPlan>| -> Arc<dyn ExecutionPlan> {
        if is_live(child) {
            return child.clone();
        }
        Arc::new(BatchSizeExec { input: child.clone(), rows: config.execution.batch_size })
    };
    let children = plan.children().into_iter().map(sized).collect();
    plan.with_new_children(children).map(Transformed::yes)
}

pub(crate) fn never_finishes(operator: &str) -> Error {
    Error::invalid(format!(
        "the query would never finish: its {operator} is pipeline breaking, and a feed with \
         `follow => true` has no end; drop `follow`, or what waits for the end"
    ))
}

/// Runs its input with another batch size.
#[derive(Debug)]
struct BatchSizeExec {
    input: Arc<dyn ExecutionPlan>,
    rows: usize,
}

impl ExecutionPlan for BatchSizeExec {
    fn name(&self) -> &str {
        "BatchSizeExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let input = children.into_iter().exactly_one();
        let input = input.map_err(|_| Error::bug("BatchSizeExec has one input"))?;
        Ok(Arc::new(Self { input, rows: self.rows }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let config = context.session_config().clone().with_batch_size(self.rows.max(1));
        let context =
            TaskContext::default().with_session_config(config).with_runtime(context.runtime_env());
        self.input.execute(partition, Arc::new(context))
    }
}

impl DisplayAs for BatchSizeExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        if format != DisplayFormatType::TreeRender {
            write!(f, "{}: ", self.name())?;
        }
        write!(f, "rows={}", self.rows)
    }
}
