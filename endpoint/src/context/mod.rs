//! An endpoint's membership of one group: its collectives in order, and its vertex of the group's tree.

mod recovery;
mod subgroups;

use std::sync::Arc;

use genz_collective::{AbortReason, CollectiveParams, Coordinator, Directive, GroupPlan, Peer, RankSet, STILL_MOVING};
use genz_fabric::time::earliest;
use genz_fabric::{Span, Time, limits};
use genz_reduce::Flags;
use genz_schedule::algorithms;
use genz_wire::ack::reason;
use genz_wire::collective::{Acked, Cause, CauseCode, Collective, Field, Flow, Kind};
use genz_wire::multicast::Encap;
use genz_wire::train::Train;
use genz_wire::{Header, MAX_PACKET, Packet};

use crate::memory::TransferId;
use crate::offload::{Offload, Run};
use crate::operation::{EngineState, Operation};
use crate::queue::OperationQueue;
use crate::shared::{ControlRequest, OpContext, Shared};
use crate::{AbortTarget, Buffer, Error, Event, Path, Post, Sizes};

pub struct Context {
    pub plan: Arc<GroupPlan>,
    pub rank: u32,
    coordinator: Coordinator,
    queue: OperationQueue,
    /// Set once the group is of no more use here.
    failure: Option<Box<Error>>,
    knows_accelerator: bool,
    /// Whether it has told the manager that this plan's tree is broken.
    awaits_repair: bool,
    /// While the program waits for a message: when to check on the group next, and when to stop checking.
    message_watch: Option<(Time, Time)>,
    /// When a roll call last found its data at a standstill, on a fabric where something has failed.
    held_up: Option<Time>,
    /// In a subgroup: the whole group is done with all before it.
    passed_over: u64,
}

/// Which of a context's packets are asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    All,
    Streams,
    Rest,
}

impl Context {
    pub fn new(plan: Arc<GroupPlan>, rank: u32) -> Self {
        Self {
            coordinator: Coordinator::new(Arc::clone(&plan), rank),
            queue: OperationQueue::new(plan.first_collective, plan.lanes),
            failure: None,
            knows_accelerator: !plan.encapsulate,
            awaits_repair: false,
            message_watch: None,
            held_up: None,
            passed_over: 0,
            plan,
            rank,
        }
    }

    #[inline]
    pub fn id(&self) -> u32 {
        self.plan.vertex(self.rank).context
    }

    /// The port by which it hangs from the group's tree.
    pub fn tree_port(&self) -> usize {
        self.plan.vertex(self.rank).port.into()
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_deref()
    }

    pub fn repeats(&self) -> u64 {
        self.coordinator.repeats()
    }

    pub fn is_idle(&self) -> bool {
        self.coordinator.is_idle() && self.queue.all().all(|(_, operation)| operation.is_idle())
    }

    pub fn waits(&self, offload: &Offload) -> impl Iterator<Item = String> {
        let open = self.queue.active().filter(|(_, operation)| !operation.is_idle());
        let waits = open.map(|(collective, operation)| {
            let what = match operation.engine {
                EngineState::Stream(_) => {
                    return self.plan.describe_wait(collective, [self.plan.peer(self.rank, Peer::Parent)]);
                }
                EngineState::Remote(_) => "reads or writes of other members' memory",
                EngineState::Schedule => {
                    match (offload.waits_for(self.id(), collective), offload.awaits_receive(self.id())) {
                        (ranks, _) if ranks.is_empty() => "its schedule's own work",
                        (ranks, Some(limit)) => {
                            let why = format!(
                                "a send of over {limit} bytes, the eager limit, ends only when its receive is posted"
                            );
                            return format!("{}: {why}", self.plan.describe_wait(collective, ranks));
                        }
                        (ranks, None) => return self.plan.describe_wait(collective, ranks),
                    }
                }
                _ if operation.is_present() => "its next phase to be activated",
                _ => "this endpoint's own program",
            };
            format!("collective {collective} of group {} waits for {what}", self.plan.id)
        });
        waits.chain(self.coordinator.waits())
    }

    /// Checks a post, and readies its parameters and its output.
    pub fn accept(&self, post: &mut Post, timing_only: bool) -> Result<Sizes, Error> {
        if let Some(failure) = self.failure() {
            return Err(failure.clone());
        }
        let open = self.queue.posted_and_open();
        limits::OPEN_COLLECTIVES.check(open + 1).map_err(|exceeded| Error::Refused(exceeded.to_string()))?;
        post.params = post.params.normalised();
        let sizes = Sizes::of(&post.params, post.counts.as_deref(), self.rank, self.plan.size())?;
        if post.schedule.is_some() && post.params.kind == Kind::Barrier {
            return Ok(sizes);
        }
        // The parameters have passed, but the group may have to fall back to another algorithm.
        let algorithm = Path::of(&self.plan, &post.params).algorithm;
        algorithms::check(algorithm, post.params.kind, self.plan.size(), post.params.count)
            .map_err(|refusal| Error::Refused(refusal.to_string()))?;
        if sizes.input > 0 && post.input.len() != sizes.input {
            let (rank, kind, needed, given) = (self.rank, post.params.kind, sizes.input, post.input.len());
            return Err(Error::Refused(format!("rank {rank} must give {needed} bytes to this {kind}, not {given}")));
        }
        if post.output.len() != sizes.output {
            post.output = Buffer::zeroed(sizes.output, timing_only);
        }
        Ok(sizes)
    }

    pub fn post(&mut self, now: Time, post: Box<Post>, sizes: Sizes, shared: &mut Shared) {
        // P2: collectives are numbered in the order of posting.
        self.post_as(now, self.queue.next, post, sizes, shared);
    }

    fn post_as(&mut self, now: Time, collective: u64, post: Box<Post>, sizes: Sizes, shared: &mut Shared) {
        self.queue.next = self.queue.next.max(collective + 1);
        tracing::debug!(group = self.plan.id, collective, kind = %post.params.kind, count = post.params.count, "posted");
        self.coordinator.note_started(collective);
        self.update(now, collective, shared, |operation, cx| operation.post(cx, post, sizes));
        self.check_tree(false, shared);
    }

    pub fn enter(&mut self, now: Time, token: u64, shared: &mut Shared) {
        if let Some(collective) = self.queue.find(|posted| posted == token) {
            self.update(now, collective, shared, |operation, _| operation.enter(now));
        }
    }

    pub fn abort(&mut self, now: Time, target: AbortTarget, shared: &mut Shared) {
        let collective = match target {
            AbortTarget::Token(token) => self.queue.find(|posted| posted == token),
            AbortTarget::Oldest => self.queue.find(|_| true).or(Some(self.queue.next)),
            AbortTarget::All => {
                self.coordinator.request_abort_all(now, &self.queue);
                None
            }
        };
        if let Some(collective) = collective {
            self.coordinator.request_abort(now, collective, self.coordinator.cause(CauseCode::Requested), &self.queue);
        }
        self.settle(now, shared);
    }

    /// Ends every collective, now and to come.
    pub fn fail(&mut self, now: Time, error: Error, shared: &mut Shared) {
        if self.failure.is_some() {
            return;
        }
        for (collective, operation) in self.queue.all_mut() {
            let cx = &mut OpContext { now, plan: &self.plan, rank: self.rank, collective, shared };
            if matches!(error, Error::NoSuchGroup(_)) {
                // There will be no group for a program to enter later.
                operation.enter(now);
            }
            operation.end(cx, error.clone());
            operation.advance(cx, false);
        }
        if let Error::Ended { reason, diagnosis } = &error
            && (reason.cause.code == CauseCode::Unreachable || !diagnosis.failed.is_empty())
        {
            shared.events.push_back(Event::GroupFailed { group: self.plan.id, reason: reason.clone() });
        }
        shared.has_retired |= self.plan.split.is_some();
        // Otherwise the engine would poll the dead for ever.
        shared.offload.leave(self.id());
        shared.messages.fail(self.plan.id, &error, &mut shared.events);
        (self.failure, self.message_watch) = (Some(Box::new(error)), None);
    }

    /// Has the group checked for dead nodes. If the tree finds none, it is the way to `rank` that has failed.
    pub fn handle_silence(&mut self, now: Time, rank: u32, lasted: Span, shared: &mut Shared) {
        self.coordinator.keepalive(now, self.queue.next, None);
        if lasted >= self.plan.timers.give_up + self.plan.timers.ping_interval() * 2 {
            self.request_abort(
                now,
                self.queue.oldest(),
                self.coordinator.cause_at(CauseCode::Unreachable, rank),
                shared,
            );
        }
    }

    /// Keeps an eye on the group while the program waits for messages, for at most one timeout.
    pub fn watch_messages(&mut self, now: Time, waiting: bool) {
        let timers = self.plan.timers;
        let next = self.message_watch.map_or(now + timers.ping_interval(), |(next, _)| next);
        self.message_watch = waiting.then_some((next, now + timers.timeout));
    }

    /// Takes the train that `packet` leads, and gives whether it is from a neighbour in this group.
    #[inline]
    pub fn handle_train<'a>(
        &mut self,
        now: Time,
        packet: &Collective<'a>,
        train: Train<'a>,
        shared: &mut Shared,
    ) -> bool {
        let head = &packet.head;
        // P1: a stranger's packet changes nothing, and gets no answer.
        let Some(peer) = self.plan.admit(head, self.rank) else { return false };
        if self.coordinator.is_suspended() {
            return false;
        }
        self.knows_accelerator = true;
        if head.flow == Flow::Notice {
            if matches!(head.kind, Kind::Abort | Kind::RollCall) {
                self.note_movement(now, shared);
            }
            train.for_each(packet, |packet| {
                self.coordinator.handle_packet(now, peer, packet, &self.queue);
                self.settle(now, shared);
            });
            return true;
        }
        let collective = self
            .coordinator
            .unwrap_collective(head.collective)
            .filter(|_| peer == Peer::Parent && self.plan.is_accelerated());
        let Some(collective) = collective else { return false };
        let cx = &mut OpContext { now, plan: &self.plan, rank: self.rank, collective, shared };
        let operation = if head.response {
            self.queue.get_mut(collective)
        } else if self.failure.is_some() || self.coordinator.is_ended(collective) {
            // P9: every request gets a final answer.
            train.for_each(packet, |packet| cx.refuse(&packet.head, reason::PKT_EXE_ABORT));
            return true;
        } else {
            self.queue.open(collective)
        };
        let Some(operation) = operation else {
            shared.counters.duplicates += train.run().count() as u64;
            return true;
        };
        operation.handle_train(cx, packet, train);
        if operation.engine.is_done() {
            self.update(now, collective, shared, |_, _| {});
        }
        true
    }

    /// Gives whether the acknowledgment is from a neighbour in this group. It is only ever a sign of life.
    pub fn handle_ack(&mut self, now: Time, header: &Header, acked: &Acked) -> bool {
        let peer = self.plan.admit_ack(header, acked, self.rank);
        peer.inspect(|&peer| self.coordinator.handle_ack(now, peer)).is_some()
    }

    /// Takes the answer to a read or a write.
    pub fn handle_transfer(
        &mut self,
        now: Time,
        header: &Header,
        id: TransferId,
        data: (u32, &[u8]),
        shared: &mut Shared,
    ) -> bool {
        let collective = self.coordinator.unwrap_collective(id.collective);
        let collective = collective.filter(|_| (id.epoch, header.akey) == (self.plan.epoch, self.plan.akey));
        let Some(collective) = collective.filter(|_| !self.coordinator.is_suspended()) else { return false };
        if let Some(EngineState::Remote(remote)) = self.queue.get_mut(collective).map(|operation| &mut operation.engine)
        {
            remote.response(now, &self.plan, header, id, data.0, data.1);
            if remote.is_done() {
                self.update(now, collective, shared, |_, _| {});
            }
        }
        true
    }

    pub fn finish_schedule(&mut self, now: Time, run: Run, flags: Flags, failed: bool, shared: &mut Shared) {
        let collective = run.collective;
        if failed {
            // The others must not wait for its messages; the abort reason is then this member's completion too.
            return self.request_abort(now, collective, self.coordinator.cause(CauseCode::Mismatch), shared);
        }
        self.update(now, collective, shared, |operation, cx| operation.finish_schedule(cx, run, flags));
    }

    /// Reports that `rank` sent a message of this collective under other parameters.
    pub fn handle_mismatch(&mut self, now: Time, collective: u64, rank: u32, signature: u32, shared: &mut Shared) {
        // The collective may have been ended since the message came.
        let Some(ours) = self.queue.get(collective).and_then(|operation| operation.params()) else {
            return;
        };
        // With equal signatures, it was the message's length that did not fit.
        let field = if ours.signature() == signature {
            Field::Count
        } else {
            CollectiveParams::differing_field(ours.signature(), signature)
        };
        let node = self.plan.vertex(self.rank).address;
        let cause = Cause { field, node, ..self.coordinator.cause_at(CauseCode::Mismatch, rank) };
        self.request_abort(now, collective, cause, shared);
    }

    pub fn handle_timeout(&mut self, now: Time, shared: &mut Shared) {
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return;
        }
        self.coordinator.handle_timeout(now, &self.queue);
        if let Some((_, until)) = self.message_watch.filter(|&(next, _)| now >= next) {
            self.coordinator.keepalive(now, self.queue.next, None);
            self.message_watch = (now < until).then_some((now + self.plan.timers.ping_interval(), until));
        }
        for (collective, operation) in self.queue.active_mut() {
            operation.handle_timeout(now, &self.plan);
            operation.advance(&mut OpContext { now, plan: &self.plan, rank: self.rank, collective, shared }, true);
        }
        self.settle(now, shared);
    }

    #[inline]
    pub fn poll_transmit(
        &mut self,
        now: Time,
        traffic: Traffic,
        space: &mut [u8],
        shared: &mut Shared,
    ) -> Option<usize> {
        // An encapsulated request leads no train.
        let space = if self.knows_accelerator { space } else { &mut space[..MAX_PACKET] };
        let len = (traffic != Traffic::Streams).then(|| self.coordinator.poll_transmit(space)).flatten();
        let len = len.or_else(|| self.poll_operations(now, traffic, space, shared))?;
        Some(if self.knows_accelerator { len } else { self.encapsulate(space, len) })
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        let own = earliest(self.coordinator.poll_deadline(), self.message_watch.map(|(next, _)| next));
        self.queue.active().fold(own, |first, (_, operation)| earliest(first, operation.deadline()))
    }

    /// The oldest running collective has the whole window, and the others share one more. None is left with nothing,
    /// since other members may be waiting for it in order to get on with the oldest.
    #[inline]
    fn poll_operations(&mut self, now: Time, traffic: Traffic, space: &mut [u8], shared: &mut Shared) -> Option<usize> {
        if self.coordinator.is_suspended() {
            return None;
        }
        let (plan, mut shares) = (&*self.plan, 1);
        for (_, operation) in self.queue.active_mut() {
            let len = match &mut operation.engine {
                EngineState::Stream(_) if traffic == Traffic::Rest => None,
                EngineState::Remote(_) if traffic == Traffic::Streams => None,
                EngineState::Stream(stream) => stream.poll_transmit(now, plan, shares, space, &mut shared.counters),
                EngineState::Remote(remote) => remote.poll_transmit(now, plan, shares, space, &mut shared.counters),
                _ => continue,
            };
            if len.is_some() {
                return len;
            }
            shares = plan.lanes;
        }
        None
    }

    /// P22: wraps the request in `space` for the group's address, leaving out what only the accelerator can tell it.
    #[cold]
    fn encapsulate(&self, space: &mut [u8], len: usize) -> usize {
        let mut inner = [0; MAX_PACKET];
        // Reads and writes of memory are not for the accelerator.
        let Ok(mut request) = Packet::new(&space[..len]).and_then(Collective::parse) else { return len };
        (request.head.header.dst, request.head.rspctxid) = (self.plan.multicast, 0);
        let (header, descriptor, cause) = (request.head.header, request.descriptor(), request.cause());
        let len = request.head.encode(descriptor.as_ref(), cause.as_ref(), request.payload, &mut inner);
        Encap { header, reliable: false, inner: &inner[..len] }.encode(space)
    }

    /// Works out whether this member's data has moved lately, which a roll call is about to ask.
    fn note_movement(&mut self, now: Time, shared: &Shared) {
        let streams = self.queue.active().filter_map(|(_, operation)| operation.engine.last_progress());
        let last = streams.chain(shared.offload.last_progress(self.id())).max();
        let is_recent = |at: Option<Time>| at.is_some_and(|at| now - at <= self.plan.timers.timeout / 4);
        // When a failure has held up one collective, the next gets going only as its own time runs out.
        self.queue.is_moving = is_recent(last) && !is_recent(self.held_up);
        self.held_up = (shared.health.is_some() && !is_recent(last)).then_some(now).or(self.held_up);
    }

    fn request_abort(&mut self, now: Time, collective: u64, cause: Cause, shared: &mut Shared) {
        self.coordinator.request_abort(now, collective, cause, &self.queue);
        self.settle(now, shared);
    }

    /// Changes one operation, and lets everything follow from that.
    fn update(
        &mut self,
        now: Time,
        collective: u64,
        shared: &mut Shared,
        change: impl FnOnce(&mut Operation, &mut OpContext),
    ) {
        self.change(now, collective, shared, change);
        self.settle(now, shared);
    }

    fn change(
        &mut self,
        now: Time,
        collective: u64,
        shared: &mut Shared,
        change: impl FnOnce(&mut Operation, &mut OpContext),
    ) {
        let active = collective <= self.queue.last_active();
        if let Some(operation) = self.queue.open(collective) {
            let cx = &mut OpContext { now, plan: &self.plan, rank: self.rank, collective, shared };
            change(operation, cx);
            operation.advance(cx, active);
        }
    }

    /// Passes requests to the coordinator and its directives back, until neither has more to say.
    fn settle(&mut self, now: Time, shared: &mut Shared) {
        loop {
            if let Some(directive) = self.coordinator.poll_directive() {
                self.apply(now, directive, shared);
            } else if let Some((collective, request)) = shared.requests.pop_front() {
                self.forward(now, collective, request, shared);
            } else if self.queue.retire(&self.plan) {
                shared.has_retired |= self.plan.split.is_some();
                if !self.coordinator.is_suspended() {
                    shared.offload.retire(self.id(), self.queue.oldest());
                }
                let newly_active = self.queue.last_active();
                if self.queue.get(newly_active).is_some() {
                    self.change(now, newly_active, shared, |_, _| {});
                }
            } else {
                return debug_assert!(self.queue.oldest() <= self.queue.next, "a collective was retired unposted");
            }
        }
    }

    fn apply(&mut self, now: Time, directive: Directive, shared: &mut Shared) {
        match directive {
            _ if self.failure.is_some() => {}
            Directive::Stop(_) => {}
            Directive::End(collective, reason) => {
                let error = shared.error(now, &self.plan, self.rank, reason);
                self.change(now, collective, shared, |operation, cx| operation.end(cx, error));
            }
            Directive::Fail(reason) => self.fail(now, shared.error(now, &self.plan, self.rank, reason), shared),
            Directive::Extend(collective) if self.queue.get(collective).is_some() => {
                self.change(now, collective, shared, |operation, _| operation.extend_timeout(now));
            }
            Directive::Extend(_) => {}
            Directive::Activate(collective, phase, params, members) => {
                self.change(now, collective, shared, |operation, cx| operation.activate(cx, phase, *params, members));
            }
            Directive::Compare(collective, theirs, origin) => {
                let ours = self.queue.params(collective).map(|ours| (ours, Some(self.rank)));
                if let Some(cause) = ours.and_then(|ours| self.coordinator.disagreement([(&theirs, origin), ours])) {
                    self.coordinator.request_abort(now, collective, cause, &self.queue);
                }
            }
        }
    }

    fn forward(&mut self, now: Time, collective: u64, request: ControlRequest, shared: &mut Shared) {
        match request {
            ControlRequest::Keepalive(_) => self.check_tree(true, shared),
            ControlRequest::Overdue | ControlRequest::GiveUp => self.note_movement(now, shared),
            _ => {}
        }
        let (coordinator, queue) = (&mut self.coordinator, &self.queue);
        let timeout = coordinator.cause(CauseCode::Timeout);
        match request {
            ControlRequest::Ready(params) => coordinator.report_ready(now, collective, *params, queue),
            ControlRequest::Done(phase) => coordinator.report_done(now, collective, phase, queue),
            ControlRequest::Keepalive(params) => coordinator.keepalive(now, collective, params.map(|params| *params)),
            ControlRequest::Busy => coordinator.report_busy(now, collective),
            ControlRequest::LastCall => coordinator.last_call(now, collective),
            ControlRequest::Overdue => coordinator.request_abort(now, collective, timeout, queue),
            ControlRequest::Mismatch(cause) => coordinator.request_abort(now, collective, cause, queue),
            // P16: not knowing how this collective ended, the member cannot safely reuse its lane.
            ControlRequest::GiveUp => {
                let cause = Cause { second: if queue.is_moving { STILL_MOVING } else { 0 }, ..timeout };
                let reason = AbortReason { all: true, cause, missing: RankSet::new() };
                self.fail(now, shared.error(now, &self.plan, self.rank, reason), shared);
            }
        }
    }
}
