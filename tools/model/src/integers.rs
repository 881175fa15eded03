//! Integer reductions, worked out in 256 bits and then cut to size.

use ethnum::U256;
use genz_wire::collective::{DataType, Op};

use crate::numbers::Numbers;

pub(super) struct Integers {
    size: usize,
    signed: bool,
    mask: U256,
    /// The least value's bits. A value is kept as its distance from these, so that unsigned order is right for all.
    least: U256,
}

impl Integers {
    pub(super) fn new(data_type: DataType) -> Self {
        let (size, signed) = (data_type.size(), data_type.name().starts_with('i'));
        let least = U256::from(signed) << (8 * size - 1);
        Self { size, signed, mask: U256::MAX >> (256 - 8 * size), least }
    }

    fn text(&self, bits: U256) -> String {
        let spare = 256 - 8 * self.size;
        if self.signed { ((bits << spare).as_i256() >> spare).to_string() } else { bits.to_string() }
    }
}

impl Numbers for Integers {
    type Value = U256;

    #[inline]
    fn read(&self, bytes: &[u8]) -> U256 {
        // Reading past the element, where there is room, spares a copy of varying length.
        let wide =
            bytes.first_chunk().copied().unwrap_or_else(|| std::array::from_fn(|at| *bytes.get(at).unwrap_or(&0)));
        (U256::from_le_bytes(wide) & self.mask) ^ self.least
    }

    fn verify(&self, op: Op, values: &[U256], found: U256) -> Result<(), String> {
        let bits = values.iter().map(|value| value ^ self.least);
        let trues = || bits.clone().filter(|&bits| bits != 0).count();
        let expected = match op {
            Op::Sum => bits.fold(U256::ZERO, U256::wrapping_add),
            Op::Avg => {
                let (sum, count) = (bits.fold(U256::ZERO, U256::wrapping_add) & self.mask, values.len().max(1) as u128);
                if sum & self.least == 0 {
                    sum / count
                } else {
                    ((sum.wrapping_neg() & self.mask) / count).wrapping_neg()
                }
            }
            Op::Product => bits.fold(U256::ONE, U256::wrapping_mul),
            Op::Min => values.iter().min().unwrap_or(&self.mask) ^ self.least,
            Op::Max => values.iter().max().unwrap_or(&U256::ZERO) ^ self.least,
            Op::And => bits.fold(U256::MAX, |a, b| a & b),
            Op::Or => bits.fold(U256::ZERO, |a, b| a | b),
            Op::Xor => bits.fold(U256::ZERO, |a, b| a ^ b),
            Op::Land => (trues() == values.len()).into(),
            Op::Lor => (trues() > 0).into(),
            Op::Lxor => (trues() % 2 == 1).into(),
            _ => return Err(format!("anything, since integers have no {op}")),
        } & self.mask;
        if found ^ self.least == expected { Ok(()) } else { Err(self.text(expected)) }
    }

    fn identical(&self, a: U256, b: U256) -> bool {
        a == b
    }
}
