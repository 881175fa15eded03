//! Which groups the workloads need, and who sits where in them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use genz_fabric::NodeId;
use genz_fabric::topology::{LinkId, Topology};
use genz_manager::GroupSpec;

use super::Checked;
use crate::{Skew, setup};

/// One group on the fabric, and the jobs that use it.
pub(super) struct Table {
    /// The scenario's ranks, by place.
    pub members: Vec<u32>,
    pub jobs: Vec<usize>,
    pub spec: GroupSpec,
}

impl Checked<'_> {
    /// The acts: the runs of jobs between one making of the groups and the next.
    pub(super) fn acts(&self) -> Vec<Range<usize>> {
        let mut acts = Vec::<Range<usize>>::new();
        for act in self.script.jobs.chunk_by(|_, next| !next.workload.regroup) {
            let start = acts.last().map_or(0, |last| last.end);
            acts.push(start..start + act.len());
        }
        acts
    }

    /// The groups for these jobs, among the ranks that `present` lets in.
    ///
    /// Collectives are matched by their order in a group, so jobs that run at once cannot share one: each gets a
    /// duplicate, as a program would make. So do jobs with different timeouts, since a group has one.
    pub(super) fn tables(&self, act: Range<usize>, present: &dyn Fn(u32) -> bool, limit: Option<u32>) -> Vec<Table> {
        let mut uses = BTreeMap::new();
        let mut shared = BTreeMap::<_, Vec<usize>>::new();
        for index in act {
            let job = &self.script.jobs[index];
            let duplicate: u32 = *uses.entry((job.group, job.stage)).and_modify(|uses| *uses += 1).or_default();
            shared.entry((job.group, duplicate, job.workload.timeout)).or_default().push(index);
        }
        let mut tables: Vec<_> = shared.into_values().filter_map(|jobs| self.table(jobs, present, limit)).collect();
        for (left, table) in (1..).zip(tables.iter_mut().rev()) {
            table.spec.sharing = left;
        }
        tables
    }

    fn table(&self, jobs: Vec<usize>, present: &dyn Fn(u32) -> bool, limit: Option<u32>) -> Option<Table> {
        let workloads = || jobs.iter().map(|&job| &self.script.jobs[job].workload);
        let first = &self.script.jobs[jobs[0]];
        let group = &self.script.groups[first.group];
        let members: Vec<_> = group.ranks.iter().copied().filter(|&rank| present(rank)).collect();
        let nodes = members.iter().map(|&rank| self.nodes[rank as usize]).collect();
        let spec = setup::group_spec(self.scenario, &self.topology, nodes, first.workload.timeout, limit);
        let skewed = workloads().any(|workload| workload.skew != Skew::Wait);
        // Lanes cost slots. A skewed collective also needs them to let the punctual run ahead of the late.
        let lanes = if skewed { spec.lanes } else { 1 };
        let spec = GroupSpec {
            akey: group.tenant,
            lanes: jobs.iter().map(|&job| self.script.jobs[job].depth() + 1).fold(lanes, u32::max),
            skewed,
            encapsulate: group.encapsulate,
            first_collective: group.first_collective,
            ..spec
        };
        (!members.is_empty()).then_some(Table { members, jobs, spec })
    }
}

/// The endpoints among `ranks` that can still reach each other. If the fabric has split, the most numerous part.
pub(super) fn survivors(topology: &Topology, ranks: &[NodeId], dead: &[NodeId], down: &[LinkId]) -> BTreeSet<NodeId> {
    let mut seen: BTreeSet<_> = dead.iter().copied().collect();
    let mut largest = BTreeSet::new();
    let is_rank: BTreeSet<_> = ranks.iter().collect();
    for &start in ranks {
        let mut part = Vec::from_iter(seen.insert(start).then_some(start));
        let mut next = 0;
        while let Some(&node) = part.get(next) {
            let open = topology.ports(node).iter().filter(|port| !down.contains(&port.link));
            part.extend(open.map(|port| port.peer).filter(|&peer| seen.insert(peer)));
            next += 1;
        }
        // An endpoint without its switch cannot even be a group of one.
        let cut_off = part.len() == 1;
        part.retain(|node| !cut_off && is_rank.contains(node));
        if part.len() > largest.len() {
            largest = part.into_iter().collect();
        }
    }
    largest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_larger_part_of_a_split_fabric_survives() {
        let topology = Topology::parse("tree:3x2").unwrap();
        let (dead, down) = ([topology.find("e5").unwrap()], [topology.find_link("s0-s1").unwrap()]);
        let left = survivors(&topology, topology.endpoints(), &dead, &down);
        assert_eq!(left.iter().map(|&node| topology.name(node)).collect::<Vec<_>>(), ["e2", "e3", "e4"]);
    }
}
