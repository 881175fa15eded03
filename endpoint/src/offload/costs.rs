//! What the steps of a schedule cost in time, and the processors that pay.

use genz_fabric::units::Rate;
use genz_fabric::{Span, Time};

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
    /// Makes the interface LogGP's: it takes one message at a time, and an eager send is over once `o` is paid.
    pub gaps: Option<Gaps>,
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

/// How long a message keeps a LogGP interface from taking the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gaps {
    /// LogGP's `g`.
    pub per_message: Span,
    /// LogGP's `G`, for each byte after the first.
    pub per_byte: Span,
}

impl Costs {
    /// The endpoint of a LogGP machine. There the processor that computes is the one that pays `o`.
    pub fn loggp(overhead: Span, per_message: Span, per_byte: Span) -> Self {
        Self { overhead, execute: Execute::Host, gaps: Some(Gaps { per_message, per_byte }), ..Self::default() }
    }

    pub(super) fn reduce_time(&self, bytes: usize) -> Span {
        self.reduce_rate.map_or(Span::ZERO, |rate| rate.time_for(bytes as u64))
    }
}

impl Gaps {
    pub(super) fn after(self, bytes: usize) -> Span {
        self.per_message + self.per_byte * (bytes as u64).saturating_sub(1)
    }
}

/// Numbered processors, each of which does one thing at a time, in the order asked.
#[derive(Debug, Default)]
pub struct Processors {
    free_at: Vec<Time>,
}

impl Processors {
    /// Books `cost` on a processor, and gives the moment at which the work begins.
    pub fn book(&mut self, cpu: u8, now: Time, cost: Span) -> Time {
        let cpu = usize::from(cpu);
        let start = self.free_at.get(cpu).map_or(now, |&free_at| free_at.max(now));
        if cost > Span::ZERO {
            self.free_at.resize(self.free_at.len().max(cpu + 1), Time::ZERO);
            self.free_at[cpu] = start + cost;
        }
        start
    }
}
