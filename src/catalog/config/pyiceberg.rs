//! The catalogs in `.pyiceberg.yaml` and `PYICEBERG_*` variables, read by PyIceberg's rules.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, IgnoredAny, MapAccess, SeqAccess, Visitor,
};

use crate::model::{Error, Result};

#[derive(Default)]
pub(super) struct Config {
    /// By name, in lower case.
    catalogs: BTreeMap<String, ConfiguredCatalog>,
    default_catalog: Option<String>,
}

pub(super) struct ConfiguredCatalog {
    /// As the file spells it.
    pub name: String,
    pub properties: BTreeMap<String, String>,
}

impl Config {
    /// The first file in `PYICEBERG_HOME`, the home folder or the current one, then the variables.
    pub fn load() -> Result<Self> {
        let mut config = Config::default();
        let home = std::env::var_os("PYICEBERG_HOME").filter(|home| !home.is_empty());
        let folders = [home.map(PathBuf::from), std::env::home_dir(), Some(PathBuf::from("."))];
        let mut files = folders.into_iter().flatten().map(|folder| folder.join(".pyiceberg.yaml"));
        if let Some(file) = files.find(|file| file.is_file()) {
            config.add_file(&file).map_err(|problem| {
                Error::invalid(format!("cannot read {}: {problem}", file.display()))
            })?;
        }
        for (name, value) in std::env::vars_os() {
            let name = name.to_string_lossy().to_lowercase();
            if let Some(key) = name.strip_prefix("pyiceberg_") {
                let path: Vec<_> = key.split("__").map(|part| part.replace('_', "-")).collect();
                config.set(&path, value.to_string_lossy().into_owned());
            }
        }
        Ok(config)
    }

    pub fn default_catalog(&self) -> &str {
        self.default_catalog.as_deref().unwrap_or("default")
    }

    /// The catalog of this name, in any letter case.
    pub fn catalog(&self, name: &str) -> Option<&ConfiguredCatalog> {
        self.catalogs.get(&name.to_lowercase())
    }

    /// The catalogs' names, in lower case.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.catalogs.keys().map(String::as_str)
    }

    fn add_file(&mut self, file: &Path) -> Result<(), String> {
        self.add_yaml(&std::fs::read_to_string(file).map_err(|error| error.to_string())?)
    }

    fn add_yaml(&mut self, text: &str) -> Result<(), String> {
        // The parser's own message may quote a secret.
        let malformed = |error: serde_norway::Error| match error.location() {
            Some(at) => format!("invalid YAML at line {}, column {}", at.line(), at.column()),
            None => "invalid YAML".to_owned(),
        };
        let shape: Shape = serde_norway::from_str(text).map_err(malformed)?;
        let node = Node { shape: &shape, path: Vec::new(), config: self };
        node.deserialize(serde_norway::Deserializer::from_str(text)).map_err(malformed)
    }

    fn set(&mut self, path: &[String], value: String) {
        match path {
            [key] if key.eq_ignore_ascii_case("default-catalog") => {
                self.default_catalog = Some(value)
            }
            [section, name, key @ ..]
                if section.eq_ignore_ascii_case("catalog") && !key.is_empty() =>
            {
                let new = || ConfiguredCatalog { name: name.clone(), properties: BTreeMap::new() };
                let catalog = self.catalogs.entry(name.to_lowercase()).or_insert_with(new);
                catalog.properties.insert(key.join(".").to_lowercase(), value);
            }
            _ => {}
        }
    }
}

/// A YAML node without its keys and values. The parser's own tree refuses an integer over 64 bits.
enum Shape {
    Mapping(Vec<Shape>),
    Scalar,
    /// Null, a list, or a node with a tag.
    Other,
}

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        yaml.deserialize_any(ShapeVisitor)
    }
}

struct ShapeVisitor;

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E>(self, _: $type) -> Result<Shape, E> {
            Ok(Shape::Scalar)
        })*
    };
}

impl<'de> Visitor<'de> for ShapeVisitor {
    type Value = Shape;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("any YAML")
    }

    visit_scalars!(visit_bool: bool, visit_f64: f64, visit_str: &str);
    visit_scalars!(visit_i64: i64, visit_u64: u64, visit_i128: i128, visit_u128: u128);

    fn visit_none<E>(self) -> Result<Shape, E> {
        Ok(Shape::Other)
    }

    fn visit_unit<E>(self) -> Result<Shape, E> {
        Ok(Shape::Other)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Shape, A::Error> {
        IgnoredAny.visit_seq(items).map(|_| Shape::Other)
    }

    fn visit_enum<A: EnumAccess<'de>>(self, tagged: A) -> Result<Shape, A::Error> {
        IgnoredAny.visit_enum(tagged).map(|_| Shape::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Shape, A::Error> {
        let mut shapes = Vec::new();
        while let Some((IgnoredAny, shape)) = entries.next_entry()? {
            shapes.push(shape);
        }
        Ok(Shape::Mapping(shapes))
    }
}

/// Reads a YAML node of a known shape with each scalar as it is written, so that an account id
/// like `0123` or a version like `1.10` does not pass through a number.
struct Node<'a> {
    shape: &'a Shape,
    path: Vec<String>,
    config: &'a mut Config,
}

impl<'de> DeserializeSeed<'de> for Node<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<(), D::Error> {
        match self.shape {
            Shape::Mapping(_) => yaml.deserialize_map(self),
            Shape::Other if self.path.is_empty() => Ok(()),
            Shape::Other => IgnoredAny::deserialize(yaml).map(drop),
            Shape::Scalar => {
                String::deserialize(yaml).map(|text| self.config.set(&self.path, text))
            }
        }
    }
}

impl<'de> Visitor<'de> for Node<'_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a mapping")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let Shape::Mapping(shapes) = self.shape else { return Ok(()) };
        let mut shapes = shapes.iter();
        while let (Some(key), Some(shape)) = (entries.next_key::<String>()?, shapes.next()) {
            let path = [self.path.as_slice(), &[key]].concat();
            entries.next_value_seed(Node { shape, path, config: self.config })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scalar_is_read_as_it_is_written() {
        let (wide, wider) = ("9".repeat(30), "9".repeat(60));
        for value in ["0123", "1.10", "0x1F", "True", "1e5", &wide, &format!("-{wide}"), &wider] {
            let mut config = Config::default();
            let others = "list: [1, {a: b}], tagged: !own x, empty: null";
            config.add_yaml(&format!("catalog:\n  prod: {{{others}, token: {value}}}")).unwrap();
            let expected = BTreeMap::from([("token".to_owned(), value.to_owned())]);
            assert_eq!(config.catalog("prod").unwrap().properties, expected);
        }
        for empty in ["", "# nothing yet"] {
            assert_eq!(Config::default().add_yaml(empty), Ok(()));
        }
    }
}
