//! Compares a replica with its table. The database finds the rows that differ, so the memory here
//! stays small.

use async_stream::try_stream;
use datafusion::prelude::SessionContext;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::connection::{Connection, SqlDialect, number};
use super::position::{Position, Request};
use super::replica::{Column, Rows, Target, events_with, quoted, shown};
use super::write::events_of;
use crate::catalog::TableSource;
use crate::feed::{ChangeFeed, FeedEvent, ReplicaFeed, ViewStep, is_of_table};
use crate::model::{Error, Result};
use crate::view::{State, Types, View};

const MOST_EXAMPLES: usize = 20;

/// How a replica differs from its table at the replica's position.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verification {
    /// The replica's name.
    pub target: String,
    /// The snapshot of its position; `None` for the empty table.
    pub snapshot_id: Option<i64>,
    /// How many rows only the table has. A changed row is both missing and extra.
    pub missing_rows: u64,
    /// How many rows only the replica has.
    pub extra_rows: u64,
    /// Up to 20 of those rows, each like `missing 1: id=7, status='open'`.
    pub examples: Vec<String>,
}

impl Verification {
    /// Whether the replica has exactly the table's rows.
    pub fn is_equal(&self) -> bool {
        self.missing_rows == 0 && self.extra_rows == 0
    }
}

/// The position and the rows are read in one transaction, so a sync may run meanwhile.
pub(super) async fn verify(
    ctx: &SessionContext,
    connection: &mut dyn Connection,
    target: &Target,
    source: TableSource,
    asked: &Request,
    retries: usize,
) -> Result<Verification> {
    let missing = || Error::invalid(format!("the database has no replica `{target}` to verify"));
    Position::read(connection, target).await?.ok_or_else(missing)?;
    connection.begin_reading(target).await?;
    let position = Position::read(connection, target).await?.ok_or_else(missing)?;
    check_comparable(ctx, target, &source, asked, &position).await?;
    let columns = position.schema.all();
    let columns = columns.into_iter().filter(|column| !column.is_row_hash()).collect_vec();
    let rows = || expected_rows(ctx, source.clone(), &position, &columns, retries);
    let mut verification = Verification {
        target: target.to_string(),
        snapshot_id: position.cursor.snapshot_id,
        missing_rows: 0,
        extra_rows: 0,
        examples: Vec::new(),
    };
    if connection.surely_holds(target, &columns, rows()).await? {
        return connection.commit().await.map(|()| verification);
    }

    let (expected, mut batches) = (connection.create_staging(&columns, &[]).await?, rows());
    while let Some(rows) = batches.try_next().await? {
        connection.insert(&expected, rows).await?;
    }
    let statement = differences(&columns, &expected, &target.sql(), connection.dialect());
    for row in connection.query(&statement, &[]).await? {
        let [missing, extra, surplus, values @ ..] = row.as_slice() else {
            return Err(Error::bug("a difference has no counts"));
        };
        (verification.missing_rows, verification.extra_rows) = (number(missing)?, number(extra)?);
        let values =
            columns.iter().zip(values).map(|(column, value)| shown(column, value)).join(", ");
        verification.examples.push(match surplus.strip_prefix('-') {
            Some(copies) => format!("missing {copies}: {values}"),
            None => format!("extra {surplus}: {values}"),
        });
    }
    connection.commit().await?;
    Ok(verification)
}

/// The rows that a replica at `position` must hold.
fn expected_rows<'a>(
    ctx: &'a SessionContext,
    source: TableSource,
    position: &'a Position,
    columns: &'a [&Column],
    retries: usize,
) -> BoxStream<'a, Result<Rows>> {
    Box::pin(try_stream! {
        let (mut events, mut fields) = (load_at(ctx, source, position, retries).await?, Vec::new());
        while let Some(event) = events.try_next().await? {
            match event {
                FeedEvent::Begin(step) => fields = step.columns,
                FeedEvent::Rows(events) => {
                    let Some((_, rows)) = events_with("after", &events)? else { continue };
                    yield Rows::new(&rows, &fields, columns, &position.schema.key)?;
                }
                _ => {}
            }
        }
    })
}

/// The events of a first load that ends at `position`.
async fn load_at(
    ctx: &SessionContext,
    source: TableSource,
    Position { request, cursor, .. }: &Position,
    retries: usize,
) -> Result<BoxStream<'static, Result<FeedEvent>>> {
    if source.is_view() {
        let mut view =
            View::open(&source, &request.options(), Types::OfTable, &ctx.state()).await?;
        let point = cursor
            .point_in(&mut view)
            .await?
            .ok_or_else(|| Error::bug("a replica is at no point"))?;
        let step = ViewStep::new(&view, None, point, true).await?;
        return Ok(events_of(&view, &step, State::Unkept).await?.events);
    }
    if cursor.snapshot_id.is_none() {
        return Ok(stream::empty().boxed());
    }
    let mut feed = ChangeFeed::new(source, request.options());
    feed.retries = retries;
    Ok(ReplicaFeed::new(feed).rows_at(cursor).stream(ctx))
}

async fn check_comparable(
    ctx: &SessionContext,
    target: &Target,
    source: &TableSource,
    asked: &Request,
    Position { request: stored, cursor, .. }: &Position,
) -> Result<()> {
    fn differs<T: PartialEq>(asked: &Option<T>, stored: &Option<T>) -> bool {
        asked.is_some() && asked != stored
    }
    // The feed retries a table that does not load, or reports it.
    let table = source.load(&ctx.state()).await.ok();
    let problem = match &table {
        _ if differs(&asked.columns, &stored.columns) || differs(&asked.filter, &stored.filter) => {
            "was synced with other columns or another filter; leave them out to verify it"
                .to_owned()
        }
        Some(_) if cursor.view.is_some() => "is the replica of a query".to_owned(),
        Some(table) if !is_of_table(cursor, table) => {
            format!("is the replica of another table, which was {}", stored.source)
        }
        Some(table) if cursor.snapshot_id.is_some_and(|id| table.snapshot(id).is_none()) => {
            "is at a snapshot that has expired; sync it first".to_owned()
        }
        _ => return Ok(()),
    };
    Err(Error::invalid(format!("`{target}` {problem}")))
}

/// The first rows that the two tables hold unequally often, each after the totals and its surplus.
fn differences(columns: &[&Column], expected: &str, replica: &str, dialect: &SqlDialect) -> String {
    let numbered = || columns.iter().zip(0..);
    let exact = |(column, at): (&&Column, usize)| {
        format!("{} AS c{at}", (dialect.exact)(&column.kind, quoted(&column.name)))
    };
    let exact = numbered().map(exact).join(", ");
    let names = numbered().map(|(_, at)| format!("c{at}")).join(", ");
    let values =
        numbered().map(|(_, at)| format!("{}(c{at})", dialect.literal_function)).join(", ");
    let total = |sign: &str| {
        format!(
            "CAST(sum(CASE WHEN surplus {sign} 0 THEN abs(surplus) ELSE 0 END) OVER () AS text)"
        )
    };
    let (missing, extra) = (total("<"), total(">"));
    // No level names a column twice, since PostgreSQL selects at most 1,664 values.
    format!(
        "SELECT missing, extra, CAST(surplus AS text), {values} FROM (\
            SELECT {missing} AS missing, {extra} AS extra, surplus, {names} FROM (\
                SELECT {names}, sum(side) AS surplus FROM (\
                    SELECT {exact}, -1 AS side FROM {expected} UNION ALL SELECT {exact}, 1 FROM {replica}\
                ) sides GROUP BY {names}\
            ) counted WHERE surplus != 0 ORDER BY {names} LIMIT {MOST_EXAMPLES}\
         ) examples"
    )
}
