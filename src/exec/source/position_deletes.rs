//! The rows of a data file that position deletes and vectors name. A delete file is decoded once,
//! however many steps and data files it serves.

use std::collections::HashMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use parking_lot::Mutex;
use roaring::RoaringBitmap;

use crate::format::FileReader;
use crate::model::Result;
use crate::plan::common_prefix;
use crate::storage::Cache;
use crate::table::ContentFile;

/// The most that decoded position delete files take.
const CACHE_BYTES: usize = 64 << 20;
const DELETE_FILES_AT_ONCE: usize = 64;
/// A checkpoint stays this many delete files behind, so that steps which run side by side share it.
const CHECKPOINT_LAG: usize = 32;

pub(crate) fn positions_cache() -> Arc<Cache> {
    Arc::new(Cache::new(CACHE_BYTES))
}

/// What a long list's leading delete files name in one data file.
#[derive(Default)]
struct Checkpoint {
    deletes: Vec<Arc<ContentFile>>,
    rows: RoaringBitmap,
}

pub(super) struct PositionDeletes {
    reader: FileReader,
    decoded: Arc<Cache>,
    /// By the data file's path.
    checkpoints: Mutex<HashMap<String, Arc<Checkpoint>>>,
}

impl PositionDeletes {
    pub fn new(reader: FileReader, decoded: Arc<Cache>) -> Self {
        Self { reader, decoded, checkpoints: Mutex::default() }
    }

    /// The positions of `data` that `deletes` name.
    pub async fn named(
        &self,
        data: &ContentFile,
        deletes: &[Arc<ContentFile>],
    ) -> Result<RoaringBitmap> {
        let settled = (deletes.len() / CHECKPOINT_LAG).saturating_sub(1) * CHECKPOINT_LAG;
        if settled == 0 {
            return self.union(data, deletes).await;
        }
        let known = self.checkpoints.lock().get(&data.path).cloned();
        let applies =
            |known: &Arc<Checkpoint>| common_prefix(&known.deletes, deletes) == known.deletes.len();
        let mut checkpoint = known.filter(applies).unwrap_or_default();
        if checkpoint.deletes.len() < settled {
            let rows = self.union(data, &deletes[checkpoint.deletes.len()..settled]).await?;
            let rows = rows | &checkpoint.rows;
            checkpoint = Arc::new(Checkpoint { deletes: deletes[..settled].to_vec(), rows });
            self.checkpoints.lock().insert(data.path.clone(), checkpoint.clone());
        }
        Ok(self.union(data, &deletes[checkpoint.deletes.len()..]).await? | &checkpoint.rows)
    }

    async fn union(
        &self,
        data: &ContentFile,
        deletes: &[Arc<ContentFile>],
    ) -> Result<RoaringBitmap> {
        let reads = deletes.iter().map(|file| self.decode(file)).collect_vec();
        let mut reads = stream::iter(reads).buffer_unordered(DELETE_FILES_AT_ONCE).boxed();
        let mut named = RoaringBitmap::new();
        while let Some(positions) = reads.try_next().await? {
            if let Some(positions) = positions.get(&data.path) {
                named |= positions;
            }
        }
        Ok(named)
    }

    async fn decode(&self, file: &Arc<ContentFile>) -> Result<Arc<HashMap<String, RoaringBitmap>>> {
        let load = async {
            let positions = self.reader.deleted_positions(file).await?;
            let size =
                |(path, rows): (&String, &RoaringBitmap)| path.len() + rows.serialized_size() + 128;
            let size = positions.iter().map(size).sum();
            Ok((positions, size))
        };
        // Followers of tables in different stores share the cache.
        let key = format!("{} {:?}", self.reader.files.cache_scope, file.identity());
        self.decoded.get_or_load(key, &Default::default(), Box::pin(load)).await
    }
}
