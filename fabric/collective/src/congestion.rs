//! How a sender slows down when its packets meet full queues (P26).

/// What a sender has learnt of the queues on its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Congestion {
    /// A switch set ECN on a packet.
    Mark,
    /// A packet was lost, on a fabric whose queues can overflow.
    Loss,
}

/// A limit on the packets in flight, below the window. It starts open, shrinks by a factor and grows by steps.
#[derive(Clone, Copy, Debug)]
pub struct CongestionWindow {
    limit: u32,
    /// What it gains in each round trip.
    step: u32,
    answered: u32,
    /// How many answers are still to come for packets that left before it last shrank.
    stale: u32,
}

impl CongestionWindow {
    /// The packets that may be in flight, within a window of `width`.
    #[inline]
    pub fn width(&self, width: u32) -> u32 {
        width.min(self.limit)
    }

    /// Takes a sign of congestion, with this many packets in flight. All those of one round trip count as one.
    pub fn shrink(&mut self, sign: Congestion, in_flight: u32) {
        if self.stale == 0 {
            let used = self.limit.min(in_flight).max(1);
            // A mark comes while the queue still has room, so a gentle cut keeps the link busy.
            let cut = if sign == Congestion::Mark { used.div_ceil(8) } else { used / 2 };
            *self = Self { limit: (used - cut).max(1), step: (used / 64).max(1), answered: 0, stale: in_flight };
        }
    }

    /// Notes answers.
    #[inline]
    pub fn grow(&mut self, answers: u32) {
        if self.stale > 0 {
            self.stale = self.stale.saturating_sub(answers);
        } else if self.limit < u32::MAX {
            self.answered += answers;
            if self.answered >= self.limit {
                (self.limit, self.answered) = (self.limit.saturating_add(self.step), 0);
            }
        }
    }
}

impl Default for CongestionWindow {
    fn default() -> Self {
        Self { limit: u32::MAX, step: 0, answered: 0, stale: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_shrinks_once_in_a_round_trip_and_then_grows_back() {
        let mut window = CongestionWindow::default();
        [Congestion::Loss, Congestion::Loss].into_iter().for_each(|sign| window.shrink(sign, 128));
        assert_eq!(window.width(1000), 64);
        [128, 64].into_iter().for_each(|answers| window.grow(answers));
        assert_eq!(window.width(1000), 66);
        window.shrink(Congestion::Mark, 64);
        assert_eq!((window.width(1000), window.width(10)), (56, 10));
    }
}
