//! What a reader needs of a REST catalog's answers.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value as Json;
use serde_json::value::RawValue;

use super::signer::SigningConfig;
use crate::storage::Properties;

/// Properties as servers send them: maybe null, and with values that are not all strings.
#[derive(Default, Deserialize)]
pub(super) struct SentProperties(Option<BTreeMap<String, Json>>);

impl From<SentProperties> for Properties {
    fn from(sent: SentProperties) -> Self {
        let pairs = sent.0.into_iter().flatten().filter_map(|(key, value)| match value {
            Json::Null => None,
            Json::String(text) => Some((key, text)),
            other => Some((key, other.to_string())),
        });
        pairs.collect()
    }
}

#[derive(Deserialize)]
pub(super) struct ConfigResponse {
    #[serde(default)]
    pub defaults: SentProperties,
    #[serde(default)]
    pub overrides: SentProperties,
    /// Some gateways report an error with status 200.
    pub error: Option<Json>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct TableResponse<'a> {
    pub metadata_location: Option<String>,
    #[serde(borrow)]
    pub metadata: &'a RawValue,
    #[serde(default)]
    pub config: SentProperties,
    pub storage_credentials: Option<Vec<StorageCredential>>,
    pub remote_signing_config: Option<SigningConfig>,
    /// A row filter and column masks, which a reader must apply or else fail.
    pub read_restrictions: Option<BTreeMap<String, Json>>,
}

#[derive(Deserialize)]
pub(super) struct StorageCredential {
    pub prefix: String,
    #[serde(default)]
    pub config: SentProperties,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct ListResponse {
    pub identifiers: Option<Vec<TableName>>,
    pub namespaces: Option<Vec<Vec<String>>>,
    pub next_page_token: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct TableName {
    pub name: String,
}
