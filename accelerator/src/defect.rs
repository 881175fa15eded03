//! Bugs planted on purpose, to show that the checkers catch them.
//!
//! They stay outside the code that combines: they watch the requests go in, and spoil the sums that come out.

use std::collections::{BTreeMap, BTreeSet};

use genz_reduce::Reduction;
use genz_wire::collective::{Collective, Flow, Head};
use genz_wire::{GlobalId, MAX_PACKET, Packet};

/// A bug to plant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Defect {
    /// A repeated request is combined again.
    NoDuplicateCheck,
    /// Floats are added as they arrive, not in tree order.
    FloatsOnArrival,
}

/// A defect at work. It forgets nothing, so it suits only short runs.
pub struct Planted {
    defect: Defect,
    segments: BTreeMap<(u32, u16, u32, u16, u32), WrongSum>,
}

#[derive(Default)]
struct WrongSum {
    children: BTreeSet<GlobalId>,
    /// Of the repeats, or of the first copies in the order of their arrival.
    sum: Vec<u8>,
    has_left: bool,
}

impl Planted {
    pub fn new(defect: Defect) -> Self {
        Self { defect, segments: BTreeMap::new() }
    }

    /// Notes a packet that the accelerator has admitted.
    pub fn observe(&mut self, packet: &Collective<'_>) {
        let wants_repeats = self.defect == Defect::NoDuplicateCheck;
        let Some((wrong, reduction)) = self.segment_of(packet) else { return };
        if packet.head.response {
            // The parent's result is passed on as it is.
            wrong.sum.clear();
        } else if wrong.children.insert(packet.head.header.src) != wants_repeats && !wrong.has_left {
            reduction.combine(&mut wrong.sum, packet.payload);
            wrong.sum.extend(packet.payload.iter().skip(wrong.sum.len()));
        }
    }

    /// Spoils a packet that the accelerator has written, if that carries a sum.
    pub fn spoil(&mut self, written: &mut [u8]) -> Option<()> {
        let (defect, packet) = (self.defect, Collective::parse(Packet::new(written).ok()?).ok()?);
        let (wrong, reduction) = self.segment_of(&packet)?;
        wrong.has_left = true;
        let (mut sum, mut space) = (packet.payload.to_vec(), [0; MAX_PACKET]);
        match defect {
            Defect::NoDuplicateCheck => _ = reduction.combine(&mut sum, &wrong.sum),
            Defect::FloatsOnArrival => sum.iter_mut().zip(&wrong.sum).for_each(|(right, wrong)| *right = *wrong),
        }
        packet.head.encode(packet.descriptor().as_ref(), None, &sum, &mut space);
        written.copy_from_slice(&space[..written.len()]);
        Some(())
    }

    fn segment_of(&mut self, packet: &Collective<'_>) -> Option<(&mut WrongSum, Reduction)> {
        let Head { flow, poll, group, epoch, collective, phase, segment, data_type, op, .. } = packet.head;
        let reduction = Reduction::new(data_type?, op?, None).ok().filter(|_| flow == Flow::FanIn && !poll)?;
        Some((self.segments.entry((group, epoch, collective, phase, segment)).or_default(), reduction))
    }
}
