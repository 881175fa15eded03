//! Busy polling: a node yields its core and looks again, before it goes to sleep.
//!
//! To wake a process costs its waker more than to send it a frame, most of all in a virtual machine whose other core has
//! halted. So a node whose last wait was short first lets the other processes run, and looks again. It keeps no core
//! from any of them, and where that does not pay it soon stops trying.

use std::io;

use genz_fabric::{Span, Time};

use crate::Clock;
use crate::affinity::CpuAffinity;

/// In a longer wait a wake-up costs little, and gets ahead of other work on a busy machine, which polling does not.
/// It is less than the time that Linux gives such work at once.
const SHORT: Span = Span::from_us(1_250);
/// The least and the most time for which a node only sleeps, after polling has not paid.
const BACKOFFS: [Span; 2] = [Span::from_us(500), Span::from_ms(250)];

pub(crate) struct BusyPoll {
    affinity: CpuAffinity,
    was_short: bool,
    /// It grows fast with failures and shrinks slowly with successes, since one failure costs as much as many save.
    backoff: Span,
    resumes_at: Time,
}

impl BusyPoll {
    pub fn new(affinity: CpuAffinity) -> Self {
        Self { affinity, was_short: false, backoff: Span::ZERO, resumes_at: Time::ZERO }
    }

    /// Yields until `look` finds something, for a short while, and says whether it did.
    pub fn wait(
        &mut self,
        clock: Clock,
        began: Time,
        deadline: Time,
        mut look: impl FnMut() -> io::Result<bool>,
    ) -> io::Result<bool> {
        while self.is_on(began) {
            std::thread::yield_now();
            let (found, now) = (look()?, clock.now());
            if now >= began + SHORT {
                self.backoff = (self.backoff * 4).clamp(BACKOFFS[0], BACKOFFS[1]);
                self.resumes_at = now + self.backoff;
                self.affinity.release();
            } else if found {
                self.backoff = self.backoff - self.backoff / 4;
            }
            if found || now >= deadline {
                return Ok(found);
            }
        }
        Ok(false)
    }

    /// Notes a whole wait, and whether the turn before it moved few bytes.
    pub fn record_wait(&mut self, began: Time, now: Time, was_brief: bool) {
        self.was_short = now < began + SHORT;
        if self.is_on(now) { self.affinity.pin(was_brief) } else { self.affinity.release() }
    }

    /// Starts afresh, because the node has been given other work.
    pub fn reset(&mut self) {
        (self.backoff, self.resumes_at) = (Span::ZERO, Time::ZERO);
    }

    fn is_on(&self, now: Time) -> bool {
        self.was_short && now >= self.resumes_at
    }
}
