//! Ranks: numbers that never fall as values rise, and are quicker to compare.

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, downcast_primitive_array, make_array};
use arrow::buffer::Buffer;
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::{ArrowNativeType, DataType, Float64Type};
use datafusion::error::Result;
use itertools::Itertools;

use super::least_rows::FEW_ROWS;

/// The rank of each of `values` in `order`.
pub(super) fn ranks_of(values: &ArrayRef, order: SortOptions) -> Result<Vec<i64>> {
    fn saturated<T: ArrowNativeType>(value: T) -> i64 {
        value.to_i64().unwrap_or(if value < T::default() { i64::MIN } else { i64::MAX })
    }
    let mut ranks: Vec<i64> = match values.data_type() {
        kind if kind.is_floating() => {
            let rank = |value: &f64| {
                let size = value.abs().min(f64::INFINITY).to_bits().cast_signed();
                if value.is_sign_negative() { -size } else { size }
            };
            let doubles = cast(values, &DataType::Float64)?;
            doubles.as_primitive::<Float64Type>().values().iter().map(rank).collect()
        }
        _ => downcast_primitive_array!(
            values => values.values().iter().copied().map(saturated).collect(),
            _ => vec![0; values.len()],
        ),
    };
    if order.descending {
        ranks.iter_mut().for_each(|rank| *rank = !*rank);
    }
    for row in values.nulls().iter().flat_map(|nulls| nulls.iter().positions(|is_valid| !is_valid))
    {
        ranks[row] = if order.nulls_first { i64::MIN } else { i64::MAX };
    }
    Ok(ranks)
}

/// Whether values of this type follow from their ranks, but for the two ends.
pub(super) fn tell_values(kind: &DataType) -> bool {
    !kind.is_floating() && matches!(kind.primitive_width(), Some(4 | 8 | 16))
}

/// The values of such a type that have these `ranks`.
pub(super) fn values_of(
    ranks: Vec<i64>,
    (kind, order): &(DataType, SortOptions),
) -> Result<ArrayRef> {
    let count = ranks.len();
    let values = ranks.into_iter().map(|rank| if order.descending { !rank } else { rank });
    let values = match kind.primitive_width() {
        Some(4) => Buffer::from_vec(values.map(|value| value as i32).collect()),
        Some(8) => Buffer::from_vec(values.collect()),
        _ => Buffer::from_vec(values.map(i128::from).collect()),
    };
    Ok(make_array(ArrayData::builder(kind.clone()).len(count).add_buffer(values).build()?))
}

/// A group's least ranks, in order and with their copies. The one too many shows that there are more.
#[derive(Clone, Debug)]
pub(super) struct LeastRanks([(i64, i64); FEW_ROWS + 1]);

impl LeastRanks {
    pub const NONE: Self = Self([(i64::MAX, 0); FEW_ROWS + 1]);

    /// The two ends also stand for NULL, and for values past them.
    pub fn takes(rank: i64) -> bool {
        !matches!(rank, i64::MIN | i64::MAX)
    }

    /// Returns the greatest rank that can still change it.
    pub fn add(&mut self, rank: i64) -> i64 {
        let mut carried = (rank, 1);
        for place in self.0.iter_mut().skip_while(|(own, _)| *own < rank) {
            if place.0 == rank {
                place.1 += 1;
                break;
            }
            std::mem::swap(place, &mut carried);
        }
        self.0[FEW_ROWS].0
    }

    pub fn counted(&self) -> impl Iterator<Item = (i64, i64)> {
        self.0.iter().copied().take_while(|(_, copies)| *copies > 0)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Decimal128Array, Float32Array, UInt32Array, UInt64Array};
    use arrow::compute::sort;

    use super::*;

    #[test]
    fn ranks_follow_the_order_and_lead_back_to_their_values() {
        let columns: [ArrayRef; 4] = [
            Arc::new(Decimal128Array::from(vec![
                Some(-7),
                None,
                Some(1 << 90),
                Some(-1 << 90),
                Some(3),
            ])),
            Arc::new(UInt32Array::from(vec![u32::MAX, 0, 1 << 31])),
            Arc::new(UInt64Array::from(vec![u64::MAX, 0, 1 << 62])),
            Arc::new(Float32Array::from(vec![f32::NAN, -f32::NAN, -0.0, 0.0, -1.5, f32::INFINITY])),
        ];
        for (column, flags) in columns.iter().cartesian_product(0..4) {
            let order = SortOptions::new(flags & 1 > 0, flags & 2 > 0);
            let sorted = sort(column, Some(order)).unwrap();
            let ranks = ranks_of(&sorted, order).unwrap();
            assert!(ranks.is_sorted(), "{sorted:?}: {ranks:?}");
            let kind = column.data_type().clone();
            for row in ranks.iter().positions(|rank| LeastRanks::takes(*rank) && tell_values(&kind))
            {
                let value = values_of(vec![ranks[row]], &(kind.clone(), order)).unwrap();
                assert_eq!(&value, &sorted.slice(row, 1));
            }
        }
    }
}
