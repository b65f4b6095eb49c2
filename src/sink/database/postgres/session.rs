//! Runs statements. Rows go in by binary `COPY`, which runs as a task while the next are encoded.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{BoxFuture, Either, select};
use futures::{FutureExt, SinkExt};
use itertools::Itertools;
use tokio::sync::{Mutex, mpsc};
use tokio_postgres::SimpleQueryMessage;

use super::binary_copy::{HEADER, TRAILER, encode};
use super::failure::{failed, failed_to};
use super::types::definitions;
use crate::driver::{DriverError, PostgresClient, PostgresServer};
use crate::model::{Error, Result, printable, spawn};
use crate::sink::database::connection::TextRow;
use crate::sink::database::replica::{Column, Rows, name_list};

const QUEUED_BATCHES: usize = 2;
/// When a statement is first asked whether it waits for a lock. The pause doubles from there.
const FIRST_LOOK: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// A role's limits are meant for its queries. A load lasts as long as the store takes to answer.
/// Floats must keep their digits as text, and compiling a wide statement takes longer than running it.
const SETTINGS: &str = "SET LOCAL statement_timeout = 0; \
    SET LOCAL idle_in_transaction_session_timeout = 0; \
    SET LOCAL extra_float_digits = 3; SET LOCAL jit = off; \
    SELECT pg_backend_pid(), CASE WHEN current_setting('transaction_timeout', true) <> '0' \
        THEN set_config('transaction_timeout', '0', true) END";

pub(super) struct Session {
    /// Away only once it is closed.
    client: Option<PostgresClient>,
    watch: LockWatch,
    copy: Option<RunningCopy>,
    /// Whether a statement was sent, and its answer not read.
    is_waiting: bool,
    staging_tables: usize,
}

struct RunningCopy {
    statement: String,
    batches: mpsc::Sender<Vec<u8>>,
    done: BoxFuture<'static, Result<()>>,
}

/// Says who holds the lock that a statement waits for. Only another connection can ask.
struct LockWatch {
    server: PostgresServer,
    lookout: Arc<Mutex<()>>,
    /// The server's process for the open transaction.
    process: Option<String>,
    /// The replicas of that transaction.
    subject: String,
}

/// What the statements of one message gave.
#[derive(Default)]
pub(super) struct Answer {
    pub rows: Vec<TextRow>,
    pub counts: Vec<u64>,
}

impl Session {
    pub async fn connect(server: &PostgresServer, lookout: Arc<Mutex<()>>) -> Result<Self> {
        let cannot = |error| failed_to(&format!("cannot connect to PostgreSQL at {server}"), error);
        let client = Some(server.connect().await.map_err(cannot)?);
        let watch =
            LockWatch { server: server.clone(), lookout, process: None, subject: String::new() };
        Ok(Session { client, watch, copy: None, is_waiting: false, staging_tables: 0 })
    }

    pub fn client(&self) -> Result<&PostgresClient> {
        self.client.as_ref().ok_or_else(|| Error::bug("a closed connection was used"))
    }

    pub async fn begin(&mut self, opening: &str) -> Result<()> {
        let begun = self.run(&format!("{opening}; {SETTINGS}")).await?;
        self.watch.process = begun.rows.concat().into_iter().next();
        Ok(())
    }

    pub fn set_subject(&mut self, subject: String) {
        self.watch.subject = subject;
    }

    pub async fn commit(&mut self) -> Result<()> {
        self.run("COMMIT").await?;
        (self.watch.process, self.staging_tables) = (None, 0);
        Ok(())
    }

    /// Runs any number of statements in one round trip.
    pub async fn run(&mut self, statements: &str) -> Result<Answer> {
        self.flush().await?;
        self.is_waiting = true;
        let messages = self.watch.during(self.client()?.simple_query(statements)).await;
        self.is_waiting = false;
        let mut answer = Answer::default();
        for message in messages.map_err(failed)? {
            match message {
                SimpleQueryMessage::Row(row) => {
                    let text = |at| row.get(at).unwrap_or_default().to_owned();
                    answer.rows.push((0..row.len()).map(text).collect());
                }
                SimpleQueryMessage::CommandComplete(count) => answer.counts.push(count),
                _ => {}
            }
        }
        Ok(answer)
    }

    pub async fn query(&mut self, statement: &str, parameters: &[&str]) -> Result<Vec<TextRow>> {
        self.flush().await?;
        self.is_waiting = true;
        let rows = self.watch.during(self.client()?.select(statement, parameters)).await;
        self.is_waiting = false;
        let rows = rows.map_err(failed)?;
        let texts = rows.iter().map(|row| (0..row.len()).map(|at| row.try_get(at)).collect());
        texts.collect::<Result<_, _>>().map_err(failed)
    }

    pub async fn create_staging(&mut self, columns: &[&Column]) -> Result<String> {
        self.create_temporary(&format!("({}) ON COMMIT DROP", definitions(columns))).await
    }

    pub async fn create_temporary(&mut self, definition: &str) -> Result<String> {
        self.staging_tables += 1;
        let table = format!("pg_temp._iceberg_changes_{}", self.staging_tables);
        self.run(&format!("CREATE TEMPORARY TABLE {table} {definition}")).await?;
        Ok(table)
    }

    /// Frozen rows are visible to every snapshot. Only a table that is new or truncated takes them.
    pub async fn insert(&mut self, table: &str, rows: &Rows, freeze: bool) -> Result<()> {
        let (batch, columns) = (encode(rows)?, name_list(&rows.column_list()));
        let statement =
            format!("COPY {table} ({columns}) FROM STDIN (FORMAT binary, FREEZE {freeze})");
        if self.copy.as_ref().is_none_or(|copy| copy.statement != statement) {
            self.start_copy(statement).await?;
        }
        let copy = self.copy.as_ref().ok_or_else(|| Error::bug("no copy runs"))?;
        let queue = copy.batches.clone();
        if self.watch.during(queue.send(batch)).await.is_err() {
            drop(queue);
            self.flush().await?;
            return Err(Error::bug("a copy ended before its rows did"));
        }
        Ok(())
    }

    async fn start_copy(&mut self, statement: String) -> Result<()> {
        self.flush().await?;
        self.is_waiting = true;
        let sink = self.client()?.copy_in::<_, Bytes>(&statement).await.map_err(failed)?;
        let (batches, mut queue) = mpsc::channel::<Vec<u8>>(QUEUED_BATCHES);
        let done = spawn(async move {
            let mut sink = pin!(sink);
            sink.feed(HEADER.into()).await.map_err(failed)?;
            while let Some(batch) = queue.recv().await {
                sink.feed(batch.into()).await.map_err(failed)?;
            }
            sink.feed(TRAILER.into()).await.map_err(failed)?;
            sink.finish().await.map(drop).map_err(failed)
        });
        self.copy = Some(RunningCopy { statement, batches, done: done.boxed() });
        Ok(())
    }

    pub async fn flush(&mut self) -> Result<()> {
        let Some(RunningCopy { batches, done, .. }) = self.copy.take() else { return Ok(()) };
        drop(batches);
        let outcome = self.watch.during(done).await;
        self.is_waiting = false;
        outcome
    }

    pub async fn close(mut self) {
        let Some(client) = self.client.take() else { return };
        if self.is_waiting {
            client.cancel().await;
        } else {
            client.close().await;
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let (Some(client), true) = (self.client.take(), self.is_waiting)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move { client.cancel().await });
        }
    }
}

impl LockWatch {
    async fn during<T>(&self, statement: impl Future<Output = T>) -> T {
        match select(pin!(statement), self.report_waits().boxed()).await {
            Either::Left((outcome, _)) => outcome,
            Either::Right(((), statement)) => statement.await,
        }
    }

    async fn report_waits(&self) {
        let Some(process) = &self.process else { return };
        let mut pause = FIRST_LOOK;
        loop {
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
            match self.holders(process).await {
                Ok(holders) if holders.is_empty() => {}
                Ok(holders) => {
                    let news = format!("{} waits for a lock that {holders} holds", self.subject);
                    tracing::warn!("{}", printable(&news));
                }
                Err(error) => tracing::debug!("cannot look for locks: {error}"),
            }
        }
    }

    /// Not their queries, which may hold secrets.
    async fn holders(&self, process: &str) -> Result<String, DriverError> {
        const HOLDERS: &str = "SELECT 'process ' || pid || coalesce(' (' || nullif(concat_ws(', ', \
                'user ' || usename, nullif(application_name, ''), state), '') || ')', '') \
            FROM unnest(pg_blocking_pids($1::int)) AS pid LEFT JOIN pg_stat_activity USING (pid)";
        let _alone = self.lookout.lock().await;
        let client = self.server.connect().await?;
        let rows = client.select(HOLDERS, &[process]).await?;
        client.close().await;
        Ok(rows.iter().filter_map(|row| row.try_get::<_, &str>(0).ok()).unique().join(" and "))
    }
}
