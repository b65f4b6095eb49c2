//! Drops the row groups whose Bloom filters hold none of the values that a test asks for.

use std::ops::Range;

use arrow::datatypes::DataType;
use parquet::basic::Type as Physical;
use parquet::bloom_filter::Sbbf;
use roaring::RoaringBitmap;

use super::footer::ParquetFile;
use crate::format::scan::{Binding, Holds, Tested};
use crate::model::{ColumnBounds, Evidence, Orderings, PruningPredicate, Result, Value};

/// A filter is usually wrong once in a hundred, so a longer list rules nothing out.
const MOST_LITERALS: usize = 128;
const MOST_FILTER_BYTES: u64 = 16 << 20;

/// The filters of one row group, each with its field's id and physical type.
struct Filters(Vec<(i32, Physical, Sbbf)>);

impl Evidence for Filters {
    fn bounds(&self, _: i32) -> ColumnBounds {
        ColumnBounds::UNKNOWN
    }

    fn beyond_bounds(&self, field_id: i32, literal: Option<&Value>) -> Orderings {
        let filter = self.0.iter().find(|(id, ..)| *id == field_id);
        let equal = match filter.zip(literal) {
            Some(((_, Physical::INT32, filter), Value::Int(value))) => {
                i32::try_from(*value).is_ok_and(|value| filter.check(&value))
            }
            Some(((_, Physical::INT64, filter), Value::Int(value))) => {
                i64::try_from(*value).is_ok_and(|value| filter.check(&value))
            }
            Some((
                (_, Physical::BYTE_ARRAY | Physical::FIXED_LEN_BYTE_ARRAY, filter),
                Value::Bytes(value),
            )) => filter.check(&value[..]),
            _ => true,
        };
        Orderings { equal, ..Orderings::ANY }
    }
}

/// Takes the rows of such `groups` out of `rows`. A filter is fetched only if it is smaller than
/// the pages that it could save, and one that does not decode rules nothing out.
pub(super) async fn drop_row_groups(
    file: &ParquetFile,
    test: &PruningPredicate,
    binding: &Binding,
    groups: &[(usize, Range<u32>)],
    rows: &mut RoaringBitmap,
) -> Result<()> {
    let columns = binding.tested.iter().filter_map(|Tested { field_id, holds }| {
        let Holds::Stored { at, data_type } = holds else { return None };
        let stored = &binding.stored[*at];
        let is_as_stored = stored.field.data_type() == data_type
            || (stored.field.data_type(), data_type) == (&DataType::Int32, &DataType::Int64);
        let is_sought = (1..=MOST_LITERALS).contains(&test.sought_literals(*field_id));
        (is_as_stored && is_sought).then_some((*field_id, stored.leaves.start))
    });
    let columns: Vec<_> = columns.collect();
    let asks = groups.iter().map(|(at, within)| {
        let group = file.metadata.row_group(*at);
        let bytes = binding.leaves.iter().map(|leaf| group.column(*leaf).byte_range().1 as f64);
        let share = rows.range_cardinality(within.clone()) as f64 / within.len() as f64;
        let most = MOST_FILTER_BYTES.min((bytes.sum::<f64>() * share) as u64);
        let places = columns.iter().filter_map(move |(id, leaf)| {
            let chunk = group.column(*leaf);
            let start = u64::try_from(chunk.bloom_filter_offset()?).ok()?;
            let length = u64::try_from(chunk.bloom_filter_length()?).ok()?;
            let is_worth = 0 < length && length < most && start + length <= file.size;
            is_worth.then_some((*id, chunk.column_type(), start..start + length))
        });
        (within.clone(), places.collect::<Vec<_>>())
    });
    let asks: Vec<_> = asks.filter(|(_, places)| !places.is_empty()).collect();
    for (within, places) in asks {
        let mut filters = Filters(Vec::new());
        for (id, physical, range) in places {
            let bytes = file.bytes(range).await?;
            let filter = file.decode(|| Sbbf::from_bytes(&bytes)).ok();
            let filter = filter.filter(|filter| filter.num_blocks() > 0);
            filters.0.extend(filter.map(|filter| (id, physical, filter)));
        }
        if !test.may_hold(&filters) {
            rows.remove_range(within);
        }
    }
    Ok(())
}
