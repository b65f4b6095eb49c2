//! Decides how a join or subquery above a live feed runs, or refuses it.
//!
//! DataFusion reads a join's bounded side once, so an order of a customer who is newer than the
//! query would find no match. Here such an operator runs anew for the rows of each step.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::JoinType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::provider_as_source;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, Join, LogicalPlan, TableType};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};
use datafusion::physical_plan::ExecutionPlan;

use super::each_step::{EachStepExec, StepPlan, numbered, scan_as};
use super::unbuffered::never_finishes;
use crate::model::Error;
use crate::sql::access::with_lasting_grants;
use crate::sql::marks::{Mark, follows_table, has_scan, is_pinned};

/// The optimizer's last rule, since nothing moves through what it makes.
#[derive(Debug)]
pub(super) struct LiveJoins;

impl OptimizerRule for LiveJoins {
    fn name(&self) -> &str {
        "iceberg_changes_live_joins"
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        // A prepared statement is optimized again once it has its parameters.
        if !has_scan(&plan, follows_table) || !plan.get_parameter_names()?.is_empty() {
            return Ok(Transformed::no(plan));
        }
        plan.transform_up_with_subqueries(|node| {
            let Some(side) = side_to_follow(&node)? else { return Ok(Transformed::no(node)) };
            let (schema, name) =
                (node.schema().clone(), config.alias_generator().next("each_step"));
            let mark = Mark::of_feed(&numbered(schema.as_arrow()), false, true);
            let provider = EachStep { plan: Arc::new(StepPlan::new(node, side)?), mark };
            scan_as(&name, provider_as_source(Arc::new(provider)), &schema).map(Transformed::yes)
        })
    }
}

/// Which input of `node` is live, if `node` must read a table again for each of its steps.
fn side_to_follow(node: &LogicalPlan) -> Result<Option<usize>> {
    let (mut reads_table, mut is_planned) = (false, true);
    node.apply_subqueries(|subquery| {
        reads_table |= can_change(subquery);
        match is_endless(subquery) {
            true => Err(never_finishes("subquery").into()),
            false => Ok(TreeNodeRecursion::Continue),
        }
    })?;
    node.apply_expressions(|expr| {
        is_planned &= !expr.exists(waits_for_a_pass)?;
        Ok(TreeNodeRecursion::Continue)
    })?;
    let live = node.inputs().into_iter().position(|input| has_scan(input, follows_table));
    let Some(side) = live.filter(|_| is_planned) else { return Ok(None) };
    let runs_anew = match node {
        LogicalPlan::Join(join) => join_runs_anew(join, side, reads_table)?,
        LogicalPlan::Filter(_) | LogicalPlan::Projection(_) => reads_table,
        _ if reads_table => return Err(reads_once("a subquery in an aggregate, window or sort")),
        _ => false,
    };
    Ok(runs_anew.then_some(side))
}

/// `side` is the first that is live.
fn join_runs_anew(join: &Join, side: usize, has_subquery: bool) -> Result<bool> {
    use JoinType as J;
    let needs_end_of = match join.join_type {
        J::Inner => [false, false],
        J::Left | J::LeftSemi | J::LeftAnti | J::LeftMark => [false, true],
        J::Right | J::RightSemi | J::RightAnti | J::RightMark => [true, false],
        J::Full => [true, true],
    };
    let sides = [&join.left, &join.right];
    if sides.iter().zip(needs_end_of).any(|(side, needs_end)| needs_end && is_endless(side)) {
        return Err(never_finishes("outer, semi or anti join").into());
    }
    let other = sides[1 - side];
    let reads_table = has_subquery || can_change(other);
    if needs_end_of[side] || has_scan(other, follows_table) {
        let what = "a join of two feeds, or one that waits for a feed's LIMIT,";
        return if reads_table { Err(reads_once(what)) } else { Ok(false) };
    }
    // Only a hash join can keep one side while the other streams by.
    Ok(reads_table || join.on.is_empty())
}

fn reads_once(what: &str) -> DataFusionError {
    Error::invalid(format!(
        "above a feed with `follow => true`, {what} would read a table only once and miss its \
         later commits; pin the table with table_at()"
    ))
    .into()
}

/// Whether it is a subquery that the optimizer's next pass turns into a join.
fn waits_for_a_pass(expr: &Expr) -> Result<bool> {
    Ok(match expr {
        Expr::ScalarSubquery(subquery) => !subquery.outer_ref_columns.is_empty(),
        other => matches!(other, Expr::Exists(_) | Expr::InSubquery(_)),
    })
}

fn can_change(plan: &LogicalPlan) -> bool {
    has_scan(plan, |scan| !follows_table(scan) && !is_pinned(scan))
}

fn is_endless(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::TableScan(scan) => follows_table(scan),
        LogicalPlan::Limit(limit) if limit.fetch.is_some() => false,
        LogicalPlan::Sort(sort) if sort.fetch.is_some() => false,
        other => other.inputs().into_iter().any(is_endless),
    }
}

/// The rows of an operator that runs for each step, as a table.
#[derive(Debug)]
struct EachStep {
    plan: Arc<StepPlan>,
    mark: Arc<Mark>,
}

#[async_trait]
impl TableProvider for EachStep {
    fn schema(&self) -> SchemaRef {
        self.mark.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let state = session.as_any().downcast_ref::<SessionState>();
        let state = state.ok_or_else(|| Error::bug("a live query has no SessionState"))?;
        let all = || (0..self.mark.schema.fields().len()).collect();
        let projection = projection.cloned().unwrap_or_else(all);
        let schema = Arc::new(self.mark.schema.project(&projection)?);
        Ok(Arc::new(
            EachStepExec::plan(self.plan.clone(), with_lasting_grants(state), projection, schema)
                .await?,
        ))
    }
}
