//! The change of a `LIMIT`. With stored state it keeps its input's first rows, and more than it shows,
//! so that it reads the input again only once too many of them have left.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, new_null_array};
use arrow::compute::{concat_batches, filter_record_batch, kernels::cmp::gt_eq};
use arrow::datatypes::{DataType, Field, Fields, Int64Type, Schema, SchemaRef};
use datafusion::logical_expr::{LogicalPlan, ident, lit};
use futures::TryStreamExt;

use super::derivation::{Change, Derivation, count};
use super::rows::applied;
use super::stages::{Held, union};
use super::state::{StateChange, decode, keys_in};
use crate::model::{Result, Side, Sides, batch_of};
use crate::view::node::{Node, Top, kept, project};

/// In the state, a row's number. One more row, numbered -1, says that the input has no others.
const PLACE: &str = "place";

/// The first rows of an input.
struct First {
    rows: Held,
    are_all: bool,
}

impl Derivation<'_> {
    pub async fn top_change(&self, node: &Node, top: &Top, change: Sides<Held>) -> Result<Change> {
        if count(&change) == 0 {
            return Change::none(node);
        }
        let input = &node.inputs[0];
        let Some((stored, room)) = self.stored.as_ref().zip(node.rows_to_keep()) else {
            // The first rows on either side are among the changed ones and the first unchanged ones.
            let fetch = top.reach().map(|reach| reach.saturating_add(change.inserts.count()));
            let new = first_of(top, fetch, self.rows(input, Side::Insert, &[]).await?)?;
            let unchanged = self.stages.subtract(new, &change.inserts).await?.plan;
            let on =
                |side| applied(node, vec![union([unchanged.clone(), change[side].plan.clone()])?]);
            return Sides::try_from_fn(on).map(Change::Planned);
        };
        let values = stored.lock().await.read(node.id, None).await?;
        let state = decode(&values, &numbered(node), self.stages).await?;
        let old = self.first_in(node, &state).await?;
        let known = self.known_first(node, top, &old, &change).await?;
        let new = match known.are_all || Some(known.rows.count()) >= top.reach() {
            true => self.cut_to(node, top, room, known.rows.plan, known.are_all).await?,
            false => {
                self.cut_to(node, top, room, self.rows(input, Side::Insert, &[]).await?, true)
                    .await?
            }
        };
        self.store_first(node, &new, keys_in([&state], 1).await?).await?;
        let rows = Sides { deletes: old.rows.plan, inserts: new.rows.plan };
        Sides::try_from_fn(|side| applied(node, vec![rows[side].clone()])).map(Change::Planned)
    }

    /// Makes its state anew.
    pub async fn rebuild_top(&self, node: &Node, top: &Top, room: usize) -> Result<()> {
        let rows = self.rows(&node.inputs[0], Side::Insert, &[]).await?;
        self.store_first(node, &self.cut_to(node, top, room, rows, true).await?, vec![]).await
    }

    /// As many of the new first rows as follow from the `old` ones and the `change`.
    async fn known_first(
        &self,
        node: &Node,
        top: &Top,
        old: &First,
        change: &Sides<Held>,
    ) -> Result<First> {
        let mut rows = union([old.rows.plan.clone(), change.inserts.plan.clone()])?;
        if !old.are_all {
            // Rows that were not kept may come before an insert that follows the last old row.
            let marked = |rows: &Held, mark: i64| {
                project(
                    rows.plan.clone(),
                    [(PLACE.to_owned(), lit(mark))].into_iter().chain(node.names().map(kept)),
                )
            };
            let both = union([marked(&old.rows, 0)?, marked(&change.inserts, -1)?])?;
            let order = top.order.iter().cloned().chain([ident(PLACE).sort(true, false)]).collect();
            let sorted = Top { order, skip: 0, fetch: Some(4 * old.rows.count()) }.over(both)?;
            let sorted = whole(&self.stages.hold(sorted, &numbered(node)).await?).await?;
            let marks = sorted.column(0).as_primitive::<Int64Type>().values();
            let known = marks.iter().rposition(|mark| *mark == 0).map_or(0, |last| last + 1);
            rows = self.unnumbered(node, &sorted.slice(0, known)).await?.plan;
        }
        Ok(First { rows: self.stages.subtract(rows, &change.deletes).await?, are_all: old.are_all })
    }

    async fn cut_to(
        &self,
        node: &Node,
        top: &Top,
        room: usize,
        rows: LogicalPlan,
        are_all: bool,
    ) -> Result<First> {
        let rows = self.stages.hold(first_of(top, Some(room), rows)?, &node.schema).await?;
        Ok(First { are_all: are_all && rows.count() < room, rows })
    }

    async fn first_in(&self, node: &Node, state: &Held) -> Result<First> {
        let state = whole(state).await?;
        let rows =
            filter_record_batch(&state, &gt_eq(state.column(0), &Int64Array::new_scalar(0))?)?;
        Ok(First {
            are_all: rows.num_rows() < state.num_rows(),
            rows: self.unnumbered(node, &rows).await?,
        })
    }

    async fn unnumbered(&self, node: &Node, rows: &RecordBatch) -> Result<Held> {
        let buffer = self.stages.differ.buffer();
        buffer.push(batch_of(&node.schema, rows.columns()[1..].to_vec(), rows.num_rows())?).await?;
        Held::new(buffer, &node.schema).await
    }

    async fn store_first(&self, node: &Node, first: &First, touched: Vec<Vec<u8>>) -> Result<()> {
        let (schema, buffer) = (numbered(node), self.stages.differ.buffer());
        let push = async |places: std::ops::Range<i64>, columns: Vec<ArrayRef>| {
            let places: ArrayRef = Arc::new(Int64Array::from_iter_values(places));
            buffer
                .push(RecordBatch::try_new(schema.clone(), [vec![places], columns].concat())?)
                .await
        };
        push(0..first.rows.count() as i64, whole(&first.rows).await?.columns().to_vec()).await?;
        if first.are_all {
            push(
                -1..0,
                node.schema
                    .fields()
                    .iter()
                    .map(|field| new_null_array(field.data_type(), 1))
                    .collect(),
            )
            .await?;
        }
        let rows = Held::new(buffer, &schema).await?;
        self.state_changes.lock().push(StateChange { part: node.id, key_width: 1, rows, touched });
        Ok(())
    }
}

fn first_of(top: &Top, fetch: Option<usize>, rows: LogicalPlan) -> Result<LogicalPlan> {
    Top { order: top.order.clone(), skip: 0, fetch }.over(rows)
}

fn numbered(node: &Node) -> SchemaRef {
    let place = Arc::new(Field::new(PLACE, DataType::Int64, true));
    Arc::new(Schema::new(
        [place].into_iter().chain(node.schema.fields().iter().cloned()).collect::<Fields>(),
    ))
}

async fn whole(held: &Held) -> Result<RecordBatch> {
    let batches: Vec<_> = held.rows.read().await.try_collect().await?;
    Ok(concat_batches(&held.schema, &batches)?)
}
