//! Schemas, and rows to and from text.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, new_null_array};
use arrow::compute::{cast, prep_null_mask_filter};
use arrow::datatypes::{Field, SchemaRef};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::DFSchema;
use datafusion::execution::SessionState;
use datafusion::prelude::SessionContext;
use iceberg::spec::{NestedField, PrimitiveType, Schema};
use itertools::Itertools;

/// `id bigint, name string, country string, amount int`, as in the fixtures.
pub fn orders() -> Schema {
    use PrimitiveType::{Int, Long, String};
    primitive_schema([("id", Long), ("name", String), ("country", String), ("amount", Int)])
}

/// Optional columns, with field ids from 1.
pub fn primitive_schema<'a>(columns: impl IntoIterator<Item = (&'a str, PrimitiveType)>) -> Schema {
    let fields =
        (1..).zip(columns).map(|(id, (name, kind))| NestedField::optional(id, name, kind.into()));
    Schema::builder().with_fields(fields.map(Arc::new)).build().unwrap()
}

/// A line for each row, with a space between its values.
pub fn lines(batches: &[RecordBatch]) -> Vec<String> {
    let options = FormatOptions::new().with_null("NULL");
    let mut lines = Vec::new();
    for batch in batches {
        let columns = batch.columns().iter();
        let columns = columns.map(|c| ArrayFormatter::try_new(c, &options).unwrap()).collect_vec();
        lines.extend((0..batch.num_rows()).map(|i| columns.iter().map(|c| c.value(i)).join(" ")));
    }
    lines
}

/// Builds a batch of `schema` from the columns that `find` gives. The others are NULL.
pub(super) fn assemble(
    schema: &SchemaRef,
    rows: usize,
    find: impl Fn(&Field) -> Option<ArrayRef>,
) -> RecordBatch {
    let columns = schema.fields().iter().map(|field| match find(field) {
        Some(column) => cast(&column, field.data_type()).unwrap(),
        None => new_null_array(field.data_type(), rows),
    });
    RecordBatch::try_new(schema.clone(), columns.collect()).unwrap()
}

/// `batch` in `schema`, matching columns by name.
pub(super) fn conform(batch: &RecordBatch, schema: &SchemaRef) -> RecordBatch {
    assemble(schema, batch.num_rows(), |field| batch.column_by_name(field.name()).cloned())
}

/// The value of a SQL expression on each row.
pub(super) fn evaluate(sql: &str, batch: &RecordBatch) -> ArrayRef {
    static SESSION: LazyLock<SessionState> = LazyLock::new(|| SessionContext::new().state());
    let schema = DFSchema::try_from(batch.schema()).unwrap();
    let logical = SESSION.create_logical_expr(sql, &schema).unwrap();
    let physical = SESSION.create_physical_expr(logical, &schema).unwrap();
    physical.evaluate(batch).unwrap().into_array(batch.num_rows()).unwrap()
}

/// Whether a SQL predicate is true on each row; never NULL.
pub(super) fn matches(predicate: &str, batch: &RecordBatch) -> BooleanArray {
    let verdicts = evaluate(predicate, batch);
    let verdicts = verdicts.as_boolean();
    if verdicts.iter().any(|verdict| verdict.is_none()) {
        prep_null_mask_filter(verdicts)
    } else {
        verdicts.clone()
    }
}
