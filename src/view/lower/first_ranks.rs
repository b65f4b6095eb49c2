//! Keeps the rows that cannot pass `rank() <= 3` away from its window.
//!
//! Each partition's third value is a total. A row past it has three before it, and is before no row
//! that passes. So most changes never reach the window, and it sorts only a few rows of a partition.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{JoinType, NullEquality, UnnestOptions};
use datafusion::logical_expr::{Expr, SortExpr, cast, ident, lit};
use itertools::Itertools;

use super::builder::{Builder, Lowered, is_flat};
use super::calls::Calls;
use crate::model::Result;
use crate::view::function::{Depth, Least};
use crate::view::node::{Join, Name, Node, Op, Window, kept};

impl Builder<'_> {
    /// A node in the place of `input`, with at least the rows that `window` ranks within `depth`.
    pub(super) fn without_late_ranks(
        &mut self,
        input: &Arc<Node>,
        window: &Window,
        depth: Depth,
    ) -> Result<Option<Arc<Node>>> {
        let ([], [Expr::Alias(rank)]) = (&window.by_row[..], &window.by_peers[..]) else {
            return Ok(None);
        };
        let Expr::WindowFunction(call) = &*rank.expr else { return Ok(None) };
        let Some(order) = call.params.order_by.first() else { return Ok(None) };
        // It will be read twice.
        let is_cheap = input.all().iter().all(|node| node.op.is_linear());
        if !is_cheap || !window.keys.iter().all(|key| is_flat(key, input)) {
            return Ok(None);
        }
        let mut rows = input.clone();
        let value = self.extend(&mut rows, vec![order.expr.clone()])?.remove(0);
        let columns = window.keys.iter().chain([&value]).unique().map(kept).collect();
        let values = self.project(rows.clone(), columns)?;

        let order = order.with_expr(ident(&value));
        let Some(bounds) = self.last_values(values, &window.keys, &order, depth)? else {
            return Ok(None);
        };
        let (keys, bound) = (self.names(window.keys.len()), self.name());
        let bounds = self.renamed(bounds, &[&keys[..], std::slice::from_ref(&bound)].concat())?;

        let on = window.keys.iter().cloned().zip(keys).map(Into::into).collect();
        let join = Join {
            kind: JoinType::Inner,
            on,
            filter: Some(is_within(&value, &bound, order.asc)),
            null_equality: NullEquality::NullEqualsNull,
            is_null_aware: false,
            mark: Name::new(),
        };
        let joined = self.node(Op::Join(join.into()), [rows, bounds])?;
        self.in_place_of(input, Op::Project(input.names().map(kept).collect()), [joined]).map(Some)
    }

    /// The `keys` of each partition, and the last of its first `depth` values.
    fn last_values(
        &mut self,
        values: Arc<Node>,
        keys: &[Name],
        order: &SortExpr,
        depth: Depth,
    ) -> Result<Option<Lowered>> {
        let mut calls = Calls::new(self, &values, keys.to_vec());
        let Some(first) = calls.first_rows(self, std::slice::from_ref(order), false, depth)? else {
            return Ok(None);
        };
        let (rows, column) = (calls.rows(), |at| Least::column(ident(&first.name), at));
        let totals = keys.iter().map(ident).chain([rows.clone(), ident(&first.name)]).collect();
        let mut last = self.finish(values.clone(), calls.into_aggregate(), totals)?.node;
        if depth != Depth::ONE {
            let unnest = Op::Unnest(vec![first.name.clone()], UnnestOptions::new());
            let all = self.node(unnest, [last])?;
            let place = cast(column(first.width()), DataType::Int64);
            let is_last = place.clone().eq(lit(depth.0 as i64)).or(place.eq(rows));
            last = self.node(Op::Filter(is_last.into()), [all])?;
        }
        self.select(last, keys.iter().map(ident).chain([column(0)]).collect()).map(Some)
    }
}

/// A NULL on either side passes, wherever NULLs sort.
fn is_within(value: &Name, bound: &Name, is_ascending: bool) -> Expr {
    let (value, bound) = (ident(value), ident(bound));
    if is_ascending { value.lt_eq(bound) } else { value.gt_eq(bound) }.is_not_false()
}
