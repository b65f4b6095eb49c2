//! Parses a schema of a table's metadata.

use std::borrow::Cow;

use chrono::{DateTime, NaiveDateTime, NaiveTime};
use iceberg::spec::{PrimitiveType, Schema, SchemaRef, Type};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::model::{Error, Result};

const MAX_DEPTH: usize = 40;
const MAX_TYPES: usize = 100_000;
/// The keys of a field or type under which further types lie.
const NESTING_KEYS: [&str; 5] = ["type", "fields", "element", "key", "value"];
const DEFAULT_KEYS: [&str; 2] = ["initial-default", "write-default"];

const RESERVED_SUFFIX: &str = " (reserved by Iceberg)";

/// A name for a metadata column, such as `_pos`, that no column of a parsed schema has.
pub(crate) fn reserved_name(name: &str) -> String {
    format!("{name}{RESERVED_SUFFIX}")
}

pub(super) fn parse_schema(location: &str, json: &Json) -> Result<SchemaRef> {
    let mut extent = Extent::default();
    extent.add(json, 0);
    if extent.depth > MAX_DEPTH || extent.types > MAX_TYPES {
        return Err(Error::unsupported(format!(
            "a schema is over the limit of {MAX_DEPTH} levels of nesting or {MAX_TYPES} fields; \
             end the window at a snapshot with a smaller one"
        )));
    }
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
    let mut json = Cow::Borrowed(json);
    if extent.has_defaults {
        respell_defaults(json.to_mut());
    }
    let schema = Schema::deserialize(&*json).map_err(|error| {
        Error::corrupt(location, format_args!("a schema is invalid: {error}")).caused_by(error)
    })?;
    for field in schema.field_id_to_fields().values() {
        if field.name.ends_with(RESERVED_SUFFIX) {
            return Err(Error::unsupported(format!(
                "the name `{}` is reserved; rename the column",
                field.name
            )));
        }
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
        Json::Object(parts) => NESTING_KEYS.iter().find_map(|part| unknown_type(parts.get(*part)?)),
        _ => None,
    }
}

/// How much a schema holds.
#[derive(Default)]
struct Extent {
    depth: usize,
    types: usize,
    has_defaults: bool,
}

impl Extent {
    /// Takes in a type that lies within `depth` others.
    fn add(&mut self, kind: &Json, depth: usize) {
        self.depth = self.depth.max(depth);
        for field in kind["fields"].as_array().into_iter().flatten() {
            self.has_defaults |= DEFAULT_KEYS.iter().any(|key| !field[key].is_null());
            self.types += 1;
            self.add(&field["type"], depth + 1);
        }
        for part in ["element", "key", "value"].iter().filter_map(|key| kind.get(key)) {
            self.types += 1;
            self.add(part, depth + 1);
        }
    }
}

/// Rewrites the times in the defaults of a field or type in the one spelling that `iceberg` parses.
fn respell_defaults(json: &mut Json) {
    match json {
        Json::Array(fields) => fields.iter_mut().for_each(respell_defaults),
        Json::Object(parts) => {
            for key in DEFAULT_KEYS {
                if let Some(mut default) = parts.remove(key) {
                    respell(&mut default, parts.get("type").unwrap_or(&Json::Null));
                    parts.insert(key.to_owned(), default);
                }
            }
            let nested = parts.iter_mut().filter(|(key, _)| NESTING_KEYS.contains(&key.as_str()));
            nested.for_each(|(_, part)| respell_defaults(part));
        }
        _ => {}
    }
}

/// Respells the times in a `value` of the type `kind`.
fn respell(value: &mut Json, kind: &Json) {
    match value {
        Json::String(text) => {
            if let Some(usual) = kind.as_str().and_then(|kind| usual_spelling(text, kind)) {
                *text = usual;
            }
        }
        Json::Array(items) => items.iter_mut().for_each(|item| respell(item, &kind["element"])),
        Json::Object(map) if kind["type"] == "map" => {
            for (list, part) in [("keys", "key"), ("values", "value")] {
                let items = map.get_mut(list).and_then(Json::as_array_mut).into_iter().flatten();
                items.for_each(|item| respell(item, &kind[part]));
            }
        }
        Json::Object(record) => {
            for field in kind["fields"].as_array().into_iter().flatten() {
                if let Some(value) = record.get_mut(&field["id"].to_string()) {
                    respell(value, &field["type"]);
                }
            }
        }
        _ => {}
    }
}

/// ISO 8601 allows a time without seconds, and `Z` or any offset for its zone.
fn usual_spelling(text: &str, kind: &str) -> Option<String> {
    let mut clocks = ["%H:%M:%S%.f", "%H:%M"].into_iter();
    let usual = match kind {
        "time" => clocks
            .find_map(|clock| NaiveTime::parse_from_str(text, clock).ok())?
            .format("%H:%M:%S%.f"),
        "timestamp" | "timestamp_ns" => {
            let parse =
                |clock| NaiveDateTime::parse_from_str(text, &format!("%Y-%m-%dT{clock}")).ok();
            clocks.find_map(parse)?.format("%Y-%m-%dT%H:%M:%S%.f")
        }
        "timestamptz" | "timestamptz_ns" => {
            let parse =
                |clock| DateTime::parse_from_str(text, &format!("%Y-%m-%dT{clock}%#z")).ok();
            clocks.find_map(parse)?.naive_utc().format("%Y-%m-%dT%H:%M:%S%.f+00:00")
        }
        _ => return None,
    };
    Some(usual.to_string())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with_column(kind: &Json, default: &Json) -> Result<SchemaRef> {
        let field = json!({"id": 1, "name": "a", "required": false, "type": kind, "initial-default": default});
        parse_schema("metadata.json", &json!({"type": "struct", "schema-id": 0, "fields": [field]}))
    }

    #[test]
    fn a_default_means_the_same_in_each_spelling() {
        let record = json!({"type": "struct", "fields": [{"id": 2, "name": "b", "required": false, "type": "time"}]});
        let utc = json!("2017-11-16T22:31:00+00:00");
        for (kind, usual, other) in [
            (json!("time"), json!("22:31:00"), json!("22:31")),
            (json!("timestamp_ns"), json!("2017-11-16T22:31:00"), json!("2017-11-16T22:31")),
            (json!("timestamptz"), utc.clone(), json!("2017-11-16T22:31Z")),
            (json!("timestamptz"), utc, json!("2017-11-16T23:31:00.000+01:00")),
            (record, json!({"2": "22:31:00"}), json!({"2": "22:31"})),
        ] {
            assert_eq!(with_column(&kind, &other).unwrap(), with_column(&kind, &usual).unwrap());
        }
    }

    #[test]
    fn nesting_is_limited() {
        let nested = |lists: usize| {
            let wrap = |element, id| json!({"type": "list", "element-id": id, "element-required": false, "element": element});
            with_column(&(2..2 + lists).fold(json!("int"), wrap), &Json::Null)
        };
        assert!(nested(MAX_DEPTH - 1).is_ok());
        assert!(matches!(nested(MAX_DEPTH), Err(Error::Unsupported(_))));
    }
}
