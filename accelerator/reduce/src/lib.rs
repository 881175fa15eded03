//! Internal to genz: data types, operators and filters over slices.
//!
//! A reduction has three steps. Each member [lifts](Reduction::lift) its input into *carried* form, any node
//! [combines](Reduction::combine) carried vectors, and whoever needs the result [finishes](Reduction::finish) it.
//! Everything is little-endian and needs no alignment. `docs/reductions.md` defines each operator.

mod element;
mod error;
mod flags;
mod kernels;
mod repro;
mod value;

use element::{Element, with_element};
pub use error::Error;
pub use flags::Flags;
pub use genz_wire::collective::{DataType, Filter, Op};
pub use kernels::instruction_set;
pub use value::{fill_seeded, format_value, parse_value};

/// The rank that `minloc` and `maxloc` give when no element passed the filter.
pub const NO_RANK: u32 = u32::MAX;

/// An operator on one type, with the filter of a map-reduce.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    data_type: DataType,
    op: Op,
    filter: Option<(Filter, [u8; 32])>,
    kernel: kernels::Kernel,
}

impl Reduction {
    /// Checks the pair and picks the fastest kernel that this processor runs.
    ///
    /// A filter comes with its reference value: one element of `data_type`, zero-extended.
    pub fn new(data_type: DataType, op: Op, filter: Option<(Filter, [u8; 32])>) -> Result<Self, Error> {
        if op == Op::Avg && filter.is_some() {
            return Err(Error::FilteredAverage);
        }
        let takes = if op == Op::ReproSum { "f32 or f64 (an integer `sum` is exact already)" } else { "integer types" };
        let kernel = kernels::select(data_type, op).ok_or(Error::Senseless { data_type, op, takes })?;
        Ok(Self { data_type, op, filter, kernel })
    }

    /// The operator.
    pub fn op(&self) -> Op {
        self.op
    }

    /// Bytes in an element of the input.
    #[inline]
    pub fn input_size(&self) -> usize {
        self.data_type.size()
    }

    /// Bytes in an element as packets carry it: at most 64.
    #[inline]
    pub fn carried_size(&self) -> usize {
        if self.op == Op::ReproSum { repro::SIZE } else { self.output_size() }
    }

    /// Bytes in an element of the result.
    #[inline]
    pub fn output_size(&self) -> usize {
        match self.op {
            Op::Count => size_of::<u64>(),
            Op::MinLoc | Op::MaxLoc => self.input_size() + size_of::<u32>(),
            _ => self.input_size(),
        }
    }

    /// Whether [`lift`](Self::lift) and [`finish`](Self::finish) would only copy.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.filter.is_none()
            && matches!(self.op, Op::Sum | Op::Product | Op::Min | Op::Max | Op::And | Op::Or | Op::Xor)
    }

    /// The type and operator of a plain reduction that combines as this one does, if there is one.
    pub fn as_plain(&self) -> Option<(DataType, Op)> {
        Some(match self.op {
            Op::MinLoc | Op::MaxLoc | Op::ReproSum => return None,
            Op::Count => (DataType::U64, Op::Sum),
            Op::Avg => (self.data_type, Op::Sum),
            Op::Land => (self.data_type, Op::And),
            Op::Lor => (self.data_type, Op::Or),
            Op::Lxor => (self.data_type, Op::Xor),
            op => (self.data_type, op),
        })
    }

    /// Whether the grouping of operands can change the result. Swapping two operands never does.
    pub fn order_matters(&self) -> bool {
        self.data_type.is_float() && matches!(self.op, Op::Sum | Op::Product | Op::Avg)
    }

    /// Puts a member's input into carried form. An element that fails the filter becomes the identity.
    ///
    /// # Panics
    /// If the slices hold different numbers of elements.
    pub fn lift(&self, rank: u32, input: &[u8], carried: &mut [u8]) {
        assert_eq!(input.len() / self.input_size() * self.carried_size(), carried.len(), "lengths differ");
        if self.is_plain() || self.op == Op::Avg {
            return carried.copy_from_slice(input);
        }
        with_element!(self.data_type, T => self.lift_as::<T>(rank, input, carried));
    }

    /// Sets `acc` to `acc op other`, element by element.
    ///
    /// Any bytes are safe. Only the whole elements that both slices have are touched.
    #[inline]
    pub fn combine(&self, acc: &mut [u8], other: &[u8]) -> Flags {
        self.kernel.run(acc, other)
    }

    /// Turns a carried vector that holds this many `members` into the result. Only `repro-sum` can set flags here.
    ///
    /// # Panics
    /// If the slices hold different numbers of elements.
    pub fn finish(&self, members: u32, carried: &[u8], output: &mut [u8]) -> Flags {
        assert_eq!(carried.len() / self.carried_size() * self.output_size(), output.len(), "lengths differ");
        if self.op == Op::ReproSum {
            return repro::finish(self.output_size(), carried, output);
        }
        output.copy_from_slice(carried);
        if self.op == Op::Avg {
            with_element!(self.data_type, T => {
                output.chunks_exact_mut(T::SIZE).for_each(|slot| T::load(slot).over(members.max(1)).store(slot));
            });
        }
        Flags::default()
    }

    fn lift_as<T: Element>(&self, rank: u32, input: &[u8], carried: &mut [u8]) {
        let filter = self.filter.map(|(filter, reference)| (filter, T::load(&reference)));
        for (bytes, slot) in input.chunks_exact(T::SIZE).zip(carried.chunks_exact_mut(self.carried_size())) {
            let value = T::load(bytes);
            if filter.is_some_and(|(filter, reference)| !passes(filter, value, reference)) {
                self.identity_as::<T>(slot);
                continue;
            }
            match self.op {
                Op::Count => 1u64.store(slot),
                Op::Land | Op::Lor | Op::Lxor => if value.is_zero() { T::ZERO } else { T::ONE }.store(slot),
                Op::MinLoc | Op::MaxLoc => kernels::store_located(value, rank, slot),
                Op::ReproSum => repro::lift(bytes, slot),
                // A filtered sum starts from +0.0, whether or not another member's element is left out.
                Op::Sum if value.is_zero() => T::ZERO.store(slot),
                _ => value.store(slot),
            }
        }
    }

    /// Writes the element that changes nothing when combined. For a float sum it is +0.0, as an empty sum must be.
    fn identity_as<T: Element>(&self, slot: &mut [u8]) {
        match self.op {
            Op::Product | Op::Land => T::ONE.store(slot),
            Op::Min => T::HIGHEST.store(slot),
            Op::Max => T::LOWEST.store(slot),
            Op::MinLoc => kernels::store_located(T::HIGHEST, NO_RANK, slot),
            Op::MaxLoc => kernels::store_located(T::LOWEST, NO_RANK, slot),
            Op::And => slot.fill(0xff),
            _ => slot.fill(0),
        }
    }
}

/// Compares as IEEE 754 does: the two zeros are equal, and a NaN passes only `ne`.
fn passes<T: Element>(filter: Filter, value: T, reference: T) -> bool {
    if value.is_nan() || reference.is_nan() {
        return filter == Filter::Ne;
    }
    let equal = value == reference || (value.is_zero() && reference.is_zero());
    match filter {
        Filter::Eq => equal,
        Filter::Ne => !equal,
        Filter::Lt => !equal && value.below(reference),
        Filter::Le => equal || value.below(reference),
        Filter::Gt => !equal && reference.below(value),
        Filter::Ge => equal || reference.below(value),
        _ => false,
    }
}
