//! The format and style that suit stdout.

use std::io::IsTerminal;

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
            Err(Failure::WrongFlags(format!("--format {format} is only for `read`")))
        }
        Some(format) if format.is_binary() && on_terminal => Err(Failure::WrongFlags(format!(
            "--format {format} is binary; redirect it to a file or pipe"
        ))),
        Some(format) => Ok(format),
    }
}
