//! Changes a replica's columns and key.

use std::time::Duration;

use super::freeze::check_possible;
use super::inspect::foreign_keys;
use super::session::Session;
use super::types::{definitions, sql_type};
use crate::model::{Error, Result};
use crate::sink::database::connection::MAKE_WAY;
use crate::sink::database::replica::{ColumnValues, Migration, Rows, Target, ValueKind, quoted};

/// While a change waits for a long reader, every new one waits for it.
const MOST_LOCK_WAIT: Duration = Duration::from_secs(3);

/// Returns whether the rows must be [frozen](super::freeze) before the commit.
pub(super) async fn migrate(
    session: &mut Session,
    target: &Target,
    migration: &Migration<'_>,
) -> Result<bool> {
    let table = target.sql();
    let alter = |action: String| format!("ALTER TABLE {table} {action}");
    let mut statements = Vec::new();
    if !migration.old.has_key() && lacks_replica_identity(session, target).await? {
        statements.push(alter("REPLICA IDENTITY FULL".to_owned()));
    }
    if migration.empties() {
        let keys = foreign_keys(session).await?;
        if let Some(key) = keys.iter().find(|key| key.parent == *target && key.on_delete.writes()) {
            return Err(Error::destination(format!(
                "a new key or type replaces every row, on which {key} would act; {MAKE_WAY}"
            )));
        }
        statements.push(format!("DELETE FROM {table}; SET CONSTRAINTS ALL IMMEDIATE"));
    }
    if migration.changes_key() && migration.old.has_key() {
        const PRIMARY_KEY: &str = "SELECT conname::text FROM pg_constraint \
            WHERE conrelid = $1::regclass AND contype = 'p'";
        for name in session.query(PRIMARY_KEY, &[&table]).await?.concat() {
            statements.push(alter(format!("DROP CONSTRAINT {}", quoted(&name))));
        }
        for column in migration.old.identity() {
            statements.push(alter(format!("ALTER COLUMN {} DROP NOT NULL", quoted(&column.name))));
        }
    }
    statements.extend(migration.drops(&table));
    statements.extend(migration.renames(&table));

    let mut must_freeze = migration.is_reload() && !migration.added.is_empty();
    let mut new_types = Vec::new();
    for kept in migration.kept.iter().filter(|kept| kept.old.kind != kept.new.kind) {
        let (kind, is_wider) = (sql_type(&kept.new.kind), kept.old.kind.widens_to(&kept.new.kind));
        let is_decimal = matches!(kept.new.kind, ValueKind::Decimal { .. });
        // The user may have changed it already, at a time of their choice.
        if is_decimal || !has_type(session, &table, &kept.old.name, &kind).await? {
            let cast = if is_wider { "" } else { " USING NULL" };
            new_types.push(format!("ALTER COLUMN {} TYPE {kind}{cast}", quoted(&kept.new.name)));
            must_freeze |= !(is_wider && is_decimal);
        }
    }
    // Each statement rewrites the table once.
    statements.extend((!new_types.is_empty()).then(|| alter(new_types.join(", "))));
    for column in &migration.added {
        let add = alter(format!("ADD COLUMN {}", definitions(&[column])));
        let Some(default) = migration.default_of(column) else {
            statements.push(add);
            continue;
        };
        // The catalog keeps it for the rows that exist, so every snapshot sees it.
        statements.push(format!("{add} DEFAULT {}", literal_of(session, default).await?));
        statements.push(alter(format!("ALTER COLUMN {} DROP DEFAULT", quoted(&column.name))));
    }

    if must_freeze {
        check_possible(session, target).await?;
    }
    if !statements.is_empty() {
        // It stays in force, since readers are locked out until the commit.
        let limit = format!("SET LOCAL lock_timeout = {}", MOST_LOCK_WAIT.as_millis());
        session.run(&format!("{limit}; {}", statements.join("; "))).await?;
    }
    Ok(must_freeze)
}

/// A published table without a primary key refuses `DELETE` unless it has one.
async fn lacks_replica_identity(session: &mut Session, target: &Target) -> Result<bool> {
    const IS_DEFAULT: &str = "SELECT '' FROM pg_class \
        WHERE oid = $1::regclass AND relreplident = 'd' AND EXISTS (SELECT FROM pg_publication)";
    const IS_PUBLISHED: &str =
        "SELECT '' FROM pg_publication_tables WHERE schemaname = $1::name AND tablename = $2::name";
    Ok(!session.query(IS_DEFAULT, &[&target.sql()]).await?.is_empty()
        && !session.query(IS_PUBLISHED, &[&target.schema, &target.table]).await?.is_empty())
}

async fn has_type(session: &mut Session, table: &str, column: &str, kind: &str) -> Result<bool> {
    const HAS_TYPE: &str = "SELECT '' FROM pg_attribute \
        WHERE attrelid = $1::regclass AND attname = $2::name AND atttypid = $3::regtype";
    Ok(!session.query(HAS_TYPE, &[table, column, kind]).await?.is_empty())
}

/// The server writes it, from the same bytes as any other value.
async fn literal_of(session: &mut Session, value: ColumnValues) -> Result<String> {
    let (name, rows) = (quoted(&value.column.name), Rows::of_one_column(value));
    let staged = session.create_staging(&rows.column_list()).await?;
    session.insert(&staged, &rows, false).await?;
    let select = format!("SET LOCAL DateStyle = ISO; SELECT quote_nullable({name}) FROM {staged}");
    Ok(session.run(&select).await?.rows.concat().concat())
}
