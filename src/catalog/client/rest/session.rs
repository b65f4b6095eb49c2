//! Requests to a REST catalog with its headers, login and signature.

use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Method, Request};
use serde_json::Value as Json;
use url::Url;

use super::login::Login;
use crate::catalog::client::http::{Answer, Http};
use crate::catalog::client::settings::Settings;
#[cfg(feature = "aws")]
use crate::catalog::client::sigv4::Sigv4;
use crate::model::Result;
#[cfg(feature = "aws")]
use crate::storage::AwsIdentity;
use crate::storage::Properties;

pub(super) struct Session {
    pub http: Http,
    /// What a table's own settings for its stores go on top of.
    pub store_properties: Properties,
    login: Login,
    #[cfg(feature = "aws")]
    sigv4: Option<Sigv4>,
}

impl Session {
    pub async fn new(settings: Settings) -> Result<Self> {
        let login = Login::new(&settings)?;
        #[cfg(feature = "aws")]
        if is_signed(&settings.properties) {
            let identity = AwsIdentity::new(&settings.properties, "rest");
            let authorities = identity.authorities(reqwest::Certificate::from_pem_bundle).await?;
            let http = Http::new(settings, authorities)?;
            return Session::with(http, login, Properties::default()).await;
        }
        Session::with(Http::new(settings, Vec::new())?, login, Properties::default()).await
    }

    /// This session with other settings, and with its token if they ask for the same.
    pub async fn updated(self, settings: Settings, store_properties: Properties) -> Result<Self> {
        let login = self.login.updated(&settings)?;
        Session::with(Http { settings, ..self.http }, login, store_properties).await
    }

    async fn with(http: Http, login: Login, store_properties: Properties) -> Result<Self> {
        let (settings, properties) = (&http.settings, &http.settings.properties);
        let is_signed = is_signed(properties);
        if is_signed && !cfg!(feature = "aws") {
            return Err(settings.refused("SigV4 needs the cargo feature `aws`"));
        }
        Ok(Session {
            #[cfg(feature = "aws")]
            sigv4: if is_signed {
                let service = properties.get("rest.signing-name").unwrap_or("execute-api");
                Some(Sigv4::new(settings, AwsIdentity::new(properties, "rest"), service).await?)
            } else {
                None
            },
            http,
            store_properties,
            login,
        })
    }

    pub fn property(&self, key: &str) -> Option<&str> {
        self.http.settings.properties.get(key)
    }

    /// A GET, or a POST of `body`. `headers` outrank the configured ones and the login.
    pub async fn send(&self, url: &Url, headers: HeaderMap, body: Option<&Json>) -> Result<Answer> {
        let answer = self.send_once(url.clone(), headers.clone(), body).await?;
        if answer.is_unauthenticated() && self.login.forget_token().await {
            return self.send_once(url.clone(), headers, body).await;
        }
        Ok(answer)
    }

    async fn send_once(&self, mut url: Url, own: HeaderMap, body: Option<&Json>) -> Result<Answer> {
        let mut headers = self.http.configured_headers()?;
        let delegation = HeaderValue::from_static("vended-credentials");
        headers.entry("x-iceberg-access-delegation").or_insert(delegation);
        if self.login.is_set() {
            // Either would be a second `Authorization` header.
            headers.remove(AUTHORIZATION);
            url.set_password(None).and(url.set_username("")).ok();
        }
        let method = if body.is_some() { Method::POST } else { Method::GET };
        let mut request = self.http.client.request(method, url).headers(headers);
        if let Some(body) = body {
            request = request.json(body);
        }
        let request =
            self.login.sign(&self.http, request, |request| self.transmit(request)).await?;
        self.transmit(self.http.build(request.headers(own))?).await
    }

    /// Only the catalog's own host gets a signature. A token server may be another's.
    async fn transmit(&self, request: Request) -> Result<Answer> {
        #[cfg(feature = "aws")]
        if let Some(sigv4) = &self.sigv4
            && let Some(Ok(catalog)) = self.property("uri").map(Url::parse)
            && catalog.origin() == request.url().origin()
        {
            return sigv4.send(&self.http, &request).await;
        }
        self.http.send(request).await
    }
}

fn is_signed(properties: &Properties) -> bool {
    let kind = properties.first_of(&["auth.type", "rest.auth.type"]);
    properties.flag("rest.sigv4-enabled") == Some(true)
        || kind.is_some_and(|kind| kind.eq_ignore_ascii_case("sigv4"))
}
