//! Extension codecs, with which an engine built on `datafusion-proto` runs feeds on other machines.
//!
//! No credential is encoded: whoever decodes reads the table through its own session's stores.

mod envelope;
mod logical;
mod physical;
mod request;

pub use logical::ChangesLogicalCodec;
pub use physical::ChangesPhysicalCodec;
