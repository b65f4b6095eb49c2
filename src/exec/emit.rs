//! Lays changed rows out as the feed's output, and applies the `WHERE` conjuncts to them.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, Int32Array, Int64Array, ListArray, RecordBatch, StringArray, StructArray,
    TimestampMicrosecondArray, new_null_array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, SchemaRef};
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use itertools::Itertools;

use super::compare::Changes;
use super::verdict::{Passed, Verdict};
use crate::format::Batches;
use crate::model::{
    ChangeType, Dialect, Error, Label, Metrics, Output, Pairing, Result, Shape, Side, Sides,
    batch_of,
};
use crate::request::{Commit, Query, column_names};
use crate::table::ContentFile;

pub(super) enum StepItem {
    Rows(RecordBatch),
    /// All of the step's deletes and old halves of updates have come.
    EndOfRemovals,
    EndOfStep,
}

/// A partition's output, step by step.
pub(super) type StepStream = BoxStream<'static, Result<StepItem>>;

/// Turns one step's changed rows into output.
#[derive(Clone)]
pub(super) struct Emitter {
    labeller: Arc<Labeller>,
    commit: Commit,
    metrics: Arc<Metrics>,
}

impl Emitter {
    pub fn new(labeller: &Arc<Labeller>, commit: Commit, metrics: &Arc<Metrics>) -> Self {
        Self { labeller: labeller.clone(), commit, metrics: metrics.clone() }
    }

    pub fn unpaired(&self, side: Side, rows: Batches) -> StepStream {
        self.emit(RowKind::Rows(ChangeType::of(side, false)), rows)
    }

    /// Empties the buffers of `changes` that go with `side`.
    pub async fn changes(&self, changes: &Changes, side: Side) -> StepStream {
        let mut all = vec![
            self.unpaired(side, changes.unpaired[side].drain().await),
            self.emit(
                RowKind::Rows(ChangeType::of(side, true)),
                changes.paired[side].drain().await,
            ),
        ];
        if let Some(joined) = changes.joined.as_ref().filter(|_| side == Side::Insert) {
            all.push(self.emit(RowKind::Updates, joined.drain().await));
        }
        stream::iter(all).flatten().boxed()
    }

    /// `rows` of the equality delete file `file`, as key-only deletes.
    pub fn keys(&self, file: Arc<ContentFile>, rows: Batches, is_unjudged: bool) -> StepStream {
        let Self { labeller, commit, metrics } = self.clone();
        let label = move |rows: Result<RecordBatch>| {
            let kind = RowKind::Keys(file.equality_ids().unwrap_or_default());
            labeller.label(&commit, kind, &rows?, is_unjudged, &metrics).map(StepItem::Rows)
        };
        rows.map(label).boxed()
    }

    fn emit(&self, kind: RowKind<'static>, rows: Batches) -> StepStream {
        let Self { labeller, commit, metrics } = self.clone();
        rows.map(move |rows| {
            labeller.label(&commit, kind, &rows?, false, &metrics).map(StepItem::Rows)
        })
        .boxed()
    }
}

/// What a batch of changed rows holds.
#[derive(Clone, Copy)]
enum RowKind<'a> {
    Rows(ChangeType),
    /// Update events: the old row's columns, then the new row's.
    Updates,
    /// Key-only deletes, with these fields alone.
    Keys(&'a [i32]),
}

impl RowKind<'_> {
    fn side(self) -> Side {
        match self {
            RowKind::Rows(change) if !change.is_removal() => Side::Insert,
            RowKind::Updates => Side::Insert,
            _ => Side::Delete,
        }
    }

    fn name(self, output: &Output) -> &'static str {
        let dialect = if output.shape == Shape::Events { Dialect::Spark } else { output.dialect };
        match self {
            RowKind::Rows(change) => change.name(dialect),
            RowKind::Updates => "update",
            RowKind::Keys(_) => ChangeType::Delete.name(dialect),
        }
    }
}

pub(super) struct Labeller {
    output: Output,
    /// The output columns that are selected or filtered on.
    needed: SchemaRef,
    /// For each of those, its label, or `None` for a table column.
    labels: Vec<Option<Label>>,
    projection: Vec<usize>,
    verdict: Verdict,
}

impl Labeller {
    pub fn new(query: &Query) -> Result<Self> {
        let (output, needed) = (&query.output, query.needed_columns());
        let labels = output.labels();
        let label =
            |at: &usize| at.checked_sub(output.table_columns().len()).map(|at| labels[at].1);
        Ok(Self {
            output: output.clone(),
            needed: query.schema_of(&needed)?,
            labels: needed.iter().map(label).collect(),
            projection: query
                .projection
                .iter()
                .map(|at| needed.partition_point(|other| other < at))
                .collect(),
            verdict: Verdict::new(query)?,
        })
    }

    /// `rows` as output. They have at least the needed table columns, but for key-only rows.
    /// `is_unjudged` says that the `filter` option could not judge them.
    fn label(
        &self,
        commit: &Commit,
        kind: RowKind,
        rows: &RecordBatch,
        is_unjudged: bool,
        metrics: &Metrics,
    ) -> Result<RecordBatch> {
        let of_table = self.needed.fields().iter().zip(&self.labels);
        let of_table = of_table.filter(|(_, label)| label.is_none()).map(|(field, _)| field);
        let labels =
            self.needed.fields().iter().zip(&self.labels).filter_map(|(field, label)| {
                Some(self.column(field, (*label)?, commit, kind, rows))
            });
        let columns = values(of_table, kind, rows).chain(labels);
        let batch = batch_of(&self.needed, columns.try_collect()?, rows.num_rows())?;
        let key = if let RowKind::Keys(key) = kind { Some(key) } else { None };
        let Passed { rows, unjudged } = self.verdict.on(batch, kind.side(), key)?;
        metrics.deletes_unjudged.add(if is_unjudged { rows.num_rows() } else { unjudged });
        Ok(rows.project(&self.projection)?)
    }

    fn column(
        &self,
        field: &Field,
        label: Label,
        commit: &Commit,
        kind: RowKind,
        rows: &RecordBatch,
    ) -> Result<ArrayRef> {
        let count = rows.num_rows();
        let width = rows.num_columns();
        let (half, fields) = match (label, kind, field.data_type()) {
            (Label::Before, RowKind::Updates, DataType::Struct(fields)) => (0..width / 2, fields),
            (Label::After, RowKind::Updates, DataType::Struct(fields)) => {
                (width / 2..width, fields)
            }
            (Label::Before, _, DataType::Struct(fields)) if kind.side() == Side::Delete => {
                (0..width, fields)
            }
            (Label::After, _, DataType::Struct(fields)) if kind.side() == Side::Insert => {
                (0..width, fields)
            }
            (Label::DeleteKey, RowKind::Keys(key), DataType::List(item)) => {
                let names = self
                    .output
                    .columns
                    .iter()
                    .filter(|column| key.contains(&column.id))
                    .map(|column| &column.name);
                let names = StringArray::from_iter_values(
                    std::iter::repeat_n(names, count).flatten().collect_vec(),
                );
                let offsets = OffsetBuffer::from_repeated_length(key.len(), count);
                return Ok(Arc::new(ListArray::try_new(
                    item.clone(),
                    offsets,
                    Arc::new(names),
                    None,
                )?));
            }
            _ => {
                return Ok(constant(label, kind.name(&self.output), commit, count)
                    .unwrap_or_else(|| new_null_array(field.data_type(), count)));
            }
        };
        let row = rows.project(&half.collect_vec())?;
        let children = values(fields.iter(), kind, &row).try_collect()?;
        Ok(Arc::new(StructArray::try_new_with_length(fields.clone(), children, None, count)?))
    }
}

/// The table columns `fields` of `rows`. Each is sought from the one before, since most keep their order.
fn values<'a>(
    fields: impl Iterator<Item = &'a FieldRef>,
    kind: RowKind,
    rows: &RecordBatch,
) -> impl Iterator<Item = Result<ArrayRef>> {
    let (given, mut next) = (rows.schema_ref().fields(), 0);
    fields.map(move |field| {
        let found = (next..given.len()).chain(0..next).find(|at| given[*at].name() == field.name());
        next = found.map_or(next, |at| at + 1);
        match (found.map(|at| rows.column(at)), kind) {
            (Some(column), _) if *field.data_type() == DataType::Utf8View => {
                Ok(cast(column, field.data_type())?)
            }
            (Some(column), _) => Ok(column.clone()),
            (None, RowKind::Keys(_)) => Ok(new_null_array(field.data_type(), rows.num_rows())),
            (None, _) => Err(Error::bug("an output column was not read")),
        }
    })
}

/// The column of a label that is the same for all rows of one kind in a step.
fn constant(label: Label, kind: &str, commit: &Commit, count: usize) -> Option<ArrayRef> {
    Some(match label {
        Label::ChangeType => Arc::new(StringArray::new_repeated(kind, count)),
        Label::Ordinal => Arc::new(Int32Array::from_value(commit.ordinal, count)),
        Label::SnapshotId => Arc::new(Int64Array::from_value(commit.snapshot_id, count)),
        Label::Version => Arc::new(Int64Array::from_value(commit.sequence_number, count)),
        Label::Timestamp => {
            let micros = commit.timestamp_ms.saturating_mul(1000);
            Arc::new(TimestampMicrosecondArray::from_value(micros, count).with_timezone("UTC"))
        }
        Label::DeleteKey | Label::Before | Label::After => return None,
    })
}

/// By step and side, whether the conjuncts that read only constant labels let any row through.
pub(super) fn wanted_sides(query: &Query, commits: &[Commit]) -> Result<Vec<Sides<bool>>> {
    let output = &query.output;
    let constants = output
        .labels()
        .into_iter()
        .filter(|(_, label)| !matches!(label, Label::DeleteKey | Label::Before | Label::After));
    let constants = constants.map(|(name, _)| name).collect_vec();
    let mut on_labels = Query { projection: vec![], ..query.clone() };
    on_labels.filters.conjuncts.retain(|conjunct| {
        column_names(&conjunct.expr).iter().all(|name| constants.contains(name))
    });
    if on_labels.filters.conjuncts.is_empty() {
        return Ok(vec![Sides::BOTH; commits.len()]);
    }
    let (labeller, metrics) = (Labeller::new(&on_labels)?, Metrics::default());
    let one_row = batch_of(&Arc::new(arrow::datatypes::Schema::empty()), vec![], 1)?;
    let wanted = |commit: &Commit| {
        let passes = |kind| {
            labeller.label(commit, kind, &one_row, false, &metrics).map(|rows| rows.num_rows() > 0)
        };
        let mut wanted = Sides::default();
        for side in Side::BOTH {
            let paired = if output.shape == Shape::Events {
                RowKind::Updates
            } else {
                RowKind::Rows(ChangeType::of(side, true))
            };
            wanted[side] = passes(RowKind::Rows(ChangeType::of(side, false)))?
                || (output.pairing != Pairing::None && passes(paired)?);
        }
        Ok(wanted)
    };
    commits.iter().map(wanted).collect()
}
