//! The pieces of work that carry a collective out: a stream, a schedule, or reads and writes between two streams.

use std::mem::take;
use std::sync::Arc;

use genz_collective::recovery::HeldResult;
use genz_collective::{Counts, Phase, RankSet};
use genz_reduce::{Flags, Reduction};
use genz_schedule::Schedule;
use genz_schedule::algorithms::{self, Job};
use genz_wire::collective::{Algorithm, Kind, Skew, Transfer};

use super::state::{AgreedParams, EngineState, Operation};
use crate::layout::carried_size;
use crate::offload::Run;
use crate::shared::OpContext;
use crate::stream::{Contribution, ReductionPart, Stream, StreamSpec};
use crate::stream_flow::take_flow;
use crate::{Buffer, Outcome};

/// How a stream or a schedule came out.
#[derive(Clone, Copy)]
pub struct WorkSummary {
    pub responders: u32,
    pub flags: Flags,
    pub call_handler: bool,
}

impl Operation {
    /// Starts a collective that every member contributes to at once.
    pub(super) fn start_whole(&mut self, cx: &mut OpContext, agreed: &AgreedParams) {
        if self.is_handed_over() {
            return self.hand_over(cx, agreed);
        }
        let post = self.lender().expect("work begins only after the post");
        let (input, output, reduction) = (take(&mut post.input), take(&mut post.output), agreed.sizes.reduction);
        if !agreed.path.is_stream {
            let (input, output) = match reduction.filter(|reduction| !reduction.is_plain()) {
                None => (input, output),
                Some(reduction) => {
                    let carried_output = output.len() / reduction.output_size() * reduction.carried_size();
                    let carried =
                        (lifted(&reduction, cx.rank, &input), Buffer::zeroed(carried_output, output.is_absent()));
                    (post.input, post.output) = (input, output);
                    carried
                }
            };
            let run = match post.schedule.clone() {
                Some(posted) => Run { exact: agreed.params.kind != Kind::Barrier, ..run_of(cx, agreed, 0, posted) },
                None => generated(cx, agreed, None, self.counts.as_deref(), 0),
            };
            self.run_schedule(cx, Run { input, output, ..run });
        } else if agreed.path.transfer == Transfer::Inline {
            let contribution = Contribution::Input;
            let part = reduction.map(|reduction| ReductionPart { reduction, contribution, keeps_carried: false });
            let in_two_passes = agreed.path.algorithm == Algorithm::Nvls && agreed.params.kind.is_all_reduce();
            self.run_stream(
                cx,
                StreamSpec { part, in_two_passes, source: input, sink: output, ..self.spec(cx, agreed) },
            );
        } else {
            self.exchange_references(cx, agreed, input, output);
        }
    }

    /// Takes in a stream or a transfer that has ended, and says whether there was one.
    pub(super) fn collect_work(&mut self, cx: &mut OpContext) -> bool {
        let Some(agreed) = self.agreed.filter(|_| self.engine.is_done()) else { return false };
        match take(&mut self.engine) {
            EngineState::Stream(stream) => {
                let Stream { spec: StreamSpec { source, sink, .. }, responders, flags, call_handler, .. } = *stream;
                let summary = WorkSummary { responders, flags, call_handler };
                match self.reference.as_deref() {
                    _ if self.is_handed_over() => self.finish_hand_over(cx, &agreed, sink, summary),
                    Some(reference) if !reference.moved => self.move_blocks(cx, &agreed, &sink),
                    Some(_) => {
                        self.withdraw(cx);
                        self.finish_whole(cx, &agreed, summary);
                    }
                    None if self.is_in_phase() => self.finish_phase(cx, &agreed, source, sink, summary),
                    None => {
                        self.give_back(Some(source), Some(sink));
                        self.finish_whole(cx, &agreed, summary);
                    }
                }
            }
            EngineState::Remote(remote) => {
                self.give_back_unexposed(remote.buffer);
                self.run_stream(
                    cx,
                    StreamSpec { phase: 1, pattern: Kind::Barrier, block: 0, ..self.spec(cx, &agreed) },
                );
            }
            _ => unreachable!("only streams and transfers end by themselves"),
        }
        true
    }

    /// Takes in a schedule that has run.
    pub fn finish_schedule(&mut self, cx: &mut OpContext, run: Run, mut flags: Flags) {
        // The group may have ended it while the news was on its way.
        let Some(agreed) = self.agreed.filter(|_| matches!(self.engine, EngineState::Schedule)) else { return };
        self.engine = EngineState::Waiting;
        if run.schedule.is_continued {
            let next = generated(cx, &agreed, None, self.counts.as_deref(), run.leg + 1);
            return self.run_schedule(cx, Run { schedule: next.schedule, leg: next.leg, flags, ..run });
        }
        let call_handler = self.sets_ch();
        let summary = |flags| WorkSummary { responders: cx.plan.size(), flags, call_handler };
        if self.is_handed_over() {
            let summary = summary(flags);
            return self.finish_hand_over(cx, &agreed, run.output, summary);
        } else if self.is_in_phase() {
            let summary = summary(flags);
            return self.finish_phase(cx, &agreed, Buffer::default(), run.output, summary);
        }
        match (run.reduction.filter(|reduction| !reduction.is_plain()), self.lender()) {
            (Some(reduction), Some(post)) => {
                flags |= finish(&reduction, cx.plan.size(), &run.output, 0, &mut post.output)
            }
            _ => self.give_back(Some(run.input), Some(run.output)),
        }
        let summary = summary(flags);
        self.finish_whole(cx, &agreed, summary);
    }

    /// Stops all work, and returns the buffers to their post. `run` is what the offload engine had.
    pub(super) fn stop_work(&mut self, cx: &mut OpContext, run: Option<Run>) {
        let lent = !self.is_in_phase() && self.reference.is_none() && !self.is_handed_over();
        match (take(&mut self.engine), run) {
            (EngineState::Stream(stream), _) if lent => {
                self.give_back(Some(stream.spec.source), Some(stream.spec.sink))
            }
            // A phase borrows only the input, and only from a member that is new to the collective.
            (EngineState::Stream(stream), _)
                if stream.spec.part.is_some_and(|part| matches!(part.contribution, Contribution::Input)) =>
            {
                self.give_back(Some(stream.spec.source), None);
            }
            (EngineState::Remote(remote), _) => self.give_back_unexposed(remote.buffer),
            (_, Some(run)) if lent && run.reduction.is_none_or(|reduction| reduction.is_plain()) => {
                self.give_back(Some(run.input), Some(run.output));
            }
            _ => {}
        }
        self.withdraw(cx);
    }

    /// The task of the whole collective, without its buffers.
    pub(super) fn spec(&self, cx: &OpContext, agreed: &AgreedParams) -> StreamSpec {
        let params = agreed.params;
        StreamSpec {
            params,
            collective: cx.collective,
            phase: 0,
            last: true,
            ch: self.sets_ch(),
            pattern: params.kind,
            block: params.count as usize * if params.reduces() { 1 } else { params.data_type.size() },
            counts: self.counts.clone(),
            in_two_passes: false,
            part: None,
            source: Buffer::default(),
            sink: Buffer::default(),
        }
    }

    pub(super) fn run_stream(&mut self, cx: &mut OpContext, mut spec: StreamSpec) {
        debug_assert!(matches!(self.engine, EngineState::Waiting), "one piece of work at a time");
        let phase = self.phases.as_ref().and_then(|phases| phases.running.as_ref());
        let members = phase.map_or(cx.plan.size(), |phase| phase.members.len());
        let flow = cx.shared.config.flows.then(|| take_flow(cx.plan, cx.rank, members, &mut spec)).flatten();
        let mut stream = Box::new(Stream::new(cx.plan, cx.rank, spec));
        if let Some((request, handle, packets)) = flow {
            stream.bulk = Some(handle);
            cx.shared.offload.request_flow(request);
            cx.shared.counters.sent += packets;
            cx.shared.counters.received += packets;
        }
        for (head, payload) in take(&mut self.early).values().filter(|(head, _)| head.phase == 0) {
            stream.request(head, payload);
        }
        self.engine = EngineState::Stream(stream);
    }

    pub(super) fn run_schedule(&mut self, cx: &mut OpContext, run: Run) {
        debug_assert!(matches!(self.engine, EngineState::Waiting), "one piece of work at a time");
        self.engine = EngineState::Schedule;
        cx.shared.offload.start(cx.now, run);
    }

    pub(super) fn finish_whole(&mut self, cx: &mut OpContext, agreed: &AgreedParams, mut summary: WorkSummary) {
        if self.helper().is_some() {
            return self.finish_helping(cx);
        }
        // A host algorithm knows only of this member's own CH.
        summary.call_handler |= self.redo.take().is_some_and(|redo| redo.held.ch);
        self.held = Some(summary.held(0, true));
        self.retain(cx, agreed);
        let everyone = || RankSet::all(cx.plan.size());
        let contributors = (agreed.params.skew != Skew::Wait).then(everyone);
        if let Some(post) = self.program.post().filter(|_| agreed.params.skew == Skew::TwoPhase) {
            self.report_partial(cx, everyone(), post.output.clone());
        }
        self.succeed(cx, summary.outcome(contributors));
        self.engine = EngineState::Finished;
    }

    pub(super) fn give_back(&mut self, input: Option<Buffer>, output: Option<Buffer>) {
        let post = self.lender().expect("a program completes only once it has its buffers back");
        input.into_iter().for_each(|input| post.input = input);
        output.into_iter().for_each(|output| post.output = output);
    }
}

impl WorkSummary {
    pub fn held(self, phase: u16, is_final: bool) -> HeldResult {
        let Self { flags: Flags { overflow, invalid }, call_handler: ch, .. } = self;
        HeldResult { phase, is_final, overflow, invalid, ch }
    }

    pub fn outcome(self, contributors: Option<RankSet>) -> Outcome {
        let Self { responders, flags: Flags { overflow, invalid }, call_handler } = self;
        Outcome { responders, contributors, overflow, invalid, call_handler }
    }
}

/// The run of one leg of this rank's schedule, without its buffers.
pub(super) fn generated(
    cx: &OpContext,
    agreed: &AgreedParams,
    phase: Option<&Phase>,
    counts: Option<&Counts>,
    leg: u32,
) -> Run {
    // Stripes are subgroups whose teams have one member each.
    let algorithm = match agreed.path.algorithm {
        Algorithm::Accelerator => Algorithm::HierarchicalAccelerator,
        other => other,
    };
    let params = &agreed.params;
    let element_size = carried_size(params, agreed.sizes.reduction);
    let schedule = algorithms::generate(&Job {
        topology: &cx.shared.topology,
        plan: cx.plan,
        params,
        algorithm,
        element_size,
        rank: cx.rank,
        phase,
        counts,
        leg: Some(leg),
    });
    Run { leg, ..run_of(cx, agreed, phase.map_or(0, |phase| phase.index), Arc::new(schedule)) }
}

/// The run of a schedule, without its buffers.
pub(super) fn run_of(cx: &OpContext, agreed: &AgreedParams, phase: u16, schedule: Arc<Schedule>) -> Run {
    Run {
        context: cx.context(),
        collective: cx.collective,
        phase,
        signature: agreed.params.signature(),
        schedule,
        exact: true,
        reduction: agreed.sizes.reduction,
        ..Run::default()
    }
}

/// A copy of `input` in carried form.
pub fn lifted(reduction: &Reduction, rank: u32, input: &Buffer) -> Buffer {
    let mut carried =
        Buffer::zeroed(input.len() / reduction.input_size() * reduction.carried_size(), input.is_absent());
    if let Some((input, carried)) = input.bytes().zip(carried.bytes_mut()) {
        reduction.lift(rank, input, carried);
    }
    carried
}

/// Fills `output` from the carried elements from number `first` on, which hold this many `members`.
pub fn finish(reduction: &Reduction, members: u32, carried: &Buffer, first: usize, output: &mut Buffer) -> Flags {
    let elements = first..first + output.len() / reduction.output_size();
    let bytes = elements.start * reduction.carried_size()..elements.end * reduction.carried_size();
    match carried.bytes().and_then(|carried| carried.get(bytes)).zip(output.bytes_mut()) {
        Some((carried, output)) => reduction.finish(members, carried, output),
        None => Flags::default(),
    }
}
