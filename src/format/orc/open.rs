//! Decodes the chosen rows of an ORC file, one stripe after the other.
//!
//! Memory is a stripe's chosen columns as they are stored, their dictionaries and a batch. The next
//! stripe is fetched ahead if the pool has room for it.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use async_stream::try_stream;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::FutureExt;
use futures::future::BoxFuture;
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::columns::{Projection, arrow_fields};
use super::footer::OrcFile;
use super::library::Decoder;
use super::statistics::{may_hold, row_bytes};
use super::stripe::FetchedStripe;
use crate::format::row_set::RowSet;
use crate::format::scan::{Batches, OpenFile, Scan};
use crate::model::{Result, spawn};

pub(in crate::format) async fn open(scan: &Scan, rows: RowSet) -> Result<OpenFile> {
    let (file, metrics) = (OrcFile::open(scan).await?, &scan.files.metrics);
    let contents = file.contents.clone();
    let binding =
        scan.bind(&arrow_fields(&contents.types).map_err(|problem| scan.undecodable(problem))?)?;
    let (mut rows, mut stripes) = (rows.within(contents.rows()), Vec::new());
    for (at, stripe) in contents.stripes.iter().enumerate() {
        if !may_hold(&scan.selection.test, &binding, &contents, stripe) {
            rows.remove_range(stripe.rows.clone());
        }
        if binding.leaves.is_empty() || rows.range(stripe.rows.clone()).next().is_none() {
            metrics.row_groups_skipped.add(1);
            metrics.bytes_skipped.add((stripe.footer.end - stripe.streams.start) as usize);
        } else {
            metrics.row_groups_read.add(1);
            stripes.push(at);
        }
    }
    let decoded = (!stripes.is_empty()).then(|| {
        let projection = Projection::new(
            &contents.types,
            &binding.stored,
            &binding.leaves,
            &scan.selection.fields,
        );
        let reading =
            Reading { file, projection, rows: rows.clone(), most_rows: binding.batch_size };
        Arc::new(reading).decode(stripes)
    });
    Ok(OpenFile { binding, rows, decoded })
}

struct Reading {
    file: OrcFile,
    projection: Projection,
    rows: RoaringBitmap,
    most_rows: usize,
}

impl Reading {
    /// The chosen rows, which lie in the stripes at these indexes.
    ///
    /// Rows in between are decoded and dropped, which costs little more than the library's skipping.
    fn decode(self: Arc<Self>, stripes: Vec<usize>) -> Batches {
        Box::pin(try_stream! {
            let scan = &self.file.scan;
            let (mut ahead, batch_memory) = (None, scan.memory.new_empty());
            for (nth, at) in stripes.iter().enumerate() {
                let fetch = ahead.take().unwrap_or_else(|| self.clone().fetch(*at, scan.memory.new_empty()).boxed());
                let mut fetched = fetch.await?;
                ahead = stripes.get(nth + 1).and_then(|next| self.fetch_ahead(*next));

                let stripe = &self.file.contents.stripes[*at];
                let usual_row_bytes = row_bytes(stripe, &self.projection.columns).max(fetched.bytes() / stripe.rows.len() as u64);
                let mut decoders = fetched.decoders(&self.file, &self.projection)?;
                let end = self.rows.range(stripe.rows.clone()).next_back().map_or(0, |last| last + 1);
                let (mut start, mut row_bytes) = (stripe.rows.start, usual_row_bytes);
                while start < end {
                    let count = (scan.batch_bytes() / row_bytes.max(1)).clamp(1, self.most_rows as u64);
                    let span = start..start + u64::from(end - start).min(count) as u32;
                    let batch = self.next_batch(&mut decoders, span.len())?;
                    let bytes = batch.get_array_memory_size();
                    // However short the pool is, a scan goes on.
                    batch_memory.try_resize(bytes).ok();
                    (start, row_bytes) = (span.end, usual_row_bytes.max((bytes / span.len()) as u64));
                    match self.chosen_of(batch, span)? {
                        Some(batch) => yield batch,
                        None => tokio::task::yield_now().await,
                    }
                }
            }
        })
    }

    async fn fetch(self: Arc<Self>, at: usize, memory: MemoryReservation) -> Result<FetchedStripe> {
        let stripe = &self.file.contents.stripes[at];
        FetchedStripe::fetch(&self.file, stripe, &self.projection, memory).await
    }

    fn fetch_ahead(
        self: &Arc<Self>,
        at: usize,
    ) -> Option<BoxFuture<'static, Result<FetchedStripe>>> {
        let (streams, memory) =
            (&self.file.contents.stripes[at].streams, self.file.scan.memory.new_empty());
        // As much again is left for others.
        memory.try_grow(2 * (streams.end - streams.start) as usize).ok()?;
        Some(spawn(self.clone().fetch(at, memory)).boxed())
    }

    fn next_batch(&self, decoders: &mut [Decoder], rows: usize) -> Result<RecordBatch> {
        let columns: Vec<ArrayRef> = self.file.scan.guarded(|| {
            decoders.iter_mut().map(|decoder| decoder.next_batch(rows, None)).try_collect()
        })?;
        Ok(RecordBatch::try_from_iter(columns.into_iter().map(|column| ("", column)))?)
    }

    /// The chosen rows of `batch`, which holds the rows `span`.
    fn chosen_of(&self, batch: RecordBatch, span: Range<u32>) -> Result<Option<RecordBatch>> {
        match self.rows.range_cardinality(span.clone()) as usize {
            0 => Ok(None),
            count if count == span.len() => Ok(Some(batch)),
            _ => {
                let mut chosen = self.rows.range(span.clone()).peekable();
                let kept = span.map(|row| chosen.next_if_eq(&row).is_some()).collect_vec();
                Ok(Some(filter_record_batch(&batch, &BooleanArray::from(kept))?))
            }
        }
    }
}
