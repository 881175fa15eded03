//! The life of one collective at one member.
//!
//! An operation comes into being when the program posts it, or earlier, when a packet, an activation or an abort reason names
//! it: the engine is awake even while the program is late. It is gone once the program has its completion and the
//! engine has nothing left to do for it.

mod by_reference;
mod phases;
mod recovery;
mod state;
mod work;

use std::mem::{replace, take};

use genz_collective::{AbortReason, COLLECTED, CollectiveParams, GroupPlan, NO_NODE, RankSet, Segments};
use genz_fabric::time::earliest;
use genz_fabric::{Span, Time};
use genz_wire::ack::reason;
use genz_wire::collective::{Activate, Cause, Collective, Flow, Head, Skew};
use genz_wire::train::Train;
use state::{AgreedParams, Phases, ProgramState, Reported, WaitTimer};
pub use state::{EngineState, Operation};

use crate::shared::{ControlRequest, OpContext};
use crate::{Completion, Error, Event, Execute, Outcome, Path, Post, Sizes};

impl Operation {
    /// Takes a post whose parameters are normalised and whose buffers have the lengths in `sizes`.
    pub fn post(&mut self, cx: &OpContext, post: Box<Post>, sizes: Sizes) {
        let params = post.params;
        let mut path = Path::of(cx.plan, &params);
        // A posted schedule takes the place of a host algorithm.
        path.is_stream &= post.schedule.is_none();
        self.counts.clone_from(&post.counts);
        let path = self.agreed.get_or_insert(AgreedParams { params, sizes, path }).path;
        let must_start_it = params.activate == Activate::Root && params.root == cx.rank;
        let on_host = cx.shared.config.costs.execute == Execute::Host && !path.is_stream;
        let unattended = params.skew == Skew::Solo && !must_start_it && !on_host;
        debug_assert!(matches!(self.program, ProgramState::NotPosted), "P2: each post has its own number");
        self.program = if post.ahead {
            ProgramState::Ahead { post, unattended }
        } else {
            ProgramState::Entered { post, at: cx.now }
        };
        self.timer = None;
    }

    pub fn enter(&mut self, now: Time) {
        self.program = match take(&mut self.program) {
            ProgramState::Ahead { post, .. } => {
                self.timer = None;
                ProgramState::Entered { post, at: now }
            }
            other => other,
        };
    }

    pub fn activate(&mut self, cx: &OpContext, phase: u16, params: CollectiveParams, members: RankSet) {
        // Only a faulty tree root activates what no member could have posted.
        let Ok(sizes) = Sizes::of(&params, None, cx.rank, cx.plan.size()) else { return };
        if self.phases.is_none() && !self.engine.is_working() && self.reference.is_none() {
            self.agreed = Some(AgreedParams { params, sizes, path: Path::of(cx.plan, &params) });
        }
        let phases = self.phases.get_or_insert_with(|| Box::new(Phases::new(params)));
        if phase >= phases.next {
            phases.activations.phases.insert(phase, members);
        }
    }

    /// Ends it without a result, unless it has one already (P13).
    pub fn end(&mut self, cx: &mut OpContext, error: Error) {
        // Called whatever the work, since messages for it may have come ahead.
        let run = cx.shared.offload.cancel(cx.context(), cx.collective);
        self.stop_work(cx, run);
        (self.redo, self.retained) = (None, None);
        for (head, _) in take(&mut self.early).into_values() {
            cx.refuse(&head, reason::PKT_EXE_ABORT);
        }
        self.result.get_or_insert((cx.now, Err(error)));
        self.engine = EngineState::Ended;
    }

    /// Starts its timeout again.
    pub fn extend_timeout(&mut self, now: Time) {
        self.timer.iter_mut().for_each(|timer| (timer.since, timer.alarms) = (now, 0));
    }

    /// Takes a train of this collective from the accelerator.
    #[inline]
    pub fn handle_train<'a>(&mut self, cx: &mut OpContext, first: &Collective<'a>, train: Train<'a>) {
        let head = &first.head;
        if let EngineState::Stream(stream) = &mut self.engine
            && (stream.spec.phase, true) == (head.phase, head.response)
            && stream.results(cx.now, cx.plan, head, train)
        {
            return;
        }
        train.for_each(first, |packet| self.handle_packet(cx, &packet.head, packet.payload));
    }

    #[inline]
    fn handle_packet(&mut self, cx: &mut OpContext, head: &Head, payload: &[u8]) {
        let takes_none = self.engine.is_over() || self.reference.is_some();
        match &mut self.engine {
            EngineState::Stream(stream) if stream.spec.phase == head.phase && head.response => {
                stream.response(cx.now, cx.plan, head, payload, &mut cx.shared.counters);
            }
            EngineState::Stream(stream) if stream.spec.phase == head.phase => stream.request(head, payload),
            _ if head.response || takes_none => cx.shared.counters.duplicates += 1,
            _ => self.hold(cx, head, payload),
        }
    }

    pub fn handle_timeout(&mut self, now: Time, plan: &GroupPlan) {
        match &mut self.engine {
            EngineState::Stream(stream) => stream.handle_timeout(now, plan),
            EngineState::Remote(remote) => remote.handle_timeout(now, plan),
            _ => {}
        }
    }

    /// Does whatever can be done now. Only an operation within the group's lanes is `active`; one beyond them can do no
    /// more than report that it was ended.
    pub fn advance(&mut self, cx: &mut OpContext, active: bool) {
        self.wake = None;
        if active {
            self.announce(cx);
            while self.collect_work(cx) || self.start(cx) {}
        }
        self.deliver(cx);
        if active {
            self.keep_time(cx);
        }
        let is_collected = self.program.is_completed() && matches!(self.engine, EngineState::Finished);
        // P20: the tree root holds later collectives back until it hears this.
        if self.is_skewed() && is_collected && self.report(Reported::Collected) {
            cx.request(ControlRequest::Done(COLLECTED));
        }
    }

    /// P12: keeps a request until its stream begins, so that it can be answered at that moment.
    fn hold(&mut self, cx: &mut OpContext, head: &Head, payload: &[u8]) {
        let key = |segment: u32| (head.phase, head.route.map_or(0, |route| route.origin), segment);
        if !head.poll {
            // Each origin spreads one window over its targets.
            if self.early.len() < 2 * (cx.plan.window.max(cx.plan.message_window()) + cx.plan.size()) as usize {
                self.early.insert(key(head.segment), (*head, payload.to_vec()));
            }
            return;
        }
        let lost = Segments::not_held(head, payload, |segment| self.early.contains_key(&key(segment)));
        // An acknowledgment has no route, so it could not be relayed to an addressed poll's origin.
        if lost.offsets.is_empty() && head.flow != Flow::Addressed {
            cx.refuse(head, reason::RESP_NOT_READY_0);
        } else {
            cx.send(head, |response, space| response.encode(None, None, lost.bitmap(), space));
        }
    }

    /// How this member's parameters differ from those that were activated.
    fn mismatch(&self, cx: &OpContext) -> Option<Cause> {
        let cause = self.agreed.as_ref()?.params.disagreement(self.params()?, cx.rank, NO_NODE)?;
        // The members of a first phase have announced those parameters. A solo collective needs nobody to.
        let first = self.phases.as_ref().and_then(|phases| phases.activations.phases.get(&0));
        let witness =
            first.and_then(RankSet::first).filter(|_| self.agreed.is_some_and(|agreed| agreed.params.is_phased()));
        Some(Cause { node: witness.map_or(NO_NODE, |rank| cx.plan.vertex(rank).address), ..cause })
    }

    /// When the engine may act for a program that has entered: after the cost of posting.
    fn start_time(&mut self, cx: &OpContext) -> Option<Time> {
        let at = self.program.entered()? + self.overhead(cx);
        if at > cx.now {
            self.wake = earliest(self.wake, Some(at));
        }
        (at <= cx.now).then_some(at)
    }

    /// Schedules pay for each of their messages instead.
    fn overhead(&self, cx: &OpContext) -> Span {
        if self.is_accelerated() { cx.shared.config.costs.overhead } else { Span::ZERO }
    }

    /// Tells the tree root that this member has entered a skewed collective, or that it disagrees with it.
    fn announce(&mut self, cx: &mut OpContext) {
        // There is nothing to say before the post, or once the group has ended it.
        let Some(&params) = self.params().filter(|_| !matches!(self.engine, EngineState::Ended)) else { return };
        if let Some(cause) = self.mismatch(cx) {
            if self.report(Reported::Mismatch) {
                cx.request(ControlRequest::Mismatch(cause));
            }
            return;
        }
        let has_a_say = match params.skew {
            Skew::TwoPhase => true,
            Skew::Quorum => self.phases.is_none(),
            Skew::Solo => self.phases.is_none() && (params.activate == Activate::Any || params.root == cx.rank),
            _ => false,
        };
        if has_a_say && self.reported < Reported::Ready && self.start_time(cx).is_some() {
            self.reported = Reported::Ready;
            cx.request(ControlRequest::Ready(Box::new(params)));
        }
    }

    /// Starts the next piece of work if it can, and says whether it did.
    fn start(&mut self, cx: &mut OpContext) -> bool {
        let Some(agreed) = self.agreed.filter(|_| matches!(self.engine, EngineState::Waiting)) else {
            return false;
        };
        if self.helper().is_some() {
            self.start_whole(cx, &agreed);
            return true;
        }
        if agreed.params.is_phased() {
            return self.start_phase(cx, &agreed);
        }
        let ready = match agreed.params.skew {
            Skew::Solo => self.phases.is_some() && self.program.post().is_some() && self.mismatch(cx).is_none(),
            _ => self.start_time(cx).is_some(),
        };
        if ready {
            self.start_whole(cx, &agreed);
        }
        ready
    }

    fn succeed(&mut self, cx: &OpContext, outcome: Outcome) {
        self.result.get_or_insert((cx.now + self.overhead(cx), Ok(outcome)));
    }

    /// Gives the program its completion, once it has entered and the result is due.
    fn deliver(&mut self, cx: &mut OpContext) {
        match (&self.program, &self.result) {
            (ProgramState::Entered { .. }, &Some((at, _))) if at > cx.now => self.wake = earliest(self.wake, Some(at)),
            (ProgramState::Entered { .. }, Some(_)) => self.complete(cx),
            _ => {}
        }
    }

    fn complete(&mut self, cx: &mut OpContext) {
        self.take_share(cx);
        let mismatch = self.mismatch(cx);
        let (ProgramState::Entered { post, at: entered }, Some((_, mut result))) =
            (replace(&mut self.program, ProgramState::Completed), self.result.take())
        else {
            unreachable!("a completion needs a program that waits, and a result");
        };
        if let Some(cause) = mismatch.filter(|_| result.is_ok()) {
            // P15: the others finished without this member, and with other parameters.
            let reason = AbortReason { all: false, cause, missing: RankSet::new() };
            result = Err(cx.shared.error(cx.now, cx.plan, cx.rank, reason));
        }
        let Post { group, token, input, output, .. } = *post;
        tracing::debug!(group, collective = cx.collective, ok = result.is_ok(), "completed");
        let completion = Completion { group, token, entered, done: cx.now, result, input, output };
        match cx.plan.is_subgroup {
            true => cx.shared.finished_shares.push_back((cx.collective, completion)),
            false => cx.shared.events.push_back(Event::Completed(Box::new(completion))),
        }
    }

    /// Has the group checked for dead nodes now and then (P17), and ends the wait at the timeout (P16).
    fn keep_time(&mut self, cx: &mut OpContext) {
        let program_waits = self.result.is_none() && self.program.entered().is_some();
        let engine_waits = self.engine.is_working() || !self.engine.is_over() && self.program.is_completed();
        if !program_waits && !engine_waits {
            self.timer = None;
            return;
        }
        let (now, timers) = (cx.now, cx.plan.timers);
        let params = self.params().copied();
        let timer =
            self.timer.get_or_insert(WaitTimer { since: now, next_keepalive: now + timers.ping_interval(), alarms: 0 });
        // An engine that works on its own has nobody to report a timeout to, and stops watching by then.
        if !program_waits && now >= timer.since + timers.timeout {
            return;
        }
        if now >= timer.next_keepalive {
            timer.next_keepalive = now + timers.ping_interval();
            cx.request(ControlRequest::Keepalive(params.map(Box::new)));
            if program_waits && cx.shared.offload.is_computing(cx.context(), cx.collective) {
                (timer.since, timer.alarms) = (now, 0);
                cx.request(ControlRequest::Busy);
            }
        }
        self.wake = earliest(self.wake, Some(timer.next_keepalive));
        if !program_waits {
            return;
        }
        let alarms = [
            (timers.last_call(), ControlRequest::LastCall),
            (timers.overdue(), ControlRequest::Overdue),
            (timers.timeout, ControlRequest::GiveUp),
        ];
        for (after, request) in alarms.into_iter().skip(timer.alarms) {
            if now < timer.since + after {
                self.wake = earliest(self.wake, Some(timer.since + after));
                break;
            }
            timer.alarms += 1;
            cx.request(request);
        }
    }
}
