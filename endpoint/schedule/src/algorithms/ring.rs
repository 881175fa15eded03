//! Rings and chains. All run one way round the ring order, so each rank sends to one other.

use std::ops::Range;
use std::sync::Arc;

use super::builder::{Builder, Data, JOIN, Links, Tag};
use super::call::{Call, Pattern, nth_part, output};
use super::ring_order::RingOrder;
use crate::{Action, Step};

/// The turns in a leg. Only one leg's steps are in memory at a time, and each boundary costs about one latency.
const LEG_TURNS: usize = 64;
/// The least that is worth a message of its own, where sending costs nothing.
const LEAST_TILE_BYTES: usize = 4 << 10;

pub(super) fn run(call: &Call, builder: &mut Builder) {
    let (ring, rings) = (call.ring(), RingOrder::rings(call.topology, call.plan, call.members));
    let links = |ring: &RingOrder, tree_root| (chain_to(call, ring, tree_root), chain_from(ring, tree_root, call.me));
    let is_whole = call.pattern != Pattern::AllReduce || call.count >= ring.len().min(LEG_TURNS);
    match call.pattern {
        Pattern::Broadcast | Pattern::Reduce => {
            let chains = Vec::from_iter(rings.iter().map(|(ring, nic)| (links(ring, call.root), *nic)));
            for (id, tile) in call.tiles(ring.len().saturating_sub(2), chains.len()).enumerate() {
                let ((up, down), nic) = &chains[id % chains.len()];
                builder.nic = *nic;
                call.flow(builder, id, tile, up, down);
            }
        }
        Pattern::Scatter | Pattern::Gather => pass_blocks(call, builder, &ring),
        _ if ring.len() > 1 && is_whole && call.givers.is_none_or(|givers| givers.len() as usize == ring.len()) => {
            circulate(call, builder, &rings);
        }
        // Few pieces, or few givers, leave most turns empty.
        _ => {
            for (owner, share) in call.shares(&ring.ranks) {
                let (up, down) = links(&ring, ring.ranks[owner]);
                call.flow(builder, owner, share, &up, &down);
            }
        }
    }
}

/// In each turn a rank passes on the share that it got in the last: n − 1 turns to sum the shares, and as many to
/// spread them. A share goes as two tiles, or one for each ring, so that one moves while the other is on its way.
fn circulate(call: &Call, builder: &mut Builder, rings: &[(Arc<RingOrder>, u8)]) {
    let size = rings[0].0.len();
    let share_bytes = if call.pattern == Pattern::AllReduce { call.bytes() / size } else { call.bytes() };
    let worthwhile = (share_bytes / LEAST_TILE_BYTES.max(4 * call.plan.messages.cost_bytes as usize)).max(1);
    let tiles = if call.tiles > 0 { call.tiles.min(LEG_TURNS) } else { worthwhile.min(rings.len().max(2)) };
    let all = match call.pattern {
        Pattern::ReduceScatter => 0..size - 1,
        Pattern::AllGather => size - 1..2 * size - 2,
        _ => 0..2 * size - 2,
    };
    // A reduce-scatter carries its share from leg to leg in its output, which must be long enough for any.
    let may_stop = call.pattern != Pattern::ReduceScatter || call.counts.is_none();
    let (leg, legs) = call.leg.filter(|_| may_stop).map_or((0, 1), |leg| (leg as usize, all.len().div_ceil(LEG_TURNS)));
    let turns = nth_part(all.clone(), 1, leg, legs);
    if turns.end < all.end {
        builder.go_on();
    }
    for tile in 0..tiles {
        let (ring, nic) = &rings[tile % rings.len()];
        let (previous, next, position) =
            (ring.after(call.me, size - 1), ring.after(call.me, 1), ring.position(call.me));
        // What this rank sends in a turn: its bytes in the whole vector, those in its share, and its number.
        let piece = |turn: usize| {
            let owner = (position + 2 * size - 1 - turn) % size;
            let share = match call.pattern {
                Pattern::AllReduce => nth_part(0..call.bytes(), call.element_size, owner, size),
                _ => call.block(ring.ranks[owner]),
            };
            let [whole, within] =
                [share.clone(), 0..share.len()].map(|bytes| nth_part(bytes, call.element_size, tile, tiles));
            (whole, within, owner * tiles + tile)
        };
        let tag = |turn: usize, id| if turn < size - 1 { Tag::up(id) } else { Tag::down(id) };
        let (first, within, _) = piece(turns.start);
        let mut data = match call.pattern {
            _ if turns.start == 0 => call.input.part(first),
            Pattern::AllGather if turns.start == all.start => builder.copy(call.input.part(within), output(first)),
            Pattern::ReduceScatter => Data { region: output(within), after: None },
            _ => Data { region: output(first), after: None },
        };
        let mut first_send = None;
        builder.nic = *nic;
        for turn in turns.clone() {
            // An empty block still goes round, so that members who disagree find out.
            let is_sent = |bytes: &Range<usize>| !bytes.is_empty() || call.pattern != Pattern::AllReduce && tile == 0;
            let ((sent, _, sent_id), (got, within, id)) = (piece(turn), piece(turn + 1));
            if is_sent(&sent) {
                builder.send(next, tag(turn, sent_id), data);
                first_send = first_send.or(builder.latest());
            }
            if !is_sent(&got) {
                continue;
            }
            let is_kept = turn + 1 == turns.end;
            let into = match call.pattern {
                Pattern::ReduceScatter if is_kept => output(within),
                Pattern::ReduceScatter => builder.scratch(got.len()),
                _ => output(got.clone()),
            };
            data = builder.receive(previous, tag(turn, id), into);
            if call.pattern == Pattern::ReduceScatter && is_kept && turns.start > 0 {
                builder.hold(data.after, first_send);
            }
            if turn < size - 1 {
                data = builder.combine(data, call.input.part(got));
            }
        }
    }
}

/// The root multicasts each tile once, and every rank also hands it reliably to the next as soon as it has it.
///
/// Without loss all the hand-overs run at once, so the time does not grow with the group. With loss, a rank waits
/// only for the nearest one before it that was luckier.
pub(super) fn multicast_chain(call: &Call, builder: &mut Builder) {
    let ring = call.ring();
    let chain = chain_from(&ring, call.root, call.me);
    // Tiles are cut as for a short chain, since a tile is what one lost packet costs.
    for (id, tile) in call.tiles(ring.len().min(8), 1).enumerate() {
        let (tag, into, own) = (Tag::down(id), output(tile.clone()), call.input.part(tile));
        let data = if let Some(previous) = chain.parent {
            let listen = Action::RecvMulticast { from: call.root, tag: tag.into(), into };
            let lucky = builder.push(Step { optional: true, ..Step::new(listen) });
            let any = builder.receive(previous, tag, into).after.into_iter().chain([lucky]).collect();
            Data { region: into, after: Some(builder.push(Step { any, ..Step::new(JOIN) })) }
        } else {
            if ring.len() > 2 {
                builder.push(Step::new(Action::Multicast { tag: tag.into(), from: own.region }));
            }
            builder.copy(own, into)
        };
        for &next in &chain.children {
            builder.send(next, tag, data);
        }
    }
}

/// The place of `me` in the chain that starts at `first`.
pub(super) fn chain_from(ring: &RingOrder, first: u32, me: u32) -> Links {
    let (previous, next) = (ring.after(me, ring.len() - 1), ring.after(me, 1));
    Links::new((me != first).then_some(previous), (next != first).then_some(next))
}

/// This rank's place in the chain that ends at `last`, as a tree with `last` at the root. The chain passes over ranks
/// that have nothing to give.
fn chain_to(call: &Call, ring: &RingOrder, last: u32) -> Links {
    let (me, ahead) = (call.me, ring.distance(call.me, last));
    if me != last && !call.gives(me) {
        return Links { only_relays: true, ..Links::default() };
    }
    let next = (1..=ahead).map(|places| ring.after(me, places)).find(|&rank| rank == last || call.gives(rank));
    let previous = (ahead + 1..ring.len()).rev().map(|places| ring.after(me, places)).find(|&rank| call.gives(rank));
    Links { only_relays: !call.gives(me), ..Links::new(next, previous) }
}

/// Each block travels between the root and its owner. The one with furthest to go leaves first.
fn pass_blocks(call: &Call, builder: &mut Builder, ring: &RingOrder) {
    let (previous, next) = (ring.after(call.me, ring.len() - 1), ring.after(call.me, 1));
    for owner in (0..ring.len()).rev().map(|places| ring.after(call.root, places)) {
        let (first, last) = if call.pattern == Pattern::Scatter { (call.root, owner) } else { (owner, call.root) };
        if ring.distance(first, call.me) <= ring.distance(first, last) {
            let path = Links::new((call.me != first).then_some(previous), (call.me != last).then_some(next));
            call.relay(builder, owner, &path);
        }
    }
}
