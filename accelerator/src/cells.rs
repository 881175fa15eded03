//! Memory for payloads, which is reused and never given back.

use std::ops::{Deref, DerefMut};

use genz_fabric::cache::prefetch;
use genz_wire::MAX_PAYLOAD;

/// One payload's worth of memory.
pub struct Cell(Box<Bytes>);

/// A train's payloads, side by side.
pub type Row = Vec<Payload>;

#[repr(align(64))]
pub struct Payload(pub [u8; MAX_PAYLOAD]);

/// Spare cells and rows. The most recently freed goes out first, while it is still in the cache.
#[derive(Default)]
pub struct Cells {
    spare: Vec<Cell>,
    rows: Vec<Row>,
}

#[repr(C, align(32))]
struct Bytes {
    data: [u8; MAX_PAYLOAD],
    len: usize,
}

/// Spare cells lie in no order, so the processor must be told which will be wanted in this many turns.
pub const CELLS_AHEAD: usize = 4;

impl Cell {
    #[inline(always)]
    pub fn prefetch(&self) {
        prefetch(&*self.0, 0);
    }
}

impl Cells {
    /// A cell that holds `payload`, unless that is empty.
    #[inline]
    pub fn copy(&mut self, payload: &[u8]) -> Option<Cell> {
        if payload.is_empty() {
            return None;
        }
        let mut cell = self.spare.pop().unwrap_or_else(|| Cell(Box::new(Bytes { data: [0; MAX_PAYLOAD], len: 0 })));
        self.spare.iter().nth_back(CELLS_AHEAD).inspect(|later| later.prefetch());
        cell.0.len = payload.len();
        // A copy of a known length is a few vector moves rather than a call.
        match <&[u8; MAX_PAYLOAD]>::try_from(payload) {
            Ok(full) => cell.0.data = *full,
            Err(_) => cell.copy_from_slice(payload),
        }
        Some(cell)
    }

    #[inline]
    pub fn free(&mut self, cell: Option<Cell>) {
        self.spare.extend(cell);
    }

    #[inline]
    pub fn copy_row<'a>(&mut self, payloads: impl Iterator<Item = &'a [u8; MAX_PAYLOAD]>) -> Row {
        let mut row = self.rows.pop().unwrap_or_default();
        row.extend(payloads.map(|payload| Payload(*payload)));
        row
    }

    pub fn free_row(&mut self, mut row: Row) {
        row.clear();
        self.rows.push(row);
    }
}

/// What a cell holds, or nothing.
#[inline]
pub fn bytes(cell: &Option<Cell>) -> &[u8] {
    cell.as_deref().unwrap_or_default()
}

impl Deref for Cell {
    type Target = [u8];
    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0.data[..self.0.len]
    }
}

impl DerefMut for Cell {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0.data[..self.0.len]
    }
}
