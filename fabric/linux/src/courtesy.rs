//! Giving way before going to sleep.
//!
//! To wake a process costs its waker more than to send it a frame, most of all in a virtual machine whose other core has
//! halted. So a node that expects an answer soon first lets the other processes run, and looks again. It keeps no core
//! from any of them, and where that does not pay it soon stops trying.

use std::io;

use genz_fabric::{Span, Time};

use crate::Clock;
use crate::home::Home;

/// The most looks in one wait.
const LOOKS: u32 = 16;
/// In a longer wait a wake-up costs little, and gets ahead of other work on a busy machine, which giving way does not.
const LONGEST: Span = Span::from_us(2_000);
/// The most waits that are slept through after one in which giving way did not pay.
const MOST_SKIPPED: u32 = 255;

pub(crate) struct Courtesy {
    home: Home,
    /// It doubles with each failure, and halves with each success.
    penalty: u32,
    to_skip: u32,
}

impl Courtesy {
    pub fn new(home: Home) -> Self {
        Self { home, penalty: 0, to_skip: 0 }
    }

    /// Gives way until `look` finds something, for a short while, and says whether it did.
    pub fn wait(
        &mut self,
        clock: Clock,
        began: Time,
        deadline: Time,
        mut look: impl FnMut() -> io::Result<bool>,
    ) -> io::Result<bool> {
        if self.to_skip > 0 {
            self.to_skip -= 1;
            return Ok(false);
        }
        let (end, mut looks) = (began + LONGEST, 0);
        loop {
            std::thread::yield_now();
            let (found, now) = (look()?, clock.now());
            looks += 1;
            if found || looks == LOOKS || now >= end.min(deadline) {
                let paid = found && now < end;
                self.to_skip = if paid { 0 } else { self.penalty };
                self.penalty = if paid { self.penalty / 2 } else { (2 * self.penalty + 1).min(MOST_SKIPPED) };
                self.home.keep(paid);
                return Ok(found);
            }
        }
    }
}
