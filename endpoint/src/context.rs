//! An endpoint's membership of one group: its collectives in order, and its vertex of the group's tree.

use std::sync::Arc;

use genz_collective::{AbortReason, CollectiveParams, Coordinator, Directive, GroupPlan, Peer, RankSet};
use genz_fabric::time::earliest;
use genz_fabric::{Span, Time, limits};
use genz_reduce::Flags;
use genz_schedule::algorithms;
use genz_wire::ack::reason;
use genz_wire::collective::{Acked, Cause, CauseCode, Collective, Field, Flow};
use genz_wire::multicast::Encap;
use genz_wire::train::Train;
use genz_wire::{Header, MAX_PACKET, Packet};

use crate::endpoint::Shared;
use crate::ledger::Ledger;
use crate::memory::Ticket;
use crate::offload::{Offload, Run};
use crate::operation::{Appeal, Operation, Scene, Work};
use crate::{AbortTarget, Buffer, Error, Path, Post, Sizes};

pub struct Context {
    pub plan: Arc<GroupPlan>,
    pub rank: u32,
    coordinator: Coordinator,
    ledger: Ledger,
    /// Set once the group is of no more use here.
    failure: Option<Box<Error>>,
    knows_accelerator: bool,
    /// While the program waits for a message: when to check on the group next, and when to stop checking.
    message_watch: Option<(Time, Time)>,
}

impl Context {
    pub fn new(plan: Arc<GroupPlan>, rank: u32) -> Self {
        Self {
            coordinator: Coordinator::new(Arc::clone(&plan), rank),
            ledger: Ledger::new(plan.first_collective, plan.lanes),
            failure: None,
            knows_accelerator: !plan.encapsulate,
            message_watch: None,
            plan,
            rank,
        }
    }

    #[inline]
    pub fn id(&self) -> u32 {
        self.plan.vertex(self.rank).context
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_deref()
    }

    pub fn repeats(&self) -> u64 {
        self.coordinator.repeats()
    }

    pub fn is_idle(&self) -> bool {
        self.coordinator.is_idle() && self.ledger.all().all(|(_, operation)| operation.is_idle())
    }

    pub fn waits(&self, offload: &Offload) -> impl Iterator<Item = String> {
        let open = self.ledger.active().filter(|(_, operation)| !operation.is_idle());
        let waits = open.map(|(collective, operation)| {
            let what = match operation.work {
                Work::Stream(_) => {
                    return self.plan.describe_wait(collective, [self.plan.peer(self.rank, Peer::Parent)]);
                }
                Work::Remote(_) => "reads or writes of other members' memory",
                Work::Schedule => match offload.waits_for(self.id(), collective) {
                    ranks if ranks.is_empty() => "its schedule's own work",
                    ranks => return self.plan.describe_wait(collective, ranks),
                },
                Work::Idle if operation.is_present() => "its next phase to be activated",
                Work::Idle => "this endpoint's own program",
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
        let open = self.ledger.next - self.ledger.oldest();
        limits::OPEN_COLLECTIVES.check(open + 1).map_err(|exceeded| Error::Refused(exceeded.to_string()))?;
        post.params = post.params.normalised();
        let sizes = Sizes::of(&post.params, self.rank, self.plan.size())?;
        if post.schedule.is_some() {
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
        let collective = self.ledger.next;
        self.ledger.next += 1;
        tracing::debug!(group = self.plan.id, collective, kind = %post.params.kind, count = post.params.count, "posted");
        self.coordinator.note_started(collective);
        self.visit(now, collective, shared, |operation, scene| operation.post(scene, post, sizes));
    }

    pub fn enter(&mut self, now: Time, token: u64, shared: &mut Shared) {
        if let Some(collective) = self.ledger.find(|posted| posted == token) {
            self.visit(now, collective, shared, |operation, _| operation.enter(now));
        }
    }

    pub fn abort(&mut self, now: Time, target: AbortTarget, shared: &mut Shared) {
        let collective = match target {
            AbortTarget::Token(token) => self.ledger.find(|posted| posted == token),
            AbortTarget::Oldest => self.ledger.find(|_| true).or(Some(self.ledger.next)),
            AbortTarget::All => {
                self.coordinator.request_abort_all(now, &self.ledger);
                None
            }
        };
        if let Some(collective) = collective {
            self.coordinator.request_abort(now, collective, self.coordinator.cause(CauseCode::Requested), &self.ledger);
        }
        self.settle(now, shared);
    }

    /// Ends every collective, now and to come.
    pub fn fail(&mut self, now: Time, error: Error, shared: &mut Shared) {
        if self.failure.is_some() {
            return;
        }
        for (collective, operation) in self.ledger.all_mut() {
            let scene = &mut Scene { now, plan: &self.plan, rank: self.rank, collective, shared };
            if matches!(error, Error::NoSuchGroup(_)) {
                // There will be no group for a program to enter later.
                operation.enter(now);
            }
            operation.end(scene, error.clone());
            operation.advance(scene, false);
        }
        shared.messages.fail(self.plan.id, &error, &mut shared.events);
        (self.failure, self.message_watch) = (Some(Box::new(error)), None);
    }

    /// Has the group checked for dead nodes. If the tree finds none, it is the way to `rank` that has failed.
    pub fn note_silence(&mut self, now: Time, rank: u32, lasted: Span, shared: &mut Shared) {
        self.coordinator.keepalive(now, self.ledger.next, None);
        if lasted >= self.plan.timers.give_up + self.plan.timers.ping_interval() * 2 {
            self.object(now, self.ledger.oldest(), self.coordinator.cause_at(CauseCode::Unreachable, rank), shared);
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
        let Some(peer) = self.plan.admit(head, self.rank) else { return false };
        self.knows_accelerator = true;
        if head.flow == Flow::Notice {
            train.for_each(packet, |packet| {
                self.coordinator.handle_packet(now, peer, packet, &self.ledger);
                self.settle(now, shared);
            });
            return true;
        }
        let collective = self
            .coordinator
            .unwrap_collective(head.collective)
            .filter(|_| peer == Peer::Parent && self.plan.is_accelerated());
        let Some(collective) = collective else { return false };
        let scene = &mut Scene { now, plan: &self.plan, rank: self.rank, collective, shared };
        let operation = if head.response {
            self.ledger.get_mut(collective)
        } else if self.failure.is_some() || self.coordinator.is_ended(collective) {
            train.for_each(packet, |packet| scene.refuse(&packet.head, reason::PKT_EXE_ABORT));
            return true;
        } else {
            self.ledger.open(collective)
        };
        let Some(operation) = operation else {
            shared.counters.duplicates += train.run().count() as u64;
            return true;
        };
        operation.handle_train(scene, packet, train);
        if operation.work.is_done() {
            self.visit(now, collective, shared, |_, _| {});
        }
        true
    }

    /// Gives whether the acknowledgment is from a neighbour in this group. It is only ever a sign of life.
    pub fn take_ack(&mut self, now: Time, header: &Header, acked: &Acked) -> bool {
        let peer = self.plan.admit_ack(header, acked, self.rank);
        peer.inspect(|&peer| self.coordinator.handle_ack(now, peer)).is_some()
    }

    /// Takes the answer to a read or a write.
    pub fn take_transfer(
        &mut self,
        now: Time,
        header: &Header,
        ticket: Ticket,
        data: (u32, &[u8]),
        shared: &mut Shared,
    ) -> bool {
        let collective = self.coordinator.unwrap_collective(ticket.collective);
        let collective = collective.filter(|_| (ticket.epoch, header.akey) == (self.plan.epoch, self.plan.akey));
        let Some(collective) = collective else { return false };
        if let Some(Work::Remote(remote)) = self.ledger.get_mut(collective).map(|operation| &mut operation.work) {
            remote.response(now, &self.plan, header.src, ticket, data.0, data.1);
            if remote.is_done() {
                self.visit(now, collective, shared, |_, _| {});
            }
        }
        true
    }

    pub fn finish_schedule(&mut self, now: Time, run: Run, flags: Flags, failed: bool, shared: &mut Shared) {
        let collective = run.collective;
        if failed {
            // The others must not wait for its messages; the verdict is then this member's completion too.
            return self.object(now, collective, self.coordinator.cause(CauseCode::Mismatch), shared);
        }
        self.visit(now, collective, shared, |operation, scene| operation.finish_schedule(scene, run, flags));
    }

    /// Reports that `rank` sent a message of this collective under other parameters.
    pub fn object_to_message(&mut self, now: Time, collective: u64, rank: u32, signature: u32, shared: &mut Shared) {
        let Some(ours) = self.ledger.get(collective).and_then(|operation| operation.params()) else {
            return;
        };
        // With equal signatures, it was the message's length that did not fit.
        let field = if ours.signature() == signature {
            Field::Count
        } else {
            CollectiveParams::differing_field(ours.signature(), signature)
        };
        self.object(now, collective, Cause { field, ..self.coordinator.cause_at(CauseCode::Mismatch, rank) }, shared);
    }

    pub fn handle_timeout(&mut self, now: Time, shared: &mut Shared) {
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return;
        }
        self.coordinator.handle_timeout(now, &self.ledger);
        if let Some((_, until)) = self.message_watch.filter(|&(next, _)| now >= next) {
            self.coordinator.keepalive(now, self.ledger.next, None);
            self.message_watch = (now < until).then_some((now + self.plan.timers.ping_interval(), until));
        }
        for (collective, operation) in self.ledger.active_mut() {
            operation.handle_timeout(now, &self.plan);
            operation.advance(&mut Scene { now, plan: &self.plan, rank: self.rank, collective, shared }, true);
        }
        self.settle(now, shared);
    }

    #[inline]
    pub fn poll_transmit(&mut self, now: Time, space: &mut [u8], shared: &mut Shared) -> Option<usize> {
        // An encapsulated request leads no train.
        let space = if self.knows_accelerator { space } else { &mut space[..MAX_PACKET] };
        let len = self.coordinator.poll_transmit(space).or_else(|| self.poll_operations(now, space, shared))?;
        Some(if self.knows_accelerator { len } else { self.encapsulate(space, len) })
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        let own = earliest(self.coordinator.poll_deadline(), self.message_watch.map(|(next, _)| next));
        self.ledger.active().fold(own, |first, (_, operation)| earliest(first, operation.deadline()))
    }

    /// The oldest running collective has the whole window, and the others share one more. None is left with nothing,
    /// since other members may be waiting for it in order to get on with the oldest.
    #[inline]
    fn poll_operations(&mut self, now: Time, space: &mut [u8], shared: &mut Shared) -> Option<usize> {
        let (plan, mut width) = (&*self.plan, self.plan.window);
        for (_, operation) in self.ledger.active_mut() {
            let len = match &mut operation.work {
                Work::Stream(stream) => stream.poll_transmit(now, plan, width, space, &mut shared.counters),
                Work::Remote(remote) => remote.poll_transmit(now, plan, width, space, &mut shared.counters),
                Work::Idle | Work::Schedule => continue,
            };
            if len.is_some() {
                return len;
            }
            width = (plan.window / plan.lanes).max(1);
        }
        None
    }

    /// Wraps the request in `space` for the group's address, leaving out what only the accelerator can tell it.
    #[cold]
    fn encapsulate(&self, space: &mut [u8], len: usize) -> usize {
        let mut inner = [0; MAX_PACKET];
        let Ok(mut request) = Packet::new(&space[..len]).and_then(Collective::parse) else { return len };
        (request.head.header.dst, request.head.rspctxid) = (self.plan.multicast, 0);
        let (header, descriptor, cause) = (request.head.header, request.descriptor(), request.cause());
        let len = request.head.encode(descriptor.as_ref(), cause.as_ref(), request.payload, &mut inner);
        Encap { header, reliable: false, inner: &inner[..len] }.encode(space)
    }

    fn object(&mut self, now: Time, collective: u64, cause: Cause, shared: &mut Shared) {
        self.coordinator.request_abort(now, collective, cause, &self.ledger);
        self.settle(now, shared);
    }

    /// Changes one operation, and lets everything follow from that.
    fn visit(
        &mut self,
        now: Time,
        collective: u64,
        shared: &mut Shared,
        change: impl FnOnce(&mut Operation, &mut Scene<'_>),
    ) {
        self.change(now, collective, shared, change);
        self.settle(now, shared);
    }

    fn change(
        &mut self,
        now: Time,
        collective: u64,
        shared: &mut Shared,
        change: impl FnOnce(&mut Operation, &mut Scene<'_>),
    ) {
        let active = collective <= self.ledger.last_active();
        if let Some(operation) = self.ledger.open(collective) {
            let scene = &mut Scene { now, plan: &self.plan, rank: self.rank, collective, shared };
            change(operation, scene);
            operation.advance(scene, active);
        }
    }

    /// Passes appeals to the coordinator and its orders back, until neither has more to say.
    fn settle(&mut self, now: Time, shared: &mut Shared) {
        loop {
            if let Some(directive) = self.coordinator.poll_directive() {
                self.obey(now, directive, shared);
            } else if let Some((collective, appeal)) = shared.appeals.pop_front() {
                self.pass_on(now, collective, appeal, shared);
            } else if self.ledger.retire() {
                shared.offload.retire(self.id(), self.ledger.oldest());
                let newly_active = self.ledger.last_active();
                if self.ledger.get(newly_active).is_some() {
                    self.change(now, newly_active, shared, |_, _| {});
                }
            } else {
                return;
            }
        }
    }

    fn obey(&mut self, now: Time, directive: Directive, shared: &mut Shared) {
        match directive {
            _ if self.failure.is_some() => {}
            Directive::Stop(_) => {}
            Directive::End(collective, verdict) => {
                let error = Error::ended(&shared.topology, verdict);
                self.change(now, collective, shared, |operation, scene| operation.end(scene, error));
            }
            Directive::Fail(verdict) => {
                self.fail(now, Error::ended(&shared.topology, verdict), shared);
                // Otherwise the engine would poll the dead for ever.
                shared.offload.leave(self.id());
            }
            Directive::Activate(collective, phase, params, members) => {
                self.change(now, collective, shared, |operation, scene| {
                    operation.activate(scene, phase, *params, members)
                });
            }
            Directive::Compare(collective, theirs) => {
                let ours = self.ledger.params(collective);
                if let Some(cause) =
                    ours.and_then(|ours| self.coordinator.disagreement((&theirs, None), (ours, self.rank)))
                {
                    self.coordinator.request_abort(now, collective, cause, &self.ledger);
                }
            }
        }
    }

    fn pass_on(&mut self, now: Time, collective: u64, appeal: Appeal, shared: &mut Shared) {
        let (coordinator, host) = (&mut self.coordinator, &self.ledger);
        let timeout = coordinator.cause(CauseCode::Timeout);
        match appeal {
            Appeal::Ready(params) => coordinator.report_ready(now, collective, *params, host),
            Appeal::Done(phase) => coordinator.report_done(now, collective, phase, host),
            Appeal::Watch(params) => coordinator.keepalive(now, collective, params.map(|params| *params)),
            Appeal::LastCall => coordinator.last_call(now, collective),
            Appeal::Overdue => coordinator.request_abort(now, collective, timeout, host),
            Appeal::Mismatch(cause) => coordinator.request_abort(now, collective, cause, host),
            // Not knowing how this collective ended, the member cannot safely reuse its lane.
            Appeal::GiveUp => {
                let verdict = AbortReason { all: true, cause: timeout, missing: RankSet::new() };
                self.fail(now, Error::ended(&shared.topology, verdict), shared);
            }
        }
    }
}
