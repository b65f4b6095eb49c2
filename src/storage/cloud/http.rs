//! What the HTTP clients of all cloud stores share: retries, a timeout that is for a stall, and
//! errors without secrets.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::StatusCode;
use http_body::{Body, Frame, SizeHint};
use object_store::client::{
    Certificate, HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService, ReqwestConnector,
};
use object_store::{ClientConfigKey, ClientOptions, RetryConfig};
use tokio::time::{Sleep, sleep, timeout};

use super::properties::Properties;
use crate::model::{Error, REQUEST_PATIENCE, REQUEST_RETRIES};
use crate::storage::answer::{reason_in, retry_after};

pub(super) fn retries() -> RetryConfig {
    RetryConfig {
        max_retries: REQUEST_RETRIES,
        retry_timeout: REQUEST_PATIENCE,
        ..Default::default()
    }
}

pub(super) fn is_plain_http(endpoint: &str) -> bool {
    endpoint.to_lowercase().starts_with("http://")
}

pub(super) fn is_busy(status: StatusCode) -> bool {
    status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error()
}

/// Makes the clients of one store.
#[derive(Clone, Debug)]
pub(super) struct StoreConnector {
    pub properties: Properties,
    /// Trusted beside the system's.
    pub authorities: Vec<Certificate>,
}

impl StoreConnector {
    #[cfg(any(feature = "gcs", feature = "azure"))]
    pub fn new(properties: &Properties) -> Self {
        StoreConnector { properties: properties.clone(), authorities: Vec::new() }
    }
}

impl HttpConnector for StoreConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        // To `object_store`, the timeout is for the whole download.
        let patience = options.get_config_value(&ClientConfigKey::Timeout);
        let patience = patience.map_or(Ok(Duration::MAX), |text| humantime::parse_duration(&text));
        let patience = patience.map_err(|error| {
            Error::invalid(format!("the store's timeout is no duration: {error}"))
        })?;
        let options = (self.authorities.iter().cloned())
            .fold(options.clone().with_timeout_disabled(), ClientOptions::with_root_certificate);
        let inner = ReqwestConnector::default().connect(&options)?;
        Ok(HttpClient::new(StoreClient { inner, properties: self.properties.clone(), patience }))
    }
}

#[derive(Debug)]
struct StoreClient {
    inner: HttpClient,
    properties: Properties,
    /// The longest wait for the next bytes.
    patience: Duration,
}

impl StoreClient {
    /// The code and message of a failed `response`.
    ///
    /// `object_store` quotes the whole body in errors and logs, and S3 echoes the session token in it.
    fn reason(
        &self,
        request: &HttpRequest,
        response: &http::response::Parts,
        body: &[u8],
    ) -> String {
        let mut reason = reason_in(&String::from_utf8_lossy(body));
        // Azure and MinIO give the code in a header too, which is all that a HEAD gets.
        let code = ["x-ms-error-code", "x-minio-error-code"].map(|name| response.headers.get(name));
        if let (true, Some(code)) = (reason.is_empty(), code.into_iter().flatten().next()) {
            reason = String::from_utf8_lossy(code.as_bytes()).into_owned();
        }
        // The request has the credentials in use, which may come from the environment.
        let headers = request.headers().iter();
        let headers =
            headers.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let form = request.body().as_bytes().map(|form| String::from_utf8_lossy(form));
        let (uri, form) =
            (request.uri().to_string(), format!("form:?{}", form.unwrap_or_default()));
        self.properties.with(headers.chain([("uri", &*uri), ("form", &*form)])).redact(&reason)
    }
}

#[async_trait]
impl HttpService for StoreClient {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let patience = self.patience;
        let response = timeout(patience, self.inner.execute(request.clone())).await;
        let response = response.map_err(|_| stalled(patience))??;
        let (head, body) = response.into_parts();
        let body = HttpResponseBody::new(WatchedBody { body, patience, deadline: None });
        if head.status.is_success() {
            return Ok(HttpResponse::from_parts(head, body));
        }
        let reason = self.reason(&request, &head, &body.bytes().await?);
        // `object_store` will retry, and knows nothing of the header.
        match retry_after(&head.headers).filter(|_| is_busy(head.status)) {
            Some(wait) if wait < REQUEST_PATIENCE => sleep(wait).await,
            Some(wait) => {
                let problem = format!(
                    "the store answered {} ({reason}); retry in {} s",
                    head.status,
                    wait.as_secs()
                );
                let error = Error::unavailable(problem).with_retry_after(Some(wait));
                return Err(HttpError::new(HttpErrorKind::Unknown, error));
            }
            None => {}
        }
        Ok(HttpResponse::from_parts(head, reason.into()))
    }
}

fn stalled(patience: Duration) -> HttpError {
    let problem = format!("timed out: the store sent nothing for {patience:?}");
    HttpError::new(HttpErrorKind::Timeout, io::Error::new(io::ErrorKind::TimedOut, problem))
}

/// Fails if its reader waits too long for a frame. A reader's own pauses do not count.
struct WatchedBody {
    body: HttpResponseBody,
    patience: Duration,
    deadline: Option<Pin<Box<Sleep>>>,
}

impl Body for WatchedBody {
    type Data = Bytes;
    type Error = HttpError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, HttpError>>> {
        if let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(context) {
            self.deadline = None;
            return Poll::Ready(frame);
        }
        let patience = self.patience;
        ready!(
            self.deadline.get_or_insert_with(|| Box::pin(sleep(patience))).as_mut().poll(context)
        );
        Poll::Ready(Some(Err(stalled(patience))))
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
