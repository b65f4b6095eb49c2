//! An Avro writer schema, reduced to what decoding by field id needs.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::TimeUnit;
use parking_lot::Mutex;
use serde_json::Value as Json;

use super::ids::{self, Records};
use super::problem::{Decoded, Problem};

const MANIFEST_LIMITS: Limits = Limits { depth: 32, types: 4096 };
/// A union is a level and a type of its own.
const ROW_LIMITS: Limits = Limits { depth: 100, types: 300_000 };
const MALFORMED: &str = "its Avro schema is malformed";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum AvroType {
    Null,
    Boolean,
    Varint(Integer),
    Float,
    Double,
    /// Bytes or a string, or with a size a fixed.
    Bytes {
        size: Option<usize>,
        meaning: Meaning,
    },
    Record(Vec<AvroField>),
    Array(Box<AvroField>),
    /// A map, or the array of pairs that stands for one whose keys are not strings.
    Map(Box<MapEntry>),
    Union(Vec<AvroType>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Meaning {
    Plain,
    Text,
    Decimal { precision: u8, scale: i8 },
    Uuid,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Integer {
    Int,
    Long,
    Date,
    TimeMillis,
    TimeMicros,
    Timestamp(TimeUnit),
    Enum(Vec<String>),
}

/// A record's field, an array's element, or a map's key or value.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AvroField {
    /// Its Iceberg id, or [`ids::UNKNOWN`].
    pub id: i32,
    pub name: String,
    pub kind: AvroType,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct MapEntry {
    pub key: AvroField,
    pub value: AvroField,
}

struct Limits {
    depth: usize,
    types: usize,
}

struct Parsed {
    json: Vec<u8>,
    records: Records,
    kind: Arc<AvroType>,
}

impl AvroType {
    pub fn parse(json: &[u8], records: Records) -> Decoded<Arc<AvroType>> {
        /// A table's files share a few schemas, and parsing one takes longer than a small manifest.
        static RECENT: Mutex<Vec<Parsed>> = Mutex::new(Vec::new());
        const MOST_RECENT: usize = 8;
        const LONGEST_KEPT: usize = 64 << 10;

        let is_same = |parsed: &&Parsed| parsed.records == records && parsed.json == json;
        if let Some(parsed) = RECENT.lock().iter().find(is_same) {
            return Ok(parsed.kind.clone());
        }
        let parsed = serde_json::from_slice(json).map_err(|_| MALFORMED)?;
        let mut parser = Parser { records, parent: None, named: HashMap::new(), types: 0 };
        let kind = Arc::new(parser.kind(&parsed, 0)?);
        if json.len() <= LONGEST_KEPT {
            let mut recent = RECENT.lock();
            recent.insert(0, Parsed { json: json.to_vec(), records, kind: kind.clone() });
            recent.truncate(MOST_RECENT);
        }
        Ok(kind)
    }
}

struct Parser<'a> {
    records: Records,
    /// The id of the field whose type is being parsed.
    parent: Option<i32>,
    /// Finished definitions only, so no type can contain itself.
    named: HashMap<&'a str, &'a Json>,
    types: usize,
}

impl<'a> Parser<'a> {
    fn kind(&mut self, json: &'a Json, depth: usize) -> Decoded<AvroType> {
        self.types += 1;
        let limits = if self.records == Records::Rows { ROW_LIMITS } else { MANIFEST_LIMITS };
        if depth > limits.depth || self.types > limits.types {
            let limits = format!("{} levels or {} types", limits.depth, limits.types);
            return Err(Problem::unsupported(format!(
                "its Avro schema is over the limit of {limits}"
            )));
        }
        let name = match (json, &json["type"]) {
            (Json::Array(branches), _) => {
                let branches = branches.iter().map(|branch| self.kind(branch, depth + 1));
                return branches.collect::<Decoded<_>>().map(AvroType::Union);
            }
            (Json::String(name), _) | (_, Json::String(name)) => name.as_str(),
            (_, Json::Null) => return Err(MALFORMED.into()),
            (_, inner) => return self.kind(inner, depth + 1),
        };
        let kind = match name {
            "null" => AvroType::Null,
            "boolean" => AvroType::Boolean,
            "int" | "long" => AvroType::Varint(integer(name, json)),
            "enum" => {
                let symbols =
                    serde_json::from_value(json["symbols"].clone()).map_err(|_| MALFORMED)?;
                AvroType::Varint(Integer::Enum(symbols))
            }
            "float" => AvroType::Float,
            "double" => AvroType::Double,
            "bytes" | "string" => AvroType::Bytes { size: None, meaning: meaning(name, json) },
            "fixed" => {
                let size = json["size"].as_u64().and_then(|size| size.try_into().ok());
                AvroType::Bytes { size: Some(size.ok_or(MALFORMED)?), meaning: meaning(name, json) }
            }
            "array" => match self.kind(&json["items"], depth + 1)? {
                AvroType::Record(pair) if json["logicalType"] == "map" => {
                    let [key, value] = pair.try_into().map_err(|_| MALFORMED)?;
                    AvroType::Map(MapEntry { key, value }.into())
                }
                element => AvroType::Array(part(json, "element", element).into()),
            },
            "map" => {
                let key = part(json, "key", AvroType::Bytes { size: None, meaning: Meaning::Text });
                let value = part(json, "value", self.kind(&json["values"], depth + 1)?);
                AvroType::Map(MapEntry { key, value }.into())
            }
            "record" => {
                let fields = json["fields"].as_array().ok_or(MALFORMED)?.iter().map(|field| {
                    let id = id_in(field, "field-id");
                    let name = field["name"].as_str().unwrap_or_default();
                    let id = id.unwrap_or_else(|| ids::by_name(self.records, self.parent, name));
                    let outer = self.parent.replace(id);
                    let kind = self.kind(&field["type"], depth + 1)?;
                    self.parent = outer;
                    Ok(AvroField { id, name: name.to_owned(), kind })
                });
                AvroType::Record(fields.collect::<Decoded<_>>()?)
            }
            reference => {
                let definition = *self.named.get(unqualified(reference)).ok_or(MALFORMED)?;
                return self.kind(definition, depth + 1);
            }
        };
        if let Some(name) = json["name"].as_str() {
            self.named.insert(unqualified(name), json);
        }
        Ok(kind)
    }
}

fn id_in(json: &Json, key: &str) -> Option<i32> {
    json[key].as_i64()?.try_into().ok()
}

/// The part `name` of an array or map.
fn part(container: &Json, name: &str, kind: AvroType) -> AvroField {
    let id = id_in(container, &format!("{name}-id")).unwrap_or(ids::UNKNOWN);
    AvroField { id, name: name.to_owned(), kind }
}

fn integer(name: &str, json: &Json) -> Integer {
    let logical = json["logicalType"].as_str().unwrap_or_default();
    match (name, logical.trim_start_matches("local-")) {
        ("int", "date") => Integer::Date,
        ("int", "time-millis") => Integer::TimeMillis,
        ("int", _) => Integer::Int,
        (_, "time-micros") => Integer::TimeMicros,
        (_, "timestamp-millis") => Integer::Timestamp(TimeUnit::Millisecond),
        (_, "timestamp-micros") => Integer::Timestamp(TimeUnit::Microsecond),
        (_, "timestamp-nanos") => Integer::Timestamp(TimeUnit::Nanosecond),
        _ => Integer::Long,
    }
}

fn meaning(name: &str, json: &Json) -> Meaning {
    const MOST_DIGITS: u64 = 38;
    let scale = json["scale"].as_u64().unwrap_or(0);
    match json["logicalType"].as_str() {
        Some("decimal") if scale <= MOST_DIGITS => {
            let precision = json["precision"].as_u64().unwrap_or(MOST_DIGITS);
            let precision = precision.clamp(scale.max(1), MOST_DIGITS) as u8;
            Meaning::Decimal { precision, scale: scale as i8 }
        }
        Some("uuid") => Meaning::Uuid,
        _ if name == "string" => Meaning::Text,
        _ => Meaning::Plain,
    }
}

fn unqualified(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}
