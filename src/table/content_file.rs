//! A data or delete file, as a manifest describes it.

use std::ops::Range;

use iceberg::spec::PrimitiveType;
use serde::{Deserialize, Serialize};

use super::avro::{Cursor, Decoded};
use crate::model::{ColumnBounds, Error, Result, Value};

/// The field id of `file_path` in a position delete file.
pub(crate) const DELETE_PATH_ID: i32 = 2_147_483_546;

/// What a file holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// Rows.
    #[default]
    Data,
    /// Positions of deleted rows, in any number of data files.
    PositionDeletes,
    /// Positions of deleted rows of one data file, as a bitmap in these bytes of a Puffin file.
    DeletionVector(Range<u64>),
    /// Keys of deleted rows, made of the fields with these ids.
    EqualityDeletes(Vec<i32>),
}

/// A partition spec's id and a value for each of its fields.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Partition {
    pub spec_id: i32,
    pub values: Vec<Option<Value>>,
}

/// A data or delete file of a table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ContentFile {
    /// The location that the table records.
    pub path: String,
    /// What it holds.
    pub content: Content,
    /// Its recorded size in bytes.
    pub size: u64,
    /// Its rows, positions or keys.
    pub record_count: u64,
    /// Its data sequence number, which decides what deletes apply to what data.
    pub sequence_number: i64,
    /// The one data file that its deletes apply to, if the manifest tells.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub referenced_file: Option<String>,
    pub(crate) partition: Partition,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) first_row_id: Option<i64>,
    /// Why it cannot be read, such as "encrypted".
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) unreadable: Option<String>,
    /// The snapshot that added it, while its manifest entry says so.
    #[serde(skip)]
    pub(crate) added_by: Option<i64>,
    /// These only ever save work, so they are not serialised.
    #[serde(skip)]
    pub(crate) statistics: Statistics,
}

impl ContentFile {
    /// The bytes that reading all of it takes.
    pub(crate) fn bytes(&self) -> u64 {
        match &self.content {
            Content::DeletionVector(blob) => blob.end - blob.start,
            _ => self.size,
        }
    }

    /// The key's field ids, sorted, if it holds equality deletes.
    pub(crate) fn equality_ids(&self) -> Option<&[i32]> {
        match &self.content {
            Content::EqualityDeletes(ids) => Some(ids),
            _ => None,
        }
    }

    /// Tells it from every other file of a snapshot. Vectors share a Puffin file.
    pub(crate) fn identity(&self) -> (&str, u64, i64, &Partition) {
        let offset = if let Content::DeletionVector(blob) = &self.content { blob.start } else { 0 };
        (&self.path, offset, self.sequence_number, &self.partition)
    }

    pub(crate) fn check_readable(&self) -> Result<()> {
        let Some(reason) = &self.unreadable else { return Ok(()) };
        Err(Error::unsupported(format!(
            "{} is {reason}, which is not supported; rewrite the table's files as plain Parquet",
            self.path
        )))
    }

    /// Whether these position deletes may name `data`, given that the partitions agree.
    pub(crate) fn may_name(&self, data: &ContentFile) -> bool {
        let (path, bound) =
            (data.path.as_bytes(), |map| self.statistics.bound(map, DELETE_PATH_ID));
        data.sequence_number <= self.sequence_number
            && (self.referenced_file.is_some()
                || (bound(Statistics::LOWER).is_none_or(|lower| lower <= path)
                    && bound(Statistics::UPPER).is_none_or(|upper| path <= upper)))
    }

    pub(crate) fn has_no_nan(&self, field_id: i32) -> bool {
        self.statistics.count(Statistics::NANS, field_id) == Some(0)
    }

    /// What the manifest says of a top-level column.
    pub(crate) fn summary(&self, field_id: i32, kind: &PrimitiveType) -> ColumnBounds {
        // Bounds leave NaN out, though it compares above or below every number.
        let is_float = matches!(kind, PrimitiveType::Float | PrimitiveType::Double);
        let bounded = !is_float || self.has_no_nan(field_id);
        let bound = |map| {
            Value::from_bound(self.statistics.bound(map, field_id).filter(|_| bounded)?, kind)
        };
        let nulls = self.statistics.count(Statistics::NULLS, field_id);
        ColumnBounds::new(
            bound(Statistics::LOWER),
            bound(Statistics::UPPER),
            nulls,
            self.record_count,
        )
    }

    pub(crate) fn memory_size(&self) -> usize {
        let values = self.partition.values.iter().map(|value| match value {
            Some(Value::Bytes(bytes)) => size_of::<Value>() + bytes.len(),
            _ => size_of::<Value>(),
        });
        let text = self.path.len() + self.referenced_file.as_ref().map_or(0, String::len);
        const ALLOCATIONS: usize = 96;
        size_of::<Self>()
            + ALLOCATIONS
            + text
            + self.statistics.encoded.len()
            + values.sum::<usize>()
    }
}

/// Four maps from field id to a count or bound, left in Avro until a column is asked for.
#[derive(Clone, Debug, Default)]
pub(crate) struct Statistics {
    encoded: Box<[u8]>,
    ends: [usize; 4],
}

impl Statistics {
    pub(super) const NULLS: usize = 0;
    pub(super) const NANS: usize = 1;
    pub(super) const LOWER: usize = 2;
    pub(super) const UPPER: usize = 3;

    pub(super) fn new(maps: [&[u8]; 4]) -> Self {
        let mut end = 0;
        let ends = maps.map(|map| {
            end += map.len();
            end
        });
        Self { encoded: maps.concat().into(), ends }
    }

    fn count(&self, map: usize, field_id: i32) -> Option<u64> {
        self.find(map, field_id, Cursor::varint)?.try_into().ok()
    }

    pub(super) fn bound(&self, map: usize, field_id: i32) -> Option<&[u8]> {
        self.find(map, field_id, Cursor::sized)
    }

    fn find<'a, T>(
        &'a self,
        map: usize,
        field_id: i32,
        read: fn(&mut Cursor<'a>) -> Decoded<T>,
    ) -> Option<T> {
        let start = map.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        let mut found = None;
        let entries = Cursor::new(&self.encoded[start..self.ends[map]]).items(|cursor| {
            let (key, value) = (cursor.varint()?, read(cursor)?);
            if key == i64::from(field_id) {
                found = Some(value);
            }
            Ok(())
        });
        entries.ok().and(found)
    }
}
