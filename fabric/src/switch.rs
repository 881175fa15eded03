//! The switch: it looks at a packet's header and says where it goes. Queues belong to [`crate::link`].

use std::collections::BTreeMap;
use std::sync::Arc;

use genz_wire::{Class, GlobalId, Header, Packet};
use serde::{Deserialize, Serialize};

use crate::adaptive::AdaptiveRouter;
use crate::config::Config;
use crate::failures::Failures;
use crate::routes::Routes;
use crate::topology::NodeKind;
use crate::{NodeId, Time};

/// One switch's tables. Ports are numbered as in [`crate::topology::Topology::ports`].
#[derive(Debug)]
pub struct Switch {
    node: NodeId,
    routes: Arc<Routes>,
    filters: Vec<PortFilter>,
    replicate: bool,
    groups: BTreeMap<GlobalId, MulticastGroup>,
    /// The ports of the last [`Decision::Copy`], kept so that multicast allocates nothing.
    copies: Vec<usize>,
    /// Whether `vc` is the fabric's to use, and so tells no flows apart.
    owns_vc: bool,
    adaptive: Option<Box<AdaptiveRouter>>,
}

/// What to do with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision<'a> {
    /// Send it out of this port.
    Relay(usize),
    /// Send a copy out of each of these ports.
    Copy(&'a [usize]),
    /// Drop it, and count it as refused on the port that it came in by.
    Refuse(DropReason),
}

/// Why a switch did not relay a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropReason {
    /// Its length or its `pcrc` is wrong.
    Damaged,
    /// Its source is not the node on the port that it came in by.
    WrongSource,
    /// Its access key may not pass the port in or the port out.
    AccessKey,
    /// No node has its address, or no path leads there.
    NoRoute,
    /// It is for a multicast group that the switch does not carry from that port.
    NoGroup,
}

/// A change to a switch's tables.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SwitchControl {
    /// Sets this switch's part of a multicast group. With both lists empty it removes the group.
    Multicast {
        /// The group's address.
        mgid: GlobalId,
        /// The neighbours on the group's tree. A packet from one is copied to all the others.
        ports: Vec<NodeId>,
        /// For a switch that does not replicate: each member, and the neighbour on the way to its first accelerator.
        first: Vec<(GlobalId, NodeId)>,
    },
    /// Sets the access keys that may pass a port, in and out. Until then all may.
    AccessKeys {
        /// The node at the port's other end.
        neighbour: NodeId,
        /// Bit `k` lets `akey` = `k` through.
        mask: u64,
    },
    /// Routes around these failures, in place of any given before. Every switch must be told the same.
    Avoid(Failures),
}

impl Switch {
    /// The switch `node` of a topology. One that does not `replicate` relays only encapsulated multicast requests.
    pub fn new(routes: Arc<Routes>, node: NodeId, config: &Config) -> Self {
        let topology = routes.topology();
        debug_assert_eq!(topology.kind(node), NodeKind::Switch, "only a switch relays");
        let source = |peer| (topology.kind(peer) != NodeKind::Switch).then(|| topology.address(peer));
        let filters = topology
            .ports(node)
            .iter()
            .map(|port| PortFilter { source: source(port.peer), keys: !0, last: None })
            .collect();
        let trunks = topology.trunks(node).len();
        let adaptive =
            config.adaptive.filter(|_| trunks > 1).map(|half_life| Box::new(AdaptiveRouter::new(trunks, half_life)));
        let (replicate, owns_vc) = (config.replicate, config.credit || config.adaptive.is_some());
        Self { node, routes, filters, replicate, groups: BTreeMap::new(), copies: Vec::new(), owns_vc, adaptive }
    }

    /// Where `packets` go that it has decided to relay by `port`. `queued` gives the bytes that wait at a port.
    #[inline]
    pub fn adapt(&mut self, now: Time, packets: &[u8], port: usize, queued: impl Fn(usize) -> u64) -> usize {
        let Some(router) = &mut self.adaptive else { return port };
        router.count(now, port, 0);
        let message = Packet::new(packets).ok().filter(|packet| packet.class() == Class::WriteMsg);
        let port =
            message.map_or(port, |packet| router.choose((&self.routes, self.node), &packet.header(), port, queued));
        router.count(now, port, packets.len());
        port
    }

    /// Changes its tables. Nodes that are not its neighbours are ignored.
    pub fn configure(&mut self, control: SwitchControl) {
        let topology = self.routes.topology();
        match control {
            SwitchControl::Multicast { mgid, ports, first } if ports.is_empty() && first.is_empty() => {
                self.groups.remove(&mgid);
            }
            SwitchControl::Multicast { mgid, ports, first } => {
                let mut ports: Vec<_> = ports.iter().filter_map(|&peer| topology.port_to(self.node, peer)).collect();
                ports.sort_unstable();
                ports.dedup();
                let port = |(member, peer)| Some((member, topology.port_to(self.node, peer)?));
                let mut first: Vec<_> = first.into_iter().filter_map(port).collect();
                first.sort_unstable();
                self.groups.insert(mgid, MulticastGroup { ports, first });
            }
            SwitchControl::AccessKeys { neighbour, mask } => {
                if let Some(port) = topology.port_to(self.node, neighbour) {
                    self.filters[port].keys = mask;
                }
            }
            SwitchControl::Avoid(failures) => {
                self.routes = self.routes.avoiding(&failures);
                self.adaptive.iter_mut().for_each(|router| router.forget());
                self.filters.iter_mut().for_each(|filter| filter.last = None);
            }
        }
    }

    /// Decides on one packet that came in by port `ingress`. The `ecrc` is left to whoever consumes it.
    #[inline]
    pub fn forward(&mut self, ingress: usize, packet: &[u8]) -> Decision<'_> {
        match Packet::new(packet) {
            Ok(parsed) if parsed.bytes().len() == packet.len() => self.route(ingress, parsed),
            _ => Decision::Refuse(DropReason::Damaged),
        }
    }

    /// Like [`Switch::forward`], for a packet whose length and `pcrc` have been checked.
    #[inline]
    pub fn route(&mut self, ingress: usize, packet: Packet<'_>) -> Decision<'_> {
        let (header, filter) = (packet.header(), &self.filters[ingress]);
        // P1: on an edge port, a packet must come from the node that is there.
        if filter.source.is_some_and(|source| source != header.src) {
            Decision::Refuse(DropReason::WrongSource)
        } else if !filter.passes(header.akey) {
            Decision::Refuse(DropReason::AccessKey)
        } else if packet.is_multicast() {
            self.multicast(ingress, packet)
        } else {
            self.unicast(ingress, &header, header.dst)
        }
    }

    #[inline]
    fn unicast(&mut self, ingress: usize, header: &Header, to: GlobalId) -> Decision<'static> {
        let flow = FlowKey { from: header.src, to, vc: if self.owns_vc { 0 } else { header.vc } };
        // P11: the port depends on the flow alone, so packets between two components stay in order.
        let port = match self.filters[ingress].last {
            Some((last, port)) if last == flow => Some(port as usize),
            _ => self.look_up(flow).inspect(|&port| self.filters[ingress].last = Some((flow, port as u32))),
        };
        debug_assert_eq!(port, self.look_up(flow), "the port that is remembered is the route's");
        match port {
            Some(port) if self.filters[port].passes(header.akey) => Decision::Relay(port),
            Some(_) => Decision::Refuse(DropReason::AccessKey),
            None => Decision::Refuse(DropReason::NoRoute),
        }
    }

    fn look_up(&self, flow: FlowKey) -> Option<usize> {
        self.routes.next_port(self.node, flow.from, self.routes.topology().node_at(flow.to)?, flow.vc)
    }

    fn multicast(&mut self, ingress: usize, packet: Packet<'_>) -> Decision<'_> {
        let header = packet.header();
        match self.groups.get(&header.dst) {
            // P22: copies follow the tree. Taking them only from it keeps multicast free of loops and closed to outsiders.
            Some(group) if self.replicate && group.ports.binary_search(&ingress).is_ok() => {
                let open = |&&port: &&usize| port != ingress && self.filters[port].passes(header.akey);
                self.copies.clear();
                self.copies.extend(group.ports.iter().filter(open));
                Decision::Copy(&self.copies)
            }
            // P22: a switch that does not copy it sends it towards the member's parent.
            Some(group) if packet.class() == Class::Encap => {
                match group.first.binary_search_by_key(&header.src, |&(member, _)| member) {
                    Ok(at) if self.filters[group.first[at].1].passes(header.akey) => Decision::Relay(group.first[at].1),
                    Ok(_) => Decision::Refuse(DropReason::AccessKey),
                    Err(_) => Decision::Refuse(DropReason::NoGroup),
                }
            }
            _ => Decision::Refuse(DropReason::NoGroup),
        }
    }
}

/// What a port lets through.
#[derive(Clone, Copy, Debug)]
struct PortFilter {
    /// The only source allowed in, unless the port leads to another switch.
    source: Option<GlobalId>,
    keys: u64,
    /// The last flow to come in, and its way out. Packets come in trains, so this saves most look-ups.
    last: Option<(FlowKey, u32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct FlowKey {
    from: GlobalId,
    to: GlobalId,
    vc: u8,
}

impl PortFilter {
    #[inline]
    fn passes(&self, akey: u8) -> bool {
        self.keys >> (akey & 63) & 1 == 1
    }
}

#[derive(Debug)]
struct MulticastGroup {
    ports: Vec<usize>,
    first: Vec<(GlobalId, usize)>,
}

#[cfg(test)]
mod tests {
    use genz_wire::MAX_PACKET;
    use genz_wire::ack::Ack;
    use genz_wire::multicast::Encap;

    use super::Decision::{Copy, Refuse, Relay};
    use super::*;
    use crate::topology::Topology;

    const GROUP: GlobalId = GlobalId(9);

    /// The switch of `star:4`, where endpoint n has address n and port n, and the accelerator address 5 and port 4.
    fn star(replicate: bool) -> Switch {
        let mut switch = Switch::new(
            Routes::new(Arc::new(Topology::parse("star:4").unwrap())),
            NodeId(4),
            &Config { replicate, ..Config::default() },
        );
        let (ports, first) = ([0, 1, 2, 5].map(NodeId).to_vec(), vec![(GlobalId(0), NodeId(5))]);
        switch.configure(SwitchControl::Multicast { mgid: GROUP, ports, first });
        switch
    }

    fn unicast(from: u32, to: u32, akey: u8) -> Vec<u8> {
        let (header, mut space) = (Header { akey, ..Header::new(GlobalId(from), GlobalId(to)) }, [0; MAX_PACKET]);
        let len = Ack { header, ..Ack::default() }.encode(&mut space);
        space[..len].to_vec()
    }

    fn encapsulated(from: u32) -> Vec<u8> {
        let (header, mut space) = (Header::new(GlobalId(from), GROUP), [0; MAX_PACKET]);
        let len = Encap { header, reliable: true, inner: &unicast(from, 0, 0) }.encode(&mut space);
        space[..len].to_vec()
    }

    #[test]
    fn only_whole_packets_from_the_right_port_to_a_real_node_are_relayed() {
        let (mut switch, good) = (star(true), unicast(0, 3, 0));
        assert_eq!(switch.forward(0, &good), Relay(3));
        assert_eq!(switch.forward(1, &good), Refuse(DropReason::WrongSource));
        assert_eq!(switch.forward(0, &unicast(0, 77, 0)), Refuse(DropReason::NoRoute));
        assert_eq!(switch.forward(0, &unicast(0, 4, 0)), Refuse(DropReason::NoRoute));
        for len in 0..good.len() {
            assert_eq!(switch.forward(0, &good[..len]), Refuse(DropReason::Damaged));
        }
    }

    #[test]
    fn a_flow_under_way_is_moved_off_a_failed_spine() {
        let topology = Arc::new(Topology::parse("clos:2x1x2").unwrap());
        let [leaf, spine] = ["s0", "s3"].map(|name| topology.find(name).unwrap());
        let mut switch = Switch::new(Routes::new(topology), leaf, &Config::default());
        assert_eq!(switch.forward(2, &unicast(0, 1, 0)), Relay(1));
        switch.configure(SwitchControl::Avoid(Failures { nodes: [spine].into(), ..Failures::default() }));
        assert_eq!(switch.forward(2, &unicast(0, 1, 0)), Relay(0));
    }

    #[test]
    fn access_keys_are_checked_in_and_out() {
        let mut switch = star(true);
        switch.configure(SwitchControl::AccessKeys { neighbour: NodeId(1), mask: 1 << 63 });
        assert_eq!(switch.forward(0, &unicast(0, 1, 63)), Relay(1));
        assert_eq!(switch.forward(0, &unicast(0, 1, 2)), Refuse(DropReason::AccessKey));
        assert_eq!(switch.forward(1, &unicast(1, 0, 2)), Refuse(DropReason::AccessKey));
        assert_eq!(switch.forward(0, &encapsulated(0)), Copy(&[2, 4]));
    }

    #[test]
    fn multicast_is_copied_along_the_tree_or_sent_to_the_first_accelerator() {
        for (replicate, expected) in [(true, Copy(&[1, 2, 4])), (false, Relay(4))] {
            let mut switch = star(replicate);
            assert_eq!(switch.forward(0, &encapsulated(0)), expected);
            assert_eq!(switch.forward(3, &encapsulated(3)), Refuse(DropReason::NoGroup));
            switch.configure(SwitchControl::Multicast { mgid: GROUP, ports: vec![], first: vec![] });
            assert_eq!(switch.forward(0, &encapsulated(0)), Refuse(DropReason::NoGroup));
            assert!(switch.groups.is_empty());
        }
    }
}
