//! Refuses the statements that would wait for the end of a live feed outside any optimized plan.

use datafusion::error::Result;
use datafusion::logical_expr::{DdlStatement, LogicalPlan};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::prelude::SessionContext;

use crate::sql::live::never_finishes;
use crate::sql::marks::{follows_table, has_scan};

pub(crate) async fn check_finishes(ctx: &SessionContext, statement: &LogicalPlan) -> Result<()> {
    let (name, input) = match statement {
        LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(create)) => {
            ("CREATE TABLE", &create.input)
        }
        LogicalPlan::Analyze(analyze) => ("EXPLAIN ANALYZE", &analyze.input),
        _ => return Ok(()),
    };
    // Planning any other input here would take its reads out of what ANALYZE counts.
    let follows = has_scan(input, follows_table);
    if follows && ctx.state().create_physical_plan(input).await?.boundedness().is_unbounded() {
        return Err(never_finishes(name).into());
    }
    Ok(())
}
