//! Says how a step finds each operator's change.

use datafusion::common::JoinType;
use itertools::Itertools;

use super::node::{Node, Op};
use super::run::PlannedStep;
use crate::plan::DeltaPlan;

/// A line of `change_plan()`.
pub(crate) struct Method<'a> {
    pub operation: String,
    pub strategy: String,
    /// For a scan, its table's snapshots, and what it reads of them if they differ.
    pub snapshots: (Option<i64>, Option<i64>),
    pub plan: Option<&'a DeltaPlan>,
    pub fell_back: Option<String>,
}

impl PlannedStep {
    /// One for each scan and each operator that does more than pass changes on, inputs first.
    pub fn methods(&self) -> Vec<Method<'_>> {
        let nodes = self.view.root.derived().into_iter().flat_map(|node| match node.op {
            Op::Recursive { .. } => node
                .all()
                .into_iter()
                .filter(|own| own.id == node.id || matches!(own.op, Op::Scan(_)))
                .collect(),
            _ => vec![node],
        });
        nodes.unique_by(|node| node.id).filter_map(|node| self.method(node)).collect()
    }

    /// Each reason, once.
    pub fn fallbacks(&self) -> Vec<String> {
        self.methods().into_iter().filter_map(|method| method.fell_back).unique().collect()
    }

    fn method(&self, node: &Node) -> Option<Method<'_>> {
        let by_key = |has_keys: bool| if has_keys { "lookup" } else { "scan" };
        let in_full = |what: &str| Some(format!("{what} is computed on both sides and subtracted"));
        let (operation, strategy, fell_back) = match &node.op {
            Op::Scan(scan) => {
                let (table, plan) = (self.view.table_at(scan), self.plan_of(scan));
                let step = plan.and_then(|plan| plan.steps.first());
                let reasons =
                    plan.into_iter().flat_map(DeltaPlan::fallbacks).map(ToString::to_string);
                return Some(Method {
                    operation: format!("scan {}", self.view.short_name(&self.view.tables[table])),
                    strategy: step.map(|step| step.strategy).unwrap_or_default().to_string(),
                    snapshots: (self.from.as_ref().and_then(|from| from[table]), self.to[table]),
                    fell_back: reasons.reduce(|all, next| format!("{all}; {next}")),
                    plan,
                });
            }
            Op::Join(join) => {
                let kind = match join.kind {
                    JoinType::Inner => "inner join",
                    JoinType::Left | JoinType::Right => "outer join",
                    JoinType::Full => "full join",
                    JoinType::LeftSemi | JoinType::RightSemi => "semi join",
                    JoinType::LeftAnti | JoinType::RightAnti => "anti join",
                    JoinType::LeftMark | JoinType::RightMark => "mark join",
                };
                (kind, by_key(!join.on.is_empty() && !join.is_null_aware), None)
            }
            Op::Aggregate(aggregate) if aggregate.is_summary => ("aggregate", "totals", None),
            Op::Aggregate(aggregate) => ("aggregate", by_key(!aggregate.keys.is_empty()), None),
            Op::Window(window) if !window.keys.is_empty() => ("window", "lookup", None),
            Op::Window(_) => ("window", "subtract", in_full("a window without PARTITION BY")),
            Op::Top(_) => ("limit", "subtract", in_full("a LIMIT or OFFSET")),
            Op::Recursive { .. } => ("recursion", "subtract", in_full("a recursive query")),
            Op::Constant(_) | Op::Project(_) | Op::Filter(_) | Op::Union | Op::Unnest(..) => {
                return None;
            }
        };
        let (strategy, fell_back) = match self.from {
            None => ("load", None),
            Some(_) if self.is_computed_again => {
                ("subtract", in_full("most rows have changed, so the view"))
            }
            Some(_) => (strategy, fell_back),
        };
        let (operation, strategy) = (operation.to_owned(), strategy.to_owned());
        Some(Method { operation, strategy, snapshots: (None, None), plan: None, fell_back })
    }
}
