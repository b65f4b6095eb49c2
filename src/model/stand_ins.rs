//! The v3 types that `iceberg`'s `Type` cannot describe, and what stands in for them.
//!
//! `unknown` is `fixed[0]`, which no table may declare. `geometry` and `geography` are `binary`,
//! with a note at the end of the field's `doc`. The parts of a list or map have no `doc`, so their
//! notes are on the field that holds them. All of this survives serialisation.

use std::collections::BTreeMap;

use iceberg::spec::{NestedField, PrimitiveType, Type};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

pub(crate) const UNKNOWN_STAND_IN: &str = "fixed[0]";
const NOTES_START: &str = "\nSpatial types by field id: ";
const DEFAULT_CRS: &str = "OGC:CRS84";
const EDGE_ALGORITHMS: [&str; 5] = ["spherical", "vincenty", "thomas", "andoyer", "karney"];

pub(crate) fn is_unknown(kind: &Type) -> bool {
    *kind == Type::Primitive(PrimitiveType::Fixed(0))
}

/// A `geometry` or `geography` type.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Spatial {
    /// As the table declares it.
    pub name: String,
    /// The metadata of its GeoArrow extension type.
    pub geoarrow: Json,
}

impl Spatial {
    /// Parses a type such as `geography(srid:4326, karney)`. `property` looks up the table's own.
    pub fn parse(name: &str, property: &dyn Fn(&str) -> Option<String>) -> Option<Self> {
        fn unquoted(text: &str) -> &str {
            text.trim().trim_matches(['\'', '"'])
        }
        let (kind, parameters) = match name.split_once('(') {
            Some((kind, rest)) => (kind.trim(), rest.trim_end().strip_suffix(')')?),
            None => (name, ""),
        };
        let (crs, edges) = match kind.to_lowercase().as_str() {
            "geometry" => (parameters, None),
            "geography" => {
                let (crs, edges) = parameters.rsplit_once(',').unwrap_or((parameters, "spherical"));
                let is_named = |known: &&str| known.eq_ignore_ascii_case(unquoted(edges));
                (crs, Some(EDGE_ALGORITHMS.into_iter().find(is_named)?))
            }
            _ => return None,
        };
        let crs = Some(unquoted(crs)).filter(|crs| !crs.is_empty()).unwrap_or(DEFAULT_CRS);
        let definition = |key: &str| serde_json::from_str::<Json>(&property(key)?).ok();
        let mut geoarrow = match crs.split_once(':') {
            Some(("srid", id)) => json!({"crs": id, "crs_type": "srid"}),
            Some(("projjson", key)) if let Some(definition) = definition(key) => {
                json!({"crs": definition, "crs_type": "projjson"})
            }
            _ => json!({"crs": crs}),
        };
        if let Some(edges) = edges {
            geoarrow["edges"] = edges.into();
        }
        Some(Self { name: name.to_owned(), geoarrow })
    }
}

/// The spatial types of a field, and of the parts of its lists and maps, by field id.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct SpatialNotes(pub BTreeMap<i32, Spatial>);

impl SpatialNotes {
    pub fn of(field: &NestedField) -> Self {
        let notes = field.doc.as_ref().and_then(|doc| doc.rsplit_once(NOTES_START));
        notes.and_then(|(_, json)| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    pub fn appended_to(&self, doc: &str) -> String {
        format!("{doc}{NOTES_START}{}", json!(self))
    }
}

/// The type that the table declares for `field`, if another stands in for it.
pub(crate) fn declared_type(field: &NestedField) -> Option<String> {
    if is_unknown(&field.field_type) {
        return Some("unknown".to_owned());
    }
    SpatialNotes::of(field).0.remove(&field.id).map(|spatial| spatial.name)
}

/// The type of `field`, if bounds order its values. A geometry's bounds are the corners of a box.
pub(crate) fn ordered_type(field: &NestedField) -> Option<&PrimitiveType> {
    field.field_type.as_primitive_type().filter(|_| declared_type(field).is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spatial_types_become_geoarrow_metadata() {
        let property = |key: &str| (key == "grid").then(|| r#"{"name": "Grid"}"#.to_owned());
        let metadata = |name| Spatial::parse(name, &property).map(|spatial| spatial.geoarrow);
        for (name, expected) in [
            ("geometry", json!({"crs": "OGC:CRS84"})),
            ("geometry('EPSG:3857')", json!({"crs": "EPSG:3857"})),
            ("geometry(projjson:grid)", json!({"crs": {"name": "Grid"}, "crs_type": "projjson"})),
            ("geography", json!({"crs": "OGC:CRS84", "edges": "spherical"})),
            (
                "geography(srid:4326, KARNEY)",
                json!({"crs": "4326", "crs_type": "srid", "edges": "karney"}),
            ),
        ] {
            assert_eq!(metadata(name), Some(expected), "{name}");
        }
        for name in ["geometry(", "geography(srid:4326, rhumb)", "geometries"] {
            assert_eq!(metadata(name), None, "{name}");
        }
    }
}
