//! The header and blocks of an Avro file, fetched in windows, with one read ahead.

use std::borrow::Cow;

use bytes::{Buf, Bytes, BytesMut};
use datafusion::execution::memory_pool::MemoryReservation;
use futures::FutureExt;
use futures::future::{BoxFuture, try_join};

use crate::format::scan::{Scan, hold};
use crate::model::{Result, spawn};
use crate::table::avro::{BlockStart, Cursor, Header, Records};

const LEAST_WINDOW_BYTES: u64 = 16 << 10;
const LOCAL_WINDOW_BYTES: u64 = 1 << 20;
const REMOTE_WINDOW_BYTES: u64 = 8 << 20;
const MAX_HEADER_BYTES: usize = 32 << 20;

pub(super) struct Blocks {
    pub header: Header,
    input: Input,
}

pub(super) struct PackedBlock {
    pub rows: usize,
    bytes: Bytes,
}

impl Blocks {
    pub async fn open(scan: &Scan) -> Result<Self> {
        let mut input = Input::open(scan).await?;
        loop {
            let mut cursor = Cursor::new(&input.buffer);
            match Header::read(&mut cursor, Records::Rows) {
                Ok(header) => {
                    input.buffer.advance(input.buffer.len() - cursor.rest().len());
                    return Ok(Self { header, input });
                }
                // Only parsing a header tells how long it is.
                Err(_) if input.fetched < input.size && input.buffer.len() < MAX_HEADER_BYTES => {
                    input.fill(2 * input.buffer.len() + 1).await?;
                }
                Err(problem) => return Err(scan.undecodable(problem)),
            }
        }
    }

    /// The size of the file, as the store has it.
    pub fn size(&self) -> u64 {
        self.input.size
    }

    pub fn unfetched_bytes(&self) -> u64 {
        self.input.size - self.input.fetched
    }

    pub async fn next(&mut self) -> Result<Option<PackedBlock>> {
        let input = &mut self.input;
        input.fill(BlockStart::MAX_BYTES).await?;
        if input.buffer.is_empty() {
            return Ok(None);
        }
        let mut cursor = Cursor::new(&input.buffer);
        let start =
            BlockStart::read(&mut cursor).map_err(|problem| input.scan.undecodable(problem))?;
        input.buffer.advance(input.buffer.len() - cursor.rest().len());
        input.fill(start.bytes).await?;
        if input.buffer.len() < start.bytes {
            return Err(input.scan.corrupt("it ends in the middle of a block"));
        }
        let bytes = input.buffer.split_to(start.bytes).freeze();
        let packed =
            self.header.without_sync(&bytes).map_err(|problem| input.scan.undecodable(problem))?;
        Ok(Some(PackedBlock { rows: start.records, bytes: bytes.slice_ref(packed) }))
    }

    pub fn unpack(&self, block: &PackedBlock) -> Result<Bytes> {
        match self.header.unpack(&block.bytes) {
            Ok(Cow::Borrowed(bytes)) => Ok(block.bytes.slice_ref(bytes)),
            Ok(Cow::Owned(bytes)) => Ok(bytes.into()),
            Err(problem) => Err(self.input.scan.undecodable(problem)),
        }
    }
}

struct Input {
    scan: Scan,
    size: u64,
    window_bytes: u64,
    /// The bytes before `fetched` that have not been used yet.
    buffer: BytesMut,
    fetched: u64,
    next_window: Option<BoxFuture<'static, Result<Bytes>>>,
    memory: MemoryReservation,
}

impl Input {
    async fn open(scan: &Scan) -> Result<Self> {
        let (files, path) = (&scan.files, &scan.file.path);
        let usual = if files.is_local(path) { LOCAL_WINDOW_BYTES } else { REMOTE_WINDOW_BYTES };
        let window_bytes = scan.max_window_bytes.clamp(LEAST_WINDOW_BYTES, usual);
        // Nothing marks the end of an Avro file, and its recorded size may be wrong.
        let first_window = files.try_read_range(path, 0..scan.file.size.clamp(1, window_bytes));
        let (size, first) = try_join(files.size(path), first_window).await?;
        let buffer = BytesMut::from(first.unwrap_or_default());
        let (fetched, memory) = (buffer.len() as u64, scan.memory.new_empty());
        let size = size.max(fetched);
        Ok(Self {
            scan: scan.clone(),
            size,
            window_bytes,
            buffer,
            fetched,
            next_window: None,
            memory,
        })
    }

    /// Fetches until the buffer holds `bytes`, or the rest of the file.
    async fn fill(&mut self, bytes: usize) -> Result<()> {
        while self.buffer.len() < bytes && self.fetched < self.size {
            hold(&self.memory, self.buffer.len() + 2 * self.window_bytes as usize)?;
            let window = match self.next_window.take() {
                Some(window) => window.await?,
                None => self.fetch().await?,
            };
            self.buffer.extend_from_slice(&window);
            self.fetched += window.len() as u64;
            if self.fetched < self.size {
                self.next_window = Some(spawn(self.fetch()).boxed());
            }
        }
        Ok(())
    }

    fn fetch(&self) -> impl Future<Output = Result<Bytes>> + Send + use<> {
        let (files, file) = (self.scan.files.clone(), self.scan.file.clone());
        let range = self.fetched..self.size.min(self.fetched + self.window_bytes);
        async move { files.read_range(&file.path, range).await }
    }
}
