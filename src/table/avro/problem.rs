//! How decoding fails.

use std::borrow::Cow;

/// Why bytes are not the Avro that they should be.
pub(in crate::table) type Problem = Cow<'static, str>;
pub(in crate::table) type Decoded<T> = Result<T, Problem>;
