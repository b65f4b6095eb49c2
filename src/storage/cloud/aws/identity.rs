//! Who we are to AWS: by the properties, or else as `aws-config` finds it.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::{ProvideRegion, RegionProviderChain};
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::sts::AssumeRoleProvider;
use aws_config::{BehaviorVersion, ConfigLoader, Region};
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_types::service_config::ServiceConfigKey;
use chrono::{DateTime, Utc};
use futures::FutureExt;
use itertools::Itertools;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use tracing::Dispatch;
use tracing::instrument::WithSubscriber;

use super::connector::http_client;
use super::names::DEFAULT_REGION;
use crate::model::{Error, Result};
use crate::storage::cloud::properties::Properties;
use crate::storage::object::causes;
use crate::storage::renewing::{Expiring, Renewing};

/// The AWS settings of one service, with credentials that are renewed before they end.
pub(crate) struct AwsIdentity {
    properties: Properties,
    /// How the service's own properties begin. Each falls back to its `client.` form.
    family: &'static str,
    keys: Renewing<Keys>,
}

struct Keys {
    credential: Arc<AwsCredential>,
    expiry: Option<DateTime<Utc>>,
}

impl Expiring for Keys {
    fn expiry(&self) -> Option<DateTime<Utc>> {
        self.expiry
    }
}

impl AwsIdentity {
    pub fn new(properties: &Properties, family: &'static str) -> Self {
        AwsIdentity { properties: properties.clone(), family, keys: Renewing::new(None) }
    }

    pub fn setting(&self, name: &str) -> Option<&str> {
        self.properties.first_of(&[&format!("{}.{name}", self.family), &format!("client.{name}")])
    }

    /// From the properties, the variables or the profile.
    pub async fn region(&self) -> Option<String> {
        let given = self.setting("region").map(|region| Region::new(region.to_owned()));
        let chain = RegionProviderChain::first_try(given)
            .or_else(EnvironmentVariableRegionProvider::new())
            .or_else(self.region_in_profile());
        quietly(chain.region()).await.map(|region| region.to_string())
    }

    /// The URL that the variables or the profile give for `service`, as in `AWS_ENDPOINT_URL_GLUE`.
    pub async fn configured_endpoint(&self, service: &str) -> Option<String> {
        let loader = self.loader(Region::from_static(DEFAULT_REGION)).no_credentials();
        let config = quietly(loader.load()).await;
        let key = ServiceConfigKey::builder().service_id(service).env("AWS_ENDPOINT_URL");
        let own = config.service_config()?.load_config(key.profile("endpoint_url").build().ok()?);
        own.or(config.endpoint_url().map(str::to_owned))
    }

    pub async fn credential(&self) -> Result<Arc<AwsCredential>> {
        Ok(self.keys.current(self.fetch()).await?.credential.clone())
    }

    /// Reads the files anew each time, since other programs rotate the keys in them.
    async fn fetch(&self) -> Result<Keys> {
        let found = quietly(self.find(self.given_keys()?)).await;
        let found = found.map_err(|error| self.failed(&error))?;
        let credential = AwsCredential {
            key_id: found.access_key_id().to_owned(),
            secret_key: found.secret_access_key().to_owned(),
            token: found.session_token().map(str::to_owned),
        };
        // The signer panics on what a header cannot hold.
        if credential
            .token
            .iter()
            .chain([&credential.key_id])
            .any(|text| text.contains(char::is_control))
        {
            return Err(Error::invalid(
                "the AWS key id or session token holds a line break or another control character",
            ));
        }
        Ok(Keys { credential: Arc::new(credential), expiry: found.expiry().map(Into::into) })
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

    async fn find(&self, given: Option<Credentials>) -> Result<Credentials, CredentialsError> {
        let region = Region::new(self.region().await.unwrap_or(DEFAULT_REGION.to_owned()));
        let own = match given {
            Some(given) => given,
            None => self.discover(region.clone()).await?,
        };
        // PyIceberg assumes `client.role-arn` for files, and not for catalogs.
        let Some(role) = self.setting("role-arn").filter(|_| self.family == "s3") else {
            return Ok(own);
        };
        let assumed = AssumeRoleProvider::builder(role)
            .session_name(self.setting("role-session-name").unwrap_or("iceberg-changes"))
            .configure(&self.loader(region).credentials_provider(own).load().await);
        assumed.build().await.provide_credentials().await
    }

    async fn discover(&self, region: Region) -> Result<Credentials, CredentialsError> {
        // A profile that a property names outranks the variables, as in boto3.
        if let Some(name) = self.setting("profile-name") {
            let config = ProviderConfig::without_region().with_region(Some(region.clone()));
            let profile = ProfileFileCredentialsProvider::builder()
                .configure(&config.with_http_client(http_client()))
                .profile_name(name)
                .build();
            let found = profile.provide_credentials().await;
            // One that only names a region leaves the keys to the rest. A misspelt one does not.
            let has_no_keys = matches!(found, Err(CredentialsError::CredentialsNotLoaded(_)));
            if !has_no_keys || self.region_in_profile().region().await.is_none() {
                return found;
            }
        }
        let chain = self.loader(region).load().await.credentials_provider();
        chain.ok_or_else(CredentialsError::not_loaded_no_source)?.provide_credentials().await
    }

    /// With a region, it does not ask the instance for one.
    fn loader(&self, region: Region) -> ConfigLoader {
        let loader = aws_config::defaults(BehaviorVersion::latest());
        let loader = loader.region(region).http_client(http_client());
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
        let first_line = |text: String| text.lines().next().unwrap_or_default().to_owned();
        let reasons = causes(error).skip(1).map(|cause| first_line(cause.to_string()));
        let reasons = self.properties.redact(&reasons.unique().join(": "));
        let problem = format!("cannot get AWS credentials: {reasons}");
        let may_pass = matches!(error, CredentialsError::ProviderTimedOut(_))
            || causes(error).any(|cause| cause.is::<ConnectorError>());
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

#[async_trait]
impl CredentialProvider for AwsIdentity {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let failed =
            |error: Error| object_store::Error::Generic { store: "S3", source: error.into() };
        self.credential().await.map_err(failed)
    }
}

impl fmt::Debug for AwsIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AwsIdentity").finish_non_exhaustive()
    }
}
