//! Refuses the statements that would wait for the end of a live feed outside any optimized plan.

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::source_as_provider;
use datafusion::error::Result;
use datafusion::logical_expr::{DdlStatement, LogicalPlan};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::prelude::SessionContext;

use crate::sql::live::never_finishes;
use crate::sql::provider::ChangesTableProvider;

pub(crate) async fn check_finishes(ctx: &SessionContext, statement: &LogicalPlan) -> Result<()> {
    let (name, input) = match statement {
        LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(create)) => {
            ("CREATE TABLE", &create.input)
        }
        LogicalPlan::Analyze(analyze) => ("EXPLAIN ANALYZE", &analyze.input),
        _ => return Ok(()),
    };
    // Planning any other input here would take its reads out of what ANALYZE counts.
    let mut follows = false;
    input.apply_with_subqueries(|node| {
        follows |= is_followed(node);
        Ok(TreeNodeRecursion::Continue)
    })?;
    if follows && ctx.state().create_physical_plan(input).await?.boundedness().is_unbounded() {
        return Err(never_finishes(name).into());
    }
    Ok(())
}

fn is_followed(node: &LogicalPlan) -> bool {
    let LogicalPlan::TableScan(scan) = node else { return false };
    source_as_provider(&scan.source).is_ok_and(|provider| {
        provider.downcast_ref::<ChangesTableProvider>().is_some_and(|feed| feed.follow.is_some())
    })
}
