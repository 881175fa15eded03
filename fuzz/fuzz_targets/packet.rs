//! Any bytes as a packet: the typed bodies agree with the dissection, and JSON gives the bytes back.
#![no_main]

use genz_wire::collective::Collective;
use genz_wire::format::Dissection;
use genz_wire::memory::{LdmRead, LdmReadResponse, Read, ReadResponse, Write};
use genz_wire::message::{MulticastWriteMsg, WriteMsg};
use genz_wire::{Class, MAX_PACKET, MIN_PACKET, Packet, ack::Ack, multicast::Encap};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check(input);
    // A fuzzer would seldom guess both CRCs, and the parsers lie behind them.
    if (MIN_PACKET..=MAX_PACKET).contains(&input.len()) {
        check(&genz_fuzz::sealed(input));
    }
});

fn check(bytes: &[u8]) {
    let dissection = Dissection::new(bytes);
    let mut line = b"{".to_vec();
    genz_capture::json::push_packet(&mut line, &dissection);
    line.push(b'}');
    let encoded = genz_capture::json::encode(&serde_json::from_slice(&line).unwrap(), false).unwrap();
    assert_eq!(encoded.bytes, dissection.bytes());

    let Some(packet) = Packet::new(bytes).ok().filter(|packet| packet.check_ecrc().is_ok()) else { return };
    let error = match packet.class() {
        Class::Collective => Collective::parse(packet).err(),
        Class::Ack => Ack::parse(packet).err(),
        Class::WriteMsg => WriteMsg::parse(packet).err(),
        Class::MulticastWriteMsg => MulticastWriteMsg::parse(packet).err(),
        Class::Read => Read::parse(packet).err(),
        Class::ReadResponse => ReadResponse::parse(packet).err(),
        Class::Write => Write::parse(packet).err(),
        Class::LdmRead => LdmRead::parse(packet).err(),
        Class::LdmReadResponse => LdmReadResponse::parse(packet).err(),
        Class::Encap => Encap::parse(packet).err(),
        _ => return,
    };
    assert_eq!(error.is_some(), dissection.error().is_some());
}
