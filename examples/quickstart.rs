//! Inserts, an update and deletes from an Iceberg table that Spark wrote.
//!
//! `cargo run --example quickstart`

use datafusion::assert_batches_eq;
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{TableSource, register, register_table};

const TABLE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/tables/copy_on_write/table");

const QUERY: &str = "\
SELECT _change_ordinal AS step, _change_type, id, name, country, amount
FROM changes('orders', 'seq:1', 'seq:4', key => 'id')
ORDER BY step, id, amount";

#[tokio::main]
async fn main() -> Result<()> {
    let ctx = SessionContext::new();
    register(&ctx)?;
    register_table(&ctx, "orders", TableSource::path(TABLE)).await?;

    let changes = ctx.sql(QUERY).await?.collect().await?;
    println!("{QUERY}\n\n{}", arrow::util::pretty::pretty_format_batches(&changes)?);

    assert_batches_eq!(
        [
            "+------+---------------+----+------+---------+--------+",
            "| step | _change_type  | id | name | country | amount |",
            "+------+---------------+----+------+---------+--------+",
            "| 0    | INSERT        | 7  | Gus  | SE      | 70     |",
            "| 0    | INSERT        | 8  | Hal  | NO      | 80     |",
            "| 1    | UPDATE_BEFORE | 2  | Bo   | NO      | 20     |",
            "| 1    | UPDATE_AFTER  | 2  | Bo   | NO      | 21     |",
            "| 2    | DELETE        | 4  | Di   |         | 40     |",
            "| 2    | DELETE        | 7  | Gus  | SE      | 70     |",
            "+------+---------------+----+------+---------+--------+",
        ],
        &changes
    );
    Ok(())
}
