//! Passes a driver's calls to an endpoint and its host, or to an accelerator.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use genz_accelerator::Accelerator;
use genz_collective::Counters;
use genz_endpoint::{Command, Endpoint};
use genz_fabric::flow::FlowRequest;
use genz_fabric::meter::Mark;
use genz_fabric::time::earliest;
use genz_fabric::topology::{NodeKind, Topology};
use genz_fabric::{Node, NodeId, Span, Time};
use genz_linux::{LinuxNode, Watcher};
use genz_manager::Request;
use genz_scenario::Scenario;
use genz_wire::Packet;
use genz_wire::train::Train;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Control, Event, Host, Inspection};
use crate::cosim::{Adapter, Lockstep};
use crate::ip::{self, Ip};
use crate::tap::{Tapped, Watch};
use crate::workload::WorkloadDriver;
use crate::{process, setup};

/// On namespaces each report wakes the supervisor, so a node leaves this long between two of its polling.
const POLLING_REPORT_GAP: Span = Span::from_ms(25);

/// An endpoint with its host, or an accelerator.
pub struct NodeRuntime<H: Host> {
    id: NodeId,
    role: Role<H>,
    /// An endpoint's IP side, if it has one.
    ip: Option<Box<Ip>>,
    has_own_process: bool,
    /// How many polls it had sent when it last said so, and when it may say so again.
    polled: (u64, Time),
    events: VecDeque<Event<H::Event>>,
}

enum Role<H: Host> {
    Endpoint(Box<EndNode<H>>),
    Accelerator(Box<Accelerator>),
    /// A co-simulated or tapped node, which is passed every call as it is.
    Boxed(Box<dyn Node<Control = Control<H::Control>, Event = Event<H::Event>> + Send>),
}

struct EndNode<H> {
    endpoint: Endpoint,
    host: H,
}

impl NodeRuntime<WorkloadDriver> {
    /// A node that someone else's code plays. Only an endpoint has a use for the host.
    pub fn cosim(lockstep: Lockstep, topology: &Arc<Topology>, id: NodeId, host: WorkloadDriver) -> Self {
        Self::with_role(id, Role::Boxed(Box::new(Adapter::new(lockstep, Arc::clone(topology), host))))
    }

    /// Shows `watch` all that goes in and out.
    #[must_use]
    pub fn tapped(mut self, watch: Arc<Watch>) -> Self {
        if let Role::Endpoint(end) = &mut self.role {
            end.host.tap(self.id, Arc::clone(&watch));
        }
        Self::with_role(self.id, Role::Boxed(Box::new(Tapped { id: self.id, node: self, watch })))
    }
}

impl<H: Host> NodeRuntime<H> {
    /// What the scenario has at a node. Only an endpoint keeps the host.
    pub fn new(scenario: &Scenario, topology: &Arc<Topology>, id: NodeId, host: H) -> Self {
        process::name_nodes(topology);
        let role = match topology.kind(id) {
            NodeKind::Endpoint => {
                let endpoint = Endpoint::new(Arc::clone(topology), setup::endpoint_config(scenario));
                Role::Endpoint(Box::new(EndNode { endpoint, host }))
            }
            _ => Role::Accelerator(Box::default()),
        };
        Self::with_role(id, role)
    }

    fn with_role(id: NodeId, role: Role<H>) -> Self {
        Self { id, role, ip: None, has_own_process: false, polled: (0, Time::ZERO), events: VecDeque::new() }
    }

    /// Replaces its accelerator, if it is one.
    #[must_use]
    pub fn with_accelerator(mut self, make: impl FnOnce() -> Accelerator) -> Self {
        if let Role::Accelerator(accelerator) = &mut self.role {
            **accelerator = make();
        }
        self
    }

    /// Gives it an IP side, which shares its port.
    #[must_use]
    pub fn with_ip(self, ip: Option<Box<Ip>>) -> Self {
        Self { ip, ..self }
    }

    /// Gives the host what the endpoint has to report, and says whether there was anything.
    #[inline]
    fn serve(&mut self, now: Time) -> bool {
        let Role::Endpoint(end) = &mut self.role else { return false };
        let EndNode { endpoint, host } = &mut **end;
        let mut served = false;
        while let Some(event) = endpoint.poll_event() {
            served = true;
            match event {
                genz_endpoint::Event::Suspended { group, epoch, progress } => {
                    self.events.push_back(Event::Request(Request::Progress { group, epoch, progress }));
                }
                genz_endpoint::Event::TreeBroken { group } => {
                    self.events.push_back(Event::Request(Request::Repair { group }))
                }
                genz_endpoint::Event::GroupFailed { group, reason } => {
                    self.events.push_back(Event::Request(Request::Failed { group, reason }))
                }
                event => host.handle_event(now, event, endpoint),
            }
        }
        served
    }

    fn counters(&self) -> Counters {
        match &self.role {
            Role::Endpoint(end) => end.endpoint.counters(),
            Role::Accelerator(accelerator) => accelerator.counters(),
            Role::Boxed(_) => Counters::default(),
        }
    }

    /// Every loss detector polls, so this one count shows that any of them has run out of patience.
    fn report_polling(&mut self, now: Time) {
        let (polls, (reported, not_before)) = (self.counters().polls, self.polled);
        if polls > reported && now >= not_before {
            self.polled = (polls, if self.has_own_process { now + POLLING_REPORT_GAP } else { now });
            self.events.push_back(Event::Polling);
        }
    }

    fn inspect(&self) -> Inspection {
        let (idle, waits) = match &self.role {
            Role::Endpoint(end) => (end.endpoint.is_idle(), end.endpoint.waits()),
            Role::Accelerator(accelerator) => (accelerator.is_idle(), accelerator.waits()),
            Role::Boxed(_) => unreachable!("it answers for itself"),
        };
        let peak_bytes = self.has_own_process.then(process::peak_bytes).flatten();
        let flows = self.ip.as_ref().map(|ip| ip.progress()).unwrap_or_default();
        Inspection { counters: self.counters(), idle, waits, peak_bytes, flows }
    }
}

impl<H: Host> Node for NodeRuntime<H> {
    type Control = Control<H::Control>;
    type Event = Event<H::Event>;

    fn mark(packet: Packet<'_>) -> Option<Mark> {
        genz_endpoint::mark(packet)
    }

    #[inline]
    fn handle_packet(&mut self, now: Time, packet: &[u8]) {
        process::stamp(now, Some(self.id));
        if self.ip.as_mut().is_some_and(|ip| ip.handle_packet(now, packet)) {
            return;
        }
        match &mut self.role {
            Role::Endpoint(end) => end.endpoint.handle_packet(now, packet),
            Role::Accelerator(accelerator) => accelerator.handle_packet(now, packet),
            Role::Boxed(node) => node.handle_packet(now, packet),
        }
        self.serve(now);
    }

    #[inline]
    fn handle_train(&mut self, now: Time, train: Train<'_>) {
        if train.run().count() == 1 {
            return self.handle_packet(now, train.run().bytes());
        }
        process::stamp(now, Some(self.id));
        match &mut self.role {
            Role::Endpoint(end) => end.endpoint.handle_train(now, train),
            Role::Accelerator(accelerator) => accelerator.handle_train(now, train),
            Role::Boxed(node) => node.handle_train(now, train),
        }
        self.serve(now);
    }

    fn handle_control(&mut self, now: Time, control: Self::Control) {
        process::stamp(now, Some(self.id));
        match &control {
            _ if matches!(self.role, Role::Boxed(_)) => {}
            Control::Join(plan, _) => self.events.push_back(Event::Confirmed(plan.id)),
            Control::Leave(group) => self.events.push_back(Event::Confirmed(*group)),
            _ => {}
        }
        match (control, &mut self.role) {
            (control, Role::Boxed(node)) => node.handle_control(now, control),
            (Control::Inspect, _) => self.events.push_back(Event::Inspected(Box::new(self.inspect()))),
            (Control::Flows(origin), _) => self.ip.iter_mut().for_each(|ip| ip.run_flows(origin)),
            (Control::Join(plan, rank), Role::Endpoint(end)) => {
                end.endpoint.handle_control(now, Command::Join { plan, rank })
            }
            (Control::Leave(group), Role::Endpoint(end)) => end.endpoint.handle_control(now, Command::Leave { group }),
            (Control::Endpoint(command), Role::Endpoint(end)) => end.endpoint.handle_control(now, command),
            (Control::Answer(ticket, result), Role::Endpoint(end)) => {
                end.host.handle_answer(now, ticket, result, &mut end.endpoint)
            }
            (Control::Host(control), Role::Endpoint(end)) => end.host.handle_control(now, control, &mut end.endpoint),
            (Control::Join(plan, vertex), Role::Accelerator(accelerator)) => {
                accelerator.handle_control(now, genz_accelerator::Control::Join { plan, vertex });
            }
            (Control::Leave(group), Role::Accelerator(accelerator)) => {
                accelerator.handle_control(now, genz_accelerator::Control::Leave { group });
            }
            (_, Role::Accelerator(_)) => debug_assert!(false, "only an endpoint is told this"),
        }
        self.serve(now);
    }

    fn handle_timeout(&mut self, now: Time) {
        process::stamp(now, Some(self.id));
        match &mut self.role {
            Role::Endpoint(end) => {
                self.ip.iter_mut().for_each(|ip| ip.handle_timeout(now));
                end.endpoint.handle_timeout(now);
                end.host.handle_timeout(now, &mut end.endpoint);
            }
            Role::Accelerator(accelerator) => accelerator.handle_timeout(now),
            Role::Boxed(node) => return node.handle_timeout(now),
        }
        self.report_polling(now);
        self.serve(now);
    }

    #[inline]
    fn poll_transmit(&mut self, now: Time, space: &mut [u8]) -> Option<usize> {
        self.poll_transmit_on(now, 0, space)
    }

    #[inline]
    fn poll_transmit_on(&mut self, now: Time, port: usize, space: &mut [u8]) -> Option<usize> {
        loop {
            let end = match &mut self.role {
                Role::Endpoint(end) => end,
                Role::Accelerator(accelerator) => return accelerator.poll_transmit(now, space),
                Role::Boxed(node) => return node.poll_transmit_on(now, port, space),
            };
            let mut poll = |space: &mut [u8]| end.endpoint.poll_transmit_on(now, port, space);
            let len = match self.ip.as_mut().filter(|_| port == 0) {
                Some(ip) => ip.poll_transmit(now, space, poll),
                None => poll(space),
            };
            // A host that hears of a completion here may post the next collective, which has packets to send.
            if !self.serve(now) || len.is_some() {
                return len;
            }
        }
    }

    #[inline]
    fn poll_flow(&mut self) -> Option<FlowRequest> {
        match &mut self.role {
            Role::Endpoint(end) => end.endpoint.poll_flow(),
            Role::Accelerator(_) => None,
            Role::Boxed(node) => node.poll_flow(),
        }
    }

    fn handle_flow_end(&mut self, tag: u32) {
        match &mut self.role {
            Role::Endpoint(end) => end.endpoint.handle_flow_end(tag),
            Role::Accelerator(_) => {}
            Role::Boxed(node) => node.handle_flow_end(tag),
        }
    }

    fn slots_in_use(&self) -> u32 {
        if let Role::Accelerator(accelerator) = &self.role { accelerator.slots_in_use() } else { 0 }
    }

    fn poll_readdress(&mut self, train: &mut [u8]) -> bool {
        match &mut self.role {
            Role::Accelerator(accelerator) => accelerator.poll_readdress(train),
            Role::Endpoint(_) | Role::Boxed(_) => false,
        }
    }

    #[inline]
    fn poll_event(&mut self) -> Option<Self::Event> {
        self.events.pop_front().or_else(|| match &mut self.role {
            Role::Endpoint(end) => end.host.poll_event(),
            Role::Accelerator(_) => None,
            Role::Boxed(node) => node.poll_event(),
        })
    }

    #[inline]
    fn poll_deadline(&self) -> Option<Time> {
        match &self.role {
            Role::Endpoint(end) => {
                let flows = self.ip.as_ref().and_then(|ip| ip.poll_deadline());
                earliest(earliest(end.endpoint.poll_deadline(), end.host.poll_deadline()), flows)
            }
            Role::Accelerator(accelerator) => accelerator.poll_deadline(),
            Role::Boxed(node) => node.poll_deadline(),
        }
    }
}

impl<H: Host<Control: Serialize + DeserializeOwned, Event: Serialize + DeserializeOwned>> LinuxNode for NodeRuntime<H> {
    fn start(&mut self, watcher: Watcher) -> io::Result<()> {
        self.has_own_process = true;
        self.ip.iter_mut().try_for_each(|ip| ip.start(&watcher))?;
        match &mut self.role {
            Role::Endpoint(end) => end.host.start(watcher),
            Role::Accelerator(_) | Role::Boxed(_) => Ok(()),
        }
    }

    fn handle_ready(&mut self, now: Time, token: u32) {
        process::stamp(now, Some(self.id));
        if let Some(ip) = self.ip.as_mut().filter(|_| token == ip::TOKEN) {
            ip.handle_ready();
        } else if let Role::Endpoint(end) = &mut self.role {
            end.host.handle_ready(now, token, &mut end.endpoint);
        }
        self.serve(now);
    }
}
