//! Any bytes as a packet: the typed bodies agree with the dissection, and JSON gives the bytes back.
#![no_main]

use genz_wire::collective::Collective;
use genz_wire::format::Dissection;
use genz_wire::memory::{LdmRead, LdmReadResponse, Read, ReadResponse, Write};
use genz_wire::message::{MulticastWriteMsg, WriteMsg};
use genz_wire::{Class, MAX_PACKET, MIN_PACKET, Packet, ack::Ack, crc, multicast::Encap};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check(input);
    // A fuzzer would seldom guess both CRCs, and the parsers lie behind them.
    if (MIN_PACKET..=MAX_PACKET).contains(&input.len()) {
        check(&sealed(input));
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

/// The input cut to whole words, with `len` and both CRCs made right.
fn sealed(input: &[u8]) -> Vec<u8> {
    let mut bytes = input[..input.len() & !3].to_vec();
    let len = (bytes.len() / 4) as u8;
    bytes[0] = bytes[0] & 0x1f | len << 5;
    bytes[1] = bytes[1] & 0x0f | len >> 3 << 4;
    bytes[3] = bytes[3] & 3 | crc::pcrc(bytes[2] >> 3, len) << 2;
    let covered = bytes.len() - 3;
    let ecrc = crc::ecrc(&bytes[..covered]);
    bytes[covered..].copy_from_slice(&ecrc.to_le_bytes()[..3]);
    bytes
}
