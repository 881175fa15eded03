//! What the languages' descriptions have in common.

use genz_wire::format::{Format, Slice};
use genz_wire::{MAX_PACKET, MAX_PAYLOAD, MIN_PACKET, Operation, crc, frame};

/// Numbers that belong to no one format.
pub const CONSTANTS: [(&str, u32); 10] = [
    ("MIN_PACKET_BYTES", MIN_PACKET as u32),
    ("MAX_PACKET_BYTES", MAX_PACKET as u32),
    ("MAX_PAYLOAD_BYTES", MAX_PAYLOAD as u32),
    ("FRAME_ETHERTYPE", frame::ETHERTYPE as u32),
    ("FRAME_SUBTYPE", frame::SUBTYPE as u32),
    ("FRAME_VERSION", frame::VERSION as u32),
    ("PCRC_POLYNOMIAL", crc::PCRC_POLYNOMIAL as u32),
    ("PCRC_ONES", crc::PCRC_ONES as u32),
    ("ECRC_POLYNOMIAL", crc::ECRC_POLYNOMIAL),
    ("ECRC_ONES", crc::ECRC_ONES),
];

/// Every format, with its OpClass and opcode.
pub fn formats() -> impl Iterator<Item = (&'static Format, Operation)> {
    Format::all().iter().map(|format| (format, Operation::named(format.name()).expect("it is named for its operation")))
}

/// A format's name, who defined it and its parts, as the lines of a comment.
pub fn outline(format: &Format) -> String {
    let parts = format.parts().into_iter().map(|part| match (part.flag, part.bits) {
        (Some(flag), _) => format!("//   {}, if {flag}\n", part.name),
        (None, 0) => "//   the payload: all that len leaves\n".to_owned(),
        (None, _) => format!("//   {}\n", part.name),
    });
    format!("// {} ({}) has these parts:\n{}", format.name(), format.origin().name(), parts.collect::<String>())
}

/// `dcid_8_5` for a piece of a split field, and otherwise the field's name.
pub fn slice_name(field: &str, slices: &[Slice], slice: &Slice) -> String {
    match slices {
        [whole] if whole.shift == 0 => field.to_owned(),
        _ => format!("{field}_{}_{}", slice.shift + slice.width - 1, slice.shift),
    }
}

/// Fills in a template's one line that says `GENERATED`.
pub fn fill(template: &str, generated: &str) -> String {
    let (before, after) = template.split_once("// GENERATED\n").expect("the template has the mark");
    [before, generated, after].concat().replace("VERSION_OF_GENZ", env!("CARGO_PKG_VERSION"))
}
