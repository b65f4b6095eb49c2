//! All that a feed asks of a catalog: where a table's metadata is, and how to read its files.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use chrono::{DateTime, Utc};
use iceberg::{NamespaceIdent, TableIdent};

use crate::model::Result;
use crate::storage::Backend;

/// A catalog, read-only. Its errors hold no secret.
#[async_trait]
pub(super) trait Locator: Send + Sync {
    /// `last` is the table's entry as this catalog last gave it. `None` if there is no such table.
    async fn locate(&self, table: &TableIdent, last: Option<&Entry>) -> Result<Option<Entry>>;

    /// Some names of the tables in `namespace`, for a suggestion.
    async fn tables(&self, namespace: &NamespaceIdent) -> Result<Vec<String>>;

    /// Some dotted names of namespaces that are near to `namespace`, for a suggestion.
    async fn namespaces_beside(&self, namespace: &NamespaceIdent) -> Result<Vec<String>>;
}

/// What a catalog knows of a table.
#[derive(Clone)]
pub(super) struct Entry {
    pub metadata: Metadata,
    pub backend: Backend,
    #[cfg_attr(not(feature = "rest-catalog"), allow(dead_code))]
    pub tag: Option<EntryTag>,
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

/// A catalog's own `Debug` may hold credentials.
impl fmt::Debug for CatalogRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CatalogRef").finish_non_exhaustive()
    }
}
