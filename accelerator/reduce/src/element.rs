//! One interface over the seventeen types, so that each operator is written once.

use std::ops::{BitAnd, BitOr, BitXor};

use ethnum::{I256, U256};
use rustc_apfloat::Float as _;
use rustc_apfloat::ieee::Quad;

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
            F64 $crate::element::F64, F128 $crate::element::F128)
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

/// Defines a float as its bits. `$open` makes a value that has `+` and `*`, and `$close` rounds their result.
macro_rules! float {
    ($name:ident($bits:ty), fraction: $fraction:expr, $open:expr, $close:expr) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub(crate) struct $name($bits);

        impl $name {
            const SIGN: $bits = 1 << (<$bits>::BITS - 1);
            const INFINITY: $bits = Self::SIGN - (1 << $fraction);

            /// Bits that sort as the values do.
            #[inline(always)]
            fn key(self) -> $bits {
                if self.0 & Self::SIGN == 0 { self.0 | Self::SIGN } else { !self.0 }
            }
        }

        impl Element for $name {
            const SIZE: usize = size_of::<$bits>();
            const ZERO: Self = Self(0);
            const ONE: Self = Self(Self::INFINITY >> 1 & Self::INFINITY);
            const LOWEST: Self = Self(Self::SIGN | Self::INFINITY);
            const HIGHEST: Self = Self(Self::INFINITY);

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
                Self($close($open(self.0) + $open(other.0)))
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                Self($close($open(self.0) * $open(other.0)))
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
                self.0 & Self::INFINITY != Self::INFINITY
            }
            #[inline(always)]
            fn is_nan(self) -> bool {
                self.0 & !Self::SIGN > Self::INFINITY
            }
            #[inline(always)]
            fn canonical(self) -> Self {
                if self.is_nan() { Self(Self::INFINITY | 1 << ($fraction - 1)) } else { self }
            }
        }
    };
}

// `half` works in f32 and rounds again. That is still correctly rounded: f32 has over twice the digits of either.
float!(F16(u16), fraction: 10, half::f16::from_bits, half::f16::to_bits);
float!(Bf16(u16), fraction: 7, half::bf16::from_bits, half::bf16::to_bits);
float!(F32(u32), fraction: 23, f32::from_bits, f32::to_bits);
float!(F64(u64), fraction: 52, f64::from_bits, f64::to_bits);
float!(F128(u128), fraction: 112, Quad::from_bits, |result: rustc_apfloat::StatusAnd<Quad>| result.value.to_bits());
