//! C arrays of bytes, as Wireshark and `xxd -i` write them.

use super::{LONGEST, Lines};
use crate::error::ReadError;

/// The line that opens an array: `static const unsigned char pkt1[104] = {`.
pub(super) struct Declaration<'a> {
    name: &'a str,
    length: Option<usize>,
    /// What follows the `=`.
    rest: &'a str,
}

impl<'a> Declaration<'a> {
    pub(super) fn parse(line: &'a str) -> Option<Self> {
        let (left, rest) = line.split_once('=')?;
        let (typed, length) = left.trim_end().strip_suffix(']')?.split_once('[')?;
        let (kind, name) = typed.trim().rsplit_once(' ')?;
        let is_code = typed.chars().all(|c| c.is_ascii_alphanumeric() || "_ ".contains(c));
        let holds_bytes = kind.split(' ').any(|word| ["char", "uint8_t", "u_char", "u8", "guint8"].contains(&word));
        (is_code && holds_bytes).then(|| Self { name, length: length.trim().parse().ok(), rest })
    }

    /// Whether it is a frame that Wireshark exported, as `pkt7`, and so of any protocol.
    pub(super) fn is_sniffed(&self) -> bool {
        self.name.strip_prefix("pkt").is_some_and(|frame| frame.parse::<u64>().is_ok())
    }

    /// Whether Wireshark made it from a frame's bytes, by reassembly or decryption. It calls those `pkt7_1`.
    pub(super) fn is_derived(&self) -> bool {
        let numbers = self.name.strip_prefix("pkt").and_then(|numbers| numbers.split_once('_'));
        numbers.is_some_and(|(frame, source)| frame.parse::<u64>().is_ok() && source.parse::<u64>().is_ok())
    }

    /// Reads the elements, up to the closing brace.
    pub(super) fn read(&self, lines: &mut Lines<'_>) -> Result<Vec<u8>, ReadError> {
        let (mut bytes, mut line, mut in_comment) = (Vec::new(), self.rest.to_owned(), false);
        loop {
            let code = without_comments(&line, &mut in_comment);
            let (elements, is_closed) = code.split_once('}').map_or((&*code, false), |(before, _)| (before, true));
            for word in elements.split([',', '{', ' ', '\t']).filter(|word| !word.is_empty()) {
                let quote = &word[..word.floor_char_boundary(24)];
                bytes.push(byte(word).ok_or_else(|| lines.error(format!("{quote:?} is not a byte, such as 0x5a")))?);
            }
            if bytes.len() > LONGEST {
                return Err(lines.error("the array is longer than any frame; give one array for each"));
            }
            if is_closed {
                break;
            }
            line = lines.next_line()?.ok_or(ReadError::EndsEarly)?;
        }
        match self.length.filter(|&length| length != bytes.len()) {
            Some(length) => Err(lines.error(format!("{} has {} bytes, and not {length}", self.name, bytes.len()))),
            None => Ok(bytes),
        }
    }
}

/// Whether a line is what `xxd -i` writes after an array: `unsigned int name_len = 40;`.
pub(super) fn is_length(line: &str) -> bool {
    line.trim_end().ends_with(';') && line.to_ascii_lowercase().contains("_len = ")
}

fn byte(word: &str) -> Option<u8> {
    match word.strip_prefix("0x").or(word.strip_prefix("0X")) {
        Some(digits) => u8::from_str_radix(digits, 16).ok(),
        None => u8::from_str_radix(word, if word.starts_with('0') { 8 } else { 10 }).ok(),
    }
}

fn without_comments(mut line: &str, in_comment: &mut bool) -> String {
    let mut code = String::new();
    loop {
        if *in_comment {
            // Wireshark shows a row's bytes as text in a comment, and they may themselves be `*/`.
            let shows_bytes = code.trim_start().starts_with("0x") && line.trim_end().ends_with("*/");
            let end =
                if shows_bytes && !line.contains(", 0x") { line.rsplit_once("*/") } else { line.split_once("*/") };
            let Some((_, after)) = end else { return code };
            (line, *in_comment) = (after, false);
        }
        let (before, comment) = line.split_once('/').unwrap_or((line, "/"));
        code = code + before + " ";
        match comment.split_at_checked(1) {
            Some(("/", _)) => return code,
            Some(("*", after)) => (line, *in_comment) = (after, true),
            _ => return code + "/",
        }
    }
}
