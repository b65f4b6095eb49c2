//! An ORC schema as Arrow fields, with Iceberg's field ids, and the part of it that a scan reads.

use arrow::datatypes::{DataType, Field, Fields, TimeUnit, UnionFields, UnionMode};
use iceberg::spec::{NestedFieldRef, PrimitiveType};
use itertools::Itertools;
use orc_rust::proto::Type;
use orc_rust::proto::r#type::Kind;

use super::library::struct_of;
use super::streams::decimal_type;
use crate::format::convert::NANOSECONDS;
use crate::format::field_ids::field_with_id;
use crate::format::stored::StoredField;
use crate::model::{child_fields, map_type};
use crate::table::avro::{Decoded, Problem};

const MAX_DEPTH: usize = 100;
const MALFORMED: &str = "its schema is malformed";

/// The file's top-level fields.
pub(super) fn arrow_fields(types: &[Type]) -> Decoded<Fields> {
    match field_at(types, &mut 0, "", 0)?.data_type() {
        DataType::Struct(fields) => Ok(fields.clone()),
        _ => Err("its rows are not structs".into()),
    }
}

/// Column ids count a schema's types depth first, so none can contain itself or be used twice.
fn field_at(types: &[Type], next: &mut u32, name: &str, depth: usize) -> Decoded<Field> {
    if depth > MAX_DEPTH {
        return Err(Problem::unsupported("its schema is nested over 100 deep, the limit"));
    }
    let stored = types.get(*next as usize).ok_or(MALFORMED)?;
    *next += 1;
    let mut children = Vec::new();
    for (at, column) in stored.subtypes.iter().enumerate() {
        if column != next {
            return Err(MALFORMED.into());
        }
        let name = stored.field_names.get(at).map_or("item", String::as_str);
        children.push(field_at(types, next, name, depth + 1)?);
    }
    let data_type = match (Kind::try_from(stored.kind.unwrap_or_default()), &children[..]) {
        (Ok(Kind::Struct), _) if stored.field_names.len() == children.len() => {
            DataType::Struct(children.into())
        }
        (Ok(Kind::List), [element]) => DataType::List(element.clone().into()),
        (Ok(Kind::Map), [key, value]) => map_type(key.clone(), value.clone()),
        // No Iceberg type is read from these.
        (Ok(Kind::Union) | Err(_), _) => DataType::Union(UnionFields::empty(), UnionMode::Sparse),
        (Ok(kind), []) => primitive_type(kind, stored).ok_or(MALFORMED)?,
        _ => return Err(MALFORMED.into()),
    };
    let id = stored.attributes.iter().find(|attribute| attribute.key() == "iceberg.id");
    Ok(field_with_id(name, id.and_then(|id| id.value().parse().ok()), data_type))
}

fn primitive_type(kind: Kind, stored: &Type) -> Option<DataType> {
    Some(match kind {
        Kind::Boolean => DataType::Boolean,
        Kind::Byte => DataType::Int8,
        Kind::Short => DataType::Int16,
        Kind::Int => DataType::Int32,
        Kind::Long => DataType::Int64,
        Kind::Float => DataType::Float32,
        Kind::Double => DataType::Float64,
        Kind::String | Kind::Varchar | Kind::Char => DataType::Utf8,
        Kind::Binary => DataType::Binary,
        Kind::Date => DataType::Date32,
        Kind::Timestamp | Kind::TimestampInstant => DataType::Timestamp(TimeUnit::Nanosecond, None),
        // Hive 0.11 gave each value a scale, and the column none.
        Kind::Decimal if stored.precision() == 0 => DataType::Decimal128(38, 0),
        Kind::Decimal
            if (1..=38).contains(&stored.precision()) && stored.scale() <= stored.precision() =>
        {
            DataType::Decimal128(stored.precision() as u8, stored.scale() as i8)
        }
        Kind::Decimal | Kind::Struct | Kind::List | Kind::Map | Kind::Union => return None,
    })
}

/// The columns that a scan decodes.
pub(super) struct Projection {
    /// The file's types, whose structs hold only the chosen fields.
    pub types: Vec<Type>,
    /// What to decode each chosen top-level column as.
    pub data_types: Vec<DataType>,
    /// The ids of the chosen columns at every depth, in order.
    pub columns: Vec<u32>,
    /// The table's fields that they are read as.
    wanted: Vec<NestedFieldRef>,
}

impl Projection {
    /// `stored` indexes the [`arrow_fields`] of `types`.
    pub fn new(
        types: &[Type],
        stored: &[StoredField],
        leaves: &[usize],
        wanted: &[NestedFieldRef],
    ) -> Self {
        let mut projection = Self {
            types: types.to_vec(),
            data_types: Vec::new(),
            columns: Vec::new(),
            wanted: wanted.to_vec(),
        };
        let fields = projection.choose_children(0, stored, leaves);
        projection.data_types = fields.iter().map(|field| field.data_type().clone()).collect();
        projection
    }

    pub fn has(&self, column: u32) -> bool {
        self.columns.binary_search(&column).is_ok()
    }

    /// Whether some column depends on the writer's time zone.
    pub fn has_local_timestamps(&self) -> bool {
        self.columns.iter().any(|column| self.types[*column as usize].kind() == Kind::Timestamp)
    }

    fn choose_children(
        &mut self,
        parent: u32,
        children: &[StoredField],
        leaves: &[usize],
    ) -> Vec<Field> {
        let stored = &mut self.types[parent as usize];
        let all = stored.subtypes.iter().copied().zip(children);
        let chosen = all.filter(|(_, child)| child.holds_any(leaves)).collect_vec();
        if stored.kind() == Kind::Struct {
            *stored = struct_of(&chosen.iter().map(|(column, _)| *column).collect_vec());
        }
        chosen.into_iter().map(|(column, child)| self.choose(column, child, leaves)).collect()
    }

    fn choose(&mut self, column: u32, stored: &StoredField, leaves: &[usize]) -> Field {
        self.columns.push(column);
        let children = self.choose_children(column, &stored.children, leaves);
        let data_type = match (stored.field.data_type(), &children[..]) {
            (DataType::Struct(_), _) => DataType::Struct(children.into()),
            (DataType::List(_), [element]) => DataType::List(element.clone().into()),
            // The library names the entries so, and holds a parent's type to that.
            (DataType::Map(..), [key, value]) => {
                let entry = vec![key.clone().with_nullable(false), value.clone()];
                DataType::Map(Field::new_struct("entries", entry, false).into(), false)
            }
            (DataType::Decimal128(..), _) if self.types[column as usize].precision() == 0 => {
                let scale = stored.id.and_then(|id| scale_of(&self.wanted, id));
                self.types[column as usize] = decimal_type(scale);
                DataType::Decimal128(38, scale.unwrap_or(0) as i8)
            }
            // As timestamps, the library would turn distant ones into NULL.
            (DataType::Timestamp(..), _) => NANOSECONDS,
            (other, _) => other.clone(),
        };
        Field::new(&stored.name, data_type, true)
    }
}

/// The scale of the decimal field `id`, at any depth of `fields`.
fn scale_of(fields: &[NestedFieldRef], id: i32) -> Option<u32> {
    fields.iter().find_map(|field| match field.field_type.as_primitive_type() {
        Some(PrimitiveType::Decimal { scale, .. }) if field.id == id => Some(*scale),
        _ => scale_of(&child_fields(&field.field_type), id),
    })
}
