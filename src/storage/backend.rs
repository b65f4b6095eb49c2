//! Which store, or which `FileIO`, a location is read through.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::execution::object_store::ObjectStoreRegistry;
use iceberg::io::FileIO;
use object_store::ObjectStore;
use url::Url;

use super::cloud::{LakeStores, Properties};
use super::location::Location;
use super::object::{Access, Object};
use crate::model::{Error, Result};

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
    pub(super) fn open(&self, location: String) -> Result<Object> {
        let (stores, expiry): (&dyn ObjectStoreRegistry, _) = match self {
            Backend::Stores(stores) => (stores.as_ref(), None),
            Backend::Scoped(scoped) => {
                let scope = scoped.scope_of(&location);
                (&scope.stores, scope.expiry)
            }
            Backend::FileIo(io) => {
                return Ok(Object { location, access: Access::FileIo(io.clone()) });
            }
        };
        let parsed = Location::parse(&location);
        let (store, key) = (store_at(stores, parsed.store_url()?, &location)?, parsed.key()?);
        Ok(Object { location, access: Access::Store { store, key, expiry } })
    }
}

fn store_at(
    stores: &dyn ObjectStoreRegistry,
    mut url: Url,
    location: &str,
) -> Result<Arc<dyn ObjectStore>> {
    let mut found = stores.get_store(&url);
    if found.is_err() && matches!(url.scheme(), "s3a" | "s3n") && url.set_scheme("s3").is_ok() {
        found = stores.get_store(&url);
    }
    found.map_err(|error| match Error::find(&error) {
        Some(ours) => ours.clone(),
        None => Error::invalid(format!(
            "cannot read {location}: the session has no object store for {url}; \
             register one with `register_object_store`"
        ))
        .caused_by(error),
    })
}

/// Reads each file with the settings of the longest prefix that its location starts with.
pub(crate) struct ScopedStores {
    general: Scope,
    by_prefix: Vec<(String, Scope)>,
}

struct Scope {
    stores: LakeStores,
    /// When the vended credentials end, if the catalog said so.
    expiry: Option<DateTime<Utc>>,
}

#[cfg_attr(not(feature = "rest-catalog"), allow(dead_code))]
impl ScopedStores {
    pub fn new(general: &Properties, by_prefix: &[(String, Properties)]) -> Self {
        let scope = |properties: &Properties| {
            let expiries = properties.iter().filter(|(key, _)| key.contains("token-expires-at"));
            let earliest = expiries.filter_map(|(_, millis)| millis.parse().ok()).min();
            let expiry = earliest.and_then(DateTime::from_timestamp_millis);
            Scope { stores: LakeStores::new(properties.iter()), expiry }
        };
        let by_prefix = by_prefix.iter().map(|(prefix, own)| (prefix.clone(), scope(own)));
        ScopedStores { general: scope(general), by_prefix: by_prefix.collect() }
    }

    /// When the first of the credentials end.
    pub fn expiry(&self) -> Option<DateTime<Utc>> {
        let scopes = self.by_prefix.iter().map(|(_, scope)| scope).chain([&self.general]);
        scopes.filter_map(|scope| scope.expiry).min()
    }

    fn scope_of(&self, location: &str) -> &Scope {
        let matching = self.by_prefix.iter().filter(|(prefix, _)| location.starts_with(prefix));
        matching.max_by_key(|(prefix, _)| prefix.len()).map_or(&self.general, |(_, scope)| scope)
    }
}
