//! Asks a catalog to sign requests to S3, by the current protocol or the deprecated properties.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use moka::future::Cache;
use reqwest::header::{AUTHORIZATION, CACHE_CONTROL, HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;
use serde_json::json;
use url::Url;

use super::session::Session;
use crate::model::Result;
use crate::storage::{Headers, Properties, RemoteSigner, SignedRequest, UnsignedRequest};

/// How long a signature is used again if the catalog allows that, as in Iceberg Java.
const SIGNATURE_LIFE: Duration = Duration::from_secs(30);
const SIGNATURES_KEPT: u64 = 1000;

/// A table's `remote-signing-config`.
#[derive(Clone, Default, PartialEq, Deserialize)]
pub(super) struct SigningConfig {
    properties: Option<BTreeMap<String, String>>,
    headers: Option<Headers>,
}

pub(super) struct RestSigner {
    session: Arc<Session>,
    url: Url,
    headers: HeaderMap,
    properties: Option<BTreeMap<String, String>>,
    signatures: Cache<UnsignedRequest, SignedRequest>,
}

impl RestSigner {
    /// The signer that a table with these `properties` and this `config` asks for, if any.
    pub fn of_table(
        session: &Arc<Session>,
        table_url: &Url,
        properties: &Properties,
        config: Option<&SigningConfig>,
    ) -> Result<Option<Self>> {
        if !properties.asks_for_remote_signing().unwrap_or(config.is_some()) {
            return Ok(None);
        }
        let settings = &session.http.settings;
        if let Some(other) = properties.get("s3.signer").filter(|name| *name != "S3V4RestSigner") {
            return Err(settings.refused(format!("`s3.signer` is {other}, not S3V4RestSigner")));
        }
        let url = endpoint(settings.required("uri")?, table_url, properties, config.is_some());
        let url = Url::parse(&url)
            .map_err(|error| settings.refused(format!("its signer has no URL: {error}")))?;

        let config = config.cloned().unwrap_or_default();
        let invalid = || settings.refused("a header or token for its signer is not valid");
        let mut headers = HeaderMap::new();
        for (name, values) in config.headers.into_iter().flatten() {
            let name: HeaderName = name.parse().map_err(|_| invalid())?;
            headers.insert(name, values.join(", ").parse().map_err(|_| invalid())?);
        }
        // A catalog may give each table a token of its own.
        if let Some(token) =
            properties.get("token").filter(|t| Some(*t) != session.property("token"))
        {
            let login: HeaderValue = format!("Bearer {token}").parse().map_err(|_| invalid())?;
            headers.entry(AUTHORIZATION).or_insert(login);
        }
        headers.values_mut().for_each(|value| value.set_sensitive(true));
        Ok(Some(RestSigner {
            session: session.clone(),
            url,
            headers,
            properties: config.properties,
            signatures: Cache::builder()
                .max_capacity(SIGNATURES_KEPT)
                .time_to_live(SIGNATURE_LIFE)
                .build(),
        }))
    }
}

fn endpoint(catalog: &str, table_url: &Url, properties: &Properties, has_config: bool) -> String {
    let base = properties.first_of(&["signer.uri", "s3.signer.uri"]);
    let is_legacy = !has_config && properties.first_of(&["s3.signer", "s3.signer.uri"]).is_some();
    let of_table = format!("{table_url}/sign");
    let path = match properties.first_of(&["signer.endpoint", "s3.signer.endpoint"]) {
        Some(endpoint) if endpoint.contains("://") => return endpoint.to_owned(),
        Some(endpoint) => endpoint.trim().trim_start_matches('/'),
        None if is_legacy => "v1/aws/s3/sign",
        None if base.is_none() => return of_table,
        None => of_table.rfind("/v1/").map_or(of_table.as_str(), |at| &of_table[at + 1..]),
    };
    format!("{}/{path}", base.unwrap_or(catalog).trim_end_matches('/'))
}

#[async_trait]
impl RemoteSigner for RestSigner {
    async fn sign(&self, request: UnsignedRequest) -> Result<SignedRequest> {
        if let Some(signed) = self.signatures.get(&request).await {
            return Ok(signed);
        }
        // Without a `provider`, which older servers do not know, it is S3.
        let mut body = json!(request);
        if let Some(properties) = &self.properties {
            body["properties"] = json!(properties);
        }
        let answer = self.session.send(&self.url, self.headers.clone(), Some(&body)).await?;
        let signed: SignedRequest = self.session.http.parse(&answer, "a signed request")?;
        if answer.headers.get(CACHE_CONTROL).is_some_and(|control| control == "private") {
            self.signatures.insert(request, signed.clone()).await;
        }
        Ok(signed)
    }
}

impl fmt::Debug for RestSigner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RestSigner").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_generation_of_keys_names_the_endpoint() {
        let table = Url::parse("http://c/api/v1/namespaces/n/tables/t").unwrap();
        for (key, value, expected) in [
            ("s3.remote-signing-enabled", "true", "http://c/api/v1/namespaces/n/tables/t/sign"),
            ("signer.uri", "http://s/", "http://s/v1/namespaces/n/tables/t/sign"),
            ("signer.endpoint", "/v1/sign", "http://c/api/v1/sign"),
            ("signer.endpoint", "http://s/sign", "http://s/sign"),
            ("s3.signer", "S3V4RestSigner", "http://c/api/v1/aws/s3/sign"),
            ("s3.signer.uri", "http://s", "http://s/v1/aws/s3/sign"),
            ("s3.signer.endpoint", "v1/own", "http://c/api/v1/own"),
        ] {
            let properties = Properties::from_iter([(key, value)]);
            assert_eq!(endpoint("http://c/api/", &table, &properties, false), expected);
        }
    }
}
