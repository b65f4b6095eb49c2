//! What a stream yields.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use iceberg::spec::NestedFieldRef;

use super::cursor::Cursor;
use crate::model::SchemaChange;

/// What a [`ChangeFeed`](crate::ChangeFeed) yields: `Start`, then `Begin`, any `Rows` and `End`
/// for each step.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum FeedEvent {
    /// The table and the request are valid.
    Start {
        /// The schema of the first step, if there is one.
        schema: SchemaRef,
        /// Where the stream starts, with `from` resolved.
        cursor: Cursor,
    },
    /// A step starts.
    Begin(FeedStep),
    /// Rows of the current step, in apply order. `_change_ordinal` counts the stream's steps.
    Rows(RecordBatch),
    /// Drop everything since `Begin`: reading failed, and starts over.
    /// Comes only after [`with_discards`](crate::ChangeFeed::with_discards).
    Discard,
    /// The step is complete.
    End(Cursor),
    /// A poll of a followed branch found nothing new.
    Idle,
}

/// A step that is about to be delivered.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FeedStep {
    /// The table's [name](crate::TableSource::name).
    pub table: String,
    /// The schema of its rows, which follows the table's from one step to the next. The table's
    /// fields, at every depth, have their id in the metadata key `PARQUET:field_id`.
    pub schema: SchemaRef,
    /// The table's columns in those rows.
    pub columns: Vec<NestedFieldRef>,
    /// The ids of the fields by which updates are paired; empty if no key pairs them.
    pub key_field_ids: Vec<i32>,
    /// The ids of the table's identifier fields, in order.
    pub identifier_field_ids: Vec<i32>,
    /// How `columns` differ from those of the step before.
    pub schema_changes: Vec<SchemaChange>,
    /// Whether its rows replace all that the replica holds.
    /// Comes only after [`with_reloads`](crate::ChangeFeed::with_reloads).
    pub is_reload: bool,
    /// The snapshot that it starts from; `None` for the empty table.
    pub base_snapshot_id: Option<i64>,
    /// The cursor once it has ended.
    pub cursor: Cursor,
    /// How many more steps are known to follow.
    pub steps_left: usize,
}
