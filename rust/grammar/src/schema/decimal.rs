//! Exact decimal numbers, for the bounds, divisors and constants of a schema.

use std::cmp::Ordering;
use std::fmt;

/// The number `0.digits × 10^point`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Decimal {
    negative: bool,
    /// No zero at either end, so zero has none.
    digits: String,
    point: i32,
}

impl Decimal {
    pub const ZERO: Self = Self { negative: false, digits: String::new(), point: 0 };

    /// Reads a JSON number as Python does: an integer exactly, and any other as a double.
    pub fn parse(text: &str) -> Option<Self> {
        if text.contains(['.', 'e', 'E']) {
            Self::from_f64(text.parse().ok()?)
        } else {
            Some(Self::from_plain(text))
        }
    }

    /// The shortest decimal that reads as `value`, or where doubles are integers, the exact one.
    pub fn from_f64(value: f64) -> Option<Self> {
        let text = if value.fract() == 0.0 { format!("{value:.0}") } else { value.to_string() };
        value.is_finite().then(|| Self::from_plain(&text))
    }

    pub fn from_integer(value: i64) -> Self {
        Self::from_plain(&value.to_string())
    }

    fn from_plain(text: &str) -> Self {
        let magnitude = text.trim_start_matches('-');
        let (whole, fraction) = magnitude.split_once('.').unwrap_or((magnitude, ""));
        let all = [whole, fraction].concat();
        let digits = all.trim_start_matches('0');
        let point = digits.len() as i32 - fraction.len() as i32;
        match digits.trim_end_matches('0') {
            "" => Self::ZERO,
            digits => Self { negative: text.starts_with('-'), digits: digits.into(), point },
        }
    }

    pub fn to_f64(&self) -> f64 {
        self.to_string().parse().expect("a decimal reads as a double")
    }

    pub fn power_of_ten(power: i32) -> Self {
        Self { negative: false, digits: "1".into(), point: power + 1 }
    }

    /// The least power of ten that isn't below this positive number.
    pub fn ceiling_power(&self) -> i32 {
        self.point - i32::from(self.digits == "1")
    }

    /// How Python prints the double that equals this number, if there is one.
    pub fn as_python_float(&self) -> Option<String> {
        let double = self.to_f64();
        if Self::from_f64(double)? != *self {
            return None;
        }
        // Rust's debug form differs only in how it pads an exponent.
        let text = format!("{double:?}");
        let Some((mantissa, exponent)) = text.split_once('e') else { return Some(text) };
        Some(format!("{mantissa}e{:+03}", exponent.parse::<i32>().ok()?))
    }

    pub fn negated(&self) -> Self {
        Self { negative: !self.negative && !self.is_zero(), ..self.clone() }
    }

    pub fn is_zero(&self) -> bool {
        self.digits.is_empty()
    }

    pub fn is_integer(&self) -> bool {
        self.exponent() >= 0
    }

    /// The number of digits before the point, or negated, of zeros right after it.
    pub fn magnitude(&self) -> i32 {
        self.point
    }

    /// The power of ten of the last digit that isn't zero.
    pub fn exponent(&self) -> i32 {
        self.point - self.digits.len() as i32
    }

    /// The digit for `10^power`.
    pub fn digit(&self, power: i32) -> u8 {
        let index = usize::try_from(self.point - 1 - power).ok();
        index.and_then(|index| self.digits.as_bytes().get(index)).map_or(0, |digit| digit - b'0')
    }

    pub fn is_multiple_of(&self, divisor: Divisor) -> bool {
        let modulus = u128::from(divisor.significand);
        let append = |rest: u128, power| (rest * 10 + u128::from(self.digit(power))) % modulus;
        self.is_zero()
            || self.exponent() >= divisor.exponent
                && (divisor.exponent..self.point).rev().fold(0, append) == 0
    }
}

/// The positive number `significand × 10^exponent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Divisor {
    pub significand: u64,
    pub exponent: i32,
}

impl Divisor {
    pub const ONE: Self = Self { significand: 1, exponent: 0 };

    pub fn new(number: &Decimal) -> Option<Self> {
        let significand = number.digits.parse().ok()?;
        (!number.negative && number.point <= 309)
            .then(|| Self { significand, exponent: number.exponent() })
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> Ordering {
        let sign = |x: &Self| if x.negative { -1 } else { i8::from(!x.is_zero()) };
        let size = (self.point, &self.digits).cmp(&(other.point, &other.digits));
        sign(self).cmp(&sign(other)).then(if self.negative { size.reverse() } else { size })
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Without an exponent.
impl fmt::Display for Decimal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if self.negative { "-" } else { "" })?;
        for power in (self.exponent().min(0)..self.point.max(1)).rev() {
            write!(formatter, "{}{}", if power == -1 { "." } else { "" }, self.digit(power))?;
        }
        Ok(())
    }
}
