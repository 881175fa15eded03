//! Credit flow control in virtual time: packets wait in their nodes' queues, and credits take a link's delay to return.

use std::collections::VecDeque;

use genz_fabric::credit::{CreditPorts, HoldId, Total};
use genz_fabric::driver::Stats;
use genz_fabric::topology::{LinkId, Topology};
use genz_fabric::{NodeId, Time};

use crate::event_queue::EventKind;
use crate::link_layer::{LinkLayer, channel_of};

pub(crate) struct CreditLayer {
    /// By node. A packet is known by its buffer.
    nodes: Vec<CreditPorts<u32>>,
    /// By channel: the credits on their way to its sender, and whether it is to be woken when its link is free.
    channels: Vec<(VecDeque<Total>, bool)>,
}

impl CreditLayer {
    pub fn new(topology: &Topology) -> Self {
        let nodes = topology.nodes().iter().map(|&node| CreditPorts::new(topology, node)).collect();
        Self { nodes, channels: vec![Default::default(); 2 * topology.links().len()] }
    }

    /// Takes a packet at the end of its channel into the buffer there.
    pub fn admit(&mut self, links: &LinkLayer, channel: u32, buffer: u32) -> HoldId {
        let (node, port) = links.receiver(channel);
        self.nodes[node.0 as usize].admit(port, links.vc(buffer), links.packet(buffer).len())
    }

    /// Lets go of a packet that a node has dealt with.
    pub fn release(&mut self, now: Time, (topology, links): (&Topology, &mut LinkLayer), node: NodeId, hold: HoldId) {
        self.nodes[node.0 as usize].release(hold);
        self.return_credit(now, topology, links, node);
    }

    /// Queues a packet for a channel, which takes over its buffer.
    pub fn send(
        &mut self,
        now: Time,
        (topology, links): (&Topology, &mut LinkLayer),
        channel: u32,
        buffer: u32,
        hold: Option<HoldId>,
    ) {
        let (node, port) = links.receiver(channel ^ 1);
        self.nodes[node.0 as usize].enqueue(now, port, hold, (buffer, links.packet(buffer).len()));
        self.drain(now, topology, links, channel);
    }

    /// The oldest credit on its way to a channel's sender has come or, if not `is_credit`, its link is free.
    pub fn wake(&mut self, now: Time, (topology, links): (&Topology, &mut LinkLayer), channel: u32, is_credit: bool) {
        let ((node, port), (credits, is_awaited)) = (links.receiver(channel ^ 1), &mut self.channels[channel as usize]);
        match is_credit {
            true => self.nodes[node.0 as usize].handle_credit(port, credits.pop_front().expect("each has its event")),
            false => *is_awaited = false,
        }
        self.drain(now, topology, links, channel);
    }

    pub fn queued(&self, node: NodeId, port: usize) -> u64 {
        self.nodes[node.0 as usize].queued(port)
    }

    pub fn of(&mut self, node: NodeId) -> &mut CreditPorts<u32> {
        &mut self.nodes[node.0 as usize]
    }

    /// Adds what only the queues know.
    pub fn complete(&self, links: &LinkLayer, stats: &mut Stats) {
        for (channel, stats) in (0..).zip(stats.links.as_flattened_mut()) {
            let (node, port) = links.receiver(channel ^ 1);
            *stats = self.nodes[node.0 as usize].stats(port, *stats);
        }
    }

    fn drain(&mut self, now: Time, topology: &Topology, links: &mut LinkLayer, channel: u32) {
        let (node, port) = links.receiver(channel ^ 1);
        let ports = &mut self.nodes[node.0 as usize];
        while links.free_at(channel) <= now
            && let Some(departure) = ports.dequeue(now, port)
        {
            let len = links.packet(departure.packet).len();
            ports.recount(port, departure.vc, len, links.send_queued(now, channel, &departure));
        }
        let free_at = links.free_at(channel);
        if free_at > now && ports.queued(port) > 0 && !std::mem::replace(&mut self.channels[channel as usize].1, true) {
            links.events.push(free_at, EventKind::LinkFree, channel);
        }
        self.return_credit(now, topology, links, node);
    }

    fn return_credit(&mut self, now: Time, topology: &Topology, links: &mut LinkLayer, node: NodeId) {
        while let Some((port, credit)) = self.nodes[node.0 as usize].poll_credit() {
            let channel = channel_of(&topology.ports(node)[port]) ^ 1;
            self.channels[channel as usize].0.push_back(credit);
            links.events.push(now + topology.link(LinkId(channel >> 1)).delay, EventKind::Credit, channel);
        }
    }
}
