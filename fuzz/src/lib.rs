//! What the targets share.

use genz_capture::{Pairing, Reader};
use genz_wire::crc;

/// Reads `input` to its end or its first error, as `genz decode` does.
pub fn read_all(input: &[u8]) {
    let Ok(mut reader) = Reader::new(input) else { return };
    let mut pairing = Pairing::default();
    while let Ok(Some(frame)) = reader.next_frame() {
        frame.ends();
        for found in frame.packets() {
            found.error(&found.dissect());
            if let Ok(packet) = found.packet {
                pairing.relate(&frame, packet);
            }
        }
    }
}

/// The input cut to whole words, with `len` and both CRCs made right. Its length must be one that a packet can have.
pub fn sealed(input: &[u8]) -> Vec<u8> {
    let mut bytes = input[..input.len() & !3].to_vec();
    let len = (bytes.len() / 4) as u8;
    bytes[0] = bytes[0] & 0x1f | len << 5;
    bytes[1] = bytes[1] & 0x0f | len >> 3 << 4;
    bytes[3] = bytes[3] & 3 | crc::pcrc(bytes[2] >> 3, len) << 2;
    let covered = bytes.len() - 3;
    let ecrc = crc::ecrc(&bytes[..covered]);
    bytes[covered..].copy_from_slice(&ecrc.to_le_bytes()[..3]);
    bytes
}
