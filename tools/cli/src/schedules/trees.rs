//! The trees of one phase. A host algorithm's are read back from its schedules, so they are what would really run.

use std::collections::{BTreeMap, BTreeSet};

use genz_collective::{Phase, RankSet};
use genz_lab::{Algorithm, Kind};
use genz_schedule::Action;
use genz_schedule::algorithms::Tag;
use genz_schedule::algorithms::multitree::{Forest, Row};
use serde::Serialize;

use super::subject::Subject;

/// One phase, as both outputs show it.
#[derive(Serialize)]
pub struct Description {
    /// From 1, and absent for an ordinary collective.
    pub phase: Option<u32>,
    pub members: Vec<u32>,
    /// The members that bring their data to this phase.
    pub contributors: Vec<u32>,
    /// A host algorithm's trees.
    pub trees: Vec<Tree>,
    /// The accelerators' tree, as the names of parent and child. Data is combined on its way up, and comes back down.
    pub accelerator_tree: Vec<(String, String)>,
    pub multitree: Option<MultiTree>,
}

/// The messages, as sender and receiver, that carry one or more pieces of the vector.
#[derive(Serialize)]
pub struct Tree {
    pub pieces: u32,
    /// In all its pieces together, on its fullest link.
    pub bytes: usize,
    /// Those whose receiver combines the data with its own.
    pub reduce: Vec<(u32, u32)>,
    /// Those whose receiver keeps it or passes it on.
    pub forward: Vec<(u32, u32)>,
}

#[derive(Serialize)]
pub struct MultiTree {
    /// In each of the reduce-scatter and the all-gather.
    pub steps: u32,
    /// For each member, the tree that it roots, as step, parent and child.
    pub trees: Vec<Vec<(u32, u32, u32)>>,
    /// For each member of an all-reduce, its table.
    pub tables: Vec<Vec<Row>>,
}

pub fn describe(subject: &Subject, phase: Option<&Phase>) -> Description {
    let all = RankSet::all(subject.plan.size());
    let (members, contributors) = phase.map_or((&all, &all), |phase| (&phase.members, &phase.contributors));
    let accelerated = subject.params.algorithm == Algorithm::Accelerator;
    Description {
        phase: phase.map(|phase| u32::from(phase.index) + 1),
        members: members.iter().collect(),
        contributors: contributors.iter().collect(),
        trees: if accelerated { Vec::new() } else { host_trees(subject, phase) },
        accelerator_tree: if accelerated { accelerator_tree(subject, members) } else { Vec::new() },
        multitree: multitree(subject, phase),
    }
}

fn host_trees(subject: &Subject, phase: Option<&Phase>) -> Vec<Tree> {
    let mut flows: BTreeMap<u32, Tree> = BTreeMap::new();
    for (rank, schedule) in subject.schedules(phase) {
        for step in schedule.steps {
            let Action::Send { to, tag, from } = step.action else { continue };
            let Tag { flow, combined } = tag.into();
            let tree =
                flows.entry(flow).or_insert(Tree { pieces: 1, bytes: 0, reduce: Vec::new(), forward: Vec::new() });
            tree.bytes = tree.bytes.max(from.len);
            if combined { &mut tree.reduce } else { &mut tree.forward }.push((rank, to));
        }
    }
    let (mut trees, mut known) = (Vec::<Tree>::new(), BTreeMap::new());
    for flow in flows.into_values() {
        let index = *known.entry((flow.reduce.clone(), flow.forward.clone())).or_insert(trees.len());
        match trees.get_mut(index) {
            Some(same) => (same.pieces, same.bytes) = (same.pieces + 1, same.bytes + flow.bytes),
            None => trees.push(flow),
        }
    }
    trees
}

/// The group's tree, without the branches that lead to none of `members`.
fn accelerator_tree(subject: &Subject, members: &RankSet) -> Vec<(String, String)> {
    let plan = &subject.plan;
    let mut links = BTreeSet::new();
    for mut child in members.iter() {
        while let Some(parent) = plan.vertex(child).parent.filter(|&parent| links.insert((parent, child))) {
            child = parent;
        }
    }
    let name = |vertex: u32| match vertex < plan.size() {
        true => vertex.to_string(),
        false => plan.name(vertex).to_owned(),
    };
    links.into_iter().map(|(parent, child)| (name(parent), name(child))).collect()
}

fn multitree(subject: &Subject, phase: Option<&Phase>) -> Option<MultiTree> {
    let params = &subject.params;
    // Rooted collectives and later phases are pipelines, which have no steps.
    let stepped = phase.map_or(!params.is_rooted(), |phase| phase.holders.is_empty());
    if params.algorithm != Algorithm::MultiTree || !stepped {
        return None;
    }
    let forest = Forest::of(&subject.topology, &subject.plan, phase.map(|phase| &phase.members));
    let blocks = if params.kind == Kind::ReduceScatter { subject.plan.size() as usize } else { 1 };
    let all_reduce = phase.is_some() || !matches!(params.kind, Kind::AllGather | Kind::ReduceScatter);
    let table = |&rank: &u32| forest.table(rank, params.count as usize * blocks, subject.element_size);
    Some(MultiTree {
        steps: forest.steps(),
        trees: forest.ranks().iter().map(|&root| forest.tree(root)).collect(),
        tables: forest.ranks().iter().filter(|_| all_reduce).map(table).collect(),
    })
}
