//! Which core a node keeps to while it gives way instead of sleeping.
//!
//! Linux places a process when it wakes, and takes a tenth of a second and more to move one that never sleeps. So nodes
//! that were woken on one core would all stay there. Each has a home instead, and goes back to it now and then. It is
//! not pinned: a core that has other work must be free to shed it.

use genz_fabric::NodeId;
use genz_fabric::topology::Topology;
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

/// An endpoint's turn takes about as long as a switch takes for this many ports.
const ENDPOINT_LOAD: usize = 4;
/// The fewest and the most waits in a row that must have paid before a node looks where it is.
const STREAKS: [u32; 2] = [4, 4096];

pub(crate) struct Home {
    /// Where there are cores enough for all, Linux needs no help.
    core: Option<usize>,
    streak: u32,
    /// It doubles each time that the node is found elsewhere, so that Linux wins any dispute.
    needed: u32,
}

impl Home {
    /// The home of `node`, which is one of the nodes that have a process on this host.
    pub fn of(node: NodeId, nodes: impl Iterator<Item = NodeId>, topology: &Topology) -> Self {
        let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
        let cores: Vec<usize> = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect();
        let loads = nodes.map(|node| (node, topology.ports(node).len().max(ENDPOINT_LOAD))).collect();
        Self { core: share_out(loads, cores.len(), node).map(|index| cores[index]), streak: 0, needed: STREAKS[0] }
    }

    /// Notes whether a wait that was spent giving way has `paid`.
    pub fn keep(&mut self, paid: bool) {
        self.streak = if paid { self.streak + 1 } else { 0 };
        if self.streak < self.needed {
            return;
        }
        let away = self.core.filter(|&core| sched_getcpu().is_ok_and(|here| here != core));
        // If it is refused, the fabric is only slower.
        let _ = away.map(go_to);
        let needed = if away.is_some() { self.needed * 2 } else { self.needed / 2 };
        (self.streak, self.needed) = (0, needed.clamp(STREAKS[0], STREAKS[1]));
    }
}

/// Gives the heaviest nodes out first, each to the core that has least, and says which `node` goes to.
fn share_out(mut loads: Vec<(NodeId, usize)>, cores: usize, node: NodeId) -> Option<usize> {
    let mut totals = vec![0; if loads.len() > cores { cores } else { 0 }];
    loads.sort_by_key(|&(_, load)| std::cmp::Reverse(load));
    loads.into_iter().find_map(|(other, load)| {
        let (core, total) = totals.iter_mut().enumerate().min_by_key(|(_, total)| **total)?;
        *total += load;
        (other == node).then_some(core)
    })
}

/// Moves to a core, unless the user has taken it away, and stays free to leave.
fn go_to(core: usize) -> nix::Result<()> {
    let (this, mut only) = (Pid::from_raw(0), CpuSet::new());
    let allowed = sched_getaffinity(this)?;
    if allowed.is_set(core)? {
        only.set(core)?;
        sched_setaffinity(this, &only)?;
        sched_setaffinity(this, &allowed)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_switch_shares_its_core_with_fewer_endpoints() {
        let loads: Vec<_> = (0..17).map(|id| (NodeId(id), if id == 16 { 16 } else { ENDPOINT_LOAD })).collect();
        let homes = |cores| (0..17).map(|id| share_out(loads.clone(), cores, NodeId(id))).collect::<Vec<_>>();
        let two = homes(2);
        assert_eq!(two[..16].iter().filter(|&&core| core == two[16]).count(), 6);
        assert_eq!(homes(17), [None; 17]);
    }

    #[test]
    fn going_home_leaves_a_process_as_free_as_it_was() {
        let allowed = || sched_getaffinity(Pid::from_raw(0)).unwrap();
        let before = allowed();
        (0..CpuSet::count()).for_each(|core| go_to(core).unwrap());
        assert_eq!(allowed(), before);
    }
}
