//! Credits on real links: their frames, and when to probe for those that were lost.
//!
//! A credit frame has the framing's EtherType and the next subtype, so that other readers pass over it. It is this
//! project's own: one byte that is 0 for a credit and 1 for a probe, the virtual channel, and a total of 64 bits.

use genz_fabric::credit::{CreditPorts, Total};
use genz_fabric::time::earliest;
use genz_fabric::{Span, Time};
use genz_wire::frame::{ETHERTYPE, HEADER_LEN, SUBTYPE, VERSION};

pub(crate) const CREDIT_SUBTYPE: u8 = SUBTYPE + 1;

/// How long a port is stalled before, and between, its probes.
const PROBE_INTERVAL: Span = Span::from_ms(10);
/// A far end that has left this many unanswered is dead, or knows nothing of credits.
const MOST_PROBES: u32 = 20;

/// What follows a credit frame's header.
pub(crate) type Body = [u8; 10];

pub(crate) struct Credits {
    pub queues: CreditPorts<Vec<u8>>,
    /// For each port: when it last probed, and how often since it last heard.
    probes: Vec<(Time, u32)>,
}

impl Credits {
    pub fn new(queues: CreditPorts<Vec<u8>>, ports: usize) -> Self {
        Self { queues, probes: vec![(Time::ZERO, 0); ports] }
    }

    /// Takes a frame, and says whether it was a credit or a probe.
    pub fn handle_frame(&mut self, port: usize, frame: &[u8]) -> bool {
        let [high, low] = ETHERTYPE.to_be_bytes();
        let body =
            frame.get(HEADER_LEN - 4..).and_then(|rest| rest.strip_prefix(&[high, low, CREDIT_SUBTYPE, VERSION]));
        let Some([kind, vc, bytes @ ..]): Option<Body> = body.and_then(|body| body.first_chunk().copied()) else {
            return false;
        };
        let total = Total { vc, bytes: u64::from_le_bytes(bytes) };
        if kind == 0 {
            self.probes[port].1 = 0;
            self.queues.handle_credit(port, total);
        } else {
            self.queues.handle_probe(port, total);
        }
        true
    }

    pub fn poll_credit(&mut self) -> Option<(usize, Body)> {
        self.queues.poll_credit().map(|(port, total)| (port, body(0, total)))
    }

    /// The probes that a port is due to send.
    pub fn poll_probes(&mut self, now: Time, port: usize) -> Vec<Body> {
        if self.probe_at(port).is_none_or(|at| now < at) {
            return Vec::new();
        }
        self.probes[port] = (now, self.probes[port].1 + 1);
        if self.probes[port].1 > MOST_PROBES {
            self.queues.open(port);
        }
        self.queues.probes(port).map(|total| body(1, total)).collect()
    }

    pub fn deadline(&self) -> Option<Time> {
        (0..self.probes.len()).map(|port| self.probe_at(port)).fold(None, earliest)
    }

    fn probe_at(&self, port: usize) -> Option<Time> {
        self.queues.stalled_since(port).map(|since| since.max(self.probes[port].0) + PROBE_INTERVAL)
    }
}

fn body(kind: u8, total: Total) -> Body {
    let mut body = [kind, total.vc, 0, 0, 0, 0, 0, 0, 0, 0];
    body[2..].copy_from_slice(&total.bytes.to_le_bytes());
    body
}
