//! Google Cloud Storage.

use std::sync::Arc;

use object_store::gcp::{
    GcpCredential, GoogleCloudStorage, GoogleCloudStorageBuilder, GoogleConfigKey as Key,
};
use object_store::{ClientConfigKey, StaticCredentialProvider};
use url::Url;

use super::http::{Redacting, is_plain_http, retries};
use super::properties::{BuildError, Properties};

pub(super) fn build(url: &Url, properties: &Properties) -> Result<GoogleCloudStorage, BuildError> {
    let mut builder = GoogleCloudStorageBuilder::from_env()
        .with_bucket_name(url.host_str().ok_or("the URL names no bucket")?)
        .with_retry(retries())
        .with_http_connector(Redacting(properties.clone()));
    if let Some(host) = properties.get("gcs.service.host") {
        builder = builder
            .with_config(Key::BaseUrl, host.trim_end_matches('/'))
            .with_config(Key::Client(ClientConfigKey::AllowHttp), is_plain_http(host).to_string());
    }
    if let Some(token) = properties.get("gcs.oauth2.token") {
        let credential = GcpCredential { bearer: token.to_owned() };
        builder = builder.with_credentials(Arc::new(StaticCredentialProvider::new(credential)));
    }
    if properties.flag("gcs.no-auth") == Some(true) {
        builder = builder.with_skip_signature(true);
    }
    Ok(builder.build()?)
}
