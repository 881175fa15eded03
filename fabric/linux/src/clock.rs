//! The one clock that all of a fabric's processes read, and the alarm that wakes them by it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use genz_fabric::Time;
use nix::sys::timerfd::{self, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// The machine's monotonic clock, counted from the fabric's start. A copy reads the same in any process of the machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clock {
    origin_ns: u64,
}

impl Clock {
    /// A clock that reads zero now.
    pub fn start() -> Self {
        Self { origin_ns: monotonic_ns() }
    }

    /// A clock that reads `now`, as one on another machine has just done.
    pub fn reading(now: Time) -> Self {
        Self { origin_ns: monotonic_ns().saturating_sub(now.as_ns()) }
    }

    /// The fabric's time.
    #[inline]
    pub fn now(self) -> Time {
        Time::from_ps(monotonic_ns().saturating_sub(self.origin_ns).saturating_mul(1_000))
    }
}

fn monotonic_ns() -> u64 {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("every Linux has a monotonic clock");
    Duration::from(now).as_nanos() as u64
}

/// A timer that is set lazily.
///
/// Nearly every packet moves a retry deadline later, and setting a timer costs a system call and often an exit from
/// the virtual machine. So the alarm is only ever moved earlier: otherwise it rings early, and is set again then.
pub(crate) struct Alarm {
    timer: TimerFd,
    clock: Clock,
    set_for: Time,
}

impl Alarm {
    pub fn new(clock: Clock) -> io::Result<Self> {
        let timer =
            TimerFd::new(timerfd::ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC)?;
        Ok(Self { timer, clock, set_for: Time::NEVER })
    }

    /// Makes sure that the alarm rings no later than `deadline`.
    pub fn ring_by(&mut self, deadline: Time) -> io::Result<()> {
        if deadline < self.set_for {
            let at = Duration::from_nanos(self.clock.origin_ns + deadline.as_ps().div_ceil(1_000));
            self.timer.set(Expiration::OneShot(at.into()), TimerSetTimeFlags::TFD_TIMER_ABSTIME)?;
            self.set_for = deadline;
        }
        Ok(())
    }

    /// Notes that it rang. The descriptor is watched for edges, so it need not be read.
    pub fn rang(&mut self) {
        self.set_for = Time::NEVER;
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}
