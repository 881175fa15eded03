//! The ways in which the tester spoils a packet.

use genz_wire::GlobalId;
use genz_wire::collective::Head;
use genz_wire::format::{Dissection, Style};

/// One way to make a packet that the node must not take for its neighbour's.
pub type Forgery = (&'static str, fn(&mut Head));

/// Each field is wrong alone, once in its lowest bit and once in its highest.
pub const FORGERIES: [Forgery; 14] = [
    ("source", |head| head.header.src = GlobalId(head.header.src.0 ^ 0x800)),
    ("source subnet", |head| head.header.src = GlobalId(head.header.src.0 ^ 0x800_0000)),
    ("destination", |head| head.header.dst = GlobalId(head.header.dst.0 ^ 0x800)),
    ("rspctxid", |head| head.rspctxid ^= 1),
    ("rspctxid", |head| head.rspctxid ^= 0x80_0000),
    ("reqctxid", |head| head.reqctxid ^= 1),
    ("reqctxid", |head| head.reqctxid ^= 0x80_0000),
    ("pair of contexts", |head| match head.reqctxid == head.rspctxid {
        true => (head.reqctxid, head.rspctxid) = (head.reqctxid ^ 2, head.rspctxid ^ 2),
        false => std::mem::swap(&mut head.reqctxid, &mut head.rspctxid),
    }),
    ("group", |head| head.group ^= 1),
    ("group", |head| head.group ^= 0x8_0000),
    ("epoch", |head| head.epoch ^= 1),
    ("epoch", |head| head.epoch ^= 0x8000),
    ("access key", |head| head.header.akey ^= 1),
    ("access key", |head| head.header.akey ^= 0x20),
];

/// Makes the pcrc wrong, and leaves the ecrc right.
pub fn spoil_pcrc(packet: &mut [u8]) {
    packet[3] ^= 0x04;
    mend_ecrc(packet);
}

/// Flips a bit that only the ecrc covers.
pub fn spoil_ecrc(packet: &mut [u8]) {
    packet[9] ^= 1;
}

/// Gives a packet that has been changed the ecrc that it should now have.
pub fn mend_ecrc(packet: &mut [u8]) {
    let (covered, ecrc) = packet.split_at_mut(packet.len() - 3);
    ecrc.copy_from_slice(&genz_wire::crc::ecrc(covered).to_le_bytes()[..3]);
}

/// Sets every reserved bit of a packet.
pub fn set_reserved_bits(packet: &mut [u8]) {
    let copy = packet.to_vec();
    let dissection = Dissection::new(&copy);
    for field in dissection.format().fields().iter().filter(|field| field.style == Style::Reserved) {
        let bits = dissection.positions(field).flat_map(|(first, count)| first..first + count);
        bits.for_each(|bit| packet[bit / 8] |= 1 << (bit % 8));
    }
    mend_ecrc(packet);
}
