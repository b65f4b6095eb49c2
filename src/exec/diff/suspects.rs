//! Finds the rows that may differ between two inputs, in any order and without holding them.
//!
//! Both inputs are read into a sketch. Small ones are also held, and large ones are read again for
//! the rows that the sketch suspects. Those are then taken out of it, which must leave it at zero.
//! Memory is the sketch and, while there is room, four bytes for each row.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::{BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::task::coop::consume_budget;

use super::input::{DiffInput, cast_to};
use crate::exec::compare::{Buckets, ComparedColumns, Imbalance, Sketch};
use crate::exec::runtime::{Resources, SpillBuffer, SpillBuffers};
use crate::format::Batches;
use crate::model::{Error, MapOrder, Output, Result, Side, Sides, arrow_schema};

const SKETCH_BYTES_PER_ROW: usize = 2;
const LEAST_SKETCH_BYTES: usize = 64 << 10;

/// The rows that may be changes, in buckets that can cancel and pair apart.
pub(super) async fn suspects(
    resources: &Resources,
    inputs: Sides<DiffInput>,
    output: &Output,
) -> Result<Vec<Sides<SpillBuffer>>> {
    let layout = ComparedColumns::of(output)?;
    let search = Arc::new(Search::new(resources, inputs, arrow_schema(&output.columns)));
    let parts = Side::BOTH.into_iter().flat_map(|side| {
        (0..search.inputs[side].partitions()).map(move |partition| Part { side, partition })
    });
    let readings = parts.map(|part| (u64::MAX, search.clone().read_into_sketch(part)));
    resources.run_all(readings.collect()).await?;
    if search.is_small() {
        return Ok(vec![search.held.clone()]);
    }

    let imbalance = Arc::new(search.sketch.imbalance());
    let mut suspect_rows = 0;
    let mut buckets = vec![];
    if imbalance.suspect_share() > 0.0 {
        let bytes = search.bytes.load(Ordering::Relaxed) as f64 * imbalance.suspect_share();
        let found = Arc::new(Buckets::new(resources, &layout, bytes as usize));
        let read = std::mem::take(&mut *search.read.lock()).into_iter();
        let readings = read.map(|(part, tags)| {
            (u64::MAX, search.clone().fetch(part, tags, imbalance.clone(), found.clone()))
        });
        resources.run_all(readings.collect()).await?;
        if search.sketch.imbalance().suspect_share() > 0.0 {
            return Err(gave_other_rows());
        }
        buckets = found.finish().await?;
        suspect_rows = buckets.iter().map(|rows| rows.deletes.rows() + rows.inserts.rows()).sum();
    }
    let rows = search.rows.load(Ordering::Relaxed);
    resources.metrics.rows_cancelled.add(rows.saturating_sub(suspect_rows));
    Ok(buckets)
}

fn gave_other_rows() -> Error {
    Error::bug("a side of a diff gave other rows when it was read again")
}

/// One partition of an input.
#[derive(Clone, Copy)]
struct Part {
    side: Side,
    partition: usize,
}

/// Those of a part's rows, in order. They spare the second reading its fingerprints.
type Tags = Option<Vec<Vec<u32>>>;

struct Search {
    resources: Resources,
    inputs: Sides<DiffInput>,
    schema: SchemaRef,
    sketch: Sketch,
    /// All rows so far, while they are few.
    held: Sides<SpillBuffer>,
    rows: AtomicUsize,
    bytes: AtomicUsize,
    /// The parts that are in the sketch.
    read: Mutex<Vec<(Part, Tags)>>,
    reservation: MemoryReservation,
}

impl Search {
    fn new(resources: &Resources, inputs: Sides<DiffInput>, schema: SchemaRef) -> Self {
        let rows = inputs.deletes.expected_rows().zip(inputs.inserts.expected_rows());
        let wanted = rows.map_or(usize::MAX, |(old, new)| {
            old.saturating_add(new).saturating_mul(SKETCH_BYTES_PER_ROW)
        });
        let reservation = resources.reservation("fingerprints", false);
        let mut sketch_bytes = wanted.max(LEAST_SKETCH_BYTES).min(resources.share);
        // A smaller sketch only suspects more rows.
        while reservation.try_grow(sketch_bytes).is_err() && sketch_bytes > 0 {
            sketch_bytes /= 2;
        }
        Self {
            sketch: Sketch::new(schema.fields().len(), MapOrder::Ignored, sketch_bytes),
            held: SpillBuffers::sides(resources),
            resources: resources.clone(),
            rows: AtomicUsize::new(0),
            bytes: AtomicUsize::new(0),
            read: Mutex::default(),
            inputs,
            schema,
            reservation,
        }
    }

    fn is_small(&self) -> bool {
        self.bytes.load(Ordering::Relaxed) <= self.resources.share / 2
    }

    fn open(&self, Part { side, partition }: Part) -> Result<Batches> {
        self.inputs[side].read(partition, &self.schema, self.resources.context.clone())
    }

    async fn read_into_sketch(self: Arc<Self>, part: Part) -> Result<()> {
        let mut kept: Tags = self.inputs[part.side].keeps_order().then(Vec::new);
        let mut batches = self.open(part)?;
        while let Some(batch) = batches.try_next().await? {
            let tags = self.add(part.side, &batch)?;
            let has_room = || {
                self.reservation.size() < 4 * self.resources.share
                    && self.reservation.try_grow(size_of_val(&tags[..])).is_ok()
            };
            match &mut kept {
                Some(kept) if has_room() => kept.push(tags),
                too_many => *too_many = None,
            }
            self.rows.fetch_add(batch.num_rows(), Ordering::Relaxed);
            self.bytes.fetch_add(batch.get_array_memory_size(), Ordering::Relaxed);
            match &self.held[part.side] {
                held if self.is_small() => held.push(cast_to(&batch, &self.schema)?).await?,
                held if held.rows() > 0 => held.clear().await,
                _ => consume_budget().await,
            }
        }
        self.read.lock().push((part, kept));
        Ok(())
    }

    fn add(&self, side: Side, rows: &RecordBatch) -> Result<Vec<u32>> {
        let metrics = &self.resources.metrics;
        let _timer = metrics.compare_time.timer();
        metrics.rows_fingerprinted.add(rows.num_rows());
        let prints = self.sketch.fingerprints(rows)?;
        self.sketch.add(side, &prints);
        Ok(prints.iter().map(|print| print.tag).collect())
    }

    /// Moves the suspects of `part` from the sketch to `found`.
    async fn fetch(
        self: Arc<Self>,
        part: Part,
        tags: Tags,
        imbalance: Arc<Imbalance>,
        found: Arc<Buckets>,
    ) -> Result<()> {
        let is_suspect: Option<BooleanBuffer> = tags
            .map(|tags| tags.into_iter().flatten().map(|tag| imbalance.suspects(tag)).collect());
        let end = is_suspect.as_ref().map_or(usize::MAX, |is_suspect| {
            is_suspect.set_indices().last().map_or(0, |last| last + 1)
        });
        let (mut batches, mut passed) = (self.open(part)?, 0);
        while passed < end
            && let Some(batch) = batches.try_next().await?
        {
            let suspects = match &is_suspect {
                None => imbalance.suspects_in(&batch)?,
                Some(all) if passed + batch.num_rows() <= all.len() => {
                    let own = BooleanArray::new(all.slice(passed, batch.num_rows()), None);
                    filter_record_batch(&batch, &own)?
                }
                Some(_) => return Err(gave_other_rows()),
            };
            passed += batch.num_rows();
            if suspects.num_rows() > 0 {
                self.sketch.add(part.side.other(), &self.sketch.fingerprints(&suspects)?);
                found.push(part.side, cast_to(&suspects, &self.schema)?).await?;
            }
            consume_budget().await;
        }
        Ok(())
    }
}
