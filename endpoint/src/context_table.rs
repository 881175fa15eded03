//! An endpoint's contexts, and what is known of them while nothing touches them.

use std::ops::{Deref, DerefMut};

use genz_fabric::Time;
use genz_fabric::time::earliest;

use crate::context::{Context, Traffic};
use crate::shared::Shared;

/// In the order of their ids. The packets of a schedule pass them by, and need not each ask them everything again.
#[derive(Default)]
pub struct ContextTable {
    all: Vec<Context>,
    /// How many in a row have had nothing to send since any was changed.
    silent: usize,
    /// Their earliest deadline, once all have been silent.
    deadline: Option<Time>,
}

impl ContextTable {
    /// The next packet of the context whose turn it is. Turns must go round them all.
    #[inline]
    pub fn poll_transmit(&mut self, turn: usize, now: Time, space: &mut [u8], shared: &mut Shared) -> Option<usize> {
        if self.silent == self.all.len() {
            return None;
        }
        let len = self.all[turn].poll_transmit(now, Traffic::All, space, shared);
        self.silent = if len.is_some() { 0 } else { self.silent + 1 };
        if self.silent == self.all.len() {
            self.deadline = self.find_deadline();
        }
        len
    }

    /// Has them all asked again, though none has been changed.
    pub fn wake(&mut self) {
        self.silent = 0;
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        if self.silent > 0 && self.silent == self.all.len() { self.deadline } else { self.find_deadline() }
    }

    fn find_deadline(&self) -> Option<Time> {
        self.all.iter().map(Context::deadline).fold(None, earliest)
    }
}

impl Deref for ContextTable {
    type Target = Vec<Context>;

    #[inline]
    fn deref(&self) -> &Vec<Context> {
        &self.all
    }
}

impl DerefMut for ContextTable {
    #[inline]
    fn deref_mut(&mut self) -> &mut Vec<Context> {
        self.silent = 0;
        &mut self.all
    }
}
