//! How decoding fails.

use std::borrow::Cow;

/// Why bytes are not the Avro that they should be.
pub(crate) type Problem = Cow<'static, str>;
pub(crate) type Decoded<T> = Result<T, Problem>;
