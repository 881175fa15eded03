//! The memory that a program shares with its endpoint.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use memmap2::MmapRaw;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

/// A mapping, and which parts of it open operations hold.
#[derive(Debug)]
pub struct SharedMemory {
    map: Arc<MmapRaw>,
    /// The end of each claim, by its start.
    claims: BTreeMap<usize, usize>,
}

/// A part of the mapping, which it keeps alive.
#[derive(Debug)]
pub struct Lease {
    map: Arc<MmapRaw>,
    range: Range<usize>,
}

impl SharedMemory {
    /// Makes `len` bytes, which take room only once they are touched, and a descriptor to send to the endpoint.
    pub fn create(len: u64) -> io::Result<(Self, OwnedFd)> {
        let file = File::from(memfd_create("genz", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
        file.set_len(len)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
        let descriptor = OwnedFd::from(file);
        Ok((Self::open(&descriptor)?, descriptor))
    }

    /// Maps a program's memory. If it could shrink, touching what had gone would kill the endpoint.
    pub fn open(descriptor: &OwnedFd) -> io::Result<Self> {
        if !fcntl(descriptor, FcntlArg::F_GET_SEALS).is_ok_and(|seals| seals & SealFlag::F_SEAL_SHRINK.bits() != 0) {
            return Err(io::Error::other("it must be a memfd sealed with F_SEAL_SHRINK"));
        }
        Ok(Self { map: Arc::new(MmapRaw::map_raw(descriptor)?), claims: BTreeMap::new() })
    }

    /// Claims a range, unless it is out of bounds or meets another claim.
    pub fn claim(&mut self, range: Range<usize>) -> bool {
        let is_clear = self.claims.range(..range.end).next_back().is_none_or(|(_, &end)| end <= range.start);
        let is_good = range.end <= self.map.len() && (is_clear || range.is_empty());
        if is_good && !range.is_empty() {
            self.claims.insert(range.start, range.end);
        }
        is_good
    }

    /// Claims the first `len` bytes that are free, at a multiple of 64, and gives their offset.
    pub fn allocate(&mut self, len: usize) -> Option<usize> {
        let after = |end: usize| end.next_multiple_of(64);
        // With many operations open, a search for the first gap would make posting quadratic.
        let top = self.claims.last_key_value().map_or(0, |(_, &end)| after(end));
        let starts = std::iter::once(0).chain(self.claims.values().map(|&end| after(end)));
        let mut gaps = starts.zip(self.claims.keys()).take(64);
        let offset = gaps.find(|&(start, &next)| start + len <= next).map_or(top, |(start, _)| start);
        self.claim(offset..offset.checked_add(len)?).then_some(offset)
    }

    /// Ends a claim, none of whose leases may be used again.
    pub fn release(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.claims.remove(&range.start);
        }
    }

    /// Lends a part of a claim. Leases that are used at the same time must not overlap.
    pub fn lease(&self, offset: usize, len: usize) -> Lease {
        let range = if len == 0 { 0..0 } else { offset..offset + len };
        assert!(range.end <= self.map.len(), "a lease lies inside a claim");
        Lease { map: Arc::clone(&self.map), range }
    }
}

impl AsRef<[u8]> for Lease {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range is inside the mapping, which cannot shrink, and claims keep this process's leases apart.
        // The other process must leave an open operation's bytes alone; if it does not, they are only ever data.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(self.range.start), self.range.len()) }
    }
}

impl AsMut<[u8]> for Lease {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `as_ref`.
        unsafe { std::slice::from_raw_parts_mut(self.map.as_mut_ptr().add(self.range.start), self.range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_stay_apart_and_in_bounds_and_their_room_is_reused() {
        let (mut memory, descriptor) = SharedMemory::create(4096).unwrap();
        assert_eq!([100, 10, 4000].map(|len| memory.allocate(len)), [Some(0), Some(128), None]);
        assert!(!memory.claim(99..101) && !memory.claim(110..129) && memory.claim(100..128));
        memory.release(0..100);
        assert_eq!(memory.allocate(64), Some(0));

        memory.lease(128, 2).as_mut().copy_from_slice(b"hi");
        assert_eq!(SharedMemory::open(&descriptor).unwrap().lease(128, 2).as_ref(), b"hi");
        assert!(SharedMemory::open(&File::open("/dev/null").unwrap().into()).is_err());
    }
}
