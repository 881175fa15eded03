//! A second decoder, written with `deku`, that shares no table and no code with the first.

use std::collections::BTreeMap;
use std::io::Cursor;

use deku::ctx::{BitSize, Endian, Order};
use deku::prelude::*;
use genz_wire::format::{Dissection, Style, Value};

use crate::for_packets;

#[test]
fn the_two_decoders_agree_on_every_field() {
    for_packets(24, |_, bytes| {
        let read = Dissection::new(bytes);
        let named = read.fields().filter(|(field, _)| field.style != Style::Reserved);
        let ours = named.map(|(field, value)| match value {
            Value::Number(number) => (field.name.as_str(), Field::Number(number)),
            Value::Bytes(bytes) => (field.name.as_str(), Field::Bytes(bytes.to_vec())),
        });
        assert_eq!(ours.collect::<BTreeMap<_, _>>(), decode(bytes));
    });
}

#[derive(Debug, PartialEq, Eq)]
enum Field {
    Number(u128),
    Bytes(Vec<u8>),
}

struct Decoder<'a> {
    reader: Reader<Cursor<&'a [u8]>>,
    size: usize,
    fields: BTreeMap<&'static str, Field>,
}

fn decode(bytes: &[u8]) -> BTreeMap<&'static str, Field> {
    let mut d = Decoder { reader: Reader::new(Cursor::new(bytes)), size: bytes.len(), fields: BTreeMap::new() };
    d.bits("dcid", 5).bits("len", 3).high("dcid", 5, 4).high("len", 3, 4).high("dcid", 9, 3).bits("vc", 5);
    d.bits("opcode", 2).bits("pcrc", 6).high("opcode", 2, 3).bits("ocl", 5).bits("tag", 12).bits("scid", 12);
    d.bits("akey", 6).bits("deadline", 10).flags(&["ecn", "gc", "nh", "pm"]);
    match d.get("ocl") {
        0 => core64(&mut d),
        1 | 0x14 => control(&mut d),
        3 => large_data_move(&mut d),
        5 => precision_time(&mut d),
        0x15 if d.get("opcode") < 0x1e => collective(&mut d),
        0x15 => message(&mut d),
        _ => multicast(&mut d),
    }
    d.bits("ecrc", 24);
    assert_eq!(d.reader.bits_read, 8 * bytes.len());
    let padcnt = d.get("padcnt") as usize;
    if let Some(Field::Bytes(payload)) = d.fields.get_mut("payload") {
        payload.truncate(payload.len() - padcnt);
    }
    d.fields
}

fn core64(d: &mut Decoder<'_>) {
    const WRITE_FLAGS: &[&str] = &["lp", "ta", "rk", "tc", "ns", "un", "pu", "rc"];
    match d.get("opcode") {
        0x00 => {
            d.bits("rnr_qd", 3).bits("rs", 3).bits("reason", 6).subnets().next().high("rs", 3, 8);
            return;
        }
        0x01 => {
            d.bits("lp", 1).skip(3).bits("padcnt", 2).bits("ms", 2).bits("rrspreason", 4);
            d.subnets().rest("payload", 0).next().skip(8);
            return;
        }
        0x04 => d.flags(WRITE_FLAGS).bits("ms", 2).bits("padcnt", 2).subnets().address(32).rest("payload", 0),
        0x13 => d.flags(WRITE_FLAGS).skip(4).subnets().address(32).bits("mask", 64).bytes("payload", 64),
        _ => d.flags(&WRITE_FLAGS[..3]).bits("rdsize", 9).subnets().address(32),
    };
    d.next().skip(5).bits("pd", 1).bits("fps", 2);
}

fn control(d: &mut Decoder<'_>) {
    match d.get("opcode") {
        0x00 | 0x01 => core64(d),
        0x04 => {
            d.skip(2).flags(&["rk", "dr"]).skip(8).subnets().address(20).rest("payload", 16).bytes("mgruuid", 16);
            d.next().bits("padcnt", 2).skip(4).bits("fps", 2);
        }
        0x0a => {
            d.flags(&["cv", "sv", "iv"]).bits("event", 8).skip(1).subnets().bits("rccid", 12).bits("ifaceid", 12);
            d.bits("rcsid", 16).skip(8).bits("eventid", 16).bits("es", 32).next().skip(8);
        }
        0x13 => {
            d.skip(2).flags(&["rk", "dr"]).skip(8).subnets().address(20).bits("mask", 64).bytes("payload", 64);
            d.bytes("mgruuid", 16).next().skip(6).bits("fps", 2);
        }
        0x1b => {
            d.skip(2).flags(&["rk", "dr"]).bits("rdsize", 8).subnets().address(20).bytes("mgruuid", 16);
            d.next().skip(6).bits("fps", 2);
        }
        _ => {
            d.bits("iv", 1).bits("msgsz", 11).subnets().contexts().bits("woff", 11).flags(&["ch", "dr", "sdr"]);
            d.bits("padcnt", 2).bits("msgid", 32).bits("driface", 12).bits("instanceid", 20).rest("payload", 0);
            d.next().skip(6).bits("fps", 2);
        }
    }
}

fn large_data_move(d: &mut Decoder<'_>) {
    match d.get("opcode") {
        0 => d.skip(4).bits("padcnt", 2).skip(6).subnets().bits("offset", 32).rest("payload", 0),
        _ => d.skip(2).bits("rk", 1).skip(9).subnets().address(32).bits("size", 32),
    };
    d.next().skip(8);
}

fn precision_time(d: &mut Decoder<'_>) {
    let is_response = d.get("opcode") == 1;
    if is_response {
        d.flags(&["tp", "sv", "gu"]).skip(9)
    } else {
        d.flags(&["np", "sv"]).skip(10)
    };
    d.subnets().bits("gtccid", 12).skip(4).bits("gtcsid", 16);
    if is_response {
        d.bits("mastertime", 64).bits("propdelay", 32);
    }
    d.next().skip(8);
}

fn message(d: &mut Decoder<'_>) {
    d.bits("rt", 1).bits("msgsz", 11).subnets().contexts().bits("woff", 11).flags(&["ch", "ns", "er"]);
    d.message_end().skip(5).bits("ca", 1).bits("fps", 2);
}

fn multicast(d: &mut Decoder<'_>) {
    match d.get("opcode") {
        0x1e => d
            .bits("rt", 1)
            .bits("msgsz", 11)
            .subnets()
            .skip(16)
            .bits("woff", 11)
            .flags(&["ch", "ns"])
            .skip(1)
            .message_end(),
        _ => d.skip(12).subnets().rest("packet", 0).next(),
    };
    d.skip(8);
    for (unicast, multicast) in [("dcid", "mgid"), ("dsid", "gmcp")] {
        let value = d.fields.remove(unicast);
        d.fields.extend(value.map(|value| (multicast, value)));
    }
}

fn collective(d: &mut Decoder<'_>) {
    let count = if d.get("opcode") == 3 { "responders" } else { "contributors" };
    d.bits("kind", 5).bits("flow", 2).flags(&["ch", "poll", "ro", "ds", "cs"]).subnets().contexts().bits("epoch", 16);
    d.bits("group", 20).bits("phase", 12).bits("collective", 32).bits("segment", 32);
    d.bits(count, 21).bits("type", 5).bits("op", 5).skip(1);
    if d.get("ro") == 1 {
        d.bits("target", 24).skip(8).bits("origin", 24).skip(8);
    }
    if d.get("ds") == 1 {
        d.bits("root", 24).bits("subject", 5).flags(&["last", "rv"]).skip(1).bits("count", 32).bits("segments", 32);
        d.bits("quorum", 24).bits("algorithm", 4).bits("skew", 2).bits("transfer", 2);
        d.bits("tiles", 24).flags(&["trigger", "activate"]).skip(6).bits("grace", 64).bits("counts", 32);
    }
    if d.get("rv") == 1 {
        d.bytes("reference", 32);
    }
    if d.get("cs") == 1 {
        d.bits("cause", 4).bits("field", 4).bits("rank", 24).bits("node", 32).bits("first", 64).bits("second", 64);
    }
    d.rest("payload", 0).next().bits("padcnt", 2).flags(&["overflow", "invalid"]).bits("filter", 3).skip(1);
}

impl Decoder<'_> {
    /// At most eight bits at a time, since deku 0.20 misreads wider little-endian fields that are not aligned.
    fn read(&mut self, width: usize) -> u128 {
        (0..width).step_by(8).fold(0, |number, done| {
            let context = (Endian::Little, BitSize((width - done).min(8)), Order::Lsb0);
            number | u128::from(u8::from_reader_with_ctx(&mut self.reader, context).unwrap()) << done
        })
    }

    fn get(&self, name: &str) -> u128 {
        if let Some(Field::Number(number)) = self.fields.get(name) { *number } else { 0 }
    }

    /// Reads the part of a field that starts at its bit `shift`.
    fn high(&mut self, name: &'static str, shift: u32, width: usize) -> &mut Self {
        let number = self.get(name) | self.read(width) << shift;
        self.fields.insert(name, Field::Number(number));
        self
    }

    fn bits(&mut self, name: &'static str, width: usize) -> &mut Self {
        self.high(name, 0, width)
    }

    fn flags(&mut self, names: &[&'static str]) -> &mut Self {
        names.iter().fold(self, |this, name| this.bits(name, 1))
    }

    fn skip(&mut self, width: usize) -> &mut Self {
        self.read(width);
        self
    }

    fn bytes(&mut self, name: &'static str, count: usize) -> &mut Self {
        let bytes = (0..count).map(|_| self.read(8) as u8).collect();
        self.fields.insert(name, Field::Bytes(bytes));
        self
    }

    /// All that comes before `later` more bytes, the next header and the last word.
    fn rest(&mut self, name: &'static str, later: usize) -> &mut Self {
        self.bytes(name, self.size - self.reader.bits_read / 8 - later - 16 * self.get("nh") as usize - 4)
    }

    fn subnets(&mut self) -> &mut Self {
        if self.get("gc") == 1 { self.bits("dsid", 16).bits("ssid", 16) } else { self }
    }

    fn next(&mut self) -> &mut Self {
        if self.get("nh") == 1 { self.bytes("nexthdr", 16) } else { self }
    }

    fn contexts(&mut self) -> &mut Self {
        self.bits("rspctxid", 24).bits("reqctxid", 24)
    }

    /// Any R-Key, then an address whose high part has `high` bits and comes first.
    fn address(&mut self, high: usize) -> &mut Self {
        if self.get("rk") == 1 {
            self.bits("rkey", 32);
        }
        if high < 32 {
            self.bits("driface", 32 - high);
        }
        self.high("addr", 32, high).bits("addr", 32)
    }

    fn message_end(&mut self) -> &mut Self {
        self.bits("padcnt", 2).bits("msgid", 32);
        if self.get("rt") == 1 {
            self.bits("rcvtag", 96);
        }
        self.rest("payload", 0).next()
    }
}
