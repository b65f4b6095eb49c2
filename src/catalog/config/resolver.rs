//! From the names that people type to tables, by PyIceberg's configuration.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use iceberg::TableIdent;
use itertools::Itertools;
use parking_lot::Mutex;

use super::known_properties::{check_property, is_slip_for};
use super::pyiceberg::Config;
use crate::catalog::client::LakeCatalog;
use crate::catalog::locator::CatalogRef;
use crate::catalog::source::TableSource;
use crate::model::{Error, Remedy, Result, one_of};
use crate::storage::{LakeStores, Properties};

/// Finds tables by name, as the command does: a name of its own, a path or URL,
/// `NAMESPACE.TABLE` or `CATALOG.NAMESPACE.TABLE`.
///
/// The catalogs are those in `.pyiceberg.yaml` and the `PYICEBERG_*` variables, which are read
/// when first needed. Their names match in any letter case. None is contacted until a table loads.
///
/// ```
/// use datafusion_iceberg_changes::TableResolver;
///
/// let tables = TableResolver::new().with_catalog("prod").with_property("uri", "sqlite:///prod.db")?;
/// assert_eq!(tables.source("shop.orders")?.name(), "shop.orders");
/// # Ok::<(), datafusion_iceberg_changes::Error>(())
/// ```
#[derive(Default)]
pub struct TableResolver {
    tables: Vec<NamedTable>,
    catalog: Option<String>,
    properties: Properties,
    guess_version: bool,
    config: OnceLock<Result<Config>>,
    /// By name in lower case, and by whether the resolver's own properties apply.
    opened: Mutex<HashMap<(String, bool), CatalogRef>>,
}

struct NamedTable {
    name: String,
    location: String,
}

impl TableResolver {
    /// A resolver with nothing but PyIceberg's configuration.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives a name to a table's folder or metadata file.
    pub fn with_table(mut self, name: impl Into<String>, path_or_url: impl Into<String>) -> Self {
        self.tables.push(NamedTable { name: name.into(), location: path_or_url.into() });
        self
    }

    /// Sets the catalog of `NAMESPACE.TABLE`, in place of the configured default.
    pub fn with_catalog(mut self, name: impl Into<String>) -> Self {
        self.catalog = Some(name.into());
        self
    }

    /// Sets a property of the stores and of one catalog: that of [`Self::with_catalog`], else the
    /// only one named, else the default. No other catalog gets it, as it may be secret.
    ///
    /// A near miss of a known key is an error.
    pub fn with_property(mut self, key: &str, value: &str) -> Result<Self> {
        check_property(key)?;
        self.properties = self.properties.with([(key, value)]);
        self.opened.get_mut().clear();
        Ok(self)
    }

    /// Applies [`TableSource::with_guess_version`] to every folder.
    pub fn with_guess_version(mut self, guess_version: bool) -> Self {
        self.guess_version = guess_version;
        self
    }

    /// The stores for tables that are named by URL, to give to the session. They have the
    /// resolver's properties, over those of the catalog of [`Self::with_catalog`].
    pub fn stores(&self) -> Result<LakeStores> {
        let configured = match &self.catalog {
            Some(name) => self.configured_properties(name)?.unwrap_or_default(),
            None => Properties::default(),
        };
        Ok(LakeStores::new(configured.with(self.properties.iter()).iter()))
    }

    /// The table that `name` names.
    pub fn source(&self, name: &str) -> Result<TableSource> {
        if let Some(source) = self.named_tables().find(|source| source.name() == name) {
            return Ok(source);
        }
        let exists = Path::new(name).exists();
        let names = || self.tables.iter().map(|table| table.name.as_str());
        if !exists && !name.contains(['/', '.']) && names().any(|known| is_slip_for(name, known)) {
            return Err(Error::invalid(format!(
                "there is no table `{name}`; {}",
                one_of(name, names())
            )));
        }
        let is_path = name.contains(['/', std::path::MAIN_SEPARATOR]) || !name.contains('.');
        if is_path || (exists && self.catalog.is_none()) {
            return Ok(TableSource::path(name).with_guess_version(self.guess_version));
        }
        Ok(self.catalog_table(name)?.with_name(name))
    }

    fn catalog_table(&self, name: &str) -> Result<TableSource> {
        let (config, parts) = (self.config()?, name_parts(name));
        let is_catalog = |part: &str| match &self.catalog {
            Some(chosen) => chosen.to_lowercase() == part.to_lowercase(),
            None => config.catalog(part).is_some(),
        };
        let (catalog_name, parts, first_of_three) = match parts.as_slice() {
            [first, rest @ ..] if rest.len() >= 2 && is_catalog(first) => {
                (first.as_str(), rest, None)
            }
            parts => (self.default_catalog()?, parts, parts.first().filter(|_| parts.len() > 2)),
        };
        let Some(catalog) = self.open(catalog_name, true)? else {
            return Err(match self.catalog.as_ref().or(first_of_three) {
                Some(unknown) => self.unknown_catalog(unknown),
                None => no_catalog(
                    &format!("{name} is not a folder or file, and there is no default catalog"),
                    config,
                    None,
                ),
            });
        };
        let ident = TableIdent::from_strs(parts).ok().filter(|_| !parts.contains(&String::new()));
        let ident =
            ident.ok_or_else(|| Error::invalid(format!("{name} is not like NAMESPACE.TABLE")))?;
        let misspelt = first_of_three.filter(|first| self.is_slip_for_a_catalog(first));
        let advice = misspelt.map(|first| self.unknown_catalog(first).to_string());
        Ok(TableSource::catalog_with_advice(catalog, ident, advice).with_catalog_name(catalog_name))
    }

    /// The tables of [`Self::with_table`].
    pub(crate) fn named_tables(&self) -> impl Iterator<Item = TableSource> {
        self.tables.iter().map(|NamedTable { name, location }| {
            TableSource::path(location).with_name(name).with_guess_version(self.guess_version)
        })
    }

    pub(crate) fn guesses_versions(&self) -> bool {
        self.guess_version
    }

    /// The catalog of [`Self::with_catalog`].
    pub(crate) fn chosen_catalog(&self) -> Option<&str> {
        self.catalog.as_deref()
    }

    /// The catalog of `NAMESPACE.TABLE`.
    pub(crate) fn default_catalog(&self) -> Result<&str> {
        match &self.catalog {
            Some(chosen) => Ok(chosen),
            None => Ok(self.config()?.default_catalog()),
        }
    }

    /// The names of the configured catalogs, in lower case.
    pub(crate) fn configured_catalogs(&self) -> Result<Vec<&str>> {
        Ok(self.config()?.names().collect())
    }

    /// The catalog `name`, if it is defined. `with_own` adds the resolver's properties.
    pub(crate) fn open(&self, name: &str, with_own: bool) -> Result<Option<CatalogRef>> {
        let own = if with_own { self.properties.clone() } else { Properties::default() };
        let is_defined_here = own.first_of(&["uri", "type"]).is_some();
        let configured = self.configured_properties(name)?;
        let Some(configured) = configured.or(is_defined_here.then(Properties::default)) else {
            return Ok(None);
        };
        // However a query spells it, a catalog has one spelling, which a SQL catalog may need.
        let key = name.to_lowercase();
        let chosen = self.catalog.as_deref().filter(|chosen| chosen.to_lowercase() == key);
        let in_file = self.config()?.catalog(name).map(|catalog| catalog.name.as_str());
        let spelling = chosen.or(in_file).unwrap_or(name);
        let new =
            || Arc::new(LakeCatalog::new(spelling, configured.with(own.iter()).iter())).into();
        Ok(Some(self.opened.lock().entry((key, with_own)).or_insert_with(new).clone()))
    }

    /// Whether `name` is no catalog's name, but nearly.
    pub(crate) fn is_slip_for_a_catalog(&self, name: &str) -> bool {
        let configured = self.configured_catalogs().unwrap_or_default();
        let known = configured.into_iter().chain(self.chosen_catalog()).collect_vec();
        known.iter().all(|known| known.to_lowercase() != name.to_lowercase())
            && known.iter().any(|known| is_slip_for(name, known))
    }

    pub(crate) fn unknown_catalog(&self, name: &str) -> Error {
        let config = match self.config() {
            Ok(config) => config,
            Err(error) => return error,
        };
        let problem = format!("there is no catalog `{name}`");
        match self.chosen_catalog() {
            Some(chosen) if chosen != name && is_slip_for(name, chosen) => {
                Error::invalid(format!("{problem}; {}", one_of(name, [chosen])))
            }
            _ => no_catalog(&problem, config, Some(name)),
        }
    }

    fn configured_properties(&self, catalog: &str) -> Result<Option<Properties>> {
        Ok(self.config()?.catalog(catalog).map(|catalog| catalog.properties.iter().collect()))
    }

    fn config(&self) -> Result<&Config> {
        self.config.get_or_init(Config::load).as_ref().map_err(Error::clone)
    }
}

/// `problem`, with how to get at a catalog. `given` is the name that was tried.
fn no_catalog(problem: &str, config: &Config, given: Option<&str>) -> Error {
    let advised = |advice: &str| Error::invalid(format!("{problem}; {advice}"));
    match (config.names().next(), given) {
        (None, _) => advised("define one in .pyiceberg.yaml, or give its name and its `uri`")
            .with_remedy(Remedy::DefineCatalog),
        (Some(_), None) => advised(&format!("choose one of {}", config.names().join(", ")))
            .with_remedy(Remedy::ChooseCatalog),
        (Some(_), Some(given)) => advised(&one_of(given, config.names())),
    }
}

/// Splits a name at the dots that are outside double quotes.
fn name_parts(name: &str) -> Vec<String> {
    let mut quoted = false;
    let parts = name.split(|character| {
        quoted ^= character == '"';
        character == '.' && !quoted
    });
    parts.map(|part| part.replace('"', "")).collect()
}

/// The tables' URLs and the configuration may hold credentials.
impl fmt::Debug for TableResolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TableResolver").field("catalog", &self.catalog).finish_non_exhaustive()
    }
}
