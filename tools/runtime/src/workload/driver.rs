//! One rank running its workloads, inside its endpoint's loop.
//!
//! A rank runs its jobs stage by stage. In each it computes, enters a collective, and waits, as a program would. It
//! reuses its buffers and tells the supervisor next to nothing until the time has been taken.

use std::collections::VecDeque;
use std::sync::Arc;

use genz_collective::{Counters, RankSet};
use genz_endpoint::{AbortTarget, Buffer, Command, Completion, Endpoint, Error, Event, Post};
use genz_fabric::rng::mix;
use genz_fabric::time::earliest;
use genz_fabric::{Node, Span, Time};
use genz_scenario::Workload;
use genz_wire::collective::{CauseCode, Skew};
use serde::{Deserialize, Serialize};

use super::log::{DigestSet, Log, Record, Sample, Status, Totals, digest, status};
use super::{Job, JobSet, Posting};
use crate::node::{self, Host};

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
    /// What it has to report so far.
    Log(Box<Log>),
}

/// A rank's part in one job: its rank in the group, and what it posts.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the type describes its fields")]
pub struct Assignment {
    pub job: u32,
    /// The id of the group on the fabric.
    pub group: u32,
    pub member: u32,
    pub members: u32,
    pub posting: Posting,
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

/// What every job of a rank shares.
struct RankState {
    job_set: Arc<JobSet>,
    rank: u32,
    /// From which the scenario's times count; `None` during the warm-up.
    origin: Option<Time>,
    log: Log,
    /// The endpoint's count of packets at the last completion.
    sent: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Idle,
    StartingAt(Time),
    Running,
}

/// One job at one rank. Iterations go by serial number.
struct JobState {
    part: Assignment,
    /// How many have been posted, entered and finished, and how many must be before the stage is over.
    posted: u64,
    entered: u64,
    finished: u64,
    end: u64,
    /// When the next is entered, if the rank has begun to compute for it.
    enter_at: Option<Time>,
    /// Until when it computes before it looks for a completion.
    busy_until: Time,
    /// Since when some iteration has been open and none has finished.
    waiting_since: Time,
    aborts_sent: usize,
    /// Its group has failed, so nothing more is posted.
    broken: bool,
    /// Inputs that are not posted, each with its variant.
    inputs: Vec<(u64, Buffer)>,
    outputs: Vec<Buffer>,
    /// When each open iteration got its partial result.
    partials: Vec<(u64, Time)>,
    /// The endpoint's count at the last completion.
    retransmissions: u64,
    seen: DigestSet,
    /// The last iteration's results, which wait until the time has been taken.
    last: Vec<Sample>,
    totals: Totals,
}

/// A token is a job's index above an iteration's serial number.
const SERIAL_BITS: u32 = 44;

impl WorkloadDriver {
    /// The driver of this rank.
    pub fn new(job_set: Arc<JobSet>, rank: u32) -> Self {
        Self {
            shared: RankState { job_set, rank, origin: None, log: Log::default(), sent: 0 },
            states: Vec::new(),
            active: 0..0,
            rounds: 0,
            mode: Mode::Idle,
            deadline: None,
            events: VecDeque::new(),
        }
    }

    fn start(&mut self, at: Time, origin: Option<Time>) {
        self.shared.origin = origin;
        self.rounds = if origin.is_some() { self.shared.job_set.rounds } else { 1 };
        self.active = self.states.len()..self.states.len();
        self.mode = Mode::StartingAt(at);
    }

    /// Does all that can be done by `now`, and works out when there will be more.
    fn advance(&mut self, now: Time, endpoint: &mut Endpoint) {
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
                self.deadline = earliest(self.deadline, state.advance(now, index, &self.shared, endpoint));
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
        }
        self.active = 0..0;
        self.events.push_back(WorkloadEvent::Log(Box::new(log)));
        self.stop(WorkloadEvent::Finished);
    }

    /// `None` for a collective that ends after a stalled rank has handed over its logs.
    fn state(&mut self, token: u64) -> Option<(&mut JobState, &mut RankState, u64)> {
        let state = self.states.get_mut((token >> SERIAL_BITS) as usize)?;
        Some((state, &mut self.shared, token % (1 << SERIAL_BITS)))
    }
}

impl Host for WorkloadDriver {
    type Control = WorkloadControl;
    type Event = WorkloadEvent;

    fn handle_control(&mut self, now: Time, control: WorkloadControl, endpoint: &mut Endpoint) {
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

    fn handle_event(&mut self, now: Time, event: Event, endpoint: &mut Endpoint) {
        match event {
            Event::Partial { token, at, contributors, output, .. } => {
                let Some((state, shared, serial)) = self.state(token) else { return };
                state.partials.push((serial, at));
                let responders = contributors.len();
                let which = ResultId { serial, partial: true, contributors: Some(contributors), responders };
                state.keep(shared, which, output);
            }
            Event::Completed(completion) => {
                let (group, fatal) = (completion.group, completion.result.as_ref().is_err_and(is_fatal));
                let index = (completion.token >> SERIAL_BITS) as usize;
                let Some((state, shared, serial)) = self.state(completion.token) else { return };
                let Counters { sent, retransmissions, .. } = endpoint.counters();
                state.totals.packets +=
                    (sent - std::mem::replace(&mut shared.sent, sent)) * u64::from(shared.origin.is_some());
                state.complete(shared, serial, *completion, retransmissions);
                if fatal {
                    self.states.iter_mut().filter(|state| state.part.group == group).for_each(JobState::give_up);
                }
                // While the last job of the stage goes on, another's completion concerns that job alone.
                let is_running =
                    self.mode == Mode::Running && !fatal && !self.shared.log.is_full(self.shared.job_set.ranks);
                if is_running && self.active.len() > 1 && !self.states[self.active.end - 1].is_over(now) {
                    let next = self.states[index].advance(now, index, &self.shared, endpoint);
                    return self.deadline = earliest(self.deadline, next);
                }
                self.advance(now, endpoint);
            }
            _ => {}
        }
    }

    fn handle_timeout(&mut self, now: Time, endpoint: &mut Endpoint) {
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

/// Which result a buffer holds.
struct ResultId {
    serial: u64,
    partial: bool,
    contributors: Option<RankSet>,
    responders: u32,
}

impl JobState {
    fn new(part: Assignment, shared: &RankState) -> Self {
        let mut state = Self {
            part: part.clone(),
            posted: 0,
            entered: 0,
            finished: 0,
            end: 0,
            enter_at: None,
            busy_until: Time::ZERO,
            waiting_since: Time::ZERO,
            aborts_sent: 0,
            broken: false,
            inputs: Vec::new(),
            outputs: Vec::new(),
            partials: Vec::new(),
            retransmissions: 0,
            seen: DigestSet::default(),
            last: Vec::new(),
            totals: Totals { job: part.job, ..Totals::default() },
        };
        // The buffers are made and touched now, so that the timed part takes no page faults for them.
        let job = &shared.job_set.jobs[state.job()];
        let total = state.last_serial(shared) + 1;
        let at_once = u64::from(job.depth()).min(total);
        let serials = 0..at_once.next_multiple_of(job.variants()).min(total);
        state.inputs =
            serials.map(|serial| (job.variant(serial), state.new_input(shared, &part.posting, serial))).collect();
        let len = part.posting.problem().output_len(part.members as usize, part.member);
        state.outputs = (0..at_once).map(|_| poisoned(Buffer::zeroed(len, shared.job_set.timing_only))).collect();
        state
    }

    fn job(&self) -> usize {
        self.part.job as usize
    }

    fn last_serial(&self, shared: &RankState) -> u64 {
        let job = &shared.job_set.jobs[self.job()];
        job.warmup() + job.workload.iterations * shared.job_set.rounds - 1
    }

    fn is_over(&self, now: Time) -> bool {
        self.entered >= self.end && self.finished == self.posted && self.busy_until <= now
    }

    fn give_up(&mut self) {
        (self.broken, self.end) = (true, self.posted);
    }

    /// When the rank's wait begins to look like a deadlock, and when it is certainly a defect: every collective is to
    /// end by its timeout, which does not count the time that a schedule computes.
    fn alarms(&self, shared: &RankState) -> Option<[Time; 2]> {
        let Job { workload: Workload { timeout, .. }, computing, .. } = shared.job_set.jobs[self.job()];
        let waits = [timeout - timeout / 4, timeout * 3 + computing + Span::from_ms(30_000)];
        (self.finished < self.entered).then(|| waits.map(|wait| self.waiting_since + wait))
    }

    /// Posts, enters and aborts whatever is due, and says when more will be.
    fn advance(&mut self, now: Time, index: usize, shared: &RankState, endpoint: &mut Endpoint) -> Option<Time> {
        let job = &shared.job_set.jobs[self.job()];
        let (group, token) = (self.part.group, |serial| (index as u64) << SERIAL_BITS | serial);
        let allowed = self.end.min(self.finished + u64::from(job.workload.outstanding));
        let ahead = self.part.posting.params.skew == Skew::Solo;
        while ahead && self.posted < self.end.min(self.finished + u64::from(job.depth())) {
            self.post(now, token(self.posted), true, shared, endpoint);
        }
        while self.entered < allowed && self.busy_until <= now {
            let at = *self.enter_at.get_or_insert_with(|| {
                let iteration = shared.origin.map(|_| self.entered - job.warmup());
                let delay =
                    iteration.map(|iteration| shared.job_set.delay(self.part.job as usize, shared.rank, iteration));
                compute(now, delay, endpoint)
            });
            if at > now {
                break;
            }
            if ahead {
                endpoint.handle_control(now, Command::Enter { group, token: token(self.entered) });
            } else {
                self.post(now, token(self.entered), false, shared, endpoint);
            }
            self.waiting_since = if self.finished == self.entered { now } else { self.waiting_since };
            (self.entered, self.enter_at) = (self.entered + 1, None);
            self.busy_until = compute(now, shared.origin.map(|_| job.workload.overlap), endpoint);
        }
        let others = [self.enter_at, Some(self.busy_until), self.abort(now, shared, endpoint)];
        others.into_iter().flatten().chain(self.alarms(shared).into_iter().flatten()).filter(|&at| at > now).min()
    }

    fn post(&mut self, now: Time, token: u64, ahead: bool, shared: &RankState, endpoint: &mut Endpoint) {
        let (job, serial) = (&shared.job_set.jobs[self.job()], self.posted);
        let dissent = job.dissent.get(&shared.rank).filter(|_| shared.origin.is_some());
        let posting = dissent.unwrap_or(&self.part.posting);
        let spare = self.inputs.iter().position(|&(variant, _)| variant == job.variant(serial));
        let input = match (spare.map(|spare| self.inputs.swap_remove(spare).1), dissent) {
            (Some(input), None) => input,
            _ => self.new_input(shared, posting, serial),
        };
        let output = self.outputs.pop().unwrap_or_default();
        let checked =
            shared.job_set.verify && (shared.job_set.checks_each(self.job()) || serial == self.last_serial(shared));
        let post = Post {
            output: if checked { poisoned(output) } else { output },
            ch: job.workload.ch,
            ahead,
            schedule: job.schedules.get(self.part.member as usize).cloned(),
            counts: posting.table().cloned(),
            ..Post::new(self.part.group, token, posting.params, input)
        };
        self.posted += 1;
        endpoint.handle_control(now, Command::Post(Box::new(post)));
    }

    fn new_input(&self, shared: &RankState, posting: &Posting, serial: u64) -> Buffer {
        let len = posting.problem().input_len(self.part.members as usize, self.part.member);
        shared.job_set.input(self.job(), shared.rank, shared.job_set.jobs[self.job()].variant(serial), len)
    }

    /// Sends the aborts that are due, and says when this rank's next one is.
    fn abort(&mut self, now: Time, shared: &RankState, endpoint: &mut Endpoint) -> Option<Time> {
        let origin = shared.origin.filter(|_| self.finished < self.end)?;
        let aborts = shared.job_set.jobs[self.job()].workload.aborts.iter().filter(|abort| abort.rank == shared.rank);
        for abort in aborts.skip(self.aborts_sent) {
            if origin + abort.at > now {
                return Some(origin + abort.at);
            }
            let target = if abort.all { AbortTarget::All } else { AbortTarget::Oldest };
            endpoint.handle_control(now, Command::Abort { group: self.part.group, target });
            self.aborts_sent += 1;
        }
        None
    }

    fn complete(&mut self, shared: &mut RankState, serial: u64, completion: Completion, retransmissions: u64) {
        let Completion { entered, done, result, input, output, .. } = completion;
        let job = &shared.job_set.jobs[self.job()];
        let partial = self.partials.iter().position(|&(of, _)| of == serial).map(|at| self.partials.swap_remove(at).1);
        let resent = retransmissions - std::mem::replace(&mut self.retransmissions, retransmissions);
        (self.finished, self.waiting_since) = (self.finished + 1, done);
        self.inputs.push((job.variant(serial), input));
        if shared.origin.is_some() {
            shared.log.records.push(Record {
                job: self.part.job,
                iteration: serial - job.warmup(),
                entered,
                partial,
                done: done.max(entered + job.workload.overlap),
                retransmissions: resent as u32,
                status: result.as_ref().map_or_else(status, |_| Status::Ok),
            });
        }
        match result {
            Ok(outcome) => {
                let totals = &mut self.totals;
                totals.responders = outcome.responders;
                totals.handler_calls += u64::from(outcome.call_handler && shared.origin.is_some());
                totals.overflow |= outcome.overflow;
                totals.invalid |= outcome.invalid;
                let (contributors, responders) = (outcome.contributors, outcome.responders);
                let spare = self.keep(shared, ResultId { serial, partial: false, contributors, responders }, output);
                self.outputs.extend(spare);
            }
            Err(error) => {
                self.outputs.push(output);
                if self.seen.insert(digest(0, None, 0, error.to_string().as_bytes())) || shared.job_set.report_all {
                    let which = ResultId { serial, partial: false, contributors: None, responders: 0 };
                    shared.log.add_sample(self.sample(which, Err(error)));
                }
            }
        }
    }

    /// Keeps a result that the supervisor should see, and gives the buffer back unless that took it.
    fn keep(&mut self, shared: &mut RankState, which: ResultId, output: Buffer) -> Option<Buffer> {
        if which.serial == self.last_serial(shared) && !shared.job_set.report_all {
            self.last.push(self.sample(which, Ok(output)));
            return None;
        }
        if shared.job_set.checks_each(self.job()) {
            let variant = shared.job_set.jobs[self.job()].variant(which.serial) << 1 | u64::from(which.partial);
            let bytes = output.bytes().unwrap_or_default();
            let digest = digest(variant, which.contributors.as_ref(), which.responders, bytes);
            if !which.partial {
                self.totals.history = self.totals.history.wrapping_add(mix(digest ^ which.serial));
            }
            if self.seen.insert(digest) || shared.job_set.report_all {
                shared.log.add_sample(self.sample(which, Ok(output.clone())));
            } else {
                self.totals.repeats += u64::from(!which.partial && shared.origin.is_some());
            }
        }
        Some(output)
    }

    fn sample(&self, which: ResultId, result: Result<Buffer, Error>) -> Sample {
        let ResultId { serial, partial, contributors, responders } = which;
        Sample { job: self.part.job, serial, partial, contributors, responders, result }
    }
}

/// Whether the group's later collectives would only fail in the same way, each after its timeout.
fn is_fatal(error: &Error) -> bool {
    let passing = |code| matches!(code, CauseCode::Requested | CauseCode::Mismatch);
    !matches!(error, Error::Ended { reason, .. } if passing(reason.cause.code))
}

/// Keeps the host busy, and says until when.
fn compute(now: Time, span: Option<Span>, endpoint: &mut Endpoint) -> Time {
    let until = now + span.unwrap_or_default();
    if until > now {
        endpoint.handle_control(now, Command::Compute { until });
    }
    until
}

/// Changes a byte in every segment, so that what an earlier iteration left cannot pass for a result.
fn poisoned(mut output: Buffer) -> Buffer {
    let bytes = output.bytes_mut().unwrap_or_default();
    bytes.iter_mut().skip(3).step_by(genz_wire::MAX_PAYLOAD).for_each(|byte| *byte = byte.wrapping_add(0x55));
    output
}
