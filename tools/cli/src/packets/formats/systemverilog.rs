//! The SystemVerilog package.

use genz_wire::format::{Codes, Part, Slice};

use super::shared::{CONSTANTS, fill, formats, outline, slice_name};

/// The fields whose names are keywords.
const KEYWORDS: [&str; 4] = ["event", "program", "sequence", "type"];

pub fn package() -> String {
    let mut text = String::from_iter(CONSTANTS.map(|(name, value)| constant(name, 32, value)));
    for codes in Codes::all() {
        text += &format!("\n// The values of {}.\n", codes.field);
        text.extend(codes.constants().map(|(name, code)| constant(&name, codes.width, code.into())));
    }
    for (format, operation) in formats() {
        text += &format!("\n{}", outline(format));
        let codes = [("ocl", operation.ocl), ("opcode", operation.opcode)];
        text.extend(codes.map(|(field, code)| constant(&format!("{}_{field}", format.identifier()), 5, code.into())));
    }
    text.extend(Part::all().iter().map(part));
    let indent = |line: &str| if line.is_empty() { "\n".to_owned() } else { format!("  {line}\n") };
    fill(include_str!("template.sv"), &String::from_iter(text.lines().map(indent)))
}

fn part(part: &Part) -> String {
    let mut members = Vec::new();
    for (field, slices) in &part.fields {
        members.extend(slices.iter().map(|slice| (slice.at, slice.width, slice_name(field, slices, slice))));
    }
    members.sort();
    let member = |(_, width, name): &(u32, u32, String)| {
        format!("  {} {name}{};\n", logic(*width), if KEYWORDS.contains(&&**name) { "_" } else { "" })
    };
    let members = String::from_iter(members.iter().rev().map(member));
    let split = part.fields.iter().filter(|(_, slices)| slices.len() > 1);
    let accessors = String::from_iter(split.map(|(field, slices)| accessors(part, field, slices)));
    format!("\ntypedef struct packed {{\n{members}}} {}_t;\n{accessors}", part.name)
}

/// They take plain vectors, since some synthesis tools allow no struct in a function.
fn accessors(Part { name, bits, .. }: &Part, field: &str, slices: &[Slice]) -> String {
    let range = |low: u32, width: u32| format!("[{}:{low}]", low + width - 1);
    let (part, value) = (logic(*bits), logic(slices.iter().map(|slice| slice.width).sum()));
    let (get, set) = (format!("{name}_{field}"), format!("{name}_set_{field}"));
    let (mut gets, mut sets) = (String::new(), String::new());
    for &Slice { at, width, shift, .. } in slices {
        gets += &format!("  {get}{} = part{};\n", range(shift, width), range(at, width));
        sets += &format!("  {set}{} = value{};\n", range(at, width), range(shift, width));
    }
    format!(
        "\nfunction automatic {value} {get}(input {part} part);\n{gets}endfunction\n\
         \nfunction automatic {part} {set}(input {part} part, input {value} value);\n  {set} = part;\n{sets}endfunction\n"
    )
}

fn constant(name: &str, width: u32, value: u32) -> String {
    format!("localparam {} {} = {width}'h{value:x};\n", logic(width), name.to_uppercase())
}

fn logic(width: u32) -> String {
    if width == 1 { "logic".to_owned() } else { format!("logic [{}:0]", width - 1) }
}
