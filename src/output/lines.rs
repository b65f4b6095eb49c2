//! Formats with a line for each row. Whole batches are encoded on several cores, and written in order.

use std::io::Write;

use arrow::array::{Array, RecordBatch};
use arrow::json::writer::NullableEncoder;

use super::failure::cannot_write;
use super::worker::{Backlog, Worker, cores};
use crate::model::Result;

/// A smaller batch is encoded sooner than it is handed over.
const ROWS_WORTH_A_THREAD: usize = 1024;

/// Appends the lines of a batch to a buffer.
pub(super) type EncodeLines = fn(&RecordBatch, &mut Vec<u8>) -> Result<()>;

struct Job {
    batch: RecordBatch,
    /// Empty. It comes back with the batch's lines.
    buffer: Vec<u8>,
}

pub(super) struct LineWriter {
    encode: EncodeLines,
    /// Batches go to each in turn.
    workers: Vec<Worker<Job, Vec<u8>>>,
    /// How many answers have been written.
    written: usize,
    backlog: Backlog,
    spare_buffers: Vec<Vec<u8>>,
}

impl LineWriter {
    pub fn new(encode: EncodeLines) -> Self {
        let (workers, spare_buffers) = (Vec::new(), Vec::new());
        LineWriter { encode, workers, written: 0, backlog: Backlog::default(), spare_buffers }
    }

    pub fn write(&mut self, out: &mut impl Write, batch: &RecordBatch) -> Result<()> {
        let (encode, mut buffer) = (self.encode, self.spare_buffers.pop().unwrap_or_default());
        if self.backlog.is_empty() && batch.num_rows() < ROWS_WORTH_A_THREAD {
            encode(batch, &mut buffer)?;
            return self.write_buffer(out, buffer);
        }
        if self.workers.is_empty() {
            let work =
                move |Job { batch, mut buffer }| encode(&batch, &mut buffer).map(|()| buffer);
            self.workers = (0..cores()).map(|_| Worker::spawn(work)).collect::<Result<_>>()?;
        }
        let turn = (self.written + self.backlog.len()) % self.workers.len();
        self.workers[turn].send(Job { batch: batch.clone(), buffer })?;
        self.backlog.push(batch);
        self.write_answers(out, 2 * self.workers.len())
    }

    /// Writes every batch that it was given.
    pub fn drain(&mut self, out: &mut impl Write) -> Result<()> {
        self.write_answers(out, 0)
    }

    /// Writes what is ready, and waits until at most `most_waiting` batches are left.
    fn write_answers(&mut self, out: &mut impl Write, most_waiting: usize) -> Result<()> {
        while !self.backlog.is_empty() {
            let oldest = &self.workers[self.written % self.workers.len()];
            let lines = if self.backlog.exceeds(most_waiting) {
                oldest.answer().map(Some)
            } else {
                oldest.answer_if_ready()
            };
            let Some(lines) = lines.transpose() else { break };
            self.backlog.pop();
            self.written += 1;
            self.write_buffer(out, lines?)?;
        }
        Ok(())
    }

    fn write_buffer(&mut self, out: &mut impl Write, mut buffer: Vec<u8>) -> Result<()> {
        out.write_all(&buffer).map_err(cannot_write)?;
        buffer.clear();
        self.spare_buffers.push(buffer);
        Ok(())
    }
}

/// The layout of a row: fixed text, and between it the cells that vary.
///
/// A column with one value throughout, as a step's labels are, is encoded once, as fixed text.
pub(super) struct RowTemplate<'a> {
    cells: Vec<Cell<'a>>,
    /// What follows the last cell.
    ending: Vec<u8>,
    null: &'static [u8],
}

struct Cell<'a> {
    opening: Vec<u8>,
    encoder: NullableEncoder<'a>,
}

impl<'a> RowTemplate<'a> {
    pub fn new(null: &'static [u8]) -> Self {
        RowTemplate { cells: Vec::new(), ending: Vec::new(), null }
    }

    pub fn push_text(&mut self, text: &[u8]) {
        self.ending.extend_from_slice(text);
    }

    pub fn push_column(&mut self, column: &dyn Array, mut encoder: NullableEncoder<'a>) {
        if !column.is_empty() && column.logical_null_count() == column.len() {
            self.push_text(self.null);
        } else if has_one_value(column) {
            encoder.encode(0, &mut self.ending);
        } else {
            self.cells.push(Cell { opening: std::mem::take(&mut self.ending), encoder });
        }
    }

    pub fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        for Cell { opening, encoder } in &mut self.cells {
            match opening.as_slice() {
                [byte] => out.push(*byte),
                text => out.extend_from_slice(text),
            }
            if encoder.is_null(row) {
                out.extend_from_slice(self.null);
            } else {
                encoder.encode(row, out);
            }
        }
        out.extend_from_slice(&self.ending);
    }
}

/// Compares bytes, so `0.0` and `-0.0` differ.
pub(super) fn has_one_value(column: &dyn Array) -> bool {
    let is_flat = column.data_type().is_primitive() || column.data_type().is_string();
    if !is_flat || column.null_count() > 0 || column.len() < 2 {
        return false;
    }
    let (data, last) = (column.to_data(), column.len() - 1);
    data.slice(0, 1) == data.slice(last, 1) && data.slice(0, last) == data.slice(1, last)
}
