//! Adaptive routing: a flow of messages moves to an emptier port, at a moment when that cannot reorder it (P11).
//!
//! Only the sender knows when it has nothing in flight. It says so with a bit of the next packet's `vc`, and each switch
//! on the way may then choose again. Everything else follows the last choice.

use std::collections::BTreeMap;

use genz_wire::{GlobalId, Header};

use crate::routes::Routes;
use crate::{NodeId, Span, Time};

/// The bit of `vc` that lets switches move a flow.
pub const MAY_MOVE: u8 = 1 << 4;

/// One switch's choices, and the load that it bases them on.
#[derive(Debug)]
pub(crate) struct AdaptiveRouter {
    /// The flows that are off their static route, by source and destination.
    moved: BTreeMap<(GlobalId, GlobalId), usize>,
    /// The bytes that each link to another switch has lately taken. A link that is just full has no queue to show it.
    recent: Vec<u64>,
    /// They are halved this often.
    half_life: Span,
    halved: Time,
}

impl AdaptiveRouter {
    pub fn new(trunks: usize, half_life: Span) -> Self {
        Self { moved: BTreeMap::new(), recent: vec![0; trunks], half_life, halved: Time::ZERO }
    }

    /// Puts every flow back on its static route.
    pub fn forget(&mut self) {
        self.moved.clear();
    }

    /// Counts bytes that leave by a port.
    pub fn count(&mut self, now: Time, port: usize, bytes: usize) {
        let halvings = (now - self.halved).as_ps() / self.half_life.as_ps().max(1);
        if halvings > 0 {
            self.recent.iter_mut().for_each(|bytes| *bytes >>= halvings.min(63));
            self.halved += self.half_life * halvings;
        }
        self.recent.get_mut(port).into_iter().for_each(|recent| *recent += bytes as u64);
    }

    /// The port for a message's packet whose static route leaves `switch` by `usual`.
    pub fn choose(
        &mut self,
        (routes, switch): (&Routes, NodeId),
        header: &Header,
        usual: usize,
        queued: impl Fn(usize) -> u64,
    ) -> usize {
        let flow = (header.src, header.dst);
        let current = self.moved.get(&flow).copied().unwrap_or(usual);
        let Some(to) =
            routes.topology().node_at(header.dst).filter(|_| header.vc & MAY_MOVE != 0 && usual < self.recent.len())
        else {
            return current;
        };
        let load = |port: &usize| self.recent[*port] + queued(*port);
        // Without a margin, flows would chase small differences and collide.
        let emptiest = routes.choices(switch, to).min_by_key(load).filter(|port| 3 * load(port) < 2 * load(&current));
        let port = emptiest.unwrap_or(current);
        if port == usual {
            self.moved.remove(&flow)
        } else {
            self.moved.insert(flow, port)
        };
        port
    }
}
