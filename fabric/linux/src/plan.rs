//! From a topology to this host's share of it: which nodes get a process, and which links get an interface.

use std::collections::{BTreeMap, BTreeSet};

use genz_fabric::driver::Config;
use genz_fabric::topology::{LinkId, NodeKind, Topology};
use genz_fabric::{NodeId, limits};
use genz_wire::{MAX_PACKET, frame};

use crate::Error;
use crate::wiring::{Cable, End, Far, Layout, LinkKind, Uplink};

/// The MTU of links where none is given. A system call costs far more than the bytes that it moves.
pub const DEFAULT_MTU: u32 = 65_000;
/// The subtype, the version and the longest packet.
pub(crate) const LEAST_MTU: usize = frame::HEADER_LEN - 14 + MAX_PACKET;
/// The most that a TAP interface takes.
const MOST_MTU: usize = 65_521;

/// What only the Linux driver needs to be told.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// What links between this host's nodes are made of.
    pub link: LinkKind,
    /// Nodes that this host does not run, besides those that the topology marks external.
    /// An accelerator inside a switch goes where its switch does.
    pub elsewhere: BTreeSet<NodeId>,
    /// What carries each link between a node here and one that is not.
    pub uplinks: BTreeMap<LinkId, Uplink>,
}

/// The name of a link's interfaces: the link's own, as in `e0-s0`, or `link7` if Linux would not take that.
pub fn interface_name(topology: &Topology, link: LinkId) -> String {
    let name = topology.link_name(link);
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._".contains(&byte);
    // With a hyphen in a node's name, two links could be called the same.
    let fits = name.len() < libc::IFNAMSIZ && name.bytes().filter(|&byte| !plain(byte)).count() == 1;
    if fits { name } else { format!("link{}", link.0) }
}

pub(crate) struct Plan {
    /// The node that each process is named for.
    pub nodes: Vec<NodeId>,
    pub process_of: Vec<Option<usize>>,
    pub layout: Layout,
}

impl Plan {
    pub fn new(topology: &Topology, config: &Config, options: &Options) -> Result<Self, Error> {
        let mtu = config.mtu.unwrap_or(DEFAULT_MTU) as usize;
        if !(LEAST_MTU..=MOST_MTU).contains(&mtu) {
            return Err(Error::input(format!("an MTU of {mtu} will not do: give one from {LEAST_MTU} to {MOST_MTU}")));
        }
        if config.packets_per_frame == Some(0) {
            return Err(Error::input("a frame must be allowed at least one packet"));
        }
        let is_inner =
            |node| topology.kind(node) == NodeKind::Accelerator && topology.link(topology.uplink(node).link).internal;
        let is_here = |node| !topology.is_external(node) && !options.elsewhere.contains(&node);
        let nodes: Vec<_> = topology.nodes().iter().copied().filter(|&node| !is_inner(node) && is_here(node)).collect();
        limits::PROCESSES.check(nodes.len() as u64).map_err(|over| Error::input(format!("{over}: use `genz sim`")))?;

        let process = |node| nodes.binary_search(&if is_inner(node) { topology.switch_of(node) } else { node }).ok();
        let process_of: Vec<_> = topology.nodes().iter().copied().map(process).collect();
        let mut cables = Vec::new();
        for (process, &node) in nodes.iter().enumerate() {
            for (index, port) in topology.ports(node).iter().enumerate() {
                let far = match (process_of[port.peer.0 as usize], options.uplinks.get(&port.link)) {
                    // Each link is laid once, from its second end: that is always a switch.
                    (Some(other), _) if other == process || port.side == 0 => continue,
                    (Some(process), _) => {
                        Far::Here(End { process, port: port.peer_port as usize, mac: topology.mac(port.peer) })
                    }
                    (None, Some(uplink)) => Far::Elsewhere(uplink.clone()),
                    (None, None) => return Err(unplugged(topology, port.link, port.peer)),
                };
                let near = End { process, port: index, mac: topology.mac(node) };
                cables.push(Cable { name: interface_name(topology, port.link), near, far });
            }
        }
        let layout = Layout { processes: nodes.len(), kind: options.link, mtu, cables };
        Ok(Self { nodes, process_of, layout })
    }
}

fn unplugged(topology: &Topology, link: LinkId, peer: NodeId) -> Error {
    let (link, peer) = (topology.link_name(link), topology.name(peer));
    Error::input(format!(
        "{peer} does not run here, and nothing carries the link {link} to it: \
         give --interface {link}=NAME or --vxlan {link}=ADDRESS"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(shape: &str, config: &Config, options: &Options) -> String {
        Plan::new(&Topology::parse(shape).unwrap(), config, options).err().unwrap().to_string()
    }

    #[test]
    fn an_accelerator_inside_a_switch_gets_no_process_and_no_link() {
        let topology = Topology::parse("tree:2x3").unwrap();
        let plan = Plan::new(&topology, &Config::default(), &Options::default()).unwrap();
        assert_eq!((plan.nodes.len(), plan.layout.cables.len()), (9, 8));
        let process = |name| plan.process_of[topology.find(name).unwrap().0 as usize];
        assert_eq!(process("a1"), process("s1"));
    }

    #[test]
    fn what_cannot_run_is_refused_with_a_remedy() {
        let (config, options) = (Config::default(), Options::default());
        assert!(refusal("tree:100x100", &config, &options).contains("genz sim"));
        assert!(refusal("star:2", &Config { mtu: Some(505), ..config.clone() }, &options).contains("506 to 65521"));
        let split = Options { elsewhere: [NodeId(1)].into(), ..options };
        assert!(refusal("star:2", &config, &split).contains("--interface e1-s0="));
    }
}
