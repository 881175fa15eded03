//! The supervisor's side: [`Linux`] starts the processes, passes messages both ways, and notices when one dies.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;

use genz_fabric::driver::{self, Config, Driver, Event, Faults, Stats};
use genz_fabric::routes::Routes;
use genz_fabric::switch::SwitchControl;
use genz_fabric::topology::{LinkId, Topology};
use genz_fabric::{NodeId, Span, Time};
use genz_wire::MAX_PACKET;

use crate::channel::Channel;
use crate::error::{Context, Error};
use crate::launch::Family;
use crate::message::{Change, Counters, Notice, Order, Report};
use crate::plan::{Options, Plan};
use crate::poller::{LinuxNode, Patience, Poller, Source};
use crate::recording::Spool;
use crate::station::{self, Common};
use crate::{Clock, LinkKind};

/// How long a living process may leave the supervisor unanswered.
const ANSWER_TIME: Span = Span::from_ms(60_000);
/// What the kernel charges a receive buffer for a frame, beyond its bytes.
const FRAME_OVERHEAD: usize = 832;
const LIFELINE: Source = Source::Device(0);

/// A fabric of processes, each in a network namespace of its own. Dropping it leaves nothing behind.
pub struct Linux<N: LinuxNode> {
    topology: Arc<Topology>,
    kind: LinkKind,
    clock: Clock,
    poller: Poller,
    /// `None` once the fabric has ended.
    family: Option<Family>,
    processes: Vec<Process>,
    process_of: Vec<Option<usize>>,
    /// How long to wait for an answer before going on without it, if silence is no error.
    tolerance: Option<Span>,
    /// Events and crashes, in the order that they became known.
    news: VecDeque<driver::Result<Event<N::Event>>>,
    /// Why the fabric as a whole could not start or go on.
    failure: Option<Error>,
    stats: Stats,
    spool: Option<Spool>,
    buffer_bytes: usize,
    packet_cost_bytes: usize,
}

struct Process {
    node: NodeId,
    pid: Option<u32>,
    /// `None` once it has ended.
    channel: Option<Channel>,
    /// Answers that it has still to give.
    owed: usize,
    /// It was late with one of them, and is not waited for until it speaks again.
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
        mut make: impl FnMut(NodeId) -> N,
    ) -> Result<Self, Error> {
        let Plan { nodes, process_of, layout } = Plan::new(&topology, &config, &options)?;
        let clock = Clock::start();
        let common = Common {
            routes: Routes::new(topology.clone()),
            config: &config,
            clock,
            processes: &nodes,
            process_of: &process_of,
        };
        let names: Vec<_> = nodes.iter().map(|&node| topology.name(node)).collect();
        let (family, channels) = Family::launch(&layout, &names, |index, attachments, channel| {
            station::run(&common, nodes[index], attachments, channel, &mut make);
        })?;

        let mut poller = Poller::new(clock).context("make an epoll set")?;
        (channels.iter().zip(0..))
            .try_for_each(|(channel, index)| poller.add(channel, Source::Channel(index)))
            .and_then(|()| poller.add(&family.lifeline, LIFELINE))
            .context("watch the nodes")?;
        let process = |(node, channel)| Process {
            node,
            pid: None,
            channel: Some(channel),
            owed: 1,
            silent: false,
            accounted_for: false,
        };
        let mut this = Self {
            kind: options.link,
            clock,
            poller,
            family: Some(family),
            tolerance: None,
            processes: nodes.into_iter().zip(channels).map(process).collect(),
            process_of,
            news: VecDeque::new(),
            failure: None,
            stats: Stats { links: vec![Default::default(); topology.links().len()] },
            spool: None,
            buffer_bytes: usize::MAX,
            packet_cost_bytes: packet_cost_bytes(&topology, &config, layout.mtu),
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

    /// The process that runs a node, as `ps` shows it, if it is on this host and has not ended.
    pub fn pid(&self, node: NodeId) -> Option<u32> {
        let process = &self.processes[self.process_of[node.0 as usize]?];
        process.pid.filter(|_| process.channel.is_some())
    }

    /// From now on, goes on without a node that leaves the supervisor unanswered for this long, as a stopped one does.
    pub fn tolerate_silence(&mut self, after: Span) {
        self.tolerance = Some(after);
    }

    /// Whether a node's process lives, and is that late with an answer.
    pub fn is_silent(&self, node: NodeId) -> bool {
        self.process_of[node.0 as usize].is_some_and(|index| self.processes[index].silent)
    }

    /// Whether a capture is in progress.
    pub fn is_capturing(&self) -> bool {
        self.spool.is_some()
    }

    fn await_start(&mut self) -> Result<(), Error> {
        // A channel's end can be seen before the notice that explains it.
        while self.processes.iter().any(|process| process.owed > 0 || process.channel.is_none()) {
            self.pump(Patience::Until(Time::NEVER)).map_err(Error::new)?;
            if let Some(failure) = self.failure.take() {
                return Err(failure);
            }
            if let Some(crash) = self.news.iter().find_map(|news| news.as_ref().err()) {
                return Err(Error::new(crash));
            }
        }
        Ok(())
    }

    /// Sends an order, and waits until the socket has taken all of it.
    fn send(&mut self, index: usize, order: &Order<N::Control>) -> driver::Result<()> {
        let process = &mut self.processes[index];
        let Some(channel) = &mut process.channel else { return Ok(()) };
        channel
            .push(order)
            .and_then(|()| channel.flush(&self.poller, Source::Channel(index as u32)))
            .map_err(talking)?;
        process.owed += usize::from(matches!(order, Order::Configure(_) | Order::Record(_) | Order::Count));
        self.wait_while(index..index + 1, |process| process.channel.as_ref().is_some_and(Channel::is_backed_up))
    }

    /// Gives some processes an order, and waits for their answers if it has any.
    fn order(&mut self, processes: Range<usize>, order: &Order<N::Control>) -> driver::Result<()> {
        processes.clone().try_for_each(|index| self.send(index, order))?;
        self.wait_while(processes, |process| process.owed > 0)
    }

    fn order_node(&mut self, node: NodeId, order: &Order<N::Control>) -> driver::Result<()> {
        self.process_of[node.0 as usize].map_or(Ok(()), |index| self.order(index..index + 1, order))
    }

    fn order_all(&mut self, order: &Order<N::Control>) -> driver::Result<()> {
        self.order(0..self.processes.len(), order)
    }

    /// Takes in what comes until none of `processes` is `behind`, but for those that have ended or fallen silent.
    fn wait_while(&mut self, mut processes: Range<usize>, behind: impl Fn(&Process) -> bool) -> driver::Result<()> {
        let mut deadline = None;
        while let Some(process) = self.processes[processes.clone()].first_mut() {
            if process.channel.is_none() || process.silent || !behind(process) {
                processes.start += 1;
                continue;
            }
            let deadline = *deadline.get_or_insert_with(|| self.clock.now() + self.tolerance.unwrap_or(ANSWER_TIME));
            if self.clock.now() < deadline {
                self.pump(Patience::Until(deadline))?;
            } else if self.tolerance.is_some() {
                process.silent = true;
            } else {
                let name = self.topology.name(process.node);
                return Err(driver::Error::Unsupported(format!(
                    "{name} did not answer in {ANSWER_TIME}: is it stopped?"
                )));
            }
        }
        Ok(())
    }

    /// Waits once, and takes in whatever has come.
    fn pump(&mut self, patience: Patience) -> driver::Result<()> {
        let mut ready = Vec::new();
        self.poller.wait(patience, &mut ready).map_err(talking)?;
        for source in ready {
            match source {
                Source::Channel(index) => self.hear(index as usize).map_err(talking)?,
                LIFELINE => self.hear_init().map_err(talking)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn hear(&mut self, index: usize) -> io::Result<()> {
        let Some(channel) = &mut self.processes[index].channel else { return Ok(()) };
        channel.flush(&self.poller, Source::Channel(index as u32))?;
        let open = channel.fill();
        while let Some(report) = self.processes[index].channel.as_mut().map_or(Ok(None), Channel::pop)? {
            self.take(index, report);
        }
        let process = &mut self.processes[index];
        if let Some(channel) = process.channel.take_if(|_| !open) {
            self.poller.remove(channel)?;
        }
        Ok(())
    }

    fn take(&mut self, index: usize, report: Report<N::Event>) {
        let process = &mut self.processes[index];
        if matches!(report, Report::Ready { .. } | Report::Done | Report::Counters(_)) {
            process.owed -= 1;
            process.silent = false;
        }
        match report {
            Report::Ready { pid, buffer_bytes } => {
                process.pid = Some(pid);
                self.buffer_bytes = self.buffer_bytes.min(buffer_bytes);
            }
            Report::Failed(error) if process.pid.is_none() => {
                self.failure.get_or_insert(error.about(self.topology.name(process.node)));
            }
            Report::Failed(error) => self.crashed(index, error.to_string()),
            Report::Event(event) => self.news.push_back(Ok(event)),
            Report::Frames(records) => {
                if let Some(spool) = &mut self.spool {
                    records.into_iter().for_each(|record| spool.add(record));
                }
            }
            Report::Done => {}
            Report::Counters(counters) => self.note(counters),
            Report::Stopped(counters) => {
                process.accounted_for = true;
                self.note(counters);
            }
        }
    }

    fn note(&mut self, counters: Counters) {
        for (link, side, stats) in counters {
            self.stats.links[link.0 as usize][usize::from(side)] = stats;
        }
    }

    fn hear_init(&mut self) -> io::Result<()> {
        let Some(family) = &mut self.family else { return Ok(()) };
        let open = family.lifeline.fill();
        while let Some(notice) = self.family.as_mut().map_or(Ok(None), |family| family.lifeline.pop())? {
            match notice {
                Notice::Failed(error) => self.failure = Some(error),
                Notice::Exited { process, how } => {
                    // It has exited, so all that it wrote is there to be read, and then the end.
                    while self.processes[process].channel.is_some() {
                        self.hear(process)?;
                    }
                    self.crashed(process, how);
                }
            }
        }
        if let Some(family) = self.family.take_if(|_| !open) {
            self.poller.remove(&family.lifeline)?;
            (0..self.processes.len()).for_each(|index| self.crashed(index, "genz:init was killed".to_owned()));
        }
        Ok(())
    }

    fn crashed(&mut self, index: usize, how: String) {
        let Process { node, accounted_for, .. } = &mut self.processes[index];
        if !std::mem::replace(accounted_for, true) {
            let name = self.topology.name(*node).to_owned();
            self.news.push_back(Err(driver::Error::Crashed { node: *node, name, how }));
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
        self.order_node(node, &Order::Control(control))
    }

    fn configure(&mut self, switch: NodeId, control: SwitchControl) -> driver::Result<()> {
        self.order_node(switch, &Order::Configure(control))
    }

    /// A crash is reported once, as an error. The rest of the fabric keeps running, and this may be called again.
    fn next_event(&mut self, until: Time) -> driver::Result<Option<Event<N::Event>>> {
        while self.news.is_empty() && self.family.is_some() {
            let over = self.clock.now() >= until;
            self.pump(if over { Patience::None } else { Patience::Until(until) })?;
            if over {
                break;
            }
        }
        self.news.pop_front().transpose()
    }

    fn kill(&mut self, node: NodeId, at: Time) -> driver::Result<()> {
        self.order_node(node, &Order::At(at, Change::Kill(node)))
    }

    fn set_faults(&mut self, link: Option<LinkId>, faults: Faults, at: Time) -> driver::Result<()> {
        let order = Order::At(at, Change::Faults(link, faults));
        match link {
            Some(link) => self.topology.link(link).ends.into_iter().try_for_each(|end| self.order_node(end, &order)),
            None => self.order_all(&order),
        }
    }

    fn capture(&mut self, path: Option<&Path>) -> driver::Result<()> {
        // First, so that a bad path does not end the capture in progress.
        let next = path.map(Spool::create).transpose()?;
        if self.spool.is_some() {
            self.order_all(&Order::Record(false))?;
        }
        self.spool.take().map_or(Ok(()), |spool| spool.finish(&self.topology))?;
        self.spool = next;
        if self.spool.is_some() { self.order_all(&Order::Record(true)) } else { Ok(()) }
    }

    fn stats(&mut self) -> driver::Result<Stats> {
        self.order_all(&Order::Count)?;
        Ok(self.stats.clone())
    }

    fn finish(&mut self) -> driver::Result<Stats> {
        let all = 0..self.processes.len();
        let stop = |index| self.send(index, &Order::At(Time::ZERO, Change::Kill(self.processes[index].node)));
        let stopped =
            all.clone().try_for_each(stop).and_then(|()| self.wait_while(all, |process| !process.accounted_for));
        self.family = None;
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

fn talking(cause: io::Error) -> driver::Error {
    driver::Error::io("talk to the nodes")(cause)
}

/// What a waiting packet takes of a receive buffer. Shaped links let packets go a few at a time.
fn packet_cost_bytes(topology: &Topology, config: &Config, mtu: usize) -> usize {
    let shaped = topology.links().iter().any(|link| link.rate_given || link.delay_given);
    let most = if shaped { 1 } else { config.packets_per_frame.map_or(usize::MAX, |most| most as usize) };
    MAX_PACKET + FRAME_OVERHEAD / (mtu / MAX_PACKET).clamp(1, most)
}
