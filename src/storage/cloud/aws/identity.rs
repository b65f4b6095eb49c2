//! Who we are to AWS: by the properties, or else as `aws-config` finds it.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::{ProvideRegion, RegionProviderChain};
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::sts::AssumeRoleProvider;
use aws_config::{BehaviorVersion, ConfigLoader, Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_smithy_runtime_api::client::http::SharedHttpClient;
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_types::service_config::ServiceConfigKey;
use futures::FutureExt;
use itertools::Itertools;
use object_store::aws::AwsCredential;
use reqwest::Certificate;
use tracing::Dispatch;
use tracing::instrument::WithSubscriber;

use super::connector::http_client;
use super::names::DEFAULT_REGION;
use crate::model::{Error, Result};
use crate::storage::answer::{causes, first_line};
use crate::storage::cloud::login::{Found, Identity};
use crate::storage::cloud::properties::Properties;
use crate::storage::pem::read_pem;

/// Where a catalog is, which is where its files are likely to be.
const CATALOG_REGIONS: [&str; 2] = ["rest.signing-region", "glue.region"];

/// The AWS settings of one service.
pub(crate) struct AwsIdentity {
    properties: Properties,
    /// How the service's own properties begin. Each falls back to its `client.` form.
    family: &'static str,
}

impl AwsIdentity {
    pub fn new(properties: &Properties, family: &'static str) -> Self {
        AwsIdentity { properties: properties.clone(), family }
    }

    pub fn setting(&self, name: &str) -> Option<&str> {
        self.properties.first_of(&[&format!("{}.{name}", self.family), &format!("client.{name}")])
    }

    /// The property that outranks every other source of the region.
    pub fn region_key(&self) -> String {
        match self.family {
            "rest" => "rest.signing-region".to_owned(),
            family => format!("{family}.region"),
        }
    }

    /// The region that the properties give this service.
    pub fn given_region(&self) -> Option<&str> {
        self.properties.get(&self.region_key()).or(self.setting("region"))
    }

    pub fn region_of_catalog(&self) -> Option<&str> {
        self.properties.first_of(&CATALOG_REGIONS)
    }

    /// From the properties, the variables or the profile, or else the catalog's.
    pub async fn region(&self) -> Option<String> {
        let named = |name: Option<&str>| name.map(|name| Region::new(name.to_owned()));
        let chain = RegionProviderChain::first_try(named(self.given_region()))
            .or_else(EnvironmentVariableRegionProvider::new())
            .or_else(self.region_in_profile())
            .or_else(named(self.region_of_catalog()));
        quietly(chain.region()).await.map(|region| region.to_string())
    }

    /// The URL that the variables or the profile give for `service`, as in `AWS_ENDPOINT_URL_GLUE`.
    pub async fn configured_endpoint(&self, service: &str) -> Option<String> {
        let config = self.shared_config().await;
        let own = configured(&config, service, "AWS_ENDPOINT_URL", "endpoint_url");
        own.or(config.endpoint_url().map(str::to_owned))
    }

    /// The authorities in `AWS_CA_BUNDLE` or the profile's `ca_bundle`, as `parse` reads them.
    pub async fn authorities<C, E: fmt::Display>(
        &self,
        parse: impl FnOnce(&[u8]) -> Result<Vec<C>, E>,
    ) -> Result<Vec<C>> {
        let path = configured(&self.shared_config().await, "", "AWS_CA_BUNDLE", "ca_bundle");
        let Some(path) = path.filter(|path| !path.is_empty()) else { return Ok(Vec::new()) };
        let unusable = |problem: &dyn fmt::Display| {
            Error::invalid(format!(
                "cannot read {path}, which AWS_CA_BUNDLE or the profile's `ca_bundle` names: {problem}"
            ))
        };
        let pem = read_pem(&path).map_err(|error| unusable(&error))?;
        let authorities = parse(&pem).map_err(|error| unusable(&error))?;
        if authorities.is_empty() {
            return Err(unusable(&"it holds no certificate in PEM"));
        }
        Ok(authorities)
    }

    /// The variables and the profile. Loading them makes no request.
    async fn shared_config(&self) -> SdkConfig {
        let loader = self.loader(Region::from_static(DEFAULT_REGION), &http_client(Vec::new()));
        quietly(loader.no_credentials().load()).await
    }

    /// They count as a whole, so that a session token in the environment does not join them.
    fn given_keys(&self) -> Result<Option<Credentials>> {
        match (self.setting("access-key-id"), self.setting("secret-access-key")) {
            (Some(id), Some(secret)) => {
                let token = self.setting("session-token").map(str::to_owned);
                Ok(Some(Credentials::new(id, secret, token, None, "properties")))
            }
            (None, None) => Ok(None),
            _ => Err(Error::invalid(format!(
                "`{0}.access-key-id` and `{0}.secret-access-key` must be set together",
                self.family
            ))),
        }
    }

    async fn credentials(
        &self,
        given: Option<Credentials>,
        client: &SharedHttpClient,
    ) -> Result<Credentials, CredentialsError> {
        let region = Region::new(self.region().await.unwrap_or(DEFAULT_REGION.to_owned()));
        let own = match given {
            Some(given) => given,
            None => self.discover(region.clone(), client).await?,
        };
        // PyIceberg assumes `client.role-arn` for files, and not for catalogs.
        let Some(role) = self.setting("role-arn").filter(|_| self.family == "s3") else {
            return Ok(own);
        };
        let assumed = AssumeRoleProvider::builder(role)
            .session_name(self.setting("role-session-name").unwrap_or("iceberg-changes"))
            .configure(&self.loader(region, client).credentials_provider(own).load().await);
        assumed.build().await.provide_credentials().await
    }

    async fn discover(
        &self,
        region: Region,
        client: &SharedHttpClient,
    ) -> Result<Credentials, CredentialsError> {
        // A profile that a property names outranks the variables, as in boto3.
        if let Some(name) = self.setting("profile-name") {
            let config = ProviderConfig::without_region().with_region(Some(region.clone()));
            let profile = ProfileFileCredentialsProvider::builder()
                .configure(&config.with_http_client(client.clone()))
                .profile_name(name)
                .build();
            let found = profile.provide_credentials().await;
            // One that only names a region leaves the keys to the rest. A misspelt one does not.
            let has_no_keys = matches!(found, Err(CredentialsError::CredentialsNotLoaded(_)));
            if !has_no_keys || self.region_in_profile().region().await.is_none() {
                return found;
            }
        }
        let chain = self.loader(region, client).load().await.credentials_provider();
        chain.ok_or_else(CredentialsError::not_loaded_no_source)?.provide_credentials().await
    }

    /// With a region, it does not ask the instance for one.
    fn loader(&self, region: Region, client: &SharedHttpClient) -> ConfigLoader {
        let loader = aws_config::defaults(BehaviorVersion::latest());
        let loader = loader.region(region).http_client(client.clone());
        match self.setting("profile-name") {
            Some(name) => loader.profile_name(name),
            None => loader,
        }
    }

    fn region_in_profile(&self) -> ProfileFileRegionProvider {
        match self.setting("profile-name") {
            Some(name) => ProfileFileRegionProvider::builder().profile_name(name).build(),
            None => ProfileFileRegionProvider::new(),
        }
    }

    /// The error is not kept as the cause, since its `Debug` shows whole responses.
    fn failed(&self, error: &CredentialsError) -> Error {
        let family = self.family;
        if let CredentialsError::CredentialsNotLoaded(_) = error {
            return Error::invalid(match self.setting("profile-name") {
                Some(name) => format!("the AWS profile `{name}` is missing or has no credentials"),
                None => format!(
                    "there are no AWS credentials; set AWS_PROFILE, or \
                     `{family}.access-key-id` and `{family}.secret-access-key`"
                ),
            });
        }
        // Later lines may quote the signed request.
        let reasons = causes(error).skip(1).map(|cause| first_line(&cause.to_string()).to_owned());
        let reasons = self.properties.redact(&reasons.unique().join(": "));
        let problem = format!("cannot get AWS credentials: {reasons}");
        let may_pass = matches!(error, CredentialsError::ProviderTimedOut(_))
            || causes(error).any(|cause| cause.is::<ConnectorError>())
            || reasons.contains("Throttling");
        if may_pass {
            Error::unavailable(format!("{problem}; retry"))
        } else {
            Error::invalid(format!("{problem}; check the profile or role, or log in again"))
        }
    }
}

/// AWS's crates log requests and responses, with their tokens.
fn quietly<'a, T>(work: impl Future<Output = T> + Send + 'a) -> impl Future<Output = T> + Send {
    work.boxed().with_subscriber(Dispatch::none())
}

fn configured(config: &SdkConfig, service: &str, variable: &str, key: &str) -> Option<String> {
    let key = ServiceConfigKey::builder().service_id(service).env(variable).profile(key);
    config.service_config()?.load_config(key.build().ok()?)
}

#[async_trait]
impl Identity for AwsIdentity {
    type Credential = AwsCredential;

    async fn find(&self) -> Result<Found<AwsCredential>> {
        let client = http_client(self.authorities(Certificate::from_pem_bundle).await?);
        let found = quietly(self.credentials(self.given_keys()?, &client)).await;
        let found = found.map_err(|error| self.failed(&error))?;
        let credential = AwsCredential {
            key_id: found.access_key_id().to_owned(),
            secret_key: found.secret_access_key().to_owned(),
            token: found.session_token().map(str::to_owned),
        };
        // The signer panics on what a header cannot hold.
        let is_unfit = |text: &str| text.contains(char::is_control);
        if is_unfit(&credential.key_id) || credential.token.as_deref().is_some_and(is_unfit) {
            return Err(Error::invalid(
                "the AWS key id or session token holds a line break or another control character",
            ));
        }
        Ok(Found { credential: Arc::new(credential), expiry: found.expiry().map(Into::into) })
    }
}
