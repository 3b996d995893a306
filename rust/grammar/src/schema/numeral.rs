//! Automata that read a number without an exponent, to check its range or its divisibility.

use std::cmp::Ordering;

use super::decimal::{Decimal, Divisor};
use crate::regex::{Dfa, State, TooLarge, span};

/// One end of a range of numbers.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Limit {
    pub value: Decimal,
    pub inclusive: bool,
}

impl Limit {
    pub fn closed(value: Decimal) -> Self {
        Self { value, inclusive: true }
    }

    /// Whether a number that compares with the limit as `order` is allowed. `inward` is the
    /// ordering of numbers strictly inside the range.
    pub fn admits(&self, order: Ordering, inward: Ordering) -> bool {
        order == inward || order.is_eq() && self.inclusive
    }

    fn whole_digits(&self) -> i32 {
        self.value.magnitude().max(1)
    }
}

/// The absolute values that numbers of one sign may have.
#[derive(Clone)]
pub(super) struct Magnitudes {
    pub low: Limit,
    pub high: Option<Limit>,
}

/// The magnitudes of the numbers without a minus sign, and of those with one.
pub(super) type Signed = [Option<Magnitudes>; 2];

/// Whether a numeral has a decimal point.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Point {
    Never,
    Maybe,
    Always,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Phase {
    Start,
    Minus,
    /// After a first digit 0, which no digit may follow.
    Zero,
    Whole,
    Point,
    Fraction,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Progress {
    phase: Phase,
    negative: bool,
    /// The digits read in this phase, as far as they matter.
    digits: i32,
    /// How they compare with as many digits of each limit.
    orders: [Ordering; 2],
}

impl Magnitudes {
    /// Applies `change` to the order with each limit that there is.
    fn compare(
        &self,
        orders: [Ordering; 2],
        change: impl Fn(&Limit, Ordering) -> Ordering,
    ) -> [Ordering; 2] {
        let high = self.high.as_ref().map_or(Ordering::Less, |high| change(high, orders[1]));
        [change(&self.low, orders[0]), high]
    }

    fn after_digit(&self, at: Progress, digit: u8) -> Option<Progress> {
        let phase = match at.phase {
            Phase::Zero => return None,
            Phase::Start | Phase::Minus if digit == 0 => Phase::Zero,
            Phase::Start | Phase::Minus | Phase::Whole => Phase::Whole,
            Phase::Point | Phase::Fraction => Phase::Fraction,
        };
        let length = |limit: &Limit| match phase {
            Phase::Fraction => -limit.value.exponent(),
            _ => limit.whole_digits() + 1,
        };
        let orders = self.compare(at.orders, |limit, order| {
            let top = if phase == Phase::Fraction { 0 } else { limit.whole_digits() };
            order.then(digit.cmp(&limit.value.digit(top - 1 - at.digits)))
        });
        let settled = phase == Phase::Fraction && !orders.contains(&Ordering::Equal);
        let longest = self.high.iter().map(length).fold(length(&self.low), i32::max).max(0);
        let digits = if settled { 0 } else { longest.min(at.digits + 1) };
        Some(Progress { phase, digits, orders, ..at })
    }

    fn after_point(&self, at: Progress) -> Progress {
        let orders = self
            .compare(at.orders, |limit, order| at.digits.cmp(&limit.whole_digits()).then(order));
        Progress { phase: Phase::Point, digits: 0, orders, ..at }
    }

    /// Whether the number is in range if it ends here, after its point.
    fn admit(&self, at: Progress) -> bool {
        let unread =
            |limit: &Limit| at.digits.min(-limit.value.exponent()).cmp(&-limit.value.exponent());
        let [low, high] = self.compare(at.orders, |limit, order| order.then(unread(limit)));
        self.low.admits(low, Ordering::Greater)
            && self.high.as_ref().is_none_or(|limit| limit.admits(high, Ordering::Less))
    }
}

fn digits() -> impl Iterator<Item = (u8, char)> {
    (0..).zip('0'..='9')
}

/// The JSON numerals of the given magnitudes.
pub(super) fn in_range(signed: &Signed, point: Point) -> Result<Dfa, TooLarge> {
    let start =
        Progress { phase: Phase::Start, negative: false, digits: 0, orders: [Ordering::Equal; 2] };
    Dfa::explore(start, |&at, found| {
        let mut state = State::new(false);
        if at.phase == Phase::Start {
            state.push(
                span('-', '-'),
                found.index(Progress { phase: Phase::Minus, negative: true, ..at }),
            );
        }
        let Some(sizes) = &signed[usize::from(at.negative)] else { return Ok(state) };
        if matches!(at.phase, Phase::Zero | Phase::Whole) {
            let after = sizes.after_point(at);
            state.accepting = point != Point::Always && sizes.admit(after);
            if point != Point::Never {
                state.push(span('.', '.'), found.index(after));
            }
        }
        state.accepting |= at.phase == Phase::Fraction && sizes.admit(at);
        for (digit, c) in digits() {
            if let Some(next) = sizes.after_digit(at, digit) {
                state.push(span(c, c), found.index(next));
            }
        }
        Ok(state)
    })
}

/// Among numerals, the multiples of `divisor`.
pub(super) fn multiples(divisor: Divisor) -> Result<Dfa, TooLarge> {
    let modulus = u128::from(divisor.significand);
    let shifted = |rest: u128, places: i32| (0..places).fold(rest, |rest, _| rest * 10 % modulus);
    let (zeros, places) = (divisor.exponent.max(0), (-divisor.exponent).max(0));
    // A state has the remainder of the digits so far, less the last zeros that the divisor wants;
    // how many of those there are; and after the point, how many more places may have digits.
    Dfa::explore((0, zeros, None), |&(rest, held, left): &(u128, i32, Option<i32>), found| {
        let mut state = State::new(held == zeros && shifted(rest, left.unwrap_or(places)) == 0);
        if left.is_none() {
            state.push(span('-', '-'), found.index((0, zeros, None)));
            state.push(span('.', '.'), found.index((rest, held, Some(places))));
        }
        let (released, fewer) = (shifted(rest, held + 1), left.map(|left| left - 1));
        for (digit, c) in digits() {
            let next = match digit {
                0 if left == Some(0) => (rest, held, left),
                _ if left == Some(0) => break,
                0 if held < zeros => (rest, held + 1, fewer),
                0 => (shifted(rest, 1), held, fewer),
                _ => ((released + u128::from(digit)) % modulus, 0, fewer),
            };
            state.push(span(c, c), found.index(next));
        }
        Ok(state)
    })
}
