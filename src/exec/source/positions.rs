//! The positions of rows in their file.

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use roaring::RoaringBitmap;

/// Takes the last column, of positions, off `batch`.
pub(super) fn take_positions(batch: &mut RecordBatch) -> Vec<u32> {
    let positions = batch.remove_column(batch.num_columns() - 1);
    positions.as_primitive::<Int64Type>().values().iter().map(|row| *row as u32).collect()
}

/// A bitmap of ascending `positions`.
pub(super) fn bitmap_of(positions: &[u32]) -> RoaringBitmap {
    let mut rows = RoaringBitmap::new();
    match positions {
        [first, .., last] if (last - first) as usize + 1 == positions.len() => {
            rows.insert_range(*first..=*last);
        }
        // Runs are long where few rows are missing.
        [first, .., last] if ((last - first) as usize) < positions.len() + positions.len() / 16 => {
            for run in positions.chunk_by(|row, next| next - row == 1) {
                rows.insert_range(run[0]..=run[run.len() - 1]);
            }
        }
        _ => rows.extend(positions),
    }
    rows
}
