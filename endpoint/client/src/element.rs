//! The Rust types of elements, and the operators that reduce them.

use std::borrow::Cow;

use genz_wire::collective::{DataType, Op};

/// A type that collectives and messages carry.
pub trait Element: Stored {
    /// Its name on the fabric.
    const DATA_TYPE: DataType;
}

/// An operator on elements of type `T`: an [`Op`], or one of the three whose result has another type.
pub trait Operator<T: Element>: Named {
    /// An element of the result.
    type Output: Stored;
}

/// Counts the members whose element passes the filter.
#[derive(Clone, Copy, Debug)]
pub struct Count;

/// The least value, and the lowest rank that has it.
#[derive(Clone, Copy, Debug)]
pub struct MinLoc;

/// The greatest value, and the lowest rank that has it.
#[derive(Clone, Copy, Debug)]
pub struct MaxLoc;

/// A result of [`MinLoc`] or [`MaxLoc`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Located<T> {
    /// The least or greatest value.
    pub value: T,
    /// Who has it; `u32::MAX` if no element passed the filter.
    pub rank: u32,
}

/// The bits of an IEEE binary16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct F16(pub u16);

/// The bits of a bfloat16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bf16(pub u16);

/// The bits of an IEEE binary128.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct F128(pub u128);

/// An unsigned 256-bit integer, least significant byte first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct U256(pub [u8; 32]);

/// A signed 256-bit integer, least significant byte first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct I256(pub [u8; 32]);

/// A value's little-endian form. It cannot be named outside this crate, which seals [`Element`].
pub trait Stored: Copy + Send + 'static {
    #[doc(hidden)]
    const SIZE: usize;
    #[doc(hidden)]
    fn store(self, bytes: &mut [u8]);
    #[doc(hidden)]
    fn load(bytes: &[u8]) -> Self;

    #[doc(hidden)]
    fn to_bytes(values: &[Self]) -> Cow<'_, [u8]> {
        let mut bytes = vec![0; values.len() * Self::SIZE];
        bytes.chunks_exact_mut(Self::SIZE).zip(values).for_each(|(bytes, value)| value.store(bytes));
        bytes.into()
    }

    #[doc(hidden)]
    fn from_bytes(bytes: Vec<u8>) -> Vec<Self> {
        bytes.chunks_exact(Self::SIZE).map(Self::load).collect()
    }
}

/// Seals [`Operator`].
pub trait Named: 'static {
    #[doc(hidden)]
    fn op(self) -> Op;
}

impl Element for u8 {
    const DATA_TYPE: DataType = DataType::U8;
}

/// Bytes need no copy.
impl Stored for u8 {
    const SIZE: usize = 1;

    fn store(self, bytes: &mut [u8]) {
        bytes[0] = self;
    }

    fn load(bytes: &[u8]) -> Self {
        bytes[0]
    }

    fn to_bytes(values: &[Self]) -> Cow<'_, [u8]> {
        values.into()
    }

    fn from_bytes(bytes: Vec<u8>) -> Vec<Self> {
        bytes
    }
}

macro_rules! elements {
    ($($type:ty: $name:ident, $store:expr, $load:expr;)+) => {$(
        impl Element for $type {
            const DATA_TYPE: DataType = DataType::$name;
        }

        impl Stored for $type {
            const SIZE: usize = size_of::<Self>();

            #[inline]
            fn store(self, bytes: &mut [u8]) {
                let store: fn(Self) -> [u8; Self::SIZE] = $store;
                bytes.copy_from_slice(&store(self));
            }

            #[inline]
            fn load(bytes: &[u8]) -> Self {
                let load: fn([u8; Self::SIZE]) -> Self = $load;
                load(bytes.try_into().expect("the bytes of one element"))
            }
        }
    )+};
    ($($type:ty: $name:ident),+) => {
        elements! { $($type: $name, Self::to_le_bytes, Self::from_le_bytes;)+ }
    };
}

elements!(u16: U16, u32: U32, u64: U64, u128: U128, i8: I8, i16: I16, i32: I32, i64: I64, i128: I128);
elements!(f32: F32, f64: F64);
elements! {
    F16: F16, |value| value.0.to_le_bytes(), |bytes| Self(u16::from_le_bytes(bytes));
    Bf16: Bf16, |value| value.0.to_le_bytes(), |bytes| Self(u16::from_le_bytes(bytes));
    F128: F128, |value| value.0.to_le_bytes(), |bytes| Self(u128::from_le_bytes(bytes));
    U256: U256, |value| value.0, Self;
    I256: I256, |value| value.0, Self;
}

impl<T: Element> Stored for Located<T> {
    const SIZE: usize = T::SIZE + u32::SIZE;

    fn store(self, bytes: &mut [u8]) {
        self.value.store(&mut bytes[..T::SIZE]);
        self.rank.store(&mut bytes[T::SIZE..]);
    }

    fn load(bytes: &[u8]) -> Self {
        Self { value: T::load(&bytes[..T::SIZE]), rank: u32::load(&bytes[T::SIZE..]) }
    }
}

macro_rules! operators {
    ($($type:ty => $output:ty, $op:expr;)+) => {$(
        impl<T: Element> Operator<T> for $type {
            type Output = $output;
        }

        impl Named for $type {
            fn op(self) -> Op {
                let op: fn(Self) -> Op = $op;
                op(self)
            }
        }
    )+};
}

operators! {
    Op => T, |op| op;
    Count => u64, |_| Op::Count;
    MinLoc => Located<T>, |_| Op::MinLoc;
    MaxLoc => Located<T>, |_| Op::MaxLoc;
}
