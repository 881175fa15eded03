//! Packet formats as data, and a codec that reads and writes any of them by field name.
//!
//! Tools use this. Nodes use the typed bodies, which are faster and take their bit positions from the same table.

mod dissection;
mod draft;
mod part;
#[doc(hidden)]
pub mod section;
pub(crate) mod table;

use std::sync::OnceLock;

pub use dissection::{Dissection, Value};
pub use draft::{Draft, DraftError, Wrong};
pub use part::{Codes, Part};
pub use section::{Section, Slice};
pub use table::ACKED;
#[doc(hidden)]
pub use table::inset;

use crate::collective::{
    Activate, Algorithm, CauseCode, DataType, Field as Mismatched, Filter, Flow, Kind, Op, Skew, Transfer, Trigger,
};

/// Fields that, unless 0, add further fields whose layout is not known.
#[doc(hidden)]
pub const UNKNOWN_FLAGS: &[&str] = &["lp", "ms"];

/// The layout of one opcode's packets.
#[derive(Debug)]
pub struct Format {
    name: &'static str,
    origin: Origin,
    sections: &'static [Section],
    renames: Renames,
    index: OnceLock<FieldIndex>,
}

/// Who defined a format's body. The common header and both CRCs are always Gen-Z's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// Gen-Z 1.1, as genz-utils implements it.
    GenZ,
    /// This project. Gen-Z hardware would put another body under the same opcode.
    Project,
    /// Not known: the body is shown as bytes.
    Unknown,
}

/// One field of a format, gathered from its slices.
#[derive(Debug)]
#[non_exhaustive]
pub struct Field {
    /// Its name. Reserved bits are `reserved0`, `reserved1` and so on, in wire order.
    pub name: String,
    /// Its number of bits, or 0 if that depends on `len`.
    pub width: u32,
    /// Its slices, each with the index of its section.
    #[doc(hidden)]
    pub slices: Vec<(usize, Slice)>,
    /// How its value is written down.
    pub style: Style,
}

/// How a field's value is written down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Style {
    /// A number of up to 32 bits.
    Number,
    /// A wider number, in hexadecimal after `0x`.
    Wide,
    /// Bytes in wire order, in hexadecimal.
    Bytes,
    /// One of these words, each with its code. Code 0 means none if it has no word; other codes are not supported.
    Words(&'static [(u8, &'static str)]),
    /// The bytes that round a payload up to whole words. Senders leave them 0, and they are shown only when not.
    Padding,
    /// A number that senders leave 0, and that is shown only when it is not.
    Reserved,
}

impl Format {
    /// The name of its operation, or `raw`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Who defined its body.
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// Its sections in wire order. The first two share the header's three words.
    #[doc(hidden)]
    pub fn sections(&self) -> &'static [Section] {
        self.sections
    }

    /// Its fields, in the order in which they start on the wire.
    pub fn fields(&self) -> &[Field] {
        &self.index().fields
    }

    /// The field of this name.
    pub fn field(&self, name: &str) -> Option<&Field> {
        self.fields().iter().find(|field| field.name == name)
    }

    const fn new(name: &'static str, origin: Origin, sections: &'static [Section], renames: Renames) -> Self {
        Self { name, origin, sections, renames, index: OnceLock::new() }
    }

    fn index(&self) -> &FieldIndex {
        self.index.get_or_init(|| {
            let fields = self.gather();
            let find = |name: &str| fields.iter().position(|field| field.name == name);
            let step = |section: &Section| SectionSize {
                bytes: section.end_bit().div_ceil(32) as usize * 4,
                flag: section.option.and_then(|(_, flag)| find(flag)),
            };
            FieldIndex {
                steps: self.sections[2..].iter().map(step).collect(),
                padcnt: find("padcnt"),
                unknown_flags: UNKNOWN_FLAGS.iter().filter_map(|name| find(name)).collect(),
                coded: (0..fields.len()).filter(|&at| matches!(fields[at].style, Style::Words(_))).collect(),
                fields,
            }
        })
    }

    fn gather(&self) -> Vec<Field> {
        let (mut fields, mut reserved) = (Vec::<Field>::new(), 0);
        for (index, section) in self.sections.iter().enumerate() {
            for slice in section.slices() {
                let mut name = self.renames.iter().find(|r| r.0 == slice.name).map_or(slice.name, |r| r.1).to_owned();
                if name == "_" {
                    name = format!("reserved{reserved}");
                    reserved += 1;
                }
                let at = fields.iter().position(|field| field.name == name).unwrap_or_else(|| {
                    fields.push(Field { name, width: 0, slices: Vec::new(), style: Style::Number });
                    fields.len() - 1
                });
                let field = &mut fields[at];
                field.width += slice.width;
                field.slices.push((index, slice));
                field.style = style(slice.name, field.width);
                if (slice.name, slice.width) == ("payload", 0) {
                    let slices = vec![(index, slice)];
                    fields.push(Field { name: "padding".to_owned(), width: 0, slices, style: Style::Padding });
                }
            }
        }
        fields
    }
}

/// What a format's notation comes to, worked out once. Its numbers are places in `fields`.
#[derive(Debug)]
struct FieldIndex {
    fields: Vec<Field>,
    /// The sections after the header's three words.
    steps: Vec<SectionSize>,
    padcnt: Option<usize>,
    unknown_flags: Vec<usize>,
    coded: Vec<usize>,
}

#[derive(Clone, Copy, Debug)]
struct SectionSize {
    /// 0 if it takes what `len` leaves.
    bytes: usize,
    flag: Option<usize>,
}

/// Where each section starts, in bytes, if it is present.
type Starts = [Option<u16>; 12];

type Renames = &'static [(&'static str, &'static str)];

impl Field {
    /// The word for a value of this field, if it is coded and the value has one.
    pub fn word(&self, value: u128) -> Option<&'static str> {
        let Style::Words(words) = self.style else { return None };
        words.iter().find(|word| u128::from(word.0) == value).map(|word| word.1)
    }
}

impl Origin {
    /// `project`, or else `gen-z-1.1`: all that is named in a packet with an unknown body is Gen-Z's.
    pub const fn name(self) -> &'static str {
        match self {
            Self::GenZ | Self::Unknown => "gen-z-1.1",
            Self::Project => "project",
        }
    }
}

fn style(name: &str, width: u32) -> Style {
    match name {
        "_" => Style::Reserved,
        "kind" | "subject" => Style::Words(Kind::WORDS),
        "flow" => Style::Words(Flow::WORDS),
        "type" => Style::Words(DataType::WORDS),
        "op" => Style::Words(Op::WORDS),
        "filter" => Style::Words(Filter::WORDS),
        "algorithm" => Style::Words(Algorithm::WORDS),
        "skew" => Style::Words(Skew::WORDS),
        "transfer" => Style::Words(Transfer::WORDS),
        "trigger" => Style::Words(Trigger::WORDS),
        "activate" => Style::Words(Activate::WORDS),
        "cause" => Style::Words(CauseCode::WORDS),
        "field" => Style::Words(Mismatched::WORDS),
        _ => match width {
            1..=32 => Style::Number,
            33..=96 => Style::Wide,
            _ => Style::Bytes,
        },
    }
}
