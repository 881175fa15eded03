//! The description as JSON.

use genz_wire::Operation;
use genz_wire::format::{Codes, Format, Part, Slice};
use serde_json::{Map, Value, json};

use super::shared::{CONSTANTS, formats};

pub fn description() -> Value {
    let constants = CONSTANTS.map(|(name, value)| (name.to_lowercase(), value.into()));
    let words = |codes: &Codes| Value::from_iter(codes.words.iter().map(|&(code, word)| (word, code)));
    json!({
        "version": 1,
        "constants": Map::from_iter(constants),
        "codes": Map::from_iter(Codes::all().iter().map(|codes| (codes.field.clone(), words(codes)))),
        "formats": Value::from_iter(formats().map(format)),
        "insets": Value::from_iter(Part::insets().iter().map(part)),
    })
}

fn format((format, operation): (&Format, Operation)) -> Value {
    json!({
        "name": format.name(),
        "origin": format.origin().name(),
        "ocl": operation.ocl,
        "opcode": operation.opcode,
        "parts": Value::from_iter(format.parts().iter().map(part)),
    })
}

fn part(part: &Part) -> Value {
    let slice = |slice: &Slice| json!({ "bit": slice.at, "width": slice.width, "shift": slice.shift });
    let fields = part.fields.iter().map(|(name, slices)| (name.clone(), Value::from_iter(slices.iter().map(slice))));
    json!({
        "name": part.name,
        "flag": part.flag,
        "first_bit": part.first_bit,
        "bits": (part.bits > 0).then_some(part.bits),
        "fields": Map::from_iter(fields),
    })
}
