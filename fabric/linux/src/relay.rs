//! A switch between a process's real links and the accelerator inside it.

use genz_fabric::driver::PortStats;
use genz_fabric::switch::{Decision, Switch};
use genz_fabric::{Node, Time};
use genz_wire::Packet;
use genz_wire::frame::{HEADER_LEN, Packets};
use genz_wire::train::{self, Run};

use crate::DEFAULT_MTU;
use crate::device::{CACHE_LINE, first_frame};
use crate::ports::Traffic;
use crate::shaper::Shaper;

/// The longest train that the accelerator may write: two frames.
const TRAIN_BYTES: usize = 2 * DEFAULT_MTU as usize;
/// A longer train than this is sent from where it was written.
const COPIED_BYTES: usize = 8 << 10;

pub(crate) struct Relay {
    pub switch: Switch,
    /// The port of the accelerator inside the switch, and what that has sent.
    pub inner_port: Option<usize>,
    pub inner_sent: PortStats,
    /// Where the accelerator writes, behind room for a frame's header.
    space: Vec<u8>,
    /// The length of what it wrote last, if that was a train.
    last_train: usize,
}

impl Relay {
    pub fn new(switch: Switch, inner_port: Option<usize>) -> Self {
        let space = vec![0; CACHE_LINE + HEADER_LEN + TRAIN_BYTES];
        Self { switch, inner_port, inner_sent: PortStats::default(), space, last_train: 0 }
    }

    /// Relays packets that came in by port `from`. The accelerator is `inner`, unless it is dead or there is none.
    #[inline]
    pub fn forward(
        &mut self,
        now: Time,
        from: usize,
        run: Run,
        shaper: &mut Shaper,
        mut inner: Option<&mut impl Node>,
    ) {
        let inner_port = self.inner_port;
        let mut send = |port: usize| {
            if Some(port) != inner_port {
                return shaper.relay(now, port, run);
            }
            shaper.count(port, run.into());
            if let Some(accelerator) = &mut inner {
                run.trains().for_each(|train| accelerator.handle_train(now, train));
            }
        };
        match self.switch.route(from, run.first()) {
            Decision::Relay(port) => send(port),
            Decision::Copy(ports) => ports.iter().copied().for_each(send),
            Decision::Refuse(_) => shaper.refuse(from, run.count()),
        }
    }

    /// Relays the accelerator's next packet or train, if it has one, and gives its length.
    #[inline]
    pub fn transmit(&mut self, now: Time, shaper: &mut Shaper, inner: &mut impl Node) -> Option<usize> {
        let (from, start) = (self.inner_port?, first_frame(&self.space) + HEADER_LEN);
        let last = std::mem::take(&mut self.last_train);
        let is_readdressed = last > 0 && inner.poll_readdress(&mut self.space[start..][..last]);
        let bytes =
            if is_readdressed { last } else { inner.poll_transmit(now, &mut self.space[start..][..TRAIN_BYTES])? };
        let mut space = std::mem::take(&mut self.space);
        let written = &space[start..][..bytes];
        let load = Traffic { packets: train::count(written), bytes };
        load.add_to(&mut self.inner_sent);
        let long = Packet::new(written).ok().filter(|_| bytes > COPIED_BYTES);
        match long.map(|first| self.switch.route(from, first)) {
            Some(Decision::Relay(port)) if shaper.is_express(port) => {
                debug_assert!(bytes.is_multiple_of(load.packets), "the packets of a train have one size");
                shaper.count(port, load);
                shaper.ports.send_in_place(port, &mut space, start..start + bytes, bytes / load.packets);
            }
            _ => {
                let mut packets = Packets::new(written);
                while let Some(Ok(run)) = packets.next_run() {
                    self.forward(now, from, run, shaper, Some(inner));
                }
            }
        }
        (self.space, self.last_train) = (space, if load.packets > 1 { bytes } else { 0 });
        Some(bytes)
    }
}
