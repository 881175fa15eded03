//! Samples the fabric's levels between events. It schedules none, so a run is the same with it and without.
//!
//! A sample gives the levels at its moment, and their peaks since the last, which ports keep for themselves.

use genz_fabric::levels::{LevelLog, Levels};
use genz_fabric::{Node, NodeId, Span, Time};

use crate::Sim;
use crate::event_queue::Event;
use crate::link_layer::channel_of;

/// A larger fabric does not fit the processor's caches, and is slow if samples cut its nodes' turns short.
const CACHED_CHANNELS: usize = 1024;

#[derive(Default)]
pub(crate) struct Sampler {
    pub log: LevelLog,
    /// The most slots that an accelerator has had in use since the last sample.
    pub peak_slots: u32,
    /// The first event after the last sample, and when the next is to be taken.
    since: Time,
    due: Time,
}

impl Sampler {
    pub fn starting(now: Time) -> Self {
        Self { since: now, due: now, ..Self::default() }
    }
}

impl<N: Node> Sim<N> {
    /// The next event up to `until`, after any sample that is due first.
    ///
    /// Samples follow events, so none is spent on a time in which nothing happens.
    #[inline]
    pub(crate) fn pop_sampling(&mut self, until: Time) -> Option<Event> {
        let Some(due) = self.sampler.as_ref().map(|sampler| sampler.due).filter(|&due| due < until) else {
            return self.links.events.pop(until);
        };
        // Stopping here also brings every node that looks ahead to the same moment.
        self.links.events.pop(due).or_else(|| {
            self.sample(due.max(self.now));
            let least =
                if self.links.channels.len() > CACHED_CHANNELS { self.links.events.lookahead() } else { Span::ZERO };
            let (event @ (at, ..), sampler) = (self.links.events.pop(until)?, self.sampler.as_mut()?);
            (sampler.since, sampler.due) = (at, at + sampler.log.width().max(least));
            Some(event)
        })
    }

    #[cold]
    pub(crate) fn sample(&mut self, at: Time) {
        let (mut peak, mut levels) = (Levels::default(), Levels::default());
        let is_alive = |node: &&NodeId| self.died[node.0 as usize] == Time::NEVER;
        if let Some(credits) = &mut self.credits {
            for &node in self.topology.nodes().iter().filter(is_alive) {
                let ports = credits.of(node);
                (peak, levels) = (peak.beside(ports.take_peaks()), levels.beside(ports.levels()));
            }
        } else {
            for port in self.topology.switches().iter().filter(is_alive).flat_map(|&it| self.topology.ports(it)) {
                let link = &mut self.links.channels[channel_of(port) as usize].transmitter;
                peak.queue_bytes = peak.queue_bytes.max(link.take_peak());
                if link.free_at() > at {
                    levels.queue_bytes = levels.queue_bytes.max(link.backlog(at));
                }
            }
        }
        let accelerators = self.nodes[self.topology.endpoints().len()..].iter().filter(|it| is_alive(&&it.id));
        levels.slots = accelerators.map(|it| it.node.slots_in_use().into()).max().unwrap_or(0);
        if let Some(sampler) = &mut self.sampler {
            peak.slots = std::mem::take(&mut sampler.peak_slots).into();
            sampler.log.add(std::mem::replace(&mut sampler.since, at), peak.max(levels));
            sampler.log.add(at, levels);
        }
    }
}
