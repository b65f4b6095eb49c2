//! What an operator sees of each table: a log line for each step, and metrics for Prometheus.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use datafusion_iceberg_changes::{CommitReport, escape_controls};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::cli::failure::{Failure, Result};
use crate::cli::logging::STEPS;

const LONGEST_REQUEST: u64 = 64 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Clones share their figures.
#[derive(Clone, Default)]
pub struct Monitor {
    tables: Arc<Mutex<BTreeMap<String, Figures>>>,
}

#[derive(Default)]
struct Figures {
    has_failed: bool,
    commits: u64,
    rows: u64,
    busy: Duration,
    lag: Duration,
    steps_left: usize,
    sequence_number: i64,
    last_success_ms: i64,
}

/// Takes a table's figures along, so that one that has left the catalog does not look stuck.
struct Entry {
    monitor: Monitor,
    table: String,
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.monitor.tables.lock().remove(&self.table);
    }
}

struct Metric {
    name: &'static str,
    help: &'static str,
    value: fn(&Figures) -> f64,
}

const METRICS: [Metric; 8] = [
    Metric {
        name: "up",
        help: "0 from a failure that is lasting or has used its retries, until the table works again.",
        value: |table| u8::from(!table.has_failed).into(),
    },
    Metric {
        name: "commits_total",
        help: "Times that the cursor or position moved.",
        value: |table| table.commits as f64,
    },
    Metric {
        name: "rows_total",
        help: "Rows or events delivered.",
        value: |table| table.rows as f64,
    },
    Metric {
        name: "busy_seconds_total",
        help: "Time spent delivering them.",
        value: |table| table.busy.as_secs_f64(),
    },
    Metric {
        name: "lag_seconds",
        help: "The age of the last commit when it was delivered; 0 once a poll finds nothing new.",
        value: |table| table.lag.as_secs_f64(),
    },
    Metric {
        name: "steps_behind",
        help: "Steps that are known and not yet delivered.",
        value: |table| table.steps_left as f64,
    },
    Metric {
        name: "sequence_number",
        help: "Of the last delivered snapshot.",
        value: |table| table.sequence_number as f64,
    },
    Metric {
        name: "last_success_timestamp_seconds",
        help: "When a step was last delivered, or a poll found nothing new.",
        value: |table| table.last_success_ms as f64 / 1000.0,
    },
];

impl Monitor {
    /// Serves the metrics at `address`, if there is one. A port alone is on loopback.
    pub async fn start(address: Option<&str>) -> Result<Self> {
        let monitor = Monitor::default();
        let Some(address) = address else { return Ok(monitor) };
        let listener = match address.trim_start_matches(':').parse::<u16>() {
            Ok(port) => TcpListener::bind(("127.0.0.1", port)).await,
            Err(_) => TcpListener::bind(address).await,
        };
        let listener = listener.map_err(|error| {
            Failure::Error(format!("cannot serve metrics at {address}: {error}"))
        })?;
        tracing::info!(target: STEPS, "metrics are at http://{}/metrics", listener.local_addr()?);
        tokio::spawn(monitor.clone().serve(listener));
        Ok(monitor)
    }

    /// What to call after each commit of `table`.
    pub fn commits_of(&self, table: &str) -> impl FnMut(&CommitReport) + Send + use<> {
        self.update(table, |_| {});
        let entry = Entry { monitor: self.clone(), table: table.to_owned() };
        move |report| {
            let Entry { monitor, table } = &entry;
            let seconds = |time: Duration| time.as_millis() as f64 / 1000.0;
            tracing::info!(
                target: STEPS,
                table = %escape_controls(table, &[]),
                snapshot_id = report.cursor.snapshot_id.map(tracing::field::display),
                rows = report.rows,
                seconds = seconds(report.elapsed),
                lag_seconds = seconds(report.lag),
                steps_left = report.steps_left,
                "delivered"
            );
            monitor.update(table, |figures| {
                figures.has_failed = false;
                figures.commits += 1;
                figures.rows += report.rows;
                figures.busy += report.elapsed;
                (figures.lag, figures.steps_left) = (report.lag, report.steps_left);
                figures.sequence_number = report.cursor.sequence_number;
                figures.last_success_ms = chrono::Utc::now().timestamp_millis();
            });
        }
    }

    /// What to call after each poll of `table` that finds nothing new.
    pub fn idle_polls_of(&self, table: &str) -> impl FnMut() + Send + use<> {
        let (monitor, table) = (self.clone(), table.to_owned());
        move || {
            monitor.update(&table, |figures| {
                (figures.lag, figures.steps_left, figures.has_failed) = (Duration::ZERO, 0, false);
                figures.last_success_ms = chrono::Utc::now().timestamp_millis();
            });
        }
    }

    pub fn note_failure(&self, table: &str) {
        self.update(table, |figures| figures.has_failed = true);
    }

    fn update(&self, table: &str, change: impl FnOnce(&mut Figures)) {
        change(self.tables.lock().entry(table.to_owned()).or_default());
    }

    async fn serve(self, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((client, _)) => {
                    tokio::spawn(tokio::time::timeout(
                        REQUEST_TIMEOUT,
                        self.clone().answer(client),
                    ));
                }
                // The process may be out of file descriptors.
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        }
    }

    /// Every request gets the metrics.
    async fn answer(self, mut client: TcpStream) -> std::io::Result<()> {
        let mut request = BufReader::new((&mut client).take(LONGEST_REQUEST)).lines();
        while request.next_line().await?.is_some_and(|line| !line.is_empty()) {}
        let body = self.exposition();
        let response = format!(
            "HTTP/1.1 200 OK\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
             Content-Length: {}\r\nConnection: close\r\n\r\n{body}",
            body.len()
        );
        client.write_all(response.as_bytes()).await
    }

    fn exposition(&self) -> String {
        let (tables, mut text) = (self.tables.lock(), String::new());
        for Metric { name, help, value } in METRICS {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let name = format!("iceberg_changes_{name}");
            text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
            for (table, figures) in tables.iter() {
                let table = table.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
                text += &format!("{name}{{table=\"{table}\"}} {}\n", value(figures));
            }
        }
        text
    }
}
