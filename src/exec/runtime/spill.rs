//! Lists of batches that share one memory reservation, and past it one spill file.
//!
//! Rows that go from one list to another after they were spilled stay where they are on disk.

use std::fs::File;
use std::io::{BufReader, BufWriter, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::{BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use async_stream::try_stream;
use datafusion::error::DataFusionError;
use datafusion::execution::disk_manager::RefCountedTempFile;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::stream::BoxStream;
use itertools::Itertools;
use tokio::sync::Mutex;

use super::batch_memory::memory_of;
use super::resources::Resources;
use crate::model::{Error, Result, Sides, blocking};

/// Short batches are joined on reading, up to the batch size or this many bytes.
const JOINED_BYTES: usize = 1 << 20;

/// Numbered buffers that spill together. Clones share them.
#[derive(Clone)]
pub(crate) struct SpillBuffers {
    state: Arc<Mutex<State>>,
    rows: Arc<[AtomicUsize]>,
}

struct State {
    buffers: Vec<Contents>,
    reservation: MemoryReservation,
    file: Option<RefCountedTempFile>,
    resources: Resources,
}

#[derive(Clone, Default)]
struct Contents {
    spilled: Vec<Run>,
    held: Vec<RecordBatch>,
    reserved: usize,
}

/// Rows of an Arrow stream in a spill file.
#[derive(Clone)]
struct Run {
    file: Arc<RefCountedTempFile>,
    offset: u64,
    rows: usize,
    /// Which of the stream's rows they are, if not all.
    picked: Option<BooleanBuffer>,
}

/// A list of batches of one schema.
#[derive(Clone)]
pub(crate) struct SpillBuffer {
    group: SpillBuffers,
    at: usize,
}

impl SpillBuffers {
    pub fn new(resources: &Resources, count: usize) -> Self {
        let state = State {
            buffers: vec![Contents::default(); count],
            reservation: resources.reservation("rows", true),
            file: None,
            resources: resources.clone(),
        };
        let rows = (0..count).map(|_| AtomicUsize::new(0)).collect();
        Self { state: Arc::new(Mutex::new(state)), rows }
    }

    /// `count` pairs of new buffers.
    pub fn pairs(resources: &Resources, count: usize) -> Vec<Sides<SpillBuffer>> {
        let group = Self::new(resources, 2 * count);
        (0..count).map(|at| group.pair(at)).collect()
    }

    /// One pair of new buffers.
    pub fn sides(resources: &Resources) -> Sides<SpillBuffer> {
        Self::new(resources, 2).pair(0)
    }

    pub fn buffer(&self, at: usize) -> SpillBuffer {
        SpillBuffer { group: self.clone(), at }
    }

    /// The buffers `2 * at` and `2 * at + 1`.
    pub fn pair(&self, at: usize) -> Sides<SpillBuffer> {
        Sides { deletes: self.buffer(2 * at), inserts: self.buffer(2 * at + 1) }
    }
}

impl SpillBuffer {
    pub fn rows(&self) -> usize {
        self.group.rows[self.at].load(Ordering::Relaxed)
    }

    pub async fn push(&self, batch: RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        let bytes = memory_of(&batch);
        let mut state = self.group.state.clone().lock_owned().await;
        self.group.rows[self.at].fetch_add(batch.num_rows(), Ordering::Relaxed);
        state.buffers[self.at].held.push(batch);
        if !state.resources.context.runtime_env().disk_manager.tmp_files_enabled() {
            state.reservation.try_grow(bytes)?;
        } else if state.reservation.size() + bytes > state.resources.share
            || state.reservation.try_grow(bytes).is_err()
        {
            return blocking(move || state.spill()).await;
        }
        state.buffers[self.at].reserved += bytes;
        Ok(())
    }

    /// Adds the rows of `source` that `picked` marks, in the order in which it is read.
    pub async fn push_picked(&self, source: &SpillBuffer, picked: &BooleanBuffer) -> Result<()> {
        if picked.len() != source.rows() {
            return Err(Error::bug("a buffer changed while its rows were picked"));
        }
        let Contents { spilled, held, .. } =
            source.group.state.lock().await.buffers[source.at].clone();
        let mut done = 0;
        let mut next = |rows: usize| {
            done += rows;
            picked.slice(done - rows, rows)
        };
        let runs = spilled.into_iter().filter_map(|run| run.part(next(run.rows))).collect_vec();
        let mut state = self.group.state.lock().await;
        self.group.rows[self.at]
            .fetch_add(runs.iter().map(|run| run.rows).sum(), Ordering::Relaxed);
        state.buffers[self.at].spilled.extend(runs);
        drop(state);
        for batch in held {
            let picked = BooleanArray::new(next(batch.num_rows()), None);
            if picked.true_count() > 0 {
                self.push(filter_record_batch(&batch, &picked)?).await?;
            }
        }
        Ok(())
    }

    /// The batches so far, which stay in the buffer.
    pub async fn read(&self) -> BoxStream<'static, Result<RecordBatch>> {
        let state = self.group.state.lock().await;
        state.batches(state.buffers[self.at].clone(), state.reservation.new_empty())
    }

    /// The batches so far, unless some have spilled.
    pub async fn in_memory(&self) -> Option<Vec<RecordBatch>> {
        let contents = &self.group.state.lock().await.buffers[self.at];
        contents.spilled.is_empty().then(|| contents.held.clone())
    }

    /// Takes the batches out. Their memory is freed when the stream is dropped.
    pub async fn drain(&self) -> BoxStream<'static, Result<RecordBatch>> {
        let mut state = self.group.state.lock().await;
        self.group.rows[self.at].store(0, Ordering::Relaxed);
        let contents = std::mem::take(&mut state.buffers[self.at]);
        let reservation = state.reservation.split(contents.reserved);
        state.batches(contents, reservation)
    }

    pub async fn clear(&self) {
        drop(self.drain().await);
    }
}

impl State {
    fn batches(
        &self,
        contents: Contents,
        reservation: MemoryReservation,
    ) -> BoxStream<'static, Result<RecordBatch>> {
        let Contents { spilled, held, .. } = contents;
        let batch_size = self.resources.batch_size;
        Box::pin(try_stream! {
            let _reservation = reservation;
            if !spilled.is_empty() {
                let mut batches = joined(spilled.into_iter().flat_map(Run::read), batch_size);
                while let Some((batch, rest)) = blocking(move || Ok(batches.next().zip(Some(batches)))).await? {
                    batches = rest;
                    yield batch?;
                }
            }
            for batch in joined(held.into_iter().map(Ok), batch_size) {
                yield batch?;
            }
        })
    }

    /// Writes out all that the buffers hold.
    fn spill(&mut self) -> Result<()> {
        let mut file = match self.file.take() {
            Some(file) => file,
            None => {
                let disks = self.resources.context.runtime_env().disk_manager.clone();
                self.resources.metrics.spill_count.add(1);
                disks.create_tmp_file("spilling changed rows")?
            }
        };
        let written =
            self.write(&Arc::new(file.clone())).map_err(|error| failed(file.path(), error));
        let counted = file.update_disk_usage();
        self.file = Some(file);
        self.reservation.free();
        written.and(counted.map_err(Error::from))
    }

    fn write(&mut self, file: &Arc<RefCountedTempFile>) -> Result<(), ArrowError> {
        let compression = self.resources.context.session_config().spill_compression();
        let options = IpcWriteOptions::default().try_with_compression(compression.into())?;
        let mut writer = BufWriter::with_capacity(64 << 10, file.inner().as_file());
        let start = writer.stream_position()?;
        for contents in &mut self.buffers {
            contents.reserved = 0;
            let Some(schema) = contents.held.first().map(RecordBatch::schema) else { continue };
            let rows = contents.held.iter().map(RecordBatch::num_rows).sum();
            let offset = writer.stream_position()?;
            contents.spilled.push(Run { file: file.clone(), offset, rows, picked: None });
            let mut stream =
                StreamWriter::try_new_with_options(&mut writer, &schema, options.clone())?;
            for batch in joined(contents.held.drain(..).map(Ok), self.resources.batch_size) {
                stream.write(&batch.map_err(|error| ArrowError::ExternalError(error.into()))?)?;
            }
            stream.finish()?;
        }
        writer.flush()?;
        self.resources.metrics.spilled_bytes.add((writer.stream_position()? - start) as usize);
        Ok(())
    }
}

impl Run {
    /// Those of its rows that `chosen` marks, if any.
    fn part(&self, chosen: BooleanBuffer) -> Option<Self> {
        let rows = chosen.count_set_bits();
        let picked = match &self.picked {
            _ if rows == 0 => return None,
            _ if rows == self.rows => return Some(self.clone()),
            None => chosen,
            Some(picked) => {
                let mut chosen = chosen.iter();
                picked.iter().map(|is_picked| is_picked && chosen.next() == Some(true)).collect()
            }
        };
        Some(Self { rows, picked: Some(picked), ..self.clone() })
    }

    fn read(self) -> impl Iterator<Item = Result<RecordBatch>> {
        let Self { file, offset, picked, .. } = self;
        let open = || -> Result<StreamReader<BufReader<File>>, ArrowError> {
            let mut reader = File::open(file.path())?;
            reader.seek(SeekFrom::Start(offset))?;
            StreamReader::try_new_buffered(reader, None)
        };
        let mut done = 0;
        let pick = move |batch: RecordBatch| {
            let Some(picked) = &picked else { return Ok(batch) };
            let picked = picked.slice(done, batch.num_rows());
            done += batch.num_rows();
            filter_record_batch(&batch, &BooleanArray::new(picked, None))
        };
        let batches = [open()].into_iter().flatten_ok().map(Result::flatten);
        let batches = batches.map_ok(pick).map(Result::flatten);
        let batches = batches.filter_ok(|batch| batch.num_rows() > 0);
        batches.map(move |batch| batch.map_err(|error| failed(file.path(), error)))
    }
}

fn failed(path: &Path, error: ArrowError) -> Error {
    let problem = format!(
        "cannot use the spill file {}: {error}; free some space there, or spill to another folder",
        path.display()
    );
    DataFusionError::ResourcesExhausted(problem).into()
}

fn joined(
    batches: impl Iterator<Item = Result<RecordBatch>>,
    batch_size: usize,
) -> impl Iterator<Item = Result<RecordBatch>> {
    batches.peekable().batching(move |batches| {
        let first = match batches.next()? {
            Ok(first) if first.num_rows() < batch_size / 2 && batches.peek().is_some() => first,
            other => return Some(other),
        };
        let (mut rows, mut bytes) = (first.num_rows(), memory_of(&first));
        let mut parts = vec![first];
        while let Some(Ok(next)) = batches.next_if(|next| {
            bytes < JOINED_BYTES
                && next.as_ref().is_ok_and(|next| rows + next.num_rows() <= batch_size)
        }) {
            rows += next.num_rows();
            bytes += memory_of(&next);
            parts.push(next);
        }
        Some(concat_batches(parts[0].schema_ref(), &parts).map_err(Into::into))
    })
}
