//! What the model needs of a family of types.

use genz_wire::collective::Op;

/// The integers or the floats of one type.
pub trait Numbers {
    /// Wide enough for any value of the type. It compares as the values do.
    type Value: Copy + PartialOrd;

    fn read(&self, bytes: &[u8]) -> Self::Value;

    /// Whether `found` is what `op` gives for `values`. If not, says what it should be.
    fn verify(&self, op: Op, values: &[Self::Value], found: Self::Value) -> Result<(), String>;

    /// Whether `minloc` takes the two for a tie.
    fn identical(&self, a: Self::Value, b: Self::Value) -> bool;
}
