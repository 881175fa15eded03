//! A co-simulated node as a port. The tester's waits are then virtual, and a member gets its posts from here.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use genz_collective::CollectiveParams;
use genz_fabric::{Span, Time};
use genz_runtime::cosim::{self, Cosim, Input, Lockstep, Offer};
use genz_wire::collective::{DataType, Kind, Op, Skew};
use genz_wire::{Packet, frame};

use super::{Feature, Post, TestPort};

/// A node that is played in lockstep.
pub struct LockstepPort {
    cosim: Cosim,
    plan: String,
    node: Lockstep,
    is_fresh: bool,
    /// The node's own time, and the port's when that was 0.
    now: Time,
    began: Duration,
    posts: Vec<cosim::Post>,
    posted: usize,
    results: BTreeMap<u32, cosim::Completion>,
}

impl LockstepPort {
    /// Starts the node. `plan` is what `genz plan` wrote.
    pub fn open(cosim: Cosim, plan: String) -> genz_lab::Result<Self> {
        let (mut node, (now, began, posts, posted, results)) = (Lockstep::start(&cosim)?, Default::default());
        node.join(Time::ZERO, &plan)?;
        Ok(Self { cosim, plan, node, is_fresh: true, now, began, posts, posted, results })
    }

    fn offer(&self) -> Option<&Offer> {
        Some(self.node.offer()).filter(|offer| **offer != Offer::default())
    }

    /// What its offer comes to, if it has made one.
    pub fn features(&self) -> Option<BTreeSet<Feature>> {
        let offer = self.offer()?;
        let runs = |kind, data_type, op| {
            offer.lacks(&CollectiveParams { data_type, op, ..CollectiveParams::new(kind, 1) }).is_none()
        };
        let (sums, has) =
            (|data_type, op| runs(Kind::AllReduce, data_type, op), |feature| offer.features.contains(&feature));
        let moves = |kind| offer.kinds.contains(&kind);
        let features = [
            (Feature::Operators, sums(DataType::I32, Op::Max) && sums(DataType::U32, Op::Xor)),
            (Feature::Floats, sums(DataType::F32, Op::Sum)),
            (Feature::AllTypes, offer.types.len() == DataType::ALL.len() && offer.ops.len() == Op::ALL.len()),
            (Feature::FanOut, moves(Kind::Broadcast) && moves(Kind::AllGather)),
            (Feature::Addressed, moves(Kind::Gather)),
            (Feature::Routes, moves(Kind::Reduce)),
            (Feature::Abort, has(cosim::Feature::Aborts)),
            (Feature::Mismatch, has(cosim::Feature::Mismatches)),
            (Feature::RollCall, has(cosim::Feature::Timeouts)),
            (Feature::Timeout, has(cosim::Feature::Timeouts)),
            (Feature::Pings, has(cosim::Feature::Failures)),
            (Feature::Skew, has(cosim::Feature::Skew)),
        ];
        Some(features.into_iter().filter(|&(_, is_offered)| is_offered).map(|(feature, _)| feature).collect())
    }

    /// The program posts each collective when the one before has ended.
    fn run_program(&mut self) -> io::Result<()> {
        while let Some((_, ended)) = self.node.poll_completion() {
            self.results.insert(ended.collective, ended);
        }
        let is_due = self.posted == 0 || self.results.contains_key(&self.posts[self.posted - 1].collective);
        let Some(post) = self.posts.get(self.posted).filter(|_| is_due) else { return Ok(()) };
        self.posted += 1;
        self.node.handle(self.now, Input::Post(post)).map_err(io::Error::other)?;
        self.run_program()
    }
}

impl TestPort for LockstepPort {
    fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        let packet = &bytes[frame::HEADER_LEN..];
        // One whose pcrc is wrong has no length but that of its words, less the frame's padding.
        let unpadded = packet.iter().rposition(|&byte| byte != 0).map_or(0, |last| (last + 1).next_multiple_of(4));
        let packet = Packet::new(packet).map_or(&packet[..unpadded], |packet| packet.bytes());
        self.node.handle(self.now, Input::Packet(packet)).map_err(io::Error::other)?;
        self.run_program()
    }

    fn receive(&mut self, until: Duration) -> io::Result<Option<Vec<u8>>> {
        let until = Time::ZERO + Span::from_ns(until.saturating_sub(self.began).as_nanos() as u64);
        loop {
            if let Some((_, packet)) = self.node.poll_transmit() {
                let header = Packet::new(&packet).map(|packet| packet.header()).unwrap_or_default();
                return Ok(Some(
                    [&frame::header(frame::mac(header.dst), frame::mac(header.src))[..], &packet].concat(),
                ));
            } else if self.now >= until {
                return Ok(None);
            }
            self.now = self.node.poll_deadline().map_or(until, |deadline| deadline.min(until));
            self.node.advance(self.now).map_err(io::Error::other)?;
            self.run_program()?;
        }
    }

    fn now(&self) -> Duration {
        self.began + Duration::from_nanos(self.now.as_ns())
    }

    fn restart(&mut self) -> io::Result<bool> {
        if !std::mem::take(&mut self.is_fresh) {
            let fresh = Self::open(self.cosim.clone(), self.plan.clone()).map_err(io::Error::other)?;
            *self = Self { is_fresh: false, began: self.now(), posts: std::mem::take(&mut self.posts), ..fresh };
        }
        self.run_program().map(|()| true)
    }

    fn is_virtual(&self) -> bool {
        true
    }

    fn load(&mut self, group: u32, posts: &[(u32, Post, usize)]) -> Result<(), String> {
        for (collective, Post { params, counts, ch, input, .. }, output_bytes) in posts {
            if params.skew != Skew::Wait || counts.is_some() {
                return Err("in lockstep a member's collectives have no skew mode and no uneven counts".into());
            } else if let Some(lack) = self.node.offer().lacks(params) {
                return Err(format!("the node does not offer {lack}; give a --scenario that keeps within its offer"));
            }
            let mut post = cosim::Post::default();
            (post.group, post.collective, post.output_bytes) = (group, *collective, *output_bytes);
            (post.kind, post.data_type, post.op, post.filter) =
                (params.kind, params.data_type, params.op, params.filter);
            (post.root, post.count, post.algorithm, post.transfer) =
                (params.root, params.count, params.algorithm, params.transfer);
            (post.ch, post.input) = (*ch == Some(true), input.as_deref().unwrap_or_default().into());
            self.posts.push(post);
        }
        Ok(())
    }

    fn offered_kinds(&self) -> Vec<Kind> {
        self.offer().map(|offer| offer.kinds.clone()).unwrap_or_default()
    }

    fn completion(&self, collective: u32) -> Option<&cosim::Completion> {
        self.results.get(&collective)
    }
}
