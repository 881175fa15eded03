//! A rehearsal of a trace in which communication is free, to find ranks that would wait for each other for ever.
//!
//! It assumes the worst of the fabric: a collective ends only when every member has entered it and its group's last has
//! ended, and a long send only when its receive has begun. So a trace that passes cannot hang on any fabric.

use std::collections::BTreeSet;

use genz_fabric::{Span, Time};

use crate::graph::{describe_cycle, find_cycle};
use crate::{Action, Assumption, Notes, StepId, Trace};

/// A rank and one of its steps.
type Place = (u32, StepId);

#[derive(Clone, Copy)]
struct Progress {
    /// How many of the steps that it depends on have yet to end, and when the last of the others did.
    needs: u32,
    ready: Time,
    has_begun: bool,
    has_ended: bool,
}

struct Rehearsal<'a> {
    trace: &'a mut Trace,
    steps: Vec<Vec<Progress>>,
    /// For each group, how many of its collectives have ended, and how many members have entered each.
    groups: Vec<(usize, Vec<usize>)>,
    /// When each rank's device and host are free.
    free: Vec<[Time; 2]>,
    ready: Vec<Place>,
    /// Long sends that wait for their receives.
    blocked: BTreeSet<Place>,
    end: Time,
}

/// Gives the time that the computation takes. Where only waiting for a receive stands in the way, the send is buffered.
pub(crate) fn rehearse(trace: &mut Trace, notes: &mut Notes) -> Result<Span, String> {
    let progress = |needs| Progress { needs, ready: Time::ZERO, has_begun: false, has_ended: false };
    let steps = trace.programs.iter().map(|program| program.steps.iter().map(|step| progress(step.needs)).collect());
    let mut rehearsal = Rehearsal {
        steps: steps.collect(),
        groups: trace.groups.iter().map(|group| (0, vec![0; group.collectives.len()])).collect(),
        free: vec![[Time::ZERO; 2]; trace.programs.len()],
        ready: Vec::new(),
        blocked: BTreeSet::new(),
        end: Time::ZERO,
        trace,
    };
    rehearsal.ready = rehearsal.places(|progress| progress.needs == 0).collect();
    while !rehearsal.ready.is_empty() {
        while let Some(place) = rehearsal.ready.pop() {
            rehearsal.begin(place);
        }
        notes.add(Assumption::Buffered, rehearsal.blocked.len());
        std::mem::take(&mut rehearsal.blocked).into_iter().for_each(|send| rehearsal.buffer(send));
    }
    let Some(stuck) = rehearsal.places(|progress| !progress.has_ended).next() else {
        return Ok(rehearsal.end - Time::ZERO);
    };
    let cycle = find_cycle(stuck, |&place| rehearsal.awaited(place));
    let words = Vec::from_iter(cycle.into_iter().map(|place| rehearsal.describe(place)));
    Err(format!(
        "ranks would deadlock, by a cycle or by collectives in different orders: {}",
        describe_cycle(words.into_iter())
    ))
}

impl Rehearsal<'_> {
    fn places(&self, is_wanted: fn(&Progress) -> bool) -> impl Iterator<Item = Place> {
        (0..).zip(&self.steps).flat_map(move |(rank, steps)| {
            (0..).zip(steps).filter(move |(_, progress)| is_wanted(progress)).map(move |(step, _)| (rank, step))
        })
    }

    fn at(&self, (rank, step): Place) -> Progress {
        self.steps[rank as usize][step as usize]
    }

    fn action(&self, (rank, step): Place) -> Action {
        self.trace.programs[rank as usize].steps[step as usize].action
    }

    fn begin(&mut self, place: Place) {
        self.steps[place.0 as usize][place.1 as usize].has_begun = true;
        let now = self.at(place).ready;
        match self.action(place) {
            Action::Nothing => self.end(place, now),
            Action::Compute { span, on_host } => {
                let free = &mut self.free[place.0 as usize][usize::from(on_host)];
                *free = now.max(*free) + span;
                let end = *free;
                self.end(place, end);
            }
            Action::Send { to, receive, is_buffered, .. } => {
                if is_buffered {
                    self.end(place, now)
                } else {
                    _ = self.blocked.insert(place)
                }
                self.deliver(place, (to, receive));
            }
            Action::Receive { from, send, .. } => self.deliver((from, send), place),
            Action::Collective { group, serial } => {
                self.groups[group as usize].1[serial as usize] += 1;
                let size = self.trace.groups[group as usize].ranks.len();
                while let (next, ref entered) = self.groups[group as usize]
                    && entered.get(next) == Some(&size)
                {
                    let members = self.trace.groups[group as usize].members(next);
                    let last = members.iter().map(|&member| self.at(member).ready).fold(now, Time::max);
                    members.into_iter().for_each(|member| self.end(member, last));
                    self.groups[group as usize].0 += 1;
                }
            }
        }
    }

    fn deliver(&mut self, send: Place, receive: Place) {
        if self.at(send).has_begun && self.at(receive).has_begun {
            let now = self.at(send).ready.max(self.at(receive).ready);
            self.end(receive, now);
            if self.blocked.remove(&send) {
                self.end(send, now);
            }
        }
    }

    fn buffer(&mut self, (rank, step): Place) {
        if let Action::Send { is_buffered, .. } = &mut self.trace.programs[rank as usize].steps[step as usize].action {
            *is_buffered = true;
        }
        self.end((rank, step), self.at((rank, step)).ready);
    }

    fn end(&mut self, (rank, step): Place, now: Time) {
        let steps = &mut self.steps[rank as usize];
        (steps[step as usize].has_ended, self.end) = (true, self.end.max(now));
        for &next in self.trace.programs[rank as usize].successors(step) {
            let progress = &mut steps[next as usize];
            (progress.needs, progress.ready) = (progress.needs - 1, progress.ready.max(now));
            self.ready.extend((progress.needs == 0).then_some((rank, next)));
        }
    }

    /// What a step that is stuck waits for: one that has not begun, if it has begun itself, or else one that has.
    fn awaited(&self, place: Place) -> Place {
        let (rank, program) = (place.0, &self.trace.programs[place.0 as usize]);
        match self.action(place) {
            _ if !self.at(place).has_begun => {
                let is_cause =
                    |&step: &StepId, of| !self.at((rank, step)).has_ended && program.successors(step).contains(&of);
                // Steps come after their causes, so one pass backwards follows the chain to its head.
                let chain = (0..place.1).rev().fold(place.1, |of, step| if is_cause(&step, of) { step } else { of });
                (rank, chain)
            }
            Action::Receive { from, send, .. } => (from, send),
            Action::Collective { group, .. } => {
                let mut members = self.trace.groups[group as usize].members(self.groups[group as usize].0).into_iter();
                members.find(|&member| !self.at(member).has_begun).expect("a collective that all have entered ends")
            }
            other => unreachable!("{other:?} waits for nothing"),
        }
    }

    fn describe(&self, place: Place) -> String {
        let what = match self.action(place) {
            Action::Collective { group, serial } => {
                let group = &self.trace.groups[group as usize];
                format!("{} in group {:?}", group.collectives[serial as usize].kind, group.name)
            }
            Action::Send { to, .. } => format!("send to rank {to}"),
            Action::Receive { from, .. } => format!("receive from rank {from}"),
            _ => "computation".into(),
        };
        format!("{} ({what})", self.trace.describe(place.0, place.1))
    }
}
