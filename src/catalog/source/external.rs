//! A table whose catalog the caller talks to.

use std::sync::Arc;

use async_trait::async_trait;
use iceberg::{NamespaceIdent, TableIdent};
use parking_lot::Mutex;

use super::table_source::TableSource;
use crate::catalog::locator::{
    CatalogRef, Entry, Locator, PLANNING_MODE, catalog_backend, check_client_may_plan,
};
use crate::model::Result;
use crate::storage::{Backend, Properties};

/// Says where a table stands now, for a catalog whose client is the caller's.
#[async_trait]
pub trait ExternalTable: Send + Sync {
    /// Is called at each load. Return [`Error::Unavailable`](crate::Error::Unavailable) to be retried.
    async fn locate(&self) -> Result<TableLocation>;
}

/// One version of an [`ExternalTable`], and the means to read it.
pub struct TableLocation {
    metadata_file: String,
    access: Access,
}

/// How a table's files are reached.
#[derive(PartialEq)]
struct Access {
    properties: Properties,
    /// Those of the REST catalog that vended `properties`.
    vendor: Option<Properties>,
}

impl TableLocation {
    /// The table of `metadata_file`, read through [`LakeStores`](crate::LakeStores) with these `properties`.
    pub fn new(
        metadata_file: impl Into<String>,
        properties: impl IntoIterator<Item = (String, String)>,
    ) -> Self {
        let access = Access { properties: properties.into_iter().collect(), vendor: None };
        Self { metadata_file: metadata_file.into(), access }
    }

    /// Says that the REST catalog with these `properties` vended the table's. It is then asked to
    /// renew them during a read, or to sign requests.
    #[cfg(feature = "rest-catalog")]
    pub fn vended_by(mut self, properties: impl IntoIterator<Item = (String, String)>) -> Self {
        self.access.vendor = Some(properties.into_iter().collect());
        self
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
        let locator = Arc::new(OneTable {
            catalog_name: catalog_name.to_owned(),
            table: Box::new(table),
            last: Mutex::default(),
        });
        let catalog = CatalogRef { address: Arc::as_ptr(&locator).addr(), locator };
        Self::catalog(catalog, ident).with_catalog_name(catalog_name)
    }
}

struct OneTable {
    catalog_name: String,
    table: Box<dyn ExternalTable>,
    /// Kept while the access stays the same, so that a poll opens no new connection.
    last: Mutex<Option<(Access, Backend)>>,
}

impl OneTable {
    #[cfg_attr(not(feature = "rest-catalog"), allow(unused_variables))]
    fn backend(&self, table: &TableIdent, access: &Access) -> Backend {
        let name = self.catalog_name.clone();
        #[cfg(feature = "rest-catalog")]
        if let Some(properties) = access.vendor.clone() {
            let catalog = crate::catalog::client::Settings { name, properties };
            let stores =
                crate::catalog::client::renewed_stores(catalog, table.clone(), &access.properties);
            return Backend::Scoped(Arc::new(stores));
        }
        catalog_backend(&access.properties)
    }
}

#[async_trait]
impl Locator for OneTable {
    async fn locate(&self, table: &TableIdent, _: Option<&Entry>) -> Result<Option<Entry>> {
        let TableLocation { metadata_file, access } = self.table.locate().await?;
        check_client_may_plan(access.properties.get(PLANNING_MODE))?;
        let mut last = self.last.lock();
        last.take_if(|(known, _)| *known != access);
        let (_, backend) = last.get_or_insert_with(|| {
            let backend = self.backend(table, &access);
            (access, backend)
        });
        Ok(Some(Entry::of_file(metadata_file, backend)))
    }

    async fn tables(&self, _: &NamespaceIdent) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    async fn namespaces(&self, _: Option<&NamespaceIdent>) -> Result<Vec<NamespaceIdent>> {
        Ok(Vec::new())
    }
}
