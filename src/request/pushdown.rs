//! Works out how far down each filter can go without changing the result.
//!
//! Before rows are compared, a filter must treat both sides alike: otherwise an unchanged row
//! with a NULL would lose its twin and surface as a delete. Before rows are paired, it may read
//! only the key: otherwise an update would lose a half and change its label.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use iceberg::spec::NestedFieldRef;
use itertools::Itertools;

use super::filters::{Conjunct, Rule, column_names};
use super::key_set::KeySet;
use super::query::Query;
use crate::model::{
    Comparison, Pairing, PruningPredicate, Side, Sides, Value, arrow_type, ordered_type,
};

/// What a query's filters let the planner leave out.
pub(crate) struct Pushdown {
    /// The table's top-level columns.
    pub columns: Vec<NestedFieldRef>,
    /// A row that fails this can be dropped from both sides before they are compared.
    pub both_sides: PruningPredicate,
    /// What a row must pass once it is known to be a change.
    pub one_side: Sides<PruningPredicate>,
    /// What a key-only row must pass, each with the fields that must be in its key for that.
    pub key_only: Vec<(Vec<i32>, PruningPredicate)>,
    /// By step, whether any row of a side can be output.
    pub wanted: Vec<Sides<bool>>,
    /// As [`Query::doubts_bounds`].
    pub doubts_bounds: bool,
}

impl Query {
    /// The table columns that `expr` reads, if it reads nothing else.
    fn table_fields(expr: &Expr, columns: &[NestedFieldRef]) -> Option<Vec<i32>> {
        let id =
            |name: &str| columns.iter().find(|column| column.name == name).map(|column| column.id);
        column_names(expr).into_iter().map(id).collect()
    }

    /// The conjuncts that read only table columns, with those.
    pub fn on_table(&self) -> impl Iterator<Item = (&Conjunct, Vec<i32>)> {
        let columns = self.output.table_columns();
        self.filters
            .conjuncts
            .iter()
            .filter_map(|conjunct| Some((conjunct, Self::table_fields(&conjunct.expr, columns)?)))
    }

    /// The conjuncts that can be applied to both sides, as to deletes, before they are compared.
    pub fn before_comparing(&self) -> impl Iterator<Item = &Conjunct> {
        let keeps_pairs_whole = |ids: &[i32]| match &self.output.pairing {
            Pairing::None => true,
            Pairing::Key(key) => ids.iter().all(|id| key.contains(id)),
            Pairing::RowId => ids.is_empty(),
        };
        self.on_table().filter(move |(_, ids)| keeps_pairs_whole(ids)).map(|(conjunct, _)| conjunct)
    }

    fn test(&self, conjuncts: Vec<&Conjunct>, side: Side) -> PruningPredicate {
        let filter_option =
            self.filters.filter_option.iter().map(|expr| to_test(expr, &self.table_columns));
        let conjuncts = conjuncts
            .into_iter()
            .map(|c| to_test(&c.expr, &self.table_columns).keeping(c.rule.on(side)));
        PruningPredicate::And(filter_option.chain(conjuncts).collect())
    }

    /// What a row must pass to be worth comparing.
    pub fn both_sides_test(&self) -> PruningPredicate {
        self.test(self.before_comparing().collect(), Side::Delete)
    }

    /// What a change must pass to be output.
    pub fn one_side_test(&self, side: Side) -> PruningPredicate {
        self.test(self.on_table().map(|(conjunct, _)| conjunct).collect(), side)
    }

    pub fn pushdown(&self, wanted: Vec<Sides<bool>>) -> Pushdown {
        let filter_option = self.filters.filter_option.iter().filter_map(|expr| {
            Some((
                Self::table_fields(expr, &self.table_columns)?,
                to_test(expr, &self.table_columns),
            ))
        });
        let keeping = self.on_table().filter(|(conjunct, _)| conjunct.rule == Rule::KeepDeletes);
        let conjuncts = keeping.map(|(c, ids)| {
            (ids, to_test(&c.expr, &self.table_columns).keeping(c.rule.on(Side::Delete)))
        });
        Pushdown {
            columns: self.table_columns.clone(),
            both_sides: self.both_sides_test(),
            one_side: Sides::from_fn(|side| self.one_side_test(side)),
            key_only: filter_option.chain(conjuncts).collect(),
            wanted,
            doubts_bounds: self.doubts_bounds,
        }
    }
}

/// Whether `expr` has a result for every row. One that may not, such as a cast of text, must not
/// meet the unchanged rows of a rewrite.
pub(crate) fn cannot_fail(expr: &Expr, columns: &[NestedFieldRef]) -> bool {
    let may_fail = |expr: &Expr| {
        Ok(match expr {
            Expr::BinaryExpr(binary) => {
                !binary.op.is_logic_operator() && binary.op.negate().is_none()
            }
            Expr::ScalarFunction(call) => call.name() != "get_field",
            Expr::Cast(_) => column(expr, columns).is_none(),
            Expr::Negative(_) | Expr::SimilarTo(_) | Expr::HigherOrderFunction(_) => true,
            _ => false,
        })
    };
    matches!(expr.exists(may_fail), Ok(false))
}

fn to_test(expr: &Expr, columns: &[NestedFieldRef]) -> PruningPredicate {
    let test = |expr: &Expr| to_test(expr, columns);
    let not = |test: PruningPredicate| PruningPredicate::Not(Box::new(test));
    let not_if = |negated: bool, test: PruningPredicate| if negated { not(test) } else { test };
    let is = |expr: &Expr, result| PruningPredicate::Is(Box::new(test(expr)), result);
    let compare = |left: &Expr, op, right: &Expr| {
        comparison(left, op, right, columns).unwrap_or(PruningPredicate::Unknown)
    };
    let is_null = |expr: &Expr| {
        column(expr, columns)
            .map_or(PruningPredicate::Unknown, |(id, _)| PruningPredicate::IsNull(id))
    };
    match expr {
        Expr::Literal(ScalarValue::Boolean(result), _) => PruningPredicate::Constant(*result),
        Expr::Column(_) => compare(expr, Operator::Eq, &Expr::Literal(true.into(), None)),
        Expr::Alias(alias) => test(&alias.expr),
        Expr::Not(inner) => not(test(inner)),
        Expr::IsNull(inner) => is_null(inner),
        Expr::IsNotNull(inner) => not(is_null(inner)),
        Expr::IsTrue(inner) => is(inner, Some(true)),
        Expr::IsFalse(inner) => is(inner, Some(false)),
        Expr::IsUnknown(inner) => is(inner, None),
        Expr::IsNotTrue(inner) => not(is(inner, Some(true))),
        Expr::IsNotFalse(inner) => not(is(inner, Some(false))),
        Expr::IsNotUnknown(inner) => not(is(inner, None)),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
            PruningPredicate::And(vec![test(left), test(right)])
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            PruningPredicate::Or(vec![test(left), test(right)])
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match (left.as_literal(), op.swap()) {
            (Some(_), Some(swapped)) => compare(right, swapped, left),
            _ => compare(left, *op, right),
        },
        Expr::Between(range) => {
            let ends = [(Operator::GtEq, &range.low), (Operator::LtEq, &range.high)];
            not_if(
                range.negated,
                PruningPredicate::And(ends.map(|(op, end)| compare(&range.expr, op, end)).into()),
            )
        }
        Expr::InList(list) => {
            let one_by_one = || {
                let equals = |item| compare(&list.expr, Operator::Eq, item);
                PruningPredicate::Or(list.list.iter().map(equals).collect())
            };
            not_if(list.negated, one_of(&list.expr, &list.list, columns).unwrap_or_else(one_by_one))
        }
        Expr::ScalarFunction(call)
            if let Some(keys) = call.func.inner().downcast_ref::<KeySet>() =>
        {
            let field = call.args.first().and_then(|argument| column(argument, columns));
            match field.zip(keys.literals.clone()) {
                Some(((field_id, _), literals)) => PruningPredicate::OneOf { field_id, literals },
                None => PruningPredicate::Unknown,
            }
        }
        Expr::Like(like) if !like.case_insensitive && like.escape_char.is_none() => {
            let pattern = like.pattern.as_literal().and_then(|pattern| pattern.try_as_str()?);
            let prefix = pattern.and_then(|pattern| pattern.split(['%', '_', '\\']).next());
            let Some(((field_id, _), prefix)) = column(&like.expr, columns).zip(prefix) else {
                return PruningPredicate::Unknown;
            };
            // No UTF-8 string has the byte 0xFF, so this is above every string with the prefix.
            let ends = [(Comparison::AT_LEAST, &[][..]), (Comparison::AT_MOST, &[0xff])].map(
                |(accepts, tail)| PruningPredicate::Compare {
                    field_id,
                    accepts,
                    literal: Value::Bytes([prefix.as_bytes(), tail].concat().into()),
                },
            );
            not_if(
                like.negated,
                PruningPredicate::And(
                    ends.into_iter().chain([PruningPredicate::Unknown]).collect_vec(),
                ),
            )
        }
        _ => PruningPredicate::Unknown,
    }
}

/// The id and type of a primitive column, seen through a cast that keeps its [`Value`]s.
fn column(expr: &Expr, columns: &[NestedFieldRef]) -> Option<(i32, DataType)> {
    match expr {
        Expr::Column(name) => {
            let field = columns
                .iter()
                .find(|field| field.name == name.name && ordered_type(field).is_some())?;
            Some((field.id, arrow_type(&field.field_type)))
        }
        Expr::Cast(cast) => column(&cast.expr, columns)
            .filter(|(_, from)| keeps_values(from, cast.field.data_type())),
        _ => None,
    }
}

fn keeps_values(from: &DataType, to: &DataType) -> bool {
    use DataType as D;
    match (from, to) {
        (D::Int32, D::Int64) | (D::Float32, D::Float64) | (D::Utf8, D::Utf8View | D::LargeUtf8) => {
            true
        }
        (D::FixedSizeBinary(_), D::LargeBinary) => true,
        (D::Decimal128(narrow, from), D::Decimal128(wide, to)) => from == to && narrow <= wide,
        (D::Timestamp(from, Some(_)), D::Timestamp(to, Some(_))) => from == to,
        _ => from == to,
    }
}

/// `expr IN (items)`, if that is a column and constants other than NULL.
fn one_of(expr: &Expr, items: &[Expr], columns: &[NestedFieldRef]) -> Option<PruningPredicate> {
    let (field_id, data_type) = column(expr, columns)?;
    let values = items.iter().map(|item| value_as(item, &data_type)).collect::<Option<_>>()?;
    Some(PruningPredicate::one_of(field_id, values))
}

/// The value of a constant that compares with a column of `data_type` as it is stored.
fn value_as(expr: &Expr, data_type: &DataType) -> Option<Value> {
    let literal = expr.as_literal()?;
    Value::from_scalar(literal).filter(|_| keeps_values(data_type, &literal.data_type()))
}

fn comparison(
    left: &Expr,
    op: Operator,
    right: &Expr,
    columns: &[NestedFieldRef],
) -> Option<PruningPredicate> {
    let (field_id, data_type) = column(left, columns)?;
    let [less, equal, greater] = match op {
        Operator::Lt => [true, false, false],
        Operator::LtEq => [true, true, false],
        Operator::Eq | Operator::IsNotDistinctFrom | Operator::IsDistinctFrom => {
            [false, true, false]
        }
        Operator::NotEq => [true, false, true],
        Operator::GtEq => [false, true, true],
        Operator::Gt => [false, false, true],
        _ => return None,
    };
    let compare = PruningPredicate::Compare {
        field_id,
        accepts: Comparison { less, equal, greater },
        literal: value_as(right, &data_type)?,
    };
    Some(match op {
        Operator::IsNotDistinctFrom => PruningPredicate::Is(Box::new(compare), Some(true)),
        Operator::IsDistinctFrom => {
            PruningPredicate::Not(Box::new(PruningPredicate::Is(Box::new(compare), Some(true))))
        }
        _ => compare,
    })
}
