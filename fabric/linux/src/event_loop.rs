//! The loop of one process: an endpoint, an accelerator on a real link, or a switch with the accelerator inside it.
//!
//! A turn is one wait, one batched receive and one batched send, whatever the number of ports.

use std::io;
use std::sync::Arc;

use genz_fabric::driver::{Config, Event, PortStats};
use genz_fabric::levels::{LevelLog, Levels};
use genz_fabric::meter::{Meter, Reading};
use genz_fabric::routes::Routes;
use genz_fabric::switch::Switch;
use genz_fabric::time::earliest;
use genz_fabric::topology::{NodeKind, Port, Topology};
use genz_fabric::{Node, NodeId, Span, Time};
use genz_wire::frame;

use crate::affinity::CpuAffinity;
use crate::busy_poll::BusyPoll;
use crate::capture::FrameRecorder;
use crate::device::ReceiveBatch;
use crate::error::{Error, Explain};
use crate::ipc::IpcChannel;
use crate::launch::ProcessTree;
use crate::layout::Layout;
use crate::message::{FaultAction, FromNode, PortCounters, ToNode};
use crate::meter::FrameMeter;
use crate::poller::{LinuxNode, Poller, Wakeup};
use crate::ports::Ports;
use crate::relay::Relay;
use crate::shaper::Shaper;
use crate::wiring::Attachment;
use crate::{Clock, external, process};

/// After sending this much, a node looks at what has come in before it sends more.
const TURN_BYTES: usize = 512 << 10;
/// The longest that a busy node goes without looking for messages from the supervisor.
const EPOLL_INTERVAL: Span = Span::from_us(4_000);
/// When the links have had nothing this often in a row, it is more likely the supervisor that has something.
const DEVICE_LOOKS: u32 = 4;
/// A turn that moves less than this is spent mostly on system calls, not on the bytes.
const BRIEF_BYTES: usize = 8 << 10;
const CHANNEL: Wakeup = Wakeup::Channel(0);

/// What every process of a fabric starts from.
pub(crate) struct ProcessSetup<'a> {
    pub routes: Arc<Routes>,
    pub config: &'a Config,
    pub clock: Clock,
    pub layout: &'a Layout,
    /// Whether the nodes on other machines have the same supervisor, and so record their own frames.
    pub shares_supervisor: bool,
}

impl ProcessSetup<'_> {
    /// Starts a process for each node of the layout, with its channel from `channels`.
    pub fn launch<N: LinuxNode>(
        &self,
        channels: Vec<IpcChannel>,
        mut make: impl FnMut(NodeId) -> N,
    ) -> Result<ProcessTree, Error> {
        let nodes = &self.layout.nodes;
        let names = Vec::from_iter(nodes.iter().map(|&node| self.routes.topology().name(node)));
        ProcessTree::launch(self.layout, &names, channels, |index, attachments, channel| {
            run(self, nodes[index], attachments, channel, &mut make);
        })
    }
}

/// Runs the node `id` until it is killed or the supervisor has gone.
fn run<N: LinuxNode>(
    setup: &ProcessSetup,
    id: NodeId,
    attachments: Vec<Attachment>,
    mut channel: IpcChannel,
    make: impl FnOnce(NodeId) -> N,
) {
    let last_message = match EventLoop::new(setup, id, attachments, &channel, make) {
        Ok(mut event_loop) => match event_loop.serve(&mut channel) {
            Ok(()) => FromNode::<N::Event>::Stopped(event_loop.counters(), event_loop.take_readings()),
            Err(error) => FromNode::Failed(Error::new(error)),
        },
        Err(error) => FromNode::Failed(error),
    };
    // If this fails, nobody is left to tell.
    let _ = channel.push(&last_message).and_then(|()| channel.drain());
}

/// Takes what a node has for each of its ports with room. Gives the bytes, and when a busy port is next to be asked.
#[inline]
fn originate(now: Time, node: &mut impl Node, ports: usize, shaper: &mut Shaper) -> (usize, Option<Time>) {
    let (mut length, mut free_at) = (0, None);
    for port in 0..ports {
        let poll = |space: &mut [u8]| node.poll_transmit_on(now, port, space);
        match shaper.busy_until(now, port) {
            None if !shaper.is_blocked(port) => length += shaper.originate(now, port, poll).unwrap_or(0),
            until => free_at = earliest(free_at, until),
        }
    }
    (length, free_at)
}

struct EventLoop<N> {
    /// The node that the process is named for, which is the switch if there is one.
    id: NodeId,
    topology: Arc<Topology>,
    clock: Clock,
    poller: Poller,
    busy_poll: BusyPoll,
    /// When to look at more than the links again.
    next_epoll: Time,
    /// Bytes of frames that came in this turn.
    received_bytes: usize,
    /// The endpoint or accelerator, until it is killed.
    node: Option<N>,
    node_id: NodeId,
    relay: Option<Relay>,
    shaper: Shaper,
    /// For each port, whether its peer has another supervisor, or none.
    is_foreign: Vec<bool>,
    /// For each port whose peer is external, what that has sent.
    external: Vec<Option<PortStats>>,
    /// Gets a sample in each turn, once the supervisor has asked.
    levels: Option<LevelLog>,
    /// Latest first.
    changes: Vec<(Time, FaultAction)>,
    stopped: bool,
}

impl<N: LinuxNode> EventLoop<N> {
    fn new(
        setup: &ProcessSetup,
        id: NodeId,
        attachments: Vec<Attachment>,
        channel: &IpcChannel,
        make: impl FnOnce(NodeId) -> N,
    ) -> Result<Self, Error> {
        let (topology, config) = (setup.routes.topology().clone(), setup.config);
        let ends = topology.ports(id);
        let headers = ends.iter().map(|port| frame::header(topology.mac(port.peer), topology.mac(id))).collect();
        let ports = Ports::open(attachments, headers, setup.layout.packets_per_frame)?;
        let mut poller = Poller::new(setup.clock).context("make an epoll set")?;
        ports.watch(&mut poller).and_then(|()| poller.add(channel, CHANNEL)).context("watch the links")?;

        let relay = (topology.kind(id) == NodeKind::Switch).then(|| {
            let inner_port = ends.iter().position(|port| topology.link(port.link).internal);
            Relay::new(
                Switch::new(setup.routes.clone(), id, config),
                inner_port,
                inner_port.and_then(|port| topology.input_buffer(ends[port].link)),
            )
        });
        let node_id = relay.as_ref().map_or(Some(id), |relay| relay.inner_port.map(|port| ends[port].peer));
        let is_foreign = |port: &Port| match setup.shares_supervisor {
            true => topology.is_external(port.peer),
            false => setup.layout.process_of[port.peer.0 as usize].is_none(),
        };
        let mut node = node_id.map(make);
        node.iter_mut().try_for_each(|node| node.start(poller.watcher())).map_err(Error::new)?;
        Ok(Self {
            id,
            clock: setup.clock,
            poller,
            busy_poll: BusyPoll::new(CpuAffinity::of(id, &setup.layout.nodes, &topology)),
            next_epoll: Time::ZERO,
            received_bytes: 0,
            node,
            node_id: node_id.unwrap_or(id),
            relay,
            shaper: Shaper::new(&topology, id, config, ports),
            is_foreign: ends.iter().map(is_foreign).collect(),
            external: ends.iter().map(|port| topology.is_external(port.peer).then(PortStats::default)).collect(),
            levels: None,
            changes: Vec::new(),
            stopped: false,
            topology,
        })
    }

    fn serve(&mut self, channel: &mut IpcChannel) -> io::Result<()> {
        let (pid, buffer_bytes) = (process::outside_pid()?, self.shaper.ports.buffer_bytes());
        channel.push(&FromNode::<N::Event>::Ready { pid, buffer_bytes })?;
        process::stop_preempting();
        let (mut batch, mut ready) = (ReceiveBatch::new(), Vec::new());
        let mut now = self.clock.now();
        while !self.stopped {
            let (sent, more_at) = self.transmit(now);
            self.sample(now);
            self.report(channel)?;
            channel.flush(&self.poller, CHANNEL)?;
            let deadline = earliest(more_at, self.deadline()).unwrap_or(Time::NEVER);
            let is_brief = sent + std::mem::take(&mut self.received_bytes) < BRIEF_BYTES;
            self.wait(now, deadline, &mut ready, &mut batch)?;

            let began = std::mem::replace(&mut now, self.clock.now());
            self.busy_poll.record_wait(began, now, is_brief);
            self.apply_changes(now, channel)?;
            // Messages go first: a packet may be about a group that one of them makes.
            if ready.contains(&CHANNEL) {
                self.handle_messages(channel)?;
                self.busy_poll.reset();
                now = self.clock.now();
            }
            for &source in &ready {
                match (source, &mut self.node) {
                    _ if self.stopped => {}
                    (Wakeup::Device(device), _) => self.receive(now, device, &mut batch)?,
                    (Wakeup::Node(token), Some(node)) => node.handle_ready(now, token),
                    _ => {}
                }
            }
            // After the packets, so that an answer which waited for this process to be run is not taken for lost.
            if let Some(node) = &mut self.node
                && node.poll_deadline().is_some_and(|deadline| deadline <= now)
            {
                node.handle_timeout(now);
            }
        }
        self.report(channel)
    }

    fn deadline(&self) -> Option<Time> {
        let own = earliest(self.shaper.next_release(), self.changes.last().map(|&(at, _)| at));
        earliest(own, self.node.as_ref().and_then(N::poll_deadline))
    }

    /// Finds what is `ready`, by `deadline` at the latest. If that is the only device, `batch` may have its frames.
    fn wait(&mut self, now: Time, deadline: Time, ready: &mut Vec<Wakeup>, batch: &mut ReceiveBatch) -> io::Result<()> {
        // Asking the device saves a system call, but the supervisor must be heard now and then.
        let asks_device = self.shaper.ports.has_one_device() && !self.poller.is_shared() && now < self.next_epoll;
        let (ports, poller, mut looks) = (&self.shaper.ports, &mut self.poller, 0);
        let found = deadline > now
            && self.busy_poll.wait(self.clock, now, deadline, || {
                looks += 1;
                if asks_device && looks <= DEVICE_LOOKS {
                    ports.poll_device(batch, poller)?;
                    ready.clear();
                    ready.extend((!batch.is_empty()).then_some(Wakeup::Device(0)));
                } else {
                    poller.wait(None, ready)?;
                }
                Ok(!ready.is_empty())
            })?;
        if !(found && asks_device) {
            self.next_epoll = now + EPOLL_INTERVAL;
        }
        if found { Ok(()) } else { self.poller.wait((deadline > now).then_some(deadline), ready) }
    }

    /// Takes in what `batch` holds already, or else what the device has: one batch, or more if its frames are short.
    fn receive(&mut self, now: Time, device: u32, batch: &mut ReceiveBatch) -> io::Result<()> {
        loop {
            if batch.is_empty() {
                self.shaper.ports.receive(device, batch, &self.poller)?;
            }
            self.handle_frames(now, device, batch);
            let was_full = batch.is_full();
            batch.clear();
            if !was_full || self.received_bytes >= BRIEF_BYTES {
                return Ok(());
            }
        }
    }

    fn handle_frames(&mut self, now: Time, device: u32, batch: &ReceiveBatch) {
        for (interface, frame) in batch.frames() {
            self.received_bytes += frame.len();
            // A user may add interfaces to the namespace, and they are no ports.
            let Some(port) = self.shaper.ports.port_of(device, interface) else { continue };
            if self.shaper.credits.as_mut().is_some_and(|credits| credits.handle_frame(port, frame)) {
                continue;
            }
            if let Some(recorder) = self.shaper.ports.recorder.as_mut().filter(|_| self.is_foreign[port]) {
                recorder.received(port, frame);
            }
            self.shaper.ports.meter.iter_mut().for_each(|meter| meter.received(port, frame));
            let Ok(Some(mut packets)) = frame::packets(frame) else {
                self.shaper.refuse(port, 1);
                continue;
            };
            if let Some(sender) = &mut self.external[port] {
                external::count(sender, packets.clone());
            }
            while let Some(run) = packets.next_run() {
                self.shaper.count_received(port, run.as_ref().map_or(0, |run| run.count()));
                match (run, &mut self.relay, &mut self.node) {
                    (Ok(run), Some(relay), node) => relay.forward(now, port, run, &mut self.shaper, node.as_mut()),
                    (Ok(run), None, Some(node)) => run.trains().for_each(|train| node.handle_train(now, train)),
                    (run, ..) => self.shaper.refuse(port, run.map_or(1, |run| run.count())),
                }
            }
        }
    }

    /// Sends what there is room for. Gives how many bytes that was, and when to come back for more.
    fn transmit(&mut self, now: Time) -> (usize, Option<Time>) {
        self.shaper.release(now);
        self.shaper.exchange_credits(now);
        let mut sent = 0;
        let more_at = loop {
            let Some(node) = &mut self.node else { break None };
            if sent >= TURN_BYTES {
                break Some(now);
            }
            let (length, free_at) = match &mut self.relay {
                Some(relay) => (relay.transmit(now, &mut self.shaper, node).unwrap_or(0), None),
                None => originate(now, node, self.is_foreign.len(), &mut self.shaper),
            };
            if length == 0 {
                break free_at;
            }
            sent += length;
        };
        let more_at = earliest(more_at, self.shaper.exchange_credits(now));
        self.shaper.ports.flush();
        (sent, more_at)
    }

    fn sample(&mut self, now: Time) {
        let Some(log) = &mut self.levels else { return };
        // Only switches queue. Other nodes run ahead of their links.
        let ports = if self.relay.is_some() { self.is_foreign.len() } else { 0 };
        let levels = Levels {
            queue_bytes: (0..ports).map(|port| self.shaper.queued(now, port)).max().unwrap_or(0),
            stalled_ports: self.shaper.credits.as_ref().map_or(0, |credits| credits.queues.levels().stalled_ports),
            slots: self.node.as_ref().map_or(0, N::slots_in_use).into(),
        };
        log.add(now, levels);
    }

    /// Queues the node's events, and the frames that were recorded.
    fn report(&mut self, channel: &mut IpcChannel) -> io::Result<()> {
        if let Some(recorder) = self.shaper.ports.recorder.as_mut().filter(|recorder| !recorder.records.is_empty()) {
            channel.push(&FromNode::<N::Event>::Frames(std::mem::take(&mut recorder.records)))?;
        }
        while let Some(event) = self.node.as_mut().and_then(N::poll_event) {
            channel.push(&FromNode::Event(Event::Node(self.node_id, event)))?;
        }
        Ok(())
    }

    fn handle_messages(&mut self, channel: &mut IpcChannel) -> io::Result<()> {
        self.stopped |= !channel.fill();
        while let Some(message) = channel.pop::<ToNode<N::Control>>()?.filter(|_| !self.stopped) {
            let now = self.clock.now();
            let answer: FromNode<N::Event> = match message {
                ToNode::Control(control) => {
                    // One that was killed ignores it.
                    if let Some(node) = &mut self.node {
                        node.handle_control(now, control);
                    }
                    continue;
                }
                ToNode::At(at, change) => {
                    self.changes.insert(self.changes.partition_point(|&(other, _)| other > at), (at, change));
                    self.report(channel)?;
                    self.apply_changes(now, channel)?;
                    continue;
                }
                ToNode::Configure(control) => {
                    debug_assert!(self.relay.is_some(), "only a switch has tables");
                    if let Some(relay) = &mut self.relay {
                        relay.switch.configure(control);
                    }
                    FromNode::Done
                }
                ToNode::Record(on) => {
                    self.report(channel)?;
                    self.shaper.ports.recorder = on.then(|| FrameRecorder::new(self.clock, self.ends()));
                    FromNode::Done
                }
                ToNode::TakeLevels => {
                    let ended = self.levels.replace(LevelLog::default());
                    FromNode::Levels(ended.map(|log| log.steps()).unwrap_or_default())
                }
                ToNode::Meter(accounts) => {
                    let meter = Meter::new(accounts, N::mark).filter(|_| self.relay.is_some());
                    let readings = self.take_readings();
                    self.shaper.ports.meter =
                        meter.map(|meter| Box::new(FrameMeter::new(meter, &self.topology, self.id)));
                    FromNode::Readings(readings)
                }
                ToNode::Count => FromNode::Counters(self.counters()),
            };
            // So that the answer follows the events of every message before it.
            self.report(channel)?;
            channel.push(&answer)?;
        }
        Ok(())
    }

    fn apply_changes(&mut self, now: Time, channel: &mut IpcChannel) -> io::Result<()> {
        let mut events = Vec::<Event<N::Event>>::new();
        while let Some((_, change)) = self.changes.pop_if(|(at, _)| *at <= now) {
            match change {
                FaultAction::Kill(id) => {
                    self.stopped |= id == self.id;
                    events.extend((self.stopped && self.relay.is_some()).then_some(Event::Unreachable(self.id)));
                    events.extend(self.node.take().map(|_| Event::Unreachable(self.node_id)));
                }
                FaultAction::Faults(link, faults) => {
                    let changed = self.shaper.set_faults(link, faults);
                    events.extend(Event::carrier(changed, faults.down).filter(|_| self.relay.is_some()));
                }
            }
        }
        events.into_iter().try_for_each(|event| channel.push(&FromNode::Event(event)))
    }

    fn take_readings(&mut self) -> Vec<Reading> {
        self.shaper.ports.meter.take().map(|ended| ended.meter.readings()).unwrap_or_default()
    }

    fn counters(&mut self) -> PortCounters {
        let mut counters = self.shaper.counters();
        if let Some(Relay { inner_port: Some(port), inner_sent, .. }) = self.relay {
            counters.push((self.ends()[port].link, 1 - self.ends()[port].side, inner_sent));
        }
        let external = self.ends().iter().zip(&self.external);
        counters.extend(external.filter_map(|(port, sent)| Some((port.link, 1 - port.side, (*sent)?))));
        counters
    }

    fn ends(&self) -> &[Port] {
        self.topology.ports(self.id)
    }
}
