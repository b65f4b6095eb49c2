//! The REST catalog.
//!
//! `iceberg-catalog-rest` does the handshake, OAuth and listing. Loading a table is done here, in
//! the same session, because that crate drops the response's `storage-credentials`.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use async_trait::async_trait;
use iceberg::io::{FileIO, FileIOBuilder};
use iceberg::table::Table;
use iceberg::{Catalog, CatalogBuilder, ErrorKind, Runtime, TableIdent};
use iceberg_catalog_rest::{
    AuthManager, AuthSession, HttpClient, HttpRequest, LoadTableResult, OAuth2Manager, RestCatalog,
    RestCatalogBuilder,
};
use itertools::Itertools;
use parking_lot::Mutex;
use reqwest::RequestBuilder;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName};
use reqwest::{Certificate, Client, Identity, Method, Request, StatusCode};
use url::Url;

use super::file_io::LakeStorage;
use super::lake::{Connection, Failure, Result, causes};
use crate::storage::Properties;

const DELEGATION: &str = "x-iceberg-access-delegation";

/// Store settings by location prefix.
type Scopes = Vec<(String, Properties)>;

pub(super) struct Rest {
    catalog: RestCatalog,
    client: Client,
    properties: Properties,
    recorded: Arc<Recorded>,
    /// Kept while the settings stay the same, so that each poll reuses the stores' connections.
    last_file_io: Mutex<Option<(Scopes, FileIO)>>,
}

/// What [`Recorder`] has seen.
#[derive(Debug, Default)]
struct Recorded {
    handshake: OnceLock<Handshake>,
    /// The latest `Authorization` header, which an error may quote.
    issued: Mutex<Properties>,
}

/// What the catalog's `/v1/config` exchange settled.
#[derive(Debug)]
struct Handshake {
    properties: Properties,
    session: Arc<dyn AuthSession>,
}

impl Rest {
    pub async fn open(name: &str, uri: &str, properties: &Properties) -> Result<Self, Failure> {
        let uri = uri.trim_end_matches('/');
        let client = client(properties).map_err(Failure::Refused)?;
        let properties = with_authentication(&properties.with([("uri", uri)]), &client)
            .map_err(Failure::Refused)?;
        let recorded = Arc::default();
        let oauth = OAuth2Manager::new(format!("{uri}/v1/oauth/tokens"));
        let settings = properties.iter().map(|(key, value)| (key.to_owned(), value.to_owned()));
        let catalog = RestCatalogBuilder::default()
            .with_client(client.clone())
            .with_auth_manager(Recorder { oauth, recorded: Arc::clone(&recorded) })
            .load(name, settings.collect())
            .await
            .map_err(|error| Failure::Refused(error.message().to_owned()))?;
        Ok(Rest { catalog, client, properties, recorded, last_file_io: Mutex::default() })
    }

    /// `text` without the secrets that came from the server or were derived here.
    fn redact(&self, text: &str) -> String {
        let text = self.recorded.issued.lock().redact(&self.properties.redact(text));
        match self.recorded.handshake.get() {
            Some(handshake) => handshake.properties.redact(&text),
            None => text,
        }
    }

    fn file_io(&self, scopes: Scopes) -> FileIO {
        let mut last = self.last_file_io.lock();
        let reusable = last.take().filter(|(last_scopes, _)| *last_scopes == scopes);
        let (_, file_io) = last.insert(reusable.unwrap_or_else(|| {
            let storage = Arc::new(LakeStorage::new(scopes.clone()));
            (scopes, FileIOBuilder::new(storage).build())
        }));
        file_io.clone()
    }
}

fn client(properties: &Properties) -> Result<Client, String> {
    let read = |key: &str| {
        let file = properties.get(key).map(std::fs::read).transpose();
        file.map_err(|error| format!("cannot read the file that `{key}` names: {error}"))
    };
    let unusable = |error: reqwest::Error| format!("the TLS settings are unusable: {error}");
    let mut builder = Client::builder()
        .connect_timeout(Duration::from_secs(10))
        .read_timeout(Duration::from_secs(60));
    if let Some(bundle) = read("ssl.cabundle")? {
        let authorities = Certificate::from_pem_bundle(&bundle).map_err(unusable)?;
        builder = authorities.into_iter().fold(builder, |b, ca| b.add_root_certificate(ca));
    }
    if let Some(certificate) = read("ssl.client.cert")? {
        let pem = [certificate, read("ssl.client.key")?.unwrap_or_default()].join(&b'\n');
        builder = builder.identity(Identity::from_pem(&pem).map_err(unusable)?);
    }
    builder.build().map_err(unusable)
}

/// Restates PyIceberg's `auth` section in the properties that the `iceberg` crates know.
fn with_authentication(properties: &Properties, client: &Client) -> Result<Properties, String> {
    let uri = Url::parse(properties.get("uri").unwrap_or_default())
        .map_err(|error| format!("`uri` is not a URL: {error}"))?;
    let setting = |name: &str| {
        let spellings = [format!("auth.{name}"), format!("auth.{}", name.replace('_', "-"))];
        spellings.iter().find_map(|key| properties.get(key))
    };
    let required = |name: &str| setting(name).ok_or(format!("`auth.{name}` is not set"));
    let kind = match properties.flag("rest.sigv4-enabled") {
        Some(true) => Some("sigv4".to_owned()),
        _ => properties.first_of(&["auth.type", "rest.auth.type"]).map(str::to_lowercase),
    };
    let with_header_of = |request: RequestBuilder| {
        let request = request.build().map_err(|error| error.without_url().to_string())?;
        let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        Ok(properties.with(header.map(|header| ("header.authorization", header))))
    };
    match kind.as_deref() {
        Some("oauth2") if setting("oauth2.client_id").is_some() => {
            let credential =
                [required("oauth2.client_id")?, required("oauth2.client_secret")?].join(":");
            let endpoint = required("oauth2.token_url")?;
            let scope = setting("oauth2.scope").map(|scope| ("scope", scope));
            let settings = [("credential", credential.as_str()), ("oauth2-server-uri", endpoint)];
            Ok(properties.with(settings.into_iter().chain(scope)))
        }
        Some("basic") => {
            let (user, password) = (required("basic.username")?, required("basic.password")?);
            with_header_of(client.get(uri).basic_auth(user, Some(password)))
        }
        // As a property, the header that a login in the URL becomes is known for a secret.
        None if uri.password().is_some() => with_header_of(client.get(uri)),
        None | Some("oauth2" | "legacyoauth2" | "noop" | "none") => Ok(properties.clone()),
        Some(other) => {
            Err(format!("{other} authentication is not supported, only oauth2 and basic"))
        }
    }
}

/// Authenticates by OAuth or a token, and keeps the session for [`Rest::load_table`].
#[derive(Debug)]
struct Recorder {
    oauth: OAuth2Manager,
    recorded: Arc<Recorded>,
}

#[derive(Debug)]
struct RecordingSession {
    inner: Arc<dyn AuthSession>,
    /// Weak, since the handshake holds this session.
    recorded: Weak<Recorded>,
}

#[async_trait]
impl AuthSession for RecordingSession {
    async fn authenticate(&self, request: &mut HttpRequest) -> Result<()> {
        self.inner.authenticate(request).await?;
        if let Some(recorded) = self.recorded.upgrade() {
            let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
            *recorded.issued.lock() = header.map(|token| ("token", token)).into_iter().collect();
        }
        Ok(())
    }
}

#[async_trait]
impl AuthManager for Recorder {
    async fn init_session(
        &self,
        client: &HttpClient,
        properties: &HashMap<String, String>,
    ) -> Result<Box<dyn AuthSession>> {
        let inner = self.oauth.init_session(client, properties).await?.into();
        Ok(Box::new(RecordingSession { inner, recorded: Arc::downgrade(&self.recorded) }))
    }

    async fn catalog_session(
        &self,
        client: &HttpClient,
        properties: &HashMap<String, String>,
    ) -> Result<Arc<dyn AuthSession>> {
        let inner = self.oauth.catalog_session(client, properties).await?;
        let session =
            Arc::new(RecordingSession { inner, recorded: Arc::downgrade(&self.recorded) });
        let handshake = Handshake { properties: properties.iter().collect(), session };
        Ok(self.recorded.handshake.get_or_init(|| handshake).session.clone())
    }
}

impl Handshake {
    fn url_of(&self, table: &TableIdent) -> Result<Url> {
        let mut url = Url::parse(self.properties.get("uri").unwrap_or_default())?;
        // The prefix may hold slashes, and comes already escaped.
        let parts =
            [Some(url.path().trim_end_matches('/')), Some("v1"), self.properties.get("prefix")];
        let base = parts.into_iter().flatten().join("/");
        url.set_path(&base);
        if let Ok(mut path) = url.path_segments_mut() {
            let namespace = table.namespace().to_url_string();
            path.pop_if_empty().extend(["namespaces", &namespace, "tables", table.name()]);
        }
        Ok(url)
    }

    async fn headers(&self, url: &Url) -> Result<HeaderMap> {
        let mut request = HttpRequest::new(Request::new(Method::GET, url.clone()));
        self.session.authenticate(&mut request).await?;
        let mut headers = request.headers().clone();
        let configured = self.properties.iter();
        let configured = configured.filter_map(|(k, v)| Some((k.strip_prefix("header.")?, v)));
        for (name, value) in [(DELEGATION, "vended-credentials")].into_iter().chain(configured) {
            let (Ok(name), Ok(value)) = (name.parse::<HeaderName>(), value.parse()) else {
                let message = format!("`header.{name}` is not a valid header");
                return Err(iceberg::Error::new(ErrorKind::DataInvalid, message));
            };
            headers.insert(name, value);
        }
        Ok(headers)
    }
}

#[async_trait]
impl Connection for Rest {
    fn catalog(&self) -> &dyn Catalog {
        &self.catalog
    }

    async fn load_table(&self, table: &TableIdent) -> Result<Table> {
        let mut first_call = Ok(true);
        if self.recorded.handshake.get().is_none() {
            // Any call makes the handshake; its own answer does not matter.
            first_call = self.catalog.table_exists(table).await;
        }
        let Some(handshake) = self.recorded.handshake.get() else {
            first_call?;
            return Err(iceberg::Error::new(ErrorKind::Unexpected, "the handshake was skipped"));
        };
        let url = handshake.url_of(table)?;
        let headers = handshake.headers(&url).await?;
        let response = self.client.get(url).headers(headers).send().await?;
        let (status, body) = (response.status(), response.bytes().await?);
        if status == StatusCode::NOT_FOUND {
            return Err(iceberg::Error::new(ErrorKind::TableNotFound, "no such table"));
        }
        if !status.is_success() {
            return Err(iceberg::Error::new(ErrorKind::Unexpected, "")
                .with_context("status", status.to_string())
                .with_context("json", String::from_utf8_lossy(&body)));
        }
        let loaded: LoadTableResult = serde_json::from_slice(&body)?;

        let config: Properties = loaded.config.into_iter().collect();
        let shared = handshake.properties.with(config.iter());
        let vended = loaded.storage_credentials.into_iter().flatten().map(|credential| {
            let config: Properties = credential.config.into_iter().collect();
            (credential.prefix, shared.with(config.iter()))
        });
        let scopes = [(String::new(), shared.clone())].into_iter().chain(vended).collect();
        let mut builder = Table::builder()
            .identifier(table.clone())
            .metadata(loaded.metadata)
            .file_io(self.file_io(scopes))
            .runtime(Runtime::try_current()?)
            .readonly(true)
            .disable_cache();
        if let Some(location) = loaded.metadata_location {
            builder = builder.metadata_location(location);
        }
        builder.build()
    }

    /// An `iceberg::Error` shows the response's status and body only in its text.
    fn diagnose(&self, error: &iceberg::Error) -> Failure {
        let text = error.to_string();
        let after = |label: &str| text.split_once(label).map(|(_, rest)| rest);
        let status = (after("status: ").or(after("code: ")))
            .and_then(|rest| rest.get(..3)?.parse::<StatusCode>().ok());
        let Some(status) = status else {
            let problem = [error.message().to_owned()].into_iter();
            let problem = problem.chain(causes(error).map(ToString::to_string)).join(": ");
            let json = causes(error).find_map(|cause| cause.downcast_ref::<serde_json::Error>());
            let http = causes(error).find_map(|cause| cause.downcast_ref::<reqwest::Error>());
            return match (json, http) {
                (Some(json), _) if json.is_data() => Failure::Unreadable(problem),
                (None, None) => Failure::Refused(problem),
                _ if problem.contains("invalid peer certificate") => Failure::Refused(problem),
                _ => Failure::Transient(problem),
            };
        };

        let body = after("json: ").and_then(|json| {
            serde_json::Deserializer::from_str(json).into_iter::<serde_json::Value>().next()?.ok()
        });
        let error = body.as_ref().map(|body| &body["error"]);
        let reason = error.and_then(|error| error["message"].as_str().or(error.as_str()));
        let problem = match reason {
            Some(reason) => format!("it answered {status} ({})", self.redact(reason)),
            None => format!("it answered {status}"),
        };
        match status.as_u16() {
            401 | 419 => Failure::Unauthenticated(problem),
            408 | 429 | 500.. => Failure::Transient(problem),
            _ => Failure::Refused(problem),
        }
    }
}
