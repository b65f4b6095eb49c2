//! What manifests and manifest lists tell about the values in data files.
//!
//! Writers agree on the order of integers, dates and times, and on most transforms. Other bounds
//! and partition values count only where Iceberg Java wrote them.

use std::collections::HashMap;

use arrow::array::ArrayRef;
use datafusion::common::ScalarValue;
use iceberg::spec::{NestedFieldRef, PrimitiveType, Transform, Type};
use iceberg::transform::create_transform_function;

use crate::model::{ColumnBounds, Evidence, Orderings, Value, arrow_type, ordered_type};
use crate::table::PartitionField;
use crate::table::{ContentFile, Layouts, LoadedTable, ManifestFile, Partition, Snapshot};

/// The length to which writers cut a bound by default.
const USUAL_BOUND_BYTES: usize = 16;

/// Which of a manifest's claims about a file may rule it out.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Trust {
    /// Its bounds are left to its own footer: a wrong one would lose a delete.
    Partition,
    PartitionAndBounds,
}

/// Reads statistics and partition values as knowledge about top-level columns.
pub(super) struct ManifestEvidence<'a> {
    table: &'a LoadedTable,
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
        let kind =
            self.table.kinds.get(&field_id).filter(|_| self.trust == Trust::PartitionAndBounds);
        let Some(kind) = kind else { return ColumnBounds::UNKNOWN };
        // An imported file's bounds are those of its footer, whoever wrote that.
        let may_be_imported = self.table.layouts.name_mapping.is_some();
        match kind {
            // Spark records the bounds of an imported file's milliseconds as microseconds.
            T::Timestamp | T::Timestamptz | T::TimestampNs | T::TimestamptzNs
                if may_be_imported =>
            {
                ColumnBounds::UNKNOWN
            }
            _ => {
                let is_by_java = self.file.is_by_iceberg_java && !may_be_imported;
                as_far_as_trusted(self.file.summary(field_id, kind), kind, is_by_java)
            }
        }
    }

    fn beyond_bounds(&self, field_id: i32, literal: Option<&Value>) -> Orderings {
        let Some(kind) = self.table.kinds.get(&field_id) else { return Orderings::ANY };
        let partition = self.table.layouts.partition(self.file);
        let of_field = partition.filter(|(field, _)| field.source_id == Some(field_id));
        of_field.fold(Orderings::ANY, |known, (field, value)| {
            let values = ColumnBounds::constant(value);
            known & through(field, kind, values, literal, self.file.is_by_iceberg_java)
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
        let commit = self.manifest.added_by.and_then(|id| self.table.table.snapshot(id));
        let is_by_java = commit.is_some_and(Snapshot::is_by_iceberg_java);
        of_field.fold(Orderings::ANY, |known, (_, field, kind, values)| {
            let values = as_far_as_trusted(values, stored_type(field, kind), is_by_java);
            // Java may have merged the entries of other writers into its manifest.
            known & through(field, kind, values, literal, false)
        })
    }
}

impl<'a> ManifestEvidence<'a> {
    pub fn new(table: &'a LoadedTable, layouts: &'a Layouts, columns: &[NestedFieldRef]) -> Self {
        let kinds =
            columns.iter().filter_map(|field| Some((field.id, ordered_type(field)?.clone())));
        Self { table, layouts, kinds: kinds.collect() }
    }

    pub fn of_file(&'a self, file: &'a ContentFile, trust: Trust) -> impl Evidence + 'a {
        OfFile { table: self, file, trust }
    }

    pub fn of_manifest(&'a self, manifest: &'a ManifestFile) -> impl Evidence + 'a {
        OfManifest { table: self, manifest }
    }

    /// Whether `manifest` seems to have files in `partition`. It takes any summary at its word.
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
            if let (Transform::Void | Transform::Unknown, _)
            | (_, PrimitiveType::Float | PrimitiveType::Double) = (field.transform, kind)
            {
                return None;
            }
            let stored_kind = stored_type(field, kind);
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

fn stored_type<'a>(field: &PartitionField, source: &'a PrimitiveType) -> &'a PrimitiveType {
    match field.transform {
        Transform::Identity | Transform::Truncate(_) => source,
        _ => &PrimitiveType::Int,
    }
}

/// `recorded`, less the bounds that its writer may have got wrong.
fn as_far_as_trusted(
    recorded: ColumnBounds,
    kind: &PrimitiveType,
    is_by_java: bool,
) -> ColumnBounds {
    use PrimitiveType as T;
    match kind {
        T::Boolean | T::Int | T::Long | T::Date | T::Time => recorded,
        T::Timestamp | T::Timestamptz | T::TimestampNs | T::TimestamptzNs => recorded,
        // Another writer may have cut it since, without rounding up.
        T::String | T::Binary | T::Fixed(_) if is_by_java => ColumnBounds {
            upper: recorded.upper.as_ref().and_then(|upper| match upper {
                Value::Bytes(bytes) if bytes.len() == USUAL_BOUND_BYTES => above_prefix(bytes),
                _ => Some(upper.clone()),
            }),
            ..recorded
        },
        _ if is_by_java => recorded,
        _ => ColumnBounds { lower: None, upper: None, ..recorded },
    }
}

/// A value above all that start with `prefix`.
fn above_prefix(prefix: &[u8]) -> Option<Value> {
    let last = prefix.iter().rposition(|byte| *byte < u8::MAX)?;
    Some(Value::Bytes([&prefix[..last], &[prefix[last] + 1]].concat().into()))
}

/// Whether every writer puts equal values of `kind` in one partition.
pub(super) fn is_computed_alike(transform: Transform, kind: &PrimitiveType) -> bool {
    use PrimitiveType as T;
    match transform {
        Transform::Bucket(_) => {
            matches!(kind, T::Int | T::Long | T::Date | T::Timestamp | T::Timestamptz | T::String)
        }
        Transform::Truncate(_) => matches!(kind, T::Int | T::Long),
        _ => true,
    }
}

/// What a partition field's `values` allow for its source column, which is of `kind`.
fn through(
    field: &PartitionField,
    kind: &PrimitiveType,
    mut values: ColumnBounds,
    literal: Option<&Value>,
    is_by_java: bool,
) -> Orderings {
    use PrimitiveType as T;
    match (field.transform, kind) {
        (Transform::Void | Transform::Unknown, _) | (_, T::Float | T::Double) => {
            return Orderings::ANY;
        }
        (Transform::Identity, _) => return values.orderings(literal),
        // Truncating the smallest integers wraps around.
        (Transform::Truncate(_), T::Int | T::Long) => return values.orderings(None),
        // Some writers cut text by bytes. Still, a value starts with the ASCII that its cut does.
        (Transform::Truncate(_), T::String | T::Binary) if !is_by_java => {
            let ascii = |bound: Option<Value>| match bound? {
                Value::Bytes(bytes) => {
                    Some(bytes.iter().copied().take_while(u8::is_ascii).collect::<Vec<_>>())
                }
                _ => None,
            };
            let lower = ascii(values.lower.take()).map(|start| Value::Bytes(start.into()));
            // In a range of cuts, a shorter one than the highest may stand for higher values.
            let upper = ascii(values.upper.take());
            let shared = |upper: &[u8]| match &lower {
                Some(Value::Bytes(lower)) if upper.starts_with(lower) => lower.len(),
                Some(Value::Bytes(lower)) => {
                    upper.iter().zip(lower).take_while(|(a, b)| a == b).count() + 1
                }
                _ => 1,
            };
            let upper = upper.and_then(|upper| above_prefix(upper.get(..shared(&upper))?));
            return ColumnBounds { lower, upper, ..values }.orderings(literal);
        }
        // Early releases of Iceberg Java hashed some characters wrongly too.
        (Transform::Bucket(_), T::String)
            if !is_by_java && matches!(literal, Some(Value::Bytes(text)) if !text.is_ascii()) =>
        {
            return values.orderings(None);
        }
        (transform, _) if !is_by_java && !is_computed_alike(transform, kind) => {
            return values.orderings(None);
        }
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
            true,
        );
        assert!(may.equal && may.greater);
    }
}
