//! The format and style that suit stdout.

use std::io::{IsTerminal, Write};

use chrono::DateTime;

use datafusion_iceberg_changes::{OutputFormat, OutputStyle};

use crate::cli::failure::{Failure, Result};

/// Follows the `NO_COLOR` and `CLICOLOR_FORCE` conventions.
pub fn style() -> OutputStyle {
    let is_set =
        |name| std::env::var_os(name).is_some_and(|value| !value.is_empty() && value != "0");
    let mut style = OutputStyle::default();
    style.on_terminal = std::io::stdout().is_terminal();
    style.coloured = !is_set("NO_COLOR") && (style.on_terminal || is_set("CLICOLOR_FORCE"));
    style
}

pub fn choose_format(
    asked: Option<OutputFormat>,
    on_terminal: bool,
    of_events: bool,
) -> Result<OutputFormat> {
    match asked {
        None => Ok(if on_terminal { OutputFormat::Table } else { OutputFormat::Jsonl }),
        Some(OutputFormat::Diff) if !of_events => {
            Err(Failure::WrongFlags("--format diff needs `read --events`".to_owned()))
        }
        Some(format) if format.is_debezium() && !of_events => {
            Err(Failure::WrongFlags(format!("--format {format} is only for `read` and `diff`")))
        }
        Some(format) if format.is_binary() && on_terminal => Err(Failure::WrongFlags(format!(
            "--format {format} is binary; redirect it to a file or pipe"
        ))),
        Some(format) => Ok(format),
    }
}

pub fn print(line: &str) -> Result<()> {
    writeln!(std::io::stdout(), "{}", line.trim_end()).map_err(|error| match error.kind() {
        std::io::ErrorKind::BrokenPipe => Failure::ClosedPipe,
        _ => error.into(),
    })
}

/// A commit's time, to the second.
pub fn time(timestamp_ms: i64) -> String {
    let time = DateTime::from_timestamp_millis(timestamp_ms);
    time.map_or_else(String::new, |time| time.format("%FT%TZ").to_string())
}
