//! The loop of one process: an endpoint, an accelerator on a real link, or a switch with the accelerator inside it.
//!
//! A turn is one wait, one batched receive and one batched send, whatever the number of ports.

use std::io;
use std::sync::Arc;

use genz_fabric::driver::{Config, Event};
use genz_fabric::routes::Routes;
use genz_fabric::switch::Switch;
use genz_fabric::time::earliest;
use genz_fabric::topology::{NodeKind, Port, Topology};
use genz_fabric::{NodeId, Span, Time};
use genz_wire::frame;

use crate::channel::Channel;
use crate::courtesy::Courtesy;
use crate::device::Batch;
use crate::error::{Context, Error};
use crate::home::Home;
use crate::links::Links;
use crate::message::{Change, Counters, Order, Report};
use crate::poller::{LinuxNode, Patience, Poller, Source};
use crate::ports::Ports;
use crate::recording::Recorder;
use crate::relay::Relay;
use crate::wiring::Attachment;
use crate::{Clock, process};

/// After sending this much, a node looks at what has come in before it sends more.
const TURN_BYTES: usize = 512 << 10;
/// The longest that a busy node goes without looking for orders.
const EPOLL_INTERVAL: Span = Span::from_us(4_000);
/// A turn that moves less than this is spent mostly on system calls, not on the bytes.
const BRIEF_BYTES: usize = 8 << 10;
const CHANNEL: Source = Source::Channel(0);

/// What every process of a fabric starts from.
pub(crate) struct Common<'a> {
    pub routes: Arc<Routes>,
    pub config: &'a Config,
    pub clock: Clock,
    /// The node of each process on this host.
    pub processes: &'a [NodeId],
    /// For each node, the process that runs it, if it is on this host.
    pub process_of: &'a [Option<usize>],
}

/// Runs `node` until it is killed or the supervisor has gone.
pub(crate) fn run<N: LinuxNode>(
    common: &Common,
    node: NodeId,
    attachments: Vec<Attachment>,
    mut channel: Channel,
    make: impl FnOnce(NodeId) -> N,
) {
    let last_word = match Station::new(common, node, attachments, &channel, make) {
        Ok(mut station) => match station.serve(&mut channel) {
            Ok(()) => Report::<N::Event>::Stopped(station.counters()),
            Err(error) => Report::Failed(Error::new(error)),
        },
        Err(error) => Report::Failed(error),
    };
    // If this fails, nobody is left to tell.
    let _ = channel.push(&last_word).and_then(|()| channel.drain());
}

struct Station<N> {
    node: NodeId,
    topology: Arc<Topology>,
    clock: Clock,
    poller: Poller,
    courtesy: Courtesy,
    /// When to look at more than the links again.
    next_epoll: Time,
    /// Bytes of frames that came in this turn.
    taken: usize,
    /// The endpoint or accelerator, until it is killed.
    resident: Option<N>,
    resident_id: NodeId,
    relay: Option<Relay>,
    links: Links,
    /// For each port, whether its peer is on another host.
    leaves_host: Vec<bool>,
    /// Latest first.
    changes: Vec<(Time, Change)>,
    stopped: bool,
}

impl<N: LinuxNode> Station<N> {
    fn new(
        common: &Common,
        node: NodeId,
        attachments: Vec<Attachment>,
        channel: &Channel,
        make: impl FnOnce(NodeId) -> N,
    ) -> Result<Self, Error> {
        let (topology, config) = (common.routes.topology().clone(), common.config);
        let ends = topology.ports(node);
        let headers = ends.iter().map(|port| frame::header(topology.mac(port.peer), topology.mac(node))).collect();
        let ports =
            Ports::open(attachments, headers, config.packets_per_frame.map_or(usize::MAX, |most| most as usize))?;
        let mut poller = Poller::new(common.clock).context("make an epoll set")?;
        ports.watch(&mut poller).and_then(|()| poller.add(channel, CHANNEL)).context("watch the links")?;

        let relay = (topology.kind(node) == NodeKind::Switch).then(|| {
            let inner_port = ends.iter().position(|port| topology.link(port.link).internal);
            Relay::new(Switch::new(common.routes.clone(), node, config.replicate), inner_port)
        });
        let resident_id = relay.as_ref().map_or(Some(node), |relay| relay.inner_port.map(|port| ends[port].peer));
        let mut resident = resident_id.map(make);
        resident.iter_mut().try_for_each(|resident| resident.start(poller.watcher())).map_err(Error::new)?;
        Ok(Self {
            node,
            clock: common.clock,
            poller,
            courtesy: Courtesy::new(Home::of(node, common.processes, &topology)),
            next_epoll: Time::ZERO,
            taken: 0,
            resident,
            resident_id: resident_id.unwrap_or(node),
            relay,
            links: Links::new(&topology, ends, config, ports),
            leaves_host: ends.iter().map(|port| common.process_of[port.peer.0 as usize].is_none()).collect(),
            changes: Vec::new(),
            stopped: false,
            topology,
        })
    }

    fn serve(&mut self, channel: &mut Channel) -> io::Result<()> {
        let (pid, buffer_bytes) = (process::outside_pid()?, self.links.ports.buffer_bytes());
        channel.push(&Report::<N::Event>::Ready { pid, buffer_bytes })?;
        process::stop_preempting();
        let (mut batch, mut ready) = (Batch::new(), Vec::new());
        let mut now = self.clock.now();
        while !self.stopped {
            let (sent, more_at) = self.transmit(now);
            self.report(channel)?;
            channel.flush(&self.poller, CHANNEL)?;
            let deadline = earliest(more_at, self.deadline()).unwrap_or(Time::NEVER);
            let is_brief = sent + std::mem::take(&mut self.taken) < BRIEF_BYTES;
            self.wait(now, deadline, &mut ready, &mut batch)?;

            let began = std::mem::replace(&mut now, self.clock.now());
            self.courtesy.note(began, now, is_brief);
            self.apply_changes(now, channel)?;
            // Orders go first: a packet may be about a group that the order makes.
            if ready.contains(&CHANNEL) {
                self.obey(channel)?;
                self.courtesy.forget();
                now = self.clock.now();
            }
            for &source in &ready {
                match (source, &mut self.resident) {
                    _ if self.stopped => {}
                    (Source::Device(device), _) => self.receive(now, device, &mut batch)?,
                    (Source::Node(token), Some(resident)) => resident.handle_ready(now, token),
                    _ => {}
                }
            }
            // After the packets, so that an answer which waited for this process to be run is not taken for lost.
            if let Some(resident) = &mut self.resident
                && resident.poll_deadline().is_some_and(|deadline| deadline <= now)
            {
                resident.handle_timeout(now);
            }
        }
        self.report(channel)
    }

    fn deadline(&self) -> Option<Time> {
        let own = earliest(self.links.next_release(), self.changes.last().map(|&(at, _)| at));
        earliest(own, self.resident.as_ref().and_then(N::poll_deadline))
    }

    /// Finds what is `ready`, by `deadline` at the latest. If that is the only device, `batch` may have its frames.
    fn wait(&mut self, now: Time, deadline: Time, ready: &mut Vec<Source>, batch: &mut Batch) -> io::Result<()> {
        // Asking the device saves a system call, but orders must be heard now and then.
        let asks_device = self.links.ports.has_one_device() && !self.poller.is_shared() && now < self.next_epoll;
        let (ports, poller) = (&self.links.ports, &mut self.poller);
        let found = deadline > now
            && self.courtesy.wait(self.clock, now, deadline, || {
                if asks_device {
                    ports.look(batch, poller)?;
                    ready.clear();
                    ready.extend((!batch.is_empty()).then_some(Source::Device(0)));
                } else {
                    poller.wait(Patience::None, ready)?;
                }
                Ok(!ready.is_empty())
            })?;
        if !(found && asks_device) {
            self.next_epoll = now + EPOLL_INTERVAL;
        }
        let patience = if deadline > now { Patience::Until(deadline) } else { Patience::None };
        if found { Ok(()) } else { self.poller.wait(patience, ready) }
    }

    /// Takes in what `batch` holds already, or else what the device has: one batch, or more if its frames are short.
    fn receive(&mut self, now: Time, device: u32, batch: &mut Batch) -> io::Result<()> {
        loop {
            if batch.is_empty() {
                self.links.ports.receive(device, batch, &self.poller)?;
            }
            self.take_in(now, device, batch);
            let was_full = batch.is_full();
            batch.clear();
            if !was_full || self.taken >= BRIEF_BYTES {
                return Ok(());
            }
        }
    }

    fn take_in(&mut self, now: Time, device: u32, batch: &Batch) {
        for (interface, frame) in batch.frames() {
            self.taken += frame.len();
            let Some(port) = self.links.ports.port_of(device, interface) else { continue };
            if let Some(recorder) = self.links.ports.recorder.as_mut().filter(|_| self.leaves_host[port]) {
                recorder.received(port, frame);
            }
            let Ok(Some(mut packets)) = frame::packets(frame) else {
                self.links.refuse(port, 1);
                continue;
            };
            while let Some(run) = packets.next_run() {
                match (run, &mut self.relay, &mut self.resident) {
                    (Ok(run), Some(relay), resident) => {
                        relay.forward(now, port, run, &mut self.links, resident.as_mut())
                    }
                    (Ok(run), None, Some(resident)) => run.trains().for_each(|train| resident.handle_train(now, train)),
                    (run, ..) => self.links.refuse(port, run.map_or(1, |run| run.count())),
                }
            }
        }
    }

    /// Sends what there is room for. Gives how many bytes that was, and when to come back for more.
    fn transmit(&mut self, now: Time) -> (usize, Option<Time>) {
        self.links.release(now);
        let mut sent = 0;

        let more_at = loop {
            let Some(resident) = &mut self.resident else { break None };
            if sent >= TURN_BYTES {
                break Some(now);
            }
            let length = match &mut self.relay {
                Some(relay) => relay.transmit(now, &mut self.links, resident),
                None => match self.links.busy_until(now, 0) {
                    Some(until) => break Some(until),
                    None => self.links.originate(now, 0, |space| resident.poll_transmit(now, space)),
                },
            };
            let Some(length) = length else { break None };
            sent += length;
        };
        self.links.ports.flush();
        (sent, more_at)
    }

    /// Queues the resident's events, and the frames that were recorded.
    fn report(&mut self, channel: &mut Channel) -> io::Result<()> {
        if let Some(recorder) = self.links.ports.recorder.as_mut().filter(|recorder| !recorder.records.is_empty()) {
            channel.push(&Report::<N::Event>::Frames(std::mem::take(&mut recorder.records)))?;
        }
        while let Some(event) = self.resident.as_mut().and_then(N::poll_event) {
            channel.push(&Report::Event(Event::Node(self.resident_id, event)))?;
        }
        Ok(())
    }

    fn obey(&mut self, channel: &mut Channel) -> io::Result<()> {
        self.stopped |= !channel.fill();
        while let Some(order) = channel.pop::<Order<N::Control>>()?.filter(|_| !self.stopped) {
            let now = self.clock.now();
            let answer: Report<N::Event> = match order {
                Order::Control(control) => {
                    self.resident
                        .iter_mut()
                        .zip([control])
                        .for_each(|(node, control)| node.handle_control(now, control));
                    continue;
                }
                Order::At(at, change) => {
                    self.changes.insert(self.changes.partition_point(|&(other, _)| other > at), (at, change));
                    self.report(channel)?;
                    self.apply_changes(now, channel)?;
                    continue;
                }
                Order::Configure(control) => {
                    self.relay.iter_mut().zip([control]).for_each(|(relay, control)| relay.switch.configure(control));
                    Report::Done
                }
                Order::Record(on) => {
                    self.report(channel)?;
                    self.links.ports.recorder = on.then(|| Recorder::new(self.clock, self.ends()));
                    Report::Done
                }
                Order::Count => Report::Counters(self.counters()),
            };
            // So that the answer follows the events of every order before it.
            self.report(channel)?;
            channel.push(&answer)?;
        }
        Ok(())
    }

    fn apply_changes(&mut self, now: Time, channel: &mut Channel) -> io::Result<()> {
        let mut events = Vec::<Event<N::Event>>::new();
        while let Some((_, change)) = self.changes.pop_if(|(at, _)| *at <= now) {
            match change {
                Change::Kill(node) => {
                    self.stopped |= node == self.node;
                    events.extend((self.stopped && self.relay.is_some()).then_some(Event::Unreachable(self.node)));
                    events.extend(self.resident.take().map(|_| Event::Unreachable(self.resident_id)));
                }
                Change::Faults(link, faults) => {
                    let changed = self.links.set_faults(link, faults);
                    events.extend(Event::carrier(changed, faults.down).filter(|_| self.relay.is_some()));
                }
            }
        }
        events.into_iter().try_for_each(|event| channel.push(&Report::Event(event)))
    }

    fn counters(&mut self) -> Counters {
        let mut counters = self.links.counters();
        if let Some(Relay { inner_port: Some(port), inner_sent, .. }) = self.relay {
            counters.push((self.ends()[port].link, 1 - self.ends()[port].side, inner_sent));
        }
        counters
    }

    fn ends(&self) -> &[Port] {
        self.topology.ports(self.node)
    }
}
