//! In the flow model, the bulk of messages: the flows that carry it, from when it leaves until it has arrived.
//!
//! A sender may be a window ahead of the slowest link on its path, whose queue holds the difference. It is free for its next
//! message meanwhile, so a message is two flows that begin together. One crosses the sender's own link. The other crosses the
//! rest of the path, behind the channel's earlier messages. When both have ended, an empty packet tells the receiver.
//!
//! A pipeline sends one peer many messages. Once the peer has asked for one, it is known to be running the same schedule,
//! and would ask for the rest in time. Each of those is a single flow and a single packet.

use std::collections::VecDeque;

use genz_fabric::flow::{Edges, FlowHandle, FlowRequest, Traffic};
use genz_fabric::meter::Mark;
use genz_wire::MAX_PAYLOAD;

use super::packet::{Scope, precedes};

/// The `tag` of a flow whose end needs no more than a look at the port.
pub const NO_CHANNEL: u32 = u32::MAX;

/// What one channel has queued in the fabric, oldest first.
#[derive(Debug, Default)]
pub struct InTransit {
    parts: VecDeque<Part>,
    /// Of the first part.
    flow: Option<FlowHandle>,
    bytes: usize,
    /// How many bytes may be queued when a send completes.
    allowance: usize,
    /// The scope of the latest messages, the `msgid` of the first of them, and whether the peer has asked for any.
    pipeline: Option<(Scope, u32, bool)>,
}

#[derive(Clone, Copy, Debug)]
enum Part {
    /// A message's `msgid`, and some of its bytes.
    Bytes(u32, usize),
    /// A message's `msgid`, and how many of its bytes have arrived by now.
    Arrival(u32, usize),
}

impl InTransit {
    pub fn new(allowance: usize) -> Self {
        Self { allowance, ..Self::default() }
    }

    /// Queues bytes, with an end of a flow at the point from which their sender may go on.
    pub fn push_bytes(&mut self, msgid: u32, bytes: usize) {
        let head = bytes.saturating_sub(self.allowance);
        let parts = [head, bytes - head].into_iter().filter(|&bytes| bytes > 0);
        self.parts.extend(parts.map(|bytes| Part::Bytes(msgid, bytes)));
        self.bytes += bytes;
    }

    pub fn push_arrival(&mut self, msgid: u32, bytes: usize) {
        self.parts.push_back(Part::Arrival(msgid, bytes));
    }

    /// Notes a message that is about to leave, and says whether the peer expects it.
    pub fn is_expected(&mut self, scope: Scope, msgid: u32) -> bool {
        self.pipeline.take_if(|(latest, ..)| *latest != scope);
        self.pipeline.get_or_insert((scope, msgid, false)).2
    }

    pub fn handle_get(&mut self, msgid: u32) {
        self.pipeline.iter_mut().for_each(|(_, first, is_asked)| *is_asked |= !precedes(msgid, *first));
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// The part of a window that is queued.
    pub fn weight(&self) -> f64 {
        (self.bytes as f64 / self.allowance as f64).min(1.0)
    }

    pub fn holds_up_sender(&self) -> bool {
        self.bytes > self.allowance
    }

    /// Whether one of the next three calls has something to do.
    pub fn is_ready(&self) -> bool {
        !self.is_empty() && self.flow.as_ref().is_none_or(FlowHandle::has_ended)
    }

    /// Forgets the first part if its flow has ended.
    pub fn collect(&mut self) {
        if self.flow.take_if(|flow| flow.has_ended()).is_some()
            && let Some(Part::Bytes(_, bytes)) = self.parts.pop_front()
        {
            self.bytes -= bytes;
        }
    }

    /// The `msgid`, the bytes and the handle of the next flow, if one may begin.
    pub fn start_flow(&mut self) -> Option<(u32, usize, &FlowHandle)> {
        let (Some(&Part::Bytes(msgid, bytes)), None) = (self.parts.front(), &self.flow) else { return None };
        Some((msgid, bytes, self.flow.insert(FlowHandle::default())))
    }

    /// The next message to tell the receiver of, and how much of it has arrived.
    pub fn take_arrival(&mut self) -> Option<(u32, usize)> {
        let &Part::Arrival(msgid, bytes) = self.parts.front()? else { return None };
        self.parts.pop_front();
        Some((msgid, bytes))
    }
}

/// The packets that would carry so many bytes of a message, less the two headers that cross as real packets.
pub fn bulk_traffic(bytes: usize, header: usize) -> Traffic {
    Traffic::new(bytes.div_ceil(MAX_PAYLOAD).saturating_sub(2) as u64, header, bytes as u64)
}

/// A flow of one node's own, which no window holds back.
pub fn bulk_request(edges: Edges, mark: Mark, tag: u32, handle: &FlowHandle) -> FlowRequest {
    FlowRequest { joint: None, edges, round_trips: 0.0, weight: 1.0, head_start: 0.0, mark, tag, watch: handle.watch() }
}
