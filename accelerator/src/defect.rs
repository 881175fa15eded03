//! Bugs planted on purpose, to show that the checkers catch them.
//!
//! They stay outside the code that combines: they watch the requests go in, and spoil the sums that come out.

use std::collections::{BTreeMap, BTreeSet};

use genz_collective::GroupPlan;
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
    /// After a recovery, a neighbour's packet of the old epoch is taken for one of the new.
    OldEpoch,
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

    /// What a packet that was refused is taken for, by one of these vertices.
    pub fn mistake<'a, 'p>(
        &self,
        packet: &Collective<'a>,
        mut vertices: impl Iterator<Item = (&'p GroupPlan, u32)>,
    ) -> Option<Collective<'a>> {
        let (plan, vertex) = vertices.find(|(plan, _)| plan.id == packet.head.group && plan.handover.is_some())?;
        let peer = plan.neighbour(vertex, packet.head.header.src).filter(|_| self.defect == Defect::OldEpoch)?;
        let (mut packet, [ours, theirs]) =
            (*packet, [vertex, plan.peer(vertex, peer)].map(|at| plan.vertex(at).context));
        (packet.head.reqctxid, packet.head.rspctxid) =
            if packet.head.response { (ours, theirs) } else { (theirs, ours) };
        packet.head.epoch = plan.epoch;
        Some(packet)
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
            Defect::OldEpoch => return None,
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
