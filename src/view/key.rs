//! Finds columns in which no two of a view's rows agree. They may be NULL.

use datafusion::common::{JoinType, ScalarValue};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, Operator, ident};
use itertools::Itertools;

use super::node::{Name, Node, Op, Scan, Window};

/// Bounds the work for a long chain of joins.
const MOST_KEYS: usize = 16;

/// The keys of `node`, best first. An empty one says that it has at most one row.
pub(super) fn keys_of(node: &Node, of_scan: &dyn Fn(&Scan) -> Option<Vec<Name>>) -> Vec<Vec<Name>> {
    let node = node.stands_for.as_deref().unwrap_or(node);
    let of_input = |at: usize| keys_of(&node.inputs[at], of_scan);
    let keys = match &node.op {
        Op::Scan(scan) => Vec::from_iter(of_scan(scan)),
        Op::Constant(_) | Op::Union | Op::Unnest(..) | Op::Recursive { .. } => vec![],
        Op::Window(_) | Op::Top(_) => of_input(0),
        Op::Aggregate(aggregate) => {
            Vec::from_iter(aggregate.sets.is_none().then(|| aggregate.keys.clone()))
        }
        Op::Project(columns) => {
            let named = |old: &Name| {
                columns.iter().find(|(_, expr)| *expr == ident(old)).map(|(new, _)| new.clone())
            };
            of_input(0).iter().filter_map(|key| key.iter().map(named).collect()).collect()
        }
        Op::Filter(predicate) => {
            let firsts = split_conjunction(predicate)
                .into_iter()
                .filter_map(|test| first_rows_of(test, &node.inputs[0], "row_number"))
                .filter(|(_, rows)| *rows == 1)
                .map(|(window, _)| window.keys.clone())
                .filter(|keys| keys.iter().all(|key| node.has(key)));
            firsts.chain(of_input(0)).collect()
        }
        Op::Join(join) if matches!(join.kind, JoinType::Inner | JoinType::Left) => {
            let keys = [of_input(0), of_input(1)];
            let is_joined =
                |side: usize, name: &Name| join.on.iter().any(|pair| pair[side] == *name);
            let matches_once = |side: usize| {
                keys[side].iter().any(|key| key.iter().all(|name| is_joined(side, name)))
            };
            let is_inner = join.kind == JoinType::Inner;
            let left = keys[0].iter().filter(|_| matches_once(1)).cloned();
            let right = keys[1].iter().filter(|_| is_inner && matches_once(0)).cloned();
            let both =
                keys[0].iter().cartesian_product(&keys[1]).map(|(a, b)| [&a[..], b].concat());
            let found = left.chain(right).chain(both).collect_vec();
            // In an inner join, either side's column will do.
            let twin = |name: &Name| {
                let pair = join.on.iter().find(|pair| is_inner && pair.contains(name));
                pair.map_or(name, |pair| &pair[usize::from(pair[0] == *name)]).clone()
            };
            let twins = found.iter().map(|key| key.iter().map(twin).collect_vec()).collect_vec();
            [found, twins].concat()
        }
        Op::Join(join) if join.kind == JoinType::Full => vec![],
        Op::Join(_) => of_input(0),
    };
    keys.into_iter().sorted_by_key(Vec::len).take(MOST_KEYS).collect()
}

/// The window that `below` is a projection of, and the greatest result of its `function` that `test` keeps.
pub(super) fn first_rows_of<'a>(
    test: &Expr,
    mut below: &'a Node,
    function: &str,
) -> Option<(&'a Window, u64)> {
    let Expr::BinaryExpr(test) = test else { return None };
    let rows = match (test.op, test.right.as_literal()?) {
        (Operator::Eq | Operator::LtEq, ScalarValue::UInt64(Some(last))) => *last,
        (Operator::Lt, ScalarValue::UInt64(Some(next))) => next.checked_sub(1)?,
        _ => return None,
    };
    let mut name = test.left.try_as_col()?.name.clone();
    while let Op::Project(columns) = &below.op {
        name = columns.iter().find(|(own, _)| *own == name)?.1.try_as_col()?.name.clone();
        below = &below.inputs[0];
    }
    let Op::Window(window) = &below.op else { return None };
    let is_tested = |call: &Expr| {
        matches!(call, Expr::Alias(alias) if alias.name == name
            && matches!(&*alias.expr, Expr::WindowFunction(call) if call.fun.name() == function))
    };
    window.by_row.iter().chain(&window.by_peers).any(is_tested).then_some((window, rows))
}

/// Whether `column` of `node` is a table's required one, and no operator pads it.
pub(super) fn is_never_null(
    node: &Node,
    column: &str,
    is_required: &dyn Fn(&Scan, &str) -> bool,
) -> bool {
    let node = node.stands_for.as_deref().unwrap_or(node);
    let of = |at: usize, column: &str| {
        node.inputs[at].has(column) && is_never_null(&node.inputs[at], column, is_required)
    };
    match &node.op {
        Op::Scan(scan) => scan
            .columns
            .iter()
            .any(|(name, field)| name == column && is_required(scan, field.name())),
        Op::Project(columns) => columns.iter().any(|(name, expr)| {
            name == column && expr.try_as_col().is_some_and(|own| of(0, &own.name))
        }),
        Op::Join(join) if join.kind == JoinType::Inner => of(0, column) || of(1, column),
        Op::Join(join) => join.kind != JoinType::Full && of(0, column),
        Op::Aggregate(aggregate) => aggregate.keys.iter().any(|key| key == column) && of(0, column),
        Op::Filter(_) | Op::Window(_) | Op::Top(_) => of(0, column),
        Op::Constant(_) | Op::Union | Op::Unnest(..) | Op::Recursive { .. } => false,
    }
}
