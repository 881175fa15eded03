//! The endpoint as a node: it sorts commands and packets out to its contexts, its memory and its offload engine, and
//! lets them take turns at the port.

use std::ops::Range;
use std::sync::Arc;

use genz_collective::{Counters, GroupPlan, destination_context};
use genz_fabric::flow::FlowRequest;
use genz_fabric::routes::Routes;
use genz_fabric::time::earliest;
use genz_fabric::topology::Topology;
use genz_fabric::{Node, Time};
use genz_wire::ack::{Ack, reason};
use genz_wire::collective::{Acked, Collective};
use genz_wire::memory::{LdmReadResponse, ReadResponse};
use genz_wire::train::{self, Train};
use genz_wire::{Class, Header, MAX_PACKET, Packet};

use crate::context::{Context, Traffic};
use crate::context_table::ContextTable;
use crate::memory::TransferId;
use crate::messages::Direction;
use crate::offload::{self, NO_CHANNEL};
use crate::ports::Ports;
use crate::shared::{Config, Shared};
use crate::{Buffer, Command, Envelope, Error, Event, Post};

/// One endpoint, with its contexts in any number of groups.
pub struct Endpoint {
    contexts: ContextTable,
    shared: Shared,
    /// Who is asked first for the next packet: a context by its index, then the registry, then the offload engine.
    turn: usize,
    /// Once it has joined a group, if it has several links.
    ports: Option<Box<Ports>>,
}

impl Endpoint {
    /// An endpoint of `topology` that is in no group yet.
    pub fn new(topology: Arc<Topology>, config: Config) -> Self {
        Self { contexts: ContextTable::default(), shared: Shared::new(topology, config), turn: 0, ports: None }
    }

    /// What it has done so far.
    pub fn counters(&self) -> Counters {
        let (mut counters, engine) = (self.shared.counters, self.shared.offload.counters());
        (counters.busy_ps, counters.blocked_ps) = (engine.busy_ps, engine.blocked_ps);
        (counters.sent, counters.received) = (counters.sent + engine.sent, counters.received + engine.received);
        counters.retransmissions += engine.retransmissions;
        counters.polls += engine.polls + self.contexts.repeats;
        counters
    }

    /// Whether nothing is running, held for a late program, or unanswered.
    pub fn is_idle(&self) -> bool {
        let Shared { offload, registry, encoded, .. } = &self.shared;
        self.ports.iter().all(|ports| ports.is_idle())
            && offload.is_idle()
            && registry.is_idle()
            && encoded.is_empty()
            && self.contexts.iter().all(Context::is_idle)
    }

    /// What each open collective waits for here, in words.
    pub fn waits(&self) -> Vec<String> {
        self.contexts.iter().flat_map(|context| context.waits(&self.shared.offload)).collect()
    }

    /// A command may cross the group's end on its way, and then does nothing.
    fn with_group<T>(&mut self, group: u32, command: impl FnOnce(&mut Context, &mut Shared) -> T) -> Option<T> {
        Some(self.contexts.update(self.contexts.in_group(group)?, |context| command(context, &mut self.shared)))
    }

    #[inline]
    fn with_id<T>(&mut self, id: u32, change: impl FnOnce(&mut Context, &mut Shared) -> T) -> Option<T> {
        Some(self.contexts.update(self.contexts.with_id(id)?, |context| change(context, &mut self.shared)))
    }

    fn join(&mut self, now: Time, plan: Arc<GroupPlan>, rank: u32) {
        debug_assert!(rank < plan.size(), "an endpoint is a member, never an inner vertex");
        if let Some(index) = self.contexts.in_group(plan.id).filter(|_| plan.handover.is_some()) {
            return self.contexts.update(index, |context| context.resume(now, plan, &mut self.shared));
        }
        self.leave(now, plan.id);
        let (topology, node) = (&self.shared.topology, plan.vertex(rank).node);
        if self.ports.is_none() && topology.is_multihomed(node) {
            let intact = || Arc::clone(&*plan.shared.get("routes", || Routes::new(Arc::clone(topology))));
            let routes = self.shared.health.as_ref().map_or_else(intact, |health| health.routes(topology));
            self.shared.offload.reroute(Arc::clone(&routes));
            self.ports = Some(Box::new(Ports::new(node, routes)));
        }
        let context = Context::new(Arc::clone(&plan), rank);
        self.shared.offload.join(context.id(), plan, rank);
        self.contexts.insert(context);
    }

    fn leave(&mut self, now: Time, group: u32) {
        // A join leaves first, in case the group's id is being used again.
        let Some(mut context) = self.contexts.in_group(group).map(|index| self.contexts.remove(index)) else { return };
        context.fail(now, Error::NoSuchGroup(group), &mut self.shared);
        self.shared.requests.clear();
        self.shared.offload.leave(context.id());
    }

    fn post(&mut self, now: Time, mut post: Box<Post>) {
        let accepted = self.contexts.in_group(post.group).ok_or(Error::NoSuchGroup(post.group));
        let timing_only = self.shared.config.timing_only;
        match accepted.and_then(|index| Ok((index, self.contexts[index].accept(&mut post, timing_only)?))) {
            Ok((index, sizes)) => {
                self.contexts.update(index, |context| context.post(now, post, sizes, &mut self.shared))
            }
            Err(error) => self.shared.events.push_back(Event::Completed(Box::new(post.refused(now, error)))),
        }
    }

    /// Books a message to or from `peer`, and gives its context, its serial number and its buffer back.
    fn open_message(
        &mut self,
        now: Time,
        (group, token): (u32, u64),
        direction: Direction,
        peer: Option<u32>,
        buffer: Buffer,
    ) -> Option<(u32, u64, Buffer)> {
        let error = match self.contexts.in_group(group).map(|index| &self.contexts[index]) {
            None => Error::NoSuchGroup(group),
            Some(context) => match (context.failure(), peer.filter(|&peer| peer >= context.plan.size())) {
                (Some(failure), _) => failure.clone(),
                (None, Some(peer)) => {
                    Error::Refused(format!("there is no rank {peer} in a group of {}", context.plan.size()))
                }
                (None, None) => {
                    let id = context.id();
                    self.with_id(id, |context, _| context.watch_messages(now, true));
                    return Some((id, self.shared.messages.open(group, direction, token), buffer));
                }
            },
        };
        self.shared.events.push_back(direction.failure(group, token, error, buffer));
        None
    }

    /// Gives the group and the program's token of a message that the engine has finished.
    fn close_message(&mut self, now: Time, context: u32, serial: u64) -> Option<(u32, u64)> {
        self.with_id(context, |context, shared| {
            let token = shared.messages.close(context.plan.id, serial)?;
            context.watch_messages(now, shared.messages.any_open(context.plan.id));
            Some((context.plan.id, token))
        })?
    }

    /// Gives whether the sound train was meant for something here. Only collective packets have followers.
    #[inline]
    fn receive(&mut self, now: Time, train: Train<'_>) -> genz_wire::Result<bool> {
        let packet = train.run().first();
        match packet.class() {
            Class::Collective => {
                let packet = Collective::parse(packet)?;
                let id = destination_context(&packet.head);
                return Ok(
                    self.with_id(id, |context, shared| context.handle_train(now, &packet, train, shared)) == Some(true)
                );
            }
            Class::Ack => return Ok(self.handle_ack(now, packet, &Ack::parse(packet)?)),
            Class::WriteMsg if train.run().count() > 1 => self.shared.offload.handle_train(now, train),
            Class::WriteMsg | Class::MulticastWriteMsg => self.shared.offload.handle_packet(now, packet),
            Class::Read | Class::Write | Class::LdmRead => {
                self.shared.registry.handle_request(packet, &mut self.shared.counters)?
            }
            Class::ReadResponse => {
                let ReadResponse { header, payload, next, .. } = ReadResponse::parse(packet)?;
                return Ok(self.handle_transfer(now, &header, next, (0, payload)));
            }
            Class::LdmReadResponse => {
                let LdmReadResponse { header, offset, payload, next } = LdmReadResponse::parse(packet)?;
                return Ok(self.handle_transfer(now, &header, next, (offset, payload)));
            }
            // Where switches replicate, a member's call for its accelerator reaches the other members too.
            Class::Encap => {}
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn handle_ack(&mut self, now: Time, packet: Packet<'_>, ack: &Ack) -> bool {
        if ack.next.and_then(TransferId::from_next).is_some() {
            return ack.reason == reason::NO_ERROR && self.handle_transfer(now, &ack.header, ack.next, (0, &[]));
        }
        match ack.next.as_ref().and_then(Acked::from_next) {
            Some(acked) => {
                self.with_group(acked.group, |context, _| context.handle_ack(now, &ack.header, &acked)) == Some(true)
            }
            None => {
                self.shared.offload.handle_packet(now, packet);
                true
            }
        }
    }

    fn handle_transfer(&mut self, now: Time, header: &Header, next: Option<[u8; 16]>, data: (u32, &[u8])) -> bool {
        let Some(id) = next.and_then(TransferId::from_next) else { return false };
        self.with_id(id.context, |context, shared| context.handle_transfer(now, header, id, data, shared)) == Some(true)
    }

    #[inline]
    fn drain_offload(&mut self, now: Time) {
        loop {
            if let Some(event) = self.shared.offload.poll_event() {
                self.handle_offload_event(now, event);
            } else if self.shared.has_retired || !self.shared.finished_shares.is_empty() {
                self.serve_subgroups(now);
            } else {
                return;
            }
        }
    }

    /// Passes news between groups and their subgroups.
    fn serve_subgroups(&mut self, now: Time) {
        while let Some((collective, completion)) = self.shared.finished_shares.pop_front() {
            let is_whole = |context: &Context| context.plan.subgroups().any(|subgroup| subgroup.id == completion.group);
            if let Some(index) = self.contexts.iter().position(is_whole) {
                self.contexts.update(index, |whole| whole.finish_share(now, collective, completion, &mut self.shared));
            }
        }
        self.shared.has_retired = false;
        let news = self.contexts.iter().flat_map(|whole| {
            whole.plan.subgroups().map(|subgroup| (subgroup.id, whole.oldest(), whole.failure().cloned()))
        });
        for (group, below, failure) in Vec::from_iter(news) {
            self.with_group(group, |subgroup, shared| match failure {
                Some(error) => subgroup.fail_with_whole(now, error, shared),
                None => subgroup.pass_over(now, below, shared),
            });
        }
    }

    fn handle_offload_event(&mut self, now: Time, event: offload::Event) {
        match event {
            offload::Event::Finished { run, flags, failed } => {
                self.with_id(run.context, |context, shared| context.finish_schedule(now, run, flags, failed, shared));
            }
            offload::Event::Mismatch { context, collective, rank, signature } => {
                self.with_id(context, |context, shared| {
                    context.handle_mismatch(now, collective, rank, signature, shared)
                });
            }
            offload::Event::Share { collective, step, group, data, reduction } => {
                self.with_group(group, |subgroup, shared| {
                    subgroup.post_share(now, (collective, step), data, reduction, shared)
                });
            }
            offload::Event::Silence { context, rank, lasted } => {
                self.with_id(context, |context, shared| context.handle_silence(now, rank, lasted, shared));
            }
            offload::Event::Sent { context, token, buffer } => {
                if let Some((group, token)) = self.close_message(now, context, token) {
                    self.shared.events.push_back(Event::Sent { group, token, result: Ok(()), buffer });
                }
            }
            offload::Event::Received { context, token, from, tag, len, buffer } => {
                if let Some((group, token)) = self.close_message(now, context, token) {
                    let result = Ok(Envelope { from, tag, len });
                    self.shared.events.push_back(Event::Received { group, token, result, buffer });
                }
            }
        }
    }

    #[inline]
    fn next_packet(&mut self, now: Time, port: usize, space: &mut [u8]) -> Option<usize> {
        if self.ports.is_some() {
            return self.next_packet_among_ports(now, port, &mut space[..MAX_PACKET]);
        } else if port > 0 {
            return None;
        }
        if let Some(packet) = self.shared.encoded.pop_front() {
            space[..packet.len()].copy_from_slice(&packet);
            return Some(packet.len());
        }
        let (count, shared) = (self.contexts.len(), &mut self.shared);
        let first = if self.turn < count + 1 { self.turn + 1 } else { 0 };
        for Range { mut start, end } in [first..count + 2, 0..first] {
            loop {
                let turn = self.contexts.next_awake(start).unwrap_or(start.max(count));
                let len = match turn.checked_sub(count) {
                    _ if turn >= end => break,
                    None => self.contexts.poll(turn, |context| context.poll_transmit(now, Traffic::All, space, shared)),
                    Some(0) => shared.registry.poll_transmit(space),
                    Some(_) => shared.offload.poll_transmit(now, 0, space),
                };
                if len.is_some() {
                    self.turn = turn;
                    return len;
                }
                start = turn + 1;
            }
        }
        None
    }

    fn next_packet_among_ports(&mut self, now: Time, port: usize, space: &mut [u8]) -> Option<usize> {
        let (ports, shared) = (self.ports.as_deref_mut()?, &mut self.shared);
        shared.encoded.drain(..).for_each(|packet| ports.stage(&packet, &self.contexts));
        while let Some(len) = shared.registry.poll_transmit(space) {
            ports.stage(&space[..len], &self.contexts);
        }
        let mut start = 0;
        while let Some(index) = self.contexts.next_awake(start) {
            match self.contexts.update(index, |context| context.poll_transmit(now, Traffic::Rest, space, shared)) {
                Some(len) => ports.stage(&space[..len], &self.contexts),
                None => start = index + 1,
            }
        }
        if let Some(packet) = ports.take(port) {
            space[..packet.len()].copy_from_slice(&packet);
            return Some(packet.len());
        }
        // Turns that went round would fall into step with the other ports', so they are drawn.
        let senders = self.contexts.len() + 1;
        let first = (genz_fabric::rng::mix(shared.counters.sent) % senders as u64) as usize;
        for Range { mut start, end } in [first..senders, 0..first] {
            while start < end {
                let turn = self.contexts.next_awake(start).unwrap_or(senders - 1);
                let len = match self.contexts.get(turn).map(Context::tree_port) {
                    _ if turn >= end => None,
                    Some(tree_port) if tree_port != port => None,
                    Some(_) => {
                        self.contexts.poll(turn, |context| context.poll_transmit(now, Traffic::Streams, space, shared))
                    }
                    None => shared.offload.poll_transmit(now, port, space),
                };
                if len.is_some() {
                    return len;
                }
                start = turn + 1;
            }
        }
        None
    }
}

impl Node for Endpoint {
    type Control = Command;
    type Event = Event;

    #[inline]
    fn handle_packet(&mut self, now: Time, packet: &[u8]) {
        match Packet::new(packet) {
            Ok(packet) => self.handle_train(now, packet.into()),
            Err(error) => self.shared.counters.arrived(1, Err(error)),
        }
    }

    #[inline]
    fn handle_train(&mut self, now: Time, train: Train<'_>) {
        train.check(|train| {
            let count = train.map_or(1, |train| train.run().count());
            let taken = train.and_then(|train| self.receive(now, train));
            self.shared.counters.arrived(count, taken);
        });
        self.drain_offload(now);
    }

    fn handle_control(&mut self, now: Time, command: Command) {
        match command {
            Command::Join { plan, rank } => self.join(now, plan, rank),
            Command::Leave { group } => self.leave(now, group),
            Command::Post(post) => self.post(now, post),
            Command::Suspend { group } => _ = self.with_group(group, Context::suspend),
            Command::Fail { group, reason } => {
                self.with_group(group, |context, shared| context.abandon(now, reason, shared));
            }
            Command::Announce { group, cause } => _ = self.with_group(group, |context, _| context.announce(now, cause)),
            Command::Health(health) => {
                if let Some(ports) = &mut self.ports {
                    ports.routes = health.routes(&self.shared.topology);
                    self.shared.offload.reroute(Arc::clone(&ports.routes));
                }
                let before = self.shared.health.replace(health).unwrap_or_default();
                for index in 0..self.contexts.len() {
                    self.contexts.update(index, |context| context.handle_health(&before, &mut self.shared));
                }
            }
            Command::Enter { group, token } => {
                self.with_group(group, |context, shared| context.enter(now, token, shared));
            }
            Command::Abort { group, target } => {
                self.with_group(group, |context, shared| context.abort(now, target, shared));
            }
            Command::Send { group, token, to, tag, buffer } => {
                if let Some((context, serial, buffer)) =
                    self.open_message(now, (group, token), Direction::Send, Some(to), buffer)
                {
                    self.shared.offload.send(now, context, serial, to, tag, buffer);
                }
            }
            Command::Receive { group, token, from, tag, buffer } => {
                if let Some((context, serial, buffer)) =
                    self.open_message(now, (group, token), Direction::Receive, from, buffer)
                {
                    self.shared.offload.receive(now, context, serial, from, tag, buffer);
                }
            }
            Command::Compute { until } => self.shared.offload.host_busy(now, until),
        }
        self.drain_offload(now);
        debug_assert!(self.shared.requests.is_empty(), "a request to the coordinator was left behind");
    }

    fn handle_timeout(&mut self, now: Time) {
        self.shared.offload.handle_timeout(now);
        self.drain_offload(now);
        for index in self.contexts.due(now) {
            self.contexts.update(index, |context| context.handle_timeout(now, &mut self.shared));
        }
        self.drain_offload(now);
    }

    #[inline]
    fn poll_transmit(&mut self, now: Time, space: &mut [u8]) -> Option<usize> {
        self.poll_transmit_on(now, 0, space)
    }

    #[inline]
    fn poll_transmit_on(&mut self, now: Time, port: usize, space: &mut [u8]) -> Option<usize> {
        loop {
            let len = self.next_packet(now, port, space);
            self.shared.counters.sent += len.map_or(0, |len| train::count(&space[..len])) as u64;
            // What the engine finishes by transmitting can give a context more to send.
            let Some(event) = self.shared.offload.poll_event() else { return len };
            self.handle_offload_event(now, event);
            self.drain_offload(now);
            if len.is_some() {
                return len;
            }
        }
    }

    #[inline]
    fn poll_flow(&mut self) -> Option<FlowRequest> {
        self.shared.offload.poll_flow()
    }

    fn handle_flow_end(&mut self, tag: u32) {
        self.shared.offload.handle_flow_end(tag);
        if tag == NO_CHANNEL {
            self.contexts.wake_all();
        }
    }

    #[inline]
    fn poll_event(&mut self) -> Option<Event> {
        self.shared.events.pop_front()
    }

    #[inline]
    fn poll_deadline(&self) -> Option<Time> {
        earliest(self.contexts.deadline(), self.shared.offload.poll_deadline())
    }
}
