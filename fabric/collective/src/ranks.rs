//! Sets of ranks, and the chunks in which they travel.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use genz_wire::MAX_PAYLOAD;
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

/// Ranks in one packet's bitmap.
pub const CHUNK_RANKS: u32 = 8 * MAX_PAYLOAD as u32;

/// A set of small numbers: ranks, or an accelerator's children. Bit `i % 8` of byte `i / 8` stands for `i`.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankSet {
    /// Never ends in a zero, so that equal sets compare equal.
    bytes: Bitmap,
}

type Bytes = SmallVec<[u8; 16]>;

/// Bytes that are copied when they are changed, if they are shared.
#[derive(Clone, Serialize, Deserialize)]
enum Bitmap {
    Own(Bytes),
    /// With the number of its bits.
    Shared(Arc<Bytes>, u32),
}

impl RankSet {
    /// The empty set.
    pub const fn new() -> Self {
        Self { bytes: Bitmap::Own(SmallVec::new_const()) }
    }

    /// Every rank of a group of `size`.
    pub fn all(size: u32) -> Self {
        let mut bytes = smallvec![0xff; size as usize / 8];
        if !size.is_multiple_of(8) {
            bytes.push((1 << (size % 8)) - 1);
        }
        Self { bytes: Bitmap::Own(bytes) }
    }

    /// The same set, whose clones share its memory.
    pub fn into_shared(mut self) -> Self {
        let len = self.len();
        Self { bytes: Bitmap::Shared(Arc::new(std::mem::take(&mut self.bytes)), len) }
    }

    /// Whether `rank` is in the set.
    #[inline]
    pub fn contains(&self, rank: u32) -> bool {
        self.bytes.get(rank as usize / 8).is_some_and(|byte| byte >> (rank % 8) & 1 == 1)
    }

    /// Adds `rank`, and says whether it is new.
    #[inline]
    pub fn insert(&mut self, rank: u32) -> bool {
        let (index, bit) = (rank as usize / 8, 1 << (rank % 8));
        if index >= self.bytes.len() {
            self.bytes.resize(index + 1, 0);
        }
        let new = self.bytes[index] & bit == 0;
        self.bytes[index] |= bit;
        new
    }

    /// Empties the set and keeps its memory.
    pub fn clear(&mut self) {
        self.bytes.clear();
    }

    /// How many ranks it holds.
    pub fn len(&self) -> u32 {
        match &self.bytes {
            Bitmap::Own(bytes) => bytes.iter().map(|byte| byte.count_ones()).sum(),
            Bitmap::Shared(_, len) => *len,
        }
    }

    /// `rank 3`, or `ranks 0-2, 5`.
    pub fn listed(&self) -> String {
        format!("{} {self}", if self.len() == 1 { "rank" } else { "ranks" })
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The ranks, in rising order.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        bits(&self.bytes)
    }

    /// The lowest rank.
    pub fn first(&self) -> Option<u32> {
        self.iter().next()
    }

    /// The highest rank.
    pub fn last(&self) -> Option<u32> {
        self.bytes.last().map(|byte| 8 * (self.bytes.len() as u32 - 1) + byte.ilog2())
    }

    /// All of it as a bitmap.
    pub fn bitmap(&self) -> &[u8] {
        &self.bytes
    }

    /// The ranks in either set.
    pub fn union(&self, other: &Self) -> Self {
        let mut both = self.clone();
        both.merge_chunk(0, &other.bytes);
        both
    }

    /// The ranks that are not in `other`.
    pub fn without(&self, other: &Self) -> Self {
        let theirs = other.bytes.iter().chain(std::iter::repeat(&0));
        Self { bytes: Bitmap::Own(self.bytes.iter().zip(theirs).map(|(ours, theirs)| ours & !theirs).collect()) }
            .trimmed()
    }

    /// The set that a bitmap stands for.
    pub fn from_bitmap(bitmap: &[u8]) -> Self {
        Self { bytes: Bitmap::Own(bitmap.into()) }.trimmed()
    }

    /// The bitmap of ranks from `index * CHUNK_RANKS` on, as one packet carries it.
    pub fn chunk(&self, index: u32) -> &[u8] {
        self.bytes.chunks(MAX_PAYLOAD).nth(index as usize).unwrap_or_default()
    }

    /// Adds the ranks of a chunk, and gives the number of new ones.
    pub fn merge_chunk(&mut self, index: u32, bitmap: &[u8]) -> u32 {
        let Some(last) = bitmap.iter().rposition(|&byte| byte != 0) else { return 0 };
        let start = index as usize * MAX_PAYLOAD;
        let len = self.bytes.len().max(start + last + 1);
        self.bytes.resize(len, 0);
        let mut new = 0;
        for (ours, theirs) in self.bytes[start..].iter_mut().zip(bitmap) {
            new += (theirs & !*ours).count_ones();
            *ours |= theirs;
        }
        new
    }

    fn trimmed(mut self) -> Self {
        while self.bytes.last() == Some(&0) {
            self.bytes.pop();
        }
        self
    }
}

impl Default for Bitmap {
    fn default() -> Self {
        Self::Own(Bytes::new())
    }
}

impl Deref for Bitmap {
    type Target = Bytes;

    #[inline]
    fn deref(&self) -> &Bytes {
        match self {
            Self::Own(bytes) => bytes,
            Self::Shared(bytes, _) => bytes,
        }
    }
}

impl DerefMut for Bitmap {
    #[inline]
    fn deref_mut(&mut self) -> &mut Bytes {
        if let Self::Shared(bytes, _) = self {
            *self = Self::Own(Bytes::clone(bytes));
        }
        let Self::Own(bytes) = self else { unreachable!("it has just been copied") };
        bytes
    }
}

impl PartialEq for Bitmap {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(&**self, &**other) || **self == **other
    }
}

impl Eq for Bitmap {}

/// The positions of a bitmap's set bits, in rising order.
pub fn bits(bitmap: &[u8]) -> impl Iterator<Item = u32> + '_ {
    let filled = (0u32..).zip(bitmap).filter(|&(_, &byte)| byte != 0);
    filled.flat_map(|(index, &byte)| (0..8).filter(move |bit| byte >> bit & 1 == 1).map(move |bit| 8 * index + bit))
}

impl FromIterator<u32> for RankSet {
    fn from_iter<I: IntoIterator<Item = u32>>(ranks: I) -> Self {
        let mut set = Self::new();
        for rank in ranks {
            set.insert(rank);
        }
        set
    }
}

impl fmt::Display for RankSet {
    /// As runs: `0-3, 7`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut ranks, mut separator) = (self.iter().peekable(), "");
        while let Some(first) = ranks.next() {
            let mut last = first;
            while let Some(next) = ranks.next_if_eq(&(last + 1)) {
                last = next;
            }
            write!(f, "{separator}{first}")?;
            if last > first {
                write!(f, "-{last}")?;
            }
            separator = ", ";
        }
        Ok(())
    }
}

impl fmt::Debug for RankSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_survives_its_chunks_in_any_order() {
        let set: RankSet = [0, 9, 2047, 2048, 7000].into_iter().collect();
        let mut copy = RankSet::new();
        let new: Vec<_> = [3, 0, 2, 1, 0].into_iter().map(|index| copy.merge_chunk(index, set.chunk(index))).collect();
        assert_eq!((copy, new), (set, vec![1, 3, 0, 1, 0]));
    }

    #[test]
    fn equal_sets_are_equal_however_they_were_made() {
        let low: RankSet = (0..3).collect();
        assert_eq!(RankSet::all(20).without(&(3..20).collect()), low);
        assert_eq!(RankSet::from_bitmap(&[7, 0, 0]), low);
        assert_eq!(low.union(&[7, 9, 10].into_iter().collect()).to_string(), "0-2, 7, 9-10");
    }
}
