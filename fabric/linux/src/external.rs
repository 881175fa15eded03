//! Counts what an external node sends, since it cannot be asked.

use genz_fabric::driver::PortStats;
use genz_wire::frame::Packets;

/// Adds a frame's packets to the counters of the port that sent them.
///
/// A switch leaves `ecrc` to whoever consumes a packet, and that node cannot tell whose a damaged one was.
pub(crate) fn count(sender: &mut PortStats, packets: Packets<'_>) {
    for packet in packets {
        sender.packets += 1;
        sender.bytes += packet.map_or(0, |packet| packet.bytes().len() as u64);
        sender.bad_crcs += u64::from(packet.and_then(|packet| packet.check_ecrc()).is_err());
    }
}
