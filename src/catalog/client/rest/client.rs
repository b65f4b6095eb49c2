//! The calls of the REST protocol that a reader needs.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use chrono::Utc;
use iceberg::{NamespaceIdent, TableIdent};
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::StatusCode;
use reqwest::header::{ETAG, HeaderMap, IF_NONE_MATCH};
use url::Url;

use super::responses::{ConfigResponse, ListResponse, TableResponse};
use super::session::Session;
use super::vending::{StoreSettings, TableVendor};
use crate::catalog::client::http::{Answer, PageTokens};
use crate::catalog::client::settings::Settings;
use crate::catalog::locator::{Entry, EntryTag, Locator, Metadata, PLANNING_MODE};
use crate::model::Result;
use crate::storage::{Backend, Properties, ScopedStores};

/// Servers decode a `+` in a path as a space, so all but these are escaped.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(in crate::catalog) struct RestCatalog {
    session: Arc<Session>,
    /// Kept while a table's settings stay the same, so that each poll reuses the connections.
    stores: Mutex<HashMap<Url, (StoreSettings, Arc<ScopedStores>)>>,
}

/// `path` is escaped already.
fn url(settings: &Settings, path: &str) -> Result<Url> {
    let mut url = Url::parse(settings.required("uri")?)
        .map_err(|error| settings.refused(format!("`uri` is not a URL: {error}")))?;
    url.set_path(&format!("{}/v1/{path}", url.path().trim_end_matches('/')));
    Ok(url)
}

impl RestCatalog {
    /// Makes the handshake: the server's defaults yield to the settings, and its overrides win.
    pub async fn connect(mut settings: Settings) -> Result<Self> {
        let session = Session::new(settings.clone()).await?;
        let mut url = url(&settings, "config")?;
        if let Some(warehouse) = session.property("warehouse") {
            url.query_pairs_mut().append_pair("warehouse", warehouse);
        }
        let answer = session.send(&url, HeaderMap::new(), None).await?;
        let config: ConfigResponse = session.http.parse(&answer, "a catalog's configuration")?;
        if config.error.is_some() {
            return Err(session.http.failed(&answer));
        }
        let (defaults, overrides) = (Properties::from(config.defaults), config.overrides.into());
        // A user's own wish for the server to plan binds no other client.
        let own = settings.properties.iter();
        let own =
            own.filter(|(key, mode)| *key != PLANNING_MODE || mode.eq_ignore_ascii_case("client"));
        let of_stores = defaults.with_sets_of(&own.collect()).with_sets_of(&overrides);
        // Keys for S3 must not displace those that sign for the catalog.
        settings.properties = defaults.with(settings.properties.iter().chain(overrides.iter()));
        let session = Arc::new(session.updated(settings, of_stores).await?);
        Ok(RestCatalog { session, stores: Mutex::default() })
    }

    /// The URL of `namespaces/…`. The prefix may hold slashes, and comes escaped.
    fn namespaces_url(&self, parts: &[&str]) -> Result<Url> {
        let mut path = match self.session.property("prefix") {
            Some(prefix) => format!("{}/namespaces", prefix.trim_matches('/')),
            None => "namespaces".to_owned(),
        };
        for part in parts {
            path.push('/');
            path.extend(utf8_percent_encode(part, ESCAPED));
        }
        url(&self.session.http.settings, &path)
    }

    fn table_url(&self, table: &TableIdent) -> Result<Url> {
        self.namespaces_url(&[&self.joined(table.namespace()), "tables", table.name()])
    }

    pub(super) fn vendor_of(&self, table: &TableIdent) -> Result<TableVendor> {
        Ok(TableVendor { session: self.session.clone(), table_url: self.table_url(table)? })
    }

    fn joined(&self, namespace: &NamespaceIdent) -> String {
        let separator = self.session.property("namespace-separator").unwrap_or("%1F");
        namespace.join(&percent_decode_str(separator).decode_utf8_lossy())
    }

    /// Every page of a list. Some servers give pages although they are not asked to.
    async fn list(&self, first: Url, what: &str) -> Result<Vec<ListResponse>> {
        let (mut pages, mut url, mut tokens) = (Vec::new(), first.clone(), PageTokens::default());
        loop {
            let answer = self.session.send(&url, HeaderMap::new(), None).await?;
            if answer.status == StatusCode::NOT_FOUND {
                return Ok(pages);
            }
            let mut page: ListResponse = self.session.http.parse(&answer, what)?;
            let token = tokens.next(&self.session.http.settings, page.next_page_token.take())?;
            pages.push(page);
            let Some(token) = token else { return Ok(pages) };
            url = first.clone();
            url.query_pairs_mut().append_pair("pageToken", &token);
        }
    }

    fn stores_of(&self, table_url: Url, settings: StoreSettings) -> Result<Arc<ScopedStores>> {
        let mut known = self.stores.lock();
        if let Some((_, stores)) = known.get(&table_url).filter(|(last, _)| *last == settings) {
            return Ok(stores.clone());
        }
        let vendor = TableVendor { session: self.session.clone(), table_url: table_url.clone() };
        let stores = Arc::new(vendor.stores(&settings)?);
        known.insert(table_url, (settings, stores.clone()));
        Ok(stores)
    }

    fn entry(&self, table_url: Url, answer: &Answer) -> Result<Entry> {
        let loaded: TableResponse = self.session.http.parse(answer, "a table")?;
        let json = answer.body.slice_ref(loaded.metadata.get().as_bytes());
        let metadata = Metadata::Json { json, location: loaded.metadata_location.clone() };
        let settings = StoreSettings::new(&self.session, loaded)?;
        let e_tag = answer.headers.get(ETAG).and_then(|e_tag| e_tag.to_str().ok());
        let usable_until = settings.usable_until();
        Ok(Entry {
            metadata,
            backend: Backend::Scoped(self.stores_of(table_url, settings)?),
            tag: e_tag.map(|e_tag| EntryTag { e_tag: e_tag.to_owned(), usable_until }),
        })
    }
}

#[async_trait]
impl Locator for RestCatalog {
    async fn locate(&self, table: &TableIdent, last: Option<&Entry>) -> Result<Option<Entry>> {
        let url = self.table_url(table)?;
        let tag = last.and_then(|last| last.tag.as_ref());
        let tag = tag.filter(|tag| tag.usable_until.is_none_or(|until| Utc::now() < until));
        let condition = tag.and_then(|tag| Some((IF_NONE_MATCH, tag.e_tag.parse().ok()?)));
        let answer = self.session.send(&url, HeaderMap::from_iter(condition), None).await?;
        match answer.status {
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::NOT_MODIFIED if tag.is_some() => Ok(last.cloned()),
            _ => self.entry(url, &answer).map(Some),
        }
    }

    async fn tables(&self, namespace: &NamespaceIdent) -> Result<Vec<String>> {
        let url = self.namespaces_url(&[&self.joined(namespace), "tables"])?;
        let pages = self.list(url, "a list of tables").await?;
        let tables = pages.into_iter().filter_map(|page| page.identifiers).flatten();
        Ok(tables.map(|table| table.name).collect())
    }

    async fn namespaces(&self, parent: Option<&NamespaceIdent>) -> Result<Vec<NamespaceIdent>> {
        let mut url = self.namespaces_url(&[])?;
        if let Some(parent) = parent {
            url.query_pairs_mut().append_pair("parent", &self.joined(parent));
        }
        let pages = self.list(url, "a list of namespaces").await?;
        let namespaces = pages.into_iter().filter_map(|page| page.namespaces).flatten();
        Ok(namespaces.filter_map(|levels| NamespaceIdent::from_vec(levels).ok()).collect())
    }
}
