//! The keep-deletes rule among an engine's own rules, and without its own.

use std::sync::Arc;

use datafusion::common::DFSchemaRef;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::datasource::{ViewTable, provider_as_source, source_as_provider};
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{
    Expr, Extension, LogicalPlan, LogicalPlanBuilder, TableScan, UserDefinedLogicalNodeCore, col,
    lit,
};
use datafusion::optimizer::{Analyzer, AnalyzerRule, Optimizer};
use datafusion::physical_plan::collect;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::register;

use super::wrappers::{Wrapper, Wrapping};
use super::{ask, assert_refused, embedded, register_two_deletes, two_deletes};
use crate::harness::Outcome;
use crate::support::lines;

const ADVICE: &str = "`datafusion_iceberg_changes::register(&ctx)?;`";

/// Replaces each scan.
#[derive(Debug)]
struct OnScans(fn(TableScan) -> Result<LogicalPlan>);

impl AnalyzerRule for OnScans {
    fn name(&self) -> &str {
        "on_scans"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let changed = plan.transform_up_with_subqueries(|plan| match plan {
            LogicalPlan::TableScan(scan) => self.0(scan).map(Transformed::yes),
            other => Ok(Transformed::no(other)),
        });
        Ok(changed?.data)
    }
}

fn only_sweden(scan: TableScan) -> Result<LogicalPlan> {
    LogicalPlanBuilder::from(LogicalPlan::TableScan(scan))
        .filter(col("country").eq(lit("SE")))?
        .build()
}

fn masked_names(scan: TableScan) -> Result<LogicalPlan> {
    let columns = scan.projected_schema.columns().into_iter().map(|column| match &*column.name {
        "name" => lit("***").alias_qualified(column.relation, "name"),
        _ => Expr::Column(column),
    });
    LogicalPlanBuilder::from(LogicalPlan::TableScan(scan)).project(columns)?.build()
}

fn wrapped(scan: TableScan) -> Result<LogicalPlan> {
    let wrapper = Wrapper::new(source_as_provider(&scan.source)?, Wrapping::HoldsBack);
    Ok(LogicalPlan::TableScan(TableScan { source: provider_as_source(Arc::new(wrapper)), ..scan }))
}

/// Sessions with the feed `f`, and `rule` added before and after `register`.
async fn sessions_with(rule: fn(TableScan) -> Result<LogicalPlan>) -> [SessionContext; 2] {
    let (before, after) = (SessionContext::new(), SessionContext::new());
    before.add_analyzer_rule(Arc::new(OnScans(rule)));
    for ctx in [&before, &after] {
        register(ctx).unwrap();
        register_two_deletes(ctx).await;
    }
    after.add_analyzer_rule(Arc::new(OnScans(rule)));
    [before, after]
}

#[tokio::test]
async fn a_filter_that_another_rule_adds_is_never_widened() {
    for ctx in sessions_with(only_sweden).await {
        for rest in ["", "WHERE country = 'SE'", "WHERE country IN (SELECT 'SE')"] {
            assert_eq!(ask(&ctx, &format!("SELECT name FROM f {rest}")).await, "Gus");
        }
        // This divides by zero on the hidden row alone.
        assert_eq!(ask(&ctx, "SELECT name FROM f WHERE 30 / (amount - 40) = 1").await, "Gus");
    }
}

#[tokio::test]
async fn a_filter_does_not_pass_under_a_mask() {
    for ctx in sessions_with(masked_names).await {
        assert_eq!(ask(&ctx, "SELECT id FROM f WHERE name = 'Gus'").await, "");
        assert_eq!(ask(&ctx, "SELECT id FROM f WHERE country = 'SE'").await, "4,7");
    }
}

#[tokio::test]
async fn a_rule_may_wrap_the_provider() {
    for ctx in sessions_with(wrapped).await {
        assert_eq!(ask(&ctx, "SELECT id FROM f WHERE country = 'SE'").await, "4,7");
        // Its plan is analyzed twice, and the join's condition stays plain SQL.
        let join = "SELECT id FROM f JOIN (VALUES (4), (7)) v(n) ON id = n AND country = 'SE'";
        ctx.sql(&format!("CREATE TABLE joined AS {join}")).await.unwrap();
        assert_eq!(ask(&ctx, "SELECT id FROM joined").await, "7");
    }
}

#[tokio::test]
async fn a_scan_without_the_rules_is_an_error_unless_the_caller_chose() {
    let ctx = SessionContext::new();
    register_two_deletes(&ctx).await;
    assert_refused(&ctx, "SELECT id FROM f WHERE country IN (SELECT 'SE')", ADVICE).await;
    assert_refused(&ctx, "SELECT id FROM f", ADVICE).await;

    let feed = two_deletes(&ctx).await;
    ctx.register_table("pushed", Arc::new(feed.clone().with_pushed_filters_only())).unwrap();
    ctx.register_table("plain", Arc::new(feed.with_plain_sql())).unwrap();
    assert_eq!(ask(&ctx, "SELECT id FROM pushed WHERE country = 'SE'").await, "4,7");
    assert_eq!(ask(&ctx, "SELECT id FROM plain WHERE country = 'SE'").await, "7");

    // A plan that was optimized without the rules may have lost the delete already.
    ctx.sql("PREPARE q AS SELECT id FROM f WHERE country IN (SELECT 'SE')").await.unwrap();
    register(&ctx).unwrap();
    assert_refused(&ctx, "EXECUTE q", ADVICE).await;
    assert_eq!(ask(&ctx, "SELECT id FROM pushed WHERE country IN (SELECT 'SE')").await, "4,7");
}

#[tokio::test]
async fn replaced_rule_lists_are_an_error_that_register_mends() {
    let replacements: [fn(SessionStateBuilder) -> SessionStateBuilder; 2] = [
        |builder| builder.with_analyzer_rules(Analyzer::new().rules),
        |builder| builder.with_optimizer_rules(Optimizer::new().rules),
    ];
    for replace in replacements {
        let whole = embedded().await;
        register_two_deletes(&whole).await;
        let wrapper = Wrapper::new(Arc::new(two_deletes(&whole).await), Wrapping::HandsOn);
        whole.register_table("wrapped", Arc::new(wrapper)).unwrap();
        let ctx = SessionContext::from(replace(whole.state().into()).build());
        let query = |table| format!("SELECT id FROM {table} WHERE country IN (SELECT 'SE')");
        for table in ["f", "wrapped"] {
            assert_eq!(ask(&whole, &query(table)).await, "4,7");
            assert_refused(&ctx, &query(table), ADVICE).await;
        }
        register(&ctx).unwrap();
        assert_eq!(ask(&ctx, &query("f")).await, "4,7");
    }
}

#[tokio::test]
async fn the_filters_of_a_scan_that_was_built_by_hand_keep_deletes() {
    let ctx = embedded().await;
    let source = provider_as_source(Arc::new(two_deletes(&ctx).await));
    let filters = vec![col("country").eq(lit("NO"))];
    let scan = LogicalPlanBuilder::scan_with_filters("f", source, Some(vec![0]), filters).unwrap();
    let frame = ctx.execute_logical_plan(scan.build().unwrap()).await.unwrap();
    assert_eq!(Outcome::of(frame).await.unwrap().rows(), ["4"]);
}

#[tokio::test]
async fn a_filter_on_a_view_of_an_optimized_plan_keeps_deletes() {
    let ctx = embedded().await;
    register_two_deletes(&ctx).await;
    let frame =
        ctx.sql("SELECT * FROM f WHERE amount IN (SELECT 40 UNION SELECT 70)").await.unwrap();
    let view = ViewTable::new(frame.into_optimized_plan().unwrap(), None);
    ctx.register_table("cached", Arc::new(view)).unwrap();
    for predicate in ["country = 'NO'", "country IN (SELECT 'NO')"] {
        assert_eq!(ask(&ctx, &format!("SELECT id FROM cached WHERE {predicate}")).await, "4");
    }
}

/// A node that passes its input's rows on.
#[derive(Debug, PartialEq, Eq, PartialOrd, Hash)]
struct Metered(LogicalPlan);

impl UserDefinedLogicalNodeCore for Metered {
    fn name(&self) -> &str {
        "Metered"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.0]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.0.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        vec![]
    }

    fn fmt_for_explain(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Metered")
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Self(inputs.remove(0)))
    }
}

#[tokio::test]
async fn a_filter_above_an_engines_own_node_keeps_deletes() {
    let metered = |scan| {
        Ok(LogicalPlan::Extension(Extension {
            node: Arc::new(Metered(LogicalPlan::TableScan(scan))),
        }))
    };
    let [ctx, _] = sessions_with(metered).await;
    for predicate in ["country = 'NO'", "country IN (SELECT 'NO')"] {
        let frame = ctx.sql(&format!("SELECT id FROM f WHERE {predicate}")).await.unwrap();
        let unmetered = frame.into_optimized_plan().unwrap().transform_up(|plan| match &plan {
            LogicalPlan::Extension(_) => Ok(Transformed::yes(plan.inputs()[0].clone())),
            _ => Ok(Transformed::no(plan)),
        });
        let (state, plan) = (ctx.state(), unmetered.unwrap().data);
        let plan = state.query_planner().create_physical_plan(&plan, &state).await.unwrap();
        assert_eq!(lines(&collect(plan, ctx.task_ctx()).await.unwrap()), ["4"]);
    }
}
