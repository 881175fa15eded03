//! A packet for people: one line, or a tree of its fields.
//!
//! The line is the decoder's hot path, so it appends bytes and does without `format!`.

use std::io::Write;

use genz_capture::json::{format_name, push_decimal, push_value};
use genz_capture::{Relation, push_hex};
use genz_wire::GlobalId;
use genz_wire::ack::reason;
use genz_wire::collective::{CauseCode, Collective};
use genz_wire::format::{Field, Origin, Style, Value};

use super::decoded::Decoded;
use super::values::Values;

/// Shows the fabric's time as it is, and times of day from the first packet's.
#[derive(Default)]
pub struct TimeOrigin {
    zero_ns: Option<u64>,
}

impl TimeOrigin {
    /// The time to show. It is negative for a packet that a capture has out of order, before its first.
    pub fn read(&mut self, time_ns: Option<u64>) -> Option<i128> {
        const YEAR_NS: u64 = 365 * 86_400 * 1_000_000_000;
        let time_ns = time_ns?;
        let zero_ns = *self.zero_ns.get_or_insert(if time_ns > YEAR_NS { time_ns } else { 0 });
        Some(i128::from(time_ns) - i128::from(zero_ns))
    }
}

pub fn line(out: &mut Vec<u8>, item: &Decoded<'_>, time_ns: Option<i128>) {
    let frame = item.frame;
    let mut line = LineWriter(out);
    line.padded(frame.number, 6, b' ');
    if let Some(time_ns) = time_ns {
        let size = time_ns.unsigned_abs() as u64;
        line.text(if time_ns < 0 { " -" } else { " " }).number(size / 1_000_000_000);
        line.text(".").padded(size % 1_000_000_000, 9, b'0');
    }
    match (frame.ends(), frame.link) {
        (Some((from, to)), _) => _ = line.word(from).text(">").text(to),
        (None, Some(link)) => _ = line.word(link),
        (None, None) => {}
    }
    line.packet(item);
    match item.relation {
        Some(Relation::Answers { frame, delay_ns }) => {
            line.named("answers", frame);
            delay_ns.inspect(|&delay_ns| line.text(" after ").span(delay_ns));
        }
        Some(Relation::Repeats { frame }) => _ = line.named("repeats", frame),
        None if frame.echo => _ = line.word("(seen before on another interface)"),
        None => {}
    }
    line.text("\n");
}

pub fn tree(out: &mut Vec<u8>, item: &Decoded<'_>, time_ns: Option<i128>) {
    line(out, item, time_ns);
    fields(out, item, "       ");
    if let Some(inner) = item.inner() {
        let _ = writeln!(out, "       inner packet: {}", format_name(&inner.dissection));
        fields(out, &inner, "           ");
    }
    for (row, bytes) in item.dissection.bytes().chunks(16).enumerate() {
        let _ = write!(out, "       {:04x} ", 16 * row);
        bytes.chunks(4).for_each(|word| push_hex(LineWriter(out).text(" ").0, word));
        out.push(b'\n');
    }
    out.push(b'\n');
}

fn fields(out: &mut Vec<u8>, item: &Decoded<'_>, indent: &str) {
    for (field, value) in item.dissection.fields().filter(|(_, value)| *value != Value::Bytes(&[])) {
        let places = item.dissection.positions(field).map(|(at, width)| match width {
            1 => at.to_string(),
            _ => format!("{at}-{}", at + width - 1),
        });
        let _ = write!(out, "{indent}{:<18}{:<13}", places.collect::<Vec<_>>().join(" "), field.name);
        match (value, Values::of(item).filter(|_| field.name == "payload")) {
            (_, Some(values)) => out.extend(values.iter().collect::<Vec<_>>().join(" ").as_bytes()),
            (value, None) => push_value(out, field, value),
        }
        if let Value::Number(number) = value {
            annotate(out, item, field, number);
        }
        out.push(b'\n');
    }
}

/// Adds a number's hex, and its meaning or outcome if it has one.
fn annotate(out: &mut Vec<u8>, item: &Decoded<'_>, field: &Field, number: u128) {
    if matches!(field.style, Style::Words(_)) || field.style != Style::Wide && number > 9 {
        let _ = write!(out, " ({number:#x})");
    }
    let outcome = |check| if item.error.is_some_and(|error| error.kind() == check) { "wrong" } else { "right" };
    let remark = match field.name.as_str() {
        "reason" => reason::name(number as u8),
        "pcrc" => Some(outcome("pcrc")),
        "ecrc" => Some(outcome("ecrc")),
        _ => None,
    };
    remark.inspect(|remark| _ = LineWriter(out).word(remark));
}

struct LineWriter<'a>(&'a mut Vec<u8>);

impl LineWriter<'_> {
    fn packet(&mut self, item: &Decoded<'_>) {
        if let Some(header) = item.packet.map(|packet| packet.header()) {
            self.text(" ").id(header.src).text(">").id(header.dst);
            if header.ecn {
                self.word("ecn");
            }
        }
        self.word(format_name(&item.dissection));
        if item.dissection.format().origin() == Origin::Project {
            self.word("(project layout)");
        }
        match (&item.collective, item.inner()) {
            (Some(collective), _) => self.collective(collective),
            (None, Some(inner)) => self.text(" of").packet(&inner),
            (None, None) => self.body(item),
        }
        self.payload(item);
        if let Some(error) = item.error_text() {
            self.text(" !! ").text(&error);
        }
    }

    fn collective(&mut self, collective: &Collective<'_>) {
        let head = &collective.head;
        self.word(head.kind.name()).word(head.flow.name());
        self.group(head.group, head.epoch).place(head.collective, head.phase, head.segment);
        // A node's context for its first group is that group's id.
        if [head.reqctxid, head.rspctxid] != [head.group; 2] {
            self.named("reqctxid", head.reqctxid).named("rspctxid", head.rspctxid);
        }
        if let Some(route) = head.route {
            self.named("rank", route.origin).text(">").number(route.target);
        }
        for (set, flag) in
            [(head.poll, "poll"), (head.ch, "ch"), (head.overflow, "overflow"), (head.invalid, "invalid")]
        {
            if set {
                self.word(flag);
            }
        }
        if head.responders > 0 {
            self.named(if head.response { "responders" } else { "contributors" }, head.responders);
        }
        if let Some(cause) = collective.cause() {
            self.word("cause").word(cause.code.name()).named("rank", cause.rank);
            match cause.code {
                CauseCode::Mismatch => _ = self.named(cause.field.name(), cause.first).named("against", cause.second),
                CauseCode::Unreachable => _ = self.text(" node ").id(cause.node),
                _ => {}
            }
        }
        let words = [head.data_type.map(|t| t.name()), head.op.map(|op| op.name()), head.filter.map(|f| f.name())];
        words.into_iter().flatten().for_each(|word| _ = self.word(word));
    }

    /// The fields after the common header that say something: those that are not 0, and not just lengths or flags.
    fn body(&mut self, item: &Decoded<'_>) {
        const UNSAID: [&str; 9] = ["ecrc", "padcnt", "dsid", "ssid", "gmcp", "rk", "rt", "payload", "nexthdr"];
        let is_said = |field: &&Field| field.slices[0].0 > 0 && !UNSAID.contains(&field.name.as_str());
        for field in item.dissection.format().fields().iter().filter(is_said) {
            match item.dissection.value(field) {
                Some(Value::Number(code)) if field.name == "reason" => match reason::name(code as u8) {
                    Some(name) => _ = self.word(name),
                    None => _ = self.named("reason", code as u64),
                },
                Some(Value::Bytes(bytes)) if bytes.iter().any(|&byte| byte != 0) => self.word(&field.name).bytes(bytes),
                Some(value @ Value::Number(1..)) => push_value(self.word(&field.name).text(" ").0, field, value),
                _ => {}
            }
        }
        if let Some(acked) = item.subject() {
            self.word("to").word(acked.kind.name()).group(acked.group, acked.epoch);
            self.place(acked.collective, acked.phase, acked.segment);
        }
    }

    fn group(&mut self, group: u32, epoch: u16) -> &mut Self {
        const FIRST_EPOCH: u16 = 1;
        self.named("group", group);
        if epoch == FIRST_EPOCH { self } else { self.named("epoch", epoch) }
    }

    fn place(&mut self, collective: u32, phase: u16, segment: u32) {
        self.text(" #").number(collective);
        if phase > 0 {
            self.named("phase", phase);
        }
        self.named("seg", segment);
    }

    fn payload(&mut self, item: &Decoded<'_>) {
        const SHOWN: usize = 3;
        let Some(values) = Values::of(item) else { return self.bytes(item.payload()) };
        let values = values.iter();
        let count = values.len();
        for (n, value) in values.take(if count > SHOWN + 1 { SHOWN } else { count }).enumerate() {
            self.text(if n == 0 { " [" } else { " " }).text(&value);
        }
        if count > SHOWN + 1 {
            self.text(" ... ").number(count as u64).text(" values");
        }
        self.text("]");
    }

    fn bytes(&mut self, bytes: &[u8]) {
        const SHOWN: usize = 8;
        if bytes.is_empty() {
            return;
        }
        push_hex(self.text(" [").0, &bytes[..bytes.len().min(SHOWN)]);
        if bytes.len() > SHOWN {
            self.text(" ... ").number(bytes.len() as u64).text(" bytes");
        }
        self.text("]");
    }

    /// In the largest unit that it fills, to three decimals.
    fn span(&mut self, ns: u64) {
        let units = [(1_000_000_000, " s"), (1_000_000, " ms"), (1_000, " us")];
        match units.into_iter().find(|&(size, _)| ns >= size) {
            Some((size, unit)) => {
                self.number(ns / size).text(".").padded(ns % size / (size / 1000), 3, b'0').text(unit)
            }
            None => self.number(ns).text(" ns"),
        };
    }

    fn id(&mut self, id: GlobalId) -> &mut Self {
        if id.sid() != 0 {
            self.number(id.sid()).text(":");
        }
        self.number(id.cid())
    }

    fn padded(&mut self, number: u64, width: usize, fill: u8) -> &mut Self {
        let digits = number.max(1).ilog10() as usize + 1;
        self.0.resize(self.0.len() + width.saturating_sub(digits), fill);
        self.number(number)
    }

    fn named(&mut self, name: &str, number: impl Into<u64>) -> &mut Self {
        self.word(name).text(" ").number(number)
    }

    fn number(&mut self, number: impl Into<u64>) -> &mut Self {
        push_decimal(self.0, number.into());
        self
    }

    fn word(&mut self, word: &str) -> &mut Self {
        self.text(" ").text(word)
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }
}
