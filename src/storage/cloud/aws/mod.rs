//! What S3, Glue and signed REST catalogs share: AWS's configuration and credentials.

// Which of these have a caller depends on the cargo features.
#![cfg_attr(not(feature = "lakes"), allow(dead_code, unused_imports))]

mod connector;
mod identity;
mod names;

pub(crate) use identity::AwsIdentity;
pub(crate) use names::{DEFAULT_REGION, check_aws_name, public_endpoint};
