//! A member's way through the phases of a two-phase or quorum reduction.
//!
//! Each phase is an all-reduce of the whole vector among the members that the top has named. Those new to the
//! collective bring their input; those who were in the last phase hold its result, which is counted once. Results stay
//! in carried form, so nothing is rounded between phases.

use std::collections::BTreeMap;
use std::mem::take;

use genz_collective::{Phase, RankSet};
use genz_reduce::Flags;
use genz_wire::collective::{Algorithm, Kind, Skew};

use super::work::{Summary, finish, generated, lifted};
use super::{Agreed, Appeal, Operation, Scene};
use crate::offload::Run;
use crate::stream::{Gives, Part, Task};
use crate::{Buffer, Event};

#[derive(Default)]
pub struct Phases {
    /// The members of each phase that has been activated and not begun.
    activated: BTreeMap<u16, RankSet>,
    next: u16,
    /// The members of the first phase.
    first: RankSet,
    /// The members whose data is in the result so far.
    counted: RankSet,
    running: Option<Phase>,
    /// The result so far, if this member was in the last phase.
    partial: Buffer,
    flags: Flags,
    /// Whether the program's output has yet to be filled from `partial`.
    share_due: bool,
}

impl Phases {
    pub fn activate(&mut self, phase: u16, members: RankSet) {
        if phase >= self.next {
            self.activated.insert(phase, members);
        }
    }

    /// The next phase, if it has been activated.
    fn upcoming(&self, skew: Skew, size: u32) -> Option<Phase> {
        let members = self.activated.get(&self.next)?.clone();
        let newcomers = members.without(&self.counted);
        let holders = members.without(&newcomers);
        // A quorum's second phase only hands its result to the late.
        let hands_over = skew == Skew::Quorum && self.next > 0;
        let contributors = if hands_over { RankSet::new() } else { newcomers };
        Some(Phase { index: self.next, last: hands_over || members.len() == size, members, contributors, holders })
    }

    fn pass(&mut self, phase: &Phase) {
        self.activated.remove(&phase.index);
        self.next = phase.index + 1;
        self.counted = self.counted.union(&phase.contributors);
        if phase.index == 0 {
            self.first = phase.members.clone();
        }
    }
}

impl Operation {
    pub(super) fn is_in_phase(&self) -> bool {
        self.phases.as_ref().is_some_and(|phases| phases.running.is_some())
    }

    /// Begins the next phase, or lets it go by if this member is not in it. Says whether it did either.
    pub(super) fn start_phase(&mut self, scene: &mut Scene<'_>, agreed: &Agreed) -> bool {
        let can_contribute = self.posted.is_some() && self.dissent(scene).is_none();
        let Some(phases) = self.phases.as_deref_mut() else { return false };
        let Some(phase) = phases.upcoming(agreed.params.skew, scene.plan.size()) else { return false };
        if phase.contributors.contains(scene.rank) && !can_contribute {
            return false;
        }
        let counted = phases.counted.len();
        phases.pass(&phase);
        if phase.index == 0 && phase.last {
            self.start_whole(scene, agreed);
        } else if phase.members.contains(scene.rank) {
            self.take_part(scene, agreed, phase, counted);
        }
        true
    }

    /// `counted` is the number of members whose data the holders have.
    fn take_part(&mut self, scene: &mut Scene<'_>, agreed: &Agreed, phase: Phase, counted: u32) {
        let whole = self.task(scene, agreed);
        let Some((phases, reduction)) = self.phases.as_deref_mut().zip(agreed.sizes.reduction) else { return };
        let elements = agreed.sizes.input / reduction.input_size();
        let result = Buffer::zeroed(elements * reduction.carried_size(), scene.shared.config.timing_only);
        let post =
            self.posted.as_mut().map(|posted| &mut *posted.post).filter(|_| phase.contributors.contains(scene.rank));
        let (partial, flags) = (take(&mut phases.partial), phases.flags);
        let phase = phases.running.insert(phase);
        if agreed.path.algorithm != Algorithm::Accelerator {
            let input = post.map(|post| lifted(&reduction, scene.rank, &post.input)).unwrap_or_default();
            let run = Run { input, output: result, partial, ..generated(scene, agreed, Some(phase)) };
            return self.run_schedule(scene, run);
        }
        let (gives, source) = match post {
            Some(post) => (Gives::Input, take(&mut post.input)),
            None if phase.holders.first() == Some(scene.rank) => (Gives::Partial(counted, flags), partial),
            None => (Gives::Nothing, Buffer::default()),
        };
        let task = Task {
            phase: phase.index,
            last: phase.last || agreed.params.skew == Skew::Quorum,
            pattern: Kind::AllReduce,
            block: elements,
            part: Some(Part { reduction, gives, keeps_carried: true }),
            source,
            sink: result,
            ..whole
        };
        self.run_stream(scene, task);
    }

    /// Takes in a phase that has ended here. `source` is what a stream had borrowed.
    pub(super) fn finish_phase(
        &mut self,
        scene: &mut Scene<'_>,
        agreed: &Agreed,
        source: Buffer,
        result: Buffer,
        summary: Summary,
    ) {
        let Some(phases) = self.phases.as_deref_mut() else { return };
        let Some(phase) = phases.running.take() else { return };
        if let Some(posted) =
            self.posted.as_mut().filter(|_| phase.contributors.contains(scene.rank) && !source.is_empty())
        {
            posted.post.input = source;
        }
        phases.partial = result;
        phases.flags |= summary.flags;
        if !phase.last {
            scene.appeal(Appeal::Done(phase.index));
        }
        let is_quorum = agreed.params.skew == Skew::Quorum;
        // After a quorum's first phase, its lowest rank stays on to hand the result to the late.
        self.finished = phase.last || is_quorum && phase.members.first() != Some(scene.rank);
        if phase.last || is_quorum {
            let summary = Summary { responders: phases.counted.len(), flags: phases.flags, ..summary };
            let outcome = summary.outcome(Some(phases.first.clone()));
            phases.share_due = self.result.is_none() && !self.delivered;
            self.succeed(scene, outcome);
            self.take_share(scene);
        } else if phase.index == 0 {
            let mut output = Buffer::zeroed(agreed.sizes.output, scene.shared.config.timing_only);
            share(agreed, scene.rank, &phases.partial, &mut output);
            self.report_partial(scene, phase.members, output);
        }
    }

    /// Fills the program's output from the last phase's result, once there is both.
    pub(super) fn take_share(&mut self, scene: &Scene<'_>) {
        let agrees = self.dissent(scene).is_none();
        let Some((phases, posted)) = self.phases.as_deref_mut().zip(self.posted.as_mut()) else { return };
        if let (true, Some(agreed), Some((_, Ok(outcome)))) =
            (take(&mut phases.share_due) && agrees, &self.agreed, &mut self.result)
        {
            let flags = share(agreed, scene.rank, &phases.partial, &mut posted.post.output);
            outcome.overflow |= flags.overflow;
            outcome.invalid |= flags.invalid;
        }
    }

    pub(super) fn report_partial(&self, scene: &mut Scene<'_>, contributors: RankSet, output: Buffer) {
        if let Some(token) = self.token() {
            let at = scene.now + self.overhead(scene);
            scene.shared.events.push_back(Event::Partial { group: scene.plan.id, token, at, contributors, output });
        }
    }
}

/// Fills `output` with what `rank` gets of a whole reduced vector.
fn share(agreed: &Agreed, rank: u32, whole: &Buffer, output: &mut Buffer) -> Flags {
    let first =
        if agreed.params.kind == Kind::ReduceScatter { rank as usize * agreed.params.count as usize } else { 0 };
    agreed.sizes.reduction.map(|reduction| finish(&reduction, whole, first, output)).unwrap_or_default()
}
