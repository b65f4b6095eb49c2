//! An operator's rows at either end of a step, narrowed by lookups that go as far down as they can.

use datafusion::common::{JoinType, NullEquality};
use datafusion::logical_expr::LogicalPlan;
use futures::future::{BoxFuture, try_join_all};
use itertools::Itertools;

use super::derivation::Derivation;
use super::lookup::{Lookup, narrowed};
use super::scans::PlannedScan;
use super::stages::{Held, is_empty, no_rows, union};
use crate::model::{Result, Side};
use crate::view::deep::deep_future;
use crate::view::node::{Join, Node, Op};

/// One side of a join is held, so that its keys can narrow the other, if it has no more rows.
const MOST_HELD_ROWS: usize = 100_000;

struct Rows {
    plan: LogicalPlan,
    /// Whether lookups have reached its tables, so that it may well be small.
    is_narrow: bool,
}

impl Derivation<'_> {
    /// The rows of `node` on `side` that pass `lookups`.
    pub async fn rows(&self, node: &Node, side: Side, lookups: &[Lookup]) -> Result<LogicalPlan> {
        Ok(self.narrow_rows(node, side, lookups.to_vec()).await?.plan)
    }

    fn narrow_rows<'s>(
        &'s self,
        node: &'s Node,
        side: Side,
        lookups: Vec<Lookup>,
    ) -> BoxFuture<'s, Result<Rows>> {
        deep_future(async move {
            if lookups.iter().any(Lookup::passes_nothing) {
                return Ok(Rows { plan: no_rows(&node.schema)?, is_narrow: true });
            }
            match &node.op {
                Op::Scan(scan) => {
                    let is_narrow = lookups.iter().any(|lookup| lookup.count().is_some());
                    let Some(at) = self.points[side][self.view.table_at(scan)] else {
                        return Ok(Rows { plan: no_rows(&node.schema)?, is_narrow });
                    };
                    let planned = PlannedScan::rows(self.view, scan, at, &lookups).await?;
                    Ok(Rows { plan: planned.rows, is_narrow })
                }
                Op::Join(join) => self.join_rows(node, join, side, lookups).await,
                _ => self.operator_rows(node, side, lookups).await,
            }
        })
    }

    async fn operator_rows(&self, node: &Node, side: Side, lookups: Vec<Lookup>) -> Result<Rows> {
        let (mut below, mut above) = (Vec::new(), Vec::new());
        for lookup in &lookups {
            let is_among = |keys: &[String]| keys.contains(&lookup.column);
            match &node.op {
                Op::Project(columns)
                    if let Some((_, expr)) =
                        columns.iter().find(|(name, _)| *name == lookup.column) =>
                {
                    match lookup.through(expr, &node.inputs[0])? {
                        Some(same) => below.push(same),
                        None => {
                            below.extend(lookup.implied_by(expr, &node.inputs[0])?);
                            above.push(lookup.clone());
                        }
                    }
                }
                Op::Filter(_) | Op::Union => below.push(lookup.clone()),
                Op::Unnest(columns, _)
                    if !is_among(columns) && node.inputs[0].has(&lookup.column) =>
                {
                    below.push(lookup.clone())
                }
                // A part of a group would give a row that never was.
                Op::Aggregate(aggregate) if is_among(&aggregate.keys) => {
                    below.push(lookup.clone().with_hint(false))
                }
                Op::Window(window) if is_among(&window.keys) => {
                    below.push(lookup.clone().with_hint(false))
                }
                _ => above.push(lookup.clone()),
            }
        }
        if node.summary().is_some()
            && let Some(groups) = self.known_groups(node, side, &below).await?
        {
            return Ok(Rows { is_narrow: !lookups.is_empty(), plan: narrowed(groups, &lookups)? });
        }
        let inputs = node.inputs.iter().map(|input| self.narrow_rows(input, side, below.clone()));
        let inputs = try_join_all(inputs).await?;
        let is_narrow = !below.is_empty() && inputs.iter().all(|input| input.is_narrow);
        let plan = applied(node, inputs.into_iter().map(|input| input.plan).collect())?;
        Ok(Rows { plan: narrowed(plan, &above)?, is_narrow })
    }

    /// Reads the side that has lookups first, and the other by the keys of its rows.
    async fn join_rows(
        &self,
        node: &Node,
        join: &Join,
        side: Side,
        lookups: Vec<Lookup>,
    ) -> Result<Rows> {
        let mut join = join.clone();
        let (mut below, mut above) = ([vec![], vec![]], vec![]);
        for lookup in lookups {
            let lookup =
                if join.kind == JoinType::Inner { lookup } else { lookup.with_hint(false) };
            match (node.inputs.iter().position(|input| input.has(&lookup.column)), join.kind) {
                (_, JoinType::Full) | (None, _) => above.push(lookup),
                (Some(1), JoinType::Left) if lookup.or_null => above.push(lookup),
                (Some(at), _) => below[at].push(lookup),
            }
        }
        // No padded row passes a lookup of the right side.
        if !below[1].is_empty() {
            join.kind = JoinType::Inner;
        }
        let most_keys = |lookups: &[Lookup]| lookups.iter().filter_map(Lookup::count).max();
        let first = usize::from(most_keys(&below[1]) > most_keys(&below[0]));
        let (other, mut of_other) = (1 - first, std::mem::take(&mut below[1 - first]));

        let mut is_passed_on = false;
        for (lookup, pair) in below[first].iter().cartesian_product(&join.on) {
            if lookup.column == pair[first] && !join.is_null_aware {
                is_passed_on |= lookup.count().is_some();
                of_other.extend(lookup.on(&pair[other], &node.inputs[other])?);
            }
        }
        let mut driver =
            self.narrow_rows(&node.inputs[first], side, std::mem::take(&mut below[first])).await?;
        if driver.is_narrow && !is_passed_on && !join.on.is_empty() {
            let schema = &node.inputs[first].schema;
            let rows = self.stages.fill(driver.plan.clone(), schema, MOST_HELD_ROWS).await?;
            driver.is_narrow = rows.rows() <= MOST_HELD_ROWS;
            if driver.is_narrow {
                let held = Held::new(rows, schema).await?;
                of_other.extend(matches_in(node, &join, other, &[(first, &held)]).await?);
                driver.plan = held.plan;
            }
        }
        let followers = self.rows(&node.inputs[other], side, &of_other).await?;
        let plan = match first {
            0 => joined(node, &join, driver.plan, followers)?,
            _ => joined(node, &join, followers, driver.plan)?,
        };
        Ok(Rows { plan: narrowed(plan, &above)?, is_narrow: driver.is_narrow })
    }
}

/// The lookups of the join's input `at` for the keys of `rows`, each given with its own input.
pub(super) async fn matches_in(
    node: &Node,
    join: &Join,
    at: usize,
    rows: &[(usize, &Held)],
) -> Result<Vec<Lookup>> {
    let mut lookups = Vec::new();
    for pair in join.on.iter().filter(|_| !join.is_null_aware) {
        let kind = node.inputs[at].type_of(&pair[at])?;
        let columns = rows.iter().map(|(input, rows)| (*rows, &pair[*input])).collect_vec();
        if kind == node.inputs[1 - at].type_of(&pair[1 - at])?
            && let Some(mut lookup) = Lookup::of(&columns, &pair[at], kind).await?
        {
            lookup.or_null &= join.null_equality == NullEquality::NullEqualsNull;
            lookups.push(lookup);
        }
    }
    Ok(lookups)
}

/// The operator of `node` on `inputs`, or no plan at all where it is sure to have no rows.
pub(super) fn applied(node: &Node, mut inputs: Vec<LogicalPlan>) -> Result<LogicalPlan> {
    let keeps_none = match &node.op {
        Op::Union => return union(inputs),
        Op::Join(join) if let (Some(right), Some(left)) = (inputs.pop(), inputs.pop()) => {
            return joined(node, join, left, right);
        }
        Op::Aggregate(aggregate) => !aggregate.keys.is_empty(),
        _ => true,
    };
    match inputs.first() {
        Some(input) if keeps_none && is_empty(input) => no_rows(&node.schema),
        _ => node.op.over(inputs),
    }
}

fn joined(node: &Node, join: &Join, left: LogicalPlan, right: LogicalPlan) -> Result<LogicalPlan> {
    let has_none = match join.kind {
        JoinType::Inner | JoinType::LeftSemi => is_empty(&left) || is_empty(&right),
        JoinType::Full => is_empty(&left) && is_empty(&right),
        _ => is_empty(&left),
    };
    if has_none { no_rows(&node.schema) } else { join.over(left, right) }
}
