//! Sends the requests of `aws-config` through `reqwest`, so that there is one HTTP client.

use std::time::Duration;

use aws_smithy_runtime_api::box_error::BoxError;
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpClient, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, StatusCode};

/// A client that trusts `authorities` beside the system's.
pub(super) fn http_client(authorities: Vec<Certificate>) -> SharedHttpClient {
    http_client_fn(move |settings, _| {
        SharedHttpConnector::new(Connector {
            authorities: authorities.clone(),
            connect_timeout: settings.connect_timeout().unwrap_or(Duration::from_secs(10)),
            read_timeout: settings.read_timeout().unwrap_or(Duration::from_secs(30)),
        })
    })
}

/// Credentials are seldom fetched, so no connection is kept.
#[derive(Clone, Debug)]
struct Connector {
    authorities: Vec<Certificate>,
    connect_timeout: Duration,
    read_timeout: Duration,
}

impl Connector {
    async fn send(self, request: HttpRequest) -> Result<HttpResponse, BoxError> {
        let client = (self.authorities.into_iter())
            .fold(Client::builder(), |builder, authority| builder.add_root_certificate(authority))
            .connect_timeout(self.connect_timeout)
            .read_timeout(self.read_timeout)
            .redirect(Policy::none())
            .build()?;
        let (head, body) = request.try_into_http1x()?.into_parts();
        let body = body.bytes().ok_or("the request's body is a stream")?.to_vec();
        let request = client.request(head.method, head.uri.to_string()).headers(head.headers);
        let answer = request.body(body).send().await.map_err(reqwest::Error::without_url)?;
        let (status, headers) = (answer.status(), answer.headers().clone());
        // As a connector's error, a fault that may pass can be told from a refusal.
        if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
            return Err(format!("the service answered {status}").into());
        }
        let mut response = HttpResponse::new(status.into(), answer.bytes().await?.into());
        *response.headers_mut() = headers.try_into()?;
        Ok(response)
    }
}

impl HttpConnector for Connector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let sent = self.clone().send(request);
        HttpConnectorFuture::new(async move { sent.await.map_err(ConnectorError::io) })
    }
}
