//! What an endpoint or an accelerator counts.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// What a node has done, for reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// Packets sent.
    pub sent: u64,
    /// Packets received, damaged ones too.
    pub received: u64,
    /// Requests sent again because a poll showed that they, or their answers, were lost.
    pub retransmissions: u64,
    /// Polls of a silent peer, and repeats of a control message.
    pub polls: u64,
    /// Packets that had been seen before.
    pub duplicates: u64,
    /// Packets with a bad CRC or layout.
    pub damaged: u64,
    /// Packets from a stranger, or with a wrong context, epoch, access key or R-Key.
    pub rejected: u64,
    /// Trains of several packets that were received as one.
    pub trains_received: u64,
    /// Trains that every child of an accelerator brought whole, and that it combined as one.
    pub trains_combined: u64,
    /// Picoseconds that schedules have kept its busiest processor at work.
    pub busy_ps: u64,
    /// The most picoseconds that any channel has had a message to send and a full window.
    pub blocked_ps: u64,
}

impl Counters {
    /// Counts packets that have come, by whether they were sound and meant for something here.
    #[inline]
    pub fn arrived(&mut self, packets: usize, taken: genz_wire::Result<bool>) {
        self.received += packets as u64;
        self.trains_received += u64::from(packets > 1);
        match taken {
            Ok(true) => {}
            Ok(false) => self.rejected += packets as u64,
            Err(_) => self.damaged += packets as u64,
        }
    }
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        self.sent += other.sent;
        self.received += other.received;
        self.retransmissions += other.retransmissions;
        self.polls += other.polls;
        self.duplicates += other.duplicates;
        self.damaged += other.damaged;
        self.rejected += other.rejected;
        self.trains_received += other.trains_received;
        self.trains_combined += other.trains_combined;
        self.busy_ps = self.busy_ps.max(other.busy_ps);
        self.blocked_ps = self.blocked_ps.max(other.blocked_ps);
    }
}
