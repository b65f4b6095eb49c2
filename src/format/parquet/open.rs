//! Decides which rows of a Parquet file a scan reads, and as what types.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, TimeUnit};
use iceberg::spec::{NestedFieldRef, PrimitiveType, Type};
use itertools::Itertools;
use parquet::arrow::{
    FieldLevels, ProjectionMask, parquet_to_arrow_field_levels, parquet_to_arrow_schema,
};
use parquet::basic::{Encoding, Type as Physical};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::schema::types::SchemaDescriptor;
use roaring::RoaringBitmap;

use super::bloom;
use super::decode::decode;
use super::footer::ParquetFile;
use super::statistics::Pruner;
use crate::format::packed_text::packed_if;
use crate::format::row_set::RowSet;
use crate::format::scan::{Binding, OpenFile, Scan};
use crate::format::selection::{Selection, viewed_if};
use crate::format::stored::StoredField;
use crate::model::Result;
use crate::storage::Files;
use crate::table::ContentFile;

pub(in crate::format) async fn open(scan: &Scan, rows: RowSet) -> Result<OpenFile> {
    let (files, metrics) = (scan.files.clone(), &scan.files.metrics);
    let mut file = if scan.selection.fields.is_empty() {
        ParquetFile::open_to_count(files, &scan.file).await?
    } else {
        ParquetFile::open(files, &scan.file).await?
    };
    let all_groups = file.row_groups();
    let mut rows = rows.within(all_groups.last().map_or(0, |last| last.end));
    let schema = file
        .decode(|| parquet_to_arrow_schema(file.metadata.file_metadata().schema_descr(), None))?;
    let binding = scan.bind(schema.fields())?;

    let holding = |rows: &RoaringBitmap| {
        let groups = all_groups.iter().cloned().enumerate();
        groups.filter(|(_, group)| rows.range(group.clone()).next().is_some()).collect_vec()
    };
    let pruner = Pruner { test: &scan.selection.test, binding: &binding, schema: &schema };
    let is_tested = !binding.tested.is_empty();
    if is_tested {
        pruner.drop_row_groups(&file, &mut rows)?;
    }
    let groups = holding(&rows);
    let group_rows: u64 = groups.iter().map(|(_, group)| group.len() as u64).sum();
    let may_skip_pages = is_tested || rows.len() < group_rows;
    if may_skip_pages && !groups.is_empty() && !binding.leaves.is_empty() {
        file.load_page_index().await?;
    }
    if is_tested {
        let before = rows.len();
        for (at, group) in groups {
            pruner.drop_pages(&file, at, group, &mut rows)?;
        }
        metrics.page_rows_skipped.add((before - rows.len()) as usize);
        let groups = holding(&rows);
        bloom::drop_row_groups(&file, pruner.test, &binding, &groups, &mut rows).await?;
    }

    let groups = if binding.leaves.is_empty() { Vec::new() } else { holding(&rows) };
    metrics.row_groups_read.add(groups.len());
    metrics.row_groups_skipped.add(all_groups.len() - groups.len());
    if groups.is_empty() {
        metrics.bytes_skipped.add(file.page_bytes() as usize);
        return Ok(OpenFile { binding, rows, decoded: None });
    }
    let columns = columns(&file, &binding, &scan.selection)?;
    let decoded = decode(scan, Arc::new(file), &binding, columns, groups, rows.clone())?;
    Ok(OpenFile { binding, rows, decoded: Some(decoded) })
}

/// Brings the footer of `file` into the cache.
pub(in crate::format) async fn fetch_footer(
    files: Files,
    file: &ContentFile,
    with_page_index: bool,
) -> Result<()> {
    let mut file = ParquetFile::open(files, file).await?;
    if with_page_index { file.load_page_index().await } else { Ok(()) }
}

/// The bound leaves, with the types to decode them as.
fn columns(file: &ParquetFile, binding: &Binding, selection: &Selection) -> Result<FieldLevels> {
    let schema = file.metadata.file_metadata().schema_descr();
    let nanos = |id| wants_nanoseconds(&selection.fields, id);
    let viewed = selection.viewed_ids();
    let wanted = binding.stored.iter().map(|field| {
        let is_viewed = field.id.is_some_and(|id| viewed.contains(&id));
        let is_packed = field.id.is_some_and(|id| selection.packed.contains(&id))
            && has_small_dictionaries(file, field);
        packed_if(&viewed_if(&with_int96_units(field, schema, &nanos), is_viewed), is_packed)
    });
    let wanted: Fields = wanted.collect();
    let is_usual = wanted.iter().eq(binding.stored.iter().map(|stored| &stored.field));
    let leaves = ProjectionMask::leaves(schema, binding.leaves.iter().copied());
    file.decode(|| parquet_to_arrow_field_levels(schema, leaves, (!is_usual).then_some(&wanted)))
}

/// Whether the footer says so of all pages of `field`. If that is wrong, decoding is only slower.
fn has_small_dictionaries(file: &ParquetFile, field: &StoredField) -> bool {
    const MOST_STORED_BYTES: i64 = 16 << 10;
    let is_small = |chunk: &ColumnChunkMetaData| {
        let bytes = chunk.dictionary_page_offset().map(|start| chunk.data_page_offset() - start);
        bytes.is_some_and(|bytes| bytes <= MOST_STORED_BYTES)
            && chunk.page_encoding_stats_mask().is_some_and(|pages| {
                pages.is_only(Encoding::RLE_DICTIONARY) || pages.is_only(Encoding::PLAIN_DICTIONARY)
            })
    };
    let mut groups = file.metadata.row_groups().iter();
    groups.all(|group| group.columns().get(field.leaves.start).is_some_and(is_small))
}

/// `stored` with each INT96 leaf in microseconds, unless `nanos` has its id. As
/// nanoseconds, which is what the decoder gives by default, distant dates would overflow.
fn with_int96_units(
    stored: &StoredField,
    schema: &SchemaDescriptor,
    nanos: &impl Fn(i32) -> bool,
) -> FieldRef {
    let children: Fields =
        stored.children.iter().map(|child| with_int96_units(child, schema, nanos)).collect();
    let data_type = match stored.field.data_type() {
        DataType::Struct(_) => DataType::Struct(children),
        DataType::List(_) => DataType::List(children[0].clone()),
        DataType::Map(entry, sorted) => DataType::Map(
            Arc::new(Field::clone(entry).with_data_type(DataType::Struct(children))),
            *sorted,
        ),
        _ if schema.column(stored.leaves.start).physical_type() == Physical::INT96
            && !stored.id.is_some_and(nanos) =>
        {
            DataType::Timestamp(TimeUnit::Microsecond, None)
        }
        other => other.clone(),
    };
    Arc::new(Field::clone(&stored.field).with_data_type(data_type))
}

fn wants_nanoseconds(fields: &[NestedFieldRef], id: i32) -> bool {
    fields.iter().any(|field| match &*field.field_type {
        Type::Primitive(PrimitiveType::TimestampNs | PrimitiveType::TimestamptzNs) => {
            field.id == id
        }
        Type::Struct(record) => wants_nanoseconds(record.fields(), id),
        Type::List(list) => wants_nanoseconds(std::slice::from_ref(&list.element_field), id),
        Type::Map(map) => wants_nanoseconds(&[map.key_field.clone(), map.value_field.clone()], id),
        _ => false,
    })
}
