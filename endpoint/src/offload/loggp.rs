//! The LogGOPS machine: what waits for a processor and an interface, and in which order it gets them.
//!
//! The rules are those of LogGOPSim, so that the two can be compared. A message of s bytes holds its sender's processor
//! for o + (s − 1)O, and its receiver's for o + (s − 1)·max(O, G). It holds the interface at each end for g + (s − 1)G.
//! All of its time is spent in the endpoints, so its packets cross the links in none.

use std::collections::BTreeMap;

use genz_fabric::{Span, Time};

use super::packet::Label;
use super::run::StepRef;

/// The parameters besides `o`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogGp {
    /// L.
    pub latency: Span,
    /// g.
    pub gap: Span,
    /// G.
    pub gap_per_byte: Span,
    /// O.
    pub overhead_per_byte: Span,
    /// S: a longer send ends only when it has met its receive.
    pub eager_limit: usize,
}

/// Something that needs a processor.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    Send(StepRef),
    Calc(StepRef),
    Arrival(Offer),
}

/// The first packet of a message, which the matcher has yet to see.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub context: u32,
    pub channel: usize,
    pub label: Label,
    pub msgid: u32,
    pub next: [u8; 16],
    pub length: usize,
}

/// What a piece of work needs to be free. A message takes the processor and the interface with its sender's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Needs {
    pub is_on_host: bool,
    pub cpu: u8,
    /// Whether it is the receiving side, and its number.
    pub interface: Option<(bool, u8)>,
}

/// When the work came about, its kind, and a serial number.
type Priority = (Time, u8, u64);

#[derive(Debug, Default)]
pub struct Arbiter {
    /// Each with the time from which it may begin.
    waiting: BTreeMap<Needs, BTreeMap<Priority, (Time, Work)>>,
    interfaces: BTreeMap<(bool, u8), Time>,
    serial: u64,
}

impl LogGp {
    /// The time that a message's bytes add, at a rate of `per_byte`.
    pub(super) fn bytes_time(bytes: usize, per_byte: Span) -> Span {
        per_byte * (bytes as u64).saturating_sub(1)
    }
}

impl Arbiter {
    /// Queues work that came about at `created`, and may begin at `due`.
    pub fn push(&mut self, needs: Needs, [created, due]: [Time; 2], work: Work) {
        let kind = match work {
            Work::Send(_) => 0,
            Work::Calc(_) => 1,
            Work::Arrival(_) => 2,
        };
        self.serial += 1;
        self.waiting.entry(needs).or_default().insert((created, kind, self.serial), (due, work));
    }

    /// The oldest work that can begin now, or else when some can. `free_at` tells when a processor is free.
    pub fn pop(&mut self, now: Time, free_at: impl Fn(Needs) -> Time) -> Result<(Needs, Work), Option<Time>> {
        let heads = self.waiting.iter().filter_map(|(&needs, queue)| {
            let (&priority, &(due, _)) = queue.first_key_value()?;
            let gap_ends = needs.interface.and_then(|interface| self.interfaces.get(&interface).copied());
            Some((due.max(free_at(needs)).max(gap_ends.unwrap_or(now)).max(now), priority, needs))
        });
        match heads.min() {
            Some((at, _, needs)) if at == now => {
                let queue = self.waiting.get_mut(&needs).and_then(BTreeMap::pop_first);
                queue.map(|(_, (_, work))| (needs, work)).ok_or(None)
            }
            later => Err(later.map(|(at, ..)| at)),
        }
    }

    /// Keeps an interface from taking another message until then.
    pub fn hold(&mut self, needs: Needs, until: Time) {
        self.interfaces.extend(needs.interface.map(|interface| (interface, until)));
    }

    pub fn work(&self) -> impl Iterator<Item = &Work> {
        self.waiting.values().flat_map(BTreeMap::values).map(|(_, work)| work)
    }

    pub fn retain(&mut self, stays: impl Fn(&Work) -> bool) {
        self.waiting.values_mut().for_each(|queue| queue.retain(|_, (_, work)| stays(work)));
    }
}
