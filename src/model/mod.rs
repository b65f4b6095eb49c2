//! The vocabulary that every other folder shares: requests, labels, values, errors and metrics.

mod bound;
mod change_type;
mod duration;
mod error;
mod field_ids;
mod metrics;
mod options;
mod output;
mod policy;
mod pruning;
mod retry;
mod schema_change;
mod side;
mod stand_ins;
mod task;
mod text;
mod types;
mod value;
mod variant;
mod varint;

pub use bound::Bound;
pub use change_type::{ChangeType, Dialect};
pub(crate) use duration::parse_duration;
pub use error::{Detail, Error, Remedy, Result};
pub use field_ids::relabelled;
pub(crate) use field_ids::{child_fields, field_with_ids, path_to_field};
pub(crate) use metrics::Metrics;
pub use options::{ChangesOptions, Compactions, Deletes, Shape, Steps};
pub(crate) use output::{Label, MapOrder, Output, Pairing};
pub(crate) use policy::Policy;
pub(crate) use pruning::{ColumnBounds, Comparison, Evidence, Keep, Orderings, PruningPredicate};
pub use retry::{FIRST_RETRY_DELAY, default_retries};
#[cfg(any(feature = "s3", feature = "gcs", feature = "azure"))]
pub(crate) use retry::{REQUEST_PATIENCE, REQUEST_RETRIES};
pub(crate) use retry::{retry_delays, retrying};
pub use schema_change::{SchemaChange, SchemaChangeKind};
pub(crate) use side::{Side, Sides};
pub(crate) use stand_ins::{Spatial, SpatialNotes, UNKNOWN_STAND_IN, is_unknown, ordered_type};
pub(crate) use task::{blocking, spawn, timed};
pub use text::escape_controls;
pub(crate) use text::{one_of, printable, steers_terminal};
pub(crate) use types::{arrow_field, arrow_schema, arrow_type, batch_of, map_type, promotes};
pub(crate) use value::Value;
pub use variant::variant_to_json;
pub(crate) use variant::{MAX_VARIANT_DEPTH, is_variant, variant_fields};
pub(crate) use varint::{push_varints, take_varints};
