//! Amazon S3 and stores that speak its protocol.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use object_store::{ClientConfigKey, StaticCredentialProvider};
use url::Url;

use super::http::{Redacting, is_plain_http, retries};
use super::properties::{BuildError, Properties};

/// A store that puts `slashes` before each key, which an `object_store` path cannot begin with.
pub(super) fn build(
    url: &Url,
    slashes: &str,
    properties: &Properties,
) -> Result<AmazonS3, BuildError> {
    let bucket = &format!("{}{slashes}", url.host_str().ok_or("the URL names no bucket")?);
    let mut builder = AmazonS3Builder::from_env()
        .with_bucket_name(bucket)
        .with_retry(retries())
        .with_http_connector(Redacting(properties.clone()));
    if let Some(region) = setting(properties, "region") {
        builder = builder.with_region(region);
    }
    if let Some(proxy) = properties.get("s3.proxy-uri") {
        builder = builder.with_proxy_url(proxy);
    }
    for (name, key) in [
        ("s3.connect-timeout", ClientConfigKey::ConnectTimeout),
        ("s3.request-timeout", ClientConfigKey::Timeout),
    ] {
        if let Some(seconds) = properties.get(name) {
            let timeout = seconds.parse().ok().and_then(|s| Duration::try_from_secs_f64(s).ok());
            let timeout = timeout.ok_or_else(|| format!("`{name}` must be a number of seconds"))?;
            builder = builder.with_config(Key::Client(key), format!("{}ms", timeout.as_millis()));
        }
    }
    let builder = with_endpoint(builder, bucket, properties)?;
    Ok(with_credentials(builder, properties)?.build()?)
}

/// A property that has both an `s3.` and a `client.` form.
fn setting<'a>(properties: &'a Properties, name: &str) -> Option<&'a str> {
    properties.first_of(&[&format!("s3.{name}"), &format!("client.{name}")])
}

fn with_endpoint(
    mut builder: AmazonS3Builder,
    bucket: &str,
    properties: &Properties,
) -> Result<AmazonS3Builder, BuildError> {
    let bucket_in_host = properties.flag("s3.force-virtual-addressing") == Some(true);
    let bucket_in_host = bucket_in_host && !bucket.ends_with('/');
    if bucket_in_host || bucket.ends_with('/') {
        builder = builder.with_virtual_hosted_style_request(bucket_in_host);
    }
    let endpoint = (properties.get("s3.endpoint").map(str::to_owned))
        .or_else(|| builder.get_config_value(&Key::S3Endpoint))
        .or_else(|| builder.get_config_value(&Key::Endpoint));
    let Some(mut endpoint) = endpoint else { return Ok(builder) };
    if !endpoint.contains("://") {
        endpoint.insert_str(0, "https://");
    }
    if bucket_in_host {
        endpoint = endpoint.replacen("://", &format!("://{bucket}."), 1);
    }
    let parsed = Url::parse(&endpoint).map_err(|e| format!("the endpoint is not a URL: {e}"))?;
    if parsed.password().is_some() {
        return Err("the endpoint cannot hold a password; set `s3.secret-access-key`".into());
    }
    let builder = builder.with_allow_http(is_plain_http(&endpoint));
    Ok(builder.with_config(Key::S3Endpoint, parsed.as_str().trim_end_matches('/')))
}

fn with_credentials(
    builder: AmazonS3Builder,
    properties: &Properties,
) -> Result<AmazonS3Builder, BuildError> {
    if properties.flag("s3.anonymous") == Some(true) {
        return Ok(builder.with_skip_signature(true));
    }
    match (setting(properties, "access-key-id"), setting(properties, "secret-access-key")) {
        // Set as a whole, so that a session token in the environment does not join other keys.
        (Some(key_id), Some(secret_key)) => {
            let credential = AwsCredential {
                key_id: key_id.to_owned(),
                secret_key: secret_key.to_owned(),
                token: setting(properties, "session-token").map(str::to_owned),
            };
            Ok(builder.with_credentials(Arc::new(StaticCredentialProvider::new(credential))))
        }
        (None, None) => {
            let has_keys = builder.get_config_value(&Key::AccessKeyId).is_some();
            let mut unsupported = ["profile-name", "role-arn", "signer"].into_iter();
            match unsupported.find(|name| setting(properties, name).is_some()) {
                Some(name) if !has_keys => Err(format!(
                    "`s3.{name}` is not supported; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
                )
                .into()),
                _ => Ok(builder),
            }
        }
        _ => Err("`s3.access-key-id` and `s3.secret-access-key` must be set together".into()),
    }
}
