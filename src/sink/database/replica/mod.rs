//! What a replica is in any database: its name, its columns, and a feed's rows in them.

mod migration;
mod refusal;
mod row_hash;
mod rows;
mod schema;
mod target;
mod text;

pub(super) use migration::{Migration, rename};
pub(super) use refusal::{KEY_REMEDY, Refusal, duplicate_key};
pub(super) use row_hash::row_hashes;
pub(super) use rows::{ColumnValues, Rows, events_with, shown};
pub(super) use schema::{Column, ReplicaSchema, ValueKind};
pub(super) use target::{POSITIONS, Target, TargetName, check_no_nul, name_list, quoted};
pub(super) use text::{Encode, OUT_OF_RANGE, Unfit, as_text, time_of_day};
