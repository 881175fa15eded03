//! What holds for every format: round trips, cuts, flipped bits, patches and frames.

use genz_wire::format::{Dissection, Draft, Format, Value};
use genz_wire::{Error, Flaw, Header, Operation, Packet, frame, patch};

use crate::for_packets;

fn encode_again(read: &Dissection<'_>) -> Vec<u8> {
    let mut draft = Draft::new(read.operation().unwrap(), read.format());
    read.fields().for_each(|(field, value)| draft.set(&field.name, value).unwrap());
    draft.encode().unwrap().0
}

fn kind(bytes: &[u8]) -> Option<&'static str> {
    Dissection::new(bytes).error().map(|error| error.kind())
}

#[test]
fn fields_give_the_same_bytes_back() {
    for_packets(48, |format, bytes| {
        let read = Dissection::new(bytes);
        assert_eq!((read.format().name(), read.error()), (format.name(), None));
        assert_eq!(encode_again(&read), bytes);
        assert_eq!(encode_again(&Dissection::with(bytes, Format::raw)), bytes);
    });
}

#[test]
fn every_cut_is_truncated_and_shows_only_true_fields() {
    for_packets(3, |_, bytes| {
        let whole = Dissection::new(bytes);
        for length in 0..bytes.len() {
            let cut = Dissection::new(&bytes[..length]);
            assert_eq!(kind(&bytes[..length]), Some("truncated"));
            for (field, value) in cut.fields().filter(|(field, _)| field.width > 0 && length >= 8) {
                assert_eq!(whole.value(field), Some(value), "{} at {length} bytes", field.name);
            }
        }
    });
}

#[test]
fn every_flipped_bit_is_caught_by_the_right_check() {
    for_packets(3, |format, bytes| {
        let read = Dissection::new(bytes);
        let guarded = ["len", "vc", "pcrc"].iter().flat_map(|name| read.positions(format.field(name).unwrap()));
        let guarded: Vec<usize> = guarded.flat_map(|(at, width)| at..at + width).collect();
        for bit in 0..8 * bytes.len() {
            let mut damaged = bytes.to_vec();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(kind(&damaged), Some(if guarded.contains(&bit) { "pcrc" } else { "ecrc" }), "bit {bit}");
            let read = Dissection::new(&damaged);
            if bit % 29 == 0 && read.is_complete() {
                assert_eq!(encode_again(&read), damaged, "bit {bit}");
            }
        }
    });
}

#[test]
fn a_patch_keeps_a_good_packet_good_and_a_damaged_one_damaged() {
    for_packets(16, |_, bytes| {
        let before = Packet::new(bytes).unwrap().header();
        let wanted = Header { ecn: !before.ecn, deadline: before.tag & 0x3ff, vc: before.akey & 31, ..before };
        for damage in [0, 0x10] {
            let mut bytes = bytes.to_vec();
            bytes[12] ^= damage;
            patch::set_ecn(&mut bytes, wanted.ecn);
            patch::set_deadline(&mut bytes, wanted.deadline);
            patch::set_vc(&mut bytes, wanted.vc);
            let packet = Packet::new(&bytes).unwrap();
            assert_eq!(packet.check_ecrc().is_ok(), damage == 0);
            assert!(damage != 0 || packet.header() == wanted);
        }
    });
}

#[test]
fn a_bad_ecrc_loses_one_packet_and_a_bad_pcrc_the_rest_of_the_frame() {
    for_packets(2, |_, bytes| {
        let verdicts = |damage_at: usize| {
            let mut whole = [&frame::header([2; 6], [4; 6])[..], bytes, bytes, bytes, &[0; 20]].concat();
            whole[frame::HEADER_LEN + bytes.len() + damage_at] ^= 0x80;
            let packets = frame::packets(&whole).unwrap().unwrap();
            packets.map(|p| p.and_then(|p| p.check_ecrc()).map_or_else(|e| e.kind(), |()| "good")).collect::<Vec<_>>()
        };
        assert_eq!(verdicts(9), ["good", "ecrc", "good"]);
        assert_eq!(verdicts(3), ["good", "pcrc"]);
    });
}

#[test]
fn frames_of_other_protocols_and_versions_are_told_apart() {
    let with = |at: usize, byte: u8| {
        let mut header = frame::header([2; 6], [4; 6]);
        header[at] = byte;
        frame::packets(&header).map(|packets| packets.is_some())
    };
    assert_eq!(
        [with(0, 9), with(13, 0), with(14, 0), with(15, 2)],
        [Ok(true), Ok(false), Ok(false), Err(Error::Version(2))]
    );
}

#[test]
fn lengths_that_do_not_fit_the_format_are_malformed() {
    let flaw = |name: &str, lead: u128, words: usize| {
        let (operation, body) = (Operation::named(name).unwrap(), vec![0; 4 * words]);
        let mut draft = Draft::new(operation, Format::raw(operation));
        draft.set("lead", Value::Number(lead)).and_then(|()| draft.set("body", Value::Bytes(&body))).unwrap();
        match Dissection::new(&draft.encode().unwrap().0).error() {
            Some(Error::Malformed { flaw, .. }) => Some(flaw),
            other => other.map(|other| panic!("{other}")),
        }
    };
    assert_eq!([1, 2, 3].map(|words| flaw("Core64 Read", 0, words)), [Some(Flaw::TooShort), None, Some(Flaw::TooLong)]);
    assert_eq!([64, 65].map(|words| flaw("Core64 ReadResponse", 0, words)), [None, Some(Flaw::PayloadTooLong)]);
    assert_eq!([0, 1].map(|words| flaw("Core64 ReadResponse", 0x10, words)), [Some(Flaw::NothingToPad), None]);
}
