//! Dumps whose rows start with an offset: those of `xxd`, `hexdump -C`, `od`, tcpdump, tshark and Wireshark.

use super::digits::{is_hex, pairs};
use super::{LONGEST, Lines};
use crate::error::ReadError;

/// One line of a dump.
pub(super) struct Row {
    offset: usize,
    bytes: Vec<u8>,
    /// Whether its groups are little-endian words, as from `xxd -e`, if its text column tells.
    is_reversed: Option<bool>,
    group_bytes: usize,
}

/// Reads the rest of the dump that starts with this row.
pub(super) fn read(first: Row, lines: &mut Lines<'_>) -> Result<Vec<u8>, ReadError> {
    if first.offset != 0 {
        return Err(lines.error(format!("the dump starts at offset {:#x}, and not at 0", first.offset)));
    }
    let (mut width, mut repeats) = (first.bytes.len(), false);
    let Row { mut bytes, mut is_reversed, group_bytes, .. } = first;
    while let Some(line) = lines.peek(0)? {
        if line.trim() == "*" {
            repeats = true;
            lines.next_line()?;
            continue;
        }
        let next = Row::parse(line, bytes.len()).or_else(|| Row::closing(line, bytes.len(), repeats));
        let Some(next) = next.filter(|next| next.offset > 0) else { break };
        lines.next_line()?;
        if next.offset > LONGEST {
            return Err(lines.error("the dump is longer than any frame; start each packet at offset 0"));
        }
        while repeats && width > 0 && bytes.len() + width <= next.offset {
            bytes.extend_from_within(bytes.len() - width..);
        }
        if next.offset != bytes.len() {
            let (offset, held) = (next.offset, bytes.len());
            return Err(lines.error(format!("the offset is {offset:#x}, but {held:#x} bytes came before")));
        }
        (width, repeats, is_reversed) = (next.bytes.len(), false, is_reversed.or(next.is_reversed));
        bytes.extend(next.bytes);
    }
    if is_reversed == Some(true) {
        bytes.chunks_mut(group_bytes).for_each(<[u8]>::reverse);
    }
    Ok(bytes)
}

impl Row {
    /// Reads a line that starts with an offset. Without a colon, only the `expected` offset or 0 is told from data.
    pub(super) fn parse(line: &str, expected: usize) -> Option<Self> {
        let (first, rest) = line.trim_start().split_once([' ', '\t'])?;
        let digits = first.trim_start_matches("0x").trim_end_matches(':');
        let offset = usize::from_str_radix(digits, 16).ok().filter(|_| (4..=8).contains(&digits.len()))?;
        let is_xxd = first.ends_with(':') && digits.len() == 8;
        // `xxd -d` counts in decimal.
        let offset = if is_xxd && digits.parse() == Ok(expected) { expected } else { offset };
        let mut rest = rest.trim_start();
        let group_bytes = rest.split(' ').next()?.len() / 2;
        let is_marked = first.ends_with(':') && (digits.starts_with("00") || expected > 0);
        if !(is_marked || group_bytes == 1 && (offset == 0 || expected > 0 && offset >= expected)) {
            return None;
        }
        let mut bytes = Vec::new();
        loop {
            let (group, after) = rest.split_once(' ').unwrap_or((rest, ""));
            // Two spaces come before the text column, and in `hexdump -C` after the eighth byte.
            let is_halfway = !is_xxd && group_bytes == 1 && bytes.len() == 8 && after.split(' ').next()?.len() == 2;
            if !group.is_empty() && group.len() % 2 == 0 && is_hex(group) {
                bytes.extend(pairs(group));
            } else if !(group.is_empty() && is_halfway) {
                break;
            }
            rest = after;
        }
        (!bytes.is_empty()).then(|| {
            let is_reversed = if is_xxd { is_reversed(&bytes, group_bytes, rest) } else { None };
            Self { offset, bytes, is_reversed, group_bytes }
        })
    }

    /// `hexdump` and `od` end with the length alone on a line.
    fn closing(line: &str, held: usize, repeats: bool) -> Option<Self> {
        let offset = usize::from_str_radix(line.trim(), 16).ok().filter(|_| (6..=8).contains(&line.trim().len()))?;
        (offset == held || repeats).then_some(Self { offset, bytes: Vec::new(), is_reversed: None, group_bytes: 1 })
    }
}

/// The text column is in wire order, whatever the groups are in.
fn is_reversed(bytes: &[u8], group_bytes: usize, text: &str) -> Option<bool> {
    let shown = |&byte: &u8| if (32..127).contains(&byte) { char::from(byte) } else { '.' };
    let straight: String = bytes.iter().map(shown).collect();
    let reversed: String = bytes.chunks(group_bytes).flat_map(|group| group.iter().rev()).map(shown).collect();
    let [is_straight, is_reversed] = [straight, reversed].map(|reading| text.trim() == reading.trim());
    (is_straight != is_reversed).then_some(is_reversed)
}
