//! Turns `row_number() <= 3` into an aggregate, whose totals can be stored and brought up to date.

use std::sync::Arc;

use datafusion::common::UnnestOptions;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, SortExpr, ident, lit};
use itertools::iproduct;

use super::builder::Builder;
use super::calls::Calls;
use crate::model::Result;
use crate::view::function::{Depth, Least};
use crate::view::key::first_rows_of;
use crate::view::node::{Name, Node, Op, Window};

/// Adding a row to a group takes time in step with the rows that it keeps.
const MOST_FIRST_ROWS: u64 = 100;

/// The one call of a window.
struct RowNumber<'a> {
    name: &'a Name,
    keys: &'a [Name],
    order: &'a [SortExpr],
}

impl<'a> RowNumber<'a> {
    fn of(window: &'a Window) -> Option<Self> {
        let ([Expr::Alias(number)], []) = (&window.by_row[..], &window.by_peers[..]) else {
            return None;
        };
        let Expr::WindowFunction(call) = &*number.expr else { return None };
        Some(Self { name: &number.name, keys: &window.keys, order: &call.params.order_by })
    }
}

impl Builder<'_> {
    /// A node that gives the same rows as `input` under a filter with `predicate`.
    pub(super) fn for_filter(&mut self, input: Arc<Node>, predicate: &Expr) -> Result<Arc<Node>> {
        let functions = [("row_number", u64::MAX), ("rank", u64::MAX), ("dense_rank", 1)];
        let rows = iproduct!(split_conjunction(predicate), functions).filter_map(
            |(test, (name, most))| {
                first_rows_of(test, &input, name).map(|(_, rows)| rows).filter(|rows| *rows <= most)
            },
        );
        match rows.min() {
            Some(rows @ 1..=MOST_FIRST_ROWS) => {
                Ok(self.only_first_rows(&input, Depth(rows as usize))?.unwrap_or(input))
            }
            _ => Ok(input),
        }
    }

    /// `node` is a window, or projections of one.
    fn only_first_rows(&mut self, node: &Arc<Node>, depth: Depth) -> Result<Option<Arc<Node>>> {
        // Groups and partitions need not agree on floats.
        let is_float = |key: &Name| node.type_of(key).is_ok_and(|kind| kind.is_floating());
        match &node.op {
            Op::Window(window) if window.keys.iter().any(is_float) => Ok(None),
            Op::Project(columns) => {
                let input = self.only_first_rows(&node.inputs[0], depth)?;
                input.map(|input| self.project(input, columns.clone())).transpose()
            }
            Op::Window(window) if let Some(number) = RowNumber::of(window) => match depth {
                Depth::ONE => self.first_row(&number, &node.inputs[0]),
                _ => self.first_rows(&number, node, depth),
            },
            Op::Window(window) => {
                let input = self.without_late_ranks(&node.inputs[0], window, depth)?;
                input.map(|input| self.node(Op::Window(window.clone()), [input])).transpose()
            }
            _ => Ok(None),
        }
    }

    fn first_row(&mut self, number: &RowNumber, input: &Arc<Node>) -> Result<Option<Arc<Node>>> {
        let mut calls = Calls::new(self, input, number.keys.to_vec());
        let Some(first) = calls.first_rows(self, number.order, false, Depth::ONE)? else {
            return Ok(None);
        };
        let results = input.names().map(|name| first.column(name)).chain([calls.has_rows()]);
        let results = results.collect();
        let mut groups = self.finish(input.clone(), calls.into_aggregate(), results)?;
        // Without keys, an aggregate has a row even for no rows.
        if let Some(has_rows) = groups.columns.pop().filter(|_| number.keys.is_empty()) {
            groups.node = self.node(Op::Filter(ident(has_rows).into()), [groups.node])?;
        }
        let columns = input.names().cloned().zip(groups.columns.iter().map(ident));
        let columns = columns.chain([(number.name.clone(), lit(1_u64))]);
        self.project(groups.node, columns.collect()).map(Some)
    }

    fn first_rows(
        &mut self,
        number: &RowNumber,
        window: &Arc<Node>,
        depth: Depth,
    ) -> Result<Option<Arc<Node>>> {
        let input = &window.inputs[0];
        let mut calls = Calls::new(self, input, number.keys.to_vec());
        let Some(first) = calls.first_rows(self, number.order, false, depth)? else {
            return Ok(None);
        };
        let lists = number.keys.iter().chain([&first.name]).map(ident).collect();
        let lists = self.finish(input.clone(), calls.into_aggregate(), lists)?.node;
        let unnest = Op::Unnest(vec![first.name.clone()], UnnestOptions::new());
        let rows = self.node(unnest, [lists])?;
        let columns = input.names().map(|name| (name.clone(), first.column(name)));
        let place = Least::column(ident(&first.name), first.width());
        let columns = columns.chain([(number.name.clone(), place)]).collect();
        self.in_place_of(window, Op::Project(columns), [rows]).map(Some)
    }
}
