//! A process's ends of its links: packets gathered into frames, and frames into system calls.
//!
//! A packet is never held back to wait for more. A frame leaves when it is full, or when the loop has nothing left to do.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use genz_fabric::driver::PortStats;
use genz_wire::MAX_PACKET;
use genz_wire::frame::{HEADER_LEN, SUBTYPE};
use genz_wire::train::{self, Run};

use crate::capture::FrameRecorder;
use crate::device::{
    CACHE_LINE, ETHERNET_HEADER, PORT_BUFFER_BYTES, PacketSocket, ReceiveBatch, SEND_BATCH, SendBatch, Tap, first_frame,
};
use crate::error::{Error, Explain};
use crate::layout::LEAST_MTU;
use crate::meter::FrameMeter;
use crate::netlink::Netlink;
use crate::poller::{Poller, Wakeup};
use crate::wiring::{Attachment, LinkAccess};

/// With less than this for each port in a shared socket, ports get sockets of their own.
const SHARED_BUFFER_BYTES: usize = 400 << 10;
/// Closing a packet socket waits out an RCU grace period, so a process with more ports than this always shares one.
const MOST_SOCKETS: usize = 32;
/// Full frames are sent as soon as this much of them has gathered, while it is still in the cache.
const SEND_BYTES: usize = 48 << 10;

/// What starts every frame of a port.
pub(crate) type FrameHeader = [u8; HEADER_LEN];

/// An amount of traffic.
#[derive(Clone, Copy)]
pub(crate) struct Traffic {
    pub packets: usize,
    pub bytes: usize,
}

pub(crate) struct Ports {
    devices: Vec<Device>,
    ports: Vec<PortState>,
    /// For the shared socket: the port of each interface index.
    port_at: Vec<Option<usize>>,
    netlink: Netlink,
    buffer_bytes: usize,
    packets_per_frame: usize,
    /// Frames are built here, each in a slot with room for one packet more than fits.
    slab: Vec<u8>,
    free: Vec<usize>,
    /// Ports that may have an open frame.
    opened: Vec<usize>,
    closed: Vec<OutgoingFrame>,
    closed_bytes: usize,
    messages: SendBatch,
    /// Gets a copy of each frame sent.
    pub recorder: Option<FrameRecorder>,
    pub meter: Option<Box<FrameMeter>>,
}

enum Device {
    /// One socket for every interface of the namespace, so that one call serves all ports.
    Shared(PacketSocket),
    Socket(PacketSocket, usize),
    File(Tap, usize),
}

#[derive(Clone, Default)]
struct PortState {
    device: usize,
    interface: i32,
    header: FrameHeader,
    frame_bytes: usize,
    open: Option<OutgoingFrame>,
    drops: u64,
    /// The name of its interface, if that is a TAP, whose queue counts its own drops.
    tap: Option<String>,
}

#[derive(Clone, Copy)]
struct OutgoingFrame {
    port: usize,
    device: usize,
    /// Where it lies in the slab.
    start: usize,
    end: usize,
    packets: usize,
}

impl Traffic {
    #[inline]
    pub fn add_to(self, counters: &mut PortStats) {
        counters.packets += self.packets as u64;
        counters.bytes += self.bytes as u64;
    }
}

impl From<Run<'_>> for Traffic {
    #[inline]
    fn from(run: Run<'_>) -> Self {
        Self { packets: run.count(), bytes: run.bytes().len() }
    }
}

impl OutgoingFrame {
    /// Makes it longer by these packets, and gives their place.
    #[inline]
    fn append(&mut self, load: Traffic) -> usize {
        self.packets += load.packets;
        self.end += load.bytes;
        self.end - load.bytes
    }
}

impl Ports {
    /// Opens the sockets, and waits until every interface can send. `headers` has an entry for each port of the node.
    pub fn open(
        attachments: Vec<Attachment>,
        headers: Vec<FrameHeader>,
        packets_per_frame: usize,
    ) -> Result<Self, Error> {
        let longest = attachments.iter().map(|end| end.mtu).max().unwrap_or(0) + ETHERNET_HEADER;
        let (slots, slot_bytes) =
            (attachments.len() + SEND_BATCH + 1, (longest + MAX_PACKET).next_multiple_of(CACHE_LINE));
        let slab = vec![0; slots * slot_bytes + CACHE_LINE];
        let mut this = Self {
            devices: Vec::new(),
            ports: headers.into_iter().map(|header| PortState { header, ..PortState::default() }).collect(),
            port_at: Vec::new(),
            netlink: Netlink::open().context("open a netlink socket")?,
            buffer_bytes: PORT_BUFFER_BYTES,
            packets_per_frame,
            free: (0..slots).rev().map(|slot| first_frame(&slab) + slot * slot_bytes).collect(),
            slab,
            opened: Vec::new(),
            closed: Vec::new(),
            closed_bytes: 0,
            messages: SendBatch::new(),
            recorder: None,
            meter: None,
        };
        let inside = attachments.iter().filter(|end| matches!(end.access, LinkAccess::Interface { .. })).count();
        let shared = this.share_socket(inside).context("open a raw socket")?;
        for attachment in attachments {
            this.attach(attachment, shared).context("open a link")?;
        }
        Ok(this)
    }

    pub fn watch(&self, poller: &mut Poller) -> io::Result<()> {
        self.devices.iter().zip(0..).try_for_each(|(device, index)| poller.add(device, Wakeup::Device(index)))
    }

    /// Whether device 0 serves every port.
    pub fn has_one_device(&self) -> bool {
        self.devices.len() == 1
    }

    /// The least receive buffer that any port can count on.
    pub fn buffer_bytes(&self) -> usize {
        self.buffer_bytes
    }

    /// For each port, the frames that the kernel has dropped on their way in or out, for want of room.
    ///
    /// A shared socket does not say whose frames it dropped, so they count for its first port.
    pub fn kernel_drops(&mut self) -> impl Iterator<Item = u64> {
        for port in self.ports.iter_mut().filter(|port| port.frame_bytes > 0) {
            if let Device::Shared(socket) | Device::Socket(socket, _) = &self.devices[port.device] {
                port.drops += socket.take_drops();
            }
        }
        let queue = |name: &String| self.netlink.interface(name).map_or(0, |interface| interface.transmit_drops);
        self.ports.iter().map(move |port| port.drops + port.tap.as_ref().map_or(0, queue))
    }

    /// Fills `batch` from a device that is ready.
    pub fn receive(&self, device: u32, batch: &mut ReceiveBatch, poller: &Poller) -> io::Result<()> {
        match &self.devices[device as usize] {
            Device::Shared(socket) | Device::Socket(socket, _) => socket.receive_batch(batch),
            // Its interface went with a dead neighbour, and the file would be "ready" for ever.
            Device::File(tap, _) => tap.receive_batch(batch).or_else(|_| poller.remove(tap))?,
        }
        Ok(())
    }

    /// Fills `batch` from the only device. A node with one port is likely to find one frame there at most.
    pub fn poll_device(&self, batch: &mut ReceiveBatch, poller: &Poller) -> io::Result<()> {
        match (&self.devices[..], self.ports.len()) {
            ([Device::Shared(socket) | Device::Socket(socket, _)], 1) => socket.receive_one(batch),
            _ => self.receive(0, batch, poller)?,
        }
        Ok(())
    }

    /// The port by which a frame of [`ReceiveBatch::frames`] came.
    pub fn port_of(&self, device: u32, interface: i32) -> Option<usize> {
        match self.devices[device as usize] {
            Device::Shared(_) => *self.port_at.get(interface as usize)?,
            Device::Socket(_, port) | Device::File(_, port) => Some(port),
        }
    }

    /// Lets `encode` write a packet or a train straight into the port's open frame, and gives what it wrote.
    #[inline]
    pub fn write(&mut self, port: usize, encode: impl FnOnce(&mut [u8]) -> Option<usize>) -> Option<Traffic> {
        let frame = self.ports[port].open.unwrap_or_else(|| *self.begin(port));
        let (at, room) = (frame.end, frame.start + self.ports[port].frame_bytes - frame.end);
        let lent = if self.packets_per_frame == usize::MAX { room.max(MAX_PACKET) } else { MAX_PACKET };
        let bytes = encode(&mut self.slab[at..at + lent])?;
        debug_assert!(bytes <= lent, "a node writes only within the space that it is lent");
        let load = Traffic { packets: train::count(&self.slab[at..at + bytes]), bytes };
        match &mut self.ports[port].open {
            Some(open) if bytes <= room && frame.packets < self.packets_per_frame => _ = open.append(load),
            _ => self.spill(port, at..at + bytes),
        }
        Some(load)
    }

    /// Copies packets of `size` bytes each into the port's open frame, and into more as it fills.
    #[inline]
    pub fn push(&mut self, port: usize, mut packets: &[u8], size: usize) {
        debug_assert!(size <= MAX_PACKET && packets.len().is_multiple_of(size), "only whole packets are sent");
        while !packets.is_empty() {
            let frame = self.ports[port].open.unwrap_or_else(|| *self.begin(port));
            let room = packets.len().min(frame.start + self.ports[port].frame_bytes - frame.end);
            let count = (if room == size { 1 } else { room / size }).min(self.packets_per_frame - frame.packets);
            let (taken, rest) = packets.split_at(count * size);
            self.slab[frame.end..][..taken.len()].copy_from_slice(taken);
            if let Some(open) = &mut self.ports[port].open {
                open.append(Traffic { packets: count, bytes: taken.len() });
            }
            packets = rest;
            if !packets.is_empty() {
                self.end_frame(port);
            }
        }
    }

    /// Sends a frame of another subtype, after all that has been written.
    pub fn push_frame(&mut self, port: usize, subtype: u8, body: &[u8]) {
        self.end_frame(port);
        let at = self.begin(port).append(Traffic { packets: 1, bytes: body.len() });
        self.slab[at - 2] = subtype;
        self.slab[at..][..body.len()].copy_from_slice(body);
        self.end_frame(port);
    }

    /// Sends packets of `size` bytes each from where they lie in `memory`, after all that has been written.
    ///
    /// Each frame's header takes the place of the bytes before it while it is sent, so there must be room for the first.
    pub fn send_in_place(&mut self, port: usize, memory: &mut [u8], packets: Range<usize>, size: usize) {
        // P11: what was written earlier leaves first.
        self.flush();
        let PortState { device, header, frame_bytes, .. } = self.ports[port];
        let count = ((frame_bytes - header.len()) / size).min(self.packets_per_frame);
        for first in packets.clone().step_by(count * size) {
            let (start, end) = (first - header.len(), packets.end.min(first + count * size));
            let mut covered = header;
            memory[start..first].swap_with_slice(&mut covered);
            self.closed.push(OutgoingFrame { port, device, start, end, packets: (end - first) / size });
            self.send(Some(memory));
            memory[start..first].copy_from_slice(&covered);
            self.closed.clear();
        }
    }

    /// Whether the port's frames are so long that it is better to send each alone than to copy them into a batch.
    pub fn has_long_frames(&self, port: usize) -> bool {
        self.ports[port].frame_bytes.min(self.packets_per_frame.saturating_mul(MAX_PACKET)) >= SEND_BYTES
    }

    /// Ends the port's open frame, so that the next packet starts another.
    pub fn end_frame(&mut self, port: usize) {
        match self.ports[port].open.take() {
            Some(frame) if frame.packets > 0 => self.close(frame),
            Some(frame) => self.free.push(frame.start),
            None => {}
        }
    }

    /// Sends all that has been written.
    pub fn flush(&mut self) {
        for index in 0..self.opened.len() {
            self.end_frame(self.opened[index]);
        }
        self.opened.clear();
        self.send_closed();
    }

    #[cold]
    fn begin(&mut self, index: usize) -> &mut OutgoingFrame {
        let start = self.free.pop().expect("there is a slot for each port, for a batch, and for one spill");
        let port = &mut self.ports[index];
        debug_assert!(port.open.is_none(), "a port has one open frame");
        let end = start + port.header.len();
        self.slab[start..end].copy_from_slice(&port.header);
        self.opened.push(index);
        port.open.insert(OutgoingFrame { port: index, device: port.device, start, end, packets: 0 })
    }

    /// Moves a packet that was written past the end of a full frame to a new one.
    #[cold]
    fn spill(&mut self, port: usize, packet: Range<usize>) {
        let full = self.ports[port].open.take();
        let at = self.begin(port).append(Traffic { packets: 1, bytes: packet.len() });
        self.slab.copy_within(packet, at);
        full.into_iter().for_each(|frame| self.close(frame));
    }

    fn close(&mut self, frame: OutgoingFrame) {
        debug_assert!(frame.end - frame.start <= self.ports[frame.port].frame_bytes, "a frame fits its link's MTU");
        debug_assert!((1..=self.packets_per_frame).contains(&frame.packets), "a frame is neither empty nor overfull");
        self.closed.push(frame);
        self.closed_bytes += frame.end - frame.start;
        if self.closed.len() == SEND_BATCH || self.closed_bytes >= SEND_BYTES {
            self.send_closed();
        }
    }

    fn send_closed(&mut self) {
        self.send(None);
        self.free.extend(self.closed.drain(..).map(|frame| frame.start));
        self.closed_bytes = 0;
    }

    /// Sends the closed frames, which lie in the slab or `elsewhere`.
    fn send(&mut self, elsewhere: Option<&[u8]>) {
        let memory = elsewhere.unwrap_or(&self.slab);
        let bytes = |frame: &OutgoingFrame| &memory[frame.start..frame.end];
        // Stamped before it is sent, so that in a capture no answer precedes its request.
        if let Some(recorder) = &mut self.recorder {
            let of_packets = self.closed.iter().filter(|frame| bytes(frame)[ETHERNET_HEADER] == SUBTYPE);
            of_packets.for_each(|frame| recorder.sent(frame.port, bytes(frame)));
        }
        if let Some(meter) = &mut self.meter {
            self.closed.iter().for_each(|frame| meter.sent(frame.port, bytes(frame)));
        }
        for run in self.closed.chunk_by(|a, b| a.device == b.device) {
            match &self.devices[run[0].device] {
                Device::Shared(socket) | Device::Socket(socket, _) => {
                    let frames = run.iter().map(|frame| (self.ports[frame.port].interface, bytes(frame)));
                    let dropped = socket.send(frames, &mut self.messages);
                    self.ports[run[0].port].drops += dropped;
                }
                // It fails only when the neighbour is dead.
                Device::File(tap, _) => run.iter().for_each(|frame| drop(tap.send(bytes(frame)))),
            }
        }
    }

    /// Opens the socket that `interfaces` ports will share, unless its buffer would be spread too thin.
    fn share_socket(&mut self, interfaces: usize) -> io::Result<bool> {
        if interfaces == 0 {
            return Ok(false);
        }
        let socket = PacketSocket::open(interfaces * PORT_BUFFER_BYTES)?;
        let share = socket.buffer_bytes()? / interfaces;
        if share < SHARED_BUFFER_BYTES && (2..=MOST_SOCKETS).contains(&interfaces) {
            return Ok(false);
        }
        socket.bind(None)?;
        self.buffer_bytes = self.buffer_bytes.min(share);
        self.devices.push(Device::Shared(socket));
        Ok(true)
    }

    fn attach(&mut self, Attachment { port, mtu, access }: Attachment, shared: bool) -> io::Result<()> {
        if mtu < LEAST_MTU {
            return Err(io::Error::other(format!("its MTU is {mtu}, and the longest packet needs {LEAST_MTU}")));
        }
        self.ports[port].frame_bytes = mtu + ETHERNET_HEADER;
        let (socket, interface) = match access {
            LinkAccess::File(tap) => {
                self.add_device(port, Device::File(tap, port));
                return Ok(());
            }
            LinkAccess::Uplink { socket, interface } => (Some(socket), interface),
            LinkAccess::Interface { name, is_tap } => {
                let interface = self.await_running(&name)?;
                self.ports[port].tap = is_tap.then_some(name);
                self.port_at.resize(self.port_at.len().max(interface as usize + 1), None);
                self.port_at[interface as usize] = Some(port);
                let own = (!shared).then(|| PacketSocket::open(PORT_BUFFER_BYTES)).transpose()?;
                own.iter().try_for_each(|socket| socket.bind(Some(interface)))?;
                (own, interface)
            }
        };
        self.ports[port].interface = interface;
        if let Some(socket) = socket {
            self.buffer_bytes = self.buffer_bytes.min(socket.buffer_bytes()?);
            self.add_device(port, Device::Socket(socket, port));
        }
        Ok(())
    }

    fn add_device(&mut self, port: usize, device: Device) {
        self.ports[port].device = self.devices.len();
        self.devices.push(device);
    }

    /// The kernel starts an interface's queue a moment after its carrier comes, and drops what is sent before.
    fn await_running(&self, name: &str) -> io::Result<i32> {
        for _ in 0..5_000 {
            let interface = self.netlink.interface(name)?;
            if interface.running {
                return Ok(interface.index);
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Err(io::Error::other(format!("{name} did not come up in 10 s")))
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Shared(socket) | Self::Socket(socket, _) => socket.as_fd(),
            Self::File(tap, _) => tap.as_fd(),
        }
    }
}
