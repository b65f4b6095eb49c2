//! An Avro writer schema, reduced to what decoding by field id needs.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value as Json;

use super::ids::{self, Records};
use super::problem::Decoded;

const MAX_DEPTH: usize = 32;
const MAX_TYPES: usize = 4096;
const MALFORMED: &str = "its Avro schema is malformed";

#[derive(Clone, Debug, PartialEq)]
pub(in crate::table) enum AvroType {
    Null,
    Boolean,
    /// An int, long or enum.
    Varint,
    Float,
    Double,
    /// Bytes or a string, or with a size a fixed.
    Bytes {
        size: Option<usize>,
        meaning: Meaning,
    },
    /// Each field with its Iceberg id, or [`ids::UNKNOWN`].
    Record(Vec<(i32, AvroType)>),
    Array(Box<AvroType>),
    Map(Box<AvroType>),
    Union(Vec<AvroType>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::table) enum Meaning {
    Plain,
    Decimal,
    Uuid,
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
        if depth > MAX_DEPTH || self.types > MAX_TYPES {
            let limits = format!("{MAX_DEPTH} levels or {MAX_TYPES} types");
            return Err(format!("its Avro schema is over the limit of {limits}").into());
        }
        let meaning = match json["logicalType"].as_str() {
            Some("decimal") => Meaning::Decimal,
            Some("uuid") => Meaning::Uuid,
            _ => Meaning::Plain,
        };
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
            "int" | "long" | "enum" => AvroType::Varint,
            "float" => AvroType::Float,
            "double" => AvroType::Double,
            "bytes" | "string" => AvroType::Bytes { size: None, meaning },
            "fixed" => {
                let size = json["size"].as_u64().and_then(|size| size.try_into().ok());
                AvroType::Bytes { size: Some(size.ok_or(MALFORMED)?), meaning }
            }
            "array" => AvroType::Array(self.kind(&json["items"], depth + 1)?.into()),
            "map" => AvroType::Map(self.kind(&json["values"], depth + 1)?.into()),
            "record" => {
                let fields = json["fields"].as_array().ok_or(MALFORMED)?.iter().map(|field| {
                    let id = field["field-id"].as_i64().and_then(|id| id.try_into().ok());
                    let name = field["name"].as_str().unwrap_or_default();
                    let id = id.unwrap_or_else(|| ids::by_name(self.records, self.parent, name));
                    let outer = self.parent.replace(id);
                    let kind = self.kind(&field["type"], depth + 1)?;
                    self.parent = outer;
                    Ok((id, kind))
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

fn unqualified(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}
