//! One job at one rank: when it enters each iteration, and what it keeps of their ends.

use std::sync::Arc;

use genz_collective::{Counters, RankSet};
use genz_endpoint::{AbortTarget, Buffer, Command, Completion, Error, Outcome, Post};
use genz_fabric::rng::mix;
use genz_fabric::time::earliest;
use genz_fabric::{NodeId, Span, Time};
use genz_scenario::Workload;
use genz_trace::StepId;
use genz_wire::collective::Skew;
use serde::{Deserialize, Serialize};

use super::log::{DigestSet, Log, Record, Sample, Status, StepTime, Totals, digest, status};
use super::replay::{Membership, Replay, ReplayEnv};
use super::{Job, JobSet, Nic, Posting};
use crate::tap::{Seen, Watch};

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
    /// In a trace, the process groups that the rank is in.
    pub process_groups: Vec<(u32, Membership)>,
}

/// What every job of a rank shares.
pub(super) struct RankState {
    pub job_set: Arc<JobSet>,
    pub rank: u32,
    /// From which the scenario's times count; `None` during the warm-up.
    pub origin: Option<Time>,
    pub log: Log,
    /// The endpoint's count of packets at the last completion.
    pub sent: u64,
    /// Who watches its posts and completions, and as which node's.
    pub tap: Option<(NodeId, Arc<Watch>)>,
}

impl RankState {
    pub fn show(&self, now: Time, seen: Seen<'_>) {
        self.tap.iter().for_each(|(node, watch)| watch(*node, now, seen));
    }
}

/// One job at one rank. Iterations go by serial number.
pub(super) struct JobState {
    pub part: Assignment,
    /// How many have been posted, entered and finished, and how many must be before the stage is over.
    posted: u64,
    entered: u64,
    finished: u64,
    pub end: u64,
    /// When the next is entered, if the rank has begun to compute for it.
    enter_at: Option<Time>,
    /// Until when it computes before it looks for a completion.
    busy_until: Time,
    /// Since when some iteration has been open and none has finished.
    pub waiting_since: Time,
    aborts_sent: usize,
    /// Its group has failed, so nothing more is posted.
    pub broken: bool,
    /// Inputs that are not posted, each with its variant.
    pub inputs: Vec<(u64, Buffer)>,
    pub outputs: Vec<Buffer>,
    /// When each open iteration got its partial result.
    pub partials: Vec<(u64, Time)>,
    /// The endpoint's count at the last completion.
    retransmissions: u64,
    seen: DigestSet,
    /// The last iteration's results, which wait until the time has been taken.
    pub last: Vec<Sample>,
    pub totals: Totals,
    /// In a trace: the iteration that is open, and when it was entered.
    pub replay: Option<(Box<Replay>, Time)>,
    /// The times of the last that ended well, or the step that failed.
    pub step_times: Vec<StepTime>,
    pub failed_step: Option<StepId>,
}

/// A token is a job's index above an iteration's serial number or, in a trace, above a step.
pub(super) const SERIAL_BITS: u32 = 44;

/// Which result a buffer holds.
pub(super) struct ResultId {
    pub serial: u64,
    pub partial: bool,
    pub contributors: Option<RankSet>,
    pub responders: u32,
}

impl JobState {
    pub fn new(part: Assignment, shared: &RankState) -> Self {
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
            replay: None,
            step_times: Vec::new(),
            failed_step: None,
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

    pub fn job(&self) -> usize {
        self.part.job as usize
    }

    fn last_serial(&self, shared: &RankState) -> u64 {
        let job = &shared.job_set.jobs[self.job()];
        job.warmup() + job.workload.iterations * shared.job_set.rounds - 1
    }

    pub fn is_over(&self, now: Time) -> bool {
        self.entered >= self.end && self.finished == self.posted && self.busy_until <= now
    }

    pub fn give_up(&mut self) {
        (self.broken, self.end) = (true, self.posted);
    }

    /// When the rank's wait begins to look like a deadlock, and when it is certainly a defect: every collective is to
    /// end by its timeout, which does not count the time that a schedule computes.
    pub fn alarms(&self, shared: &RankState) -> Option<[Time; 2]> {
        let Job { workload: Workload { timeout, .. }, computing, .. } = shared.job_set.jobs[self.job()];
        let waits = [timeout - timeout / 4, timeout * 3 + computing + Span::from_ms(30_000)];
        (self.finished < self.entered).then(|| waits.map(|wait| self.waiting_since + wait))
    }

    /// Posts, enters and aborts whatever is due, and says when more will be.
    pub fn advance(&mut self, now: Time, index: usize, shared: &mut RankState, endpoint: &mut dyn Nic) -> Option<Time> {
        loop {
            let next = self.enter(now, index, shared, endpoint);
            let Some((replay, _)) = &mut self.replay else { return next };
            let computed = replay.advance(&mut replay_env(now, index, self.part.job, shared, endpoint));
            if !replay.is_over() {
                return earliest(next, computed);
            }
            self.end_replay(now, Ok(Outcome { responders: self.part.members, ..Outcome::default() }), shared, endpoint);
        }
    }

    /// A trace's iteration ends as a collective of the job's own group would.
    pub fn end_replay(
        &mut self,
        now: Time,
        result: Result<Outcome, Error>,
        shared: &mut RankState,
        endpoint: &dyn Nic,
    ) {
        let (replay, entered) = self.replay.take().expect("an iteration is open");
        self.step_times = if result.is_ok() { replay.times } else { Vec::new() };
        let (group, (token, input, output)) = (self.part.group, Default::default());
        self.inputs.clear();
        self.complete(
            shared,
            self.finished,
            Completion { group, token, entered, done: now, result, input, output },
            endpoint.counters(),
        );
    }

    fn enter(&mut self, now: Time, index: usize, shared: &RankState, endpoint: &mut dyn Nic) -> Option<Time> {
        let job = &shared.job_set.jobs[self.job()];
        let (group, token) = (self.part.group, |serial| (index as u64) << SERIAL_BITS | serial);
        let allowed = self.end.min(self.finished + u64::from(job.outstanding()));
        let ahead = self.part.posting.params.skew == Skew::Solo;
        while ahead && self.posted < self.end.min(self.finished + u64::from(job.depth())) {
            self.post(now, token(self.posted), true, shared, endpoint);
        }
        while self.entered < allowed && self.busy_until <= now {
            let at = *self.enter_at.get_or_insert_with(|| {
                let iteration = shared.origin.map(|_| self.entered - job.warmup());
                let (job_set, job, rank) = (&shared.job_set, self.part.job as usize, shared.rank);
                let delay = iteration.map(|it| job_set.computation(job, rank, it) + job_set.lateness(job, rank, it));
                compute(now, delay, endpoint)
            });
            if at > now {
                break;
            }
            if ahead {
                endpoint.command(now, Command::Enter { group, token: token(self.entered) });
            } else if job.trace.is_some() {
                let (world, mut env) = (
                    Membership { group, member: self.part.member },
                    replay_env(now, index, self.part.job, shared, endpoint),
                );
                self.replay = Some((Box::new(Replay::start(world, &self.part.process_groups, &mut env)), now));
                self.posted += 1;
            } else {
                self.post(now, token(self.entered), false, shared, endpoint);
            }
            self.waiting_since = if self.finished == self.entered { now } else { self.waiting_since };
            (self.entered, self.enter_at) = (self.entered + 1, None);
            self.busy_until =
                compute(now, shared.origin.map(|_| job.stretch(shared.rank, job.workload.overlap)), endpoint);
        }
        let others = [self.enter_at, Some(self.busy_until), self.abort(now, shared, endpoint)];
        others.into_iter().flatten().chain(self.alarms(shared).into_iter().flatten()).filter(|&at| at > now).min()
    }

    fn post(&mut self, now: Time, token: u64, ahead: bool, shared: &RankState, endpoint: &mut dyn Nic) {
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
        shared.show(now, Seen::Posted(&post));
        endpoint.command(now, Command::Post(Box::new(post)));
    }

    fn new_input(&self, shared: &RankState, posting: &Posting, serial: u64) -> Buffer {
        let len = posting.problem().input_len(self.part.members as usize, self.part.member);
        shared.job_set.input(self.job(), shared.rank, shared.job_set.jobs[self.job()].variant(serial), len)
    }

    /// Sends the aborts that are due, and says when this rank's next one is.
    fn abort(&mut self, now: Time, shared: &RankState, endpoint: &mut dyn Nic) -> Option<Time> {
        let origin = shared.origin.filter(|_| self.finished < self.end)?;
        let aborts = shared.job_set.jobs[self.job()].workload.aborts.iter().filter(|abort| abort.rank == shared.rank);
        for abort in aborts.skip(self.aborts_sent) {
            if origin + abort.at > now {
                return Some(origin + abort.at);
            }
            let target = if abort.all { AbortTarget::All } else { AbortTarget::Oldest };
            endpoint.command(now, Command::Abort { group: self.part.group, target });
            self.aborts_sent += 1;
        }
        None
    }

    pub fn complete(&mut self, shared: &mut RankState, serial: u64, completion: Completion, counters: Counters) {
        let Counters { sent, retransmissions, .. } = counters;
        self.totals.packets += (sent - std::mem::replace(&mut shared.sent, sent)) * u64::from(shared.origin.is_some());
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
                computed: shared.job_set.computation(self.job(), shared.rank, serial - job.warmup()),
                entered,
                partial,
                done: done.max(entered + job.stretch(shared.rank, job.workload.overlap)),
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
    pub fn keep(&mut self, shared: &mut RankState, which: ResultId, output: Buffer) -> Option<Buffer> {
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
        Sample { job: self.part.job, serial, partial, contributors, responders, step: self.failed_step, result }
    }
}

/// For the job at `index` among a rank's.
fn replay_env<'a>(
    now: Time,
    index: usize,
    job: u32,
    shared: &'a RankState,
    endpoint: &'a mut dyn Nic,
) -> ReplayEnv<'a> {
    let token_base = (index as u64) << SERIAL_BITS;
    ReplayEnv { now, job: &shared.job_set.jobs[job as usize], rank: shared.rank, token_base, endpoint }
}

/// Keeps the host busy, and says until when.
fn compute(now: Time, span: Option<Span>, endpoint: &mut dyn Nic) -> Time {
    let until = now + span.unwrap_or_default();
    if until > now {
        endpoint.command(now, Command::Compute { until });
    }
    until
}

/// Changes a byte in every segment, so that what an earlier iteration left cannot pass for a result.
fn poisoned(mut output: Buffer) -> Buffer {
    let bytes = output.bytes_mut().unwrap_or_default();
    bytes.iter_mut().skip(3).step_by(genz_wire::MAX_PAYLOAD).for_each(|byte| *byte = byte.wrapping_add(0x55));
    output
}
