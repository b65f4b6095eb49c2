//! What the keys that were read from delete files have in common, so that the footers of data
//! files can rule out the pages that hold none of them.

use arrow::array::{Array, ArrayRef, make_comparator};
use datafusion::common::ScalarValue;
use futures::TryStreamExt;
use itertools::Itertools;

use crate::exec::runtime::SpillBuffer;
use crate::model::{ColumnBounds, PruningPredicate, Result, Value};

/// Up to this many keys are tested one by one, and more by their bounds.
const MOST_LISTED: usize = 1024;

/// True of every row whose fields `ids` are one of `keys`, which have those as leading columns.
pub(super) async fn may_be_one_of(keys: &SpillBuffer, ids: &[i32]) -> Result<PruningPredicate> {
    let is_listed = keys.rows() <= MOST_LISTED;
    let mut seen = ids.iter().map(|_| Seen { values: Some(vec![]), has_null: false }).collect_vec();
    let mut batches = keys.read().await;
    while let Some(batch) = batches.try_next().await? {
        for (seen, column) in seen.iter_mut().zip(batch.columns()) {
            seen.add(column, is_listed)?;
        }
    }
    let tests = ids.iter().zip(seen).map(|(id, Seen { values, has_null })| {
        let valued = match values {
            None => PruningPredicate::Unknown,
            Some(values) if is_listed => PruningPredicate::one_of(*id, values),
            Some(values) => {
                let (lower, upper) = values.into_iter().minmax().into_option().unzip();
                let may_have_values = lower.is_some();
                let bounds = ColumnBounds { lower, upper, may_have_nulls: false, may_have_values };
                PruningPredicate::within(*id, bounds)
            }
        };
        PruningPredicate::Or(
            [valued].into_iter().chain(has_null.then_some(PruningPredicate::IsNull(*id))).collect(),
        )
    });
    Ok(PruningPredicate::And(tests.collect()))
}

struct Seen {
    /// All values of a column, or each batch's extremes. `None` if bounds cannot hold one.
    values: Option<Vec<Value>>,
    has_null: bool,
}

impl Seen {
    fn add(&mut self, column: &ArrayRef, is_listed: bool) -> Result<()> {
        self.has_null |= column.null_count() > 0;
        let valid = (0..column.len()).filter(|row| column.is_valid(*row));
        let rows = if is_listed {
            valid.collect_vec()
        } else {
            let compare = make_comparator(column, column, Default::default())?;
            let extremes = valid.minmax_by(|a, b| compare(*a, *b)).into_option();
            extremes.into_iter().flat_map(|(least, greatest)| [least, greatest]).collect()
        };
        let value = |row| Value::from_scalar(&ScalarValue::try_from_array(column, row).ok()?);
        let more: Option<Vec<Value>> = rows.into_iter().map(value).collect();
        self.values = self.values.take().zip(more).map(|(values, more)| [values, more].concat());
        Ok(())
    }
}
