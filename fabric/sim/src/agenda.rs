//! The queue of things that will happen, in an order that depends on nothing but what they are.

use genz_fabric::Time;

/// Something that will happen. At one instant they come in this order, and within a kind by their number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Due {
    /// An entry of the script: a kill or a change of faults.
    Change(u32),
    /// The first packet in line on a channel arrives.
    Arrival(u32),
    /// The packet in a slot arrives out of line.
    Stray(u32),
    /// A node's timer runs out.
    Timer(u32),
    /// A node's port has room again.
    Room(u32),
}

/// A binary min-heap of events, each packed into one integer.
///
/// Nearly every event schedules another, so `pop` leaves the root vacant for the next `push` to fill. That is one
/// pass down the heap where `BinaryHeap` would make one down and one up.
#[derive(Default)]
pub(crate) struct Agenda {
    heap: Vec<u128>,
    root_vacant: bool,
}

impl Agenda {
    #[inline]
    pub fn push(&mut self, at: Time, due: Due) {
        let key = u128::from(at.as_ps()) << 64 | u128::from(due.pack());
        if std::mem::take(&mut self.root_vacant) {
            return self.sink(key);
        }
        let mut hole = self.heap.len();
        self.heap.push(key);
        while hole > 0 && key < self.heap[(hole - 1) / 2] {
            self.heap[hole] = self.heap[(hole - 1) / 2];
            hole = (hole - 1) / 2;
        }
        self.heap[hole] = key;
    }

    /// The first event, unless it comes after `until`.
    #[inline]
    pub fn pop(&mut self, until: Time) -> Option<(Time, Due)> {
        if std::mem::take(&mut self.root_vacant) {
            let last = self.heap.pop()?;
            if !self.heap.is_empty() {
                self.sink(last);
            }
        }
        let key = *self.heap.first()?;
        let at = Time::from_ps((key >> 64) as u64);
        self.root_vacant = at <= until;
        self.root_vacant.then(|| (at, Due::unpack(key as u64)))
    }

    /// Puts `key` in the place of the root.
    #[inline]
    fn sink(&mut self, key: u128) {
        let heap = self.heap.as_mut_slice();
        let mut hole = 0;
        while let Some(&left) = heap.get(2 * hole + 1) {
            let right = heap.get(2 * hole + 2).copied().unwrap_or(u128::MAX);
            let child = 2 * hole + 1 + usize::from(right < left);
            if key <= heap[child] {
                break;
            }
            heap[hole] = heap[child];
            hole = child;
        }
        heap[hole] = key;
    }
}

impl Due {
    #[inline]
    fn pack(self) -> u64 {
        let (kind, number) = match self {
            Self::Change(number) => (0, number),
            Self::Arrival(number) => (1, number),
            Self::Stray(number) => (2, number),
            Self::Timer(number) => (3, number),
            Self::Room(number) => (4, number),
        };
        kind << 32 | u64::from(number)
    }

    #[inline]
    fn unpack(packed: u64) -> Self {
        match packed >> 32 {
            0 => Self::Change(packed as u32),
            1 => Self::Arrival(packed as u32),
            2 => Self::Stray(packed as u32),
            3 => Self::Timer(packed as u32),
            _ => Self::Room(packed as u32),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;
    use std::collections::BinaryHeap;

    use genz_fabric::rng::Rng;

    use super::*;

    #[test]
    fn it_agrees_with_the_standard_heap() {
        let (mut agenda, mut model, mut rng) = (Agenda::default(), BinaryHeap::new(), Rng::new(1));
        for step in 0..20_000 {
            let at = Time::from_ps(rng.below(1_000));
            if rng.chance(if step / 1_000 % 2 == 0 { 0.6 } else { 0.1 }) {
                agenda.push(at, Due::Room(step));
                model.push(Reverse((at, step)));
            } else {
                let due = model.peek().is_some_and(|first| first.0.0 <= at);
                let expected = due.then(|| model.pop().unwrap()).map(|Reverse((at, step))| (at, Due::Room(step)));
                assert_eq!(agenda.pop(at), expected);
            }
        }
    }
}
