//! An operator that passes its input's rows on, and turns a physical rule off at that place.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{Statistics, resources_err};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::filter_pushdown::{
    ChildFilterDescription, FilterDescription, FilterPushdownPhase,
};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use itertools::Itertools;
use parking_lot::Mutex;

use super::mend::Operator;
use crate::model::Error;

#[derive(Clone, Debug)]
pub(crate) enum Fence {
    /// Stands only while one rule runs. A filter may read these columns and still go down.
    OpenFor(HashSet<usize>),
    /// Hides how its input is sorted and partitioned.
    HidesOrder,
    /// Refuses to run a partition again, which a join does when it lacks memory.
    RunsOnce,
    /// For the other side of that join, since a cluster's scheduler may swap the two.
    RunsOnceIfSent,
}

/// No sort or select list goes down through it.
#[derive(Debug)]
pub(crate) struct FenceExec {
    pub fence: Fence,
    input: Operator,
    properties: Arc<PlanProperties>,
    /// The partitions that have run.
    begun: Mutex<HashSet<usize>>,
}

impl FenceExec {
    pub(super) fn closed(input: Operator) -> Operator {
        Self::plan(Fence::OpenFor(HashSet::new()), input)
    }

    pub fn plan(fence: Fence, input: Operator) -> Operator {
        let properties = match fence {
            Fence::HidesOrder => Arc::new(PlanProperties::new(
                EquivalenceProperties::new(input.schema()),
                Partitioning::UnknownPartitioning(input.output_partitioning().partition_count()),
                input.pipeline_behavior(),
                input.boundedness(),
            )),
            _ => input.properties().clone(),
        };
        Arc::new(Self { fence, input, properties, begun: Mutex::default() })
    }
}

pub(super) fn remove(node: Operator) -> Result<Transformed<Operator>> {
    Ok(match node.downcast_ref() {
        Some(FenceExec { fence: Fence::OpenFor(_), input, .. }) => Transformed::yes(input.clone()),
        _ => Transformed::no(node),
    })
}

impl ExecutionPlan for FenceExec {
    fn name(&self) -> &str {
        "FenceExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Operator> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn partition_statistics(&self, partition: Option<usize>) -> Result<Arc<Statistics>> {
        self.input.partition_statistics(partition)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Operator>) -> Result<Operator> {
        let input = children.into_iter().exactly_one();
        let input = input.map_err(|_| Error::bug("FenceExec has one input"))?;
        Ok(Self::plan(self.fence.clone(), input))
    }

    fn gather_filters_for_pushdown(
        &self,
        _: FilterPushdownPhase,
        filters: Vec<Arc<dyn PhysicalExpr>>,
        _: &ConfigOptions,
    ) -> Result<FilterDescription> {
        let passing = match self.fence.clone() {
            // Not even a filter that reads no column passes a closed fence.
            Fence::OpenFor(open) if !open.is_empty() => {
                ChildFilterDescription::from_child_with_allowed_indices(
                    &filters,
                    open,
                    &self.input,
                )?
            }
            _ => ChildFilterDescription::all_unsupported(&filters),
        };
        Ok(FilterDescription::new().with_child(passing))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        if matches!(self.fence, Fence::RunsOnce) && !self.begun.lock().insert(partition) {
            return resources_err!(
                "one side of a join without an equality does not fit in memory, and DataFusion gives \
                 wrong rows when it spills one. Raise the limit, or use ChangesExtension::with_spilling"
            );
        }
        self.input.execute(partition, context)
    }
}

impl DisplayAs for FenceExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        match format {
            DisplayFormatType::TreeRender => Ok(()),
            _ => f.write_str(self.name()),
        }
    }
}
