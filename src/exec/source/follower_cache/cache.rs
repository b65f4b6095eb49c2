//! A follower's indexes and rows, by data file.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use async_stream::try_stream;
use datafusion::execution::TaskContext;
use foldhash::HashSet;
use futures::TryStreamExt;
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;
use parking_lot::Mutex;
use tokio::sync::RwLock;

use super::budget::{Budget, Commons};
use super::disk_rows::KeptRows;
use super::disk_values::{Disk, DiskValues};
use super::key_index::{KeyIndex, RowsByHash};
use crate::exec::compare::Key;
use crate::exec::runtime::Resources;
use crate::exec::source::file_id::FileId;
use crate::format::{Batches, FileReader, RowSet, Selection};
use crate::model::{Result, blocking};
use crate::storage::Cache;
use crate::table::ContentFile;

const MOST_BATCH_BYTES: usize = 2 << 20;
/// A copy goes on at least this often, so that it ends even if the follower never rests.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// A session with this extension keeps what it resolves of one table.
pub(crate) struct FollowerCache {
    pub(in crate::exec::source) positions: Arc<Cache>,
    disk: Disk,
    index_memory: Arc<Budget>,
    /// A search takes out the indexes that it uses, and puts them back when they are up to date.
    indexes: Mutex<HashMap<FileId, KeyIndex>>,
    rows: Mutex<HashMap<FileId, Arc<KeptRows>>>,
    searches: Mutex<Searches>,
    key_hasher: foldhash::quality::RandomState,
    delete_hasher: RandomState,
}

#[derive(Default)]
struct Searches {
    count: usize,
    /// The number of the last that needed each file.
    last_of: HashMap<FileId, usize>,
}

/// What it takes to read a file into the cache.
pub(crate) struct Keeper {
    pub reader: FileReader,
    pub resources: Resources,
    pub key_columns: Vec<NestedFieldRef>,
    pub key: Key,
    pub row_columns: Vec<NestedFieldRef>,
}

/// Reads a file that is copied.
#[derive(Clone, Copy)]
pub(super) struct Copier<'a> {
    pub reader: &'a FileReader,
    /// It pauses while this is locked.
    pub gives_way_to: Option<&'a RwLock<()>>,
}

impl Keeper {
    fn copier(&self) -> Copier<'_> {
        Copier { reader: &self.reader, gives_way_to: None }
    }
}

impl FollowerCache {
    /// A cache for queries that run in `context`. It grows while all caches of that session have
    /// under `disk_bytes` on disk.
    pub fn new(disk_bytes: u64, context: &TaskContext) -> Self {
        let commons = Commons::of(context);
        Self {
            positions: commons.positions.clone(),
            index_memory: commons.index_memory.clone(),
            disk: Disk::new(disk_bytes, commons),
            indexes: Mutex::default(),
            rows: Mutex::default(),
            searches: Mutex::default(),
            key_hasher: Default::default(),
            delete_hasher: RandomState::new(),
        }
    }

    pub fn hash_of_delete(&self, file: &ContentFile) -> u64 {
        self.delete_hasher.hash_one(file.identity())
    }

    pub fn hashes_of<'a>(&self, keys: impl Iterator<Item = &'a [u8]>) -> HashSet<u32> {
        keys.map(|key| self.key_hasher.hash_one(key) as u32).collect()
    }

    /// An index for each of `files` that there is room for. One that was kept is given only if it
    /// has applied the deletes with the file's digest; a new one has applied none.
    pub async fn take_indexes(
        self: &Arc<Self>,
        keeper: Keeper,
        files: Vec<(Arc<ContentFile>, u64)>,
    ) -> Result<Vec<Option<KeyIndex>>> {
        let taken = files.iter().map(|(file, digest)| {
            let index = self.indexes.lock().remove(&FileId::of(file));
            let is_current =
                |index: &KeyIndex| index.applied == *digest && index.columns == keeper.key_columns;
            Mutex::new(index.filter(is_current))
        });
        let taken: Arc<[_]> = taken.collect();
        self.note_search(files.iter().map(|(file, _)| FileId::of(file)), keeper.resources.cores());

        let keeper = Arc::new(keeper);
        let pieces = files.into_iter().enumerate().filter_map(|(at, (file, _))| {
            let has_index = taken[at].lock().is_some();
            let has_rows =
                self.rows.lock().get(&FileId::of(&file)).map(|rows| rows.has(&keeper.row_columns));
            // Rows that did not fit beside their index are not tried again.
            let needs_rows = has_rows.map_or(!has_index, |has_columns| !has_columns);
            let (cache, keeper, taken, size) =
                (self.clone(), keeper.clone(), taken.clone(), file.size);
            let keep = async move {
                if !has_index {
                    let index = cache.index(&keeper, &file).await?;
                    *taken[at].lock() = index;
                }
                if needs_rows && taken[at].lock().is_some() {
                    cache.keep_rows(keeper.copier(), &file, keeper.row_columns.clone()).await?;
                }
                Ok(())
            };
            (!has_index || needs_rows).then_some((size, keep))
        });
        keeper.resources.run_all(pieces.collect()).await?;
        Ok(taken.iter().map(|index| index.lock().take()).collect())
    }

    /// When room is short, drops the files that the last few commits have not searched. They have
    /// most likely left the table. Each of `partitions` searches its own files at each commit.
    fn note_search(&self, files: impl Iterator<Item = FileId>, partitions: usize) {
        let mut searches = self.searches.lock();
        let Searches { count, last_of } = &mut *searches;
        *count += 1;
        last_of.extend(files.map(|file| (file, *count)));
        if self.index_memory.is_mostly_used() || self.disk.budget.is_mostly_used() {
            let is_stale = |_: &FileId, last: &mut usize| *count - *last > 4 * partitions;
            for (file, _) in last_of.extract_if(is_stale) {
                self.drop_kept(&file);
                self.disk.close();
            }
        }
    }

    fn drop_kept(&self, file: &FileId) {
        self.indexes.lock().remove(file);
        self.rows.lock().remove(file);
    }

    pub fn put_back(&self, index: KeyIndex) {
        self.indexes.lock().insert(index.file.clone(), index);
    }

    /// Drops what is kept of a file that has left the table.
    pub fn forget(&self, file: &ContentFile) {
        let id = FileId::of(file);
        self.searches.lock().last_of.remove(&id);
        self.drop_kept(&id);
    }

    pub(super) fn forget_all(&self) {
        self.searches.lock().last_of.clear();
        self.indexes.lock().clear();
        self.rows.lock().clear();
    }

    /// A full budget is as it should be; anything else is worth knowing of.
    pub fn report(&self, error: &io::Error) {
        if error.kind() != io::ErrorKind::QuotaExceeded {
            tracing::warn!(
                "the cache among the temporary files failed, so the table is read: {error}"
            );
        }
    }

    async fn index(
        self: &Arc<Self>,
        keeper: &Arc<Keeper>,
        file: &Arc<ContentFile>,
    ) -> Result<Option<KeyIndex>> {
        let Some(rows) = self.new_index(file) else { return Ok(None) };
        let index = KeyIndex {
            file: FileId::of(file),
            columns: keeper.key_columns.clone(),
            rows,
            keys: DiskValues::default(),
            applied: 0,
        };
        let (cache, key) = (self.clone(), keeper.key.clone());
        let add = move |index: &mut KeyIndex, batch: &RecordBatch| {
            let keys = key.encode(batch).map_err(io::Error::other)?;
            let hashes = keys.iter().map(|key| cache.key_hasher.hash_one(key.data()) as u32);
            index.rows.add(hashes)?;
            index.keys.append(&cache.disk, keys.iter().map(|key| key.data()))
        };
        let mut index = self.copy(keeper.copier(), file, &keeper.key_columns, index, add).await?;
        if let Some(index) = &mut index {
            index.rows.finish();
        }
        Ok(index)
    }

    /// An empty index, if there is room for the rows of `file`.
    pub(super) fn new_index(&self, file: &ContentFile) -> Option<RowsByHash> {
        let expected = file.record_count.saturating_mul(RowsByHash::BYTES_PER_ROW);
        let has_room = expected <= self.index_memory.free().min(self.disk.budget.free() / 2);
        has_room.then(|| RowsByHash::new(self.index_memory.claim()))
    }

    pub(super) fn kept_columns(&self, file: &ContentFile) -> Vec<NestedFieldRef> {
        self.rows.lock().get(&FileId::of(file)).map(|rows| rows.fields.clone()).unwrap_or_default()
    }

    pub(super) async fn keep_rows(
        self: &Arc<Self>,
        copier: Copier<'_>,
        file: &Arc<ContentFile>,
        columns: Vec<NestedFieldRef>,
    ) -> Result<()> {
        /// Decoded rows take at least about this many times their bytes in a file.
        const GROWTH: u64 = 3;
        self.rows.lock().remove(&FileId::of(file));
        let has_room = file.size <= self.disk.budget.free() / GROWTH;
        let Some(rows) = KeptRows::new(columns.clone()).ok().filter(|_| has_room) else {
            return Ok(());
        };
        let cache = self.clone();
        let add = move |rows: &mut KeptRows, batch: &RecordBatch| rows.append(&cache.disk, batch);
        if let Some(rows) = self.copy(copier, file, &columns, rows, add).await? {
            self.rows.lock().insert(FileId::of(file), Arc::new(rows));
        }
        Ok(())
    }

    /// Adds all rows of `file` to `kept`, unless the cache fails to take them.
    pub(super) async fn copy<T: Send + 'static>(
        &self,
        copier: Copier<'_>,
        file: &Arc<ContentFile>,
        columns: &[NestedFieldRef],
        mut kept: T,
        add: impl Fn(&mut T, &RecordBatch) -> io::Result<()> + Clone + Send + 'static,
    ) -> Result<Option<T>> {
        let selection = Arc::new(Selection::new(columns.to_vec()));
        let mut batches = copier.reader.scan(file.clone(), RowSet::all(), selection);
        while let Some(batch) = batches.try_next().await? {
            if let Some(step) = copier.gives_way_to {
                _ = tokio::time::timeout(LONGEST_PAUSE, step.write()).await;
            }
            let add = add.clone();
            match blocking(move || Ok(add(&mut kept, &batch).map(|()| kept))).await? {
                Ok(more) => kept = more,
                Err(error) => {
                    self.report(&error);
                    return Ok(None);
                }
            }
        }
        Ok(Some(kept))
    }

    /// As [`FileReader::scan`], from the cache as far as it has the rows.
    pub fn scan(
        self: &Arc<Self>,
        reader: &FileReader,
        file: Arc<ContentFile>,
        rows: RowSet,
        selection: Arc<Selection>,
    ) -> Batches {
        let kept = self.rows.lock().get(&FileId::of(&file)).cloned();
        let (Some(kept), RowSet::Only(_)) =
            (kept.filter(|kept| kept.has(&selection.fields)), &rows)
        else {
            return reader.scan(file, rows, selection);
        };
        let (cache, reader, mut left) = (self.clone(), reader.clone(), rows.within(kept.count()));
        Box::pin(try_stream! {
            while !left.is_empty() {
                let positions = left.iter().take(reader.batch_size.min(kept.rows_within(MOST_BATCH_BYTES))).collect_vec();
                let (kept, wanted) = (kept.clone(), selection.clone());
                match blocking(move || Ok(kept.read(&positions, &wanted))).await? {
                    Ok(batch) => {
                        left.remove_smallest(batch.num_rows() as u64);
                        reader.files.metrics.rows_from_cache.add(batch.num_rows());
                        yield batch;
                    }
                    Err(error) => {
                        cache.report(&error);
                        cache.forget(&file);
                        let mut rest = reader.scan(file, RowSet::Only(left), selection);
                        while let Some(batch) = rest.try_next().await? {
                            yield batch;
                        }
                        break;
                    }
                }
            }
        })
    }
}
