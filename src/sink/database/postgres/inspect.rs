//! What PostgreSQL's catalogs say of replicas.

use std::collections::HashMap;

use itertools::Itertools;

use super::session::Session;
use super::types::literal;
use crate::model::{Error, Result};
use crate::sink::database::connection::{
    Attachments, ForeignKey, MARK_NAME, Occupant, RowWrites, StoredColumn, number,
};
use crate::sink::database::replica::{POSITIONS, Target};

/// With a table to go by, reading the mark would wait for the table's lock.
pub(super) async fn occupants(
    session: &mut Session,
    schema: &str,
    names: &[&str],
) -> Result<HashMap<String, Occupant>> {
    let select = format!(
        "SELECT relname, (SELECT pg_get_expr(conbin, 0) FROM pg_constraint \
            WHERE conrelid = c.oid AND conname = '{MARK_NAME}') \
         FROM pg_class c WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = {}) \
            AND relname IN ({})",
        literal(schema),
        names.iter().map(|name| literal(name)).join(", ")
    );
    let found = session.run(&select).await?.rows.into_iter().flatten().tuples();
    Ok(found.map(|(name, check)| (name, Occupant::marked(&check))).collect())
}

pub(super) async fn schemas_with_positions(session: &mut Session) -> Result<Vec<(String, bool)>> {
    const SCHEMAS: &str = "SELECT nspname::text, (has_schema_privilege(n.oid, 'USAGE') \
            AND has_table_privilege(c.oid, 'SELECT'))::text \
        FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
        WHERE relname = $1::name ORDER BY 1";
    let found = session.query(SCHEMAS, &[POSITIONS]).await?.into_iter().flatten().tuples();
    Ok(found.map(|(schema, may_read)| (schema, may_read == "true")).collect())
}

pub(super) async fn foreign_keys(session: &mut Session) -> Result<Vec<ForeignKey>> {
    let side = |table: &str, column: &str| {
        format!(
            "(SELECT nspname FROM pg_namespace WHERE oid = (SELECT relnamespace FROM pg_class WHERE oid = {table})), \
             (SELECT relname FROM pg_class WHERE oid = {table}), \
             (SELECT attname FROM pg_attribute WHERE attrelid = {table} AND attnum = {column})"
        )
    };
    let select = format!(
        "WITH replicas AS (SELECT conrelid FROM pg_constraint WHERE conname = '{MARK_NAME}') \
         SELECT oid, conname, {}, {}, translate(confdeltype::text, 'arcnd', 'NRCSS'), \
            translate(confupdtype::text, 'arcnd', 'NRCSS') \
         FROM pg_constraint, unnest(conkey, confkey) AS columns (own, referenced) \
         WHERE contype = 'f' AND (conrelid IN (TABLE replicas) OR confrelid IN (TABLE replicas))",
        side("conrelid", "own"),
        side("confrelid", "referenced")
    );
    Ok(ForeignKey::from_rows(session.run(&select).await?.rows))
}

pub(super) async fn columns(session: &mut Session, target: &Target) -> Result<Vec<StoredColumn>> {
    // An index depends on the columns in its expressions and its predicate.
    const COLUMNS: &str = "SELECT attname::text, concat((NOT attnotnull)::int, (attgenerated <> '')::int, \
            EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND NOT indisprimary \
                AND (indisunique OR indisexclusion) AND (attnum = ANY (indkey) OR EXISTS (\
                    SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = indexrelid \
                        AND refobjid = attrelid AND refobjsubid = attnum)))::int) \
        FROM pg_attribute WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped";
    let found = session.query(COLUMNS, &[&target.sql()]).await?.into_iter().flatten().tuples();
    Ok(found.map(StoredColumn::from_row).collect())
}

/// Locks `target` in `mode`, so that the answer holds.
pub(super) async fn attachments(
    session: &mut Session,
    target: &Target,
    mode: &str,
) -> Result<Attachments> {
    let (table, oid) = (target.sql(), format!("{}::regclass", literal(&target.sql())));
    let flags = format!(
        "LOCK TABLE {table} IN {mode} MODE; \
         SELECT row_security_active(oid), relhastriggers OR relhasrules FROM pg_class WHERE oid = {oid}"
    );
    let flags = session.run(&flags).await?.rows.concat();
    let is_set = |at: usize| flags.get(at).is_some_and(|flag| flag == "t");
    if is_set(0) {
        return Err(Error::destination(format!(
            "row-level security applies to this user on `{target}`, so a policy may hide rows; \
             give the user BYPASSRLS, or let it own the table without FORCE ROW LEVEL SECURITY"
        )));
    }
    if !is_set(1) {
        return Ok(Attachments::default());
    }
    let names = format!(
        "SELECT tgname FROM pg_trigger WHERE tgrelid = {oid} AND NOT tgisinternal AND tgenabled <> 'D' \
         UNION ALL SELECT rulename FROM pg_rewrite WHERE ev_class = {oid} ORDER BY 1"
    );
    // A foreign key is made of triggers too.
    Ok(Attachments {
        triggers: session.run(&names).await?.rows.concat(),
        may_have_foreign_keys: true,
    })
}

pub(super) async fn row_writes(
    session: &mut Session,
) -> Result<Option<HashMap<Target, RowWrites>>> {
    let select = format!(
        "SHOW track_counts; \
         SELECT nspname, relname, \
            pg_stat_get_xact_tuples_inserted(c.oid) - pg_stat_get_xact_tuples_deleted(c.oid), \
            pg_stat_get_xact_tuples_updated(c.oid) \
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace \
         WHERE c.oid IN (SELECT conrelid FROM pg_constraint WHERE conname = '{MARK_NAME}')"
    );
    let mut texts = session.run(&select).await?.rows.into_iter().flatten();
    if texts.next().is_none_or(|is_counted| is_counted != "on") {
        return Ok(None);
    }
    let writes = texts.tuples().map(|(schema, table, growth, updates)| {
        let writes = RowWrites { growth: number(&growth)?, updates: number(&updates)? };
        Ok((Target { schema, table }, writes))
    });
    writes.collect::<Result<_>>().map(Some)
}
