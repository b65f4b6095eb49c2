//! What SQLite's schema says of replicas.

use std::collections::HashMap;

use itertools::Itertools;

use super::session::Session;
use crate::model::{Error, Result};
use crate::sink::database::connection::{
    Attachments, ForeignKey, MARK_NAME, Occupant, StoredColumn, placeholders,
};
use crate::sink::database::replica::{Refusal, Target};

/// The tables that may have foreign keys.
const REFERRING: &str =
    "(SELECT name FROM main.sqlite_schema WHERE type = 'table' AND sql LIKE '%REFERENCES%')";

pub(super) async fn occupants(
    session: &mut Session,
    names: &[&str],
) -> Result<HashMap<String, Occupant>> {
    let select = format!(
        "SELECT name, coalesce(sql, '') FROM main.sqlite_schema \
         WHERE name COLLATE NOCASE IN ({}) AND type != 'trigger'",
        placeholders(1, names.len())
    );
    let found = session.query(&select, names).await?.into_iter().flatten().tuples();
    let found: HashMap<_, _> = found.map(|(name, sql)| (name.to_ascii_lowercase(), sql)).collect();
    let occupant = |name: &&str| {
        let check = found.get(&name.to_ascii_lowercase())?.rsplit_once(MARK_NAME);
        Some((name.to_string(), Occupant::marked(check.map_or("", |(_, check)| check))))
    };
    Ok(names.iter().filter_map(occupant).collect())
}

pub(super) async fn foreign_keys(session: &mut Session) -> Result<Vec<ForeignKey>> {
    let select = format!(
        "SELECT CAST(key.id AS text), '', 'main', child.name, key.\"from\", 'main', parent.name, \
            coalesce((SELECT name FROM pragma_table_info(parent.name) \
                WHERE coalesce(name = key.\"to\" COLLATE NOCASE, pk = key.seq + 1)), ''), \
            substr(on_delete, 1, 1), substr(on_update, 1, 1) \
         FROM {REFERRING} child, pragma_foreign_key_list(child.name) key, main.sqlite_schema parent \
         WHERE parent.type = 'table' AND parent.name = key.\"table\" COLLATE NOCASE"
    );
    Ok(ForeignKey::from_rows(session.query(&select, &[]).await?))
}

pub(super) async fn columns(session: &mut Session, target: &Target) -> Result<Vec<StoredColumn>> {
    // Only its text shows the columns in an index's expressions and predicate.
    const COLUMNS: &str = "SELECT c.name, (NOT c.\"notnull\") || (c.hidden != 0) || EXISTS (\
            SELECT 1 FROM pragma_index_list($1) i, pragma_index_info(i.name) part \
            WHERE i.\"unique\" AND i.origin != 'pk' AND (part.cid = c.cid OR (i.partial OR part.cid = -2) \
                AND instr((SELECT lower(sql) FROM main.sqlite_schema WHERE name = i.name), lower(c.name)))) \
        FROM pragma_table_xinfo($1) c";
    let found = session.query(COLUMNS, &[&target.table]).await?.into_iter().flatten().tuples();
    Ok(found.map(StoredColumn::from_row).collect())
}

pub(super) async fn attachments(session: &mut Session, target: &Target) -> Result<Attachments> {
    const REPLACES: &str = "SELECT name FROM main.sqlite_schema \
        WHERE name = $1 COLLATE NOCASE AND type = 'table' AND sql LIKE '%ON CONFLICT REPLACE%'";
    if !session.query(REPLACES, &[&target.table]).await?.is_empty() {
        return Err(Error::destination(format!(
            "SQLite: a constraint of `{target}` has ON CONFLICT REPLACE, which would remove rows unseen; \
             take that clause out"
        )));
    }
    // `ON CONFLICT IGNORE` skips rows, as a trigger can.
    const TRIGGERS: &str = "SELECT iif(type = 'trigger', name, 'ON CONFLICT') FROM main.sqlite_schema \
        WHERE tbl_name = $1 COLLATE NOCASE AND (type = 'trigger' OR sql LIKE '%ON CONFLICT%') ORDER BY 1";
    let referring = session.query(&format!("SELECT name FROM {REFERRING} LIMIT 1"), &[]).await?;
    Ok(Attachments {
        triggers: session.query(TRIGGERS, &[&target.table]).await?.concat(),
        may_have_foreign_keys: !referring.is_empty(),
    })
}

/// Fails with a row that breaks a foreign key to or from `targets`. It reads the whole of each child.
pub(super) async fn check_foreign_keys(session: &mut Session, targets: &[Target]) -> Result<()> {
    const BROKEN: &str = "SELECT coalesce(CAST(rowid AS text), 'NULL') FROM pragma_foreign_key_check($1) \
        WHERE parent = $2 COLLATE NOCASE LIMIT 1";
    let keys = foreign_keys(session).await?;
    for key in
        keys.iter().filter(|key| targets.contains(&key.child) || targets.contains(&key.parent))
    {
        if let Some(row) =
            session.query(BROKEN, &[&key.child.table, &key.parent.table]).await?.concat().pop()
        {
            return Err(Refusal::Other.error(format!(
                "SQLite: {key} would be broken, by the `{}` of the row with the rowid {row}",
                key.columns.join("`, `")
            )));
        }
    }
    Ok(())
}
