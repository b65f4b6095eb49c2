//! A read-only `FileIO` over `object_store`, for the tables of a catalog.
//!
//! Its settings stay out of `FileIO`'s own configuration, which `Debug` and serde would expose.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use iceberg::io::{
    FileMetadata, FileRead, FileWrite, InputFile, OutputFile, Storage, StorageConfig,
    StorageFactory,
};
use iceberg::{ErrorKind, Result};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};
use url::Url;

use super::lake::{read_only, wrap};
use crate::model::Error;
use crate::storage::LakeStores;
use crate::storage::Properties;

/// Reads each file with the settings of the longest prefix that its location starts with.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct LakeStorage {
    #[serde(skip)]
    scopes: Arc<Vec<Scope>>,
}

#[derive(Debug)]
struct Scope {
    prefix: String,
    stores: LakeStores,
    /// When the vended credentials end, if the catalog said so.
    expires_at_ms: Option<i64>,
}

impl LakeStorage {
    pub fn new(scopes: impl IntoIterator<Item = (String, Properties)>) -> Self {
        let scope = |(prefix, properties): (String, Properties)| {
            let expiries = properties.iter().filter(|(key, _)| key.contains("token-expires-at"));
            let expires_at_ms = expiries.filter_map(|(_, time)| time.parse().ok()).min();
            Scope { prefix, stores: LakeStores::new(properties.iter()), expires_at_ms }
        };
        LakeStorage { scopes: Arc::new(scopes.into_iter().map(scope).collect()) }
    }

    fn open(&self, location: &str) -> Result<LakeFile> {
        let invalid = |problem: &dyn std::fmt::Display| {
            wrap(Error::invalid(format!("cannot read {location}: {problem}")))
        };
        let scope = (self.scopes.iter().filter(|scope| location.starts_with(&scope.prefix)))
            .max_by_key(|scope| scope.prefix.len())
            .ok_or_else(|| invalid(&"a deserialised FileIO has no store settings"))?;
        // A location is a literal key, not a URL: `%2F`, `?` and `#` stand for themselves.
        let (root, path) = match (location.strip_prefix("file:"), location.split_once("://")) {
            (None, Some((scheme, rest))) => {
                let (authority, key) = rest.split_once('/').unwrap_or((rest, ""));
                (format!("{scheme}://{authority}/"), key.to_owned())
            }
            (local, _) => {
                let path = std::path::absolute(local.unwrap_or(location))?;
                ("file:///".to_owned(), path.to_string_lossy().trim_start_matches('/').to_owned())
            }
        };
        let root = Url::parse(&root).map_err(|problem| invalid(&problem))?;
        Ok(LakeFile {
            store: scope.stores.store(&root).map_err(wrap)?,
            path: Path::parse(path).map_err(|problem| invalid(&problem))?,
            expires_at_ms: scope.expires_at_ms,
        })
    }
}

struct LakeFile {
    store: Arc<dyn ObjectStore>,
    path: Path,
    expires_at_ms: Option<i64>,
}

impl LakeFile {
    fn failed(&self, error: object_store::Error) -> iceberg::Error {
        use object_store::Error::{PermissionDenied, Unauthenticated};
        let now = chrono::Utc::now().timestamp_millis();
        let expired = self.expires_at_ms.is_some_and(|expiry| expiry <= now);
        if expired && matches!(error, PermissionDenied { .. } | Unauthenticated { .. }) {
            // Loading the table again brings new ones.
            return wrap(Error::unavailable(
                "the credentials that the catalog vended have expired",
            ));
        }
        iceberg::Error::new(ErrorKind::Unexpected, "the store failed").with_source(error)
    }
}

#[async_trait]
impl FileRead for LakeFile {
    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        self.store.get_range(&self.path, range).await.map_err(|error| self.failed(error))
    }
}

#[typetag::serde]
impl StorageFactory for LakeStorage {
    fn build(&self, _config: &StorageConfig) -> Result<Arc<dyn Storage>> {
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
#[typetag::serde]
impl Storage for LakeStorage {
    async fn exists(&self, location: &str) -> Result<bool> {
        let file = self.open(location)?;
        match file.store.head(&file.path).await {
            Ok(_) => Ok(true),
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            Err(error) => Err(file.failed(error)),
        }
    }

    async fn metadata(&self, location: &str) -> Result<FileMetadata> {
        let file = self.open(location)?;
        let object = file.store.head(&file.path).await.map_err(|error| file.failed(error))?;
        Ok(FileMetadata { size: object.size })
    }

    async fn read(&self, location: &str) -> Result<Bytes> {
        let file = self.open(location)?;
        let bytes = async { file.store.get(&file.path).await?.bytes().await };
        bytes.await.map_err(|error| file.failed(error))
    }

    async fn reader(&self, location: &str) -> Result<Box<dyn FileRead>> {
        Ok(Box::new(self.open(location)?))
    }

    fn new_input(&self, location: &str) -> Result<InputFile> {
        Ok(InputFile::new(Arc::new(self.clone()), location.to_owned()))
    }

    fn new_output(&self, _: &str) -> Result<OutputFile> {
        read_only()
    }

    async fn write(&self, _: &str, _: Bytes) -> Result<()> {
        read_only()
    }

    async fn writer(&self, _: &str) -> Result<Box<dyn FileWrite>> {
        read_only()
    }

    async fn delete(&self, _: &str) -> Result<()> {
        read_only()
    }

    async fn delete_prefix(&self, _: &str) -> Result<()> {
        read_only()
    }

    async fn delete_stream(&self, _: BoxStream<'static, String>) -> Result<()> {
        read_only()
    }
}
