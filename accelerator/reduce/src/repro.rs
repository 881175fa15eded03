//! `repro-sum`: a float sum whose bits depend on neither order nor grouping.
//!
//! Every float is a whole multiple of its type's smallest subnormal. Written in base 2³⁵, it has at most three
//! digits that are not zero. A carried element is a list of *bins*, highest place first, each the sum of all the
//! members' digits in one place. Nothing carries from bin to bin, and the list keeps the eight highest places that
//! any member touched. A place among the highest eight of the whole is among the highest eight of every part, so the
//! list is the same however it was put together.
//!
//! An f32 has only eight places, so its sum is exact. An f64 has sixty: when its addends touch more than eight,
//! each loses less than 2⁻²⁴⁵ of the largest.

use crate::element::Element;
use crate::flags::Flags;

/// Bytes in a carried element.
pub(crate) const SIZE: usize = BINS * size_of::<u64>();

const BINS: usize = 8;
const DIGIT_BITS: u32 = 35;
const DIGIT_MASK: u64 = (1 << DIGIT_BITS) - 1;

/// A bin has its place in the low bits and a signed sum above, with room for the digits of 2²² members.
const PLACE_BITS: u32 = 6;
const PLACE_MASK: u64 = (1 << PLACE_BITS) - 1;

/// Place 0 marks an unused bin, 1 to 60 hold digits, and the rest record what is not finite.
const PLUS_INFINITY: usize = 61;
const MINUS_INFINITY: usize = 62;
const NAN: usize = 63;

/// Splits one f32 or f64 into bins.
pub(crate) fn lift(value: &[u8], carried: &mut [u8]) {
    let format = Format::of_size(value.len());
    let bits = if value.len() == 4 { u32::load(value).into() } else { u64::load(value) };
    let (negative, magnitude) = (bits & format.sign != 0, bits & !format.sign);
    carried.fill(0);
    if magnitude >= format.infinity() {
        let infinity = if negative { MINUS_INFINITY } else { PLUS_INFINITY };
        return (if magnitude > format.infinity() { NAN } else { infinity } as u64).store(carried);
    }
    let shift = ((magnitude >> format.fraction) as u32).saturating_sub(1);
    let significand = u128::from(magnitude - (u64::from(shift) << format.fraction)) << (shift % DIGIT_BITS);
    let digits = (0..3).rev().map(|nth| (nth, (significand >> (nth * DIGIT_BITS)) as u64 & DIGIT_MASK));
    for ((nth, digit), bin) in digits.filter(|&(_, digit)| digit != 0).zip(carried.as_chunks_mut::<8>().0) {
        let sum = if negative { digit.wrapping_neg() } else { digit };
        (sum << PLACE_BITS | u64::from(shift / DIGIT_BITS + nth + 1)).store(bin);
    }
}

/// Merges lists of bins.
pub(crate) fn combine(acc: &mut [u8], other: &[u8]) -> Flags {
    for (acc, other) in acc.as_chunks_mut::<SIZE>().0.iter_mut().zip(other.as_chunks::<SIZE>().0) {
        let (ours, theirs) = (bins(acc), bins(other));
        let (mut i, mut j) = (0, 0);
        for slot in acc.as_chunks_mut::<8>().0 {
            let top = (ours[i] & PLACE_MASK).max(theirs[j] & PLACE_MASK);
            let mut bin = top;
            for (list, next) in [(&ours, &mut i), (&theirs, &mut j)] {
                if list[*next] & PLACE_MASK == top {
                    bin = bin.wrapping_add(list[*next] & !PLACE_MASK);
                    *next += 1;
                }
            }
            bin.store(slot);
        }
    }
    Flags::default()
}

/// Rounds each list once, to the nearest float of `size` bytes.
pub(crate) fn finish(size: usize, carried: &[u8], output: &mut [u8]) -> Flags {
    let format = Format::of_size(size);
    let mut flags = Flags::default();
    for (element, slot) in carried.as_chunks::<SIZE>().0.iter().zip(output.chunks_exact_mut(size)) {
        let bins = bins(element);
        let has = |place| bins.iter().any(|bin| bin & PLACE_MASK == place as u64);
        let opposed = has(PLUS_INFINITY) && has(MINUS_INFINITY);
        flags.invalid |= opposed;
        let bits = if opposed || has(NAN) {
            format.infinity() | 1 << (format.fraction - 1)
        } else if has(PLUS_INFINITY) {
            format.infinity()
        } else if has(MINUS_INFINITY) {
            format.infinity() | format.sign
        } else {
            let bits = format.round(&bins);
            flags.overflow |= bits & !format.sign == format.infinity();
            bits
        };
        slot.copy_from_slice(&bits.to_le_bytes()[..size]);
    }
    flags
}

fn bins(element: &[u8; SIZE]) -> [u64; BINS] {
    std::array::from_fn(|nth| u64::load(&element[nth * 8..]))
}

/// Adds up finite bins, times `sign`, with carries. Returns base-2³⁵ digits, or `None` if the total is negative.
fn digits(bins: &[u64; BINS], sign: i64) -> Option<[i64; 62]> {
    let mut digits = [0; 62];
    let (mut low, mut high) = (digits.len(), 0);
    for &bin in bins {
        if let Some(place) = ((bin & PLACE_MASK) as usize).checked_sub(1) {
            digits[place] += sign * (bin as i64 >> PLACE_BITS);
            (low, high) = (low.min(place), high.max(place));
        }
    }
    let mut carry = 0;
    for digit in digits.iter_mut().take(high + 2).skip(low) {
        carry += *digit;
        *digit = carry & DIGIT_MASK as i64;
        carry >>= DIGIT_BITS;
    }
    (carry == 0).then_some(digits)
}

#[derive(Clone, Copy)]
struct Format {
    sign: u64,
    fraction: u32,
}

impl Format {
    fn of_size(size: usize) -> Self {
        Self { sign: 1 << (8 * size - 1), fraction: if size == 4 { 23 } else { 52 } }
    }

    fn infinity(self) -> u64 {
        self.sign - (1 << self.fraction)
    }

    /// The bits of the float nearest to the total, ties to even. A total of zero is +0.0.
    fn round(self, bins: &[u64; BINS]) -> u64 {
        match digits(bins, 1) {
            Some(digits) => self.round_magnitude(&digits),
            None => self.sign | digits(bins, -1).map_or(0, |digits| self.round_magnitude(&digits)),
        }
    }

    fn round_magnitude(self, digits: &[i64]) -> u64 {
        let Some(top) = digits.iter().rposition(|&digit| digit != 0) else { return 0 };
        // Three digits are at least 71 bits, which leaves room below an f64's 53 for one that stands for the rest.
        let low = top.saturating_sub(2);
        let leading = digits[low..=top].iter().rev().fold(0, |sum, &digit| sum << DIGIT_BITS | digit as u128);
        let leading = leading | u128::from(digits[..low].iter().any(|&digit| digit != 0));
        let dropped = leading.ilog2().saturating_sub(self.fraction);
        let (kept, rest) = (leading >> dropped, leading & ((1 << dropped) - 1));
        let up = 2 * rest + (kept & 1) > 1 << dropped;
        // The significand's leading one adds to the exponent field, as does a carry out of it.
        let exponent = u128::from(low as u32 * DIGIT_BITS + dropped);
        ((exponent << self.fraction) + kept + u128::from(up)).min(self.infinity().into()) as u64
    }
}
