//! Single values, as bounds, partition tuples and literals hold them.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use iceberg::spec::{PrimitiveLiteral, PrimitiveType};
use serde::{Deserialize, Serialize};

const MICROS_PER_DAY: i128 = 86_400_000_000;

/// A non-NULL value without its type. Values of one column order as Arrow orders them,
/// and stay equal across the promotions int → long, float → double and wider decimals.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Value {
    /// A boolean, integer, unscaled decimal, date, time or timestamp.
    Int(i128),
    /// A float's bits, arranged to sort in IEEE 754's total order.
    Float(i64),
    /// A string, binary, fixed or uuid.
    Bytes(Box<[u8]>),
}

/// Maps a float's bits to its sort key, and back.
fn flip_negative(bits: i64) -> i64 {
    if bits < 0 { bits ^ i64::MAX } else { bits }
}

impl Value {
    pub fn float(value: f64) -> Self {
        let value = if value.is_nan() { f64::NAN } else { value };
        Value::Float(flip_negative(value.to_bits().cast_signed()))
    }

    pub fn as_float(&self) -> Option<f64> {
        match self {
            Value::Float(key) => Some(f64::from_bits(flip_negative(*key).cast_unsigned())),
            _ => None,
        }
    }

    /// A big-endian two's-complement integer, as decimals are stored.
    pub fn decimal(bytes: &[u8]) -> Option<Self> {
        let mut wide = [if *bytes.first()? >= 0x80 { 0xff } else { 0 }; 16];
        wide.get_mut(16usize.checked_sub(bytes.len())?..)?.copy_from_slice(bytes);
        Some(Value::Int(i128::from_be_bytes(wide)))
    }

    /// Decodes a manifest's bound, which may predate a promotion to `kind`.
    /// `None` where it cannot be trusted.
    pub fn from_bound(bytes: &[u8], kind: &PrimitiveType) -> Option<Self> {
        use PrimitiveType as T;
        let narrow = || bytes.try_into().ok().map(|b| i128::from(i32::from_le_bytes(b)));
        let wide = || bytes.try_into().ok().map(|b| i128::from(i64::from_le_bytes(b)));
        let integer = match kind {
            T::Boolean => bytes.first().map(|byte| i128::from(*byte != 0)),
            T::Int | T::Long => wide().or_else(narrow),
            T::Date => narrow(),
            T::Time | T::Timestamptz | T::TimestamptzNs => wide(),
            T::Timestamp => wide().or_else(|| Some(narrow()? * MICROS_PER_DAY)),
            T::TimestampNs => wide().or_else(|| Some(narrow()? * MICROS_PER_DAY * 1000)),
            T::Decimal { .. } => return Value::decimal(bytes),
            T::Float | T::Double => {
                let double = bytes.try_into().map(f64::from_le_bytes);
                let value =
                    double.or_else(|_| bytes.try_into().map(|b| f32::from_le_bytes(b).into()));
                return value.ok().filter(|value| !value.is_nan()).map(Value::float);
            }
            T::String | T::Binary | T::Fixed(_) => return Some(Value::Bytes(bytes.into())),
            // Writers disagree on whether uuids order as signed or unsigned.
            T::Uuid => None,
        };
        integer.map(Value::Int)
    }

    pub fn from_literal(literal: &PrimitiveLiteral) -> Option<Self> {
        Some(match literal {
            PrimitiveLiteral::Boolean(value) => Value::Int((*value).into()),
            PrimitiveLiteral::Int(value) => Value::Int((*value).into()),
            PrimitiveLiteral::Long(value) => Value::Int((*value).into()),
            PrimitiveLiteral::Int128(value) => Value::Int(*value),
            PrimitiveLiteral::Float(value) => Value::float(value.0.into()),
            PrimitiveLiteral::Double(value) => Value::float(value.0),
            PrimitiveLiteral::String(value) => Value::Bytes(value.as_bytes().into()),
            PrimitiveLiteral::Binary(value) => Value::Bytes(value[..].into()),
            PrimitiveLiteral::UInt128(value) => Value::Bytes(value.to_be_bytes().into()),
            PrimitiveLiteral::AboveMax | PrimitiveLiteral::BelowMin => return None,
        })
    }

    /// `None` for NULL, NaN and types that no Iceberg column has.
    pub fn from_scalar(scalar: &ScalarValue) -> Option<Self> {
        use ScalarValue as S;
        let float = |value: f64| (!value.is_nan()).then(|| Value::float(value));
        Some(match scalar {
            S::Boolean(value) => Value::Int((*value)?.into()),
            S::Int32(value) | S::Date32(value) => Value::Int((*value)?.into()),
            S::Int64(value)
            | S::Time64Microsecond(value)
            | S::TimestampMicrosecond(value, _)
            | S::TimestampNanosecond(value, _) => Value::Int((*value)?.into()),
            S::Decimal128(value, ..) => Value::Int((*value)?),
            S::Float32(value) => float((*value)?.into())?,
            S::Float64(value) => float((*value)?)?,
            S::Utf8(value) | S::Utf8View(value) | S::LargeUtf8(value) => {
                Value::Bytes(value.as_ref()?.as_bytes().into())
            }
            S::LargeBinary(value) | S::FixedSizeBinary(_, value) => {
                Value::Bytes(value.as_deref()?.into())
            }
            _ => return None,
        })
    }

    /// This value as one of a column of `data_type`; `None` if it cannot be one.
    pub fn to_scalar(&self, data_type: &DataType) -> Option<ScalarValue> {
        use ScalarValue as S;
        Some(match (self, data_type) {
            (Value::Int(value), DataType::Boolean) => S::Boolean(Some(*value != 0)),
            (Value::Int(value), DataType::Int32) => S::Int32(Some((*value).try_into().ok()?)),
            (Value::Int(value), DataType::Date32) => S::Date32(Some((*value).try_into().ok()?)),
            (Value::Int(value), DataType::Decimal128(precision, scale)) => {
                S::Decimal128(Some(*value), *precision, *scale)
            }
            (
                Value::Int(value),
                DataType::Int64 | DataType::Time64(_) | DataType::Timestamp(..),
            ) => S::Int64(Some((*value).try_into().ok()?)).cast_to(data_type).ok()?,
            (Value::Float(_), DataType::Float32) => S::Float32(Some(self.as_float()? as f32)),
            (Value::Float(_), DataType::Float64) => S::Float64(self.as_float()),
            (Value::Bytes(bytes), DataType::Utf8) => S::from(str::from_utf8(bytes).ok()?),
            (Value::Bytes(bytes), DataType::LargeBinary) => S::LargeBinary(Some(bytes.to_vec())),
            (Value::Bytes(bytes), DataType::FixedSizeBinary(size))
                if usize::try_from(*size) == Ok(bytes.len()) =>
            {
                S::FixedSizeBinary(*size, Some(bytes.to_vec()))
            }
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_sort_in_total_order() {
        let floats = [f64::NEG_INFINITY, -1.5, -0.0, 0.0, 2.0, f64::INFINITY, f64::NAN];
        assert!(floats.map(Value::float).is_sorted_by(|a, b| a < b));
        assert_eq!(Value::float(-1.5).as_float(), Some(-1.5));
    }

    #[test]
    fn bounds_from_before_a_promotion_are_widened() {
        let bound = |bytes: &[u8], kind| Value::from_bound(bytes, &kind);
        assert_eq!(bound(&(-2i32).to_le_bytes(), PrimitiveType::Long), Some(Value::Int(-2)));
        assert_eq!(bound(&0.5f32.to_le_bytes(), PrimitiveType::Double), Some(Value::float(0.5)));
        let day = bound(&1i32.to_le_bytes(), PrimitiveType::Timestamp);
        assert_eq!(day, Some(Value::Int(MICROS_PER_DAY)));
        assert_eq!(Value::decimal(&[0xff, 0x00]), Some(Value::Int(-256)));
    }
}
