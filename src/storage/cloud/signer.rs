//! Remote signing: a catalog signs each request to S3, so that its readers hold no keys.

#![cfg_attr(not(all(feature = "s3", feature = "rest-catalog")), allow(dead_code))]

use std::collections::BTreeMap;
use std::fmt::Debug;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::model::Result;

#[async_trait]
pub(crate) trait RemoteSigner: Debug + Send + Sync {
    async fn sign(&self, request: UnsignedRequest) -> Result<SignedRequest>;
}

/// The values of each header.
pub(crate) type Headers = BTreeMap<String, Vec<String>>;

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
pub(crate) struct UnsignedRequest {
    pub region: String,
    pub method: String,
    pub uri: String,
    pub headers: Headers,
}

#[derive(Clone, Deserialize)]
pub(crate) struct SignedRequest {
    pub uri: String,
    pub headers: Headers,
}
