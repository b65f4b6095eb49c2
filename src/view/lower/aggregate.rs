//! Splits an aggregate into totals that can be brought up to date, and makes its other calls repeatable.
//!
//! `avg(x)` becomes a sum and a count, and a projection above that divides them.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::functions_aggregate::all_default_aggregate_functions;
use datafusion::functions_aggregate::expr_fn::first_value;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{
    self as logical, AggregateUDF, Expr, GroupingSet, SortExpr, cast, ident, lit, when,
};
use itertools::Itertools;

use super::builder::{Builder, Lowered, ties, type_of};
use crate::model::{Error, Result};
use crate::view::function::{Helper, in_order};
use crate::view::node::{Aggregate, Name, Node, Op, Total, TotalKind};

/// The name of `function`, if it is DataFusion's own. A session may have another by that name.
fn built_in(function: &AggregateUDF) -> &str {
    let is_built_in = all_default_aggregate_functions().iter().any(|own| **own == *function);
    if is_built_in { function.name() } else { "" }
}

/// Whether `function` gives the same result for rows in any order.
pub(super) fn ignores_order(
    function: &AggregateUDF,
    arguments: &[Expr],
    input: &Node,
) -> Result<bool> {
    let types: Vec<DataType> =
        arguments.iter().map(|argument| type_of(argument, input)).try_collect()?;
    let is_exact = |kind: &DataType| !kind.is_floating() && !kind.is_nested();
    Ok(match built_in(function) {
        "count" | "regr_count" | "approx_distinct" | "bool_and" | "bool_or" | "bit_and"
        | "bit_or" | "bit_xor" => true,
        "sum" | "avg" | "min" | "max" | "median" => types.iter().all(is_exact),
        _ => false,
    })
}

/// The calls of one aggregate, as they are lowered.
struct Calls<'a> {
    input: &'a Node,
    ties: Vec<SortExpr>,
    totals: Vec<Total>,
    others: Vec<Expr>,
}

impl<'a> Calls<'a> {
    fn new(builder: &mut Builder, input: &'a Node, keys: &[Name]) -> Self {
        let keys = keys.iter().map(ident).collect_vec();
        let rows = Total { name: builder.name(), kind: TotalKind::Count, of: lit(1_i64) };
        Self { input, ties: ties(input, &keys), totals: vec![rows], others: vec![] }
    }

    fn total(&mut self, builder: &mut Builder, kind: TotalKind, of: Expr) -> Expr {
        if let Some(known) = self.totals.iter().find(|total| total.kind == kind && total.of == of) {
            return ident(&known.name);
        }
        let name = builder.name();
        self.totals.push(Total { name: name.clone(), kind, of });
        ident(name)
    }

    /// The result of `call`, from the aggregate's columns.
    fn add(&mut self, builder: &mut Builder, mut call: AggregateFunction) -> Result<Expr> {
        if let Some(result) = self.as_totals(builder, &call)? {
            return Ok(result);
        }
        let call = match built_in(&call.func) {
            _ if ignores_order(&call.func, &call.params.args, self.input)? => {
                Expr::AggregateFunction(call)
            }
            // All such calls break ties alike, so that their values are of one row.
            "first_value" | "last_value" => {
                let is_new =
                    |tie: &&SortExpr| call.params.order_by.iter().all(|key| key.expr != tie.expr);
                let ties = self.ties.iter().filter(is_new).cloned().collect_vec();
                call.params.order_by.extend(ties);
                Expr::AggregateFunction(call)
            }
            "" | "array_agg" | "string_agg" | "nth_value" if !call.params.distinct => {
                in_order(call, &self.ties)
            }
            _ => in_order(call, &[]),
        };
        let name = builder.name();
        self.others.push(call.alias(&name));
        Ok(ident(name))
    }

    fn as_totals(
        &mut self,
        builder: &mut Builder,
        call: &AggregateFunction,
    ) -> Result<Option<Expr>> {
        use DataType as D;
        use TotalKind as T;
        let ([argument], name) = (&call.params.args[..], built_in(&call.func)) else {
            return Ok(None);
        };
        let kind = type_of(argument, self.input)?;
        if call.params.distinct && !matches!(name, "min" | "max" | "bool_and" | "bool_or") {
            return Ok(None);
        }
        let value = match &call.params.filter {
            Some(filter) => when(Expr::clone(filter), argument.clone()).end()?,
            None => argument.clone(),
        };
        let mut total = |kind, of: &Expr| self.total(builder, kind, of.clone());
        let extreme = if name == "min" { T::Least } else { T::Greatest };
        let (values, result) = match (name, &kind) {
            ("count", _) => return Ok(Some(total(T::Count, &value))),
            ("bool_and" | "min", D::Boolean) => {
                let falses = when(!value.clone(), lit(true)).end()?;
                (total(T::Count, &value), total(T::Count, &falses).eq(lit(0_i64)))
            }
            ("bool_or" | "max", D::Boolean) => {
                let trues = when(value.clone(), lit(true)).end()?;
                (total(T::Count, &value), total(T::Count, &trues).gt(lit(0_i64)))
            }
            ("min" | "max", D::Float32 | D::Float64) => {
                let rank = total(extreme, &Helper::Rank.of([cast(value, D::Float64)]));
                return Ok(Some(cast(Helper::OfRank.of([rank]), kind)));
            }
            ("min" | "max", _) if is_plain(&kind) => return Ok(Some(total(extreme, &value))),
            ("sum", D::Int64 | D::Decimal128(..)) => {
                (total(T::Count, &value), total(T::Sum, &value))
            }
            ("sum", D::Float64) => {
                (total(T::Count, &value), Helper::Rounded.of([total(T::ExactSum, &value)]))
            }
            ("avg", D::Float64) => {
                let (count, sum) = (total(T::Count, &value), total(T::ExactSum, &value));
                (count.clone(), Helper::Rounded.of([sum]) / cast(count, D::Float64))
            }
            // Both a quotient and a mean have four more decimals, and are cut off there.
            ("avg", D::Decimal128(_, 0..=34)) => {
                let (count, sum) = (total(T::Count, &value), total(T::Sum, &value));
                let mean = sum / cast(count.clone(), D::Decimal128(20, 0));
                (count, cast(mean, call.func.return_type(&[kind])?))
            }
            _ => return Ok(None),
        };
        // A total from which all values were taken is zero, not NULL.
        Ok(Some(when(values.gt(lit(0_i64)), result).end()?))
    }
}

/// Whether values of this type have one order, in which only equal ones tie.
fn is_plain(kind: &DataType) -> bool {
    let is_binary = matches!(kind, DataType::Binary | DataType::LargeBinary | DataType::BinaryView);
    let is_interval = matches!(kind, DataType::Interval(_));
    (kind.is_primitive() && !kind.is_floating() && !is_interval) || kind.is_string() || is_binary
}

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
        let mut lowered = Calls::new(self, &input.node, &keys);
        let mut results = columns.drain(..).map(ident).collect_vec();
        for call in calls {
            let Expr::AggregateFunction(call) = call else {
                return Err(Error::bug("an aggregate is no call"));
            };
            results.push(lowered.add(self, call)?);
        }
        let Calls { totals, others, .. } = lowered;
        let aggregate = Aggregate { keys, sets, totals, calls: others, is_summary: false };
        self.finish(input.node, aggregate, results)
    }

    fn finish(
        &mut self,
        mut input: Arc<Node>,
        mut aggregate: Aggregate,
        results: Vec<Expr>,
    ) -> Result<Lowered> {
        // Totals of one expression share it.
        let arguments = aggregate.totals[1..].iter().map(|total| total.of.clone()).collect();
        for (total, name) in
            aggregate.totals[1..].iter_mut().zip(self.extend(&mut input, arguments)?)
        {
            total.of = ident(name);
        }
        let is_flat =
            |key: &Name| input.type_of(key).is_ok_and(|kind| !kind.is_nested() && !kind.is_null());
        aggregate.is_summary = aggregate.calls.is_empty()
            && aggregate.sets.is_none()
            && aggregate.keys.iter().all(is_flat);
        let node = self.node(Op::Aggregate(aggregate), [input])?;
        self.select(node, results)
    }

    /// One row without columns if `input` has any.
    pub(super) fn any_row(&mut self, mut input: Lowered) -> Result<Lowered> {
        let keys = self.extend(&mut input.node, vec![lit(true)])?;
        let totals = Calls::new(self, &input.node, &keys).totals;
        let aggregate = Aggregate { keys, sets: None, totals, calls: vec![], is_summary: false };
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
        let (totals, name) = (Calls::new(self, &rows.node, &[]).totals, self.name());
        let result = Helper::Single.of([ident(&name), ident(&totals[0].name)]);
        let calls = vec![first_value(value, vec![]).alias(name)];
        let aggregate = Aggregate { keys: vec![], sets: None, totals, calls, is_summary: false };
        self.finish(rows.node, aggregate, vec![result])
    }
}
