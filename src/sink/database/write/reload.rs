//! Turns the staged rows of a reload into their difference from those of the replica.

use itertools::Itertools;

use super::staged::{PLACE, Staged, assignments};
use crate::model::Result;
use crate::sink::database::connection::Connection;
use crate::sink::database::replica::{name_list, quoted};

/// The difference is usually small, so it goes into a new staging table.
pub(super) async fn difference(connection: &mut dyn Connection, all: Staged) -> Result<Staged> {
    let mut rest = Staged::create(connection, &all.target, &all.schema, all.task).await?;
    rest.attachments = all.attachments.clone();
    let (Staged { table, staging, .. }, key, columns) =
        (&all, all.key(), name_list(&all.schema.all()));
    let names = all.schema.identity().into_iter().map(|column| quoted(&column.name));
    let has_null = names.map(|name| format!("{name} IS NULL")).join(" OR ");
    connection.execute(&format!("DELETE FROM {table} WHERE {has_null}")).await?;

    let (extra, missing) = if all.schema.has_key() {
        all.refuse_twins(connection).await?;
        let is_same = all.same_row("a", "t");
        (
            format!("{table} t WHERE NOT EXISTS (SELECT 1 FROM {staging} a WHERE {is_same})"),
            format!("{staging} a WHERE NOT EXISTS (SELECT 1 FROM {table} t WHERE {is_same})"),
        )
    } else {
        repair_by_hash(connection, &all).await?;
        let surplus = format!(
            "SELECT {key}, sum(side) AS {PLACE} FROM (\
                SELECT {key}, -1 AS side FROM {staging} UNION ALL SELECT {key}, 1 FROM {table}\
             ) sides GROUP BY {key} HAVING sum(side) <> 0"
        );
        let surplus = connection.stage_query(&surplus).await?;
        connection.analyze_staging(&surplus, &all.schema.identity()).await?;
        let own = all
            .schema
            .all()
            .into_iter()
            .map(|column| format!("o.{}", quoted(&column.name)))
            .join(", ");
        // As many rows of each hash as `side` has too many.
        let copies = |side: &str, sign: &str| {
            format!(
                "(SELECT {own}, row_number() OVER (PARTITION BY s.{key}) - abs(s.{PLACE}) AS {PLACE} \
                  FROM {surplus} s CROSS JOIN {side} o WHERE s.{PLACE} {sign} 0 AND o.{key} = s.{key}\
                 ) numbered WHERE {PLACE} <= 0"
            )
        };
        (copies(table, ">"), copies(staging, "<"))
    };
    let stage = |names: &str, place: i32, source: String| {
        format!(
            "INSERT INTO {} ({names}, {PLACE}) SELECT {names}, {place} FROM {source}",
            rest.staging
        )
    };
    let (remove, add) = (stage(&key, -1, extra), stage(&columns, 3, missing));
    rest.removed = connection.execute(&remove).await?;
    rest.added = connection.execute(&add).await?;
    rest.analyze(connection).await?;
    Ok(rest)
}

/// Gives each row the values that its hash stands for.
async fn repair_by_hash(connection: &mut dyn Connection, all: &Staged) -> Result<()> {
    let Staged { table, staging, .. } = all;
    let (hash, values) = (all.key(), all.schema.values());
    let is_same = all.same_values("a", "t", &values);
    let wrong = format!(
        "{table} t WHERE NOT {} AND {}",
        all.is_added("t", &format!("AND {is_same}")),
        all.is_added("t", "")
    );
    if connection.count(&wrong).await? == 0 {
        return Ok(());
    }
    let repair = format!(
        "UPDATE {table} AS t SET {} FROM (\
            SELECT {}, row_number() OVER (PARTITION BY {hash}) AS {PLACE} FROM {staging}\
         ) a WHERE a.{PLACE} = 1 AND {} AND NOT {is_same}",
        assignments(&values),
        name_list(&all.schema.all()),
        all.same_key("a", "t")
    );
    connection.execute(&repair).await?;
    if !all.attachments.triggers.is_empty() && connection.count(&wrong).await? > 0 {
        return Err(all.blame_triggers());
    }
    Ok(())
}
