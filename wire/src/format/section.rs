//! The notation in which formats are written, and its reader, which also runs at compile time.
//!
//! Slices are listed in wire order and fill each little-endian word from its least significant bit. `name:N` is N bits,
//! `name[H:L]` is bits H to L of a field that is split, `_` is reserved, and a bare name takes what `len` leaves.
//! No codec names a reserved bit, so each is sent as zero and ignored on receipt (W8).

/// A run of fields that is present or absent as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Section {
    /// Its slices, in the notation of this module.
    notation: &'static str,
    /// For an optional section, its name and the one-bit field that announces it.
    pub option: Option<(&'static str, &'static str)>,
    /// Where its first slice starts: 0, except for the 12 bits that fill the header's third word.
    pub first_bit: u32,
}

/// A field, or a piece of a split one, as it lies on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Slice {
    /// The field's name, or `_`.
    pub name: &'static str,
    /// The position of its lowest bit within its section.
    pub at: u32,
    /// Its number of bits, or 0 if it takes what `len` leaves.
    pub width: u32,
    /// Which bit of the field its lowest bit is.
    pub shift: u32,
}

/// Where a field of up to 64 bits lies among a section's words. Unused pieces have no bits.
#[derive(Clone, Copy, Debug)]
pub struct FieldBits([Piece; 3]);

#[derive(Clone, Copy, Debug)]
struct Piece {
    word: usize,
    at: u32,
    mask: u32,
    shift: u32,
}

/// Reads a field from its section's words. The name is looked up at compile time.
#[doc(hidden)]
#[macro_export]
macro_rules! section_get {
    ($section:expr, $words:expr, $name:literal) => {
        const { $section.bits($name) }.get(&$words)
    };
}

/// Builds a section's words from its fields. The names are looked up at compile time.
#[doc(hidden)]
#[macro_export]
macro_rules! section_pack {
    ($section:expr $(, $name:literal = $value:expr)* $(,)?) => {{
        #[allow(unused_mut, reason = "a section may be all reserved")]
        let mut words = [0u32; $section.words()];
        $(const { $section.bits($name) }.put(&mut words, u64::from($value));)*
        words
    }};
}

pub use {section_get as get, section_pack as pack};

/// The first `N` words of `bytes`.
#[inline(always)]
pub fn words<const N: usize>(bytes: &[u8]) -> [u32; N] {
    let (chunks, mut words, mut at) = (&bytes.as_chunks().0[..N], [0; N], 0);
    while at < N {
        words[at] = u32::from_le_bytes(chunks[at]);
        at += 1;
    }
    words
}

/// Words as the bytes that they are on the wire.
#[inline(always)]
pub fn bytes<const N: usize, const BYTES: usize>(words: [u32; N]) -> [u8; BYTES] {
    const { assert!(BYTES == 4 * N) };
    let mut bytes = [0; BYTES];
    put_words(&mut bytes, words);
    bytes
}

#[inline(always)]
pub(crate) fn put_words<const N: usize>(bytes: &mut [u8], words: [u32; N]) {
    let (chunks, mut at) = (&mut bytes.as_chunks_mut().0[..N], 0);
    while at < N {
        chunks[at] = words[at].to_le_bytes();
        at += 1;
    }
}

impl Section {
    pub(crate) const fn new(notation: &'static str) -> Self {
        Self { notation, option: None, first_bit: 0 }
    }

    /// The 12 bits that follow the 84 of the common header.
    pub(crate) const fn lead(notation: &'static str) -> Self {
        Self { notation, option: None, first_bit: 84 }
    }

    pub(crate) const fn optional(name: &'static str, flag: &'static str, notation: &'static str) -> Self {
        Self { notation, option: Some((name, flag)), first_bit: 0 }
    }

    /// Its slices, in wire order.
    pub fn slices(&self) -> impl Iterator<Item = Slice> + use<> {
        let (mut rest, mut at) = (self.notation, self.first_bit);
        std::iter::from_fn(move || next_slice(&mut rest, &mut at))
    }

    /// The position just past its last bit.
    pub const fn end_bit(&self) -> u32 {
        let (mut rest, mut at) = (self.notation, self.first_bit);
        while next_slice(&mut rest, &mut at).is_some() {}
        at
    }

    /// Its size in words.
    pub const fn words(&self) -> usize {
        self.end_bit().div_ceil(32) as usize
    }

    /// Finds a field. In a constant, a wrong name stops the build.
    pub const fn bits(&self, name: &str) -> FieldBits {
        let mut pieces = [Piece { word: 0, at: 0, mask: 0, shift: 0 }; 3];
        let (mut rest, mut at, mut count) = (self.notation, self.first_bit, 0);
        while let Some(slice) = next_slice(&mut rest, &mut at) {
            if same(slice.name, name) {
                assert!(slice.at % 32 + slice.width <= 32, "a slice of a number crosses a word");
                let mask = u32::MAX >> (32 - slice.width);
                pieces[count] = Piece { word: slice.at as usize / 32, at: slice.at % 32, mask, shift: slice.shift };
                count += 1;
            }
        }
        assert!(count > 0, "the section has no such field");
        FieldBits(pieces)
    }
}

// No loops here, so that even a lightly optimised build folds these into a shift and a mask.
impl FieldBits {
    /// Reads the field.
    #[inline(always)]
    pub fn get<const N: usize>(self, words: &[u32; N]) -> u64 {
        let [a, b, c] = self.0;
        a.get(words) | b.get(words) | c.get(words)
    }

    /// Sets a field whose bits are all clear.
    #[inline(always)]
    pub fn put<const N: usize>(self, words: &mut [u32; N], value: u64) {
        let [a, b, c] = self.0;
        a.put(words, value);
        b.put(words, value);
        c.put(words, value);
    }
}

impl Piece {
    #[inline(always)]
    fn get<const N: usize>(self, words: &[u32; N]) -> u64 {
        u64::from(words[self.word] >> self.at & self.mask) << self.shift
    }

    #[inline(always)]
    fn put<const N: usize>(self, words: &mut [u32; N], value: u64) {
        words[self.word] |= ((value >> self.shift) as u32 & self.mask) << self.at;
    }
}

const fn next_slice(rest: &mut &'static str, at: &mut u32) -> Option<Slice> {
    *rest = rest.trim_ascii_start();
    if rest.is_empty() {
        return None;
    }
    let name = take_until(rest, b" :[");
    let (width, shift) = match rest.as_bytes().first() {
        Some(b':') => (take_number(rest), 0),
        Some(b'[') => {
            let (high, low) = (take_number(rest), take_number(rest));
            *rest = rest.split_at(1).1;
            (high - low + 1, low)
        }
        _ => (0, 0),
    };
    *at += width;
    Some(Slice { name, at: *at - width, width, shift })
}

/// Takes one mark of punctuation and the number after it.
const fn take_number(rest: &mut &'static str) -> u32 {
    *rest = rest.split_at(1).1;
    match u32::from_str_radix(take_until(rest, b" :]"), 10) {
        Ok(number) => number,
        Err(_) => panic!("a width or bit number is not a number"),
    }
}

const fn take_until(rest: &mut &'static str, stops: &[u8; 3]) -> &'static str {
    let (bytes, mut end) = (rest.as_bytes(), 0);
    while end < bytes.len() && bytes[end] != stops[0] && bytes[end] != stops[1] && bytes[end] != stops[2] {
        end += 1;
    }
    let (taken, left) = rest.split_at(end);
    *rest = left;
    taken
}

const fn same(a: &str, b: &str) -> bool {
    let (a, b, mut at) = (a.as_bytes(), b.as_bytes(), 0);
    while at < a.len() && at < b.len() && a[at] == b[at] {
        at += 1;
    }
    at == a.len() && at == b.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPLIT: Section = Section::new("a[3:0] _:4 b:24 a[11:4] _:24");

    #[test]
    fn a_split_field_goes_to_both_of_its_places() {
        let words = pack!(SPLIT, "a" = 0xabc_u16, "b" = 0xff12_3456_u32);
        assert_eq!(words, [0x1234_560c, 0xab]);
        assert_eq!((get!(SPLIT, words, "a"), get!(SPLIT, words, "b")), (0xabc, 0x12_3456));
    }
}
