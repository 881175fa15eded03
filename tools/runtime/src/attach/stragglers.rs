//! Which rank was the last to enter each of the programs' collectives.

use std::collections::{BTreeMap, VecDeque};

use genz_collective::GroupPlan;
use genz_fabric::{NodeId, Time};

/// Counts, from the entry times that members report in batches, in memory that does not grow with the job.
#[derive(Default)]
pub struct Stragglers {
    /// By group id and the context of rank 0, which tells a group from an earlier one and outlasts a recovery.
    groups: BTreeMap<(u32, u32), Entries>,
    counts: BTreeMap<NodeId, u64>,
}

struct Entries {
    /// The members that may report more, each with how many of `latest` it has reported.
    reported: BTreeMap<NodeId, usize>,
    /// For each collective that is not counted yet, the latest entry so far and whose it is.
    latest: VecDeque<(Time, NodeId)>,
}

impl Stragglers {
    /// Takes the times at which a member entered its next collectives, and whether those were its last.
    pub fn add(&mut self, plan: &GroupPlan, node: NodeId, times: &[Time], is_last: bool) {
        let key = (plan.id, plan.members[0].context);
        let Entries { reported, latest } = self.groups.entry(key).or_insert_with(|| Entries {
            reported: plan.members.iter().map(|member| (member.node, 0)).collect(),
            latest: VecDeque::new(),
        });
        let first = reported.remove(&node).unwrap_or(0);
        reported.extend((!is_last).then_some((node, first + times.len())));
        for (index, &time) in (first..).zip(times).filter(|_| plan.size() > 1) {
            match latest.get_mut(index) {
                Some(entry) => *entry = (time, node).max(*entry),
                None => latest.push_back((time, node)),
            }
        }
        let known = reported.values().fold(latest.len(), |least, &count| least.min(count));
        latest.drain(..known).for_each(|(_, node)| *self.counts.entry(node).or_default() += 1);
        reported.values_mut().for_each(|count| *count -= known);
        if reported.is_empty() {
            self.groups.remove(&key);
        }
    }

    /// How many collectives each of these endpoints was the last of several to enter.
    pub fn finish(mut self, nodes: &[NodeId]) -> Vec<u64> {
        let rest = self.groups.values().flat_map(|entries| &entries.latest);
        rest.for_each(|&(_, node)| *self.counts.entry(node).or_default() += 1);
        nodes.iter().map(|node| self.counts.get(node).copied().unwrap_or(0)).collect()
    }
}
