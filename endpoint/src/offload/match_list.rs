//! One context's posted receives and unexpected messages. Each takes the earliest of the other kind that it matches.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::packet::Scope;

/// What a receive asks for, where `None` takes any; or what a message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    pub scope: Scope,
    pub multicast: bool,
    pub from: Option<u32>,
    pub tag: Option<u32>,
}

/// Receives of type `R` and messages of type `M`, whichever came first.
#[derive(Debug, Default)]
pub struct MatchList<R, M> {
    posted: BTreeMap<Entry, R>,
    unexpected: BTreeMap<Entry, M>,
    arrivals: u64,
    has_seen_wildcards: bool,
}

/// A pattern, and its place in the order of arrival.
type Entry = (Pattern, u64);

impl<R, M> MatchList<R, M> {
    /// Gives the message that the receive takes, or else posts it.
    pub fn post(&mut self, wanted: Pattern, receive: R) -> Option<M> {
        let key = if wanted.from.is_some() && wanted.tag.is_some() {
            first(&self.unexpected, wanted)
        } else {
            self.has_seen_wildcards = true;
            let fits = |(message, _): &Entry| wanted.tag.is_none_or(|tag| message.tag == Some(tag));
            let last = Pattern { from: wanted.from.or(Some(u32::MAX)), tag: Some(u32::MAX), ..wanted };
            let candidates = self.unexpected.range((Pattern { tag: None, ..wanted }, 0)..=(last, u64::MAX));
            candidates.map(|(&key, _)| key).filter(fits).min_by_key(|&(_, order)| order)
        };
        let message = key.and_then(|key| self.unexpected.remove(&key));
        if message.is_none() {
            self.arrivals += 1;
            self.posted.insert((wanted, self.arrivals), receive);
        }
        message
    }

    /// Gives the receive that takes the message, if one is posted.
    pub fn take_receive(&mut self, message: Pattern) -> Option<R> {
        let any_tag = Pattern { tag: None, ..message };
        let patterns = [message, any_tag, Pattern { from: None, ..message }, Pattern { from: None, ..any_tag }];
        let patterns = &patterns[..if self.has_seen_wildcards { 4 } else { 1 }];
        let key =
            patterns.iter().filter_map(|&pattern| first(&self.posted, pattern)).min_by_key(|&(_, order)| order)?;
        self.posted.remove(&key)
    }

    /// Keeps a message that no receive has taken.
    pub fn keep(&mut self, pattern: Pattern, message: M) {
        self.arrivals += 1;
        self.unexpected.insert((pattern, self.arrivals), message);
    }

    /// The senders that a scope's posted receives name.
    pub fn awaited(&self, scope: Scope) -> impl Iterator<Item = u32> {
        self.posted.range(keys(scope..=scope)).filter_map(|((wanted, _), _)| wanted.from.filter(|_| !wanted.multicast))
    }

    /// Withdraws the receives of a scope that `chosen` picks.
    pub fn withdraw(&mut self, scope: Scope, chosen: impl Fn(&R) -> bool) {
        self.posted.extract_if(keys(scope..=scope), |_, receive| chosen(receive)).for_each(drop);
    }

    /// Takes out the unexpected messages of some scopes that `chosen` picks.
    pub fn extract(&mut self, scopes: RangeInclusive<Scope>, chosen: impl Fn(&M) -> bool) -> Vec<M> {
        self.unexpected.extract_if(keys(scopes), |_, message| chosen(message)).map(|(_, message)| message).collect()
    }
}

fn first<V>(map: &BTreeMap<Entry, V>, pattern: Pattern) -> Option<Entry> {
    map.range((pattern, 0)..=(pattern, u64::MAX)).next().map(|(&key, _)| key)
}

fn keys(scopes: RangeInclusive<Scope>) -> RangeInclusive<Entry> {
    let low = Pattern { scope: *scopes.start(), multicast: false, from: None, tag: None };
    let high = Pattern { scope: *scopes.end(), multicast: true, from: Some(u32::MAX), tag: Some(u32::MAX) };
    (low, 0)..=(high, u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(from: Option<u32>, tag: Option<u32>) -> Pattern {
        Pattern { scope: Scope::Program, multicast: false, from, tag }
    }

    #[test]
    fn a_receive_takes_the_earliest_message_that_fits() {
        let mut list = MatchList::default();
        for (from, tag, name) in [(2, 9, 'a'), (1, 9, 'b'), (1, 3, 'c'), (0, 3, 'd')] {
            list.keep(pattern(Some(from), Some(tag)), name);
        }
        assert_eq!(list.post(pattern(None, Some(3)), ()), Some('c'));
        assert_eq!(list.post(pattern(Some(1), None), ()), Some('b'));
        assert_eq!(list.post(pattern(Some(2), Some(3)), ()), None);
        assert_eq!(list.post(pattern(None, None), ()), Some('a'));
    }

    #[test]
    fn a_message_takes_the_earliest_receive_that_fits() {
        let mut list = MatchList::<_, ()>::default();
        for (from, tag, name) in [(Some(2), None, 'a'), (None, None, 'b'), (Some(1), Some(3), 'c')] {
            list.post(pattern(from, tag), name);
        }
        let taken = [(); 3].map(|()| list.take_receive(pattern(Some(1), Some(3))));
        assert_eq!(taken, [Some('b'), Some('c'), None]);
    }
}
