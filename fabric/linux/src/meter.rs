//! A switch's meter. It counts what the switch sends, and what endpoints send it, so that they need do nothing.

use genz_fabric::NodeId;
use genz_fabric::meter::{Meter, Reading};
use genz_fabric::topology::{NodeKind, Port, Topology};
use genz_wire::frame;

pub(crate) struct FrameMeter {
    pub meter: Meter,
    /// Each port, and whether its peer is a switch too.
    ports: Vec<(Port, bool)>,
}

impl FrameMeter {
    pub fn new(meter: Meter, topology: &Topology, switch: NodeId) -> Self {
        let ports = topology.ports(switch).iter().map(|&port| (port, topology.kind(port.peer) == NodeKind::Switch));
        Self { meter, ports: ports.collect() }
    }

    pub fn sent(&mut self, port: usize, frame: &[u8]) {
        self.add(port, self.ports[port].0.side, frame);
    }

    pub fn received(&mut self, port: usize, frame: &[u8]) {
        if let (Port { side, .. }, false) = self.ports[port] {
            self.add(port, 1 - side, frame);
        }
    }

    fn add(&mut self, port: usize, side: u8, frame: &[u8]) {
        let Ok(Some(mut packets)) = frame::packets(frame) else { return };
        while let Some(Ok(run)) = packets.next_run() {
            for train in run.trains().map(|train| train.run()) {
                let (link, bytes) = (self.ports[port].0.link, train.bytes().len() as u64);
                if let Some(account) = self.meter.account_of(train.first()) {
                    self.meter.add(Reading { account, link, side, bytes });
                }
            }
        }
    }
}
