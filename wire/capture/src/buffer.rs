//! A fixed buffer that slides over a stream. No length in the input decides what is allocated.

use std::io::{self, ErrorKind, Read};

/// The most that can be looked at in one piece: four times the longest frame that libpcap takes.
pub(crate) const CAPACITY: usize = 1 << 20;

pub(crate) struct ReadBuffer<'a> {
    input: Box<dyn Read + 'a>,
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    /// The stream's offset at `start`.
    offset: u64,
    ended: bool,
}

impl<'a> ReadBuffer<'a> {
    pub(crate) fn new(input: impl Read + 'a) -> Self {
        Self { input: Box::new(input), bytes: vec![0; 1 << 12], start: 0, end: 0, offset: 0, ended: false }
    }

    /// Reads until `wanted` bytes are held, or as many as there are or can be. Gives all that are held.
    pub(crate) fn fill(&mut self, wanted: usize) -> io::Result<&[u8]> {
        while self.end - self.start < wanted.min(CAPACITY) && !self.ended {
            self.make_room();
            match self.input.read(&mut self.bytes[self.end..]) {
                Ok(read) => (self.end, self.ended) = (self.end + read, read == 0),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(self.held())
    }

    pub(crate) fn held(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    /// Moves past `count` of the bytes that are held, and gives them.
    pub(crate) fn advance(&mut self, count: usize) -> &[u8] {
        self.start += count;
        self.offset += count as u64;
        &self.bytes[self.start - count..self.start]
    }

    /// The last `count` bytes that were passed, which stay until the next fill.
    pub(crate) fn passed(&self, count: usize) -> &[u8] {
        &self.bytes[self.start - count..self.start]
    }

    /// Moves past `count` bytes, held or not. False if the stream ends first.
    pub(crate) fn skip(&mut self, mut count: usize) -> io::Result<bool> {
        while count > 0 {
            let step = self.fill(1)?.len().min(count);
            if step == 0 {
                return Ok(false);
            }
            count -= self.advance(step).len();
        }
        Ok(true)
    }

    /// Whether more has been asked for than the stream had.
    pub(crate) fn is_exhausted(&self) -> bool {
        self.ended && self.start == self.end
    }

    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }

    /// The buffer doubles only when real bytes have filled it.
    fn make_room(&mut self) {
        if self.end < self.bytes.len() {
            return;
        }
        self.bytes.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        self.bytes.resize((2 * self.bytes.len()).min(CAPACITY), 0);
    }
}

/// Lets a decompressor or a transcoder take over a stream whose first bytes have been looked at.
impl Read for ReadBuffer<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.fill(1)?.len().min(into.len());
        into[..count].copy_from_slice(self.advance(count));
        Ok(count)
    }
}
