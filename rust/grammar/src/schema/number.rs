//! Numbers: constants, bounds and divisors.
//!
//! Validators read a numeral with a point or an exponent as a double, and any other exactly. So
//! the first sort keeps far enough inside its bounds that no rounding takes it out.

use std::cmp::Ordering;

use super::compiler::Compiler;
use super::decimal::{Decimal, Divisor};
use super::numeral::{Limit, Magnitudes, Point, Signed, in_range, multiples};
use super::refusal::Site;
use super::spelling::one_of;
use super::term::{Id, Set, Term};
use crate::ast::{Builder, Count, Expr};
use crate::regex::{Dfa, TooLarge};
use crate::{Error, Result};

/// The most significant digits that a double keeps, whatever they are.
const DOUBLE_DIGITS: i32 = 15;
/// The largest exponent at which doubles still have all their digits.
const MAX_EXPONENT: i32 = 307;
/// How many zeros may follow the point in a number that must not be zero.
const MAX_ZEROS: i32 = 20;

/// The constraints of one case (a conjunction of literals) of a number formula.
#[derive(Default)]
pub(super) struct NumberConstraints<'a> {
    range: Range,
    integer: bool,
    /// Each with whether it divides, and its keyword if that may be refused.
    divisors: Vec<(Divisor, bool, Option<Site<'a>>)>,
    among: Vec<Set<Decimal>>,
    excluded: Vec<Set<Decimal>>,
}

#[derive(Clone, Default)]
struct Range {
    low: Option<Limit>,
    high: Option<Limit>,
}

impl Range {
    /// Moves the low end up to `limit`, or with `Less` the high end down.
    fn narrow(&mut self, limit: Limit, inward: Ordering) {
        let end = if inward.is_gt() { &mut self.low } else { &mut self.high };
        if end.as_ref().is_none_or(|old| old.admits(limit.value.cmp(&old.value), inward)) {
            *end = Some(limit);
        }
    }

    fn contains(&self, number: &Decimal) -> bool {
        let admits = |end: &Option<Limit>, inward| {
            end.as_ref().is_none_or(|limit| limit.admits(number.cmp(&limit.value), inward))
        };
        admits(&self.low, Ordering::Greater) && admits(&self.high, Ordering::Less)
    }

    fn is_empty(&self) -> bool {
        let (Some(low), Some(high)) = (&self.low, &self.high) else { return false };
        low.value >= high.value && !self.contains(&low.value)
    }

    /// There is a minus sign only if a number below zero is in range: it must not lead to `-0` alone.
    fn by_sign(&self) -> Signed {
        let mirror = |end: &Option<Limit>| {
            end.as_ref().map(|limit| Limit { value: limit.value.negated(), ..*limit })
        };
        let sizes = |mut range: Self| {
            range.narrow(Limit::closed(Decimal::ZERO), Ordering::Greater);
            if range.is_empty() {
                None
            } else {
                Some(Magnitudes { low: range.low?, high: range.high })
            }
        };
        let negative = sizes(Self { low: mirror(&self.high), high: mirror(&self.low) });
        let below_zero = self.low.as_ref().is_none_or(|low| low.value < Decimal::ZERO);
        [sizes(self.clone()), negative.filter(|_| below_zero)]
    }
}

impl NumberConstraints<'_> {
    fn contains(&self, number: &Decimal) -> bool {
        self.range.contains(number)
            && (!self.integer || number.is_integer())
            && self
                .divisors
                .iter()
                .all(|&(divisor, divides, _)| number.is_multiple_of(divisor) == divides)
            && self.among.iter().all(|set| set.contains(number))
            && !self.excluded.iter().any(|set| set.contains(number))
    }

    /// Whether it plainly has no numbers. To draft 4, `1.0` is a 1 that isn't an integer.
    pub fn has_none(mut self) -> bool {
        self.divisors.retain(|(.., site)| site.is_some());
        self.constants(0).is_some_and(|all| all.is_empty())
    }

    /// Its numbers, if they are listed or are few integers.
    pub fn constants(&self, most_integers: u32) -> Option<Vec<Decimal>> {
        let fewest = self.among.iter().min_by_key(|set| set.len());
        let mut numbers: Vec<_> = match (fewest, &self.range) {
            (Some(set), _) => set.iter().cloned().collect(),
            (None, range) if range.is_empty() => Vec::new(),
            (None, Range { low: Some(low), high: Some(high) }) if self.integer => {
                let (low, high) = (low.value.to_f64().ceil(), high.value.to_f64().floor());
                let few = high - low < f64::from(most_integers) && low.abs().max(high.abs()) < 1e15;
                few.then_some(low as i64..=high as i64)?.map(Decimal::from_integer).collect()
            }
            _ => return None,
        };
        numbers.retain(|number| self.contains(number));
        Some(numbers)
    }

    /// Its range, cut at the excluded numbers.
    fn ranges(&self) -> Vec<Range> {
        let cuts = self.excluded.iter().flat_map(|set| set.iter());
        let mut cuts: Vec<_> = cuts.filter(|cut| self.range.contains(cut)).collect();
        cuts.sort_unstable();
        let (mut ranges, mut low) = (Vec::new(), self.range.low.clone());
        for cut in cuts {
            let limit = Some(Limit { value: cut.clone(), inclusive: false });
            ranges.push(Range { low: std::mem::replace(&mut low, limit.clone()), high: limit });
        }
        ranges.push(Range { low, high: self.range.high.clone() });
        ranges
    }
}

impl<'a> Compiler<'a, '_> {
    pub fn number(&mut self, formula: Id) -> Result<Expr> {
        let mut options = Vec::new();
        for case in self.terms.cases(formula)? {
            let quantity = self.quantity(case);
            if let Some(constants) = quantity.constants(0) {
                self.terms.spend(constants.len())?;
                options.extend(constants.iter().map(|n| constant(self.b, n, quantity.integer)));
                continue;
            }
            for range in quantity.ranges() {
                options.push(self.numerals(&quantity, &range)?);
                self.b.check_size()?;
            }
        }
        Ok(self.b.alt(options))
    }

    pub fn quantity(&self, case: Id) -> NumberConstraints<'a> {
        let mut quantity = NumberConstraints::default();
        for &part in self.terms.parts(case).iter() {
            match self.terms.literal(part) {
                (Term::Above(value, or_equal), holds) => {
                    let limit = Limit { value: value.clone(), inclusive: or_equal == holds };
                    quantity
                        .range
                        .narrow(limit, if holds { Ordering::Greater } else { Ordering::Less });
                }
                (Term::Integer, true) => quantity.integer = true,
                (Term::Integer, false) => quantity.divisors.push((Divisor::ONE, false, None)),
                (Term::Multiple(divisor, site), holds) => {
                    quantity.divisors.push((divisor, holds, Some(site)))
                }
                (Term::Numbers(set), true) => quantity.among.push(set),
                (Term::Numbers(set), false) => quantity.excluded.push(set),
                _ => unreachable!("a fact about numbers"),
            }
        }
        quantity
    }

    fn numerals(&mut self, quantity: &NumberConstraints<'a>, range: &Range) -> Result<Expr> {
        let NumberConstraints { integer, divisors, .. } = quantity;
        let limits = || range.low.iter().chain(&range.high);
        if divisors.is_empty() && limits().next().is_none() {
            return Ok(any_number(self.b, *integer));
        }
        let exact = range.by_sign();
        let rounded = exact.clone().map(|sizes| sizes.and_then(safe_from_rounding));
        let plain = rounded.clone().map(|sizes| sizes.map(clear_of_zero));
        let mut options = Vec::new();
        if *integer || !divisors.is_empty() || limits().any(|l| l.value.magnitude() > DOUBLE_DIGITS)
        {
            options.push(self.graph(&exact, Point::Never, divisors, Count::ANY)?);
        }
        if !integer {
            let point = if options.is_empty() { Point::Maybe } else { Point::Always };
            // Rounding must not change what divides a number.
            let digits =
                divisors.iter().map(|(divisor, ..)| DOUBLE_DIGITS.max(2 - divisor.exponent));
            let length = Count { min: 0, max: digits.max().map(|digits| digits as u32 + 1) };
            options.push(self.graph(&plain, point, divisors, length)?);
        }
        if !integer && divisors.is_empty() {
            for (sign, sizes) in ["", "-"].into_iter().zip(rounded) {
                options.extend(sizes.map(|sizes| self.scientific(sign, &sizes)).transpose()?);
            }
        }
        Ok(self.b.alt(options))
    }

    fn graph(
        &mut self,
        signed: &Signed,
        point: Point,
        divisors: &[(Divisor, bool, Option<Site<'a>>)],
        length: Count,
    ) -> Result<Expr> {
        let too_large = |error: TooLarge| Error::new(format!("the bounds are too long: {error}"));
        let mut dfa = in_range(signed, point).map_err(too_large)?;
        for &(divisor, divides, site) in divisors {
            let chosen = multiples(divisor).map(|all| if divides { all } else { all.complement() });
            let both = chosen.and_then(|chosen| dfa.intersect(&chosen));
            self.terms.spend(Dfa::cost(both.as_ref().ok()))?;
            match (both, site) {
                (Ok(both), _) => dfa = both,
                (Err(error), None) => return Err(too_large(error)),
                (Err(error), Some(site)) => {
                    let cause = format!("`multipleOf` can't be enforced here: {error}");
                    self.refusals.refuse(
                        site,
                        cause,
                        "use a divisor of fewer digits, or an `enum`",
                    )?;
                }
            }
        }
        self.terms.spend(Dfa::cost(Some(&dfa)))?;
        Ok(dfa.graph(self.b, length, Builder::class))
    }

    /// Numerals such as `2.5e-07`, with the exponents at which all of them are in range.
    fn scientific(&mut self, sign: &str, Magnitudes { low, high }: &Magnitudes) -> Result<Expr> {
        let least = if low.value.is_zero() { -MAX_EXPONENT } else { low.value.ceiling_power() };
        let high = high.as_ref().map(|high| &high.value);
        if high.is_some_and(Decimal::is_zero) {
            return Ok(Expr::NEVER);
        }
        let most = high.map_or(MAX_EXPONENT, |high| high.magnitude() - 2);
        let limit = |power: i32| Some(Limit::closed(Decimal::from_integer(power.into())));
        let [up, down] =
            Range { low: limit(least.max(-MAX_EXPONENT)), high: limit(most) }.by_sign();
        let up = self.graph(&[up, None], Point::Never, &[], Count::ANY)?;
        let down = self.graph(&[down, None], Point::Never, &[], Count::ANY)?;
        let b = &mut *self.b;
        let [plus, zero] = ["+", "0"].map(|text| optional(b, text));
        let [sign, minus] = [sign, "-"].map(|text| b.literal(text));
        let exponents = [b.seq([plus, zero, up]), b.seq([minus, zero, down])];
        let parts = [sign, one_of(b, "123456789"), fraction(b), one_of(b, "Ee"), b.alt(exponents)];
        Ok(b.seq(parts))
    }
}

/// The magnitudes within `sizes` whose bounds are doubles. Rounding is monotonic, so it can't take
/// a number past those bounds.
fn safe_from_rounding(sizes: Magnitudes) -> Option<Magnitudes> {
    let inside = |limit: &Limit, inward: Ordering| {
        let nearest = limit.value.to_f64().min(f64::MAX);
        let next = if inward.is_gt() { nearest.next_up() } else { nearest.next_down() };
        let mut doubles = [nearest, next].into_iter().filter_map(Decimal::from_f64);
        doubles.find(|double| limit.admits(double.cmp(&limit.value), inward)).map(Limit::closed)
    };
    let high = match &sizes.high {
        Some(high) => Some(inside(high, Ordering::Less)?),
        None => None,
    };
    Some(Magnitudes { low: inside(&sizes.low, Ordering::Greater)?, high })
}

/// Spares the automaton for "above zero" from counting to the 324 places of the least double.
fn clear_of_zero(mut sizes: Magnitudes) -> Magnitudes {
    let scale = sizes.high.as_ref().map_or(0, |high| high.value.magnitude().min(0));
    if !sizes.low.value.is_zero() && sizes.low.value.magnitude() < -MAX_EXPONENT {
        sizes.low.value = sizes.low.value.max(Decimal::power_of_ten(scale - MAX_ZEROS - 1));
    }
    sizes
}

fn optional(b: &mut Builder, text: &str) -> Expr {
    let literal = b.literal(text);
    b.repeat(literal, Count::OPTIONAL)
}

fn digits(b: &mut Builder, count: Count) -> Expr {
    let digit = one_of(b, "0123456789");
    b.repeat(digit, count)
}

/// A point and digits, or nothing.
fn fraction(b: &mut Builder) -> Expr {
    let parts = [b.literal("."), digits(b, Count::SOME)];
    let fraction = b.seq(parts);
    b.repeat(fraction, Count::OPTIONAL)
}

fn any_number(b: &mut Builder, integer: bool) -> Expr {
    let positive = [one_of(b, "123456789"), digits(b, Count::ANY)];
    let whole = [b.literal("0"), b.seq(positive)];
    let mut parts = vec![optional(b, "-"), b.alt(whole)];
    if !integer {
        let sign = one_of(b, "+-");
        let exponent = [one_of(b, "Ee"), b.repeat(sign, Count::OPTIONAL), digits(b, Count::SOME)];
        let exponent = b.seq(exponent);
        parts.extend([fraction(b), b.repeat(exponent, Count::OPTIONAL)]);
    }
    b.seq(parts)
}

/// A number as written out, and as Python prints the equal float.
fn constant(b: &mut Builder, number: &Decimal, integer: bool) -> Expr {
    let mut options = vec![b.literal(&number.to_string())];
    options.extend(number.as_python_float().filter(|_| !integer).map(|text| b.literal(&text)));
    options.dedup();
    b.alt(options)
}
