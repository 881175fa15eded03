//! From a topology, its failures and its free slots to a group's plan.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use genz_collective::recovery::Handover;
use genz_collective::{GroupPlan, MessageTuning, PlanCache, Split, Timers, Vertex};
use genz_fabric::NodeId;
use genz_fabric::failures::{Element, Failures};
use genz_fabric::limits::{self, Exceeded};
use genz_fabric::rng::Rng;
use genz_fabric::routes::Routes;
use genz_fabric::switch::SwitchControl;
use genz_fabric::topology::{LinkId, NodeKind, Topology};
use genz_wire::GlobalId;

use crate::split::{Load, MOST_TREES, SplitSpec, WORTHWHILE};
use crate::tree::Paths;

/// Children of a member in the tree of a group without accelerators.
const MEMBER_FAN_OUT: u32 = 16;
const MAX_LANES: u32 = 1 << 10;

/// Gives a switch's accelerator, if a group can use it.
type Usable<'a> = dyn Fn(NodeId) -> Option<NodeId> + 'a;

/// What a group asks for.
#[derive(Clone, Debug)]
pub struct GroupSpec {
    /// The endpoints, by rank.
    pub members: Vec<NodeId>,
    /// Its access key, below 64.
    pub akey: u8,
    /// The most segments of one collective to have unanswered.
    pub window: u32,
    /// The most collectives to run at once.
    pub lanes: u32,
    /// Whether accelerators are to carry collectives that run in phases.
    pub skewed: bool,
    /// Whether they are to carry others. A group that needs neither holds no slots.
    pub waiting: bool,
    /// The most segments that any of its collectives sends through slots.
    pub segments: u32,
    /// Whether to do without accelerators whose slots are so few that a host algorithm is faster.
    pub slot_fallback: bool,
    /// Where slots are limited, how many groups are to share what is free, this one among them.
    pub sharing: u32,
    /// Whether members reach their first accelerator by multicast encapsulation.
    pub encapsulate: bool,
    /// The number of its first collective.
    pub first_collective: u64,
    /// When to poll, and when to give up.
    pub timers: Timers,
    /// See [`GroupPlan::messages`].
    pub messages: MessageTuning,
    /// The subgroups that it wants.
    pub split: SplitSpec,
    /// If it is one itself, what its siblings put on the links.
    pub siblings: Option<Load>,
    /// See [`GroupPlan::recover`].
    pub recover: bool,
}

/// What the fabric must be told to make or dissolve a group: first the switches, then every vertex of the plan.
#[derive(Debug)]
pub struct Change {
    /// The group.
    pub plan: Arc<GroupPlan>,
    /// For the switches.
    pub switches: Vec<(NodeId, SwitchControl)>,
}

/// Why a group cannot be made.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum PlanError {
    #[error("a group needs at least one member")]
    Empty,
    #[error("{0} is not an endpoint, so it cannot be a member")]
    NotAnEndpoint(String),
    #[error("{0} is in the group twice")]
    Twice(String),
    #[error("{0} has failed or is cut off; form the group without it")]
    Unreachable(String),
    #[error("access key {0} is out of range; keys run from 0 to 63")]
    AccessKey(u8),
    #[error(transparent)]
    Limit(#[from] Exceeded),
}

/// Records which groups exist, and which slots, ids and keys they hold.
#[derive(Debug)]
pub struct Planner {
    topology: Arc<Topology>,
    /// Of each accelerator; `None` is as many as are asked for.
    slots: Option<u32>,
    reserved: BTreeMap<NodeId, u32>,
    pub(crate) failures: Failures,
    /// Links that deliver nothing, and that only a group with no other way uses.
    pub(crate) silent: BTreeSet<LinkId>,
    groups: BTreeMap<u32, Reservation>,
    epoch: u16,
    /// How many groups each node has been in.
    joins: Vec<u8>,
    /// Set once any group has had a key of its own; until then ports let every key through.
    keyed: bool,
    /// The lowest group id, and the key and first collective of a group that asks for none.
    first_id: u32,
    defaults: (u8, u64),
}

#[derive(Debug)]
struct Reservation {
    plan: Arc<GroupPlan>,
    spec: GroupSpec,
    /// The switches and links of its multicast tree.
    tree: Vec<Element>,
}

impl GroupSpec {
    /// A group of these endpoints with a window of 1,024 segments and 8 lanes.
    pub fn new(members: Vec<NodeId>, timers: Timers) -> Self {
        Self {
            members,
            akey: 0,
            window: 1024,
            lanes: 8,
            skewed: true,
            waiting: true,
            segments: u32::MAX,
            slot_fallback: false,
            sharing: 1,
            encapsulate: false,
            first_collective: 0,
            messages: MessageTuning::default(),
            recover: false,
            split: SplitSpec { trees: Some(1), ..SplitSpec::default() },
            siblings: None,
            timers,
        }
    }

    fn banks(&self) -> u32 {
        u32::from(self.waiting) + u32::from(self.skewed)
    }

    /// Whether a host algorithm would beat accelerators that had only this window.
    ///
    /// Both are counted in round trips. The whole window is about two, and a host sends the vector twice.
    fn is_starved_by(&self, window: u32) -> bool {
        let by_hosts =
            4 * u64::from(self.segments) / u64::from(self.window) + 2 * u64::from(self.members.len().ilog2());
        u64::from(self.segments.div_ceil(window)) > by_hosts.max(1)
    }
}

impl Planner {
    /// A planner whose accelerators each have `slots`. Nodes do not outlive it, so epochs can always start from 1.
    pub fn new(topology: Arc<Topology>, slots: Option<u32>) -> Self {
        Self {
            joins: vec![0; topology.len()],
            topology,
            slots,
            reserved: BTreeMap::new(),
            failures: Failures::default(),
            silent: BTreeSet::new(),
            groups: BTreeMap::new(),
            epoch: 1,
            keyed: false,
            first_id: 1,
            defaults: (0, 0),
        }
    }

    /// With a seed, its ids come from ranges that do not meet. Contexts repeat after 255 nodes.
    #[must_use]
    pub fn scrambled(mut self, seed: Option<u64>) -> Self {
        let Some(mut rng) = seed.map(Rng::new) else { return self };
        let mut draw = |range: Range<u64>| range.start + rng.below(range.end - range.start);
        (self.first_id, self.epoch) = (draw(0x100..0x800) as u32, draw(0x1000..0xf000) as u16);
        self.defaults = (draw(2..64) as u8, draw(0x100_0000..0xf000_0000));
        // 101 shares no factor with 255.
        let first = draw(0..255);
        (0..).zip(&mut self.joins).for_each(|(node, joins)| *joins = ((first + 101 * node) % 255 + 1) as u8);
        self
    }

    /// Plans a group and reserves what it needs. The plan has those of its subgroups, which must be made too.
    pub fn create(&mut self, spec: &GroupSpec) -> Result<Change, PlanError> {
        self.check(spec)?;
        let akey = if spec.akey == 0 { self.defaults.0 } else { spec.akey };
        let first_collective = if spec.first_collective == 0 { self.defaults.1 } else { spec.first_collective };
        let spec = &GroupSpec { akey, first_collective, ..spec.clone() };
        let (teams, specs) = self.split(spec);
        limits::GROUPS.check((self.groups.len() + specs.len()) as u64 + 1)?;
        let made = Vec::from_iter(specs.iter().map(|spec| self.reserve(spec, None, None)));
        let subgroups = Vec::from_iter(made.iter().map(|change| Arc::clone(&change.plan)));
        let striped_bytes =
            (teams.len() == spec.members.len() && !spec.split.rails).then_some(spec.split.least_bytes.max(1));
        let split = (!subgroups.is_empty()).then(|| Arc::new(Split { teams, subgroups, striped_bytes }));
        let Change { plan, switches } = self.reserve(spec, split, None);
        Ok(Change { plan, switches: made.into_iter().flat_map(|change| change.switches).chain(switches).collect() })
    }

    /// The teams of a group, and what its subgroups ask for.
    fn split(&self, spec: &GroupSpec) -> (Vec<Vec<u32>>, Vec<GroupSpec>) {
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

    /// Whether a group's members can all reach each other.
    pub(crate) fn is_connected(&self, id: u32) -> bool {
        self.check(&self.groups[&id].spec).is_ok()
    }

    /// The accelerators that a group has lost, and the parts of its multicast tree.
    pub(crate) fn damage(&self, id: u32) -> BTreeSet<Element> {
        let Reservation { plan, tree, spec } = &self.groups[&id];
        let (topology, failures) = (&self.topology, self.avoided_by(spec));
        let lost =
            plan.accelerators.iter().map(|vertex| vertex.node).filter(|&node| !failures.reaches_fabric(topology, node));
        tree.iter().copied().filter(|&element| failures.contains(element)).chain(lost.map(Element::Node)).collect()
    }

    /// The failures, and the silent links too if the group's members are connected without them.
    fn avoided_by(&self, spec: &GroupSpec) -> Cow<'_, Failures> {
        if self.silent.is_subset(&self.failures.links) {
            return Cow::Borrowed(&self.failures);
        }
        let all = Failures { links: &self.failures.links | &self.silent, ..self.failures.clone() };
        let is_connected = !all.common_parts(&self.topology, &all.partitions(&self.topology), &spec.members).is_empty();
        if is_connected { Cow::Owned(all) } else { Cow::Borrowed(&self.failures) }
    }

    /// Gives a connected group a new tree and a new epoch. The changes undo the old plan, and make the new.
    pub(crate) fn replan(&mut self, id: u32, handover: Handover) -> [Change; 2] {
        let spec = self.groups[&id].spec.clone();
        let undone = self.dissolve(id).expect("the group exists");
        // Others' slots are theirs already, so there is nothing to leave for them.
        let spec = GroupSpec { lanes: undone.plan.lanes, sharing: 1, ..spec };
        let made = self.reserve(&spec, undone.plan.split.clone(), Some((&undone.plan, handover)));
        [undone, made]
    }

    /// Frees a group's id, slots and multicast tree.
    pub fn dissolve(&mut self, id: u32) -> Option<Change> {
        let Reservation { plan, tree, .. } = self.groups.remove(&id)?;
        for accelerator in &plan.accelerators {
            self.reserved
                .entry(accelerator.node)
                .and_modify(|reserved| *reserved = reserved.saturating_sub(plan.slots()));
        }
        let removal = || SwitchControl::Multicast { mgid: plan.multicast, ports: Vec::new(), first: Vec::new() };
        let switches = tree.into_iter().filter_map(|element| match element {
            Element::Node(switch) => Some((switch, removal())),
            Element::Link(_) => None,
        });
        let switches = switches.collect();
        Some(self.change(plan, switches))
    }

    pub(crate) fn group(&self, id: u32) -> Option<&Arc<GroupPlan>> {
        self.groups.get(&id).map(|group| &group.plan)
    }

    pub(crate) fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    /// The groups that exist, by id.
    pub fn groups(&self) -> impl Iterator<Item = &Arc<GroupPlan>> {
        self.groups.values().map(|group| &group.plan)
    }

    fn reserve(
        &mut self,
        spec: &GroupSpec,
        split: Option<Arc<Split>>,
        earlier: Option<(&GroupPlan, Handover)>,
    ) -> Change {
        let (earlier, handover) = earlier.unzip();
        // Members must agree on each collective's path whenever they post it, so host algorithms are never left again.
        let may_accelerate = earlier.is_none_or(|earlier| earlier.is_accelerated() && earlier.recover);
        let (mut plan, mut paths, mut switches) = self.plan(spec, earlier, may_accelerate);
        if plan.is_starved && spec.slot_fallback {
            (plan, paths, switches) = self.plan(spec, earlier, false);
            plan.shortfall = Some("slots are so short that a host algorithm is faster".into());
        }
        let multicast = multicast_tree(&self.topology, &plan, &paths, &switches);
        let plan = Arc::new(GroupPlan { handover, split, ..plan });
        self.epoch = self.epoch.wrapping_add(1);
        for (_, vertex) in plan.vertices() {
            let joins = &mut self.joins[vertex.node.0 as usize];
            *joins = joins.wrapping_add(1);
        }
        for accelerator in &plan.accelerators {
            let reserved = self.reserved.entry(accelerator.node).or_default();
            *reserved = reserved.saturating_add(plan.slots());
        }
        let uplink =
            |switch| Some(self.topology.ports(switch)[self.topology.port_to(switch, paths.parent(switch)?)?].link);
        let links = switches.iter().filter_map(|&switch| uplink(switch)).map(Element::Link);
        let choosing = plan.members.iter().filter(|member| self.topology.is_multihomed(member.node));
        let chosen =
            choosing.map(|member| Element::Link(self.topology.ports(member.node)[usize::from(member.port)].link));
        let tree = switches.iter().copied().map(Element::Node).chain(links).chain(chosen).collect();
        self.groups.insert(plan.id, Reservation { plan: Arc::clone(&plan), spec: spec.clone(), tree });
        self.change(plan, multicast)
    }

    /// The plan, with the paths and the switches that span it. A pure function of the reservations and the failures.
    ///
    /// One that replaces an `earlier` plan keeps its id, its lanes and its members' contexts.
    fn plan(
        &self,
        spec: &GroupSpec,
        earlier: Option<&GroupPlan>,
        may_accelerate: bool,
    ) -> (GroupPlan, Paths, Vec<NodeId>) {
        let topology = &*self.topology;
        let least_slots = spec.banks() * earlier.map_or(1, |earlier| earlier.lanes);
        let usable = |switch| self.usable_accelerator(switch, least_slots).filter(|_| may_accelerate);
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
            (served, paths.spanning(&leaves), paths, ports)
        };
        // Members with several links may have a choice: their server's switch, say, or the rails.
        let (served, switches, paths, ports) =
            (failures.common_parts(topology, &partitions, &spec.members).into_iter().map(span))
                .min_by_key(|(served, switches, _, ports)| {
                    let shares =
                        ports.iter().map(|port| topology.link(port.link).rate.as_bps() / u64::from(on(port.link) + 1));
                    (!served, Reverse(shares.min()), switches.len())
                })
                .expect("the members are connected");

        let id = (self.first_id..)
            .zip(self.groups.keys())
            .find(|&(id, &taken)| id != taken)
            .map_or(self.groups.len() as u32 + self.first_id, |(id, _)| id);
        let id = earlier.map_or(id, |earlier| earlier.id);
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

    fn check(&self, spec: &GroupSpec) -> Result<(), PlanError> {
        limits::FIRST_COLLECTIVE.check(spec.first_collective)?;
        if spec.akey >= 64 {
            return Err(PlanError::AccessKey(spec.akey));
        }
        let topology = &*self.topology;
        let name = |node: NodeId| topology.name(node).to_owned();
        let mut seen = BTreeSet::new();
        for &member in &spec.members {
            if member.0 as usize >= topology.len() {
                return Err(PlanError::NotAnEndpoint(format!("node {}", member.0)));
            } else if topology.kind(member) != NodeKind::Endpoint {
                return Err(PlanError::NotAnEndpoint(name(member)));
            } else if !seen.insert(member) {
                return Err(PlanError::Twice(name(member)));
            } else if !self.failures.reaches_fabric(topology, member) {
                return Err(PlanError::Unreachable(name(member)));
            }
        }
        let (first, partitions) = (*spec.members.first().ok_or(PlanError::Empty)?, self.failures.partitions(topology));
        if !self.failures.common_parts(topology, &partitions, &spec.members).is_empty() {
            return Ok(());
        }
        let apart =
            spec.members.iter().find(|&&member| !self.failures.connects(topology, &partitions, [first, member]));
        Err(PlanError::Unreachable(name(*apart.unwrap_or(&first))))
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

    /// Adds to a change the access keys of the ports that it affects. Key 0 is everyone's.
    fn change(&mut self, plan: Arc<GroupPlan>, mut switches: Vec<(NodeId, SwitchControl)>) -> Change {
        if plan.akey != 0 {
            let mut masks: BTreeMap<NodeId, u64> = if std::mem::replace(&mut self.keyed, true) {
                plan.members.iter().map(|member| (member.node, 1)).collect()
            } else {
                self.topology.endpoints().iter().map(|&endpoint| (endpoint, 1)).collect()
            };
            for group in self.groups() {
                for member in &group.members {
                    masks.entry(member.node).and_modify(|mask| *mask |= 1 << group.akey);
                }
            }
            for (neighbour, mask) in masks {
                let ports = self.topology.ports(neighbour).iter();
                switches.extend(ports.map(|port| (port.peer, SwitchControl::AccessKeys { neighbour, mask })));
            }
        }
        switches.retain(|(switch, _)| !self.failures.nodes.contains(switch));
        Change { plan, switches }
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

#[derive(Default)]
struct MulticastEntry {
    ports: Vec<NodeId>,
    first: Vec<(GlobalId, NodeId)>,
}

fn multicast_tree(
    topology: &Topology,
    plan: &GroupPlan,
    paths: &Paths,
    switches: &[NodeId],
) -> Vec<(NodeId, SwitchControl)> {
    let mut tables: BTreeMap<NodeId, MulticastEntry> = BTreeMap::new();
    for (switch, parent) in switches.iter().filter_map(|&switch| Some((switch, paths.parent(switch)?))) {
        tables.entry(switch).or_default().ports.push(parent);
        tables.entry(parent).or_default().ports.push(switch);
    }
    // Accelerators listen to the group's address only if members may call them by it.
    for vertex in plan.members.iter().chain(plan.accelerators.iter().filter(|_| plan.encapsulate)) {
        tables.entry(vertex.switch(topology)).or_default().ports.push(vertex.node);
    }
    for member in plan.members.iter().filter(|_| plan.encapsulate) {
        let Some(first) = member.parent.map(|parent| plan.vertex(parent)) else { continue };
        let mut next = Some(member.switch(topology));
        while let Some(switch) = next {
            // Along the tree, since a unicast route may cross switches that know nothing of the group.
            next = paths.parent(switch).filter(|_| switch != topology.switch_of(first.node));
            tables.entry(switch).or_default().first.push((member.address, next.unwrap_or(first.node)));
        }
    }
    let control = |(switch, MulticastEntry { ports, first })| {
        (switch, SwitchControl::Multicast { mgid: plan.multicast, ports, first })
    };
    tables.into_iter().map(control).collect()
}

#[cfg(test)]
mod tests {
    use genz_fabric::Span;

    use super::*;

    fn planner(shape: &str, slots: Option<u32>) -> Planner {
        Planner::new(Arc::new(Topology::parse(shape).unwrap()), slots)
    }

    fn spec(members: impl IntoIterator<Item = u32>) -> GroupSpec {
        GroupSpec::new(members.into_iter().map(NodeId).collect(), Timers::new(Span::from_us(50), Span::from_ms(1_000)))
    }

    /// Each accelerator with its children, from the tree root.
    fn outline(plan: &GroupPlan) -> String {
        let children = |vertex: &Vertex| vertex.children.iter().map(|&child| plan.name(child)).collect::<Vec<_>>();
        let accelerators = plan.vertices().skip(plan.members.len());
        accelerators.map(|(number, vertex)| format!("{}({})", plan.name(number), children(vertex).join(" "))).collect()
    }

    #[test]
    fn the_tree_is_rooted_at_the_centre_and_no_higher_than_it_must_be() {
        let mut planner = planner("tree:2x2", None);
        assert_eq!(outline(&planner.create(&spec(0..4)).unwrap().plan), "a0(a1 a2)a1(e0 e1)a2(e2 e3)");
        assert_eq!(outline(&planner.create(&spec([3, 2])).unwrap().plan), "a2(e2 e3)");
    }

    #[test]
    fn a_failed_accelerator_is_passed_over_and_named() {
        let mut planner = planner("tree:2x2", None);
        let a1 = planner.topology.find("a1").unwrap();
        planner.failures.nodes.extend([a1, NodeId(3)]);
        let plan = planner.create(&spec(0..3)).unwrap().plan;
        assert_eq!(outline(&plan), "a0(e0 e1 a2)a2(e2)");
        assert!(plan.shortfall.as_ref().unwrap().starts_with("a1 "));
        assert_eq!(planner.create(&spec(0..4)).unwrap_err(), PlanError::Unreachable("e3".into()));
    }

    #[test]
    fn slots_are_shared_then_run_out_then_come_back() {
        let mut planner = planner("star:4", Some(16));
        let first = planner.create(&GroupSpec { sharing: 2, ..spec(0..4) }).unwrap().plan;
        let second = planner.create(&spec(0..4)).unwrap().plan;
        let third = planner.create(&spec(0..4)).unwrap().plan;
        assert_eq!((first.slots(), second.slots(), third.is_accelerated()), (8, 8, false));
        assert_eq!(third.shortfall.as_deref(), Some("no accelerator has slots free"));
        planner.dissolve(first.id).unwrap();
        let fourth = planner.create(&spec(0..4)).unwrap().plan;
        assert_eq!((fourth.id, fourth.slots()), (first.id, 8));
        assert_ne!(fourth.epoch, first.epoch);
    }

    #[test]
    fn a_first_collective_must_leave_numbers_for_the_rest() {
        let create = |first_collective| planner("star:2", None).create(&GroupSpec { first_collective, ..spec(0..2) });
        assert!(create(1 << 63).is_ok());
        assert!(matches!(create(u64::MAX), Err(PlanError::Limit(_))));
    }

    #[test]
    fn groups_spread_over_the_spines() {
        let mut planner = planner("clos:4x2x2", None);
        let tops = [(); 2].map(|()| planner.create(&spec(0..8)).unwrap().plan.accelerators[0].node);
        assert_ne!(tops[0], tops[1]);
    }
}
