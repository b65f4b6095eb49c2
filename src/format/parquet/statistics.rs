//! Drops the row groups and pages of a Parquet file that cannot pass a test.
//!
//! Only the file's own statistics count, and those that are missing or unusable rule nothing out.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, UInt64Array};
use arrow::datatypes::{DataType, Schema};
use datafusion::common::ScalarValue;
use itertools::Itertools;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use roaring::RoaringBitmap;

use super::footer::ParquetFile;
use super::writers::has_ordered_bounds;
use crate::format::convert::promote;
use crate::format::scan::{Binding, Holds, Tested};
use crate::model::{ColumnBounds, PruningPredicate, Result, Value};

/// What is known of one column, for consecutive ranges of rows.
type Spans = Vec<(Range<u32>, ColumnBounds)>;

pub(super) struct Pruner<'a> {
    pub test: &'a PruningPredicate,
    pub binding: &'a Binding,
    pub schema: &'a Schema,
}

impl Pruner<'_> {
    pub fn drop_row_groups(&self, file: &ParquetFile, rows: &mut RoaringBitmap) -> Result<()> {
        let groups = file.row_groups();
        self.drop_spans(
            file,
            0..groups.last().map_or(0, |last| last.end),
            rows,
            |converter, _, to| {
                let metadata = file.metadata.row_groups();
                let summaries = summaries(
                    groups.clone(),
                    file.decode(|| converter.row_group_mins(metadata)).ok(),
                    file.decode(|| converter.row_group_maxes(metadata)).ok(),
                    file.decode(|| converter.row_group_null_counts(metadata)).ok(),
                    to,
                );
                Ok(summaries)
            },
        )
    }

    pub fn drop_pages(
        &self,
        file: &ParquetFile,
        group: usize,
        within: Range<u32>,
        rows: &mut RoaringBitmap,
    ) -> Result<()> {
        let Some((bounds, offsets)) =
            file.metadata.column_index().zip(file.metadata.offset_index())
        else {
            return Ok(());
        };
        self.drop_spans(file, within.clone(), rows, |converter, leaf, to| {
            let pages = file.pages(group, leaf, &within)?.unwrap_or_default();
            Ok(summaries(
                pages.into_iter().map(|page| page.rows).collect(),
                file.decode(|| converter.data_page_mins(bounds, offsets, [&group])).ok(),
                file.decode(|| converter.data_page_maxes(bounds, offsets, [&group])).ok(),
                file.decode(|| converter.data_page_null_counts(bounds, offsets, [&group])).ok(),
                to,
            ))
        })
    }

    /// Cuts `within` wherever some column's span ends, and tests each piece. `spans` gets a
    /// leaf column, and the type of its bounds if they can be trusted.
    fn drop_spans(
        &self,
        file: &ParquetFile,
        within: Range<u32>,
        rows: &mut RoaringBitmap,
        spans: impl Fn(&StatisticsConverter, usize, Option<&DataType>) -> Result<Spans>,
    ) -> Result<()> {
        let descriptor = file.metadata.file_metadata().schema_descr();
        let mut known: Vec<(i32, Spans)> = Vec::new();
        for Tested { field_id, holds } in &self.binding.tested {
            let spans = match holds {
                Holds::Constant(summary) => vec![(within.clone(), summary.clone())],
                Holds::Stored { at, data_type } => {
                    let column = &self.binding.stored[*at];
                    let leaf = column.leaves.start;
                    let converter =
                        StatisticsConverter::try_new(column.field.name(), self.schema, descriptor);
                    let Some(converter) =
                        converter.ok().filter(|c| c.parquet_column_index() == Some(leaf))
                    else {
                        continue;
                    };
                    let is_ordered =
                        has_ordered_bounds(&file.metadata, leaf, column.field.data_type());
                    let bounds = Some(data_type).filter(|_| is_ordered);
                    spans(&converter.with_missing_null_counts_as_zero(false), leaf, bounds)?
                }
            };
            known.push((*field_id, spans));
        }
        let ends = known.iter().flat_map(|(_, spans)| spans).map(|(rows, _)| rows.end);
        for (start, end) in ends.chain([within.start, within.end]).sorted().dedup().tuple_windows()
        {
            let summary = |field_id: i32| {
                let spans = known
                    .iter()
                    .find(|(id, _)| *id == field_id)
                    .map_or(&[][..], |(_, spans)| spans);
                let span = spans.get(spans.partition_point(|(rows, _)| rows.end <= start));
                span.map_or(ColumnBounds::UNKNOWN, |(_, summary)| summary.clone())
            };
            if !self.test.may_hold(&summary) {
                rows.remove_range(start..end);
            }
        }
        Ok(())
    }
}

fn summaries(
    rows: Vec<Range<u32>>,
    lower: Option<ArrayRef>,
    upper: Option<ArrayRef>,
    nulls: Option<UInt64Array>,
    bounds_type: Option<&DataType>,
) -> Spans {
    // Some writers leave a count of 0 in statistics that they never gathered.
    let gathered = lower.as_ref().filter(|bounds| bounds.len() == rows.len()).cloned();
    let is_gathered = |at| gathered.as_ref().is_some_and(|bounds| bounds.is_valid(at));
    let promoted = |bounds: Option<ArrayRef>| {
        promote(&bounds.filter(|b| b.len() == rows.len())?, bounds_type?).ok()
    };
    let (lower, upper, nulls) =
        (promoted(lower), promoted(upper), nulls.filter(|n| n.len() == rows.len()));
    // Bounds leave NaN out, which is above every number, and a footer does not count it.
    let upper = upper.filter(|bounds| !bounds.data_type().is_floating());
    let span = |(at, rows): (usize, &Range<u32>)| {
        let bound = |bounds: &Option<ArrayRef>| {
            Value::from_scalar(&ScalarValue::try_from_array(bounds.as_ref()?, at).ok()?)
        };
        let nulls = nulls.as_ref().filter(|nulls| nulls.is_valid(at)).map(|nulls| nulls.value(at));
        let nulls = nulls.filter(|nulls| *nulls > 0 || is_gathered(at));
        (rows.clone(), ColumnBounds::new(bound(&lower), bound(&upper), nulls, rows.len() as u64))
    };
    rows.iter().enumerate().map(span).collect()
}
