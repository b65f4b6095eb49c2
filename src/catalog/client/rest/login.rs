//! Logs in to a REST catalog in the ways that PyIceberg does, and renews tokens.

use std::time::{Duration, Instant};

use reqwest::header::CONTENT_TYPE;
use reqwest::{Request, RequestBuilder};
use serde::Deserialize;
use serde_json::Value as Json;
use tokio::sync::Mutex;

use crate::catalog::client::http::{Answer, Http};
use crate::catalog::client::settings::Settings;
use crate::model::Result;

/// How long before its end a token is renewed, unless that is over half its life.
const RENEWAL_MARGIN: Duration = Duration::from_secs(60);

pub(super) struct Login {
    method: Method,
    token: Mutex<Option<Token>>,
}

#[derive(PartialEq)]
enum Method {
    None,
    Basic(UserAndPassword),
    Bearer(String),
    ClientCredentials(TokenRequest),
}

#[derive(PartialEq)]
struct UserAndPassword {
    user: String,
    password: String,
}

#[derive(PartialEq)]
struct TokenRequest {
    url: String,
    form: Vec<(&'static str, String)>,
    /// `auth.type: oauth2` sends the client's secret by HTTP Basic, and `credential` in the form.
    basic: Option<UserAndPassword>,
}

struct Token {
    value: String,
    renew_at: Option<Instant>,
}

#[derive(Deserialize)]
struct TokenResponse {
    access_token: String,
    /// Seconds, which some servers give as a string.
    #[serde(default)]
    expires_in: Json,
}

impl Login {
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Login { method: Method::of(settings)?, token: Mutex::default() })
    }

    /// The login that `settings` ask for, with this one's token if they ask for the same.
    pub fn updated(self, settings: &Settings) -> Result<Self> {
        let new = Login::new(settings)?;
        Ok(if new.method == self.method { self } else { new })
    }

    /// Whether it sets the `Authorization` header.
    pub fn is_set(&self) -> bool {
        self.method != Method::None
    }

    /// `transmit` sends the request for a token, if one is needed.
    pub async fn sign<F: Future<Output = Result<Answer>>>(
        &self,
        http: &Http,
        request: RequestBuilder,
        transmit: impl FnOnce(Request) -> F,
    ) -> Result<RequestBuilder> {
        let token_request = match &self.method {
            Method::None => return Ok(request),
            Method::Basic(login) => {
                return Ok(request.basic_auth(&login.user, Some(&login.password)));
            }
            Method::Bearer(token) => return Ok(request.bearer_auth(token)),
            Method::ClientCredentials(token_request) => token_request,
        };
        let mut held = http.settings.in_time(self.token.lock()).await?;
        let token = match held.take() {
            Some(token) if token.renew_at.is_none_or(|at| Instant::now() < at) => token,
            _ => token_request.send(http, transmit).await?,
        };
        Ok(request.bearer_auth(&held.insert(token).value))
    }

    /// Drops a token that the catalog refused. Says whether the next request gets a new one.
    pub async fn forget_token(&self) -> bool {
        *self.token.lock().await = None;
        matches!(self.method, Method::ClientCredentials(_))
    }
}

impl Method {
    fn of(settings: &Settings) -> Result<Self> {
        let properties = &settings.properties;
        // A variable such as `…__AUTH__OAUTH2__CLIENT_ID` arrives with hyphens, and Iceberg Java
        // has its keys under `rest.`.
        let auth = |name: &str| {
            let key = format!("auth.{name}");
            properties.first_of(&[&key, &key.replace('_', "-"), &format!("rest.{key}")])
        };
        let required = |name: &str| {
            let value = auth(name).map(str::to_owned);
            value.ok_or_else(|| settings.refused(format!("`auth.{name}` is not set")))
        };
        let kind = auth("type").map(str::to_lowercase);
        match kind.as_deref() {
            Some("basic") => Ok(Method::Basic(UserAndPassword {
                user: required("basic.username")?,
                // An API key may be the user, with an empty password.
                password: match properties.iter().any(|pair| pair == ("auth.basic.password", "")) {
                    true => String::new(),
                    false => required("basic.password")?,
                },
            })),
            // Iceberg Java's `oauth2` is `credential` or `token`.
            Some("oauth2") if properties.iter().any(|(key, _)| key.starts_with("auth.oauth2.")) => {
                let scope = auth("oauth2.scope").map(|scope| ("scope", scope.to_owned()));
                Ok(Method::ClientCredentials(TokenRequest {
                    url: required("oauth2.token_url")?,
                    form: scope.into_iter().collect(),
                    basic: Some(UserAndPassword {
                        user: required("oauth2.client_id")?,
                        password: required("oauth2.client_secret")?,
                    }),
                }))
            }
            Some("noop" | "none") => Ok(Method::None),
            None | Some("oauth2" | "legacyoauth2" | "sigv4") => {
                Self::of_credential_or_token(settings)
            }
            Some(other) => Err(settings.refused(format!(
                "{other} authentication is not supported, only oauth2, basic and sigv4"
            ))),
        }
    }

    fn of_credential_or_token(settings: &Settings) -> Result<Self> {
        let properties = &settings.properties;
        let Some(credential) = properties.get("credential") else {
            let token = properties.get("token");
            return Ok(token.map_or(Method::None, |token| Method::Bearer(token.trim().to_owned())));
        };
        let (id, secret) = match credential.split_once(':') {
            Some((id, secret)) => (Some(id), secret),
            None => (None, credential),
        };
        let form = [
            ("client_id", id),
            ("client_secret", Some(secret)),
            ("scope", properties.get("scope").or(Some("catalog"))),
            ("audience", properties.get("audience")),
            ("resource", properties.get("resource")),
        ];
        let url = match properties.get("oauth2-server-uri") {
            Some(url) => url.to_owned(),
            None => format!("{}/v1/oauth/tokens", settings.required("uri")?.trim_end_matches('/')),
        };
        let form = form.into_iter().filter_map(|(key, value)| Some((key, value?.to_owned())));
        Ok(Method::ClientCredentials(TokenRequest { url, form: form.collect(), basic: None }))
    }
}

impl TokenRequest {
    async fn send<F: Future<Output = Result<Answer>>>(
        &self,
        http: &Http,
        transmit: impl FnOnce(Request) -> F,
    ) -> Result<Token> {
        let request = http.client.post(&self.url);
        let request = match &self.basic {
            Some(client) => request.basic_auth(&client.user, Some(&client.password)),
            None => {
                let mut headers = http.configured_headers()?;
                // That one is for the catalog's JSON, and this is a form.
                headers.remove(CONTENT_TYPE);
                request.headers(headers)
            }
        };
        let mut form = vec![("grant_type", "client_credentials")];
        form.extend(self.form.iter().map(|(key, value)| (*key, value.as_str())));
        let asked_at = Instant::now();
        let answer = transmit(http.build(request.form(&form))?).await?;
        let TokenResponse { access_token, expires_in } = http.parse(&answer, "an OAuth token")?;

        let seconds = expires_in.as_f64().or_else(|| expires_in.as_str()?.trim().parse().ok());
        let life = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let renew_at =
            life.and_then(|life| asked_at.checked_add(life - RENEWAL_MARGIN.min(life / 2)));
        Ok(Token { value: access_token, renew_at })
    }
}
