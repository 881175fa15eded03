//! From a topology, its failures and its free slots to a group's plan. Nothing here reserves anything.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use genz_collective::{GroupPlan, PlanCache, Vertex};
use genz_fabric::routes::Routes;
use genz_fabric::topology::Port;
use genz_fabric::{NodeId, limits};
use genz_wire::GlobalId;

use super::Planner;
use crate::spec::GroupSpec;
use crate::split::{Load, MOST_TREES, SplitSpec, WORTHWHILE};
use crate::tree::Paths;

/// Children of a member in the tree of a group without accelerators.
const MEMBER_FAN_OUT: u32 = 16;
const MAX_LANES: u32 = 1 << 10;

/// Gives a switch's accelerator, if a group can use it.
type Usable<'a> = dyn Fn(NodeId) -> Option<NodeId> + 'a;

/// The tree of switches that spans a group.
struct SwitchTree {
    /// Whether its root has an accelerator that the group can use.
    served: bool,
    /// Each after its parent.
    switches: Vec<NodeId>,
    paths: Paths,
    /// The port by which each member joins it.
    ports: Vec<Port>,
}

impl Planner {
    /// The teams of a group, and what its subgroups ask for.
    pub(super) fn split(&self, spec: &GroupSpec) -> (Vec<Vec<u32>>, Vec<GroupSpec>) {
        let subgroup = |members: Vec<NodeId>, siblings: &Load, left: u32| {
            let (siblings, sharing, split) = (Some(siblings.clone()), spec.sharing + left, SplitSpec::default());
            GroupSpec {
                members,
                siblings,
                sharing,
                split,
                waiting: true,
                skewed: false,
                encapsulate: false,
                ..spec.clone()
            }
        };
        if spec.split.rails {
            let teams = self.topology.by_server(&spec.members);
            let rails = teams.iter().map(Vec::len).max().unwrap_or(0);
            let owners =
                |rail: usize| teams.iter().map(|team| spec.members[team[rail % team.len()] as usize]).collect();
            let specs = (0..rails).map(|rail| subgroup(owners(rail), &Load::default(), 1)).collect();
            return (teams, specs);
        } else if spec.split.trees == Some(1) {
            return Default::default();
        }
        let routes = Routes::new(Arc::clone(&self.topology)).avoiding(&self.failures);
        let (mut load, mut specs, mut best) = (Load::default(), Vec::new(), (0, f64::INFINITY));
        for trees in 1..=spec.split.trees.unwrap_or(MOST_TREES) {
            specs.push(subgroup(spec.members.clone(), &load, 1));
            let (plan, ..) = self.plan(&specs[specs.len() - 1], None, true);
            load.add(&routes, &plan);
            let (time, is_at_member) = load.bottleneck(&self.topology, spec.split.accelerator_rate);
            if plan.is_accelerated() && (spec.split.trees.is_some() || time / f64::from(trees) < best.1 * WORTHWHILE) {
                best = (trees as usize, time / f64::from(trees));
            }
            if is_at_member && spec.split.trees.is_none() {
                break;
            }
        }
        specs.truncate(if best.0 > 1 { best.0 } else { 0 });
        ((0..spec.members.len() as u32).map(|rank| vec![rank]).collect(), specs)
    }

    /// The plan, with the paths and the switches that span it. A pure function of the reservations and the failures.
    ///
    /// One that replaces an `earlier` plan keeps its id, its lanes and its members' contexts.
    pub(super) fn plan(
        &self,
        spec: &GroupSpec,
        earlier: Option<&GroupPlan>,
        may_accelerate: bool,
    ) -> (GroupPlan, Paths, Vec<NodeId>) {
        let topology = &*self.topology;
        let least_slots = spec.banks() * earlier.map_or(1, |earlier| earlier.lanes);
        let usable = |switch| self.usable_accelerator(switch, least_slots).filter(|_| may_accelerate);
        let SwitchTree { served, switches, paths, ports } = self.switch_tree(spec, &usable);
        let id = earlier.map_or_else(|| self.free_id(), |earlier| earlier.id);
        let member = |(rank, &node)| {
            let vertex = self.vertex(node, id);
            let port = topology.port_to(node, ports[rank as usize].peer).unwrap_or(0) as u8;
            Vertex { context: earlier.map_or(vertex.context, |earlier| earlier.vertex(rank).context), port, ..vertex }
        };
        let mut plan = GroupPlan {
            id,
            epoch: self.epoch,
            akey: spec.akey,
            multicast: GlobalId(id),
            members: (0..).zip(&spec.members).map(member).collect(),
            accelerators: Vec::new(),
            names: Vec::new(),
            window: spec.window.clamp(1, limits::WINDOW.max as u32),
            lanes: spec.lanes.clamp(1, MAX_LANES),
            skewed: spec.skewed,
            encapsulate: spec.encapsulate && served,
            first_collective: spec.first_collective,
            timers: spec.timers,
            messages: spec.messages,
            banks: spec.banks(),
            is_starved: false,
            split: None,
            is_subgroup: spec.siblings.is_some(),
            shortfall: None,
            recover: spec.recover,
            handover: None,
            shared: PlanCache::default(),
        };
        if served {
            self.hang_from_accelerators(&mut plan, &usable, &paths, &switches);
        } else {
            (1..)
                .zip(&mut plan.members[1..])
                .for_each(|(rank, member)| member.parent = Some((rank - 1) / MEMBER_FAN_OUT));
        }
        adopt_children(&mut plan);
        plan.window = earlier.map_or(plan.window, |earlier| earlier.window);
        plan.shortfall = self.fit_slots(&mut plan, spec, &switches, least_slots);
        plan.names = plan.vertices().map(|(_, vertex)| self.topology.name(vertex.node).to_owned()).collect();
        (plan, paths, switches)
    }

    fn switch_tree(&self, spec: &GroupSpec, usable: &Usable) -> SwitchTree {
        let topology = &*self.topology;
        let mut serving: Vec<NodeId> = topology.switches().to_vec();
        serving.retain(|&switch| usable(switch).is_some());
        // Among equally central roots the least loaded wins, which spreads groups over a Clos's spines.
        let load = spec.siblings.as_ref().filter(|load| !load.is_empty());
        let on = |link| load.map_or(0, |load| load.on(link));
        // Siblings' trees were judged before any had its slots, and must come out as they were judged.
        let free = |node| if spec.siblings.is_some() { 0 } else { self.free(node) };
        serving.sort_by_key(|&switch| {
            topology.accelerator_of(switch).map(|node| (on(topology.uplink(node).link), Reverse(free(node))))
        });
        let failures = self.avoided_by(spec);
        let partitions = failures.partitions(topology);
        let span = |part: u32| {
            let there = |member| failures.parts_of(topology, &partitions, member).filter(|&(its, _)| its == part);
            let port = |&member| there(member).min_by_key(|(_, port)| on(port.link));
            let ports = Vec::from_iter(spec.members.iter().filter_map(port).map(|(_, port)| *port));
            let leaves = Vec::from_iter(BTreeSet::from_iter(ports.iter().map(|port| port.peer)));
            let centre = |candidates: &[NodeId]| Paths::from_centre(topology, &failures, candidates, &leaves);
            let (served, paths) =
                centre(&serving).map_or_else(|| (false, centre(topology.switches())), |paths| (true, Some(paths)));
            let paths = paths.expect("the members are connected");
            let paths = if load.is_some() { paths.lightened(topology, &failures, on) } else { paths };
            SwitchTree { served, switches: paths.spanning(&leaves), paths, ports }
        };
        let cost = |SwitchTree { served, switches, ports, .. }: &SwitchTree| {
            let shares = ports.iter().map(|port| topology.link(port.link).rate.as_bps() / u64::from(on(port.link) + 1));
            (!served, Reverse(shares.min()), switches.len())
        };
        // Members with several links may have a choice: their server's switch, say, or the rails.
        let trees = failures.common_parts(topology, &partitions, &spec.members).into_iter().map(span);
        trees.min_by_key(cost).expect("the members are connected")
    }

    fn free_id(&self) -> u32 {
        let gap = (self.first_id..).zip(self.groups.keys()).find(|&(id, &taken)| id != taken);
        gap.map_or(self.groups.len() as u32 + self.first_id, |(id, _)| id)
    }

    fn free(&self, accelerator: NodeId) -> u32 {
        self.slots.unwrap_or(u32::MAX).saturating_sub(self.reserved.get(&accelerator).copied().unwrap_or(0))
    }

    fn usable_accelerator(&self, switch: NodeId, least_slots: u32) -> Option<NodeId> {
        let has_room = |node: NodeId| self.slots.is_none() || self.free(node) >= least_slots;
        self.topology
            .accelerator_of(switch)
            .filter(|&node| self.failures.reaches_fabric(&self.topology, node) && has_room(node))
    }

    fn vertex(&self, node: NodeId, id: u32) -> Vertex {
        // The id makes it unique on its node. The count makes it differ from the last holder's, and between nodes.
        let context = u32::from(self.joins[node.0 as usize]) << 16 | id & 0xffff;
        Vertex { node, address: self.topology.address(node), context, port: 0, parent: None, children: Vec::new() }
    }

    /// Gives each member, and each accelerator, the first accelerator on its way to the root as its parent.
    fn hang_from_accelerators(&self, plan: &mut GroupPlan, usable: &Usable, paths: &Paths, switches: &[NodeId]) {
        // An accelerator is worth a stop if members depend on it or if branches meet there.
        let mut below: BTreeMap<NodeId, (u32, u32)> = BTreeMap::new();
        for member in &plan.members {
            below.entry(member.switch(&self.topology)).or_default().0 += 1;
        }
        let mut stops = BTreeMap::new();
        for &switch in switches.iter().rev() {
            let (mut members, mut branches) = below.get(&switch).copied().unwrap_or_default();
            if let Some(node) = usable(switch).filter(|_| members > 0 || branches > 1) {
                stops.insert(switch, node);
                (members, branches) = (0, 1);
            }
            if let Some(parent) = paths.parent(switch) {
                let above = below.entry(parent).or_default();
                *above = (above.0 + members, above.1 + branches);
            }
        }
        let mut first: BTreeMap<NodeId, Option<u32>> = BTreeMap::new();
        for &switch in switches {
            let mut nearest = paths.parent(switch).and_then(|parent| first[&parent]);
            if let Some(&node) = stops.get(&switch) {
                let number = plan.size() + plan.accelerators.len() as u32;
                plan.accelerators.push(Vertex { parent: nearest.replace(number), ..self.vertex(node, plan.id) });
            }
            first.insert(switch, nearest);
        }
        for member in &mut plan.members {
            member.parent = first[&member.switch(&self.topology)];
        }
    }

    /// Narrows the plan to the slots that it can have, and says what it did not get.
    fn fit_slots(&self, plan: &mut GroupPlan, spec: &GroupSpec, switches: &[NodeId], least: u32) -> Option<String> {
        if !plan.is_accelerated() {
            let alive = |&node: &NodeId| self.failures.reaches_fabric(&self.topology, node);
            let why = match self.topology.accelerators() {
                [] => "the fabric has no accelerator",
                all if all.iter().any(|node| alive(node) && self.free(*node) < least) => {
                    "no accelerator has slots free"
                }
                _ => "no accelerator can be reached",
            };
            return Some(why.to_owned());
        }
        let mut notes = Vec::new();
        let passed_over = switches.iter().filter(|&&switch| self.usable_accelerator(switch, least).is_none());
        match passed_over.filter_map(|&switch| self.topology.accelerator_of(switch)).collect::<Vec<_>>()[..] {
            [] => {}
            [node] => {
                notes.push(format!("{} is full or has failed, so its switch only relays", self.topology.name(node)))
            }
            ref nodes => notes
                .push(format!("{} accelerators are full or have failed, so their switches only relay", nodes.len())),
        }
        let free = plan.accelerators.iter().map(|vertex| self.free(vertex.node)).min().filter(|_| self.slots.is_some());
        let Some(share) = free.and_then(|free| (free / spec.sharing.max(1)).checked_div(spec.banks())) else {
            return (!notes.is_empty()).then(|| notes.join("; "));
        };
        plan.window = plan.window.min(spec.segments.max(1));
        if share.max(1) < plan.window.saturating_mul(plan.lanes) {
            // A lane beside the first helps only once that has its whole window.
            plan.lanes = (share / plan.window).clamp(least / spec.banks(), plan.lanes);
            plan.window = plan.window.min((share / plan.lanes).max(1));
            plan.is_starved = spec.is_starved_by(plan.window);
            notes.push(format!("slots are short, so the window is {} and the lanes are {}", plan.window, plan.lanes));
        }
        (!notes.is_empty()).then(|| notes.join("; "))
    }
}

/// Fills in every vertex's children from their parents.
fn adopt_children(plan: &mut GroupPlan) {
    let mut edges: Vec<_> =
        plan.vertices().filter_map(|(number, vertex)| Some((vertex.parent?, vertex.address, number))).collect();
    edges.sort_unstable();
    let size = plan.members.len();
    for (parent, _, child) in edges {
        let parent = parent as usize;
        let vertex = if parent < size { &mut plan.members[parent] } else { &mut plan.accelerators[parent - size] };
        vertex.children.push(child);
    }
}
