//! An endpoint's contexts. Finding one with a packet to send or a timer that is due costs nothing for those at rest.

use std::ops::Deref;

use genz_fabric::Time;

use crate::context::Context;

/// In the order of their ids.
#[derive(Default)]
pub struct ContextTable {
    all: Vec<Context>,
    /// Each one's id, and its group's.
    ids: Vec<(u32, u32)>,
    /// A bit for each that has been changed since it last had nothing to send.
    awake: Vec<u64>,
    /// A tournament: the second half has each one's deadline, and entry `i` the earlier of `2 * i` and `2 * i + 1`.
    deadlines: Vec<Time>,
    /// Control messages that they, and those that have left, have repeated.
    pub repeats: u64,
}

impl ContextTable {
    pub fn insert(&mut self, context: Context) {
        let index = self.ids.partition_point(|&(id, _)| id < context.id());
        // Most endpoints of a large simulation are in one group, and cannot afford room for four.
        self.all.reserve_exact(usize::from(self.all.is_empty()));
        self.rearrange(|deadlines| deadlines.insert(index, context.deadline().unwrap_or(Time::NEVER)));
        self.ids.insert(index, (context.id(), context.plan.id));
        self.all.insert(index, context);
        self.wake_all();
    }

    pub fn remove(&mut self, index: usize) -> Context {
        self.rearrange(|deadlines| _ = deadlines.remove(index));
        let (context, _) = (self.all.remove(index), self.ids.remove(index));
        self.wake_all();
        context
    }

    #[inline]
    pub fn with_id(&self, context: u32) -> Option<usize> {
        self.ids.binary_search_by_key(&context, |&(id, _)| id).ok()
    }

    pub fn in_group(&self, group: u32) -> Option<usize> {
        self.ids.iter().position(|&(_, id)| id == group)
    }

    /// Lets `change` at one of them.
    #[inline]
    pub fn update<T>(&mut self, index: usize, change: impl FnOnce(&mut Context) -> T) -> T {
        let (mut place, context) = (self.all.len() + index, &mut self.all[index]);
        let (repeats, result) = (context.repeats(), change(context));
        self.repeats += context.repeats() - repeats;
        self.awake[index / 64] |= 1 << (index % 64);
        self.deadlines[place] = context.deadline().unwrap_or(Time::NEVER);
        while place > 1 {
            self.deadlines[place / 2] = self.deadlines[place].min(self.deadlines[place ^ 1]);
            place /= 2;
        }
        result
    }

    /// Asks one of them for a packet. If it has none, it rests until it is changed.
    #[inline]
    pub fn poll(&mut self, index: usize, poll: impl FnOnce(&mut Context) -> Option<usize>) -> Option<usize> {
        let len = self.update(index, poll);
        self.awake[index / 64] ^= u64::from(len.is_none()) << (index % 64);
        len
    }

    /// The first from `index` on that may have something to send.
    #[inline]
    pub fn next_awake(&self, index: usize) -> Option<usize> {
        let masked = |word: usize| self.awake[word] & if word == index / 64 { !0 << (index % 64) } else { !0 };
        let word = (index / 64..self.awake.len()).find(|&word| masked(word) != 0)?;
        Some(64 * word + masked(word).trailing_zeros() as usize).filter(|&found| found < self.all.len())
    }

    /// Has them all asked again, though none has been changed.
    pub fn wake_all(&mut self) {
        self.awake.clear();
        self.awake.resize(self.all.len().div_ceil(64), !0);
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.deadlines.get(1).copied().filter(|&first| first != Time::NEVER)
    }

    /// Those whose deadline has come, in order.
    pub fn due(&self, now: Time) -> Vec<usize> {
        let (mut due, mut open) =
            (Vec::new(), Vec::from_iter(self.deadline().filter(|&at| at <= now).map(|_| 1_usize)));
        while let Some(place) = open.pop() {
            match place.checked_sub(self.all.len()) {
                Some(index) => due.push(index),
                None => open.extend((2 * place..2 * place + 2).filter(|&below| self.deadlines[below] <= now)),
            }
        }
        due.sort_unstable();
        due
    }

    fn rearrange(&mut self, change: impl FnOnce(&mut Vec<Time>)) {
        let mut own = self.deadlines.split_off(self.all.len());
        change(&mut own);
        self.deadlines = own.repeat(2);
        for place in (1..own.len()).rev() {
            self.deadlines[place] = self.deadlines[2 * place].min(self.deadlines[2 * place + 1]);
        }
    }
}

impl Deref for ContextTable {
    type Target = [Context];

    #[inline]
    fn deref(&self) -> &[Context] {
        &self.all
    }
}
