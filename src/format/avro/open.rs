//! Decodes the chosen rows of an Avro file. Memory is two windows, a block and a batch.
//!
//! Blocks without a chosen row are not unpacked, and those after the last one are not fetched.

use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use async_stream::try_stream;
use bytes::{Buf, Bytes};

use super::blocks::Blocks;
use super::column::Record;
use super::fields::arrow_fields;
use crate::format::row_set::RowSet;
use crate::format::scan::{Decoding, Scan, StoredRows, hold};
use crate::model::Result;
use crate::table::avro::{AvroType, Cursor, Decoded};

pub(in crate::format) async fn open(scan: &Scan, chosen: RowSet) -> Result<Decoding> {
    let mut blocks = Blocks::open(scan).await?;
    let schema = blocks.header.schema.clone();
    let AvroType::Record(fields) = &*schema else {
        return Err(scan.corrupt("its rows are not records"));
    };
    let binding = scan.bind(&arrow_fields(fields))?;
    let record = Record::new(fields, &binding.stored, &binding.leaves);
    let mut batch = Batch {
        record: record.map_err(|problem| scan.undecodable(problem))?,
        schema,
        chosen,
        most_rows: binding.batch_size,
        most_bytes: scan.batch_bytes() as usize,
        least_row_bytes: binding.leaves.len() * size_of::<i64>(),
        positions: Vec::new(),
        bytes: 0,
    };
    let (scan, has_leaves) = (scan.clone(), !binding.leaves.is_empty());
    let rows = try_stream! {
        let (memory, mut end) = (scan.memory.new_empty(), 0u32);
        while batch.chosen.has_any(end..u32::MAX) {
            let Some(block) = blocks.next().await? else {
                check_whole(&scan, blocks.size(), end)?;
                break;
            };
            let start = end;
            end = u32::try_from(block.rows.saturating_add(start as usize)).map_err(|_| scan.too_long())?;
            let mut rows = start..end;
            if !batch.chosen.has_any(rows.clone()) {
                continue;
            }
            let mut bytes = has_leaves.then(|| blocks.unpack(&block)).transpose()?;
            hold(&memory, batch.bytes + bytes.as_ref().map_or(0, Bytes::len))?;
            while !rows.is_empty() {
                batch.fill(&mut rows, bytes.as_mut()).map_err(|problem| scan.undecodable(problem))?;
                if batch.is_full() {
                    yield batch.finish(&scan)?;
                }
            }
        }
        scan.files.metrics.bytes_skipped.add(blocks.unfetched_bytes() as usize);
        if !batch.positions.is_empty() {
            yield batch.finish(&scan)?;
        }
    };
    Ok(Decoding { sources: binding.sources, rows: Box::pin(rows) })
}

/// A file that is cut between two blocks is valid Avro, so only its manifest can tell. One of
/// the two figures there may be wrong.
fn check_whole(scan: &Scan, size: u64, rows: u32) -> Result<()> {
    let (recorded, rows) = (&scan.file, u64::from(rows));
    let is_confirmed = size == recorded.size || (rows > 0 && rows == recorded.record_count);
    if is_confirmed || (size >= recorded.size && rows >= recorded.record_count) {
        return Ok(());
    }
    Err(scan.corrupt(format_args!(
        "it has {rows} rows in {size} bytes, and its manifest says {} in {}",
        recorded.record_count, recorded.size
    )))
}

/// The rows that have been decoded and not yet given.
struct Batch {
    record: Record,
    schema: Arc<AvroType>,
    chosen: RowSet,
    most_rows: usize,
    most_bytes: usize,
    /// A NULL takes more room in Arrow than in Avro.
    least_row_bytes: usize,
    positions: Vec<i64>,
    bytes: usize,
}

impl Batch {
    fn is_full(&self) -> bool {
        self.positions.len() >= self.most_rows || self.bytes >= self.most_bytes
    }

    /// Takes `rows` from the front of a block until it is full. Without `block` they are only counted.
    fn fill(&mut self, rows: &mut Range<u32>, block: Option<&mut Bytes>) -> Decoded<()> {
        let mut cursor = block.as_deref().map(|bytes| Cursor::new(bytes));
        while !self.is_full()
            && let Some(row) = rows.next()
        {
            let is_chosen = self.chosen.contains(row);
            self.positions.extend(is_chosen.then_some(i64::from(row)));
            match &mut cursor {
                None => {}
                Some(cursor) if is_chosen => {
                    let before = cursor.rest().len();
                    self.record.read(cursor)?;
                    self.bytes += self.least_row_bytes.max(before - cursor.rest().len());
                }
                Some(cursor) => cursor.skip(&self.schema)?,
            }
        }
        let left = cursor.map_or(0, |cursor| cursor.rest().len());
        if Range::is_empty(rows) && left > 0 {
            return Err("a block holds more than its records".into());
        }
        if let Some(block) = block {
            block.advance(block.len() - left);
        }
        Ok(())
    }

    fn finish(&mut self, scan: &Scan) -> Result<StoredRows> {
        let columns =
            self.record.finish().map_err(|error| scan.corrupt(&error).caused_by(error))?;
        self.bytes = 0;
        Ok(StoredRows {
            columns,
            count: self.positions.len(),
            positions: take(&mut self.positions),
        })
    }
}
