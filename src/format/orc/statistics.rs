//! What a stripe's statistics say of its rows. Those that are missing or unusable rule nothing out.

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use orc_rust::proto::ColumnStatistics;

use super::footer::{Contents, Stripe};
use crate::format::convert::promote;
use crate::format::scan::{Binding, Holds};
use crate::model::{ColumnBounds, PruningPredicate, Value};

/// Bounds drop what is below a millisecond, and ORC moves the last second of 1969.
const TIMESTAMP_MARGIN_MILLIS: i64 = 1001;

/// False only if no row of `stripe` can pass `test`.
pub(super) fn may_hold(
    test: &PruningPredicate,
    binding: &Binding,
    contents: &Contents,
    stripe: &Stripe,
) -> bool {
    let known = |field_id: i32| match &binding
        .tested
        .iter()
        .find(|tested| tested.field_id == field_id)?
        .holds
    {
        Holds::Constant(bounds) => Some(bounds.clone()),
        Holds::Stored { at, data_type } => {
            let column = *contents.types.first()?.subtypes.get(*at)?;
            let statistics = stripe.statistics.get(column as usize)?;
            let stored = binding.stored[*at].field.data_type();
            let is_ordered =
                contents.has_known_writer || stored.is_integer() || *stored == DataType::Date32;
            let (lower, upper) = limits(statistics, stored).filter(|_| is_ordered).unzip();
            let value = |bound: Option<ScalarValue>| {
                let promoted = promote(&bound?.to_array().ok()?, data_type).ok()?;
                Value::from_scalar(&ScalarValue::try_from_array(&promoted, 0).ok()?)
            };
            let rows = stripe.rows.len() as u64;
            Some(ColumnBounds::new(value(lower), value(upper), nulls(statistics, rows), rows))
        }
    };
    test.may_hold(&|field_id| known(field_id).unwrap_or(ColumnBounds::UNKNOWN))
}

/// The count of NULLs, if the count of values and the flag for NULLs agree.
fn nulls(statistics: &ColumnStatistics, rows: u64) -> Option<u64> {
    let nulls = rows.checked_sub(statistics.number_of_values?)?;
    (statistics.has_null? == (nulls > 0)).then_some(nulls)
}

/// The lower and the upper bound of a column of the type `stored`. Either may be NULL.
fn limits(statistics: &ColumnStatistics, stored: &DataType) -> Option<(ScalarValue, ScalarValue)> {
    use ScalarValue as S;
    Some(match stored {
        DataType::Int8 | DataType::Int16 | DataType::Int32 | DataType::Int64 => {
            let integers = statistics.int_statistics.as_ref()?;
            (S::Int64(integers.minimum), S::Int64(integers.maximum))
        }
        DataType::Float32 | DataType::Float64 => {
            // A NaN spoils the bounds, and shows in the sum.
            let floats = statistics.double_statistics.as_ref()?;
            floats.sum.filter(|sum| sum.is_finite())?;
            (S::Float64(floats.minimum), S::Float64(floats.maximum))
        }
        DataType::Utf8 => {
            let texts = statistics.string_statistics.clone()?;
            (
                S::Utf8(texts.minimum.or(texts.lower_bound)),
                S::Utf8(texts.maximum.or(texts.upper_bound)),
            )
        }
        DataType::Date32 => {
            let dates = statistics.date_statistics.as_ref()?;
            (S::Date32(dates.minimum), S::Date32(dates.maximum))
        }
        DataType::Timestamp(TimeUnit::Nanosecond, _) => {
            let times = statistics.timestamp_statistics.as_ref()?;
            let moved = |millis: Option<i64>, by: i64| {
                S::TimestampMillisecond(millis.and_then(|millis| millis.checked_add(by)), None)
            };
            let margin = TIMESTAMP_MARGIN_MILLIS;
            (moved(times.minimum_utc, -margin), moved(times.maximum_utc, margin))
        }
        _ => return None,
    })
}

/// About how many bytes a row of `columns` takes once decoded, as far as the statistics tell.
pub(super) fn row_bytes(stripe: &Stripe, columns: &[u32]) -> u64 {
    let bytes = |statistics: &ColumnStatistics| {
        let text = statistics.string_statistics.as_ref().and_then(|texts| texts.sum);
        let payload = text.or(statistics.binary_statistics.as_ref().and_then(|binary| binary.sum));
        let slots = statistics.number_of_values().saturating_mul(size_of::<i64>() as u64);
        slots.saturating_add(payload.unwrap_or(0).unsigned_abs())
    };
    let known = columns.iter().filter_map(|column| stripe.statistics.get(*column as usize));
    known.map(bytes).fold(0, u64::saturating_add) / stripe.rows.len().max(1) as u64
}
