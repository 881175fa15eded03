//! An accelerator does with a train just what it would do with its packets one at a time.

use std::ops::Range;
use std::sync::Arc;

use genz_accelerator::{Accelerator, Control};
use genz_collective::{CollectiveParams, GroupPlan, Peer, Segments};
use genz_fabric::driver::Config;
use genz_fabric::rng::Rng;
use genz_fabric::topology::Topology;
use genz_fabric::{Node, Time};
use genz_wire::collective::{DataType, Head, Kind};
use genz_wire::frame::Packets;
use genz_wire::{MAX_PACKET, MAX_PAYLOAD};

use crate::harness::{Bench, head};

const WINDOW: u32 = 12;
/// Their sums depend on the order, and some overflow.
const VALUES: [f32; 6] = [1.0, 1e-7, -3e7, 0.1, 3e7, 2e38];

/// Two accelerators in the same seat. The first gets trains, and the second single packets.
struct Twins([Accelerator; 2]);

impl Twins {
    fn new(plan: &Arc<GroupPlan>, vertex: u32) -> Self {
        Self([(); 2].map(|()| {
            let mut accelerator = Accelerator::new();
            accelerator.handle_control(Time::ZERO, Control::Join { plan: plan.clone(), vertex });
            accelerator
        }))
    }

    /// Checks that both react alike, and gives how many sums they sent.
    fn deliver(&mut self, bytes: &[u8]) -> usize {
        let mut packets = Packets::new(bytes);
        while let Some(run) = packets.next_run().map(Result::unwrap) {
            run.trains().for_each(|train| self.0[0].handle_train(Time::ZERO, train));
            run.packets().for_each(|packet| self.0[1].handle_packet(Time::ZERO, packet.bytes()));
        }
        let [by_train, by_packet] = self.0.each_mut().map(|accelerator| {
            let (is_idle, mut space) = (accelerator.is_idle(), [0; MAX_PACKET]);
            let next = || accelerator.poll_transmit(Time::ZERO, &mut space).map(|len| space[..len].to_vec());
            let sent: Vec<_> = std::iter::from_fn(next).collect();
            (sent, is_idle, accelerator.waits(), accelerator.counters(), accelerator.poll_deadline())
        });
        assert_eq!(by_train, by_packet);
        by_train.0.iter().filter(|packet| head(packet).is_some_and(|head| !head.poll)).count()
    }
}

fn encode(plan: &GroupPlan, from: u32, mut head: Head, payload: &[u8]) -> Vec<u8> {
    let mut space = [0; MAX_PACKET];
    plan.address(&mut head, from, Peer::Parent);
    let len = head.encode(None, None, payload, &mut space);
    space[..len].to_vec()
}

fn requests(plan: &GroupPlan, from: u32, head: Head, segments: Range<u32>, rng: &mut Rng) -> Vec<u8> {
    let head = Head { responders: rng.below(3) as u32, ch: rng.chance(0.2), invalid: rng.chance(0.1), ..head };
    let request = |segment| {
        let values = &VALUES[..VALUES.len() - usize::from(rng.chance(0.7))];
        let payload: Vec<u8> = (0..MAX_PAYLOAD / 4).flat_map(|_| rng.pick(values).to_le_bytes()).collect();
        encode(plan, from, Head { segment, ..head }, &payload)
    };
    segments.flat_map(request).collect()
}

#[test]
fn p5_p6_trains_give_what_their_packets_would_in_any_order_cut_or_repeated() {
    let bench = Bench::with(Topology::parse("tree:2x4").unwrap(), Config::default(), |spec| spec.window = WINDOW);
    let plan = &bench.plan;
    let mut sums = 0;
    for seed in 0..300 {
        let rng = &mut Rng::new(seed);
        let vertex = plan.size() + rng.below(plan.accelerators.len() as u64) as u32;
        let (mut twins, mut children) = (Twins::new(plan, vertex), plan.vertex(vertex).children.clone());
        let mut head = Head { kind: Kind::AllReduce, ..Head::default() };
        let data_type = *rng.pick(&[DataType::F32, DataType::F32, DataType::I32]);
        CollectiveParams { data_type, ..CollectiveParams::new(Kind::AllReduce, 1 << 20) }.stamp(&mut head);
        let mut round = 0..0;
        for _ in 0..6 {
            round = round.end..round.end + 2 + rng.below(WINDOW.into()) as u32;
            rng.shuffle(&mut children);
            for &child in &children {
                let cut = if rng.chance(0.15) { round.start + rng.below(round.len() as u64) as u32 } else { round.end };
                let stray = rng.below(u64::from(round.end + WINDOW)) as u32;
                let other = *rng.pick(&children);
                let mut bytes = requests(plan, child, head, round.start..cut, rng);
                match rng.below(20) {
                    0 => bytes.extend(requests(plan, other, head, round.clone(), rng)),
                    1 => bytes.extend(requests(plan, other, head, stray..stray + 1 + rng.below(4) as u32, rng)),
                    2..6 => {
                        let asked = Segments::of(&[round.start, round.end - 1, round.end]).unwrap();
                        let poll = Head { poll: true, segment: asked.first, ..head };
                        bytes.extend(encode(plan, other, poll, asked.bitmap()));
                    }
                    // The lane turns to its next collective, and refuses what it holds of this one.
                    6 => head.collective += plan.lanes,
                    _ => {}
                }
                sums += twins.deliver(&bytes);
                sums += twins.deliver(&requests(plan, child, head, cut..round.end, rng));
            }
        }
    }
    assert!(sums > 5_000, "only {sums} segments were finished");
}
