//! Runs: starting the steps that their counters trigger, and completing them when their cost is paid.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;

use genz_fabric::{Span, Time};
use genz_reduce::Flags;
use genz_schedule::{Action, Area, Region, Schedule, Step, StepId};

use super::graph::Graph;
use super::matching::Pattern;
use super::packet::Scope;
use super::{Event, Execute, Offload, Run};
use crate::Buffer;

/// A run in progress.
#[derive(Debug)]
pub struct Active {
    pub run: Run,
    pub flags: Flags,
    /// The sender, tag and length of the last message taken.
    pub received: (u32, u32, usize),
    purpose: Purpose,
    scratch: Buffer,
    graph: Graph,
}

/// Who is told when a run finishes.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Collective,
    Send { token: u64 },
    Receive { token: u64 },
}

/// One step of one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Task {
    pub run: usize,
    pub step: StepId,
}

/// What happens next to a task, or to an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Work {
    /// Its counter has reached the threshold.
    Trigger(Task),
    /// Its processor has turned to it.
    Start(Task),
    /// The overhead of a send is paid.
    Transmit(Task),
    /// The message of a receive is whole.
    Deliver(Task),
    Complete(Task),
    /// The gap after a LogGP interface's last message is over.
    Reopen(u8),
}

/// A LogGP interface, and the sends that wait for its gap to pass.
#[derive(Debug, Default)]
pub struct Interface {
    free_at: Time,
    waiting: VecDeque<Task>,
}

impl Run {
    /// A run of one step, without buffers.
    pub(super) fn single(context: u32, action: Action) -> Self {
        let schedule = Arc::new(Schedule { steps: vec![Step::new(action)], scratch_bytes: 0 });
        let [input, output, partial] = std::array::from_fn(|_| Buffer::default());
        Self {
            context,
            collective: 0,
            phase: 0,
            signature: 0,
            schedule,
            exact: false,
            reduction: None,
            input,
            output,
            partial,
        }
    }
}

impl Work {
    fn run(self) -> Option<usize> {
        match self {
            Self::Trigger(task) | Self::Start(task) | Self::Transmit(task) => Some(task.run),
            Self::Deliver(task) | Self::Complete(task) => Some(task.run),
            Self::Reopen(_) => None,
        }
    }
}

impl Active {
    pub fn scope(&self) -> Scope {
        match self.purpose {
            Purpose::Collective => Scope::Run { collective: self.run.collective, phase: self.run.phase },
            Purpose::Send { .. } | Purpose::Receive { .. } => Scope::Program,
        }
    }

    pub fn step(&self, step: StepId) -> &Step {
        &self.run.schedule.steps[step as usize]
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

    /// Both regions of a copy or a combination; `None` in a run that carries no data.
    fn operands(&mut self, into: Region, from: Region) -> Option<(&mut [u8], &[u8])> {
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

    fn is_runnable(&self, ranks: usize) -> bool {
        let fits = |region: Region| region.len == 0 || region.end() <= self.buffer(region.buffer).len();
        self.run.schedule.steps.iter().all(|&Step { action, .. }| {
            let reduces = self.run.reduction.is_some() || !matches!(action, Action::Combine { .. });
            let is_member = action.peer().is_none_or(|rank| (rank as usize) < ranks);
            reduces && is_member && action.reads().is_none_or(fits) && action.writes().is_none_or(fits)
        })
    }

    fn into_event(self, failed: bool) -> Event {
        let (context, (from, tag, len)) = (self.run.context, self.received);
        match self.purpose {
            Purpose::Collective => Event::Finished { run: self.run, flags: self.flags, failed },
            Purpose::Send { token } => Event::Sent { context, token, buffer: self.run.input },
            Purpose::Receive { token } => Event::Received { context, token, from, tag, len, buffer: self.run.output },
        }
    }
}

impl Offload {
    pub(super) fn launch(&mut self, now: Time, run: Run, purpose: Purpose) {
        let slot = self.runs.vacant_key();
        let graph = Graph::new(&run.schedule, |step| self.agenda.push_back(Work::Trigger(Task { run: slot, step })));
        let scratch = scratch_for(&run);
        let active = Active { run, flags: Flags::default(), received: (0, 0, 0), purpose, scratch, graph };
        let (context, scope) = (active.run.context, active.scope());
        let Some(state) = self.context(context).filter(|state| active.is_runnable(state.plan.members.len())) else {
            self.agenda.clear();
            return self.events.push_back(active.into_event(true));
        };
        if scope != Scope::Program {
            state.running.insert(scope, slot);
        }
        self.runs.insert(active);
        self.check_signatures(slot);
        self.finish_if_done(slot);
        self.do_work(now);
    }

    /// Takes a run out, with every reference to it.
    pub(super) fn remove_run(&mut self, slot: usize) -> Active {
        let active = self.runs.remove(slot);
        let scope = active.scope();
        let context = self.context(active.run.context).expect("a context outlives its runs");
        context.running.remove(&scope);
        if active.graph.has_leftovers() {
            context.matcher.withdraw(scope, |task| task.run == slot);
            context.arriving.retain(|_, arriving| arriving.task.run != slot);
            self.agenda.retain(|work| work.run() != Some(slot));
            self.booked.retain(|Reverse((.., work))| work.run() != Some(slot));
            self.interfaces.iter_mut().for_each(|interface| interface.waiting.retain(|task| task.run != slot));
            self.withdraw_incoming(slot);
            self.withdraw_outgoing(slot);
        }
        active
    }

    pub(super) fn do_booked_work(&mut self, now: Time) {
        while let Some(&Reverse((at, _, work))) = self.booked.peek().filter(|&&Reverse((at, ..))| at <= now) {
            self.booked.pop();
            self.agenda.push_back(work);
            // On a real clock the timer is late, and costs that follow one another should not each add that delay.
            self.do_work(at);
        }
    }

    pub(super) fn do_work(&mut self, now: Time) {
        while let Some(work) = self.agenda.pop_front() {
            match work {
                Work::Trigger(task) => self.trigger(now, task),
                Work::Start(task) => self.runs[task.run].graph.start(task.step, triggers(&mut self.agenda, task)),
                Work::Transmit(task) => self.transmit(task),
                Work::Deliver(task) => {
                    let cost = self.costs.matching + self.costs.overhead;
                    let start = self.book_processor(now, task, cost);
                    self.book(now, start + cost, Work::Complete(task));
                }
                Work::Complete(task) => {
                    self.runs[task.run].graph.complete(task.step, triggers(&mut self.agenda, task));
                    self.finish_if_done(task.run);
                }
                Work::Reopen(nic) => self.admit_sends(now, nic),
            }
        }
    }

    fn trigger(&mut self, now: Time, task: Task) {
        let active = &mut self.runs[task.run];
        let (scope, &Step { action, nic, .. }) = (active.scope(), active.step(task.step));
        match action {
            Action::Send { .. } | Action::Multicast { .. } if self.costs.gaps.is_some() => {
                self.interfaces.resize_with(self.interfaces.len().max(usize::from(nic) + 1), Interface::default);
                let interface = &mut self.interfaces[usize::from(nic)];
                interface.waiting.push_back(task);
                if interface.waiting.len() == 1 {
                    self.admit_sends(now, nic);
                }
            }
            Action::Send { .. } | Action::Multicast { .. } => {
                self.occupy(now, task, self.costs.overhead, Work::Transmit(task));
            }
            Action::Recv { from, tag, .. } => self.post(task, Pattern { scope, multicast: false, from, tag }),
            Action::RecvMulticast { from, tag, .. } => {
                self.post(task, Pattern { scope, multicast: true, from: Some(from), tag: Some(tag) });
            }
            Action::Combine { into, from } => {
                if let Some((reduction, (into, from))) = active.run.reduction.zip(active.operands(into, from)) {
                    let flags = reduction.combine(into, from);
                    active.flags |= flags;
                }
                self.occupy(now, task, self.costs.reduce_time(from.len), Work::Complete(task));
            }
            Action::Copy { into, from } => {
                if let Some((into, from)) = active.operands(into, from) {
                    into.copy_from_slice(from);
                }
                self.agenda.extend([Work::Start(task), Work::Complete(task)]);
            }
            Action::Calc(Span::ZERO) => self.agenda.extend([Work::Start(task), Work::Complete(task)]),
            Action::Calc(span) => {
                self.occupy(now, task, span, Work::Complete(task));
            }
        }
    }

    /// Begins the sends that a LogGP interface can take by now.
    fn admit_sends(&mut self, now: Time, nic: u8) {
        let index = usize::from(nic);
        while let Some(&task) = self.interfaces[index].waiting.front() {
            if self.interfaces[index].free_at > now {
                return self.book(now, self.interfaces[index].free_at, Work::Reopen(nic));
            }
            self.interfaces[index].waiting.pop_front();
            let start = self.occupy(now, task, self.costs.overhead, Work::Transmit(task));
            let bytes = self.runs[task.run].step(task.step).action.reads().map_or(0, |region| region.len);
            self.interfaces[index].free_at = start + self.costs.gaps.unwrap_or_default().after(bytes);
        }
    }

    /// Starts a task when its processor is free, and goes on to `then` once `cost` is paid. Gives the start.
    fn occupy(&mut self, now: Time, task: Task, cost: Span, then: Work) -> Time {
        let start = self.book_processor(now, task, cost);
        self.book(now, start, Work::Start(task));
        self.book(now, start + cost, then);
        start
    }

    fn book_processor(&mut self, now: Time, task: Task, cost: Span) -> Time {
        let step = self.runs[task.run].step(task.step);
        let on_host = self.costs.execute == Execute::Host || matches!(step.action, Action::Calc(_));
        if on_host { &mut self.host } else { &mut self.engine }.book(step.cpu, now, cost)
    }

    fn book(&mut self, now: Time, at: Time, work: Work) {
        if at <= now {
            self.agenda.push_back(work);
        } else {
            self.bookings += 1;
            self.booked.push(Reverse((at, self.bookings, work)));
        }
    }

    fn finish_if_done(&mut self, slot: usize) {
        if self.runs[slot].graph.is_finished() {
            let event = self.remove_run(slot).into_event(false);
            self.events.push_back(event);
        }
    }
}

/// Puts the steps that `task` triggers on the agenda.
fn triggers(agenda: &mut VecDeque<Work>, task: Task) -> impl FnMut(StepId) {
    move |step| agenda.push_back(Work::Trigger(Task { step, ..task }))
}

/// A run whose buffers only have lengths gets such a scratch buffer too.
fn scratch_for(run: &Run) -> Buffer {
    Buffer::zeroed(
        run.schedule.scratch_bytes,
        [&run.input, &run.output, &run.partial].into_iter().any(Buffer::is_absent),
    )
}
