//! Builds a packet of any format from named fields, right or deliberately wrong.

use std::fmt;

use super::{Field, Format, Starts, Style, Value};
use crate::{MAX_PACKET, MAX_PAYLOAD, Operation, crc};

/// A packet in the making.
///
/// Fields that are not set are 0, except that `len`, `padcnt`, both CRCs and the flags that announce optional sections
/// are worked out. If those are set they are kept, so that a draft can make a damaged packet (W11).
///
/// ```
/// use genz_wire::Operation;
/// use genz_wire::format::{Dissection, Draft, Format, Value};
///
/// let write = Operation::named("Control Write").unwrap();
/// let mut draft = Draft::new(write, Format::of(write));
/// draft.set("rkey", Value::Number(7))?;
/// draft.set("payload", Value::Bytes(b"hello"))?;
/// let (bytes, wrong) = draft.encode()?;
///
/// let read = Dissection::new(&bytes);
/// assert_eq!((read.number("rk"), read.number("padcnt"), read.error()), (Some(1), Some(3), None));
/// assert!(wrong.is_empty());
/// # Ok::<(), genz_wire::format::DraftError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Draft<'a> {
    operation: Operation,
    format: &'static Format,
    /// By place in the format's fields.
    values: Vec<Option<Value<'a>>>,
}

/// A field that could have been worked out, and was set to something else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wrong {
    /// `len`, `padcnt`, `pcrc` or `ecrc`.
    pub field: &'static str,
    /// The value that was set, and kept.
    pub given: u32,
    /// The right one.
    pub right: u32,
}

/// Why fields make no packet.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what each variant and field is")]
pub enum DraftError {
    #[error("{operation} has no field {name:?}; it has {known}")]
    NoSuchField { operation: Operation, name: String, known: String },
    #[error("{field} has {width} bits, too few for {value}")]
    TooWide { field: &'static str, width: u32, value: u128 },
    #[error("{field} takes {needed}")]
    Unfit { field: &'static str, needed: String },
    #[error("{field} is given, but {flag} is 0; set {flag} to 1 or leave it out")]
    NotAnnounced { field: &'static str, flag: &'static str },
    #[error("{field} is {given}, but in {operation} it is {right}; leave it out or name another format")]
    OtherOperation { field: &'static str, given: u128, right: u8, operation: Operation },
    #[error("the packet would be {0} bytes, and the longest is 504")]
    TooLong(usize),
}

impl<'a> Draft<'a> {
    /// An empty packet of an operation, in its format: [`Format::of`] or [`Format::raw`].
    pub fn new(operation: Operation, format: &'static Format) -> Self {
        Self { operation, format, values: vec![None; format.fields().len()] }
    }

    /// Sets a field.
    pub fn set(&mut self, name: &str, value: Value<'a>) -> Result<(), DraftError> {
        let at = self.find(name).ok_or_else(|| self.no_such_field(name))?;
        check_fit(&self.format.fields()[at], value)?;
        self.values[at] = Some(value);
        Ok(())
    }

    /// The packet's bytes, and those of the fields that were set that are wrong.
    pub fn encode(mut self) -> Result<(Vec<u8>, Vec<Wrong>), DraftError> {
        self.name_operation()?;
        self.announce_options()?;
        let (starts, size, rest) = self.place();
        if size > MAX_PACKET {
            return Err(DraftError::TooLong(size));
        }
        let mut wrong = Vec::new();
        let len = self.derive("len", size as u32 / 4, &mut wrong);
        let padding = self.bytes("padding").map_or(rest.wrapping_neg() % 4, <[u8]>::len);
        if !(rest + padding).is_multiple_of(4) {
            let needed = format!("{} bytes after this payload; leave it out for zeros", rest.wrapping_neg() % 4);
            return Err(DraftError::Unfit { field: "padding", needed });
        }
        self.derive("padcnt", padding as u32, &mut wrong);
        self.derive("pcrc", crc::pcrc(self.number("vc").unwrap_or(0) as u8, len as u8).into(), &mut wrong);

        let mut bytes = vec![0; size];
        for (field, value) in self.format.fields().iter().zip(&self.values) {
            if let Some(value) = *value {
                put(&mut bytes, &starts, rest, field, value);
            }
        }
        let ecrc = self.derive("ecrc", crc::ecrc(&bytes[..size - 3]), &mut wrong);
        bytes[size - 3..].copy_from_slice(&ecrc.to_le_bytes()[..3]);
        Ok((bytes, wrong))
    }

    fn name_operation(&mut self) -> Result<(), DraftError> {
        let operation = self.operation;
        for (field, right) in [("ocl", operation.ocl), ("opcode", operation.opcode)] {
            if let Some(given) = self.number(field).filter(|&given| given != right.into()) {
                return Err(DraftError::OtherOperation { field, given, right, operation });
            }
            self.set(field, Value::Number(right.into()))?;
        }
        Ok(())
    }

    /// Sets the flag of each optional section that has a field set. Last first, since one flag is itself optional.
    fn announce_options(&mut self) -> Result<(), DraftError> {
        for (at, field) in self.format.fields().iter().enumerate().rev() {
            let Some((_, flag)) = self.format.sections()[field.slices[0].0].option else { continue };
            match (self.values[at], self.number(flag)) {
                (None, _) => {}
                (_, Some(0)) => return Err(DraftError::NotAnnounced { field: &field.name, flag }),
                _ => self.set(flag, Value::Number(1))?,
            }
        }
        Ok(())
    }

    /// Where the sections start, the packet's size, and the unpadded length of the section that has none of its own.
    fn place(&self) -> (Starts, usize, usize) {
        let open = self.format.fields().iter().find(|field| field.width == 0);
        let rest = open.and_then(|field| self.bytes(&field.name)).map_or(0, <[u8]>::len);
        let (mut starts, mut at) = (Starts::default(), 12);
        starts[..2].fill(Some(0));
        for (start, step) in starts[2..].iter_mut().zip(&self.format.index().steps) {
            if step.flag.is_none_or(|flag| self.values[flag] == Some(Value::Number(1))) {
                *start = Some(at as u16);
                at += if step.bytes == 0 { rest.next_multiple_of(4) } else { step.bytes };
            }
        }
        (starts, at, rest)
    }

    /// Gives a field its right value unless it has one, and returns what it then holds.
    fn derive(&mut self, field: &'static str, right: u32, wrong: &mut Vec<Wrong>) -> u32 {
        let Some(at) = self.find(field) else { return right };
        let given = self.number(field).map_or(right, |given| given as u32);
        if given != right {
            wrong.push(Wrong { field, given, right });
        }
        self.values[at] = Some(Value::Number(given.into()));
        given
    }

    fn find(&self, name: &str) -> Option<usize> {
        self.format.fields().iter().position(|field| field.name == name)
    }

    fn number(&self, name: &str) -> Option<u128> {
        if let Value::Number(number) = self.values[self.find(name)?]? { Some(number) } else { None }
    }

    fn bytes(&self, name: &str) -> Option<&'a [u8]> {
        if let Value::Bytes(bytes) = self.values[self.find(name)?]? { Some(bytes) } else { None }
    }

    fn no_such_field(&self, name: &str) -> DraftError {
        let known: Vec<&str> = self.format.fields().iter().map(|field| field.name.as_str()).collect();
        DraftError::NoSuchField { operation: self.operation, name: name.to_owned(), known: known.join(", ") }
    }
}

impl fmt::Display for Wrong {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {}, and should be {}", self.field, self.given, self.right)
    }
}

fn check_fit(field: &'static Field, value: Value<'_>) -> Result<(), DraftError> {
    let (name, width) = (field.name.as_str(), field.width);
    let needed = match (field.style, value) {
        (Style::Bytes | Style::Padding, Value::Number(_)) => "bytes, not a number".to_owned(),
        (Style::Padding, Value::Bytes(bytes)) if bytes.len() > 3 => "at most 3 bytes".to_owned(),
        (Style::Padding, _) => return Ok(()),
        (Style::Bytes, Value::Bytes(bytes)) => match (name, width as usize / 8, bytes.len()) {
            (_, fixed @ 1.., given) if given != fixed => format!("exactly {fixed} bytes, not {given}"),
            ("payload", _, given) if given > MAX_PAYLOAD => format!("at most {MAX_PAYLOAD} bytes, not {given}"),
            ("packet" | "body", _, given) if given % 4 != 0 => format!("whole words of 4 bytes, not {given} bytes"),
            (_, _, given) if given > MAX_PACKET => format!("less than a packet's {MAX_PACKET} bytes, not {given}"),
            _ => return Ok(()),
        },
        (_, Value::Bytes(_)) => "a number, not bytes".to_owned(),
        (_, Value::Number(value)) if value >> width != 0 => {
            return Err(DraftError::TooWide { field: name, width, value });
        }
        (_, Value::Number(_)) => return Ok(()),
    };
    Err(DraftError::Unfit { field: name, needed })
}

fn put(packet: &mut [u8], starts: &Starts, rest: usize, field: &Field, value: Value<'_>) {
    for &(section, slice) in &field.slices {
        let Some(start) = starts[section] else { continue };
        let at = 8 * usize::from(start) + slice.at as usize;
        match value {
            Value::Bytes(bytes) => {
                let at = at / 8 + if field.style == Style::Padding { rest } else { 0 };
                packet[at..][..bytes.len()].copy_from_slice(bytes);
            }
            Value::Number(number) => {
                let bits = (number >> slice.shift & ((1 << slice.width) - 1)) << (at % 8);
                packet[at / 8..].iter_mut().zip(bits.to_le_bytes()).for_each(|(byte, bits)| *byte |= bits);
            }
        }
    }
}
