//! The memory that a posted operation owns.

use std::fmt;

use genz_fabric::cache::{prefetch, zeros};
use genz_wire::MAX_PAYLOAD;
use serde::{Deserialize, Serialize};

/// Bytes that belong to an operation from its posting to its completion.
#[derive(Serialize, Deserialize)]
pub enum Buffer {
    /// On the heap.
    Owned(#[serde(with = "serde_bytes")] Vec<u8>),
    /// This many bytes that are not stored: they read as zeros, and writes are dropped. For timing-only runs.
    Absent(usize),
    /// In memory that a program shares with its endpoint. It never leaves the endpoint's process.
    #[serde(skip)]
    Lent(Box<dyn Memory>),
}

/// Memory that someone else has mapped.
pub trait Memory: AsRef<[u8]> + AsMut<[u8]> + Send {}

impl<T: AsRef<[u8]> + AsMut<[u8]> + Send> Memory for T {}

/// Gives `payload` back, and has the processor fetch the memory that is a few payloads further on.
///
/// Vectors are walked in order, but many at once and a little at a time, which the processor does not see through.
#[inline(always)]
pub fn read_ahead<T: ?Sized>(payload: &T) -> &T {
    prefetch(payload, 8 * MAX_PAYLOAD);
    payload
}

impl Buffer {
    /// Zeros on the heap, or nothing but their length if `absent`.
    pub fn zeroed(len: usize, absent: bool) -> Self {
        if absent { Self::Absent(len) } else { Self::Owned(zeros(len)) }
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Owned(bytes) => bytes.len(),
            Self::Absent(len) => *len,
            Self::Lent(memory) => (**memory).as_ref().len(),
        }
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether its bytes are left out.
    pub fn is_absent(&self) -> bool {
        matches!(self, Self::Absent(_))
    }

    /// All of it, unless it is absent.
    #[inline]
    pub fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Owned(bytes) => Some(bytes),
            Self::Absent(_) => None,
            Self::Lent(memory) => Some((**memory).as_ref()),
        }
    }

    /// All of it, unless it is absent.
    #[inline]
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        match self {
            Self::Owned(bytes) => Some(bytes),
            Self::Absent(_) => None,
            Self::Lent(memory) => Some((**memory).as_mut()),
        }
    }

    /// At most a payload's worth of it. The range must be in bounds.
    #[inline]
    pub fn read(&self, offset: usize, len: usize) -> &[u8] {
        match self.bytes() {
            Some(bytes) => read_ahead(&bytes[offset..offset + len]),
            None => &[0; MAX_PAYLOAD][..len],
        }
    }

    /// Overwrites a part of it. The range must be in bounds.
    #[inline]
    pub fn write(&mut self, offset: usize, data: &[u8]) {
        if let Some(bytes) = self.bytes_mut() {
            let place = &mut bytes[offset..offset + data.len()];
            read_ahead(place);
            place.copy_from_slice(data);
        }
    }

    /// Copies `len` bytes at `from` in `source` to `offset`. Both ranges must be in bounds.
    pub fn copy_from(&mut self, offset: usize, source: &Self, from: usize, len: usize) {
        if let Some(bytes) = source.bytes() {
            self.write(offset, &bytes[from..from + len]);
        }
    }

    /// Its bytes on the heap; none if it is absent.
    pub fn into_vec(self) -> Vec<u8> {
        match self {
            Self::Owned(bytes) => bytes,
            other => other.bytes().unwrap_or_default().to_vec(),
        }
    }
}

impl Default for Buffer {
    fn default() -> Self {
        Self::Owned(Vec::new())
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        self.bytes().map_or(Self::Absent(self.len()), |bytes| Self::Owned(bytes.to_vec()))
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Owned(bytes)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} B)", self.len())
    }
}
