//! Parses a schema of a table's metadata.

use chrono::{DateTime, NaiveDateTime, NaiveTime};
use iceberg::spec::{PrimitiveType, Schema, SchemaRef, Type};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::model::{Error, Result, Spatial, SpatialNotes, UNKNOWN_STAND_IN, is_unknown};

const MAX_DEPTH: usize = 40;
const MAX_TYPES: usize = 100_000;
/// The keys of a field or type under which further types lie.
const NESTING_KEYS: [&str; 5] = ["type", "fields", "element", "key", "value"];
const DEFAULT_KEY: &str = "initial-default";

const RESERVED_SUFFIX: &str = " (reserved by Iceberg)";

/// A name for a metadata column, such as `_pos`, that no column of a parsed schema has.
pub(crate) fn reserved_name(name: &str) -> String {
    format!("{name}{RESERVED_SUFFIX}")
}

/// Looks up a property of the table.
pub(super) type Properties<'a> = &'a dyn Fn(&str) -> Option<String>;

pub(super) fn parse_schema(
    location: &str,
    mut json: Json,
    properties: Properties,
) -> Result<SchemaRef> {
    let mut extent = Extent::default();
    extent.add(&json, 0);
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
    for column in json.get_mut("fields").and_then(Json::as_array_mut).into_iter().flatten() {
        if let Err(kind) = use_stand_ins(column, properties) {
            return Err(unsupported(column["name"].as_str().unwrap_or_default(), &kind));
        }
    }
    if extent.has_defaults {
        respell_defaults(&mut json);
    }
    let schema = Schema::deserialize(&json).map_err(|error| {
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
            Type::Primitive(PrimitiveType::Fixed(size)) => size <= 1 << 20,
            _ => true,
        };
        if !fits {
            return Err(unsupported(&field.name, &field.field_type));
        }
    }
    Ok(schema.into())
}

/// Replaces the types within `field` that `iceberg` cannot describe. The error is the name of
/// one that nothing stands in for.
fn use_stand_ins(field: &mut Json, properties: Properties) -> Result<(), String> {
    if let Some(parts) = field.as_object_mut() {
        // No read needs it, so its spelling must not matter.
        parts.remove("write-default");
        parts.entry("required").or_insert(false.into());
    }
    let mut notes = SpatialNotes::default();
    replace_type(field, "type", "id", &mut notes, properties)?;
    if !notes.0.is_empty() {
        field["doc"] = notes.appended_to(field["doc"].as_str().unwrap_or_default()).into();
    }
    Ok(())
}

/// Handles the type under `key` in `holder`, whose field id is under `id_key`.
fn replace_type(
    holder: &mut Json,
    key: &str,
    id_key: &str,
    notes: &mut SpatialNotes,
    properties: Properties,
) -> Result<(), String> {
    let id = holder[id_key].as_i64().and_then(|id| i32::try_from(id).ok());
    let Some(kind) = holder.get_mut(key) else { return Ok(()) };
    if let Some(name) = kind.as_str().filter(|name| Spatial::parse(name, properties).is_none()) {
        *kind = usual_type_name(name).into();
    }
    match kind.as_str() {
        Some("unknown") => *kind = UNKNOWN_STAND_IN.into(),
        Some(name) if let Some(spatial) = Spatial::parse(name, properties) => {
            notes.0.extend(id.map(|id| (id, spatial)));
            *kind = "binary".into();
        }
        Some(_) if Type::deserialize(&*kind).is_ok_and(|kind| !is_unknown(&kind)) => {}
        Some(name) => return Err(name.to_owned()),
        None => {
            for (key, id_key) in
                [("element", "element-id"), ("key", "key-id"), ("value", "value-id")]
            {
                replace_type(kind, key, id_key, notes, properties)?;
            }
            for field in kind.get_mut("fields").and_then(Json::as_array_mut).into_iter().flatten() {
                use_stand_ins(field, properties)?;
            }
        }
    }
    Ok(())
}

/// The spec allows spaces round a type's parameters, and Iceberg Java reads any letter case.
fn usual_type_name(name: &str) -> String {
    let usual = name.split_whitespace().collect::<String>().to_lowercase();
    if Type::deserialize(&Json::from(&*usual)).is_ok() { usual } else { name.to_owned() }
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
            self.has_defaults |= !field[DEFAULT_KEY].is_null();
            self.types += 1;
            self.add(&field["type"], depth + 1);
        }
        for part in ["element", "key", "value"].iter().filter_map(|key| kind.get(key)) {
            self.types += 1;
            self.add(part, depth + 1);
        }
    }
}

/// Rewrites the times and decimals in the defaults of a field or type in the one spelling that `iceberg` parses.
fn respell_defaults(json: &mut Json) {
    match json {
        Json::Array(fields) => fields.iter_mut().for_each(respell_defaults),
        Json::Object(parts) => {
            if let Some(mut default) = parts.remove(DEFAULT_KEY) {
                respell(&mut default, parts.get("type").unwrap_or(&Json::Null));
                parts.insert(DEFAULT_KEY.to_owned(), default);
            }
            let nested = parts.iter_mut().filter(|(key, _)| NESTING_KEYS.contains(&key.as_str()));
            nested.for_each(|(_, part)| respell_defaults(part));
        }
        _ => {}
    }
}

/// Respells a `value` of the type `kind`.
fn respell(value: &mut Json, kind: &Json) {
    match value {
        Json::String(text) => {
            if let Some(usual) = kind.as_str().and_then(|kind| usual_spelling(text, kind)) {
                *text = usual;
            }
        }
        // A longer number has been rounded on its way here.
        Json::Number(number)
            if kind.as_str().is_some_and(|kind| kind.starts_with("decimal"))
                && number.to_string().len() <= f64::DIGITS as usize =>
        {
            *value = number.to_string().into();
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
            let text = text.strip_suffix('Z').unwrap_or(text);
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
        let schema = json!({"type": "struct", "schema-id": 0, "fields": [field]});
        parse_schema("metadata.json", schema, &|_| None)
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
            (json!("timestamp"), json!("2017-11-16T22:31:00"), json!("2017-11-16T22:31:00Z")),
            (json!("decimal(9, 2)"), json!("14.25"), json!(14.25)),
            (record, json!({"2": "22:31:00"}), json!({"2": "22:31"})),
        ] {
            assert_eq!(with_column(&kind, &other).unwrap(), with_column(&kind, &usual).unwrap());
        }
    }

    #[test]
    fn what_no_read_needs_may_be_missing_or_misspelt() {
        let field = json!({"id": 1, "name": "a", "type": "double", "write-default": "Infinity"});
        let schema = json!({"type": "struct", "schema-id": 0, "fields": [field]});
        let plain = with_column(&json!("double"), &Json::Null).unwrap();
        assert_eq!(parse_schema("metadata.json", schema, &|_| None).unwrap(), plain);
    }

    #[test]
    fn a_type_may_have_spaces_and_capitals() {
        let parsed = |kind: &str| with_column(&json!(kind), &Json::Null).unwrap();
        assert_eq!(parsed("fixed[ 16 ]"), parsed("fixed[16]"));
        assert_eq!(parsed("DECIMAL( 9 , 2 )"), parsed("decimal(9,2)"));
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
