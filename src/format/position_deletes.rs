//! Reads position delete files and deletion vectors into bitmaps.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, AsArray};
use arrow::datatypes::Int64Type;
use bytes::{Buf, Bytes};
use futures::TryStreamExt;
use roaring::{RoaringBitmap, RoaringTreemap};

use super::reader::FileReader;
use super::reserved::position_delete_fields;
use super::row_set::RowSet;
use super::selection::Selection;
use crate::model::Result;
use crate::table::avro::Problem;
use crate::table::{Content, ContentFile};

const VECTOR_MAGIC: [u8; 4] = [0xD1, 0xD3, 0x39, 0x64];
/// More than a bitmap of all positions that a data file may have.
const MAX_VECTOR_BYTES: u64 = 520 << 20;

impl FileReader {
    /// The positions that `file` deletes, by the recorded path of their data file.
    pub async fn deleted_positions(
        &self,
        file: &Arc<ContentFile>,
    ) -> Result<HashMap<String, RoaringBitmap>> {
        let corrupt = |problem| self.files.corrupt(&file.path, problem);
        if let Content::DeletionVector(blob) = &file.content {
            file.check_readable()?;
            self.files.metrics.files_read.add(1);
            let bytes = self.read_vector(&file.path, blob.clone()).await?;
            let positions = decode_vector(&bytes).map_err(corrupt)?;
            return Ok(file.referenced_file.iter().cloned().zip([positions]).collect());
        }
        let mut deleted: HashMap<String, RoaringBitmap> = HashMap::new();
        let mut batches = self.scan(
            file.clone(),
            RowSet::all(),
            Arc::new(Selection::new(position_delete_fields())),
        );
        while let Some(batch) = batches.try_next().await? {
            let (paths, positions) =
                (batch.column(0).as_string::<i32>(), batch.column(1).as_primitive::<Int64Type>());
            if paths.null_count() + positions.null_count() > 0
                || positions.values().iter().any(|at| *at < 0)
            {
                return Err(corrupt("a delete lacks its path or position"));
            }
            for run in arrow::compute::partition(&batch.columns()[..1])?.ranges() {
                let bitmap = deleted.entry(paths.value(run.start).to_owned()).or_default();
                // A larger position is past the end of any data file.
                bitmap.extend(
                    positions.values()[run].iter().filter_map(|at| u32::try_from(*at).ok()),
                );
            }
        }
        Ok(deleted)
    }

    /// The vector that starts where `recorded` does. Its own length goes before the recorded one.
    async fn read_vector(&self, path: &str, recorded: Range<u64>) -> Result<Bytes> {
        const LENGTH_BYTES: u64 = 4;
        const CHECKSUM_BYTES: u64 = 4;
        let start = recorded.start;
        let guess = (recorded.end - start).clamp(LENGTH_BYTES, MAX_VECTOR_BYTES);
        let fetched = match self.files.try_read_range(path, start..start + guess).await? {
            Some(bytes) => bytes,
            None => self.files.read_range(path, start..start + LENGTH_BYTES).await?,
        };
        let length = LENGTH_BYTES + u64::from(fetched.clone().get_u32()) + CHECKSUM_BYTES;
        if length > MAX_VECTOR_BYTES {
            let problem = match self.files.size(path).await? < start + length {
                true => "a deletion vector is longer than its file".into(),
                false => Problem::unsupported("a deletion vector is over 520 MiB, the limit"),
            };
            return Err(problem.in_file(&self.files, path));
        }
        if length <= fetched.len() as u64 {
            return Ok(fetched.slice(..length as usize));
        }
        self.files.read_range(path, start..start + length).await
    }
}

/// Decodes a `deletion-vector-v1` blob: length, magic, a 64-bit Roaring bitmap, checksum.
fn decode_vector(blob: &[u8]) -> Result<RoaringBitmap, &'static str> {
    const MALFORMED: &str = "a deletion vector is malformed";
    let (length, rest) = blob.split_first_chunk().ok_or(MALFORMED)?;
    let (body, checksum) = rest.split_last_chunk().ok_or(MALFORMED)?;
    if u32::from_be_bytes(*length) as usize != body.len()
        || crc32fast::hash(body) != u32::from_be_bytes(*checksum)
    {
        return Err("a deletion vector's length or checksum is wrong");
    }
    let bitmap = body.strip_prefix(&VECTOR_MAGIC).ok_or(MALFORMED)?;
    let positions = RoaringTreemap::deserialize_from(bitmap).map_err(|_| MALFORMED)?;
    let low = positions.bitmaps().find(|(high, _)| *high == 0);
    Ok(low.map(|(_, bitmap)| bitmap.clone()).unwrap_or_default())
}
