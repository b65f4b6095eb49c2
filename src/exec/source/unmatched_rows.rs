//! The rows of a rewrite that found no match in their order.
//!
//! A few are held. Once they are many, as after a join or a sort, only a sketch of them and four
//! bytes for each are kept, and the few that the sketch suspects are read again. A compaction
//! keeps nothing for each row, since it seldom has a suspect.
//!
//! Scattered suspects cost nearly a second scan. So new rows that come after all the old ones are
//! set apart at once if no old row has their tag, and then only the old files are read again. Tags
//! only choose which rows leave the sketch, and every row that leaves it is compared by value.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use arrow::array::{BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{cast, filter_record_batch, not};
use arrow::datatypes::{DataType, Schema};
use datafusion::execution::memory_pool::MemoryReservation;
use foldhash::HashSet;
use futures::TryStreamExt;
use parking_lot::Mutex;
use roaring::RoaringBitmap;

use super::positions::{bitmap_of, take_positions};
use super::row_source::{FileRows, RowSource};
use crate::exec::compare::{BloomFilter, Buckets, Fingerprint, Imbalance, Sketch};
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
    /// Rows that seem to have no twin, and that the sketch does not count.
    apart: Sides<SpillBuffer>,
    apart_bytes: AtomicUsize,
    /// Those of all old rows, once they have been read.
    old_tags: OnceLock<BloomFilter>,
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
            apart: SpillBuffers::sides(resources),
            apart_bytes: AtomicUsize::new(0),
            old_tags: OnceLock::new(),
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
            let mut positions = take_positions(&mut batch);
            let side = self.inputs.lock()[input].side;
            if self.held_bytes.load(Ordering::Relaxed) <= self.most_held_bytes() {
                let batch = without_views(batch)?;
                self.held_bytes.fetch_add(batch.get_array_memory_size(), Ordering::Relaxed);
                self.held_rows.fetch_add(batch.num_rows(), Ordering::Relaxed);
                self.held[side].push(batch).await?;
                continue;
            }
            let mut prints = self.fingerprints(&batch)?;
            if let Some(is_new) = self.surely_new(&prints).filter(|_| side == Side::Insert) {
                let new = without_views(filter_record_batch(&batch, &is_new)?)?;
                self.apart_bytes.fetch_add(new.get_array_memory_size(), Ordering::Relaxed);
                self.apart.inserts.push(new).await?;
                remove(&mut prints, &is_new);
                remove(&mut positions, &is_new);
            }
            let tags = self.add_to_sketch(side, &prints);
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

    fn sketch(&self) -> &Sketch {
        self.sketch.get_or_init(|| {
            self.reservation.grow(self.sketch_bytes);
            let layout = &self.source.layout;
            Sketch::new(layout.column_count(), layout.map_order, self.sketch_bytes)
        })
    }

    fn fingerprints(&self, rows: &RecordBatch) -> Result<Vec<Fingerprint>> {
        let _timer = self.source.resources.metrics.compare_time.timer();
        self.sketch().fingerprints(rows)
    }

    /// Returns their tags.
    fn add_to_sketch(&self, side: Side, prints: &[Fingerprint]) -> Vec<u32> {
        let metrics = &self.source.resources.metrics;
        let _timer = metrics.compare_time.timer();
        metrics.rows_fingerprinted.add(prints.len());
        self.sketch().add(side, prints);
        prints.iter().map(|print| print.tag).collect()
    }

    /// Whether it can use being told that [all old rows have come](Self::end_old_rows).
    pub fn keeps_tags(&self) -> bool {
        self.keeps_tags
    }

    /// Says that only new rows are still to come.
    pub async fn end_old_rows(&self) -> Result<()> {
        if self.sketch.get().is_none() {
            return Ok(());
        }
        let mut held: Sides<Vec<u32>> = Sides::default();
        let mut batches = self.held.deletes.read().await;
        while let Some(batch) = batches.try_next().await? {
            held.deletes.extend(self.fingerprints(&batch)?.iter().map(|print| print.tag));
        }
        let inputs = self.inputs.lock();
        let old = || inputs.iter().filter(|input| input.side == Side::Delete);
        // Each changed row that slips through costs a page of every column, so the filter is roomy.
        let room =
            2 * (old().map(|input| input.rows.len() as usize).sum::<usize>() + held.deletes.len());
        if old().all(|input| input.tags.is_some()) && self.reservation.try_grow(4 * room).is_ok() {
            self.old_tags.get_or_init(|| filter_of(tags_of(&inputs, &held, Side::Delete), room));
        }
        Ok(())
    }

    /// Which of some new rows to set apart, if any.
    fn surely_new(&self, prints: &[Fingerprint]) -> Option<BooleanArray> {
        let has_room = self.apart_bytes.load(Ordering::Relaxed) <= self.most_held_bytes();
        let old_tags = self.old_tags.get().filter(|_| has_room)?;
        let is_new = |at: usize| !old_tags.may_contain(prints[at].tag);
        let is_new = BooleanArray::from(BooleanBuffer::collect_bool(prints.len(), is_new));
        (is_new.true_count() > 0).then_some(is_new)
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
                held_tags[side].extend(self.add_to_sketch(side, &self.fingerprints(&batch)?));
            }
        }
        let mut imbalance = sketch.imbalance();
        let mut inputs = std::mem::take(&mut *self.inputs.lock());
        let all = inputs.iter().map(|input| input.rows.len() as usize).sum::<usize>();
        let all = all + held_tags.deletes.len() + held_tags.inserts.len();
        let metrics = &self.source.resources.metrics;
        if imbalance.suspect_share() == 0.0 {
            metrics.rows_cancelled.add(all);
            return Ok(Candidates { buckets: vec![self.apart.clone()], certain: Sides::default() });
        }
        let all = all + self.apart.inserts.rows();
        inputs.iter_mut().for_each(|input| input.keep_suspects(&imbalance));

        let mut certain: Sides<Vec<FileRows>> = Sides::default();
        let is_many = self.suspect_bytes(&inputs, &imbalance) > self.most_held_bytes();
        let has_tags = inputs.iter().all(|input| input.tags.is_some());
        if has_tags && is_many && self.source.layout.key.is_none() {
            // No old row has the tag of a row that was set apart.
            certain = take_certain(&mut inputs, &held_tags);
        } else if has_tags && !is_many && self.old_tags.get().is_some() {
            self.set_lost_rows_apart(&mut inputs, &held_tags, &imbalance).await?;
            imbalance = sketch.imbalance();
            inputs.iter_mut().for_each(|input| input.keep_suspects(&imbalance));
        }
        let buckets = self.fetch(inputs, Arc::new(imbalance)).await?;
        let fetched = buckets.iter().map(|bucket| bucket.deletes.rows() + bucket.inserts.rows());
        let unread =
            certain.deletes.iter().chain(&certain.inserts).map(|rows| rows.expected() as usize);
        let left: usize = fetched.chain(unread).sum();
        metrics
            .rows_cancelled
            .add(all.checked_sub(left).ok_or_else(|| Error::bug("a file grew while it was read"))?);
        Ok(Candidates { buckets, certain })
    }

    /// Fetches the old suspects, and takes those out of the sketch whose tag no new row has. That
    /// clears the unchanged rows that only shared their cells.
    async fn set_lost_rows_apart(
        &self,
        inputs: &mut Vec<Sketched>,
        held_tags: &Sides<Vec<u32>>,
        imbalance: &Imbalance,
    ) -> Result<()> {
        let new_tags = tags_of(inputs, held_tags, Side::Insert);
        let new_tags: HashSet<u32> = new_tags.filter(|tag| imbalance.suspects(*tag)).collect();
        let source = &self.source;
        let reads = inputs.extract_if(.., |input| input.side == Side::Delete).map(|input| {
            let rows = FileRows { file: input.file, rows: RowSet::Only(input.rows) };
            let (bytes, held) = (rows.bytes(), self.held.deletes.clone());
            let mut batches = source.read(rows, &source.compared);
            let piece = async move {
                while let Some(batch) = batches.try_next().await? {
                    held.push(batch).await?;
                }
                Ok(())
            };
            (bytes, piece)
        });
        source.resources.run_all(reads.collect()).await?;

        let mut batches = self.held.deletes.drain().await;
        while let Some(batch) = batches.try_next().await? {
            let mut prints = self.fingerprints(&batch)?;
            let is_lost = |at: usize| {
                imbalance.suspects(prints[at].tag) && !new_tags.contains(&prints[at].tag)
            };
            let is_lost = BooleanArray::from(BooleanBuffer::collect_bool(prints.len(), is_lost));
            let stays = not(&is_lost)?;
            remove(&mut prints, &stays);
            self.sketch().add(Side::Insert, &prints);
            self.apart.deletes.push(filter_record_batch(&batch, &is_lost)?).await?;
            self.held.deletes.push(filter_record_batch(&batch, &stays)?).await?;
        }
        Ok(())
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

    /// Puts the rows set apart, and the suspects among the held rows and those of `inputs`, in buckets.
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
            reads.push((0, side, self.apart[side].drain().await, true));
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
    fn keep_suspects(&mut self, imbalance: &Imbalance) {
        self.take_unless(|tag| imbalance.suspects(tag));
    }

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
    let filters = Sides::from_fn(|side| {
        filter_of(tags_of(inputs, held_tags, side), tags_of(inputs, held_tags, side).count())
    });
    for input in inputs {
        let others = &filters[input.side.other()];
        let rows = RowSet::Only(input.take_unless(|tag| others.may_contain(tag)));
        certain[input.side].push(FileRows { file: input.file.clone(), rows });
    }
    certain
}

fn tags_of<'a>(
    inputs: &'a [Sketched],
    held_tags: &'a Sides<Vec<u32>>,
    side: Side,
) -> impl Iterator<Item = u32> + 'a {
    let own = inputs.iter().filter(move |input| input.side == side);
    own.flat_map(|input| input.tags.iter().flatten().flatten()).chain(&held_tags[side]).copied()
}

fn filter_of(tags: impl Iterator<Item = u32>, room: usize) -> BloomFilter {
    let mut filter = BloomFilter::with_capacity(room);
    tags.for_each(|tag| filter.insert(tag));
    filter
}

/// Removes the `items` that are `marked`.
fn remove<T>(items: &mut Vec<T>, marked: &BooleanArray) {
    let mut marked = marked.values().iter();
    items.retain(|_| marked.next() == Some(false));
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
