//! Sums of floats that are rounded once, at the end, so that no order of addition shows.
//!
//! Every finite double is a whole multiple of 2⁻¹⁰⁷⁴, so a sum is one long integer, and a sum of
//! products is one in the square of that unit. Only the digits between its least and its greatest term
//! take memory. Its bytes are part of a view's stored state.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, BooleanArray};
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use datafusion::error::Result;
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, Expr, GroupsAccumulator, Signature,
    Volatility,
};
use itertools::Itertools;

use super::totals::{Accumulated, Totals, passes};
use crate::model::Error;

const DIGIT_BITS: usize = 32;
const LEAST_EXPONENT: i32 = -1074;

/// The unrounded sum, as bytes, of doubles or of the products of two. Or that of such sums, each with
/// a sign as a second argument.
pub(in crate::view) fn exact_sum(arguments: Vec<Expr>) -> Expr {
    AggregateUDF::from(ExactSum(Signature::variadic_any(Volatility::Immutable))).call(arguments)
}

#[derive(Clone, Debug, Default)]
pub(super) struct LongSum {
    /// The place of the first of `digits`.
    first: usize,
    /// Least first. They carry only when asked to.
    digits: Vec<i128>,
    /// How many terms are NaN, infinity and its negative.
    specials: [i64; 3],
}

impl LongSum {
    fn add(&mut self, term: f64) {
        if !term.is_finite() {
            self.specials[if term.is_nan() { 0 } else { 1 + usize::from(term < 0.0) }] += 1;
        } else if term != 0.0 {
            let (mantissa, place) = whole_and_place(term);
            self.add_at(place / DIGIT_BITS, mantissa << (place % DIGIT_BITS));
        }
    }

    fn add_product(&mut self, factors: [f64; 2]) {
        if !factors.iter().all(|factor| factor.is_finite()) {
            self.specials[0] += 1;
        } else if !factors.contains(&0.0) {
            let [(one, first), (other, second)] = factors.map(whole_and_place);
            let (product, place, low) = (one * other, first + second, i128::from(u32::MAX));
            // In pieces, so that no digit overflows before it carries.
            let pieces =
                [product & low, (product >> DIGIT_BITS) & low, product >> (2 * DIGIT_BITS)];
            for (at, piece) in (place / DIGIT_BITS..).zip(pieces) {
                self.add_at(at, piece << (place % DIGIT_BITS));
            }
        }
    }

    fn add_at(&mut self, place: usize, value: i128) {
        if self.digits.is_empty() {
            self.first = place;
        } else if place < self.first {
            self.digits.splice(0..0, std::iter::repeat_n(0, self.first - place));
            self.first = place;
        }
        if self.digits.len() <= place - self.first {
            self.digits.resize(place - self.first + 1, 0);
        }
        self.digits[place - self.first] += value;
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut sum = Self::default();
        sum.add_bytes(bytes, 1).map(|()| sum)
    }

    /// Adds, or with a `sign` of -1 subtracts, the sum that has these `bytes`.
    fn add_bytes(&mut self, bytes: &[u8], sign: i64) -> Result<()> {
        let mut words = bytes.as_chunks().0.iter().map(|word| i64::from_le_bytes(*word));
        let mut next = || words.next().ok_or_else(|| Error::bug("a sum is cut short"));
        for count in &mut self.specials {
            *count += sign * next()?;
        }
        let first = usize::from(next()? as u8);
        for (at, digit) in words.enumerate() {
            self.add_at(first + at, i128::from(sign) * i128::from(digit));
        }
        Ok(())
    }

    /// Leaves each digit in range. A negative sum ends in a digit of -1.
    fn carry(&mut self) {
        let (mut carried, mut at) = (0, 0);
        while at < self.digits.len() || !matches!(carried, 0 | -1) {
            if at == self.digits.len() {
                self.digits.push(0);
            }
            carried += self.digits[at];
            self.digits[at] = carried & i128::from(u32::MAX);
            (carried, at) = (carried >> DIGIT_BITS, at + 1);
        }
        let padding = carried & i128::from(u32::MAX);
        while self.digits.pop_if(|digit| *digit == padding).is_some() {}
        self.digits.extend((carried < 0).then_some(-1));
        let zeros = self.digits.iter().take_while(|digit| **digit == 0).count();
        self.digits.drain(..zeros);
        self.first = if self.digits.is_empty() { 0 } else { self.first + zeros };
    }

    fn into_bytes(mut self) -> Vec<u8> {
        self.carry();
        let digits = self.digits.iter().map(|digit| *digit as i64);
        let words = self.specials.into_iter().chain([self.first as i64]).chain(digits);
        words.flat_map(i64::to_le_bytes).collect()
    }

    /// `count` times the sum of some terms' `squares`, less the square of their `sum`. That is their
    /// variance times `count` squared, and nothing cancels in it that was rounded.
    pub fn spread(count: i64, mut sum: Self, mut squares: Self) -> f64 {
        sum.carry();
        squares.carry();
        squares.digits.iter_mut().for_each(|digit| *digit *= i128::from(count));
        let digits = || (sum.first..).zip(&sum.digits);
        for ((first, one), (second, other)) in digits().cartesian_product(digits()) {
            squares.add_at(first + second, -one * other);
        }
        squares.rounded_from(2 * LEAST_EXPONENT)
    }

    /// The nearest double, and of two the even one.
    pub fn rounded(self) -> f64 {
        self.rounded_from(LEAST_EXPONENT)
    }

    /// As [`Self::rounded`], where the unit is two to the power of `unit`.
    fn rounded_from(mut self, unit: i32) -> f64 {
        match self.specials.map(|count| count > 0) {
            [true, ..] | [_, true, true] => return f64::NAN,
            [_, true, _] => return f64::INFINITY,
            [_, _, true] => return f64::NEG_INFINITY,
            _ => self.carry(),
        }
        if self.digits.last() == Some(&-1) {
            self.digits.iter_mut().for_each(|digit| *digit = -*digit);
            return -self.rounded_from(unit);
        }
        // Three digits are more than a double holds. The rest can only break a tie.
        let (rest, top) = self.digits.split_at(self.digits.len().saturating_sub(3));
        let top = top.iter().rfold(0, |high, digit| high << DIGIT_BITS | digit);
        let exponent = ((self.first + rest.len()) * DIGIT_BITS) as i32 + unit;
        let power =
            |exponent: i32| f64::from_bits(((exponent.clamp(-1022, 1023) + 1023) as u64) << 52);
        (top | i128::from(!rest.is_empty())) as f64
            * power(exponent / 2)
            * power(exponent - exponent / 2)
    }
}

/// A finite `term` is this whole number of units, shifted left by so many bits.
fn whole_and_place(term: f64) -> (i128, usize) {
    let (exponent, fraction) = (term.to_bits() >> 52 & 0x7ff, term.to_bits() << 12 >> 12);
    let mantissa = i128::from(fraction | u64::from(exponent > 0) << 52);
    (if term < 0.0 { -mantissa } else { mantissa }, exponent.saturating_sub(1) as usize)
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct ExactSum(Signature);

impl AggregateUDFImpl for ExactSum {
    fn name(&self) -> &str {
        "exact_sum"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Binary)
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Accumulated::of_one_group(Sums::default()))
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(Accumulated(Sums::default())))
    }
}

#[derive(Debug, Default)]
struct Sums {
    sums: Vec<LongSum>,
    /// For which all of them have room.
    digits: usize,
}

impl Totals for Sums {
    fn resize(&mut self, groups: usize) {
        self.sums.resize_with(groups, LongSum::default);
    }

    fn add(
        &mut self,
        arguments: &[ArrayRef],
        group_of: impl Fn(usize) -> usize,
        filter: Option<&BooleanArray>,
    ) -> Result<()> {
        let terms = &arguments[0];
        let (doubles, sums) =
            (terms.as_primitive_opt::<Float64Type>(), terms.as_binary_opt::<i32>());
        let signs = arguments.get(1).and_then(|signs| signs.as_primitive_opt::<Int64Type>());
        let factors = arguments.get(1).and_then(|other| other.as_primitive_opt::<Float64Type>());
        let nulls = terms.nulls();
        for row in 0..terms.len() {
            if nulls.is_some_and(|nulls| nulls.is_null(row)) || !passes(filter, row) {
                continue;
            }
            let sum = &mut self.sums[group_of(row)];
            let room = sum.digits.capacity();
            match (doubles, sums) {
                (Some(doubles), _) if let Some(factors) = factors => {
                    sum.add_product([doubles.value(row), factors.value(row)])
                }
                (Some(doubles), _) => sum.add(doubles.value(row)),
                (_, Some(sums)) => {
                    sum.add_bytes(sums.value(row), signs.map_or(1, |signs| signs.value(row)))?
                }
                _ => return Err(Error::bug("an exact sum takes doubles").into()),
            }
            self.digits += sum.digits.capacity() - room;
        }
        Ok(())
    }

    fn merge(&mut self, sums: &ArrayRef, group_of: impl Fn(usize) -> usize) -> Result<()> {
        self.add(std::slice::from_ref(sums), group_of, None)
    }

    fn take(&mut self, groups: EmitTo) -> Result<ArrayRef> {
        let sums = groups.take_needed(&mut self.sums);
        self.digits -= sums.iter().map(|sum| sum.digits.capacity()).sum::<usize>();
        Ok(Arc::new(BinaryArray::from_iter_values(sums.into_iter().map(LongSum::into_bytes))))
    }

    fn bytes(&self) -> usize {
        self.sums.capacity() * size_of::<LongSum>() + self.digits * size_of::<i128>()
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn sum(terms: &[f64]) -> LongSum {
        let mut sum = LongSum::default();
        terms.iter().for_each(|term| sum.add(*term));
        sum
    }

    #[test]
    fn two_terms_round_as_the_processor_rounds_them() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..20_000 {
            let a = f64::from_bits(random.random::<u64>() >> random.random_range(0..13));
            let b =
                f64::from_bits(a.to_bits() ^ random.random::<u64>() >> random.random_range(5..64));
            for terms in [[a, b], [a, -b], [-a, -b]].into_iter().filter(|_| (a + b).is_finite()) {
                assert_eq!(sum(&terms).rounded(), terms[0] + terms[1], "{terms:?}");
            }
        }
    }

    #[test]
    fn no_term_is_lost_on_the_way() {
        assert_eq!(sum(&[f64::MAX, f64::MAX, 5e-324, -f64::MAX, -f64::MAX]).rounded(), 5e-324);
        assert_eq!(sum(&[f64::MAX, f64::MAX]).rounded(), f64::INFINITY);
        assert_eq!(sum(&[1.0, f64::EPSILON / 2.0, 1e-300]).rounded(), 1.0 + f64::EPSILON);
    }

    fn spread(terms: &[f64]) -> f64 {
        let mut squares = LongSum::default();
        terms.iter().for_each(|term| squares.add_product([*term; 2]));
        let stored = |sum: LongSum| LongSum::from_bytes(&sum.into_bytes()).unwrap();
        LongSum::spread(terms.len() as i64, stored(sum(terms)), stored(squares))
    }

    #[test]
    fn the_spread_of_two_terms_is_the_square_of_their_distance() {
        let mut random = StdRng::seed_from_u64(2);
        for _ in 0..20_000 {
            let size = 2_f64.powi(random.random_range(-480..480));
            let a = random.random_range(1.0..2.0) * size * [1.0, -1.0][random.random_range(0..2)];
            let b =
                f64::from_bits(a.to_bits() ^ random.random::<u64>() >> random.random_range(12..64));
            assert_eq!(spread(&[a, b]), (a - b) * (a - b), "{a} {b}");
        }
        assert_eq!(
            [spread(&[1e300; 3]), spread(&[5e-324, 0.0]), spread(&[-1.0, 3.0])],
            [0.0, 0.0, 16.0]
        );
        assert!(spread(&[1.0, f64::INFINITY]).is_nan());
    }

    #[test]
    fn a_subtracted_sum_leaves_no_trace() {
        let gone = [f64::NAN, f64::NEG_INFINITY, -1e300, 0.1];
        let mut all = sum(&[&gone[..], &[-0.3]].concat());
        assert!(all.clone().rounded().is_nan());
        all.add_bytes(&sum(&gone).into_bytes(), -1).unwrap();
        assert_eq!(all.into_bytes(), sum(&[-0.3]).into_bytes());
    }
}
