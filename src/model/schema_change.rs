//! How one field differs between the schema of a reader's cursor and that of its next step.

use std::fmt;

use iceberg::spec::{Literal, NestedFieldRef, PrimitiveLiteral, Type};
use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Value as Json, json};

use super::stand_ins::{declared_type, is_unknown};

/// A change to one field of a feed's output, at any depth.
///
/// It serialises as `{"field_id": 2, "change": "renamed", "name": "client", "old_name": "buyer",
/// "type": "string"}`, with `old_type` for a widening and `default` where there is a new one.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SchemaChange {
    /// What happened to the field.
    pub kind: SchemaChangeKind,
    /// The field as it is now, or as it was if it was dropped.
    pub field: NestedFieldRef,
    /// The names that lead to it from its column. A list holds `element`, a map `key` and `value`.
    pub path: Vec<String>,
}

/// What happened to a field. One that is both renamed and widened has two changes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum SchemaChangeKind {
    /// It is new. In rows that were delivered before, it has [`SchemaChange::default_json`].
    Added,
    /// It is gone.
    Dropped,
    /// It has another name.
    Renamed {
        /// Its path under the old names.
        old_path: Vec<String>,
    },
    /// Its type holds more values.
    Widened {
        /// The type that it had.
        old_type: Type,
    },
    /// Its initial default is another, which Iceberg forbids, so rows older than it read otherwise.
    DefaultChanged,
}

impl SchemaChange {
    /// The id that the field keeps through every change.
    pub fn field_id(&self) -> i32 {
        self.field.id
    }

    /// Its path, with dots.
    pub fn name(&self) -> String {
        self.path.join(".")
    }

    /// The field's value in rows that are older than it, as Iceberg writes it in JSON, but with
    /// a struct's fields by name. `None` is NULL.
    pub fn default_json(&self) -> Option<Json> {
        let default = self.field.initial_default.as_ref()?;
        Some(to_json(default, &self.field.field_type))
    }

    /// Whether a replica that matches columns by name must be changed before it takes more rows.
    pub fn needs_acceptance(&self) -> bool {
        match self.kind {
            SchemaChangeKind::Added => self.field.initial_default.is_some(),
            SchemaChangeKind::Renamed { .. } | SchemaChangeKind::DefaultChanged => true,
            SchemaChangeKind::Dropped | SchemaChangeKind::Widened { .. } => false,
        }
    }
}

fn to_json(value: &Literal, kind: &Type) -> Json {
    let inner = |value: Option<&Literal>, field: &NestedFieldRef| {
        value.map_or(Json::Null, |value| to_json(value, &field.field_type))
    };
    match (value, kind) {
        (Literal::Struct(values), Type::Struct(record)) => {
            let members = record.fields().iter().zip(values.iter()).map(|(field, value)| {
                (field.name.clone(), inner(value.or(field.initial_default.as_ref()), field))
            });
            Json::Object(members.collect())
        }
        (Literal::List(values), Type::List(list)) => {
            values.iter().map(|value| inner(value.as_ref(), &list.element_field)).collect()
        }
        (Literal::Primitive(PrimitiveLiteral::Float(number)), _) => float(number.0.into()),
        (Literal::Primitive(PrimitiveLiteral::Double(number)), _) => float(number.0),
        _ => value.clone().try_into_json(kind).unwrap_or_else(|_| format!("{value:?}").into()),
    }
}

fn float(number: f64) -> Json {
    match number {
        f64::INFINITY => "Infinity".into(),
        f64::NEG_INFINITY => "-Infinity".into(),
        _ if number.is_nan() => "NaN".into(),
        _ => number.into(),
    }
}

impl fmt::Display for SchemaChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name();
        match (&self.kind, self.default_json()) {
            (SchemaChangeKind::Added, None) => write!(f, "`{name}` was added"),
            (SchemaChangeKind::Added, Some(default)) => {
                write!(f, "`{name}` was added with the default {default}")
            }
            (SchemaChangeKind::Dropped, _) => write!(f, "`{name}` was dropped"),
            (SchemaChangeKind::Renamed { old_path }, _) => {
                write!(f, "`{}` was renamed to `{name}`", old_path.join("."))
            }
            (SchemaChangeKind::Widened { old_type }, _) => {
                let old =
                    if is_unknown(old_type) { "unknown".into() } else { old_type.to_string() };
                let new = declared_type(&self.field);
                let new = new.unwrap_or_else(|| self.field.field_type.to_string());
                write!(f, "`{name}` was widened from {old} to {new}")
            }
            (SchemaChangeKind::DefaultChanged, default) => {
                write!(f, "`{name}` has the new default {}", default.unwrap_or_default())
            }
        }
    }
}

impl Serialize for SchemaChange {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let change = match self.kind {
            SchemaChangeKind::Added => "added",
            SchemaChangeKind::Dropped => "dropped",
            SchemaChangeKind::Renamed { .. } => "renamed",
            SchemaChangeKind::Widened { .. } => "widened",
            SchemaChangeKind::DefaultChanged => "default_changed",
        };
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("field_id", &self.field_id())?;
        object.serialize_entry("change", change)?;
        object.serialize_entry("name", &self.name())?;
        let declared = declared_type(&self.field).map(Json::from);
        object
            .serialize_entry("type", &declared.unwrap_or_else(|| json!(self.field.field_type)))?;
        match &self.kind {
            SchemaChangeKind::Renamed { old_path } => {
                object.serialize_entry("old_name", &old_path.join("."))?;
            }
            SchemaChangeKind::Widened { old_type } => {
                let old = if is_unknown(old_type) { json!("unknown") } else { json!(old_type) };
                object.serialize_entry("old_type", &old)?;
            }
            SchemaChangeKind::Added | SchemaChangeKind::DefaultChanged => {
                if let Some(default) = self.default_json() {
                    object.serialize_entry("default", &default)?;
                }
            }
            SchemaChangeKind::Dropped => {}
        }
        object.end()
    }
}
