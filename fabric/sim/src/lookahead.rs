//! Lets one node run ahead of the others, as far as nothing that they do could reach it.
//!
//! In strict order of time, each event of a large fabric is at another node, whose state has left the processor's caches.
//! But a packet takes at least the shortest link's delay. So when a node has the earliest event, it can safely take all
//! those of its own that fall within that delay. Each node sees the same events in the same order as it would otherwise.
//!
//! A switch and its accelerator have no delay between them, and count as one place.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use genz_fabric::topology::{NodeKind, Topology};
use genz_fabric::{NodeId, Span, Time};

use crate::event_queue::{Event, EventKind, EventQueue, Key, event_of, key_of, time_of};

/// The events of a fabric, in strict order or place by place.
pub(crate) struct Events {
    /// With `places`, it has a timer for each place that has an event.
    queue: EventQueue,
    places: Option<Box<Places>>,
}

struct Places {
    all: Vec<Place>,
    /// The place at the end of each channel, and that of each of the simulator's nodes.
    of_channel: Vec<u32>,
    of_node: Vec<u32>,
    lookahead: Span,
    /// The place that is running, and the first moment that it may not reach.
    current: u32,
    horizon: Time,
}

struct Place {
    events: BinaryHeap<Reverse<Key>>,
    /// The time of its one live timer. While it runs this is zero, so that it sets no other.
    timer: Time,
}

impl Events {
    pub fn new() -> Self {
        Self { queue: EventQueue::new(), places: None }
    }

    /// Goes place by place from the start, if links have a delay. `ends` is the node at the end of each channel.
    ///
    /// The only events may then be arrivals in line, and the timers and ports of nodes.
    pub fn look_ahead(&mut self, topology: &Topology, ends: impl Iterator<Item = NodeId>) {
        let place = |node| if topology.kind(node) == NodeKind::Accelerator { topology.switch_of(node) } else { node };
        let between = topology.links().iter().filter(|link| place(link.ends[0]) != place(link.ends[1]));
        let Some(lookahead) = between.map(|link| link.delay).min().filter(|&delay| delay > Span::ZERO) else { return };
        let count = topology.endpoints().len() + topology.switches().len();
        self.places = Some(Box::new(Places {
            all: Vec::from_iter((0..count).map(|_| Place { events: BinaryHeap::new(), timer: Time::NEVER })),
            of_channel: ends.map(|node| place(node).0).collect(),
            of_node: topology.endpoints().iter().chain(topology.accelerators()).map(|&node| place(node).0).collect(),
            lookahead,
            current: 0,
            horizon: Time::ZERO,
        }));
    }

    /// Goes in strict order from now on. No place may be ahead of another's events.
    pub fn keep_order(&mut self) {
        let Some(places) = self.places.take() else { return };
        self.queue = EventQueue::new();
        for Reverse(key) in places.all.into_iter().flat_map(|place| place.events) {
            let (at, kind, number) = event_of(key);
            self.queue.push(at, kind, number);
        }
    }

    #[inline]
    pub fn looks_ahead(&self) -> bool {
        self.places.is_some()
    }

    /// How far a place may run ahead of the others.
    pub fn lookahead(&self) -> Span {
        self.places.as_ref().map_or(Span::ZERO, |places| places.lookahead)
    }

    #[inline]
    pub fn push(&mut self, at: Time, kind: EventKind, number: u32) {
        let Some(places) = &mut self.places else { return self.queue.push(at, kind, number) };
        debug_assert!(matches!(kind, EventKind::Arrival | EventKind::Timer | EventKind::PortReady), "it has no place");
        let index = if kind == EventKind::Arrival { &places.of_channel } else { &places.of_node }[number as usize];
        let place = &mut places.all[index as usize];
        place.events.push(Reverse(key_of(at, kind, number)));
        if at < place.timer {
            place.timer = at;
            self.queue.push(at, EventKind::Timer, index);
        }
    }

    /// The next event, unless all come after `until`.
    #[inline]
    pub fn pop(&mut self, until: Time) -> Option<Event> {
        let Some(places) = &mut self.places else { return self.queue.pop(until) };
        loop {
            let place = &mut places.all[places.current as usize];
            let first = place.events.peek().map_or(Time::NEVER, |first| time_of(first.0));
            if first < places.horizon && first <= until {
                return place.events.pop().map(|first| event_of(first.0));
            } else if std::mem::take(&mut places.horizon) > Time::ZERO {
                place.timer = first;
                (first != Time::NEVER).then(|| self.queue.push(first, EventKind::Timer, places.current));
            }
            let (at, _, index) = self.queue.pop(until)?;
            let place = &mut places.all[index as usize];
            if place.timer == at {
                (place.timer, places.current, places.horizon) = (Time::ZERO, index, at + places.lookahead);
            }
        }
    }
}
