//! The change of an aggregate whose groups follow from their totals and their changed rows.
//!
//! One side is *known*: the old from stored state, or else the new from the tables. The other is the
//! known side less the rows that leave it, plus those that enter. Only where a group loses all the
//! least rows that it keeps must the input be read.

use arrow::array::AsArray;
use arrow::datatypes::{DataType, Int64Type};
use datafusion::common::{JoinType, NullEquality};
use datafusion::functions_aggregate::expr_fn::{max, sum};
use datafusion::logical_expr::{Expr, LogicalPlan, Operator, binary_expr, cast, ident, lit, when};
use futures::TryStreamExt;
use itertools::Itertools;

use super::derivation::{Change, Derivation, both};
use super::lookup::{Lookup, lookups_of, narrowed};
use super::rows::applied;
use super::stages::{Held, is_empty, no_rows, union};
use super::state::{StateChange, damaged, decode, keys_in};
use crate::model::{Result, Side, Sides};
use crate::view::function::{Supply, exact_sum};
use crate::view::node::{Aggregate, Join, Name, Node, TotalKind, aggregate, filter, kept, project};

/// -1 for totals that leave, 0 for the known ones and 1 for those that enter.
const ROLE: &str = "role";
/// Keys that each stand for this many changed rows are likely to be all that there are.
const ROWS_PER_COARSE_KEY: usize = 50;

impl Derivation<'_> {
    pub async fn summary_change(
        &self,
        node: &Node,
        summary: &Aggregate,
        input: Change,
        read_by: Option<&[Name]>,
    ) -> Result<Change> {
        let totals = self.changed_totals(node, summary, input).await?;
        let change = match RowCounts::of(&both(&totals), node).await?.all {
            0 => Change::none(node)?.settled(node, self.stages).await?,
            rows => self.changed_groups(node, summary, (totals, rows), read_by).await?,
        };
        self.summaries.lock().entry(node.id).or_default().change = Some(change.clone());
        Ok(Change::Planned(change.map(|groups| groups.plan)))
    }

    /// The totals of the rows that leave, and of those that enter.
    async fn changed_totals(
        &self,
        node: &Node,
        summary: &Aggregate,
        input: Change,
    ) -> Result<Sides<Held>> {
        let totals_of = |rows: Sides<LogicalPlan>| {
            Sides::try_from_fn(|side| match is_empty(&rows[side]) {
                true => no_rows(&node.schema),
                false => summary.over(rows[side].clone()),
            })
        };
        // Totals are fewer than their rows. But equal least rows may be those of rows that differ.
        if !summary.totals.iter().any(|total| matches!(total.kind, TotalKind::Least(_))) {
            return self.stages.cancel(totals_of(input.plans())?, &node.schema).await;
        }
        let rows = input.settled(&node.inputs[0], self.stages).await?.map(|rows| rows.plan);
        Held::both(self.stages.fill_both(totals_of(rows)?, &node.schema).await?, &node.schema).await
    }

    /// On either side, at least the groups of these `totals` of so many `changed` rows.
    async fn changed_groups(
        &self,
        node: &Node,
        summary: &Aggregate,
        (totals, changed): (Sides<Held>, usize),
        read_by: Option<&[Name]>,
    ) -> Result<Sides<Held>> {
        let Some(stored) = &self.stored else {
            let new = self.new_groups(node, summary, (&totals, changed), read_by).await?;
            let old = self.other_side(node, summary, &new, Side::Insert, &totals).await?;
            return Ok(Sides { deletes: old, inserts: new });
        };
        let key_width = node.group_columns().len();
        let touched = keys_in(both(&totals), key_width).await?;
        let values = stored.lock().await.read(node.id, Some(&touched)).await?;
        let old = decode(&values, &node.schema, self.stages).await?;
        let new = self.other_side(node, summary, &old, Side::Delete, &totals).await?;
        let change = StateChange { part: node.id, key_width, rows: new.clone(), touched };
        self.state_changes.lock().push(change);
        Ok(Sides { deletes: old, inserts: new })
    }

    /// The new groups that have these `totals` of so many `changed` rows, and maybe some others.
    async fn new_groups(
        &self,
        node: &Node,
        summary: &Aggregate,
        (totals, changed): (&Sides<Held>, usize),
        read_by: Option<&[Name]>,
    ) -> Result<Held> {
        // One read serves the operator above too.
        let keys = summary.keys.iter().filter(|key| read_by.is_none_or(|own| own.contains(key)));
        let lookups = lookups_of(&both(totals), &keys.cloned().collect_vec(), node).await?;
        // Testing each row for such keys would cost more than it saves.
        let is_coarse = |lookup: &Lookup| {
            lookup.count().is_some_and(|keys| keys * ROWS_PER_COARSE_KEY <= changed)
        };
        let groups = match self.whole_summary(node, Side::Insert, false).await? {
            Some(whole) => whole.plan,
            None if lookups.is_empty() => self.hold_whole(node).await?.plan,
            None => {
                let hinted =
                    lookups.iter().map(|lookup| lookup.clone().with_hint(is_coarse(lookup)));
                let mut rows =
                    self.rows(&node.inputs[0], Side::Insert, &hinted.collect_vec()).await?;
                // Lookups pass every combination of their keys.
                let columns = lookups.iter().map(|lookup| lookup.column.clone()).collect_vec();
                if read_by.is_none() && lookups.iter().filter(|own| !is_coarse(own)).count() > 1 {
                    rows =
                        among(rows, union(both(totals).map(|side| side.plan.clone()))?, &columns)?;
                }
                applied(node, vec![rows])?
            }
        };
        let groups = narrowed(groups, &lookups)?;
        if read_by.is_none() {
            return self.stages.hold(groups, &node.schema).await;
        }
        let mut part = groups;
        if !lookups.is_empty() {
            let held = self.stages.hold(part, &node.schema).await?;
            part = held.plan.clone();
            self.summaries.lock().entry(node.id).or_default().part = Some((lookups, held));
        }
        let changed = union(both(totals).map(|side| side.plan.clone()))?;
        self.stages.hold(among(part, changed, &node.group_columns())?, &node.schema).await
    }

    /// The groups of `known` on the other side than `side`, given the `totals` of the changed rows.
    async fn other_side(
        &self,
        node: &Node,
        summary: &Aggregate,
        known: &Held,
        side: Side,
        totals: &Sides<Held>,
    ) -> Result<Held> {
        let hold = |groups| self.stages.hold(groups, &node.schema);
        let merged = merged(node, summary, [&totals[side], known, &totals[side.other()]])?;
        let mut groups = hold(merged).await?;
        match RowCounts::of(&[&groups], node).await?.least {
            None => return Ok(groups),
            Some(..0) => return Err(damaged()),
            Some(0) => groups = hold(filter(groups.plan, exists(node, summary))?).await?,
            Some(_) => {}
        }
        let down_to = |supply| {
            let tests = summary.totals.iter().filter_map(|total| match &total.kind {
                TotalKind::Least(least) => Some(least.is_down_to(ident(&total.name), supply)),
                _ => None,
            });
            tests.reduce(Expr::or)
        };
        let Some((is_out, is_low)) = down_to(Supply::Out).zip(down_to(Supply::Low)) else {
            return Ok(groups);
        };
        let those = |test| filter(groups.plan.clone(), test);
        if self.stages.fill(those(is_out)?, &node.schema, 0).await?.rows() == 0 {
            return Ok(groups);
        }
        // The same read refills the others that are low, so that the next step does not need one too.
        let low = hold(those(is_low.clone())?).await?;
        let refilled = self.groups_again(node, summary, &low, side.other()).await?;
        hold(union([those(!is_low)?, refilled])?).await
    }

    /// The `groups` on `side`, from their rows.
    async fn groups_again(
        &self,
        node: &Node,
        summary: &Aggregate,
        groups: &Held,
        side: Side,
    ) -> Result<LogicalPlan> {
        let lookups = lookups_of(&[groups], &summary.keys, node).await?;
        let found = applied(node, vec![self.rows(&node.inputs[0], side, &lookups).await?])?;
        among(found, groups.plan.clone(), &node.group_columns())
    }
}

/// Those of `rows` whose `keys` are those of one of the few `groups`.
fn among(rows: LogicalPlan, groups: LogicalPlan, keys: &[Name]) -> Result<LogicalPlan> {
    if keys.is_empty() || is_empty(&rows) {
        return Ok(rows);
    }
    let on = keys.iter().map(|key| [format!("{key} sought"), key.clone()]).collect_vec();
    let sought = project(groups, on.iter().map(|[name, key]| (name.clone(), ident(key))))?;
    let (kind, null_equality) = (JoinType::RightSemi, NullEquality::NullEqualsNull);
    Join { kind, on, filter: None, null_equality, is_null_aware: false, mark: String::new() }
        .over(sought, rows)
}

/// The rows that some groups of a summary stand for.
#[derive(Default)]
struct RowCounts {
    all: usize,
    /// Of one group.
    least: Option<i64>,
}

impl RowCounts {
    async fn of(groups: &[&Held], node: &Node) -> Result<Self> {
        let (mut found, at) = (Self::default(), node.group_columns().len());
        for groups in groups {
            let mut batches = groups.rows.read().await;
            while let Some(batch) = batches.try_next().await? {
                let counts = batch.column(at).as_primitive::<Int64Type>().values().iter().copied();
                found.all += counts.clone().map(|rows| rows.max(0) as usize).sum::<usize>();
                found.least = counts.chain(found.least).min();
            }
        }
        Ok(found)
    }
}

/// Whether a group has a row. One without keys has it even for no rows.
fn exists(node: &Node, summary: &Aggregate) -> Expr {
    let has_rows = ident(&summary.totals[0].name).gt(lit(0_i64));
    match (&summary.sets, node.group_columns().len()) {
        (_, 0) => lit(true),
        (None, _) => has_rows,
        // A set's id has a bit for each column that it lacks.
        (Some((_, set_id)), width) => {
            let lacks_all = lit(u64::MAX.unbounded_shr(65 - width as u32));
            let set_id = cast(ident(set_id), DataType::UInt64);
            has_rows.or((set_id & lacks_all.clone()).eq(lacks_all))
        }
    }
}

/// One row for each group of the totals that leave, the known ones and those that enter.
fn merged(node: &Node, summary: &Aggregate, parts: [&Held; 3]) -> Result<LogicalPlan> {
    let with_role = |(part, role): (&Held, i64)| {
        project(part.plan.clone(), node.names().map(kept).chain([(ROLE.to_owned(), lit(role))]))
    };
    let parts = parts.into_iter().zip(-1..).filter(|(part, _)| !is_empty(&part.plan));
    let all = union(parts.map(with_role).collect::<Result<Vec<_>>>()?)?;
    let role = |op| binary_expr(ident(ROLE), op, lit(0_i64));
    let keys = node.group_columns();
    let (mut calls, mut columns) = (vec![], keys.iter().map(kept).collect_vec());
    for total in &summary.totals {
        let (name, value) = (&total.name, ident(&total.name));
        let call = match &total.kind {
            TotalKind::Count | TotalKind::Sum => {
                sum(when(role(Operator::Lt), -value.clone()).otherwise(value)?)
            }
            TotalKind::ExactSum => {
                exact_sum(vec![value, when(role(Operator::Lt), lit(-1_i64)).otherwise(lit(1_i64))?])
            }
            TotalKind::Least(least) => {
                // A group has at most one total of each role, which `max` picks.
                let roles = [Operator::Lt, Operator::Eq, Operator::Gt];
                for op in roles {
                    calls.push(
                        max(when(role(op), value.clone()).end()?).alias(format!("{name} {op}")),
                    );
                }
                let parts = roles.map(|op| ident(format!("{name} {op}")));
                columns.push((name.clone(), least.changed(parts)));
                continue;
            }
        };
        calls.push(call.alias(name));
        columns.push((name.clone(), cast(ident(name), node.type_of(name)?.clone())));
    }
    project(aggregate(all, &keys, calls)?, columns)
}
