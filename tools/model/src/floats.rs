//! Float reductions, judged by bounds that hold for every order of operations.
//!
//! With n values, unit roundoff u and γ = (1 + u)ⁿ⁻¹ − 1, a sum may be off by γ·Σ|x| and a product by γ·Π|x|, plus
//! what underflow can lose. The model's own rounding widens γ in the same way. Where some order overflows, a result
//! that is not finite is accepted too. Every other operator must be exact.

use std::fmt::Display;

use genz_wire::collective::{DataType, Op};
use rustc_apfloat::ieee::{Double, Quad};
use rustc_apfloat::{Float, FloatConvert};

use crate::numbers::Numbers;

/// One float type, computed in `R`.
pub(super) struct Floats<R> {
    read: fn(&[u8]) -> R,
    roundoff: f64,
    largest: R,
    smallest: R,
    /// An infinity, if the type has one.
    highest: R,
}

/// What the model computes in: f64, or software f128 for that type.
pub(super) trait Real: Copy + PartialOrd + Display {
    const ROUNDOFF: f64;

    fn of(value: f64) -> Self;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn over(self, other: Self) -> Self;
    fn negative(self) -> bool;

    fn minus(self, other: Self) -> Self {
        self.plus(other.times(Self::of(-1.0)))
    }

    fn magnitude(self) -> Self;

    fn nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    fn finite(self) -> bool {
        self.magnitude() < Self::of(f64::INFINITY)
    }
}

impl Floats<f64> {
    /// Any float type but f128.
    pub(super) fn narrow(data_type: DataType) -> Self {
        let (read, digits, top): (fn(&[u8]) -> f64, _, _) = match data_type {
            DataType::F8E5M2 => (|bytes| half::f16::from_le_bytes([0, bytes[0]]).into(), 3, 15),
            DataType::F8E4M3 => {
                return Self {
                    read: read_e4m3,
                    roundoff: 1.0 / 16.0,
                    largest: 448.0,
                    smallest: 1.0 / 512.0,
                    highest: 448.0,
                };
            }
            DataType::F16 => (|bytes| half::f16::from_le_bytes(first(bytes)).into(), 11, 15),
            DataType::Bf16 => (|bytes| half::bf16::from_le_bytes(first(bytes)).into(), 8, 127),
            DataType::F32 => (|bytes| f32::from_le_bytes(first(bytes)).into(), 24, 127),
            _ => (|bytes| f64::from_le_bytes(first(bytes)), 53, 1023),
        };
        let ulp = 2f64.powi(1 - digits);
        Self {
            read,
            roundoff: ulp / 2.0,
            largest: (2.0 - ulp) * 2f64.powi(top),
            smallest: ulp * 2f64.powi(1 - top),
            highest: f64::INFINITY,
        }
    }
}

impl Floats<Quad> {
    pub(super) fn quad() -> Self {
        let read = |bytes: &[u8]| Quad::from_bits(u128::from_le_bytes(first(bytes)));
        Self {
            read,
            roundoff: Quad::ROUNDOFF,
            largest: Quad::largest(),
            smallest: Quad::SMALLEST,
            highest: Quad::INFINITY,
        }
    }
}

impl<R: Real> Numbers for Floats<R> {
    type Value = R;

    fn read(&self, bytes: &[u8]) -> R {
        (self.read)(bytes)
    }

    fn verify(&self, op: Op, values: &[R], found: R) -> Result<(), String> {
        let expected = match op {
            _ if values.iter().any(|value| value.nan()) => Expected::exactly(R::of(f64::NAN)),
            Op::Sum => self.sum(values),
            Op::Avg => self.average(values),
            Op::Product => self.product(values),
            Op::ReproSum => return self.verify_repro_sum(values, found),
            Op::Min => Expected::exactly(values.iter().fold(self.highest, |a, &b| if below(b, a) { b } else { a })),
            Op::Max => Expected::exactly(
                values.iter().fold(self.highest.times(R::of(-1.0)), |a, &b| if below(a, b) { b } else { a }),
            ),
            _ => return Err(format!("anything, since floats have no {op}")),
        };
        let Expected { value, within, may_overflow } = expected;
        let right = match within {
            None => self.identical(found, value),
            Some(_) if may_overflow && !(found.finite() && value.finite()) => true,
            Some(within) => self.identical(found, value) || found == value || found.minus(value).magnitude() <= within,
        };
        match within {
            _ if right => Ok(()),
            Some(within) => Err(format!("{value} ± {within}")),
            None => Err(value.to_string()),
        }
    }

    fn identical(&self, a: R, b: R) -> bool {
        (a.nan() && b.nan()) || (a == b && a.negative() == b.negative())
    }
}

struct Expected<R> {
    value: R,
    /// `None` asks for the very value, down to the sign of a zero.
    within: Option<R>,
    may_overflow: bool,
}

impl<R> Expected<R> {
    fn exactly(value: R) -> Self {
        Self { value, within: None, may_overflow: false }
    }
}

impl<R: Real> Floats<R> {
    /// A little over (1 + u)ⁿ⁻¹ − 1, where u is the type's and the model's together.
    fn gamma(&self, values: &[R]) -> R {
        let exponent = values.len().saturating_sub(1) as f64 * (self.roundoff + R::ROUNDOFF);
        R::of(if exponent < 0.5 { exponent * (1.01 + exponent) } else { exponent.exp() })
    }

    fn may_overflow(&self, reach: R, gamma: R) -> bool {
        reach.plus(reach.times(gamma)) > self.largest || !reach.finite()
    }

    fn sum(&self, values: &[R]) -> Expected<R> {
        let value = values.iter().fold(R::of(0.0), |sum, &value| sum.plus(value));
        let reach =
            values.iter().filter(|value| value.finite()).fold(R::of(0.0), |sum, value| sum.plus(value.magnitude()));
        let gamma = self.gamma(values);
        Expected { value, within: Some(reach.times(gamma)), may_overflow: self.may_overflow(reach, gamma) }
    }

    /// The sum's bound, and the rounding of one division and of the model's own.
    fn average(&self, values: &[R]) -> Expected<R> {
        let (sum, share) = (self.sum(values), |whole: R| whole.over(R::of(values.len() as f64)));
        let (value, within) = (share(sum.value), share(sum.within.unwrap_or(R::of(0.0))));
        let rounding = value.magnitude().plus(within).times(R::of(1.01 * (self.roundoff + R::ROUNDOFF)));
        Expected { value, within: Some(within.plus(rounding).plus(self.smallest)), ..sum }
    }

    fn product(&self, values: &[R]) -> Expected<R> {
        let product_of = |keep: fn(R) -> bool| values.iter().filter(|&&v| keep(v)).fold(R::of(1.0), |a, &b| a.times(b));
        let value = product_of(|_| true);
        let reach = product_of(|value| value.magnitude() > R::of(1.0)).magnitude();
        let gamma = self.gamma(values);
        // Each step can lose a subnormal, which the factors above one then magnify.
        let underflow = self.smallest.times(reach).times(R::of(values.len() as f64)).times(gamma.plus(R::of(1.0)));
        let within = value.magnitude().times(gamma).plus(underflow);
        Expected { value, within: Some(within), may_overflow: self.may_overflow(reach, gamma) }
    }

    /// The result must be within half an ulp of the exact sum, but for the 2⁻²⁴⁵ of the largest that each may lose.
    fn verify_repro_sum(&self, values: &[R], found: R) -> Result<(), String> {
        let Expected { value, may_overflow, .. } = self.sum(values);
        if may_overflow || !value.finite() {
            return self.verify(Op::Sum, values, found);
        }
        let error = exact_sum(values.iter().copied().chain([R::of(0.0).minus(found)]));
        let lost =
            values.iter().fold(R::of(0.0), |sum, value| sum.plus(value.magnitude().times(R::of(2f64.powi(-245)))));
        let within = found.magnitude().times(R::of(self.roundoff * 1.000_001)).plus(lost);
        if error.magnitude() <= within { Ok(()) } else { Err(exact_sum(values.iter().copied()).to_string()) }
    }
}

/// Adds without error, keeping what each addition rounds away (Shewchuk's expansions), and rounds at the end.
fn exact_sum<R: Real>(values: impl Iterator<Item = R>) -> R {
    let mut parts: Vec<R> = Vec::new();
    for mut value in values {
        parts.retain_mut(|part| {
            let (large, small) = if part.magnitude() > value.magnitude() { (*part, value) } else { (value, *part) };
            value = large.plus(small);
            *part = small.minus(value.minus(large));
            *part != R::of(0.0)
        });
        parts.push(value);
    }
    parts.into_iter().fold(R::of(0.0), R::plus)
}

fn read_e4m3(bytes: &[u8]) -> f64 {
    let (exponent, fraction) = (i32::from(bytes[0] >> 3 & 0xf), f64::from(bytes[0] & 7) / 8.0);
    let magnitude = match exponent {
        0 => fraction / 64.0,
        _ if bytes[0] & 0x7f == 0x7f => f64::NAN,
        _ => (1.0 + fraction) * 2f64.powi(exponent - 7),
    };
    if bytes[0] < 0x80 { magnitude } else { -magnitude }
}

fn below<R: Real>(a: R, b: R) -> bool {
    a < b || (a == b && a.negative() && !b.negative())
}

fn first<const N: usize>(bytes: &[u8]) -> [u8; N] {
    *bytes.first_chunk().expect("a whole element")
}

impl Real for f64 {
    const ROUNDOFF: f64 = f64::EPSILON / 2.0;

    fn of(value: f64) -> Self {
        value
    }
    fn plus(self, other: Self) -> Self {
        self + other
    }
    fn times(self, other: Self) -> Self {
        self * other
    }
    fn over(self, other: Self) -> Self {
        self / other
    }
    fn negative(self) -> bool {
        self.is_sign_negative()
    }
    fn magnitude(self) -> Self {
        self.abs()
    }
}

impl Real for Quad {
    const ROUNDOFF: f64 = 1.0 / (1u128 << 113) as f64;

    fn of(value: f64) -> Self {
        Double::from_bits(value.to_bits().into()).convert(&mut false).value
    }
    fn plus(self, other: Self) -> Self {
        (self + other).value
    }
    fn times(self, other: Self) -> Self {
        (self * other).value
    }
    fn over(self, other: Self) -> Self {
        (self / other).value
    }
    fn negative(self) -> bool {
        self.is_negative()
    }
    fn magnitude(self) -> Self {
        self.abs()
    }
}
