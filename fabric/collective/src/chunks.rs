//! How a set of ranks travels down the tree: cut into chunks of one packet each, and put together at every vertex.

use std::collections::BTreeMap;

use genz_wire::collective::{Cause, CauseCode, Kind};

use crate::control::{ControlMessage, MessageKey};
use crate::ranks::CHUNK_RANKS;
use crate::{GroupPlan, RankSet};

/// Sets of ranks that are still coming in, chunk by chunk.
#[derive(Debug, Default)]
pub struct Assembler(BTreeMap<MessageKey, BTreeMap<u32, RankSet>>);

impl Assembler {
    /// Takes one packet of a fan-out, and gives the whole set after the last.
    pub fn add(&mut self, plan: &GroupPlan, message: &ControlMessage) -> Option<RankSet> {
        let (whole, (chunk, packets)) = (MessageKey { chunk: 0, ..message.key() }, place(plan, message));
        // Only a faulty parent sends a chunk beyond the set.
        if chunk >= count(plan, message.cause) {
            return None;
        }
        let chunks = self.0.entry(whole).or_default();
        chunks.insert(chunk, message.bitmap.clone());
        if chunks.len() < packets as usize {
            return None;
        }
        let (chunks, size, is_brief) = (self.0.remove(&whole)?, plan.size(), is_brief(plan, message));
        let assemble = || {
            let all = if is_brief { RankSet::all(size) } else { RankSet::new() };
            let chunk = |index| chunks.get(&index).map_or(all.chunk(index), |chunk| chunk.chunk(0));
            let mut ranks = RankSet::new();
            (0..size.div_ceil(CHUNK_RANKS)).for_each(|index| _ = ranks.merge_chunk(index, chunk(index)));
            ranks
        };
        Some(plan.shared_set(|| (is_brief, chunks.clone()), assemble))
    }
}

/// The packets of a fan-out of `message` that carry `ranks`.
pub fn cut(plan: &GroupPlan, message: &ControlMessage, ranks: &RankSet) -> Vec<ControlMessage> {
    let (is_brief, all) = (is_brief(plan, message), RankSet::all(plan.size()));
    let is_needed = |&chunk: &u32| !is_brief || chunk == 0 || ranks.chunk(chunk) != all.chunk(chunk);
    let chunks = Vec::from_iter((0..count(plan, message.cause)).filter(is_needed));
    let packet = |&chunk: &u32| {
        let bitmap = RankSet::from_bitmap(ranks.chunk(chunk));
        let chunk = if is_brief { (chunks.len() as u32) << 16 | chunk } else { chunk };
        ControlMessage { chunk, bitmap, ..message.clone() }
    };
    chunks.iter().map(packet).collect()
}

/// The chunks in the set of a fan-out. An abort or a mismatch blames no set of ranks, and has one.
pub fn count(plan: &GroupPlan, cause: Option<Cause>) -> u32 {
    match cause.map(|cause| cause.code) {
        Some(CauseCode::Requested | CauseCode::Mismatch) => 1,
        _ => plan.size().div_ceil(CHUNK_RANKS),
    }
}

/// Whether every rank that a message names is in the group.
pub fn is_in_range(plan: &GroupPlan, message: &ControlMessage) -> bool {
    let rank = |bit: u32| u64::from(place(plan, message).0) * u64::from(CHUNK_RANKS) + u64::from(bit);
    let ranks = message.bitmap.last().map(rank).into_iter().chain(message.origin.map(u64::from));
    ranks.max().is_none_or(|rank| rank < plan.size().into())
}

/// Whether a fan-out leaves out the chunks that have every rank (P18).
fn is_brief(plan: &GroupPlan, message: &ControlMessage) -> bool {
    message.kind == Kind::Activate && plan.size() > 2 * CHUNK_RANKS
}

/// Which chunk a packet of a fan-out has, and how many packets there are.
fn place(plan: &GroupPlan, message: &ControlMessage) -> (u32, u32) {
    match is_brief(plan, message) {
        true => (message.chunk & 0xffff, message.chunk >> 16),
        false => (message.chunk, count(plan, message.cause)),
    }
}
