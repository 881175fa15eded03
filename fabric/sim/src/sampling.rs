//! Samples the fabric's levels between events. It schedules none, so a run is the same with it and without.

use genz_fabric::levels::{LevelLog, Levels};
use genz_fabric::{Node, Time};

use crate::Sim;
use crate::event_queue::Event;
use crate::link_layer::channel_of;

/// A sample looks at every port. A fabric gets as many in each bucket of the log as come to this many ports, and one
/// at least.
const PORTS_A_BUCKET: usize = 256;

pub(crate) struct Sampler {
    pub log: LevelLog,
    pub due: Time,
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
            let (event, sampler) = (self.links.events.pop(until)?, self.sampler.as_mut()?);
            let samples = (PORTS_A_BUCKET / self.links.channels.len().max(1)).clamp(1, 8);
            sampler.due = event.0 + sampler.log.width() / samples as u64;
            Some(event)
        })
    }

    pub(crate) fn sample(&mut self, at: Time) {
        let mut levels = Levels::default();
        for &switch in self.topology.switches().iter().filter(|&&switch| !self.is_dead(switch)) {
            for (index, port) in self.topology.ports(switch).iter().enumerate() {
                let link = &self.links.channels[channel_of(port) as usize].transmitter;
                let leaving = if link.free_at() > at { link.backlog(at) } else { 0 };
                let waiting = self.credits.as_ref().map_or(0, |credits| credits.queued(switch, index));
                levels.queue_bytes = levels.queue_bytes.max(leaving + waiting);
            }
        }
        if let Some(credits) = &self.credits {
            let living = self.topology.nodes().iter().filter(|&&node| !self.is_dead(node));
            levels.stalled_ports = living.map(|&node| credits.stalled_ports(node)).sum();
        }
        let accelerators = self.nodes[self.topology.endpoints().len()..].iter().filter(|it| !self.is_dead(it.id));
        levels.slots = accelerators.map(|it| it.node.slots_in_use().into()).max().unwrap_or(0);
        self.sampler.iter_mut().for_each(|sampler| sampler.log.add(at, levels));
    }
}
