//! From a topology to this machine's share of it: which nodes get a process, and which links get an interface.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::SocketAddr;

use genz_fabric::driver::Config;
use genz_fabric::topology::{LinkId, NodeKind, Topology};
use genz_fabric::{NodeId, limits};
use genz_wire::{MAX_PACKET, frame};

use crate::Error;
use crate::device::ETHERNET_HEADER;

/// The MTU of links where none is given. A system call costs far more than the bytes that it moves.
pub const DEFAULT_MTU: u32 = 65_000;
/// The subtype, the version and the longest packet.
pub(crate) const LEAST_MTU: usize = frame::HEADER_LEN - ETHERNET_HEADER + MAX_PACKET;
/// The most that a TAP interface takes.
const MOST_MTU: usize = 65_521;

/// What only the Linux driver needs to be told.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// What links between this machine's nodes are made of.
    pub link: LinkKind,
    /// Nodes that this machine does not run, besides those that the topology marks external.
    /// An accelerator inside a switch goes where its switch does.
    pub elsewhere: BTreeSet<NodeId>,
    /// What carries each link between a node here and one that is not.
    pub uplinks: BTreeMap<LinkId, Uplink>,
}

/// What the links between this machine's nodes are made of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkKind {
    /// A veth pair, with a raw socket at each end.
    #[default]
    Veth,
    /// A TAP interface with a raw socket at the switch's end. The other end holds its file, as a virtual machine does.
    Tap,
}

impl LinkKind {
    /// `veth` or `tap`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Veth => "veth",
            Self::Tap => "tap",
        }
    }
}

/// What carries a link to a node that is not on this machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Uplink {
    /// An Ethernet interface of the machine, used at its own MTU and left as it was.
    Interface(String),
    /// The kernel's VXLAN. The interface lives in the node's namespace, so it goes when the node does.
    Vxlan {
        /// The other machine, and the UDP port that both use.
        remote: SocketAddr,
        /// Tells this link from others between the same machines.
        vni: u32,
    },
}

impl fmt::Display for Uplink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Interface(name) => write!(f, "interface {name}"),
            Self::Vxlan { remote, vni } => write!(f, "VXLAN {vni} to {remote}"),
        }
    }
}

/// The name of a link's interfaces: the link's own, as in `e0-s0`, or `link7` if Linux would not take that.
pub fn interface_name(topology: &Topology, link: LinkId) -> String {
    let name = topology.link_name(link);
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._".contains(&byte);
    // With a hyphen in a node's name, two links could be called the same.
    let fits = name.len() < libc::IFNAMSIZ && name.bytes().filter(|&byte| !plain(byte)).count() == 1;
    if fits { name } else { format!("link{}", link.0) }
}

/// The processes and interfaces to make. Processes are known by their index.
pub(crate) struct Layout {
    /// The node that each process is named for.
    pub nodes: Vec<NodeId>,
    /// For each node, the process that runs it, if it is on this machine.
    pub process_of: Vec<Option<usize>>,
    pub kind: LinkKind,
    pub mtu: usize,
    pub packets_per_frame: usize,
    pub cables: Vec<Cable>,
}

/// One link that has an end in one of our processes.
pub(crate) struct Cable {
    /// The name of its interfaces.
    pub name: String,
    /// The end that has the interface of a TAP link.
    pub near: CableEnd,
    pub far: FarEnd,
}

#[derive(Clone, Copy)]
pub(crate) struct CableEnd {
    pub process: usize,
    /// The link's index among the ports of that process's node.
    pub port: usize,
    pub mac: [u8; 6],
}

pub(crate) enum FarEnd {
    Here(CableEnd),
    Elsewhere(Uplink),
}

impl Layout {
    pub fn new(topology: &Topology, config: &Config, options: &Options) -> Result<Self, Error> {
        let mtu = config.mtu.unwrap_or(DEFAULT_MTU) as usize;
        if !(LEAST_MTU..=MOST_MTU).contains(&mtu) {
            return Err(Error::input(format!("an MTU of {mtu} will not do: give one from {LEAST_MTU} to {MOST_MTU}")));
        }
        let packets_per_frame = config.packets_per_frame.map_or(usize::MAX, |most| most as usize);
        if packets_per_frame == 0 {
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
                        FarEnd::Here(CableEnd { process, port: port.peer_port as usize, mac: topology.mac(port.peer) })
                    }
                    (None, Some(uplink)) => FarEnd::Elsewhere(uplink.clone()),
                    (None, None) => return Err(unplugged(topology, port.link, port.peer)),
                };
                let near = CableEnd { process, port: index, mac: topology.mac(node) };
                cables.push(Cable { name: interface_name(topology, port.link), near, far });
            }
        }
        Ok(Self { nodes, process_of, kind: options.link, mtu, packets_per_frame, cables })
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
        Layout::new(&Topology::parse(shape).unwrap(), config, options).err().unwrap().to_string()
    }

    #[test]
    fn an_accelerator_inside_a_switch_gets_no_process_and_no_link() {
        let topology = Topology::parse("tree:2x3").unwrap();
        let layout = Layout::new(&topology, &Config::default(), &Options::default()).unwrap();
        assert_eq!((layout.nodes.len(), layout.cables.len()), (9, 8));
        let process = |name| layout.process_of[topology.find(name).unwrap().0 as usize];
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
