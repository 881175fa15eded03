//! Packets as JSON: the lines that `genz decode --json` writes and `genz encode` reads.

use genz_wire::Operation;
use genz_wire::format::{Dissection, Draft, Field, Format, Style, Value, Wrong};
use serde_json::{Map, Value as Json};

use crate::{from_hex, push_hex};

/// The fields that an encoder can work out.
pub const DERIVED: [&str; 4] = ["len", "padcnt", "pcrc", "ecrc"];

/// A packet made from JSON.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Encoded {
    /// Its bytes.
    pub bytes: Vec<u8>,
    /// The fields that were given wrong, and kept.
    pub wrong: Vec<Wrong>,
}

/// What `format` says of a packet: its operation's name, or `unknown` if it was cut before its opcode.
pub fn format_name(dissection: &Dissection<'_>) -> &'static str {
    dissection.operation().map_or("unknown", Operation::name)
}

/// Appends the members that describe a packet: `layout`, `format`, `fields`, and `raw` if they do not say it all.
pub fn push_packet(out: &mut Vec<u8>, dissection: &Dissection<'_>) {
    // No name or word of ours needs escaping.
    for part in ["\"layout\":\"", dissection.format().origin().name(), "\",\"format\":\"", format_name(dissection)] {
        out.extend(part.as_bytes());
    }
    out.extend(b"\",\"fields\":");
    push_fields(out, dissection);
    if !dissection.is_complete() {
        out.extend(b",\"raw\":\"");
        push_hex(out, dissection.bytes());
        out.push(b'"');
    }
}

/// A packet's fields, as the object that [`push_packet`] writes.
pub fn fields(dissection: &Dissection<'_>) -> Map<String, Json> {
    let mut text = Vec::new();
    push_fields(&mut text, dissection);
    serde_json::from_slice(&text).expect("push_fields writes an object")
}

/// Appends a number in decimal, several times as fast as `write!`.
pub fn push_decimal(out: &mut Vec<u8>, mut number: u64) {
    let (mut digits, mut at) = ([0; 20], 20);
    loop {
        at -= 1;
        (digits[at], number) = (b'0' + (number % 10) as u8, number / 10);
        if number == 0 {
            return out.extend_from_slice(&digits[at..]);
        }
    }
}

/// Appends a value as JSON has it, but with no quotes. The code that means none gives `none`.
pub fn push_value(out: &mut Vec<u8>, field: &Field, value: Value<'_>) {
    match (value, field.style) {
        (Value::Bytes(bytes), _) => push_hex(out, bytes),
        (Value::Number(number), Style::Wide) => out.extend(format!("{number:#x}").as_bytes()),
        (Value::Number(number), style) => match (field.word(number), style) {
            (Some(word), _) => out.extend(word.as_bytes()),
            (None, Style::Words(_)) if number == 0 => out.extend(b"none"),
            (None, _) => push_decimal(out, number as u64),
        },
    }
}

/// Makes the packet that an object describes. With `recompute`, the [`DERIVED`] fields that it gives are ignored.
pub fn encode(object: &Map<String, Json>, recompute: bool) -> Result<Encoded, String> {
    let given = match object.get("fields") {
        Some(Json::Object(fields)) => fields,
        None => &Map::new(),
        Some(_) => return Err("\"fields\" must be an object".to_owned()),
    };
    if let Some(raw) = object.get("raw").filter(|raw| !raw.is_null()) {
        return keep_raw(raw, given);
    }
    let operation = operation(object)?;
    let is_raw = ["lead", "body", "tail"].iter().any(|name| given.contains_key(*name));
    let format = if is_raw { Format::raw(operation) } else { Format::of(operation) };

    let is_none = |name: &str, json: &Json| json.is_null() && format.field(name).is_some_and(may_be_none);
    let wanted =
        given.iter().filter(|(name, json)| !(is_none(name, json) || recompute && DERIVED.contains(&name.as_str())));
    let values =
        wanted.map(|(name, json)| Ok((name, owned(format.field(name), json).map_err(|e| format!("{name}: {e}"))?)));
    let values = values.collect::<Result<Vec<_>, String>>()?;
    let mut draft = Draft::new(operation, format);
    for (name, value) in &values {
        let value = match value {
            Owned::Number(number) => Value::Number(*number),
            Owned::Bytes(bytes) => Value::Bytes(bytes),
        };
        draft.set(name, value).map_err(|error| error.to_string())?;
    }
    draft.encode().map(|(bytes, wrong)| Encoded { bytes, wrong }).map_err(|error| error.to_string())
}

enum Owned {
    Number(u128),
    Bytes(Vec<u8>),
}

fn push_fields(out: &mut Vec<u8>, dissection: &Dissection<'_>) {
    out.push(b'{');
    for (n, (field, value)) in dissection.fields().enumerate() {
        out.extend_from_slice(if n == 0 { b"\"" } else { b",\"" });
        out.extend_from_slice(field.name.as_bytes());
        out.extend_from_slice(b"\":");
        let quote: &[u8] = match (value, field.style) {
            (Value::Number(number), Style::Words(_)) if field.word(number).is_some() => b"\"",
            (Value::Number(0), Style::Words(_)) => {
                out.extend(b"null");
                continue;
            }
            (Value::Bytes(_), _) | (_, Style::Wide) => b"\"",
            _ => b"",
        };
        out.extend_from_slice(quote);
        push_value(out, field, value);
        out.extend_from_slice(quote);
    }
    out.push(b'}');
}

fn operation(object: &Map<String, Json>) -> Result<Operation, String> {
    let name = object.get("format").and_then(Json::as_str).ok_or("it needs a \"format\", such as \"Core64 Write\"")?;
    Operation::named(name.trim()).ok_or_else(|| {
        let known: Vec<&str> = Format::all().iter().map(Format::name).collect();
        format!("unknown format {name:?}; those with a known body are {}", known.join(", "))
    })
}

/// A packet whose fields could not all be found is given back from its bytes. An edit would be lost, so it is refused.
fn keep_raw(raw: &Json, given: &Map<String, Json>) -> Result<Encoded, String> {
    let bytes = from_hex(raw.as_str().ok_or("\"raw\" must be a string of hex")?).map_err(|e| format!("raw: {e}"))?;
    let readings = [Dissection::new(&bytes), Dissection::with(&bytes, Format::raw)].map(|reading| fields(&reading));
    match given.iter().find(|&(name, json)| readings.iter().all(|fields| fields.get(name) != Some(json))) {
        Some((name, _)) => {
            Err(format!("{name} differs from the bytes in \"raw\"; remove \"raw\" to encode the fields"))
        }
        None => Ok(Encoded { bytes, wrong: Vec::new() }),
    }
}

/// Whether it is a code whose 0 means none, which is the one thing that [`push_fields`] writes as `null`.
fn may_be_none(field: &Field) -> bool {
    matches!(field.style, Style::Words(_)) && field.word(0).is_none()
}

/// Reads a value for a field. With no such field any value will do, since the draft refuses the name.
fn owned(field: Option<&Field>, json: &Json) -> Result<Owned, String> {
    let Some(field) = field else { return Ok(Owned::Number(0)) };
    let number = match (json, field.style) {
        (Json::Null, _) => return Err("null is no value for it; give one, or leave the field out".to_owned()),
        (Json::String(text), Style::Bytes | Style::Padding) => return from_hex(text).map(Owned::Bytes),
        (_, Style::Bytes | Style::Padding) => return Err("expected a string of hex".to_owned()),
        (Json::String(text), Style::Words(words)) if number(text).is_none() => Some(code(words, text)?.into()),
        (Json::String(text), _) => number(text),
        (Json::Bool(set), _) => Some(u128::from(*set)),
        (json, _) => json.as_u64().map(u128::from),
    };
    number
        .map(Owned::Number)
        .ok_or_else(|| "expected a whole number from 0 up, or a string such as \"0x1f\"".to_owned())
}

fn number(text: &str) -> Option<u128> {
    match text.trim().strip_prefix("0x").or(text.trim().strip_prefix("0X")) {
        Some(digits) => u128::from_str_radix(digits, 16).ok(),
        None => text.trim().parse().ok(),
    }
}

fn code(words: &[(u8, &str)], text: &str) -> Result<u8, String> {
    let plain = |word: &str| word.trim().replace(['-', '_'], "").to_ascii_lowercase();
    let none = (words[0].0 != 0).then_some((0, "none"));
    let choices = || words.iter().copied().chain(none);
    choices().find(|(_, word)| plain(word) == plain(text)).map(|(code, _)| code).ok_or_else(|| {
        let words: Vec<_> = choices().map(|word| word.1).collect();
        format!("unknown word {text:?}; the choices are {}", words.join(", "))
    })
}
