//! The offload engine: it runs schedules and carries tagged messages, with no help from the program.
//!
//! It has three parts, which share only the buffers and queues of [`run`]. A program's own send or receive is a run of
//! one step.
//!
//! - The [`executor`] starts steps when the counters of [`graph`] trigger them, and charges [`costs`], or as [`loggp`] does.
//! - Each context's [`matcher`] pairs incoming messages with receives, through a [`match_list`].
//! - The [`transport`] has a [`channel`] to each peer, which cuts messages into packets in an [`outbox`] and makes them
//!   reliable with a [`window`]. A [`multicast`] goes without one.

mod bulk;
mod channel;
mod costs;
mod executor;
mod graph;
mod loggp;
mod match_list;
mod matcher;
mod multicast;
mod outbox;
#[doc(hidden)]
pub mod packet;
mod run;
#[cfg(test)]
mod tests;
mod transport;
mod window;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use genz_collective::{Counters, GroupPlan};
use genz_fabric::Time;
use genz_fabric::flow::FlowRequest;
use genz_fabric::routes::Routes;
use genz_fabric::time::earliest;
use genz_reduce::Flags;
use genz_schedule::{Action, Area, Region, StepId};
use genz_wire::message::{MulticastWriteMsg, WriteMsg};
use genz_wire::train::Train;
use genz_wire::{Class, Packet};

pub use self::bulk::NO_CHANNEL;
pub use self::costs::{Costs, EAGER_LIMIT, Execute};
use self::executor::{Executor, Request};
pub use self::loggp::LogGp;
use self::loggp::Offer;
use self::matcher::Matcher;
use self::outbox::Outgoing;
use self::packet::{Envelope, Role, Scope};
pub use self::run::{Event, Run};
use self::run::{Origin, RunState, StepEvent, StepRef};
use self::transport::Transport;
use crate::Buffer;

/// An endpoint's offload engine.
#[derive(Debug)]
pub struct Offload {
    executor: Executor,
    /// By context. Boxed, since a map makes room for eleven values and most endpoints have one.
    matchers: BTreeMap<u32, Box<Matcher>>,
    transport: Transport,
}

impl Offload {
    pub fn new(costs: Costs) -> Self {
        Self { executor: Executor::new(costs), matchers: BTreeMap::new(), transport: Transport::default() }
    }

    /// Sets whether long messages go as flows.
    pub fn with_flows(mut self, flows: bool) -> Self {
        self.transport.flows = flows.then(Box::default);
        self
    }

    /// Queues a stream's flow behind the engine's own.
    pub fn request_flow(&mut self, request: FlowRequest) {
        self.transport.request_flow(request);
    }

    #[inline]
    pub fn poll_flow(&mut self) -> Option<FlowRequest> {
        self.transport.flows.as_mut()?.pop_front()
    }

    pub fn handle_flow_end(&mut self, tag: u32) {
        self.transport.handle_flow_end(tag);
    }

    /// Takes `rank`'s place in a group, in place of any that the context had.
    pub fn join(&mut self, context: u32, plan: Arc<GroupPlan>, rank: u32) {
        self.leave(context);
        self.matchers.insert(context, Box::new(Matcher::new(plan.first_collective)));
        self.transport.groups.insert(context, (plan, rank));
    }

    /// Forgets a context, with its runs and its messages, delivered or not. Nothing is reported of them.
    pub fn leave(&mut self, context: u32) {
        let runs = self.executor.runs.active.iter().filter(|(_, state)| state.run.context == context);
        for run in runs.map(|(run, _)| run).collect::<Vec<_>>() {
            self.remove(run);
        }
        self.matchers.remove(&context);
        self.executor.leave(context);
        self.transport.leave(context);
    }

    /// Starts a run, which from then on needs nothing from its caller.
    pub fn start(&mut self, now: Time, run: Run) {
        self.launch(now, RunState::new(run, Origin::Collective));
    }

    /// Gives a step what its subgroup has summed, unless its collective has been stopped.
    pub fn finish_share(
        &mut self,
        now: Time,
        (context, collective, index): (u32, u64, StepId),
        sum: &Buffer,
        flags: Flags,
    ) {
        let running =
            self.matchers.get(&context).and_then(|matcher| matcher.running.get(&Scope::Run { collective, phase: 0 }));
        let Some(&run) = running else { return };
        let (runs, step) = (&mut self.executor.runs, StepRef { run, index });
        let into = runs.step(step).action.writes().expect("a share has its place");
        runs.active[run].write(into, 0, sum.bytes().unwrap_or_default());
        runs.active[run].flags |= flags;
        runs.ready.push_back(StepEvent::Complete(step));
        self.execute(now);
    }

    /// Stops a collective and drops its messages, now and later. Gives back the run of its last phase.
    pub fn cancel(&mut self, context: u32, collective: u64) -> Option<Run> {
        let runs = self.matchers.get_mut(&context)?.cancel(collective, &mut self.transport);
        runs.into_iter().fold(None, |_, run| Some(self.remove(run).run))
    }

    /// Drops the messages, now and later, of all collectives before `below`, none of which may be running.
    pub fn retire(&mut self, context: u32, below: u64) {
        // A group that has failed has left the engine already.
        if let Some(matcher) = self.matchers.get_mut(&context) {
            matcher.retire(below, &mut self.transport);
        }
    }

    /// Takes messages of the collectives from `first` on again, until the next [`Self::retire`].
    pub fn reopen(&mut self, context: u32, first: u64) {
        self.matchers.get_mut(&context).into_iter().for_each(|matcher| matcher.reopen(first));
    }

    /// Sends again all that these ranks have not acknowledged, without polling first.
    pub fn resend(&mut self, context: u32, is_chosen: impl Fn(u32) -> bool) {
        self.transport.resend(context, is_chosen);
    }

    /// Tells an endpoint with several links which of them lead where.
    pub fn reroute(&mut self, routes: Arc<Routes>) {
        self.transport.reroute(routes);
    }

    /// When a packet of a context last left, or was acknowledged.
    pub fn last_progress(&self, context: u32) -> Option<Time> {
        self.transport.channels_of(context).filter_map(|(_, channel)| channel.last_progress()).max()
    }

    /// The eager limit, if a longer send of a context waits for its receive to be posted.
    pub fn awaits_receive(&self, context: u32) -> Option<usize> {
        let limit = self.executor.costs.eager_limit();
        self.transport.channels_of(context).any(|(_, channel)| channel.outbox.has_parked_over(limit)).then_some(limit)
    }

    /// Whether a collective's schedule has work under way on the host's processor.
    pub fn is_computing(&self, context: u32, collective: u64) -> bool {
        let runs =
            self.matchers.get(&context).map(|matcher| matcher.running.range(Scope::phases(collective, collective)));
        runs.into_iter().flatten().any(|(_, &run)| self.executor.is_computing(run))
    }

    /// Sends a program's own message. The context must be joined, and `to` a rank of its group.
    pub fn send(&mut self, now: Time, context: u32, token: u64, to: u32, tag: u32, buffer: Buffer) {
        let action = Action::Send { to, tag, from: Region::new(Area::Input, 0, buffer.len()) };
        self.launch(now, RunState::new(Run { input: buffer, ..Run::single(context, action) }, Origin::Send(token)));
    }

    /// Receives a program's own message; `None` takes any sender or tag.
    pub fn receive(&mut self, now: Time, context: u32, token: u64, from: Option<u32>, tag: Option<u32>, into: Buffer) {
        let action = Action::Recv { from, tag, into: Region::new(Area::Output, 0, into.len()) };
        self.launch(now, RunState::new(Run { output: into, ..Run::single(context, action) }, Origin::Receive(token)));
    }

    /// The program computes until then, which delays whatever else the host's processor has to do.
    pub fn host_busy(&mut self, now: Time, until: Time) {
        self.executor.host.book(0, now, until - now);
        self.executor.computed = self.executor.computed + (until - now);
    }

    /// Takes a Write MSG, a multicast one, or an acknowledgment of one, whose `ecrc` has been checked.
    pub fn handle_packet(&mut self, now: Time, packet: Packet) {
        match packet.class() {
            Class::WriteMsg => self.transport.handle_write(now, packet, |transport, channel, label, write| {
                let (context, msgid) = (transport.channels[channel].addressing.context, write.msgid);
                if let (Role::Offer, Some(_), Some(next), &[cpu, nic]) =
                    (label.role, self.executor.costs.loggp, write.next, write.payload)
                {
                    let length = Envelope::parse(label.word, next).map_or(0, |envelope| envelope.length);
                    return self.executor.hold(now, Offer { context, channel, label, msgid, next, length }, [cpu, nic]);
                }
                joined(&mut self.matchers, context).handle_write(
                    channel,
                    (label, None),
                    write,
                    transport,
                    &mut self.executor.runs,
                );
            }),
            Class::Ack => self.transport.handle_ack(now, packet),
            Class::MulticastWriteMsg => self.handle_multicast(packet),
            _ => None,
        };
        self.execute(now);
    }

    /// Takes a train of a Write MSG, which has the effect of its packets one by one.
    pub fn handle_train(&mut self, now: Time, train: Train<'_>) {
        let Some((channel, msgid)) = self.transport.accept_train(train) else {
            return train.run().packets().for_each(|packet| self.handle_packet(now, packet));
        };
        let matcher = joined(&mut self.matchers, self.transport.channels[channel].addressing.context);
        matcher.handle_data((channel, msgid), train.payloads(), &mut self.executor.runs);
        self.execute(now);
    }

    pub fn handle_timeout(&mut self, now: Time) {
        self.transport.handle_timeout(now, &mut self.executor.runs.events);
        // On a real clock the timer is late, and costs that follow one another should not each add that delay.
        while let Some(at) = self.executor.expire(now) {
            self.execute(at);
        }
    }

    /// Encodes the next packet. Those to this endpoint itself go straight in, and use no link.
    #[inline]
    pub fn poll_transmit(&mut self, now: Time, port: usize, space: &mut [u8]) -> Option<usize> {
        loop {
            let Some((len, is_loopback)) = self.transport.poll_transmit(now, port, &mut self.executor.runs, space)
            else {
                // In the flow model a send can complete without a packet.
                (!self.executor.runs.ready.is_empty()).then(|| self.execute(now))?;
                continue;
            };
            self.execute(now);
            if !is_loopback {
                return Some(len);
            }
            self.handle_packet(now, Packet::new(&space[..len]).expect("the transport encodes whole packets"));
        }
    }

    #[inline]
    pub fn poll_event(&mut self) -> Option<Event> {
        self.executor.runs.events.pop_front()
    }

    #[inline]
    pub fn poll_deadline(&self) -> Option<Time> {
        earliest(self.transport.deadline(), self.executor.deadline())
    }

    /// Its polls, its retransmissions and its processors' time.
    pub fn counters(&self) -> Counters {
        let Executor { host, engine, computed, .. } = &self.executor;
        Counters { busy_ps: engine.busiest().max(host.busiest() - *computed).as_ps(), ..self.transport.counters }
    }

    /// The ranks that a collective's started receives and unfinished sends wait for.
    pub fn waits_for(&self, context: u32, collective: u64) -> BTreeSet<u32> {
        let mut ranks = BTreeSet::new();
        let Some(matcher) = self.matchers.get(&context) else { return ranks };
        for (&scope, &run) in matcher.running.range(Scope::phases(collective, collective)) {
            let sending = self.transport.channels.iter().filter(|(_, channel)| channel.outbox.holds(run));
            ranks.extend(sending.map(|(_, channel)| channel.rank).chain(matcher.awaited(scope, run)));
        }
        ranks
    }

    /// Whether nothing is running, waiting to be received, to be sent or to be acknowledged.
    pub fn is_idle(&self) -> bool {
        let nothing_comes = self.matchers.values().all(|matcher| matcher.is_idle());
        nothing_comes && self.executor.is_idle() && self.transport.is_idle()
    }

    fn handle_multicast(&mut self, packet: Packet) -> Option<()> {
        let write = MulticastWriteMsg::parse(packet).ok()?;
        let (context, from) = self.transport.admit_multicast(&write)?;
        joined(&mut self.matchers, context).handle_multicast(from, &write, &mut self.executor.runs)
    }

    fn launch(&mut self, now: Time, state: RunState) {
        let fits =
            self.transport.groups.get(&state.run.context).is_some_and(|(plan, _)| state.is_runnable(plan.size()));
        let matcher = self.matchers.get_mut(&state.run.context);
        let Some(matcher) = matcher.filter(|matcher| fits && !matcher.running.contains_key(&state.scope())) else {
            return self.executor.runs.events.push_back(state.into_event(true));
        };
        let (needs_nothing, run) = (state.graph.is_finished(), self.executor.insert(state));
        matcher.open(run, &mut self.transport, &mut self.executor.runs);
        if needs_nothing {
            self.finish(run);
        }
        self.execute(now);
    }

    /// Lets the executor go as far as it can.
    #[inline]
    fn execute(&mut self, now: Time) {
        while let Some(request) = self.executor.poll_request(now) {
            let Executor { runs, costs, .. } = &mut self.executor;
            match request {
                Request::Send(step) => {
                    let message = Outgoing::new(step, costs, runs, self.transport.flows.is_some());
                    self.transport.send(
                        runs.active[step.run].run.context,
                        runs.step(step).action.peer(),
                        runs.step(step).nic,
                        message,
                    );
                }
                Request::Receive(step, wanted) => {
                    let matcher = joined(&mut self.matchers, runs.active[step.run].run.context);
                    matcher.post(step, wanted, &mut self.transport, runs);
                }
                Request::Admit(Offer { context, channel, label, msgid, next, .. }, paid) => {
                    let (write, matcher) = (
                        WriteMsg { msgid, next: Some(next), ..WriteMsg::default() },
                        joined(&mut self.matchers, context),
                    );
                    matcher.handle_write(channel, (label, Some(paid)), &write, &mut self.transport, runs);
                }
                Request::Finish(run) => self.finish(run),
            }
        }
    }

    fn finish(&mut self, run: usize) {
        let event = self.remove(run).into_event(false);
        self.executor.runs.events.push_back(event);
    }

    /// Takes a run out, with every reference to it.
    fn remove(&mut self, run: usize) -> RunState {
        let state = self.executor.runs.active.remove(run);
        let matcher = joined(&mut self.matchers, state.run.context);
        matcher.running.remove(&state.scope());
        if state.graph.has_leftovers() {
            matcher.withdraw(state.scope(), run);
            self.executor.withdraw(run);
            self.transport.withdraw(run);
        }
        state
    }
}

#[inline]
fn joined(matchers: &mut BTreeMap<u32, Box<Matcher>>, context: u32) -> &mut Matcher {
    matchers.get_mut(&context).expect("a context outlives its runs and channels")
}
