//! Whether a cursor belongs to a table and to a reader's options.
//!
//! Options mean columns, not names. After `buyer` is renamed to `client`, a cursor that was
//! written with `key => 'buyer'` goes on with either name.

use iceberg::spec::{NestedFieldRef, Schema, SchemaRef, Type};
use itertools::Itertools;

use super::format::{Cursor, fingerprint};
use super::option_names::{Spelling, with_names_replaced};
use crate::model::{ChangesOptions, Error, Result};
use crate::table::LoadedTable;

pub(in crate::feed) fn check_version(cursor: &Cursor) -> Result<()> {
    if cursor.view.is_some() {
        let problem = "the position was written for a query, and not for a table; repeat the query";
        return Err(Error::invalid(problem));
    }
    if cursor.version != Cursor::VERSION {
        let version = cursor.version;
        return Err(Error::invalid(format!("a cursor of version {version} needs a newer release")));
    }
    Ok(())
}

/// A v1 table without a UUID gets one at its next commit by a newer writer.
pub(crate) fn is_of_table(cursor: &Cursor, table: &LoadedTable) -> bool {
    let expected = cursor.table_uuid.as_deref();
    expected.is_none_or(|expected| table.uuid().is_some_and(|id| id.eq_ignore_ascii_case(expected)))
}

pub(in crate::feed) fn another_table(cursor: &Cursor, table: &LoadedTable) -> Error {
    Error::invalid(format!(
        "the cursor belongs to another table (UUID {}, not {}); if this one was dropped and \
         created again, empty the replica and start without the cursor",
        cursor.table_uuid.as_deref().unwrap_or("none"),
        table.uuid().unwrap_or("none")
    ))
}

/// Checks that `table` is at least as new as the metadata that `cursor` came from.
pub(in crate::feed) fn check_not_ahead(cursor: &Cursor, table: &LoadedTable) -> Result<()> {
    let unknown_snapshot =
        cursor.snapshot_id.is_some_and(|id| table.snapshot(id).is_none() || table.is_recalled(id));
    let later_snapshot = match cursor.sequence_number {
        // Format v1 has no sequence numbers. A catalog's clock may be behind the writers'.
        0 => {
            let commits = table.snapshots().iter().map(|snapshot| snapshot.timestamp_ms);
            commits.chain([table.last_updated_ms()]).all(|time| cursor.timestamp_ms > time)
        }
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

pub(in crate::feed) fn name_was_reused(name: &str) -> Error {
    Error::needs_full_reload(format!(
        "column `{name}` was dropped or renamed, and added again, since the cursor"
    ))
}

/// `options` in the names of `schema`; `None` if `cursor` was written with other ones.
pub(in crate::feed) fn options_in_schema(
    options: &ChangesOptions,
    cursor: &Cursor,
    table: &LoadedTable,
    schema: &Schema,
) -> Result<Option<ChangesOptions>> {
    let history = SchemaHistory::up_to(cursor, table);
    if cursor.options_fingerprint != fingerprint(options) {
        let is_same = history.wrote_with_old_names(cursor, options, schema);
        return Ok(is_same.then(|| history.without_dropped_columns(options, schema)));
    }
    let mut reused = None;
    let renamed = with_names_replaced(
        &history.without_dropped_columns(options, schema),
        Spelling::Quoted,
        &mut |path| {
            let meant = history.meaning(path)?;
            let named = resolve(schema, path);
            if let Some(at) = meant.iter().zip(&named).position(|(old, new)| old.id != new.id) {
                reused = Some(path[..=at].join("."));
            }
            translate(path, &meant, schema)
        },
    );
    match reused {
        Some(name) if cursor.snapshot_id.is_some() => Err(name_was_reused(&name)),
        Some(_) => Ok(Some(options.clone())),
        None => Ok(Some(renamed)),
    }
}

/// A cursor's schema and those before it, newest first.
struct SchemaHistory(Vec<SchemaRef>);

impl SchemaHistory {
    fn up_to(cursor: &Cursor, table: &LoadedTable) -> Self {
        // Older schemas alone would give names a meaning that they had lost by then.
        if table.schema(cursor.schema_id).is_err() {
            return SchemaHistory(Vec::new());
        }
        let ids = table.metadata.schemas.iter().map(|(id, _)| *id);
        let ids = ids.filter(|id| *id <= cursor.schema_id).sorted().rev();
        SchemaHistory(ids.filter_map(|id| table.schema(id).ok()).collect())
    }

    /// The fields that `path` named last.
    fn meaning(&self, path: &[String]) -> Option<Vec<NestedFieldRef>> {
        let readings = self.0.iter().map(|schema| resolve(schema, path));
        readings.rev().max_by_key(Vec::len).filter(|fields| !fields.is_empty())
    }

    /// `options` less those of its `columns` that `schema` has dropped, unless that leaves none.
    fn without_dropped_columns(&self, options: &ChangesOptions, schema: &Schema) -> ChangesOptions {
        let is_dropped = |name: &String| {
            let path = std::slice::from_ref(name);
            let is_gone = |meant: Vec<NestedFieldRef>| translate(path, &meant, schema).is_none();
            resolve(schema, path).is_empty() && self.meaning(path).is_some_and(is_gone)
        };
        let left = options.columns.iter().flatten().filter(|name| !is_dropped(name)).collect_vec();
        if left.is_empty() { options.clone() } else { options.clone().with_columns(left) }
    }

    /// Whether `cursor` has the fingerprint of `options`, which are in the names of `schema`,
    /// under names that the same fields once had.
    fn wrote_with_old_names(
        &self,
        cursor: &Cursor,
        options: &ChangesOptions,
        schema: &Schema,
    ) -> bool {
        self.0.iter().cartesian_product(Spelling::ALL).any(|(old_schema, spelling)| {
            let old_options = with_names_replaced(options, spelling, &mut |path| {
                let named = resolve(schema, path);
                let old_path = translate(path, &named, old_schema)?;
                let meant = self.meaning(&old_path)?;
                (meant.last()?.id == named.last()?.id).then_some(old_path)
            });
            fingerprint(&old_options) == cursor.options_fingerprint
        })
    }
}

/// The fields along as much of `path` as `schema` has: exactly, or else in another letter case.
fn resolve(schema: &Schema, path: &[String]) -> Vec<NestedFieldRef> {
    descend(schema, path, |fields, name| {
        let is_alike = |field: &&NestedFieldRef| field.name.to_lowercase() == name.to_lowercase();
        let exact = fields.iter().find(|field| field.name == *name);
        exact.or_else(|| fields.iter().filter(is_alike).exactly_one().ok())
    })
}

/// `path`, which stands for `fields`, with the new name of each that `schema` calls otherwise.
fn translate(path: &[String], fields: &[NestedFieldRef], schema: &Schema) -> Option<Vec<String>> {
    let found = descend(schema, fields, |fields, old| fields.iter().find(|new| new.id == old.id));
    let name = |((typed, old), new): ((&String, &NestedFieldRef), &NestedFieldRef)| {
        if old.name == new.name { typed.clone() } else { new.name.clone() }
    };
    (found.len() == fields.len()).then(|| path.iter().zip(fields).zip(&found).map(name).collect())
}

/// Goes down through structs, for as long as `find` has a field for the next of `steps`.
fn descend<Step>(
    schema: &Schema,
    steps: &[Step],
    find: impl for<'a> Fn(&'a [NestedFieldRef], &Step) -> Option<&'a NestedFieldRef>,
) -> Vec<NestedFieldRef> {
    let (mut found, mut fields) = (Vec::new(), schema.as_struct().fields());
    for step in steps {
        let Some(field) = find(fields, step) else { break };
        found.push(field.clone());
        let Type::Struct(record) = &*field.field_type else { break };
        fields = record.fields();
    }
    found
}
