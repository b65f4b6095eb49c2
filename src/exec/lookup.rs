//! Resolves a run's equality deletes to rows.
//!
//! The earliest delete that hits a row decides its step. The rows of carried files are fetched
//! in one pass for the whole run, and held, or spilled, until their step.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{AsArray, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::Int64Type;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::TryStreamExt;
use itertools::Itertools;
use roaring::RoaringBitmap;
use tokio::sync::OnceCell;

use super::key_search::{Hits, find_hits};
use super::rows::{Input, RowSource, Sieve};
use super::schedule::Work;
use super::shelves::{Shelf, Shelves};
use crate::model::{Result, Side};
use crate::plan::{CarriedFile, EqualityRun, Lifetime};
use crate::table::ContentFile;

/// One partition's use of a run. It is resolved when a step first needs it.
pub(super) struct Lookup {
    run: Arc<EqualityRun>,
    works: Vec<Arc<Work>>,
    resolved: OnceCell<Result<Resolved>>,
}

pub(super) struct Resolved {
    /// By path and sequence number.
    hits: HashMap<(String, i64), Hits>,
    first_step: usize,
    /// The deleted rows of carried files, by step.
    carried: Shelves,
    _reservation: MemoryReservation,
}

impl Resolved {
    fn hits(&self, file: &ContentFile) -> impl Iterator<Item = (&Lifetime, &RoaringBitmap)> {
        self.hits.get(&(file.path.clone(), file.sequence_number)).into_iter().flatten()
    }

    /// The rows of `file` that are deleted at the base of `step`, and those at its head.
    pub fn dead(&self, file: &ContentFile, step: usize) -> [RoaringBitmap; 2] {
        let lifetimes = [
            Lifetime::Removed..Lifetime::AddedIn(step),
            Lifetime::Throughout..Lifetime::AddedIn(step + 1),
        ];
        lifetimes.map(|live| {
            let hits = self.hits(file).filter(|(lifetime, _)| live.contains(lifetime));
            hits.fold(RoaringBitmap::new(), |dead, (_, rows)| dead | rows)
        })
    }

    pub fn carried(&self, step: usize) -> Shelf {
        self.carried.shelf(step - self.first_step)
    }
}

impl Lookup {
    pub fn new(run: Arc<EqualityRun>, works: Vec<Arc<Work>>) -> Self {
        Self { run, works, resolved: OnceCell::new() }
    }

    pub async fn resolve(&self, source: &Arc<RowSource>) -> Result<&Resolved> {
        self.resolved
            .get_or_init(|| Box::pin(self.search(source)))
            .await
            .as_ref()
            .map_err(Clone::clone)
    }

    #[tracing::instrument(level = "debug", name = "resolve_equality_deletes", skip_all, fields(steps = ?self.run.steps))]
    async fn search(&self, source: &Arc<RowSource>) -> Result<Resolved> {
        let run = &self.run;
        let carrying = self.works.iter().filter(|work| work.deletes_carried_rows).collect_vec();
        let carried = if carrying.is_empty() { &[][..] } else { &run.carried };
        let changed = self.works.iter().flat_map(|work| {
            let reached = work.changes().filter(|change| change.has_equality_deletes);
            reached.map(|change| (&change.file, work.commit.ordinal as usize))
        });
        let mut files = changed
            .chain(carried.iter().map(|carried| (&carried.file, carried.steps.end - 1)))
            .collect_vec();
        files.sort_by(|(a, a_last), (b, b_last)| {
            (&a.path, a.sequence_number, b_last).cmp(&(&b.path, b.sequence_number, a_last))
        });
        files.dedup_by_key(|(file, _)| (&file.path, file.sequence_number));

        let hits = find_hits(source, run, &files).await?;
        let reservation = source.resources.reservation("deleted positions", false);
        reservation.try_grow(
            hits.values().flat_map(Hits::values).map(RoaringBitmap::serialized_size).sum(),
        )?;
        let shelves = Shelves::new(&source.resources, run.steps.len());
        let resolved = Resolved {
            hits,
            first_step: run.steps.start,
            carried: shelves,
            _reservation: reservation,
        };

        let side = carrying.iter().all(|work| work.compared.is_empty()).then_some(Side::Delete);
        let sieve = Arc::new(Sieve::new(&source.spec.query, side, true)?);
        let fetches = carried.iter().map(|carried| {
            let hits = resolved
                .hits(&carried.file)
                .map(|(lifetime, rows)| (*lifetime, rows.clone()))
                .collect();
            let shelves = resolved.carried.clone();
            let (source, sieve, file) = (source.clone(), sieve.clone(), carried.clone());
            (
                carried.file.size,
                fetch_carried(source, sieve, file, hits, resolved.first_step, shelves),
            )
        });
        source.resources.run_all(fetches.collect()).await?;
        Ok(resolved)
    }
}

/// Reads the rows that a carried file loses, and puts each on the shelf of its step.
async fn fetch_carried(
    source: Arc<RowSource>,
    sieve: Arc<Sieve>,
    carried: CarriedFile,
    hits: Hits,
    first_step: usize,
    shelves: Shelves,
) -> Result<()> {
    let during = Lifetime::AddedIn(carried.steps.start)..Lifetime::AddedIn(carried.steps.end);
    if hits.range(during.clone()).next().is_none() {
        return Ok(());
    }
    let dead = source.deleted(&carried.file, &carried.position_deletes).await?;
    let reservation = source.resources.reservation("deleted positions", false);
    let count: u64 = hits.values().map(RoaringBitmap::len).sum();
    reservation.try_grow(count as usize * size_of::<(u32, Lifetime)>())?;
    // The sort is stable, so the first of a row's hits is its earliest.
    let hit = hits.iter().flat_map(|(lifetime, rows)| rows.iter().map(|row| (row, *lifetime)));
    let earliest = hit.sorted_by_key(|(row, _)| *row).dedup_by(|a, b| a.0 == b.0);
    let deaths = earliest.filter_map(|(row, lifetime)| match lifetime {
        Lifetime::AddedIn(step) if during.contains(&lifetime) && !dead.contains(row) => {
            Some((row, (step - first_step) as u32))
        }
        _ => None,
    });
    let deaths = deaths.collect_vec();
    reservation.resize(size_of_val(&deaths[..]));
    let mut batches = source.read(
        Input { file: carried.file, rows: deaths.iter().map(|(row, _)| row).collect() },
        &sieve,
    );
    let mut deaths = deaths.into_iter();
    while let Some(mut batch) = batches.try_next().await? {
        let positions = batch.remove_column(batch.num_columns() - 1);
        let steps = positions.as_primitive::<Int64Type>().values().iter().map(|position| {
            deaths.find(|(row, _)| i64::from(*row) == *position).map_or(0, |(_, step)| step)
        });
        for (step, rows) in steps.zip(0u32..).into_group_map() {
            let rows = match batch.num_columns() {
                0 => batch.slice(0, rows.len()),
                _ => take_record_batch(&batch, &UInt32Array::from(rows))?,
            };
            shelves.shelf(step as usize).push(rows)?;
        }
    }
    Ok(())
}
