//! How a group goes on under a new plan: what each member tells the manager, and what follows from all of it (P23).

use std::collections::BTreeMap;

use genz_fabric::failures::Element;
use genz_fabric::topology::Topology;
use genz_fabric::{Span, Time};
use genz_wire::GlobalId;
use genz_wire::collective::{Cause, CauseCode, Collective, Kind};
use serde::{Deserialize, Serialize};

use crate::control::PingKind;
pub use crate::handover::{Activations, Handover, HeldResult, Resumption};
use crate::{AbortReason, CollectiveParams, GroupPlan, NO_RANK};

/// Where a member stood when it left the old plan.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    /// Why the group has failed for this member, if it has.
    pub failure: Option<AbortReason>,
    /// The number of its next post. A collective below it that is not in `collectives` is over for it.
    pub next: u64,
    /// Those that it has open, or still keeps for the others.
    pub collectives: BTreeMap<u64, CollectiveProgress>,
    /// Those that it was told had ended.
    pub ended: BTreeMap<u64, AbortReason>,
}

/// Where a member stood in one collective.
#[derive(Debug, Serialize, Deserialize)]
pub struct CollectiveProgress {
    /// Whether accelerators carry it, as against a host algorithm.
    pub is_accelerated: bool,
    /// Whether its program has had its completion, and its engine has nothing left to do.
    pub is_over: bool,
    /// What its program posted, while that waits.
    pub posted: Option<CollectiveParams>,
    /// Of a skewed collective.
    pub activations: Option<Activations>,
    /// The latest result that it has.
    pub held: Option<HeldResult>,
}

/// What a ping says of a recovery, so that a capture shows it (P25).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Announcement {
    /// A failed link's two ends, or else a failed node and its switch. A switch is its own.
    pub nodes: [GlobalId; 2],
    /// Whether it was a link.
    pub is_link: bool,
    /// From the failure to the new plan.
    pub outage: Span,
}

impl Announcement {
    /// The announcement of a failure that has lasted this long.
    pub fn new(topology: &Topology, cause: Element, outage: Span) -> Self {
        let (nodes, is_link) = match cause {
            Element::Node(node) => ([node, topology.switch_of(node)], false),
            Element::Link(link) => (topology.link(link).ends, true),
        };
        Self { nodes: nodes.map(|node| topology.address(node)), is_link, outage }
    }

    /// As a ping carries it.
    pub fn cause(self) -> Cause {
        let (first, second) = (self.outage.as_ns(), u64::from(self.is_link) << 32 | u64::from(self.nodes[1].0));
        Cause { code: CauseCode::Unreachable, rank: NO_RANK, node: self.nodes[0], first, second, ..Cause::default() }
    }

    /// The one in this packet, if it is such a ping or the response to one.
    pub fn of(packet: &Collective<'_>) -> Option<Self> {
        let is_one = (packet.head.kind, packet.head.phase) == (Kind::Ping, PingKind::Recovered as u16);
        let cause = packet.cause().filter(|_| is_one)?;
        let nodes = [cause.node, GlobalId(cause.second as u32)];
        Some(Self { nodes, is_link: cause.second >> 32 & 1 == 1, outage: Span::from_ns(cause.first) })
    }
}

impl Handover {
    /// Decides from every member's progress under `plan`, by rank.
    pub fn decide(now: Time, plan: &GroupPlan, members: &[Progress]) -> Self {
        let ended: BTreeMap<_, _> = members.iter().flat_map(|member| member.ended.clone()).collect();
        let mut known = BTreeMap::<u64, Option<Activations>>::new();
        for (&collective, progress) in members.iter().flat_map(|member| &member.collectives) {
            if !ended.contains_key(&collective) && (progress.activations.is_some() || progress.held.is_some()) {
                match (known.entry(collective).or_default(), &progress.activations) {
                    (Some(all), Some(more)) => all.phases.extend(more.phases.clone()),
                    (all, more) => *all = all.take().or_else(|| more.clone()),
                }
            }
        }
        let resume = |(collective, activations)| Some((collective, resume(plan, members, collective, activations)?));
        let since = plan.handover.as_ref().filter(|_| !plan.is_accelerated()).map_or(now, |earlier| earlier.since);
        Self { resumed: known.into_iter().filter_map(resume).collect(), ended, since }
    }
}

/// `None` if the collective needs nothing more, or only to start again.
fn resume(plan: &GroupPlan, members: &[Progress], collective: u64, mut all: Option<Activations>) -> Option<Resumption> {
    let is_over =
        |member: &Progress| member.collectives.get(&collective).map_or(collective < member.next, |own| own.is_over);
    if members.iter().all(is_over) {
        return None;
    }
    let phase = all.as_ref().map_or(0, |all| all.latest().0);
    all.iter_mut().for_each(|all| all.forget_before(phase));
    let held = |member: &Progress| member.collectives.get(&collective)?.held;
    let held_now = |member: &Progress| held(member).filter(|held| held.phase == phase);
    let takes_part = |rank| all.as_ref().is_none_or(|all| all.latest().1.contains(rank));
    let is_lacking = |(rank, member)| takes_part(rank) && !is_over(member) && held_now(member).is_none();
    // Host algorithms retry from end to end, so they go on by themselves over the new routes.
    let is_accelerated = |member: &Progress| {
        plan.is_accelerated() && member.collectives.get(&collective).is_some_and(|own| own.is_accelerated)
    };
    let holders = (0..).zip(members).filter(|(_, member)| is_accelerated(member));
    let holder = holders.filter_map(|(rank, member)| Some((rank, held_now(member)?))).next();
    let holder = holder.filter(|_| (0..).zip(members).any(is_lacking));
    let is_committed =
        members.iter().any(|member| is_accelerated(member) && held(member).is_some_and(|held| held.is_final));
    let posted = |member: &Progress| member.collectives.get(&collective)?.posted;
    let witness = all.as_ref().and_then(|all| members.iter().position(|member| posted(member) == Some(all.params)));
    let witness = witness.map(|rank| rank as u32);
    (all.is_some() || holder.is_some()).then_some(Resumption { activations: all, witness, holder, is_committed })
}
