//! One interface over the nineteen types, so that each operator is written once.

use std::ops::{BitAnd, BitOr, BitXor};
use std::sync::LazyLock;

use ethnum::{AsI256, AsU256, I256, U256};
use rustc_apfloat::ieee::{Double, Float8E4M3FN, Float8E5M2, Quad};
use rustc_apfloat::{Float, FloatConvert};

/// A number as it lies in a vector. `==` compares bits.
pub(crate) trait Element: Copy + Eq {
    const SIZE: usize;
    const ZERO: Self;
    const ONE: Self;
    const LOWEST: Self;
    const HIGHEST: Self;

    /// Reads the first `SIZE` bytes.
    fn load(bytes: &[u8]) -> Self;
    /// Writes the first `SIZE` bytes.
    fn store(self, bytes: &mut [u8]);
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// An integer is rounded towards zero. `count` is at least 1.
    fn over(self, count: u32) -> Self;
    /// A total order on all but NaN, in which −0.0 is below +0.0.
    fn below(self, other: Self) -> bool;
    fn is_zero(self) -> bool;
    fn is_finite(self) -> bool;
    fn is_nan(self) -> bool;
    /// Replaces any NaN with the positive quiet one, since processors differ in which payload they keep.
    fn canonical(self) -> Self;
}

pub(crate) trait Bits: Element + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self> {}

impl Bits for u8 {}

/// Evaluates an expression with `$T` naming the Rust type of a `DataType`.
macro_rules! with_element {
    ($data_type:expr, $T:ident => $body:expr) => {
        with_element!(@match $data_type, $T, $body,
            U8 u8, U16 u16, U32 u32, U64 u64, U128 u128, U256 ethnum::U256,
            I8 i8, I16 i16, I32 i32, I64 i64, I128 i128, I256 ethnum::I256,
            F16 $crate::element::F16, Bf16 $crate::element::Bf16, F32 $crate::element::F32,
            F64 $crate::element::F64, F128 $crate::element::F128,
            F8E4M3 $crate::element::F8E4M3, F8E5M2 $crate::element::F8E5M2)
    };
    (@match $data_type:expr, $T:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $data_type {
            $(genz_wire::collective::DataType::$variant => {
                type $T = $type;
                $body
            })*
            other => unreachable!("genz-wire has a type, {other}, that this crate lacks"),
        }
    };
}
pub(crate) use with_element;

macro_rules! integers {
    ($($type:ty: $zero:expr, $one:expr;)*) => {$(
        impl Element for $type {
            const SIZE: usize = size_of::<Self>();
            const ZERO: Self = $zero;
            const ONE: Self = $one;
            const LOWEST: Self = Self::MIN;
            const HIGHEST: Self = Self::MAX;

            #[inline(always)]
            fn load(bytes: &[u8]) -> Self {
                Self::from_le_bytes(*bytes.first_chunk().expect("a whole element"))
            }
            #[inline(always)]
            fn store(self, bytes: &mut [u8]) {
                bytes[..Self::SIZE].copy_from_slice(&self.to_le_bytes());
            }
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
            fn over(self, count: u32) -> Self {
                // A count may not fit the type, so the division is made in the widest.
                let wide = if Self::MIN == $zero { self.as_u256() / u128::from(count) } else { (self.as_i256() / i128::from(count)).as_u256() };
                Self::load(&wide.to_le_bytes())
            }
            #[inline(always)]
            fn below(self, other: Self) -> bool {
                self < other
            }
            #[inline(always)]
            fn is_zero(self) -> bool {
                self == $zero
            }
            #[inline(always)]
            fn is_finite(self) -> bool {
                true
            }
            #[inline(always)]
            fn is_nan(self) -> bool {
                false
            }
            #[inline(always)]
            fn canonical(self) -> Self {
                self
            }
        }
    )*};
}

integers! {
    u8: 0, 1; u16: 0, 1; u32: 0, 1; u64: 0, 1; u128: 0, 1; U256: U256::ZERO, U256::ONE;
    i8: 0, 1; i16: 0, 1; i32: 0, 1; i64: 0, 1; i128: 0, 1; I256: I256::ZERO, I256::ONE;
}

/// Defines a float as its bits. `$top` is the greatest magnitude that is not NaN, and `$nan` the quiet NaN.
macro_rules! float {
    ($name:ident($bits:ty), one: $one:expr, top: $top:expr, nan: $nan:expr, $plus:expr, $times:expr, $over:expr) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub(crate) struct $name($bits);

        impl $name {
            const SIGN: $bits = 1 << (<$bits>::BITS - 1);
            /// The least magnitude that is not finite. In a type with no infinity, that is the NaN.
            const BEYOND: $bits = if $nan == $top + 1 { $nan } else { $top };

            /// Bits that sort as the values do.
            #[inline(always)]
            fn key(self) -> $bits {
                if self.0 & Self::SIGN == 0 { self.0 | Self::SIGN } else { !self.0 }
            }
        }

        impl Element for $name {
            const SIZE: usize = size_of::<$bits>();
            const ZERO: Self = Self(0);
            const ONE: Self = Self($one);
            const LOWEST: Self = Self(Self::SIGN | $top);
            const HIGHEST: Self = Self($top);

            #[inline(always)]
            fn load(bytes: &[u8]) -> Self {
                Self(<$bits>::load(bytes))
            }
            #[inline(always)]
            fn store(self, bytes: &mut [u8]) {
                self.0.store(bytes);
            }
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                Self($plus(self.0, other.0))
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                Self($times(self.0, other.0))
            }
            fn over(self, count: u32) -> Self {
                Self($over(self.0, count)).canonical()
            }
            #[inline(always)]
            fn below(self, other: Self) -> bool {
                self.key() < other.key()
            }
            #[inline(always)]
            fn is_zero(self) -> bool {
                self.0 & !Self::SIGN == 0
            }
            #[inline(always)]
            fn is_finite(self) -> bool {
                self.0 & !Self::SIGN < Self::BEYOND
            }
            #[inline(always)]
            fn is_nan(self) -> bool {
                self.0 & !Self::SIGN > $top
            }
            #[inline(always)]
            fn canonical(self) -> Self {
                if self.is_nan() { Self($nan) } else { self }
            }
        }
    };
}

/// Defines a float of IEEE 754's kind. `$open` makes a value that has `+` and `*`, and `$close` rounds their result.
macro_rules! ieee {
    ($name:ident($bits:ty), fraction: $fraction:expr, $open:expr, $close:expr, $over:expr) => {
        float!(
            $name($bits),
            one: <$bits>::MAX >> 2 >> $fraction << $fraction,
            top: <$bits>::MAX >> 1 >> $fraction << $fraction,
            nan: <$bits>::MAX >> $fraction << ($fraction - 1),
            |a, b| $close($open(a) + $open(b)),
            |a, b| $close($open(a) * $open(b)),
            $over
        );
    };
}

// `half` works in f32 and rounds again. That is still correctly rounded: f32 has over twice the digits of either.
ieee!(F16(u16), fraction: 10, half::f16::from_bits, half::f16::to_bits, |bits, count| {
    half::f16::from_f32(half::f16::from_bits(bits).to_f32() / count as f32).to_bits()
});
ieee!(Bf16(u16), fraction: 7, half::bf16::from_bits, half::bf16::to_bits, |bits, count| {
    half::bf16::from_f32(half::bf16::from_bits(bits).to_f32() / count as f32).to_bits()
});
ieee!(F32(u32), fraction: 23, f32::from_bits, f32::to_bits, |bits, count| (f32::from_bits(bits) / count as f32).to_bits());
ieee!(F64(u64), fraction: 52, f64::from_bits, f64::to_bits, |bits, count| (f64::from_bits(bits) / f64::from(count)).to_bits());
ieee!(F128(u128), fraction: 112, Quad::from_bits, |result: rustc_apfloat::StatusAnd<Quad>| result.value.to_bits(), |bits, count| {
    (Quad::from_bits(bits) / Quad::from_u128(u128::from(count)).value).value.to_bits()
});
float!(F8E4M3(u8), one: 0x38, top: 0x7e, nan: 0x7f, |a, b| E4M3.plus(a, b), |a, b| E4M3.times(a, b), over::<Float8E4M3FN>);
float!(F8E5M2(u8), one: 0x3c, top: 0x7c, nan: 0x7e, |a, b| E5M2.plus(a, b), |a, b| E5M2.times(a, b), over::<Float8E5M2>);

static E4M3: LazyLock<Tables> = LazyLock::new(Tables::of::<Float8E4M3FN>);
static E5M2: LazyLock<Tables> = LazyLock::new(Tables::of::<Float8E5M2>);

/// Every sum and product of an 8-bit float.
struct Tables(Vec<[u8; 2]>);

impl Tables {
    fn of<F: Float>() -> Self {
        let operands = (0..1 << 16).map(|both: u128| [both >> 8, both & 0xff].map(F::from_bits));
        Self(operands.map(|[a, b]| [a + b, a * b].map(|result| result.value.to_bits() as u8)).collect())
    }

    #[inline]
    fn plus(&self, a: u8, b: u8) -> u8 {
        self.0[usize::from(a) << 8 | usize::from(b)][0]
    }

    #[inline]
    fn times(&self, a: u8, b: u8) -> u8 {
        self.0[usize::from(a) << 8 | usize::from(b)][1]
    }
}

/// Divides an 8-bit float by a count that it could not hold.
fn over<F: Float + FloatConvert<Double>>(bits: u8, count: u32) -> u8
where
    Double: FloatConvert<F>,
{
    let wide: Double = F::from_bits(bits.into()).convert(&mut false).value;
    let narrow: F = (wide / Double::from_u128(count.into()).value).value.convert(&mut false).value;
    narrow.to_bits() as u8
}
