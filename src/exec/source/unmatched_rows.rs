//! The rows of a rewrite that found no match in their order.
//!
//! A few are held. Once they are many, as after a join or a sort, only a sketch of them and four
//! bytes for each are kept, and the few that the sketch suspects are read again. A compaction
//! keeps nothing for each row, since it seldom has a suspect.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Schema};
use datafusion::execution::memory_pool::MemoryReservation;
use futures::TryStreamExt;
use parking_lot::Mutex;
use roaring::RoaringBitmap;

use super::positions::{bitmap_of, take_positions};
use super::row_source::{FileRows, RowSource};
use crate::exec::compare::{BloomFilter, Buckets, Imbalance, Sketch};
use crate::exec::runtime::{SpillBuffer, SpillBuffers};
use crate::format::RowSet;
use crate::model::{Error, Result, Side, Sides, batch_of};
use crate::table::ContentFile;

const MOST_HELD_BYTES: usize = 16 << 20;
/// A sketch takes this much for each row, up to a limit.
const SKETCH_BYTES_PER_ROW: u64 = 2;
/// A compaction's is smaller, so that it stays in the processor's cache.
const COMPACTION_ROWS_PER_SKETCH_BYTE: u64 = 4;
const MOST_SKETCH_BYTES: usize = 32 << 20;

/// The rows of a step that may be changes.
pub(crate) struct Candidates {
    /// Rows that can cancel or pair only within their bucket.
    pub buckets: Vec<Sides<SpillBuffer>>,
    /// Rows, not read yet, that have nothing in this group to cancel or pair with.
    pub certain: Sides<Vec<FileRows>>,
}

#[derive(Clone, Copy)]
pub(super) struct InputId(usize);

/// The rows of one reading of a file that went into the sketch.
struct Sketched {
    side: Side,
    file: Arc<ContentFile>,
    rows: RoaringBitmap,
    /// Their tags in order, unless there was no room for them.
    tags: Option<Vec<Vec<u32>>>,
}

pub(super) struct Unmatched {
    source: Arc<RowSource>,
    held: Sides<SpillBuffer>,
    held_bytes: AtomicUsize,
    held_rows: AtomicUsize,
    sketch: OnceLock<Sketch>,
    sketch_bytes: usize,
    inputs: Mutex<Vec<Sketched>>,
    keeps_tags: bool,
    reservation: MemoryReservation,
}

impl Unmatched {
    /// For a group of about `rows` rows, beside the `carried` deletes.
    pub fn new(
        source: &Arc<RowSource>,
        carried: Option<SpillBuffer>,
        rows: u64,
        is_compaction: bool,
    ) -> Self {
        let resources = &source.resources;
        let mut held = SpillBuffers::sides(resources);
        held.deletes = carried.unwrap_or(held.deletes);
        let most = MOST_SKETCH_BYTES.min(resources.share) as u64;
        let wanted = if is_compaction {
            rows / COMPACTION_ROWS_PER_SKETCH_BYTE
        } else {
            rows.saturating_mul(SKETCH_BYTES_PER_ROW)
        };
        Self {
            source: source.clone(),
            held,
            held_bytes: AtomicUsize::new(0),
            held_rows: AtomicUsize::new(0),
            sketch: OnceLock::new(),
            sketch_bytes: wanted.max(1 << 20).min(most) as usize,
            inputs: Mutex::default(),
            keeps_tags: !is_compaction,
            reservation: resources.reservation("fingerprints", false),
        }
    }

    pub fn register(&self, side: Side, file: &Arc<ContentFile>) -> InputId {
        let (rows, tags) = (RoaringBitmap::new(), self.keeps_tags.then(Vec::new));
        let mut inputs = self.inputs.lock();
        inputs.push(Sketched { side, file: file.clone(), rows, tags });
        InputId(inputs.len() - 1)
    }

    fn most_held_bytes(&self) -> usize {
        MOST_HELD_BYTES.min(self.source.resources.share / 2)
    }

    /// Takes the next unmatched rows of an input. Their last column holds their positions.
    pub async fn push(&self, InputId(input): InputId, batches: Vec<RecordBatch>) -> Result<()> {
        for mut batch in batches.into_iter().filter(|batch| batch.num_rows() > 0) {
            let positions = take_positions(&mut batch);
            let side = self.inputs.lock()[input].side;
            if self.held_bytes.load(Ordering::Relaxed) <= self.most_held_bytes() {
                let batch = without_views(batch)?;
                self.held_bytes.fetch_add(batch.get_array_memory_size(), Ordering::Relaxed);
                self.held_rows.fetch_add(batch.num_rows(), Ordering::Relaxed);
                self.held[side].push(batch).await?;
                continue;
            }
            let tags = self.add_to_sketch(side, &batch)?;
            let sketched = &mut self.inputs.lock()[input];
            sketched.rows |= bitmap_of(&positions);
            let has_room = || {
                self.reservation.size() < 2 * self.source.resources.share
                    && self.reservation.try_grow(size_of_val(&tags[..])).is_ok()
            };
            match &mut sketched.tags {
                Some(kept) if has_room() => kept.push(tags),
                too_many => *too_many = None,
            }
        }
        Ok(())
    }

    fn add_to_sketch(&self, side: Side, rows: &RecordBatch) -> Result<Vec<u32>> {
        let metrics = &self.source.resources.metrics;
        let _timer = metrics.compare_time.timer();
        metrics.rows_fingerprinted.add(rows.num_rows());
        let new = || {
            self.reservation.grow(self.sketch_bytes);
            Sketch::new(self.source.layout.column_count(), self.sketch_bytes)
        };
        self.sketch.get_or_init(new).add(side, rows)
    }

    /// Ends the reading, and fetches the rows that the sketch suspects.
    pub async fn settle(self: Arc<Self>) -> Result<Candidates> {
        let Some(sketch) = self.sketch.get() else {
            return Ok(Candidates { buckets: vec![self.held.clone()], certain: Sides::default() });
        };
        let mut held_tags: Sides<Vec<u32>> = Sides::default();
        for side in Side::BOTH {
            let mut batches = self.held[side].read().await;
            while let Some(batch) = batches.try_next().await? {
                held_tags[side].extend(self.add_to_sketch(side, &batch)?);
            }
        }
        let imbalance = Arc::new(sketch.imbalance());
        let mut inputs = std::mem::take(&mut *self.inputs.lock());
        let all = inputs.iter().map(|input| input.rows.len() as usize).sum::<usize>();
        let all = all + held_tags.deletes.len() + held_tags.inserts.len();
        let metrics = &self.source.resources.metrics;
        if imbalance.suspect_share() == 0.0 {
            metrics.rows_cancelled.add(all);
            return Ok(Candidates { buckets: vec![], certain: Sides::default() });
        }
        inputs.iter_mut().for_each(|input| drop(input.take_unless(|tag| imbalance.suspects(tag))));

        let mut certain: Sides<Vec<FileRows>> = Sides::default();
        let is_many = self.suspect_bytes(&inputs, &imbalance) > self.most_held_bytes();
        if is_many && self.source.layout.key.is_none() {
            certain = take_certain(&mut inputs, &held_tags);
        }
        let buckets = self.fetch(inputs, imbalance).await?;
        let fetched = buckets.iter().map(|bucket| bucket.deletes.rows() + bucket.inserts.rows());
        let unread =
            certain.deletes.iter().chain(&certain.inserts).map(|rows| rows.expected() as usize);
        let left: usize = fetched.chain(unread).sum();
        metrics
            .rows_cancelled
            .add(all.checked_sub(left).ok_or_else(|| Error::bug("a file grew while it was read"))?);
        Ok(Candidates { buckets, certain })
    }

    fn suspect_bytes(&self, inputs: &[Sketched], imbalance: &Imbalance) -> usize {
        let share = imbalance.suspect_share();
        let rows = inputs
            .iter()
            .map(|input| input.rows.len() as f64 * if input.tags.is_some() { 1.0 } else { share });
        let row_bytes =
            self.held_bytes.load(Ordering::Relaxed) / self.held_rows.load(Ordering::Relaxed).max(1);
        (rows.sum::<f64>() * row_bytes as f64) as usize
    }

    /// Puts the suspects among the held rows and those of `inputs` in buckets.
    async fn fetch(
        &self,
        inputs: Vec<Sketched>,
        imbalance: Arc<Imbalance>,
    ) -> Result<Vec<Sides<SpillBuffer>>> {
        let (source, bytes) = (&self.source, self.suspect_bytes(&inputs, &imbalance));
        let buckets = Arc::new(Buckets::new(&source.resources, &source.layout, bytes));
        let mut reads = Vec::new();
        for side in Side::BOTH {
            reads.push((0, side, self.held[side].drain().await, false));
        }
        for Sketched { side, file, rows, tags } in inputs {
            let rows = FileRows { file, rows: RowSet::Only(rows) };
            reads.push((rows.bytes(), side, source.read(rows, &source.compared), tags.is_some()));
        }
        self.reservation.free();
        let pieces = reads.into_iter().map(|(bytes, side, mut batches, are_suspects)| {
            let (buckets, imbalance) = (buckets.clone(), imbalance.clone());
            let piece = async move {
                while let Some(batch) = batches.try_next().await? {
                    let suspects =
                        if are_suspects { batch } else { imbalance.suspects_in(&batch)? };
                    buckets.push(side, suspects).await?;
                }
                Ok(())
            };
            (bytes, piece)
        });
        source.resources.run_all(pieces.collect()).await?;
        buckets.finish().await
    }
}

impl Sketched {
    /// Keeps the rows whose tags `stays` accepts, and returns the others. Without tags all stay.
    fn take_unless(&mut self, stays: impl Fn(u32) -> bool) -> RoaringBitmap {
        let Some(tags) = self.tags.take() else { return RoaringBitmap::new() };
        let tagged = self.rows.iter().zip(tags.into_iter().flatten());
        let (rows, tags): (Vec<u32>, Vec<u32>) = tagged.filter(|(_, tag)| stays(*tag)).unzip();
        let all = std::mem::replace(&mut self.rows, bitmap_of(&rows));
        self.tags = Some(vec![tags]);
        all - &self.rows
    }
}

/// Takes out the rows whose tag the other side lacks. They are changes, and need not be held.
fn take_certain(inputs: &mut [Sketched], held_tags: &Sides<Vec<u32>>) -> Sides<Vec<FileRows>> {
    let mut certain: Sides<Vec<FileRows>> = Sides::default();
    if inputs.iter().any(|input| input.tags.is_none()) {
        return certain;
    }
    let filters = Sides::from_fn(|side| {
        let own = inputs.iter().filter(|input| input.side == side);
        let tags =
            own.flat_map(|input| input.tags.iter().flatten().flatten()).chain(&held_tags[side]);
        let mut filter = BloomFilter::with_capacity(tags.clone().count());
        tags.for_each(|tag| filter.insert(*tag));
        filter
    });
    for input in inputs {
        let others = &filters[input.side.other()];
        let rows = RowSet::Only(input.take_unless(|tag| others.may_contain(tag)));
        certain[input.side].push(FileRows { file: input.file.clone(), rows });
    }
    certain
}

/// Copies the strings out of their pages, which a view would keep alive.
fn without_views(batch: RecordBatch) -> Result<RecordBatch> {
    let (schema, mut columns, rows) = batch.into_parts();
    let mut fields = schema.fields().to_vec();
    for (field, column) in fields.iter_mut().zip(&mut columns) {
        if *field.data_type() == DataType::Utf8View {
            *column = cast(column, &DataType::Utf8)?;
            Arc::make_mut(field).set_data_type(DataType::Utf8);
        }
    }
    batch_of(&Arc::new(Schema::new(fields)), columns, rows)
}
