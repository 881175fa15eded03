//! Algorithms in which every rank exchanges a message in each of log₂ n rounds.

use super::builder::{Builder, Tag};
use super::call::{Call, output};

/// In round `r` a rank signals the one 2^r places on, having heard in all the rounds before.
pub(super) fn dissemination(call: &Call, builder: &mut Builder) {
    let ring = call.ring();
    let (nothing, mut heard) = (output(0..0), call.input.part(0..0));
    for (round, places) in (0..).map(|round| 1 << round).take_while(|&places| places < ring.len()).enumerate() {
        builder.send(ring.after(call.me, places), Tag::up(round), heard);
        let signal = builder.receive(ring.after(call.me, ring.len() - places), Tag::up(round), nothing);
        heard = builder.combine(signal, heard);
    }
}

/// Partners swap whole vectors, at distances that double. To leave a power of two, the first few ranks pair up
/// beforehand, and one of each pair stands for both.
pub(super) fn recursive_doubling(call: &Call, builder: &mut Builder) {
    let ring = call.ring();
    let (position, rounds) = (ring.position(call.me), ring.len().ilog2() as usize);
    let pairs = ring.len() - (1 << rounds);
    let (result, own) = (output(0..call.bytes()), call.input.part(0..call.bytes()));
    let twin = (position < 2 * pairs).then(|| ring.ranks[position ^ 1]);
    if let Some(twin) = twin.filter(|_| position % 2 == 1) {
        builder.send(twin, Tag::up(rounds), own);
        builder.receive(twin, Tag::down(rounds), result);
        return;
    }

    // Two landing places take turns, so the next partner's vector can arrive while this one's is in use.
    let landings = [builder.scratch(call.bytes()), builder.scratch(call.bytes())];
    let mut free_after = [None; 2];
    let mut sum = builder.copy(own, result);
    if let Some(twin) = twin {
        let theirs = builder.receive(twin, Tag::up(rounds), landings[1]);
        sum = builder.combine(sum, theirs);
        free_after[1] = sum.after;
    }
    let seat = if twin.is_some() { position / 2 } else { position - pairs };
    for round in 0..rounds {
        let other_seat = seat ^ (1 << round);
        let partner = ring.ranks[other_seat + other_seat.min(pairs)];
        builder.send(partner, Tag::up(round), sum);
        // The sum is about to be overwritten, so from here on it is ready only when it has been sent.
        sum.after = builder.latest();
        let theirs = builder.receive(partner, Tag::up(round), landings[round % 2]);
        builder.hold(theirs.after, free_after[round % 2]);
        // Both put the lower seat's data on the left, and so compute the same bits.
        let both = if seat < other_seat { builder.combine(sum, theirs) } else { builder.combine(theirs, sum) };
        sum = builder.copy(both, result);
        free_after[round % 2] = sum.after;
    }
    if let Some(twin) = twin {
        builder.send(twin, Tag::down(rounds), sum);
    }
}
