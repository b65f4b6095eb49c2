//! Finds the rows that equality deletes hit: one table of all their keys, and one scan of each
//! data file's key columns. Keys that outgrow memory are matched bucket by bucket.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::datatypes::{Int64Type, UInt32Type};
use async_trait::async_trait;
use futures::TryStreamExt;
use parking_lot::Mutex;
use roaring::RoaringBitmap;

use super::buckets::{Matching, Table, build, match_all};
use super::keys::{Key, Screen};
use super::rows::RowSource;
use super::shelves::{Shelf, Shelves};
use crate::format::{Selection, position_field};
use crate::model::{ColumnBounds, PruningPredicate, Result};
use crate::plan::{EqualityIndex, EqualityRun, Lifetime};
use crate::table::ContentFile;

/// The positions of one data file that deletes hit, by the earliest lifetime among those deletes.
pub(super) type Hits = BTreeMap<Lifetime, RoaringBitmap>;

/// The hits in each of `files`, by its path and sequence number. Each is given with the last
/// step that matters to it.
pub(super) async fn find_hits(
    source: &Arc<RowSource>,
    run: &Arc<EqualityRun>,
    files: &[(&Arc<ContentFile>, usize)],
) -> Result<HashMap<(String, i64), Hits>> {
    let mut searches: BTreeMap<&[i32], Search> = BTreeMap::new();
    let index = EqualityIndex::new(run, &source.spec.layouts);
    for (at, (file, last_step)) in files.iter().enumerate() {
        for (delete_at, delete) in index.matching(file, *last_step) {
            let ids = delete.file.equality_ids().unwrap_or_default();
            let search = searches.entry(ids).or_default();
            let bounds = search
                .deletes
                .entry(delete_at)
                .or_insert_with(|| run.key_bounds(&delete.file, ids));
            match search.files.last_mut().filter(|(last, _)| *last == at) {
                Some((_, hull)) => {
                    hull.iter_mut().zip(bounds).for_each(|(hull, more)| hull.extend(more))
                }
                None => search.files.push((at, bounds.clone())),
            }
        }
    }
    let found = Arc::new(Found {
        run: run.clone(),
        is_global: run
            .deletes
            .iter()
            .map(|delete| source.spec.layouts.is_global(&delete.file))
            .collect(),
        files: files.iter().map(|(file, _)| (Arc::clone(file), Mutex::default())).collect(),
    });
    for (ids, search) in searches {
        search.run(source, ids, &found).await?;
    }

    let hits = found.files.iter().map(|(file, hits)| {
        ((file.path.clone(), file.sequence_number), std::mem::take(&mut *hits.lock()))
    });
    Ok(hits.collect())
}

/// The data files being searched, with their hits so far.
struct Found {
    run: Arc<EqualityRun>,
    /// For each delete of the run, whether it reaches every partition.
    is_global: Vec<bool>,
    files: Vec<(Arc<ContentFile>, Mutex<Hits>)>,
}

/// The deletes with one set of key fields, and the data files that they may reach.
#[derive(Default)]
struct Search {
    /// By index in the run, with the bounds of their keys.
    deletes: BTreeMap<usize, Vec<ColumnBounds>>,
    /// Indexes into [`Found::files`], with the bounds of the keys that may reach each.
    files: Vec<(usize, Vec<ColumnBounds>)>,
}

impl Search {
    async fn run(self, source: &Arc<RowSource>, ids: &[i32], found: &Arc<Found>) -> Result<()> {
        let (resources, run) = (&source.resources, &found.run);
        let columns = run.key_columns(ids).to_vec();
        let key = Key::fields(&columns, ids)?;
        // Reads a file as its key's fields, then `number`, then any further column.
        let flatten = |file: &Arc<ContentFile>, number: usize, selection: Selection| {
            let (key, width) = (key.clone(), columns.len());
            source
                .reader
                .scan(file.clone(), crate::format::RowSet::all(), Arc::new(selection))
                .and_then(move |batch| {
                    let flat = key.arrays(&batch).and_then(|mut arrays| {
                        arrays.push(Arc::new(UInt32Array::from_value(
                            number as u32,
                            batch.num_rows(),
                        )) as ArrayRef);
                        arrays.extend_from_slice(&batch.columns()[width..]);
                        Ok(RecordBatch::try_from_iter_with_nullable(
                            arrays.into_iter().map(|array| ("", array, true)),
                        )?)
                    });
                    std::future::ready(flat)
                })
        };
        let [keys, rows] = Shelves::array(resources);
        let reads = self.deletes.keys().map(|at| {
            let (file, keys) = (&run.deletes[*at].file, keys.clone());
            let batches = flatten(file, *at, Selection::new(columns.clone()));
            (file.size, batches.try_for_each(move |batch| std::future::ready(keys.push(batch))))
        });
        resources.run_all(reads.collect()).await?;

        let probe = Arc::new(Probe { key: Key::columns(0..ids.len()), found: found.clone() });
        let table = build(resources, &*probe, &keys, 0).await?.ok().map(Arc::new);
        if table.is_some() {
            keys.clear();
        }
        let scans = self.files.into_iter().map(|(at, bounds)| {
            let test = PruningPredicate::And(
                ids.iter()
                    .zip(bounds)
                    .map(|(id, bounds)| PruningPredicate::within(*id, bounds))
                    .collect(),
            );
            let fields = columns.iter().cloned().chain([position_field()]).collect();
            let (file, probe, table, rows) =
                (&found.files[at].0, probe.clone(), table.clone(), rows.clone());
            let scan = flatten(file, at, Selection::new(fields).with_test(test)).try_for_each(
                move |batch| {
                    std::future::ready(match &table {
                        Some(table) => probe.note_hits(table, &batch),
                        None => rows.push(batch),
                    })
                },
            );
            (file.size, scan)
        });
        resources.run_all(scans.collect()).await?;
        match table {
            Some(_) => Ok(()),
            None => match_all(resources, probe, [keys, rows]).await,
        }
    }
}

/// Matches keys, which end in their delete's index, with rows, which end in their file's index
/// and their position.
struct Probe {
    key: Key,
    found: Arc<Found>,
}

/// For each key, a linked list of the deletes that hold it.
#[derive(Default)]
struct Holders {
    first: Vec<u32>,
    /// A delete's index, and the next link.
    links: Vec<(u32, u32)>,
    /// Made once all keys are in.
    screen: OnceLock<Screen>,
}

impl Holders {
    const END: u32 = u32::MAX;

    fn of(&self, key: usize) -> impl Iterator<Item = usize> {
        let link = |at: u32| self.links.get(at as usize);
        std::iter::successors(link(self.first[key]), move |(_, next)| link(*next))
            .map(|(delete, _)| *delete as usize)
    }
}

impl Probe {
    fn note_hits(&self, table: &Table<Holders>, batch: &RecordBatch) -> Result<()> {
        let Found { run, is_global, files } = &*self.found;
        let file_numbers = batch.column(batch.num_columns() - 2).as_primitive::<UInt32Type>();
        let positions = batch.column(batch.num_columns() - 1).as_primitive::<Int64Type>();
        let keys = self.key.encode(batch)?;
        let screen = table.tally.screen.get_or_init(|| table.keys.screen());
        for (row, key) in table.keys.find_few(&keys, screen) {
            let (file, hits) = &files[file_numbers.value(row) as usize];
            let applying = table.tally.of(key).filter(|at| {
                let delete = &run.deletes[*at].file;
                delete.sequence_number > file.sequence_number
                    && (is_global[*at] || delete.partition == file.partition)
            });
            // A removed delete says nothing of the head, so the earliest of the others counts too.
            let (mut removed, mut earliest) = (None, None);
            for lifetime in applying.map(|at| run.deletes[at].lifetime) {
                match lifetime {
                    Lifetime::Removed => removed = Some(lifetime),
                    _ => {
                        earliest =
                            Some(earliest.map_or(lifetime, |earliest| lifetime.min(earliest)))
                    }
                }
            }
            for lifetime in [removed, earliest].into_iter().flatten() {
                hits.lock().entry(lifetime).or_default().insert(positions.value(row) as u32);
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Matching for Probe {
    type Tally = Holders;

    fn key(&self) -> &Key {
        &self.key
    }

    fn note(
        &self,
        holders: &mut Holders,
        batch: &RecordBatch,
        numbers: &[usize],
        keys: usize,
    ) -> usize {
        holders.first.resize(keys, Holders::END);
        let deletes = batch.column(batch.num_columns() - 1).as_primitive::<UInt32Type>().values();
        for (key, delete) in numbers.iter().zip(deletes) {
            if holders.of(*key).next() != Some(*delete as usize) {
                holders.links.push((*delete, holders.first[*key]));
                holders.first[*key] = holders.links.len() as u32 - 1;
            }
        }
        4 * keys + 4 * holders.first.capacity() + 8 * holders.links.capacity()
    }

    async fn finish(&self, table: Table<Holders>, rows: &[Shelf; 2]) -> Result<()> {
        for batch in rows[1].read() {
            self.note_hits(&table, &batch?)?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }
}
