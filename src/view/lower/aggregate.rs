//! Splits an aggregate into totals that can be brought up to date, and makes its other calls repeatable.
//!
//! `avg(x)` becomes a sum and a count, and a projection above that divides them.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion::functions_aggregate::all_default_aggregate_functions;
use datafusion::functions_aggregate::expr_fn::first_value;
use datafusion::logical_expr::expr::{AggregateFunction, NullTreatment};
use datafusion::logical_expr::{
    self as logical, AggregateUDF, Expr, GroupingSet, SortExpr, cast, ident, lit, when,
};
use itertools::Itertools;

use super::builder::{Builder, Lowered, ties, type_of};
use crate::model::{Error, Result};
use crate::request::substitute;
use crate::view::function::{Helper, Least, in_order};
use crate::view::node::{Aggregate, Name, Node, Op, Total, TotalKind, kept};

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
pub(super) struct Calls<'a> {
    input: &'a Node,
    keys: Vec<Name>,
    ties: Vec<SortExpr>,
    totals: Vec<Total>,
    others: Vec<Expr>,
}

impl<'a> Calls<'a> {
    pub fn new(builder: &mut Builder, input: &'a Node, keys: Vec<Name>) -> Self {
        let ties = ties(input, &keys.iter().map(ident).collect_vec());
        let rows = Total { name: builder.name(), kind: TotalKind::Count, of: vec![lit(1_i64)] };
        Self { input, keys, ties, totals: vec![rows], others: vec![] }
    }

    pub fn into_aggregate(self) -> Aggregate {
        let Self { keys, totals, others, .. } = self;
        Aggregate { keys, sets: None, totals, calls: others, is_summary: false }
    }

    /// Whether a group has rows.
    pub fn has_rows(&self) -> Expr {
        ident(&self.totals[0].name).gt(lit(0_i64))
    }

    /// The column with this total. That of a least row is a struct.
    fn total(&mut self, builder: &mut Builder, kind: TotalKind, of: Vec<Expr>) -> Expr {
        if let Some(known) = self.totals.iter().find(|total| total.kind == kind && total.of == of) {
            return ident(&known.name);
        }
        let name = builder.name();
        self.totals.push(Total { name: name.clone(), kind, of });
        ident(name)
    }

    /// `value` of a group's first row in `order`, or of its last, if totals can keep such rows.
    pub fn of_first_row(
        &mut self,
        builder: &mut Builder,
        value: &Expr,
        order: &[SortExpr],
        is_reversed: bool,
    ) -> Result<Option<Expr>> {
        let order =
            order.iter().chain(&self.ties).unique_by(|key| &key.expr).cloned().collect_vec();
        let column = |key: &SortExpr| {
            let options = SortOptions::new(key.asc == is_reversed, key.nulls_first != is_reversed);
            Ok::<_, Error>((type_of(&key.expr, self.input)?, options))
        };
        let columns: Vec<_> = order.iter().map(column).try_collect()?;
        let kinds = self.input.schema.fields().iter().map(|field| field.data_type());
        if order.is_empty() || !kinds.chain(columns.iter().map(|(kind, _)| kind)).all(Least::takes)
        {
            return Ok(None);
        }
        let exprs = order.into_iter().map(|key| key.expr).collect_vec();
        let least = TotalKind::Least(Least { columns, skips_nulls: false });
        let row = self.total(builder, least, exprs.clone());
        let in_row = |column: &datafusion::common::Column| {
            let own = ident(&column.name);
            let at =
                exprs.iter().position(|expr| *expr == own && !self.keys.contains(&column.name));
            Ok(at.map_or(own, |at| Least::column(row.clone(), at)))
        };
        Ok(Some(substitute(value.clone(), in_row)?))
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

    /// That of the doubles `value`, as a whole population or as a sample.
    fn variance(&mut self, builder: &mut Builder, value: Expr, is_sample: bool) -> Result<Expr> {
        let count = self.total(builder, TotalKind::Count, vec![value.clone()]);
        let sum = self.total(builder, TotalKind::ExactSum, vec![value.clone()]);
        let squares = self.total(builder, TotalKind::ExactSum, vec![value.clone(), value]);
        let free = count.clone() - lit(i64::from(is_sample));
        let pairs = cast(count.clone(), DataType::Float64) * cast(free.clone(), DataType::Float64);
        Ok(when(free.gt(lit(0_i64)), Helper::Spread.of([sum, squares, count]) / pairs).end()?)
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
        let takes_all_rows = call.params.filter.is_none()
            && call.params.null_treatment != Some(NullTreatment::IgnoreNulls);
        if matches!(name, "first_value" | "last_value") && takes_all_rows && Least::takes(&kind) {
            let first =
                self.of_first_row(builder, argument, &call.params.order_by, name == "last_value")?;
            return Ok(first.map(|first| when(self.has_rows(), first).end()).transpose()?);
        }
        if call.params.distinct && !matches!(name, "min" | "max" | "bool_and" | "bool_or") {
            return Ok(None);
        }
        let value = match &call.params.filter {
            Some(filter) => when(Expr::clone(filter), argument.clone()).end()?,
            None => argument.clone(),
        };
        if matches!(name, "var" | "var_pop" | "stddev" | "stddev_pop") && kind == D::Float64 {
            let variance = self.variance(builder, value, !name.ends_with("_pop"))?;
            return Ok(Some(if name.starts_with("var") {
                variance
            } else {
                Helper::Root.of([variance])
            }));
        }
        let mut total = |kind, of: &Expr| self.total(builder, kind, vec![of.clone()]);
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
            ("min" | "max", _) if Least::takes(&kind) => {
                let columns = vec![(kind, SortOptions::new(name == "max", true))];
                let row = total(T::Least(Least { columns, skips_nulls: true }), &value);
                return Ok(Some(Least::column(row, 0)));
            }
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
            let Expr::AggregateFunction(call) = call else {
                return Err(Error::bug("an aggregate is no call"));
            };
            results.push(lowered.add(self, call)?);
        }
        let aggregate = Aggregate { sets, ..lowered.into_aggregate() };
        self.finish(input.node, aggregate, results)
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

        let is_flat =
            |key: &str| input.type_of(key).is_ok_and(|kind| !kind.is_nested() && !kind.is_null());
        let of_sets = aggregate.sets.iter().flat_map(|(sets, _)| sets.column_refs());
        let is_summary = aggregate.calls.is_empty()
            && of_sets.map(|column| &column.name).chain(&aggregate.keys).all(|key| is_flat(key));
        aggregate.is_summary = is_summary;
        let least_rows = aggregate.totals.iter().filter_map(|total| match &total.kind {
            TotalKind::Least(least) => Some((total.name.clone(), least.row(ident(&total.name)))),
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
