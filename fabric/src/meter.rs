//! Divides the bytes on each link among accounts, such as a run's workloads, by what packets say of themselves.
//!
//! Most packets name their group and their collective. Of a message only the first packet does, so a meter remembers
//! from which message on a sender's traffic has belonged to each account.

use std::collections::{BTreeMap, HashMap, VecDeque};

use genz_wire::{GlobalId, Packet};
use serde::{Deserialize, Serialize};

use crate::topology::LinkId;

/// How many changes of account are remembered for one sender and receiver.
const CHANGES: usize = 64;

/// Whose traffic is whose.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Accounts {
    /// By the low 16 bits of a group's id, which are all that a message has of it.
    pub groups: BTreeMap<u16, Turns>,
    /// Only accounts below this are counted.
    pub counted: u32,
}

/// How accounts take turns in one group.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Turns {
    /// The number of the first collective of the first turn.
    pub first: u32,
    /// Each turn's account, and how many collectives there have been when it ends. After the last, they begin again.
    pub ends: Vec<(u32, u64)>,
    /// The account of messages that belong to no collective.
    pub messages: Option<u32>,
}

/// What a packet or a flow says of whose it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// It is of this group and collective.
    Collective(u16, u32),
    /// It begins a message, which is of this collective if of any.
    Begins(Pair, MessageId, Option<u32>),
    /// It concerns a message that has begun.
    Follows(Pair, MessageId),
    /// It asks for a message that has begun. The pair is the asker's, so the message goes the other way.
    Fetches(Pair, MessageId),
    /// It concerns what the pair's sender last began or fetched, as an acknowledgment does.
    Recent(Pair),
}

/// A group, the sender of messages in it, and their receiver.
pub type Pair = (u16, GlobalId, GlobalId);

/// The pair that sends the other way.
pub fn reversed((group, from, to): Pair) -> Pair {
    (group, to, from)
}

/// One of a pair's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageId {
    /// The epoch and the path, in each of which messages are numbered afresh.
    pub series: (u16, u8),
    /// Its `msgid`.
    pub number: u32,
}

/// The bytes that one end of a link has sent for one account.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the type describes its fields")]
pub struct Reading {
    pub account: u32,
    pub link: LinkId,
    pub side: u8,
    pub bytes: u64,
}

/// Counts the traffic that it is shown.
pub struct Meter {
    groups: BTreeMap<u16, Turns>,
    mark: fn(Packet<'_>) -> Option<Mark>,
    /// The messages with which each pair went over to another account, oldest first.
    changes: HashMap<Pair, VecDeque<(MessageId, u32)>>,
    /// The account of what each pair's sender last began or fetched.
    recent: HashMap<Pair, u32>,
    /// By account, link and side. They grow as traffic comes.
    bytes: Vec<Vec<[u64; 2]>>,
}

impl Meter {
    /// A meter that reads packets with `mark`, or none if there is nothing to divide.
    pub fn new(Accounts { groups, counted }: Accounts, mark: fn(Packet<'_>) -> Option<Mark>) -> Option<Self> {
        let bytes = vec![Vec::new(); counted as usize];
        (!groups.is_empty()).then(|| Self { groups, mark, changes: HashMap::new(), recent: HashMap::new(), bytes })
    }

    /// The account of a packet that is about to cross a link.
    pub fn account_of(&mut self, packet: Packet<'_>) -> Option<u32> {
        self.account((self.mark)(packet)?)
    }

    /// The account of whatever has this mark.
    pub fn account(&mut self, mark: Mark) -> Option<u32> {
        match mark {
            Mark::Collective(group, collective) => self.groups.get(&group)?.account(collective),
            Mark::Begins(pair, message, collective) => {
                let turns = self.groups.get(&pair.0)?;
                let account = collective.map_or(turns.messages, |collective| turns.account(collective))?;
                let changes = self.changes.entry(pair).or_default();
                // The same packet is shown again at each hop, when later ones may have left.
                let latest = changes.iter().rfind(|(first, _)| first.series == message.series);
                if latest.is_none_or(|&(first, earlier)| earlier != account && message.is_from(first)) {
                    changes.drain(..changes.len().saturating_sub(CHANGES - 1));
                    changes.push_back((message, account));
                }
                self.recent.insert(pair, changes.back()?.1);
                Some(account)
            }
            Mark::Follows(pair, message) => {
                self.changes.get(&pair)?.iter().rfind(|&&(first, _)| message.is_from(first)).map(|change| change.1)
            }
            Mark::Fetches(pair, message) => {
                let account = self.account(Mark::Follows(reversed(pair), message))?;
                self.recent.insert(pair, account);
                Some(account)
            }
            Mark::Recent(pair) => self.recent.get(&pair).copied(),
        }
    }

    /// Counts bytes that one end of a link has sent.
    pub fn add(&mut self, Reading { account, link, side, bytes }: Reading) {
        if let Some(links) = self.bytes.get_mut(account as usize) {
            links.resize(links.len().max(link.0 as usize + 1), [0; 2]);
            links[link.0 as usize][usize::from(side)] += bytes;
        }
    }

    /// All that is not 0.
    pub fn readings(self) -> Vec<Reading> {
        let mut readings = Vec::new();
        for (account, links) in (0..).zip(self.bytes) {
            for (link, sides) in (0..).map(LinkId).zip(links) {
                let sent = (0..).zip(sides).filter(|&(_, bytes)| bytes > 0);
                readings.extend(sent.map(|(side, bytes)| Reading { account, link, side, bytes }));
            }
        }
        readings
    }
}

impl Turns {
    fn account(&self, collective: u32) -> Option<u32> {
        let place = u64::from(collective.wrapping_sub(self.first)).checked_rem(self.ends.last()?.1)?;
        Some(self.ends[self.ends.partition_point(|&(_, end)| end <= place)].0)
    }
}

impl MessageId {
    /// Whether it is `first`, or comes later in the same series.
    fn is_from(self, first: Self) -> bool {
        self.series == first.series && self.number.wrapping_sub(first.number) as i32 >= 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_keeps_its_account_when_later_ones_have_begun() {
        let turns = Turns { first: u32::MAX, ends: vec![(0, 2), (1, 3)], messages: None };
        let mut meter = Meter::new(Accounts { groups: [(7, turns)].into(), counted: 2 }, |_| None).unwrap();
        let collectives = [u32::MAX, 0, 1, 2].map(|collective| meter.account(Mark::Collective(7, collective)));
        assert_eq!(collectives, [0, 0, 1, 0].map(Some));
        assert_eq!(meter.account(Mark::Collective(8, 0)), None);

        let (pair, id) = ((7, GlobalId(1), GlobalId(2)), |number| MessageId { series: (1, 0), number });
        for (number, collective) in [(4, 0), (5, 0), (6, 1), (5, 0)] {
            meter.account(Mark::Begins(pair, id(number), Some(collective)));
        }
        let messages = [3, 4, 5, 6, 7].map(|number| meter.account(Mark::Follows(pair, id(number))));
        assert_eq!(messages, [None, Some(0), Some(0), Some(1), Some(1)]);
        assert_eq!(meter.account(Mark::Recent(pair)), Some(1));
    }
}
