//! What a co-simulated node says that it can do.

use genz_collective::CollectiveParams;
use genz_wire::collective::{DataType, Kind, Op};

use super::Join;

/// What a node can do. The default is every collective, type and operator, with no limit and no [`Feature`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// The collectives.
    pub kinds: Vec<Kind>,
    /// The types of their elements.
    pub types: Vec<DataType>,
    /// The operators of those that reduce.
    pub ops: Vec<Op>,
    /// What else a campaign may ask of it.
    pub features: Vec<Feature>,
    /// The most children that it may have.
    pub children: u32,
    /// The widest window.
    pub window: u32,
    /// The most lanes.
    pub lanes: u32,
}

/// A part of the protocol that a campaign leaves out unless the node offers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feature {
    /// Several groups at once.
    Groups,
    /// Abort and All-Abort.
    Aborts,
    /// Members that disagree.
    Mismatches,
    /// Members that are later than the timeout.
    Timeouts,
    /// Nodes and links that fail for good, and recovery.
    Failures,
    /// Skew modes other than `wait`.
    Skew,
    /// Members that do not know their accelerator.
    Encapsulation,
    /// Host algorithms, `nvls`, several trees, uneven counts and data by reference.
    Algorithms,
}

impl Default for Offer {
    fn default() -> Self {
        Self {
            kinds: Kind::ALL.iter().copied().filter(|kind| !kind.is_control()).collect(),
            types: DataType::ALL.to_vec(),
            ops: Op::ALL.to_vec(),
            features: Vec::new(),
            children: u32::MAX,
            window: u32::MAX,
            lanes: u32::MAX,
        }
    }
}

impl Offer {
    /// What a collective needs that is not offered, in words.
    #[doc(hidden)]
    pub fn lacks(&self, params: &CollectiveParams) -> Option<String> {
        fn lacking<T: PartialEq + ToString>(what: &str, needed: T, offered: &[T]) -> Option<String> {
            let names = || Vec::from_iter(offered.iter().map(T::to_string)).join(", ");
            (!offered.contains(&needed)).then(|| format!("the {what} {}, only {}", needed.to_string(), names()))
        }
        lacking("collective", params.kind, &self.kinds)
            .or(lacking("type", params.data_type, &self.types).filter(|_| params.kind != Kind::Barrier))
            .or(lacking("operator", params.op, &self.ops).filter(|_| params.reduces()))
    }

    /// Refuses a place that is past its limits.
    pub(super) fn admit(&self, join: &Join) -> Result<(), String> {
        let limits = [
            ("children", join.children.len() as u32, self.children, "choose another --topology"),
            ("window", join.window, self.window, "lower --window"),
            ("lanes", join.lanes, self.lanes, "lower --outstanding"),
        ];
        match limits.into_iter().find(|(_, needed, most, _)| needed > most) {
            Some((key, needed, most, remedy)) => {
                Err(format!("it offers {key}={most}, and group {} needs {needed}; {remedy}", join.group))
            }
            None => Ok(()),
        }
    }
}

impl Feature {
    /// Every one, with its word in the protocol.
    pub(super) const WORDS: [(Self, &str); 8] = [
        (Self::Groups, "groups"),
        (Self::Aborts, "aborts"),
        (Self::Mismatches, "mismatches"),
        (Self::Timeouts, "timeouts"),
        (Self::Failures, "failures"),
        (Self::Skew, "skew"),
        (Self::Encapsulation, "encapsulation"),
        (Self::Algorithms, "algorithms"),
    ];
}
