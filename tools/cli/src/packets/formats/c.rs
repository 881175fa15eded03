//! The C header.

use genz_wire::format::{Codes, Part, Slice};

use super::shared::{CONSTANTS, fill, formats, outline, slice_name};

pub fn header() -> String {
    let mut text = String::from_iter(CONSTANTS.map(|(name, value)| define(name, format!("{value:#x}u"))));
    for codes in Codes::all() {
        text += &format!("\n// The values of {}.\n", codes.field);
        text.extend(codes.constants().map(|(name, code)| define(&name, code)));
    }
    for (format, operation) in formats() {
        let name = format.identifier();
        text += &format!("\n{}", outline(format));
        text += &(define(&format!("{name}_ocl"), operation.ocl) + &define(&format!("{name}_opcode"), operation.opcode));
    }
    text.extend(Part::all().iter().map(part));
    fill(include_str!("template.h"), &text)
}

fn part(Part { name, first_bit, bits, fields, .. }: &Part) -> String {
    let mut text = format!("\n// {name}\n");
    if *first_bit == 0 {
        text += &define(&format!("{name}_bytes"), bits.div_ceil(32) * 4);
    }
    for (field, slices) in fields.iter().filter(|(_, slices)| slices[0].name != "_") {
        for slice in slices {
            let slice_name = format!("{name}_{}", slice_name(field, slices, slice));
            text += &(define(&format!("{slice_name}_bit"), slice.at)
                + &define(&format!("{slice_name}_width"), slice.width));
        }
        if slices.iter().all(|slice| slice.shift + slice.width <= 64) {
            text += &accessors(name, field, slices);
        }
    }
    text
}

fn accessors(part: &str, field: &str, slices: &[Slice]) -> String {
    let shifted = |operator: &str, shift: u32| if shift == 0 { String::new() } else { format!(" {operator} {shift}") };
    let get = |&Slice { at, width, shift, .. }| format!("genz_bits(part, {at}, {width}){}", shifted("<<", shift));
    let set =
        |&Slice { at, width, shift, .. }| format!("genz_set_bits(part, {at}, {width}, value{});", shifted(">>", shift));
    format!(
        "static inline uint64_t genz_{part}_{field}(const uint8_t *part) {{ return {}; }}\n\
         static inline void genz_{part}_set_{field}(uint8_t *part, uint64_t value) {{ {} }}\n",
        Vec::from_iter(slices.iter().map(get)).join(" | "),
        Vec::from_iter(slices.iter().map(set)).join(" "),
    )
}

fn define(name: &str, value: impl std::fmt::Display) -> String {
    format!("#define GENZ_{} {value}\n", name.to_uppercase())
}
