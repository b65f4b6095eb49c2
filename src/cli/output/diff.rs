//! The `diff` format: each event as a red line for its old row and a green one for its new row.
//!
//! ```text
//! @@ snapshot 7730215 at 2025-06-01T12:00:00Z
//! -  id=7  *status="open"
//! +  id=7  *status="shipped"
//! ```

use std::io::Write;

use anstyle::{AnsiColor, Style};
use arrow::array::{Array, AsArray, RecordBatch, StructArray};
use arrow::json::writer::NullableEncoder;
use arrow::util::display::array_value_to_string;

use super::{escape_controls, json};
use crate::failure::{Failure, Result};

/// Paints events, with a heading for each step. A step's batches hold no other step's rows.
pub struct Painter {
    coloured: bool,
    last_ordinal: Option<String>,
}

impl Painter {
    /// Follows the `NO_COLOR` and `CLICOLOR_FORCE` conventions.
    pub fn new(on_terminal: bool) -> Self {
        let is_set =
            |name| std::env::var_os(name).is_some_and(|value| !value.is_empty() && value != "0");
        let coloured = !is_set("NO_COLOR") && (on_terminal || is_set("CLICOLOR_FORCE"));
        Painter { coloured, last_ordinal: None }
    }

    pub fn write(&mut self, out: &mut impl Write, events: &RecordBatch) -> Result<()> {
        let not_events = || Failure::Error("--format diff needs events".to_owned());
        let column = |name| events.column_by_name(name).ok_or_else(not_events);
        let first = |name| Ok::<_, Failure>(array_value_to_string(column(name)?, 0)?);
        let ordinal = Some(first("ordinal")?);
        if self.last_ordinal != ordinal {
            let style = self.style(AnsiColor::Cyan.on_default());
            writeln!(
                out,
                "{style}@@ snapshot {} at {}{style:#}",
                first("snapshot")?,
                first("ts")?
            )?;
            self.last_ordinal = ordinal;
        }
        let mut before = Rows::new(column("before")?.as_struct_opt().ok_or_else(not_events)?)?;
        let mut after = Rows::new(column("after")?.as_struct_opt().ok_or_else(not_events)?)?;
        let names: Vec<_> =
            after.array.fields().iter().map(|field| escape_controls(field.name(), &[])).collect();
        for event in 0..events.num_rows() {
            let (old, new) = (before.values(event), after.values(event));
            for (sign, colour, row, other) in
                [('-', AnsiColor::Red, &old, &new), ('+', AnsiColor::Green, &new, &old)]
            {
                let Some(row) = row else { continue };
                let plain = self.style(colour.on_default());
                let marked = self.style(colour.on_default().bold().underline());
                write!(out, "{plain}{sign}{plain:#}")?;
                for (index, (name, value)) in names.iter().zip(row).enumerate() {
                    match other.as_ref().is_some_and(|other| other[index] != *value) {
                        true => write!(out, "  {marked}*{name}={value}{marked:#}")?,
                        false => write!(out, "  {plain}{name}={value}{plain:#}")?,
                    }
                }
                writeln!(out)?;
            }
        }
        Ok(())
    }

    fn style(&self, style: Style) -> Style {
        if self.coloured { style } else { Style::new() }
    }
}

/// The `before` or `after` column.
struct Rows<'a> {
    array: &'a StructArray,
    encoders: Vec<NullableEncoder<'a>>,
}

impl<'a> Rows<'a> {
    fn new(array: &'a StructArray) -> Result<Self> {
        let columns = array.fields().iter().zip(array.columns());
        let encoders = columns.map(|(field, column)| json::encoder(field, column));
        Ok(Rows { array, encoders: encoders.collect::<Result<_>>()? })
    }

    fn values(&mut self, row: usize) -> Option<Vec<String>> {
        let value = |encoder: &mut NullableEncoder<'_>| {
            let mut text = Vec::new();
            json::encode(encoder, row, &mut text);
            json::escape_for_terminal(&text)
        };
        self.array.is_valid(row).then(|| self.encoders.iter_mut().map(value).collect())
    }
}
