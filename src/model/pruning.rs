//! What a predicate could say of rows that are known only by their statistics.
//!
//! A pruner that asks only "can it be true?" would drop deletes for which a filter is NULL.
//! A [`PruningPredicate`] tracks true, false and NULL apart, so that it can also ask "can it be other
//! than false?". Every answer errs towards "possible".

use std::ops::BitAnd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::value::Value;

/// Which results of a predicate keep a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Keep {
    IfTrue,
    UnlessFalse,
}

/// The relations to a literal that a comparison accepts: `<=` is less and equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Comparison {
    pub less: bool,
    pub equal: bool,
    pub greater: bool,
}

impl Comparison {
    pub const AT_LEAST: Self = Self { less: false, equal: true, greater: true };
    pub const AT_MOST: Self = Self { less: true, equal: true, greater: false };
}

/// The relations to a literal that a column's values may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Orderings {
    pub less: bool,
    pub equal: bool,
    pub greater: bool,
    pub null: bool,
}

impl Orderings {
    pub const ANY: Self = Self { less: true, equal: true, greater: true, null: true };
}

/// What two sources of knowledge both allow.
impl BitAnd for Orderings {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self {
            less: self.less && other.less,
            equal: self.equal && other.equal,
            greater: self.greater && other.greater,
            null: self.null && other.null,
        }
    }
}

/// What statistics say of one column in a set of rows. Bounds need not be tight.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ColumnBounds {
    pub lower: Option<Value>,
    pub upper: Option<Value>,
    pub may_have_nulls: bool,
    pub may_have_values: bool,
}

impl ColumnBounds {
    pub const UNKNOWN: Self =
        Self { lower: None, upper: None, may_have_nulls: true, may_have_values: true };

    /// From bounds that leave no NaN out, and the NULLs among `rows` rows.
    pub fn new(lower: Option<Value>, upper: Option<Value>, nulls: Option<u64>, rows: u64) -> Self {
        // Writers disagree on the sign of a zero bound.
        let widen = |bound: Option<Value>, zero: f64| match bound {
            Some(bound) if bound.as_float() == Some(0.0) => Some(Value::float(zero)),
            bound => bound,
        };
        let may_have_values = nulls != Some(rows) || lower.is_some();
        let ordered = lower.is_none() || upper.is_none() || lower <= upper;
        Self {
            lower: widen(lower, -0.0).filter(|_| ordered),
            upper: widen(upper, 0.0).filter(|_| ordered),
            may_have_nulls: nulls != Some(0),
            may_have_values,
        }
    }

    /// Of rows that all hold `value`.
    pub fn constant(value: Option<&Value>) -> Self {
        Self::new(value.cloned(), value.cloned(), Some(value.is_none().into()), 1)
    }

    /// Without a literal, only the presence of values and NULLs is told.
    pub fn orderings(&self, literal: Option<&Value>) -> Orderings {
        let may = |bound: &Option<Value>, holds: fn(&Value, &Value) -> bool| {
            self.may_have_values && bound.as_ref().zip(literal).is_none_or(|(b, l)| holds(b, l))
        };
        Orderings {
            less: may(&self.lower, Value::lt),
            equal: may(&self.lower, Value::le) && may(&self.upper, Value::ge),
            greater: may(&self.upper, Value::gt),
            null: self.may_have_nulls,
        }
    }

    /// Whether both sets of rows may hold a common value, NULL included.
    pub fn overlaps(&self, other: &Self) -> bool {
        let above =
            |a: &Self, b: &Self| a.lower.as_ref().zip(b.upper.as_ref()).is_some_and(|(l, u)| l > u);
        let values = self.may_have_values && other.may_have_values;
        (self.may_have_nulls && other.may_have_nulls)
            || (values && !above(self, other) && !above(other, self))
    }
}

/// Knowledge about a set of rows: a manifest, file, row group or page.
pub(crate) trait Evidence {
    fn bounds(&self, field_id: i32) -> ColumnBounds;

    /// What is known besides, as from a partition's bucket.
    fn beyond_bounds(&self, _field_id: i32, _literal: Option<&Value>) -> Orderings {
        Orderings::ANY
    }
}

impl<F: Fn(i32) -> ColumnBounds> Evidence for F {
    fn bounds(&self, field_id: i32) -> ColumnBounds {
        self(field_id)
    }
}

/// The part of a SQL predicate that statistics can judge.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum PruningPredicate {
    /// May be true, false or NULL.
    Unknown,
    Constant(Option<bool>),
    Compare {
        field_id: i32,
        accepts: Comparison,
        literal: Value,
    },
    /// Equal to one of these literals, which are sorted.
    OneOf {
        field_id: i32,
        literals: Arc<[Value]>,
    },
    IsNull(i32),
    /// `IS TRUE`, `IS FALSE` or, for `None`, `IS UNKNOWN`.
    Is(Box<PruningPredicate>, Option<bool>),
    Not(Box<PruningPredicate>),
    And(Vec<PruningPredicate>),
    Or(Vec<PruningPredicate>),
}

/// The results that a test may have on some row.
#[derive(Clone, Copy)]
struct Outcomes {
    yes: bool,
    no: bool,
    null: bool,
}

impl Outcomes {
    fn of(result: Option<bool>) -> Self {
        Self { yes: result == Some(true), no: result == Some(false), null: result.is_none() }
    }

    fn not(self) -> Self {
        Self { yes: self.no, no: self.yes, null: self.null }
    }

    fn and(self, other: Self) -> Self {
        Self {
            yes: self.yes && other.yes,
            no: self.no || other.no,
            null: (self.null && (other.yes || other.null)) || (other.null && self.yes),
        }
    }
}

impl PruningPredicate {
    /// True of every row.
    pub const ALWAYS: PruningPredicate = PruningPredicate::And(Vec::new());

    /// `field IN (literals)`, judged with one look at the bounds however long the list is.
    pub fn one_of(field_id: i32, mut literals: Vec<Value>) -> PruningPredicate {
        literals.sort_unstable();
        literals.dedup();
        PruningPredicate::OneOf { field_id, literals: literals.into() }
    }

    /// True exactly where a row is kept.
    pub fn keeping(self, keep: Keep) -> PruningPredicate {
        match keep {
            Keep::IfTrue => self,
            Keep::UnlessFalse => {
                PruningPredicate::Not(Box::new(PruningPredicate::Is(Box::new(self), Some(false))))
            }
        }
    }

    /// True of every value that `summary` allows for the field.
    pub fn within(field_id: i32, summary: ColumnBounds) -> PruningPredicate {
        let bounds = [(summary.lower, Comparison::AT_LEAST), (summary.upper, Comparison::AT_MOST)]
            .into_iter()
            .filter_map(|(bound, accepts)| {
                Some(PruningPredicate::Compare { field_id, accepts, literal: bound? })
            });
        let values = summary.may_have_values.then(|| PruningPredicate::And(bounds.collect()));
        PruningPredicate::Or(
            values
                .into_iter()
                .chain(summary.may_have_nulls.then_some(PruningPredicate::IsNull(field_id)))
                .collect(),
        )
    }

    /// False only if no row that `evidence` describes can make this true.
    pub fn may_hold(&self, evidence: &impl Evidence) -> bool {
        self.outcomes(evidence).yes
    }

    /// The fields whose statistics matter, each once.
    pub fn field_ids(&self) -> Vec<i32> {
        let mut ids = match self {
            PruningPredicate::Unknown | PruningPredicate::Constant(_) => vec![],
            PruningPredicate::Compare { field_id, .. }
            | PruningPredicate::OneOf { field_id, .. }
            | PruningPredicate::IsNull(field_id) => {
                vec![*field_id]
            }
            PruningPredicate::Is(test, _) | PruningPredicate::Not(test) => test.field_ids(),
            PruningPredicate::And(tests) | PruningPredicate::Or(tests) => {
                tests.iter().flat_map(PruningPredicate::field_ids).collect()
            }
        };
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    /// How many values of the field it asks for by equality.
    pub fn sought_literals(&self, id: i32) -> usize {
        match self {
            PruningPredicate::Compare { field_id, accepts, .. } if *field_id == id => {
                (accepts.less == accepts.greater).into()
            }
            PruningPredicate::OneOf { field_id, literals } if *field_id == id => literals.len(),
            PruningPredicate::Is(test, _) | PruningPredicate::Not(test) => test.sought_literals(id),
            PruningPredicate::And(tests) | PruningPredicate::Or(tests) => {
                tests.iter().map(|test| test.sought_literals(id)).sum()
            }
            _ => 0,
        }
    }

    fn outcomes(&self, evidence: &impl Evidence) -> Outcomes {
        let always = Outcomes::of(Some(true));
        let orderings = |field_id: i32, literal: Option<&Value>| {
            evidence.bounds(field_id).orderings(literal) & evidence.beyond_bounds(field_id, literal)
        };
        match self {
            PruningPredicate::Unknown => Outcomes { yes: true, no: true, null: true },
            PruningPredicate::Constant(result) => Outcomes::of(*result),
            PruningPredicate::Compare { field_id, accepts, literal } => {
                let may = orderings(*field_id, Some(literal));
                let gives = |result: bool| {
                    (may.less && accepts.less == result)
                        || (may.equal && accepts.equal == result)
                        || (may.greater && accepts.greater == result)
                };
                Outcomes { yes: gives(true), no: gives(false), null: may.null }
            }
            PruningPredicate::OneOf { field_id, literals } => {
                let bounds = evidence.bounds(*field_id);
                let may = |literal| {
                    bounds.orderings(literal) & evidence.beyond_bounds(*field_id, literal)
                };
                let first =
                    literals.partition_point(|literal| Some(literal) < bounds.lower.as_ref());
                let is_within =
                    |literal: &&Value| bounds.upper.as_ref().is_none_or(|upper| *literal <= upper);
                let within = literals[first..].iter().take_while(is_within);
                let (any, found) =
                    (may(None), within.map(|literal| may(Some(literal))).find(|may| may.equal));
                let has_others = match found {
                    Some(may) => may.less || may.greater,
                    None => any.less || any.equal || any.greater,
                };
                Outcomes { yes: found.is_some(), no: has_others, null: any.null }
            }
            PruningPredicate::IsNull(field_id) => {
                let may = orderings(*field_id, None);
                Outcomes { yes: may.null, no: may.less || may.equal || may.greater, null: false }
            }
            PruningPredicate::Is(test, result) => {
                let (may, is) = (test.outcomes(evidence), Outcomes::of(*result));
                let gives = |same: bool| {
                    (may.yes && is.yes == same)
                        || (may.no && is.no == same)
                        || (may.null && is.null == same)
                };
                Outcomes { yes: gives(true), no: gives(false), null: false }
            }
            PruningPredicate::Not(test) => test.outcomes(evidence).not(),
            PruningPredicate::And(tests) => {
                tests.iter().fold(always, |all, test| all.and(test.outcomes(evidence)))
            }
            PruningPredicate::Or(tests) => tests
                .iter()
                .fold(always, |none, test| none.and(test.outcomes(evidence).not()))
                .not(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one_to_five(nulls: u64) -> impl Evidence {
        move |_| ColumnBounds::new(Some(Value::Int(1)), Some(Value::Int(5)), Some(nulls), 10)
    }

    fn at_least(literal: i128) -> PruningPredicate {
        PruningPredicate::Compare {
            field_id: 1,
            accepts: Comparison::AT_LEAST,
            literal: Value::Int(literal),
        }
    }

    #[test]
    fn nulls_keep_the_delete_side_from_being_pruned() {
        assert!(!at_least(6).may_hold(&one_to_five(2)));
        assert!(at_least(6).keeping(Keep::UnlessFalse).may_hold(&one_to_five(2)));
        assert!(!at_least(6).keeping(Keep::UnlessFalse).may_hold(&one_to_five(0)));
    }

    #[test]
    fn a_list_is_judged_as_its_comparisons_are() {
        let equal = Comparison { less: false, equal: true, greater: false };
        let constant = |_| ColumnBounds::constant(Some(&Value::Int(3)));
        for list in [vec![0, 6], vec![9, 3, 0], vec![5], vec![]] {
            let literals = list.iter().map(|number| Value::Int(*number));
            let compare =
                |literal| PruningPredicate::Compare { field_id: 1, accepts: equal, literal };
            let slow = PruningPredicate::Or(literals.clone().map(compare).collect());
            let quick = PruningPredicate::one_of(1, literals.collect());
            let not = |test: &PruningPredicate| PruningPredicate::Not(Box::new(test.clone()));
            for (slow, quick) in [(not(&slow), not(&quick)), (slow, quick)] {
                assert_eq!(
                    quick.may_hold(&one_to_five(0)),
                    slow.may_hold(&one_to_five(0)),
                    "{list:?}"
                );
                assert_eq!(quick.may_hold(&constant), slow.may_hold(&constant), "{list:?}");
            }
        }
    }

    #[test]
    fn a_null_literal_is_never_false() {
        let in_list = PruningPredicate::Or(vec![at_least(6), PruningPredicate::Constant(None)]);
        assert!(!in_list.may_hold(&one_to_five(0)));
        assert!(in_list.keeping(Keep::UnlessFalse).may_hold(&one_to_five(0)));
    }
}
