//! Makes a replica's rows visible to readers whose snapshot is older than this transaction.
//!
//! Such a reader sees the table's new columns at once. It finds a table that `ALTER TABLE` has
//! rewritten empty, and a column that an `UPDATE` has filled NULL. Only rows that `COPY FREEZE`
//! writes are visible to every snapshot, so they are copied out to a temporary file, and in again.

use std::io::{self, SeekFrom};
use std::pin::pin;

use bytes::BytesMut;
use futures::{SinkExt, TryStreamExt};
use itertools::Itertools;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt, BufWriter};

use super::failure::failed;
use super::session::Session;
use crate::model::{Error, Result};
use crate::sink::database::connection::MAKE_WAY;
use crate::sink::database::replica::Target;

const CHUNK_BYTES: usize = 1 << 20;

/// Fails if something that this user cannot set aside keeps `target` from being truncated.
pub(super) async fn check_possible(session: &mut Session, target: &Target) -> Result<()> {
    const OBSTACLES: &str = "SELECT format('the foreign key `%s` of `%s`, which this user does not own,', \
            conname, conrelid::regclass) FROM pg_constraint JOIN pg_class c ON c.oid = conrelid \
        WHERE confrelid = $1::regclass AND NOT pg_has_role(relowner, 'USAGE') \
        UNION ALL SELECT format('the publication `%s`, which leaves out TRUNCATE,', pubname) \
        FROM pg_publication JOIN pg_publication_tables USING (pubname) \
        WHERE pubinsert AND NOT pubtruncate AND schemaname = $2::name AND tablename = $3::name";
    let found = session.query(OBSTACLES, &[&target.sql(), &target.schema, &target.table]).await?;
    let Some(obstacle) = found.concat().pop() else { return Ok(()) };
    Err(Error::destination(format!(
        "the new columns of `{target}` need its rows written anew, or a reader with an older \
         snapshot would miss them, and {obstacle} prevents that; {MAKE_WAY}"
    )))
}

/// No trigger fires, since no row changes.
pub(super) async fn freeze(session: &mut Session, target: &Target) -> Result<()> {
    // What sets each obstacle aside, and what brings it back.
    const OBSTACLES: &str = "SELECT format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname), \
            format('ALTER TABLE %1$s ADD CONSTRAINT %2$I %3$s; COMMENT ON CONSTRAINT %2$I ON %1$s IS %4$L', \
                conrelid::regclass, conname, pg_get_constraintdef(oid), obj_description(oid, 'pg_constraint')) \
        FROM pg_constraint WHERE confrelid = $1::regclass AND conparentid = 0 \
        UNION ALL SELECT format('ALTER TABLE %s DISABLE TRIGGER %I', $1, tgname), \
            format('ALTER TABLE %s ENABLE %s TRIGGER %I', $1, \
                CASE tgenabled WHEN 'A' THEN 'ALWAYS' WHEN 'R' THEN 'REPLICA' END, tgname) \
        FROM pg_trigger WHERE tgrelid = $1::regclass AND NOT tgisinternal AND tgenabled <> 'D'";
    let table = target.sql();
    let obstacles = session.query(OBSTACLES, &[&table]).await?;
    let statements = |at: usize| obstacles.iter().map(|pair| format!("{};", pair[at])).join(" ");
    session.run(&format!("SET CONSTRAINTS ALL IMMEDIATE; {}", statements(0))).await?;

    let file = tempfile::tempfile().map_err(no_room)?;
    let mut file = BufWriter::with_capacity(CHUNK_BYTES, tokio::fs::File::from_std(file));
    let copy_out = format!("COPY {table} TO STDOUT (FORMAT binary)");
    let mut rows = pin!(session.client()?.copy_out(&copy_out).await.map_err(failed)?);
    while let Some(bytes) = rows.try_next().await.map_err(failed)? {
        file.write_all(&bytes).await.map_err(no_room)?;
    }
    file.flush().await.map_err(no_room)?;
    file.seek(SeekFrom::Start(0)).await.map_err(no_room)?;

    session.run(&format!("TRUNCATE ONLY {table}")).await?;
    let copy_in = format!("COPY {table} FROM STDIN (FORMAT binary, FREEZE)");
    let mut sink = pin!(session.client()?.copy_in(&copy_in).await.map_err(failed)?);
    loop {
        let mut chunk = BytesMut::with_capacity(CHUNK_BYTES);
        if file.read_buf(&mut chunk).await.map_err(no_room)? == 0 {
            break;
        }
        sink.feed(chunk.freeze()).await.map_err(failed)?;
    }
    sink.finish().await.map_err(failed)?;
    session.run(&statements(1)).await.map(drop)
}

fn no_room(error: io::Error) -> Error {
    let folder = std::env::temp_dir();
    Error::destination(format!("cannot keep the replica's rows in {}: {error}", folder.display()))
        .caused_by(error)
}
