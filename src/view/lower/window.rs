//! Breaks the ties in a window's order by the rows' values.

use datafusion::functions_window::all_default_window_functions;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{
    self as logical, Expr, WindowFrame, WindowFrameUnits, WindowFunctionDefinition, ident,
};
use itertools::Itertools;

use super::builder::{Builder, Lowered, ties};
use super::calls::ignores_order;
use super::refusal::refused;
use crate::model::{Error, Result};
use crate::view::node::{Name, Node, Op, Window};

/// What a call makes of rows that its order leaves tied.
#[derive(Clone, Copy, PartialEq)]
enum Ties {
    Nothing,
    /// It tells them apart, and so can take more sort keys.
    Rows,
    /// Its frames take them together, yet their order shows.
    OrderedPeers,
}

fn ties_in(call: &mut WindowFunction, input: &Node) -> Result<Ties> {
    let frame = &mut call.params.window_frame;
    let by_frame =
        if frame.units == WindowFrameUnits::Rows { Ties::Rows } else { Ties::OrderedPeers };
    let is_whole = frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded();
    Ok(match &call.fun {
        WindowFunctionDefinition::AggregateUDF(function) => {
            match ignores_order(function, &call.params.args, input)? {
                true if is_whole || by_frame != Ties::Rows => Ties::Nothing,
                false if call.params.distinct => {
                    return Err(refused(format_args!(
                        "call {}(DISTINCT …) over a window",
                        function.name()
                    )));
                }
                _ => by_frame,
            }
        }
        WindowFunctionDefinition::WindowUDF(function)
            if all_default_window_functions().contains(function) =>
        {
            match function.name() {
                "rank" | "dense_rank" | "percent_rank" | "cume_dist" => Ties::Nothing,
                "row_number" | "ntile" | "lag" | "lead" => {
                    *frame = WindowFrame::new(Some(true));
                    Ties::Rows
                }
                _ => by_frame,
            }
        }
        WindowFunctionDefinition::WindowUDF(_) => Ties::OrderedPeers,
    })
}

impl Builder<'_> {
    pub(super) fn window(&mut self, plan: &logical::Window) -> Result<Lowered> {
        let mut input = self.lower(&plan.input)?;
        let mut calls = Vec::new();
        for call in self.exprs(&plan.window_expr, plan.input.schema(), &mut input)? {
            let Expr::WindowFunction(mut call) = call else {
                return Err(Error::bug("a window is no call"));
            };
            let keys = self.extend(&mut input.node, call.params.partition_by.clone())?;
            let keys = keys.into_iter().unique().collect_vec();
            call.params.partition_by = keys.iter().map(ident).collect();
            calls.push((self.name(), keys, *call));
        }
        input.columns.extend(calls.iter().map(|(name, ..)| name.clone()));
        while let Some((_, keys, first)) = calls.first().cloned() {
            let is_alike = |(_, own, call): &mut (Name, Vec<Name>, WindowFunction)| {
                *own == keys && call.params.order_by == first.params.order_by
            };
            let alike =
                calls.extract_if(.., is_alike).map(|(name, _, call)| (name, call)).collect();
            let window = self.one_window(&input.node, keys, &first, alike)?;
            input.node = self.node(Op::Window(window), [input.node])?;
        }
        Ok(input)
    }

    /// Of `calls` that have the partitions and the order of `first`.
    fn one_window(
        &mut self,
        input: &Node,
        keys: Vec<Name>,
        first: &WindowFunction,
        calls: Vec<(Name, WindowFunction)>,
    ) -> Result<Window> {
        let (partitions, order) = (&first.params.partition_by, &first.params.order_by);
        let ties = ties(input, partitions.iter().chain(order.iter().map(|key| &key.expr)));
        let by_row = |mut call: WindowFunction, name: Name| {
            call.params.partition_by = partitions.clone();
            call.params.order_by = [&order[..], &ties].concat();
            Expr::from(call).alias(name)
        };
        let mut window = Window { keys, by_row: vec![], by_peers: vec![], relies_on_order: false };
        for (name, mut call) in calls {
            match ties_in(&mut call, input)? {
                Ties::Rows => window.by_row.push(by_row(call, name)),
                other => {
                    window.relies_on_order |= other == Ties::OrderedPeers && !ties.is_empty();
                    window.by_peers.push(Expr::from(call).alias(name));
                }
            }
        }
        // It is there only to have the rows sorted.
        if window.relies_on_order
            && window.by_row.is_empty()
            && let Expr::WindowFunction(mut number) = row_number()
        {
            number.params.window_frame = WindowFrame::new(Some(true));
            window.by_row.push(by_row(*number, self.name()));
        }
        Ok(window)
    }
}
