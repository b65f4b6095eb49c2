//! Keeps a keyed replica of one country equal to an Iceberg table, commit after commit.
//!
//! `cargo run --example replica`

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use datafusion::error::Result;
use datafusion::prelude::{SessionContext, col};
use datafusion_iceberg_changes::{
    ChangeType, ChangesOptions, ChangesTableProvider, TableSource, register, register_table,
};

const TABLE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/tables/deletion_vectors/table");

/// Names by id.
type Replica = BTreeMap<i64, String>;

#[tokio::main]
async fn main() -> Result<()> {
    let ctx = SessionContext::new();
    register(&ctx)?;
    let (state, source) = (ctx.state(), TableSource::path(TABLE));

    // With `filter`, a row that moves out of Sweden is a delete, and one that moves in an insert.
    let options = ChangesOptions::new().with_filter("country = 'SE'").with_columns(["id", "name"]);
    let mut replica = Replica::new();
    let mut cursor = None;

    // A real job would poll for the current snapshot. This one walks through the table's past.
    for snapshot in source.load(&state).await?.snapshots() {
        let to = snapshot.snapshot_id;
        let feed =
            ChangesTableProvider::try_new(&state, source.clone(), cursor, to, options.clone());
        let in_apply_order = ctx
            .read_table(Arc::new(feed.await?))?
            .sort_by(vec![col("_change_ordinal"), col("_change_type")])?;
        for batch in in_apply_order.collect().await? {
            apply(&mut replica, &batch)?;
        }
        cursor = Some(to);
        println!("after commit {}: {replica:?}", snapshot.sequence_number);
    }

    register_table(&ctx, "orders", source).await?;
    let swedes =
        ctx.sql("SELECT id, name FROM orders WHERE country = 'SE'").await?.collect().await?;
    assert_eq!(replica, swedes.iter().flat_map(entries).collect());
    assert_eq!(replica.values().collect::<Vec<_>>(), ["Cy", "Fay", "Hal", "Ivy"]);
    Ok(())
}

fn apply(replica: &mut Replica, changes: &RecordBatch) -> Result<()> {
    let labels = changes["_change_type"].as_string::<i32>();
    for (row, (id, name)) in entries(changes).enumerate() {
        match labels.value(row).parse()? {
            ChangeType::Insert | ChangeType::UpdateAfter => replica.insert(id, name),
            ChangeType::Delete | ChangeType::UpdateBefore => replica.remove(&id),
        };
    }
    Ok(())
}

fn entries(batch: &RecordBatch) -> impl Iterator<Item = (i64, String)> {
    let (ids, names) = (batch["id"].as_primitive::<Int64Type>(), batch["name"].as_string::<i32>());
    (0..batch.num_rows()).map(|row| (ids.value(row), names.value(row).to_owned()))
}
