//! Retry without guessing (P10, P11).
//!
//! A timer cannot tell loss from queueing or lateness, so it never resends data. It sends a *poll*, a bitmap of the
//! unanswered segments. The poll travels behind them, so the responder's reply says for certain which ones it is not
//! working on, and only those are sent again.

use std::collections::{BTreeSet, VecDeque};

use genz_fabric::rng::mix;
use genz_fabric::{Span, Time};
use genz_wire::ack::Ack;
use genz_wire::collective::Head;
use serde::{Deserialize, Serialize};

use crate::ranks::CHUNK_RANKS;
use crate::{Congestion, CongestionWindow, RankSet};

/// The segments that one poll's bitmap covers. In a wider window, the rest wait for a later poll.
pub const POLL_SPAN: u32 = CHUNK_RANKS;

/// When a group's nodes poll and give up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timers {
    /// The silence before the first poll.
    pub poll: Span,
    /// The silence after which a node that is being asked counts as dead.
    pub give_up: Span,
    /// The longest that a rank stays in one collective.
    pub timeout: Span,
    /// Whether the links have limited buffers, so that a loss or a long silence is a reason to back off (P26).
    pub backs_off: bool,
    /// Whether only a death can lose a packet. Control messages find that, so polls about data thin out at once (P12).
    #[serde(default)]
    pub is_lossless: bool,
    /// Whether so many requesters share real processors that their polls alone could keep those busy (P12).
    #[serde(default)]
    pub is_crowded: bool,
}

/// The poll timer of one requester: a stream, a slot bank, a reader of memory, or a channel of either kind.
#[derive(Clone, Copy, Debug, Default)]
pub struct PollTimer {
    since: Time,
    /// When it last sent data or had any answer.
    active: Time,
    deadline: Option<Time>,
    /// Sets its pauses apart from those of other requesters that lost their packets in the same queue.
    salt: u32,
    /// Whether the peer may be waiting for a late member, which is no reason to back off quickly.
    is_patient: bool,
}

/// A requester's view of requests `0..total`, of which a window's worth may be unanswered.
#[derive(Debug, Default)]
pub struct Window {
    total: u32,
    /// The oldest unanswered request.
    base: u32,
    /// The state of each request from `base` on that has been sent.
    flight: VecDeque<RequestState>,
    again: BTreeSet<u32>,
    congestion: CongestionWindow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RequestState {
    Sent,
    Lost,
    Answered,
}

/// The question in a poll, or the reply to it: a set of segments from `first` on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Segments {
    /// The packet's `segment`.
    pub first: u32,
    /// Its payload: offsets from `first`.
    pub offsets: RankSet,
}

impl Timers {
    /// Timers that first poll after `poll`, which should be a few idle round trips.
    pub fn new(poll: Span, timeout: Span) -> Self {
        let poll = poll.max(Span::from_ns(1));
        Self {
            poll,
            give_up: (timeout / 4).min(Span::from_ms(5_000)).max(poll * 8),
            timeout,
            backs_off: false,
            is_lossless: false,
            is_crowded: false,
        }
    }

    /// The pause before the next poll, after `waited` without progress (P12).
    ///
    /// It grows slowly: with doubling, members that wait for each other's losses drive each other's timers up. The cap
    /// gives a peer hundreds of chances to answer before it is given up.
    pub fn backoff(&self, waited: Span) -> Span {
        (waited / 16).min(self.give_up / 256).max(self.poll)
    }

    /// How long a member waits in a collective before, and between, checks that everyone is alive (P17).
    pub fn ping_interval(&self) -> Span {
        (self.give_up / 4).max(self.poll)
    }

    /// How long a member waits before it has everyone checked one last time, so that a recent death is still named.
    pub fn last_call(&self) -> Span {
        (self.overdue() - self.last_call_give_up() * 2).max(self.timeout / 2)
    }

    /// How long a member waits before it asks for an abort, which then has time to arrive within the timeout (P16).
    pub fn overdue(&self) -> Span {
        self.timeout - (self.timeout / 256).max(self.poll * 16).min(self.timeout / 4)
    }

    /// In place of `give_up` from the last call on.
    pub fn last_call_give_up(&self) -> Span {
        (self.timeout / 32).max(self.poll * 8).min(self.give_up)
    }
}

impl PollTimer {
    /// The timer of a requester whose peer may be late.
    pub fn patient(salt: u32) -> Self {
        Self { salt, is_patient: true, ..Self::default() }
    }

    /// The timer of a requester whose peer answers at once.
    pub fn prompt(salt: u32) -> Self {
        Self { salt, ..Self::default() }
    }

    /// Starts the timer unless it is running.
    #[inline]
    pub fn arm(&mut self, now: Time, timers: &Timers) {
        if self.deadline.is_none() {
            self.progress(now, timers, true);
        }
    }

    /// Notes an answer: the timer starts afresh if more are `awaited`, and stops if not.
    #[inline]
    pub fn progress(&mut self, now: Time, timers: &Timers, awaited: bool) {
        (self.since, self.active, self.deadline) = (now, now, awaited.then_some(now + timers.poll));
    }

    /// Notes a packet sent, or news of a loss. Where queues overflow that is no progress, and the pauses go on growing.
    #[inline]
    pub fn activity(&mut self, now: Time, timers: &Timers) {
        match self.deadline {
            Some(_) if timers.backs_off => {
                self.active = now;
                self.deadline = Some(now + self.pause(now, timers));
            }
            _ => self.progress(now, timers, true),
        }
    }

    /// Whether a poll is due. If so, the timer is set for the next one.
    pub fn expired(&mut self, now: Time, timers: &Timers) -> bool {
        let due = self.deadline.is_some_and(|deadline| deadline <= now);
        if due {
            self.deadline = Some(now + self.pause(now, timers));
        }
        due
    }

    fn pause(&self, now: Time, timers: &Timers) -> Span {
        let waited = now - self.since;
        let usual = if timers.is_crowded && self.is_patient {
            // Only control messages give a peer up, so these polls need not leave it many chances.
            (waited / 2).min(timers.give_up / 8).max(timers.poll)
        } else {
            timers.backoff(waited)
        };
        if timers.is_lossless && self.is_patient {
            return (waited * 7).max(timers.poll);
        } else if !timers.backs_off {
            return usual;
        }
        // Polls share the queue that lost the data, so they must thin out quickly, and not all come at once.
        // A peer that has long been silent must have many chances to answer before it is given up.
        let is_eager = self.is_patient || now - self.active > timers.give_up / 4;
        let pause = if is_eager { usual } else { (waited / 4).min(timers.give_up / 8).max(timers.poll) };
        let pause = pause.as_ps();
        Span::from_ps(pause / 2 + 1 + mix(now.as_ps() ^ mix(self.salt.into())) % pause)
    }

    /// When it last had news, or began to wait, if it waits.
    pub fn since(&self) -> Option<Time> {
        self.deadline.map(|_| self.since)
    }

    /// When the next poll is due.
    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        self.deadline
    }
}

impl Window {
    /// Nothing sent yet.
    pub fn new(total: u32) -> Self {
        Self { total, ..Self::default() }
    }

    /// The oldest lost request, to send again, unless congestion holds it back.
    #[inline]
    pub fn next_lost(&mut self) -> Option<u32> {
        while let Some(&index) = self.again.first() {
            if index.saturating_sub(self.base) >= self.width(u32::MAX) {
                break;
            }
            self.again.pop_first();
            if self.shift(index, RequestState::Lost, RequestState::Sent) {
                return Some(index);
            }
        }
        None
    }

    /// How much of a window of `width` congestion leaves.
    #[inline]
    pub fn width(&self, width: u32) -> u32 {
        self.congestion.width(width)
    }

    /// Narrows the window.
    pub fn slow_down(&mut self, sign: Congestion) {
        self.congestion.shrink(sign, self.flight.len() as u32);
    }

    /// The unanswered requests that the answer to `index` has overtaken, where every `stride`th takes the same path.
    #[inline]
    pub fn overtaken(&self, index: u32, stride: u32) -> impl Iterator<Item = u32> {
        let earlier = std::iter::successors(index.checked_sub(stride), move |index| index.checked_sub(stride));
        earlier.take_while(|index| self.flight.get(index.wrapping_sub(self.base) as usize) == Some(&RequestState::Sent))
    }

    /// The next new request, if fewer than `width` lie between it and the oldest unanswered one (P3).
    #[inline]
    pub fn next_new(&mut self, width: u32) -> Option<u32> {
        let index = self.upcoming();
        (index < self.total && index - self.base < self.width(width)).then(|| {
            self.flight.push_back(RequestState::Sent);
            index
        })
    }

    /// The first request that has not been sent.
    #[inline]
    pub fn upcoming(&self) -> u32 {
        self.base + self.flight.len() as u32
    }

    /// The least width that takes no more rounds than `width` does.
    #[inline]
    pub fn evenly(&self, width: u32) -> u32 {
        if self.total <= width { width } else { self.total.div_ceil(self.total.div_ceil(width)) }
    }

    /// How many more new requests [`Self::next_new`] would give.
    #[inline]
    pub fn room(&self, width: u32) -> u32 {
        self.width(width).min(self.total - self.base).saturating_sub(self.flight.len() as u32)
    }

    /// Takes that many new requests at once.
    #[inline]
    pub fn take_new(&mut self, count: usize) {
        debug_assert!(count <= self.room(u32::MAX) as usize, "more requests are sent than there is room for");
        self.flight.resize(self.flight.len() + count, RequestState::Sent);
    }

    /// Whether `index` has been sent and not answered.
    #[inline]
    pub fn awaits(&self, index: u32) -> bool {
        self.flight.get(index.wrapping_sub(self.base) as usize).is_some_and(|&state| state != RequestState::Answered)
    }

    /// Records the answer to `index`, and says whether it was awaited.
    #[inline]
    pub fn answer(&mut self, index: u32) -> bool {
        let awaited = self.awaits(index);
        if awaited {
            self.congestion.grow(1);
            self.flight[(index - self.base) as usize] = RequestState::Answered;
            while self.flight.front() == Some(&RequestState::Answered) {
                self.flight.pop_front();
                self.base += 1;
            }
        }
        awaited
    }

    /// Records the answers to `count` requests from `first` on, if those are the oldest and none has had one.
    #[inline]
    pub fn answer_oldest(&mut self, first: u32, count: usize) -> bool {
        let awaited = self.flight.iter().take(count).filter(|&&state| state != RequestState::Answered).count();
        let are_oldest = first == self.base && awaited == count && count > 0;
        if are_oldest {
            self.flight.drain(..count - 1);
            self.congestion.grow(count as u32 - 1);
            self.base += count as u32 - 1;
            self.answer(self.base);
        }
        are_oldest
    }

    /// Queues `index` to be sent again, unless it has been answered meanwhile.
    pub fn lose(&mut self, index: u32, timers: &Timers) {
        if self.shift(index, RequestState::Sent, RequestState::Lost) {
            self.again.insert(index);
            if timers.backs_off {
                self.slow_down(Congestion::Loss);
            }
        }
    }

    /// The requests that are on their way or being worked on, in rising order.
    pub fn in_flight(&self) -> impl Iterator<Item = u32> + '_ {
        (self.base..).zip(&self.flight).filter(|&(_, &state)| state == RequestState::Sent).map(|(index, _)| index)
    }

    /// Whether any request has been sent and not answered.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        !self.flight.is_empty()
    }

    /// Whether every request has been answered.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.base == self.total
    }

    fn shift(&mut self, index: u32, from: RequestState, to: RequestState) -> bool {
        let state = self.flight.get_mut(index.wrapping_sub(self.base) as usize);
        state.filter(|state| **state == from).map(|state| *state = to).is_some()
    }
}

impl Segments {
    /// A poll for these segments, or `None` if there are none. Any beyond one bitmap wait for a later poll.
    pub fn of(segments: &[u32]) -> Option<Self> {
        let first = *segments.iter().min()?;
        let offsets = segments.iter().map(|segment| segment - first).filter(|&offset| offset < POLL_SPAN).collect();
        Some(Self { first, offsets })
    }

    /// The reply to a poll: those of its segments that are not `held`.
    pub fn not_held(poll: &Head, bitmap: &[u8], held: impl Fn(u32) -> bool) -> Self {
        let offsets = super::ranks::bits(bitmap).filter(|&offset| !held(poll.segment.wrapping_add(offset))).collect();
        Self { first: poll.segment, offsets }
    }

    /// The segments that a poll, or the reply to one, names.
    pub fn named<'a>(head: &Head, bitmap: &'a [u8]) -> impl Iterator<Item = u32> + use<'a> {
        let first = head.segment;
        super::ranks::bits(bitmap).map(move |offset| first.wrapping_add(offset))
    }

    /// The payload.
    pub fn bitmap(&self) -> &[u8] {
        self.offsets.chunk(0)
    }
}

/// Encodes the Standalone Acknowledgment that stands in for `response`, which is already addressed.
pub fn acknowledge(response: &Head, reason: u8, space: &mut [u8]) -> usize {
    Ack { header: response.header, reason, next: Some(response.ack_next()) }.encode(space)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_slides_only_past_its_oldest_request() {
        let mut window = Window::new(5);
        let sent: Vec<_> = std::iter::from_fn(|| window.next_new(3)).collect();
        assert_eq!(sent, [0, 1, 2]);
        assert!(window.answer(1) && !window.answer(1) && !window.answer(4));
        assert_eq!(window.next_new(3), None);
        assert!(window.answer(0));
        assert_eq!((window.next_new(3), window.next_new(3), window.next_new(3)), (Some(3), Some(4), None));
    }

    #[test]
    fn a_lost_request_is_resent_once_and_not_at_all_if_its_answer_comes() {
        let mut window = Window::new(2);
        while window.next_new(2).is_some() {}
        [0, 1, 1].into_iter().for_each(|index| window.lose(index, &Timers::new(Span::ZERO, Span::ZERO)));
        window.answer(0);
        assert_eq!((window.next_lost(), window.next_lost()), (Some(1), None));
    }

    fn polls_in(wait: Span, timers: Timers, mut poll_timer: PollTimer) -> u32 {
        let mut polls = 0;
        poll_timer.arm(Time::ZERO, &timers);
        while let Some(now) = poll_timer.deadline().filter(|&now| now < Time::ZERO + wait) {
            polls += u32::from(poll_timer.expired(now, &timers));
        }
        polls
    }

    #[test]
    fn a_second_of_lateness_costs_few_polls() {
        let timers = Timers::new(Span::from_us(50), Span::from_ms(30_000));
        let polls = polls_in(Span::from_ms(1_000), timers, PollTimer::patient(0));
        assert!((100..200).contains(&polls), "{polls}");
    }

    #[test]
    fn in_a_crowd_polls_thin_out_unless_their_silence_means_death() {
        let timers = Timers { is_crowded: true, ..Timers::new(Span::from_ms(25), Span::from_ms(30_000)) };
        let polls = |poll_timer| polls_in(Span::from_ms(5_000), timers, poll_timer);
        assert_eq!((polls(PollTimer::patient(0)), polls(PollTimer::prompt(0))), (15, 199));
    }
}
