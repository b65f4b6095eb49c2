//! Turns an aggregate with `count(DISTINCT x)` and the like into two, which both have only totals.
//!
//! The first has a grouping set for each such `x`, whose groups are its values, and one for the other
//! calls. The second counts those groups, and picks the other calls' results from that one.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::functions_aggregate::expr_fn::max;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{Expr, GroupingSet, cast, ident, lit, when};
use itertools::Itertools;

use super::builder::{Builder, Lowered, is_flat, type_of};
use super::calls::{Calls, built_in};
use crate::model::{Error, Result};
use crate::view::function::Least;
use crate::view::node::{Aggregate, Name, Node, kept};

/// A grouping set's id has a bit for each column.
const MOST_COLUMNS: usize = 32;

/// Each call's name, the call, and the value that it takes from a row.
pub(super) struct DistinctCalls(Vec<(Name, AggregateFunction, Expr)>);

impl DistinctCalls {
    /// The calls of `aggregate` that are no totals, if they would all be but for their `DISTINCT`.
    pub fn of(aggregate: &Aggregate, input: &Node) -> Result<Option<Self>> {
        let mut found = Vec::new();
        for call in &aggregate.calls {
            let Expr::Alias(named) = call else { return Ok(None) };
            let Expr::AggregateFunction(call) = &*named.expr else { return Ok(None) };
            let ([argument], true) = (&call.params.args[..], call.params.distinct) else {
                return Ok(None);
            };
            // Groups and sets of values need not agree on floats.
            let kind = type_of(argument, input)?;
            let is_exact = Least::takes(&kind) && !kind.is_floating();
            if !is_exact || !matches!(built_in(&call.func), "count" | "sum" | "avg") {
                return Ok(None);
            }
            let value = match &call.params.filter {
                Some(filter) => when(Expr::clone(filter), argument.clone()).end()?,
                None => argument.clone(),
            };
            found.push((named.name.clone(), call.clone(), value));
        }
        let fits = aggregate.sets.is_none()
            && aggregate.keys.len() + found.len() <= MOST_COLUMNS
            && aggregate.keys.iter().all(|key| is_flat(key, input));
        Ok((fits && !found.is_empty()).then_some(Self(found)))
    }
}

impl Builder<'_> {
    /// As [`Self::finish`], for an `aggregate` with `distinct` calls.
    pub(super) fn count_values_first(
        &mut self,
        input: Arc<Node>,
        mut aggregate: Aggregate,
        DistinctCalls(distinct): DistinctCalls,
        results: Vec<Expr>,
    ) -> Result<Lowered> {
        let (keys, set_id) = (aggregate.keys.clone(), self.name());
        let values = distinct.iter().map(|(.., value)| value).unique().cloned().collect_vec();
        let names = self.names(values.len());
        let columns = input.names().map(kept).chain(names.iter().cloned().zip(values.clone()));
        let input = self.project(input.clone(), columns.collect())?;
        let set = |value: Option<&Name>| keys.iter().chain(value).map(ident).collect();
        let sets = [None].into_iter().chain(names.iter().map(Some)).map(set).collect();
        aggregate.sets =
            Some((Expr::GroupingSet(GroupingSet::GroupingSets(sets)).into(), set_id.clone()));
        aggregate.calls.clear();

        let distinct_call =
            |result: &Expr| distinct.iter().find(|(name, ..)| ident(name) == *result);
        let others = results.iter().filter(|result| distinct_call(result).is_none()).cloned();
        let columns = others.chain(keys.iter().chain(&names).chain([&set_id]).map(ident));
        let groups = self.finish(input, aggregate, columns.collect())?;

        let lacks_values = lit((1_u64 << names.len()) - 1);
        let is_of_others = cast(ident(set_id), DataType::UInt64).eq(lacks_values);
        let (mut calls, mut others) =
            (Calls::new(self, &groups.node, keys.clone()), groups.columns.iter());
        let mut picked = Vec::new();
        for result in &results {
            let lost = || Error::bug("an aggregate lacks a result");
            picked.push(match distinct_call(result) {
                Some((_, call, value)) => {
                    let at = values.iter().position(|own| own == value).ok_or_else(lost)?;
                    calls.add(self, call.func.call(vec![ident(&names[at])]))?
                }
                None => match others.next().ok_or_else(lost)? {
                    key if keys.contains(key) => ident(key),
                    other => {
                        calls.add(self, max(when(is_of_others.clone(), ident(other)).end()?))?
                    }
                },
            });
        }
        self.finish(groups.node.clone(), calls.into_aggregate(), picked)
    }
}
