//! A member's way through the phases of a two-phase or quorum reduction.
//!
//! Each phase is an all-reduce of the whole vector among the members that the tree root has named. Those new to the
//! collective bring their input; those who were in the last phase hold its result, which is counted once. Results stay
//! in carried form, so nothing is rounded between phases.

use std::mem::take;

use genz_collective::recovery::Activations;
use genz_collective::{CollectiveParams, GroupPlan, Phase, RankSet};
use genz_reduce::Flags;
use genz_wire::collective::{Kind, Skew};

use super::state::{AgreedParams, EngineState, Operation, Phases};
use super::work::{WorkSummary, finish, generated, lifted};
use crate::offload::Run;
use crate::shared::{ControlRequest, OpContext};
use crate::stream::{Contribution, ReductionPart, StreamSpec};
use crate::{Buffer, Event};

impl Phases {
    pub fn new(params: CollectiveParams) -> Self {
        let (phases, next, running, partial, flags, share_due) = Default::default();
        Self { activations: Activations { params, phases }, next, running, partial, flags, share_due }
    }

    /// A phase, if it has been activated.
    pub fn phase(&self, index: u16, plan: &GroupPlan) -> Option<Phase> {
        let members = self.activations.phases.get(&index)?.clone();
        let without =
            |others: &RankSet| plan.shared_set(|| [members.clone(), others.clone()], || members.without(others));
        let newcomers = without(&self.counted_before(index));
        let holders = without(&newcomers);
        // A quorum's second phase only hands its result to the late.
        let hands_over = self.activations.params.skew == Skew::Quorum && index > 0;
        let contributors = if hands_over { RankSet::new() } else { newcomers };
        Some(Phase { index, last: hands_over || members.len() == plan.size(), members, contributors, holders })
    }

    /// The members whose data is in the result of the phase before this one.
    pub fn counted_before(&self, index: u16) -> RankSet {
        let is_quorum = self.activations.params.skew == Skew::Quorum;
        let last = index.checked_sub(1).map(|last| if is_quorum { 0 } else { last });
        last.and_then(|last| self.activations.phases.get(&last)).cloned().unwrap_or_default()
    }
}

impl Operation {
    pub(super) fn is_in_phase(&self) -> bool {
        self.phases.as_ref().is_some_and(|phases| phases.running.is_some())
    }

    /// Begins the next phase, or lets it go by if this member is not in it. Says whether it did either.
    pub(super) fn start_phase(&mut self, cx: &mut OpContext, agreed: &AgreedParams) -> bool {
        let can_contribute = self.program.post().is_some() && self.mismatch(cx).is_none();
        let Some(phases) = self.phases.as_deref_mut() else { return false };
        let Some(phase) = phases.phase(phases.next, cx.plan) else { return false };
        if phase.contributors.contains(cx.rank) && !can_contribute {
            return false;
        }
        phases.next += 1;
        phases.activations.forget_before(phase.index);
        if phase.index == 0 && phase.last {
            self.start_whole(cx, agreed);
        } else if phase.members.contains(cx.rank) {
            self.take_part(cx, agreed, phase);
        }
        true
    }

    /// P19.
    fn take_part(&mut self, cx: &mut OpContext, agreed: &AgreedParams, phase: Phase) {
        if self.is_handed_over() {
            self.phases.iter_mut().for_each(|phases| phases.running = Some(phase.clone()));
            return self.hand_over(cx, agreed);
        }
        let whole = self.spec(cx, agreed);
        let (phases, reduction) =
            self.phases.as_deref_mut().zip(agreed.sizes.reduction).expect("only reductions have phases");
        let elements = agreed.sizes.input / reduction.input_size();
        let result = Buffer::zeroed(elements * reduction.carried_size(), cx.shared.config.timing_only);
        let post = self.program.post_mut().filter(|_| phase.contributors.contains(cx.rank));
        // After a recovery the phase may have to start again from the same result.
        let partial = if cx.plan.recover { phases.partial.clone() } else { take(&mut phases.partial) };
        let (counted, flags) = (phases.counted_before(phase.index).len(), phases.flags);
        let phase = phases.running.insert(phase);
        if !agreed.path.is_stream {
            let input = post.map(|post| lifted(&reduction, cx.rank, &post.input)).unwrap_or_default();
            let run = Run { input, output: result, partial, ..generated(cx, agreed, Some(phase), None, 0) };
            return self.run_schedule(cx, run);
        }
        let (contribution, source) = match post {
            Some(post) => (Contribution::Input, take(&mut post.input)),
            None if phase.holders.first() == Some(cx.rank) => (Contribution::Partial(counted, flags), partial),
            None => (Contribution::Nothing, Buffer::default()),
        };
        let spec = StreamSpec {
            phase: phase.index,
            last: phase.last || agreed.params.skew == Skew::Quorum,
            pattern: Kind::AllReduce,
            block: elements,
            part: Some(ReductionPart { reduction, contribution, keeps_carried: true }),
            source,
            sink: result,
            ..whole
        };
        self.run_stream(cx, spec);
    }

    /// Takes in a phase that has ended here. `source` is what a stream had borrowed.
    pub(super) fn finish_phase(
        &mut self,
        cx: &mut OpContext,
        agreed: &AgreedParams,
        source: Buffer,
        result: Buffer,
        summary: WorkSummary,
    ) {
        let phases = self.phases.as_deref_mut().expect("it is in a phase");
        let phase = phases.running.take().expect("it is in a phase");
        if let Some(post) =
            self.program.post_mut().filter(|_| phase.contributors.contains(cx.rank) && !source.is_empty())
        {
            post.input = source;
        }
        phases.partial = result;
        phases.flags |= summary.flags;
        if !phase.last {
            cx.request(ControlRequest::Done(phase.index));
        }
        let is_quorum = agreed.params.skew == Skew::Quorum;
        // After a quorum's first phase, its lowest rank stays on to hand the result to the late.
        if phase.last || is_quorum && phase.members.first() != Some(cx.rank) {
            self.engine = EngineState::Finished;
        }
        let responders = phases.counted_before(phase.index + 1).len();
        let summary = WorkSummary { responders, flags: phases.flags, ..summary };
        self.held = Some(summary.held(phase.index, phase.last || is_quorum));
        if phase.last || is_quorum {
            let outcome = summary.outcome(Some(phases.counted_before(1)));
            phases.share_due |= self.result.is_none() && !self.program.is_completed();
            self.succeed(cx, outcome);
            self.take_share(cx);
        } else if phase.index == 0 {
            let mut output = Buffer::zeroed(agreed.sizes.output, cx.shared.config.timing_only);
            share(agreed, (cx.rank, responders), &phases.partial, &mut output);
            self.report_partial(cx, phase.members, output);
        }
    }

    /// Fills the program's output from the last phase's result, once there is both.
    pub(super) fn take_share(&mut self, cx: &OpContext) {
        let agrees = self.mismatch(cx).is_none();
        if let Some((phases, post)) = self.phases.as_deref_mut().zip(self.program.post_mut())
            && take(&mut phases.share_due)
            && let (true, Some(agreed), Some((_, Ok(outcome)))) = (agrees, &self.agreed, &mut self.result)
        {
            let flags = share(agreed, (cx.rank, outcome.responders), &phases.partial, &mut post.output);
            outcome.overflow |= flags.overflow;
            outcome.invalid |= flags.invalid;
        }
    }

    pub(super) fn report_partial(&self, cx: &mut OpContext, contributors: RankSet, output: Buffer) {
        if let Some(token) = self.token() {
            let at = cx.now + self.overhead(cx);
            cx.shared.events.push_back(Event::Partial { group: cx.plan.id, token, at, contributors, output });
        }
    }
}

/// Fills `output` with what `rank` gets of a whole vector that holds this many `members`.
fn share(agreed: &AgreedParams, (rank, members): (u32, u32), whole: &Buffer, output: &mut Buffer) -> Flags {
    let first =
        if agreed.params.kind == Kind::ReduceScatter { rank as usize * agreed.params.count as usize } else { 0 };
    agreed.sizes.reduction.map(|reduction| finish(&reduction, members, whole, first, output)).unwrap_or_default()
}
