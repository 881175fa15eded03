//! The supervisor's side: [`Linux`] starts the processes, passes messages both ways, and notices when one dies.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::TcpStream;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use genz_fabric::driver::{self, Config, Driver, Event, Faults, Stats};
use genz_fabric::levels::{self, Step};
use genz_fabric::meter::{Accounts, Reading};
use genz_fabric::routes::Routes;
use genz_fabric::switch::SwitchControl;
use genz_fabric::topology::{LinkId, Topology};
use genz_fabric::{NodeId, Span, Time};
use genz_wire::MAX_PACKET;

use crate::capture::CaptureMerger;
use crate::error::{Error, Explain};
use crate::event_loop::ProcessSetup;
use crate::ipc::IpcChannel;
use crate::launch::{self, ProcessTree};
use crate::layout::{Layout, Options};
use crate::message::{FaultAction, FromInit, FromNode, PortCounters, ToNode};
use crate::poller::{LinuxNode, Poller, Wakeup};
use crate::{Clock, LinkKind, process};

/// How long a living process may leave the supervisor unanswered.
const ANSWER_TIME: Span = Span::from_ms(60_000);
/// How often it looks whether a process that it waits for has been stopped.
const STOP_CHECK: Span = Span::from_ms(50);
/// What the kernel charges a receive buffer for a frame, beyond its bytes.
const FRAME_OVERHEAD: usize = 832;
const LIFELINE: Wakeup = Wakeup::Device(0);

/// A fabric of processes, each in a network namespace of its own. Dropping it leaves nothing behind.
pub struct Linux<N: LinuxNode> {
    topology: Arc<Topology>,
    kind: LinkKind,
    clock: Clock,
    poller: Poller,
    /// `None` once the fabric has ended, or if its processes are [other machines'](crate::RemotePart).
    tree: Option<ProcessTree>,
    is_running: bool,
    processes: Vec<Process>,
    process_of: Vec<Option<usize>>,
    /// How long to wait for an answer before going on without it, if silence is no error.
    answer_timeout: Option<Span>,
    /// Events and crashes, in the order that they became known.
    events: VecDeque<driver::Result<Event<N::Event>>>,
    /// Why the fabric as a whole could not start or go on.
    failure: Option<Error>,
    stats: Stats,
    /// What processes have sent of their levels and their meters, until it is taken.
    levels: Vec<Vec<Step>>,
    readings: Vec<Reading>,
    merger: Option<CaptureMerger>,
    buffer_bytes: usize,
    packet_cost_bytes: usize,
}

#[derive(Default)]
struct Process {
    node: NodeId,
    pid: Option<u32>,
    /// `None` once it has ended.
    channel: Option<IpcChannel>,
    /// Answers that it has still to give.
    unanswered: usize,
    /// It was stopped, or late with one of them, and is not waited for until it speaks again.
    silent: bool,
    /// Its end needs no further report.
    accounted_for: bool,
}

impl<N: LinuxNode> Linux<N> {
    /// Starts the fabric, and returns when every node is ready.
    ///
    /// `make` is called in each node's own process, for its endpoint or accelerator. It sees a copy of the caller's
    /// memory, but none of its descriptors or other threads.
    pub fn new(
        topology: Arc<Topology>,
        config: Config,
        options: Options,
        make: impl FnMut(NodeId) -> N,
    ) -> Result<Self, Error> {
        let (layout, clock) = (Layout::new(&topology, &config, &options)?, Clock::start());
        process::raise_file_limit();
        let (near, far) = layout.nodes.iter().map(|_| launch::pair()).collect::<Result<_, _>>()?;
        let routes = Routes::new(topology.clone());
        let tree = ProcessSetup { routes, config: &config, clock, layout: &layout, shares_supervisor: false }
            .launch(far, make)?;
        Self::supervise(topology, &config, layout, clock, Some(tree), near)
    }

    /// Supervises a fabric whose nodes all run in [`RemotePart`](crate::RemotePart)s, which have been told the time
    /// by `clock`. `accept` gives the next node that has connected.
    pub fn remote(
        topology: Arc<Topology>,
        config: Config,
        options: Options,
        clock: Clock,
        mut accept: impl FnMut() -> io::Result<(NodeId, TcpStream)>,
    ) -> Result<Self, Error> {
        let mut layout = Layout::new(&topology, &config, &options)?;
        // Windows must suit the links between machines, whose frames may be Ethernet's usual ones less VXLAN's headers.
        layout.mtu = layout.mtu.min(1450);
        process::raise_file_limit();
        let mut channels = BTreeMap::new();
        while channels.len() < layout.nodes.len() {
            let (node, stream) = accept().context("hear from the nodes")?;
            let channel = IpcChannel::new(stream).context("set up a connection")?;
            channels.extend(layout.nodes.binary_search(&node).map(|index| (index, channel)));
        }
        Self::supervise(topology, &config, layout, clock, None, channels.into_values().collect())
    }

    fn supervise(
        topology: Arc<Topology>,
        config: &Config,
        layout: Layout,
        clock: Clock,
        tree: Option<ProcessTree>,
        channels: Vec<IpcChannel>,
    ) -> Result<Self, Error> {
        let mut poller = Poller::new(clock).context("make an epoll set")?;
        (channels.iter().zip(0..))
            .try_for_each(|(channel, index)| poller.add(channel, Wakeup::Channel(index)))
            .and_then(|()| tree.iter().try_for_each(|tree| poller.add(&tree.lifeline, LIFELINE)))
            .context("watch the nodes")?;
        let process = |(&node, channel)| Process { node, channel: Some(channel), unanswered: 1, ..Process::default() };
        let mut this = Self {
            kind: layout.kind,
            clock,
            poller,
            tree,
            is_running: true,
            answer_timeout: None,
            processes: layout.nodes.iter().zip(channels).map(process).collect(),
            events: VecDeque::new(),
            failure: None,
            stats: Stats { links: vec![Default::default(); topology.links().len()] },
            levels: Vec::new(),
            readings: Vec::new(),
            merger: None,
            buffer_bytes: usize::MAX,
            packet_cost_bytes: packet_cost_bytes(&topology, &layout),
            process_of: layout.process_of,
            topology,
        };
        this.await_start()?;
        if let Some(path) = &config.capture {
            this.capture(Some(path)).map_err(Error::new)?;
        }
        Ok(this)
    }

    /// The clock that every node reads.
    pub fn clock(&self) -> Clock {
        self.clock
    }

    /// The process that runs a node, as `ps` shows it, if it is on this machine and has not ended.
    pub fn pid(&self, node: NodeId) -> Option<u32> {
        let process = &self.processes[self.process_of[node.0 as usize]?];
        process.pid.filter(|_| process.channel.is_some() && self.tree.is_some())
    }

    /// Goes on without a node that leaves the supervisor unanswered for this long, as a stopped one does.
    pub fn tolerate_silence(&mut self, after: Span) {
        self.answer_timeout = Some(after);
    }

    /// Whether a node's process lives, and is that late with an answer.
    pub fn is_silent(&self, node: NodeId) -> bool {
        self.process_of[node.0 as usize].is_some_and(|index| self.processes[index].silent)
    }

    /// Whether a capture is in progress.
    pub fn is_capturing(&self) -> bool {
        self.merger.is_some()
    }

    fn await_start(&mut self) -> Result<(), Error> {
        // A channel's end can be seen before init's message that explains it.
        while self.processes.iter().any(|process| process.unanswered > 0 || process.channel.is_none()) {
            self.poll_messages(Some(Time::NEVER)).map_err(Error::new)?;
            if let Some(failure) = self.failure.take() {
                return Err(failure);
            }
            if let Some(crash) = self.events.iter().find_map(|event| event.as_ref().err()) {
                return Err(Error::new(crash));
            }
        }
        Ok(())
    }

    /// Sends a message, and waits until the socket has taken all of it.
    fn send(&mut self, index: usize, message: &ToNode<N::Control>) -> driver::Result<()> {
        let process = &mut self.processes[index];
        // A process that has ended ignores it.
        let Some(channel) = &mut process.channel else { return Ok(()) };
        channel.push(message).map_err(ipc_error)?;
        channel.flush(&self.poller, Wakeup::Channel(index as u32)).map_err(ipc_error)?;
        process.unanswered += usize::from(!matches!(message, ToNode::Control(_) | ToNode::At(..)));
        self.wait_while(index..index + 1, |process| process.channel.as_ref().is_some_and(IpcChannel::is_backed_up))
    }

    /// Gives some processes a message, and waits for their answers if it has any.
    fn ask(&mut self, processes: Range<usize>, message: &ToNode<N::Control>) -> driver::Result<()> {
        processes.clone().try_for_each(|index| self.send(index, message))?;
        self.wait_while(processes, |process| process.unanswered > 0)
    }

    fn ask_node(&mut self, node: NodeId, message: &ToNode<N::Control>) -> driver::Result<()> {
        self.process_of[node.0 as usize].map_or(Ok(()), |index| self.ask(index..index + 1, message))
    }

    fn ask_all(&mut self, message: &ToNode<N::Control>) -> driver::Result<()> {
        self.ask(0..self.processes.len(), message)
    }

    /// Takes in what comes until none of `processes` is `behind`, but for those that have ended or fallen silent.
    fn wait_while(&mut self, mut processes: Range<usize>, behind: impl Fn(&Process) -> bool) -> driver::Result<()> {
        let (mut deadline, mut next_check) = (None, None);
        while let Some(process) = self.processes[processes.clone()].first_mut() {
            if process.channel.is_none() || process.silent || !behind(process) {
                processes.start += 1;
                continue;
            }
            let deadline =
                *deadline.get_or_insert_with(|| self.clock.now() + self.answer_timeout.unwrap_or(ANSWER_TIME));
            let now = self.clock.now();
            if now >= *next_check.get_or_insert(now + STOP_CHECK) {
                process.silent = self.tree.is_some() && process.pid.is_some_and(crate::is_stopped);
                next_check = next_check.filter(|_| process.silent);
            } else if now < deadline {
                self.poll_messages(Some(deadline.min(now + STOP_CHECK)))?;
            } else if self.answer_timeout.is_some() {
                process.silent = true;
            } else {
                let name = self.topology.name(process.node);
                return Err(Error::new(format!("{name} did not answer in {ANSWER_TIME}")).into());
            }
        }
        Ok(())
    }

    /// Waits once, and takes in whatever has come.
    fn poll_messages(&mut self, deadline: Option<Time>) -> driver::Result<()> {
        let mut ready = Vec::new();
        self.poller.wait(deadline, &mut ready).map_err(ipc_error)?;
        for source in ready {
            match source {
                Wakeup::Channel(index) => self.read_process(index as usize).map_err(ipc_error)?,
                LIFELINE => self.read_init().map_err(ipc_error)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn read_process(&mut self, index: usize) -> io::Result<()> {
        // Init may have reported its end earlier in the same wait.
        let Some(channel) = &mut self.processes[index].channel else { return Ok(()) };
        channel.flush(&self.poller, Wakeup::Channel(index as u32))?;
        let open = channel.fill();
        while let Some(message) = self.processes[index].channel.as_mut().map_or(Ok(None), IpcChannel::pop)? {
            self.handle_message(index, message);
        }
        let process = &mut self.processes[index];
        if let Some(channel) = process.channel.take_if(|_| !open) {
            self.poller.remove(channel)?;
            // No init reports how a process of another machine has ended.
            if self.tree.is_none() {
                self.crashed(index, "its connection to the manager has closed".to_owned());
            }
        }
        Ok(())
    }

    fn handle_message(&mut self, index: usize, message: FromNode<N::Event>) {
        let process = &mut self.processes[index];
        if message.is_answer() {
            debug_assert!(process.unanswered > 0, "a process answers only what it was asked");
            process.unanswered -= 1;
            process.silent = false;
        }
        match message {
            FromNode::Ready { pid, buffer_bytes } => {
                process.pid = Some(pid);
                self.buffer_bytes = self.buffer_bytes.min(buffer_bytes);
            }
            FromNode::Failed(error) if process.pid.is_none() => {
                self.failure.get_or_insert(error.about(self.topology.name(process.node)));
            }
            FromNode::Failed(error) => self.crashed(index, error.to_string()),
            FromNode::Event(event) => self.events.push_back(Ok(event)),
            FromNode::Frames(records) => {
                if let Some(merger) = &mut self.merger {
                    records.into_iter().for_each(|record| merger.add(record));
                }
            }
            FromNode::Done => {}
            FromNode::Counters(counters) => self.store_counters(counters),
            FromNode::Levels(steps) => self.levels.push(steps),
            FromNode::Readings(readings) => self.readings.extend(readings),
            FromNode::Stopped(counters, readings) => {
                process.accounted_for = true;
                self.readings.extend(readings);
                self.store_counters(counters);
            }
        }
    }

    fn store_counters(&mut self, counters: PortCounters) {
        for (link, side, stats) in counters {
            self.stats.links[link.0 as usize][usize::from(side)] = stats;
        }
    }

    fn read_init(&mut self) -> io::Result<()> {
        // The fabric may have been finished since the wait.
        let Some(tree) = &mut self.tree else { return Ok(()) };
        let open = tree.lifeline.fill();
        while let Some(message) = self.tree.as_mut().map_or(Ok(None), |tree| tree.lifeline.pop())? {
            match message {
                FromInit::Failed(error) => self.failure = Some(error),
                FromInit::Exited { process, how } => {
                    // It has exited, so all that it wrote is there to be read, and then the end.
                    while self.processes[process].channel.is_some() {
                        self.read_process(process)?;
                    }
                    self.crashed(process, how);
                }
            }
        }
        if let Some(tree) = self.tree.take_if(|_| !open) {
            self.poller.remove(&tree.lifeline)?;
            self.is_running = false;
            (0..self.processes.len()).for_each(|index| self.crashed(index, "genz:init was killed".to_owned()));
        }
        Ok(())
    }

    fn crashed(&mut self, index: usize, how: String) {
        let Process { node, accounted_for, .. } = &mut self.processes[index];
        if !std::mem::replace(accounted_for, true) {
            let name = self.topology.name(*node).to_owned();
            self.events.push_back(Err(driver::Error::Crashed { node: *node, name, how }));
        }
    }
}

impl<N: LinuxNode> Driver<N> for Linux<N> {
    fn name(&self) -> &'static str {
        self.kind.name()
    }

    fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    fn runs(&self, node: NodeId) -> bool {
        self.process_of[node.0 as usize].is_some()
    }

    fn now(&self) -> Time {
        self.clock.now()
    }

    fn control(&mut self, node: NodeId, control: N::Control) -> driver::Result<()> {
        self.ask_node(node, &ToNode::Control(control))
    }

    fn configure(&mut self, switch: NodeId, control: SwitchControl) -> driver::Result<()> {
        self.ask_node(switch, &ToNode::Configure(control))
    }

    /// A crash is reported once, as an error. The rest of the fabric keeps running, and this may be called again.
    fn next_event(&mut self, until: Time) -> driver::Result<Option<Event<N::Event>>> {
        while self.events.is_empty() && self.is_running {
            let over = self.clock.now() >= until;
            self.poll_messages((!over).then_some(until))?;
            if over {
                break;
            }
        }
        self.events.pop_front().transpose()
    }

    fn kill(&mut self, node: NodeId, at: Time) -> driver::Result<()> {
        self.ask_node(node, &ToNode::At(at, FaultAction::Kill(node)))
    }

    fn set_faults(&mut self, link: Option<LinkId>, faults: Faults, at: Time) -> driver::Result<()> {
        let message = ToNode::At(at, FaultAction::Faults(link, faults));
        match link {
            Some(link) => self.topology.link(link).ends.into_iter().try_for_each(|end| self.ask_node(end, &message)),
            None => self.ask_all(&message),
        }
    }

    fn capture(&mut self, path: Option<&Path>) -> driver::Result<()> {
        // First, so that a bad path does not end the capture in progress.
        let next = path.map(CaptureMerger::create).transpose()?;
        if self.merger.is_some() {
            self.ask_all(&ToNode::Record(false))?;
        }
        self.merger.take().map_or(Ok(()), |merger| merger.finish(&self.topology))?;
        self.merger = next;
        if self.merger.is_some() { self.ask_all(&ToNode::Record(true)) } else { Ok(()) }
    }

    fn stats(&mut self) -> driver::Result<Stats> {
        self.ask_all(&ToNode::Count)?;
        Ok(self.stats.clone())
    }

    fn sample_stats(&mut self) -> driver::Result<Stats> {
        for index in 0..self.processes.len() {
            if self.processes[index].unanswered == 0 {
                self.send(index, &ToNode::Count)?;
            }
        }
        Ok(self.stats.clone())
    }

    fn take_levels(&mut self) -> driver::Result<Vec<Step>> {
        self.ask_all(&ToNode::TakeLevels)?;
        Ok(levels::combine(&std::mem::take(&mut self.levels)))
    }

    fn meter(&mut self, accounts: Accounts) -> driver::Result<Vec<Reading>> {
        self.ask_all(&ToNode::Meter(accounts))?;
        Ok(std::mem::take(&mut self.readings))
    }

    fn is_stopped(&self, node: NodeId) -> bool {
        self.pid(node).is_some_and(crate::is_stopped)
    }

    fn finish(&mut self) -> driver::Result<Stats> {
        let all = 0..self.processes.len();
        let stop = |index| self.send(index, &ToNode::At(Time::ZERO, FaultAction::Kill(self.processes[index].node)));
        let stopped =
            all.clone().try_for_each(stop).and_then(|()| self.wait_while(all, |process| !process.accounted_for));
        (self.tree, self.is_running) = (None, false);
        self.processes.iter_mut().for_each(|process| process.channel = None);
        self.capture(None).and(stopped).map(|()| self.stats.clone())
    }

    fn window_limit(&self) -> Option<u32> {
        // Half, since a peer's requests and its answers to ours share the buffer.
        Some((self.buffer_bytes / self.packet_cost_bytes / 2).clamp(1, u32::MAX as usize) as u32)
    }
}

/// Readable when [`Driver::next_event`] may have something new, given that it last gave `None`.
impl<N: LinuxNode> AsFd for Linux<N> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl From<Error> for driver::Error {
    fn from(error: Error) -> Self {
        Self::Unsupported(error.to_string())
    }
}

fn ipc_error(cause: io::Error) -> driver::Error {
    driver::Error::io("talk to the nodes")(cause)
}

/// What a waiting packet takes of a receive buffer. Shaped links let packets go a few at a time.
fn packet_cost_bytes(topology: &Topology, layout: &Layout) -> usize {
    let shaped = topology.links().iter().any(|link| link.rate_given || link.delay_given);
    let most = if shaped { 1 } else { layout.packets_per_frame };
    MAX_PACKET + FRAME_OVERHEAD / (layout.mtu / MAX_PACKET).clamp(1, most)
}
