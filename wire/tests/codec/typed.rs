//! The typed bodies against the codec that works by field name.

use genz_wire::ack::Ack;
use genz_wire::collective::{Acked, Collective, Head};
use genz_wire::format::{Dissection, Style, Value};
use genz_wire::memory::{LdmRead, LdmReadResponse, Read, ReadResponse, Write};
use genz_wire::message::{MulticastWriteMsg, WriteMsg};
use genz_wire::multicast::Encap;
use genz_wire::{Class, Error, MAX_PACKET, MAX_PAYLOAD, Packet};

use crate::for_packets;

/// Parses a packet with its typed body, and encodes that into a dirty buffer.
fn through_typed_body(packet: Packet<'_>) -> Option<Vec<u8>> {
    let mut space = [0xa5; MAX_PACKET];
    let length = match packet.class() {
        Class::Collective => {
            let read = Collective::parse(packet).unwrap();
            read.head.encode(read.descriptor().as_ref(), read.cause().as_ref(), read.payload, &mut space)
        }
        Class::Ack => Ack::parse(packet).unwrap().encode(&mut space),
        Class::WriteMsg => WriteMsg::parse(packet).unwrap().encode(&mut space),
        Class::MulticastWriteMsg => MulticastWriteMsg::parse(packet).unwrap().encode(&mut space),
        Class::Read => Read::parse(packet).unwrap().encode(&mut space),
        Class::ReadResponse => ReadResponse::parse(packet).unwrap().encode(&mut space),
        Class::Write => Write::parse(packet).unwrap().encode(&mut space),
        Class::LdmRead => LdmRead::parse(packet).unwrap().encode(&mut space),
        Class::LdmReadResponse => LdmReadResponse::parse(packet).unwrap().encode(&mut space),
        Class::Encap => Encap::parse(packet).unwrap().encode(&mut space),
        _ => return None,
    };
    Some(space[..length].to_vec())
}

/// The fields that a class's typed body does not keep.
fn dropped(class: Class) -> &'static [&'static str] {
    match class {
        Class::Collective | Class::Encap => &["nh", "nexthdr"],
        Class::Ack => &["rnr_qd", "rs"],
        Class::WriteMsg => &["fps"],
        Class::Read | Class::Write => &["ta", "tc", "ns", "un", "pu", "rc", "pd", "fps"],
        _ => &[],
    }
}

#[test]
fn typed_bodies_keep_their_fields_and_send_all_others_as_zero() {
    for_packets(64, |_, bytes| {
        let packet = Packet::new(bytes).unwrap();
        let Some(again) = through_typed_body(packet) else { return };
        let (before, after) = (Dissection::new(bytes), Dissection::new(&again));
        assert_eq!(after.error(), None);
        for field in before.format().fields().iter().filter(|field| !["len", "pcrc", "ecrc"].contains(&&*field.name)) {
            if field.style == Style::Reserved || field.name == "pm" || dropped(packet.class()).contains(&&*field.name) {
                assert!(matches!(after.value(field), None | Some(Value::Number(0))), "{}", field.name);
            } else {
                assert_eq!(after.value(field), before.value(field), "{}", field.name);
            }
        }
    });
}

#[test]
fn a_body_refuses_packets_of_other_formats() {
    for_packets(1, |_, bytes| {
        let packet = Packet::new(bytes).unwrap();
        let refusal = (packet.class() != Class::Ack).then_some(Error::Unexpected(packet.operation()));
        assert_eq!(Ack::parse(packet).err(), refusal);
    });
}

#[test]
fn an_acknowledgment_names_its_collective_request() {
    for_packets(8, |_, bytes| {
        let Ok(Collective { head, .. }) = Collective::parse(Packet::new(bytes).unwrap()) else { return };
        let Head { group, phase, collective, segment, epoch, kind, flow, .. } = head;
        let mut next = head.ack_next();
        assert_eq!(Acked::from_next(&next), Some(Acked { group, phase, collective, segment, epoch, kind, flow }));
        next[15] = 0xff;
        assert_eq!(Acked::from_next(&next), None);
    });
}

#[test]
fn a_full_collective_packet_spends_40_bytes_on_headers() {
    assert_eq!(Head::default().encode(None, None, &[0; MAX_PAYLOAD], &mut [0; MAX_PACKET]), MAX_PAYLOAD + 40);
}
