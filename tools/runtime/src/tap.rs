//! Shows a watcher what goes into one node and what comes out, before any link has delayed or lost it.

use std::sync::Arc;

use genz_collective::GroupPlan;
use genz_endpoint::{Completion, Post};
use genz_fabric::flow::FlowRequest;
use genz_fabric::{Node, NodeId, Time};
use genz_wire::frame::Packets;
use genz_wire::train::Train;

use crate::node::Control;

/// Who watches, and which nodes. It is for the simulator, and changes nothing in a run.
#[derive(Clone)]
pub struct Tap {
    /// By name. With none, it watches every endpoint and accelerator.
    pub nodes: Vec<String>,
    /// Is shown each node's events in the order of their times.
    pub watch: Arc<Watch>,
}

/// What a [`Tap`] calls.
pub type Watch = dyn Fn(NodeId, Time, Seen<'_>) + Send + Sync;

/// What a [`Tap`] sees.
#[derive(Clone, Copy)]
pub enum Seen<'a> {
    /// The node has joined a group, as the vertex with this number.
    Joined(&'a Arc<GroupPlan>, u32),
    /// It has left the group with this id.
    Left(u32),
    /// A packet has arrived, which may be damaged.
    Received(&'a [u8]),
    /// It has put a packet on its link.
    Sent(&'a [u8]),
    /// Its workload has posted a collective.
    Posted(&'a Post),
    /// One has ended.
    Completed(&'a Completion),
}

impl Tap {
    /// Whether it watches the node with this name.
    pub fn is_on(&self, node: &str) -> bool {
        self.nodes.is_empty() || self.nodes.iter().any(|name| name.eq_ignore_ascii_case(node))
    }
}

/// A node with a tap on it.
pub(crate) struct Tapped<N> {
    pub id: NodeId,
    pub node: N,
    pub watch: Arc<Watch>,
}

impl<C, N: Node<Control = Control<C>>> Node for Tapped<N> {
    type Control = N::Control;
    type Event = N::Event;

    fn handle_packet(&mut self, now: Time, packet: &[u8]) {
        (self.watch)(self.id, now, Seen::Received(packet));
        self.node.handle_packet(now, packet);
    }

    fn handle_train(&mut self, now: Time, train: Train<'_>) {
        train.run().packets().for_each(|packet| (self.watch)(self.id, now, Seen::Received(packet.bytes())));
        self.node.handle_train(now, train);
    }

    fn handle_control(&mut self, now: Time, control: Self::Control) {
        match &control {
            Control::Join(plan, vertex) => (self.watch)(self.id, now, Seen::Joined(plan, *vertex)),
            Control::Leave(group) => (self.watch)(self.id, now, Seen::Left(*group)),
            _ => {}
        }
        self.node.handle_control(now, control);
    }

    fn handle_timeout(&mut self, now: Time) {
        self.node.handle_timeout(now);
    }

    fn poll_transmit(&mut self, now: Time, space: &mut [u8]) -> Option<usize> {
        self.poll_transmit_on(now, 0, space)
    }

    fn poll_transmit_on(&mut self, now: Time, port: usize, space: &mut [u8]) -> Option<usize> {
        let len = self.node.poll_transmit_on(now, port, space)?;
        for packet in Packets::new(&space[..len]).map_while(Result::ok) {
            (self.watch)(self.id, now, Seen::Sent(packet.bytes()));
        }
        Some(len)
    }

    fn poll_flow(&mut self) -> Option<FlowRequest> {
        self.node.poll_flow()
    }

    fn handle_flow_end(&mut self, tag: u32) {
        self.node.handle_flow_end(tag);
    }

    fn poll_event(&mut self) -> Option<Self::Event> {
        self.node.poll_event()
    }

    fn poll_deadline(&self) -> Option<Time> {
        self.node.poll_deadline()
    }
}
