//! The columns and key of a replica. It is stored with the position: fields are only ever added.

use arrow::datatypes::{DataType, Field, TimeUnit};
use itertools::Itertools;
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;
use serde::{Deserialize, Serialize};

use crate::feed::FeedStep;
use crate::model::{Error, Result, arrow_field, field_with_ids, path_to_field};

/// No field of a table has this id.
const ROW_HASH_ID: i32 = -1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReplicaSchema {
    /// The table's, then those that the replica adds, whose names start with `_`.
    pub columns: Vec<Column>,
    /// The field ids of the primary key. Without one, rows are found by their hash.
    pub key: Vec<i32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Column {
    pub field_id: i32,
    pub name: String,
    #[serde(rename = "type")]
    pub kind: ValueKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ValueKind {
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: i8,
    },
    Date,
    Time,
    Timestamp,
    Timestamptz,
    TimestampNs,
    TimestamptzNs,
    String,
    Uuid,
    Binary,
    /// Always NULL.
    Unknown,
    /// `shape` changes whenever the JSON of a value may.
    Json {
        shape: String,
    },
}

impl ReplicaSchema {
    pub fn of(step: &FeedStep) -> Result<Self> {
        let fields = step.columns.iter().map(|column| field_with_ids(&arrow_field(column), column));
        let fields = fields.collect_vec();
        let columns = step.columns.iter().zip(&fields).map(|(column, field)| Column {
            field_id: column.id,
            name: column.name.clone(),
            kind: ValueKind::of(field),
        });
        let mut schema =
            ReplicaSchema { columns: columns.collect(), key: step.key_field_ids.clone() };
        if schema.key.is_empty() {
            schema.add_column(ROW_HASH_ID, "row_hash", ValueKind::Binary);
        }
        for id in &step.key_field_ids {
            let path = path_to_field(&step.columns, *id);
            let path = path.ok_or_else(|| Error::bug("a key lies outside the output"))?;
            let along = fields_along(&fields, &path);
            let name = along.iter().map(|field| field.name()).join(".");
            match along.last().map(|field| ValueKind::of(field)) {
                None | Some(ValueKind::Json { .. }) => {
                    return Err(Error::invalid(format!(
                        "the key column `{name}` is nested; name the fields inside it, or use no key"
                    )));
                }
                Some(kind) if path.len() > 1 => schema.add_column(*id, &name, kind),
                Some(_) => {}
            }
        }
        Ok(schema)
    }

    /// Under as many underscores as make its name free.
    fn add_column(&mut self, field_id: i32, name: &str, kind: ValueKind) {
        let mut name = format!("_{name}");
        while self.columns.iter().any(|column| column.name.eq_ignore_ascii_case(&name)) {
            name.insert(0, '_');
        }
        self.columns.push(Column { field_id, name, kind });
    }

    pub fn has_key(&self) -> bool {
        !self.key.is_empty()
    }

    /// The columns by which a row is found: its key, or else its hash.
    pub fn identity(&self) -> Vec<&Column> {
        let ids = if self.has_key() { self.key.as_slice() } else { &[ROW_HASH_ID] };
        let column = |id: &i32| self.columns.iter().find(|column| column.field_id == *id);
        ids.iter().filter_map(column).collect()
    }

    /// The other columns.
    pub fn values(&self) -> Vec<&Column> {
        let identity = self.identity();
        self.columns.iter().filter(|column| !identity.contains(column)).collect()
    }

    pub fn has_column(&self, name: &str) -> bool {
        self.columns.iter().any(|column| column.name == name)
    }

    pub fn all(&self) -> Vec<&Column> {
        self.columns.iter().collect()
    }
}

impl Column {
    pub fn is_row_hash(&self) -> bool {
        self.field_id == ROW_HASH_ID
    }
}

fn fields_along<'a>(columns: &'a [Field], path: &[usize]) -> Vec<&'a Field> {
    let mut along = Vec::from_iter(path.first().and_then(|at| columns.get(*at)));
    for at in path.iter().skip(1) {
        if let Some(DataType::Struct(fields)) = along.last().copied().map(Field::data_type) {
            along.extend(fields.get(*at).map(AsRef::as_ref));
        }
    }
    along
}

pub(crate) fn field_id(field: &Field) -> Option<i32> {
    field.metadata().get(PARQUET_FIELD_ID_META_KEY)?.parse().ok()
}

impl ValueKind {
    fn of(field: &Field) -> Self {
        match *field.data_type() {
            DataType::Boolean => Self::Boolean,
            DataType::Int32 => Self::Int,
            DataType::Int64 => Self::Long,
            DataType::Float32 => Self::Float,
            DataType::Float64 => Self::Double,
            DataType::Decimal128(precision, scale) => Self::Decimal { precision, scale },
            DataType::Date32 => Self::Date,
            DataType::Time64(TimeUnit::Microsecond) => Self::Time,
            DataType::Timestamp(TimeUnit::Microsecond, None) => Self::Timestamp,
            DataType::Timestamp(TimeUnit::Microsecond, Some(_)) => Self::Timestamptz,
            DataType::Timestamp(TimeUnit::Nanosecond, None) => Self::TimestampNs,
            DataType::Timestamp(TimeUnit::Nanosecond, Some(_)) => Self::TimestamptzNs,
            DataType::Utf8 => Self::String,
            DataType::Null => Self::Unknown,
            DataType::FixedSizeBinary(16) if field.extension_type_name() == Some("arrow.uuid") => {
                Self::Uuid
            }
            DataType::FixedSizeBinary(_) | DataType::Binary | DataType::LargeBinary => Self::Binary,
            _ => Self::Json { shape: format!("{:08x}", crc32fast::hash(shape(field).as_bytes())) },
        }
    }

    /// Whether a database turns each old value into the new one by itself.
    pub fn widens_to(&self, new: &ValueKind) -> bool {
        match (self, new) {
            (Self::Int, Self::Long) | (Self::Float, Self::Double) => true,
            (Self::Decimal { precision: p, scale: s }, Self::Decimal { precision, scale }) => {
                p <= precision && s == scale
            }
            _ => self == new,
        }
    }

    pub fn is_float(&self) -> bool {
        matches!(self, Self::Float | Self::Double)
    }

    pub fn is_json(&self) -> bool {
        matches!(self, Self::Json { .. })
    }
}

/// The ids, names and types within `field`, as far as they show in JSON.
fn shape(field: &Field) -> String {
    let inner = |field: &Field| {
        format!("{} {} {}", field_id(field).unwrap_or_default(), field.name(), shape(field))
    };
    match field.data_type() {
        DataType::Struct(fields) => {
            format!("({})", fields.iter().map(|field| inner(field)).join(","))
        }
        DataType::List(element) | DataType::Map(element, _) => format!("[{}]", inner(element)),
        DataType::Null => "null".to_owned(),
        DataType::Int32 | DataType::Int64 => "integer".to_owned(),
        DataType::Decimal128(_, scale) => format!("decimal {scale}"),
        DataType::Float32 => "float".to_owned(),
        DataType::Date32 => "date".to_owned(),
        // No other type can be reached by a promotion without leaving one of those above.
        _ => "other".to_owned(),
    }
}
