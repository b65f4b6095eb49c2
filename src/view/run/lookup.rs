//! Narrows a read to the keys of a change.
//!
//! Each column is tested alone, so more keys pass than were asked for. That is harmless: all rows of a
//! key pass or fail together, and a key that did not change cancels.

use arrow::array::{Array, ArrayRef, new_empty_array, new_null_array};
use arrow::compute::{cast, concat, filter, is_not_null, take};
use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::functions_aggregate::min_max::MinAccumulator;
use datafusion::logical_expr::{Accumulator, Expr, LogicalPlan, ident, lit};
use foldhash::HashSet;
use futures::TryStreamExt;
use itertools::Itertools;

use super::stages::{Held, is_empty};
use crate::exec::comparable;
use crate::model::Result;
use crate::request::KeySet;
use crate::view::node::{self, Name, Node};

/// With more keys than this, a column is read whole.
const MOST_KEYS: usize = 500_000;

/// A test of one column.
#[derive(Clone)]
pub(super) struct Lookup {
    pub column: Name,
    test: Test,
    /// Whether NULL passes.
    pub or_null: bool,
}

#[derive(Clone)]
enum Test {
    Among(KeySet),
    AtLeast(ScalarValue),
}

impl Lookup {
    /// Of `column`, for the values in a column of each of `rows`, unless they have no plain equality.
    pub async fn of(
        rows: &[(&Held, &Name)],
        column: &Name,
        kind: &DataType,
    ) -> Result<Option<Self>> {
        if !has_plain_equality(kind) {
            return Ok(None);
        }
        let (mut seen, mut pieces, mut or_null) =
            (HashSet::default(), vec![new_empty_array(kind)], false);
        for (held, own) in rows {
            let (at, mut batches) = (held.schema.index_of(own)?, held.rows.read().await);
            while let Some(batch) = batches.try_next().await? {
                let values = batch.column(at);
                or_null |= values.null_count() > 0;
                let encoded = comparable(std::slice::from_ref(values))?;
                let mut last = None;
                let is_new = |row: &u32| {
                    let key = encoded.row(*row as usize).data();
                    last.replace(key) != Some(key)
                        && values.is_valid(*row as usize)
                        && !seen.contains(key)
                        && seen.insert(Box::<[u8]>::from(key))
                };
                let new: arrow::array::UInt32Array =
                    (0..values.len() as u32).filter(is_new).collect();
                pieces.push(take(values, &new, None)?);
                if seen.len() > MOST_KEYS {
                    return Ok(None);
                }
            }
        }
        let values = concat(&pieces.iter().map(AsRef::as_ref).collect_vec())?;
        Ok(Some(Self { column: column.clone(), test: Test::Among(KeySet::new(values)?), or_null }))
    }

    /// How many values it asks for, if it names them and judges each row.
    pub fn count(&self) -> Option<usize> {
        match &self.test {
            Test::Among(keys) if !keys.is_hint => Some(keys.values.len()),
            _ => None,
        }
    }

    /// The values that pass, in the row format, if it names them.
    pub fn keys(&self) -> Result<Option<Vec<Vec<u8>>>> {
        let Test::Among(keys) = &self.test else { return Ok(None) };
        let null = new_null_array(keys.values.data_type(), self.or_null.into());
        let rows = comparable(&[concat(&[&keys.values, &null])?])?;
        Ok(Some(rows.iter().map(|row| row.data().to_vec()).sorted_unstable().collect()))
    }

    /// Whether all that passes it passes `other`.
    pub fn implies(&self, other: &Self) -> bool {
        let (Test::Among(own), Test::Among(others)) = (&self.test, &other.test) else {
            return false;
        };
        self.column == other.column
            && self.or_null <= other.or_null
            && others.judge(own.values.clone()).is_ok_and(|found| found.true_count() == found.len())
    }

    pub fn passes_nothing(&self) -> bool {
        self.count() == Some(0) && !self.or_null
    }

    /// A hint may pass any other rows too, in part. Whoever gives one drops those later.
    pub fn with_hint(mut self, is_hint: bool) -> Self {
        if let Test::Among(keys) = &mut self.test {
            keys.is_hint = is_hint;
        }
        self
    }

    /// The same test of a column of `node` that has equal values, if those can be compared.
    pub fn on(&self, column: &Name, node: &Node) -> Result<Option<Self>> {
        let kind = node.type_of(column)?;
        let test = match &self.test {
            Test::Among(keys) if keys.values.data_type() == kind => self.test.clone(),
            Test::AtLeast(least) if least.data_type() == *kind => self.test.clone(),
            Test::Among(keys) if widens(kind, keys.values.data_type()) => {
                // A value that does not fit is that of no row.
                let values = cast(&keys.values, kind)?;
                let mut narrow = KeySet::new(filter(&values, &is_not_null(&values)?)?)?;
                narrow.is_hint = keys.is_hint;
                Test::Among(narrow)
            }
            _ => return Ok(None),
        };
        Ok(Some(Self { column: column.clone(), test, or_null: self.or_null }))
    }

    /// This test, if its column is `expr`, on the column of `input` that decides it alike.
    pub fn through(&self, expr: &Expr, input: &Node) -> Result<Option<Self>> {
        match expr {
            Expr::Column(column) => self.on(&column.name, input),
            Expr::Cast(cast) if let Expr::Column(column) = &*cast.expr => {
                self.on(&column.name, input)
            }
            _ => Ok(None),
        }
    }

    /// A weaker test, if its column is `expr`: a time is no earlier than its day or month.
    pub fn implied_by(&self, expr: &Expr, input: &Node) -> Result<Option<Self>> {
        let time = match expr {
            Expr::Cast(cast) if *cast.field.data_type() == DataType::Date32 => &*cast.expr,
            Expr::ScalarFunction(call)
                if let ("date_trunc", [Expr::Literal(..), time]) =
                    (call.name(), &call.args[..]) =>
            {
                match time {
                    Expr::Cast(cast) if is_in_utc(cast.field.data_type()) => &*cast.expr,
                    time => time,
                }
            }
            _ => return Ok(None),
        };
        let (Expr::Column(column), Test::Among(keys)) = (time, &self.test) else { return Ok(None) };
        let kind = input.type_of(&column.name)?;
        if !is_in_utc(kind) || !is_in_utc(keys.values.data_type()) {
            return Ok(None);
        }
        let mut least = MinAccumulator::try_new(keys.values.data_type())?;
        least.update_batch(std::slice::from_ref(&keys.values))?;
        let least = least.evaluate()?.cast_to(kind).ok().filter(|least| !least.is_null());
        let at_least = |least| Self {
            column: column.name.clone(),
            test: Test::AtLeast(least),
            or_null: self.or_null,
        };
        Ok(least.map(at_least))
    }

    /// The test, of `column`. One that is `spelt_out` can be sent to another machine.
    pub fn predicate(&self, column: Expr, spelt_out: bool) -> Result<Expr> {
        let test = match &self.test {
            Test::Among(keys) if keys.values.is_empty() => lit(false),
            Test::Among(keys) if spelt_out => {
                column.clone().in_list(literals(&keys.values)?, false)
            }
            Test::Among(keys) => keys.contains(column.clone()),
            Test::AtLeast(least) => column.clone().gt_eq(lit(least.clone())),
        };
        Ok(if self.or_null { test.or(column.is_null()) } else { test })
    }
}

/// The lookups for the values that `rows`, which are of `node`, have in `columns`.
pub(super) async fn lookups_of(
    rows: &[&Held],
    columns: &[Name],
    node: &Node,
) -> Result<Vec<Lookup>> {
    let mut lookups = Vec::new();
    for column in columns {
        let rows = rows.iter().map(|held| (*held, column)).collect_vec();
        lookups.extend(Lookup::of(&rows, column, node.type_of(column)?).await?);
    }
    Ok(lookups)
}

/// The rows of `plan` that pass `lookups`.
pub(super) fn narrowed(plan: LogicalPlan, lookups: &[Lookup]) -> Result<LogicalPlan> {
    let tests = lookups.iter().map(|lookup| lookup.predicate(ident(&lookup.column), false));
    match tests.process_results(|tests| tests.reduce(Expr::and))? {
        Some(predicate) if !is_empty(&plan) => node::filter(plan, predicate),
        _ => Ok(plan),
    }
}

fn literals(values: &ArrayRef) -> Result<Vec<Expr>> {
    (0..values.len()).map(|row| Ok(lit(ScalarValue::try_from_array(values, row)?))).collect()
}

/// Joins, groups and statistics need not agree on floats and on nested values.
fn has_plain_equality(kind: &DataType) -> bool {
    use DataType as D;
    kind.is_integer()
        || kind.is_string()
        || matches!(
            kind,
            D::Boolean | D::Decimal128(..) | D::Date32 | D::Time64(_) | D::Timestamp(..)
        )
        || matches!(kind, D::Binary | D::LargeBinary | D::FixedSizeBinary(1..))
}

/// Whether each value of `narrow` is one of `wide`, and casts back to itself.
fn widens(narrow: &DataType, wide: &DataType) -> bool {
    match (narrow, wide) {
        (DataType::Decimal128(few, scale), DataType::Decimal128(more, same)) => {
            few <= more && scale == same
        }
        _ if narrow.is_signed_integer() && wide.is_signed_integer() => {
            narrow.primitive_width() <= wide.primitive_width()
        }
        _ => narrow.is_string() && wide.is_string(),
    }
}

fn is_in_utc(kind: &DataType) -> bool {
    match kind {
        DataType::Timestamp(TimeUnit::Microsecond | TimeUnit::Nanosecond, zone) => {
            zone.as_deref().is_none_or(|zone| ["UTC", "+00:00"].contains(&zone))
        }
        other => *other == DataType::Date32,
    }
}
