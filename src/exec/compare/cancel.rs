//! Cancels rows that a step both lost and gained, by comparing their values.
//!
//! Lost {a, a, b} and gained {a, c} leaves {a, b} and {c}. Memory grows with the distinct rows of
//! the smaller side.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::buffer::BooleanBuffer;
use async_trait::async_trait;
use datafusion::physical_plan::metrics::Count;

use super::grace_hash::{Matching, Sets, Table, match_all};
use super::keys::{ComparedColumns, Key};
use crate::exec::runtime::{Resources, SpillBuffer, SpillBuffers};
use crate::model::{Result, Side, Sides};

/// Moves `rows` to `left`, less those that are equal on both sides.
pub(crate) async fn cancel(
    resources: &Resources,
    layout: &ComparedColumns,
    mut rows: Sides<SpillBuffer>,
    left: &Sides<SpillBuffer>,
) -> Result<()> {
    if layout.has_row_id {
        // Of equal rows, those with the same id go first, so that the right ones are left to pair.
        let other_ids = SpillBuffers::sides(resources);
        cancel_by(resources, Key::columns(0..=layout.width), rows, &other_ids).await?;
        rows = other_ids;
    }
    cancel_by(resources, layout.values(), rows, left).await
}

async fn cancel_by(
    resources: &Resources,
    key: Key,
    rows: Sides<SpillBuffer>,
    left: &Sides<SpillBuffer>,
) -> Result<()> {
    let smaller =
        if rows.deletes.rows() <= rows.inserts.rows() { Side::Delete } else { Side::Insert };
    let sets = |sides: &Sides<SpillBuffer>| Sets {
        build: sides[smaller].clone(),
        probe: sides[smaller.other()].clone(),
    };
    let cancelled = resources.metrics.rows_cancelled.clone();
    match_all(resources, Arc::new(Cancel { key, left: sets(left), cancelled }), sets(&rows)).await
}

struct Cancel {
    key: Key,
    left: Sets,
    cancelled: Count,
}

#[async_trait]
impl Matching for Cancel {
    /// The copies of each row in the build set that are not cancelled yet.
    type Tally = Vec<u64>;

    fn key(&self) -> &Key {
        &self.key
    }

    fn note(
        &self,
        copies: &mut Vec<u64>,
        _: &RecordBatch,
        numbers: &[usize],
        keys: usize,
    ) -> usize {
        copies.resize(keys, 0);
        numbers.iter().for_each(|number| copies[*number] += 1);
        copies.capacity() * size_of::<u64>()
    }

    async fn finish(&self, mut table: Table<Vec<u64>>, rows: &Sets) -> Result<()> {
        let mut take_copy = |number: usize| {
            let had_one = table.tally[number] > 0;
            table.tally[number] -= u64::from(had_one);
            had_one
        };
        let matched = table.keys.choose(&self.key, &rows.probe, &mut take_copy).await?;
        self.left.probe.push_picked(&rows.probe, &!&matched).await?;
        let (cancelled, all) = (matched.count_set_bits(), rows.build.rows());
        self.cancelled.add(2 * cancelled);
        let is_left = match cancelled {
            0 => BooleanBuffer::new_set(all),
            _ if cancelled == all => return Ok(()),
            _ => table.keys.choose(&self.key, &rows.build, take_copy).await?,
        };
        self.left.build.push_picked(&rows.build, &is_left).await
    }
}

#[cfg(test)]
mod tests {
    use super::super::test_rows::{buffers, contents, keyed_by_id};
    use super::*;

    async fn left_of(lost: &str, gained: &str) -> (String, String) {
        let resources = Resources::for_tests();
        let (rows, left) =
            (buffers(&resources, lost, gained).await, SpillBuffers::sides(&resources));
        cancel(&resources, &keyed_by_id(), rows, &left).await.unwrap();
        (contents(&left.deletes).await, contents(&left.inserts).await)
    }

    #[tokio::test]
    async fn equal_rows_count_separately() {
        assert_eq!(left_of("1a 1a 2b", "1a 3c").await, ("1a 2b".into(), "3c".into()));
    }

    #[tokio::test]
    async fn null_equals_null() {
        assert_eq!(left_of("_a _b", "0b _a").await, ("_b".into(), "0b".into()));
    }
}
