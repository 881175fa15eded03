//! Bytes to hex digits and back.

/// Appends bytes as lower-case hex.
pub fn push_hex(out: &mut Vec<u8>, bytes: &[u8]) {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    let start = out.len();
    out.resize(start + 2 * bytes.len(), 0);
    for (pair, &byte) in out[start..].as_chunks_mut().0.iter_mut().zip(bytes) {
        *pair = [DIGITS[usize::from(byte >> 4)], DIGITS[usize::from(byte & 15)]];
    }
}

/// Bytes as lower-case hex.
pub fn to_hex(bytes: &[u8]) -> String {
    let mut digits = Vec::new();
    push_hex(&mut digits, bytes);
    digits.into_iter().map(char::from).collect()
}

/// Reads one line of hex, in either case, with or without `0x` and separators. A comment may follow it.
pub fn from_hex(line: &str) -> Result<Vec<u8>, String> {
    let end = ["#", "//", "/*", ";"].iter().filter_map(|mark| line.find(mark)).min().unwrap_or(line.len());
    let mut bytes = Vec::new();
    for word in line[..end].split(|c: char| c.is_whitespace() || ":,-_\"'{}[]\\".contains(c)) {
        let digits = ["0x", "0X", "x"].iter().find_map(|prefix| word.strip_prefix(prefix));
        let quote = || format!("{:?}", &word[..word.floor_char_boundary(24)]);
        match (digits.unwrap_or(word), digits.is_some()) {
            (digits, _) if !is_hex(digits) => {
                return Err(format!("{} is not hex; give one packet a line, and start comments with #", quote()));
            }
            (digit, true) if digit.len() == 1 => bytes.push(value(digit.as_bytes()[0])),
            (digits, _) if digits.len() % 2 == 1 => return Err(format!("{} has an odd number of hex digits", quote())),
            (digits, _) => bytes.extend(pairs(digits)),
        }
    }
    Ok(bytes)
}

pub(super) fn is_hex(digits: &str) -> bool {
    digits.bytes().all(|digit| digit.is_ascii_hexdigit())
}

pub(super) fn pairs(digits: &str) -> impl Iterator<Item = u8> {
    digits.as_bytes().as_chunks().0.iter().map(|&[high, low]| value(high) << 4 | value(low))
}

fn value(digit: u8) -> u8 {
    (digit & 15) + if digit.is_ascii_digit() { 0 } else { 9 }
}
