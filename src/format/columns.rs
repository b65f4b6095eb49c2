//! Matches a file's columns to the wanted ones by field id, at every depth.
//!
//! A field that the file lacks takes its identity partition value, else its initial default,
//! else NULL. A file without field ids gets them from the table's name mapping.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Int64Array, ListArray, MapArray, StructArray,
    UInt32Array, new_empty_array, new_null_array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{CastOptions, cast, cast_with_options, concat, nullif, take};
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Field, FieldRef, Fields, Float32Type, Float64Type, Int64Type,
    TimeUnit,
};
use arrow::error::ArrowError;
use iceberg::spec::{Literal, MappedField, NestedField, NestedFieldRef, PrimitiveType, Type};
use itertools::Itertools;
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;
use parquet::basic::Type as Physical;
use parquet::schema::types::SchemaDescriptor;

use crate::model::{Value, arrow_type, variant_fields};

const POSITION_ID: i32 = 2_147_483_645;
const ROW_ID: i32 = 2_147_483_540;

/// A row's position in its file, as a column to read.
pub(crate) fn position_field() -> NestedFieldRef {
    NestedField::optional(POSITION_ID, "_pos", PrimitiveType::Long.into()).into()
}

/// A row's v3 id, stored or inherited, as a column to read.
pub(crate) fn row_id_field() -> NestedFieldRef {
    NestedField::optional(ROW_ID, "_row_id", PrimitiveType::Long.into()).into()
}

type Matched<T> = Result<T, ArrowError>;

fn mismatch(message: String) -> ArrowError {
    ArrowError::SchemaError(message)
}

/// A field of the file.
pub(super) struct FileField {
    pub id: Option<i32>,
    pub field: FieldRef,
    pub leaves: Range<usize>,
    /// A struct's fields, a list's element, or a map's key and value.
    children: Vec<FileField>,
}

impl FileField {
    /// Indexes the file's top-level `fields`. Ids come from `mapping` if there is one.
    pub fn index(fields: &Fields, mapping: Option<&[MappedField]>) -> Vec<FileField> {
        let mapping = mapping.map(|mapping| mapping.iter().collect_vec());
        let mut next_leaf = 0;
        fields
            .iter()
            .map(|field| Self::new(field, field.name(), mapping.as_deref(), &mut next_leaf))
            .collect()
    }

    fn new(
        field: &FieldRef,
        name: &str,
        mapping: Option<&[&MappedField]>,
        next_leaf: &mut usize,
    ) -> FileField {
        let mapped = mapping
            .and_then(|mapping| mapping.iter().find(|m| m.names().iter().any(|n| n == name)));
        let inner =
            mapping.map(|_| mapped.iter().flat_map(|m| m.fields()).map(Arc::as_ref).collect_vec());
        let named_children = match field.data_type() {
            DataType::Struct(fields) => {
                fields.iter().map(|field| (field, field.name().as_str())).collect()
            }
            DataType::List(element) => vec![(element, "element")],
            DataType::Map(entry, _) if let DataType::Struct(pair) = entry.data_type() => {
                pair.iter().zip(["key", "value"]).collect()
            }
            _ => vec![],
        };
        let first_leaf = *next_leaf;
        let children = named_children.into_iter();
        let children = children
            .map(|(child, name)| Self::new(child, name, inner.as_deref(), next_leaf))
            .collect_vec();
        *next_leaf += usize::from(children.is_empty());
        let id = if mapping.is_some() {
            mapped.and_then(|mapped| mapped.field_id())
        } else {
            field_id(field)
        };
        FileField { id, field: field.clone(), leaves: first_leaf..*next_leaf, children }
    }

    /// This field with each INT96 leaf in microseconds, unless `nanos` has its id. As
    /// nanoseconds, which is what the decoder gives by default, distant dates would overflow.
    pub fn with_int96_units(
        &self,
        schema: &SchemaDescriptor,
        nanos: &impl Fn(i32) -> bool,
    ) -> FieldRef {
        let children: Fields =
            self.children.iter().map(|child| child.with_int96_units(schema, nanos)).collect();
        let data_type = match self.field.data_type() {
            DataType::Struct(_) => DataType::Struct(children),
            DataType::List(_) => DataType::List(children[0].clone()),
            DataType::Map(entry, sorted) => DataType::Map(
                Arc::new(Field::clone(entry).with_data_type(DataType::Struct(children))),
                *sorted,
            ),
            _ if schema.column(self.leaves.start).physical_type() == Physical::INT96
                && !self.id.is_some_and(nanos) =>
            {
                DataType::Timestamp(TimeUnit::Microsecond, None)
            }
            other => other.clone(),
        };
        Arc::new(Field::clone(&self.field).with_data_type(data_type))
    }
}

pub(super) fn field_id(field: &Field) -> Option<i32> {
    field.metadata().get(PARQUET_FIELD_ID_META_KEY)?.parse().ok()
}

/// Where a wanted field's values come from.
pub(super) enum Source {
    /// One value, the same for every row.
    Constant(ArrayRef),
    /// The decoded column at this index among its siblings.
    Column(usize, Conversion),
    Position,
    /// The decoded column at this index, if any, with the first row id for its NULLs.
    RowId(Option<usize>, Option<i64>),
}

pub(super) enum Conversion {
    Primitive,
    Struct(Vec<Source>),
    List(Box<Conversion>),
    Map(Box<[Conversion; 2]>),
}

/// Matches one file's fields, and gathers the leaf columns to decode.
pub(super) struct Matcher<'a> {
    /// Identity partition values by source field id.
    pub constants: Vec<(i32, Option<&'a Value>)>,
    pub first_row_id: Option<i64>,
    /// Whether ids come from a name mapping, over which partition values take precedence.
    pub is_mapped: bool,
    /// Whether a missing field is an error, as in a delete file.
    pub needs_all: bool,
    pub leaves: Vec<usize>,
}

impl Matcher<'_> {
    /// The stored field that holds the field `id`.
    pub fn find(&self, stored: &[FileField], id: i32) -> Option<usize> {
        let overridden = self.is_mapped && self.constants.iter().any(|(other, _)| *other == id);
        stored.iter().position(|field| field.id == Some(id)).filter(|_| !overridden)
    }

    pub fn sources(
        &mut self,
        wanted: &[NestedFieldRef],
        stored: &[FileField],
    ) -> Matched<Vec<Source>> {
        let found = wanted.iter().map(|field| self.find(stored, field.id)).collect_vec();
        // The decoder gives the chosen columns in the file's order.
        let decoded = found.iter().flatten().sorted().dedup().collect_vec();
        let index = |at: usize| decoded.partition_point(|other| **other < at);
        let source = |(field, found): (&NestedFieldRef, &Option<usize>)| match (field.id, *found) {
            (POSITION_ID, None) => Ok(Source::Position),
            (ROW_ID, found) => {
                self.leaves.extend(found.into_iter().flat_map(|at| stored[at].leaves.clone()));
                Ok(Source::RowId(found.map(index), self.first_row_id))
            }
            (_, Some(at)) => Ok(Source::Column(index(at), self.conversion(field, &stored[at])?)),
            (_, None) => self.missing(field).map(Source::Constant),
        };
        wanted.iter().zip(&found).map(source).collect()
    }

    fn conversion(&mut self, wanted: &NestedField, stored: &FileField) -> Matched<Conversion> {
        let conversion = match (&*wanted.field_type, stored.field.data_type(), &stored.children[..])
        {
            (Type::Struct(record), DataType::Struct(_), children) => {
                let before = self.leaves.len();
                let sources = self.sources(record.fields(), children)?;
                if self.leaves.len() == before {
                    // Only a stored field tells which structs are NULL.
                    self.leaves
                        .extend(children.iter().take(1).flat_map(|child| child.leaves.clone()));
                }
                Conversion::Struct(sources)
            }
            (Type::List(list), DataType::List(_), [element]) => {
                Conversion::List(self.conversion(&list.element_field, element)?.into())
            }
            (Type::Map(map), DataType::Map(..), [key, value]) => Conversion::Map(
                [self.conversion(&map.key_field, key)?, self.conversion(&map.value_field, value)?]
                    .into(),
            ),
            (Type::Variant(_), DataType::Struct(parts), _) => {
                let part = |part: &FieldRef| {
                    Some(Source::Column(parts.find(part.name())?.0, Conversion::Primitive))
                };
                let sources = variant_fields()
                    .iter()
                    .map(part)
                    .collect::<Option<_>>()
                    .filter(|_| parts.len() == 2);
                self.leaves.extend(stored.leaves.clone());
                let shredded = || mismatch(format!("the variant `{}` is shredded", wanted.name));
                Conversion::Struct(sources.ok_or_else(shredded)?)
            }
            (kind @ Type::Primitive(_), from, []) if is_readable(from, &arrow_type(kind)) => {
                self.leaves.extend(stored.leaves.clone());
                Conversion::Primitive
            }
            (kind, from, _) => {
                return Err(mismatch(format!(
                    "`{}` is stored as {from}, which is not a {kind}",
                    wanted.name
                )));
            }
        };
        Ok(conversion)
    }

    /// The value of a field that the file lacks.
    pub fn missing(&self, field: &NestedField) -> Matched<ArrayRef> {
        match self.constants.iter().find(|(id, _)| *id == field.id) {
            _ if self.needs_all => Err(mismatch(format!("it lacks the column `{}`", field.name))),
            Some((_, value)) => single(field, *value),
            None => default_value(field, field.initial_default.as_ref()),
        }
    }
}

fn single(field: &NestedField, value: Option<&Value>) -> Matched<ArrayRef> {
    let data_type = arrow_type(&field.field_type);
    let Some(value) = value else { return Ok(new_null_array(&data_type, 1)) };
    let wrong =
        || mismatch(format!("the partition value or default of `{}` has another type", field.name));
    Ok(value.to_scalar(&data_type).ok_or_else(wrong)?.to_array()?)
}

fn default_value(field: &NestedField, literal: Option<&Literal>) -> Matched<ArrayRef> {
    let many = |field: &NestedField, literals: Vec<Option<&Literal>>| {
        let mut arrays = vec![new_empty_array(&arrow_type(&field.field_type))];
        for literal in literals {
            arrays.push(default_value(field, literal)?);
        }
        concat(&arrays.iter().map(AsRef::as_ref).collect_vec())
    };
    Ok(match (literal, &*field.field_type, arrow_type(&field.field_type)) {
        (Some(Literal::Primitive(literal)), ..) => {
            single(field, Value::from_literal(literal).as_ref())?
        }
        (Some(Literal::Struct(values)), Type::Struct(record), DataType::Struct(fields)) => {
            let children = record.fields().iter().zip(values.iter());
            let children = children.map(|(child, value)| {
                default_value(child, value.or(child.initial_default.as_ref()))
            });
            Arc::new(StructArray::try_new_with_length(fields, children.try_collect()?, None, 1)?)
        }
        (Some(Literal::List(items)), Type::List(list), DataType::List(element)) => {
            let values = many(&list.element_field, items.iter().map(Option::as_ref).collect())?;
            Arc::new(ListArray::try_new(
                element,
                OffsetBuffer::from_lengths([items.len()]),
                values,
                None,
            )?)
        }
        (Some(Literal::Map(pairs)), Type::Map(map), DataType::Map(entry, _)) => {
            let pairs = pairs.clone().into_iter().collect_vec();
            let keys = many(&map.key_field, pairs.iter().map(|(key, _)| Some(key)).collect())?;
            let values =
                many(&map.value_field, pairs.iter().map(|(_, value)| value.as_ref()).collect())?;
            let entries = StructArray::try_new(entry_fields(&entry), vec![keys, values], None)?;
            Arc::new(MapArray::try_new(
                entry,
                OffsetBuffer::from_lengths([pairs.len()]),
                entries,
                None,
                false,
            )?)
        }
        _ => single(field, None)?,
    })
}

fn entry_fields(entry: &Field) -> Fields {
    if let DataType::Struct(fields) = entry.data_type() { fields.clone() } else { Fields::empty() }
}

/// Whether values decoded as `from` mean the same as `to`.
fn is_readable(from: &DataType, to: &DataType) -> bool {
    use DataType as D;
    match (from, to) {
        (D::Null, _) | (D::Float32, D::Float64) | (D::Date32, D::Timestamp(_, None)) => true,
        (D::Timestamp(..), D::Timestamp(..)) | (D::Time32(_) | D::Time64(_), D::Time64(_)) => true,
        (D::Utf8 | D::Binary | D::FixedSizeBinary(_), D::Utf8 | D::LargeBinary) => true,
        (D::Binary, D::FixedSizeBinary(_)) => true,
        (D::Decimal128(_, from) | D::Decimal256(_, from), D::Decimal128(_, to)) => from == to,
        _ => from == to || (from.is_integer() && to.is_integer()),
    }
}

/// Converts a primitive column. A value that does not fit is an error, never NULL.
pub(super) fn promote(array: &ArrayRef, to: &DataType) -> Matched<ArrayRef> {
    let strictly = |array: &dyn Array, to| {
        cast_with_options(array, to, &CastOptions { safe: false, ..Default::default() })
    };
    match (array.data_type(), to) {
        (from, to) if from == to => Ok(array.clone()),
        (DataType::Date32, DataType::Timestamp(..)) => {
            strictly(&cast(array, &DataType::Timestamp(TimeUnit::Second, None))?, to)
        }
        (DataType::FixedSizeBinary(_), DataType::Utf8 | DataType::Utf8View) => {
            strictly(&cast(array, &DataType::Binary)?, to)
        }
        _ => strictly(array, to),
    }
}

/// Makes all NaNs one. They are equal as values, but Arrow compares and sorts them by their bits.
fn with_one_nan(array: ArrayRef) -> ArrayRef {
    fn replace<T: ArrowPrimitiveType>(array: ArrayRef, nan: T::Native) -> ArrayRef {
        let is_nan = |value: T::Native| value.partial_cmp(&value).is_none();
        let floats = array.as_primitive::<T>();
        if !floats.values().iter().fold(false, |any, value| any | is_nan(*value)) {
            return array;
        }
        Arc::new(floats.unary::<_, T>(|value| if is_nan(value) { nan } else { value }))
    }
    match array.data_type() {
        DataType::Float32 => replace::<Float32Type>(array, f32::NAN),
        DataType::Float64 => replace::<Float64Type>(array, f64::NAN),
        _ => array,
    }
}

impl Source {
    pub fn needs_positions(&self) -> bool {
        matches!(self, Source::Position | Source::RowId(_, Some(_)))
    }

    /// The wanted column for `rows` rows, from their `decoded` columns.
    pub fn build(
        &self,
        decoded: &[ArrayRef],
        rows: usize,
        positions: &[i64],
        to: &DataType,
    ) -> Matched<ArrayRef> {
        match self {
            Source::Constant(value) if value.is_null(0) => Ok(new_null_array(to, rows)),
            Source::Constant(value) => {
                take(&promote(value, to)?, &UInt32Array::from_value(0, rows), None)
            }
            Source::Column(at, conversion) => conversion.apply(&decoded[*at], to),
            Source::Position => Ok(Arc::new(Int64Array::from(positions.to_vec()))),
            Source::RowId(at, first) => {
                let stored = at
                    .map_or_else(|| Ok(new_null_array(to, rows)), |at| promote(&decoded[at], to))?;
                let Some(first) = first.filter(|_| stored.null_count() > 0) else {
                    return Ok(stored);
                };
                let ids = stored.as_primitive::<Int64Type>().iter().zip(positions);
                let ids = ids.map(|(id, position)| id.unwrap_or(first.wrapping_add(*position)));
                Ok(Arc::new(Int64Array::from_iter_values(ids)))
            }
        }
    }
}

/// `field`, NULL at every depth wherever its struct is. DataFusion reads a struct's field without
/// looking at the struct, so a default would show through.
fn null_under(field: ArrayRef, parent: Option<&NullBuffer>) -> Matched<ArrayRef> {
    let Some(parent) = parent.filter(|parent| parent.null_count() > 0) else { return Ok(field) };
    if field.nulls().is_some_and(|nulls| nulls.contains(parent)) {
        return Ok(field);
    }
    let Some(record) = field.as_struct_opt() else {
        return nullif(&field, &BooleanArray::new(!parent.inner(), None));
    };
    let (fields, children, nulls) = record.clone().into_parts();
    let children =
        children.into_iter().map(|child| null_under(child, Some(parent))).try_collect()?;
    let nulls = NullBuffer::union(nulls.as_ref(), Some(parent));
    Ok(Arc::new(StructArray::try_new_with_length(fields, children, nulls, field.len())?))
}

impl Conversion {
    fn apply(&self, array: &ArrayRef, to: &DataType) -> Matched<ArrayRef> {
        let nulls = array.nulls().cloned();
        Ok(match (self, to) {
            (Conversion::Struct(sources), DataType::Struct(fields)) => {
                let (decoded, rows) = (array.as_struct().columns(), array.len());
                let children = sources.iter().zip(fields);
                let children = children.map(|(source, field)| {
                    null_under(source.build(decoded, rows, &[], field.data_type())?, nulls.as_ref())
                });
                let children = children.try_collect()?;
                Arc::new(StructArray::try_new_with_length(fields.clone(), children, nulls, rows)?)
            }
            (Conversion::List(inner), DataType::List(element)) => {
                let list = array.as_list::<i32>();
                let values = inner.apply(list.values(), element.data_type())?;
                Arc::new(ListArray::try_new(
                    element.clone(),
                    list.offsets().clone(),
                    values,
                    nulls,
                )?)
            }
            (Conversion::Map(pair), DataType::Map(entry, _)) => {
                let (map, fields) = (array.as_map(), entry_fields(entry));
                let parts = pair.iter().zip(map.entries().columns()).zip(&fields);
                let parts = parts
                    .map(|((part, array), field)| part.apply(array, field.data_type()))
                    .try_collect()?;
                let entries = StructArray::try_new(fields, parts, None)?;
                Arc::new(MapArray::try_new(
                    entry.clone(),
                    map.offsets().clone(),
                    entries,
                    nulls,
                    false,
                )?)
            }
            _ => with_one_nan(promote(array, to)?),
        })
    }
}
