//! Writes a file, with the columns of each row group encoded on several threads.
//!
//! Memory is one encoded row group, and a few batches.

use std::io::{self, Write};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use itertools::Itertools;
use parquet::arrow::ArrowWriter;
use parquet::errors::ParquetError;
use parquet::file::writer::SerializedFileWriter;

use super::column::{Chunk, ColumnEncoder};
use super::properties;
use crate::model::{Error, Result};
use crate::output::failure::{cannot_write, parquet_failed};
use crate::output::worker::{Backlog, Worker, cores};

const ROW_GROUP_ROWS: usize = 1 << 20;
const ROW_GROUP_BYTES: usize = 64 << 20;
const MOST_WAITING_BATCHES: usize = 8;

pub(in crate::output) struct ParquetWriter<W: Write + Send> {
    file: SerializedFileWriter<W>,
    schema: SchemaRef,
    row_group: Option<RowGroup>,
}

impl<W: Write + Send> ParquetWriter<W> {
    pub fn new(out: W, schema: SchemaRef) -> Result<Self> {
        let (file, _) =
            ArrowWriter::try_new(out, schema.clone(), Some(properties::defaults().build()))
                .and_then(ArrowWriter::into_serialized_writer)
                .map_err(parquet_failed)?;
        Ok(ParquetWriter { file, schema, row_group: None })
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let mut row_group = match self.row_group.take() {
            Some(row_group) => row_group,
            None => RowGroup::new(self.columns(batch)?)?,
        };
        row_group.write(batch)?;
        if row_group.rows >= ROW_GROUP_ROWS || row_group.encoded_bytes >= ROW_GROUP_BYTES {
            return self.append(row_group);
        }
        self.row_group = Some(row_group);
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        if let Some(row_group) = self.row_group.take() {
            self.append(row_group)?;
        }
        // Unlike `into_inner`, this keeps the `io::Error` of its last flush.
        self.file.finish().map_err(parquet_failed)?;
        self.file.inner_mut().flush().map_err(cannot_write)
    }

    /// The encoders of a row group that starts with `first`.
    fn columns(&self, first: &RecordBatch) -> Result<Vec<ColumnEncoder>> {
        // Only a file's writer makes column writers, and its properties are fixed.
        let (_, factory) = ArrowWriter::try_new(
            io::sink(),
            self.schema.clone(),
            Some(properties::suited_to(first)?),
        )
        .and_then(ArrowWriter::into_serialized_writer)
        .map_err(parquet_failed)?;
        let writers = factory.create_column_writers(self.file.flushed_row_groups().len());
        let roots = (0..).map(|leaf| self.file.schema_descr().get_column_root_idx(leaf));
        let leaves = writers.map_err(parquet_failed)?.into_iter().zip(roots);
        let columns = leaves.map(|(writer, root)| (root, writer)).into_group_map().into_iter();
        let encoders = columns.map(|(index, leaves)| {
            ColumnEncoder::new(index, self.schema.fields()[index].clone(), leaves, first)
        });
        encoders.try_collect().map_err(parquet_failed)
    }

    fn append(&mut self, row_group: RowGroup) -> Result<()> {
        let (chunks, leaves) = (row_group.close()?, self.file.schema_descr().columns().to_vec());
        let mut writer = self.file.next_row_group().map_err(parquet_failed)?;
        for (chunk, leaf) in chunks.into_iter().zip(leaves) {
            let appended = match chunk {
                Chunk::Encoded(chunk) => chunk.append_to_row_group(&mut writer),
                Chunk::Constant(run) => run.append_to(&mut writer, leaf),
            };
            appended.map_err(parquet_failed)?;
        }
        writer.close().map(drop).map_err(parquet_failed)
    }
}

enum Job {
    Encode(RecordBatch),
    Close,
}

enum Answer {
    /// The size of the worker's columns so far.
    EncodedBytes(usize),
    /// The chunks of each column, with its place in the schema.
    Chunks(Vec<(usize, Vec<Chunk>)>),
}

fn work(columns: &mut Vec<ColumnEncoder>, job: Job) -> Result<Answer, ParquetError> {
    match job {
        Job::Encode(batch) => {
            columns.iter_mut().try_for_each(|column| column.write(&batch))?;
            Ok(Answer::EncodedBytes(columns.iter().map(ColumnEncoder::encoded_bytes).sum()))
        }
        Job::Close => {
            let closed = columns.drain(..).map(|column| Ok((column.index, column.close()?)));
            closed.try_collect().map(Answer::Chunks)
        }
    }
}

struct RowGroup {
    /// Each gets every batch, and encodes its own columns.
    workers: Vec<Worker<Job, Answer>>,
    backlog: Backlog,
    rows: usize,
    encoded_bytes: usize,
}

impl RowGroup {
    fn new(columns: Vec<ColumnEncoder>) -> Result<Self> {
        // Columns differ in cost, which more threads than cores even out.
        let threads = (3 * cores()).min(16);
        let shares = columns.into_iter().into_group_map_by(|column| column.index % threads);
        let spawn =
            |mut share| Worker::spawn(move |job| work(&mut share, job).map_err(parquet_failed));
        let workers = shares.into_values().map(spawn).try_collect()?;
        Ok(RowGroup { workers, backlog: Backlog::default(), rows: 0, encoded_bytes: 0 })
    }

    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        for worker in &self.workers {
            worker.send(Job::Encode(batch.clone()))?;
        }
        self.backlog.push(batch);
        self.rows += batch.num_rows();
        while self.backlog.exceeds(MOST_WAITING_BATCHES) {
            self.backlog.pop();
            self.encoded_bytes = 0;
            for worker in &self.workers {
                let Answer::EncodedBytes(bytes) = worker.answer()? else {
                    return Err(Error::bug("a Parquet column was closed early"));
                };
                self.encoded_bytes += bytes;
            }
        }
        Ok(())
    }

    /// The chunks, in the order of the schema.
    fn close(self) -> Result<Vec<Chunk>> {
        for worker in &self.workers {
            worker.send(Job::Close)?;
        }
        let mut chunks = Vec::new();
        for worker in &self.workers {
            loop {
                if let Answer::Chunks(closed) = worker.answer()? {
                    chunks.extend(closed);
                    break;
                }
            }
        }
        chunks.sort_by_key(|(column, _)| *column);
        Ok(chunks.into_iter().flat_map(|(_, leaves)| leaves).collect())
    }
}
