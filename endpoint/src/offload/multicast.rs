//! The multicasts that wait to leave. They go one after another, and nobody acknowledges or resends them.

use std::collections::VecDeque;
use std::sync::Arc;

use genz_collective::GroupPlan;
use genz_fabric::flow::{Edge, FlowRequest};
use genz_fabric::meter::{Mark, MessageId};
use genz_wire::Header;
use genz_wire::message::{MulticastWriteMsg, WriteMsg};

use super::bulk::{NO_CHANNEL, bulk_request, bulk_traffic};
use super::outbox::Outgoing;
use super::packet::{Label, Role, multicast_pair};
use super::run::Runs;

#[derive(Debug, Default)]
pub struct Multicasts {
    /// Oldest first.
    queue: VecDeque<Multicast>,
    next_id: u32,
}

#[derive(Debug)]
struct Multicast {
    context: u32,
    plan: Arc<GroupPlan>,
    rank: u32,
    header: Header,
    message: Outgoing,
}

impl Multicasts {
    /// Queues a message from `rank` to its group.
    pub fn push(&mut self, context: u32, plan: &Arc<GroupPlan>, rank: u32, message: Outgoing) {
        let header = Header { akey: plan.akey, ..Header::new(plan.vertex(rank).address, plan.multicast) };
        let (plan, message) = (Arc::clone(plan), message.unasked(self.next_id));
        self.queue.push_back(Multicast { context, plan, rank, header, message });
        self.next_id = self.next_id.wrapping_add(1);
    }

    pub fn leave(&mut self, context: u32) {
        self.queue.retain(|multicast| multicast.context != context);
    }

    pub fn withdraw(&mut self, run: usize) {
        self.queue.retain(|multicast| !multicast.message.is_of(run));
    }

    /// The port by which the oldest leaves.
    pub fn port(&self) -> Option<usize> {
        self.queue.front().map(|Multicast { plan, rank, .. }| plan.vertex(*rank).port.into())
    }

    /// In the flow model, begins the oldest's flow if that is due. With it come the packets that it stands for.
    pub fn start_flow(&mut self, space: &mut [u8]) -> Option<(FlowRequest, u64)> {
        let &mut Multicast { ref plan, rank, header, ref mut message, .. } = self.queue.front_mut()?;
        let (from, (number, bytes, handle)) = (plan.vertex(rank), message.start_flow()?);
        let empty = MulticastWriteMsg { header, rcvtag: Some([0; 12]), ..Default::default() };
        let shared = bulk_traffic(bytes, empty.encode(space));
        let edge = Edge { from: from.node, port: from.port, shared, ..Edge::default() };
        let edges = plan.members.iter().map(|to| Edge { to: to.node, ..edge }).collect();
        let mark = Mark::Follows(multicast_pair(&header), MessageId { series: (plan.epoch, 0), number });
        Some((bulk_request(edges, mark, NO_CHANNEL, handle), shared.packets))
    }

    /// Encodes the oldest's next packet, unless that waits for a flow.
    pub fn transmit(&mut self, runs: &mut Runs, space: &mut [u8]) -> Option<usize> {
        let oldest = self.queue.front_mut().filter(|oldest| !oldest.message.is_flowing())?;
        let &mut Multicast { ref plan, header, ref mut message, .. } = oldest;
        let len = message.transmit(Role::Put, runs, |label, WriteMsg { msgid, woff, msgsz, payload, next, .. }| {
            let rcvtag = Some(Label { epoch: plan.epoch, ..label }.encode());
            MulticastWriteMsg { header, msgid, woff, msgsz, rcvtag, payload, next, ..Default::default() }.encode(space)
        });
        if !message.go_on(runs) {
            self.queue.pop_front();
        }
        Some(len)
    }
}
