//! Numbered lists of batches that share one memory reservation and one spill file.

use std::fs::File;
use std::io::{BufReader, BufWriter, Seek, SeekFrom, Write};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use datafusion::error::DataFusionError;
use datafusion::execution::disk_manager::RefCountedTempFile;
use datafusion::execution::memory_pool::MemoryReservation;
use itertools::Itertools;
use parking_lot::Mutex;

use super::resources::Resources;
use crate::model::Result;

/// Short batches are joined on reading, up to the batch size or this many bytes.
const JOINED_BYTES: usize = 1 << 20;

/// Clones share the lists. Batches on one shelf have one schema, and keep their order.
#[derive(Clone)]
pub(super) struct Shelves(Arc<Mutex<State>>);

struct State {
    shelves: Vec<Contents>,
    reservation: MemoryReservation,
    file: Option<RefCountedTempFile>,
    resources: Resources,
}

#[derive(Default)]
struct Contents {
    /// Where its Arrow streams start in the spill file.
    spilled: Vec<u64>,
    held: Vec<RecordBatch>,
    reserved: usize,
    rows: usize,
}

/// One list of some [`Shelves`].
#[derive(Clone)]
pub(super) struct Shelf {
    shelves: Shelves,
    at: usize,
}

impl Shelves {
    pub fn new(resources: &Resources, count: usize) -> Self {
        Self(Arc::new(Mutex::new(State {
            shelves: std::iter::repeat_with(Contents::default).take(count).collect(),
            reservation: resources.reservation("rows", true),
            file: None,
            resources: resources.clone(),
        })))
    }

    /// New shelves, as an array.
    pub fn array<const N: usize>(resources: &Resources) -> [Shelf; N] {
        let shelves = Self::new(resources, N);
        std::array::from_fn(|at| shelves.shelf(at))
    }

    pub fn shelf(&self, at: usize) -> Shelf {
        Shelf { shelves: self.clone(), at }
    }
}

impl Shelf {
    pub fn rows(&self) -> usize {
        self.shelves.0.lock().shelves[self.at].rows
    }

    pub fn push(&self, batch: RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        let bytes = batch.get_array_memory_size() + size_of::<RecordBatch>();
        let state = &mut *self.shelves.0.lock();
        let has_room =
            state.reservation.size() + bytes <= state.resources.share || !state.can_spill();
        let reserved = has_room.then(|| state.reservation.try_grow(bytes));
        let contents = &mut state.shelves[self.at];
        contents.rows += batch.num_rows();
        contents.held.push(batch);
        match reserved {
            Some(Ok(())) => contents.reserved += bytes,
            Some(Err(error)) if !state.can_spill() => return Err(error.into()),
            _ => state.spill()?,
        }
        Ok(())
    }

    /// The batches so far, which stay on the shelf.
    pub fn read(&self) -> impl Iterator<Item = Result<RecordBatch>> + Send + use<> {
        let state = self.shelves.0.lock();
        let Contents { spilled, held, .. } = &state.shelves[self.at];
        let (file, batch_size) = (state.file.clone(), state.resources.batch_size);
        let spilled = spilled
            .clone()
            .into_iter()
            .filter_map(move |offset| Some(open(file.as_ref()?, offset)));
        let spilled = spilled.flatten_ok().map(|batch| Ok(batch??));
        joined(spilled.chain(held.clone().into_iter().map(Ok)), batch_size)
    }

    /// The batches so far. The shelf is emptied when the iterator is dropped.
    pub fn drain(&self) -> impl Iterator<Item = Result<RecordBatch>> + Send + use<> {
        struct Emptying(Shelf);
        impl Drop for Emptying {
            fn drop(&mut self) {
                self.0.clear();
            }
        }
        let emptying = Emptying(self.clone());
        self.read().inspect(move |_| {
            let _held = &emptying;
        })
    }

    pub fn clear(&self) {
        let state = &mut *self.shelves.0.lock();
        state.reservation.shrink(std::mem::take(&mut state.shelves[self.at]).reserved);
    }
}

impl State {
    fn can_spill(&self) -> bool {
        self.resources.context.runtime_env().disk_manager.tmp_files_enabled()
    }

    fn spill(&mut self) -> Result<(), DataFusionError> {
        let metrics = &self.resources.metrics;
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                metrics.spill_count.add(1);
                none.insert(
                    self.resources
                        .context
                        .runtime_env()
                        .disk_manager
                        .create_tmp_file("spilling changed rows")?,
                )
            }
        };
        let mut writer = BufWriter::with_capacity(64 << 10, file.inner().as_file());
        let start = writer.stream_position()?;
        for contents in &mut self.shelves {
            let Some(schema) = contents.held.first().map(RecordBatch::schema) else { continue };
            contents.spilled.push(writer.stream_position()?);
            let mut stream = StreamWriter::try_new(&mut writer, &schema)?;
            for batch in joined(contents.held.drain(..).map(Ok), self.resources.batch_size) {
                stream.write(&batch?)?;
            }
            stream.finish()?;
            contents.reserved = 0;
        }
        writer.flush()?;
        metrics.spilled_bytes.add((writer.stream_position()? - start) as usize);
        drop(writer);
        self.reservation.free();
        file.update_disk_usage()
    }
}

fn open(
    file: &RefCountedTempFile,
    offset: u64,
) -> Result<StreamReader<BufReader<File>>, DataFusionError> {
    let mut file = File::open(file.path())?;
    file.seek(SeekFrom::Start(offset))?;
    Ok(StreamReader::try_new_buffered(file, None)?)
}

fn joined(
    batches: impl Iterator<Item = Result<RecordBatch>>,
    batch_size: usize,
) -> impl Iterator<Item = Result<RecordBatch>> {
    batches.peekable().batching(move |batches| {
        let first = match batches.next()? {
            Ok(first) if first.num_rows() < batch_size / 2 => first,
            other => return Some(other),
        };
        let (mut rows, mut bytes) = (first.num_rows(), first.get_array_memory_size());
        let mut parts = vec![first];
        while let Some(Ok(next)) = batches.next_if(|next| {
            bytes < JOINED_BYTES
                && next.as_ref().is_ok_and(|next| rows + next.num_rows() <= batch_size)
        }) {
            rows += next.num_rows();
            bytes += next.get_array_memory_size();
            parts.push(next);
        }
        Some(concat_batches(parts[0].schema_ref(), &parts).map_err(Into::into))
    })
}
