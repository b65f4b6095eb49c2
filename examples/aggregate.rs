//! Keeps totals by country up to date from an Iceberg table's changes, without scanning it again.
//!
//! `cargo run --example aggregate`

use arrow::util::pretty::pretty_format_batches;
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{TableSource, register, register_table};

const TABLE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/tables/position_deletes/table");

#[tokio::main]
async fn main() -> Result<()> {
    let ctx = SessionContext::new();
    register(&ctx)?;
    let source = TableSource::path(TABLE);
    register_table(&ctx, "orders", source.clone()).await?;
    ctx.sql("CREATE TABLE totals (country VARCHAR, orders BIGINT, amount BIGINT)").await?;

    // A real job would poll for the current snapshot. This one catches up every third commit.
    let mut cursor = "NULL".to_owned();
    for snapshot in source.load(&ctx.state()).await?.snapshots().iter().step_by(3) {
        let to = snapshot.snapshot_id.to_string();
        refresh(&ctx, &cursor, &to).await?;
        cursor = to;
        let totals = show(&ctx, "SELECT * FROM totals ORDER BY country").await?;
        println!("after commit {}:\n{totals}", snapshot.sequence_number);
    }

    let from_scratch = "SELECT country, count(*) AS orders, coalesce(sum(amount), 0) AS amount
                        FROM orders GROUP BY country ORDER BY country";
    let totals = show(&ctx, "SELECT * FROM totals ORDER BY country").await?;
    assert_eq!(totals, show(&ctx, from_scratch).await?);
    Ok(())
}

/// Adds the window's inserts to `totals`, and subtracts its deletes.
///
/// `net` skips the rows that came and went, and `columns` the edits that no total depends on.
async fn refresh(ctx: &SessionContext, from: &str, to: &str) -> Result<()> {
    let statement = format!(
        "CREATE OR REPLACE TABLE totals AS
         WITH signed AS (
             SELECT country, amount, CASE _change_type WHEN 'INSERT' THEN 1 ELSE -1 END AS sign
             FROM changes('orders', {from}, {to}, net => true, columns => 'country, amount')
         )
         SELECT * FROM (
         SELECT country, sum(orders) AS orders, coalesce(sum(amount), 0) AS amount
         FROM (SELECT * FROM totals UNION ALL SELECT country, sign, sign * amount FROM signed)
         GROUP BY country) WHERE orders > 0"
    );
    ctx.sql(&statement).await?;
    Ok(())
}

async fn show(ctx: &SessionContext, query: &str) -> Result<String> {
    Ok(pretty_format_batches(&ctx.sql(query).await?.collect().await?)?.to_string())
}
