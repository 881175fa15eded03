//! Reads any bytes as a packet, as far as they make sense (W1).

use super::{Field, Format, Starts, Style};
use crate::format::section::{get, words};
use crate::format::table::HEADER;
use crate::{Error, Flaw, MAX_PAYLOAD, Operation, Packet, Result};

/// What could be understood of a packet, along with what was wrong with it.
///
/// ```
/// use genz_wire::format::{Dissection, Value};
///
/// let bytes = [0x80, 0, 0, 0x1c, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xa8, 0x69, 0x1b];
/// let whole = Dissection::new(&bytes);
/// assert_eq!((whole.format().name(), whole.error()), ("Core64 StandaloneAck", None));
///
/// let cut = Dissection::new(&bytes[..9]);
/// assert_eq!(cut.error().map(|error| error.kind()), Some("truncated"));
/// assert_eq!((cut.get("len"), cut.get("reason")), (Some(Value::Number(4)), None));
/// ```
#[derive(Clone, Debug)]
pub struct Dissection<'a> {
    bytes: &'a [u8],
    operation: Option<Operation>,
    format: &'static Format,
    starts: Starts,
    /// The bytes of the section that takes what `len` leaves, and how many of them are padding.
    rest: (usize, usize),
    complete: bool,
    error: Option<Error>,
}

/// The value of a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    /// Of a field of up to 96 bits.
    Number(u128),
    /// In wire order.
    Bytes(&'a [u8]),
}

impl<'a> Dissection<'a> {
    /// Reads the packet at the start of `bytes`.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self::with(bytes, Format::of)
    }

    /// The same, with the format that `choose` gives for its operation.
    pub fn with(bytes: &'a [u8], choose: impl FnOnce(Operation) -> &'static Format) -> Self {
        let operation = (bytes.len() >= 8).then(|| {
            let words = words::<2>(bytes);
            Operation::new(get!(HEADER, words, "ocl") as u8, get!(HEADER, words, "opcode") as u8)
        });
        let format = operation.map_or_else(|| Format::raw(Operation::ACK), choose);
        let mut starts = Starts::default();
        starts[..2].fill(Some(0));
        let mut this = Self { bytes, operation, format, starts, rest: (0, 0), complete: false, error: None };
        this.error = match Packet::new(bytes) {
            Ok(packet) => {
                this.bytes = packet.bytes();
                let layout = this.place(packet.bytes().len());
                this.complete = layout.is_ok();
                // Damage explains whatever else is odd, so it alone is reported.
                packet.check_ecrc().and(layout).and_then(|()| this.check_codes()).err()
            }
            Err(error @ Error::Truncated { needed, .. }) => {
                // The fields before the cut are worth showing, whether or not the rest would have fitted.
                let _ = this.place(usize::from(needed));
                Some(error)
            }
            Err(error) => Some(error),
        };
        this
    }

    /// The packet's bytes, or all that were given if its end is not known.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The OpClass and opcode, if the bytes reach that far.
    pub fn operation(&self) -> Option<Operation> {
        self.operation
    }

    /// The format by which it was read.
    pub fn format(&self) -> &'static Format {
        self.format
    }

    /// The first thing wrong, in the order of the checks: `pcrc`, length, `ecrc`, layout, codes.
    pub fn error(&self) -> Option<Error> {
        self.error
    }

    /// Whether [`Dissection::fields`] accounts for every bit, so that a [`Draft`](super::Draft) can give them back.
    pub fn is_complete(&self) -> bool {
        self.complete
    }

    /// The fields that are present, in wire order. Reserved bits and padding are left out if they are 0.
    pub fn fields(&self) -> impl Iterator<Item = (&'static Field, Value<'a>)> {
        self.format.fields().iter().filter_map(|field| match (field.style, self.value(field)?) {
            (Style::Reserved, Value::Number(0)) => None,
            (Style::Padding, Value::Bytes(bytes)) if bytes.iter().all(|&byte| byte == 0) => None,
            (_, value) => Some((field, value)),
        })
    }

    /// The value of the field with this name, if it is present.
    pub fn get(&self, name: &str) -> Option<Value<'a>> {
        self.value(self.format.field(name)?)
    }

    /// As [`Dissection::get`], for a field that is a number of up to 64 bits.
    pub fn number(&self, name: &str) -> Option<u64> {
        match self.get(name)? {
            Value::Number(number) => number.try_into().ok(),
            Value::Bytes(_) => None,
        }
    }

    /// Where one of the format's fields lies: for each of its pieces, the first bit in the packet and the number of bits.
    pub fn positions(&self, field: &Field) -> impl Iterator<Item = (usize, usize)> {
        field.slices.iter().filter_map(|&(section, slice)| {
            let at = 8 * usize::from((*self.starts.get(section)?)?) + slice.at as usize;
            let (rest, padding) = (8 * self.rest.0, 8 * self.rest.1);
            Some(match (field.style, slice.width) {
                (Style::Padding, _) => (at + rest - padding, padding),
                (_, 0) => (at, rest - padding),
                (_, width) => (at, width as usize),
            })
        })
    }

    /// The value of one of the format's fields, if it is present.
    pub fn value(&self, field: &Field) -> Option<Value<'a>> {
        if matches!(field.style, Style::Bytes | Style::Padding) {
            let (at, width) = self.positions(field).next()?;
            return self.bytes.get(at / 8..(at + width) / 8).map(Value::Bytes);
        }
        let mut number = 0;
        for &(section, slice) in &field.slices {
            let at = 8 * usize::from((*self.starts.get(section)?)?) + slice.at as usize;
            let bytes = self.bytes.get(at / 8..(at + slice.width as usize).div_ceil(8))?;
            let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u128::from(byte));
            number |= (bits >> (at % 8) & ((1 << slice.width) - 1)) << slice.shift;
        }
        Some(Value::Number(number))
    }

    /// The value of a small field by its place in the format, or 0 if it is absent.
    fn small(&self, field: usize) -> u8 {
        match self.value(&self.format.fields()[field]) {
            Some(Value::Number(number)) => number as u8,
            _ => 0,
        }
    }

    /// Finds the sections of a packet of `size` bytes. On failure, those before the flaw stay placed.
    fn place(&mut self, size: usize) -> Result<()> {
        let index = self.format.index();
        if let Some(&flag) = index.unknown_flags.iter().find(|&&flag| self.small(flag) != 0) {
            return Err(Error::Unsupported { field: &index.fields[flag].name, value: self.small(flag) });
        }
        let mut at = 12;
        for (n, step) in index.steps.iter().enumerate() {
            if step.flag.is_some_and(|flag| self.small(flag) == 0) {
                continue;
            }
            let length = if step.bytes == 0 { self.take_rest(n, at, size)? } else { step.bytes };
            let is_last = n + 1 == index.steps.len();
            if at + length + if is_last { 0 } else { 4 } > size {
                return Err(Error::length(size, Flaw::TooShort));
            }
            if is_last && at + length < size {
                return Err(Error::length(size, Flaw::TooLong));
            }
            self.starts[n + 2] = Some(at as u16);
            at += length;
        }
        let padcnt = index.padcnt.map_or(0, |padcnt| self.small(padcnt));
        if usize::from(padcnt) > self.rest.0 {
            return Err(Error::padding(padcnt.into()));
        }
        self.rest.1 = padcnt.into();
        Ok(())
    }

    /// The length of the section at step `n`, which starts at `at` and takes what the later ones leave.
    fn take_rest(&mut self, n: usize, at: usize, size: usize) -> Result<usize> {
        let index = self.format.index();
        let later = index.steps[n..].iter().filter(|step| step.flag.is_none_or(|flag| self.small(flag) != 0));
        let taken = at + later.map(|step| step.bytes).sum::<usize>();
        self.rest.0 = size.checked_sub(taken).ok_or_else(|| Error::length(size, Flaw::TooShort))?;
        if index.padcnt.is_some() && self.rest.0 > MAX_PAYLOAD {
            return Err(Error::length(size, Flaw::PayloadTooLong));
        }
        Ok(self.rest.0)
    }

    /// W7: a code that is not known is unsupported.
    fn check_codes(&self) -> Result<()> {
        let index = self.format.index();
        for &coded in &index.coded {
            let (field, value) = (&index.fields[coded], self.small(coded));
            if value != 0 && field.word(value.into()).is_none() {
                return Err(Error::Unsupported { field: &field.name, value });
            }
        }
        Ok(())
    }
}
