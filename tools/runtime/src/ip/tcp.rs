//! Real TCP flows by `smoltcp`, as background traffic for the collectives to compete with.

use std::collections::VecDeque;

use genz_fabric::{NodeId, Span, Time};
use serde::{Deserialize, Serialize};
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{Device, DeviceCapabilities, Medium, RxToken, TxToken};
use smoltcp::socket::tcp::{CongestionControl, Socket, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr};

use super::tunnel::{self, Tunnel};

/// Each flow's window. It fills 100 Gb/s for a round trip of 20 µs.
const WINDOW_BYTES: usize = 256 << 10;
/// Flow `i` uses this port plus `i`, at both ends.
const FIRST_PORT: u16 = 1024;

/// One flow, between endpoints.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "as in a scenario")]
pub struct Flow {
    pub from: NodeId,
    pub to: NodeId,
    /// `None` goes on until it is stopped.
    pub bytes: Option<u64>,
    pub start: Span,
}

/// What a flow's receiver has had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// The flow's place in the scenario.
    pub flow: usize,
    /// Bytes that arrived in order.
    pub bytes: u64,
    /// From the flow's start to the last of them.
    pub time: Span,
}

/// One endpoint's TCP stack, and its ends of the flows.
pub struct Stack {
    interface: Interface,
    sockets: SocketSet<'static>,
    ends: Vec<End>,
    received: VecDeque<Vec<u8>>,
    /// When the flows' start times count from, while they run.
    origin: Option<Time>,
    /// When it next has something to do.
    due: Option<Time>,
}

struct End {
    flow: Flow,
    socket: SocketHandle,
    sends: bool,
    connected: bool,
    progress: Progress,
}

impl Stack {
    /// The stack of `node`, if any of the flows starts or ends there.
    pub fn new(flows: &[Flow], node: NodeId, tunnel: &mut Tunnel) -> Option<Self> {
        let mut sockets = SocketSet::new(Vec::new());
        let mine = flows.iter().enumerate().filter(|(_, flow)| flow.from == node || flow.to == node);
        let ends: Vec<_> = mine.map(|(index, &flow)| End::new(index, flow, flow.from == node, &mut sockets)).collect();
        if ends.is_empty() {
            return None;
        }
        // The tunnel adds the Ethernet header. `smoltcp` would ask by ARP, for one peer a second.
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = node.0.into();
        let mut received = VecDeque::new();
        let mut interface = Interface::new(config, &mut Port { received: &mut received, tunnel }, Instant::ZERO);
        interface.update_ip_addrs(|own| own.extend([IpCidr::new(tunnel::address(node).into(), tunnel::PREFIX_BITS)]));
        Some(Self { interface, sockets, ends, received, origin: None, due: None })
    }

    /// Starts the flows' clock at `origin`, or with `None` silences them.
    pub fn run_from(&mut self, origin: Option<Time>) {
        (self.origin, self.due) = (origin, origin);
    }

    pub fn progress(&self) -> Vec<Progress> {
        self.ends.iter().filter(|end| !end.sends).map(|end| end.progress).collect()
    }

    pub fn handle_frame(&mut self, now: Time, frame: Vec<u8>, tunnel: &mut Tunnel) {
        if self.origin.is_some() && frame.len() > tunnel::ETHERNET_HEADER {
            self.received.push_back(frame);
            self.poll(now, tunnel);
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.due
    }

    /// Does all that can be done now. If the tunnel fills, it is to be called again when that has drained.
    pub fn poll(&mut self, now: Time, tunnel: &mut Tunnel) {
        let Some(origin) = self.origin else { return };
        let instant = Instant::from_micros((now.as_ns() / 1_000) as i64);
        let mut port = Port { received: &mut self.received, tunnel };
        while !port.received.is_empty() {
            self.interface.poll_ingress_single(instant, &mut port, &mut self.sockets);
        }
        for end in &mut self.ends {
            end.work(now, origin, self.sockets.get_mut(end.socket), &mut self.interface);
        }
        self.interface.poll(instant, &mut port, &mut self.sockets);

        let timer = self.interface.poll_at(instant, &self.sockets).filter(|_| port.tunnel.has_room());
        // Its clock counts microseconds, so it has nothing new to say before the next one.
        let timer =
            timer.map(|at| Time::ZERO + Span::from_us(at.total_micros().max(instant.total_micros() + 1) as u64));
        let starts = self.ends.iter().filter(|end| end.sends && !end.connected).map(|end| origin + end.flow.start);
        self.due = starts.chain(timer).min();
    }
}

impl End {
    fn new(index: usize, flow: Flow, sends: bool, sockets: &mut SocketSet) -> Self {
        let buffer = |used: bool| SocketBuffer::new(vec![0; if used { WINDOW_BYTES } else { 64 }]);
        let mut socket = Socket::new(buffer(!sends), buffer(sends));
        socket.set_congestion_control(CongestionControl::Reno);
        // Both would wait for milliseconds, on a fabric whose round trip takes microseconds.
        socket.set_ack_delay(None);
        socket.set_nagle_enabled(false);
        if !sends {
            socket.listen(FIRST_PORT + index as u16).expect("the socket is new and the port is not 0");
        }
        let progress = Progress { flow: index, ..Progress::default() };
        Self { flow, socket: sockets.add(socket), sends, connected: false, progress }
    }

    fn work(&mut self, now: Time, origin: Time, socket: &mut Socket, interface: &mut Interface) {
        let start = origin + self.flow.start;
        if !self.sends {
            while let Ok(bytes @ 1..) = socket.recv(|data| (data.len(), data.len())) {
                self.progress.bytes += bytes as u64;
                self.progress.time = now - start;
            }
        } else if self.connected {
            let left = |sent: u64| self.flow.bytes.map_or(u64::MAX, |bytes| bytes - sent);
            loop {
                let most = usize::try_from(left(self.progress.bytes)).unwrap_or(usize::MAX);
                let Ok(bytes @ 1..) = socket.send(|room| (room.len().min(most), room.len().min(most))) else { break };
                self.progress.bytes += bytes as u64;
            }
        } else if now >= start {
            let port = FIRST_PORT + self.progress.flow as u16;
            let peer = (tunnel::address(self.flow.to), port);
            socket.connect(interface.context(), peer, port).expect("the socket is new and both ends have addresses");
            self.connected = true;
        }
    }
}

/// The tunnel, as `smoltcp` sees it.
struct Port<'a> {
    received: &'a mut VecDeque<Vec<u8>>,
    tunnel: &'a mut Tunnel,
}

struct Received(Vec<u8>);

impl Device for Port<'_> {
    type RxToken<'a>
        = Received
    where
        Self: 'a;
    type TxToken<'a>
        = &'a mut Tunnel
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Received, &mut Tunnel)> {
        Some((Received(self.received.pop_front()?), self.tunnel))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Tunnel> {
        self.tunnel.has_room().then_some(self.tunnel)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = tunnel::MTU;
        capabilities
    }
}

impl RxToken for Received {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0[tunnel::ETHERNET_HEADER..])
    }
}

impl TxToken for &mut Tunnel {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let mut frame = vec![0; tunnel::ETHERNET_HEADER + length];
        let result = write(&mut frame[tunnel::ETHERNET_HEADER..]);
        self.send_ipv4(frame);
        result
    }
}
