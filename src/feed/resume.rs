//! Whether a reader can go on from its cursor and still equal the table.

use iceberg::spec::{NestedFieldRef, Type};

use super::Cursor;
use super::cursor::fingerprint;
use crate::model::{ChangesOptions, Error, Result};
use crate::request::BoundFeed;
use crate::table::LoadedTable;

/// Checks that `cursor` was made for this table and these options.
pub(super) fn check_identity(
    cursor: &Cursor,
    table: &LoadedTable,
    options: &ChangesOptions,
) -> Result<()> {
    if cursor.version != Cursor::VERSION {
        let version = cursor.version;
        return Err(Error::invalid(format!("a cursor of version {version} needs a newer release")));
    }
    // A v1 table without a UUID gets one at its next commit by a newer writer.
    if let Some(expected) = cursor.table_uuid.as_deref()
        && !table.uuid().is_some_and(|uuid| uuid.eq_ignore_ascii_case(expected))
    {
        return Err(Error::invalid(format!(
            "the cursor belongs to another table (UUID {expected}, not {}); if this one was \
             dropped and created again, empty the replica and start without the cursor",
            table.uuid().unwrap_or("none")
        )));
    }
    if cursor.options_fingerprint != fingerprint(options) {
        return Err(Error::invalid(
            "the cursor was written with other options (key, updates, columns, filter, deletes, \
             dialect or events); repeat those, or start a new replica with a new cursor",
        ));
    }
    Ok(())
}

/// Checks that `table` is at least as new as the metadata that `cursor` came from.
pub(super) fn check_not_ahead(cursor: &Cursor, table: &LoadedTable) -> Result<()> {
    let unknown_snapshot = cursor.snapshot_id.is_some_and(|id| table.snapshot(id).is_none());
    let later_snapshot = match cursor.sequence_number {
        // Format v1 has no sequence numbers.
        0 => cursor.timestamp_ms > table.last_updated_ms(),
        number => number > table.last_sequence_number(),
    };
    let later_schema =
        cursor.schema_id > table.current_schema_id() && table.schema(cursor.schema_id).is_err();
    if (unknown_snapshot && later_snapshot) || later_schema {
        return Err(Error::unavailable(format!(
            "the cursor (sequence number {}, schema {}) is ahead of the table's metadata \
             (sequence number {}, schema {}); retry, and check that the metadata is the latest",
            cursor.sequence_number,
            cursor.schema_id,
            table.last_sequence_number(),
            table.current_schema_id()
        )));
    }
    Ok(())
}

/// Checks that no name in the output or options of `feed` stood for another column when `cursor` was written.
///
/// The replica would keep the old column's values in every row that no commit touches.
pub(super) fn check_columns(cursor: &Cursor, table: &LoadedTable, feed: &BoundFeed) -> Result<()> {
    let schema_id = feed.schema_id();
    if cursor.schema_id == schema_id || cursor.snapshot_id.is_none() {
        return Ok(());
    }
    let then = table.schema(cursor.schema_id).map_err(|_| {
        let id = cursor.schema_id;
        Error::needs_full_reload(format!("the cursor's schema {id} is no longer in the table"))
    })?;
    let now = table.schema(schema_id)?;
    let is_replaced = |id: &i32| {
        let name = now.name_by_field_id(*id)?;
        then.field_id_by_name(name).is_some_and(|old| old != *id).then(|| name.to_owned())
    };
    let named = feed.named_fields()?.iter().find_map(is_replaced);
    match first_replaced(then.as_struct().fields(), &feed.output.columns).or(named) {
        None => Ok(()),
        Some(name) => Err(Error::needs_full_reload(format!(
            "column `{name}` was dropped or renamed, and added again, since the cursor"
        ))),
    }
}

/// The path of the first field, at any depth, whose name had another id `then`.
fn first_replaced(then: &[NestedFieldRef], now: &[NestedFieldRef]) -> Option<String> {
    now.iter().find_map(|field| {
        if then.iter().any(|old| old.name == field.name && old.id != field.id) {
            return Some(field.name.clone());
        }
        let old = then.iter().find(|old| old.id == field.id)?;
        let inner = first_replaced(&children(&old.field_type), &children(&field.field_type))?;
        Some(format!("{}.{inner}", field.name))
    })
}

fn children(parent: &Type) -> Vec<NestedFieldRef> {
    match parent {
        Type::Struct(fields) => fields.fields().to_vec(),
        Type::List(list) => vec![list.element_field.clone()],
        Type::Map(map) => vec![map.key_field.clone(), map.value_field.clone()],
        _ => Vec::new(),
    }
}
