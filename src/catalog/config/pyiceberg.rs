//! The catalogs in `.pyiceberg.yaml` and `PYICEBERG_*` variables, read by PyIceberg's rules.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess};
use serde_norway::Value;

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
        let text = std::fs::read_to_string(file).map_err(|error| error.to_string())?;
        // The parser's own message may quote a secret.
        let malformed = |error: serde_norway::Error| match error.location() {
            Some(at) => format!("invalid YAML at line {}, column {}", at.line(), at.column()),
            None => "invalid YAML".to_owned(),
        };
        let shape: Value = serde_norway::from_str(&text).map_err(malformed)?;
        let node = Node { shape: &shape, path: Vec::new(), config: self };
        node.deserialize(serde_norway::Deserializer::from_str(&text)).map_err(malformed)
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

/// Reads a YAML node of a known shape with each scalar as it is written, so that an account id
/// like `0123` or a version like `1.10` does not pass through a number.
struct Node<'a> {
    shape: &'a Value,
    path: Vec<String>,
    config: &'a mut Config,
}

impl<'de> DeserializeSeed<'de> for Node<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<(), D::Error> {
        match self.shape {
            Value::Mapping(_) => yaml.deserialize_map(self),
            Value::Null if self.path.is_empty() => Ok(()),
            Value::Null | Value::Sequence(_) | Value::Tagged(_) => {
                IgnoredAny::deserialize(yaml).map(drop)
            }
            _ => String::deserialize(yaml).map(|text| self.config.set(&self.path, text)),
        }
    }
}

impl<'de> serde::de::Visitor<'de> for Node<'_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a mapping")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let mut shapes = self.shape.as_mapping().into_iter().flat_map(|mapping| mapping.values());
        while let (Some(key), Some(shape)) = (entries.next_key::<String>()?, shapes.next()) {
            let path = [self.path.as_slice(), &[key]].concat();
            entries.next_value_seed(Node { shape, path, config: self.config })?;
        }
        Ok(())
    }
}
