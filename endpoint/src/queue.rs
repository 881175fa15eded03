//! A member's collectives in one group, from its oldest open one on.

use std::collections::{BTreeMap, VecDeque};

use genz_collective::{CollectiveParams, DataPlane, GroupPlan, MemberStatus};

use crate::operation::Operation;

/// How far past the oldest open collective a packet or an abort reason may name one.
const HORIZON: u64 = 1 << 20;

/// Host collectives whose parameters are remembered.
const PARAMS_KEPT: usize = 16;

pub struct OperationQueue {
    /// From `oldest` on, with gaps for those that nothing has named yet.
    operations: VecDeque<Option<Box<Operation>>>,
    /// All before it are over.
    oldest: u64,
    /// The number that the next post gets.
    pub next: u64,
    lanes: usize,
    /// The parameters of the latest that a host algorithm ran. Another member may still wait in one, under other parameters.
    host_params: VecDeque<(u64, CollectiveParams)>,
    /// Those that are over here, and that another member may yet need after a recovery (P24).
    retained: BTreeMap<u64, Box<Operation>>,
    /// The furthest that `oldest` has come. A recovery may take that back.
    high_water: u64,
    /// The answer to a roll call.
    pub is_moving: bool,
}

impl OperationQueue {
    pub fn new(first: u64, lanes: u32) -> Self {
        let (operations, host_params, retained, is_moving) = Default::default();
        Self {
            operations,
            oldest: first,
            next: first,
            lanes: lanes as usize,
            host_params,
            retained,
            high_water: first,
            is_moving,
        }
    }

    pub fn oldest(&self) -> u64 {
        self.oldest
    }

    /// How many the program has posted, from its oldest unfinished one on.
    pub fn posted_and_open(&self) -> u64 {
        self.next - self.high_water
    }

    /// P3: the newest collective that may run.
    pub fn last_active(&self) -> u64 {
        self.oldest + self.lanes as u64 - 1
    }

    pub fn get(&self, collective: u64) -> Option<&Operation> {
        self.operations.get(self.index(collective)?)?.as_deref()
    }

    #[inline]
    pub fn get_mut(&mut self, collective: u64) -> Option<&mut Operation> {
        let index = self.index(collective)?;
        self.operations.get_mut(index)?.as_deref_mut()
    }

    /// The operation with this number, made if need be, unless it is over or out of sight.
    #[inline]
    pub fn open(&mut self, collective: u64) -> Option<&mut Operation> {
        let index = self.index(collective)?;
        if index >= self.operations.len() {
            self.operations.resize_with(index + 1, || None);
        }
        Some(self.operations[index].get_or_insert_default())
    }

    #[inline]
    pub fn all(&self) -> impl Iterator<Item = (u64, &Operation)> {
        self.first(usize::MAX)
    }

    /// Those that are retained, and then all the open ones.
    pub fn known(&self) -> impl Iterator<Item = (u64, &Operation)> {
        self.retained.iter().map(|(&collective, operation)| (collective, &**operation)).chain(self.all())
    }

    /// Makes a collective open: one that is yet to be named, or one that was retained.
    pub fn reopen(&mut self, collective: u64) {
        while self.oldest > collective {
            self.oldest -= 1;
            let operation = self.retained.remove(&self.oldest).unwrap_or_else(|| Box::new(Operation::over()));
            self.operations.push_front(Some(operation));
        }
        self.open(collective);
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = (u64, &mut Operation)> {
        self.first_mut(usize::MAX)
    }

    /// Those that may run: one for each lane.
    #[inline]
    pub fn active(&self) -> impl Iterator<Item = (u64, &Operation)> {
        self.first(self.lanes)
    }

    #[inline]
    pub fn active_mut(&mut self) -> impl Iterator<Item = (u64, &mut Operation)> {
        self.first_mut(self.lanes)
    }

    /// The parameters that this member gave for a collective, as far as they still matter.
    pub fn params(&self, collective: u64) -> Option<&CollectiveParams> {
        match self.get(collective) {
            Some(operation) => operation.params().or(operation.host_params()),
            None => self.host_params.iter().find(|(number, _)| *number == collective).map(|(_, params)| params),
        }
    }

    /// The oldest collective that the program waits for under a matching token.
    pub fn find(&self, matches: impl Fn(u64) -> bool) -> Option<u64> {
        self.all().find(|(_, operation)| operation.token().is_some_and(&matches)).map(|(collective, _)| collective)
    }

    /// Drops the oldest operation if it is over.
    pub fn retire(&mut self, plan: &GroupPlan) -> bool {
        let retired = self.operations.pop_front_if(|first| first.as_ref().is_some_and(|first| first.is_over()));
        let Some(mut operation) = retired.flatten() else { return false };
        if let Some(&params) = operation.host_params() {
            self.host_params.drain(..self.host_params.len().saturating_sub(PARAMS_KEPT - 1));
            self.host_params.push_back((self.oldest, params));
        }
        if operation.retire(plan) {
            // What every member contributed to shows that all are done with the collectives `lanes` before it (P3). Any
            // skewed one shows that of the skewed ones (P20).
            let (bound, had_all) = ((self.oldest + 1).saturating_sub(self.lanes as u64), operation.had_every_member());
            let is_proven = |earlier: &Operation| had_all || operation.is_skewed() && earlier.is_skewed();
            self.retained.extract_if(..bound, |_, earlier| is_proven(earlier)).for_each(drop);
            self.retained.insert(self.oldest, operation);
        }
        self.oldest += 1;
        self.high_water = self.high_water.max(self.oldest);
        true
    }

    #[inline]
    fn index(&self, collective: u64) -> Option<usize> {
        collective.checked_sub(self.oldest).filter(|&index| index < HORIZON).map(|index| index as usize)
    }

    #[inline]
    fn first(&self, count: usize) -> impl Iterator<Item = (u64, &Operation)> {
        let indices = 0..count.min(self.operations.len());
        indices.filter_map(|index| Some((self.oldest + index as u64, self.operations[index].as_deref()?)))
    }

    #[inline]
    fn first_mut(&mut self, count: usize) -> impl Iterator<Item = (u64, &mut Operation)> {
        let numbered = (self.oldest..).zip(&mut self.operations).take(count);
        numbered.filter_map(|(collective, operation)| Some((collective, operation.as_deref_mut()?)))
    }
}

impl DataPlane for OperationQueue {
    /// A member at the tree root cannot know how far the others' schedules are. Those that have finished ignore the abort reason.
    fn is_complete(&self, _: u64) -> bool {
        false
    }

    fn member_status(&self, collective: u64) -> Option<MemberStatus> {
        let entered = collective < self.oldest || self.get(collective).is_some_and(Operation::is_present);
        Some(MemberStatus { entered, oldest: self.oldest, next: self.next, is_moving: self.is_moving })
    }
}
