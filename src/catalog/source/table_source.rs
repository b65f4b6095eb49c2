//! Where a table comes from, and loading its latest commit.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use datafusion::catalog::Session;
use iceberg::TableIdent;
use iceberg::table::Table;
use itertools::Itertools;
use tokio::sync::OnceCell;

use super::catalog_table::{CatalogTable, Version};
use super::iceberg_catalog::entry_of;
use super::path_table::PathTable;
use crate::catalog::locator::CatalogRef;
use crate::model::{Error, Metrics, Result};
use crate::storage::{Caches, Files, absolute_location};
use crate::table::LoadedTable;

/// Where to find an Iceberg table.
///
/// A folder or a catalog gives the latest commit at each load. A metadata file, an
/// [`iceberg::table::Table`] and a [`LoadedTable`] are frozen.
///
/// A `DataFrame`, a `LogicalPlan` and a [query](Self::query) are views, whose feeds are the changes of
/// their results.
///
/// A source and its clones keep the version that they last loaded, so that loading an unchanged
/// table again takes at most two small requests, and a frozen one none.
#[derive(Clone)]
pub struct TableSource {
    name: String,
    origin: Arc<Origin>,
    guess_version: bool,
    catalog_name: Option<String>,
}

const UNNAMED_VIEW: &str = "view";

enum Origin {
    Path(PathTable),
    Catalog(CatalogTable),
    Table(Box<Table>, OnceCell<Version>),
    Loaded(Box<LoadedTable>),
    /// What defines it is of a later folder.
    View(Arc<dyn Any + Send + Sync>),
    #[cfg(feature = "iceberg-datafusion")]
    Provider(Arc<dyn datafusion::catalog::TableProvider>),
}

/// In a session's extensions, it lets every folder's version be guessed.
#[cfg_attr(not(feature = "lake-catalog"), allow(dead_code))]
pub(crate) struct GuessVersions;

impl TableSource {
    fn new(name: String, origin: Origin) -> Self {
        Self { name, origin: Arc::new(origin), guess_version: false, catalog_name: None }
    }

    /// A table's folder or metadata file, read through the session's object stores.
    pub fn path(path_or_url: impl Into<String>) -> Self {
        let typed: String = path_or_url.into();
        // A URL that is refused for holding credentials must not name the table.
        let is_refused = typed.contains("://") && absolute_location(&typed).is_err();
        let name = if is_refused { "table".to_owned() } else { typed.clone() };
        Self::new(name, Origin::Path(PathTable::new(typed)))
    }

    /// A table in a catalog, read through the stores or the `FileIO` that the catalog gives it.
    pub fn catalog(catalog: impl Into<CatalogRef>, table: TableIdent) -> Self {
        Self::catalog_with_advice(catalog.into(), table, None)
    }

    /// As [`Self::catalog`], with what to suggest if not even the table's namespace exists.
    pub(in crate::catalog) fn catalog_with_advice(
        catalog: CatalogRef,
        table: TableIdent,
        advice: Option<String>,
    ) -> Self {
        Self::new(table.to_string(), Origin::Catalog(CatalogTable::new(catalog, table, advice)))
    }

    /// The table behind `provider`, if that is one of `iceberg-datafusion`'s.
    #[cfg(feature = "iceberg-datafusion")]
    pub(crate) fn provider(
        name: &str,
        provider: Arc<dyn datafusion::catalog::TableProvider>,
    ) -> Option<Self> {
        use iceberg_datafusion::{IcebergStaticTableProvider, IcebergTableProvider};
        let is_iceberg =
            provider.is::<IcebergTableProvider>() || provider.is::<IcebergStaticTableProvider>();
        is_iceberg.then(|| Self::new(name.to_owned(), Origin::Provider(provider)))
    }

    pub(crate) fn of_view(definition: Arc<dyn Any + Send + Sync>) -> Self {
        Self::new(UNNAMED_VIEW.to_owned(), Origin::View(definition))
    }

    pub(crate) fn view_definition<T: Any>(&self) -> Option<&T> {
        let Origin::View(definition) = &*self.origin else { return None };
        definition.downcast_ref()
    }

    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    pub(crate) fn is_unnamed_view(&self) -> bool {
        self.is_view() && self.name == UNNAMED_VIEW
    }

    /// Whether it is a query of tables, and no table.
    pub fn is_view(&self) -> bool {
        matches!(*self.origin, Origin::View(_))
    }

    /// The name used in errors and plans.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// A name that is the same however the table was named, and from whichever folder: the
    /// absolute location of its folder, or `CATALOG.NAMESPACE.TABLE` as far as that is known.
    pub fn full_name(&self) -> Result<String> {
        match &*self.origin {
            Origin::Path(table) => table.folder().map_err(|error| error.in_table(&self.name)),
            Origin::Catalog(table) => {
                let ident = table.ident();
                let parts =
                    self.catalog_name.iter().chain(ident.namespace.iter()).chain([&ident.name]);
                let quoted = |part: &String| {
                    if part.contains('.') { format!("\"{part}\"") } else { part.clone() }
                };
                Ok(parts.map(quoted).join("."))
            }
            _ => Ok(self.name.clone()),
        }
    }

    /// The table's name without its namespace or its path.
    pub fn short_name(&self) -> Result<String> {
        let last = |name: &str, separators: &[char]| {
            name.rsplit(separators).next().unwrap_or(name).to_owned()
        };
        Ok(match &*self.origin {
            Origin::Path(table) if table.typed() == self.name => {
                last(&self.full_name()?, &['/', std::path::MAIN_SEPARATOR])
            }
            Origin::Catalog(table) => table.ident().name.clone(),
            _ => last(&self.name, &['.', '/']),
        })
    }

    #[cfg_attr(not(feature = "lake-catalog"), allow(dead_code))]
    pub(in crate::catalog) fn with_catalog_name(mut self, name: &str) -> Self {
        self.catalog_name = Some(name.to_lowercase());
        self
    }

    pub(super) fn in_catalog(&self) -> Option<(&CatalogRef, &TableIdent)> {
        match &*self.origin {
            Origin::Catalog(table) => Some((table.catalog(), table.ident())),
            _ => None,
        }
    }

    /// Another table of its `catalog`.
    pub(super) fn beside(&self, catalog: CatalogRef, table: TableIdent) -> Self {
        Self { catalog_name: self.catalog_name.clone(), ..Self::catalog(catalog, table) }
    }

    /// Sets the name used in errors and plans.
    pub fn with_name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Lets a folder without a version hint be read at its highest `00003-<uuid>.metadata.json`,
    /// which may be a commit that its catalog never accepted.
    pub fn with_guess_version(mut self, guess_version: bool) -> Self {
        self.guess_version = guess_version;
        self
    }

    /// Whether every load gives the same version of the table.
    pub(crate) fn is_frozen(&self) -> bool {
        match &*self.origin {
            Origin::Path(table) => table.is_metadata_file(),
            origin => matches!(origin, Origin::Table(..) | Origin::Loaded(_)),
        }
    }

    /// Whether both load the latest version of one table, whatever their names.
    pub(crate) fn is_same_table(&self, other: &TableSource) -> bool {
        match (&*self.origin, &*other.origin) {
            (Origin::Path(one), Origin::Path(another)) => {
                one.is_same_as(another) && self.guess_version == other.guess_version
            }
            (Origin::Catalog(one), Origin::Catalog(another)) => one.is_same_as(another),
            #[cfg(feature = "iceberg-datafusion")]
            (Origin::Provider(one), Origin::Provider(another)) => Arc::ptr_eq(one, another),
            _ => false,
        }
    }

    /// Reads the table's metadata, and no manifest.
    #[tracing::instrument(level = "debug", name = "load_table", skip_all, fields(table = self.name))]
    pub async fn load(&self, session: &dyn Session) -> Result<LoadedTable> {
        // The box keeps this large future out of the types of its many callers.
        let load: futures::future::BoxFuture<_> = Box::pin(self.load_origin(session));
        load.await.map_err(|error| error.in_table(&self.name))
    }

    /// Loads a catalog's table where there is no session. `None` if the catalog lacks it.
    pub(crate) async fn load_if_in_catalog(&self) -> Result<Option<LoadedTable>> {
        let Origin::Catalog(table) = &*self.origin else {
            return Err(Error::bug("the table is not of a catalog"));
        };
        table.load(&self.name, Arc::default()).await.map_err(|error| error.in_table(&self.name))
    }

    async fn load_origin(&self, session: &dyn Session) -> Result<LoadedTable> {
        let (name, caches) = (&self.name, Caches::of(session.config()));
        match &*self.origin {
            Origin::Path(table) => {
                let stores = session.runtime_env().object_store_registry.clone();
                let may_guess = self.guess_version
                    || session.config().get_extension::<GuessVersions>().is_some();
                table.load(name, stores, caches, may_guess).await
            }
            Origin::Catalog(table) => match table.load(name, caches).await? {
                Some(loaded) => Ok(loaded),
                None => Err(table.missing().await),
            },
            Origin::Table(table, version) => {
                let read = || async { Version::read(entry_of(table)?, None, caches.clone()).await };
                Ok(version.get_or_try_init(read).await?.loaded(name, caches))
            }
            Origin::View(_) => Err(Error::invalid(
                "a view has changes, but no snapshots or history of its own; name one of its tables",
            )),
            Origin::Loaded(table) => {
                let files = Files { metrics: Metrics::default(), ..table.files.clone() };
                let loaded_at = chrono::Utc::now();
                Ok(LoadedTable { name: name.clone(), files, loaded_at, ..*table.clone() })
            }
            // Only its scan shows the table, as of the latest commit.
            #[cfg(feature = "iceberg-datafusion")]
            Origin::Provider(provider) => {
                use iceberg_datafusion::physical_plan::IcebergTableScan;
                let scan = provider.scan(session, None, &[], None).await?;
                let scan = scan.downcast_ref::<IcebergTableScan>();
                let scan =
                    scan.ok_or_else(|| Error::bug("an Iceberg provider made another scan"))?;
                let version = Version::read(entry_of(scan.table())?, None, caches.clone()).await?;
                Ok(version.loaded(name, caches))
            }
        }
    }
}

impl From<Table> for TableSource {
    fn from(table: Table) -> Self {
        Self::new(table.identifier().to_string(), Origin::Table(Box::new(table), OnceCell::new()))
    }
}

impl From<LoadedTable> for TableSource {
    fn from(table: LoadedTable) -> Self {
        Self::new(table.name.clone(), Origin::Loaded(Box::new(table)))
    }
}

/// A catalog's and a table's own `Debug` may hold credentials.
impl fmt::Debug for TableSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TableSource").field("name", &self.name).finish_non_exhaustive()
    }
}
