//! `direct`: each rank owns a share, receives it from all, and sends its result to all.
//!
//! In turn `t` every rank sends to the one `t` places on, so that no receiver has more than its share of senders at once.

use super::builder::{Builder, Hop, Links, Tag};
use super::call::{Call, Pattern, nth_part, output};
use super::ring_order::RingOrder;

/// How far a rank's sends may run ahead of its receives: more than is in flight on a long, fast link.
const LEAD_BYTES: usize = 256 << 10;

/// Messages of this many bytes go several at a time.
const LONG_BYTES: usize = 16 << 10;
const LONG_AT_ONCE: usize = 16;

/// The most that a broadcast is cut into, unless it has more ranks.
const BROADCAST_TILES: usize = 128;

pub(super) fn run(call: &Call, builder: &mut Builder) {
    let ring = call.ring();
    let (size, mut message_bytes) = (ring.len() as u32, call.bytes());
    match call.pattern {
        Pattern::AllToAll => all_to_all(call, builder, &ring),
        Pattern::Scatter | Pattern::Gather => pass_blocks(call, builder, &ring),
        _ => {
            for (owner, share) in call.shares(&ring.ranks) {
                let tree = match call.pattern {
                    Pattern::Broadcast | Pattern::Reduce => star_behind(&ring, call.root, ring.ranks[owner], call.me),
                    _ => star(&ring, ring.ranks[owner], call.me).after(size),
                };
                // A broadcast's root gives its shares out a tile at a time, so that all their owners can get to work.
                let most = if call.pattern == Pattern::Broadcast { (BROADCAST_TILES / ring.len()).max(1) } else { 1 };
                let tiles = (call.bytes() / ring.len() / LONG_BYTES).clamp(1, most);
                for tile in 0..tiles {
                    let (piece, turn) =
                        (nth_part(share.clone(), call.element_size, tile, tiles), 4 * size * tile as u32);
                    message_bytes = piece.len();
                    let (up, down) = (tree.backwards(2 * size - 1), tree.after(size + turn));
                    call.flow(builder, tile * ring.len() + owner, piece, &up, &down);
                }
            }
        }
    }
    // Sent alone, a long message on a busy path would leave its sender's link idle, and hold up every later turn. But the
    // sooner that a broadcast's root has given out a share, the sooner its owner can pass it on.
    let is_source = call.pattern == Pattern::Broadcast && call.me == call.root;
    let at_once = if message_bytes >= LONG_BYTES { LONG_AT_ONCE } else { 1 };
    builder.send_at_most(if is_source { 1 } else { at_once });
    builder.limit_lead((LEAD_BYTES / message_bytes.max(1)).max(2 * at_once) as u32);
}

fn star(ring: &RingOrder, centre: u32, me: u32) -> Links {
    let hop = |rank, leaf| Hop { rank, turn: ring.distance(centre, leaf) as u32 };
    if me != centre {
        return Links { parent: Some(hop(centre, me)), ..Links::default() };
    }
    let leaves = (1..ring.len()).map(|places| ring.after(me, places));
    Links { children: leaves.map(|leaf| hop(leaf, leaf)).collect(), ..Links::default() }
}

/// The star of `centre`, hung from `root`. The root has a round of turns before the stars have theirs.
fn star_behind(ring: &RingOrder, root: u32, centre: u32, me: u32) -> Links {
    let mut links = star(ring, centre, me).after(ring.len() as u32);
    let turn = ring.distance(root, centre) as u32;
    if centre != root && me == root {
        links = Links { children: vec![Hop { rank: centre, turn }], ..Links::default() };
    } else if centre != root && me == centre {
        links.parent = Some(Hop { rank: root, turn });
        links.children.retain(|child| child.rank != root);
    }
    links
}

fn pass_blocks(call: &Call, builder: &mut Builder, ring: &RingOrder) {
    let owners = if call.me == call.root { &ring.ranks[..] } else { &[call.me] };
    for &owner in owners {
        let (first, last) = if call.pattern == Pattern::Scatter { (call.root, owner) } else { (owner, call.root) };
        let path = Links::new((call.me != first).then_some(first), (call.me != last).then_some(last));
        call.relay(builder, owner, &path);
    }
}

fn all_to_all(call: &Call, builder: &mut Builder, ring: &RingOrder) {
    let between = |from, to| call.blocks().between(from, to).unwrap_or_default();
    builder.copy(call.input.part(between(call.me, call.me).0), output(between(call.me, call.me).1));
    for places in 1..ring.len() {
        let (to, from) = (ring.after(call.me, places), ring.after(call.me, ring.len() - places));
        let (tag, turn) = (Tag::down(places), places as u32);
        builder.receive(Hop { rank: from, turn }, tag, output(between(from, call.me).1));
        builder.send(Hop { rank: to, turn }, tag, call.input.part(between(call.me, to).0));
    }
}
