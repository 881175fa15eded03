//! A packet for programs: a line of JSON, or a row of CSV.

use std::io::Write;

use genz_capture::Relation;
use genz_capture::json::{format_name, push_decimal, push_packet, push_value};

use super::decoded::Decoded;
use super::values::Values;
use crate::output::formula_guard;

/// Columns that are fields of the same name. `responders` also shows a request's `contributors`.
const FIELD_COLUMNS: [&str; 6] = ["tag", "type", "op", "responders", "reason", "addr"];

pub fn json(out: &mut Vec<u8>, item: &Decoded<'_>) {
    let frame = item.frame;
    number(out, "{\"frame\":", Some(frame.number));
    number(out, ",\"time_ns\":", frame.time_ns);
    string(out, ",\"link\":", frame.link);
    string(out, ",\"from\":", frame.ends().map(|ends| ends.0));
    out.push(b',');
    push_packet(out, &item.dissection);
    if let Some(values) = Values::of(item) {
        // Strings, since many JSON readers round what does not fit a double, and JSON has no NaN.
        let _ = write!(out, ",\"values\":[\"{}\"]", values.iter().collect::<Vec<_>>().join("\",\""));
    }
    match item.relation {
        Some(Relation::Answers { frame, delay_ns }) => {
            number(out, ",\"request_frame\":", Some(frame));
            number(out, ",\"delay_ns\":", delay_ns);
        }
        Some(Relation::Repeats { frame }) => number(out, ",\"repeats_frame\":", Some(frame)),
        None if frame.echo => out.extend(b",\"echo\":true"),
        None => {}
    }
    out.extend(b",\"errors\":[");
    if let Some(error) = item.error_text() {
        string(out, "", Some(&error));
    }
    out.extend(b"]}\n");
}

pub fn csv_header(out: &mut Vec<u8>) {
    let _ = writeln!(
        out,
        "frame,time_ns,link,from,layout,format,source,destination,bytes,kind,flow,group,collective,phase,segment,{},\
         payload_bytes,values,request_frame,delay_ns,repeats_frame,echo,error",
        FIELD_COLUMNS.join(",")
    );
}

pub fn csv(out: &mut Vec<u8>, item: &Decoded<'_>) {
    let (frame, dissection) = (item.frame, &item.dissection);
    let (header, subject) = (item.packet.map(|packet| packet.header()), item.subject());
    number_cells(out, [Some(frame.number), frame.time_ns]);
    text_cells(out, [frame.link, frame.ends().map(|ends| ends.0)]);
    text_cells(out, [Some(dissection.format().origin().name()), Some(format_name(dissection))]);
    number_cells(out, [header.map(|h| h.src.0.into()), header.map(|h| h.dst.0.into())]);
    number_cells(out, [Some(dissection.bytes().len() as u64)]);
    text_cells(out, [subject.map(|s| s.kind.name()), subject.map(|s| s.flow.name())]);
    let place = subject.map(|s| [s.group, s.collective, s.phase.into(), s.segment].map(|n| Some(n.into())));
    number_cells(out, place.unwrap_or_default());
    for name in FIELD_COLUMNS {
        let format = dissection.format();
        let field = format.field(name).or_else(|| format.field("contributors").filter(|_| name == "responders"));
        if let Some((field, value)) = field.and_then(|field| Some((field, dissection.get(&field.name)?))) {
            push_value(out, field, value);
        }
        out.push(b',');
    }
    number_cells(out, [Some(item.payload().len() as u64)]);
    let values = Values::of(item).map(|values| format!("[{}]", values.iter().collect::<Vec<_>>().join(" ")));
    text_cells(out, [values.as_deref()]);
    let related = match item.relation {
        Some(Relation::Answers { frame, delay_ns }) => [Some(frame), delay_ns, None],
        Some(Relation::Repeats { frame }) => [None, None, Some(frame)],
        None => [None; 3],
    };
    number_cells(out, related);
    number_cells(out, [Some(frame.echo.into())]);
    text_cells(out, [item.error_text().as_deref()]);
    out.pop();
    out.push(b'\n');
}

fn number(out: &mut Vec<u8>, key: &str, number: Option<u64>) {
    out.extend(key.as_bytes());
    match number {
        Some(number) => push_decimal(out, number),
        None => out.extend(b"null"),
    }
}

fn string(out: &mut Vec<u8>, key: &str, text: Option<&str>) {
    out.extend(key.as_bytes());
    serde_json::to_writer(out, &text).expect("writing to memory cannot fail");
}

fn number_cells<const N: usize>(out: &mut Vec<u8>, numbers: [Option<u64>; N]) {
    for number in numbers {
        if let Some(number) = number {
            push_decimal(out, number);
        }
        out.push(b',');
    }
}

fn text_cells<const N: usize>(out: &mut Vec<u8>, texts: [Option<&str>; N]) {
    for text in texts.map(Option::unwrap_or_default) {
        // A link's name comes from the capture.
        let guard = formula_guard(text);
        let _ = match text.contains([',', '"', ';']) {
            true => write!(out, "\"{guard}{}\",", text.replace('"', "\"\"")),
            false => write!(out, "{guard}{text},"),
        };
    }
}
