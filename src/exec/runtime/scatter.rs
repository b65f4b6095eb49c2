//! Deals rows out to many buffers. Gathering several batches first keeps the buffers' batches long.

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::datatypes::DataType;
use datafusion::execution::memory_pool::MemoryReservation;
use parking_lot::Mutex;

use super::batch_memory::{compacted, memory_of};
use super::resources::Resources;
use super::spill::SpillBuffer;
use crate::model::Result;

const MOST_GATHERED_BYTES: usize = 16 << 20;

/// Any number of tasks may push at once. The rows are all there after [`Self::finish`].
pub(crate) struct Scatter {
    targets: Vec<SpillBuffer>,
    gathered: Mutex<Gathered>,
    reservation: MemoryReservation,
    most_bytes: usize,
    batch_size: usize,
}

#[derive(Default)]
struct Gathered {
    batches: Vec<RecordBatch>,
    /// The target of each of their rows.
    destinations: Vec<u32>,
    reserved: usize,
}

impl Scatter {
    pub fn new(resources: &Resources, targets: Vec<SpillBuffer>) -> Self {
        Self {
            targets,
            gathered: Mutex::default(),
            reservation: resources.reservation("rows", true),
            most_bytes: MOST_GATHERED_BYTES.min(resources.share / 2),
            batch_size: resources.batch_size,
        }
    }

    /// Sends each row of `batch` to the target with its index in `destinations`.
    pub async fn push(&self, batch: RecordBatch, destinations: Vec<u32>) -> Result<()> {
        let bytes = memory_of(&batch);
        let full = {
            let mut gathered = self.gathered.lock();
            gathered.batches.push(batch);
            gathered.destinations.extend(destinations);
            let has_room = self.reservation.try_grow(bytes).is_ok();
            gathered.reserved += if has_room { bytes } else { 0 };
            (!has_room || gathered.reserved > self.most_bytes)
                .then(|| std::mem::take(&mut *gathered))
        };
        match full {
            Some(gathered) => self.deal(gathered).await,
            None => Ok(()),
        }
    }

    pub async fn finish(&self) -> Result<()> {
        let gathered = std::mem::take(&mut *self.gathered.lock());
        self.deal(gathered).await
    }

    async fn deal(&self, Gathered { batches, destinations, reserved }: Gathered) -> Result<()> {
        let Some(schema) = batches.first().map(RecordBatch::schema) else { return Ok(()) };
        let rows = concat_batches(&schema, &batches)?;
        drop(batches);
        // Picked views would still point into the text of all rows.
        let is_view = |kind: &DataType| matches!(kind, DataType::Utf8View | DataType::BinaryView);
        let has_views = schema.fields().iter().any(|field| is_view(field.data_type()));
        let mut picks = vec![Vec::new(); self.targets.len()];
        for (row, destination) in (0u32..).zip(destinations) {
            picks[destination as usize].push(row);
        }
        for (target, picks) in self.targets.iter().zip(picks) {
            for picks in picks.chunks(self.batch_size) {
                let picked = match rows.num_columns() {
                    0 => rows.slice(0, picks.len()),
                    _ => take_record_batch(&rows, &UInt32Array::from(picks.to_vec()))?,
                };
                target.push(if has_views { compacted(&picked)? } else { picked }).await?;
            }
        }
        self.reservation.shrink(reserved);
        Ok(())
    }
}
