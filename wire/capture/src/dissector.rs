//! Generates the Wireshark dissector from the table of formats.

use std::collections::BTreeMap;

use genz_wire::ack::reason;
use genz_wire::format::{ACKED, Field, Format, Style, UNKNOWN_FLAGS};
use genz_wire::{Operation, frame};

/// A Wireshark dissector in Lua: the fixed logic of `dissector.lua`, with every format filled in as data.
pub fn lua() -> String {
    let raw = [Operation::new(0, 0), Operation::new(0x16, 0)].map(Format::raw);
    let all = || Format::all().iter().chain(raw);
    let fields: BTreeMap<&str, &Field> = all().flat_map(Format::fields).map(|field| (&*field.name, field)).collect();
    let number = |operation: Operation| u32::from(operation.ocl) << 5 | u32::from(operation.opcode);
    let known = Format::all().iter().filter_map(|format| Some((number(Operation::named(format.name())?), format)));
    let acked = ACKED.slices().filter(|slice| slice.name != "_");
    let data = [
        format!(
            "local ETHERTYPE, SUBTYPE, VERSION = {:#x}, {:#x}, {}",
            frame::ETHERTYPE,
            frame::SUBTYPE,
            frame::VERSION
        ),
        format!("local UNKNOWN_FLAGS = {}", list(UNKNOWN_FLAGS.iter().map(|flag| format!("{flag:?}")))),
        table("ACKED", acked.map(|slice| format!("{{{:?}, {}, {}}}", slice.name, slice.at, slice.width))),
        table("FIELDS", fields.values().map(|field| declaration(field))),
        table("FORMATS", known.map(|(number, format)| format!("[{number}] = {}", layout(format)))),
        table(
            "RAW",
            ["unicast", "multicast"].iter().zip(raw).map(|(key, format)| format!("{key} = {}", layout(format))),
        ),
        table("NAMES", Operation::all().map(|operation| format!("[{}] = {:?}", number(operation), operation.name()))),
    ];
    include_str!("dissector.lua").replace("--[[FORMATS]]", &data.join("\n"))
}

fn declaration(field: &Field) -> String {
    let words: Vec<(u8, &str)> = match field.style {
        Style::Words(words) => words.to_vec(),
        _ if field.name == "reason" => (0..64).filter_map(|code| Some((code, reason::name(code)?))).collect(),
        _ => Vec::new(),
    };
    let words = match words.is_empty() {
        true => String::new(),
        false => format!(", words = {}", list(words.iter().map(|(code, word)| format!("[{code}] = {word:?}")))),
    };
    let style = match field.style {
        Style::Bytes => "bytes",
        Style::Padding => "padding",
        Style::Reserved => "reserved",
        Style::Words(_) => "coded",
        Style::Wide if field.width > 64 => "widest",
        Style::Wide => "wide",
        _ => "number",
    };
    format!("[{:?}] = {{style = {style:?}{words}}}", field.name)
}

fn layout(format: &Format) -> String {
    let sections = format.sections()[2..].iter().map(|section| match section.option {
        Some((_, flag)) => format!("{{{}, {flag:?}}}", section.end_bit() / 8),
        None => format!("{{{}}}", section.end_bit() / 8),
    });
    let fields = format.fields().iter().map(|field| {
        let slices =
            field.slices.iter().map(|(at, slice)| format!("{{{at}, {}, {}, {}}}", slice.at, slice.width, slice.shift));
        format!("\n        {{{:?}, {}}}", field.name, list(slices))
    });
    format!("{{layout = {:?}, sections = {}, fields = {}}}", format.origin().name(), list(sections), list(fields))
}

fn table(name: &str, entries: impl Iterator<Item = String>) -> String {
    format!("local {name} = {{\n{}}}", entries.map(|entry| format!("    {entry},\n")).collect::<String>())
}

fn list(items: impl Iterator<Item = String>) -> String {
    format!("{{{}}}", items.collect::<Vec<_>>().join(", "))
}
