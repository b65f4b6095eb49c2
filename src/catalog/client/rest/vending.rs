//! The stores that a catalog's answer describes, and the renewal of their credentials.

use std::sync::Arc;

use async_trait::async_trait;
use chrono::{DateTime, Utc};
use reqwest::header::HeaderMap;
use serde_json::{Value as Json, json};
use url::Url;

use super::responses::TableResponse;
use super::session::Session;
use super::signer::{RestSigner, SigningConfig};
use crate::catalog::locator::{PLANNING_MODE, check_client_may_plan};
use crate::model::{Error, Result};
use crate::storage::{Properties, RENEWAL_MARGIN, ScopedStores, Scopes, Vendor};

#[derive(PartialEq)]
pub(super) struct StoreSettings {
    general: Properties,
    by_prefix: Vec<(String, Properties)>,
    signing: Option<SigningConfig>,
    has_vended: bool,
}

impl StoreSettings {
    /// Refuses a table whose files the catalog does not let its clients read as they are.
    pub fn new(session: &Session, loaded: TableResponse) -> Result<Self> {
        let config = Properties::from(loaded.config);
        let general = session.store_properties.with_sets_of(&config);
        check_client_may_plan(general.get(PLANNING_MODE))?;
        let restricts = |rule: &Json| !rule.is_null() && *rule != json!([]) && *rule != json!(true);
        if loaded.read_restrictions.iter().flat_map(|rules| rules.values()).any(restricts) {
            return Err(Error::unsupported(
                "the catalog demands a row filter or column masks (`read-restrictions`), which a \
                 feed cannot apply; use a login that may read the whole table",
            ));
        }
        let by_prefix: Vec<_> = (loaded.storage_credentials.into_iter().flatten())
            .map(|vended| (vended.prefix, general.with_sets_of(&vended.config.into())))
            .collect();
        let has_vended = config.has_secrets() || !by_prefix.is_empty();
        Ok(StoreSettings { general, by_prefix, signing: loaded.remote_signing_config, has_vended })
    }

    /// Until when an answer of "not modified" will do, which brings no credentials.
    pub fn usable_until(&self) -> Option<DateTime<Utc>> {
        let all = self.by_prefix.iter().map(|(_, own)| own).chain([&self.general]);
        match all.filter_map(Properties::expiry).min() {
            Some(expiry) => expiry.checked_sub_signed(RENEWAL_MARGIN),
            None => self.has_vended.then(|| Utc::now() + RENEWAL_MARGIN),
        }
    }
}

/// Renews by loading the table, which every catalog can do. The metadata that comes is not used.
pub(super) struct TableVendor {
    pub session: Arc<Session>,
    pub table_url: Url,
}

impl TableVendor {
    pub fn stores(self, settings: &StoreSettings) -> Result<ScopedStores> {
        let scopes = self.scopes(settings)?;
        // A signer's address or token may end, as credentials do.
        let is_signed =
            settings.general.asks_for_remote_signing().unwrap_or(settings.signing.is_some());
        if settings.has_vended || is_signed {
            return Ok(ScopedStores::vended(Some(scopes), Box::new(self)));
        }
        Ok(ScopedStores::fixed(scopes))
    }

    fn scopes(&self, settings: &StoreSettings) -> Result<Scopes> {
        let StoreSettings { general, by_prefix, signing, .. } = settings;
        let signer =
            RestSigner::of_table(&self.session, &self.table_url, general, signing.as_ref())?;
        Ok(Scopes::new(general, by_prefix, signer.map(|signer| Arc::new(signer) as _)))
    }
}

#[async_trait]
impl Vendor for TableVendor {
    async fn vend(&self) -> Result<Scopes> {
        let answer = self.session.send(&self.table_url, HeaderMap::new(), None).await?;
        let loaded = self.session.http.parse(&answer, "a table")?;
        self.scopes(&StoreSettings::new(&self.session, loaded)?)
    }
}
