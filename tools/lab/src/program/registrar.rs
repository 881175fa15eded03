//! The supervisor's part in running programs: it makes the groups that they ask for, and dissolves them afterwards.
//!
//! It never waits. Programs go on calling while a group forms, so everything is driven by the nodes' notices.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use genz_collective::{GroupPlan, RankSet};
use genz_endpoint::Command;
use genz_fabric::driver::Driver;
use genz_fabric::topology::{LinkId, Topology};
use genz_fabric::{Node, NodeId, Span, Time};
use genz_manager::{Change, Manager};

use super::desk::Petition;
use super::{Error, ErrorKind, host};
use crate::assembly::{self, Control, Notice};
use crate::{Result, Scenario, setup};

/// Keeps the groups of a fabric's programs.
pub struct Registrar {
    scenario: Scenario,
    topology: Arc<Topology>,
    /// The endpoint of each rank of the fabric.
    placement: Vec<NodeId>,
    window_limit: Option<u32>,
    manager: Manager,
    /// Groups that not all members have asked for yet, oldest first.
    wishes: Vec<Wish>,
    groups: BTreeMap<u32, Group>,
    /// How many joins and leaves of a group id each node has yet to confirm.
    unconfirmed: BTreeMap<(u32, NodeId), u32>,
    dead: BTreeSet<NodeId>,
    last_counts: Vec<u64>,
}

/// A node that takes a station's controls: the station itself, or something that wraps it.
pub trait Hosting: Node<Control: From<Control<host::Control>>> {}

impl<N: Node<Control: From<Control<host::Control>>>> Hosting for N {}

struct Wish {
    key: u64,
    ranks: Vec<u32>,
    timeout: Span,
    deadline: Time,
    tickets: BTreeMap<NodeId, u64>,
}

struct Group {
    /// It has no tickets once the group is granted.
    wish: Wish,
    /// The members that still use it, each with its rank on the fabric and how many entry times it has reported.
    users: BTreeMap<NodeId, (u32, u64)>,
    /// The latest entry so far into each collective from number `tallied` on, and whose it is.
    latest: VecDeque<(Time, u32)>,
    tallied: u64,
}

impl Registrar {
    pub fn new(
        scenario: &Scenario,
        topology: Arc<Topology>,
        placement: Vec<NodeId>,
        window_limit: Option<u32>,
    ) -> Self {
        Self {
            scenario: scenario.clone(),
            manager: assembly::manager(&topology, scenario.slots),
            last_counts: vec![0; placement.len()],
            topology,
            placement,
            window_limit,
            wishes: Vec::new(),
            groups: BTreeMap::new(),
            unconfirmed: BTreeMap::new(),
            dead: BTreeSet::new(),
        }
    }

    /// Acts on a notice, or gives it back if it is not about groups.
    pub fn handle<N: Hosting>(
        &mut self,
        driver: &mut impl Driver<N>,
        node: NodeId,
        notice: Notice<host::Event>,
    ) -> Result<Option<Notice<host::Event>>> {
        match notice {
            Notice::Confirmed(group) => {
                self.unconfirmed.entry((group, node)).and_modify(|count| *count -= 1);
                self.unconfirmed.extract_if((group, node)..=(group, node), |_, count| *count == 0).for_each(drop);
                self.grant_if_confirmed(driver, group)?;
            }
            Notice::Guest(host::Event::Petition(petition)) => match petition {
                Petition::Join { ticket, key, timeout, ranks } => {
                    let (deadline, tickets) = (driver.now() + timeout, [(node, ticket)].into());
                    self.wish(driver, node, Wish { key, ranks, timeout, deadline, tickets })?;
                }
                Petition::Withdraw { ticket } => self.wishes.retain_mut(|wish| {
                    wish.tickets.retain(|&asker, &mut held| (asker, held) != (node, ticket));
                    !wish.tickets.is_empty()
                }),
                Petition::Entered { group, times } => {
                    self.groups.entry(group).and_modify(|group| group.note_entries(node, times, &mut self.last_counts));
                }
                Petition::Release { group } => self.release(driver, group, node)?,
            },
            other => return Ok(Some(other)),
        }
        Ok(None)
    }

    /// When [`Registrar::expire`] is next needed.
    pub fn deadline(&self) -> Time {
        let forming = self.groups.values().map(|group| &group.wish).filter(|wish| !wish.tickets.is_empty());
        self.wishes.iter().chain(forming).map(|wish| wish.deadline).min().unwrap_or(Time::NEVER)
    }

    /// Fails the groups that have not formed in time, naming who was missing.
    pub fn expire<N: Hosting>(&mut self, driver: &mut impl Driver<N>) -> Result<()> {
        let now = driver.now();
        let is_lost = |wish: &Wish| wish.ranks.iter().any(|&rank| self.dead.contains(&self.placement[rank as usize]));
        for wish in self.wishes.extract_if(.., |wish| wish.deadline <= now || is_lost(wish)).collect::<Vec<_>>() {
            let error = self.blame_dead(&wish).unwrap_or_else(|| {
                let missing = self.members(&wish, |node| !wish.tickets.contains_key(&node));
                blame(ErrorKind::Timeout, "timed out waiting for", &missing)
            });
            answer(driver, &wish.tickets, &Err(error))?;
        }
        let overdue = |group: &Group| !group.wish.tickets.is_empty() && group.wish.deadline <= now;
        for (id, group) in self.groups.extract_if(.., |_, group| overdue(group)).collect::<Vec<_>>() {
            let silent = self.silent(id).map_or("a node", |node| self.topology.name(node));
            let error = Error::new(ErrorKind::Unreachable, format_args!("{silent} did not confirm the group"));
            answer(driver, &group.wish.tickets, &Err(error))?;
            self.dissolve(driver, id)?;
        }
        Ok(())
    }

    /// Stops waiting for dead nodes, and keeps later groups off them and off failed links.
    pub fn avoid<N: Hosting>(&mut self, driver: &mut impl Driver<N>, nodes: &[NodeId], links: &[LinkId]) -> Result<()> {
        self.dead.extend(nodes);
        self.unconfirmed.retain(|(_, node), _| !nodes.contains(node));
        for (switch, control) in self.manager.avoid(nodes, links) {
            driver.configure(switch, control)?;
        }
        for id in self.groups.keys().copied().collect::<Vec<_>>() {
            self.grant_if_confirmed(driver, id)?;
            nodes.iter().try_for_each(|&node| self.release(driver, id, node))?;
        }
        self.expire(driver)
    }

    /// The groups that exist.
    pub fn groups(&self) -> impl Iterator<Item = &Arc<GroupPlan>> {
        self.manager.groups()
    }

    /// How many collectives each rank was the last of several to enter. Complete once their groups are gone.
    pub fn last_counts(&self) -> &[u64] {
        &self.last_counts
    }

    /// Takes one member's wish, and makes the group if it was the last.
    fn wish<N: Hosting>(&mut self, driver: &mut impl Driver<N>, node: NodeId, wish: Wish) -> Result<()> {
        let is_same =
            |other: &Wish| other.key == wish.key && !other.tickets.contains_key(&node) && other.ranks == wish.ranks;
        let index = match self.wishes.iter().position(is_same) {
            Some(index) => {
                let known = &mut self.wishes[index];
                known.tickets.extend(wish.tickets);
                (known.timeout, known.deadline) = (known.timeout.min(wish.timeout), known.deadline.min(wish.deadline));
                index
            }
            None => {
                if let Some(error) = self.fault(node, &wish) {
                    return answer(driver, &wish.tickets, &Err(error));
                }
                self.wishes.push(wish);
                self.wishes.len() - 1
            }
        };
        if self.wishes[index].tickets.len() == self.wishes[index].ranks.len() {
            let wish = self.wishes.remove(index);
            self.create(driver, wish)?;
        }
        Ok(())
    }

    /// Why a wish can never be met.
    fn fault(&self, node: NodeId, wish: &Wish) -> Option<Error> {
        let (size, mut seen) = (self.placement.len(), RankSet::new());
        let why = match wish.ranks.iter().find(|&&rank| rank as usize >= size || !seen.insert(rank)) {
            Some(&rank) if rank as usize >= size => format!("there is no rank {rank}: the fabric has {size}"),
            Some(rank) => format!("rank {rank} is in the group twice"),
            None if self.members(wish, |member| member == node).is_empty() => {
                "a member can only make a group that it is in".into()
            }
            None if wish.timeout == Span::ZERO => "a group's timeout must be above zero".into(),
            None => return self.blame_dead(wish),
        };
        Some(Error::refused(why))
    }

    fn blame_dead(&self, wish: &Wish) -> Option<Error> {
        let dead = self.members(wish, |node| self.dead.contains(&node));
        (!dead.is_empty()).then(|| blame(ErrorKind::Unreachable, "form the group without dead", &dead))
    }

    /// The ranks, in the wished-for group, whose endpoints `chosen` picks.
    fn members(&self, wish: &Wish, chosen: impl Fn(NodeId) -> bool) -> RankSet {
        (0..)
            .zip(&wish.ranks)
            .filter(|&(_, &rank)| chosen(self.placement[rank as usize]))
            .map(|(rank, _)| rank)
            .collect()
    }

    fn create<N: Hosting>(&mut self, driver: &mut impl Driver<N>, mut wish: Wish) -> Result<()> {
        let members: Vec<_> = wish.ranks.iter().map(|&rank| self.placement[rank as usize]).collect();
        let users = members.iter().zip(&wish.ranks).map(|(&node, &rank)| (node, (rank, 0))).collect();
        let mut spec = setup::group_spec(&self.scenario, &self.topology, members, wish.timeout, self.window_limit);
        // Nobody knows how many groups are to come, so each leaves half of the free slots.
        spec.sharing = 2;
        let change = match self.manager.create(&spec) {
            Ok(change) => change,
            Err(cause) => return answer(driver, &wish.tickets, &Err(Error::refused(cause))),
        };
        wish.deadline = driver.now() + wish.timeout;
        self.groups.insert(change.plan.id, Group { wish, users, latest: VecDeque::new(), tallied: 0 });
        self.apply(driver, change, |plan, vertex| match (vertex < plan.size(), Arc::clone(plan)) {
            (true, plan) => Control::Endpoint(Command::Join { plan, rank: vertex }),
            (false, plan) => Control::Accelerator(genz_accelerator::Control::Join { plan, vertex }),
        })
    }

    fn silent(&self, group: u32) -> Option<NodeId> {
        self.unconfirmed.range((group, NodeId(0))..=(group, NodeId(u32::MAX))).next().map(|(&(_, node), _)| node)
    }

    fn grant_if_confirmed<N: Hosting>(&mut self, driver: &mut impl Driver<N>, id: u32) -> Result<()> {
        let is_confirmed = self.silent(id).is_none();
        match self.groups.get_mut(&id) {
            Some(group) if is_confirmed => answer(driver, &std::mem::take(&mut group.wish.tickets), &Ok(id)),
            _ => Ok(()),
        }
    }

    /// A member that is done may still have to resend to the others, so a group lasts until all have released it.
    fn release<N: Hosting>(&mut self, driver: &mut impl Driver<N>, id: u32, node: NodeId) -> Result<()> {
        let Some(group) = self.groups.get_mut(&id) else { return Ok(()) };
        group.users.remove(&node);
        group.tally(&mut self.last_counts);
        if group.users.is_empty() {
            self.groups.remove(&id);
            self.dissolve(driver, id)?;
        }
        Ok(())
    }

    fn dissolve<N: Hosting>(&mut self, driver: &mut impl Driver<N>, group: u32) -> Result<()> {
        let Some(change) = self.manager.dissolve(group) else { return Ok(()) };
        self.apply(driver, change, |plan, vertex| match vertex < plan.size() {
            true => Control::Endpoint(Command::Leave { group }),
            false => Control::Accelerator(genz_accelerator::Control::Leave { group }),
        })
    }

    fn apply<N: Hosting>(
        &mut self,
        driver: &mut impl Driver<N>,
        Change { plan, switches }: Change,
        control: impl Fn(&Arc<GroupPlan>, u32) -> Control<host::Control>,
    ) -> Result<()> {
        for (switch, control) in switches {
            driver.configure(switch, control)?;
        }
        for (number, vertex) in plan.vertices().filter(|(_, vertex)| !self.dead.contains(&vertex.node)) {
            *self.unconfirmed.entry((plan.id, vertex.node)).or_default() += 1;
            driver.control(vertex.node, control(&plan, number).into())?;
        }
        Ok(())
    }
}

impl Group {
    fn note_entries(&mut self, node: NodeId, times: Vec<Time>, last_counts: &mut [u64]) {
        let Some((rank, reported)) = self.users.get_mut(&node).filter(|_| self.wish.ranks.len() > 1) else { return };
        for time in times {
            match self.latest.get_mut((*reported - self.tallied) as usize) {
                Some(latest) => *latest = (time, *rank).max(*latest),
                None => self.latest.push_back((time, *rank)),
            }
            *reported += 1;
        }
        self.tally(last_counts);
    }

    /// Counts the collectives of which no more is to be heard.
    fn tally(&mut self, last_counts: &mut [u64]) {
        let known = self.users.values().map(|&(_, reported)| (reported - self.tallied) as usize).min();
        for (_, rank) in self.latest.drain(..known.unwrap_or(self.latest.len())) {
            last_counts[rank as usize] += 1;
            self.tallied += 1;
        }
    }
}

fn answer<N: Hosting>(
    driver: &mut impl Driver<N>,
    tickets: &BTreeMap<NodeId, u64>,
    result: &Result<u32, Error>,
) -> Result<()> {
    for (&node, &ticket) in tickets {
        driver.control(node, Control::Guest(host::Control::Grant { ticket, result: result.clone() }).into())?;
    }
    Ok(())
}

fn blame(kind: ErrorKind, what: &str, ranks: &RankSet) -> Error {
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    let message = format!("the group cannot form: {what} {noun} {ranks}");
    Error { missing: ranks.iter().collect(), ..Error::new(kind, message) }
}
