//! Where a table comes from, and loading its latest commit.

use std::fmt;
use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::execution::object_store::ObjectStoreRegistry;
use iceberg::spec::FormatVersion;
use iceberg::table::Table;
use iceberg::{Catalog, ErrorKind, TableIdent};

use super::folder;
use crate::model::{Error, Metrics, Result, one_of};
use crate::storage::{Backend, Caches, Files, Relocation, locate};
use crate::table::{LoadedTable, TableMetadata};

/// Where to find an Iceberg table.
///
/// A folder or a catalog gives the latest commit at each load. A metadata file, an
/// [`iceberg::table::Table`] and a [`LoadedTable`] are frozen.
#[derive(Clone)]
pub struct TableSource {
    name: String,
    origin: Origin,
    guess_version: bool,
}

#[derive(Clone)]
enum Origin {
    Path(String),
    Catalog(Arc<dyn Catalog>, TableIdent),
    Table(Box<Table>),
    Loaded(Box<LoadedTable>),
    #[cfg(feature = "iceberg-datafusion")]
    Provider(Arc<dyn datafusion::catalog::TableProvider>),
}

impl TableSource {
    /// A table's folder or metadata file, read through the session's object stores.
    pub fn path(path_or_url: impl Into<String>) -> Self {
        let typed: String = path_or_url.into();
        // A URL that is refused for holding credentials must not name the table.
        let name = if typed.contains("://") && folder::normalize(&typed).is_err() {
            "table"
        } else {
            &typed
        };
        Self { name: name.to_owned(), origin: Origin::Path(typed), guess_version: false }
    }

    /// A table in a catalog, read through the `FileIO` that the catalog gives it.
    pub fn catalog(catalog: Arc<dyn Catalog>, table: TableIdent) -> Self {
        Self {
            name: table.to_string(),
            origin: Origin::Catalog(catalog, table),
            guess_version: false,
        }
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
        is_iceberg.then(|| Self {
            name: name.to_owned(),
            origin: Origin::Provider(provider),
            guess_version: false,
        })
    }

    /// The name used in errors and plans.
    pub fn name(&self) -> &str {
        &self.name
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
        match &self.origin {
            Origin::Path(location) => folder::is_metadata_file(location),
            origin => matches!(origin, Origin::Table(_) | Origin::Loaded(_)),
        }
    }

    /// Reads the table's metadata, and no manifest.
    #[tracing::instrument(level = "debug", name = "load_table", skip_all, fields(table = self.name))]
    pub async fn load(&self, session: &dyn Session) -> Result<LoadedTable> {
        let caches = Caches::of(session.config());
        let loaded = match &self.origin {
            Origin::Loaded(table) => {
                let files = Files { metrics: Metrics::default(), ..table.files.clone() };
                Ok(LoadedTable { name: self.name.clone(), files, ..*table.clone() })
            }
            Origin::Table(table) => self.adopt(table, caches).await,
            Origin::Catalog(catalog, ident) => match catalog.load_table(ident).await {
                Ok(table) => self.adopt(&table, caches).await,
                Err(error) => Err(catalog_failed(catalog.as_ref(), ident, error).await),
            },
            Origin::Path(typed) => {
                let stores = session.runtime_env().object_store_registry.clone();
                self.open(
                    typed,
                    stores.as_ref(),
                    Files::new(Backend::Stores(stores.clone()), caches),
                )
                .await
            }
            // Only its scan shows the table, as of the latest commit.
            #[cfg(feature = "iceberg-datafusion")]
            Origin::Provider(provider) => {
                let scan = provider.scan(session, None, &[], None).await?;
                let scan =
                    scan.downcast_ref::<iceberg_datafusion::physical_plan::IcebergTableScan>();
                self.adopt(
                    scan.ok_or_else(|| Error::bug("an Iceberg provider made another scan"))?
                        .table(),
                    caches,
                )
                .await
            }
        };
        loaded.map_err(|error| error.in_table(&self.name))
    }

    /// `table`, which this source stands for, as a loaded table.
    pub(crate) async fn adopt(&self, table: &Table, caches: Arc<Caches>) -> Result<LoadedTable> {
        let files = Files::new(Backend::FileIo(table.file_io().clone()), caches);
        let metadata = Arc::new(metadata_of(table, &files).await?);
        Ok(self.loaded(metadata, table.metadata_location(), files))
    }

    async fn open(
        &self,
        typed: &str,
        stores: &dyn ObjectStoreRegistry,
        mut files: Files,
    ) -> Result<LoadedTable> {
        let location = folder::normalize(typed)?;
        let (store, path) = locate(stores, &location)?;
        let found = folder::find(store, path, &location).await?;
        // A table that is dropped and created again reuses the names of its metadata files.
        let version =
            format!("{} {} {:?}", found.meta.size, found.meta.last_modified, found.meta.e_tag);
        let parse =
            async { TableMetadata::parse(&found.location, &files.read(&found.location).await?) };
        let key = files.cache_key(&found.location, version);
        let metadata =
            files.caches.table_metadata.get_or_load(key, &Default::default(), parse).await?;

        let root = found
            .location
            .rsplit_once('/')
            .and_then(|(folder, _)| folder.strip_suffix("/metadata"));
        files.relocation = root.map(|actual| Relocation {
            recorded: metadata.location.clone(),
            actual: actual.to_owned(),
        });
        let guessed_file =
            found.location.rsplit('/').next().filter(|_| found.guessed).map(str::to_owned);
        Ok(LoadedTable { guessed_file, ..self.loaded(metadata, Some(&found.location), files) })
    }

    fn loaded(
        &self,
        metadata: Arc<TableMetadata>,
        location: Option<&str>,
        files: Files,
    ) -> LoadedTable {
        let files = Files { cache_scope: metadata.uuid.clone().unwrap_or_default(), ..files };
        LoadedTable {
            name: self.name.clone(),
            metadata,
            location: location.map(str::to_owned),
            files,
            guessed_file: None,
        }
    }
}

async fn metadata_of(table: &Table, files: &Files) -> Result<TableMetadata> {
    let location = table.metadata_location();
    let json = match location {
        // `iceberg` drops the branches and tags of a v1 table.
        Some(location) if table.metadata().format_version() == FormatVersion::V1 => {
            files.read(location).await?
        }
        _ => serde_json::to_vec(table.metadata())
            .map_err(|error| Error::bug(error.to_string()))?
            .into(),
    };
    Ok(TableMetadata::parse(location.unwrap_or("the table's metadata"), &json)?.0)
}

pub(crate) async fn catalog_failed(
    catalog: &dyn Catalog,
    ident: &TableIdent,
    error: iceberg::Error,
) -> Error {
    let causes =
        || std::iter::successors(Some(&error as &dyn std::error::Error), |error| (*error).source());
    if let Some(ours) = causes().find_map(|cause| cause.downcast_ref::<Error>()) {
        return ours.clone();
    }
    // The error's context may quote a response with its credentials; its message does not.
    let message = error.message();
    let text = error.to_string();
    let says = |words: &[&str]| words.iter().any(|word| text.contains(word));
    match error.kind() {
        ErrorKind::TableNotFound | ErrorKind::NamespaceNotFound => {
            let valid = match catalog.list_tables(ident.namespace()).await {
                Ok(tables) => one_of(ident.name(), tables.iter().map(TableIdent::name)),
                Err(_) => {
                    let known = catalog.list_namespaces(ident.namespace().parent().as_ref()).await;
                    let known = known.unwrap_or_default().into_iter().map(|name| name.join("."));
                    format!("check its namespace ({})", one_of(&ident.namespace().join("."), known))
                }
            };
            Error::invalid(format!("the catalog has no table `{ident}`; {valid}"))
        }
        _ if says(&["401 Unauthorized", "403 Forbidden", "code: 401", "code: 403"]) => {
            Error::invalid("the catalog denied access; check its credentials")
        }
        ErrorKind::FeatureUnsupported => {
            Error::unsupported(format!("the catalog cannot load it: {message}"))
        }
        ErrorKind::DataInvalid => Error::unsupported(format!(
            "the catalog cannot load it: {message}; try the path of its metadata file"
        )),
        _ => Error::unavailable(format!(
            "the catalog cannot load it: {message}; check its settings, or retry"
        )),
    }
}

impl From<Table> for TableSource {
    fn from(table: Table) -> Self {
        Self {
            name: table.identifier().to_string(),
            origin: Origin::Table(Box::new(table)),
            guess_version: false,
        }
    }
}

impl From<LoadedTable> for TableSource {
    fn from(table: LoadedTable) -> Self {
        Self {
            name: table.name.clone(),
            origin: Origin::Loaded(Box::new(table)),
            guess_version: false,
        }
    }
}

/// A catalog's and a table's own `Debug` may hold credentials.
impl fmt::Debug for TableSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TableSource").field("name", &self.name).finish_non_exhaustive()
    }
}
