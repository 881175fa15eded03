//! The loops behind `combine`.
//!
//! Each is written once in plain Rust, shaped for the compiler to vectorise, and compiled for each instruction set.

use std::marker::PhantomData;

use genz_wire::collective::{DataType, Op};

use crate::element::{Bits, Element, with_element};
use crate::flags::Flags;
use crate::repro;

/// The widest vector instructions that kernels use on this processor: `avx512`, `avx2` or `baseline`.
pub fn instruction_set() -> &'static str {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512dq") {
        return "avx512";
    } else if is_x86_feature_detected!("avx2") {
        return "avx2";
    }
    "baseline"
}

/// A loop that this processor can run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel(unsafe fn(&mut [u8], &[u8]) -> Flags);

impl Kernel {
    #[inline]
    pub(crate) fn run(self, acc: &mut [u8], other: &[u8]) -> Flags {
        // SAFETY: the function asks only for processor features, which `fastest` found before choosing it.
        unsafe { (self.0)(acc, other) }
    }
}

/// The kernel for a pair, or `None` if the pair makes no sense.
pub(crate) fn select(data_type: DataType, op: Op) -> Option<Kernel> {
    match op {
        Op::Count => Some(fastest::<Sum<u64>>()),
        Op::ReproSum => matches!(data_type, DataType::F32 | DataType::F64).then_some(Kernel(repro::combine)),
        _ => {
            with_element!(data_type, T => arithmetic::<T>(op)).or_else(|| bitwise(op).filter(|_| !data_type.is_float()))
        }
    }
}

/// Writes an element of `minloc` or `maxloc`.
pub(crate) fn store_located<T: Element>(value: T, rank: u32, slot: &mut [u8]) {
    value.canonical().store(slot);
    rank.store(&mut slot[T::SIZE..]);
}

fn arithmetic<T: Element>(op: Op) -> Option<Kernel> {
    Some(match op {
        Op::Sum | Op::Avg => fastest::<Sum<T>>(),
        Op::Product => fastest::<Product<T>>(),
        Op::Min => fastest::<Extreme<T, false>>(),
        Op::Max => fastest::<Extreme<T, true>>(),
        Op::MinLoc => Kernel(locate::<T, false>),
        Op::MaxLoc => Kernel(locate::<T, true>),
        _ => return None,
    })
}

/// These work byte by byte at any width. Truth values are carried as 0 and 1, so logical operators share them.
fn bitwise(op: Op) -> Option<Kernel> {
    Some(match op {
        Op::And | Op::Land => fastest::<And<u8>>(),
        Op::Or | Op::Lor => fastest::<Or<u8>>(),
        Op::Xor | Op::Lxor => fastest::<Xor<u8>>(),
        _ => return None,
    })
}

fn fastest<O: Operator>() -> Kernel {
    // No vector unit has elements wider than 64 bits.
    #[cfg(target_arch = "x86_64")]
    if const { O::Element::SIZE <= 8 } {
        match instruction_set() {
            "avx512" => return Kernel(avx512::<O>),
            "avx2" => return Kernel(avx2::<O>),
            _ => {}
        }
    }
    Kernel(apply::<O>)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bw,avx512dq")]
fn avx512<O: Operator>(acc: &mut [u8], other: &[u8]) -> Flags {
    apply::<O>(acc, other)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn avx2<O: Operator>(acc: &mut [u8], other: &[u8]) -> Flags {
    apply::<O>(acc, other)
}

trait Operator {
    type Element: Element;

    fn of(a: Self::Element, b: Self::Element) -> Self::Element;
}

macro_rules! operators {
    ($($name:ident<$bound:ident>: $body:expr;)*) => {$(
        struct $name<T>(PhantomData<T>);

        impl<T: $bound> Operator for $name<T> {
            type Element = T;

            #[inline(always)]
            fn of(a: T, b: T) -> T {
                $body(a, b)
            }
        }
    )*};
}

operators! {
    Sum<Element>: T::plus;
    Product<Element>: T::times;
    And<Bits>: T::bitand;
    Or<Bits>: T::bitor;
    Xor<Bits>: T::bitxor;
}

struct Extreme<T, const MAX: bool>(PhantomData<T>);

impl<T: Element, const MAX: bool> Operator for Extreme<T, MAX> {
    type Element = T;

    #[inline(always)]
    fn of(a: T, b: T) -> T {
        if beats::<T, MAX>(b, a) { b } else { a }
    }
}

/// Whether `a` is strictly the more extreme. A NaN beats every number, so that it reaches the result.
#[inline(always)]
fn beats<T: Element, const MAX: bool>(a: T, b: T) -> bool {
    !b.is_nan() & (a.is_nan() | if MAX { b.below(a) } else { a.below(b) })
}

/// A full packet's payload, and few enough bytes to stay in registers.
const BLOCK: usize = 256;

#[inline(always)]
fn apply<O: Operator>(acc: &mut [u8], other: &[u8]) -> Flags {
    let len = acc.len().min(other.len());
    let (blocks, rest) = acc[..len].as_chunks_mut::<BLOCK>();
    let (other_blocks, other_rest) = other[..len].as_chunks::<BLOCK>();
    let mut flags = Flags::default();
    for (block, other) in blocks.iter_mut().zip(other_blocks) {
        if !apply_if_finite::<O>(block, other) {
            flags |= apply_with_flags::<O>(block, other);
        }
    }
    if !rest.is_empty() {
        flags |= apply_with_flags::<O>(rest, other_rest);
    }
    flags
}

/// The common case, free of branches. Leaves `acc` alone if any result is an infinity or a NaN.
#[inline(always)]
fn apply_if_finite<O: Operator>(acc: &mut [u8; BLOCK], other: &[u8; BLOCK]) -> bool {
    let size = O::Element::SIZE;
    let mut results = [0; BLOCK];
    let mut finite = true;
    for nth in 0..BLOCK / size {
        let at = nth * size;
        let result = O::of(Element::load(&acc[at..]), Element::load(&other[at..]));
        finite &= result.is_finite();
        result.store(&mut results[at..]);
    }
    if finite {
        *acc = results;
    }
    finite
}

#[inline(never)]
fn apply_with_flags<O: Operator>(acc: &mut [u8], other: &[u8]) -> Flags {
    let size = O::Element::SIZE;
    let mut flags = Flags::default();
    for (slot, other) in acc.chunks_exact_mut(size).zip(other.chunks_exact(size)) {
        let (a, b) = (O::Element::load(slot), O::Element::load(other));
        let result = O::of(a, b);
        flags.overflow |= !result.is_finite() & a.is_finite() & b.is_finite();
        flags.invalid |= result.is_nan() & !a.is_nan() & !b.is_nan() & !(a.is_finite() & b.is_finite());
        result.canonical().store(slot);
    }
    flags
}

fn locate<T: Element, const MAX: bool>(acc: &mut [u8], other: &[u8]) -> Flags {
    let size = T::SIZE + size_of::<u32>();
    let rank = |slot: &[u8]| u32::load(&slot[T::SIZE..]);
    for (ours, theirs) in acc.chunks_exact_mut(size).zip(other.chunks_exact(size)) {
        let (a, b) = (T::load(ours), T::load(theirs));
        if beats::<T, MAX>(b, a) || (!beats::<T, MAX>(a, b) && rank(theirs) < rank(ours)) {
            ours.copy_from_slice(theirs);
        }
    }
    Flags::default()
}
