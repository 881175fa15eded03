//! The two checks of a packet: `pcrc` over its length and channel, and `ecrc` over everything.
//!
//! Read the bytes as one little-endian polynomial M(y) over GF(2). Each step of a reflected CRC divides by y, so after
//! n bytes its state is (initial + M) · y^(-8n) mod P. Everything here follows from that.

mod loops;
mod polynomial;
#[cfg(target_arch = "x86_64")]
mod x86;

use loops::{CheckLoop, PacketLoop, SealLoop};
use polynomial::{LONGEST, ONES, divide, multiply};

/// Both CRCs are reflected, start from all ones, and are inverted at the end.
#[doc(hidden)]
pub const PCRC_POLYNOMIAL: u16 = 0x3d;
#[doc(hidden)]
pub const PCRC_ONES: u16 = 0x3f;
#[doc(hidden)]
pub const ECRC_POLYNOMIAL: u32 = 0xaf_23da;
#[doc(hidden)]
pub const ECRC_ONES: u32 = 0xff_ffff;

/// The `pcrc` of a packet of `len` words on channel `vc`.
///
/// ```
/// assert_eq!(genz_wire::crc::pcrc(0, 9), 0x0c);
/// ```
#[inline(always)]
pub fn pcrc(vc: u8, len: u8) -> u8 {
    // The check is linear, so two small tables do for one of 4,096 entries.
    const BY_LEN: [u8; 128] = pcrc_table(0, PCRC_ONES);
    const BY_VC: [u8; 32] = pcrc_table(7, 0);
    BY_LEN[usize::from(len & 127)] ^ BY_VC[usize::from(vc & 31)]
}

/// The `ecrc` of a packet, given all of it but the last three bytes.
///
/// ```
/// assert_eq!(genz_wire::crc::ecrc(b"123456789"), 0xd90980);
/// ```
#[inline]
pub fn ecrc(bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(state) = x86::state(bytes) {
        return state ^ ONES;
    }
    state_by_table(ONES, bytes) ^ ONES
}

/// Whether each of the packets of `size` bytes that lie back to back has the right `ecrc`.
#[inline]
pub(crate) fn are_sound(packets: &[u8], size: usize) -> bool {
    run(size, CheckLoop(packets))
}

/// Has `write` fill in packets of `size` bytes until it says no or `space` is full, and gives each its `ecrc`. Gives
/// their length.
#[inline]
pub(crate) fn seal_each(space: &mut [u8], size: usize, write: impl FnMut(&mut [u8]) -> bool) -> usize {
    run(size, SealLoop(space, write))
}

#[inline]
fn run<J: PacketLoop>(size: usize, work: J) -> J::Output {
    #[cfg(target_arch = "x86_64")]
    let work = match x86::unrolled(size, work) {
        Ok(output) => return output,
        Err(work) => work,
    };
    work.run(size, |packet| ecrc(&packet[..size - 3]))
}

/// What the `ecrc` of `total` bytes changes by when their first bytes change by `difference`.
pub(crate) fn ecrc_change(difference: &[u8], total: usize) -> u32 {
    multiply(state_by_table(0, difference), SHIFTS[total - difference.len()])
}

/// y^(-8n) mod P: what n bytes of zeros do to a state.
static SHIFTS: [u32; LONGEST + 1] = {
    let (mut table, mut n) = ([1; LONGEST + 1], 1);
    while n <= LONGEST {
        table[n] = divide(table[n - 1], 8);
        n += 1;
    }
    table
};

/// For each of eight places in a word, each byte's share of the state after the word.
static BYTES: [[u32; 256]; 8] = {
    let (mut table, mut n) = ([[0; 256]; 8], 0);
    while n < 8 * 256 {
        table[n / 256][n % 256] = divide(n as u32 % 256, 64 - n as u32 / 256 * 8);
        n += 1;
    }
    table
};

fn state_by_table(mut state: u32, bytes: &[u8]) -> u32 {
    let (words, rest) = bytes.as_chunks::<8>();
    for word in words {
        let word = (u64::from_le_bytes(*word) ^ u64::from(state)).to_le_bytes();
        state = word.iter().zip(&BYTES).fold(0, |sum, (&byte, shares)| sum ^ shares[usize::from(byte)]);
    }
    rest.iter().fold(state, |state, &byte| state >> 8 ^ BYTES[7][usize::from(state as u8 ^ byte)])
}

const fn pcrc_table<const N: usize>(shift: u32, ones: u16) -> [u8; N] {
    let (mut table, mut n) = ([0; N], 0);
    while n < N {
        let (mut state, mut bit) = (ones ^ (n as u16) << shift, 0);
        while bit < 12 {
            state = state >> 1 ^ ((state & 1) * PCRC_POLYNOMIAL);
            bit += 1;
        }
        table[n] = (state ^ ones) as u8;
        n += 1;
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    pub(super) fn noise() -> Vec<u8> {
        (0..600_u32).map(|n| (n.wrapping_add(7).wrapping_mul(2_654_435_761) >> 13) as u8).collect()
    }

    #[test]
    fn ecrc_matches_its_definition_at_every_length() {
        let bytes = noise();
        let mut state = ONES;
        for (length, &byte) in bytes.iter().enumerate() {
            assert_eq!(ecrc(&bytes[..length]), state ^ ONES, "{length} bytes");
            assert_eq!(state_by_table(ONES, &bytes[..length]), state, "{length} bytes");
            state = (0..8).fold(state ^ u32::from(byte), |s, _| s >> 1 ^ if s & 1 == 1 { 0xaf_23da } else { 0 });
        }
    }
}
