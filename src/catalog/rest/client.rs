//! The calls of the REST protocol that a reader needs.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use chrono::{TimeDelta, Utc};
use iceberg::{NamespaceIdent, TableIdent};
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::StatusCode;
use reqwest::header::{AUTHORIZATION, ETAG, HeaderValue, IF_NONE_MATCH};
use serde::Deserialize;
use serde_json::Value as Json;
use serde_json::value::RawValue;
use url::Url;

use super::http::{Answer, Http};
use super::login::Login;
use crate::catalog::locator::{Entry, EntryTag, Locator, Metadata};
use crate::catalog::settings::Settings;
use crate::model::Result;
use crate::storage::{Backend, Properties, ScopedStores};

/// An answer of "not modified" brings no credentials, so vended ones are asked for again this
/// long before they end, or this often if the catalog does not say when that is.
const CREDENTIALS_MARGIN: TimeDelta = TimeDelta::minutes(5);

/// Servers decode a `+` in a path as a space, so all but these are escaped.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(in crate::catalog) struct RestCatalog {
    http: Http,
    login: Login,
    /// Kept while a table's settings stay the same, so that each poll reuses the connections.
    stores: Mutex<HashMap<TableIdent, (StoreSettings, Arc<ScopedStores>)>>,
}

#[derive(PartialEq)]
struct StoreSettings {
    general: Properties,
    by_prefix: Vec<(String, Properties)>,
}

/// Properties as servers send them: maybe null, and with values that are not all strings.
#[derive(Default, Deserialize)]
struct SentProperties(Option<BTreeMap<String, Json>>);

impl From<SentProperties> for Properties {
    fn from(sent: SentProperties) -> Self {
        let pairs = sent.0.into_iter().flatten().filter_map(|(key, value)| match value {
            Json::Null => None,
            Json::String(text) => Some((key, text)),
            other => Some((key, other.to_string())),
        });
        pairs.collect()
    }
}

#[derive(Deserialize)]
struct ConfigResponse {
    #[serde(default)]
    defaults: SentProperties,
    #[serde(default)]
    overrides: SentProperties,
    /// Some gateways report an error with status 200.
    error: Option<Json>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct TableResponse<'a> {
    metadata_location: Option<String>,
    #[serde(borrow)]
    metadata: &'a RawValue,
    #[serde(default)]
    config: SentProperties,
    storage_credentials: Option<Vec<StorageCredential>>,
}

#[derive(Deserialize)]
struct StorageCredential {
    prefix: String,
    #[serde(default)]
    config: SentProperties,
}

#[derive(Deserialize)]
struct ListResponse {
    identifiers: Option<Vec<TableName>>,
    namespaces: Option<Vec<Vec<String>>>,
}

#[derive(Deserialize)]
struct TableName {
    name: String,
}

impl RestCatalog {
    /// Makes the handshake: the server's defaults yield to the settings, and its overrides win.
    pub async fn connect(settings: Settings) -> Result<Self> {
        let (login, stores) = (Login::new(&settings)?, Mutex::default());
        let mut catalog = RestCatalog { http: Http::new(settings)?, login, stores };
        let mut url = catalog.url("config")?;
        if let Some(warehouse) = catalog.property("warehouse") {
            url.query_pairs_mut().append_pair("warehouse", warehouse);
        }
        let answer = catalog.get(url, None).await?;
        let config: ConfigResponse = catalog.http.parse(&answer, "a catalog's configuration")?;
        if config.error.is_some() {
            return Err(catalog.http.failed(&answer));
        }
        let properties = &mut catalog.http.settings.properties;
        *properties = Properties::from(config.defaults)
            .with_sets_of(properties)
            .with_sets_of(&config.overrides.into());
        catalog.login = catalog.login.updated(&catalog.http.settings)?;
        Ok(catalog)
    }

    fn property(&self, key: &str) -> Option<&str> {
        self.http.settings.properties.get(key)
    }

    /// `path` is escaped already.
    fn url(&self, path: &str) -> Result<Url> {
        let settings = &self.http.settings;
        let mut url = Url::parse(settings.required("uri")?)
            .map_err(|error| settings.refused(format!("`uri` is not a URL: {error}")))?;
        url.set_path(&format!("{}/v1/{path}", url.path().trim_end_matches('/')));
        Ok(url)
    }

    /// The URL of `namespaces/…`. The prefix may hold slashes, and comes escaped.
    fn namespaces_url(&self, parts: &[&str]) -> Result<Url> {
        let mut path = match self.property("prefix") {
            Some(prefix) => format!("{}/namespaces", prefix.trim_matches('/')),
            None => "namespaces".to_owned(),
        };
        for part in parts {
            path.push('/');
            path.extend(utf8_percent_encode(part, ESCAPED));
        }
        self.url(&path)
    }

    fn joined(&self, namespace: &NamespaceIdent) -> String {
        let separator = self.property("namespace-separator").unwrap_or("%1F");
        namespace.join(&percent_decode_str(separator).decode_utf8_lossy())
    }

    async fn get(&self, url: Url, e_tag: Option<&str>) -> Result<Answer> {
        let answer = self.get_once(url.clone(), e_tag).await?;
        if answer.is_unauthenticated() && self.login.forget_token().await {
            return self.get_once(url, e_tag).await;
        }
        Ok(answer)
    }

    async fn get_once(&self, mut url: Url, e_tag: Option<&str>) -> Result<Answer> {
        let mut headers = self.http.configured_headers()?;
        let delegation = HeaderValue::from_static("vended-credentials");
        headers.entry("x-iceberg-access-delegation").or_insert(delegation);
        if self.login.is_set() {
            // Either would be a second `Authorization` header.
            headers.remove(AUTHORIZATION);
            url.set_password(None).and(url.set_username("")).ok();
        }
        let mut request = self.http.client.get(url).headers(headers);
        if let Some(e_tag) = e_tag {
            request = request.header(IF_NONE_MATCH, e_tag);
        }
        self.http.send(self.login.sign(&self.http, request).await?.build()).await
    }

    fn stores_of(&self, table: &TableIdent, settings: StoreSettings) -> Arc<ScopedStores> {
        let mut known = self.stores.lock();
        if let Some((_, stores)) = known.get(table).filter(|(last, _)| *last == settings) {
            return stores.clone();
        }
        let stores = Arc::new(ScopedStores::new(&settings.general, &settings.by_prefix));
        known.insert(table.clone(), (settings, stores.clone()));
        stores
    }

    fn entry(&self, table: &TableIdent, answer: &Answer) -> Result<Entry> {
        let loaded: TableResponse = self.http.parse(answer, "a table")?;
        let config = Properties::from(loaded.config);
        let general = self.http.settings.properties.with_sets_of(&config);
        let by_prefix: Vec<_> = (loaded.storage_credentials.into_iter().flatten())
            .map(|vended| (vended.prefix, general.with_sets_of(&vended.config.into())))
            .collect();
        let has_vended = config.has_secrets() || !by_prefix.is_empty();
        let stores = self.stores_of(table, StoreSettings { general, by_prefix });

        let usable_until = match stores.expiry() {
            Some(expiry) => Some(expiry - CREDENTIALS_MARGIN),
            None => has_vended.then(|| Utc::now() + CREDENTIALS_MARGIN),
        };
        let e_tag = answer.headers.get(ETAG).and_then(|e_tag| e_tag.to_str().ok());
        let json = answer.body.slice_ref(loaded.metadata.get().as_bytes());
        Ok(Entry {
            metadata: Metadata::Json { json, location: loaded.metadata_location },
            backend: Backend::Scoped(stores),
            tag: e_tag.map(|e_tag| EntryTag { e_tag: e_tag.to_owned(), usable_until }),
        })
    }
}

#[async_trait]
impl Locator for RestCatalog {
    async fn locate(&self, table: &TableIdent, last: Option<&Entry>) -> Result<Option<Entry>> {
        let url =
            self.namespaces_url(&[&self.joined(table.namespace()), "tables", table.name()])?;
        let tag = last.and_then(|last| last.tag.as_ref());
        let tag = tag.filter(|tag| tag.usable_until.is_none_or(|until| Utc::now() < until));
        let answer = self.get(url, tag.map(|tag| tag.e_tag.as_str())).await?;
        match answer.status {
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::NOT_MODIFIED if tag.is_some() => Ok(last.cloned()),
            _ => self.entry(table, &answer).map(Some),
        }
    }

    async fn tables(&self, namespace: &NamespaceIdent) -> Result<Vec<String>> {
        let answer =
            self.get(self.namespaces_url(&[&self.joined(namespace), "tables"])?, None).await?;
        let listed: ListResponse = self.http.parse(&answer, "a list of tables")?;
        Ok(listed.identifiers.into_iter().flatten().map(|table| table.name).collect())
    }

    async fn namespaces_beside(&self, namespace: &NamespaceIdent) -> Result<Vec<String>> {
        let mut url = self.namespaces_url(&[])?;
        if let Some(parent) = namespace.parent() {
            url.query_pairs_mut().append_pair("parent", &self.joined(&parent));
        }
        let answer = self.get(url, None).await?;
        let listed: ListResponse = self.http.parse(&answer, "a list of namespaces")?;
        Ok(listed.namespaces.into_iter().flatten().map(|levels| levels.join(".")).collect())
    }
}
