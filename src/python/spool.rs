//! Keeps one step's rows, so that Python gets only whole steps and can read them again.
//!
//! The first [`MEMORY_BYTES`] stay in memory, and the rest go to a temporary file without a name.

use std::fs::File;
use std::io::BufWriter;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::error::ArrowError;
use arrow::ipc::reader::FileReader;
use arrow::ipc::writer::FileWriter;
use async_trait::async_trait;
use datafusion::error::DataFusionError;
use datafusion_iceberg_changes::{Error, FeedStep, Result};
use futures::{StreamExt, stream};
use parking_lot::Mutex;

use crate::source::{BatchStream, Events, Source, one_step};

const MEMORY_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct SpoolWriter {
    pub rows: usize,
    bytes: usize,
    head: Vec<RecordBatch>,
    tail: Option<FileWriter<BufWriter<File>>>,
}

impl SpoolWriter {
    pub fn push(&mut self, batch: RecordBatch) -> Result<()> {
        self.rows += batch.num_rows();
        self.bytes += batch.get_array_memory_size();
        if self.bytes <= MEMORY_BYTES {
            self.head.push(batch);
            return Ok(());
        }
        self.spill(&batch).map_err(cannot_spill)
    }

    fn spill(&mut self, batch: &RecordBatch) -> Result<(), ArrowError> {
        let tail = match &mut self.tail {
            Some(tail) => tail,
            tail => tail
                .insert(FileWriter::try_new_buffered(tempfile::tempfile()?, batch.schema_ref())?),
        };
        tail.write(batch)
    }

    pub fn finish(self, step: FeedStep) -> Result<Spool> {
        let reader = |tail: FileWriter<BufWriter<File>>| {
            let file = tail.into_inner()?.into_inner().map_err(|error| error.into_error())?;
            FileReader::try_new(file, None)
        };
        let tail = self.tail.map(reader).transpose().map_err(cannot_spill)?;
        Ok(Spool { step, head: self.head, tail: tail.map(|reader| Arc::new(Mutex::new(reader))) })
    }
}

fn cannot_spill(error: ArrowError) -> Error {
    let problem = format!("cannot keep a large step in the folder for temporary files: {error}");
    DataFusionError::Execution(problem).into()
}

pub struct Spool {
    step: FeedStep,
    head: Vec<RecordBatch>,
    tail: Option<Arc<Mutex<FileReader<File>>>>,
}

#[async_trait]
impl Source for Spool {
    async fn open(&self) -> Result<BatchStream> {
        let head = stream::iter(self.head.clone()).map(Ok);
        let Some(tail) = self.tail.clone() else { return Ok(head.boxed()) };
        let indexes = 0..tail.lock().num_batches();
        let tail = stream::iter(indexes).then(move |index| read_batch(tail.clone(), index));
        Ok(head.chain(tail).boxed())
    }

    async fn events(&self) -> Result<Events> {
        Ok(one_step(self.step.clone(), self.open().await?))
    }
}

async fn read_batch(reader: Arc<Mutex<FileReader<File>>>, index: usize) -> Result<RecordBatch> {
    // Lets the caller look for Ctrl-C.
    tokio::task::yield_now().await;
    let mut reader = reader.lock();
    reader.set_index(index)?;
    let missing = || DataFusionError::Internal("a step's temporary file ended early".to_owned());
    Ok(reader.next().ok_or_else(missing)??)
}
