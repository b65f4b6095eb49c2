//! Splits an aggregate into totals that can be brought up to date, and makes its other calls repeatable.
//!
//! `avg(x)` becomes a sum and a count, and a projection above that divides them.

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion::functions_aggregate::all_default_aggregate_functions;
use datafusion::logical_expr::expr::{AggregateFunction, NullTreatment};
use datafusion::logical_expr::{AggregateUDF, Expr, SortExpr, cast, ident, lit, when};
use itertools::Itertools;

use super::builder::{Builder, ties, type_of};
use crate::model::{Error, Result};
use crate::request::substitute;
use crate::view::function::{Depth, Helper, Least, in_order};
use crate::view::node::{Aggregate, Name, Node, Total, TotalKind};

/// The name of `function`, if it is DataFusion's own. A session may have another by that name.
pub(super) fn built_in(function: &AggregateUDF) -> &str {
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

/// The total that keeps a group's first rows.
pub(super) struct FirstRows {
    pub name: Name,
    /// What each row holds.
    exprs: Vec<Expr>,
    keys: Vec<Name>,
}

impl FirstRows {
    /// The input's `column` in such a row.
    pub fn column(&self, column: &Name) -> Expr {
        let own = ident(column);
        let at = self.exprs.iter().position(|expr| *expr == own && !self.keys.contains(column));
        at.map_or(own, |at| Least::column(ident(&self.name), at))
    }

    pub fn width(&self) -> usize {
        self.exprs.len()
    }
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

    /// How many rows a group has.
    pub fn rows(&self) -> Expr {
        ident(&self.totals[0].name)
    }

    pub fn has_rows(&self) -> Expr {
        self.rows().gt(lit(0_i64))
    }

    /// The column with this total. That of a least row is a struct.
    fn total(&mut self, builder: &mut Builder, kind: TotalKind, of: Vec<Expr>) -> Expr {
        ident(self.name_of_total(builder, kind, of))
    }

    fn name_of_total(&mut self, builder: &mut Builder, kind: TotalKind, of: Vec<Expr>) -> Name {
        if let Some(known) = self.totals.iter().find(|total| total.kind == kind && total.of == of) {
            return known.name.clone();
        }
        let name = builder.name();
        self.totals.push(Total { name: name.clone(), kind, of });
        name
    }

    /// A group's first rows in `order`, or its last, if totals can keep such rows.
    pub fn first_rows(
        &mut self,
        builder: &mut Builder,
        order: &[SortExpr],
        is_reversed: bool,
        depth: Depth,
    ) -> Result<Option<FirstRows>> {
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
        let least = TotalKind::Least(Least { columns, skips_nulls: false, depth });
        let name = self.name_of_total(builder, least, exprs.clone());
        Ok(Some(FirstRows { name, exprs, keys: self.keys.clone() }))
    }

    /// The result of `call`, from the aggregate's columns.
    pub fn add(&mut self, builder: &mut Builder, call: Expr) -> Result<Expr> {
        let Expr::AggregateFunction(mut call) = call else {
            return Err(Error::bug("an aggregate is no call"));
        };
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
            let (order, is_last) = (&call.params.order_by, name == "last_value");
            let Some(first) = self.first_rows(builder, order, is_last, Depth::ONE)? else {
                return Ok(None);
            };
            let value = substitute(argument.clone(), |column| Ok(first.column(&column.name)))?;
            return Ok(Some(when(self.has_rows(), value).end()?));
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
                let least = Least { columns, skips_nulls: true, depth: Depth::ONE };
                let row = total(T::Least(least), &value);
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
