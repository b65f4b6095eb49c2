//! What the client, the scheduler and the executors must agree on.

use std::sync::Arc;

use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::{BallistaLogicalExtensionCodec, BallistaPhysicalExtensionCodec};
use datafusion::prelude::SessionConfig;
use datafusion_iceberg_changes::{Caches, ChangesLogicalCodec, ChangesPhysicalCodec};

/// Above Ballista's 16 MiB, since a stage's plan lists each pair of partitions that it shuffles.
pub const MAX_MESSAGE_BYTES: u32 = 256 << 20;

pub fn logical_codec() -> Arc<ChangesLogicalCodec> {
    Arc::new(ChangesLogicalCodec::new(Arc::new(BallistaLogicalExtensionCodec::default())))
}

pub fn physical_codec() -> Arc<ChangesPhysicalCodec> {
    Arc::new(ChangesPhysicalCodec::new(Arc::new(BallistaPhysicalExtensionCodec::default())))
}

/// The settings that a server starts each query from. Its queries share one set of caches.
pub fn server_config() -> ballista_core::ConfigProducer {
    let config = SessionConfig::new_with_ballista().with_extension(Arc::new(Caches::default()));
    Arc::new(move || config.clone())
}
