//! Finds the rows that differ between two sets in any order, without holding them.
//!
//! Each row's tag picks two cells. A gained row adds its fingerprint to them and a lost row
//! subtracts it, so equal rows leave no trace. A cell that ends at zero holds the same rows on both
//! sides, and only rows with neither cell at zero are suspects. Memory is 16 bytes a cell.

use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter_record_batch;
use parking_lot::Mutex;

use super::fingerprint::{Fingerprint, Fingerprinter};
use crate::model::{MapOrder, Result, Side};

pub(crate) struct Sketch {
    fingerprinter: Arc<Fingerprinter>,
    cells: Mutex<Vec<u128>>,
}

/// A row's two cells lie in one block, which is a page of memory, so that they cost one miss of the TLB.
const BLOCK_CELLS: usize = 256;

/// The cells of `tag` among `count`: one in each half of a block.
fn cells_of(tag: u32, count: usize) -> (usize, usize) {
    const HALF: usize = BLOCK_CELLS / 2;
    let block = ((u64::from(tag) * (count / BLOCK_CELLS) as u64) >> 32) as usize * BLOCK_CELLS;
    (block + tag as usize % HALF, block + HALF + tag as usize / HALF % HALF)
}

impl Sketch {
    /// For rows of `width` columns, in about `bytes` of memory.
    pub fn new(width: usize, map_order: MapOrder, bytes: usize) -> Self {
        let cells = BLOCK_CELLS * (bytes / size_of::<[u128; BLOCK_CELLS]>()).max(1);
        Self {
            fingerprinter: Arc::new(Fingerprinter::new(width, map_order)),
            cells: Mutex::new(vec![0; cells]),
        }
    }

    pub fn fingerprints(&self, rows: &RecordBatch) -> Result<Vec<Fingerprint>> {
        self.fingerprinter.of(rows.columns(), rows.num_rows())
    }

    /// Counts rows on `side`. Counting them on the other side as well takes them out again.
    pub fn add(&self, side: Side, prints: &[Fingerprint]) {
        let mut cells = self.cells.lock();
        for print in prints {
            let value = if side == Side::Insert { print.value } else { print.value.wrapping_neg() };
            let (first, second) = cells_of(print.tag, cells.len());
            cells[first] = cells[first].wrapping_add(value);
            cells[second] = cells[second].wrapping_add(value);
        }
    }

    pub fn imbalance(&self) -> Imbalance {
        let cells = self.cells.lock();
        let is_off = BooleanBuffer::collect_bool(cells.len(), |at| cells[at] != 0);
        Imbalance { fingerprinter: self.fingerprinter.clone(), is_off }
    }
}

/// The cells of a [`Sketch`] that are not at zero.
pub(crate) struct Imbalance {
    fingerprinter: Arc<Fingerprinter>,
    is_off: BooleanBuffer,
}

impl Imbalance {
    /// About what share of all rows are suspects. It is 0 only if both sides had the same rows.
    pub fn suspect_share(&self) -> f64 {
        (self.is_off.count_set_bits() as f64 / self.is_off.len() as f64).powi(2)
    }

    /// Whether a row with `tag` may be a change. Equal rows get the same answer.
    pub fn suspects(&self, tag: u32) -> bool {
        let (first, second) = cells_of(tag, self.is_off.len());
        self.is_off.value(first) && self.is_off.value(second)
    }

    /// Those of `rows` that may be changes.
    pub fn suspects_in(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let prints = self.fingerprinter.of(rows.columns(), rows.num_rows())?;
        let mask = BooleanBuffer::collect_bool(prints.len(), |at| self.suspects(prints[at].tag));
        Ok(filter_record_batch(rows, &BooleanArray::new(mask, None))?)
    }
}

#[cfg(test)]
mod tests {
    use super::super::test_rows::{batch, text};
    use super::*;

    fn imbalance(lost: &str, gained: &str) -> Imbalance {
        let sketch = Sketch::new(2, MapOrder::Ignored, 1 << 22);
        sketch.add(Side::Delete, &sketch.fingerprints(&batch(lost)).unwrap());
        sketch.add(Side::Insert, &sketch.fingerprints(&batch(gained)).unwrap());
        sketch.imbalance()
    }

    #[test]
    fn reordered_rows_leave_no_trace() {
        assert_eq!(imbalance("1a 2b 3c", "3c 1a 2b").suspect_share(), 0.0);
    }

    #[test]
    fn values_that_swap_rows_and_extra_copies_are_suspects() {
        for (gained, suspects) in [("1b 2a 3c", "1a 2b"), ("1a 1a 2b 3c", "1a")] {
            let found = imbalance("1a 2b 3c", gained).suspects_in(&batch("1a 2b 3c")).unwrap();
            assert_eq!(text(&[found]), suspects);
        }
    }
}
