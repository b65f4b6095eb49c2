//! A table of a catalog. What did not change since the last load is not fetched or parsed again.

use std::sync::Arc;

use iceberg::TableIdent;
use parking_lot::Mutex;

use super::metadata_file::{self, MetadataFile};
use crate::catalog::locator::{CatalogRef, Entry, Metadata};
use crate::model::{Error, Result, one_of};
use crate::storage::{Caches, Files};
use crate::table::{LoadedTable, TableMetadata};

pub(super) struct CatalogTable {
    catalog: CatalogRef,
    ident: TableIdent,
    /// What else the name may have meant, to say if the table is missing.
    advice: Option<String>,
    last: Mutex<Option<Arc<Version>>>,
}

impl CatalogTable {
    pub fn new(catalog: CatalogRef, ident: TableIdent, advice: Option<String>) -> Self {
        CatalogTable { catalog, ident, advice, last: Mutex::default() }
    }

    pub fn catalog(&self) -> &CatalogRef {
        &self.catalog
    }

    pub fn ident(&self) -> &TableIdent {
        &self.ident
    }

    pub fn is_same_as(&self, other: &CatalogTable) -> bool {
        self.catalog.address == other.catalog.address && self.ident == other.ident
    }

    /// `None` if the catalog has no such table.
    pub async fn load(&self, name: &str, caches: Arc<Caches>) -> Result<Option<LoadedTable>> {
        let last = self.last.lock().clone();
        let entry = self.catalog.locate(&self.ident, last.as_ref().map(|last| &last.entry));
        let Some(entry) = entry.await? else { return Ok(None) };
        let version = Arc::new(Version::read(entry, last.as_deref(), caches.clone()).await?);
        *self.last.lock() = Some(version.clone());
        Ok(Some(version.loaded(name, caches)))
    }

    /// The error for a missing table, with the nearest name.
    pub async fn missing(&self) -> Error {
        let (catalog, ident) = (&self.catalog.locator, &self.ident);
        // A user may be allowed to read tables, and not to list them.
        let tables = catalog.tables(ident.namespace()).await.unwrap_or_default();
        let advice = if !tables.is_empty() {
            one_of(ident.name(), tables)
        } else if let Some(advice) = &self.advice {
            advice.clone()
        } else {
            let parent = ident.namespace().parent();
            let mut beside = catalog.namespaces(parent.as_ref()).await.unwrap_or_default();
            if beside.is_empty() && parent.is_some() {
                beside = catalog.namespaces(None).await.unwrap_or_default();
            }
            let namespaces: Vec<_> = beside.iter().map(|namespace| namespace.join(".")).collect();
            format!("check its namespace ({})", one_of(&ident.namespace().join("."), namespaces))
        };
        Error::invalid(format!("the catalog has no table `{ident}`; {advice}"))
    }
}

/// An entry with its metadata parsed.
pub(super) struct Version {
    entry: Entry,
    metadata: Arc<TableMetadata>,
    file: Option<Arc<MetadataFile>>,
}

impl Version {
    pub async fn read(entry: Entry, last: Option<&Version>, caches: Arc<Caches>) -> Result<Self> {
        let (metadata, file) = match (&entry.metadata, last) {
            (Metadata::File(location), _) => {
                let files = Files::for_look_up(entry.backend.clone(), caches);
                let last = last.and_then(|last| last.file.as_ref());
                let file = metadata_file::read(&files, location, last).await?.whole()?;
                (file.metadata.clone(), Some(file))
            }
            (metadata, Some(last)) if *metadata == last.entry.metadata => {
                (last.metadata.clone(), None)
            }
            (Metadata::Json { json, location }, _) => {
                let location = location.as_deref().unwrap_or("the table's metadata");
                (Arc::new(TableMetadata::parse(location, json)?.0), None)
            }
        };
        Ok(Version { entry, metadata, file })
    }

    pub fn loaded(&self, name: &str, caches: Arc<Caches>) -> LoadedTable {
        let location = match &self.entry.metadata {
            Metadata::File(location) => Some(location.as_str()),
            Metadata::Json { location, .. } => location.as_deref(),
        };
        let files = Files::new(self.entry.backend.clone(), caches);
        metadata_file::loaded(name, self.metadata.clone(), location, files)
    }
}
