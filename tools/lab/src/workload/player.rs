//! One rank playing its workloads, inside its endpoint's loop.
//!
//! A rank runs its jobs stage by stage. In each it computes, enters a collective, and waits, as a program would. It
//! reuses its buffers and tells the supervisor next to nothing until the time has been taken.

use std::collections::VecDeque;
use std::sync::Arc;

use genz_collective::{CollectiveParams, RankSet};
use genz_endpoint::{AbortTarget, Buffer, Command, Completion, Endpoint, Error, Event, Post};
use genz_fabric::rng::mix;
use genz_fabric::time::earliest;
use genz_fabric::{Node, Span, Time};
use genz_wire::collective::CauseCode;
use serde::{Deserialize, Serialize};

use super::log::{Log, Record, Sample, Seen, Totals, digest};
use super::{Script, problem};
use crate::Skew;
use crate::assembly::Guest;
use crate::report::Status;

/// What the supervisor tells a player.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// Make the buffers for these jobs. Answered by [`Word::Finished`].
    Prepare(Vec<Part>),
    /// Run the untimed iterations. Answered by [`Word::Finished`].
    WarmUp,
    /// Run the timed ones from `at`. Aborts count from `origin`. Answered by [`Word::Finished`] or [`Word::Stalled`].
    Start { at: Time, origin: Time },
    /// Free the inputs, to make room for the model's. Answered by [`Word::Finished`].
    Release,
    /// Hand over the rest. Answered by a [`Word::Log`] and [`Word::Finished`].
    Collect,
}

/// What a player tells the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Word {
    Finished,
    /// A collective has outlived its timeout many times over.
    Stalled,
    Log(Box<Log>),
}

/// A rank's place in one job.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Part {
    pub job: u32,
    /// The id of the group on the fabric.
    pub group: u32,
    pub place: u32,
    pub members: u32,
    pub params: CollectiveParams,
}

pub(crate) struct Player {
    shared: Shared,
    /// In the order of their jobs.
    tracks: Vec<Track>,
    /// The tracks of the stage that is running.
    active: std::ops::Range<usize>,
    /// Rounds yet to begin.
    rounds: u64,
    mode: Mode,
    deadline: Option<Time>,
    words: VecDeque<Word>,
}

/// What every track of a rank shares.
struct Shared {
    script: Arc<Script>,
    rank: u32,
    /// From which the scenario's times count; `None` during the warm-up.
    origin: Option<Time>,
    log: Log,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Resting,
    StartingAt(Time),
    Running,
}

/// One job at one rank. Iterations go by serial number.
struct Track {
    part: Part,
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
    seen: Seen,
    /// The last iteration's results, which wait until the time has been taken.
    last: Vec<Sample>,
    totals: Totals,
}

/// A token is a track's index above an iteration's serial number.
const SERIAL_BITS: u32 = 44;

impl Player {
    pub fn new(script: Arc<Script>, rank: u32) -> Self {
        Self {
            shared: Shared { script, rank, origin: None, log: Log::default() },
            tracks: Vec::new(),
            active: 0..0,
            rounds: 0,
            mode: Mode::Resting,
            deadline: None,
            words: VecDeque::new(),
        }
    }

    fn start(&mut self, at: Time, origin: Option<Time>) {
        self.shared.origin = origin;
        self.rounds = if origin.is_some() { self.shared.script.rounds } else { 1 };
        self.active = self.tracks.len()..self.tracks.len();
        self.mode = Mode::StartingAt(at);
    }

    /// Does all that can be done by `now`, and works out when there will be more.
    fn advance(&mut self, now: Time, endpoint: &mut Endpoint) {
        self.deadline = None;
        match self.mode {
            Mode::Resting => return,
            Mode::StartingAt(at) if at > now => return self.deadline = Some(at),
            _ => self.mode = Mode::Running,
        }
        if self.shared.log.is_full(self.shared.script.ranks) {
            self.words.push_back(Word::Log(Box::new(std::mem::take(&mut self.shared.log))));
            // A group of one completes as it posts, and would never let the driver take the log.
            return self.deadline = Some(now);
        }
        loop {
            let mut over = true;
            for index in self.active.clone() {
                let track = &mut self.tracks[index];
                match track.alarms(&self.shared) {
                    Some([_, defect]) if defect <= now => return self.rest(Word::Stalled),
                    // Once the timeout has ended the collective, there is no telling whom it waited for.
                    Some([deadlock, _]) if deadlock <= now && self.shared.log.waits.is_empty() => {
                        self.shared.log.waits = endpoint.waits();
                    }
                    _ => {}
                }
                self.deadline = earliest(self.deadline, track.advance(now, index, &self.shared, endpoint));
                over &= track.is_over(now);
            }
            if !over {
                return;
            }
            if !self.next_stage() {
                return self.rest(Word::Finished);
            }
        }
    }

    fn rest(&mut self, word: Word) {
        (self.mode, self.deadline) = (Mode::Resting, None);
        self.words.push_back(word);
    }

    /// Moves to the next stage that this rank has a part in, if there is one.
    fn next_stage(&mut self) -> bool {
        let mut first = self.active.end;
        if first == self.tracks.len() {
            if self.rounds == 0 || self.tracks.iter().all(|track| track.broken) {
                return false;
            }
            (first, self.rounds) = (0, self.rounds - 1);
        }
        let jobs = &self.shared.script.jobs;
        let stage = jobs[self.tracks[first].job()].stage;
        let count = self.tracks[first..].iter().take_while(|track| jobs[track.job()].stage == stage).count();
        self.active = first..first + count;
        for track in self.tracks[self.active.clone()].iter_mut().filter(|track| !track.broken) {
            let job = &jobs[track.job()];
            track.end += if self.shared.origin.is_some() { job.workload.iterations } else { job.warmup() };
        }
        true
    }

    fn collect(&mut self) {
        let mut log = std::mem::take(&mut self.shared.log);
        for track in self.tracks.drain(..) {
            log.samples.extend(track.last);
            log.totals.push(track.totals);
        }
        self.active = 0..0;
        self.words.push_back(Word::Log(Box::new(log)));
        self.rest(Word::Finished);
    }

    fn track(&mut self, token: u64) -> Option<(&mut Track, &mut Shared, u64)> {
        let track = self.tracks.get_mut((token >> SERIAL_BITS) as usize)?;
        Some((track, &mut self.shared, token % (1 << SERIAL_BITS)))
    }
}

impl Guest for Player {
    type Control = Order;
    type Event = Word;

    fn handle_control(&mut self, now: Time, order: Order, endpoint: &mut Endpoint) {
        match order {
            Order::Prepare(parts) => {
                self.tracks = parts.into_iter().map(|part| Track::new(part, &self.shared)).collect();
                self.rest(Word::Finished);
            }
            Order::WarmUp => self.start(now, None),
            Order::Start { at, origin } => self.start(at, Some(origin)),
            Order::Release => {
                self.tracks.iter_mut().for_each(|track| (track.inputs, track.outputs) = Default::default());
                self.rest(Word::Finished);
            }
            Order::Collect => self.collect(),
        }
        self.advance(now, endpoint);
    }

    fn handle_event(&mut self, now: Time, event: Event, endpoint: &mut Endpoint) -> Option<Event> {
        match event {
            Event::Partial { token, at, contributors, output, .. } => {
                let (track, shared, serial) = self.track(token)?;
                track.partials.push((serial, at));
                let responders = contributors.len();
                track.keep(
                    shared,
                    Which { serial, partial: true, contributors: Some(contributors), responders },
                    output,
                );
            }
            Event::Completed(completion) => {
                let (group, fatal) = (completion.group, completion.result.as_ref().is_err_and(is_fatal));
                let (track, shared, serial) = self.track(completion.token)?;
                track.complete(shared, serial, *completion, endpoint.counters().retransmissions);
                if fatal {
                    self.tracks.iter_mut().filter(|track| track.part.group == group).for_each(Track::give_up);
                }
                self.advance(now, endpoint);
            }
            other => return Some(other),
        }
        None
    }

    fn handle_timeout(&mut self, now: Time, endpoint: &mut Endpoint) {
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            self.advance(now, endpoint);
        }
    }

    #[inline]
    fn poll_event(&mut self) -> Option<Word> {
        self.words.pop_front()
    }

    #[inline]
    fn poll_deadline(&self) -> Option<Time> {
        self.deadline
    }
}

/// Which result a buffer holds.
struct Which {
    serial: u64,
    partial: bool,
    contributors: Option<RankSet>,
    responders: u32,
}

impl Track {
    fn new(part: Part, shared: &Shared) -> Self {
        let mut track = Self {
            part,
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
            seen: Seen::default(),
            last: Vec::new(),
            totals: Totals { job: part.job, ..Totals::default() },
        };
        // The buffers are made and touched now, so that the timed part takes no page faults for them.
        let job = &shared.script.jobs[track.job()];
        let total = track.last_serial(shared) + 1;
        let at_once = u64::from(job.depth()).min(total);
        let serials = 0..at_once.next_multiple_of(job.variants()).min(total);
        track.inputs =
            serials.map(|serial| (job.variant(serial), track.new_input(shared, &part.params, serial))).collect();
        let len = problem(&part.params).output_len(part.members as usize, part.place);
        track.outputs = (0..at_once).map(|_| spoiled(Buffer::zeroed(len, shared.script.timing_only))).collect();
        track
    }

    fn job(&self) -> usize {
        self.part.job as usize
    }

    fn last_serial(&self, shared: &Shared) -> u64 {
        let job = &shared.script.jobs[self.job()];
        job.warmup() + job.workload.iterations * shared.script.rounds - 1
    }

    fn is_over(&self, now: Time) -> bool {
        self.entered >= self.end && self.finished == self.posted && self.busy_until <= now
    }

    fn give_up(&mut self) {
        (self.broken, self.end) = (true, self.posted);
    }

    /// When the rank's wait begins to look like a deadlock, and when it is certainly a defect: every collective is to
    /// end by its timeout.
    fn alarms(&self, shared: &Shared) -> Option<[Time; 2]> {
        let timeout = shared.script.jobs[self.job()].workload.timeout;
        let waits = [timeout - timeout / 4, timeout * 3 + Span::from_ms(30_000)];
        (self.finished < self.entered).then(|| waits.map(|wait| self.waiting_since + wait))
    }

    /// Posts, enters and aborts whatever is due, and says when more will be.
    fn advance(&mut self, now: Time, index: usize, shared: &Shared, endpoint: &mut Endpoint) -> Option<Time> {
        let job = &shared.script.jobs[self.job()];
        let (group, token) = (self.part.group, |serial| (index as u64) << SERIAL_BITS | serial);
        let allowed = self.end.min(self.finished + u64::from(job.workload.outstanding));
        let ahead = self.part.params.skew == Skew::Solo;
        while ahead && self.posted < self.end.min(self.finished + u64::from(job.depth())) {
            self.post(now, token(self.posted), true, shared, endpoint);
        }
        while self.entered < allowed && self.busy_until <= now {
            let at = *self.enter_at.get_or_insert_with(|| {
                let iteration = shared.origin.map(|_| self.entered - job.warmup());
                let delay =
                    iteration.map(|iteration| shared.script.delay(self.part.job as usize, shared.rank, iteration));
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

    fn post(&mut self, now: Time, token: u64, ahead: bool, shared: &Shared, endpoint: &mut Endpoint) {
        let (job, serial) = (&shared.script.jobs[self.job()], self.posted);
        let dissent = job.dissent.get(&shared.rank).filter(|_| shared.origin.is_some());
        let spare = self.inputs.iter().position(|&(variant, _)| variant == job.variant(serial));
        let input = match (spare.map(|spare| self.inputs.swap_remove(spare).1), dissent) {
            (Some(input), None) => input,
            _ => self.new_input(shared, dissent.unwrap_or(&self.part.params), serial),
        };
        let output = self.outputs.pop().unwrap_or_default();
        let checked =
            shared.script.verify && (shared.script.checks_each(self.job()) || serial == self.last_serial(shared));
        let post = Post {
            output: if checked { spoiled(output) } else { output },
            ch: job.workload.ch,
            ahead,
            schedule: job.schedules.get(self.part.place as usize).cloned(),
            ..Post::new(self.part.group, token, *dissent.unwrap_or(&self.part.params), input)
        };
        self.posted += 1;
        endpoint.handle_control(now, Command::Post(Box::new(post)));
    }

    fn new_input(&self, shared: &Shared, params: &CollectiveParams, serial: u64) -> Buffer {
        let len = problem(params).input_len(self.part.members as usize, self.part.place);
        shared.script.input(self.job(), shared.rank, shared.script.jobs[self.job()].variant(serial), len)
    }

    /// Sends the aborts that are due, and says when this rank's next one is.
    fn abort(&mut self, now: Time, shared: &Shared, endpoint: &mut Endpoint) -> Option<Time> {
        let origin = shared.origin.filter(|_| self.finished < self.end)?;
        let aborts = shared.script.jobs[self.job()].workload.aborts.iter().filter(|abort| abort.rank == shared.rank);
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

    fn complete(&mut self, shared: &mut Shared, serial: u64, completion: Completion, retransmissions: u64) {
        let Completion { entered, done, result, input, output, .. } = completion;
        let job = &shared.script.jobs[self.job()];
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
                let spare = self.keep(shared, Which { serial, partial: false, contributors, responders }, output);
                self.outputs.extend(spare);
            }
            Err(error) => {
                self.outputs.push(output);
                if self.seen.insert(digest(0, None, 0, error.to_string().as_bytes())) || shared.script.report_all {
                    let which = Which { serial, partial: false, contributors: None, responders: 0 };
                    shared.log.add_sample(self.sample(which, Err(error)));
                }
            }
        }
    }

    /// Keeps a result that the supervisor should see, and gives the buffer back unless that took it.
    fn keep(&mut self, shared: &mut Shared, which: Which, output: Buffer) -> Option<Buffer> {
        if which.serial == self.last_serial(shared) && !shared.script.report_all {
            self.last.push(self.sample(which, Ok(output)));
            return None;
        }
        if shared.script.checks_each(self.job()) {
            let variant = shared.script.jobs[self.job()].variant(which.serial) << 1 | u64::from(which.partial);
            let bytes = output.bytes().unwrap_or_default();
            let digest = digest(variant, which.contributors.as_ref(), which.responders, bytes);
            if !which.partial {
                self.totals.history = self.totals.history.wrapping_add(mix(digest ^ which.serial));
            }
            if self.seen.insert(digest) || shared.script.report_all {
                shared.log.add_sample(self.sample(which, Ok(output.clone())));
            } else {
                self.totals.repeats += u64::from(!which.partial && shared.origin.is_some());
            }
        }
        Some(output)
    }

    fn sample(&self, which: Which, result: Result<Buffer, Error>) -> Sample {
        let Which { serial, partial, contributors, responders } = which;
        Sample { job: self.part.job, serial, partial, contributors, responders, result }
    }
}

/// How an error counts in a report.
pub(crate) fn status(error: &Error) -> Status {
    match error {
        Error::Ended { verdict, .. } if verdict.is_abort() => Status::Aborted,
        _ => Status::Failed,
    }
}

/// Whether the group's later collectives would only fail in the same way, each after its timeout.
fn is_fatal(error: &Error) -> bool {
    let passing = |code| matches!(code, CauseCode::Requested | CauseCode::Mismatch);
    !matches!(error, Error::Ended { verdict, .. } if passing(verdict.cause.code))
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
fn spoiled(mut output: Buffer) -> Buffer {
    let bytes = output.bytes_mut().unwrap_or_default();
    bytes.iter_mut().skip(3).step_by(genz_wire::MAX_PAYLOAD).for_each(|byte| *byte = byte.wrapping_add(0x55));
    output
}
