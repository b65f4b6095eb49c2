//! The `parquet` format. The columns of a row group are encoded on several threads.
//!
//! Memory is one encoded row group, and a few batches.

use std::io::Write;

use arrow::array::RecordBatch;
use arrow::datatypes::{FieldRef, SchemaRef};
use itertools::Itertools;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{
    ArrowColumnChunk, ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves,
};
use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;

use super::failure::{cannot_write, parquet_failed};
use super::worker::{Backlog, Worker, cores};
use crate::model::{Error, Result};

const ROW_GROUP_ROWS: usize = 1 << 20;
const ROW_GROUP_BYTES: usize = 64 << 20;
const MOST_WAITING_BATCHES: usize = 8;

pub(super) struct ParquetWriter<W: Write + Send> {
    file: SerializedFileWriter<W>,
    factory: ArrowRowGroupWriterFactory,
    schema: SchemaRef,
    row_group: Option<RowGroup>,
}

impl<W: Write + Send> ParquetWriter<W> {
    pub fn new(out: W, schema: SchemaRef) -> Result<Self> {
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        let (file, factory) = ArrowWriter::try_new(out, schema.clone(), Some(properties))
            .and_then(ArrowWriter::into_serialized_writer)
            .map_err(parquet_failed)?;
        Ok(ParquetWriter { file, factory, schema, row_group: None })
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let mut row_group = match self.row_group.take() {
            Some(row_group) => row_group,
            None => RowGroup::new(self.columns()?)?,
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

    fn columns(&self) -> Result<Vec<Column>> {
        let column = |(index, field): (usize, &FieldRef)| Column {
            index,
            field: field.clone(),
            leaves: Vec::new(),
        };
        let mut columns = self.schema.fields().iter().enumerate().map(column).collect_vec();
        let writers = self.factory.create_column_writers(self.file.flushed_row_groups().len());
        for (leaf, writer) in writers.map_err(parquet_failed)?.into_iter().enumerate() {
            columns[self.file.schema_descr().get_column_root_idx(leaf)].leaves.push(writer);
        }
        Ok(columns)
    }

    fn append(&mut self, row_group: RowGroup) -> Result<()> {
        let chunks = row_group.close()?;
        let mut writer = self.file.next_row_group().map_err(parquet_failed)?;
        for (_, chunk) in chunks {
            chunk.append_to_row_group(&mut writer).map_err(parquet_failed)?;
        }
        writer.close().map(drop).map_err(parquet_failed)
    }
}

/// A top-level column of one row group.
struct Column {
    index: usize,
    field: FieldRef,
    leaves: Vec<ArrowColumnWriter>,
}

enum Job {
    Encode(RecordBatch),
    Close,
}

enum Answer {
    /// The size of the worker's columns so far.
    EncodedBytes(usize),
    /// Each with the index of its top-level column.
    Chunks(Vec<(usize, ArrowColumnChunk)>),
}

fn work(columns: &mut Vec<Column>, job: Job) -> Result<Answer, ParquetError> {
    match job {
        Job::Encode(batch) => {
            let mut bytes = 0;
            for Column { index, field, leaves } in columns {
                let values = compute_leaves(field, batch.column(*index))?;
                for (leaf, values) in leaves.iter_mut().zip(values) {
                    leaf.write(&values)?;
                    bytes += leaf.get_estimated_total_bytes();
                }
            }
            Ok(Answer::EncodedBytes(bytes))
        }
        Job::Close => {
            let mut chunks = Vec::new();
            for column in columns.drain(..) {
                for leaf in column.leaves {
                    chunks.push((column.index, leaf.close()?));
                }
            }
            Ok(Answer::Chunks(chunks))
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
    fn new(columns: Vec<Column>) -> Result<Self> {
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
    fn close(self) -> Result<Vec<(usize, ArrowColumnChunk)>> {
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
        Ok(chunks)
    }
}
