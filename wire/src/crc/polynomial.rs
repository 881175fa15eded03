//! Arithmetic modulo the polynomial of the `ecrc`.

pub(super) const ONES: u32 = super::ECRC_ONES;
/// P(y), with its y^24 term.
pub(super) const P: u32 = super::ECRC_POLYNOMIAL << 1 | 1;
/// The most bytes that the tables of shifts cover.
pub(super) const LONGEST: usize = 512;

/// value · y^(-bits) mod P.
pub(super) const fn divide(mut value: u32, mut bits: u32) -> u32 {
    while bits > 0 {
        value = (value ^ ((value & 1) * P)) >> 1;
        bits -= 1;
    }
    value
}

/// a · b mod P.
pub(super) const fn multiply(a: u32, b: u32) -> u32 {
    let (mut product, mut bit) = (0, 24);
    while bit > 0 {
        bit -= 1;
        product = product << 1 ^ ((product >> 23) * P) ^ ((a >> bit & 1) * b);
    }
    product
}
