//! The `diff` format: each event as a red line for its old row and a green one for its new row.
//!
//! ```text
//! @@ snapshot 7730215 at 2025-06-01T12:00:00Z
//! -  id=7  *status="open"
//! +  id=7  *status="shipped"
//! ```

use std::io::Write;

use arrow::array::{Array, AsArray, RecordBatch, StructArray};
use arrow::json::writer::NullableEncoder;
use arrow::util::display::array_value_to_string;

use super::failure::cannot_write;
use super::json;
use crate::model::{Error, Result, escape_controls};

const RED: &str = "\x1b[31m";
const GREEN: &str = "\x1b[32m";
const CYAN: &str = "\x1b[36m";
const BOLD_AND_UNDERLINED: &str = "\x1b[1m\x1b[4m";
const RESET: &str = "\x1b[0m";

/// Writes events, with a heading for each step. A step's batches hold no other step's rows.
pub(super) struct DiffWriter {
    coloured: bool,
    last_ordinal: Option<String>,
}

impl DiffWriter {
    pub fn new(coloured: bool) -> Self {
        DiffWriter { coloured, last_ordinal: None }
    }

    pub fn write(&mut self, out: &mut impl Write, events: &RecordBatch) -> Result<()> {
        let not_events = || Error::invalid("the `diff` format needs events");
        let column = |name| events.column_by_name(name).ok_or_else(not_events);
        let first = |name| Ok::<_, Error>(array_value_to_string(column(name)?, 0)?);
        let ordinal = Some(first("ordinal")?);
        if self.last_ordinal != ordinal {
            let heading = format!("@@ snapshot {} at {}", first("snapshot")?, first("ts")?);
            writeln!(out, "{}", self.paint(&[CYAN], heading)).map_err(cannot_write)?;
            self.last_ordinal = ordinal;
        }
        let mut before = Rows::new(column("before")?.as_struct_opt().ok_or_else(not_events)?)?;
        let mut after = Rows::new(column("after")?.as_struct_opt().ok_or_else(not_events)?)?;
        let names: Vec<_> =
            after.array.fields().iter().map(|field| escape_controls(field.name(), &[])).collect();
        for event in 0..events.num_rows() {
            let (old, new) = (before.values(event), after.values(event));
            for (sign, colour, row, other) in [("-", RED, &old, &new), ("+", GREEN, &new, &old)] {
                let Some(row) = row else { continue };
                let mut cells = vec![self.paint(&[colour], sign.to_owned())];
                for (index, (name, value)) in names.iter().zip(row).enumerate() {
                    cells.push(if other.as_ref().is_some_and(|other| other[index] != *value) {
                        self.paint(&[BOLD_AND_UNDERLINED, colour], format!("*{name}={value}"))
                    } else {
                        self.paint(&[colour], format!("{name}={value}"))
                    });
                }
                writeln!(out, "{}", cells.join("  ")).map_err(cannot_write)?;
            }
        }
        Ok(())
    }

    fn paint(&self, styles: &[&str], text: String) -> String {
        if self.coloured { format!("{}{text}{RESET}", styles.concat()) } else { text }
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
