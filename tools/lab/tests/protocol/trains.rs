//! An accelerator does with a train just what it would do with its packets one at a time.

use std::ops::Range;
use std::sync::Arc;

use genz_accelerator::{Accelerator, Control};
use genz_collective::{CollectiveParams, Counters, GroupPlan, Peer, Segments};
use genz_fabric::driver::Config;
use genz_fabric::rng::Rng;
use genz_fabric::topology::Topology;
use genz_fabric::{Node, Time};
use genz_wire::collective::{DataType, Head, Kind};
use genz_wire::frame::Packets;
use genz_wire::{MAX_PACKET, MAX_PAYLOAD, Packet};

use crate::harness::{Bench, head};

const WINDOW: u32 = 12;
/// Their sums depend on the order, and some overflow.
const VALUES: [f32; 6] = [1.0, 1e-7, -3e7, 0.1, 3e7, 2e38];

/// Two accelerators at the same vertex. The first gets and writes trains, and the second single packets.
struct Twins([Accelerator; 2]);

impl Twins {
    fn new(plan: &Arc<GroupPlan>, vertex: u32) -> Self {
        Self([(); 2].map(|()| {
            let mut accelerator = Accelerator::default();
            accelerator.handle_control(Time::ZERO, Control::Join { plan: plan.clone(), vertex });
            accelerator
        }))
    }

    /// Checks that both react alike, and gives how many sums they sent.
    fn deliver(&mut self, bytes: &[u8], rng: &mut Rng) -> usize {
        let mut packets = Packets::new(bytes);
        while let Some(run) = packets.next_run().map(Result::unwrap) {
            run.trains().for_each(|train| self.0[0].handle_train(Time::ZERO, train));
            run.packets().for_each(|packet| self.0[1].handle_packet(Time::ZERO, packet.bytes()));
        }
        let [by_train, by_packet] = [(0, 8), (1, 1)].map(|(twin, most_room)| {
            let accelerator = &mut self.0[twin];
            let (is_idle, sent) = (accelerator.is_idle(), drain(accelerator, most_room, rng));
            let counters = Counters { trains_received: 0, trains_combined: 0, ..accelerator.counters() };
            (sent, is_idle, accelerator.waits(), counters, accelerator.poll_deadline())
        });
        assert_eq!(by_train, by_packet);
        by_train.0.iter().filter(|packet| head(packet).is_some_and(|head| !head.poll)).count()
    }
}

/// Each neighbour's packets in their order, through a port whose room varies and that only sometimes readdresses.
fn drain(accelerator: &mut Accelerator, most_room: u64, rng: &mut Rng) -> Vec<Vec<u8>> {
    let (mut sent, mut written) = (Vec::new(), Vec::new());
    loop {
        if !(rng.chance(0.5) && accelerator.poll_readdress(&mut written)) {
            written.resize(MAX_PACKET * (1 + rng.below(most_room) as usize), 0xaa);
            let Some(len) = accelerator.poll_transmit(Time::ZERO, &mut written) else { break };
            written.truncate(len);
        }
        sent.extend(Packets::new(&written).map(|packet| packet.unwrap().bytes().to_vec()));
    }
    sent.sort_by_key(|packet| Packet::new(packet).unwrap().header().dst);
    sent
}

fn encode(plan: &GroupPlan, (from, to): (u32, Peer), mut head: Head, payload: &[u8]) -> Vec<u8> {
    let mut space = [0; MAX_PACKET];
    plan.address(&mut head, from, to);
    let len = head.encode(None, None, payload, &mut space);
    space[..len].to_vec()
}

fn requests(plan: &GroupPlan, from: u32, head: Head, segments: Range<u32>, rng: &mut Rng) -> Vec<u8> {
    let head = Head { responders: rng.below(3) as u32, ch: rng.chance(0.2), invalid: rng.chance(0.1), ..head };
    let request = |segment| {
        let values = &VALUES[..VALUES.len() - usize::from(rng.chance(0.7))];
        let payload: Vec<u8> = (0..MAX_PAYLOAD / 4).flat_map(|_| rng.pick(values).to_le_bytes()).collect();
        encode(plan, (from, Peer::Parent), Head { segment, ..head }, &payload)
    };
    segments.flat_map(request).collect()
}

#[test]
fn p5_p6_trains_give_what_their_packets_would_in_any_order_cut_or_repeated() {
    let bench = Bench::with(Topology::parse("tree:2x4").unwrap(), Config::default(), |spec| spec.window = WINDOW);
    let plan = &bench.plan;
    let (mut sums, mut combined) = (0, 0);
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
                        bytes.extend(encode(plan, (other, Peer::Parent), poll, asked.bitmap()));
                    }
                    // The slot bank turns to its next collective, and refuses what it holds of this one.
                    6 => head.collective += plan.lanes,
                    _ => {}
                }
                sums += twins.deliver(&bytes, rng);
                sums += twins.deliver(&requests(plan, child, head, cut..round.end, rng), rng);
            }
            if let Some(parent) = plan.vertex(vertex).parent.filter(|_| rng.chance(0.7)) {
                let to = plan.neighbour(parent, plan.vertex(vertex).address).unwrap();
                let result = |segment| {
                    encode(plan, (parent, to), Head { segment, response: true, ..head }, &[segment as u8; MAX_PAYLOAD])
                };
                sums += twins.deliver(&round.clone().flat_map(result).collect::<Vec<_>>(), rng);
            }
        }
        combined += twins.0[0].counters().trains_combined;
    }
    assert!(sums > 5_000 && combined > 100, "only {sums} segments were finished, and {combined} trains combined");
}
