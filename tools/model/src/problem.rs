//! What a collective is asked to compute, and the sizes that follow from that.

use std::sync::Arc;

use genz_reduce::format_value;
use genz_wire::collective::{DataType, Filter, Kind, Op};

/// What a collective is asked to compute.
#[derive(Clone, Debug)]
pub struct Problem {
    /// The collective.
    pub kind: Kind,
    /// The type of the input.
    pub data_type: DataType,
    /// Ignored unless the collective is a reduction.
    pub op: Op,
    /// Ignored unless it is a map-reduce.
    pub filter: Option<(Filter, [u8; 32])>,
    /// Ignored unless it has one.
    pub root: u32,
    /// Elements in one member's block.
    pub count: usize,
    /// In its place: elements for each rank or, in an all-to-all, row by row from each rank to each.
    pub counts: Option<Arc<[u32]>>,
}

impl Problem {
    /// Bytes that `rank` gives, in a group of `members`.
    pub fn input_len(&self, members: usize, rank: u32) -> usize {
        let elements = match self.kind {
            Kind::Barrier => 0,
            Kind::Broadcast | Kind::Scatter if rank != self.root => 0,
            Kind::Scatter | Kind::ReduceScatter | Kind::AllToAll => self.before(members, rank as usize, members),
            _ => self.block(members, rank as usize, 0),
        };
        elements * self.data_type.size()
    }

    /// Bytes that `rank` gets, in a group of `members`.
    pub fn output_len(&self, members: usize, rank: u32) -> usize {
        let elements = match self.kind {
            Kind::Barrier => 0,
            Kind::Gather | Kind::Reduce | Kind::MapReduce if rank != self.root => 0,
            Kind::Gather | Kind::AllGather | Kind::AllToAll if self.counts.is_none() => members * self.count,
            Kind::Gather | Kind::AllGather | Kind::AllToAll => {
                (0..members).map(|from| self.block(members, from, rank as usize)).sum()
            }
            _ => self.block(members, 0, rank as usize),
        };
        elements * self.output_size()
    }

    /// Elements that move from one rank to another.
    pub(crate) fn block(&self, members: usize, from: usize, to: usize) -> usize {
        let index = match self.kind {
            Kind::AllToAll => from * members + to,
            Kind::Gather | Kind::AllGather => from,
            _ => to,
        };
        self.counts.as_ref().map_or(self.count, |counts| counts[index] as usize)
    }

    /// Elements of one rank's input that are for the ranks before `to`.
    pub(crate) fn before(&self, members: usize, from: usize, to: usize) -> usize {
        if self.counts.is_none() {
            to * self.count
        } else {
            (0..to).map(|other| self.block(members, from, other)).sum()
        }
    }

    /// Bytes in an element of the result.
    pub fn output_size(&self) -> usize {
        match self.op {
            Op::Count if self.reduces() => 8,
            Op::MinLoc | Op::MaxLoc if self.reduces() => self.data_type.size() + 4,
            _ => self.data_type.size(),
        }
    }

    pub(crate) fn reduces(&self) -> bool {
        matches!(self.kind, Kind::Reduce | Kind::AllReduce | Kind::MapReduce | Kind::AllMapReduce | Kind::ReduceScatter)
    }

    /// One element of a result, as text.
    pub fn format(&self, element: &[u8]) -> String {
        let value = format_value(self.data_type, element);
        match self.op {
            Op::Count if self.reduces() => format_value(DataType::U64, element),
            Op::MinLoc | Op::MaxLoc if self.reduces() => {
                let rank = element.get(self.data_type.size()..).unwrap_or_default();
                format!("{value} at rank {}", format_value(DataType::U32, rank))
            }
            _ => value,
        }
    }
}
