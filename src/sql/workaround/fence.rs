//! An operator that passes its input's rows on, and turns a physical rule off at that place.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use datafusion::common::Statistics;
use datafusion::common::tree_node::Transformed;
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

use super::mend::Operator;
use crate::model::Error;

/// No sort or select list goes down through it.
#[derive(Debug)]
pub(crate) struct FenceExec {
    input: Operator,
    /// The columns that a filter may read and still go down.
    open: HashSet<usize>,
    /// Whether it hides how its input is sorted and partitioned. Such a fence stays in the plan,
    /// and any other stands only while one rule runs.
    hides_order: bool,
    properties: Arc<PlanProperties>,
}

impl FenceExec {
    pub(super) fn closed(input: Operator) -> Operator {
        Self::open_for(HashSet::new(), input)
    }

    pub(super) fn open_for(open: HashSet<usize>, input: Operator) -> Operator {
        Arc::new(Self { properties: input.properties().clone(), input, open, hides_order: false })
    }

    pub fn hiding_order(input: Operator) -> Operator {
        let properties = Arc::new(PlanProperties::new(
            EquivalenceProperties::new(input.schema()),
            Partitioning::UnknownPartitioning(input.output_partitioning().partition_count()),
            input.pipeline_behavior(),
            input.boundedness(),
        ));
        Arc::new(Self { input, open: HashSet::new(), hides_order: true, properties })
    }
}

pub(super) fn remove(node: Operator) -> Result<Transformed<Operator>> {
    Ok(match node.downcast_ref::<FenceExec>() {
        Some(fence) if !fence.hides_order => Transformed::yes(fence.input.clone()),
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
        Ok(match self.hides_order {
            true => Self::hiding_order(input),
            false => Self::open_for(self.open.clone(), input),
        })
    }

    fn gather_filters_for_pushdown(
        &self,
        _: FilterPushdownPhase,
        filters: Vec<Arc<dyn PhysicalExpr>>,
        _: &ConfigOptions,
    ) -> Result<FilterDescription> {
        // Not even a filter that reads no column passes a closed fence.
        let passing = if self.open.is_empty() {
            ChildFilterDescription::all_unsupported(&filters)
        } else {
            let open = self.open.clone();
            ChildFilterDescription::from_child_with_allowed_indices(&filters, open, &self.input)?
        };
        Ok(FilterDescription::new().with_child(passing))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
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
