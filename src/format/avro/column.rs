//! Gathers the values of one field, row by row, into Arrow arrays.

use std::mem::{replace, take};
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryArray, BooleanArray, BooleanBufferBuilder, Decimal128Array, Float32Array,
    Float64Array, Int32Array, Int64Array, ListArray, MapArray, NullArray, NullBufferBuilder,
    StringArray, StructArray,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field};
use arrow::error::ArrowError;
use itertools::Itertools;

use super::fields::without_null;
use crate::format::stored::StoredField;
use crate::model::Value;
use crate::table::avro::{AvroField, AvroType, Cursor, Decoded, Integer, Meaning, Problem};

/// The fields of a record, each with its column if it is wanted.
pub(super) struct Record(Vec<Part>);

enum Part {
    Skipped(AvroType),
    Read(Column),
}

struct Column {
    /// Whether each branch is null, if the field is a union.
    null_branches: Option<Vec<bool>>,
    data_type: DataType,
    name: String,
    nulls: NullBufferBuilder,
    values: Values,
}

enum Values {
    Null,
    Boolean(BooleanBufferBuilder),
    Int(Vec<i32>),
    Long(Vec<i64>),
    Float(Vec<f32>),
    Double(Vec<f64>),
    Decimal { size: Option<usize>, digits: Vec<i128> },
    Bytes { encoding: Encoding, ends: Ends, bytes: Vec<u8> },
    Record(Record),
    List { ends: Ends, element: Box<Column> },
    Map { ends: Ends, entry: Record },
}

enum Encoding {
    Sized,
    Fixed(usize),
    Enum(Vec<String>),
}

/// Where each row's bytes or items end, after a leading 0.
struct Ends(Vec<i32>);

impl Ends {
    fn new() -> Self {
        Self(vec![0])
    }

    fn last(&self) -> i32 {
        self.0.last().copied().unwrap_or(0)
    }

    fn push(&mut self, length: usize) -> Decoded<()> {
        let end = i32::try_from(length).ok().and_then(|length| self.last().checked_add(length));
        self.0.push(end.ok_or(Problem::unsupported("a batch is over 2 GiB, the limit"))?);
        Ok(())
    }

    fn finish(&mut self) -> OffsetBuffer<i32> {
        OffsetBuffer::new(replace(self, Self::new()).0.into())
    }
}

impl Record {
    /// Reads those of `fields`, indexed as `stored`, that hold some of the sorted `leaves`.
    pub fn new<'a>(
        fields: impl IntoIterator<Item = &'a AvroField>,
        stored: &[StoredField],
        leaves: &[usize],
    ) -> Decoded<Self> {
        let part = |(field, stored): (&AvroField, &StoredField)| {
            if !stored.holds_any(leaves) {
                return Ok(Part::Skipped(field.kind.clone()));
            }
            Column::new(&field.kind, stored, leaves).map(Part::Read)
        };
        fields.into_iter().zip(stored).map(part).try_collect().map(Self)
    }

    pub fn read(&mut self, cursor: &mut Cursor) -> Decoded<()> {
        self.0.iter_mut().try_for_each(|part| match part {
            Part::Skipped(kind) => cursor.skip(kind),
            Part::Read(column) => column.read(cursor),
        })
    }

    /// Takes the rows so far.
    pub fn finish(&mut self) -> Result<Vec<ArrayRef>, ArrowError> {
        self.columns().map(Column::finish).collect()
    }

    fn fields(&mut self, arrays: &[ArrayRef]) -> Vec<Field> {
        self.columns().zip(arrays).map(|(column, array)| column.field(array)).collect()
    }

    fn columns(&mut self) -> impl Iterator<Item = &mut Column> {
        self.0.iter_mut().filter_map(|part| match part {
            Part::Skipped(_) => None,
            Part::Read(column) => Some(column),
        })
    }
}

impl Column {
    fn new(kind: &AvroType, stored: &StoredField, leaves: &[usize]) -> Decoded<Self> {
        let bytes = |encoding| Values::Bytes { encoding, ends: Ends::new(), bytes: Vec::new() };
        let values = match (without_null(kind), &stored.children[..]) {
            (AvroType::Null, _) => Values::Null,
            (AvroType::Boolean, _) => Values::Boolean(BooleanBufferBuilder::new(0)),
            (AvroType::Varint(Integer::Enum(symbols)), _) => bytes(Encoding::Enum(symbols.clone())),
            (AvroType::Varint(Integer::Int | Integer::Date | Integer::TimeMillis), _) => {
                Values::Int(Vec::new())
            }
            (AvroType::Varint(_), _) => Values::Long(Vec::new()),
            (AvroType::Float, _) => Values::Float(Vec::new()),
            (AvroType::Double, _) => Values::Double(Vec::new()),
            (AvroType::Bytes { size, meaning: Meaning::Decimal { .. } }, _) => {
                Values::Decimal { size: *size, digits: Vec::new() }
            }
            (AvroType::Bytes { size, .. }, _) => {
                bytes(size.map_or(Encoding::Sized, Encoding::Fixed))
            }
            (AvroType::Record(fields), children) => {
                Values::Record(Record::new(fields, children, leaves)?)
            }
            (AvroType::Array(element), [child]) => {
                let element = Column::new(&element.kind, child, leaves)?.into();
                Values::List { ends: Ends::new(), element }
            }
            (AvroType::Map(entry), children) => {
                let entry = Record::new([&entry.key, &entry.value], children, leaves)?;
                Values::Map { ends: Ends::new(), entry }
            }
            _ => {
                return Err(Problem::unsupported(format!(
                    "`{}` is a union of several types",
                    stored.name
                )));
            }
        };
        let null_branches = match kind {
            AvroType::Union(branches) => {
                Some(branches.iter().map(|branch| *branch == AvroType::Null).collect())
            }
            _ => None,
        };
        let (name, data_type) = (stored.name.clone(), stored.field.data_type().clone());
        Ok(Self { null_branches, data_type, name, nulls: NullBufferBuilder::new(0), values })
    }

    fn read(&mut self, cursor: &mut Cursor) -> Decoded<()> {
        if let Some(branches) = &self.null_branches
            && *cursor.one_of(branches)?
        {
            self.push_null();
            return Ok(());
        }
        self.nulls.append_non_null();
        match &mut self.values {
            Values::Null => {}
            Values::Boolean(values) => values.append(cursor.array::<1>()? != [0]),
            Values::Int(values) => {
                values.push(cursor.varint()?.try_into().map_err(|_| "an int is out of range")?);
            }
            Values::Long(values) => values.push(cursor.varint()?),
            Values::Float(values) => values.push(f32::from_le_bytes(cursor.array()?)),
            Values::Double(values) => values.push(f64::from_le_bytes(cursor.array()?)),
            Values::Decimal { size, digits } => {
                let bytes = if let Some(size) = size { cursor.take(*size) } else { cursor.sized() };
                let Some(Value::Int(value)) = Value::decimal(bytes?) else {
                    return Err("a decimal is out of range".into());
                };
                digits.push(value);
            }
            Values::Bytes { encoding, ends, bytes } => {
                let value = match encoding {
                    Encoding::Sized => cursor.sized()?,
                    Encoding::Fixed(size) => cursor.take(*size)?,
                    Encoding::Enum(symbols) => cursor.one_of(symbols)?.as_bytes(),
                };
                ends.push(value.len())?;
                bytes.extend_from_slice(value);
            }
            Values::Record(record) => record.read(cursor)?,
            Values::List { ends, element } => {
                ends.push(cursor.items(|item| element.read(item))?)?
            }
            Values::Map { ends, entry } => ends.push(cursor.items(|item| entry.read(item))?)?,
        }
        Ok(())
    }

    fn push_null(&mut self) {
        self.nulls.append_null();
        match &mut self.values {
            Values::Null => {}
            Values::Boolean(values) => values.append(false),
            Values::Int(values) => values.push(0),
            Values::Long(values) => values.push(0),
            Values::Float(values) => values.push(0.0),
            Values::Double(values) => values.push(0.0),
            Values::Decimal { digits, .. } => digits.push(0),
            Values::Record(record) => record.columns().for_each(Column::push_null),
            Values::Bytes { ends, .. } | Values::List { ends, .. } | Values::Map { ends, .. } => {
                ends.0.push(ends.last());
            }
        }
    }

    fn finish(&mut self) -> Result<ArrayRef, ArrowError> {
        let (rows, nulls, data_type) = (self.nulls.len(), self.nulls.finish(), &self.data_type);
        Ok(match &mut self.values {
            Values::Null => Arc::new(NullArray::new(rows)),
            Values::Boolean(values) => Arc::new(BooleanArray::new(values.finish(), nulls)),
            Values::Int(values) => cast(&Int32Array::new(take(values).into(), nulls), data_type)?,
            Values::Long(values) => cast(&Int64Array::new(take(values).into(), nulls), data_type)?,
            Values::Float(values) => Arc::new(Float32Array::new(take(values).into(), nulls)),
            Values::Double(values) => Arc::new(Float64Array::new(take(values).into(), nulls)),
            Values::Decimal { digits, .. } => {
                let decimals = Decimal128Array::new(take(digits).into(), nulls);
                Arc::new(decimals.with_data_type(data_type.clone()))
            }
            Values::Bytes { ends, bytes, .. } => {
                // The next batch is likely to be as large.
                let bytes = replace(bytes, Vec::with_capacity(bytes.len())).into();
                if *data_type == DataType::Utf8 {
                    Arc::new(StringArray::try_new(ends.finish(), bytes, nulls)?)
                } else {
                    Arc::new(BinaryArray::try_new(ends.finish(), bytes, nulls)?)
                }
            }
            Values::Record(record) => {
                let arrays = record.finish()?;
                let fields = record.fields(&arrays).into();
                Arc::new(StructArray::try_new_with_length(fields, arrays, nulls, rows)?)
            }
            Values::List { ends, element } => {
                let items = element.finish()?;
                Arc::new(ListArray::try_new(
                    element.field(&items).into(),
                    ends.finish(),
                    items,
                    nulls,
                )?)
            }
            Values::Map { ends, entry } => {
                let arrays = entry.finish()?;
                let entries = StructArray::try_new(entry.fields(&arrays).into(), arrays, None)?;
                let field = Field::new_struct("entries", entries.fields().clone(), false);
                Arc::new(MapArray::try_new(field.into(), ends.finish(), entries, nulls, false)?)
            }
        })
    }

    fn field(&self, array: &ArrayRef) -> Field {
        Field::new(&self.name, array.data_type().clone(), true)
    }
}
