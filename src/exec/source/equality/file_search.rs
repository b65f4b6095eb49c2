//! Searches data files for the keys of equality deletes. Keys that outgrow memory are matched
//! bucket by bucket. A follower asks its index of a file, in place of the file.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use futures::{StreamExt, TryStreamExt};
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;
use parking_lot::Mutex;

use super::delete_set::{DeleteSet, Reaching};
use super::deleted_rows::Deaths;
use super::key_probe::{DeletedKeys, Probe};
use super::key_range::may_be_one_of;
use crate::exec::compare::{Built, Key, Sets, build, match_all};
use crate::exec::runtime::{SpillBuffer, SpillBuffers};
use crate::exec::source::follower_cache::{FollowerCache, KeyIndex};
use crate::exec::source::row_source::RowSource;
use crate::format::{Batches, RowSet, Selection, position_field};
use crate::model::{PruningPredicate, Result, blocking};
use crate::plan::{EqualityRun, Lifetime};
use crate::table::ContentFile;

/// A data file to search.
pub(super) struct Searched {
    pub file: Arc<ContentFile>,
    /// Whether just those rows matter whose deletes the run adds or removes.
    pub only_changes: bool,
}

/// The deaths in each of `files`.
pub(super) async fn find_deaths(
    source: &Arc<RowSource>,
    run: &EqualityRun,
    files: &[Searched],
) -> Result<Vec<Deaths>> {
    let deaths: Arc<[Mutex<Deaths>]> = files.iter().map(|_| Mutex::default()).collect();
    // An index holds the rows that are live, so it knows of one key and of no row that comes back.
    let has_one_key = run.keys.len() == 1;
    let revives = run.deletes.iter().any(|delete| delete.lifetime == Lifetime::Removed);
    let cache = source.follower_cache.as_ref().filter(|_| has_one_key && !revives);
    for (ids, columns) in &run.keys {
        let deletes = DeleteSet::new(run, ids, &source.reader.layouts);
        let reaching = files.iter().map(|file| deletes.reaching(&file.file)).collect();
        let probe =
            Probe { key: Key::columns(0..ids.len()), deletes, reaching, deaths: deaths.clone() };
        let key = Key::fields(columns, ids)?;
        let search =
            Search { source, files, ids, columns, key, probe: Arc::new(probe), has_one_key };
        match cache {
            Some(cache) => search.run_with_indexes(cache).await?,
            None => search.run(&search.reached()).await?,
        }
    }
    let settled = deaths.iter().map(|deaths| {
        let mut deaths = std::mem::take(&mut *deaths.lock());
        deaths.settle();
        deaths
    });
    Ok(settled.collect())
}

/// The search for one set of key fields.
struct Search<'a> {
    source: &'a Arc<RowSource>,
    files: &'a [Searched],
    ids: &'a [i32],
    columns: &'a [NestedFieldRef],
    key: Key,
    probe: Arc<Probe>,
    has_one_key: bool,
}

impl Search<'_> {
    /// The indexes of the files that any delete reaches.
    fn reached(&self) -> Vec<usize> {
        self.probe.reaching.iter().positions(|reaching| !reaching.is_empty()).collect()
    }

    /// The ranks of the deletes that reach any of `files`: those that the run adds or removes,
    /// and the old ones.
    fn deletes_for(&self, files: &[usize]) -> (Vec<usize>, Vec<usize>) {
        let set = &self.probe.deletes;
        let ranks = set.union(files.iter().map(|at| &self.probe.reaching[*at]));
        ranks.into_iter().partition(|rank| set.deletes[*rank].lifetime != Lifetime::Throughout)
    }

    /// Scans `files`.
    async fn run(&self, files: &[usize]) -> Result<()> {
        let resources = &self.source.resources;
        let buffers = SpillBuffers::new(resources, 2);
        let (keys, rows) = (buffers.buffer(0), buffers.buffer(1));
        let (changing, old) = self.deletes_for(files);
        self.read_keys(&changing, &PruningPredicate::ALWAYS, &keys).await?;
        let is_changing = may_be_one_of(&keys, self.ids).await?;
        // A row that another key deletes now may have been dead by this one already.
        let needs_all = |at: &usize| !(self.files[*at].only_changes && self.has_one_key);
        let mut is_deleted = is_changing.clone();
        if !old.is_empty() && files.iter().any(needs_all) {
            self.read_keys(&old, &PruningPredicate::ALWAYS, &keys).await?;
            is_deleted = may_be_one_of(&keys, self.ids).await?;
        } else {
            self.read_keys(&old, &is_changing, &keys).await?;
        }

        let deleted = self.table_of(&keys).await?;
        let fields = self.columns.iter().cloned().chain([position_field()]).collect_vec();
        let selection = |test| Arc::new(Selection::new(fields.clone()).with_test(test));
        let (of_all, of_changes) = (selection(is_deleted), selection(is_changing));
        let scan_of = |at: usize| {
            let (file, selection) =
                (&self.files[at].file, if needs_all(&at) { &of_all } else { &of_changes });
            let mut batches = self.read_flat(file, at, selection.clone());
            let (probe, deleted, rows) = (self.probe.clone(), deleted.clone(), rows.clone());
            let scan = async move {
                while let Some(batch) = batches.try_next().await? {
                    match &deleted {
                        Some(deleted) => probe.probe(deleted, &batch)?,
                        None => rows.push(batch).await?,
                    }
                }
                Ok(())
            };
            // Keys are a small part of a file.
            (file.size / 8, scan)
        };
        resources.run_each(files.to_vec(), scan_of).await?;
        if deleted.is_none() {
            match_all(resources, self.probe.clone(), Sets { build: keys, probe: rows }).await?;
        }
        Ok(())
    }

    /// Asks the cache's index of each file that has one or gets one, and scans the others.
    async fn run_with_indexes(&self, cache: &Arc<FollowerCache>) -> Result<()> {
        let reached = self.reached();
        let (wanted, mut scanned): (Vec<usize>, Vec<usize>) =
            reached.iter().partition(|at| self.files[**at].only_changes);
        let digests = Digests::new(&self.probe.deletes, cache);
        let wanted_indexes = wanted
            .iter()
            .map(|at| (self.files[*at].file.clone(), digests.of(&self.probe.reaching[*at]).old));
        let indexes = cache
            .take_indexes(self.source.keeper(self.columns, &self.key), wanted_indexes.collect())
            .await?;
        let mut indexed = Vec::new();
        for (at, index) in wanted.into_iter().zip(indexes) {
            match index {
                Some(index) => indexed.push((at, index)),
                None => scanned.push(at),
            }
        }

        // A new index has yet to learn what the old deletes did.
        let is_behind = |(at, index): &&(usize, KeyIndex)| {
            index.applied != digests.of(&self.probe.reaching[*at]).old
        };
        let (mut ranks, _) = self.deletes_for(&indexed.iter().map(|(at, _)| *at).collect_vec());
        ranks.extend(
            self.deletes_for(&indexed.iter().filter(is_behind).map(|(at, _)| *at).collect_vec()).1,
        );
        let keys = SpillBuffers::new(&self.source.resources, 1).buffer(0);
        self.read_keys(&ranks, &PruningPredicate::ALWAYS, &keys).await?;
        let Some(deleted) = self.table_of(&keys).await? else { return self.run(&reached).await };

        let (probe, cache) = (self.probe.clone(), cache.clone());
        let ask = move || {
            let hashes = cache.hashes_of(deleted.keys().iter());
            let mut damaged = Vec::new();
            for (at, mut index) in indexed {
                let found = index.find(&hashes, |key| deleted.keys().number_of(key));
                let Ok(found) = found.inspect_err(|error| cache.report(error)) else {
                    damaged.push(at);
                    continue;
                };
                found.into_iter().for_each(|(row, key)| probe.note_hit(&deleted, key, at, row));
                index
                    .remove(&probe.deaths[at].lock().at_end(), digests.of(&probe.reaching[at]).all);
                cache.put_back(index);
            }
            Ok(damaged)
        };
        scanned.extend(blocking(ask).await?);
        if scanned.is_empty() { Ok(()) } else { self.run(&scanned).await }
    }

    /// Adds the keys of the deletes at `ranks` to `keys`, but for some that fail `test`.
    async fn read_keys(
        &self,
        ranks: &[usize],
        test: &PruningPredicate,
        keys: &SpillBuffer,
    ) -> Result<()> {
        let selection = Arc::new(Selection::new(self.columns.to_vec()).with_test(test.clone()));
        let read_of = |rank: usize| {
            let (file, keys) = (&self.probe.deletes.deletes[rank].file, keys.clone());
            let mut batches = self.read_flat(file, rank, selection.clone());
            let read = async move {
                while let Some(batch) = batches.try_next().await? {
                    keys.push(batch).await?;
                }
                Ok(())
            };
            (file.size, read)
        };
        self.source.resources.run_each(ranks.to_vec(), read_of).await
    }

    /// The table of `keys`, which it then empties, if they fit in one.
    async fn table_of(&self, keys: &SpillBuffer) -> Result<Option<Arc<DeletedKeys>>> {
        let Built::Table(table) = build(&self.source.resources, &*self.probe, keys, 0).await?
        else {
            return Ok(None);
        };
        keys.clear().await;
        Ok(Some(Arc::new(DeletedKeys::new(table, &self.probe.deletes))))
    }

    /// Reads a file as its key's fields, then `number`, then any further column of `selection`.
    fn read_flat(
        &self,
        file: &Arc<ContentFile>,
        number: usize,
        selection: Arc<Selection>,
    ) -> Batches {
        let (key, width) = (self.key.clone(), self.columns.len());
        let flatten = move |batch: Result<RecordBatch>| {
            let batch = batch?;
            let mut arrays = key.arrays(&batch)?;
            arrays.push(
                Arc::new(UInt32Array::from_value(number as u32, batch.num_rows())) as ArrayRef
            );
            arrays.extend_from_slice(&batch.columns()[width..]);
            Ok(RecordBatch::try_from_iter_with_nullable(
                arrays.into_iter().map(|array| ("", array, true)),
            )?)
        };
        self.source.reader.scan(file.clone(), RowSet::all(), selection).map(flatten).boxed()
    }
}

/// Sums of the hashes of deletes, which tell one set of them from another.
#[derive(Clone, Copy, Default)]
struct Digest {
    /// Of those that were live before the run.
    old: u64,
    all: u64,
}

/// For each rank, the digest of the deletes before it.
struct Digests(Vec<Digest>);

impl Digests {
    fn new(set: &DeleteSet, cache: &FollowerCache) -> Self {
        let sums = set.deletes.iter().scan(Digest::default(), |sum, delete| {
            let hash = cache.hash_of_delete(&delete.file);
            sum.all = sum.all.wrapping_add(hash);
            if delete.lifetime == Lifetime::Throughout {
                sum.old = sum.old.wrapping_add(hash);
            }
            Some(*sum)
        });
        Self([Digest::default()].into_iter().chain(sums).collect())
    }

    fn of(&self, reaching: &Reaching) -> Digest {
        reaching.ranges().fold(Digest::default(), |sum, ranks| {
            let (before, after) = (self.0[ranks.start], self.0[ranks.end]);
            Digest {
                old: sum.old.wrapping_add(after.old.wrapping_sub(before.old)),
                all: sum.all.wrapping_add(after.all.wrapping_sub(before.all)),
            }
        })
    }
}
