//! The changes that a switch makes to a packet in flight.
//!
//! Each adjusts the CRCs by the difference that it makes. Working them out afresh would bless a damaged packet.
//! `packet` is exactly one packet; bytes of an impossible length are left alone.

use crate::format::section::{get, pack, put_words, words};
use crate::format::table::HEADER;
use crate::{MAX_PACKET, MIN_PACKET, crc};

/// Sets or clears the congestion mark.
pub fn set_ecn(packet: &mut [u8], ecn: bool) {
    flip(packet, |old| pack!(HEADER, "ecn" = get!(HEADER, old, "ecn") ^ u64::from(ecn)));
}

/// Sets the 10-bit deadline.
pub fn set_deadline(packet: &mut [u8], deadline: u16) {
    flip(packet, |old| pack!(HEADER, "deadline" = get!(HEADER, old, "deadline") ^ u64::from(deadline)));
}

/// Moves the packet to another virtual channel.
pub fn set_vc(packet: &mut [u8], vc: u8) {
    flip(packet, |old| {
        let change = get!(HEADER, old, "vc") as u8 ^ vc;
        pack!(HEADER, "vc" = change, "pcrc" = crc::pcrc(change, 0) ^ crc::pcrc(0, 0))
    });
}

/// Flips the header bits that `choose` gives, and those of the `ecrc` that follow from them.
fn flip(packet: &mut [u8], choose: impl FnOnce([u32; 3]) -> [u32; 3]) {
    if !(MIN_PACKET..=MAX_PACKET).contains(&packet.len()) {
        return;
    }
    let mut difference = [0; 12];
    put_words(&mut difference, choose(words(packet)));
    let covered = packet.len() - 3;
    xor(packet, &difference);
    xor(&mut packet[covered..], &crc::ecrc_change(&difference, covered).to_le_bytes());
}

fn xor(bytes: &mut [u8], with: &[u8]) {
    bytes.iter_mut().zip(with).for_each(|(byte, with)| *byte ^= with);
}
