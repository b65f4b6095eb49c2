//! What a file format is asked for, and what it answers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Fields};
use arrow::error::ArrowError;
use async_stream::try_stream;
use datafusion::common::ScalarValue;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use iceberg::spec::NestedField;
use parquet::errors::ParquetError;
use roaring::RoaringBitmap;

use super::convert::Source;
use super::field_ids::complete_ids;
use super::matching::Matcher;
use super::selection::Selection;
use super::stored::StoredField;
use crate::model::{ColumnBounds, Error, Result, Value, arrow_type};
use crate::storage::Files;
use crate::table::avro::Problem;
use crate::table::{ContentFile, Layouts};

const MOST_BATCH_BYTES: u64 = 8 << 20;
const LEAST_BATCH_BYTES: u64 = 64 << 10;

pub(crate) type Batches = BoxStream<'static, Result<RecordBatch>>;

/// One reading of one file.
#[derive(Clone)]
pub(super) struct Scan {
    pub files: Files,
    pub layouts: Arc<Layouts>,
    pub file: Arc<ContentFile>,
    pub selection: Arc<Selection>,
    pub batch_size: usize,
    /// The most that should be fetched at once.
    pub max_window_bytes: u64,
    /// What the scan holds is reserved under this reservation's consumer.
    pub memory: Arc<MemoryReservation>,
}

/// How a file's columns give the selected ones.
pub(super) struct Binding {
    pub stored: Vec<StoredField>,
    /// For each selected column.
    pub sources: Vec<Source>,
    /// The primitive columns to decode, in the file's order.
    pub leaves: Vec<usize>,
    pub tested: Vec<Tested>,
    /// The most rows for a batch, given the constants that each row gains.
    pub batch_size: usize,
}

/// A top-level column that the selection's test reads.
pub(super) struct Tested {
    pub field_id: i32,
    pub holds: Holds,
}

pub(super) enum Holds {
    Constant(ColumnBounds),
    /// The stored field at this index, read as `data_type`.
    Stored {
        at: usize,
        data_type: DataType,
    },
}

/// A file that is ready to decode.
pub(super) struct OpenFile {
    pub binding: Binding,
    /// The rows asked for that the file has, less some that its own statistics rule out.
    pub rows: RoaringBitmap,
    /// Exactly those rows of the binding's leaves, in order. `None` if there are none of either.
    pub decoded: Option<Batches>,
}

/// The rows of a file as they are decoded, and how they give the selected columns.
pub(super) struct Decoding {
    pub sources: Vec<Source>,
    pub rows: BoxStream<'static, Result<StoredRows>>,
}

/// Some rows of a binding's leaves.
pub(super) struct StoredRows {
    pub columns: Vec<ArrayRef>,
    pub count: usize,
    /// May be empty unless a source needs them.
    pub positions: Vec<i64>,
}

impl From<OpenFile> for Decoding {
    fn from(OpenFile { binding, rows, mut decoded }: OpenFile) -> Self {
        let Binding { sources, batch_size, .. } = binding;
        let needs_positions = sources.iter().any(Source::needs_positions);
        let mut left = rows.len() as usize;
        let stream = Box::pin(try_stream! {
            while left > 0 {
                let (columns, count) = match &mut decoded {
                    None => (Vec::new(), batch_size.min(left)),
                    Some(batches) => {
                        let batch = batches.try_next().await?.filter(|batch| batch.num_rows() <= left);
                        let batch = batch.ok_or_else(|| Error::bug("a decoder gave other rows than it promised"))?;
                        (batch.columns().to_vec(), batch.num_rows())
                    }
                };
                let done = rows.len() as usize - left;
                let positions = if needs_positions { positions(&rows, done, count) } else { Vec::new() };
                left -= count;
                yield StoredRows { columns, count, positions };
            }
        });
        Self { sources, rows: stream }
    }
}

/// The next `count` of `rows` after the first `done`.
fn positions(rows: &RoaringBitmap, done: usize, count: usize) -> Vec<i64> {
    let Some(first) = rows.select(done as u32) else { return Vec::new() };
    if rows.contains_range(first..first.saturating_add(count as u32)) {
        return (i64::from(first)..i64::from(first) + count as i64).collect();
    }
    rows.range(first..).take(count).map(i64::from).collect()
}

/// Counts `bytes` that a scan cannot do without. It goes on when the pool is full, unless they are many.
pub(super) fn hold(memory: &MemoryReservation, bytes: usize) -> Result<()> {
    const MOST_UNRESERVED_BYTES: usize = 64 << 20;
    match memory.try_resize(bytes) {
        Err(error) if bytes > MOST_UNRESERVED_BYTES => Err(error.into()),
        _ => Ok(()),
    }
}

impl Scan {
    /// Rows are wide at times; batches of more than about this many bytes are made shorter.
    pub fn batch_bytes(&self) -> u64 {
        self.max_window_bytes.clamp(LEAST_BATCH_BYTES, MOST_BATCH_BYTES)
    }

    /// Finds the selected columns among the file's top-level `fields`.
    pub fn bind(&self, fields: &Fields) -> Result<Binding> {
        let mut stored = StoredField::index(fields);
        if !self.selection.fields.is_empty() {
            complete_ids(&mut stored, &self.file, &self.layouts)?;
        }
        let mut matcher = Matcher::new(&self.file, &self.layouts);
        let sources =
            matcher.sources(&self.selection.fields, &stored).map_err(|error| self.misfit(error))?;
        let tested = self
            .selection
            .tested
            .iter()
            .filter_map(|field| tested(field, &matcher, &stored))
            .collect();
        let mut leaves = matcher.leaves;
        leaves.sort_unstable();
        leaves.dedup();
        let constant_bytes: usize = sources.iter().map(Source::constant_bytes).sum();
        let batch_size =
            (self.batch_bytes() as usize / constant_bytes.max(1)).min(self.batch_size).max(1);
        Ok(Binding { stored, sources, leaves, tested, batch_size })
    }

    pub fn corrupt(&self, problem: impl std::fmt::Display) -> Error {
        self.files.corrupt(&self.file.path, problem)
    }

    pub fn undecodable(&self, problem: Problem) -> Error {
        problem.in_file(&self.files, &self.file.path)
    }

    pub fn too_long(&self) -> Error {
        self.file.unsupported(&format!("over {} rows long", u32::MAX))
    }

    /// Runs a call into a decoding library. Its errors and panics mean that the file is damaged.
    #[cfg(feature = "orc")]
    pub fn guarded<T, E: std::error::Error + Send + Sync + 'static>(
        &self,
        call: impl FnOnce() -> Result<T, E>,
    ) -> Result<T> {
        guarded(&self.files, &self.file.path, self.file.format.name(), call)
    }

    /// The error for a column or value that cannot become the selected one.
    pub fn misfit(&self, error: ArrowError) -> Error {
        let path = &self.file.path;
        let misfit = |problem: &dyn std::fmt::Display| {
            Error::unsupported(format!(
                "{path} does not fit the table's schema ({problem}); rewrite it"
            ))
        };
        let failure = match &error {
            ArrowError::ParseError(problem) => self.files.corrupt(path, problem),
            ArrowError::SchemaError(problem) => misfit(problem),
            other => misfit(other),
        };
        failure.caused_by(error)
    }
}

/// Runs a call into the library for `format`, which panics on some corrupt input.
pub(super) fn guarded<T, E: std::error::Error + Send + Sync + 'static>(
    files: &Files,
    location: &str,
    format: &str,
    call: impl FnOnce() -> Result<T, E>,
) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(result) => result.map_err(|error| {
            let problem = match (&error as &dyn std::error::Error).downcast_ref() {
                Some(ParquetError::NYI(what)) => Problem::unsupported(what.clone()),
                _ => error.to_string().into(),
            };
            problem.in_file(files, location).caused_by(error)
        }),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied());
            let cause = std::io::Error::other(text.unwrap_or("the decoder panicked"));
            Err(files.corrupt(location, format_args!("it is not valid {format}")).caused_by(cause))
        }
    }
}

fn tested(field: &NestedField, matcher: &Matcher, stored: &[StoredField]) -> Option<Tested> {
    let holds = match matcher.find(stored, field.id) {
        Some(at) => Holds::Stored { at, data_type: arrow_type(&field.field_type) },
        None => {
            let value = ScalarValue::try_from_array(&matcher.missing(field).ok()?, 0).ok()?;
            let value = if value.is_null() { None } else { Some(Value::from_scalar(&value)?) };
            Holds::Constant(ColumnBounds::constant(value.as_ref()))
        }
    };
    Some(Tested { field_id: field.id, holds })
}
