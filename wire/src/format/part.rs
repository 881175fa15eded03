//! The formats cut into named parts of a fixed size, for generated headers and packages.

use super::table::{INSETS, MARKS, ROLES};
use super::{Field, Format, Origin, Section, Slice, Style};
use crate::ack::reason;

/// A run of fields that lie at fixed places, counted from its own start.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Part {
    /// In snake case. One that several formats share has the same name in all.
    pub name: String,
    /// The one-bit field that announces it, if it is optional.
    pub flag: Option<&'static str>,
    /// Its first bit: 0, except for a lead, which follows the header's 84 bits and is counted from the packet's start.
    pub first_bit: u32,
    /// Its size, or 0 if it takes what `len` leaves.
    pub bits: u32,
    /// In wire order. Each is a name and the slices of that field that lie in this part.
    pub fields: Vec<(String, Vec<Slice>)>,
}

impl Format {
    /// Its name in snake case, such as `ctxid_collective_req`.
    #[doc(hidden)]
    pub fn identifier(&self) -> String {
        let (class, opcode) = self.name.split_once(' ').unwrap_or((self.name, ""));
        format!("{}_{}", class.to_lowercase(), snake_case(opcode))
    }

    /// Its parts in wire order.
    #[doc(hidden)]
    pub fn parts(&self) -> Vec<Part> {
        let is_fixed = |at: usize| {
            let section = &self.sections[at];
            (2..self.sections.len() - 1).contains(&at) && section.option.is_none() && section.end_bit() > 0
        };
        // The header is the same in every format, whatever a multicast calls its fields.
        let plain = Self::new(self.name, self.origin, self.sections, &[]).gather();
        let (places, mut is_past_payload) = (Vec::from_iter(0..self.sections.len()), false);
        let part = |run: &[usize]| {
            let section = &self.sections[run[0]];
            let own = |role: &str| (format!("{}_{role}", self.identifier()), self.fields());
            let (name, fields) = match (run[0], section.option) {
                (0, _) => ("header".into(), &*plain),
                (_, Some((name, _))) => (name.to_lowercase(), &*plain),
                (1, _) => own("lead"),
                (at, _) if at == self.sections.len() - 1 => own("end"),
                _ if section.end_bit() == 0 => own("payload"),
                _ => own(if is_past_payload { "trailer" } else { "body" }),
            };
            is_past_payload |= section.end_bit() == 0;
            Part::new(name, self.sections, run, fields)
        };
        places.chunk_by(|&one, &next| is_fixed(one) && is_fixed(next)).map(part).collect()
    }
}

impl Part {
    /// What this project puts inside `rcvtag` and `nexthdr`.
    pub fn insets() -> Vec<Self> {
        let part = |(name, section): &'static (&str, Section)| {
            let sections = std::slice::from_ref(section);
            Self::new((*name).into(), sections, &[0], &Format::new(name, Origin::Project, sections, &[]).gather())
        };
        INSETS.iter().map(part).collect()
    }

    /// Every part of every format that has a fixed size, once, and then the insets.
    pub fn all() -> Vec<Self> {
        let mut all = Vec::<Self>::new();
        for part in Format::all().iter().flat_map(Format::parts).chain(Self::insets()) {
            if part.bits > 0 && all.iter().all(|known| known.name != part.name) {
                all.push(part);
            }
        }
        all
    }

    /// The part that these `sections` make, given the indices of a `run` of them and all their fields.
    fn new(name: String, sections: &[Section], run: &[usize], fields: &[Field]) -> Self {
        let start = |index| run.iter().take_while(|&&at| at != index).map(|&at| sections[at].end_bit()).sum::<u32>();
        let own = |field: &Field| {
            let inside = field.slices.iter().filter(|(index, slice)| run.contains(index) && slice.width > 0);
            let slices = Vec::from_iter(inside.map(|&(index, slice)| Slice { at: start(index) + slice.at, ..slice }));
            (!slices.is_empty()).then(|| (field.name.clone(), slices))
        };
        let Section { option, first_bit, .. } = sections[run[0]];
        let bits = run.iter().map(|&at| sections[at].end_bit()).sum::<u32>() - first_bit;
        Self {
            name,
            flag: option.map(|(_, flag)| flag),
            first_bit,
            bits,
            fields: fields.iter().filter_map(own).collect(),
        }
    }
}

/// The values of one coded field.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Codes {
    /// The field's name.
    pub field: String,
    /// Its number of bits.
    pub width: u32,
    /// Each code, with its word.
    pub words: Vec<(u8, &'static str)>,
}

impl Codes {
    /// Those of every coded field. `subject` has the codes of `kind`.
    pub fn all() -> Vec<Self> {
        let mut all = Vec::<Self>::new();
        let reasons = Vec::from_iter((0..64).filter_map(|code| Some((code, reason::name(code)?))));
        for (field, slices) in Part::all().into_iter().flat_map(|part| part.fields) {
            let words = match (&*field, super::style(&field, slices[0].width)) {
                (_, Style::Words(words)) => words,
                ("reason", _) => &reasons,
                ("role", _) => ROLES,
                ("other", _) => MARKS,
                _ => continue,
            };
            if all.iter().all(|known| known.words != words) {
                all.push(Self { field, width: slices[0].width, words: words.to_vec() });
            }
        }
        all
    }

    /// A name for each value in capitals, such as `KIND_ALL_REDUCE`.
    pub fn constants(&self) -> impl Iterator<Item = (String, u8)> {
        self.words.iter().map(|&(code, word)| (format!("{}_{}", self.field, snake_case(word)).to_uppercase(), code))
    }
}

/// `UnrelWriteMSG` becomes `unrel_write_msg`, and `all-reduce` becomes `all_reduce`.
fn snake_case(word: &str) -> String {
    let (letters, mut snake) = (word.as_bytes(), String::new());
    for (at, letter) in letters.iter().enumerate() {
        let is_lower = |at: usize| letters.get(at).is_some_and(u8::is_ascii_lowercase);
        if at > 0 && letter.is_ascii_uppercase() && (is_lower(at - 1) || is_lower(at + 1)) {
            snake.push('_');
        }
        snake.push(if *letter == b'-' { '_' } else { letter.to_ascii_lowercase().into() });
    }
    snake
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bit_of_a_part_is_in_exactly_one_slice() {
        for part in Part::all() {
            let slices = part.fields.iter().flat_map(|(_, slices)| slices);
            let mut bits = Vec::from_iter(slices.flat_map(|slice| slice.at..slice.at + slice.width));
            bits.sort_unstable();
            assert_eq!(bits, Vec::from_iter(part.first_bit..part.first_bit + part.bits), "{}", part.name);
        }
    }

    #[test]
    fn no_format_has_two_parts_of_one_name() {
        for format in Format::all() {
            let parts = format.parts();
            let names = std::collections::BTreeSet::from_iter(parts.iter().map(|part| &part.name));
            assert_eq!(names.len(), parts.len(), "{}", format.name());
        }
    }
}
