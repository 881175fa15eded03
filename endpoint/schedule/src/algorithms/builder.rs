//! Builds a schedule from the movements of data, so that algorithms never handle step numbers.

use std::ops::Range;

use genz_fabric::Span;

use crate::{Action, Area, Region, Schedule, Step, StepId};

/// What a generated schedule's message belongs to. No two messages between a pair of ranks have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tag {
    /// The piece of the vector, or the round of an exchange.
    pub flow: u32,
    /// Whether the receiver combines it with its own data, as against keeping it.
    pub combined: bool,
}

impl Tag {
    pub(super) fn up(flow: usize) -> Self {
        Self { flow: flow as u32, combined: true }
    }

    pub(super) fn down(flow: usize) -> Self {
        Self { flow: flow as u32, combined: false }
    }
}

impl From<Tag> for u32 {
    fn from(tag: Tag) -> Self {
        tag.flow << 1 | Self::from(!tag.combined)
    }
}

impl From<u32> for Tag {
    fn from(tag: u32) -> Self {
        Self { flow: tag >> 1, combined: tag & 1 == 0 }
    }
}

/// Bytes, and the step after which they hold their value.
#[derive(Clone, Copy)]
pub(super) struct Data {
    pub region: Region,
    pub after: Option<StepId>,
}

impl Data {
    /// A buffer that is there from the start, to take parts of.
    pub fn given(buffer: Area) -> Self {
        Self { region: Region::new(buffer, 0, 0), after: None }
    }

    pub fn part(self, bytes: Range<usize>) -> Self {
        Self { region: Region::new(self.region.buffer, self.region.offset + bytes.start, bytes.len()), ..self }
    }
}

/// A neighbour in a tree, and when in the algorithm's order the link to it is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hop {
    pub rank: u32,
    pub turn: u32,
}

impl From<u32> for Hop {
    fn from(rank: u32) -> Self {
        Self { rank, turn: 0 }
    }
}

/// One rank's place in a tree. Children are in the order in which they are served on the way down.
#[derive(Clone, Debug, Default)]
pub(super) struct Links {
    pub parent: Option<Hop>,
    pub children: Vec<Hop>,
    /// On the way up, the rank has no data of its own to add. With no children either, it is not in the tree.
    pub only_relays: bool,
}

impl Links {
    pub fn new(parent: Option<u32>, children: impl IntoIterator<Item = u32>) -> Self {
        Self {
            parent: parent.map(Hop::from),
            children: children.into_iter().map(Hop::from).collect(),
            only_relays: false,
        }
    }

    /// The same tree, with its turns played backwards from `last`.
    pub fn backwards(&self, last: u32) -> Self {
        self.retimed(|turn| last + 1 - turn)
    }

    /// The same tree, `turns` later.
    pub fn after(&self, turns: u32) -> Self {
        self.retimed(|turn| turn + turns)
    }

    fn retimed(&self, turn: impl Fn(u32) -> u32) -> Self {
        let moved = |hop: &Hop| Hop { turn: turn(hop.turn), ..*hop };
        Self { parent: self.parent.as_ref().map(moved), children: self.children.iter().map(moved).collect(), ..*self }
    }
}

#[derive(Default)]
pub(super) struct Builder {
    schedule: Schedule,
    /// With their turns, in the order added.
    sends: Vec<(u32, StepId)>,
    receives: Vec<(u32, StepId)>,
    /// For the sends that are added from now on.
    pub nic: u8,
}

impl Builder {
    pub fn finish(self) -> Schedule {
        self.schedule
    }

    /// Says that another leg follows.
    pub fn go_on(&mut self) {
        self.schedule.is_continued = true;
    }

    pub fn push(&mut self, step: Step) -> StepId {
        self.schedule.steps.push(step);
        self.schedule.steps.len() as StepId - 1
    }

    /// The step added last.
    pub fn latest(&self) -> Option<StepId> {
        (self.schedule.steps.len() as StepId).checked_sub(1)
    }

    /// Makes a step wait for one more.
    pub fn hold(&mut self, step: Option<StepId>, until: Option<StepId>) {
        if let Some(step) = step {
            self.schedule.steps[step as usize].all.extend(until);
        }
    }

    pub fn scratch(&mut self, len: usize) -> Region {
        self.schedule.scratch_bytes += len;
        Region::new(Area::Scratch, self.schedule.scratch_bytes - len, len)
    }

    pub fn send(&mut self, to: impl Into<Hop>, tag: Tag, data: Data) {
        let Hop { rank, turn } = to.into();
        let step = self.add(Action::Send { to: rank, tag: tag.into(), from: data.region }, [data.after]);
        self.schedule.steps[step as usize].nic = self.nic;
        self.sends.push((turn, step));
    }

    /// The receive is posted at the start, so `into` must be free by the time that the peer sends.
    pub fn receive(&mut self, from: impl Into<Hop>, tag: Tag, into: Region) -> Data {
        let Hop { rank, turn } = from.into();
        let step = self.add(Action::Recv { from: Some(rank), tag: Some(tag.into()), into }, []);
        self.receives.push((turn, step));
        Data { region: into, after: Some(step) }
    }

    /// `left op right`, in the place of `left`.
    pub fn combine(&mut self, left: Data, right: Data) -> Data {
        // A barrier has no operator to apply.
        let empty = left.region.len == 0;
        let action = if empty { JOIN } else { Action::Combine { into: left.region, from: right.region } };
        Data { after: Some(self.add(action, [left.after, right.after])), ..left }
    }

    pub fn copy(&mut self, data: Data, into: Region) -> Data {
        if data.region == into || into.len == 0 {
            return Data { region: into, ..data };
        }
        Data { region: into, after: Some(self.add(Action::Copy { into, from: data.region }, [data.after])) }
    }

    /// Has a subgroup sum `data`, in its place.
    pub fn all_reduce(&mut self, group: u32, data: Data) -> Data {
        Data { after: Some(self.add(Action::AllReduce { group, into: data.region }, [data.after])), ..data }
    }

    /// `region`, once all of its `parts` are there.
    pub fn join(&mut self, region: Region, parts: impl IntoIterator<Item = Data>) -> Data {
        Data { region, after: Some(self.add(JOIN, parts.into_iter().map(|part| part.after))) }
    }

    /// `region`, once every step so far has completed.
    pub fn join_all(&mut self, region: Region) -> Data {
        Data { region, after: Some(self.add(JOIN, (0..self.schedule.steps.len() as StepId).map(Some))) }
    }

    /// Combines the children's data with `own` and sends it to the parent. The root leaves the result in `place`;
    /// other ranks may use that as working space.
    pub fn up(&mut self, flow: usize, links: &Links, own: Data, place: Option<Region>) -> Data {
        // The child served last on the way down has the least below it, and so answers first.
        let mut children = links.children.iter().rev();
        let mut sum = own;
        if let Some(&first) = children.next() {
            let into = place.unwrap_or_else(|| self.scratch(own.region.len));
            sum = self.receive(first, Tag::up(flow), into);
            if !links.only_relays {
                sum = self.combine(sum, own);
            }
        }
        for &child in children {
            let into = self.scratch(own.region.len);
            let theirs = self.receive(child, Tag::up(flow), into);
            sum = self.combine(sum, theirs);
        }
        match (links.parent, place) {
            (Some(parent), _) => self.send(parent, Tag::up(flow), sum),
            (None, Some(place)) if !(links.only_relays && links.children.is_empty()) => sum = self.copy(sum, place),
            (None, _) => {}
        }
        sum
    }

    /// Fills `place` from the parent, or at the root from `source`, and passes it on to the children.
    pub fn down(&mut self, flow: usize, links: &Links, source: Data, place: Region) -> Data {
        let data = match links.parent {
            Some(parent) => self.receive(parent, Tag::down(flow), place),
            None => self.copy(source, place),
        };
        for &child in &links.children {
            self.send(child, Tag::down(flow), data);
        }
        data
    }

    /// Sends so many messages at a time, by turns. With one, the most urgent has the link to itself.
    pub fn send_at_most(&mut self, messages: usize) {
        self.sends.sort_unstable();
        for run in self.sends.windows(messages + 1) {
            self.schedule.steps[run[messages].1 as usize].all.push(run[0].1);
        }
    }

    /// Keeps the messages to each peer in the order of their turns, and lets different peers share the link.
    pub fn send_in_turn_to_each(&mut self) {
        let steps = &mut self.schedule.steps;
        self.sends.sort_by_key(|&(turn, step)| (steps[step as usize].action.peer(), turn));
        for pair in self.sends.windows(2) {
            let (earlier, later) = (pair[0].1, pair[1].1 as usize);
            if steps[earlier as usize].action.peer() == steps[later].action.peer() {
                steps[later].started.push(earlier);
            }
        }
    }

    /// Keeps sends at most `turns` ahead of receives, so that fast ranks do not all pile onto a slow one.
    pub fn limit_lead(&mut self, turns: u32) {
        self.receives.sort_unstable();
        for &(turn, send) in &self.sends {
            let Some(due) = turn.checked_sub(turns) else { continue };
            if let Ok(index) = self.receives.binary_search_by_key(&due, |&(turn, _)| turn) {
                self.schedule.steps[send as usize].all.push(self.receives[index].1);
            }
        }
    }

    fn add(&mut self, action: Action, after: impl IntoIterator<Item = Option<StepId>>) -> StepId {
        self.push(Step { all: after.into_iter().flatten().collect(), ..Step::new(action) })
    }
}

/// A step that only joins dependencies.
pub(super) const JOIN: Action = Action::Calc(Span::ZERO);
