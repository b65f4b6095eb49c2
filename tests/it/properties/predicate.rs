//! Random SQL predicates, and their three-valued truth on a row of the model.

use std::cmp::Ordering;

use itertools::Itertools;
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::history::{Domain, NESTED};
use super::model::Row;

#[derive(Clone, Debug)]
pub enum Predicate {
    Compare(String, &'static str, Literal),
    In(String, Vec<Literal>),
    /// `column IN (SELECT literal)`.
    InSubquery(String, Literal),
    IsNull(String),
    IsTrue(Box<Predicate>),
    Not(Box<Predicate>),
    And(Box<[Predicate; 2]>),
    Or(Box<[Predicate; 2]>),
}

#[derive(Clone, Debug)]
pub enum Literal {
    Number(i64),
    Text(String),
}

impl Literal {
    fn random(rng: &mut StdRng, domain: Domain, column: &str) -> Self {
        match column {
            // Between the zeros and the next score, because engines disagree on -0.0 = 0.0.
            "score" => Literal::Number(1),
            "name" | "country" => Literal::Text(domain.value(rng, column)),
            _ => Literal::Number(domain.value(rng, column).parse().unwrap()),
        }
    }

    /// NaN is above every number, as in DataFusion.
    fn compare(&self, value: &str) -> Ordering {
        match self {
            Literal::Number(number) => value.parse::<f64>().unwrap().total_cmp(&(*number as f64)),
            Literal::Text(text) => value.cmp(text),
        }
    }

    fn sql(&self) -> String {
        match self {
            Literal::Number(number) => number.to_string(),
            Literal::Text(text) => format!("'{text}'"),
        }
    }
}

/// Draws predicates on some columns.
pub struct Predicates<'a> {
    pub domain: Domain,
    pub columns: &'a [&'static str],
    /// The struct that holds the columns, in events.
    pub parent: Option<&'a str>,
}

impl Predicates<'_> {
    pub fn comparison(&self, rng: &mut StdRng) -> Predicate {
        self.on_a_column(rng, |rng, path, column| {
            let op = ["=", "<>", "<", ">="].choose(rng).unwrap();
            Predicate::Compare(path, op, Literal::random(rng, self.domain, column))
        })
    }

    pub fn subquery(&self, rng: &mut StdRng) -> Predicate {
        self.on_a_column(rng, |rng, path, column| {
            Predicate::InSubquery(path, Literal::random(rng, self.domain, column))
        })
    }

    pub fn any(&self, rng: &mut StdRng) -> Predicate {
        self.nested(rng, 3)
    }

    fn nested(&self, rng: &mut StdRng, depth: usize) -> Predicate {
        let inner = |rng: &mut StdRng| self.nested(rng, depth - 1);
        match rng.random_range(0..13) {
            _ if depth == 0 => self.comparison(rng),
            0 => self.on_a_column(rng, |_, path, _| Predicate::IsNull(path)),
            1 => Predicate::IsTrue(inner(rng).into()),
            2 | 3 => Predicate::Not(inner(rng).into()),
            4 => Predicate::And([inner(rng), inner(rng)].into()),
            5 | 6 => Predicate::Or([inner(rng), inner(rng)].into()),
            7 => self.on_a_column(rng, |rng, path, column| {
                let count = rng.random_range(1..7);
                let list = (0..count).map(|_| Literal::random(rng, self.domain, column));
                Predicate::In(path, list.collect())
            }),
            _ => self.comparison(rng),
        }
    }

    /// What `make` gives for a flat column's path and name. The nested one is only tested for NULL.
    fn on_a_column(
        &self,
        rng: &mut StdRng,
        make: impl FnOnce(&mut StdRng, String, &str) -> Predicate,
    ) -> Predicate {
        match *self.columns.choose(rng).unwrap() {
            NESTED => Predicate::IsNull(self.path(NESTED)),
            column => make(rng, self.path(column), column),
        }
    }

    fn path(&self, column: &str) -> String {
        self.parent.map_or(column.to_owned(), |parent| format!("{parent}['{column}']"))
    }
}

impl Predicate {
    pub fn sql(&self) -> String {
        match self {
            Predicate::Compare(column, op, literal) => format!("{column} {op} {}", literal.sql()),
            Predicate::In(column, list) => {
                format!("{column} IN ({})", list.iter().map(Literal::sql).join(", "))
            }
            Predicate::InSubquery(column, one) => format!("{column} IN (SELECT {})", one.sql()),
            Predicate::IsNull(column) => format!("{column} IS NULL"),
            Predicate::IsTrue(inner) => format!("({}) IS TRUE", inner.sql()),
            Predicate::Not(inner) => format!("NOT ({})", inner.sql()),
            Predicate::And(both) => format!("(({}) AND ({}))", both[0].sql(), both[1].sql()),
            Predicate::Or(both) => format!("(({}) OR ({}))", both[0].sql(), both[1].sql()),
        }
    }

    /// What a `WHERE` takes for its conjuncts.
    pub fn conjuncts(&self) -> Vec<&Predicate> {
        match self {
            Predicate::And(both) => both.iter().flat_map(Predicate::conjuncts).collect(),
            other => vec![other],
        }
    }

    pub fn is_true(&self, row: &Row) -> bool {
        self.judge(row) == Some(true)
    }

    /// `None` is SQL's unknown.
    pub fn judge(&self, row: &Row) -> Option<bool> {
        match self {
            Predicate::Compare(column, op, literal) => {
                let order = literal.compare(row.get(column)?);
                Some(match *op {
                    "=" => order.is_eq(),
                    "<>" => order.is_ne(),
                    "<" => order.is_lt(),
                    ">=" => order.is_ge(),
                    _ => unreachable!(),
                })
            }
            Predicate::In(column, list) => {
                let value = row.get(column)?;
                Some(list.iter().any(|literal| literal.compare(value).is_eq()))
            }
            Predicate::InSubquery(column, one) => Some(one.compare(row.get(column)?).is_eq()),
            Predicate::IsNull(column) => Some(!row.contains_key(column)),
            Predicate::IsTrue(inner) => Some(inner.is_true(row)),
            Predicate::Not(inner) => inner.judge(row).map(|truth| !truth),
            Predicate::And(both) => decided_by(false, both, row),
            Predicate::Or(both) => decided_by(true, both, row),
        }
    }
}

/// `decisive` if either operand is, else unknown if either is.
fn decided_by(decisive: bool, operands: &[Predicate; 2], row: &Row) -> Option<bool> {
    let truths = operands.each_ref().map(|operand| operand.judge(row));
    if truths.contains(&Some(decisive)) { Some(decisive) } else { truths[0].and(truths[1]) }
}
