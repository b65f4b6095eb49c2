//! The engine's log lines, which wait in a queue until a Python thread hands them to `logging`.

use std::collections::VecDeque;
use std::fmt::{self, Write};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

/// Older lines give way, if no Python thread comes by.
const MOST_LINES: usize = 10_000;

static LINES: Mutex<VecDeque<Line>> = Mutex::new(VecDeque::new());

struct Line {
    /// As `logging` numbers it.
    level: u8,
    text: String,
}

struct Queue;

impl<S: Subscriber> Layer<S> for Queue {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            _ => 20,
        };
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            match field.name() {
                "message" => write!(text, "{value:?}").ok(),
                name => write!(text, " {name}={value:?}").ok(),
            };
        });
        let mut lines = LINES.lock();
        if lines.len() == MOST_LINES {
            lines.pop_front();
        }
        lines.push_back(Line { level, text });
    }
}

/// The subscriber and the panic hook are this module's own, and no other extension's.
pub fn collect_logs() {
    let targets = Targets::new()
        .with_target("datafusion_iceberg_changes", Level::INFO)
        .with_target(env!("CARGO_CRATE_NAME"), Level::INFO);
    tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(Queue).with(targets),
    )
    .ok();
    // A panic, as of a decoder on a corrupt file, becomes an exception and is not printed too.
    std::panic::set_hook(Box::new(|_| {}));
}

/// Hands the waiting lines to the logger `iceberg_changes`.
pub fn forward_logs(py: Python<'_>) -> PyResult<()> {
    let lines = std::mem::take(&mut *LINES.lock());
    for Line { level, text } in lines {
        let logger = py.import("logging")?.call_method1("getLogger", ("iceberg_changes",))?;
        logger.call_method1("log", (level, text))?;
    }
    Ok(())
}
