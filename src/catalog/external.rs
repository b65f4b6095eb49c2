//! A table whose catalog the caller talks to.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use iceberg::{NamespaceIdent, TableIdent};
use parking_lot::Mutex;

use super::locator::{CatalogRef, Entry, Locator, Metadata};
use super::source::TableSource;
use crate::model::Result;
use crate::storage::{Backend, LakeStores};

/// Says where a table stands now, for a catalog whose client is the caller's.
#[async_trait]
pub trait ExternalTable: Send + Sync {
    /// Is called at each load. Return [`Error::Unavailable`](crate::Error::Unavailable) to be retried.
    async fn locate(&self) -> Result<TableLocation>;
}

/// One version of an [`ExternalTable`], and the means to read it.
pub struct TableLocation {
    metadata_file: String,
    properties: BTreeMap<String, String>,
}

impl TableLocation {
    /// The table of `metadata_file`, read through [`LakeStores`] with these `properties`.
    pub fn new(
        metadata_file: impl Into<String>,
        properties: impl IntoIterator<Item = (String, String)>,
    ) -> Self {
        Self { metadata_file: metadata_file.into(), properties: properties.into_iter().collect() }
    }
}

impl TableSource {
    /// The table `ident` of the catalog `catalog_name`, which `table` locates. It has stores of its
    /// own, and not the session's.
    pub fn external(
        catalog_name: &str,
        ident: TableIdent,
        table: impl ExternalTable + 'static,
    ) -> Self {
        let locator = Arc::new(OneTable { table: Box::new(table), last: Mutex::default() });
        let catalog = CatalogRef { address: Arc::as_ptr(&locator).addr(), locator };
        Self::catalog(catalog, ident).with_catalog_name(catalog_name)
    }
}

struct OneTable {
    table: Box<dyn ExternalTable>,
    /// Kept while the properties stay the same, so that a poll opens no new connection.
    last: Mutex<Option<Stores>>,
}

struct Stores {
    properties: BTreeMap<String, String>,
    stores: Arc<LakeStores>,
}

#[async_trait]
impl Locator for OneTable {
    async fn locate(&self, _: &TableIdent, _: Option<&Entry>) -> Result<Option<Entry>> {
        let TableLocation { metadata_file, properties } = self.table.locate().await?;
        let mut last = self.last.lock();
        last.take_if(|last| last.properties != properties);
        let last = last.get_or_insert_with(|| Stores {
            stores: Arc::new(LakeStores::new(&properties)),
            properties,
        });
        let backend = Backend::Stores(last.stores.clone());
        Ok(Some(Entry { metadata: Metadata::File(metadata_file), backend, tag: None }))
    }

    async fn tables(&self, _: &NamespaceIdent) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    async fn namespaces(&self, _: Option<&NamespaceIdent>) -> Result<Vec<NamespaceIdent>> {
        Ok(Vec::new())
    }
}
