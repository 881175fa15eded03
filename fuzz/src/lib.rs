//! What the three targets that read files share.

use genz_capture::{Pairing, Reader};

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
