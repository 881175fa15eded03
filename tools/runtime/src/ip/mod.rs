//! IP across the fabric: a tunnel for Ethernet frames, and what uses it at an endpoint.
//!
//! On a fabric that stays up that is a TAP interface, for the kernel's own ping and TCP. In a scenario it is a small
//! TCP stack that runs background flows, in either driver.

mod tcp;
mod tunnel;

use std::io;
use std::sync::Arc;

use genz_fabric::topology::Topology;
use genz_fabric::{NodeId, Time};
use genz_linux::{Netlink, Tap, Watcher};
use genz_wire::Packet;

use self::tcp::Stack;
pub use self::tcp::{Flow, Progress};
use self::tunnel::{MTU, Tunnel};
pub use self::tunnel::{PREFIX_BITS, address};

/// The name of an endpoint's TAP interface.
pub const INTERFACE: &str = "genz0";
/// The [`Watcher`] token of the TAP.
pub const TOKEN: u32 = u32::MAX;

/// An endpoint's IP side. It shares the endpoint's port, packet for packet.
pub struct Ip {
    tunnel: Tunnel,
    user: IpClient,
    had_last_turn: bool,
}

enum IpClient {
    /// The TAP is there once the node's process has started.
    Kernel {
        node: NodeId,
        mac: [u8; 6],
        tap: Option<(Tap, Watcher)>,
        paused: bool,
    },
    Flows(Box<Stack>),
}

impl Ip {
    /// Gives `endpoint` a TAP interface.
    pub fn tap(topology: &Arc<Topology>, endpoint: NodeId) -> Box<Self> {
        let user = IpClient::Kernel { node: endpoint, mac: topology.mac(endpoint), tap: None, paused: false };
        Box::new(Self { tunnel: Tunnel::new(topology.clone(), endpoint), user, had_last_turn: false })
    }

    /// Gives `endpoint` its ends of the flows, if it has any.
    pub fn flows(topology: &Arc<Topology>, endpoint: NodeId, flows: &[Flow]) -> Option<Box<Self>> {
        let mut tunnel = Tunnel::new(topology.clone(), endpoint);
        let user = IpClient::Flows(Box::new(Stack::new(flows, endpoint, &mut tunnel)?));
        Some(Box::new(Self { tunnel, user, had_last_turn: false }))
    }

    /// Starts the flows' clock at `origin`, or with `None` stops them.
    pub(crate) fn run_flows(&mut self, origin: Option<Time>) {
        if let IpClient::Flows(stack) = &mut self.user {
            stack.run_from(origin);
        }
    }

    /// What the flows that end here have brought.
    pub(crate) fn progress(&self) -> Vec<Progress> {
        if let IpClient::Flows(stack) = &self.user { stack.progress() } else { Vec::new() }
    }

    /// Takes a packet if it is the tunnel's, and says whether it was.
    #[inline]
    pub(crate) fn handle_packet(&mut self, now: Time, packet: &[u8]) -> bool {
        let Ok(packet) = Packet::new(packet) else { return false };
        let Some(message) = Tunnel::recognise(packet) else { return false };
        match (packet.check_ecrc().ok().and_then(|()| self.tunnel.receive(&message)), &mut self.user) {
            // It is refused if the user has taken the interface down, which is their right.
            (Some(frame), IpClient::Kernel { tap: Some((tap, _)), .. }) => drop(tap.send(&frame)),
            (Some(frame), IpClient::Flows(stack)) => stack.handle_frame(now, frame, &mut self.tunnel),
            _ => {}
        }
        true
    }

    /// Does whatever was due by `now`.
    pub(crate) fn handle_timeout(&mut self, now: Time) {
        if let IpClient::Flows(stack) = &mut self.user
            && stack.deadline().is_some_and(|due| due <= now)
        {
            stack.poll(now, &mut self.tunnel);
        }
    }

    /// When [`Ip::handle_timeout`] is next needed.
    pub(crate) fn poll_deadline(&self) -> Option<Time> {
        if let IpClient::Flows(stack) = &self.user { stack.deadline() } else { None }
    }

    /// The next packet of the tunnel or of the `endpoint`, which take turns while both have some.
    pub(crate) fn poll_transmit(
        &mut self,
        now: Time,
        space: &mut [u8],
        mut endpoint: impl FnMut(&mut [u8]) -> Option<usize>,
    ) -> Option<usize> {
        if self.tunnel.is_empty() {
            return endpoint(space);
        }
        if std::mem::take(&mut self.had_last_turn)
            && let Some(length) = endpoint(space)
        {
            return Some(length);
        }
        self.had_last_turn = true;
        self.tunnel.poll_transmit(space).or_else(|| self.refill(now, space)).or_else(|| endpoint(space))
    }

    /// Makes the TAP interface, in the node's own process and namespace.
    pub(crate) fn start(&mut self, watcher: &Watcher) -> io::Result<()> {
        let IpClient::Kernel { node, mac, tap, .. } = &mut self.user else { return Ok(()) };
        let (file, netlink) = (Tap::create(INTERFACE)?, Netlink::open()?);
        netlink.configure(INTERFACE, MTU, *mac)?;
        netlink.add_address(INTERFACE, address(*node).into(), PREFIX_BITS)?;
        watcher.watch(&file, TOKEN)?;
        *tap = Some((file, watcher.clone()));
        Ok(())
    }

    /// Takes what the kernel has sent on the TAP.
    pub(crate) fn handle_ready(&mut self) {
        let IpClient::Kernel { tap: slot, paused, .. } = &mut self.user else { return };
        let Some((tap, watcher)) = slot else { return };
        let mut space = [0; tunnel::MAX_FRAME + 1];
        while self.tunnel.has_room() {
            match tap.receive(&mut space) {
                Ok(Some(length)) => self.tunnel.send(space[..length].to_vec()),
                Ok(None) => return,
                // The user has deleted the interface.
                Err(_) => return *slot = None,
            }
        }
        // The rest waits in the kernel's queue until the link has caught up.
        *paused = *paused || watcher.unwatch(&*tap).is_ok();
    }

    /// Lets the tunnel's user go on, now that it has drained.
    fn refill(&mut self, now: Time, space: &mut [u8]) -> Option<usize> {
        match &mut self.user {
            IpClient::Kernel { tap: Some((tap, watcher)), paused: paused @ true, .. } => {
                *paused = watcher.watch(&*tap, TOKEN).is_err();
            }
            IpClient::Kernel { .. } => {}
            IpClient::Flows(stack) => stack.poll(now, &mut self.tunnel),
        }
        self.tunnel.poll_transmit(space)
    }
}
