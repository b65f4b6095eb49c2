//! What a file format is asked for, and what it answers.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Fields};
use arrow::error::ArrowError;
use datafusion::common::ScalarValue;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::stream::BoxStream;
use iceberg::spec::NestedField;
use roaring::RoaringBitmap;

use super::convert::Source;
use super::field_ids::complete_ids;
use super::matching::Matcher;
use super::selection::Selection;
use super::stored::StoredField;
use crate::model::{ColumnBounds, Error, Result, Value, arrow_type};
use crate::storage::Files;
use crate::table::{ContentFile, Layouts};

const MOST_BATCH_BYTES: u64 = 8 << 20;
const LEAST_BATCH_BYTES: u64 = 64 << 10;

pub(crate) type Batches = BoxStream<'static, Result<RecordBatch>>;

/// One reading of one file.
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
