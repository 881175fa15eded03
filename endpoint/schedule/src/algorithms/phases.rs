//! The phases of a skewed reduction, after each of which all of its members hold the whole result so far.
//!
//! The first is an ordinary all-reduce among the ready. A later one can be much quicker than that: the others' sum
//! is already in place, so a late rank's vector need cross its link only once. It goes out in tiles, each to a rank
//! that adds the earlier result and passes the sum on to everyone.

use genz_collective::{Phase, RankSet};
use genz_wire::collective::Algorithm;

use super::builder::{Builder, Data, Hop, Links, Tag};
use super::call::{Call, output};
use super::catalogue;
use super::packing::{Packing, Source};
use super::ring::chain_from;
use super::ring_order::RingOrder;
use super::trees::binomial_links;
use crate::Area;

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
    // With fewer than about two thirds of the members to share the work, the ordinary ring is quicker.
    if call.algorithm == Algorithm::Ring && 3 * (adders.len() + 1) > 2 * members.len() && !adders.is_empty() {
        return along_chains(&call, builder, phase, &adders);
    }
    if call.algorithm == Algorithm::MultiTree && !adders.is_empty() {
        let source = Source::Several { senders: contributors.clone(), tree_roots: adders };
        let packing = Packing::of(call.topology, call.plan, Some(members), source);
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
    // The whole group is spelled one way, so that its trees are built once.
    let among = |ranks| Some(ranks).filter(|ranks: &&RankSet| ranks.len() < call.plan.size());
    if matches!(call.algorithm, Algorithm::Ring | Algorithm::MultiTree) {
        // Where bandwidth is the point, the other members lend their links.
        return catalogue::run(&Call { members: among(&phase.members), givers: Some(&givers), ..call }, builder);
    }
    if givers.contains(call.me) {
        catalogue::run(&Call { members: among(&givers), ..call }, builder);
    }
    if givers != phase.members {
        let result = builder.join_all(output(whole));
        hand_on(&call, builder, &givers, &phase.members, result);
    }
}

/// Each tile passes along a chain of all the `adders`, one of which also sends it to the other members.
///
/// One late rank makes a single chain, which is the ring cut open at its place. Several would overload that chain's
/// start, so the start moves on with each tile: with m adders among n members, no link carries more than (n − 1)/m of
/// the vector.
fn along_chains(call: &Call, builder: &mut Builder, phase: &Phase, adders: &RankSet) {
    let others = phase.members.without(adders);
    let chain = call.plan.shared.get((phase.members.clone(), adders.clone()), || {
        let ring = RingOrder::ring(call.topology, call.plan, Some(&phase.members));
        let cut_at = others.first().unwrap_or(ring.ranks[0]);
        let ranks = (0..ring.len()).map(|places| ring.after(cut_at, places));
        RingOrder::new(ranks.filter(|&rank| adders.contains(rank)).collect())
    });
    let (count, depth) = if others.len() == 1 { (1, chain.len()) } else { (chain.len(), others.len() as usize) };
    let tree = |&tree_root: &u32| {
        let feeder = if count == 1 { chain.after(tree_root, chain.len() - 1) } else { tree_root };
        if !adders.contains(call.me) {
            return (tree_root, Links::new(Some(feeder), None));
        }
        let mut links = chain_from(&chain, tree_root, call.me);
        if call.me == feeder {
            links.children.extend(others.iter().map(Hop::from));
        }
        (tree_root, links)
    };
    let trees: Vec<_> = chain.ranks.iter().take(call.tiles(depth, count).count().min(count)).map(tree).collect();
    pipeline(call, builder, &phase.contributors, &trees, depth);
}

/// Deals the tiles out to `trees`. All `senders` send a tile to its tree's root, which adds the earlier result.
fn pipeline(call: &Call, builder: &mut Builder, senders: &RankSet, trees: &[(u32, Links)], depth: usize) {
    let gather = Links::new(None, senders.iter());
    let tiles: Vec<_> = call.tiles(depth, trees.len()).collect();
    // Several senders share links with the results. Running far ahead, they would fill the queues in front of those.
    let lead = if gather.children.len() > 1 { (tiles.len() / 4).max(64) } else { tiles.len() };
    let mut results = Vec::new();
    for (id, tile) in tiles.into_iter().enumerate() {
        let (tree_root, links) = &trees[id % trees.len()];
        let (place, mut data) = (output(tile.clone()), call.input.part(tile.clone()));
        if call.me == *tree_root {
            data = builder.up(id, &gather, Data::given(Area::Partial).part(tile), Some(place));
        } else if senders.contains(call.me) {
            let after = id.checked_sub(lead).and_then(|earlier| results[earlier]);
            builder.send(*tree_root, Tag::up(id), Data { after, ..data });
        }
        results.push(builder.down(id, links, data, place).after);
    }
}

/// Gives every member the vector that `havers` have in `source`.
///
/// The others are shared out among the havers, so that usually each has a sender to itself and depends on no other
/// rank that is behind. A haver with several to serve is the root of a binomial tree.
fn hand_on(call: &Call, builder: &mut Builder, havers: &RankSet, members: &RankSet, source: Data) {
    if havers.is_empty() {
        return;
    }
    let order = call.plan.shared.get(("hand on", havers.clone(), members.clone()), || {
        RingOrder::new(havers.iter().chain(members.without(havers).iter()).collect())
    });
    let (teams, position) = (havers.len() as usize, order.position(call.me));
    let team = position % teams;
    let size = (order.len() - team).div_ceil(teams);
    let links = binomial_links(position / teams, size, |place| order.ranks[team + place * teams]);
    builder.down(HAND_ON, &links, source, output(0..call.bytes()));
}
