//! Single values to and from text, and seeded vectors.

use ethnum::{I256, U256};
use genz_wire::collective::DataType;
use rustc_apfloat::ieee::{BFloat, Double, Float8E4M3FN, Float8E5M2, Half, Quad, Single};
use rustc_apfloat::{Float, Round, Status};

use crate::error::Error;

/// Reads one value, zero-extended to 32 bytes.
///
/// Integers are decimal or `0x` hexadecimal, and must fit. Floats are rounded to the nearest, and may be `inf` or `nan`.
pub fn parse_value(data_type: DataType, text: &str) -> Result<[u8; 32], Error> {
    let word = text.trim().replace('_', "").replace('−', "-").to_ascii_lowercase();
    let bits = match data_type {
        DataType::F16 => parse_float::<Half>(&word),
        DataType::Bf16 => parse_float::<BFloat>(&word),
        DataType::F32 => parse_float::<Single>(&word),
        DataType::F64 => parse_float::<Double>(&word),
        DataType::F128 => parse_float::<Quad>(&word),
        DataType::F8E4M3 => parse_float::<Float8E4M3FN>(&word).filter(|_| !word.contains("inf")),
        DataType::F8E5M2 => parse_float::<Float8E5M2>(&word),
        _ => parse_integer(data_type, &word),
    };
    bits.map(U256::to_le_bytes).ok_or_else(|| Error::Value { data_type, text: text.into(), expected: range(data_type) })
}

/// Writes the value at the start of `bytes` so that [`parse_value`] reads it back. Missing bytes count as zero.
pub fn format_value(data_type: DataType, bytes: &[u8]) -> String {
    let mut wide = [0; 32];
    let len = data_type.size().min(bytes.len());
    wide[..len].copy_from_slice(&bytes[..len]);
    let bits = U256::from_le_bytes(wide);
    let spare = spare_bits(data_type);
    match data_type {
        DataType::F16 => format_float::<Half>(bits),
        DataType::Bf16 => format_float::<BFloat>(bits),
        DataType::F32 if f32::from_bits(bits.as_u32()).is_finite() => plainly(f32::from_bits(bits.as_u32())),
        DataType::F64 if f64::from_bits(bits.as_u64()).is_finite() => plainly(f64::from_bits(bits.as_u64())),
        DataType::F32 => format_float::<Single>(bits),
        DataType::F64 => format_float::<Double>(bits),
        DataType::F128 => format_float::<Quad>(bits),
        DataType::F8E4M3 => format_float::<Float8E4M3FN>(bits),
        DataType::F8E5M2 => format_float::<Float8E5M2>(bits),
        _ if is_signed(data_type) => ((bits << spare).as_i256() >> spare).to_string(),
        _ => bits.to_string(),
    }
}

/// Fills a vector with data that depends only on the seed and the rank.
///
/// Integers take any value. Floats have either sign, a magnitude from 1/16 up to 16 and a full significand: sums
/// round, so that their order shows, and stay finite.
pub fn fill_seeded(data_type: DataType, seed: u64, rank: u32, vector: &mut [u8]) {
    let (keep, set) = seeded_masks(data_type);
    let mut state = mix(mix(seed) ^ u64::from(rank));
    let mut word = || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        u128::from(mix(state))
    };
    let mut next = || (((word() | word() << 64) & keep) + set).to_le_bytes();
    let (blocks, rest) = vector.as_chunks_mut::<16>();
    blocks.fill_with(&mut next);
    rest.copy_from_slice(&next()[..rest.len()]);
}

/// The random bits to keep in 16 bytes of elements, and what to add to centre their exponents.
fn seeded_masks(data_type: DataType) -> (u128, u128) {
    let fraction = match data_type {
        DataType::F8E5M2 => 2,
        DataType::F8E4M3 => 3,
        DataType::F16 => 10,
        DataType::Bf16 => 7,
        DataType::F32 => 23,
        DataType::F64 => 52,
        DataType::F128 => 112,
        _ => return (u128::MAX, 0),
    };
    let width = 8 * data_type.size();
    let sign = 1u128 << (width - 1);
    let bias = (sign >> (fraction + 1)) - 1;
    let in_each = |bits: u128| (0..128).step_by(width).fold(0, |all, at| all | bits << at);
    (in_each(sign | ((8 << fraction) - 1)), in_each((bias - 4) << fraction))
}

/// The output function of SplitMix64.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

fn parse_float<F: Float>(word: &str) -> Option<U256> {
    // The standard parser judges the syntax and the words; the other rounds once, straight to the target type.
    let rough: f64 = word.parse().ok().filter(|_| word.len() <= 200)?;
    let value = if rough.is_nan() {
        F::NAN
    } else if word.contains("inf") {
        if rough < 0.0 { -F::INFINITY } else { F::INFINITY }
    } else {
        let read = F::from_str_r(word, Round::NearestTiesToEven).ok()?;
        Some(read.value).filter(|value| !read.status.contains(Status::OVERFLOW) && value.is_finite())?
    };
    Some(value.to_bits().into())
}

/// The fewest digits that read back to the same bits.
fn format_float<F: Float>(bits: U256) -> String {
    let value = F::from_bits(bits.as_u128());
    let reads_back = |text: &String| parse_float::<F>(text) == Some(bits);
    let shortest = (1..=40).map(|digits| format!("{value:.digits$}")).find(reads_back).unwrap_or(value.to_string());
    // The standard library's spelling is the familiar one: 1500, not 1.5E+3.
    let familiar = shortest.parse::<f64>().ok().map(plainly);
    familiar.filter(reads_back).unwrap_or(shortest).trim_start_matches('+').to_ascii_lowercase()
}

/// The same for a native float, which the standard library does a hundred times as fast.
fn plainly(value: impl std::fmt::Debug) -> String {
    let mut text = format!("{value:?}");
    text.truncate(text.strip_suffix(".0").map_or(text.len(), str::len));
    text
}

fn parse_integer(data_type: DataType, word: &str) -> Option<U256> {
    let negative = word.starts_with('-');
    let digits = word.strip_prefix(['-', '+']).unwrap_or(word);
    let (digits, radix) = digits.strip_prefix("0x").map_or((digits, 10), |hex| (hex, 16));
    let magnitude = U256::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?;
    let all = U256::MAX >> spare_bits(data_type);
    let most = match (is_signed(data_type), negative) {
        (false, false) => all,
        (false, true) => U256::ZERO,
        (true, _) => (all >> 1) + u128::from(negative),
    };
    (magnitude <= most).then(|| if negative { magnitude.wrapping_neg() & all } else { magnitude })
}

fn range(data_type: DataType) -> String {
    let spare = spare_bits(data_type);
    if data_type.is_float() {
        "a decimal number within its range, `inf` or `nan`".into()
    } else if is_signed(data_type) {
        format!("a whole number from {} to {}", I256::MIN >> spare, I256::MAX >> spare)
    } else {
        format!("a whole number from 0 to {}", U256::MAX >> spare)
    }
}

fn spare_bits(data_type: DataType) -> u32 {
    256 - 8 * data_type.size() as u32
}

fn is_signed(data_type: DataType) -> bool {
    use DataType::{I8, I16, I32, I64, I128, I256};
    matches!(data_type, I8 | I16 | I32 | I64 | I128 | I256)
}
