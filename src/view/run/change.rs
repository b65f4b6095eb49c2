//! Each operator's change, from those of its inputs.
//!
//! The *unchanged* rows of an input are its new ones less its inserts. With its deletes they are its
//! old rows, so one read at the changed keys gives both, and the operator runs on each.

use std::sync::Arc;

use arrow::array::{AsArray, Scalar, StringArray};
use arrow::compute::kernels::cmp::eq;
use arrow::compute::{filter_record_batch, not};
use arrow::datatypes::{DataType, Field, Fields, Schema};
use datafusion::common::JoinType;
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{LogicalPlan, ident};
use futures::TryStreamExt;
use futures::future::{BoxFuture, try_join, try_join_all};

use super::derivation::{Change, Derivation, both, count};
use super::lookup::{Lookup, lookups_of};
use super::rows::{applied, matches_in};
use super::stages::{Held, is_empty, no_rows, union};
use crate::model::{ChangeType, Dialect, Result, Side, Sides, batch_of};
use crate::view::deep::deep_future;
use crate::view::node::{Join, Name, Node, Op, Scan, filter, kept, project};

impl Derivation<'_> {
    /// With `read_by`, an operator above will want all new rows that agree with a changed one in those columns.
    pub fn change<'s>(
        &'s self,
        node: &'s Node,
        read_by: Option<Vec<Name>>,
    ) -> BoxFuture<'s, Result<Change>> {
        deep_future(async move {
            let has_moved = node.scans().any(|scan| self.scans.contains_key(&scan.at));
            if node.scans().next().is_none() {
                return Change::none(node);
            }
            match &node.op {
                Op::Scan(scan) => {
                    let known = self.scan_changes.lock().entry(node.id).or_default().clone();
                    known.get_or_try_init(|| self.scan_change(node, scan)).await.cloned()
                }
                Op::Recursive { .. } if has_moved => self.both_sides(node).await,
                Op::Recursive { .. } | Op::Constant(_) => Change::none(node),
                Op::Project(_) | Op::Filter(_) | Op::Union | Op::Unnest(..) => {
                    let read_by = read_by.map(|columns| sources_of(columns, node));
                    let inputs = try_join_all(
                        node.inputs.iter().map(|input| self.change(input, read_by.clone())),
                    );
                    let inputs: Vec<_> = inputs.await?.into_iter().map(Change::plans).collect();
                    let on = |side| {
                        applied(node, inputs.iter().map(|input| input[side].clone()).collect())
                    };
                    Sides::try_from_fn(on).map(Change::Planned)
                }
                Op::Join(join) => self.join_change(node, join).await,
                Op::Aggregate(summary) if summary.is_summary => {
                    let input = self.change(&node.inputs[0], Some(summary.keys.clone())).await?;
                    self.summary_change(node, summary, input, read_by.as_deref()).await
                }
                Op::Aggregate(aggregate) => {
                    let input = self.settled(&node.inputs[0], Some(&aggregate.keys)).await?;
                    self.change_by_key(node, &aggregate.keys, input).await
                }
                Op::Window(window) => {
                    let input = self.settled(&node.inputs[0], Some(&window.keys)).await?;
                    self.change_by_key(node, &window.keys, input).await
                }
                Op::Top(top) => {
                    self.top_change(node, top, self.settled(&node.inputs[0], Some(&[])).await?)
                        .await
                }
            }
        })
    }

    async fn settled(&self, node: &Node, read_by: Option<&[Name]>) -> Result<Sides<Held>> {
        self.change(node, read_by.map(<[_]>::to_vec)).await?.settled(node, self.stages).await
    }

    /// All of the old rows, and all of the new.
    pub async fn both_sides(&self, node: &Node) -> Result<Change> {
        let on = |side| self.rows(node, side, &[]);
        let (deletes, inserts) = try_join(on(Side::Delete), on(Side::Insert)).await?;
        Ok(Change::Planned(Sides { deletes, inserts }))
    }

    /// The rows of `node` that pass `lookups`, and are not among its `change`.
    async fn unchanged(
        &self,
        node: &Node,
        change: &Sides<Held>,
        lookups: &[Lookup],
    ) -> Result<LogicalPlan> {
        let new = self.rows(node, Side::Insert, lookups).await?;
        Ok(self.stages.subtract(new, &change.inserts).await?.plan)
    }

    async fn scan_change(&self, node: &Node, scan: &Scan) -> Result<Change> {
        let Some(planned) = self.scans.get(&scan.at) else { return Change::none(node) };
        let label = Arc::new(Field::new("", DataType::Utf8, true));
        let labelled = node.schema.fields().iter().cloned().chain([label]).collect::<Fields>();
        let (context, labelled) = (self.context_of_change(scan), Arc::new(Schema::new(labelled)));
        let mut batches = self.stages.stream_in(context, planned.rows.clone(), &labelled).await?;
        let insert =
            Scalar::new(StringArray::from(vec![ChangeType::Insert.name(Dialect::Iceberg)]));
        let rows = Sides::from_fn(|_| self.stages.differ.buffer());
        while let Some(batch) = batches.try_next().await? {
            let (columns, labels) = batch.columns().split_at(node.schema.fields().len());
            let is_insert = eq(labels[0].as_string::<i32>(), &insert)?;
            let batch = batch_of(&node.schema, columns.to_vec(), batch.num_rows())?;
            rows.deletes.push(filter_record_batch(&batch, &not(&is_insert)?)?).await?;
            rows.inserts.push(filter_record_batch(&batch, &is_insert)?).await?;
        }
        Held::both(rows, &node.schema).await.map(Change::Settled)
    }

    /// A follower finds the rows of equality deletes by an index. That goes from one snapshot to the next
    /// once, so it cannot serve two scans of a table.
    fn context_of_change(&self, scan: &Scan) -> Arc<TaskContext> {
        let tables = self.view.root.scans().map(|other| self.view.table_at(other));
        let is_alone = tables.filter(|table| *table == self.view.table_at(scan)).count() == 1;
        let Some(cache) = self.view.cache.as_ref().filter(|_| is_alone) else {
            return self.stages.context.clone();
        };
        let mut state = self.stages.state.clone();
        state.config_mut().set_extension(cache.files.clone());
        state.task_ctx()
    }

    /// For an operator whose rows of one key follow from its input's rows of that key.
    async fn change_by_key(
        &self,
        node: &Node,
        keys: &[Name],
        change: Sides<Held>,
    ) -> Result<Change> {
        if count(&change) == 0 {
            return Change::none(node);
        }
        let input = &node.inputs[0];
        let lookups = lookups_of(&both(&change), keys, input).await?;
        if lookups.is_empty() {
            return self.both_sides(node).await;
        }
        let unchanged = self.unchanged(input, &change, &lookups).await?;
        let on = |side| applied(node, vec![with_change(&unchanged, &change, side)?]);
        Sides::try_from_fn(on).map(Change::Planned)
    }

    async fn join_change(&self, node: &Node, join: &Join) -> Result<Change> {
        let changes =
            try_join(self.settled(&node.inputs[0], None), self.settled(&node.inputs[1], None));
        let changes = <[_; 2]>::from(changes.await?);
        let (changes, is_inner) = (&changes, join.kind == JoinType::Inner);
        // The unchanged rows of the input `at` that have a key of the changes of the inputs `of`.
        let unchanged = |at: usize, of: &'static [usize]| async move {
            let changed: Vec<_> =
                of.iter().flat_map(|at| both(&changes[*at]).map(|rows| (*at, rows))).collect();
            if changed.iter().all(|(_, rows)| rows.count() == 0) {
                return no_rows(&node.inputs[at].schema);
            }
            let lookups = matches_in(node, join, at, &changed).await?;
            self.unchanged(&node.inputs[at], &changes[at], &lookups).await
        };
        // Outside a full join, a left row's result does not depend on other left rows.
        let left = unchanged(0, if join.kind == JoinType::Full { &[0, 1] } else { &[1] });
        let (left, right) =
            try_join(left, unchanged(1, if is_inner { &[0] } else { &[0, 1] })).await?;
        let on = |side| match join.kind {
            JoinType::Full => applied(
                node,
                vec![
                    with_change(&left, &changes[0], side)?,
                    with_change(&right, &changes[1], side)?,
                ],
            ),
            _ => applied(
                node,
                vec![changes[0][side].plan.clone(), with_change(&right, &changes[1], side)?],
            ),
        };
        if join.kind == JoinType::Full || is_empty(&left) {
            return Sides::try_from_fn(on).map(Change::Planned);
        }
        let of_unchanged_left =
            self.changed_matches(node, join, [&left, &right], &changes[1]).await?;
        Sides::try_from_fn(|side| union([on(side)?, of_unchanged_left[side].clone()]))
            .map(Change::Planned)
    }

    /// What the `change` of a join's right side does to unchanged left rows, given the unchanged
    /// rows of both sides. A pair of those is on both sides of the step, and so is never made.
    async fn changed_matches(
        &self,
        node: &Node,
        join: &Join,
        [left, right]: [&LogicalPlan; 2],
        change: &Sides<Held>,
    ) -> Result<Sides<LogicalPlan>> {
        let joined = |left: &LogicalPlan, right| applied(node, vec![left.clone(), right]);
        if join.is_null_aware {
            return Sides::try_from_fn(|side| joined(left, with_change(right, change, side)?));
        }
        if join.kind == JoinType::Inner || is_empty(right) {
            return Sides::try_from_fn(|side| joined(left, change[side].plan.clone()));
        }
        // Only a row without an unchanged match can lose its last one, or gain its first.
        let marking = Join { kind: JoinType::LeftMark, ..join.clone() };
        let marked = marking.over(left.clone(), right.clone())?;
        let mark = Arc::new(Field::new(&join.mark, DataType::Boolean, true));
        let fields = node.inputs[0].schema.fields().iter().cloned().chain([mark]);
        let marked =
            self.stages.hold(marked, &Schema::new(fields.collect::<Fields>()).into()).await?;
        let rows =
            |test| project(filter(marked.plan.clone(), test)?, node.inputs[0].names().map(kept));
        let (matched, lonely) = (rows(ident(&join.mark))?, rows(!ident(&join.mark))?);
        let inner = Join { kind: JoinType::Inner, ..join.clone() };
        Sides::try_from_fn(|side| {
            let of_lonely = joined(&lonely, change[side].plan.clone())?;
            match join.kind {
                JoinType::Left => {
                    union([of_lonely, inner.over(matched.clone(), change[side].plan.clone())?])
                }
                _ => Ok(of_lonely),
            }
        })
    }
}

/// The columns of its input from which `node` has these `columns`.
fn sources_of(columns: Vec<Name>, node: &Node) -> Vec<Name> {
    let Op::Project(all) = &node.op else { return columns };
    let exprs = all.iter().filter(|(name, _)| columns.contains(name));
    exprs.flat_map(|(_, expr)| expr.column_refs()).map(|column| column.name.clone()).collect()
}

fn with_change(unchanged: &LogicalPlan, change: &Sides<Held>, side: Side) -> Result<LogicalPlan> {
    union([unchanged.clone(), change[side].plan.clone()])
}
