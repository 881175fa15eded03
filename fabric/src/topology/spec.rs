//! A topology as it is written: a shape, a file, or a table in a scenario.
//!
//! ```toml
//! version = 1
//! switches = ["left", "right"]        # or: shape = "tree:2x4"
//! endpoints = ["e0", "e1"]
//! accelerators = ["left"]             # or "all", the default, or "none"
//! external = ["e1"]                   # run by someone else's implementation
//! rate = "100Gb/s"                    # with delay and buffer, for links that give none
//! links = [
//!     { ends = ["e0", "left"] },
//!     { ends = ["e1", "right"], rate = "25Gb/s" },
//!     { ends = ["left", "right"], delay = "2us", width = 2 },
//! ]
//! hosts = { alpha = ["left"], beta = ["right"] }   # other nodes follow their switch
//! ```
//!
//! With a shape, `links` changes the links that it names and adds the others. The accelerator of `s3` is `a3`, and
//! that of `left` is `left.a`; naming one in `links` moves it out of its switch, onto a real link.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::de::value::SeqAccessDeserializer;
use serde::{Deserialize, Deserializer, de};

use super::shape::Shape;
use crate::text::Error;
use crate::units::{Duration, Rate, Size};

/// A description of a topology, not yet checked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Spec {
    /// The version of the format. A file must give it; a table in a scenario need not.
    pub version: Option<u32>,
    /// A regular shape, in place of `switches` and `endpoints`.
    pub shape: Option<Shape>,
    /// The names of the switches.
    pub switches: Vec<String>,
    /// The names of the endpoints, in the order that ranks fill them.
    pub endpoints: Vec<String>,
    /// Which switches have an accelerator.
    pub accelerators: Accelerators,
    /// Endpoints and accelerators that are left for someone else's implementation.
    pub external: Vec<String>,
    /// The rate of links that give none.
    pub rate: Option<Rate>,
    /// The delay of links that give none.
    pub delay: Option<Duration>,
    /// The rate of the links inside a server, if they differ.
    #[serde(rename = "local-rate", alias = "local_rate")]
    pub local_rate: Option<Rate>,
    /// Their delay.
    #[serde(rename = "local-delay", alias = "local_delay")]
    pub local_delay: Option<Duration>,
    /// The buffer of links that give none.
    pub buffer: Option<Size>,
    /// The links.
    #[serde(alias = "link")]
    pub links: Vec<LinkSpec>,
    /// The nodes that each machine runs.
    pub hosts: BTreeMap<String, Vec<String>>,
}

/// One link as it is written.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LinkSpec {
    /// The names of the two nodes that it joins.
    pub ends: Vec<String>,
    /// The rate of each of the `width` links that it counts as.
    pub rate: Option<Rate>,
    /// Its delay.
    pub delay: Option<Duration>,
    /// What a switch can queue for it.
    pub buffer: Option<Size>,
    /// How many parallel links it stands for.
    pub width: Option<u32>,
}

/// Which switches have an accelerator.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Accelerators {
    /// Every one.
    #[default]
    All,
    /// These, each given by the switch's name, its accelerator's name or its number. The list may be empty.
    Only(Vec<String>),
}

impl From<Shape> for Spec {
    fn from(shape: Shape) -> Self {
        Self { shape: Some(shape), ..Self::default() }
    }
}

impl FromStr for Spec {
    type Err = Error;
    fn from_str(shape: &str) -> Result<Self, Error> {
        shape.parse::<Shape>().map(Self::from)
    }
}

impl FromStr for Accelerators {
    type Err = Error;

    /// Reads `all`, `none` or a list such as `s0,s2`.
    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_lowercase().as_str() {
            "all" => Ok(Self::All),
            "none" => Ok(Self::Only(Vec::new())),
            _ => split_list(text).map(Self::Only).ok_or_else(|| {
                Error::new("no accelerators are named; write all, none or a list of switches such as s0,s2")
            }),
        }
    }
}

impl fmt::Display for Accelerators {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.pad("all"),
            Self::Only(names) if names.is_empty() => f.pad("none"),
            Self::Only(names) => f.pad(&names.join(",")),
        }
    }
}

impl<'de> Deserialize<'de> for Accelerators {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AcceleratorsVisitor)
    }
}

/// Takes a word or an array. An untagged enum would lose the line and the cause of an error.
struct AcceleratorsVisitor;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a name or a number")]
enum NameOrNumber {
    Name(String),
    Number(u32),
}

impl<'de> de::Visitor<'de> for AcceleratorsVisitor {
    type Value = Accelerators;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a word in quotes, or an array of names")
    }

    fn visit_str<E: de::Error>(self, word: &str) -> Result<Accelerators, E> {
        word.parse().map_err(E::custom)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, array: A) -> Result<Accelerators, A::Error> {
        let name = |item| match item {
            NameOrNumber::Name(name) => name,
            NameOrNumber::Number(number) => number.to_string(),
        };
        Ok(Accelerators::Only(Vec::deserialize(SeqAccessDeserializer::new(array))?.into_iter().map(name).collect()))
    }
}

/// The items between the commas of a string, if there are any.
pub(super) fn split_list(text: &str) -> Option<Vec<String>> {
    let items: Vec<_> = text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect();
    (!items.is_empty()).then_some(items)
}
