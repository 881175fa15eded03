//! Memory for payloads, which is reused and never given back.

use std::ops::Range;
use std::sync::Arc;

use genz_fabric::cache::prefetch;
use genz_wire::MAX_PAYLOAD;

/// Spare blocks lie in no order, so the processor must be told which will be wanted in this many turns.
pub const PREFETCH_DISTANCE: usize = 4;

/// The payload of one segment, or those of several in a row.
#[derive(Default)]
pub enum Payload {
    #[default]
    Empty,
    /// So many zeros, in a run without data.
    Absent(u16),
    /// A block, and how much of it is used.
    Single(Box<Block>, u16),
    /// Some of a finished train's blocks. Its slots and the transmit queue share them, so that they are not copied.
    Shared(Arc<Vec<Block>>, Range<u16>),
}

/// Room for the longest payload.
#[repr(align(64))]
pub struct Block(pub [u8; MAX_PAYLOAD]);

/// Spare memory. The most recently freed goes out first, while it is still in the cache.
#[derive(Default)]
pub struct BufferPool {
    #[allow(clippy::vec_box, reason = "blocks are handed out without being moved")]
    blocks: Vec<Box<Block>>,
    trains: Vec<Vec<Block>>,
    /// Whether data is zeros, and need not be kept. The bitmaps of polls are kept all the same.
    pub is_timing_only: bool,
}

impl Payload {
    pub fn shared(blocks: Vec<Block>) -> Self {
        let count = u16::try_from(blocks.len()).expect("a train is kept only if it fits the window");
        Self::Shared(Arc::new(blocks), 0..count)
    }

    /// How many segments it is for.
    #[inline]
    pub fn count(&self) -> u32 {
        if let Self::Shared(_, range) = self { range.len() as u32 } else { 1 }
    }

    /// The bytes of its first segment.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Empty => &[],
            Self::Absent(len) => &[0; MAX_PAYLOAD][..usize::from(*len)],
            Self::Single(block, len) => &block.0[..usize::from(*len)],
            Self::Shared(blocks, range) => &blocks[usize::from(range.start)].0,
        }
    }

    /// Its blocks if they are full, as those of a train must be.
    #[inline]
    pub fn full_blocks(&self) -> Option<&[Block]> {
        match self {
            Self::Single(block, len) if usize::from(*len) == MAX_PAYLOAD => Some(std::slice::from_ref(block)),
            Self::Shared(blocks, range) => Some(&blocks[range.start.into()..range.end.into()]),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn prefetch(&self) {
        if let Self::Single(block, _) = self {
            prefetch(&**block, 0);
        }
    }
}

impl BufferPool {
    #[inline]
    pub fn copy(&mut self, bytes: &[u8]) -> Payload {
        if bytes.is_empty() {
            return Payload::Empty;
        } else if self.is_timing_only && *bytes == [0; MAX_PAYLOAD][..bytes.len()] {
            return Payload::Absent(bytes.len() as u16);
        }
        let mut block = self.blocks.pop().unwrap_or_else(|| Box::new(Block([0; MAX_PAYLOAD])));
        self.blocks.iter().nth_back(PREFETCH_DISTANCE).inspect(|&later| prefetch(&**later, 0));
        // A copy of a known length is a few vector moves rather than a call.
        match <&[u8; MAX_PAYLOAD]>::try_from(bytes) {
            Ok(full) => block.0 = *full,
            Err(_) => block.0[..bytes.len()].copy_from_slice(bytes),
        }
        Payload::Single(block, bytes.len() as u16)
    }

    #[inline]
    pub fn copy_train<'a>(&mut self, payloads: impl Iterator<Item = &'a [u8; MAX_PAYLOAD]>) -> Vec<Block> {
        let mut blocks = self.trains.pop().unwrap_or_default();
        blocks.extend(payloads.map(|payload| Block(*payload)));
        blocks
    }

    /// Some of a payload's segments, counted from its first. Only a single one is copied.
    #[inline]
    pub fn slice(&mut self, payload: &Payload, part: Range<u32>) -> Payload {
        debug_assert!(part.start < part.end && part.end <= payload.count(), "a slice lies within its payload");
        let Payload::Shared(blocks, all) = payload else { return self.copy(payload.bytes()) };
        Payload::Shared(Arc::clone(blocks), all.start + part.start as u16..all.start + part.end as u16)
    }

    #[inline]
    pub fn free(&mut self, payload: Payload) {
        match payload {
            Payload::Empty | Payload::Absent(_) => {}
            Payload::Single(block, _) => self.blocks.push(block),
            Payload::Shared(blocks, _) => Arc::into_inner(blocks).into_iter().for_each(|last| self.free_train(last)),
        }
    }

    pub fn free_train(&mut self, mut blocks: Vec<Block>) {
        blocks.clear();
        self.trains.extend((blocks.capacity() > 0).then_some(blocks));
    }
}
