//! Runs: schedules in progress, with the buffers that the executor, the matcher and the transport all work on.

use std::collections::VecDeque;
use std::sync::Arc;

use genz_fabric::cache::prefetch;
use genz_fabric::{Span, Time};
use genz_reduce::{Flags, Reduction};
use genz_schedule::{Action, Area, Region, Schedule, Step, StepId};
use slab::Slab;

use super::graph::Graph;
use super::packet::Scope;
use crate::Buffer;

/// One phase of one collective, with the buffers that it owns until it finishes.
///
/// Several may be posted ahead. Each takes only the messages of its own collective and phase.
#[derive(Debug, Default)]
pub struct Run {
    pub context: u32,
    pub collective: u64,
    pub phase: u16,
    /// Which leg of its schedule it is, and what the earlier ones have raised.
    pub leg: u32,
    pub flags: Flags,
    /// A digest of what the members must agree on.
    pub signature: u32,
    pub schedule: Arc<Schedule>,
    /// Whether a message must be as long as its receive. One that is not is then a mismatch, and otherwise cut to fit.
    pub exact: bool,
    pub reduction: Option<Reduction>,
    pub input: Buffer,
    pub output: Buffer,
    pub partial: Buffer,
}

/// What the engine reports.
#[derive(Debug)]
pub enum Event {
    /// A run is over. `flags` includes those of every message it took. It has `failed` if a step did not fit its
    /// buffers or its group.
    Finished { run: Run, flags: Flags, failed: bool },
    /// `rank` sent a message of this run with another signature, or of the wrong length. The run goes on waiting.
    Mismatch { context: u32, collective: u64, rank: u32, signature: u32 },
    /// A step of a collective's run wants a subgroup to sum `data`.
    Share { collective: u64, step: StepId, group: u32, data: Buffer, reduction: Reduction },
    /// A peer has long left its polls unanswered. No collective need be open, so nothing else may be watching it.
    Silence { context: u32, rank: u32, lasted: Span },
    /// The last packet of a program's message has left.
    Sent { context: u32, token: u64, buffer: Buffer },
    /// A program's message has come. It was cut to fit if `len` exceeds the buffer's.
    Received { context: u32, token: u64, from: u32, tag: u32, len: usize, buffer: Buffer },
}

/// The runs in progress, and what has happened to them.
#[derive(Debug, Default)]
pub struct Runs {
    pub active: Slab<RunState>,
    /// For the executor, which takes them all before the engine returns to its caller.
    pub ready: VecDeque<StepEvent>,
    /// For the engine's caller.
    pub events: VecDeque<Event>,
}

/// A run in progress.
#[derive(Debug)]
pub struct RunState {
    pub run: Run,
    pub flags: Flags,
    /// The sender, tag and length of the last message taken.
    pub received: (u32, u32, usize),
    origin: Origin,
    scratch: Buffer,
    pub graph: Graph,
}

/// Who is told when a run finishes: a collective, or a program with this token.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    Collective,
    Send(u64),
    Receive(u64),
}

/// One step of one of [`Runs::active`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepRef {
    pub run: usize,
    pub index: StepId,
}

/// What happens next to a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StepEvent {
    /// Its counter has reached the threshold.
    Trigger(StepRef),
    /// Its processor has turned to it.
    Start(StepRef),
    /// The overhead of a send is paid.
    Transmit(StepRef),
    /// The message of a receive is whole. A LogGOPS machine has been paying for it since it came, until then.
    Deliver(StepRef, Option<Time>),
    Complete(StepRef),
}

impl Run {
    /// A run of one step, without buffers.
    pub(super) fn single(context: u32, action: Action) -> Self {
        let schedule = Arc::new(Schedule { steps: vec![Step::new(action)], ..Schedule::default() });
        Self { context, schedule, ..Self::default() }
    }
}

impl StepEvent {
    pub fn step(self) -> StepRef {
        let (Self::Trigger(step)
        | Self::Start(step)
        | Self::Transmit(step)
        | Self::Deliver(step, _)
        | Self::Complete(step)) = self;
        step
    }
}

impl Runs {
    #[inline]
    pub fn step(&self, step: StepRef) -> &Step {
        &self.active[step.run].run.schedule.steps[step.index as usize]
    }

    /// Starts to fetch a step that is about to complete, and the next ones. Among hundreds of simulated ranks they have left
    /// the caches, and one miss would otherwise follow another.
    pub fn prefetch(&self, step: StepRef) {
        prefetch(self.step(step), 0);
        prefetch(self.step(step), 2 * size_of::<Step>());
        self.active[step.run].graph.prefetch(step.index);
    }
}

impl RunState {
    pub fn new(run: Run, origin: Origin) -> Self {
        // A run whose buffers only have lengths gets such a scratch buffer too, and so does one with no data at all.
        let buffers = [&run.input, &run.output, &run.partial];
        let is_absent =
            buffers.into_iter().any(Buffer::is_absent) || !run.exact && buffers.into_iter().all(Buffer::is_empty);
        let (scratch, graph) = (Buffer::zeroed(run.schedule.scratch_bytes, is_absent), Graph::new(&run.schedule));
        Self { flags: run.flags, run, received: (0, 0, 0), origin, scratch, graph }
    }

    pub fn scope(&self) -> Scope {
        match self.origin {
            Origin::Collective => Scope::Run { collective: self.run.collective, phase: self.run.phase },
            Origin::Send(_) | Origin::Receive(_) => Scope::Program,
        }
    }

    #[inline]
    pub fn buffer(&self, area: Area) -> &Buffer {
        match area {
            Area::Input => &self.run.input,
            Area::Output => &self.run.output,
            Area::Scratch => &self.scratch,
            Area::Partial => &self.run.partial,
        }
    }

    /// Puts bytes of a message at `offset` in its receive's region, as far as they fit.
    #[inline]
    pub fn write(&mut self, into: Region, offset: usize, bytes: &[u8]) {
        let len = bytes.len().min(into.len.saturating_sub(offset));
        let buffer = if into.buffer == Area::Output { &mut self.run.output } else { &mut self.scratch };
        if len > 0 {
            buffer.write(into.offset + offset, &bytes[..len]);
        }
    }

    /// A copy of a region.
    pub fn read(&self, region: Region) -> Buffer {
        let bytes = self.buffer(region.buffer).bytes().and_then(|bytes| bytes.get(region.range()));
        bytes.map_or(Buffer::Absent(region.len), |bytes| bytes.to_vec().into())
    }

    /// Both regions of a copy or a combination; `None` in a run that carries no data.
    pub fn operands(&mut self, into: Region, from: Region) -> Option<(&mut [u8], &[u8])> {
        let Run { input, output, partial, .. } = &mut self.run;
        let (target, other) =
            if into.buffer == Area::Output { (output, &self.scratch) } else { (&mut self.scratch, &*output) };
        let source = match from.buffer {
            area if area == into.buffer => {
                let [into, from] = target.bytes_mut()?.get_disjoint_mut([into.range(), from.range()]).ok()?;
                return Some((into, from));
            }
            Area::Input => &*input,
            Area::Partial => &*partial,
            Area::Output | Area::Scratch => other,
        };
        target.bytes_mut()?.get_mut(into.range()).zip(source.bytes()?.get(from.range()))
    }

    /// Whether every step fits the buffers, and a group of `size`.
    pub fn is_runnable(&self, size: u32) -> bool {
        let fits = |region: Region| region.len == 0 || region.end() <= self.buffer(region.buffer).len();
        self.run.schedule.steps.iter().all(|&Step { action, .. }| {
            let reduces =
                self.run.reduction.is_some() || !matches!(action, Action::Combine { .. } | Action::AllReduce { .. });
            let is_member = action.peer().is_none_or(|rank| rank < size);
            reduces && is_member && action.reads().is_none_or(fits) && action.writes().is_none_or(fits)
        })
    }

    pub fn into_event(self, failed: bool) -> Event {
        let (context, (from, tag, len)) = (self.run.context, self.received);
        match self.origin {
            Origin::Collective => Event::Finished { run: self.run, flags: self.flags, failed },
            Origin::Send(token) => Event::Sent { context, token, buffer: self.run.input },
            Origin::Receive(token) => Event::Received { context, token, from, tag, len, buffer: self.run.output },
        }
    }
}
