//! The pieces of work that carry a collective out: a stream, a schedule, or reads and writes between two streams.

use std::mem::take;
use std::sync::Arc;

use genz_collective::{Phase, RankSet};
use genz_fabric::Time;
use genz_reduce::{Flags, Reduction};
use genz_schedule::Schedule;
use genz_schedule::algorithms::{self, Job};
use genz_wire::collective::{Algorithm, Kind, Skew, Transfer};

use super::{Agreed, Operation, Scene};
use crate::layout::carried_size;
use crate::memory::Remote;
use crate::offload::Run;
use crate::stream::{Gives, Part, Stream, Task};
use crate::{Buffer, Outcome};

#[derive(Default)]
pub enum Work {
    #[default]
    Idle,
    Stream(Box<Stream>),
    Remote(Box<Remote>),
    /// The offload engine has it.
    Schedule,
}

/// How a stream or a schedule came out.
#[derive(Clone, Copy)]
pub struct Summary {
    pub responders: u32,
    pub flags: Flags,
    pub call_handler: bool,
}

impl Work {
    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        match self {
            Self::Stream(stream) => stream.deadline(),
            Self::Remote(remote) => remote.deadline(),
            Self::Idle | Self::Schedule => None,
        }
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        match self {
            Self::Stream(stream) => stream.is_done(),
            Self::Remote(remote) => remote.is_done(),
            Self::Idle | Self::Schedule => false,
        }
    }
}

impl Operation {
    /// Starts a collective that every member contributes to at once.
    pub(super) fn start_whole(&mut self, scene: &mut Scene<'_>, agreed: &Agreed) {
        let Some(post) = self.posted.as_mut().map(|posted| &mut *posted.post) else { return };
        let (input, output, reduction) = (take(&mut post.input), take(&mut post.output), agreed.sizes.reduction);
        if let Some(schedule) = post.schedule.clone() {
            self.run_schedule(scene, Run { exact: false, input, output, ..run_of(scene, agreed, 0, schedule) });
        } else if agreed.path.algorithm != Algorithm::Accelerator {
            let (input, output) = match reduction.filter(|reduction| !reduction.is_plain()) {
                None => (input, output),
                Some(reduction) => {
                    let carried_output = output.len() / reduction.output_size() * reduction.carried_size();
                    let carried =
                        (lifted(&reduction, scene.rank, &input), Buffer::zeroed(carried_output, output.is_absent()));
                    (post.input, post.output) = (input, output);
                    carried
                }
            };
            self.run_schedule(scene, Run { input, output, ..generated(scene, agreed, None) });
        } else if agreed.path.transfer == Transfer::Inline {
            let part = reduction.map(|reduction| Part { reduction, gives: Gives::Input, keeps_carried: false });
            self.run_stream(scene, Task { part, source: input, sink: output, ..self.task(scene, agreed) });
        } else {
            self.exchange_references(scene, agreed, input, output);
        }
    }

    /// Takes in a stream or a transfer that has ended, and says whether there was one.
    pub(super) fn reap(&mut self, scene: &mut Scene<'_>) -> bool {
        let Some(agreed) = self.agreed.filter(|_| self.work.is_done()) else { return false };
        match take(&mut self.work) {
            Work::Stream(stream) => {
                let Stream { task: Task { source, sink, .. }, responders, flags, call_handler, .. } = *stream;
                let summary = Summary { responders, flags, call_handler };
                match self.reference.as_deref() {
                    Some(reference) if !reference.moved => self.move_blocks(scene, &agreed, &sink),
                    Some(_) => {
                        self.withdraw(scene);
                        self.finish_whole(scene, &agreed, summary);
                    }
                    None if self.is_in_phase() => self.finish_phase(scene, &agreed, source, sink, summary),
                    None => {
                        self.give_back(Some(source), Some(sink));
                        self.finish_whole(scene, &agreed, summary);
                    }
                }
            }
            Work::Remote(remote) => {
                self.give_back_unexposed(remote.buffer);
                self.run_stream(
                    scene,
                    Task { phase: 1, pattern: Kind::Barrier, block: 0, ..self.task(scene, &agreed) },
                );
            }
            Work::Idle | Work::Schedule => {}
        }
        true
    }

    /// Takes in a schedule that has run.
    pub fn finish_schedule(&mut self, scene: &mut Scene<'_>, run: Run, mut flags: Flags) {
        let Some(agreed) = self.agreed.filter(|_| matches!(self.work, Work::Schedule)) else { return };
        self.work = Work::Idle;
        let call_handler = self.posted.as_ref().is_some_and(|posted| posted.post.ch);
        let summary = |flags| Summary { responders: scene.plan.size(), flags, call_handler };
        if self.is_in_phase() {
            let summary = summary(flags);
            return self.finish_phase(scene, &agreed, Buffer::default(), run.output, summary);
        }
        match (run.reduction.filter(|reduction| run.exact && !reduction.is_plain()), &mut self.posted) {
            (Some(reduction), Some(posted)) => flags |= finish(&reduction, &run.output, 0, &mut posted.post.output),
            _ => self.give_back(Some(run.input), Some(run.output)),
        }
        let summary = summary(flags);
        self.finish_whole(scene, &agreed, summary);
    }

    /// Stops all work, and returns the program's buffers to its post.
    pub(super) fn cancel(&mut self, scene: &mut Scene<'_>) {
        let lent = !self.is_in_phase() && self.reference.is_none();
        // Called whatever the work, since messages for it may have come ahead.
        let run = scene.shared.offload.cancel(scene.context(), scene.collective);
        match (take(&mut self.work), run) {
            (Work::Stream(stream), _) if lent => self.give_back(Some(stream.task.source), Some(stream.task.sink)),
            // A phase borrows only the input, and only from a member that is new to the collective.
            (Work::Stream(stream), _) if stream.task.part.is_some_and(|part| matches!(part.gives, Gives::Input)) => {
                self.give_back(Some(stream.task.source), None);
            }
            (Work::Remote(remote), _) => self.give_back_unexposed(remote.buffer),
            (_, Some(run)) if lent && (!run.exact || run.reduction.is_none_or(|reduction| reduction.is_plain())) => {
                self.give_back(Some(run.input), Some(run.output));
            }
            _ => {}
        }
        self.withdraw(scene);
    }

    /// The task of the whole collective, without its buffers.
    pub(super) fn task(&self, scene: &Scene<'_>, agreed: &Agreed) -> Task {
        let params = agreed.params;
        Task {
            params,
            collective: scene.collective,
            phase: 0,
            last: true,
            ch: self.posted.as_ref().is_some_and(|posted| posted.post.ch),
            pattern: params.kind,
            block: params.count as usize * if params.reduces() { 1 } else { params.data_type.size() },
            part: None,
            source: Buffer::default(),
            sink: Buffer::default(),
        }
    }

    pub(super) fn run_stream(&mut self, scene: &Scene<'_>, task: Task) {
        let mut stream = Box::new(Stream::new(scene.plan, scene.rank, task));
        for (head, payload) in take(&mut self.early).values().filter(|(head, _)| head.phase == 0) {
            stream.request(head, payload);
        }
        self.work = Work::Stream(stream);
    }

    pub(super) fn run_schedule(&mut self, scene: &mut Scene<'_>, run: Run) {
        self.work = Work::Schedule;
        scene.shared.offload.start(scene.now, run);
    }

    fn finish_whole(&mut self, scene: &mut Scene<'_>, agreed: &Agreed, summary: Summary) {
        let everyone = || RankSet::all(scene.plan.size());
        let contributors = (agreed.params.skew != Skew::Wait).then(everyone);
        if let Some(posted) = self.posted.as_ref().filter(|_| agreed.params.skew == Skew::TwoPhase) {
            self.report_partial(scene, RankSet::all(scene.plan.size()), posted.post.output.clone());
        }
        self.succeed(scene, summary.outcome(contributors));
        self.finished = true;
    }

    pub(super) fn give_back(&mut self, input: Option<Buffer>, output: Option<Buffer>) {
        let Some(post) = self.posted.as_mut().map(|posted| &mut *posted.post) else { return };
        input.into_iter().for_each(|input| post.input = input);
        output.into_iter().for_each(|output| post.output = output);
    }
}

impl Summary {
    pub fn outcome(self, contributors: Option<RankSet>) -> Outcome {
        let Self { responders, flags: Flags { overflow, invalid }, call_handler } = self;
        Outcome { responders, contributors, overflow, invalid, call_handler }
    }
}

/// The run of this rank's schedule, without its buffers.
pub(super) fn generated(scene: &Scene<'_>, agreed: &Agreed, phase: Option<&Phase>) -> Run {
    let (params, algorithm) = (&agreed.params, agreed.path.algorithm);
    let element_size = carried_size(params, agreed.sizes.reduction);
    let schedule = algorithms::generate(&Job {
        topology: &scene.shared.topology,
        plan: scene.plan,
        params,
        algorithm,
        element_size,
        rank: scene.rank,
        phase,
    });
    run_of(scene, agreed, phase.map_or(0, |phase| phase.index), Arc::new(schedule))
}

fn run_of(scene: &Scene<'_>, agreed: &Agreed, phase: u16, schedule: Arc<Schedule>) -> Run {
    Run {
        context: scene.context(),
        collective: scene.collective,
        phase,
        signature: agreed.params.signature(),
        schedule,
        exact: true,
        reduction: agreed.sizes.reduction,
        input: Buffer::default(),
        output: Buffer::default(),
        partial: Buffer::default(),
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

/// Fills `output` from the carried elements from number `first` on.
pub fn finish(reduction: &Reduction, carried: &Buffer, first: usize, output: &mut Buffer) -> Flags {
    let elements = first..first + output.len() / reduction.output_size();
    let bytes = elements.start * reduction.carried_size()..elements.end * reduction.carried_size();
    match carried.bytes().and_then(|carried| carried.get(bytes)).zip(output.bytes_mut()) {
        Some((carried, output)) => reduction.finish(carried, output),
        None => Flags::default(),
    }
}
