//! What the command says on stderr, as text or as JSON.

use std::io::{IsTerminal, Write};
use std::sync::OnceLock;

use clap::ValueEnum;
use datafusion_iceberg_changes::escape_controls;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// The target of the line for each step.
pub const STEPS: &str = "iceberg_changes::steps";

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

static FORMAT: OnceLock<LogFormat> = OnceLock::new();

/// Logs our own warnings and maybe each step, or else what `RUST_LOG` asks for.
pub fn log_to_stderr(format: LogFormat, logs_steps: bool) {
    FORMAT.set(format).ok();
    let asked = std::env::var("RUST_LOG").ok().filter(|targets| !targets.is_empty());
    let targets = asked.and_then(|targets| targets.parse().ok()).unwrap_or_else(|| {
        Targets::new()
            .with_target("datafusion_iceberg_changes", LevelFilter::WARN)
            .with_target(STEPS, if logs_steps { LevelFilter::INFO } else { LevelFilter::OFF })
    });
    let terminal = std::io::stderr().is_terminal();
    let stderr = move || {
        let mut stderr = std::io::stderr();
        if terminal {
            // Takes the line from the progress display.
            stderr.write_all(b"\r\x1b[2K").ok();
        }
        stderr
    };
    let lines = tracing_subscriber::fmt::layer().with_writer(stderr).with_ansi(false);
    let lines = lines.with_target(false).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => {
            lines.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed()
        }
    };
    tracing_subscriber::registry().with(lines).with(targets).init();
}

/// No `RUST_LOG` hides it.
pub fn print_error(message: &str) {
    let message = escape_controls(message, &['\n']);
    let line = match FORMAT.get().copied().unwrap_or_default() {
        LogFormat::Text => format!("error: {message}\n"),
        LogFormat::Json => {
            let now = chrono::Utc::now();
            format!(
                "{}\n",
                serde_json::json!({"timestamp": now, "level": "ERROR", "message": message})
            )
        }
    };
    std::io::stderr().write_all(line.as_bytes()).ok();
}
