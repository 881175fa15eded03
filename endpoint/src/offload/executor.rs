//! The schedule executor: it starts the steps that their counters trigger, and completes them when their cost is paid.
//!
//! It knows nothing of packets. A step that needs a message becomes a [`Request`].

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use genz_fabric::time::earliest;
use genz_fabric::{Span, Time};
use genz_schedule::{Action, Step};

use super::costs::{Costs, Execute, Processors};
use super::loggp::{Arbiter, LogGp, Needs, Offer, Work};
use super::match_list::Pattern;
use super::run::{Event, Run, RunState, Runs, StepEvent, StepRef};

#[derive(Debug, Default)]
pub struct Executor {
    pub runs: Runs,
    pub costs: Costs,
    pub host: Processors,
    pub engine: Processors,
    /// How much of the host's time was the program's own.
    pub computed: Span,
    /// Events that wait for their time, each with when it was set. The serial number breaks ties.
    timed: BinaryHeap<Reverse<(Time, u64, StepEvent, Time)>>,
    serial: u64,
    /// Only a LogGOPS machine uses it.
    arbiter: Arbiter,
    /// When the arbiter next has work that can begin.
    arbitrate_at: Option<Time>,
    /// When the work began whose end has caused the events that are ready.
    cause: Option<Time>,
}

/// What the executor needs done before it goes on.
pub enum Request {
    Send(StepRef),
    Receive(StepRef, Pattern),
    /// Show the matcher a message, which will have been paid for by then.
    Admit(Offer, Time),
    /// All the required steps of this run have completed.
    Finish(usize),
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
        self.runs.ready.retain(|event| event.step().run != run);
        self.timed.retain(|Reverse((_, _, event, _))| event.step().run != run);
        self.arbiter.retain(|work| !matches!(work, Work::Send(step) | Work::Calc(step) if step.run == run));
    }

    /// Holds a message that has come to a LogGOPS machine, until its latency has passed and it has a processor.
    pub fn hold(&mut self, now: Time, offer: Offer, [cpu, nic]: [u8; 2]) {
        let needs = Needs { is_on_host: self.costs.execute == Execute::Host, cpu, interface: Some((true, nic)) };
        let sent = Time::ZERO + ((now - Time::ZERO) - self.costs.overhead);
        self.arbiter.push(needs, [sent, now + self.costs.loggp.unwrap_or_default().latency], Work::Arrival(offer));
    }

    /// Forgets the messages that it holds for a context.
    pub fn leave(&mut self, context: u32) {
        self.arbiter.retain(|work| !matches!(work, Work::Arrival(offer) if offer.context == context));
    }

    pub fn is_idle(&self) -> bool {
        self.runs.active.is_empty() && self.arbiter.work().next().is_none()
    }

    /// Whether a step of a run has the host's processor, or waits for it.
    pub fn is_computing(&self, run: usize) -> bool {
        let is_ours = |event| matches!(event, StepEvent::Transmit(step) | StepEvent::Complete(step) if step.run == run && self.is_on_host(step));
        self.timed.iter().any(|&Reverse((_, _, event, _))| is_ours(event))
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        earliest(self.timed.peek().map(|&Reverse((at, ..))| at), self.arbitrate_at)
    }

    /// Makes the earliest timed event ready if it is due, and gives its time.
    pub fn expire(&mut self, now: Time) -> Option<Time> {
        let at = self.deadline().filter(|&at| at <= now)?;
        if self.timed.peek().is_some_and(|first| first.0.0 == at)
            && let Some(Reverse((_, _, event, set_at))) = self.timed.pop()
        {
            self.runs.ready.push_back(event);
            self.cause = Some(set_at);
        }
        Some(at)
    }

    /// Acts on the events that are ready, until one needs something that is not the executor's to do.
    #[inline]
    pub fn poll_request(&mut self, now: Time) -> Option<Request> {
        loop {
            let request = match (self.runs.ready.pop_front(), self.costs.loggp) {
                (Some(event), _) => self.handle(now, event),
                (None, None) => return None,
                (None, Some(machine)) => {
                    let (needs, work) = self.arbitrate(now)?;
                    self.begin(now, machine, needs, work)
                }
            };
            if request.is_some() {
                return request;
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
            StepEvent::Deliver(step, Some(paid)) => self.schedule(now, paid, StepEvent::Complete(step)),
            StepEvent::Deliver(step, None) => {
                let cost = self.costs.matching + self.costs.overhead;
                let start = self.book_processor(now, step, cost);
                self.schedule(now, start + cost, StepEvent::Complete(step));
            }
            StepEvent::Complete(StepRef { run, index }) => {
                active[run].graph.complete(index, |next| trigger(run, next));
                return active[run].graph.is_finished().then_some(Request::Finish(run));
            }
        }
        None
    }

    fn trigger(&mut self, now: Time, step: StepRef) -> Option<Request> {
        let &Step { action, .. } = self.runs.step(step);
        let (state, ready) = (&mut self.runs.active[step.run], &mut self.runs.ready);
        let mut receive = |multicast, from, tag| {
            ready.push_back(StepEvent::Start(step));
            Some(Request::Receive(step, Pattern { scope: state.scope(), multicast, from, tag }))
        };
        match action {
            Action::Recv { from, tag, .. } => return receive(false, from, tag),
            Action::RecvMulticast { from, tag, .. } => return receive(true, Some(from), Some(tag)),
            Action::Send { .. } if self.costs.loggp.is_some() => self.queue(now, step, Work::Send(step)),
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
            Action::AllReduce { group, into } => {
                let (Run { collective, reduction, .. }, data) = (&state.run, state.read(into));
                let share =
                    |reduction| Event::Share { collective: *collective, step: step.index, group, data, reduction };
                self.runs.events.extend(reduction.map(share));
                ready.push_back(StepEvent::Start(step));
            }
            Action::Calc(Span::ZERO) => ready.extend([StepEvent::Start(step), StepEvent::Complete(step)]),
            Action::Calc(_) if self.costs.loggp.is_some() => self.queue(now, step, Work::Calc(step)),
            Action::Calc(span) => self.occupy(now, step, span, StepEvent::Complete(step)),
        }
        None
    }

    fn queue(&mut self, now: Time, step: StepRef, work: Work) {
        let &Step { cpu, nic, .. } = self.runs.step(step);
        let interface = matches!(work, Work::Send(_)).then_some((false, nic));
        let needs = Needs { is_on_host: self.is_on_host(step), cpu, interface };
        self.arbiter.push(needs, [self.cause.unwrap_or(now), now], work);
    }

    /// Chooses work to begin, once all that ends at this instant has said what follows it.
    fn arbitrate(&mut self, now: Time) -> Option<(Needs, Work)> {
        (self.cause, self.arbitrate_at) = (None, None);
        if self.deadline().is_some_and(|at| at <= now) {
            return None;
        }
        let free_at = |needs: Needs| if needs.is_on_host { &self.host } else { &self.engine }.free_at(needs.cpu);
        self.arbiter.pop(now, free_at).map_err(|later| self.arbitrate_at = later).ok()
    }

    /// Begins work whose processor and interface are free.
    fn begin(&mut self, now: Time, machine: LogGp, needs: Needs, work: Work) -> Option<Request> {
        let (bytes, per_byte, fixed) = match work {
            Work::Calc(step) => {
                let Action::Calc(span) = self.runs.step(step).action else { unreachable!("it was queued as one") };
                self.occupy(now, step, span, StepEvent::Complete(step));
                return None;
            }
            Work::Send(step) => {
                let bytes = self.runs.step(step).action.reads().map_or(0, |region| region.len);
                (bytes, machine.overhead_per_byte, self.costs.overhead)
            }
            Work::Arrival(offer) => (
                offer.length,
                machine.overhead_per_byte.max(machine.gap_per_byte),
                self.costs.overhead + self.costs.matching,
            ),
        };
        let cost = fixed + LogGp::bytes_time(bytes, per_byte);
        if needs.is_on_host { &mut self.host } else { &mut self.engine }.book(needs.cpu, now, cost);
        self.arbiter.hold(needs, now + machine.gap + LogGp::bytes_time(bytes, machine.gap_per_byte));
        match work {
            Work::Arrival(offer) => return Some(Request::Admit(offer, now + cost)),
            Work::Send(step) | Work::Calc(step) => {
                self.schedule(now, now, StepEvent::Start(step));
                self.schedule(now, now + fixed, StepEvent::Transmit(step));
                if bytes <= machine.eager_limit {
                    self.schedule(now, now + cost, StepEvent::Complete(step));
                }
            }
        }
        None
    }

    /// Starts a step when its processor is free, and goes on to `then` once `cost` is paid.
    fn occupy(&mut self, now: Time, step: StepRef, cost: Span, then: StepEvent) {
        let start = self.book_processor(now, step, cost);
        self.schedule(now, start, StepEvent::Start(step));
        self.schedule(now, start + cost, then);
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
            self.timed.push(Reverse((at, self.serial, event, now)));
        }
    }
}
