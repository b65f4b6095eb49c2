//! Turns `row_number() = 1` into an aggregate, whose totals can be stored and brought up to date.

use std::sync::Arc;

use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, ident, lit};

use super::aggregate::Calls;
use super::builder::Builder;
use crate::model::Result;
use crate::view::key::first_row_of;
use crate::view::node::{Node, Op, Window};

impl Builder<'_> {
    /// A node that gives the same rows as `input` under a filter with `predicate`.
    pub(super) fn for_filter(&mut self, input: Arc<Node>, predicate: &Expr) -> Result<Arc<Node>> {
        if split_conjunction(predicate).into_iter().all(|test| first_row_of(test, &input).is_none())
        {
            return Ok(input);
        }
        Ok(self.only_first_rows(&input)?.unwrap_or(input))
    }

    /// `node` is a window, or projections of one.
    fn only_first_rows(&mut self, node: &Node) -> Result<Option<Arc<Node>>> {
        match &node.op {
            Op::Project(columns) => {
                let input = self.only_first_rows(&node.inputs[0])?;
                input.map(|input| self.project(input, columns.clone())).transpose()
            }
            Op::Window(window) => self.first_rows(window, &node.inputs[0]),
            _ => Ok(None),
        }
    }

    fn first_rows(&mut self, window: &Window, input: &Arc<Node>) -> Result<Option<Arc<Node>>> {
        let ([Expr::Alias(number)], []) = (&window.by_row[..], &window.by_peers[..]) else {
            return Ok(None);
        };
        let Expr::WindowFunction(call) = &*number.expr else { return Ok(None) };
        // Groups and partitions need not agree on floats.
        if window.keys.iter().any(|key| input.type_of(key).is_ok_and(|kind| kind.is_floating())) {
            return Ok(None);
        }
        let mut calls = Calls::new(self, input, window.keys.clone());
        let mut results = Vec::new();
        for name in input.names() {
            match calls.of_first_row(self, &ident(name), &call.params.order_by, false)? {
                Some(value) => results.push(value),
                None => return Ok(None),
            }
        }
        results.push(calls.has_rows());
        let mut groups = self.finish(input.clone(), calls.into_aggregate(), results)?;
        // Without keys, an aggregate has a row even for no rows.
        if let Some(has_rows) = groups.columns.pop().filter(|_| window.keys.is_empty()) {
            groups.node = self.node(Op::Filter(ident(has_rows).into()), [groups.node])?;
        }
        let columns = input.names().cloned().zip(groups.columns.iter().map(ident));
        let columns = columns.chain([(number.name.clone(), lit(1_u64))]);
        self.project(groups.node, columns.collect()).map(Some)
    }
}
