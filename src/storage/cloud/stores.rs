//! Object stores, built when a URL first names them.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use datafusion::error::Result as DataFusionResult;
use datafusion::execution::object_store::ObjectStoreRegistry;
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use parking_lot::Mutex;
use url::{Position, Url};

use super::properties::{BuildError, Properties};
use super::signer::RemoteSigner;
use crate::model::{Error, Result};

/// An object store registry that reaches any S3, GCS, Azure or HDFS store that a URL names.
///
/// Settings come from PyIceberg's properties, such as `s3.endpoint`, and then from the standard
/// `AWS_*`, `GOOGLE_*` and `AZURE_*` variables and AWS's profiles. Each store needs its cargo
/// feature.
///
/// ```
/// use std::sync::Arc;
///
/// use datafusion::execution::runtime_env::RuntimeEnvBuilder;
/// use datafusion::prelude::{SessionConfig, SessionContext};
/// use datafusion_iceberg_changes::LakeStores;
///
/// let stores = Arc::new(LakeStores::new([("s3.region", "eu-north-1")]));
/// let runtime = RuntimeEnvBuilder::new().with_object_store_registry(stores).build_arc()?;
/// let ctx = SessionContext::new_with_config_rt(SessionConfig::new(), runtime);
/// # Ok::<(), datafusion::error::DataFusionError>(())
/// ```
#[derive(Default)]
pub struct LakeStores {
    properties: Properties,
    #[cfg_attr(not(feature = "s3"), allow(dead_code))]
    signer: Option<Arc<dyn RemoteSigner>>,
    /// By scheme and authority. Azure names the container in the user part, so that counts too.
    built: Mutex<HashMap<String, Arc<dyn ObjectStore>>>,
}

impl LakeStores {
    /// A registry whose stores use `properties`.
    pub fn new(
        properties: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        LakeStores { properties: properties.into_iter().collect(), ..Self::default() }
    }

    /// Has `signer` sign the requests to S3, in place of any credentials.
    pub(in crate::storage) fn with_signer(self, signer: Option<Arc<dyn RemoteSigner>>) -> Self {
        LakeStores { signer, ..self }
    }

    fn store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        let mut built = self.built.lock();
        if let Some(store) = built.get(root(url)) {
            return Ok(store.clone());
        }
        if url.password().is_some() {
            return Err(Error::invalid("a store's URL cannot hold a password; use properties"));
        }
        let store = self.build(url).map_err(|problem| {
            let problem = self.properties.redact(&problem.to_string());
            Error::invalid(format!("cannot open the store {}: {problem}", root(url)))
        })?;
        built.insert(root(url).to_owned(), store.clone());
        Ok(store)
    }

    fn build(&self, url: &Url) -> Result<Arc<dyn ObjectStore>, BuildError> {
        match url.scheme() {
            "file" => Ok(Arc::new(LocalFileSystem::new())),
            #[cfg(feature = "s3")]
            "s3" | "s3a" | "s3n" => {
                super::s3::build(url, leading_slashes(url), &self.properties, self.signer.clone())
            }
            _ if !leading_slashes(url).is_empty() => {
                Err("a key that begins with a slash can be read only from S3".into())
            }
            #[cfg(feature = "gcs")]
            "gs" | "gcs" => super::gcs::build(url, &self.properties),
            #[cfg(feature = "azure")]
            "abfs" | "abfss" | "wasb" | "wasbs" | "az" => {
                Ok(Arc::new(super::azure::build(url, &self.properties)?))
            }
            #[cfg(feature = "hdfs")]
            "hdfs" | "viewfs" => Ok(Arc::new(super::hdfs::build(url, &self.properties)?)),
            _ => Err("the schemes are file, s3, gs, abfss and hdfs, \
                      with the cargo features `s3`, `gcs`, `azure` and `hdfs`"
                .into()),
        }
    }
}

/// `s3://bucket//` is a store of its own, for the keys that begin with a slash.
fn root(url: &Url) -> &str {
    if leading_slashes(url).is_empty() {
        &url[..Position::BeforePath]
    } else {
        &url[..Position::AfterPath]
    }
}

fn leading_slashes(url: &Url) -> &str {
    let key = url.path().strip_prefix('/');
    key.filter(|key| key.bytes().all(|byte| byte == b'/')).unwrap_or_default()
}

impl ObjectStoreRegistry for LakeStores {
    fn register_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        self.built.lock().insert(root(url).to_owned(), store)
    }

    fn get_store(&self, url: &Url) -> DataFusionResult<Arc<dyn ObjectStore>> {
        Ok(self.store(url)?)
    }
}

/// Leaves out the stores, some of which print their tokens.
impl fmt::Debug for LakeStores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LakeStores").field("properties", &self.properties).finish_non_exhaustive()
    }
}
