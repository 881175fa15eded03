//! What the members of a collective must agree on.

use genz_fabric::Span;
use genz_wire::GlobalId;
use genz_wire::collective::{
    Activate, Algorithm, Cause, CauseCode, Collective, DataType, Descriptor, Field, Filter, Head, Kind, Op, Skew,
    Transfer, Trigger,
};
use serde::{Deserialize, Serialize};

use crate::{Blocks, Counts, RankSet};

/// One collective, as each member describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CollectiveParams {
    /// Which collective.
    pub kind: Kind,
    /// The type of an element.
    pub data_type: DataType,
    /// The operator of a reduction.
    pub op: Op,
    /// A map-reduce's filter and its reference value.
    pub filter: Option<(Filter, [u8; 32])>,
    /// The rank that gives or gets the data, for the kinds that have one.
    pub root: u32,
    /// Elements in one rank's block.
    pub count: u32,
    /// Where blocks differ in length: a digest of their [`Counts`], of which `count` is the greatest. Otherwise 0.
    pub counts: u32,
    /// What carries it out.
    pub algorithm: Algorithm,
    /// Pieces of a pipelined broadcast; 0 leaves it to the algorithm.
    pub tiles: u32,
    /// Whether data travels in the collective's packets or by reference.
    pub transfer: Transfer,
    /// What happens while a member is late.
    pub skew: Skew,
    /// Ready members that start the first phase; 0 means all.
    pub quorum: u32,
    /// How much longer the first phase waits once it has its quorum. Whole nanoseconds count.
    pub grace: Span,
    /// When the late members' phase starts.
    pub trigger: Trigger,
    /// Who may start a solo collective.
    pub activate: Activate,
}

/// One pass of a skewed collective.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Phase {
    /// From 0.
    pub index: u16,
    /// Who takes part and gets the result.
    pub members: RankSet,
    /// The members that bring their input.
    pub contributors: RankSet,
    /// The members that hold the result so far, which counts once.
    pub holders: RankSet,
    /// Whether no phase follows.
    pub last: bool,
}

impl CollectiveParams {
    /// A waiting, accelerated collective of `count` elements, summing `f32` where it reduces.
    pub fn new(kind: Kind, count: u32) -> Self {
        Self {
            kind,
            data_type: DataType::F32,
            op: Op::Sum,
            filter: None,
            root: 0,
            count,
            counts: 0,
            algorithm: Algorithm::Accelerator,
            tiles: 0,
            transfer: Transfer::Inline,
            skew: Skew::Wait,
            quorum: 0,
            grace: Span::ZERO,
            trigger: Trigger::All,
            activate: Activate::Any,
        }
    }

    /// Whether elements are combined by `op`.
    pub fn reduces(&self) -> bool {
        matches!(self.kind, Kind::Reduce | Kind::AllReduce | Kind::MapReduce | Kind::AllMapReduce | Kind::ReduceScatter)
    }

    /// Whether the data comes from one rank or goes to one.
    pub fn is_rooted(&self) -> bool {
        matches!(self.kind, Kind::Broadcast | Kind::Scatter | Kind::Gather | Kind::Reduce | Kind::MapReduce)
    }

    /// Whether it may run in several phases.
    pub fn is_phased(&self) -> bool {
        matches!(self.skew, Skew::TwoPhase | Skew::Quorum)
    }

    /// Blocks of `count` elements that `rank` gives and gets, in a group of `size`.
    pub fn blocks(&self, rank: u32, size: u32) -> (u32, u32) {
        let (gives, gets) = Blocks { count: 1, ..self.layout(None, 1) }.lengths(rank, size);
        (gives as u32, gets as u32)
    }

    /// Its blocks, counted in `unit`s of an element.
    pub fn layout<'a>(&self, counts: Option<&'a Counts>, unit: usize) -> Blocks<'a> {
        Blocks { kind: self.kind, root: self.root, count: self.count as usize, counts, unit }
    }

    /// With whatever its kind and skew mode ignore set to the default, so that members need not agree on it.
    pub fn normalised(self) -> Self {
        let mut plain = Self { algorithm: self.algorithm, skew: self.skew, ..Self::new(self.kind, 0) };
        if self.kind != Kind::Barrier {
            (plain.data_type, plain.count, plain.tiles) = (self.data_type, self.count, self.tiles);
            (plain.transfer, plain.counts) = (self.transfer, self.counts);
        }
        if self.reduces() {
            (plain.op, plain.filter) = (self.op, self.filter);
        }
        if self.skew == Skew::Solo {
            plain.activate = self.activate;
        }
        if self.is_rooted() || plain.activate == Activate::Root {
            plain.root = self.root;
        }
        if self.is_phased() {
            (plain.quorum, plain.grace, plain.trigger) = (self.quorum, Span::from_ns(self.grace.as_ns()), self.trigger);
        }
        plain
    }

    /// Sets the fields that every packet of the collective carries.
    pub fn stamp(&self, head: &mut Head) {
        head.data_type = (self.kind != Kind::Barrier).then_some(self.data_type);
        head.op = self.reduces().then_some(self.op);
        head.filter = self.filter.map(|(filter, _)| filter);
    }

    /// The rest of the parameters, as a first segment or a control message carries them.
    pub fn descriptor(&self) -> Descriptor {
        let mut descriptor = Descriptor::default();
        descriptor.subject = self.kind;
        descriptor.root = self.root;
        descriptor.count = self.count;
        descriptor.counts = self.counts;
        descriptor.quorum = self.quorum;
        descriptor.algorithm = self.algorithm;
        descriptor.skew = self.skew;
        descriptor.transfer = self.transfer;
        descriptor.tiles = self.tiles;
        descriptor.trigger = self.trigger;
        descriptor.activate = self.activate;
        descriptor.grace_ns = self.grace.as_ns();
        descriptor.reference = self.filter.map(|(_, reference)| reference);
        descriptor
    }

    /// The parameters in a packet that has a descriptor.
    pub fn of(packet: &Collective<'_>) -> Option<Self> {
        let (head, descriptor) = (&packet.head, packet.descriptor()?);
        Some(Self {
            kind: descriptor.subject,
            data_type: head.data_type.unwrap_or(DataType::F32),
            op: head.op.unwrap_or(Op::Sum),
            filter: head.filter.zip(descriptor.reference),
            root: descriptor.root,
            count: descriptor.count,
            counts: descriptor.counts,
            algorithm: descriptor.algorithm,
            tiles: descriptor.tiles,
            transfer: descriptor.transfer,
            skew: descriptor.skew,
            quorum: descriptor.quorum,
            grace: Span::from_ns(descriptor.grace_ns),
            trigger: descriptor.trigger,
            activate: descriptor.activate,
        })
    }

    /// The first way in which `other`, which `rank` holds, differs from these, which `node` holds (P15).
    pub fn disagreement(&self, other: &Self, rank: u32, node: GlobalId) -> Option<Cause> {
        if self == other {
            return None;
        }
        let mut pairs = self.values().into_iter().zip(other.values());
        let ((field, first), (_, second)) = pairs.find(|(ours, theirs)| ours != theirs)?;
        // Two digests would tell a reader nothing.
        let is_shown = field != Field::Count || self.counts | other.counts == 0;
        let (first, second) = if is_shown { (first, second) } else { (0, 0) };
        Some(Cause { code: CauseCode::Mismatch, field, rank, node, first, second })
    }

    /// The parameters in 32 bits, for messages that have no room for a descriptor. Equal parameters have equal signatures.
    pub fn signature(&self) -> u32 {
        let mut parts = [0; SIGNATURE.len()];
        for (field, value) in self.values() {
            let index = SIGNATURE.iter().position(|&(named, _)| named == field).unwrap_or(SIGNATURE.len() - 1);
            parts[index] = mix(parts[index], value);
        }
        // A prime modulus keeps small values exact and tells apart those that differ by a power of two.
        SIGNATURE
            .iter()
            .zip(parts)
            .fold(0, |all, (&(_, modulus), part)| all * modulus + (part % u64::from(modulus)) as u32)
    }

    /// The field in which two different signatures differ.
    pub fn differing_field(mut ours: u32, mut theirs: u32) -> Field {
        let mut found = Field::None;
        for &(field, modulus) in SIGNATURE.iter().rev() {
            if ours % modulus != theirs % modulus {
                found = field;
            }
            (ours, theirs) = (ours / modulus, theirs / modulus);
        }
        found
    }

    /// Every field as a number, in the order in which disagreements are reported.
    fn values(&self) -> [(Field, u64); 14] {
        let (filter, reference) = self.filter.map_or((0, [0; 32]), |(filter, value)| (filter.code(), value));
        let reference = reference.iter().rev().fold(0, |all, &byte| mix(all, byte.into()));
        [
            (Field::Kind, self.kind.code().into()),
            (Field::Type, self.data_type.code().into()),
            (Field::Op, self.op.code().into()),
            (Field::Root, self.root.into()),
            // Without counts this is the count alone, as nodes that know of none have it.
            (Field::Count, u64::from(self.counts) << 32 | u64::from(self.count)),
            (Field::Algorithm, self.algorithm.code().into()),
            (Field::Transfer, self.transfer.code().into()),
            (Field::Skew, self.skew.code().into()),
            (Field::Filter, filter.into()),
            (Field::Filter, reference),
            (Field::None, self.tiles.into()),
            (Field::None, self.quorum.into()),
            (Field::None, self.grace.as_ns()),
            (Field::None, u64::from(self.trigger.code()) << 1 | u64::from(self.activate.code())),
        ]
    }
}

/// The digits of a signature, most significant first. Their product fits 32 bits. They never change, so that nodes of
/// every release agree: new codes wrap around, and new fields are folded into a digit that they leave alone when unused.
const SIGNATURE: [(Field, u32); 6] =
    [(Field::Kind, 11), (Field::Type, 19), (Field::Op, 17), (Field::Root, 127), (Field::Count, 251), (Field::None, 37)];

fn mix(all: u64, value: u64) -> u64 {
    all.wrapping_mul(257).wrapping_add(value)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::AbortReason;

    #[test]
    fn a_disagreement_is_named_from_params_and_from_signatures() {
        let ours = CollectiveParams::new(Kind::Reduce, 256);
        let cases = [
            (
                CollectiveParams { kind: Kind::AllReduce, ..ours },
                Field::Kind,
                "rank 3 has all-reduce, and rank 1 has reduce",
            ),
            (CollectiveParams { data_type: DataType::I32, ..ours }, Field::Type, "rank 3 has i32, and rank 1 has f32"),
            (CollectiveParams { op: Op::Max, ..ours }, Field::Op, "rank 3 has max, and rank 1 has sum"),
            (CollectiveParams { root: 4, ..ours }, Field::Root, "rank 3 has 4, and rank 1 has 0"),
            (CollectiveParams { count: 512, ..ours }, Field::Count, "rank 3 has 512, and rank 1 has 256"),
        ];
        let diagnosis = crate::Diagnosis { node_rank: Some(1), ..Default::default() };
        for (theirs, field, how) in cases {
            let cause = ours.disagreement(&theirs, 3, GlobalId(1)).unwrap();
            let words = AbortReason { all: false, cause, missing: RankSet::new() }.describe(&diagnosis);
            assert_eq!(words, format!("members disagree on the {field}: {how}"));
            assert_eq!(CollectiveParams::differing_field(ours.signature(), theirs.signature()), field);
        }
    }

    #[test]
    fn members_need_not_agree_on_what_the_kind_ignores() {
        let ours = CollectiveParams::new(Kind::AllGather, 5);
        let theirs = CollectiveParams { op: Op::Max, root: 2, quorum: 3, ..ours };
        assert_eq!(ours.normalised(), theirs.normalised());
    }
}
