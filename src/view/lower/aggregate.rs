//! Lowers an aggregate: its groups, its calls, and the projection that gives their results.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::functions_aggregate::expr_fn::first_value;
use datafusion::logical_expr::{self as logical, Expr, GroupingSet, ident, lit};
use itertools::Itertools;

use super::builder::{Builder, Lowered, is_flat};
use super::calls::Calls;
use super::distinct::DistinctCalls;
use crate::model::Result;
use crate::view::function::Helper;
use crate::view::node::{Aggregate, Name, Node, Op, TotalKind, kept};

impl Builder<'_> {
    pub(super) fn aggregate(&mut self, plan: &logical::Aggregate) -> Result<Lowered> {
        let (mut input, schema) = (self.lower(&plan.input)?, plan.input.schema());
        let calls = self.exprs(&plan.aggr_expr, schema, &mut input)?;
        let (mut columns, keys, sets) = match &plan.group_expr[..] {
            [Expr::GroupingSet(sets)] => {
                let distinct = sets.distinct_expr();
                let exprs = self.exprs(distinct.iter().copied(), schema, &mut input)?;
                // Two expressions may be one column by now, and must still be told apart.
                let names = self.names(exprs.len());
                let all = input.node.names().map(|name| (name.clone(), ident(name)));
                let all = all.chain(names.iter().cloned().zip(exprs)).collect();
                input.node = self.project(input.node.clone(), all)?;
                let lowered = |set: &Vec<Expr>| {
                    let places =
                        set.iter().filter_map(|expr| distinct.iter().position(|own| *own == expr));
                    places.map(|at| ident(&names[at])).collect_vec()
                };
                let sets = match sets {
                    GroupingSet::Rollup(set) => GroupingSet::Rollup(lowered(set)),
                    GroupingSet::Cube(set) => GroupingSet::Cube(lowered(set)),
                    GroupingSet::GroupingSets(sets) => {
                        GroupingSet::GroupingSets(sets.iter().map(lowered).collect())
                    }
                };
                let is_in_all = |name: &&Name| match &sets {
                    GroupingSet::GroupingSets(sets) => {
                        sets.iter().all(|set| set.contains(&ident(*name)))
                    }
                    _ => false,
                };
                let (keys, set_id) =
                    (names.iter().filter(is_in_all).cloned().collect_vec(), self.name());
                let columns = names.iter().chain([&set_id]).cloned().collect_vec();
                (columns, keys, Some((Box::new(Expr::GroupingSet(sets)), set_id)))
            }
            groups => {
                let exprs = self.exprs(groups, schema, &mut input)?;
                let names = self.extend(&mut input.node, exprs)?;
                (names.clone(), names.into_iter().unique().collect(), None)
            }
        };
        let mut lowered = Calls::new(self, &input.node, keys);
        let mut results = columns.drain(..).map(ident).collect_vec();
        for call in calls {
            results.push(lowered.add(self, call)?);
        }
        let aggregate = Aggregate { sets, ..lowered.into_aggregate() };
        match DistinctCalls::of(&aggregate, &input.node)? {
            Some(distinct) => self.count_values_first(input.node, aggregate, distinct, results),
            None => self.finish(input.node, aggregate, results),
        }
    }

    /// The node of `aggregate`, and above it one with `results`.
    pub(super) fn finish(
        &mut self,
        mut input: Arc<Node>,
        mut aggregate: Aggregate,
        results: Vec<Expr>,
    ) -> Result<Lowered> {
        // Totals of one expression share it.
        let mut arguments =
            aggregate.totals[1..].iter_mut().flat_map(|total| &mut total.of).collect_vec();
        let names =
            self.extend(&mut input, arguments.iter().map(|of| Expr::clone(of)).collect())?;
        arguments.iter_mut().zip(names).for_each(|(of, name)| **of = ident(name));

        let of_sets = aggregate.sets.iter().flat_map(|(sets, _)| sets.column_refs());
        let is_summary = aggregate.calls.is_empty()
            && of_sets
                .map(|column| &column.name)
                .chain(&aggregate.keys)
                .all(|key| is_flat(key, &input));
        aggregate.is_summary = is_summary;
        let input = self.with_every_row_padded(input, &aggregate, &results)?;
        let least_rows = aggregate.totals.iter().filter_map(|total| match &total.kind {
            TotalKind::Least(least) => Some((total.name.clone(), least.shown(ident(&total.name)))),
            _ => None,
        });
        let mut least_rows: HashMap<_, _> = least_rows.collect();
        let node = self.node(Op::Aggregate(aggregate), [input])?;
        let columns =
            node.names().map(|name| least_rows.remove_entry(name).unwrap_or_else(|| kept(name)));
        let node = self.project(node.clone(), columns.collect())?;
        self.select(node, results)
    }

    /// One row without columns if `input` has any.
    pub(super) fn any_row(&mut self, mut input: Lowered) -> Result<Lowered> {
        let keys = self.extend(&mut input.node, vec![lit(true)])?;
        let aggregate = Calls::new(self, &input.node, keys).into_aggregate();
        self.finish(input.node, aggregate, vec![])
    }

    /// The one row of a scalar subquery that has `rows`.
    pub(super) fn single_value(&mut self, rows: Lowered) -> Result<Lowered> {
        let mut below = &rows.node;
        while let Op::Project(_) = below.op {
            below = &below.inputs[0];
        }
        let value = ident(rows.columns.concat());
        if matches!(&below.op, Op::Aggregate(all) if all.keys.is_empty() && all.sets.is_none()) {
            return self.select(rows.node, vec![value]);
        }
        let (mut aggregate, name) =
            (Calls::new(self, &rows.node, vec![]).into_aggregate(), self.name());
        let result = Helper::Single.of([ident(&name), ident(&aggregate.totals[0].name)]);
        aggregate.calls.push(first_value(value, vec![]).alias(name));
        self.finish(rows.node, aggregate, vec![result])
    }
}
