//! A value for every address, kept once for each run of addresses that were treated alike.

use std::collections::BTreeMap;
use std::ops::Range;

/// By the first address of each run. The last run has no end.
pub(super) struct Intervals<V>(BTreeMap<usize, V>);

impl<V: Clone + Default> Intervals<V> {
    pub fn new() -> Self {
        Self(BTreeMap::from([(0, V::default())]))
    }

    /// The runs that make up `range`, last first.
    pub fn within(&mut self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, &mut V)> {
        for edge in [range.start, range.end] {
            if let Some((_, value)) = self.0.range(..=edge).next_back().filter(|&(&start, _)| start != edge) {
                self.0.insert(edge, value.clone());
            }
        }
        let mut end = range.end;
        self.0.range_mut(range).rev().map(move |(&start, value)| (start..std::mem::replace(&mut end, start), value))
    }

    pub fn set(&mut self, range: Range<usize>, value: V) {
        if self.within(range.clone()).next().is_some() {
            self.0.extract_if(range.clone(), |_, _| true).for_each(drop);
            self.0.insert(range.start, value);
        }
    }
}
