//! The schedule executor: it starts the steps that their counters trigger, and completes them when their cost is paid.
//!
//! It knows nothing of packets. A step that needs a message becomes a [`Request`].

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use genz_fabric::{Span, Time};
use genz_schedule::{Action, Step};

use super::costs::{Costs, Execute, Processors};
use super::match_list::Pattern;
use super::run::{RunState, Runs, StepEvent, StepRef};

#[derive(Debug, Default)]
pub struct Executor {
    pub runs: Runs,
    pub costs: Costs,
    pub host: Processors,
    engine: Processors,
    interfaces: Vec<LogGpInterface>,
    /// Events that wait for their time. The serial number breaks ties.
    timed: BinaryHeap<Reverse<(Time, u64, StepEvent)>>,
    serial: u64,
}

/// What the executor needs done before it goes on.
pub enum Request {
    Send(StepRef),
    Receive(StepRef, Pattern),
    /// All the required steps of this run have completed.
    Finish(usize),
}

/// The sends that wait for an interface's gap to pass.
#[derive(Debug, Default)]
struct LogGpInterface {
    free_at: Time,
    waiting: VecDeque<StepRef>,
}

impl Executor {
    pub fn new(costs: Costs) -> Self {
        Self { costs, ..Self::default() }
    }

    /// Takes a run, and triggers the steps that wait for nothing.
    pub fn insert(&mut self, state: RunState) -> usize {
        debug_assert!(self.runs.ready.is_empty(), "a run starts amid another's events");
        let run = self.runs.active.vacant_key();
        self.runs.ready.extend(state.graph.sources().map(|index| StepEvent::Trigger(StepRef { run, index })));
        self.runs.active.insert(state)
    }

    /// Forgets the steps of a run that have yet to complete.
    pub fn withdraw(&mut self, run: usize) {
        use StepEvent::{Complete, Deliver, Reopen, Start, Transmit, Trigger};
        let stays = |event: &StepEvent| match event {
            Trigger(step) | Start(step) | Transmit(step) | Deliver(step) | Complete(step) => step.run != run,
            Reopen(_) => true,
        };
        self.runs.ready.retain(stays);
        self.timed.retain(|Reverse((.., event))| stays(event));
        self.interfaces.iter_mut().for_each(|interface| interface.waiting.retain(|step| step.run != run));
    }

    /// Whether a step of a run has the host's processor, or waits for it.
    pub fn is_computing(&self, run: usize) -> bool {
        let is_ours = |event| matches!(event, StepEvent::Transmit(step) | StepEvent::Complete(step) if step.run == run && self.is_on_host(step));
        self.timed.iter().any(|&Reverse((.., event))| is_ours(event))
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.timed.peek().map(|&Reverse((at, ..))| at)
    }

    /// Makes the earliest timed event ready if it is due, and gives its time.
    pub fn expire(&mut self, now: Time) -> Option<Time> {
        let at = self.deadline().filter(|&at| at <= now)?;
        self.runs.ready.extend(self.timed.pop().map(|Reverse((.., event))| event));
        Some(at)
    }

    /// Acts on the events that are ready, until one needs something that is not the executor's to do.
    #[inline]
    pub fn poll_request(&mut self, now: Time) -> Option<Request> {
        loop {
            let event = self.runs.ready.pop_front()?;
            if let Some(request) = self.handle(now, event) {
                return Some(request);
            }
        }
    }

    fn handle(&mut self, now: Time, event: StepEvent) -> Option<Request> {
        let Runs { active, ready, .. } = &mut self.runs;
        let mut trigger = |run, index| ready.push_back(StepEvent::Trigger(StepRef { run, index }));
        match event {
            StepEvent::Trigger(step) => return self.trigger(now, step),
            StepEvent::Start(StepRef { run, index }) => active[run].graph.start(index, |next| trigger(run, next)),
            StepEvent::Transmit(step) => return Some(Request::Send(step)),
            StepEvent::Deliver(step) => {
                let cost = self.costs.matching + self.costs.overhead;
                let start = self.book_processor(now, step, cost);
                self.schedule(now, start + cost, StepEvent::Complete(step));
            }
            StepEvent::Complete(StepRef { run, index }) => {
                active[run].graph.complete(index, |next| trigger(run, next));
                return active[run].graph.is_finished().then_some(Request::Finish(run));
            }
            StepEvent::Reopen(nic) => self.admit_sends(now, nic),
        }
        None
    }

    fn trigger(&mut self, now: Time, step: StepRef) -> Option<Request> {
        let &Step { action, nic, .. } = self.runs.step(step);
        let (state, ready) = (&mut self.runs.active[step.run], &mut self.runs.ready);
        let mut receive = |multicast, from, tag| {
            ready.push_back(StepEvent::Start(step));
            Some(Request::Receive(step, Pattern { scope: state.scope(), multicast, from, tag }))
        };
        match action {
            Action::Recv { from, tag, .. } => return receive(false, from, tag),
            Action::RecvMulticast { from, tag, .. } => return receive(true, Some(from), Some(tag)),
            Action::Send { .. } | Action::Multicast { .. } if self.costs.gaps.is_some() => {
                self.interfaces.resize_with(self.interfaces.len().max(usize::from(nic) + 1), LogGpInterface::default);
                let interface = &mut self.interfaces[usize::from(nic)];
                interface.waiting.push_back(step);
                if interface.waiting.len() == 1 {
                    self.admit_sends(now, nic);
                }
            }
            Action::Send { .. } | Action::Multicast { .. } => {
                self.occupy(now, step, self.costs.overhead, StepEvent::Transmit(step));
            }
            Action::Combine { into, from } => {
                if let Some((reduction, (into, from))) = state.run.reduction.zip(state.operands(into, from)) {
                    let flags = reduction.combine(into, from);
                    state.flags |= flags;
                }
                self.occupy(now, step, self.costs.reduce_time(from.len), StepEvent::Complete(step));
            }
            Action::Copy { into, from } => {
                if let Some((into, from)) = state.operands(into, from) {
                    into.copy_from_slice(from);
                }
                ready.extend([StepEvent::Start(step), StepEvent::Complete(step)]);
            }
            Action::Calc(Span::ZERO) => ready.extend([StepEvent::Start(step), StepEvent::Complete(step)]),
            Action::Calc(span) => _ = self.occupy(now, step, span, StepEvent::Complete(step)),
        }
        None
    }

    /// Begins the sends that a LogGP interface can take by now.
    fn admit_sends(&mut self, now: Time, nic: u8) {
        let index = usize::from(nic);
        while let Some(&step) = self.interfaces[index].waiting.front() {
            if self.interfaces[index].free_at > now {
                return self.schedule(now, self.interfaces[index].free_at, StepEvent::Reopen(nic));
            }
            self.interfaces[index].waiting.pop_front();
            let start = self.occupy(now, step, self.costs.overhead, StepEvent::Transmit(step));
            let bytes = self.runs.step(step).action.reads().map_or(0, |region| region.len);
            self.interfaces[index].free_at = start + self.costs.gaps.unwrap_or_default().after(bytes);
        }
    }

    /// Starts a step when its processor is free, and goes on to `then` once `cost` is paid. Gives the start.
    fn occupy(&mut self, now: Time, step: StepRef, cost: Span, then: StepEvent) -> Time {
        let start = self.book_processor(now, step, cost);
        self.schedule(now, start, StepEvent::Start(step));
        self.schedule(now, start + cost, then);
        start
    }

    fn book_processor(&mut self, now: Time, step: StepRef, cost: Span) -> Time {
        if self.is_on_host(step) { &mut self.host } else { &mut self.engine }.book(self.runs.step(step).cpu, now, cost)
    }

    fn is_on_host(&self, step: StepRef) -> bool {
        self.costs.execute == Execute::Host || matches!(self.runs.step(step).action, Action::Calc(_))
    }

    fn schedule(&mut self, now: Time, at: Time, event: StepEvent) {
        if at <= now {
            self.runs.ready.push_back(event);
        } else {
            self.serial += 1;
            self.timed.push(Reverse((at, self.serial, event)));
        }
    }
}
