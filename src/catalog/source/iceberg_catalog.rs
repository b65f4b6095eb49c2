//! The catalogs and tables of the `iceberg` crate, read through their own `FileIO`.

use std::sync::Arc;

use async_trait::async_trait;
use iceberg::spec::FormatVersion;
use iceberg::table::Table;
use iceberg::{Catalog, ErrorKind, NamespaceIdent, TableIdent};

use crate::catalog::locator::{
    CatalogRef, Entry, Locator, Metadata, PLANNING_MODE, check_client_may_plan,
};
use crate::model::{Error, Result};
use crate::storage::{Backend, causes};

struct IcebergCatalog<C: ?Sized>(Arc<C>);

impl<C: Catalog + ?Sized + 'static> From<Arc<C>> for CatalogRef {
    fn from(catalog: Arc<C>) -> Self {
        CatalogRef {
            address: Arc::as_ptr(&catalog).addr(),
            locator: Arc::new(IcebergCatalog(catalog)),
        }
    }
}

#[async_trait]
impl<C: Catalog + ?Sized> Locator for IcebergCatalog<C> {
    async fn locate(&self, table: &TableIdent, _: Option<&Entry>) -> Result<Option<Entry>> {
        use ErrorKind::{NamespaceNotFound, TableNotFound};
        match self.0.load_table(table).await {
            Ok(table) => entry_of(&table).map(Some),
            Err(error) if matches!(error.kind(), TableNotFound | NamespaceNotFound) => Ok(None),
            Err(error) => Err(failed(&error)),
        }
    }

    async fn tables(&self, namespace: &NamespaceIdent) -> Result<Vec<String>> {
        let tables = self.0.list_tables(namespace).await.map_err(|error| failed(&error))?;
        Ok(tables.into_iter().map(|table| table.name).collect())
    }

    async fn namespaces(&self, parent: Option<&NamespaceIdent>) -> Result<Vec<NamespaceIdent>> {
        self.0.list_namespaces(parent).await.map_err(|error| failed(&error))
    }
}

pub(super) fn entry_of(table: &Table) -> Result<Entry> {
    check_client_may_plan(table.file_io().config().get(PLANNING_MODE).map(String::as_str))?;
    let location = table.metadata_location().map(str::to_owned);
    let metadata = match location {
        // `iceberg` drops the branches and tags of a v1 table.
        Some(location) if table.metadata().format_version() == FormatVersion::V1 => {
            Metadata::File(location)
        }
        location => {
            let json = serde_json::to_vec(table.metadata());
            let json = json.map_err(|error| Error::bug(error.to_string()))?;
            Metadata::Json { json: json.into(), location }
        }
    };
    Ok(Entry { metadata, backend: Backend::FileIo(table.file_io().clone()), tag: None })
}

/// The error's context may quote a response with its credentials, so only its message is kept.
fn failed(error: &iceberg::Error) -> Error {
    if let Some(ours) = causes(error).find_map(|cause| cause.downcast_ref::<Error>()) {
        return ours.clone();
    }
    let problem = format!("the catalog cannot load it: {}", error.message());
    match error.kind() {
        _ if matches!(status_of(error), Some(401 | 403)) => {
            Error::invalid("the catalog denied access; check its credentials")
        }
        ErrorKind::FeatureUnsupported => Error::unsupported(problem),
        ErrorKind::DataInvalid => {
            Error::unsupported(format!("{problem}; try the path of its metadata file"))
        }
        _ => Error::unavailable(format!("{problem}; check its settings, or retry")),
    }
}

/// The HTTP status that `iceberg-catalog-rest` gives at the start of an error's context.
///
/// The context has no accessor, but `Display` shows it right after the kind, before any name or path.
fn status_of(error: &iceberg::Error) -> Option<u16> {
    let text = error.to_string();
    let context = text.strip_prefix(&format!("{}, context: {{ ", error.kind()))?;
    let mut entries = context.split(" }").next()?.split(", ").take(2);
    let status =
        entries.find_map(|entry| entry.strip_prefix("status: ").or(entry.strip_prefix("code: ")));
    status?.get(..3)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_counts_only_where_the_client_puts_it() {
        let error = |message: &str| iceberg::Error::new(ErrorKind::Unexpected, message);
        let denied = error("unexpected status").with_context("status", "403 Forbidden");
        assert!(matches!(failed(&denied), Error::InvalidRequest(_)));
        assert!(failed(&error("cannot read s3://b/status: 403 Forbidden")).is_retryable());
    }
}
