//! Trains in virtual time, through the calls that the Linux driver makes.
//!
//! Each packet still takes its own time on a link and meets its own faults. The far end takes those that are left as
//! one frame when the last has come, and finds the trains in it as it would in an Ethernet frame.

use genz_fabric::{Node, Time};
use genz_wire::train;

/// What the simulator needs only if nodes may write trains.
pub(crate) struct TrainBuffers {
    /// The packets that have reached the end of one channel at this instant.
    pub frame: Vec<u8>,
    /// Where nodes write.
    space: Vec<u8>,
    /// What each node wrote last, which it may readdress.
    written: Vec<Vec<u8>>,
}

impl TrainBuffers {
    pub fn new(nodes: usize, train_bytes: usize) -> Self {
        Self { frame: Vec::new(), space: vec![0; train_bytes], written: vec![Vec::new(); nodes] }
    }

    /// The packets of the next train of the node with this index.
    pub fn poll(&mut self, now: Time, index: usize, node: &mut impl Node) -> Option<impl Iterator<Item = &[u8]>> {
        let written = &mut self.written[index];
        if written.is_empty() || !node.poll_readdress(written) {
            written.clear();
            let len = node.poll_transmit(now, &mut self.space)?;
            written.extend(&self.space[..len]);
        }
        Some(written.chunks_exact(written.len() / train::count(written)))
    }
}
