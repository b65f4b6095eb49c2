//! What a follower of a view keeps, so that looking up a few keys costs what it finds.
//!
//! A file in which lookups decode many rows to find few is copied while the follower goes on: its rows
//! to disk, and an index of its keys to memory if statistics do not find them. Both only name or give
//! rows that the filters then judge.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::filter_record_batch;
use datafusion::execution::TaskContext;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;
use parking_lot::Mutex;
use roaring::RoaringBitmap;
use tokio::sync::{RwLock, RwLockReadGuard};

use super::cache::{Copier, FollowerCache};
use super::key_index::RowsByHash;
use crate::exec::compare::encode;
use crate::exec::source::file_id::FileId;
use crate::exec::source::positions::take_positions;
use crate::format::{Batches, FileReader, RowSet, Selection, position_field};
use crate::model::{Error, Result, arrow_type, blocking, spawn};
use crate::request::{KeySet, Query};
use crate::table::ContentFile;

/// A smaller file is soon read.
const LEAST_ROWS: u64 = 1 << 16;
/// A lookup is wasteful if under one in this many of the rows that it decodes pass.
const RARE: u64 = 16;
/// A file is copied once wasteful lookups have decoded one in this many of its rows.
const WORTH_COPYING: u64 = 64;
/// A row from the cache costs about as much as this many that are decoded in turn.
const COST_OF_A_ROW: u64 = 128;

/// A session with this extension keeps what speeds up its lookups.
pub(crate) struct LookupCache {
    pub files: Arc<FollowerCache>,
    searched: Mutex<HashMap<FileId, Vec<Searched>>>,
    /// One file is copied at a time.
    copying: Arc<tokio::sync::Mutex<()>>,
    step: Arc<RwLock<()>>,
    hasher: foldhash::quality::RandomState,
}

/// A file's lookups by one column.
struct Searched {
    column: NestedFieldRef,
    wasted_rows: u64,
    index: Arc<OnceLock<RowsByHash>>,
    /// Dropping it stops the copy.
    copy: Option<BoxFuture<'static, Result<()>>>,
}

/// The filter of a query that names the values of one column.
#[derive(Clone)]
pub(in crate::exec::source) struct KeyLookup {
    cache: Arc<LookupCache>,
    column: NestedFieldRef,
    keys: KeySet,
}

impl LookupCache {
    /// As [`FollowerCache::new`].
    pub fn new(disk_bytes: u64, context: &TaskContext) -> Self {
        let (searched, copying, step, hasher) = Default::default();
        let files = FollowerCache::new(disk_bytes, context).into();
        Self { files, searched, copying, step, hasher }
    }

    /// Copies leave the cores to a step while it holds this.
    pub async fn begin_step(&self) -> RwLockReadGuard<'_, ()> {
        self.step.read().await
    }

    /// Drops what is kept of a file that has left its table.
    pub fn forget(&self, file: &ContentFile) {
        self.searched.lock().remove(&FileId::of(file));
        self.files.forget(file);
    }

    /// For a reload, which does not tell which files have left.
    pub fn forget_all(&self) {
        self.searched.lock().clear();
        self.files.forget_all();
    }

    fn with_searched<T>(
        &self,
        (file, column): (&ContentFile, &NestedFieldRef),
        work: impl FnOnce(&mut Searched) -> T,
    ) -> T {
        let mut searched = self.searched.lock();
        let of_file = searched.entry(FileId::of(file)).or_default();
        let at = of_file.iter().position(|known| known.column == *column).unwrap_or_else(|| {
            let (column, index) = (column.clone(), Arc::default());
            of_file.push(Searched { column, wasted_rows: 0, index, copy: None });
            of_file.len() - 1
        });
        work(&mut of_file[at])
    }
}

fn hashes(hasher: &impl BuildHasher, keys: &ArrayRef) -> Result<Vec<u32>> {
    let keys = encode(std::slice::from_ref(keys))?;
    Ok(keys.iter().map(|key| hasher.hash_one(key.data()) as u32).collect())
}

impl KeyLookup {
    /// That of `query` with the most keys, which is likely to pass the fewest rows.
    pub fn of(query: &Query, cache: Arc<LookupCache>) -> Option<Self> {
        let lookups = query.filters.row_filters().filter_map(KeySet::of_test);
        let (keys, name) = lookups.max_by_key(|(keys, _)| keys.values.len())?;
        let column = query.table_columns.iter().find(|column| column.name == name)?.clone();
        let has_same_type = arrow_type(&column.field_type) == *keys.values.data_type();
        has_same_type.then(|| Self { cache, column, keys: keys.clone() })
    }

    pub fn suits(file: &ContentFile) -> bool {
        file.record_count >= LEAST_ROWS
    }

    /// As [`FileReader::scan`], less most rows without one of its keys.
    pub fn scan(
        self,
        reader: FileReader,
        file: Arc<ContentFile>,
        rows: RowSet,
        selection: Arc<Selection>,
    ) -> Batches {
        let batches = async move {
            let found = self.find(&reader, &file, &rows, &selection).await?;
            let is_few = found.len() * COST_OF_A_ROW <= file.record_count;
            let rows = &rows - &RowSet::AllBut(found);
            Ok::<_, Error>(match is_few {
                _ if rows.is_none() => stream::empty().boxed(),
                true => self.cache.files.scan(&reader, file, rows, selection),
                false => reader.scan(file, rows, selection),
            })
        };
        stream::once(batches).try_flatten().boxed()
    }

    /// At least those of `rows` that have one of its keys.
    async fn find(
        &self,
        reader: &FileReader,
        file: &Arc<ContentFile>,
        rows: &RowSet,
        selection: &Selection,
    ) -> Result<RoaringBitmap> {
        let index = self.cache.with_searched((file, &self.column), |known| known.index.clone());
        if let Some(index) = index.get() {
            let hashes = hashes(&self.cache.hasher, &self.keys.values)?.into_iter().collect();
            return Ok(index.rows_with(&hashes).into_iter().collect());
        }
        let keys = selection.with_test_on(vec![self.column.clone(), position_field()]);
        let mut batches = reader.scan(file.clone(), rows.clone(), keys.into());
        let (mut found, mut decoded) = (RoaringBitmap::new(), 0);
        while let Some(batch) = batches.try_next().await? {
            decoded += batch.num_rows() as u64;
            let passes = self.keys.judge(batch.column(0).clone())?;
            found.extend(take_positions(&mut filter_record_batch(&batch, &passes)?));
        }
        self.cache.with_searched((file, &self.column), |known| {
            known.wasted_rows += if found.len() * RARE < decoded { decoded } else { 0 };
            if known.copy.is_none() && known.wasted_rows * WORTH_COPYING >= file.record_count {
                let index = (2 * decoded >= file.record_count).then(|| known.index.clone());
                let is_few = found.len() * COST_OF_A_ROW <= file.record_count;
                let columns = is_few.then(|| selection.fields.clone());
                known.copy =
                    Some(spawn(self.copy(reader.clone(), file.clone(), index, columns)).boxed());
            }
        });
        Ok(found)
    }

    /// Fills `index`, and keeps the `columns` of all rows. If that fails, lookups go on without.
    fn copy(
        &self,
        reader: FileReader,
        file: Arc<ContentFile>,
        index: Option<Arc<OnceLock<RowsByHash>>>,
        columns: Option<Vec<NestedFieldRef>>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let (files, copying) = (self.cache.files.clone(), self.cache.copying.clone());
        let (hasher, key) = (self.cache.hasher.clone(), [self.column.clone()]);
        let step = self.cache.step.clone();
        async move {
            let _alone = copying.lock().await;
            let copier = Copier { reader: &reader, gives_way_to: Some(&step) };
            if let Some((index, empty)) = index.zip(files.new_index(&file)) {
                let add = move |index: &mut RowsByHash, keys: &RecordBatch| {
                    index.add(
                        hashes(&hasher, keys.column(0)).map_err(std::io::Error::other)?.into_iter(),
                    )
                };
                if let Some(mut filled) = files.copy(copier, &file, &key, empty, add).await? {
                    let filled = blocking(move || {
                        filled.finish();
                        Ok(filled)
                    });
                    _ = index.set(filled.await?);
                }
            }
            if let Some(columns) = columns {
                let columns = files
                    .kept_columns(&file)
                    .into_iter()
                    .chain(columns)
                    .unique_by(|column| column.id);
                files.keep_rows(copier, &file, columns.collect_vec()).await?;
            }
            Ok(())
        }
    }
}
