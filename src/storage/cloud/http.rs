//! What the HTTP clients of all cloud stores share: retries, and errors without secrets.

use std::time::Duration;

use async_trait::async_trait;
use itertools::Itertools;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::{ClientOptions, RetryConfig};

use super::properties::Properties;

/// Retries of one request. They are few, so that a query on a dead store fails in seconds.
pub(super) fn retries() -> RetryConfig {
    RetryConfig { max_retries: 5, retry_timeout: Duration::from_secs(90), ..Default::default() }
}

pub(super) fn is_plain_http(endpoint: &str) -> bool {
    endpoint.to_lowercase().starts_with("http://")
}

/// Makes clients that cut an error response down to its code and message.
///
/// `object_store` quotes the whole body in errors and logs, and S3 echoes the session token in it.
#[derive(Debug)]
pub(super) struct Redacting(pub Properties);

impl HttpConnector for Redacting {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let inner = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(RedactingClient { inner, properties: self.0.clone() }))
    }
}

#[derive(Debug)]
struct RedactingClient {
    inner: HttpClient,
    properties: Properties,
}

#[async_trait]
impl HttpService for RedactingClient {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        // The request has the credentials in use, which may come from the environment.
        let (uri, headers) = (request.uri().clone(), request.headers().clone());
        let response = self.inner.execute(request).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let summary = summary(&String::from_utf8_lossy(&body.bytes().await?));
        let sent =
            headers.iter().filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let uri = uri.to_string();
        let secrets = self.properties.with(sent.chain([("uri", uri.as_str())]));
        Ok(HttpResponse::from_parts(head, secrets.redact(&summary).into()))
    }
}

/// The code and message of a store's XML error, or the code of a token service's JSON error.
fn summary(body: &str) -> String {
    if let Ok(json) = serde_json::from_str::<serde_json::Value>(body) {
        return json["error"].as_str().unwrap_or_default().to_owned();
    }
    let element = |name| {
        let (_, rest) = body.split_once(&format!("<{name}>"))?;
        rest.split(['<', '\n']).next()
    };
    ["Code", "Message"].into_iter().filter_map(element).join(": ")
}
