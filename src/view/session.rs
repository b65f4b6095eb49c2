//! What a view asks of its session's rules and settings.

use std::any::Any;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::config::{ConfigEntry, ConfigExtension, ExtensionOptions};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, TableScan};
use datafusion::optimizer::Optimizer;

use super::lower::check_repeatable;
use super::node::{Node, Op};
use crate::model::Result;

pub(super) fn optimized(plan: LogicalPlan, state: &SessionState) -> Result<LogicalPlan> {
    let plan = state.analyzer().execute_and_check(plan, state.config_options(), |_, _| {})?;
    check_repeatable(&plan)?;
    // A limit that is copied further down would be one more operator to compute in full.
    let rules = state.optimizers().iter().filter(|rule| rule.name() != "push_down_limit");
    Ok(Optimizer::with_rules(rules.cloned().collect()).optimize(plan, state, |_, _| {})?)
}

pub(super) fn scans_in(plan: &LogicalPlan) -> Result<Vec<TableScan>> {
    let mut scans = Vec::new();
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            scans.push(scan.clone());
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(scans)
}

/// `state` as it plans the stages of a view whose operators are `root`.
pub(super) fn for_stages(mut state: SessionState, root: &Node) -> SessionState {
    let options = state.config_mut().options_mut();
    options.extensions.insert(Stage);
    // Held rows are nullable whatever their plan was.
    options.execution.skip_physical_aggregate_schema_check = true;
    // Lookups do the work of the first three. The last would break ties by chance.
    options.optimizer.enable_join_dynamic_filter_pushdown = false;
    options.optimizer.enable_topk_dynamic_filter_pushdown = false;
    options.optimizer.enable_aggregate_dynamic_filter_pushdown = false;
    options.optimizer.enable_topk_aggregation = false;
    // A shuffle between two windows would undo the order that one leaves for the other.
    let relies_on_order =
        |node: &&Node| matches!(&node.op, Op::Window(window) if window.relies_on_order);
    options.optimizer.repartition_windows &= !root.all().iter().any(relies_on_order);
    state
}

/// In the options of a view's stages. A stage may read only held rows, and its plan is still ours.
#[derive(Clone, Debug)]
pub(crate) struct Stage;

impl ConfigExtension for Stage {
    const PREFIX: &'static str = "iceberg_changes_stage";
}

impl ExtensionOptions for Stage {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(Self)
    }

    fn set(&mut self, _: &str, _: &str) -> datafusion::error::Result<()> {
        Ok(())
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        vec![]
    }
}
