//! Credentials that we find ourselves: anew before they end, and when a server refuses them.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use chrono::{DateTime, Utc};
use object_store::CredentialProvider;

use crate::model::Result;
use crate::storage::renewing::{Expiring, Renewing};

/// Where one cloud's credentials come from.
#[async_trait]
pub(crate) trait Identity: Send + Sync + 'static {
    type Credential: PartialEq + Send + Sync;

    /// Reads its files anew each time, since other programs rotate the keys in them.
    async fn find(&self) -> Result<Found<Self::Credential>>;
}

pub(crate) struct Found<C> {
    pub credential: Arc<C>,
    pub expiry: Option<DateTime<Utc>>,
}

impl<C> Expiring for Found<C> {
    fn expiry(&self) -> Option<DateTime<Utc>> {
        self.expiry
    }
}

/// An identity, and its current credentials.
pub(crate) struct Login<I: Identity> {
    identity: I,
    found: Renewing<Found<I::Credential>>,
}

impl<I: Identity> Login<I> {
    pub fn new(identity: I) -> Self {
        Login { identity, found: Renewing::new(None) }
    }

    pub async fn credential(&self) -> Result<Arc<I::Credential>> {
        Ok(self.found.current(self.identity.find()).await?.credential.clone())
    }

    /// Makes `request`, and once more if it is refused and the credentials have changed since.
    pub async fn request<T, F: Future<Output = T>>(
        &self,
        request: impl Fn() -> F,
        is_refused: impl Fn(&T) -> bool,
    ) -> Result<T> {
        let used = self.found.current(self.identity.find()).await?;
        let outcome = request().await;
        if !is_refused(&outcome) {
            return Ok(outcome);
        }
        let renewed = self.found.replace(&used, self.identity.find()).await?;
        Ok(if renewed.credential == used.credential { outcome } else { request().await })
    }
}

#[async_trait]
impl<I: Identity> CredentialProvider for Login<I> {
    type Credential = I::Credential;

    async fn get_credential(&self) -> object_store::Result<Arc<I::Credential>> {
        Ok(self.credential().await?)
    }
}

impl<I: Identity> fmt::Debug for Login<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login").finish_non_exhaustive()
    }
}
