//! Threads that encode while the caller fetches the next batch.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::thread;

use arrow::array::{Array, RecordBatch};

use super::failure::cannot_write;
use crate::model::{Error, Result};

/// The most memory of batches that wait for workers, unless one alone is larger.
const BACKLOG_BYTES: usize = 32 << 20;

/// How many cores are worth using: one thread must still write what they encode.
pub(super) fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from).min(8)
}

/// A thread that answers jobs in order, and ends when this is dropped.
pub(super) struct Worker<Job, Answer> {
    jobs: Sender<Job>,
    answers: Receiver<Result<Answer>>,
}

impl<Job: Send + 'static, Answer: Send + 'static> Worker<Job, Answer> {
    pub fn spawn(mut work: impl FnMut(Job) -> Result<Answer> + Send + 'static) -> Result<Self> {
        let ((jobs, inbox), (outbox, answers)) = (channel(), channel());
        let run = move || inbox.into_iter().try_for_each(|job| outbox.send(work(job))).is_ok();
        thread::Builder::new().name("encoder".to_owned()).spawn(run).map_err(cannot_write)?;
        Ok(Worker { jobs, answers })
    }

    pub fn send(&self, job: Job) -> Result<()> {
        self.jobs.send(job).map_err(|_| panicked())
    }

    /// Waits for the oldest job's answer.
    pub fn answer(&self) -> Result<Answer> {
        self.answers.recv().map_err(|_| panicked())?
    }

    pub fn answer_if_ready(&self) -> Result<Option<Answer>> {
        match self.answers.try_recv() {
            Ok(answer) => answer.map(Some),
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Disconnected) => Err(panicked()),
        }
    }
}

fn panicked() -> Error {
    Error::bug("an encoder's thread panicked")
}

/// The sizes of the batches that workers have not answered yet, oldest first.
#[derive(Default)]
pub(super) struct Backlog(VecDeque<usize>);

impl Backlog {
    pub fn push(&mut self, batch: &RecordBatch) {
        let bytes = batch.columns().iter().map(|column| {
            let in_slice = column.to_data().get_slice_memory_size();
            in_slice.unwrap_or_else(|_| column.get_array_memory_size())
        });
        self.0.push_back(bytes.sum());
    }

    pub fn pop(&mut self) {
        self.0.pop_front();
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn exceeds(&self, most_batches: usize) -> bool {
        self.len() > most_batches || self.0.iter().sum::<usize>() > BACKLOG_BYTES
    }
}
