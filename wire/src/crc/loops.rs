//! Loops over packets of one size, which are compiled around each kernel.

use crate::format::section::words;

pub(super) trait PacketLoop {
    type Output;

    /// `sum` gives the `ecrc` that a whole packet should have.
    fn run(self, size: usize, sum: impl Fn(&[u8]) -> u32) -> Self::Output;
}

pub(super) struct CheckLoop<'a>(pub &'a [u8]);

impl PacketLoop for CheckLoop<'_> {
    type Output = bool;

    #[inline(always)]
    fn run(self, size: usize, sum: impl Fn(&[u8]) -> u32) -> bool {
        let mut wrong = 0;
        for packet in self.0.chunks_exact(size) {
            wrong |= sum(packet) ^ words::<1>(&packet[size - 4..])[0] >> 8;
        }
        wrong == 0
    }
}

pub(super) struct SealLoop<'a, W>(pub &'a mut [u8], pub W);

impl<W: FnMut(&mut [u8]) -> bool> PacketLoop for SealLoop<'_, W> {
    type Output = usize;

    /// Summing goes on while the next payloads come from memory, and keeps behind the stores that it would wait for.
    #[inline(always)]
    fn run(self, size: usize, sum: impl Fn(&[u8]) -> u32) -> usize {
        let Self(space, mut write) = self;
        let (mut written, mut sealed, mut has_more) = (0, 0, true);
        loop {
            has_more = has_more && space.get_mut(written..written + size).is_some_and(&mut write);
            written += if has_more { size } else { 0 };
            if sealed + (if has_more { 3 * size } else { 0 }) < written {
                let packet = &mut space[sealed..sealed + size];
                let ecrc = sum(packet).to_le_bytes();
                packet[size - 3..].copy_from_slice(&ecrc[..3]);
                sealed += size;
            } else if !has_more {
                return written;
            }
        }
    }
}
