//! Gets updates past a unique index that is checked row by row.
//!
//! Two rows that swap their values break it on the way, in either order. So the rows whose indexed
//! values change first make room, in the least intrusive way that their other constraints allow.

use itertools::Itertools;

use super::staged::{PLACE, Staged};
use crate::model::Result;
use crate::sink::database::connection::{Action, Connection, ForeignKey, StoredColumn};
use crate::sink::database::replica::{Column, ValueKind, quoted};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Detour {
    /// An `UPDATE` to NULL, or to a spare value where NULL is not allowed.
    Null,
    SpareValue,
    /// A `DELETE` and an `INSERT`, which carries the user's columns along.
    Reinsertion,
}

impl Detour {
    pub const IN_TURN: [Detour; 3] = [Detour::Null, Detour::SpareValue, Detour::Reinsertion];
}

/// What a detour has done to one replica, and still needs.
#[derive(Default)]
pub(super) struct Room {
    pub updates: u64,
    pub reinsertion: Option<Reinsertion>,
}

pub(super) struct Reinsertion {
    /// The staging table with the rows' new values.
    pub rows: String,
    pub delete: String,
    pub insert: String,
}

impl Room {
    pub fn is_made(&self) -> bool {
        self.updates > 0 || self.reinsertion.is_some()
    }
}

/// If `deletes_late`, the rows to be deleted are in the way too.
pub(super) async fn make_room(
    connection: &mut dyn Connection,
    staged: &Staged,
    keys: &[ForeignKey],
    (detour, deletes_late): (Detour, bool),
) -> Result<Room> {
    if !staged.has_updates() {
        return Ok(Room::default());
    }
    let stored = connection.columns(&staged.target).await?;
    // A generated column may be made of any other.
    let all_count = stored.iter().any(|column| column.is_generated && column.is_unique);
    let stored_as = |column: &Column| stored.iter().find(|stored| stored.name == column.name);
    let mut indexed = staged.schema.values();
    indexed.retain(|column| all_count || stored_as(column).is_some_and(|stored| stored.is_unique));
    if indexed.is_empty() {
        return Ok(Room::default());
    }
    let referring = keys.iter().filter(|key| key.parent == staged.target).collect_vec();
    let is_same = staged.same_values("a", "t", &indexed);
    if detour == Detour::Reinsertion {
        // It would delete the rows that refer to these.
        if referring.iter().any(|key| key.on_delete != Action::Nothing) {
            return Ok(Room::default());
        }
        return reinsertion(connection, staged, &stored, &is_same).await;
    }

    let parked = indexed.iter().filter_map(|column| {
        let is_passed_on =
            |key: &&ForeignKey| key.parent_columns.contains(&column.name) && key.on_update.writes();
        let null = stored_as(column)?.is_nullable.then(|| "NULL".to_owned());
        let spare = spare_value(staged, column);
        let value = if detour == Detour::Null { null.or(spare) } else { spare.or(null) }?;
        (!referring.iter().any(is_passed_on)).then(|| format!("{} = {value}", quoted(&column.name)))
    });
    let parked = parked.collect_vec().join(", ");
    if parked.is_empty() {
        return Ok(Room::default());
    }
    let moves = if deletes_late {
        format!("NOT {}", staged.is_added("t", &format!("AND {is_same}")))
    } else {
        staged.is_added("t", &format!("AND NOT {is_same}"))
    };
    let park =
        format!("UPDATE {} AS t SET {parked} WHERE {} AND {moves}", staged.table, staged.is_hit());
    Ok(Room { updates: connection.execute(&park).await?, reinsertion: None })
}

/// A value that no row has or gets, and that differs wherever the rows' own values do.
fn spare_value(staged: &Staged, column: &Column) -> Option<String> {
    let name = quoted(&column.name);
    if (staged.dialect.is_text)(&column.kind) {
        let suffix = &uuid::Uuid::new_v4().simple().to_string()[..12];
        return Some(format!("t.{name} || '{suffix}'"));
    }
    let unit = match column.kind {
        ValueKind::Uuid => return Some(format!("CAST(md5('spare' || t.{name}) AS uuid)")),
        ValueKind::Timestamp | ValueKind::Timestamptz => "interval '1 second'",
        ValueKind::Int | ValueKind::Long | ValueKind::Decimal { .. } | ValueKind::Date => "1",
        ValueKind::Float | ValueKind::Double => "1",
        _ => return None,
    };
    let Staged { table, staging, .. } = staged;
    let all = format!("SELECT {name} AS v FROM {table} UNION ALL SELECT {name} FROM {staging}");
    Some(format!("t.{name} + (SELECT max(v) - min(v) + {unit} FROM ({all}) every)"))
}

async fn reinsertion(
    connection: &mut dyn Connection,
    staged: &Staged,
    stored: &[StoredColumn],
    is_same: &str,
) -> Result<Room> {
    let Staged { table, staging, .. } = staged;
    let carried = || stored.iter().filter(|column| !column.is_generated);
    let source = |column: &StoredColumn| {
        let side = if staged.schema.has_column(&column.name) { "a" } else { "t" };
        format!("{side}.{0} AS {0}", quoted(&column.name))
    };
    let select = format!(
        "SELECT {} FROM {table} t, {staging} a WHERE a.{PLACE} > 0 AND {} AND {} AND NOT {is_same}",
        carried().map(source).join(", "),
        staged.same_key("t", "a"),
        staged.is_hit()
    );
    let rows = connection.stage_query(&format!("{select} {}", staged.dialect.for_update)).await?;
    connection.analyze_staging(&rows, &staged.schema.identity()).await?;
    let (names, overriding) =
        (carried().map(|column| quoted(&column.name)).join(", "), staged.dialect.overriding);
    let is_moved = staged.has_key_in(&format!("SELECT {} FROM {rows}", staged.key()));
    let reinsertion = Reinsertion {
        delete: format!("DELETE FROM {table} AS t WHERE {is_moved}"),
        insert: format!("INSERT INTO {table} ({names}) {overriding} SELECT {names} FROM {rows}"),
        rows,
    };
    Ok(Room { updates: 0, reinsertion: Some(reinsertion) })
}
