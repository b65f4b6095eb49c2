//! Parses a schema of a table's metadata.

use iceberg::spec::{PrimitiveType, Schema, SchemaRef, Type};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::model::{Error, Result};

pub(super) fn parse_schema(location: &str, json: &Json) -> Result<SchemaRef> {
    let unsupported = |column: &str, kind: &dyn std::fmt::Display| {
        Error::unsupported(format!(
            "the column `{column}` has the type {kind}, which is not supported; \
             end the window at a snapshot without it"
        ))
    };
    let columns = json["fields"].as_array().into_iter().flatten();
    if let Some((name, kind)) =
        columns.clone().find_map(|c| Some((c["name"].as_str()?, unknown_type(c)?)))
    {
        return Err(unsupported(name, &kind));
    }
    let schema = Schema::deserialize(json)
        .map_err(|error| Error::corrupt(location, format_args!("a schema is invalid: {error}")))?;
    for field in schema.field_id_to_fields().values() {
        let fits = match *field.field_type {
            Type::Primitive(PrimitiveType::Decimal { precision, scale }) => {
                (1..=38).contains(&precision) && scale <= precision
            }
            Type::Primitive(PrimitiveType::Fixed(size)) => (1..=1 << 20).contains(&size),
            _ => true,
        };
        if !fits {
            return Err(unsupported(&field.name, &field.field_type));
        }
    }
    Ok(schema.into())
}

/// A type name in a field or type that `iceberg` cannot describe, such as `geometry`.
fn unknown_type(json: &Json) -> Option<&str> {
    match json {
        Json::String(name) if matches!(name.as_str(), "struct" | "list" | "map") => None,
        Json::String(name) => Type::deserialize(json).is_err().then_some(name),
        Json::Array(fields) => fields.iter().find_map(unknown_type),
        Json::Object(parts) => ["type", "fields", "element", "key", "value"]
            .iter()
            .find_map(|part| unknown_type(parts.get(*part)?)),
        _ => None,
    }
}
