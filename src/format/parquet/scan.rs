//! Streams chosen rows and columns of one Parquet file.
//!
//! A scan gives every chosen row that its test does not rule out, in file order, or it fails.

use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use async_stream::try_stream;
use datafusion::common::ScalarValue;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use iceberg::spec::{MappedField, NameMapping, NestedFieldRef, PrimitiveType, Transform, Type};
use itertools::Itertools;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
    ParquetRecordBatchReaderBuilder, RowSelection, RowSelectionPolicy,
};
use roaring::RoaringBitmap;

use super::footer::ParquetFile;
use super::pages::PageFeed;
use super::statistics::{Holds, Pruner, Tested};
use crate::format::columns::{FileField, Matcher, Source, field_id};
use crate::format::{RowSet, positions};
use crate::model::{
    ColumnBounds, Error, PruningPredicate, Result, Value, arrow_schema, arrow_type, batch_of,
};
use crate::storage::Files;
use crate::table::{Content, ContentFile, Layouts};

/// How many bytes of pages are fetched at once. Remote stores want few, large requests.
const LOCAL_WINDOW: u64 = 2 << 20;
const REMOTE_WINDOW: u64 = 16 << 20;
/// Rows are wide at times; batches of more than about this many bytes are made shorter.
const BATCH_BYTES: u64 = 8 << 20;

pub(crate) type Batches = BoxStream<'static, Result<RecordBatch>>;

/// The columns to read, and a test whose failing rows may be left out.
#[derive(Clone, Debug)]
pub(crate) struct Selection {
    pub fields: Vec<NestedFieldRef>,
    pub schema: SchemaRef,
    test: PruningPredicate,
    /// Those of `fields` that `test` reads.
    tested: Vec<NestedFieldRef>,
}

impl Selection {
    pub fn new(fields: Vec<NestedFieldRef>) -> Self {
        Self {
            schema: arrow_schema(&fields),
            fields,
            test: PruningPredicate::ALWAYS,
            tested: vec![],
        }
    }

    /// Gives the string columns that `is_chosen` picks as views into their pages, which saves a copy.
    pub fn with_views(mut self, is_chosen: impl Fn(&str) -> bool) -> Self {
        let fields =
            self.schema.fields().iter().map(|field| viewed_if(field, is_chosen(field.name())));
        self.schema = Arc::new(Schema::new(fields.collect::<Fields>()));
        self
    }

    fn wants_view(&self, field_id: i32) -> bool {
        let mut fields = self.fields.iter().zip(self.schema.fields());
        fields
            .any(|(field, arrow)| field.id == field_id && *arrow.data_type() == DataType::Utf8View)
    }

    pub fn with_test(mut self, test: PruningPredicate) -> Self {
        let ids = test.field_ids();
        let tested = self
            .fields
            .iter()
            .filter(|field| ids.contains(&field.id) && field.field_type.is_primitive());
        self.tested = tested.cloned().collect();
        Self { test, ..self }
    }
}

/// Reads a table's data and delete files within one query's memory.
#[derive(Clone)]
pub(crate) struct FileReader {
    pub files: Files,
    pub layouts: Arc<Layouts>,
    pub batch_size: usize,
    pub max_window_bytes: u64,
    /// Each scan reserves its pages under this reservation's consumer.
    pub memory: Arc<MemoryReservation>,
}

/// A scan that is ready to decode.
struct Opened {
    file: Arc<ParquetFile>,
    sources: Vec<Source>,
    rows: RoaringBitmap,
    batch_size: usize,
    /// `None` when every wanted column is a constant.
    decoder: Option<(ParquetRecordBatchReader, PageFeed)>,
}

impl FileReader {
    /// The rows of `file` at the positions `rows`.
    pub fn scan(&self, file: Arc<ContentFile>, rows: RowSet, selection: Arc<Selection>) -> Batches {
        let (files, location) = (self.files.clone(), file.path.clone());
        // The decoder panics on some corrupt input.
        let batches = AssertUnwindSafe(self.clone().batches(file, rows, selection)).catch_unwind();
        let recover = move |batch: std::thread::Result<_>| {
            batch.unwrap_or_else(|_| Err(files.corrupt(&location, "it is not valid Parquet")))
        };
        batches.map(recover).boxed()
    }

    fn batches(
        self,
        file: Arc<ContentFile>,
        rows: RowSet,
        selection: Arc<Selection>,
    ) -> impl Stream<Item = Result<RecordBatch>> {
        try_stream! {
            file.check_readable()?;
            if file.format != crate::table::FileFormat::Parquet {
                Err(file.unsupported(&format!("in the {} format", file.format.name())))?;
            }
            let rows = rows.within(file.record_count.try_into().unwrap_or(u32::MAX));
            let batch = |columns, rows| batch_of(&selection.schema, columns, rows);
            if selection.fields.is_empty() || rows.is_empty() {
                self.files.metrics.files_skipped.add(1);
                self.files.metrics.bytes_skipped.add(file.size as usize);
                for start in (0..rows.len() as usize).step_by(self.batch_size) {
                    yield batch(vec![], self.batch_size.min(rows.len() as usize - start))?;
                }
                return;
            }
            let Opened { file, sources, rows, batch_size, mut decoder } = self.open(&file, rows, &selection).await?;
            let needs_positions = sources.iter().any(Source::needs_positions);
            let (mut left, mut previous) = (rows.len() as usize, 0);
            let mut upcoming = rows.into_iter();
            while left > 0 {
                let count = batch_size.min(left);
                left -= count;
                let mut positions = Vec::new();
                let last = if needs_positions {
                    positions.extend(upcoming.by_ref().take(count).map(i64::from));
                    positions.last().map(|last| *last as u32)
                } else {
                    upcoming.nth(count - 1)
                };
                let last = last.unwrap_or(u32::MAX);
                let mut decoded = Vec::new();
                if let Some((decoder, pages)) = &mut decoder {
                    pages.cover(previous, last).await?;
                    let next = decoder.next().transpose().map_err(|error| file.corrupt(error))?;
                    let next = next.filter(|next| next.num_rows() == count);
                    decoded = next.ok_or_else(|| file.corrupt("it holds fewer rows than its footer says"))?.into_parts().1;
                }
                previous = last;
                let columns = sources.iter().zip(selection.schema.fields());
                let columns = columns.map(|(source, field)| source.build(&decoded, count, &positions, field.data_type()));
                yield batch(columns.try_collect().map_err(|error| file.corrupt(error))?, count)?;
                if left > 0 {
                    // Lets fetches start, and a dropped query stop.
                    tokio::task::yield_now().await;
                }
            }
        }
    }

    #[tracing::instrument(level = "debug", name = "open_file", skip_all, fields(path = entry.path, rows = rows.len()))]
    async fn open(
        &self,
        entry: &ContentFile,
        mut rows: RoaringBitmap,
        selection: &Selection,
    ) -> Result<Opened> {
        let metrics = &self.files.metrics;
        metrics.files_read.add(1);
        let mut file = ParquetFile::open(self.files.clone(), entry).await?;
        let options = || ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let plain = ArrowReaderMetadata::try_new(file.metadata.clone(), options())
            .map_err(|e| file.corrupt(e))?;
        let mapping = self.name_mapping(entry, plain.schema())?;
        let stored = FileField::index(plain.schema().fields(), mapping.as_deref());
        let mut matcher = self.matcher(entry, mapping.is_some());
        let sources = matcher.sources(&selection.fields, &stored).map_err(|error| {
            Error::unsupported(format!(
                "{} does not fit the table's schema ({error}); rewrite it",
                entry.path
            ))
        })?;
        let leaves = matcher.leaves.iter().copied().sorted().collect_vec();

        let tested =
            selection.tested.iter().filter_map(|field| tested(field, entry, &matcher, &stored));
        let pruner =
            Pruner { test: &selection.test, columns: tested.collect(), schema: plain.schema() };
        let is_tested = !pruner.columns.is_empty();
        if is_tested {
            pruner.drop_row_groups(&file, &mut rows)?;
        }
        let holding = |rows: &RoaringBitmap| {
            let groups = file.row_groups().into_iter().enumerate();
            groups.filter(|(_, group)| rows.range(group.clone()).next().is_some()).collect_vec()
        };
        let mut groups = holding(&rows);
        let chunks = || {
            groups
                .iter()
                .cartesian_product(&leaves)
                .map(|((group, _), leaf)| file.metadata.row_group(*group).column(*leaf))
        };
        let stored_bytes: i64 = chunks().map(|chunk| chunk.compressed_size()).sum();
        let decoded_bytes: i64 = chunks().map(|chunk| chunk.uncompressed_size()).sum();
        let group_rows: u64 = groups.iter().map(|(_, group)| group.len() as u64).sum();
        let usual_window =
            if self.files.is_local(&entry.path) { LOCAL_WINDOW } else { REMOTE_WINDOW };
        let window = usual_window.min(self.max_window_bytes);
        if group_rows > 0
            && (is_tested || rows.len() < group_rows || stored_bytes.unsigned_abs() > window)
        {
            file.load_page_index().await?;
        }
        if is_tested {
            let before = rows.len();
            groups.iter().try_for_each(|(at, group)| {
                pruner.drop_pages(&file, *at, group.clone(), &mut rows)
            })?;
            metrics.page_rows_skipped.add((before - rows.len()) as usize);
            groups.retain(|(_, group)| rows.range(group.clone()).next().is_some());
        }
        metrics.row_groups_read.add(groups.len());
        metrics.row_groups_skipped.add(file.metadata.num_row_groups() - groups.len());

        let file = Arc::new(file);
        let row_bytes = (decoded_bytes.unsigned_abs() / group_rows.max(1)).max(1);
        let batch_size = self.batch_size.min((BATCH_BYTES / row_bytes).max(1) as usize);
        let pages =
            PageFeed::new(file.clone(), &groups, &leaves, &rows, window, self.memory.new_empty())?;
        if leaves.is_empty() || rows.is_empty() {
            return Ok(Opened { file, sources, rows, batch_size, decoder: None });
        }
        let descriptor = file.metadata.file_metadata().schema_descr();
        let nanos = |id| wants_nanoseconds(&selection.fields, id);
        let fields = stored.iter().map(|field| {
            let is_viewed = field.id.is_some_and(|id| selection.wants_view(id));
            viewed_if(&field.with_int96_units(descriptor, &nanos), is_viewed)
        });
        let fields: Fields = fields.collect();
        let options = match fields == *plain.schema().fields() {
            true => options(),
            false => options().with_schema(Arc::new(Schema::new(fields))),
        };
        let metadata = ArrowReaderMetadata::try_new(file.metadata.clone(), options)
            .map_err(|e| file.corrupt(e))?;
        let mut builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(pages.resident.clone(), metadata)
                .with_projection(ProjectionMask::leaves(descriptor, leaves))
                .with_row_groups(groups.iter().map(|(at, _)| *at).collect())
                .with_batch_size(batch_size);
        if let Some(chosen) = row_selection(&rows, &groups) {
            builder = builder.with_row_selection(chosen);
            // A mask decodes all rows between the chosen ones at once, so it suits dense choices only.
            if pages.skips_pages || rows.len() < group_rows / 4 {
                builder = builder.with_row_selection_policy(RowSelectionPolicy::Selectors);
            }
        }
        let decoder = builder.build().map_err(|error| file.corrupt(error))?;
        Ok(Opened { file, sources, rows, batch_size, decoder: Some((decoder, pages)) })
    }

    /// The ids for a file's columns by name, if it has none of its own.
    fn name_mapping(
        &self,
        file: &ContentFile,
        schema: &Schema,
    ) -> Result<Option<Vec<MappedField>>> {
        if schema.fields().iter().any(|field| field_id(field).is_some()) {
            return Ok(None);
        }
        if file.content == Content::PositionDeletes {
            let named = |field: &NestedFieldRef| {
                MappedField::new(Some(field.id), vec![field.name.clone()], vec![])
            };
            return Ok(Some(positions::fields().iter().map(named).collect()));
        }
        let mapping =
            self.layouts.name_mapping.as_deref().and_then(|json| serde_json::from_str(json).ok());
        let mapping: NameMapping = mapping.ok_or_else(|| {
            Error::unsupported(format!(
                "{} has no field ids; set a valid `schema.name-mapping.default` on the table",
                file.path
            ))
        })?;
        Ok(Some(mapping.fields().to_vec()))
    }

    fn matcher<'a>(&'a self, file: &'a ContentFile, is_mapped: bool) -> Matcher<'a> {
        let is_data = file.content == Content::Data;
        let identities = self
            .layouts
            .partition(file)
            .filter(|(field, _)| is_data && field.transform == Transform::Identity);
        Matcher {
            constants: identities
                .filter_map(|(field, value)| Some((field.source_id?, value)))
                .collect(),
            first_row_id: file.first_row_id,
            is_mapped,
            needs_all: !is_data,
            leaves: Vec::new(),
        }
    }
}

fn tested<'a>(
    field: &NestedFieldRef,
    file: &ContentFile,
    matcher: &Matcher,
    stored: &'a [FileField],
) -> Option<Tested<'a>> {
    let holds = match matcher.find(stored, field.id) {
        Some(at) => Holds::Stored {
            column: &stored[at],
            data_type: arrow_type(&field.field_type),
            is_bounded: !field.field_type.is_floating_type() || file.has_no_nan(field.id),
        },
        None => {
            let value = ScalarValue::try_from_array(&matcher.missing(field).ok()?, 0).ok()?;
            let value = if value.is_null() { None } else { Some(Value::from_scalar(&value)?) };
            Holds::Constant(ColumnBounds::constant(value.as_ref()))
        }
    };
    Some(Tested { field_id: field.id, holds })
}

/// `rows` as the decoder counts them, through `groups` alone. `None` if they are all of those.
fn row_selection(rows: &RoaringBitmap, groups: &[(usize, Range<u32>)]) -> Option<RowSelection> {
    let total: usize = groups.iter().map(|(_, group)| group.len()).sum();
    if rows.len() == total as u64 {
        return None;
    }
    let (mut ranges, mut offset) = (Vec::new(), 0);
    for (_, group) in groups {
        let mut within = rows.range(group.clone());
        let relative = |row: u32| offset + (row - group.start) as usize;
        while let Some(run) = within.next_range() {
            ranges.push(relative(*run.start())..relative(*run.end()) + 1);
        }
        offset += group.len();
    }
    Some(RowSelection::from_consecutive_ranges(ranges.into_iter(), total))
}

fn viewed_if(field: &FieldRef, is_viewed: bool) -> FieldRef {
    match is_viewed && *field.data_type() == DataType::Utf8 {
        true => Arc::new(Field::clone(field).with_data_type(DataType::Utf8View)),
        false => field.clone(),
    }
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
