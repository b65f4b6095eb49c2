//! Which schema changes a reader may go through.

use std::str::FromStr;

use crate::model::{Error, Result};

/// The schema changes that a reader's replica is ready for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AcceptSchema {
    /// Drops, widenings and new columns without a default, which leave delivered values right.
    #[default]
    Compatible,
    /// Also the renames and defaults that lead to the schema with this id.
    Id(i32),
    /// Also all renames and defaults.
    Any,
    /// Also a name that passes to another column, since the replica goes by field id.
    ByFieldId,
}

impl FromStr for AcceptSchema {
    type Err = Error;

    /// Reads a schema's id, or `any`.
    fn from_str(text: &str) -> Result<Self> {
        if text.trim().eq_ignore_ascii_case("any") {
            return Ok(AcceptSchema::Any);
        }
        let wrong = |_| Error::invalid(format!("`{text}` is neither a schema's id nor `any`"));
        text.trim().parse().map(AcceptSchema::Id).map_err(wrong)
    }
}
