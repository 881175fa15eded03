//! The queue of things that will happen, in an order that depends on nothing but what they are.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use genz_fabric::Time;

/// What will happen to the thing whose number comes with it. At one instant kinds come in this order, then by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EventKind {
    /// An entry of the fault schedule takes effect.
    Fault,
    /// The first packet in line on a channel arrives.
    Arrival,
    /// The oldest packet that takes no time arrives.
    Instant,
    /// The packet in a buffer arrives out of line.
    Reordered,
    /// The oldest credit on its way to a channel's sender arrives.
    Credit,
    /// A channel with a credit queue has room again.
    LinkFree,
    /// A flow may have ended.
    FlowEnd,
    /// A node's timer runs out.
    Timer,
    /// A node's port has room again.
    PortReady,
    /// The flows have changed, and need new rates.
    Rates,
}

/// A calendar queue. Most events are due within a packet's time or a link's delay, and go unsorted into a wheel of
/// buckets that are about a nanosecond wide; a bucket is sorted when its turn comes. The rest go into a heap.
///
/// A heap alone costs more than all else in a hop, and grows slower with the size of the fabric.
pub(crate) struct EventQueue {
    /// The bucket whose turn it is, sorted, and how much of it has been taken.
    current: Vec<Key>,
    taken: usize,
    /// The number of that bucket, counted from the start of time.
    turn: u64,
    wheel: Box<[Vec<Key>; BUCKETS]>,
    /// A bit for each bucket of the wheel that holds anything, and a bit for each word of those that is not zero.
    filled: [u64; BUCKETS / 64],
    filled_words: u64,
    /// Emptied buckets, so that memory goes with the events and not with every place on the wheel.
    spare: Vec<Vec<Key>>,
    others: BinaryHeap<Reverse<Key>>,
}

/// An event's time above its kind, above its number.
pub(crate) type Key = u128;
pub(crate) type Event = (Time, EventKind, u32);

const KINDS: [EventKind; 10] = [
    EventKind::Fault,
    EventKind::Arrival,
    EventKind::Instant,
    EventKind::Reordered,
    EventKind::Credit,
    EventKind::LinkFree,
    EventKind::FlowEnd,
    EventKind::Timer,
    EventKind::PortReady,
    EventKind::Rates,
];
const BUCKETS: usize = 4096;
const BUCKET_BITS: u32 = 10;

impl EventQueue {
    pub fn new() -> Self {
        Self {
            current: Vec::new(),
            taken: 0,
            turn: 0,
            wheel: Box::new([const { Vec::new() }; BUCKETS]),
            filled: [0; BUCKETS / 64],
            filled_words: 0,
            spare: Vec::new(),
            others: BinaryHeap::new(),
        }
    }

    #[inline]
    pub fn push(&mut self, at: Time, kind: EventKind, number: u32) {
        let key = key_of(at, kind, number);
        let turn = at.as_ps() >> BUCKET_BITS;
        if !(1..BUCKETS as u64).contains(&turn.wrapping_sub(self.turn)) {
            return self.others.push(Reverse(key));
        }
        let place = turn as usize % BUCKETS;
        if self.wheel[place].is_empty() {
            self.wheel[place] = self.spare.pop().unwrap_or_default();
            self.filled[place / 64] |= 1 << (place % 64);
            self.filled_words |= 1 << (place / 64);
        }
        self.wheel[place].push(key);
    }

    /// The first event, unless it comes after `until`.
    #[inline]
    pub fn pop(&mut self, until: Time) -> Option<Event> {
        let other = self.others.peek().map_or(Key::MAX, |first| first.0);
        if self.taken == self.current.len() {
            self.advance(until.min(time_of(other)));
        }
        let key = self.current.get(self.taken).map_or(other, |&first| first.min(other));
        // Time saturates at `NEVER`, and what is due then does not happen.
        if time_of(key) > until || time_of(key) == Time::NEVER {
            return None;
        }
        if key == other {
            self.others.pop();
        } else {
            self.taken += 1;
        }
        Some(event_of(key))
    }

    /// Turns the wheel to the next bucket that holds anything, but no further than `limit`.
    fn advance(&mut self, limit: Time) {
        let last = limit.as_ps() >> BUCKET_BITS;
        let Some(turn) = self.next_filled().filter(|&turn| turn <= last) else {
            if limit != Time::NEVER {
                self.turn = self.turn.max(last);
            }
            return;
        };
        let place = turn as usize % BUCKETS;
        self.filled[place / 64] &= !(1 << (place % 64));
        self.filled_words &= !(u64::from(self.filled[place / 64] == 0) << (place / 64));
        let mut emptied = std::mem::replace(&mut self.current, std::mem::take(&mut self.wheel[place]));
        emptied.clear();
        self.spare.push(emptied);
        self.current.sort_unstable();
        (self.turn, self.taken) = (turn, 0);
    }

    #[inline]
    fn next_filled(&self) -> Option<u64> {
        let place = self.turn as usize % BUCKETS;
        let (word, bit) = (place / 64, place % 64);
        let ahead = match self.filled[word] >> bit {
            0 if self.filled_words == 0 => return None,
            0 => {
                let words = 1 + self.filled_words.rotate_right(word as u32 + 1).trailing_zeros() as usize;
                64 * words + self.filled[(word + words) % 64].trailing_zeros() as usize - bit
            }
            bits => bits.trailing_zeros() as usize,
        };
        Some(self.turn + ahead as u64)
    }
}

#[inline]
pub(crate) fn key_of(at: Time, kind: EventKind, number: u32) -> Key {
    Key::from(at.as_ps()) << 64 | Key::from((kind as u64) << 32 | u64::from(number))
}

#[inline]
pub(crate) fn event_of(key: Key) -> Event {
    (time_of(key), KINDS[(key >> 32) as u32 as usize], key as u32)
}

#[inline]
pub(crate) fn time_of(key: Key) -> Time {
    Time::from_ps((key >> 64) as u64)
}

#[cfg(test)]
mod tests {
    use genz_fabric::Span;
    use genz_fabric::rng::Rng;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_heap_at_every_distance() {
        let (mut events, mut model, mut rng, mut now) = (EventQueue::new(), BinaryHeap::new(), Rng::new(1), Time::ZERO);
        for step in 0..200_000 {
            let reach = 1 << rng.below(26);
            let at = now + Span::from_ps(rng.below(reach));
            if rng.chance(if step / 500 % 2 == 0 { 0.6 } else { 0.1 }) {
                events.push(at, EventKind::PortReady, step);
                model.push(Reverse((at, step)));
            } else {
                let due = model.peek().is_some_and(|first| first.0.0 <= at);
                let expected =
                    due.then(|| model.pop().unwrap()).map(|Reverse((at, step))| (at, EventKind::PortReady, step));
                assert_eq!(events.pop(at), expected);
                now = expected.map_or(at, |(at, ..)| at);
            }
        }
    }
}
