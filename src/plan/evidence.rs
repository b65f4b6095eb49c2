//! What manifests and manifest lists tell about the values in data files.

use std::collections::HashMap;

use arrow::array::ArrayRef;
use datafusion::common::ScalarValue;
use iceberg::spec::{NestedFieldRef, PrimitiveType, Transform, Type};
use iceberg::transform::create_transform_function;

use crate::model::{ColumnBounds, Evidence, Orderings, Value, arrow_type, ordered_type};
use crate::table::PartitionField;
use crate::table::{ContentFile, Layouts, ManifestFile, Partition};

/// Which of a manifest's claims about a file may rule it out.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Trust {
    /// Its bounds are left to its own footer: a wrong one would lose a delete.
    Partition,
    PartitionAndBounds,
}

/// Reads statistics and partition values as knowledge about top-level columns.
pub(super) struct ManifestEvidence<'a> {
    layouts: &'a Layouts,
    kinds: HashMap<i32, PrimitiveType>,
}

struct OfFile<'a> {
    table: &'a ManifestEvidence<'a>,
    file: &'a ContentFile,
    trust: Trust,
}

impl Evidence for OfFile<'_> {
    fn bounds(&self, field_id: i32) -> ColumnBounds {
        use PrimitiveType as T;
        match self.table.kinds.get(&field_id) {
            // Spark records the bounds of an imported file's milliseconds as microseconds.
            Some(T::Timestamp | T::Timestamptz | T::TimestampNs | T::TimestamptzNs)
                if self.table.layouts.name_mapping.is_some() =>
            {
                ColumnBounds::UNKNOWN
            }
            Some(kind) if self.trust == Trust::PartitionAndBounds => {
                self.file.summary(field_id, kind)
            }
            _ => ColumnBounds::UNKNOWN,
        }
    }

    fn beyond_bounds(&self, field_id: i32, literal: Option<&Value>) -> Orderings {
        let Some(kind) = self.table.kinds.get(&field_id) else { return Orderings::ANY };
        let partition = self.table.layouts.partition(self.file);
        let of_field = partition.filter(|(field, _)| field.source_id == Some(field_id));
        of_field.fold(Orderings::ANY, |known, (field, value)| {
            known & through(field, kind, ColumnBounds::constant(value), literal)
        })
    }
}

struct OfManifest<'a> {
    table: &'a ManifestEvidence<'a>,
    manifest: &'a ManifestFile,
}

impl Evidence for OfManifest<'_> {
    fn bounds(&self, _: i32) -> ColumnBounds {
        ColumnBounds::UNKNOWN
    }

    fn beyond_bounds(&self, field_id: i32, literal: Option<&Value>) -> Orderings {
        let partitions = self.table.partitions(self.manifest);
        let of_field = partitions.filter(|(_, field, ..)| field.source_id == Some(field_id));
        of_field.fold(Orderings::ANY, |known, (_, field, kind, values)| {
            known & through(field, kind, values, literal)
        })
    }
}

impl<'a> ManifestEvidence<'a> {
    pub fn new(layouts: &'a Layouts, columns: &[NestedFieldRef]) -> Self {
        let kinds =
            columns.iter().filter_map(|field| Some((field.id, ordered_type(field)?.clone())));
        Self { layouts, kinds: kinds.collect() }
    }

    pub fn of_file(&'a self, file: &'a ContentFile, trust: Trust) -> impl Evidence + 'a {
        OfFile { table: self, file, trust }
    }

    pub fn of_manifest(&'a self, manifest: &'a ManifestFile) -> impl Evidence + 'a {
        OfManifest { table: self, manifest }
    }

    /// False only if no file of `manifest` is in `partition`.
    pub fn may_hold(&self, manifest: &ManifestFile, partition: &Partition) -> bool {
        manifest.spec_id.is_none_or(|id| id == partition.spec_id)
            && self.partitions(manifest).all(|(at, .., values)| {
                values.overlaps(&ColumnBounds::constant(partition.values[at].as_ref()))
            })
    }

    /// The position, source type and values of each partition field that `manifest` sums up.
    fn partitions(
        &self,
        manifest: &ManifestFile,
    ) -> impl Iterator<Item = (usize, &PartitionField, &PrimitiveType, ColumnBounds)> {
        let spec = manifest.spec_id.and_then(|id| self.layouts.specs.get(&id));
        let fields =
            spec.filter(|spec| spec.len() == manifest.partitions.len()).into_iter().flatten();
        fields.zip(&manifest.partitions).enumerate().filter_map(|(at, (field, stored))| {
            let kind = self.kinds.get(&field.source_id?)?;
            let stored_kind = match (field.transform, kind) {
                (Transform::Void | Transform::Unknown, _)
                | (_, PrimitiveType::Float | PrimitiveType::Double) => return None,
                (Transform::Identity | Transform::Truncate(_), _) => kind,
                _ => &PrimitiveType::Int,
            };
            let bound = |bytes: &Option<Box<[u8]>>| Value::from_bound(bytes.as_ref()?, stored_kind);
            let nulls = (!stored.contains_null).then_some(0);
            Some((
                at,
                field,
                kind,
                ColumnBounds::new(bound(&stored.lower), bound(&stored.upper), nulls, 1),
            ))
        })
    }
}

/// What a partition field's `values` allow for its source column, which is of `kind`.
fn through(
    field: &PartitionField,
    kind: &PrimitiveType,
    mut values: ColumnBounds,
    literal: Option<&Value>,
) -> Orderings {
    use PrimitiveType as T;
    match (field.transform, kind) {
        (Transform::Void | Transform::Unknown, _) | (_, T::Float | T::Double) => {
            return Orderings::ANY;
        }
        (Transform::Identity, _) => return values.orderings(literal),
        // Truncating the smallest integers wraps around.
        (Transform::Truncate(_), T::Int | T::Long) => return values.orderings(None),
        _ => {}
    }
    if may_be_off_by_one(field, values.lower.as_ref())
        && let Some(Value::Int(lower)) = &mut values.lower
    {
        *lower -= 1;
    }
    let transformed = literal.and_then(|literal| transform(field.transform, kind, literal));
    let may = values.orderings(transformed.as_ref());
    let is_ordered = !matches!(field.transform, Transform::Bucket(_));
    let unsure = may.equal || (!is_ordered && values.may_have_values);
    Orderings { less: may.less || unsure, greater: may.greater || unsure, ..may }
}

/// Iceberg before 0.11 put some times before 1970 into the next partition.
fn may_be_off_by_one(field: &PartitionField, value: Option<&Value>) -> bool {
    matches!(field.transform, Transform::Year | Transform::Month | Transform::Day | Transform::Hour)
        && matches!(value, Some(Value::Int(..=0)))
}

fn transform(transform: Transform, kind: &PrimitiveType, value: &Value) -> Option<Value> {
    if matches!(transform, Transform::Bucket(0) | Transform::Truncate(0)) {
        return None;
    }
    // `iceberg` puts the last second of a day before 1970 into the next day.
    if transform == Transform::Day && *value < Value::Int(0) {
        return None;
    }
    let input: ArrayRef =
        value.to_scalar(&arrow_type(&Type::Primitive(kind.clone())))?.to_array().ok()?;
    let output = create_transform_function(&transform).ok()?.transform(input).ok()?;
    Value::from_scalar(&ScalarValue::try_from_array(&output, 0).ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_second_of_a_day_before_1970_may_be_in_that_days_partition() {
        let field =
            PartitionField { field_id: 1000, source_id: Some(1), transform: Transform::Day };
        let (day, time) = (Value::Int(-10), Value::Int(-9 * 86_400_000_000 - 500_000));
        let may = through(
            &field,
            &PrimitiveType::Timestamp,
            ColumnBounds::constant(Some(&day)),
            Some(&time),
        );
        assert!(may.equal && may.greater);
    }
}
