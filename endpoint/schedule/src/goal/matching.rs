//! Finds, before anything runs, the messages of a file that cannot meet and the ranks that wait for each other.
//!
//! Which message a wildcard takes depends on timing. These checks give wildcards the benefit of the doubt, and leave a
//! race that goes wrong to the run's timeout.

use std::collections::{BTreeMap, VecDeque};

use super::source::{ParseError, RankSource, circle};
use crate::{Action, Step, StepId};

pub(super) fn check<'a>(ranks: &[RankSource<'a>]) -> Result<(), ParseError<'a>> {
    let file = File(ranks);
    file.count_messages()?;
    let dry_run = DryRun::run(file);
    let stuck = file.places().find(|&place| !dry_run.state(place).completed);
    stuck.map_or(Ok(()), |place| Err(dry_run.deadlock(place)))
}

/// A rank, and a step of its schedule.
type Place = (u32, StepId);

/// The messages to one rank that a receive would take.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Pattern {
    to: u32,
    from: Option<u32>,
    tag: Option<u32>,
}

impl Pattern {
    /// This pattern, and those with more wildcards.
    fn and_wider(self) -> impl Iterator<Item = Self> {
        let froms = self.from.map(Some).into_iter().chain([None]);
        froms.flat_map(move |from| {
            self.tag.map(Some).into_iter().chain([None]).map(move |tag| Self { from, tag, ..self })
        })
    }

    fn wildcards(self) -> u8 {
        u8::from(self.from.is_none()) + u8::from(self.tag.is_none())
    }
}

#[derive(Clone, Copy)]
struct File<'r, 'a>(&'r [RankSource<'a>]);

impl<'r, 'a> File<'r, 'a> {
    fn places(self) -> impl Iterator<Item = Place> {
        (0..).zip(self.0).flat_map(|(rank, it)| (0..it.origins.len() as StepId).map(move |step| (rank, step)))
    }

    fn step(self, (rank, step): Place) -> &'r Step {
        &self.0[rank as usize].schedule.steps[step as usize]
    }

    fn sent(self, place: Place) -> Option<Pattern> {
        let Action::Send { to, tag, .. } = self.step(place).action else { return None };
        Some(Pattern { to, from: Some(place.0), tag: Some(tag) })
    }

    fn wanted(self, place: Place) -> Option<Pattern> {
        let Action::Recv { from, tag, .. } = self.step(place).action else { return None };
        Some(Pattern { to: place.0, from, tag })
    }

    fn name(self, (rank, step): Place) -> String {
        format!("{} of rank {rank}", self.0[rank as usize].name(step))
    }

    fn fault(self, (rank, step): Place, message: String) -> ParseError<'a> {
        ParseError { at: self.0[rank as usize].origins[step as usize].at, message }
    }

    /// Serves the narrowest receives first, since the wider ones can make do with what is left.
    fn count_messages(self) -> Result<(), ParseError<'a>> {
        let mut left: BTreeMap<Pattern, i64> = BTreeMap::new();
        for pattern in self.places().filter_map(|place| self.sent(place)).flat_map(Pattern::and_wider) {
            *left.entry(pattern).or_default() += 1;
        }
        let mut receives: Vec<_> = self.places().filter_map(|place| Some((self.wanted(place)?, place))).collect();
        receives.sort_by_key(|(pattern, _)| pattern.wildcards());
        for (pattern, place) in receives {
            for wider in pattern.and_wider() {
                let left = left.entry(wider).or_default();
                *left -= 1;
                if *left < 0 {
                    let from = pattern.from.map_or("any rank".into(), |rank| format!("rank {rank}"));
                    let tag = pattern.tag.map_or("any tag".into(), |tag| format!("tag {tag}"));
                    let name = self.name(place);
                    let message = format!("unmatched receive {name}: no send from {from} with {tag} is left for it");
                    return Err(self.fault(place, message));
                }
            }
        }
        let spare = |place: &Place| self.sent(*place).is_some_and(|sent| sent.and_wider().all(|it| left[&it] > 0));
        self.places().filter(spare).last().map_or(Ok(()), |place| {
            Err(self.fault(place, format!("unmatched send {}: no receive is left for it", self.name(place))))
        })
    }
}

#[derive(Clone, Default)]
struct State {
    unmet: usize,
    completed: bool,
    after_start: Vec<StepId>,
    after_end: Vec<StepId>,
}

#[derive(Default)]
struct Mailbox {
    messages: usize,
    receives: VecDeque<Place>,
}

/// A run without time or data, in which a message satisfies one receive of every pattern that it fits.
struct DryRun<'r, 'a> {
    file: File<'r, 'a>,
    states: Vec<Vec<State>>,
    mailboxes: BTreeMap<Pattern, Mailbox>,
    ready: VecDeque<Place>,
}

impl<'r, 'a> DryRun<'r, 'a> {
    fn run(file: File<'r, 'a>) -> Self {
        let states = file.0.iter().map(|rank| vec![State::default(); rank.origins.len()]).collect();
        let mut this = Self { file, states, mailboxes: BTreeMap::new(), ready: VecDeque::new() };
        for place @ (rank, id) in file.places() {
            let step = file.step(place);
            step.all.iter().for_each(|&other| this.state_mut((rank, other)).after_end.push(id));
            step.started.iter().for_each(|&other| this.state_mut((rank, other)).after_start.push(id));
            this.state_mut(place).unmet = step.dependencies().count();
        }
        this.ready = file.places().filter(|&place| this.state(place).unmet == 0).collect();
        while let Some(place) = this.ready.pop_front() {
            this.start(place);
        }
        this
    }

    fn state(&self, (rank, step): Place) -> &State {
        &self.states[rank as usize][step as usize]
    }

    fn state_mut(&mut self, (rank, step): Place) -> &mut State {
        &mut self.states[rank as usize][step as usize]
    }

    fn start(&mut self, place: Place) {
        let waiting = std::mem::take(&mut self.state_mut(place).after_start);
        self.release(place.0, waiting);
        for pattern in self.file.sent(place).into_iter().flat_map(Pattern::and_wider) {
            let mailbox = self.mailboxes.entry(pattern).or_default();
            match mailbox.receives.pop_front() {
                Some(receive) => self.complete(receive),
                None => mailbox.messages += 1,
            }
        }
        if let Some(pattern) = self.file.wanted(place) {
            let mailbox = self.mailboxes.entry(pattern).or_default();
            match mailbox.messages.checked_sub(1) {
                Some(left) => mailbox.messages = left,
                None => return mailbox.receives.push_back(place),
            }
        }
        self.complete(place);
    }

    fn complete(&mut self, place: Place) {
        self.state_mut(place).completed = true;
        let waiting = std::mem::take(&mut self.state_mut(place).after_end);
        self.release(place.0, waiting);
    }

    fn release(&mut self, rank: u32, steps: Vec<StepId>) {
        for place in steps.into_iter().map(|step| (rank, step)) {
            self.state_mut(place).unmet -= 1;
            if self.state(place).unmet == 0 {
                self.ready.push_back(place);
            }
        }
    }

    /// Follows what each stuck step waits for, until one comes up again.
    fn deadlock(&self, first: Place) -> ParseError<'a> {
        let mut unsent = BTreeMap::new();
        for place in self.file.places().filter(|&place| !self.state(place).completed) {
            for pattern in self.file.sent(place).into_iter().flat_map(Pattern::and_wider) {
                unsent.entry(pattern).or_insert(place);
            }
        }
        let cause = |&place: &Place| {
            let step = self.file.step(place);
            let unfinished = step.all.iter().find(|&&other| !self.state((place.0, other)).completed);
            let unstarted = step.started.iter().find(|&&other| self.state((place.0, other)).unmet > 0);
            let local = unfinished.or(unstarted).map(|&other| (place.0, other));
            local.or_else(|| unsent.get(&self.file.wanted(place)?).copied())
        };
        let (mut path, mut seen) = (Vec::new(), BTreeMap::new());
        for place in std::iter::successors(Some(first), cause) {
            if let Some(index) = seen.insert(place, path.len()) {
                path.drain(..index);
                break;
            }
            path.push(place);
        }
        let names = circle(&path, " waits for ", |&place| self.file.name(place));
        self.file.fault(path[0], format!("a cycle across ranks: {names}"))
    }
}
