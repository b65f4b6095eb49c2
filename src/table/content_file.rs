//! A data or delete file, as a manifest describes it.

use std::ops::Range;

use iceberg::spec::PrimitiveType;
use serde::{Deserialize, Serialize};

use super::statistics::{Statistic, Statistics};
use crate::model::{ColumnBounds, Error, Result, Value};

/// How a file is encoded.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FileFormat {
    #[default]
    Parquet,
    Orc,
    Avro,
    Puffin,
    Other(Box<str>),
}

impl FileFormat {
    pub fn named(name: &str) -> Self {
        let mut known = [Self::Parquet, Self::Orc, Self::Avro, Self::Puffin].into_iter();
        known
            .find(|format| format.name().eq_ignore_ascii_case(name))
            .unwrap_or_else(|| Self::Other(name.into()))
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Parquet => "Parquet",
            Self::Orc => "ORC",
            Self::Avro => "Avro",
            Self::Puffin => "Puffin",
            Self::Other(name) => name,
        }
    }
}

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
    /// The positions of the fields that the manifest left out. Their `None` does not mean NULL.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unknown: Vec<usize>,
}

impl Partition {
    /// Whether it has all its values. Only then does `==` tell whether two files share a partition.
    pub fn is_known(&self) -> bool {
        self.unknown.is_empty()
    }

    /// Whether the two agree wherever both are known.
    pub fn may_equal(&self, other: &Self) -> bool {
        let is_unknown = |at| self.unknown.contains(&at) || other.unknown.contains(&at);
        let mut pairs = self.values.iter().zip(&other.values).enumerate();
        self.spec_id == other.spec_id
            && pairs.all(|(at, (ours, theirs))| ours == theirs || is_unknown(at))
    }
}

/// A data or delete file of a table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ContentFile {
    /// The location that the table records.
    pub path: String,
    /// What it holds.
    pub content: Content,
    /// Its recorded size in bytes, which may be wrong; 0 if there is none.
    pub size: u64,
    /// Its recorded number of rows, positions or keys, which may be wrong; 0 if there is none.
    pub record_count: u64,
    /// Its data sequence number, which decides what deletes apply to what data.
    pub sequence_number: i64,
    /// The one data file that its deletes apply to, if the manifest tells.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub referenced_file: Option<String>,
    pub(crate) partition: Partition,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) first_row_id: Option<i64>,
    pub(crate) format: FileFormat,
    pub(crate) is_encrypted: bool,
    /// The table's schema at the commit that added it, if that snapshot is retained.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) schema_id: Option<i32>,
    /// The snapshot that added it, while its manifest entry says so.
    #[serde(skip)]
    pub(crate) added_by: Option<i64>,
    /// If its manifest gives it no sequence number, the highest that it may have.
    #[serde(skip)]
    pub(crate) at_latest: Option<i64>,
    /// Whether the snapshot that added it is retained, and was written by Iceberg Java.
    #[serde(skip)]
    pub(crate) is_by_iceberg_java: bool,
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

    pub(crate) fn is_deletes(&self) -> bool {
        self.content != Content::Data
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
        if self.is_encrypted { Err(self.unsupported("encrypted")) } else { Ok(()) }
    }

    /// The error for a file that is `what`, such as "encrypted".
    pub(crate) fn unsupported(&self, what: &str) -> Error {
        Error::unsupported(format!(
            "{} is {what}, which is not supported; rewrite the table's files as plain Parquet",
            self.path
        ))
    }

    /// Whether these position deletes may name `data`, given that the partitions agree.
    ///
    /// Bounds that span several paths rule nothing out. Some writers record the first and the last
    /// path of an unsorted file, and Iceberg Java, which ignores such bounds, never notices.
    pub(crate) fn may_name(&self, data: &ContentFile) -> bool {
        data.sequence_number <= self.sequence_number
    }

    /// What the manifest says of a top-level column.
    pub(crate) fn summary(&self, field_id: i32, kind: &PrimitiveType) -> ColumnBounds {
        // Bounds leave NaN out, though it compares above or below every number.
        let is_float = matches!(kind, PrimitiveType::Float | PrimitiveType::Double);
        let bounded = !is_float || self.statistics.count(Statistic::Nans, field_id) == Some(0);
        let bound = |which| {
            Value::from_bound(self.statistics.bound(which, field_id).filter(|_| bounded)?, kind)
        };
        // A wrong record count alone must not make a column seem all NULL.
        let values = self.statistics.count(Statistic::Values, field_id);
        let is_counted = self.record_count > 0 && values == Some(self.record_count);
        let rows = if is_counted { self.record_count } else { u64::MAX };
        let nulls = self.statistics.count(Statistic::Nulls, field_id);
        ColumnBounds::new(bound(Statistic::Lower), bound(Statistic::Upper), nulls, rows)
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
            + self.statistics.memory_size()
            + values.sum::<usize>()
    }
}
