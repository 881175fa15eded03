//! The simulator's own speed, under nodes that only copy a ready-made packet: the bound on any protocol above it.
//!
//!     cargo bench -p genz-sim

use std::convert::Infallible;
use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use genz_fabric::driver::{Config, Driver};
use genz_fabric::topology::{NodeKind, Topology};
use genz_fabric::{Node, NodeId, Time};
use genz_sim::Sim;
use genz_wire::memory::Write;
use genz_wire::{Header, MAX_PACKET, MAX_PAYLOAD};

const PACKETS: u32 = 1 << 21;

fn main() -> Result<(), Box<dyn Error>> {
    for shape in ["star:16", "fat-tree:8", "tree:16x16x16"] {
        let topology = Arc::new(Topology::parse(shape)?);
        let mut sim = Sim::new(Arc::clone(&topology), Config::default(), |node| Sender::new(&topology, node))?;
        let start = Instant::now();
        sim.next_event(Time::NEVER)?;
        let seconds = start.elapsed().as_secs_f64();
        println!("{shape:<14} {:5.1} million hops/s", sim.finish()?.total().packets as f64 / seconds / 1e6);
    }
    Ok(())
}

/// Sends its share of the packets to the next endpoint, as in a ring.
struct Sender {
    packet: Vec<u8>,
    left: u32,
}

impl Sender {
    fn new(topology: &Topology, node: NodeId) -> Self {
        let endpoints = topology.endpoints().len() as u32;
        let header = Header::new(topology.address(node), topology.address(NodeId((node.0 + 1) % endpoints)));
        let mut space = [0; MAX_PACKET];
        let len = Write { header, payload: &[0; MAX_PAYLOAD], ..Write::default() }.encode(&mut space);
        let left = if topology.kind(node) == NodeKind::Endpoint { PACKETS / endpoints } else { 0 };
        Self { packet: space[..len].to_vec(), left }
    }
}

impl Node for Sender {
    type Control = Infallible;
    type Event = Infallible;

    fn handle_packet(&mut self, _: Time, _: &[u8]) {}

    fn handle_control(&mut self, _: Time, _: Infallible) {}

    fn handle_timeout(&mut self, _: Time) {}

    fn poll_transmit(&mut self, _: Time, space: &mut [u8]) -> Option<usize> {
        self.left = self.left.checked_sub(1)?;
        space[..self.packet.len()].copy_from_slice(&self.packet);
        Some(self.packet.len())
    }

    fn poll_event(&mut self) -> Option<Infallible> {
        None
    }

    fn poll_deadline(&self) -> Option<Time> {
        None
    }
}
