//! Which groups exist, and the slots, ids, keys and multicast trees that they hold.

mod planning;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use genz_collective::recovery::Handover;
use genz_collective::{GroupPlan, Split};
use genz_fabric::NodeId;
use genz_fabric::failures::{Element, Failures};
use genz_fabric::limits::{self, Exceeded};
use genz_fabric::rng::Rng;
use genz_fabric::switch::SwitchControl;
use genz_fabric::topology::{LinkId, NodeKind, Topology};

use crate::multicast::multicast_tree;
use crate::spec::GroupSpec;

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

/// Plans groups, and reserves what each needs until it is dissolved.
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

#[cfg(test)]
mod tests {
    use genz_collective::{Timers, Vertex};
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
