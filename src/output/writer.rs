//! Writes batches in the chosen format, as they come.

use std::io::{BufWriter, Write};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::ipc::writer::StreamWriter;

use super::debezium::{self, Envelopes};
use super::diff::DiffWriter;
use super::failure::{arrow_failed, cannot_write};
use super::lines::{EncodeLines, LineWriter};
use super::output_format::{OutputFormat, OutputStyle};
use super::parquet::ParquetWriter;
use super::table::TableWriter;
#[cfg(feature = "command")]
use super::xlsx::XlsxWriter;
use super::{csv, json};
use crate::feed::FeedStep;
use crate::model::{Error, Result};

/// Writes batches to `W` in an [`OutputFormat`]. It buffers, and encodes on several threads, so
/// end it with [`finish`](Self::finish) or [`abandon`](Self::abandon).
///
/// ```
/// use arrow::array::record_batch;
/// use datafusion_iceberg_changes::{BatchWriter, OutputFormat, OutputStyle};
/// # use arrow::{array as arrow_array, datatypes as arrow_schema};
///
/// let (batch, mut text) = (record_batch!(("id", Int32, [7]))?, Vec::new());
/// let mut writer = BatchWriter::new(&mut text, OutputFormat::Csv, OutputStyle::default(), batch.schema())?;
/// writer.write(&batch)?;
/// writer.finish()?;
/// assert_eq!(text, b"id\n7\n");
/// # Ok::<(), datafusion_iceberg_changes::Error>(())
/// ```
pub struct BatchWriter<W: Write + Send> {
    format: OutputFormat,
    schema: SchemaRef,
    encoding: Encoding<BufWriter<W>>,
    /// Those of the current step, in a Debezium format.
    envelopes: Option<Envelopes>,
}

enum Encoding<W: Write + Send> {
    Table(W, TableWriter),
    Lines(W, LineWriter),
    Diff(W, DiffWriter),
    Arrow(Box<StreamWriter<W>>),
    Parquet(Box<ParquetWriter<W>>),
    #[cfg(feature = "command")]
    Xlsx(W, Box<XlsxWriter>),
}

impl<W: Write + Send> BatchWriter<W> {
    /// Starts a document in `schema`, from which batches may differ in their metadata.
    pub fn new(
        out: W,
        format: OutputFormat,
        style: OutputStyle,
        schema: SchemaRef,
    ) -> Result<Self> {
        let mut out = BufWriter::with_capacity(64 << 10, out);
        let encoding = match format {
            OutputFormat::Table => Encoding::Table(out, TableWriter::default()),
            OutputFormat::Diff => Encoding::Diff(out, DiffWriter::new(style.coloured)),
            OutputFormat::Jsonl if style.on_terminal => {
                Encoding::Lines(out, LineWriter::new(json::encode_lines_for_terminal))
            }
            OutputFormat::Jsonl => Encoding::Lines(out, LineWriter::new(json::encode_lines)),
            OutputFormat::Debezium | OutputFormat::DebeziumKeyed if style.on_terminal => {
                Encoding::Lines(out, LineWriter::new(debezium::encode_lines_for_terminal))
            }
            OutputFormat::Debezium | OutputFormat::DebeziumKeyed => {
                Encoding::Lines(out, LineWriter::new(debezium::encode_lines))
            }
            OutputFormat::Csv => {
                out.write_all(&csv::header(&schema, style.on_terminal)).map_err(cannot_write)?;
                let encode: EncodeLines = if style.on_terminal {
                    |batch, lines| csv::encode_lines(batch, true, lines)
                } else {
                    |batch, lines| csv::encode_lines(batch, false, lines)
                };
                Encoding::Lines(out, LineWriter::new(encode))
            }
            OutputFormat::Arrow => {
                Encoding::Arrow(StreamWriter::try_new(out, &schema).map_err(arrow_failed)?.into())
            }
            #[cfg(feature = "command")]
            OutputFormat::Xlsx => Encoding::Xlsx(out, XlsxWriter::new(&schema)?.into()),
            #[cfg(not(feature = "command"))]
            OutputFormat::Xlsx => {
                return Err(crate::model::Error::unsupported("xlsx needs the feature `command`"));
            }
            OutputFormat::Parquet => {
                Encoding::Parquet(ParquetWriter::new(out, schema.clone())?.into())
            }
        };
        Ok(BatchWriter { format, schema, encoding, envelopes: None })
    }

    /// Says which step the next rows are of, which the Debezium formats need to know. They start a
    /// reload with a truncate event.
    pub fn begin_step(&mut self, step: &FeedStep) -> Result<()> {
        if let Encoding::Lines(out, lines) = &mut self.encoding
            && self.format.is_debezium()
        {
            let is_keyed = self.format == OutputFormat::DebeziumKeyed;
            let envelopes = self.envelopes.insert(Envelopes::new(step, is_keyed)?);
            if step.is_reload {
                lines.write(out, &envelopes.truncate()?)?;
            }
        }
        Ok(())
    }

    /// Prepares for batches in `schema`; false if the format's schema is fixed and differs.
    pub fn adopt(&mut self, schema: &SchemaRef) -> Result<bool> {
        if self.schema != *schema {
            if self.format.has_fixed_schema() {
                return Ok(false);
            }
            self.flush()?;
            self.schema = schema.clone();
        }
        Ok(true)
    }

    /// Adds rows. An error may concern an earlier batch.
    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        match &mut self.encoding {
            _ if batch.num_rows() == 0 => Ok(()),
            Encoding::Table(out, table) => table.write(out, batch),
            Encoding::Lines(out, lines) if self.format.is_debezium() => {
                let no_step = || Error::invalid("the debezium formats take only a feed's steps");
                lines.write(out, &self.envelopes.as_ref().ok_or_else(no_step)?.wrap(batch)?)
            }
            Encoding::Lines(out, lines) => lines.write(out, batch),
            Encoding::Diff(out, diff) => diff.write(out, batch),
            Encoding::Arrow(writer) => writer.write(batch).map_err(arrow_failed),
            Encoding::Parquet(writer) => writer.write(batch),
            #[cfg(feature = "command")]
            Encoding::Xlsx(_, book) => book.write(batch),
        }
    }

    /// Makes all rows so far readable, in every format but Parquet and xlsx.
    pub fn flush(&mut self) -> Result<()> {
        let out = match &mut self.encoding {
            Encoding::Table(out, table) => table.print(out).map(|()| out)?,
            Encoding::Lines(out, lines) => lines.drain(out).map(|()| out)?,
            Encoding::Diff(out, _) => out,
            Encoding::Arrow(writer) => writer.get_mut(),
            Encoding::Parquet(_) => return Ok(()),
            #[cfg(feature = "command")]
            Encoding::Xlsx(out, _) => out,
        };
        out.flush().map_err(cannot_write)
    }

    /// Completes the document.
    pub fn finish(mut self) -> Result<()> {
        match self.encoding {
            Encoding::Parquet(writer) => return writer.finish(),
            #[cfg(feature = "command")]
            Encoding::Xlsx(ref mut out, ref mut book) => book.finish(out)?,
            Encoding::Table(ref mut out, ref mut table) => table.finish(out, &self.schema)?,
            Encoding::Arrow(ref mut writer) => writer.finish().map_err(arrow_failed)?,
            Encoding::Lines(..) | Encoding::Diff(..) => {}
        }
        self.flush()
    }

    /// Ends the output so that it does not look complete, where the format can show that.
    pub fn abandon(self) {
        match self.encoding {
            // Readers take the end of input for the end of the stream, but not within a message.
            Encoding::Arrow(mut writer) => {
                const START_OF_A_MESSAGE: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 8, 0, 0, 0];
                writer.get_mut().write_all(&START_OF_A_MESSAGE).ok();
            }
            // A header alone would read as an empty result.
            Encoding::Lines(out, _) if self.format == OutputFormat::Csv => drop(out.into_parts()),
            Encoding::Lines(mut out, mut lines) => drop(lines.drain(&mut out)),
            _ => {}
        }
    }
}
