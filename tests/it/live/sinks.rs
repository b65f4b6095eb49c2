//! `Delivery` into a sink of the user's own.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use datafusion_iceberg_changes::{
    ChangeFeed, ChangesOptions, Cursor, Delivery, Ending, Error, FeedStep, Result, Sink,
    SinkCursor, TableSource,
};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::replica::{THREE_COMMITS, changes, insert, three_commits, to_json};
use crate::harness::session;
use crate::support::{Mode, TestTable, orders};

/// Keeps the changes of each transaction, with the cursor.
#[derive(Default)]
struct Journal {
    cursor: Option<Cursor>,
    committed: Vec<Vec<String>>,
    open: Vec<String>,
    calls: usize,
    fails_at: Vec<usize>,
    stop_at_write: Option<oneshot::Sender<()>>,
}

impl Journal {
    fn call(&mut self) -> Result<()> {
        self.calls += 1;
        if self.fails_at.contains(&self.calls) {
            return Err(Error::Unavailable("the journal is down".to_owned().into()));
        }
        Ok(())
    }
}

#[async_trait]
impl Sink for Journal {
    async fn cursor(&mut self) -> Result<SinkCursor> {
        self.call().map(|()| self.cursor.clone().into())
    }

    async fn begin(&mut self, step: &FeedStep) -> Result<()> {
        self.open.extend(step.is_reload.then(|| "RELOAD".to_owned()));
        self.call()
    }

    async fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        self.stop_at_write = None;
        self.open.extend(changes(&to_json(rows)));
        self.call()
    }

    /// It fails before it commits, and also after, as when an answer is lost.
    async fn commit(&mut self, expected: Option<&Cursor>, next: &Cursor) -> Result<()> {
        assert_eq!(expected, self.cursor.as_ref());
        self.call()?;
        self.committed.push(std::mem::take(&mut self.open));
        self.cursor = Some(next.clone());
        self.call()
    }

    async fn abort(&mut self) -> Result<()> {
        self.open.clear();
        Ok(())
    }
}

fn feed(table: &TestTable) -> ChangeFeed {
    ChangeFeed::new(TableSource::path(table.path()), ChangesOptions::new())
        .with_retries(2, Duration::from_millis(1))
}

#[tokio::test]
async fn a_sink_that_fails_at_any_call_gets_each_row_once() {
    let ((table, _), ctx) = (three_commits(2), session());
    for merges in [false, true] {
        for failing in 1.. {
            let mut journal = Journal { fails_at: vec![failing], ..Journal::default() };
            let delivery = Delivery::new(feed(&table)).with_sink_retries(1);
            let delivery = if merges { delivery.with_merged_steps() } else { delivery };
            assert_eq!(delivery.run(&ctx, &mut journal).await.unwrap(), Ending::Complete);
            assert_eq!(journal.committed.concat(), THREE_COMMITS, "call {failing}");
            assert_eq!(journal.committed.len(), if merges { 1 } else { 3 });
            if failing > journal.calls {
                break;
            }
        }
    }
}

#[tokio::test]
async fn retries_of_a_sink_are_bounded() {
    let (table, _) = three_commits(2);
    let mut journal = Journal { fails_at: (1..99).collect(), ..Journal::default() };
    let outcome =
        Delivery::new(feed(&table)).with_sink_retries(2).run(&session(), &mut journal).await;
    assert!(matches!(outcome, Err(Error::Unavailable(_))), "{outcome:?}");
    assert_eq!(journal.calls, 3);
}

#[tokio::test]
async fn each_commit_is_reported() {
    let (table, [first, second, third]) = three_commits(2);
    let reports = Arc::new(Mutex::new(Vec::new()));
    let seen = reports.clone();
    let delivery = Delivery::new(feed(&table)).with_reports(move |report| {
        assert!(report.lag > Duration::from_secs(3600), "the table was written in 2024");
        seen.lock().push((report.cursor.snapshot_id.unwrap(), report.rows, report.steps_left));
    });
    // A delivery can be a task of its own.
    let run = async move { delivery.run(&session(), &mut Journal::default()).await };
    tokio::spawn(run).await.unwrap().unwrap();
    assert_eq!(*reports.lock(), [(first, 2, 2), (second, 2, 1), (third, 1, 0)]);
}

#[tokio::test]
async fn a_stop_within_a_step_aborts_it() {
    let ((table, _), (sender, stop)) = (three_commits(2), oneshot::channel());
    let mut journal = Journal { stop_at_write: Some(sender), ..Journal::default() };
    let delivery = Delivery::new(feed(&table)).with_stop(async { drop(stop.await) });
    assert_eq!(delivery.run(&session(), &mut journal).await.unwrap(), Ending::Stopped);
    assert!(journal.open.is_empty() && journal.committed.is_empty());
}

#[tokio::test]
async fn a_sink_that_can_reload_outlasts_an_expiry_and_a_new_table() {
    let ((mut table, _), mut journal) = (three_commits(2), Journal::default());
    let mut deliver = async |table: &TestTable| {
        Delivery::new(feed(table).with_reloads()).run(&session(), &mut journal).await.unwrap();
        std::mem::take(&mut journal.committed)
    };
    assert_eq!(deliver(&table).await, [["RELOAD", "INSERT 1"]]);
    insert(&mut table, 3);
    assert_eq!(deliver(&table).await, [["INSERT 3"]]);

    table.commit(|commit| commit.delete(Mode::CopyOnWrite, "id = 1"));
    table.expire(1);
    assert_eq!(deliver(&table).await, [["RELOAD", "INSERT 3"]]);

    let mut created_again = TestTable::new(2, orders());
    assert_eq!(deliver(&created_again).await, [["RELOAD"]]);
    assert!(deliver(&created_again).await.is_empty());
    insert(&mut created_again, 7);
    assert_eq!(deliver(&created_again).await, [["INSERT 7"]]);
}
