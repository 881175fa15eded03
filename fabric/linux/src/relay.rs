//! A switch between a process's real links and the accelerator inside it.

use genz_fabric::driver::PortStats;
use genz_fabric::switch::{Decision, Switch};
use genz_fabric::{Node, Time};
use genz_wire::frame::{HEADER_LEN, Packets};
use genz_wire::train::{self, Run};
use genz_wire::{MAX_PACKET, Packet};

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
    /// What the switch holds of its packets, where there are credits.
    inner_buffer: u64,
    /// Where the accelerator writes, behind room for a frame's header.
    space: Vec<u8>,
    /// The length of what it wrote last, if that was a train.
    last_train: usize,
}

impl Relay {
    pub fn new(switch: Switch, inner_port: Option<usize>, inner_buffer: Option<u64>) -> Self {
        let space = vec![0; CACHE_LINE + HEADER_LEN + TRAIN_BYTES];
        Self {
            switch,
            inner_port,
            inner_sent: PortStats::default(),
            inner_buffer: inner_buffer.unwrap_or(u64::MAX),
            space,
            last_train: 0,
        }
    }

    /// Relays packets that came in by port `from`. The accelerator is `inner`, unless it is dead or there is none.
    #[inline]
    pub fn forward(&mut self, now: Time, from: usize, run: Run, shaper: &mut Shaper, inner: Option<&mut impl Node>) {
        let chosen;
        let ports = match self.switch.route(from, run.first()) {
            Decision::Relay(port) => {
                chosen = [self.switch.adapt(now, run.bytes(), port, |port| shaper.queued(now, port))];
                &chosen[..]
            }
            Decision::Copy(ports) => ports,
            Decision::Refuse(_) => {
                shaper.refuse(from, run.count());
                &[]
            }
        };
        let inner_port = self.inner_port.filter(|port| ports.contains(port));
        // With credits, each packet holds its own room in the buffer.
        let step = if shaper.credits.is_some() { run.size() } else { run.bytes().len() };
        for packets in run.bytes().chunks(step) {
            let hold = shaper.credits.as_mut().map(|credits| credits.queues.admit(from, run.first().header().vc, step));
            for &port in ports.iter().filter(|&&port| Some(port) != inner_port) {
                shaper.relay(now, port, packets, run.size(), hold);
            }
            shaper.credits.iter_mut().zip(hold).for_each(|(credits, hold)| credits.queues.release(hold));
        }
        if let Some(port) = inner_port {
            shaper.count(port, run.into());
            inner
                .into_iter()
                .for_each(|accelerator| run.trains().for_each(|train| accelerator.handle_train(now, train)));
        }
    }

    /// Relays the accelerator's next packet or train, if it has one, and gives its length.
    #[inline]
    pub fn transmit(&mut self, now: Time, shaper: &mut Shaper, inner: &mut impl Node) -> Option<usize> {
        let (from, start) = (self.inner_port?, first_frame(&self.space) + HEADER_LEN);
        if shaper.credits.as_ref().is_some_and(|credits| credits.queues.held(from) > self.inner_buffer) {
            return None;
        }
        let (last, room) =
            (std::mem::take(&mut self.last_train), if shaper.credits.is_some() { MAX_PACKET } else { TRAIN_BYTES });
        let is_readdressed = last > 0 && inner.poll_readdress(&mut self.space[start..][..last]);
        let bytes = if is_readdressed { last } else { inner.poll_transmit(now, &mut self.space[start..][..room])? };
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
