//! Reads chosen rows of data files for one partition.

use std::ops::Range;
use std::sync::Arc;

use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use futures::{StreamExt, stream};
use iceberg::spec::NestedFieldRef;

use super::follower_cache::{FollowerCache, Keeper, KeyLookup, LookupCache};
use super::narrow::Narrowing;
use super::position_deletes::PositionDeletes;
use super::read_spec::{Purpose, ReadSpec};
use crate::exec::compare::{ComparedColumns, Key};
use crate::exec::runtime::Resources;
use crate::format::{Batches, FileReader, RowSet};
use crate::model::{ColumnBounds, Result, Side, Sides};
use crate::request::Query;
use crate::storage::{Cache, Files};
use crate::table::{ContentFile, Layouts};

/// Chosen rows of a data file.
#[derive(Clone)]
pub(crate) struct FileRows {
    pub file: Arc<ContentFile>,
    pub rows: RowSet,
}

impl FileRows {
    /// How many there are, if the manifest is right.
    pub(super) fn expected(&self) -> u64 {
        match &self.rows {
            RowSet::Only(rows) => rows.len(),
            RowSet::AllBut(left_out) => self.file.record_count.saturating_sub(left_out.len()),
        }
    }

    /// About how many bytes reading them takes: a page of each column for a lone row.
    pub(super) fn bytes(&self) -> u64 {
        const PAGES_BYTES: u64 = 1 << 20;
        self.file.size.min(self.expected().saturating_mul(PAGES_BYTES))
    }

    /// Those of them in `range`, which has no end if it ends at `u32::MAX`.
    pub(super) fn within(&self, range: Range<u32>) -> Self {
        let before = |end| RowSet::all().within(end);
        let mut rows = &self.rows - &RowSet::Only(before(range.start));
        if range.end < u32::MAX {
            rows = RowSet::Only(rows.within(range.end));
        }
        Self { file: self.file.clone(), rows }
    }
}

/// Rows of a file, with its bounds of its group's guide column.
pub(super) struct BoundedRows {
    pub rows: FileRows,
    pub bounds: ColumnBounds,
}

pub(crate) struct RowSource {
    pub query: Query,
    pub layout: ComparedColumns,
    pub resources: Resources,
    pub(super) reader: FileReader,
    pub(super) position_deletes: PositionDeletes,
    pub(super) follower_cache: Option<Arc<FollowerCache>>,
    lookup: Option<KeyLookup>,
    pub(super) streamed: Sides<Arc<ReadSpec>>,
    pub(super) compared: Arc<ReadSpec>,
    /// As `compared`, with views and positions.
    pub(super) aligned: Arc<ReadSpec>,
}

impl RowSource {
    /// `positions` holds decoded position deletes, unless a follower keeps those.
    pub fn new(
        query: Query,
        reader: FileReader,
        resources: Resources,
        positions: Arc<Cache>,
    ) -> Result<Self> {
        let follower_cache = resources.context.session_config().get_extension::<FollowerCache>();
        let lookups = resources.context.session_config().get_extension::<LookupCache>();
        let positions = follower_cache.as_ref().map_or(positions, |cache| cache.positions.clone());
        let streamed = |side| {
            let spec = ReadSpec::new(&query, Purpose::Streamed(side));
            spec.map(|spec| Arc::new(spec.with_views(|name| query.is_viewed(name))))
        };
        Ok(Self {
            layout: ComparedColumns::of(&query.output)?,
            position_deletes: PositionDeletes::new(reader.clone(), positions),
            streamed: Sides::try_from_fn(streamed)?,
            compared: Arc::new(ReadSpec::new(&query, Purpose::Compared)?),
            aligned: Arc::new(
                ReadSpec::with_positions(&query, Purpose::Compared)?.with_views(|_| true),
            ),
            lookup: lookups.and_then(|cache| KeyLookup::of(&query, cache)),
            query,
            resources,
            reader,
            follower_cache,
        })
    }

    pub(super) fn read(&self, FileRows { file, rows }: FileRows, spec: &Arc<ReadSpec>) -> Batches {
        let (spec, selection) = (spec.clone(), spec.selection.clone());
        let batches = match &self.follower_cache {
            _ if rows.is_none() => return stream::empty().boxed(),
            _ if let Some(lookup) = self.lookup.as_ref().filter(|_| KeyLookup::suits(&file)) => {
                lookup.clone().scan(self.reader.clone(), file, rows, selection)
            }
            Some(cache) => cache.scan(&self.reader, file, rows, selection),
            None => match spec.narrowing.clone() {
                Some(narrowing)
                    if !self.resources.may_stop_early && Narrowing::suits(&file, &rows) =>
                {
                    narrowing.scan(&self.reader, file, rows, spec.packed_selection())
                }
                _ => self.reader.scan(file, rows, spec.packed_selection()),
            },
        };
        self.timed(batches).map(move |batch| spec.apply(batch?)).boxed()
    }

    /// Counts the time that `batches` take to decode.
    pub(super) fn timed(&self, mut batches: Batches) -> Batches {
        let time = self.resources.metrics.decode_time.clone();
        let timed = stream::poll_fn(move |context| {
            let _timer = time.timer();
            batches.poll_next_unpin(context)
        });
        timed.boxed()
    }

    /// `files`, which are changes of `side` as they stand.
    pub fn stream(self: &Arc<Self>, side: Side, files: Vec<FileRows>) -> Batches {
        self.read_in_turn(files, self.streamed[side].clone())
    }

    /// `files`, with all the columns that are compared.
    pub fn stream_whole(self: &Arc<Self>, files: Vec<FileRows>) -> Batches {
        self.read_in_turn(files, self.compared.clone())
    }

    fn read_in_turn(self: &Arc<Self>, files: Vec<FileRows>, spec: Arc<ReadSpec>) -> Batches {
        let source = self.clone();
        let read = move |rows: FileRows| (rows.bytes(), source.read(rows, &spec));
        self.resources.chain(files.into_iter().map(read))
    }

    /// What a follower's cache needs to keep a file by `key`, which lies in `key_columns`.
    pub(super) fn keeper(&self, key_columns: &[NestedFieldRef], key: &Key) -> Keeper {
        Keeper {
            reader: self.reader.clone(),
            resources: self.resources.clone(),
            key_columns: key_columns.to_vec(),
            key: key.clone(),
            row_columns: self.compared.selection.fields.clone(),
        }
    }
}

pub(crate) fn file_reader(
    files: Files,
    layouts: Arc<Layouts>,
    context: &TaskContext,
    max_window_bytes: u64,
) -> FileReader {
    let memory = MemoryConsumer::new("ChangesExec[pages]").register(context.memory_pool());
    let batch_size = context.session_config().batch_size().max(1);
    FileReader { files, layouts, batch_size, max_window_bytes, memory: Arc::new(memory) }
}
