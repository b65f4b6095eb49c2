//! All that a feed asks of a catalog: where a table's metadata is, and how to read its files.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures::future::join_all;
use iceberg::{NamespaceIdent, TableIdent};

use crate::model::{Error, Result, retrying};
use crate::storage::{Backend, Properties, ScopedStores, Scopes};

/// A catalog, read-only. Its errors hold no secret.
#[async_trait]
pub(super) trait Locator: Send + Sync {
    /// `last` is the table's entry as this catalog last gave it. `None` if there is no such table.
    async fn locate(&self, table: &TableIdent, last: Option<&Entry>) -> Result<Option<Entry>>;

    /// The names of the Iceberg tables in `namespace`.
    async fn tables(&self, namespace: &NamespaceIdent) -> Result<Vec<String>>;

    /// The namespaces in `parent`, or at the top. A catalog without levels has them all at the top.
    async fn namespaces(&self, parent: Option<&NamespaceIdent>) -> Result<Vec<NamespaceIdent>>;
}

/// What a catalog knows of a table.
#[derive(Clone)]
pub(super) struct Entry {
    pub metadata: Metadata,
    pub backend: Backend,
    #[cfg_attr(not(feature = "rest-catalog"), allow(dead_code))]
    pub tag: Option<EntryTag>,
}

impl Entry {
    pub fn of_file(location: String, backend: &Backend) -> Self {
        Entry { metadata: Metadata::File(location), backend: backend.clone(), tag: None }
    }
}

/// The property by which a REST catalog says who finds a table's files.
pub(super) const PLANNING_MODE: &str = "scan-planning-mode";

/// A catalog may enforce row filters by planning each scan itself, and the protocol binds us to it.
pub(super) fn check_client_may_plan(mode: Option<&str>) -> Result<()> {
    match mode {
        Some(mode) if !mode.eq_ignore_ascii_case("client") => Err(Error::unsupported(format!(
            "only the catalog may plan its scans (`{PLANNING_MODE}` is {mode}), and a feed must \
             read the manifests itself; use a login that may read the whole table"
        ))),
        _ => Ok(()),
    }
}

/// The stores of a catalog that vends no credentials.
pub(super) fn catalog_backend(properties: &Properties) -> Backend {
    Backend::Scoped(Arc::new(ScopedStores::fixed(Scopes::new(properties, &[], None))))
}

#[derive(Clone, PartialEq)]
pub(super) enum Metadata {
    /// The location of the current metadata file.
    File(String),
    /// The metadata itself, and where it is stored.
    Json { json: Bytes, location: Option<String> },
}

/// Lets a catalog answer that an entry has not changed.
#[derive(Clone)]
#[cfg_attr(not(feature = "rest-catalog"), allow(dead_code))]
pub(super) struct EntryTag {
    pub e_tag: String,
    /// When to ask in full all the same, for new credentials.
    pub usable_until: Option<DateTime<Utc>>,
}

/// A catalog that tables can be read from: an `Arc` of any [`iceberg::Catalog`], or of a
/// `LakeCatalog`, converts into one.
#[derive(Clone)]
pub struct CatalogRef {
    pub(super) locator: Arc<dyn Locator>,
    /// Of the `Arc` that it was made from, which tells one catalog from another.
    pub(super) address: usize,
}

impl CatalogRef {
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        self.address == other.address
    }

    /// As [`Locator::locate`], with retries.
    pub(super) async fn locate(
        &self,
        table: &TableIdent,
        last: Option<&Entry>,
    ) -> Result<Option<Entry>> {
        retrying(|| self.locator.locate(table, last)).await
    }

    /// The dotted names of the namespaces at every level, sorted.
    pub async fn namespaces(&self) -> Result<Vec<String>> {
        const LISTS_AT_ONCE: usize = 16;
        let mut unvisited = retrying(|| self.locator.namespaces(None)).await?;
        let mut names = Vec::new();
        while !unvisited.is_empty() {
            let parents = unvisited.split_off(unvisited.len().saturating_sub(LISTS_AT_ONCE));
            let mut lists = Vec::new();
            for parent in &parents {
                lists.push(retrying(move || self.locator.namespaces(Some(parent))));
            }
            for (children, parent) in join_all(lists).await.into_iter().zip(&parents) {
                // A server without levels refuses the question, or ignores the parent.
                let children = match children {
                    Err(Error::InvalidRequest(_) | Error::Unsupported(_)) => Vec::new(),
                    children => children?,
                };
                let is_child = |child: &NamespaceIdent| child.parent().as_ref() == Some(parent);
                unvisited.extend(children.into_iter().filter(is_child));
                names.push(parent.join("."));
            }
        }
        names.sort();
        Ok(names)
    }

    /// The names of the Iceberg tables in a dotted namespace, sorted.
    pub async fn tables(&self, namespace: &str) -> Result<Vec<String>> {
        let namespace = NamespaceIdent::from_strs(namespace.split('.'));
        let namespace = namespace.map_err(|error| Error::invalid(error.message()))?;
        let mut names = retrying(|| self.locator.tables(&namespace)).await?;
        names.sort();
        Ok(names)
    }
}

/// A catalog's own `Debug` may hold credentials.
impl fmt::Debug for CatalogRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CatalogRef").finish_non_exhaustive()
    }
}
