//! The two ends of a reliable, ordered stream of packets.
//!
//! Nothing is resent on a guess (P10, P11). Each transmission gets a stamp, and the path keeps packets in order, so a packet is
//! lost if it is missing although something with a later stamp has arrived: another packet, or a poll.

use std::collections::{BTreeMap, VecDeque};

use genz_collective::{Congestion, CongestionWindow, POLL_SPAN, RankSet};

use super::packet::precedes;

/// The longest run of packets that one acknowledgment is asked to cover.
const MAX_RUN: u32 = 64;

/// Room for a Write MSG packet with every option.
const COPY_BYTES: usize = 320;

/// Copies of the packets in flight to all peers, which free a message's buffer as soon as its last packet has left.
#[derive(Debug, Default)]
pub struct RetransmitBuffer {
    packets: Vec<[u8; COPY_BYTES]>,
    free: Vec<u32>,
}

/// The sending end.
#[derive(Debug)]
pub struct Sender {
    window: u32,
    /// The sequence number of the first packet in `flight`.
    base: u32,
    flight: VecDeque<Unacked>,
    /// Oldest first.
    lost: VecDeque<u32>,
    stamp: u32,
    unasked: u32,
    congestion: CongestionWindow,
}

#[derive(Debug)]
struct Unacked {
    copy: u32,
    len: u16,
    queued: bool,
    first_stamp: u32,
    last_stamp: u32,
}

/// The receiving end.
#[derive(Debug)]
pub struct Receiver {
    window: u32,
    expected: u32,
    early: BTreeMap<u32, Box<[u8]>>,
}

impl RetransmitBuffer {
    pub fn is_empty(&self) -> bool {
        self.free.len() == self.packets.len()
    }

    #[inline]
    fn keep(&mut self, packet: &[u8]) -> u32 {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.packets.push([0; COPY_BYTES]);
            self.packets.len() as u32 - 1
        });
        self.packets[slot as usize][..packet.len()].copy_from_slice(packet);
        slot
    }
}

impl Sender {
    pub fn new(window: u32) -> Self {
        let (base, flight, lost, stamp, unasked, congestion) = Default::default();
        Self { window: window.max(1), base, flight, lost, stamp, unasked, congestion }
    }

    pub fn next_sequence(&self) -> u32 {
        self.base.wrapping_add(self.flight.len() as u32)
    }

    /// A window that has just shrunk may hold only packets that ask for no acknowledgment, so one more must follow them.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.flight.len() < self.width() as usize || self.flight.len() <= self.unasked as usize
    }

    /// Whether a lost packet may be sent again now.
    #[inline]
    pub fn has_lost(&self) -> bool {
        self.lost.front().is_some_and(|sequence| sequence.wrapping_sub(self.base) < self.width())
    }

    pub fn slow_down(&mut self, sign: Congestion) {
        self.congestion.shrink(sign, self.flight.len() as u32);
    }

    #[inline]
    pub fn width(&self) -> u32 {
        self.congestion.width(self.window)
    }

    /// Whether every packet has been acknowledged.
    pub fn is_idle(&self) -> bool {
        self.flight.is_empty()
    }

    /// Whether the next packet asks for an acknowledgment: four times in a window, and before any pause.
    #[inline]
    pub fn asks(&mut self, pausing: bool) -> bool {
        self.unasked += 1;
        let asks = pausing || self.unasked >= self.run_length();
        if asks {
            self.unasked = 0;
        }
        asks
    }

    /// How many more packets the window has room for before one of them must ask.
    pub fn room_unasked(&self) -> usize {
        (self.width() as usize)
            .saturating_sub(self.flight.len())
            .min(self.run_length().saturating_sub(self.unasked + 1) as usize)
    }

    /// Records such packets, which have this size.
    pub fn sent_unasked(&mut self, packets: &[u8], size: usize, copies: &mut RetransmitBuffer) {
        self.unasked += (packets.len() / size) as u32;
        packets.chunks_exact(size).for_each(|packet| self.sent(packet, copies));
    }

    #[inline]
    fn run_length(&self) -> u32 {
        (self.width() / 4).min(MAX_RUN)
    }

    /// A stamp later than that of everything sent so far.
    pub fn stamp(&mut self) -> u32 {
        self.stamp = self.stamp.wrapping_add(1);
        self.stamp
    }

    /// Records the packet numbered [`Sender::next_sequence`].
    #[inline]
    pub fn sent(&mut self, packet: &[u8], copies: &mut RetransmitBuffer) {
        debug_assert!(self.flight.len() < self.window as usize, "a packet is sent beyond the window");
        let (copy, len, stamp) = (copies.keep(packet), packet.len() as u16, self.stamp());
        self.flight.push_back(Unacked { copy, len, queued: false, first_stamp: stamp, last_stamp: stamp });
    }

    /// Forgets the packets before `expected`, and gives their number; `None` if the news is old or impossible.
    pub fn acknowledge(&mut self, expected: u32, copies: &mut RetransmitBuffer) -> Option<usize> {
        let count = expected.wrapping_sub(self.base) as usize;
        if count > self.flight.len() {
            return None;
        }
        copies.free.extend(self.flight.drain(..count).map(|flight| flight.copy));
        self.lost.retain(|&sequence| !precedes(sequence, expected));
        self.base = expected;
        self.congestion.grow(count as u32);
        Some(count)
    }

    /// Queues what a report shows to be lost, and says whether that is anything. `held` counts from the oldest packet in
    /// flight.
    pub fn find_lost(&mut self, held: &RankSet, poll_stamp: Option<u32>) -> bool {
        let covered = self.flight.len().min(POLL_SPAN as usize);
        // A packet that was sent twice may have arrived from its first sending, which therefore is all it proves.
        let newest = || (0..covered).rfind(|&index| held.contains(index as u32)).map(|at| self.flight[at].first_stamp);
        // A Gap that holds none of the packets in flight proves nothing.
        poll_stamp.or_else(newest).is_some_and(|proof| self.lose(covered, held, proof))
    }

    /// Takes all that is in flight for lost.
    pub fn lose_all(&mut self) {
        let proof = self.stamp();
        self.lose(self.flight.len(), &RankSet::new(), proof);
    }

    fn lose(&mut self, covered: usize, held: &RankSet, proof: u32) -> bool {
        let (known, base) = (self.lost.len(), self.base);
        for (index, flight) in (0..).zip(&mut self.flight).take(covered) {
            if !held.contains(index) && !flight.queued && precedes(flight.last_stamp, proof) {
                flight.queued = true;
                self.lost.push_back(base.wrapping_add(index));
            }
        }
        self.lost.make_contiguous().sort_unstable_by_key(|sequence| sequence.wrapping_sub(base));
        self.lost.len() > known
    }

    /// Writes the next lost packet again.
    pub fn resend(&mut self, copies: &RetransmitBuffer, space: &mut [u8]) -> Option<usize> {
        self.has_lost().then_some(())?;
        let index = self.lost.pop_front()?.wrapping_sub(self.base) as usize;
        let stamp = self.stamp();
        let flight = &mut self.flight[index];
        debug_assert!(flight.queued, "a packet is resent that was not found lost");
        (flight.queued, flight.last_stamp) = (false, stamp);
        let len = usize::from(flight.len);
        space[..len].copy_from_slice(&copies.packets[flight.copy as usize][..len]);
        Some(len)
    }
}

impl Receiver {
    pub fn new(window: u32) -> Self {
        Self { window: window.max(POLL_SPAN), expected: 0, early: BTreeMap::new() }
    }

    pub fn expected(&self) -> u32 {
        self.expected
    }

    pub fn has_gap(&self) -> bool {
        !self.early.is_empty()
    }

    /// Whether the packet is the next in order. One that is early is kept for [`Receiver::next_early`].
    #[inline]
    pub fn accept(&mut self, sequence: u32, packet: &[u8]) -> bool {
        let ahead = sequence.wrapping_sub(self.expected);
        if ahead == 0 {
            self.expected = self.expected.wrapping_add(1);
        } else if ahead < self.window {
            self.early.entry(sequence).or_insert_with(|| packet.into());
        }
        ahead == 0
    }

    /// Takes so many packets if they are the next in order, and none has come early.
    pub fn accept_all(&mut self, first: u32, count: usize) -> bool {
        let are_next = first == self.expected && !self.has_gap();
        self.expected = self.expected.wrapping_add(if are_next { count as u32 } else { 0 });
        are_next
    }

    /// A packet that came early and whose turn it now is.
    #[inline]
    pub fn next_early(&mut self) -> Option<Box<[u8]>> {
        if self.early.is_empty() {
            return None;
        }
        let packet = self.early.remove(&self.expected)?;
        self.expected = self.expected.wrapping_add(1);
        Some(packet)
    }

    /// The packets that came early, counted from the expected one, as far as a report reaches.
    pub fn held(&self) -> RankSet {
        let ahead = self.early.range(self.expected..).chain(self.early.range(..self.expected));
        ahead.map(|(sequence, _)| sequence.wrapping_sub(self.expected)).take_while(|&ahead| ahead < POLL_SPAN).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resent(sender: &mut Sender, copies: &RetransmitBuffer) -> Vec<u8> {
        let mut space = [0];
        std::iter::from_fn(|| sender.resend(copies, &mut space).map(|_| space[0])).collect()
    }

    #[test]
    fn only_proven_losses_are_resent_as_the_numbers_wrap() {
        let first = u32::MAX - 1;
        let mut copies = RetransmitBuffer::default();
        let mut sender = Sender { base: first, stamp: first, ..Sender::new(8) };
        let mut receiver = Receiver { expected: first, ..Receiver::new(8) };
        (0..5).for_each(|byte| sender.sent(&[byte], &mut copies));
        assert!(receiver.accept(first, &[0]));
        assert!(!receiver.accept(first.wrapping_add(3), &[3]));
        assert_eq!(sender.acknowledge(receiver.expected(), &mut copies), Some(1));
        assert_eq!(sender.acknowledge(first, &mut copies), None);

        let held = &receiver.held();
        let early_poll = sender.stamp();
        sender.find_lost(held, None);
        assert_eq!(resent(&mut sender, &copies), [1, 2], "packet 4 may still be on its way");
        sender.find_lost(held, Some(early_poll));
        assert_eq!(resent(&mut sender, &copies), [4], "1 and 2 were resent after that poll");

        assert!(receiver.accept(first.wrapping_add(1), &[1]) && receiver.accept(first.wrapping_add(2), &[2]));
        assert_eq!(receiver.next_early().as_deref(), Some(&[3][..]));
        assert_eq!(sender.acknowledge(first.wrapping_add(5), &mut copies), Some(4));
        assert!(copies.is_empty());
    }
}
