//! What a recovery means for one collective at one member (P24).
//!
//! A host algorithm goes on as it was. An accelerated collective or phase starts again, and the trouble is the members
//! that had finished it, whose programs may have reused their buffers. They take part as *helpers*, with a copy that
//! they retained. Where all members get the same result that copy is the result, and it is handed over, since a new tree
//! would round floats differently. Otherwise it is the input.

use std::sync::Arc;

use genz_collective::recovery::{Activations, CollectiveProgress, HeldResult, Resumption};
use genz_collective::{CollectiveParams, GroupPlan, Phase, RankSet};
use genz_reduce::{Flags, Reduction};
use genz_schedule::algorithms::{self, Job};
use genz_wire::collective::{Algorithm, DataType, Kind, Op};

use super::state::{AgreedParams, EngineState, Helper, Operation, ProgramState, Redo, Retained, WaitTimer};
use super::work::{WorkSummary, run_of};
use crate::offload::Run;
use crate::shared::{ControlRequest, OpContext};
use crate::stream::{Contribution, ReductionPart, StreamSpec};
use crate::{Buffer, Error, Execute, Path, Post, Sizes};

impl Operation {
    pub fn progress(&self) -> CollectiveProgress {
        let activations = self.phases.as_ref().map(|phases| phases.activations.clone());
        let activations = activations.filter(|activations| !activations.phases.is_empty());
        CollectiveProgress {
            is_accelerated: self.is_accelerated(),
            is_over: self.is_over(),
            posted: self.params().copied(),
            activations,
            held: self.held,
        }
    }

    /// Copies what a helper would need, as a collective that every member contributed to finishes.
    pub(super) fn retain(&mut self, cx: &OpContext, agreed: &AgreedParams) {
        if let Some(post) = self.program.post().filter(|_| cx.plan.recover && self.is_accelerated()) {
            let data = match agreed.sizes.input {
                _ if is_shared(&agreed.params) => post.output.clone(),
                0 => Buffer::default(),
                _ => post.input.clone(),
            };
            self.retained = Some(Box::new(Retained { data, ch: post.ch }));
        }
    }

    pub fn had_every_member(&self) -> bool {
        self.retained.is_some()
    }

    /// Says whether a recovery could need anything of it, now that it is over, and drops what it could not.
    pub fn retire(&mut self, plan: &GroupPlan) -> bool {
        // Even without recovery, a host algorithm may be given a new tree, whose root must learn of its phases.
        let may_move = plan.recover || plan.is_accelerated() && !self.is_accelerated();
        if let (false, Some(phases)) = (self.is_accelerated(), &mut self.phases) {
            phases.partial = Buffer::default();
        }
        may_move && matches!(self.engine, EngineState::Finished) && (self.is_skewed() || self.retained.is_some())
    }

    /// Gets ready to go on under the new plan in `cx`.
    pub fn restart(&mut self, cx: &mut OpContext) {
        (self.reported, self.early) = Default::default();
        // Work that starts again gets its whole timeout again.
        self.timer = self.timer.filter(|_| !cx.plan.recover).map(|timer| WaitTimer { alarms: 0, ..timer });
        if matches!(self.engine, EngineState::Ended) {
            return;
        }
        let (plan, mut was_accelerated) = (Arc::clone(cx.plan), self.is_accelerated());
        if was_accelerated {
            self.rewind(cx);
        }
        let resumption = plan.resumption(cx.collective);
        if let Some(activations) = resumption.and_then(|resumption| resumption.activations.as_ref()) {
            was_accelerated |= self.agreed.is_none();
            self.catch_up(cx, activations);
        }
        if let Some(agreed) = self.agreed.as_mut().filter(|_| was_accelerated) {
            agreed.path = Path::of(&plan, &agreed.params);
            let AgreedParams { params, path, .. } = *agreed;
            if let ProgramState::Ahead { unattended, .. } = &mut self.program {
                // A schedule that runs on the host waits for the program, as the stream that it replaces did not.
                *unattended &= path.is_stream || cx.shared.config.costs.execute != Execute::Host;
            }
            if let Err(refusal) = algorithms::check(path.algorithm, params.kind, plan.size(), params.count) {
                return self.end(cx, Error::Refused(format!("no accelerator is left, and {refusal}")));
            }
        }
        if let Some(Resumption { holder: Some((holder, held)), activations, .. }) = resumption
            && activations.as_ref().is_none_or(|activations| activations.latest().1.contains(cx.rank))
        {
            self.prepare_redo(cx, *holder, *held);
        }
        if self.helper().is_none() {
            self.report_done_again(cx);
        }
    }

    /// Takes back the work that was under way.
    fn rewind(&mut self, cx: &mut OpContext) {
        if self.engine.is_working() {
            self.stop_work(cx, None);
            let is_own_phase = self.helper().is_none() && self.agreed.is_some_and(|agreed| agreed.params.is_phased());
            if let Some(phases) = self.phases.as_mut().filter(|_| is_own_phase) {
                (phases.next, phases.running) = (phases.next - 1, None);
            }
        }
        if self.redo.take().and_then(|redo| redo.helper).is_some_and(|helper| helper.was_finished) {
            self.engine = EngineState::Finished;
        }
    }

    /// Learns of the activations that it has missed. It was in none of those phases but, perhaps, the latest.
    fn catch_up(&mut self, cx: &OpContext, activations: &Activations) {
        let ((latest, members), params) = (activations.latest(), activations.params);
        if let (EngineState::Waiting, None, Ok(sizes)) =
            (&self.engine, self.held, Sizes::of(&params, None, cx.rank, cx.plan.size()))
        {
            self.agreed = Some(AgreedParams { params, sizes, path: Path::of(cx.plan, &params) });
        }
        self.activate(cx, latest, params, members.clone());
        if let Some(phases) = &mut self.phases {
            phases.activations.phases.extend(activations.phases.clone());
            phases.next = phases.next.max(latest);
        }
    }

    fn prepare_redo(&mut self, cx: &OpContext, holder: u32, held: HeldResult) {
        // A member that runs a schedule here disagrees with the others, and is found out as before.
        let Some(AgreedParams { params, sizes, .. }) = self.agreed.filter(|_| !self.engine.is_working()) else {
            return;
        };
        let is_handed_over = is_shared(&params) || self.partial_phase(cx, held.phase).is_some();
        let helper = self.held.filter(|own| own.phase == held.phase).map(|_| {
            let mut post = Post::new(cx.plan.id, 0, params, Buffer::default());
            if let Some(retained) = self.retained.as_ref().filter(|_| !is_handed_over) {
                let output = Buffer::zeroed(sizes.output, cx.shared.config.timing_only);
                (post.input, post.output, post.ch) = (retained.data.clone(), output, retained.ch);
            }
            Helper { post, was_finished: std::mem::take(&mut self.engine).is_over() }
        });
        self.redo = Some(Box::new(Redo { holder, held, is_handed_over, helper }));
    }

    /// The phase with this index, unless the collective runs in one piece.
    fn partial_phase(&self, cx: &OpContext, index: u16) -> Option<Phase> {
        let phases = self.phases.as_ref().filter(|phases| phases.activations.params.is_phased())?;
        phases.phase(index, cx.plan).filter(|phase| !(phase.index == 0 && phase.last))
    }

    /// The new tree root waits to hear that this member has finished the latest phase.
    fn report_done_again(&self, cx: &mut OpContext) {
        let is_latest = |held: &HeldResult| self.phases.as_ref().is_some_and(|phases| phases.next == held.phase + 1);
        if let Some(phase) = self.held.filter(is_latest).and_then(|held| self.partial_phase(cx, held.phase))
            && !phase.last
        {
            cx.request(ControlRequest::Done(phase.index));
        }
    }

    pub(super) fn is_handed_over(&self) -> bool {
        self.redo.as_ref().is_some_and(|redo| redo.is_handed_over)
    }

    /// Starts to move the holder's result to every member of the collective or phase, bit for bit.
    pub(super) fn hand_over(&mut self, cx: &mut OpContext, agreed: &AgreedParams) {
        let &Redo { holder, held, .. } = self.redo.as_deref().expect("a recovery asked for it");
        let (phase, params) = (self.partial_phase(cx, held.phase), agreed.params);
        let reduction = agreed.sizes.reduction.expect("only a reduction is handed over");
        let elements = agreed.sizes.input / reduction.input_size();
        let element_size = if phase.is_some() { reduction.carried_size() } else { reduction.output_size() };
        let source = match (&self.retained, &self.phases) {
            (Some(retained), _) if holder == cx.rank => retained.data.clone(),
            (_, Some(phases)) if holder == cx.rank => phases.partial.clone(),
            _ => Buffer::default(),
        };
        let sink = Buffer::zeroed(elements * element_size, cx.shared.config.timing_only);
        if self.is_accelerated() {
            // A fan-in in which one member brings data takes no longer than the reduction did, and combines nothing.
            let reduction = Reduction::new(DataType::U8, Op::Or, None).expect("bytes have an OR");
            let count = self
                .phases
                .as_ref()
                .zip(phase.as_ref())
                .map(|(phases, phase)| phases.counted_before(phase.index + 1).len());
            let whole = Contribution::Partial(count.unwrap_or(cx.plan.size()), Flags::default());
            let contribution = if holder == cx.rank { whole } else { Contribution::Nothing };
            let part = Some(ReductionPart { reduction, contribution, keeps_carried: true });
            let (phase, last, pattern, block) = (held.phase, held.is_final, Kind::AllReduce, sink.len());
            let spec = StreamSpec { phase, last, pattern, block, part, source, sink, ..self.spec(cx, agreed) };
            return self.run_stream(cx, spec);
        }
        // A broadcast is pipelined, but it must have every member.
        let phase = phase.filter(|phase| phase.members.len() < cx.plan.size() || elements > u32::MAX as usize);
        let phase =
            phase.map(|phase| Phase { contributors: RankSet::new(), holders: [holder].into_iter().collect(), ..phase });
        let broadcast = CollectiveParams { root: holder, ..CollectiveParams::new(Kind::Broadcast, elements as u32) };
        let (params, phase) = (if phase.is_some() { &params } else { &broadcast }, phase.as_ref());
        let (topology, plan, algorithm) = (&cx.shared.topology, &**cx.plan, Algorithm::Accelerator);
        let schedule = algorithms::generate(&Job {
            topology,
            plan,
            params,
            algorithm,
            element_size,
            rank: cx.rank,
            phase,
            counts: None,
            leg: None,
        });
        let (input, partial) = if phase.is_some() { (Buffer::default(), source) } else { (source, Buffer::default()) };
        self.run_schedule(
            cx,
            Run { input, output: sink, partial, ..run_of(cx, agreed, held.phase, Arc::new(schedule)) },
        );
    }

    pub(super) fn finish_hand_over(
        &mut self,
        cx: &mut OpContext,
        agreed: &AgreedParams,
        result: Buffer,
        summary: WorkSummary,
    ) {
        if self.helper().is_some() {
            return self.finish_helping(cx);
        }
        let HeldResult { overflow, invalid, ch, .. } = self.redo.take().expect("a recovery asked for it").held;
        let summary =
            WorkSummary { flags: Flags { overflow, invalid }, call_handler: ch || summary.call_handler, ..summary };
        if self.is_in_phase() {
            return self.finish_phase(cx, agreed, Buffer::default(), result, summary);
        }
        let post = self.program.post_mut().expect("work begins only after the post");
        post.output.copy_from(0, &result, 0, result.len());
        self.finish_whole(cx, agreed, summary);
    }

    pub(super) fn finish_helping(&mut self, cx: &mut OpContext) {
        self.rewind(cx);
        self.report_done_again(cx);
    }
}

/// Whether every member gets the same reduced vector.
fn is_shared(params: &CollectiveParams) -> bool {
    params.kind.is_all_reduce()
}
