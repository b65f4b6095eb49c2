//! Sends a catalog's requests, and sorts their failures.
//!
//! An answer may hold credentials anywhere, so an error quotes only its status and message.

// Glue needs only a part.
#![cfg_attr(not(feature = "rest-catalog"), allow(dead_code))]

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use itertools::Itertools;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::redirect::{Action, Attempt, Policy};
use reqwest::{Certificate, Client, Identity, Request, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::Value as Json;

use super::settings::Settings;
use crate::model::{Error, Result};
use crate::storage::{Properties, causes, read_pem, retry_after};

/// The errors that may pass, of those that AWS's services send with status 400.
const PASSING_AWS_ERRORS: [&str; 8] = [
    "ThrottlingException",
    "Throttling",
    "TooManyRequestsException",
    "RequestLimitExceeded",
    "OperationTimeoutException",
    "InternalServiceException",
    "ResourceNotReadyException",
    "FederationSourceRetryableException",
];

pub(super) struct Http {
    pub client: Client,
    pub settings: Settings,
}

pub(super) struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The request's headers, whose secrets the body may echo.
    sent: Properties,
}

impl Answer {
    /// Whether the server does not accept the login. A new token may do.
    pub fn is_unauthenticated(&self) -> bool {
        matches!(self.status.as_u16(), 401 | 419)
    }

    /// Whether other AWS keys may do. Glue refuses keys with status 400.
    #[cfg(feature = "aws")]
    pub fn refuses_aws_keys(&self) -> bool {
        let is_about_keys = |code: String| {
            ["Token", "Signature", "Client", "AccessDenied"].iter().any(|word| code.contains(word))
        };
        matches!(self.status.as_u16(), 401 | 403) || self.aws_error().is_some_and(is_about_keys)
    }

    /// The code of an AWS service's error, which comes as `namespace#Code:details`, or a part.
    pub fn aws_error(&self) -> Option<String> {
        if self.status.is_success() {
            return None;
        }
        let body: Json = serde_json::from_slice(&self.body).unwrap_or_default();
        let header = self.headers.get("x-amzn-errortype").and_then(|kind| kind.to_str().ok());
        let kind = header.or(body["__type"].as_str())?;
        Some(kind.split(':').next()?.rsplit('#').next()?.to_owned())
    }
}

/// A login may be in any header or in the body, and a redirect would hand it on.
fn follow_on_one_server(attempt: Attempt) -> Action {
    let (to, earlier) = (attempt.url(), attempt.previous());
    let stays = earlier.last().is_some_and(|from| {
        let gains_tls = (from.scheme(), to.scheme()) == ("http", "https");
        from.origin() == to.origin() || (gains_tls && from.host() == to.host())
    });
    if stays {
        return Policy::default().redirect(attempt);
    }
    let problem = format!("it redirects to another server, {}", to.origin().ascii_serialization());
    attempt.error(problem)
}

impl Http {
    /// A client that trusts `authorities` beside the system's and those of `ssl.cabundle`.
    pub fn new(settings: Settings, mut authorities: Vec<Certificate>) -> Result<Self> {
        let read = |key: &str| {
            let file = settings.properties.get(key).map(read_pem).transpose();
            file.map_err(|error| {
                settings.refused(format!("cannot read the file that `{key}` names: {error}"))
            })
        };
        let unusable = |error| settings.refused(format!("the TLS settings are unusable: {error}"));
        let mut builder = Client::builder()
            .user_agent(concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION")))
            .redirect(Policy::custom(follow_on_one_server))
            .connect_timeout(Duration::from_secs(10))
            .read_timeout(Duration::from_secs(60));
        if let Some(bundle) = read("ssl.cabundle")? {
            authorities.extend(Certificate::from_pem_bundle(&bundle).map_err(unusable)?);
        }
        for authority in authorities {
            builder = builder.add_root_certificate(authority);
        }
        if let Some(certificate) = read("ssl.client.cert")? {
            let pem = [certificate, read("ssl.client.key")?.unwrap_or_default()].join(&b'\n');
            builder = builder.identity(Identity::from_pem(&pem).map_err(unusable)?);
        }
        Ok(Http { client: builder.build().map_err(unusable)?, settings })
    }

    /// The headers that the properties `header.NAME` ask for.
    pub fn configured_headers(&self) -> Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        for (key, value) in self.settings.properties.iter() {
            let Some(name) = key.strip_prefix("header.") else { continue };
            let (Ok(name), Ok(mut value)) =
                (name.parse::<HeaderName>(), value.parse::<HeaderValue>())
            else {
                return Err(self.settings.refused(format!("`{key}` is not a valid header")));
            };
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        Ok(headers)
    }

    pub fn build(&self, request: RequestBuilder) -> Result<Request> {
        request.build().map_err(|error| self.unanswered(error))
    }

    pub async fn send(&self, request: Request) -> Result<Answer> {
        let sent = (request.headers().iter())
            .filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)))
            .collect();
        let response =
            self.client.execute(request).await.map_err(|error| self.unanswered(error))?;
        let (status, headers) = (response.status(), response.headers().clone());
        let body = response.bytes().await.map_err(|error| self.unanswered(error))?;
        Ok(Answer { status, headers, body, sent })
    }

    fn unanswered(&self, error: reqwest::Error) -> Error {
        let error = error.without_url();
        let problem = causes(&error).map(ToString::to_string).dedup().join(": ");
        // That is how TLS reports a certificate that it does not trust.
        let is_untrusted = error.is_connect()
            && (causes(&error).filter_map(|cause| cause.downcast_ref::<io::Error>()))
                .any(|cause| cause.kind() == io::ErrorKind::InvalidData);
        if is_untrusted || error.is_builder() || error.is_redirect() {
            self.settings.refused(problem).caused_by(error)
        } else {
            self.settings.transient(problem).caused_by(error)
        }
    }

    /// The body of a successful answer. `what` says what it should be.
    pub fn parse<'a, T: Deserialize<'a>>(&self, answer: &'a Answer, what: &str) -> Result<T> {
        if !answer.status.is_success() {
            return Err(self.failed(answer));
        }
        // serde's own message quotes the value that it did not expect.
        serde_json::from_slice(&answer.body).map_err(|error| {
            let at = format!("line {}, column {}", error.line(), error.column());
            if error.is_data() {
                let problem = format!("its answer is not {what} (at {at})");
                Error::unsupported(
                    self.settings.message(problem, "try opening the table by its path"),
                )
            } else {
                self.settings.transient(format!("its answer is not JSON (at {at})"))
            }
        })
    }

    pub fn failed(&self, answer: &Answer) -> Error {
        let body: Json = serde_json::from_slice(&answer.body).unwrap_or_default();
        // A catalog's errors are objects, and a token server's are a code and a description.
        let parts = [&body["error"]["message"], &body["error"], &body["error_description"]];
        let parts = parts.into_iter().filter_map(Json::as_str);
        // After its first line, AWS's message quotes the signed request.
        let aws_message = body["message"].as_str().or(body["Message"].as_str());
        let aws_message = aws_message.and_then(|message| message.lines().next());
        let aws_error = answer.aws_error();
        let reason = aws_error.as_deref().into_iter().chain(aws_message).chain(parts).join(": ");
        let mut problem = format!("it answered {}", answer.status);
        if !reason.is_empty() {
            problem += &format!(" ({})", answer.sent.redact(&reason));
        }
        if answer.is_unauthenticated() {
            return Error::invalid(
                self.settings.message(problem, "check its `token` or `credential`"),
            );
        }
        let code = aws_error.as_deref().unwrap_or_default();
        // Whatever rotates the keys may be a moment late.
        if code.starts_with("ExpiredToken") {
            return Error::unavailable(self.settings.message(problem, "renew the AWS credentials"));
        }
        if matches!(answer.status.as_u16(), 408 | 429 | 500..) || PASSING_AWS_ERRORS.contains(&code)
        {
            return self.settings.transient(problem).with_retry_after(retry_after(&answer.headers));
        }
        self.settings.refused(problem)
    }
}

/// The tokens of a list's pages, so that a server which goes round in a circle is an error.
#[derive(Default)]
pub(super) struct PageTokens(HashSet<String>);

impl PageTokens {
    /// The token to ask with next. `None` after the last page.
    pub fn next(&mut self, settings: &Settings, sent: Option<String>) -> Result<Option<String>> {
        let token = sent.filter(|token| !token.is_empty());
        if token.as_ref().is_some_and(|token| !self.0.insert(token.clone())) {
            return Err(settings.refused("it gives the same page of a list again and again"));
        }
        Ok(token)
    }
}
