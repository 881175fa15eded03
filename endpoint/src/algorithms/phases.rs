//! The phases of a skewed reduction, after each of which all of its members hold the whole result so far.
//!
//! The first is an ordinary all-reduce among the ready. A later one can be much quicker than that: the others' sum
//! is already in place, so a late rank's vector need cross its link only once. It goes out in tiles, each to a rank
//! that adds the earlier result and passes the sum on to everyone.

use genz_fabric::group::{Phase, RankSet};
use genz_wire::collective::Algorithm;

use super::builder::{Builder, Data, Hop, Links, Tag};
use super::lineup::Lineup;
use super::packing::{Packing, Source};
use super::ring::{chain_from, chain_to};
use super::trees::binomial_links;
use super::{Call, output};
use crate::schedule::Area;

/// The flow that hands a finished vector on. It is above those of any all-reduce before it.
const HAND_ON: usize = 1 << 29;

pub(super) fn run(call: Call, phase: &Phase, builder: &mut Builder) {
    let Phase { members, contributors, .. } = phase;
    if !members.contains(call.me) {
        return;
    }
    let holders = phase.holders.without(&phase.holders.without(members));
    let partial = Data::given(Area::Partial).part(0..call.bytes());
    if contributors.is_empty() {
        return hand_on(&call, builder, &holders, members, partial);
    }
    let adders = holders.without(contributors);
    if call.algorithm == Algorithm::Ring && 2 * adders.len() > members.len() {
        return along_chains(&call, builder, phase, &adders);
    }
    if call.algorithm == Algorithm::MultiTree && !adders.is_empty() {
        let source = Source::Several { senders: contributors.clone(), tops: adders };
        let packing = Packing::of(call.plan, Some(members), source);
        if packing.beats_all_reduce() {
            return pipeline(&call, builder, contributors, &packing.links(call.me), packing.depth + 1);
        }
    }
    all_reduce(call, builder, phase, holders.first());
}

/// The ordinary algorithm, among the contributors and one holder that brings the earlier result as its input.
fn all_reduce(mut call: Call, builder: &mut Builder, phase: &Phase, holder: Option<u32>) {
    let (whole, givers) = (0..call.bytes(), phase.contributors.union(&holder.into_iter().collect()));
    if holder == Some(call.me) {
        let own = call.input.part(whole.clone());
        call.input = Data::given(Area::Partial).part(whole.clone());
        if phase.contributors.contains(call.me) {
            let room = builder.scratch(whole.len());
            let copy = builder.copy(call.input, room);
            call.input = builder.combine(copy, own);
        }
    }
    if call.algorithm == Algorithm::Ring {
        return wider_ring(&call, builder, &givers, &phase.members);
    }
    if givers.contains(call.me) {
        // The whole group is spelled one way, so that its trees are built once.
        Call { members: (givers.len() < call.plan.size()).then_some(&givers), ..call }.run(builder);
    }
    if givers != phase.members {
        let result = builder.join_all(output(whole));
        hand_on(&call, builder, &givers, &phase.members, result);
    }
}

/// A ring of `givers` does the reduce-scatter, and a ring of all the `members` the all-gather.
fn wider_ring(call: &Call, builder: &mut Builder, givers: &RankSet, members: &RankSet) {
    let (inner, outer) = (Lineup::ring(call.plan, Some(givers)), Lineup::ring(call.plan, Some(members)));
    for (id, share) in call.shares(&inner.ranks) {
        let (owner, place, mut data) = (inner.ranks[id], output(share.clone()), call.input.part(share));
        if givers.contains(call.me) {
            data = builder.up(id, &chain_to(&inner, owner, call.me), data, Some(place));
        }
        builder.down(id, &chain_from(&outer, owner, call.me), data, place);
    }
}

/// Each tile passes along a chain of all the `adders`, whose last sends it to every other member.
///
/// One late rank makes a single chain, which is the ring cut open at its place. Several would overload that chain's
/// ends, so the ends move on with each tile: with m adders among n members, no link carries more than (n − 1)/m of
/// the vector.
fn along_chains(call: &Call, builder: &mut Builder, phase: &Phase, adders: &RankSet) {
    let others = phase.members.without(adders);
    let chain = call.plan.shared.get((phase.members.clone(), adders.clone()), || {
        let ring = Lineup::ring(call.plan, Some(&phase.members));
        let cut_at = others.first().unwrap_or(ring.ranks[0]);
        let ranks = (0..ring.len()).map(|places| ring.after(cut_at, places));
        Lineup::new(ranks.filter(|&rank| adders.contains(rank)).collect())
    });
    let count = if others.len() == 1 { 1 } else { chain.len().min(call.tiles(chain.len(), chain.len()).count()) };
    let tree = |turn: usize| {
        // Moving against the flow keeps a new tile from starting where the one before it has just arrived.
        let top = chain.after(chain.ranks[0], chain.len() - turn);
        let last = chain.after(top, chain.len() - 1);
        if !adders.contains(call.me) {
            return (top, Links::new(Some(last), None));
        }
        let mut links = chain_from(&chain, top, call.me);
        if call.me == last {
            links.children.extend(others.iter().map(Hop::from));
        }
        (top, links)
    };
    let trees: Vec<_> = (0..count).map(tree).collect();
    pipeline(call, builder, &phase.contributors, &trees, chain.len().div_ceil(count));
    if phase.contributors.contains(call.me) {
        builder.send_one_at_a_time();
    }
}

/// Deals the tiles out to `trees`. All `senders` send a tile to its tree's top, which adds the earlier result.
fn pipeline(call: &Call, builder: &mut Builder, senders: &RankSet, trees: &[(u32, Links)], depth: usize) {
    let gather = Links::new(None, senders.iter());
    for (id, tile) in call.tiles(depth, trees.len()).enumerate() {
        let (top, links) = &trees[id % trees.len()];
        let (place, mut data) = (output(tile.clone()), call.input.part(tile.clone()));
        if call.me == *top {
            data = builder.up(id, &gather, Data::given(Area::Partial).part(tile), Some(place));
        } else if senders.contains(call.me) {
            builder.send(*top, Tag::up(id), data);
        }
        builder.down(id, links, data, place);
    }
}

/// Gives every member the vector that `havers` have in `source`.
///
/// The others are shared out among the havers, so that usually each has a sender to itself and depends on no other
/// rank that is behind. A haver with several to serve is the top of a binomial tree.
fn hand_on(call: &Call, builder: &mut Builder, havers: &RankSet, members: &RankSet, source: Data) {
    if havers.is_empty() {
        return;
    }
    let order = call.plan.shared.get(("hand on", havers.clone(), members.clone()), || {
        Lineup::new(havers.iter().chain(members.without(havers).iter()).collect())
    });
    let (teams, position) = (havers.len() as usize, order.position(call.me));
    let team = position % teams;
    let size = (order.len() - team).div_ceil(teams);
    let links = binomial_links(position / teams, size, |place| order.ranks[team + place * teams]);
    builder.down(HAND_ON, &links, source, output(0..call.bytes()));
}
