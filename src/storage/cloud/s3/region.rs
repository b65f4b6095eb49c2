//! Asks S3 which region a bucket is in.

use itertools::Itertools;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::{HttpConnector, HttpRequest, HttpRequestBody};
use object_store::{ClientConfigKey as Key, ClientOptions};
use reqwest::Method;

use crate::model::{Error, Result};
use crate::storage::answer::causes;
use crate::storage::cloud::aws::check_aws_name;
use crate::storage::cloud::http::{StoreConnector, is_busy};
use crate::storage::cloud::properties::Properties;

/// A region in the variables or the profile is the user's, and need not be the bucket's.
pub(super) fn is_in_doubt(properties: &Properties, has_endpoint: bool) -> bool {
    let has_region = properties.first_of(&["s3.region", "client.region"]).is_some();
    let is_asked = |key| properties.flag(key) == Some(true);
    (!has_region && !has_endpoint)
        || is_asked("s3.resolve-region")
        || is_asked("s3.cross-region-access-enabled")
}

/// Any region's host names the right one, also when it redirects or refuses an unsigned request.
pub(super) async fn look_up(
    bucket_url: &str,
    store: &AmazonS3Builder,
    connector: &StoreConnector,
) -> Result<Option<String>> {
    let mut options = ClientOptions::new().with_allow_http(true);
    for key in [
        Key::ProxyUrl,
        Key::ProxyCaCertificate,
        Key::ProxyExcludes,
        Key::AllowInvalidCertificates,
        Key::ConnectTimeout,
        Key::Timeout,
    ] {
        if let Some(value) = store.get_config_value(&AmazonS3ConfigKey::Client(key)) {
            options = options.with_config(key, value);
        }
    }
    // The store reports settings that are unusable.
    let (Ok(client), Ok(uri)) = (connector.connect(&options), bucket_url.parse()) else {
        return Ok(None);
    };
    let mut request = HttpRequest::new(HttpRequestBody::empty());
    (*request.method_mut(), *request.uri_mut()) = (Method::HEAD, uri);
    let failed = |problem: String| {
        Error::unavailable(format!(
            "cannot look up the region of {bucket_url}: {problem}; set `s3.region`, or retry"
        ))
    };
    let response = client.execute(request).await;
    let response = response.map_err(|error| failed(causes(&error).skip(1).join(": ")))?;
    let region = response.headers().get("x-amz-bucket-region").and_then(|name| name.to_str().ok());
    match region {
        Some(region) => check_aws_name(region).map(|()| Some(region.to_owned())),
        None if is_busy(response.status()) => Err(failed(response.status().to_string())),
        None => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_region_or_an_endpoint_settles_it() {
        let given = |key: &str| Properties::from_iter([(key, "true")]);
        assert!(is_in_doubt(&Properties::default(), false));
        assert!(!is_in_doubt(&Properties::default(), true));
        assert!(!is_in_doubt(&given("client.region"), false));
        assert!(is_in_doubt(&given("s3.resolve-region"), true));
    }
}
