//! Which store, or which `FileIO`, a location is read through.

use std::sync::Arc;

use datafusion::execution::object_store::ObjectStoreRegistry;
use iceberg::io::FileIO;

use super::object::{Access, Object};
use super::scoped::ScopedStores;
use crate::model::Result;

/// What fetches bytes.
#[derive(Clone)]
pub(crate) enum Backend {
    /// A session's stores.
    Stores(Arc<dyn ObjectStoreRegistry>),
    /// The stores of one of our own catalogs.
    #[cfg_attr(not(feature = "lake-catalog"), allow(dead_code))]
    Scoped(Arc<ScopedStores>),
    FileIo(FileIO),
}

impl Backend {
    pub(super) async fn request<T, F: Future<Output = Result<T>>>(
        &self,
        location: &str,
        request: impl Fn(Object) -> F,
    ) -> Result<T> {
        let object = match self {
            Backend::Stores(stores) => Object::in_stores(stores.as_ref(), location, None)?,
            // Boxed, so that the other requests' futures stay small.
            Backend::Scoped(scoped) => return Box::pin(scoped.request(location, request)).await,
            Backend::FileIo(io) => {
                Object { location: location.to_owned(), access: Access::FileIo(io.clone()) }
            }
        };
        request(object).await
    }
}
