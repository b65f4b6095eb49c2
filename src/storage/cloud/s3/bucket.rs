//! The store of one bucket: its endpoint, region and credentials.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::client::Certificate;
use object_store::{ClientConfigKey, ObjectStore};
use url::Url;

use super::region;
use super::signing::RemotelySigning;
use crate::model::{Error, Result, retrying};
use crate::storage::cloud::aws::{AwsIdentity, DEFAULT_REGION, public_endpoint};
use crate::storage::cloud::http::{StoreConnector, is_plain_http, retries};
use crate::storage::cloud::login::Login;
use crate::storage::cloud::properties::{BuildError, Properties, is_true};
use crate::storage::cloud::signed_store::{Opened, SignedStore};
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
    Ok(Arc::new(SignedStore::new(move || {
        let bucket = bucket.clone();
        async move { bucket.open().await }
    })))
}

impl Bucket {
    async fn open(&self) -> Result<Opened<AwsIdentity>> {
        let identity = AwsIdentity::new(&self.properties, "s3");
        let authorities = identity.authorities(Certificate::from_pem_bundle).await?;
        let connector = StoreConnector { properties: self.properties.clone(), authorities };
        let builder = self.with_client_options(AmazonS3Builder::from_env())?;
        let endpoint = self.endpoint(&builder, &identity).await?;
        let mut region = likely_region(&identity, endpoint.is_some()).await;
        if region.contains(char::is_control) {
            return Err(self.unusable("its region holds a control character"));
        }
        if region::is_in_doubt(&self.properties, endpoint.is_some()) {
            let host = match endpoint.clone() {
                Some(endpoint) => endpoint,
                None => public_endpoint("s3", &region).await?,
            };
            let url = format!("{host}/{}", self.name);
            let found = retrying(|| region::look_up(&url, &builder, &connector)).await?;
            region = found.unwrap_or(region);
        }
        let builder = self.with_address(builder, endpoint, &region).await?;
        let has_keys = identity.setting("access-key-id").is_some();
        let builder = self.with_signature(builder, connector, has_keys, &region)?;
        let is_signed = !is_on(&builder, Key::SkipSignature);
        let login = Arc::new(Login::new(identity));
        let store =
            builder.with_credentials(login.clone()).with_region(region).with_retry(retries());
        let store = Arc::new(store.build().map_err(|error| self.unusable(error))?);
        Ok(Opened { store, login: is_signed.then_some(login) })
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

    async fn with_address(
        &self,
        builder: AmazonS3Builder,
        mut endpoint: Option<String>,
        region: &str,
    ) -> Result<AmazonS3Builder> {
        let mut builder = builder.with_bucket_name(format!("{}{}", self.name, self.slashes));
        let mut bucket_in_host = self.properties.flag("s3.force-virtual-addressing") == Some(true)
            && self.slashes.is_empty();
        if bucket_in_host || !self.slashes.is_empty() {
            builder = builder.with_virtual_hosted_style_request(bucket_in_host);
        }
        if endpoint.is_none() {
            // `object_store` knows the hosts of this one domain.
            let public = public_endpoint("s3", region).await?;
            endpoint = Some(public).filter(|public| !public.ends_with(".amazonaws.com"));
            bucket_in_host = is_on(&builder, Key::VirtualHostedStyleRequest);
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
        connector: StoreConnector,
        has_keys: bool,
        region: &str,
    ) -> Result<AmazonS3Builder> {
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

/// AWS is first asked in the catalog's region, since the user's may be in another partition.
async fn likely_region(identity: &AwsIdentity, has_endpoint: bool) -> String {
    match (identity.given_region(), identity.region_of_catalog()) {
        (None, Some(of_catalog)) if !has_endpoint => of_catalog.to_owned(),
        _ => identity.region().await.unwrap_or(DEFAULT_REGION.to_owned()),
    }
}

fn is_on(builder: &AmazonS3Builder, key: Key) -> bool {
    builder.get_config_value(&key).is_some_and(|value| is_true(&value))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The endpoint that a store would get. No store is built.
    async fn address(properties: &[(&str, &str)], builder: AmazonS3Builder) -> Option<String> {
        let properties = Properties::from_iter(properties.iter().copied());
        let region = likely_region(&AwsIdentity::new(&properties, "s3"), false).await;
        let bucket = Bucket { name: "lake".into(), slashes: "".into(), properties, signer: None };
        let builder = bucket.with_address(builder, None, &region).await.unwrap();
        builder.get_config_value(&Key::S3Endpoint)
    }

    #[tokio::test]
    async fn a_bucket_is_in_the_partition_of_its_region_or_of_its_catalog() {
        let plain = AmazonS3Builder::new;
        assert_eq!(address(&[("s3.region", "us-gov-west-1")], plain()).await, None);
        for key in ["s3.region", "client.region", "glue.region", "rest.signing-region"] {
            let found = address(&[(key, "eusc-de-east-1")], plain()).await;
            assert_eq!(found.unwrap(), "https://s3.eusc-de-east-1.amazonaws.eu");
        }
        let in_host = plain().with_virtual_hosted_style_request(true);
        let found = address(&[("s3.region", "cn-north-1"), ("glue.region", "us-east-1")], in_host);
        assert_eq!(found.await.unwrap(), "https://lake.s3.cn-north-1.amazonaws.com.cn");
    }
}
