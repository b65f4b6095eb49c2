//! Writes batches in the chosen format, as they come.

mod diff;
mod json;
mod text;

use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::ipc::writer::StreamWriter;
use clap::ValueEnum;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use crate::failure::{Failure, Result};
pub use text::escape_controls;

/// A table is laid out whole, so a longer result is printed as several.
const ROWS_PER_TABLE: usize = 10_000;
const ROW_GROUP_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// Aligned columns
    Table,
    /// One JSON object per line
    #[value(alias = "json", alias = "ndjson")]
    Jsonl,
    /// With a header; nested values as JSON
    Csv,
    /// An Arrow IPC stream
    Arrow,
    /// One Parquet file
    Parquet,
    /// Events in red and green, for `read --events`
    Diff,
}

impl Format {
    pub fn choose(asked: Option<Format>, on_terminal: bool, of_events: bool) -> Result<Self> {
        match asked {
            None => Ok(if on_terminal { Format::Table } else { Format::Jsonl }),
            Some(Format::Diff) if !of_events => {
                Err(Failure::WrongFlags("--format diff needs `read --events`".to_owned()))
            }
            Some(binary @ (Format::Arrow | Format::Parquet)) if on_terminal => {
                Err(Failure::WrongFlags(format!(
                    "--format {binary} is binary; redirect it to a file or pipe"
                )))
            }
            Some(format) => Ok(format),
        }
    }

    pub fn is_readable_only_at_end(self) -> bool {
        self == Format::Parquet
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

pub struct Target {
    pub file: File,
    pub is_terminal: bool,
}

impl Target {
    /// Stdout as a file, since `io::Stdout` would search all that it writes for line ends.
    pub fn stdout() -> io::Result<Self> {
        #[cfg(unix)]
        let handle = std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?;
        #[cfg(windows)]
        let handle =
            std::os::windows::io::AsHandle::as_handle(&io::stdout()).try_clone_to_owned()?;
        Ok(Target { is_terminal: handle.is_terminal(), file: handle.into() })
    }
}

pub struct Output {
    schema: SchemaRef,
    on_terminal: bool,
    /// A second handle on the target, for syncing.
    file: File,
    writer: Writer,
}

type Sink = BufWriter<File>;

enum Writer {
    Table { sink: Sink, pending: Vec<RecordBatch>, printed: bool },
    Jsonl(Sink),
    Csv(Sink),
    Diff(Sink, diff::Painter),
    Arrow(Box<StreamWriter<Sink>>),
    Parquet(Box<ArrowWriter<Sink>>),
}

impl Output {
    pub fn new(format: Format, target: Target, schema: SchemaRef) -> Result<Self> {
        let Target { file, is_terminal } = target;
        let mut sink = BufWriter::with_capacity(64 << 10, file.try_clone()?);
        let writer = match format {
            Format::Table => Writer::Table { sink, pending: Vec::new(), printed: false },
            Format::Jsonl => Writer::Jsonl(sink),
            Format::Diff => Writer::Diff(sink, diff::Painter::new(is_terminal)),
            Format::Csv => {
                text::write_csv_header(&mut sink, &schema, is_terminal)?;
                Writer::Csv(sink)
            }
            Format::Arrow => Writer::Arrow(Box::new(StreamWriter::try_new(sink, &schema)?)),
            Format::Parquet => {
                let properties = WriterProperties::builder()
                    .set_compression(Compression::SNAPPY)
                    .set_max_row_group_bytes(Some(ROW_GROUP_BYTES));
                let writer = ArrowWriter::try_new(sink, schema.clone(), Some(properties.build()))?;
                Writer::Parquet(Box::new(writer))
            }
        };
        Ok(Output { schema, on_terminal: is_terminal, file, writer })
    }

    /// Prepares for batches in `schema`; false if the format's schema is fixed and differs.
    pub fn adopt(&mut self, schema: &SchemaRef) -> Result<bool> {
        if self.schema != *schema {
            if matches!(self.writer, Writer::Csv(_) | Writer::Arrow(_) | Writer::Parquet(_)) {
                return Ok(false);
            }
            self.flush()?;
            self.schema = schema.clone();
        }
        Ok(true)
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        match &mut self.writer {
            _ if batch.num_rows() == 0 => {}
            Writer::Table { pending, .. } => {
                pending.push(text::printable_cells(batch)?);
                if pending.iter().map(RecordBatch::num_rows).sum::<usize>() >= ROWS_PER_TABLE {
                    self.flush()?;
                }
            }
            Writer::Jsonl(sink) => json::write_lines(sink, batch, self.on_terminal)?,
            Writer::Csv(sink) => text::write_csv_rows(sink, batch, self.on_terminal)?,
            Writer::Diff(sink, painter) => painter.write(sink, batch)?,
            Writer::Arrow(writer) => writer.write(batch)?,
            Writer::Parquet(writer) => writer.write(batch)?,
        }
        Ok(())
    }

    /// Makes all rows so far readable, in every format but Parquet.
    pub fn flush(&mut self) -> Result<()> {
        match &mut self.writer {
            Writer::Table { sink, pending, printed } => {
                if !pending.is_empty() {
                    text::write_table(sink, &std::mem::take(pending))?;
                    *printed = true;
                }
                sink.flush()?;
            }
            Writer::Jsonl(sink) | Writer::Csv(sink) | Writer::Diff(sink, _) => sink.flush()?,
            Writer::Arrow(writer) => writer.flush()?,
            Writer::Parquet(_) => {}
        }
        Ok(())
    }

    pub fn flush_durably(&mut self) -> Result<()> {
        self.flush()?;
        sync(&self.file)
    }

    pub fn finish(mut self) -> Result<()> {
        self.flush()?;
        match self.writer {
            Writer::Table { mut sink, printed: false, .. } => {
                let header = text::printable_cells(&RecordBatch::new_empty(self.schema))?;
                text::write_table(&mut sink, &[header])?;
                sink.flush()?;
            }
            Writer::Arrow(mut writer) => writer.finish()?,
            Writer::Parquet(writer) => writer.into_inner()?.flush()?,
            _ => {}
        }
        Ok(())
    }

    pub fn finish_durably(self) -> Result<()> {
        let file = self.file.try_clone()?;
        self.finish()?;
        sync(&file)
    }

    /// Ends the output so that it does not look complete, and returns `failure`.
    pub fn abandon(self, failure: Failure) -> Failure {
        match self.writer {
            // Readers take the end of input for the end of the stream, but not within a message.
            Writer::Arrow(mut writer) => {
                const START_OF_A_MESSAGE: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 8, 0, 0, 0];
                writer.get_mut().write_all(&START_OF_A_MESSAGE).ok();
            }
            // A header alone would read as an empty result.
            Writer::Csv(sink) => drop(sink.into_parts()),
            _ => {}
        }
        failure
    }
}

/// Pipes and terminals have nothing to sync.
fn sync(file: &File) -> Result<()> {
    if file.metadata()?.is_file() {
        file.sync_data()?;
    }
    Ok(())
}
