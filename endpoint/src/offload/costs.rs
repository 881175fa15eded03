//! What the steps of a schedule cost in time, and the processors that pay.

use genz_fabric::units::Rate;
use genz_fabric::{Span, Time};

use super::loggp::LogGp;

/// The longest message that is sent whole before its receive is known to be posted.
pub const EAGER_LIMIT: usize = 65_535;

/// The costs of running a schedule. By default everything is free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Costs {
    /// A processor's time for one send or one receive, whatever its size: LogGP's `o`.
    pub overhead: Span,
    /// A processor's time to match a message with its receive.
    pub matching: Span,
    /// How fast a processor combines; `None` is free.
    pub reduce_rate: Option<Rate>,
    /// Which processor runs the schedule.
    pub execute: Execute,
    /// Makes the endpoint part of a LogGOPS machine.
    pub loggp: Option<LogGp>,
}

/// Which processor runs a schedule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Execute {
    /// The offload engine, which the program's computation does not delay.
    #[default]
    Offload,
    /// The host's processor, which it shares with the program.
    Host,
}

impl Costs {
    /// The longest message that a program can send before its receive is posted.
    pub fn eager_limit(&self) -> usize {
        self.loggp.map_or(EAGER_LIMIT, |machine| machine.eager_limit)
    }

    pub(super) fn reduce_time(&self, bytes: usize) -> Span {
        self.reduce_rate.map_or(Span::ZERO, |rate| rate.time_for(bytes as u64))
    }
}

/// Numbered processors, each of which does one thing at a time, in the order asked.
#[derive(Debug, Default)]
pub struct Processors {
    /// When each is free, and how long it has worked.
    all: Vec<(Time, Span)>,
}

impl Processors {
    pub fn free_at(&self, cpu: u8) -> Time {
        self.all.get(usize::from(cpu)).map_or(Time::ZERO, |&(free_at, _)| free_at)
    }

    /// How long the busiest has worked.
    pub fn busiest(&self) -> Span {
        self.all.iter().map(|&(_, worked)| worked).max().unwrap_or_default()
    }

    /// Books `cost` on a processor, and gives the moment at which the work begins.
    pub fn book(&mut self, cpu: u8, now: Time, cost: Span) -> Time {
        let (start, cpu) = (self.free_at(cpu).max(now), usize::from(cpu));
        if cost > Span::ZERO {
            self.all.resize(self.all.len().max(cpu + 1), Default::default());
            self.all[cpu] = (start + cost, self.all[cpu].1 + cost);
        }
        start
    }
}
