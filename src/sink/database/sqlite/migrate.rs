//! Changes a replica's columns and key.

use super::inspect::{foreign_keys, occupants};
use super::session::Session;
use super::types::{definitions, sql_type};
use crate::model::{Error, Result};
use crate::sink::database::connection::{MAKE_WAY, Occupant, mark};
use crate::sink::database::replica::{
    Column, Migration, ReplicaSchema, Rows, Target, name_list, quoted, rename,
};

pub(super) fn create_table(target: &Target, schema: &ReplicaSchema, id: uuid::Uuid) -> String {
    let mut parts = vec![definitions(&schema.all())];
    if schema.has_key() {
        parts.push(format!("PRIMARY KEY ({})", name_list(&schema.identity())));
    }
    format!("CREATE TABLE {} ({}, {})", target.sql(), parts.join(", "), mark(id))
}

fn hash_index(target: &Target) -> String {
    format!("_{}_row_hash", target.table)
}

pub(super) async fn index(
    session: &mut Session,
    target: &Target,
    schema: &ReplicaSchema,
) -> Result<()> {
    if schema.has_key() {
        return Ok(());
    }
    let (index, table) = (quoted(&hash_index(target)), quoted(&target.table));
    let columns = name_list(&schema.identity());
    let statement = format!("CREATE INDEX IF NOT EXISTS main.{index} ON {table} ({columns})");
    session.execute(&statement).await.map(drop)
}

pub(super) async fn migrate(
    session: &mut Session,
    target: &Target,
    migration: &Migration<'_>,
) -> Result<()> {
    let table = target.sql();
    if migration.empties() {
        session.execute(&format!("DELETE FROM {table}")).await?;
    }
    let changes_type =
        migration.kept.iter().any(|kept| sql_type(&kept.old.kind) != sql_type(&kept.new.kind));
    if migration.changes_key() || changes_type {
        return create_again(session, target, migration).await;
    }
    for name in set_aside(session, target, &migration.dropped).await? {
        session.execute(&format!("ALTER TABLE {table} DROP COLUMN {name}")).await?;
    }
    for statement in migration.renames(&table) {
        session.execute(&statement).await?;
    }
    for column in &migration.added {
        session
            .execute(&format!("ALTER TABLE {table} ADD COLUMN {}", definitions(&[column])))
            .await?;
        if let Some(default) = migration.default_of(column) {
            let (name, staged) =
                (quoted(&column.name), session.create_staging(&[column], &[]).await?);
            session.insert(&staged, Rows::of_one_column(default)).await?;
            session
                .execute(&format!("UPDATE {table} SET {name} = (SELECT d.{name} FROM {staged} d)"))
                .await?;
            let unfilled = format!("SELECT '' FROM {table} WHERE {name} IS NULL LIMIT 1");
            if !session.query(&unfilled, &[]).await?.is_empty() {
                return Err(Error::destination(format!(
                    "a trigger keeps rows from getting the default of `{}`; {MAKE_WAY}",
                    column.name
                )));
            }
        }
    }
    Ok(())
}

/// No `ALTER TABLE` changes a key or a type. The table is empty.
async fn create_again(
    session: &mut Session,
    target: &Target,
    migration: &Migration<'_>,
) -> Result<()> {
    const DEPENDENTS: &str = "SELECT sql FROM main.sqlite_schema WHERE tbl_name = $1 \
        AND type IN ('index', 'trigger') AND sql IS NOT NULL AND name != $2";
    const COLUMNS: &str = "SELECT name, type || iif(\"notnull\", ' NOT NULL', '') \
        || coalesce(' DEFAULT (' || dflt_value || ')', ''), CAST(hidden AS text) \
        FROM pragma_table_xinfo($1)";
    let table = target.sql();
    let occupant = occupants(session, &[&target.table]).await?.remove(&target.table);
    let Some(Occupant::Replica { id }) = occupant else {
        return Err(Error::bug("a locked replica lost its mark"));
    };
    let mut of_user = session.query(COLUMNS, &[&target.table]).await?;
    of_user.retain(|row| !migration.old.has_column(&row[0]));
    let generated = of_user.iter().find(|row| row[2] != "0");
    let generated = generated.map(|row| format!("the generated column `{}`", row[0]));
    let key = foreign_keys(session).await?.into_iter().find(|key| key.child == *target);
    if let Some(lost) = generated.or(key.map(|key| key.to_string())) {
        return Err(Error::destination(format!(
            "SQLite: a new key or type would lose {lost}; {MAKE_WAY}"
        )));
    }
    set_aside(session, target, &migration.dropped).await?;
    // Renames reach the text of indexes, triggers and views.
    for statement in migration.renames(&table) {
        session.execute(&statement).await?;
    }
    let dependents = session.query(DEPENDENTS, &[&target.table, &hash_index(target)]).await?;
    session
        .execute(&format!("DROP TABLE {table}; {}", create_table(target, migration.new, id)))
        .await?;
    for column in of_user {
        let definition = format!("{} {}", quoted(&column[0]), column[1]);
        session.execute(&format!("ALTER TABLE {table} ADD COLUMN {definition}")).await?;
    }
    index(session, target, migration.new).await?;
    for statement in dependents.concat() {
        session.execute(&statement).await?;
    }
    Ok(())
}

/// Gives `columns` other names, which it returns, and drops their indexes as PostgreSQL would.
/// A view that uses one is an error: SQLite would read its quoted name as a string from then on.
async fn set_aside(
    session: &mut Session,
    target: &Target,
    columns: &[&Column],
) -> Result<Vec<String>> {
    const USERS: &str =
        "SELECT type, name FROM main.sqlite_schema WHERE type != 'table' AND instr(sql, $1)";
    let mut names = Vec::new();
    for column in columns {
        let aside = format!("_iceberg_changes_dropped_{}_", names.len());
        session.execute(&rename(&target.sql(), &column.name, &aside)).await?;
        for user in session.query(USERS, &[&aside]).await? {
            let (kind, name) = (&user[0], &user[1]);
            if kind != "index" {
                return Err(Error::destination(format!(
                    "SQLite: the {kind} `{name}` uses the dropped column `{}`; {MAKE_WAY}",
                    column.name
                )));
            }
            session.execute(&format!("DROP INDEX main.{}", quoted(name))).await?;
        }
        names.push(aside);
    }
    Ok(names)
}
