//! Google Cloud Storage, and who we are to it.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use chrono::{TimeDelta, Utc};
use google_cloud_auth::errors::CredentialsError;
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder, GoogleConfigKey as Key};
use object_store::{ClientConfigKey, ObjectStore, StaticCredentialProvider};
use url::Url;

use super::http::{StoreConnector, is_plain_http, retries};
use super::login::{Found, Identity, Login};
use super::properties::{BuildError, Properties, is_true};
use super::signed_store::{Opened, SignedStore};
use crate::model::{Error, Result, retrying};
use crate::storage::answer::{causes, first_line, reason_in};

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
/// The library does not say when a token ends, and an instance's may have little more left.
const TOKEN_LIFE: TimeDelta = TimeDelta::minutes(4);
/// The library itself would wait for ever.
const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn build(
    url: &Url,
    properties: &Properties,
) -> Result<Arc<dyn ObjectStore>, BuildError> {
    let mut builder = GoogleCloudStorageBuilder::from_env()
        .with_bucket_name(url.host_str().ok_or("the URL names no bucket")?)
        .with_retry(retries())
        .with_http_connector(StoreConnector::new(properties));
    if let Some(host) = properties.get("gcs.service.host") {
        builder = builder
            .with_config(Key::BaseUrl, host.trim_end_matches('/'))
            .with_config(Key::Client(ClientConfigKey::AllowHttp), is_plain_http(host).to_string());
    }
    if properties.flag("gcs.no-auth") == Some(true) {
        builder = builder.with_skip_signature(true);
    }
    if let Some(token) = properties.get("gcs.oauth2.token") {
        let credential = GcpCredential { bearer: token.to_owned() };
        let builder = builder.with_credentials(Arc::new(StaticCredentialProvider::new(credential)));
        return Ok(Arc::new(builder.build()?));
    }
    // These variables are `object_store`'s own.
    let is_set = |key| builder.get_config_value(key).is_some();
    if is_set(&Key::ServiceAccount) || is_set(&Key::ServiceAccountKey) {
        return Ok(Arc::new(builder.build()?));
    }
    let is_anonymous =
        builder.get_config_value(&Key::SkipSignature).is_some_and(|skip| is_true(&skip));
    let login = Arc::new(Login::new(DefaultCredentials));
    let store = Arc::new(builder.with_credentials(login.clone()).build()?);
    let login = (!is_anonymous).then_some(login);
    Ok(Arc::new(SignedStore::new(move || {
        std::future::ready(Ok(Opened { store: store.clone(), login: login.clone() }))
    })))
}

/// Google's application default credentials: of a service account, a user, a federated workload,
/// an impersonation or the instance.
struct DefaultCredentials;

#[async_trait]
impl Identity for DefaultCredentials {
    type Credential = GcpCredential;

    async fn find(&self) -> Result<Found<GcpCredential>> {
        // The library needs the process to have one. One that the application chose stays.
        #[allow(deprecated, reason = "every other TLS client here uses ring")]
        rustls::crypto::ring::default_provider().install_default().ok();
        let bearer = retrying(access_token).await?;
        let expiry = Some(Utc::now() + TOKEN_LIFE);
        Ok(Found { credential: Arc::new(GcpCredential { bearer }), expiry })
    }
}

/// The library's own object is not kept, since it never recovers from a refusal.
async fn access_token() -> Result<String> {
    let builder = google_cloud_auth::credentials::Builder::default().with_scopes([SCOPE]);
    let credentials = builder.build_access_token_credentials().map_err(|error| {
        Error::invalid(format!(
            "cannot get Google credentials: {error}; check GOOGLE_APPLICATION_CREDENTIALS"
        ))
    })?;
    match tokio::time::timeout(SIGN_IN_TIMEOUT, credentials.access_token()).await {
        Ok(Ok(found)) if found.token.contains(char::is_control) => {
            Err(Error::invalid("Google's token holds a line break or another control character"))
        }
        Ok(found) => found.map(|found| found.token).map_err(|error| failed(&error)),
        Err(_) => Err(Error::unavailable("cannot get Google credentials: timed out; retry")),
    }
}

/// The error is not kept as the cause, since it quotes whole responses.
fn failed(error: &CredentialsError) -> Error {
    let innermost = causes(error).filter(|cause| cause.is::<CredentialsError>()).last();
    let innermost = innermost.unwrap_or(error);
    let text = innermost.to_string();
    let reason = match text.split_once(", body=<") {
        Some((action, body)) => {
            format!(
                "{action} ({})",
                reason_in(body.rsplit_once('>').map_or(body, |(body, _)| body))
            )
        }
        None => first_line(text.split(" future attempts").next().unwrap_or_default())
            .trim_end_matches(" but")
            .trim_end_matches(" and")
            .to_owned(),
    };
    let root = causes(innermost).skip(1).last().map(|cause| format!(": {cause}"));
    let problem = format!("cannot get Google credentials: {reason}{}", root.unwrap_or_default());
    let remedy = "check GOOGLE_APPLICATION_CREDENTIALS or `gcs.oauth2.token`";
    if error.is_transient() {
        Error::unavailable(format!("{problem}; {remedy}, or retry"))
    } else {
        Error::invalid(format!("{problem}; {remedy}, or log in again"))
    }
}
