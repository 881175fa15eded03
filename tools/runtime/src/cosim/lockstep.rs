//! Drives one co-simulated node through virtual time.

use std::collections::VecDeque;
use std::fmt::Display;

use genz_fabric::Time;
use genz_scenario::{Error, Result};
use genz_wire::{MAX_PACKET, MIN_PACKET};

use super::{Completion, Cosim, CosimNode, Input, Join, Offer, Output};

/// The most packets that may wait to be taken. More are a node that sends faster than its link for ever.
const QUEUED_PACKETS: usize = 1 << 20;

/// A running node, and what it has sent. Dropping it ends a command, and all that the command started.
///
/// Every error names the node and the cause. After one, the node is of no further use.
pub struct Lockstep {
    name: String,
    node: Box<dyn CosimNode>,
    offer: Offer,
    now: Time,
    wake: Option<Time>,
    packets: VecDeque<(Time, Vec<u8>)>,
    completions: VecDeque<(Time, Completion)>,
}

impl Lockstep {
    /// Starts the node at time 0, in no group.
    pub fn start(cosim: &Cosim) -> Result<Self> {
        let name = cosim.node().to_owned();
        let node = cosim.start().map_err(|why| Error::run(format_args!("{name}: {why}")))?;
        let (offer, (now, wake, packets, completions)) = (node.offer(), Default::default());
        Ok(Self { name, node, offer, now, wake, packets, completions })
    }

    /// What it says that it can do.
    pub fn offer(&self) -> &Offer {
        &self.offer
    }

    /// Hands it the output of `genz plan`, and gives the number of those groups that it is in.
    pub fn join(&mut self, now: Time, plans: &str) -> Result<usize> {
        let unreadable = |why: String| Error::input(format_args!("the plan is not what `genz plan` writes: {why}"));
        let plans: serde_json::Value = serde_json::from_str(plans).map_err(|error| unreadable(error.to_string()))?;
        let joins = Join::all(&plans, &self.name).map_err(unreadable)?;
        let admitted = joins.iter().try_for_each(|join| self.offer.admit(join));
        admitted.map_err(|why| Error::input(format_args!("{}: {why}", self.name)))?;
        self.handle(now, Input::Plan(&plans.to_string()))?;
        joins.iter().try_for_each(|join| self.handle(now, Input::Join(join))).map(|()| joins.len())
    }

    /// Advances it to `now`, and then gives it an input, such as a packet.
    pub fn handle(&mut self, now: Time, input: Input<'_>) -> Result<()> {
        self.advance(now)?;
        self.step(now, input)
    }

    /// Wakes it at each of its deadlines up to `now`.
    pub fn advance(&mut self, now: Time) -> Result<()> {
        while let Some(wake) = self.wake.filter(|&wake| wake <= now) {
            self.step(wake, Input::Wake)?;
        }
        Ok(())
    }

    /// The next packet that it has sent, and when. Only the packet's length has been checked.
    pub fn poll_transmit(&mut self) -> Option<(Time, Vec<u8>)> {
        self.packets.pop_front()
    }

    /// The next collective that has ended at a member, and when.
    pub fn poll_completion(&mut self) -> Option<(Time, Completion)> {
        self.completions.pop_front()
    }

    /// When it next has something to do without an input.
    pub fn poll_deadline(&self) -> Option<Time> {
        self.wake
    }

    /// Whether every packet has been taken.
    pub(super) fn is_drained(&self) -> bool {
        self.packets.is_empty()
    }

    /// An error of this node's making.
    pub(super) fn blame(&self, why: impl Display) -> Error {
        Error::run(format_args!("{}, at {} ps: {why}", self.name, self.now.as_ps()))
    }

    fn step(&mut self, now: Time, input: Input<'_>) -> Result<()> {
        debug_assert!(now >= self.now, "virtual time never goes back");
        let mut output = Output::default();
        (self.now, self.wake) = (now, None);
        self.node.step(now, input, &mut output).map_err(|why| self.blame(why))?;
        let is_whole = |len: &usize| (MIN_PACKET..=MAX_PACKET).contains(len) && len.is_multiple_of(4);
        if let Some(len) = output.packets.iter().map(Vec::len).find(|len| !is_whole(len)) {
            let rule = format_args!("a packet is whole words, from {MIN_PACKET} to {MAX_PACKET} bytes");
            return Err(self.blame(format_args!("it sent {len} bytes, but {rule}")));
        } else if let Some(wake) = output.wake.filter(|&wake| wake <= now) {
            return Err(self.blame(format_args!("it waits until {} ps, which is not in the future", wake.as_ps())));
        } else if self.packets.len() > QUEUED_PACKETS {
            return Err(self.blame(format_args!("over {QUEUED_PACKETS} of its packets are waiting for its link")));
        }
        self.wake = output.wake.filter(|&wake| wake != Time::NEVER);
        self.packets.extend(output.packets.into_iter().map(|packet| (now, packet)));
        self.completions.extend(output.completions.into_iter().map(|completion| (now, completion)));
        Ok(())
    }
}
