//! The stores of a catalog's table, with the credentials that it vends for each prefix.

// Only a REST catalog vends.
#![cfg_attr(not(feature = "rest-catalog"), allow(dead_code))]

use std::sync::Arc;

use async_trait::async_trait;
use chrono::{DateTime, Utc};

use super::cloud::signer::RemoteSigner;
use super::cloud::{LakeStores, Properties};
use super::object::Object;
use super::renewing::{Expiring, Renewing};
use crate::model::{Error, Result, retrying};

/// Asks a catalog for a table's credentials again.
#[async_trait]
pub(crate) trait Vendor: Send + Sync {
    async fn vend(&self) -> Result<Scopes>;
}

/// Stores whose vended credentials are renewed while they are in use.
pub(crate) struct ScopedStores(Source);

enum Source {
    Fixed(Scopes),
    Vended { scopes: Renewing<Scopes>, vendor: Box<dyn Vendor> },
}

impl ScopedStores {
    pub fn fixed(scopes: Scopes) -> Self {
        ScopedStores(Source::Fixed(scopes))
    }

    /// Without `first`, the first request asks `vendor`.
    pub fn vended(first: Option<Scopes>, vendor: Box<dyn Vendor>) -> Self {
        ScopedStores(Source::Vended { scopes: Renewing::new(first.map(Arc::new)), vendor })
    }

    /// Makes `request`, and once more with new credentials if the store may have refused these.
    pub(super) async fn request<T, F: Future<Output = Result<T>>>(
        &self,
        location: &str,
        request: impl Fn(Object) -> F,
    ) -> Result<T> {
        let (scopes, vendor) = match &self.0 {
            Source::Fixed(scopes) => return request(scopes.open(location)?).await,
            Source::Vended { scopes, vendor } => (scopes, vendor),
        };
        let used = scopes.current(retrying(|| vendor.vend())).await?;
        match request(used.open(location)?).await {
            Err(error) if error.retry_after().is_some() => return Err(error),
            // S3 answers an expired token with status 400, and no reason if the request is a HEAD.
            Err(Error::InvalidRequest(_) | Error::Unavailable(_)) => {}
            outcome => return outcome,
        }
        let renewed = scopes.replace(&used, retrying(|| vendor.vend())).await?;
        request(renewed.open(location)?).await
    }
}

/// Reads each file with the settings of the longest prefix that its location starts with.
pub(crate) struct Scopes {
    general: Scope,
    by_prefix: Vec<(String, Scope)>,
}

struct Scope {
    stores: LakeStores,
    /// When the vended credentials end, if the catalog said so.
    expiry: Option<DateTime<Utc>>,
}

impl Scopes {
    pub fn new(
        general: &Properties,
        by_prefix: &[(String, Properties)],
        signer: Option<Arc<dyn RemoteSigner>>,
    ) -> Self {
        let scope = |properties: &Properties| Scope {
            stores: LakeStores::new(properties.iter()).with_signer(signer.clone()),
            expiry: properties.expiry(),
        };
        let by_prefix = by_prefix.iter().map(|(prefix, own)| (prefix.clone(), scope(own)));
        Scopes { general: scope(general), by_prefix: by_prefix.collect() }
    }

    fn open(&self, location: &str) -> Result<Object> {
        let matching = self.by_prefix.iter().filter(|(prefix, _)| location.starts_with(prefix));
        let longest = matching.max_by_key(|(prefix, _)| prefix.len());
        let scope = longest.map_or(&self.general, |(_, scope)| scope);
        Object::in_stores(&scope.stores, location, scope.expiry)
    }
}

impl Expiring for Scopes {
    fn expiry(&self) -> Option<DateTime<Utc>> {
        let scopes = self.by_prefix.iter().map(|(_, scope)| scope).chain([&self.general]);
        scopes.filter_map(|scope| scope.expiry).min()
    }
}
