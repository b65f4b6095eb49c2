//! One partition's use of an equality run. The rows that carried files lose are fetched in one
//! pass for the whole run, and held, or spilled, until their step.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::execution::memory_pool::MemoryReservation;
use futures::TryStreamExt;
use itertools::Itertools;
use tokio::sync::OnceCell;

use super::deleted_rows::{DeadRows, Death, Deaths};
use super::file_search::{Searched, find_deaths};
use crate::exec::runtime::{Scatter, SpillBuffer, SpillBuffers};
use crate::exec::schedule::StepWork;
use crate::exec::source::file_id::FileId;
use crate::exec::source::positions::take_positions;
use crate::exec::source::read_spec::{Purpose, ReadSpec};
use crate::exec::source::row_source::{FileRows, RowSource};
use crate::format::RowSet;
use crate::model::{Error, Result, Side};
use crate::plan::{CarriedFile, EqualityRun, FileChange, common_prefix};
use crate::table::ContentFile;

/// It is resolved when a step first needs it.
pub(crate) struct Lookup {
    run: Arc<EqualityRun>,
    works: Vec<Arc<StepWork>>,
    resolved: OnceCell<Result<Resolved>>,
}

pub(crate) struct Resolved {
    deaths: HashMap<FileId, Deaths>,
    first_step: usize,
    /// The deleted rows of carried files, by step.
    carried: SpillBuffers,
    _reservation: MemoryReservation,
}

impl Resolved {
    fn deaths(&self, file: &ContentFile) -> Result<&Deaths> {
        self.deaths.get(&FileId::of(file)).ok_or_else(|| Error::bug("a file was not searched"))
    }

    pub fn dead(&self, file: &ContentFile, step: usize) -> Result<DeadRows> {
        Ok(self.deaths(file)?.in_step(step))
    }

    pub fn carried(&self, step: usize) -> SpillBuffer {
        self.carried.buffer(step - self.first_step)
    }
}

impl Lookup {
    pub fn new(run: Arc<EqualityRun>, works: Vec<Arc<StepWork>>) -> Self {
        Self { run, works, resolved: OnceCell::new() }
    }

    pub async fn resolve(&self, source: &Arc<RowSource>) -> Result<&Resolved> {
        let resolved = self.resolved.get_or_init(|| Box::pin(self.search(source))).await;
        resolved.as_ref().map_err(Clone::clone)
    }

    #[tracing::instrument(level = "debug", name = "resolve_equality_deletes", skip_all, fields(steps = ?self.run.steps))]
    async fn search(&self, source: &Arc<RowSource>) -> Result<Resolved> {
        let (run, resources) = (&self.run, &source.resources);
        let carrying = self.works.iter().filter(|work| work.deletes_carried_rows).collect_vec();
        let carried = if carrying.is_empty() { &[][..] } else { &run.carried };
        let changed = self.works.iter().flat_map(|work| work.changes());
        let changed = changed.filter(|change| change.has_equality_deletes);
        let files = changed
            .map(|change| Searched {
                file: change.file.clone(),
                only_changes: stays_as_it_is(change),
            })
            .chain(
                carried
                    .iter()
                    .map(|carried| Searched { file: carried.file.clone(), only_changes: true }),
            )
            .sorted_by_key(|searched| searched.only_changes)
            .unique_by(|searched| FileId::of(&searched.file))
            .collect_vec();

        let deaths = find_deaths(source, run, &files).await?;
        let reservation = resources.reservation("deleted positions", false);
        reservation.try_grow(deaths.iter().map(Deaths::memory_size).sum())?;
        let resolved = Resolved {
            deaths: files.iter().map(|searched| FileId::of(&searched.file)).zip(deaths).collect(),
            first_step: run.steps.start,
            carried: SpillBuffers::new(resources, run.steps.len()),
            _reservation: reservation,
        };

        let is_compared = carrying.iter().any(|work| !work.compared.is_empty());
        let purpose = if is_compared { Purpose::Compared } else { Purpose::Streamed(Side::Delete) };
        let by_step = run.steps.clone().map(|step| resolved.carried(step)).collect();
        let fetch = Arc::new(Fetch {
            source: source.clone(),
            spec: Arc::new(ReadSpec::with_positions(&source.query, purpose)?),
            by_step: Scatter::new(resources, by_step),
            first_step: run.steps.start as u32,
        });
        let mut fetches = Vec::new();
        for file in carried {
            let during = resolved.deaths(&file.file)?.during().iter().copied();
            let deaths =
                during.filter(|death| file.steps.contains(&(death.step as usize))).collect_vec();
            if !deaths.is_empty() {
                fetches.push((file.clone(), deaths));
            }
        }
        let fetch_of = |(file, deaths): (CarriedFile, Vec<Death>)| {
            (file.file.size, fetch.clone().lost_rows(file, deaths))
        };
        resources.run_each(fetches, fetch_of).await?;
        fetch.by_step.finish().await?;
        Ok(resolved)
    }
}

/// Whether nothing but equality deletes changes for a file.
fn stays_as_it_is(change: &FileChange) -> bool {
    let (Some(base), Some(head)) = (&change.base, &change.head) else { return false };
    base.len() == head.len() && common_prefix(base, head) == base.len()
}

struct Fetch {
    source: Arc<RowSource>,
    spec: Arc<ReadSpec>,
    by_step: Scatter,
    first_step: u32,
}

impl Fetch {
    /// Reads the rows that a carried file loses, and puts each in the buffer of its step.
    async fn lost_rows(self: Arc<Self>, carried: CarriedFile, deaths: Vec<Death>) -> Result<()> {
        let CarriedFile { file, position_deletes, .. } = carried;
        let gone = self.source.position_deletes.named(&file, &position_deletes).await?;
        let rows = deaths.iter().map(|death| death.row).filter(|row| !gone.contains(*row));
        let mut batches =
            self.source.read(FileRows { file, rows: RowSet::Only(rows.collect()) }, &self.spec);
        let mut deaths = deaths.into_iter();
        while let Some(mut batch) = batches.try_next().await? {
            let steps = take_positions(&mut batch).into_iter().map(|row| {
                let death = deaths.find(|death| death.row == row);
                let death = death.ok_or_else(|| Error::bug("a fetched row was not deleted"))?;
                Ok(death.step - self.first_step)
            });
            let steps = steps.collect::<Result<_>>()?;
            self.by_step.push(batch, steps).await?;
        }
        Ok(())
    }
}
