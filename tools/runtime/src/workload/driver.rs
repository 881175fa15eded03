//! One rank running its workloads, inside its endpoint's loop.
//!
//! A rank runs its jobs stage by stage. In each it computes, enters a collective, and waits, as a program would. It
//! reuses its buffers and tells the supervisor next to nothing until the time has been taken.

use std::collections::VecDeque;
use std::sync::Arc;

use genz_endpoint::{Error, Event};
use genz_fabric::time::earliest;
use genz_fabric::{NodeId, Time};
use genz_trace::StepId;
use genz_wire::collective::CauseCode;
use serde::{Deserialize, Serialize};

use super::job_state::{Assignment, JobState, RankState, ResultId, SERIAL_BITS};
use super::log::Log;
use super::{JobSet, Nic};
use crate::node::{self, Host};
use crate::tap::{Seen, Watch};

/// What the supervisor tells a workload driver.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum WorkloadControl {
    /// Make the buffers for these jobs. Answered by [`WorkloadEvent::Finished`].
    Prepare(Vec<Assignment>),
    /// Run the untimed iterations. Answered by [`WorkloadEvent::Finished`].
    WarmUp,
    /// Run the timed ones from `at`. Aborts count from `origin`. Answered by [`WorkloadEvent::Finished`] or [`WorkloadEvent::Stalled`].
    Start { at: Time, origin: Time },
    /// Enter no more collectives. If it was running, it then says [`WorkloadEvent::Finished`].
    Stop,
    /// Free the inputs, to make room for the model's. Answered by [`WorkloadEvent::Finished`].
    Release,
    /// Hand over the rest. Answered by a [`WorkloadEvent::Log`] and [`WorkloadEvent::Finished`].
    Collect,
}

/// What a workload driver tells the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub enum WorkloadEvent {
    /// It has done what it was told.
    Finished,
    /// A collective has outlived its timeout many times over.
    Stalled,
    /// A step of a trace has failed, which ends the run for every rank.
    Failed,
    /// What it has to report so far.
    Log(Box<Log>),
}

/// The host of an endpoint that runs built-in workloads.
pub struct WorkloadDriver {
    shared: RankState,
    /// In the order of their jobs.
    states: Vec<JobState>,
    /// The jobs of the stage that is running.
    active: std::ops::Range<usize>,
    /// Rounds yet to begin.
    rounds: u64,
    mode: Mode,
    deadline: Option<Time>,
    events: VecDeque<WorkloadEvent>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Idle,
    StartingAt(Time),
    Running,
}

impl WorkloadDriver {
    /// The driver of this rank.
    pub fn new(job_set: Arc<JobSet>, rank: u32) -> Self {
        Self {
            shared: RankState { job_set, rank, origin: None, log: Log::default(), sent: 0, tap: None },
            states: Vec::new(),
            active: 0..0,
            rounds: 0,
            mode: Mode::Idle,
            deadline: None,
            events: VecDeque::new(),
        }
    }

    /// Shows `watch` its posts and completions, as those of `node`.
    pub(crate) fn tap(&mut self, node: NodeId, watch: Arc<Watch>) {
        self.shared.tap = Some((node, watch));
    }

    fn start(&mut self, at: Time, origin: Option<Time>) {
        self.shared.origin = origin;
        self.rounds = if origin.is_some() { self.shared.job_set.rounds } else { 1 };
        self.active = self.states.len()..self.states.len();
        self.mode = Mode::StartingAt(at);
    }

    /// Does all that can be done by `now`, and works out when there will be more.
    fn advance(&mut self, now: Time, endpoint: &mut dyn Nic) {
        self.deadline = None;
        match self.mode {
            Mode::Idle => return,
            Mode::StartingAt(at) if at > now => return self.deadline = Some(at),
            _ => self.mode = Mode::Running,
        }
        if self.shared.log.is_full(self.shared.job_set.ranks) {
            self.events.push_back(WorkloadEvent::Log(Box::new(std::mem::take(&mut self.shared.log))));
            // A group of one completes as it posts, and would never let the driver take the log.
            return self.deadline = Some(now);
        }
        loop {
            let mut over = true;
            for index in self.active.clone() {
                let state = &mut self.states[index];
                match state.alarms(&self.shared) {
                    Some([_, defect]) if defect <= now => return self.stop(WorkloadEvent::Stalled),
                    // Once the timeout has ended the collective, there is no telling whom it waited for.
                    Some([deadlock, _]) if deadlock <= now && self.shared.log.waits.is_empty() => {
                        self.shared.log.waits = endpoint.waits();
                    }
                    _ => {}
                }
                self.deadline = earliest(self.deadline, state.advance(now, index, &mut self.shared, endpoint));
                over &= state.is_over(now);
            }
            if !over {
                return;
            }
            if !self.next_stage() {
                return self.stop(WorkloadEvent::Finished);
            }
        }
    }

    fn stop(&mut self, event: WorkloadEvent) {
        (self.mode, self.deadline) = (Mode::Idle, None);
        self.events.push_back(event);
    }

    /// Moves to the next stage that this rank has a part in, if there is one.
    fn next_stage(&mut self) -> bool {
        let mut first = self.active.end;
        if first == self.states.len() {
            if self.rounds == 0 || self.states.iter().all(|state| state.broken) {
                return false;
            }
            (first, self.rounds) = (0, self.rounds - 1);
        }
        let jobs = &self.shared.job_set.jobs;
        let stage = jobs[self.states[first].job()].stage;
        let count = self.states[first..].iter().take_while(|state| jobs[state.job()].stage == stage).count();
        self.active = first..first + count;
        for state in self.states[self.active.clone()].iter_mut().filter(|state| !state.broken) {
            let job = &jobs[state.job()];
            state.end += if self.shared.origin.is_some() { job.workload.iterations } else { job.warmup() };
        }
        true
    }

    fn collect(&mut self) {
        let mut log = std::mem::take(&mut self.shared.log);
        for state in self.states.drain(..) {
            log.samples.extend(state.last);
            log.totals.push(state.totals);
            log.replays.extend((!state.step_times.is_empty()).then_some((state.part.job, state.step_times)));
        }
        self.active = 0..0;
        self.events.push_back(WorkloadEvent::Log(Box::new(log)));
        self.stop(WorkloadEvent::Finished);
    }

    fn is_in_trace(&self, token: u64) -> bool {
        self.states
            .get((token >> SERIAL_BITS) as usize)
            .is_some_and(|state| self.shared.job_set.jobs[state.job()].trace.is_some())
    }

    /// Takes the end of a trace's collective, send or receive.
    fn handle_step(&mut self, now: Time, token: u64, result: Result<(), Error>, endpoint: &mut dyn Nic) {
        let is_running = self.mode == Mode::Running;
        let Some((state, shared, step)) = self.state(token).filter(|_| is_running) else { return };
        let Some((replay, _)) = &mut state.replay else { return };
        state.waiting_since = now;
        if let Err(error) = result {
            state.failed_step = Some(step as StepId);
            state.end_replay(now, Err(error), shared, endpoint);
            return self.stop(WorkloadEvent::Failed);
        }
        replay.handle_end(step as StepId);
        self.advance(now, endpoint);
    }

    /// `None` for a collective that ends after a stalled rank has handed over its logs.
    fn state(&mut self, token: u64) -> Option<(&mut JobState, &mut RankState, u64)> {
        let state = self.states.get_mut((token >> SERIAL_BITS) as usize)?;
        Some((state, &mut self.shared, token % (1 << SERIAL_BITS)))
    }
}

impl<N: Nic> Host<N> for WorkloadDriver {
    type Control = WorkloadControl;
    type Event = WorkloadEvent;

    fn handle_control(&mut self, now: Time, control: WorkloadControl, endpoint: &mut N) {
        match control {
            WorkloadControl::Prepare(parts) => {
                self.states = parts.into_iter().map(|part| JobState::new(part, &self.shared)).collect();
                self.stop(WorkloadEvent::Finished);
            }
            WorkloadControl::WarmUp => self.start(now, None),
            WorkloadControl::Start { at, origin } => self.start(at, Some(origin)),
            WorkloadControl::Stop if self.mode == Mode::Idle => {}
            WorkloadControl::Stop => self.stop(WorkloadEvent::Finished),
            WorkloadControl::Release => {
                self.states.iter_mut().for_each(|state| (state.inputs, state.outputs) = Default::default());
                self.stop(WorkloadEvent::Finished);
            }
            WorkloadControl::Collect => self.collect(),
        }
        self.advance(now, endpoint);
    }

    fn handle_event(&mut self, now: Time, event: Event, endpoint: &mut N) {
        match event {
            Event::Partial { token, .. } if self.is_in_trace(token) => {}
            Event::Completed(end) if self.is_in_trace(end.token) => {
                self.handle_step(now, end.token, end.result.map(drop), endpoint)
            }
            Event::Sent { token, result, .. } => self.handle_step(now, token, result, endpoint),
            Event::Received { token, result, .. } => self.handle_step(now, token, result.map(drop), endpoint),
            Event::Partial { token, at, contributors, output, .. } => {
                let Some((state, shared, serial)) = self.state(token) else { return };
                state.partials.push((serial, at));
                let responders = contributors.len();
                let which = ResultId { serial, partial: true, contributors: Some(contributors), responders };
                state.keep(shared, which, output);
            }
            Event::Completed(completion) => {
                self.shared.show(now, Seen::Completed(&completion));
                let (group, fatal) = (completion.group, completion.result.as_ref().is_err_and(is_fatal));
                let index = (completion.token >> SERIAL_BITS) as usize;
                let Some((state, shared, serial)) = self.state(completion.token) else { return };
                state.complete(shared, serial, *completion, endpoint.counters());
                if fatal {
                    self.states.iter_mut().filter(|state| state.part.group == group).for_each(JobState::give_up);
                }
                // While the last job of the stage goes on, another's completion concerns that job alone.
                let is_running =
                    self.mode == Mode::Running && !fatal && !self.shared.log.is_full(self.shared.job_set.ranks);
                if is_running && self.active.len() > 1 && !self.states[self.active.end - 1].is_over(now) {
                    let next = self.states[index].advance(now, index, &mut self.shared, endpoint);
                    return self.deadline = earliest(self.deadline, next);
                }
                self.advance(now, endpoint);
            }
            _ => {}
        }
    }

    fn handle_timeout(&mut self, now: Time, endpoint: &mut N) {
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            self.advance(now, endpoint);
        }
    }

    #[inline]
    fn poll_event(&mut self) -> Option<node::Event<WorkloadEvent>> {
        self.events.pop_front().map(node::Event::Host)
    }

    #[inline]
    fn poll_deadline(&self) -> Option<Time> {
        self.deadline
    }
}

/// Whether the group's later collectives would only fail in the same way, each after its timeout.
fn is_fatal(error: &Error) -> bool {
    let passing = |code| matches!(code, CauseCode::Requested | CauseCode::Mismatch);
    !matches!(error, Error::Ended { reason, .. } if passing(reason.cause.code))
}
