//! A sink of one's own: a row count that is stored with its cursor, and so is exact.
//!
//! `cargo run --example sink`

use arrow::array::{AsArray, RecordBatch};
use async_trait::async_trait;
use datafusion::prelude::SessionContext;
use datafusion_iceberg_changes::{
    ChangeFeed, ChangeType, ChangesOptions, Cursor, Delivery, Error, FeedStep, Result, Sink,
    SinkCursor, TableSource,
};

const TABLE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/tables/copy_on_write/table");

#[derive(Default)]
struct RowCount {
    /// A database would keep these two in one transaction.
    rows: i64,
    cursor: Option<Cursor>,
    /// What the open transaction adds.
    pending: i64,
}

#[async_trait]
impl Sink for RowCount {
    async fn cursor(&mut self) -> Result<SinkCursor> {
        Ok(self.cursor.clone().into())
    }

    async fn begin(&mut self, _step: &FeedStep) -> Result<()> {
        Ok(())
    }

    async fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        for label in rows["_change_type"].as_string::<i32>().iter().flatten() {
            self.pending += match label.parse()? {
                ChangeType::Insert | ChangeType::UpdateAfter => 1,
                ChangeType::Delete | ChangeType::UpdateBefore => -1,
            };
        }
        Ok(())
    }

    async fn commit(&mut self, expected: Option<&Cursor>, next: &Cursor) -> Result<()> {
        if self.cursor.as_ref() != expected {
            return Err(Error::Destination("another reader moved the cursor".to_owned().into()));
        }
        self.rows += std::mem::take(&mut self.pending);
        self.cursor = Some(next.clone());
        Ok(())
    }

    async fn abort(&mut self) -> Result<()> {
        self.pending = 0;
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let feed = ChangeFeed::new(TableSource::path(TABLE), ChangesOptions::new());
    let mut count = RowCount::default();
    Delivery::new(feed)
        .with_reports(|report| println!("{} changes in {:.1?}", report.rows, report.elapsed))
        .run(&SessionContext::new(), &mut count)
        .await?;
    println!("the table has {} rows", count.rows);
    Ok(())
}
