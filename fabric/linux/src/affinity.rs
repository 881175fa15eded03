//! Which core a node is pinned to while it busy-polls.
//!
//! Linux places a process when it wakes, and evens out those that never sleep by their number, not by their work. So each
//! node has a core, and is pinned to it for as long as its waits are short. A core that has other work soon ends that.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use genz_fabric::NodeId;
use genz_fabric::topology::{NodeKind, Topology};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const THIS: Pid = Pid::from_raw(0);

/// How long a switch takes for each of its ports, in a unit that only serves to compare.
const PORT_LOAD: usize = 10;
/// How long an endpoint's turn takes: with long frames, and with short.
const ENDPOINT_LOADS: [usize; 2] = [16, 50];
/// How many waits in a row must have been short, after turns of one kind, before a node is pinned to its core for those.
const STREAK: u32 = 2;

pub(crate) struct CpuAffinity {
    /// For each of [`ENDPOINT_LOADS`]. Where there are cores enough for all, Linux needs no help.
    cores: Option<[usize; 2]>,
    /// The core that the last waits have asked for, and how many have.
    streak: (usize, u32),
    /// While it is pinned: that core, and those that it was allowed before.
    pinned: Option<(usize, CpuSet)>,
}

impl CpuAffinity {
    /// The affinity of `node`, which is one of the `nodes` that have a process on this machine.
    pub fn of(node: NodeId, nodes: &[NodeId], topology: &Topology) -> Self {
        let allowed = sched_getaffinity(THIS).unwrap_or_default();
        let all: Vec<usize> = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect();
        let cores = (2..nodes.len())
            .contains(&all.len())
            .then(|| ENDPOINT_LOADS.map(|load| all[assign_core(node, nodes, topology, load, all.len())]));
        Self { cores, streak: (0, 0), pinned: None }
    }

    /// Notes a short wait. If Linux refuses a move, the fabric is only slower.
    pub fn pin(&mut self, is_brief: bool) {
        let Some(core) = self.cores.map(|cores| cores[usize::from(is_brief)]) else { return };
        self.streak = (core, if self.streak.0 == core { self.streak.1.saturating_add(1) } else { 1 });
        if self.streak.1 == STREAK && self.pinned.is_none_or(|(here, _)| here != core) {
            self.unpin();
            let allowed = sched_getaffinity(THIS).ok().filter(|allowed| allowed.is_set(core) == Ok(true));
            self.pinned =
                allowed.filter(|_| sched_setaffinity(THIS, &only(core)).is_ok()).map(|allowed| (core, allowed));
        }
    }

    /// Notes a long wait, or that the node has stopped polling.
    pub fn release(&mut self) {
        self.streak.1 = 0;
        self.unpin();
    }

    fn unpin(&mut self) {
        // The user may have chosen other cores meanwhile.
        if let Some((_, allowed)) = self.pinned.take().filter(|&(core, _)| sched_getaffinity(THIS) == Ok(only(core))) {
            let _ = sched_setaffinity(THIS, &allowed);
        }
    }
}

/// Gives out the switches and then the other nodes, each to the core that has least, and says which has `node`.
///
/// Cores with a switch then trade for the last nodes, which it answers last, so that the others can start meanwhile.
fn assign_core(node: NodeId, nodes: &[NodeId], topology: &Topology, endpoint_load: usize, cores: usize) -> usize {
    let (switches, others): (Vec<_>, Vec<_>) = nodes.iter().partition(|&&node| topology.kind(node) == NodeKind::Switch);
    let mut totals: BinaryHeap<_> = (0..cores).map(|core| Reverse((0, core))).collect();
    let mut give = |load| {
        let Reverse((total, core)) = totals.pop().unwrap_or_default();
        totals.push(Reverse((total + load, core)));
        core
    };
    let mut shares: Vec<_> = switches.iter().map(|&switch| give(PORT_LOAD * topology.ports(switch).len())).collect();
    shares.extend(others.iter().map(|_| give(endpoint_load)));
    // The switches took the lowest cores.
    shares[switches.len()..].sort_by_key(|&core| core < switches.len());
    switches.iter().chain(&others).position(|&other: &NodeId| other == node).map_or(0, |index| shares[index])
}

fn only(core: usize) -> CpuSet {
    let mut set = CpuSet::new();
    // The core came out of such a set.
    let _ = set.set(core);
    set
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_switch_shares_its_core_with_its_last_endpoints() {
        let topology = Topology::parse("star:16").unwrap();
        let switch = topology.require("s0").unwrap();
        let nodes = [topology.endpoints(), &[switch]].concat();
        let shares = |load| nodes.iter().map(|&node| assign_core(node, &nodes, &topology, load, 2)).collect::<Vec<_>>();
        assert_eq!(shares(ENDPOINT_LOADS[0]), [[1].repeat(13), [0].repeat(4)].concat());
        assert_eq!(shares(ENDPOINT_LOADS[1]), [[1].repeat(10), [0].repeat(7)].concat());
    }

    #[test]
    fn a_node_is_pinned_only_while_its_waits_are_short() {
        let allowed = || sched_getaffinity(THIS).unwrap();
        let before = allowed();
        let mut cores = (0..CpuSet::count()).filter(|&core| before.is_set(core).unwrap());
        let first = cores.next().unwrap();
        let cores = [first, cores.next().unwrap_or(first)];
        let mut affinity = CpuAffinity { cores: Some(cores), streak: (0, 0), pinned: None };
        for is_brief in [false, true] {
            (0..STREAK).for_each(|_| affinity.pin(is_brief));
            assert_eq!(allowed(), only(cores[usize::from(is_brief)]));
        }
        affinity.release();
        assert_eq!(allowed(), before);
    }
}
