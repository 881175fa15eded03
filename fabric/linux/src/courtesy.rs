//! Giving way before going to sleep.
//!
//! To wake a process costs its waker more than to send it a frame, most of all in a virtual machine whose other core has
//! halted. So a node whose last wait was short first lets the other processes run, and looks again. It keeps no core
//! from any of them, and where they do not give it back it soon stops trying.

use std::io;

use genz_fabric::{Span, Time};

use crate::Clock;
use crate::home::Home;

/// How long a node goes on giving way.
const PATIENCE: Span = Span::from_us(1_000);
/// In a longer wait a wake-up costs little, and gets ahead of other work on a busy machine, which giving way does not.
const SHORT: Span = Span::from_us(2_000);
/// The most waits that are slept through after one in which the core was kept from the node.
const MOST_SKIPPED: u32 = 255;

pub(crate) struct Courtesy {
    home: Home,
    was_short: bool,
    /// It doubles each time that giving way makes a wait long, and otherwise halves.
    penalty: u32,
    to_skip: u32,
}

impl Courtesy {
    pub fn new(home: Home) -> Self {
        Self { home, was_short: false, penalty: 0, to_skip: 0 }
    }

    /// Gives way until `look` finds something, for a short while, and says whether it did.
    pub fn wait(
        &mut self,
        clock: Clock,
        began: Time,
        deadline: Time,
        mut look: impl FnMut() -> io::Result<bool>,
    ) -> io::Result<bool> {
        if !self.was_short || self.to_skip > 0 {
            self.to_skip = self.to_skip.saturating_sub(1);
            return Ok(false);
        }
        loop {
            std::thread::yield_now();
            let (found, now) = (look()?, clock.now());
            if found || now >= deadline.min(began + PATIENCE) {
                let is_crowded = now >= began + SHORT;
                self.to_skip = if is_crowded { self.penalty } else { 0 };
                self.penalty = if is_crowded { (2 * self.penalty + 1).min(MOST_SKIPPED) } else { self.penalty / 2 };
                return Ok(found);
            }
        }
    }

    /// Notes how long a wait took in all, and whether the turn before it moved few bytes.
    pub fn note(&mut self, waited: Span, was_brief: bool) {
        self.was_short = waited < SHORT;
        if self.was_short && self.to_skip == 0 { self.home.keep(was_brief) } else { self.home.leave() }
    }
}
