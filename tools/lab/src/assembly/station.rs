//! The one kind of node that a driver runs: an endpoint with its guest, or an accelerator.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Weak};

use genz_accelerator::{Accelerator, Defect};
use genz_collective::Counters;
use genz_endpoint::{Command, Endpoint, Event};
use genz_fabric::time::earliest;
use genz_fabric::topology::{NodeKind, Topology};
use genz_fabric::{Node, NodeId, Time};
use genz_linux::{LinuxNode, Watcher};
use genz_wire::train::Train;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::ip::{self, Ip};
use crate::{Scenario, setup};

/// An endpoint and what lives in its loop, or an accelerator.
pub struct Station<G> {
    id: NodeId,
    role: Role<G>,
    /// An endpoint's IP side, if it has one.
    ip: Option<Box<Ip>>,
    /// What the station itself has to say, and what the guest passed on.
    notices: VecDeque<Own>,
}

/// What lives in an endpoint's loop and posts its commands: a built-in workload, or the way in for programs.
///
/// Whatever a method makes the endpoint report comes back through [`Guest::handle_event`] before the loop goes on.
pub trait Guest {
    /// What the supervisor tells it.
    type Control;
    /// What it tells the supervisor.
    type Event;

    /// Takes a message from the supervisor.
    fn handle_control(&mut self, now: Time, control: Self::Control, endpoint: &mut Endpoint);

    /// Takes what the endpoint reports, or hands it back to go to the supervisor. [`Event::Joined`] and
    /// [`Event::Left`] must be handed back, since the manager waits for them.
    fn handle_event(&mut self, now: Time, event: Event, endpoint: &mut Endpoint) -> Option<Event>;

    /// Does whatever was due by `now`.
    fn handle_timeout(&mut self, _now: Time, _endpoint: &mut Endpoint) {}

    /// The next thing to tell the supervisor.
    fn poll_event(&mut self) -> Option<Self::Event> {
        None
    }

    /// When [`Guest::handle_timeout`] is next needed.
    fn poll_deadline(&self) -> Option<Time> {
        None
    }

    /// On namespaces, called once in the node's own process.
    fn start(&mut self, _watcher: Watcher) -> io::Result<()> {
        Ok(())
    }

    /// On namespaces, called when a watched descriptor is ready.
    fn handle_ready(&mut self, _now: Time, _token: u32, _endpoint: &mut Endpoint) {}
}

/// What a station is told. One that is meant for the other kind of station is ignored.
#[derive(Debug, Serialize, Deserialize)]
pub enum Control<C> {
    /// For the endpoint.
    Endpoint(Command),
    /// For the accelerator.
    Accelerator(genz_accelerator::Control),
    /// Answer with [`Notice::Inspected`].
    Inspect,
    /// Start the background flows' clock then, or with `None` stop them.
    Flows(Option<Time>),
    /// For the guest.
    Guest(C),
}

/// What a station reports.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice<E> {
    /// It has joined or left this group.
    Confirmed(u32),
    /// From the endpoint, where the guest did not take it.
    Endpoint(Event),
    /// The answer to [`Control::Inspect`].
    Inspected(Box<Inspection>),
    /// From the guest.
    Guest(E),
}

/// A station's state at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inspection {
    /// What it has done so far.
    pub counters: Counters,
    /// Whether it holds no part of any collective.
    pub idle: bool,
    /// Whom each of its open collectives waits for, in words.
    pub waits: Vec<String>,
    /// The most memory that its process has held, if it has one of its own.
    pub peak_bytes: Option<u64>,
    /// What the background flows that end here have brought.
    pub flows: Vec<ip::Progress>,
}

thread_local! {
    /// The node that this thread is working for, if any, and the time there.
    static STAMP: Cell<(Time, Option<NodeId>)> = const { Cell::new((Time::ZERO, None)) };
    static NAMES: RefCell<Weak<Topology>> = const { RefCell::new(Weak::new()) };
    static OWN_PROCESS: Cell<bool> = const { Cell::new(false) };
}

/// Shows what a log line from this thread is to be stamped with: the fabric's time, and who is speaking.
pub fn with_stamp<T>(show: impl FnOnce(Time, &str) -> T) -> T {
    let ((time, node), topology) = (STAMP.get(), NAMES.with_borrow(Weak::upgrade));
    show(time, topology.as_ref().zip(node).map_or("manager", |(topology, node)| topology.name(node)))
}

/// Stamps this thread's next log lines as the manager's.
pub(super) fn stamp_as_manager(now: Time) {
    STAMP.set((now, None));
}

enum Role<G> {
    Endpoint(Box<(Endpoint, G)>),
    Accelerator(Box<Accelerator>),
}

/// A notice that is not the guest's own.
type Own = Notice<std::convert::Infallible>;

impl<G: Guest> Station<G> {
    /// What the scenario has at a node. Only an endpoint keeps the guest.
    pub fn new(scenario: &Scenario, topology: &Arc<Topology>, id: NodeId, guest: G) -> Self {
        NAMES.set(Arc::downgrade(topology));
        let role = match topology.kind(id) {
            NodeKind::Endpoint => Role::Endpoint(Box::new((Endpoint::new(setup::endpoint_config(scenario)), guest))),
            _ => Role::Accelerator(Box::default()),
        };
        Self { id, role, ip: None, notices: VecDeque::new() }
    }

    /// Plants a bug in it, if it is an accelerator.
    #[must_use]
    pub fn with_defect(mut self, defect: Option<Defect>) -> Self {
        if let Role::Accelerator(accelerator) = &mut self.role {
            **accelerator = Accelerator::with_defect(defect);
        }
        self
    }

    /// Gives it an IP side, which shares its port.
    #[must_use]
    pub(crate) fn with_ip(self, ip: Option<Box<Ip>>) -> Self {
        Self { ip, ..self }
    }

    /// Gives the guest what the endpoint has to report, and says whether there was anything.
    #[inline]
    fn serve(&mut self, now: Time) -> bool {
        let Role::Endpoint(host) = &mut self.role else { return false };
        let (endpoint, guest) = &mut **host;
        let mut served = false;
        while let Some(event) = endpoint.poll_event() {
            served = true;
            self.notices.extend(guest.handle_event(now, event, endpoint).map(|event| match event {
                Event::Joined { group } | Event::Left { group } => Notice::Confirmed(group),
                other => Notice::Endpoint(other),
            }));
        }
        served
    }

    fn inspect(&self) -> Inspection {
        let (counters, idle, waits) = match &self.role {
            Role::Endpoint(host) => (host.0.counters(), host.0.is_idle(), host.0.waits()),
            Role::Accelerator(accelerator) => (accelerator.counters(), accelerator.is_idle(), accelerator.waits()),
        };
        let peak_bytes = OWN_PROCESS.get().then(crate::memory::peak_bytes).flatten();
        let flows = self.ip.as_ref().map(|ip| ip.progress()).unwrap_or_default();
        Inspection { counters, idle, waits, peak_bytes, flows }
    }
}

impl<G: Guest> Node for Station<G> {
    type Control = Control<G::Control>;
    type Event = Notice<G::Event>;

    #[inline]
    fn handle_packet(&mut self, now: Time, packet: &[u8]) {
        STAMP.set((now, Some(self.id)));
        if self.ip.as_mut().is_some_and(|ip| ip.handle_packet(now, packet)) {
            return;
        }
        match &mut self.role {
            Role::Endpoint(host) => host.0.handle_packet(now, packet),
            Role::Accelerator(accelerator) => accelerator.handle_packet(now, packet),
        }
        self.serve(now);
    }

    #[inline]
    fn handle_train(&mut self, now: Time, train: Train<'_>) {
        if train.run().count() == 1 {
            return self.handle_packet(now, train.run().bytes());
        }
        STAMP.set((now, Some(self.id)));
        match &mut self.role {
            Role::Endpoint(host) => host.0.handle_train(now, train),
            Role::Accelerator(accelerator) => accelerator.handle_train(now, train),
        }
        self.serve(now);
    }

    fn handle_control(&mut self, now: Time, control: Self::Control) {
        STAMP.set((now, Some(self.id)));
        match (control, &mut self.role) {
            (Control::Inspect, _) => self.notices.push_back(Notice::Inspected(Box::new(self.inspect()))),
            (Control::Flows(origin), _) => self.ip.iter_mut().for_each(|ip| ip.run_flows(origin)),
            (Control::Endpoint(command), Role::Endpoint(host)) => host.0.handle_control(now, command),
            (Control::Guest(control), Role::Endpoint(host)) => host.1.handle_control(now, control, &mut host.0),
            (Control::Accelerator(control), Role::Accelerator(accelerator)) => accelerator.handle_control(now, control),
            _ => {}
        }
        self.serve(now);
    }

    fn handle_timeout(&mut self, now: Time) {
        STAMP.set((now, Some(self.id)));
        match &mut self.role {
            Role::Endpoint(host) => {
                self.ip.iter_mut().for_each(|ip| ip.handle_timeout(now));
                host.0.handle_timeout(now);
                host.1.handle_timeout(now, &mut host.0);
            }
            Role::Accelerator(accelerator) => accelerator.handle_timeout(now),
        }
        self.serve(now);
    }

    #[inline]
    fn poll_transmit(&mut self, now: Time, space: &mut [u8]) -> Option<usize> {
        loop {
            let len = match &mut self.role {
                Role::Endpoint(host) => match &mut self.ip {
                    Some(ip) => ip.poll_transmit(now, space, |space| host.0.poll_transmit(now, space)),
                    None => host.0.poll_transmit(now, space),
                },
                Role::Accelerator(accelerator) => return accelerator.poll_transmit(now, space),
            };
            // A guest that hears of a completion here may post the next collective, which has packets to send.
            if !self.serve(now) || len.is_some() {
                return len;
            }
        }
    }

    fn poll_readdress(&mut self, train: &mut [u8]) -> bool {
        match &mut self.role {
            Role::Accelerator(accelerator) => accelerator.poll_readdress(train),
            Role::Endpoint(_) => false,
        }
    }

    #[inline]
    fn poll_event(&mut self) -> Option<Self::Event> {
        if let Some(notice) = self.notices.pop_front() {
            return Some(match notice {
                Notice::Confirmed(group) => Notice::Confirmed(group),
                Notice::Endpoint(event) => Notice::Endpoint(event),
                Notice::Inspected(inspection) => Notice::Inspected(inspection),
            });
        }
        match &mut self.role {
            Role::Endpoint(host) => host.1.poll_event().map(Notice::Guest),
            Role::Accelerator(accelerator) => accelerator.poll_event().map(|event| {
                let (genz_accelerator::Event::Joined { group } | genz_accelerator::Event::Left { group }) = event;
                Notice::Confirmed(group)
            }),
        }
    }

    #[inline]
    fn poll_deadline(&self) -> Option<Time> {
        match &self.role {
            Role::Endpoint(host) => {
                let flows = self.ip.as_ref().and_then(|ip| ip.poll_deadline());
                earliest(earliest(host.0.poll_deadline(), host.1.poll_deadline()), flows)
            }
            Role::Accelerator(accelerator) => accelerator.poll_deadline(),
        }
    }
}

impl<G: Guest<Control: Serialize + DeserializeOwned, Event: Serialize + DeserializeOwned>> LinuxNode for Station<G> {
    fn start(&mut self, watcher: Watcher) -> io::Result<()> {
        OWN_PROCESS.set(true);
        self.ip.iter_mut().try_for_each(|ip| ip.start(&watcher))?;
        match &mut self.role {
            Role::Endpoint(host) => host.1.start(watcher),
            Role::Accelerator(_) => Ok(()),
        }
    }

    fn handle_ready(&mut self, now: Time, token: u32) {
        STAMP.set((now, Some(self.id)));
        if let Some(ip) = self.ip.as_mut().filter(|_| token == ip::TOKEN) {
            ip.handle_ready();
        } else if let Role::Endpoint(host) = &mut self.role {
            host.1.handle_ready(now, token, &mut host.0);
        }
        self.serve(now);
    }
}

/// No guest: the supervisor posts the commands and hears every event.
impl Guest for () {
    type Control = ();
    type Event = ();

    fn handle_control(&mut self, _: Time, (): (), _: &mut Endpoint) {}

    fn handle_event(&mut self, _: Time, event: Event, _: &mut Endpoint) -> Option<Event> {
        Some(event)
    }
}
