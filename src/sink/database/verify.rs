//! Compares a replica with its table. The database does it, so the memory here stays small.

use datafusion::prelude::SessionContext;
use futures::TryStreamExt;
use itertools::Itertools;

use super::engine::Engine;
use super::layout::Column;
use super::position::{Position, Request};
use super::rows::{Rows, shown};
use super::step_writer::rows_on;
use super::target::{Target, name_list, quoted};
use crate::catalog::TableSource;
use crate::feed::{ChangeFeed, FeedEvent, ReplicaFeed, is_of_table};
use crate::model::{Error, Result};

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
    engine: &mut dyn Engine,
    target: &Target,
    source: TableSource,
    asked: &Request,
    retries: usize,
) -> Result<Verification> {
    engine.begin_reading().await?;
    let Some(position) = Position::read(engine, target).await? else {
        return Err(Error::invalid(format!("the database has no replica `{target}` to verify")));
    };
    check_comparable(ctx, target, &source, asked, &position).await?;
    let columns = position.layout.all();
    let columns = columns.into_iter().filter(|column| !column.is_row_hash()).collect_vec();
    let expected = engine.create_staging("_iceberg_changes_expected", &columns, &[]).await?;
    let snapshot_id = position.cursor.snapshot_id;
    if snapshot_id.is_some() {
        let mut feed = ChangeFeed::new(source, position.request.options());
        feed.retries = retries;
        let (mut events, mut fields) =
            (ReplicaFeed::new(feed).rows_at(&position.cursor).stream(ctx), Vec::new());
        while let Some(event) = events.try_next().await? {
            match event {
                FeedEvent::Begin(step) => fields = step.columns,
                FeedEvent::Rows(events) => {
                    let Some(rows) = rows_on("after", &events)? else { continue };
                    let rows = Rows::new(&rows, &fields, &columns, &position.layout.key)?;
                    engine.insert(&expected, &rows).await?;
                }
                _ => {}
            }
        }
    }

    let statement = differences(&columns, &expected, &target.sql(), engine.literal_function());
    let mut verification = Verification {
        target: target.to_string(),
        snapshot_id,
        missing_rows: 0,
        extra_rows: 0,
        examples: Vec::new(),
    };
    for row in engine.query(&statement, &[]).await? {
        let [missing, extra, surplus, values @ ..] = row.as_slice() else {
            return Err(Error::bug("a difference has no counts"));
        };
        let count = |text: &str| text.parse().map_err(|_| Error::bug("a count is no number"));
        (verification.missing_rows, verification.extra_rows) = (count(missing)?, count(extra)?);
        let values =
            columns.iter().zip(values).map(|(column, value)| shown(column, value)).join(", ");
        verification.examples.push(match surplus.strip_prefix('-') {
            Some(copies) => format!("missing {copies}: {values}"),
            None => format!("extra {surplus}: {values}"),
        });
    }
    Ok(verification)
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
fn differences(columns: &[&Column], expected: &str, replica: &str, literal: &str) -> String {
    const SURPLUS: &str = "_iceberg_changes_surplus";
    let names = name_list(columns);
    let values =
        columns.iter().map(|column| format!("{literal}({})", quoted(&column.name))).join(", ");
    let total = |sign: &str| {
        let part = format!("CASE WHEN {SURPLUS} {sign} 0 THEN abs({SURPLUS}) ELSE 0 END");
        format!("CAST(sum({part}) OVER () AS text)")
    };
    let (missing, extra) = (total("<"), total(">"));
    format!(
        "SELECT {missing}, {extra}, CAST({SURPLUS} AS text), {values} FROM (\
            SELECT {names}, sum({SURPLUS}) AS {SURPLUS} FROM (\
                SELECT {names}, -1 AS {SURPLUS} FROM {expected} \
                UNION ALL SELECT {names}, 1 FROM {replica}\
            ) sides GROUP BY {names}\
         ) counted WHERE {SURPLUS} != 0 ORDER BY {names} LIMIT {MOST_EXAMPLES}"
    )
}
