//! The store of one bucket: its endpoint, region and credentials.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::{ClientConfigKey, ObjectStore};
use url::Url;

use super::region;
use super::signing::RemotelySigning;
use crate::model::{Error, Result};
use crate::storage::cloud::aws::{AwsIdentity, DEFAULT_REGION, public_endpoint};
use crate::storage::cloud::http::{Redacting, is_plain_http, retries};
use crate::storage::cloud::lazy::LazyStore;
use crate::storage::cloud::properties::{BuildError, Properties};
use crate::storage::cloud::signer::RemoteSigner;

struct Bucket {
    name: String,
    /// Put before each key, since an `object_store` path cannot begin with a slash.
    slashes: String,
    properties: Properties,
    signer: Option<Arc<dyn RemoteSigner>>,
}

pub(in crate::storage::cloud) fn build(
    url: &Url,
    slashes: &str,
    properties: &Properties,
    signer: Option<Arc<dyn RemoteSigner>>,
) -> Result<Arc<dyn ObjectStore>, BuildError> {
    let name = url.host_str().ok_or("the URL names no bucket")?.to_owned();
    let (slashes, properties) = (slashes.to_owned(), properties.clone());
    let bucket = Arc::new(Bucket { name, slashes, properties, signer });
    Ok(Arc::new(LazyStore::new(Arc::new(move || {
        let bucket = bucket.clone();
        let failed =
            |error: Error| object_store::Error::Generic { store: "S3", source: error.into() };
        async move { bucket.open().await.map_err(failed) }.boxed()
    }))))
}

impl Bucket {
    async fn open(&self) -> Result<Arc<dyn ObjectStore>> {
        let identity = AwsIdentity::new(&self.properties, "s3");
        let builder = self.with_client_options(AmazonS3Builder::from_env())?;
        let endpoint = self.endpoint(&builder, &identity).await?;
        let mut region = identity.region().await.unwrap_or(DEFAULT_REGION.to_owned());
        if region.contains(char::is_control) {
            return Err(self.unusable("its region holds a control character"));
        }
        if region::is_in_doubt(&self.properties, endpoint.is_some()) {
            let host = endpoint.clone().map_or_else(|| public_endpoint("s3", &region), Ok)?;
            let found = region::look_up(&format!("{host}/{}", self.name), &builder).await?;
            region = found.unwrap_or(region);
        }
        let builder = self.with_address(builder, endpoint, &region)?;
        let builder = self.with_signature(builder, identity, &region)?;
        let store = builder.with_region(region).with_retry(retries()).build();
        Ok(Arc::new(store.map_err(|error| self.unusable(error))?))
    }

    fn with_client_options(&self, mut builder: AmazonS3Builder) -> Result<AmazonS3Builder> {
        if let Some(proxy) = self.properties.get("s3.proxy-uri") {
            builder = builder.with_proxy_url(proxy);
        }
        for (name, key) in [
            ("s3.connect-timeout", ClientConfigKey::ConnectTimeout),
            ("s3.request-timeout", ClientConfigKey::Timeout),
        ] {
            let Some(seconds) = self.properties.get(name) else { continue };
            let timeout = seconds.parse().ok().and_then(|s| Duration::try_from_secs_f64(s).ok());
            let timeout = timeout
                .ok_or_else(|| self.unusable(format!("`{name}` must be a number of seconds")))?;
            builder = builder.with_config(Key::Client(key), format!("{}ms", timeout.as_millis()));
        }
        Ok(builder)
    }

    /// `None` for Amazon's own service.
    async fn endpoint(
        &self,
        builder: &AmazonS3Builder,
        identity: &AwsIdentity,
    ) -> Result<Option<String>> {
        let mut endpoint = (self.properties.get("s3.endpoint").map(str::to_owned))
            .or_else(|| builder.get_config_value(&Key::S3Endpoint))
            .or_else(|| builder.get_config_value(&Key::Endpoint));
        if endpoint.is_none() {
            endpoint = identity.configured_endpoint("S3").await;
        }
        let Some(mut endpoint) = endpoint else { return Ok(None) };
        if !endpoint.contains("://") {
            endpoint.insert_str(0, "https://");
        }
        let parsed = Url::parse(&endpoint)
            .map_err(|error| self.unusable(format!("the endpoint is not a URL: {error}")))?;
        if parsed.password().is_some() {
            return Err(
                self.unusable("the endpoint cannot hold a password; set `s3.secret-access-key`")
            );
        }
        Ok(Some(parsed.as_str().trim_end_matches('/').to_owned()))
    }

    fn with_address(
        &self,
        builder: AmazonS3Builder,
        mut endpoint: Option<String>,
        region: &str,
    ) -> Result<AmazonS3Builder> {
        let mut builder = builder.with_bucket_name(format!("{}{}", self.name, self.slashes));
        let bucket_in_host = self.properties.flag("s3.force-virtual-addressing") == Some(true)
            && self.slashes.is_empty();
        if bucket_in_host || !self.slashes.is_empty() {
            builder = builder.with_virtual_hosted_style_request(bucket_in_host);
        }
        // `object_store` does not know the hosts in China.
        if endpoint.is_none() && region.starts_with("cn-") {
            endpoint = Some(public_endpoint("s3", region)?);
        }
        let Some(mut endpoint) = endpoint else { return Ok(builder) };
        if bucket_in_host {
            endpoint = endpoint.replacen("://", &format!("://{}.", self.name), 1);
            Url::parse(&endpoint)
                .map_err(|error| self.unusable(format!("the endpoint is not a URL: {error}")))?;
        }
        Ok(builder.with_allow_http(is_plain_http(&endpoint)).with_config(Key::S3Endpoint, endpoint))
    }

    fn with_signature(
        &self,
        builder: AmazonS3Builder,
        identity: AwsIdentity,
        region: &str,
    ) -> Result<AmazonS3Builder> {
        let connector = Redacting(self.properties.clone());
        let has_keys = identity.setting("access-key-id").is_some();
        let builder = builder.with_credentials(Arc::new(identity));
        if let Some(signer) = self.signer.clone() {
            let signing = RemotelySigning { connector, signer, region: region.to_owned() };
            return Ok(builder.with_skip_signature(true).with_http_connector(signing));
        }
        let builder = builder.with_http_connector(connector);
        if self.properties.flag("s3.anonymous") == Some(true) {
            return Ok(builder.with_skip_signature(true));
        }
        if self.properties.asks_for_remote_signing() == Some(true) && !has_keys {
            return Err(self.unusable(
                "remote signing is on, and works only for a table that a REST catalog names",
            ));
        }
        Ok(builder)
    }

    fn unusable(&self, problem: impl ToString) -> Error {
        let problem = self.properties.redact(&problem.to_string());
        Error::invalid(format!("cannot open the store s3://{}: {problem}", self.name))
    }
}
