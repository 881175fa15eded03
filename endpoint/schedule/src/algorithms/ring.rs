//! Rings and chains. All run one way round the ring order, so each rank sends to one other.

use super::builder::{Builder, Data, JOIN, Links, Tag};
use super::ring_order::RingOrder;
use super::{Call, Pattern, output};
use crate::{Action, Step};

pub(super) fn run(call: &Call, builder: &mut Builder) {
    let ring = call.ring();
    let links = |tree_root| (chain_to(call, &ring, tree_root), chain_from(&ring, tree_root, call.me));
    match call.pattern {
        Pattern::Broadcast | Pattern::Reduce => {
            let (up, down) = links(call.root);
            for (id, tile) in call.tiles(ring.len().saturating_sub(2), 1).enumerate() {
                call.flow(builder, id, tile, &up, &down);
            }
        }
        Pattern::Scatter | Pattern::Gather => pass_blocks(call, builder, &ring),
        _ => {
            for (owner, share) in call.shares(&ring.ranks) {
                let (up, down) = links(ring.ranks[owner]);
                call.flow(builder, owner, share, &up, &down);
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
