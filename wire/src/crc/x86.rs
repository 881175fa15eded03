//! `ecrc` by carry-less multiplication.
//!
//! The usual method folds each block into the next, which is a chain of dependent multiplications. A packet is short
//! enough to do without: each eight bytes are multiplied by a constant for their distance from the end, all at once,
//! and the sum is reduced by Montgomery's method in two more multiplications.

use std::arch::x86_64::*;
use std::sync::LazyLock;

use super::loops::PacketLoop;
use super::polynomial::{LONGEST, ONES, P, divide, multiply};

/// The CRC's state after `bytes`, unless the processor or the length is unsuited.
#[inline]
pub(super) fn state(bytes: &[u8]) -> Option<u32> {
    static BEST: LazyLock<Option<CrcKernel>> = LazyLock::new(|| kernels().next());
    let kernel = BEST.filter(|_| (SHORTEST..=LONGEST).contains(&bytes.len()))?;
    // SAFETY: `kernels` lists only what this processor can run.
    Some(unsafe { kernel(bytes) })
}

/// The usual size of a packet with a full payload. At a known length the loops unroll, and take a third less time.
const FULL: usize = 296;

/// Does `work` with a kernel for packets of its `size`, or gives it back if there is none.
#[inline]
pub(super) fn unrolled<J: PacketLoop>(size: usize, work: J) -> Result<J::Output, J> {
    #[target_feature(enable = "pclmulqdq,vpclmulqdq,avx2,avx512f,avx512bw")]
    fn widest<J: PacketLoop>(work: J) -> J::Output {
        work.run(FULL, |packet| by_64_bytes_of::<{ FULL - 3 }>(packet) ^ ONES)
    }

    #[target_feature(enable = "pclmulqdq,vpclmulqdq,avx2")]
    fn wide<J: PacketLoop>(work: J) -> J::Output {
        work.run(FULL, |packet| by_32_bytes_of::<{ FULL - 3 }>(packet) ^ ONES)
    }

    match size {
        // SAFETY: the processor has just been found to have what that needs.
        FULL if has_widest() => Ok(unsafe { widest(work) }),
        // SAFETY: as above.
        FULL if has_wide() => Ok(unsafe { wide(work) }),
        _ => Err(work),
    }
}

#[inline]
fn has_wide() -> bool {
    // The first implies `pclmulqdq`.
    is_x86_feature_detected!("vpclmulqdq") && is_x86_feature_detected!("avx2")
}

#[inline]
fn has_widest() -> bool {
    has_wide() && is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw")
}

type CrcKernel = unsafe fn(&[u8]) -> u32;

const SHORTEST: usize = 16;
const WORDS: usize = LONGEST / 8;

/// The kernels that this processor can run, widest first.
fn kernels() -> impl Iterator<Item = CrcKernel> {
    let narrow = is_x86_feature_detected!("pclmulqdq");
    let all: [(bool, CrcKernel); 3] =
        [(has_widest(), by_64_bytes_of::<0>), (has_wide(), by_32_bytes_of::<0>), (narrow, by_16_bytes)];
    all.into_iter().filter_map(|(runs, kernel)| runs.then_some(kernel))
}

/// y^(64 - 8d) mod P for a word that starts d bytes from the end. A row holds distances 8 apart, falling, so that
/// neighbouring words find their constants side by side. Zeros follow, for loads that reach past the end.
static FACTORS: [[u64; WORDS + 8]; 8] = {
    let mut table = [[0; WORDS + 8]; 8];
    let y_16 = 1 << 16;
    let (mut factor, mut distance) = (multiply(multiply(y_16, y_16), multiply(y_16, y_16)), 1);
    while distance <= LONGEST {
        factor = divide(factor, 8);
        table[distance % 8][WORDS - distance.div_ceil(8)] = factor as u64;
        distance += 1;
    }
    table
};

/// 1/P mod y^64.
const P_INVERSE: u64 = {
    let (mut inverse, mut left, mut bit) = (0, 1_u64, 0);
    while bit < 64 {
        if left >> bit & 1 == 1 {
            inverse |= 1 << bit;
            left ^= (P as u64) << bit;
        }
        bit += 1;
    }
    inverse
};

/// The constants for each word of `length` bytes, and at least eight zeros.
#[inline(always)]
fn factors(length: usize) -> &'static [u64] {
    &FACTORS[length % 8][WORDS - length.div_ceil(8)..]
}

/// Takes the first `LENGTH` bytes, or with 0 all of them.
#[inline]
#[target_feature(enable = "pclmulqdq,vpclmulqdq,avx2,avx512f,avx512bw")]
fn by_64_bytes_of<const LENGTH: usize>(bytes: &[u8]) -> u32 {
    let bytes = if LENGTH == 0 { bytes } else { &bytes[..LENGTH] };
    let factors = factors(bytes.len()).as_ptr();
    let (mut sum, mut initial, mut at) = (_mm512_setzero_si512(), _mm512_maskz_set1_epi32(1, ONES as i32), 0);
    while at < bytes.len() {
        let mask = u64::MAX >> 64_usize.saturating_sub(bytes.len() - at);
        // SAFETY: the mask keeps the first load inside `bytes`, and eight zeros follow the last word's factor.
        let (block, by) = unsafe {
            (
                _mm512_maskz_loadu_epi8(mask, bytes.as_ptr().add(at).cast()),
                _mm512_loadu_si512(factors.add(at / 8).cast()),
            )
        };
        let block = _mm512_xor_si512(block, initial);
        let (low, high) = (_mm512_clmulepi64_epi128::<0x00>(block, by), _mm512_clmulepi64_epi128::<0x11>(block, by));
        sum = _mm512_xor_si512(sum, _mm512_xor_si512(low, high));
        initial = _mm512_setzero_si512();
        at += 64;
    }
    reduce(halve(_mm256_xor_si256(_mm512_castsi512_si256(sum), _mm512_extracti64x4_epi64::<1>(sum))))
}

/// The same, half as wide.
#[inline]
#[target_feature(enable = "pclmulqdq,vpclmulqdq,avx2")]
fn by_32_bytes_of<const LENGTH: usize>(bytes: &[u8]) -> u32 {
    let bytes = if LENGTH == 0 { bytes } else { &bytes[..LENGTH] };
    let factors = factors(bytes.len()).as_ptr();
    let (mut sum, mut at) = (_mm256_setzero_si256(), 0);
    while at + 32 <= bytes.len() {
        // SAFETY: the 32 bytes are inside `bytes`, and each of their words has a factor.
        let (block, by) = unsafe {
            (_mm256_loadu_si256(bytes.as_ptr().add(at).cast()), _mm256_loadu_si256(factors.add(at / 8).cast()))
        };
        let (low, high) = (_mm256_clmulepi64_epi128::<0x00>(block, by), _mm256_clmulepi64_epi128::<0x11>(block, by));
        sum = _mm256_xor_si256(sum, _mm256_xor_si256(low, high));
        at += 32;
    }
    finish(halve(sum), bytes, at)
}

#[target_feature(enable = "pclmulqdq")]
fn by_16_bytes(bytes: &[u8]) -> u32 {
    finish(_mm_setzero_si128(), bytes, 0)
}

/// Adds the bytes from `at` on and the initial value to `sum`, and reduces it.
#[inline]
#[target_feature(enable = "pclmulqdq")]
fn finish(mut sum: __m128i, bytes: &[u8], at: usize) -> u32 {
    let (blocks, rest) = bytes[at..].as_chunks::<16>();
    let factors = factors(bytes.len());
    for (block, by) in blocks.iter().zip(factors[at / 8..].as_chunks::<2>().0) {
        sum = _mm_xor_si128(sum, product(u128::from_le_bytes(*block), by));
    }
    // The last 16 bytes overlap those already counted, which the mask clears.
    let last = bytes.last_chunk().map_or(0, |last| u128::from_le_bytes(*last)) & !(u128::MAX >> (8 * rest.len()));
    sum = _mm_xor_si128(sum, product(last, self::factors(16)));
    let initial = _mm_clmulepi64_si128::<0x00>(_mm_cvtsi32_si128(ONES as i32), _mm_cvtsi64_si128(factors[0] as i64));
    reduce(_mm_xor_si128(sum, initial))
}

#[inline]
#[target_feature(enable = "pclmulqdq")]
fn product(block: u128, by: &[u64]) -> __m128i {
    let (block, by) = (_mm_set_epi64x((block >> 64) as i64, block as i64), _mm_set_epi64x(by[1] as i64, by[0] as i64));
    _mm_xor_si128(_mm_clmulepi64_si128::<0x00>(block, by), _mm_clmulepi64_si128::<0x11>(block, by))
}

#[inline]
#[target_feature(enable = "avx2")]
fn halve(sum: __m256i) -> __m128i {
    _mm_xor_si128(_mm256_castsi256_si128(sum), _mm256_extracti128_si256::<1>(sum))
}

/// sum · y^(-64) mod P: adds the multiple of P that clears the low 64 bits, and keeps the rest.
#[inline]
#[target_feature(enable = "pclmulqdq")]
fn reduce(sum: __m128i) -> u32 {
    let constants = _mm_set_epi64x(i64::from(P), P_INVERSE as i64);
    let multiple = _mm_clmulepi64_si128::<0x10>(_mm_clmulepi64_si128::<0x00>(sum, constants), constants);
    _mm_cvtsi128_si32(_mm_srli_si128::<8>(_mm_xor_si128(sum, multiple))) as u32
}

#[cfg(test)]
mod tests {
    use super::super::{state_by_table, tests::noise};
    use super::*;

    #[test]
    fn every_kernel_that_runs_here_matches_the_table() {
        let noise = noise();
        for (index, kernel) in kernels().enumerate() {
            for length in SHORTEST..=LONGEST {
                let bytes = &noise[length % 5..][..length];
                // SAFETY: `kernels` lists only what this processor can run.
                assert_eq!(unsafe { kernel(bytes) }, state_by_table(ONES, bytes), "kernel {index}, {length} bytes");
            }
        }
    }
}
