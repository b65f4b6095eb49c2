//! Variants in Arrow, and as JSON text.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow::array::{Array, AsArray, BinaryArray, StringArray, StringBuilder};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Fields};
use arrow::error::ArrowError;
use parquet_variant::Variant;
use parquet_variant_json::VariantToJson;

use super::error::{Error, Result};

pub(crate) const MAX_VARIANT_DEPTH: usize = 128;

/// The two parts of a variant that is not shredded.
pub(crate) fn variant_fields() -> Fields {
    ["metadata", "value"].map(|name| Field::new(name, DataType::Binary, true)).into_iter().collect()
}

/// Whether a feed's values of this type are variants. Many expressions drop a field's extension
/// name, but no other Iceberg type has this layout.
pub(crate) fn is_variant(data_type: &DataType) -> bool {
    let DataType::Struct(parts) = data_type else { return false };
    parts.iter().map(|part| part.name()).eq(["metadata", "value"])
        && parts.iter().all(|part| *part.data_type() == DataType::Binary)
}

/// Each variant of a feed's column as JSON text. A NULL stays NULL, and a variant null is `null`.
///
/// Numbers keep all their digits. Dates, times, UUIDs, binary values (in base64), `"NaN"`,
/// `"Infinity"` and `"-Infinity"` are strings.
pub fn variant_to_json(variants: &dyn Array) -> Result<StringArray> {
    let part = |name: &str| -> Result<BinaryArray> {
        let part = variants.as_struct_opt().and_then(|parts| parts.column_by_name(name));
        let not_variants = || Error::invalid(format!("{} is not a variant", variants.data_type()));
        Ok(cast(part.ok_or_else(not_variants)?, &DataType::Binary)?.as_binary().clone())
    };
    let (metadata, values) = (part("metadata")?, part("value")?);
    let (mut texts, mut text) = (StringBuilder::new(), Vec::new());
    for (row, parts) in metadata.iter().zip(&values).enumerate() {
        let ((Some(metadata), Some(value)), true) = (parts, variants.is_valid(row)) else {
            texts.append_null();
            continue;
        };
        text.clear();
        // The library's checked accessors recurse without a limit, and its others panic.
        let write = AssertUnwindSafe(|| write_json(&Variant::new(metadata, value), 0, &mut text));
        catch_unwind(write).map_err(|_| Error::invalid("a variant is malformed"))??;
        texts.append_value(String::from_utf8_lossy(&text));
    }
    Ok(texts.finish())
}

/// The library writes NaN bare, and drops the zeros that lead a time's fraction.
fn write_json(variant: &Variant, depth: usize, out: &mut Vec<u8>) -> Result<(), ArrowError> {
    if depth > MAX_VARIANT_DEPTH {
        let problem = format!("a variant is nested over {MAX_VARIANT_DEPTH} deep, the limit");
        return Err(ArrowError::InvalidArgumentError(problem));
    }
    match variant {
        Variant::Object(object) => {
            out.push(b'{');
            for (at, (name, field)) in object.iter().enumerate() {
                out.extend((at > 0).then_some(b','));
                Variant::String(name).to_json(out)?;
                out.push(b':');
                write_json(&field, depth + 1, out)?;
            }
            out.push(b'}');
        }
        Variant::List(list) => {
            out.push(b'[');
            for (at, item) in list.iter().enumerate() {
                out.extend((at > 0).then_some(b','));
                write_json(&item, depth + 1, out)?;
            }
            out.push(b']');
        }
        Variant::Float(number) if number.is_finite() => write!(out, "{number:?}")?,
        Variant::Double(number) if number.is_finite() => write!(out, "{number:?}")?,
        Variant::Float(number) => write!(out, "\"{}\"", name_of((*number).into()))?,
        Variant::Double(number) => write!(out, "\"{}\"", name_of(*number))?,
        Variant::Time(time) => write!(out, "\"{time}\"")?,
        other => other.to_json(out)?,
    }
    Ok(())
}

fn name_of(not_finite: f64) -> &'static str {
    match not_finite {
        f64::INFINITY => "Infinity",
        f64::NEG_INFINITY => "-Infinity",
        _ => "NaN",
    }
}

#[cfg(test)]
mod tests {
    use chrono::NaiveTime;
    use parquet_variant::{VariantBuilderExt, VariantDecimal16};
    use parquet_variant_compute::VariantArrayBuilder;

    use super::*;

    #[test]
    fn every_value_is_valid_json_with_all_its_digits() {
        let time = NaiveTime::from_hms_micro_opt(1, 2, 3, 40).unwrap();
        let decimal = VariantDecimal16::try_new(-12_345_678_901_234_567_890_123, 3).unwrap();
        let cases = [
            (Variant::Null, "null"),
            (Variant::Double(1.0), "1.0"),
            (Variant::Double(1e300), "1e300"),
            (Variant::Float(f32::NAN), r#""NaN""#),
            (Variant::Double(f64::NEG_INFINITY), r#""-Infinity""#),
            (decimal.into(), "-12345678901234567890.123"),
            (Variant::Time(time), r#""01:02:03.000040""#),
            (Variant::from("a\"\n"), r#""a\"\n""#),
        ];
        let mut variants = VariantArrayBuilder::new(cases.len());
        cases.iter().for_each(|(variant, _)| variants.append_value(variant.clone()));
        variants.append_null();
        let expected = cases.iter().map(|(_, text)| Some(*text)).chain([None]);
        assert_eq!(variant_to_json(variants.build().inner()).unwrap(), expected.collect());
    }
}
