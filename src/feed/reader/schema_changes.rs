//! What changed between two schemas, by field id, and whether a reader may go on.

use std::collections::HashMap;

use iceberg::spec::NestedFieldRef;
use itertools::Itertools;

use crate::feed::accept_schema::AcceptSchema;
use crate::feed::cursor::{Cursor, name_was_reused};
use crate::model::{
    ChangesOptions, Error, Result, SchemaChange, SchemaChangeKind, child_fields, promotes,
};
use crate::request::BoundFeed;
use crate::table::LoadedTable;

/// How the output of `feed` differs from that which ended at `cursor`, if a replica can follow.
pub(super) fn changes_since(
    cursor: &Cursor,
    table: &LoadedTable,
    feed: &BoundFeed,
    asked: &ChangesOptions,
    accept: AcceptSchema,
) -> Result<Vec<SchemaChange>> {
    if cursor.schema_id == feed.schema_id() {
        return Ok(Vec::new());
    }
    let has_rows = cursor.snapshot_id.is_some();
    let then = match table.schema(cursor.schema_id) {
        Ok(schema) => schema,
        Err(_) if !has_rows => return Ok(Vec::new()),
        Err(error) => {
            let problem =
                format!("the cursor's schema {} is no longer in the table", cursor.schema_id);
            return Err(Error::needs_full_reload(problem).caused_by(error));
        }
    };
    let changes = output_changes(then.as_struct().fields(), feed, asked);
    if !has_rows {
        return Ok(changes);
    }

    // The replica would keep the old column's values in every row that no commit touches.
    if accept != AcceptSchema::ByFieldId
        && let Some(name) = feed.first_replaced_since(&then)?
    {
        return Err(name_was_reused(&name));
    }
    check_none_came_back(&changes, cursor, table)?;
    Ok(changes)
}

/// A table can return to an older schema, and the replica has lost that schema's values.
fn check_none_came_back(
    changes: &[SchemaChange],
    cursor: &Cursor,
    table: &LoadedTable,
) -> Result<()> {
    let written = table.lineage(cursor.snapshot_id).filter_map(|snapshot| snapshot.schema_id);
    // Behind a recalled snapshot, rows may have been written in any earlier schema.
    let is_recalled = cursor.snapshot_id.is_some_and(|id| table.is_recalled(id));
    let earlier = table.metadata.schemas.iter().map(|(id, _)| *id);
    let earlier = earlier.filter(|id| is_recalled && *id < cursor.schema_id);
    for schema in written.chain(earlier).unique().filter_map(|id| table.schema(id).ok()) {
        let came_back = |change: &&SchemaChange| {
            change.kind == SchemaChangeKind::Added
                && schema.field_by_id(change.field_id()).is_some()
        };
        if let Some(change) = changes.iter().find(came_back) {
            return Err(Error::needs_full_reload(format!(
                "column `{}` is back, with values in rows that were delivered without it",
                change.name()
            )));
        }
    }
    Ok(())
}

/// Stops the reader at `cursor` unless its replica is ready for `changes`.
pub(super) fn check_accepted(
    changes: &[SchemaChange],
    cursor: &Cursor,
    table: &LoadedTable,
    feed: &BoundFeed,
    accept: AcceptSchema,
) -> Result<()> {
    let are_compatible =
        |changes: &[SchemaChange]| !changes.iter().any(SchemaChange::needs_acceptance);
    let schema_id = feed.schema_id();
    let is_accepted = match accept {
        AcceptSchema::Compatible => false,
        AcceptSchema::Id(id) if id == schema_id => true,
        // The table may have moved on while the replica was being changed.
        AcceptSchema::Id(id) => {
            id > cursor.schema_id
                && table.schema(id).is_ok_and(|accepted| {
                    are_compatible(&output_changes(
                        accepted.as_struct().fields(),
                        feed,
                        &feed.options,
                    ))
                })
        }
        AcceptSchema::Any | AcceptSchema::ByFieldId => true,
    };
    if is_accepted || are_compatible(changes) {
        return Ok(());
    }
    let message = format!(
        "the schema changed: {}; change the replica likewise, in the rows that it holds too, \
         and then accept schema {schema_id}",
        changes.iter().format(", ")
    );
    Err(Error::schema_changed(message, schema_id, changes))
}

/// `asked` are the options as they were given, which may name columns that have been dropped.
fn output_changes(
    old_columns: &[NestedFieldRef],
    feed: &BoundFeed,
    asked: &ChangesOptions,
) -> Vec<SchemaChange> {
    let mut changes = Vec::new();
    compare(old_columns, &feed.output.columns, &[], &[], &mut changes);
    if let (Some(asked), Some(left)) = (&asked.columns, &feed.options.columns) {
        let was_output = |name: &str| {
            asked.len() > left.len() && asked.iter().any(|asked| asked.eq_ignore_ascii_case(name))
        };
        changes.retain(|change| match &change.path[..] {
            [name] if change.kind == SchemaChangeKind::Dropped => was_output(name),
            _ => true,
        });
    }
    changes
}

/// Drops come first, so that changes applied in order free a name before they use it.
fn compare(
    old_fields: &[NestedFieldRef],
    new_fields: &[NestedFieldRef],
    old_parent: &[String],
    new_parent: &[String],
    changes: &mut Vec<SchemaChange>,
) {
    let path_of = |parent: &[String], field: &NestedFieldRef| {
        parent.iter().chain([&field.name]).cloned().collect_vec()
    };
    let (old_by_id, new_by_id) = (by_id(old_fields), by_id(new_fields));
    for old in old_fields.iter().filter(|old| !new_by_id.contains_key(&old.id)) {
        let (field, path) = (old.clone(), path_of(old_parent, old));
        changes.push(SchemaChange { kind: SchemaChangeKind::Dropped, field, path });
    }
    for new in new_fields {
        let path = path_of(new_parent, new);
        let change = |kind| SchemaChange { kind, field: new.clone(), path: path.clone() };
        let Some(old) = old_by_id.get(&new.id) else {
            changes.push(change(SchemaChangeKind::Added));
            continue;
        };
        let (old_path, old_type) = (path_of(old_parent, old), &*old.field_type);
        if old.name != new.name {
            changes.push(change(SchemaChangeKind::Renamed { old_path: old_path.clone() }));
        }
        let has_same_type = old_type == &*new.field_type;
        if old_type.is_primitive() && !has_same_type && promotes(old_type, &new.field_type) {
            changes.push(change(SchemaChangeKind::Widened { old_type: old_type.clone() }));
        }
        // A default changes its form with its type.
        if (has_same_type && old.initial_default != new.initial_default)
            || old.initial_default.is_some() != new.initial_default.is_some()
        {
            changes.push(change(SchemaChangeKind::DefaultChanged));
        }
        compare(&child_fields(old_type), &child_fields(&new.field_type), &old_path, &path, changes);
    }
}

fn by_id(fields: &[NestedFieldRef]) -> HashMap<i32, &NestedFieldRef> {
    fields.iter().map(|field| (field.id, field)).collect()
}
