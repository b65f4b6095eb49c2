//! Makes an inner join of a left one, under totals to which a padded row adds nothing.
//!
//! Such a row only keeps its group in being, and so *every* left row may have one. Then a step need not
//! read the right table to learn whether a left row has lost its last match.

use std::sync::Arc;

use datafusion::common::{JoinType, ScalarValue};
use datafusion::logical_expr::{Expr, lit};
use itertools::Itertools;

use super::builder::Builder;
use crate::model::{Error, Result};
use crate::view::node::{Aggregate, Join, Name, Node, Op, Total, TotalKind, kept};

/// What the columns of a left join, or of projections of one, are in a padded row.
struct Padded<'a> {
    /// Those that follow from the left row alone.
    of_left: Vec<&'a Name>,
    nulls: Vec<&'a Name>,
}

impl<'a> Padded<'a> {
    fn of(node: &'a Node) -> Option<Self> {
        match (&node.op, &node.inputs[..]) {
            (Op::Join(join), [left, right]) if join.kind == JoinType::Left => {
                // It will be read twice.
                let is_cheap = left.all().iter().all(|node| node.op.is_linear());
                is_cheap.then(|| Self {
                    of_left: left.names().collect(),
                    nulls: right.names().collect(),
                })
            }
            (Op::Project(columns), [input]) => {
                let below = Self::of(input)?;
                let those = |test: &dyn Fn(&Expr) -> bool| {
                    columns.iter().filter(|(_, expr)| test(expr)).map(|(name, _)| name).collect()
                };
                let is_of_left = |expr: &Expr| {
                    expr.column_refs().iter().all(|column| below.of_left.contains(&&column.name))
                };
                Some(Self {
                    of_left: those(&is_of_left),
                    nulls: those(&|expr| below.is_null(expr)),
                })
            }
            _ => None,
        }
    }

    fn is_null(&self, expr: &Expr) -> bool {
        match expr {
            Expr::Column(column) => self.nulls.contains(&&column.name),
            // A cast to a list may put the NULL inside one.
            Expr::Cast(cast) => !cast.field.data_type().is_nested() && self.is_null(&cast.expr),
            Expr::Negative(value) => self.is_null(value),
            Expr::BinaryExpr(both) if both.op.is_numerical_operators() => {
                self.is_null(&both.left) || self.is_null(&both.right)
            }
            Expr::Case(case) => {
                let values = case.when_then_expr.iter().map(|(_, value)| value);
                values.chain(&case.else_expr).all(|value| self.is_null(value))
            }
            _ => false,
        }
    }

    fn adds_nothing_to(&self, total: &Total) -> bool {
        !matches!(&total.kind, TotalKind::Least(least) if !least.skips_nulls)
            && total.of.iter().all(|value| self.is_null(value))
    }
}

impl Builder<'_> {
    /// A node in the place of `input` from which `aggregate` gets the same `results`.
    pub(super) fn with_every_row_padded(
        &mut self,
        input: Arc<Node>,
        aggregate: &Aggregate,
        results: &[Expr],
    ) -> Result<Arc<Node>> {
        let (Some(padded), [rows, totals @ ..]) = (Padded::of(&input), &aggregate.totals[..])
        else {
            return Ok(input);
        };
        let counts_rows =
            results.iter().flat_map(Expr::column_refs).any(|own| own.name == rows.name);
        if counts_rows
            || !aggregate.is_summary
            || aggregate.keys.is_empty()
            || aggregate.sets.is_some()
            || !aggregate.keys.iter().all(|key| padded.of_left.contains(&key))
            || !totals.iter().all(|total| padded.adds_nothing_to(total))
        {
            return Ok(input);
        }
        let [matched, left] = self.matched_and_left(&input)?;
        let values = totals.iter().flat_map(|total| &total.of).flat_map(Expr::column_refs);
        let values = values.map(|column| &column.name).unique().collect_vec();
        let mut columns = [vec![], vec![]];
        for key in &aggregate.keys {
            columns.iter_mut().for_each(|columns| columns.push(kept(key)));
        }
        for name in values {
            columns[0].push(kept(name));
            columns[1].push((name.clone(), lit(ScalarValue::try_from(input.type_of(name)?)?)));
        }
        let [of_matched, of_left] = columns;
        let inputs = [self.project(matched, of_matched)?, self.project(left, of_left)?];
        self.in_place_of(&input, Op::Union, inputs)
    }

    /// The rows of `node` that are not padded, and of each left row the columns that follow from it.
    fn matched_and_left(&mut self, node: &Node) -> Result<[Arc<Node>; 2]> {
        let input = &node.inputs[0];
        match &node.op {
            Op::Join(join) => {
                let inner = Join { kind: JoinType::Inner, ..Join::clone(join) };
                Ok([self.node(Op::Join(inner.into()), node.inputs.clone())?, input.clone()])
            }
            Op::Project(columns) => {
                let [matched, left] = self.matched_and_left(input)?;
                let is_of_left = |(_, expr): &&(Name, Expr)| {
                    expr.column_refs().iter().all(|column| left.has(&column.name))
                };
                let of_left = columns.iter().filter(is_of_left).cloned().collect();
                Ok([self.project(matched, columns.clone())?, self.project(left, of_left)?])
            }
            _ => Err(Error::bug("a padded row is not a join's")),
        }
    }
}
