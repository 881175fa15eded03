//! The exceptions of floating-point arithmetic.

use std::ops::BitOrAssign;

/// What went wrong in floating-point arithmetic. Integers wrap and set neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    /// Finite operands gave an infinity.
    pub overflow: bool,
    /// Operands that were not NaN gave one: ∞ − ∞, or 0 × ∞.
    pub invalid: bool,
}

impl BitOrAssign for Flags {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.overflow |= other.overflow;
        self.invalid |= other.invalid;
    }
}
