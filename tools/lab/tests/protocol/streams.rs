//! Admission, the three movements, and retry.

use genz_collective::{CollectiveParams, Peer};
use genz_endpoint::Post;
use genz_fabric::Span;
use genz_fabric::driver::Config;
use genz_fabric::rng::Rng;
use genz_fabric::topology::Topology;
use genz_wire::collective::{Collective, Flow, Head, Kind, Transfer};
use genz_wire::{Class, GlobalId, Header, MAX_PACKET, Packet};

use crate::harness::{Bench, KINDS, bytes, expected, head, lossy, params, tree};

#[test]
fn p1_a_request_with_one_wrong_credential_changes_nothing() {
    let (mut bench, params) = (Bench::new("star:2"), params(Kind::AllReduce, 1));
    let mut genuine = Head { kind: Kind::AllReduce, responders: 1, ..Head::default() };
    params.stamp(&mut genuine);
    bench.plan.address(&mut genuine, 1, Peer::Parent);
    let forgeries = [
        Head { epoch: genuine.epoch + 1, ..genuine },
        Head { group: genuine.group + 1, ..genuine },
        Head { reqctxid: genuine.reqctxid + 1, ..genuine },
        Head { rspctxid: genuine.rspctxid + 1, ..genuine },
        Head { header: Header { akey: 9, ..genuine.header }, ..genuine },
        Head { header: Header { src: GlobalId(77), ..genuine.header }, ..genuine },
    ];
    for forged in forgeries {
        let mut space = [0; MAX_PACKET];
        let len = forged.encode(None, None, &[0xff; 4], &mut space);
        bench.inject("a0", &space[..len]);
    }
    bench.post_all(params);
    bench.expect_right(params);
    assert_eq!(bench.counters().rejected, 6);
}

#[test]
fn p2_collective_numbers_wrap_under_faults() {
    let first = u64::from(u32::MAX) - 10;
    let mut bench = Bench::with(tree(), lossy(1), |spec| spec.first_collective = first);
    for kind in KINDS.into_iter().cycle().take(27) {
        bench.post_all(params(kind, 70));
        bench.expect_right(params(kind, 70));
    }
}

#[test]
fn p3_more_collectives_than_lanes_each_get_their_own_result() {
    let mut bench = Bench::with(tree(), lossy(2), |spec| (spec.lanes, spec.window) = (2, 3));
    let all: Vec<CollectiveParams> = (0..18)
        .map(|index| CollectiveParams { root: index % 6, ..params(KINDS[index as usize % 9], 20 * index) })
        .collect();
    for rank in 0..6 {
        for (token, &params) in (0..).zip(&all) {
            bench.submit(rank, Post { token, ..bench.post_of(rank, params) });
        }
    }
    bench.settle();
    for rank in 0..6 {
        let completions = bench.take(rank);
        assert_eq!(completions.len(), all.len());
        for completion in completions {
            assert_eq!(completion.output.into_vec(), bytes(&expected(all[completion.token as usize], rank, 6)));
        }
    }
}

#[test]
fn p4_every_kind_is_right_for_any_size_root_and_length() {
    for (shape, root) in [("star:1", 0), ("star:2", 1), ("tree:2x2x2", 5), ("torus:3x3", 4)] {
        let mut bench = Bench::with(Topology::parse(shape).unwrap(), Config::default(), |spec| spec.window = 4);
        for (kind, count) in KINDS.into_iter().flat_map(|kind| [0, 1, 64, 65, 700].map(|count| (kind, count))) {
            let params = CollectiveParams { root, ..params(kind, count) };
            bench.post_all(params);
            bench.expect_right(params);
        }
        assert_eq!(bench.counters().retransmissions, 0);
    }
}

#[test]
fn p4_a_reduction_takes_two_packets_a_link_for_each_segment() {
    let mut bench = Bench::new("tree:2x3");
    let tap = bench.tap();
    bench.post_all(params(Kind::AllReduce, 640));
    bench.expect_right(params(Kind::AllReduce, 640));
    let reached = |name: &str| tap.lock().unwrap().iter().filter(|(to, _)| to == name).count();
    assert_eq!([reached("e0"), reached("a1"), reached("a0")], [10, 40, 20]);
}

#[test]
fn p5_a_repeated_request_counts_once_and_a_lost_result_comes_from_memory() {
    let (mut bench, params) = (Bench::new("star:3"), params(Kind::AllReduce, 3));
    let tap = bench.tap();
    bench.post_all_but(&[2], params);
    bench.run_for(Span::from_us(10));
    let requests: Vec<_> = tap.lock().unwrap().iter().filter(|(to, _)| to == "a0").cloned().collect();
    requests.iter().for_each(|(_, packet)| bench.inject("a0", packet));
    bench.lose_one("e1", |head| head.response);
    bench.post(2, params);
    bench.expect_right(params);
    assert_eq!((bench.counters().duplicates, bench.counters().retransmissions), (3, 1));
}

#[test]
fn p6_floats_are_added_in_tree_order_whoever_comes_first() {
    let values = [1e8f32, 1.0, -1e8, 1.0];
    for order in [[0, 1, 2, 3], [3, 1, 0, 2], [0, 2, 1, 3]] {
        let mut bench = Bench::new("star:4");
        for rank in order {
            let input = values[rank as usize].to_le_bytes().to_vec().into();
            bench.submit(rank, Post::new(bench.plan.id, 0, CollectiveParams::new(Kind::AllReduce, 1), input));
            bench.run_for(Span::from_us(5));
        }
        bench.settle();
        (0..4).for_each(|rank| assert_eq!(bench.take_one(rank).output.into_vec(), 1f32.to_le_bytes()));
    }
}

#[test]
fn p6_an_overflow_in_one_accelerator_reaches_every_caller() {
    let mut bench = Bench::new("tree:2x2");
    for (rank, value) in (0..).zip([f32::MAX, f32::MAX, 0.0, 0.0]) {
        let input = value.to_le_bytes().to_vec().into();
        bench.submit(rank, Post::new(bench.plan.id, 0, CollectiveParams::new(Kind::AllReduce, 1), input));
    }
    bench.settle();
    assert!((0..4).all(|rank| bench.take_one(rank).result.unwrap().overflow));
}

#[test]
fn p7_a_member_sends_one_window_and_no_more_while_another_is_late() {
    let mut bench = Bench::with(tree(), Config::default(), |spec| spec.window = 5);
    let tap = bench.tap();
    bench.post_all_but(&[0], params(Kind::AllReduce, 64_000));
    bench.run_for(Span::from_ms(1));
    let data = tap
        .lock()
        .unwrap()
        .iter()
        .filter(|(to, packet)| to == "a1" && head(packet).is_some_and(|head| !head.poll))
        .count();
    assert_eq!(data, 2 * 5);
}

#[test]
fn p7_a_fan_out_does_not_take_a_lane_that_still_awaits_a_result() {
    let mut bench = Bench::with(tree(), Config::default(), |spec| spec.lanes = 1);
    bench.lose_one("a2", |head| head.response);
    bench.post_all(params(Kind::Barrier, 0));
    bench.post_all(params(Kind::Broadcast, 10));
    bench.settle();
    assert!((0..6).all(|rank| bench.take(rank).iter().filter(|completion| completion.result.is_ok()).count() == 2));
}

#[test]
fn p8_only_the_roots_ch_calls_a_broadcasts_handlers() {
    for with_ch in [0, 3] {
        let (mut bench, params) = (Bench::with(tree(), lossy(3), |_| {}), params(Kind::Broadcast, 999));
        for rank in 0..6 {
            bench.submit(rank, Post { ch: rank == with_ch, ..bench.post_of(rank, params) });
        }
        assert!(bench.expect_right(params).into_iter().all(|done| done.result.unwrap().call_handler == (with_ch == 0)));
    }
}

#[test]
fn p10_one_lost_packet_costs_one_retransmission() {
    let cases = [
        (Kind::AllReduce, "a1", Flow::FanIn, false),
        (Kind::AllReduce, "a0", Flow::FanIn, false),
        (Kind::AllReduce, "a2", Flow::FanIn, true),
        (Kind::Broadcast, "e4", Flow::FanOut, false),
        (Kind::Broadcast, "a0", Flow::FanOut, true),
        (Kind::Broadcast, "e0", Flow::FanOut, true),
        (Kind::Gather, "a0", Flow::Addressed, true),
        (Kind::AllToAll, "e5", Flow::Addressed, false),
    ];
    for (kind, at, flow, response) in cases {
        let mut bench = Bench::new("tree:2x3");
        bench.lose_one(at, move |head| (head.flow, head.response, head.segment) == (flow, response, 2));
        bench.post_all(params(kind, 640));
        bench.expect_right(params(kind, 640));
        assert_eq!(bench.counters().retransmissions, 1, "{kind} at {at}");
    }
}

#[test]
fn p11_p12_a_late_member_causes_no_retransmission_and_no_delay() {
    for (kind, late) in KINDS.into_iter().flat_map(|kind| [(kind, 0), (kind, 4)]) {
        let (mut bench, params) = (Bench::new("tree:2x3"), params(kind, 640));
        bench.post_all_but(&[late], params);
        bench.run_for(Span::from_ms(500));
        bench.post(late, params);
        let last = bench.expect_right(params).iter().map(|completion| completion.done).max().unwrap();
        assert!(last.as_ns() < 500_030_000, "{kind} ended at {last}");
        assert_eq!(bench.counters().retransmissions, 0, "{kind}");
    }
}

#[test]
fn p21_every_transfer_moves_every_kind_by_its_own_opcode() {
    let kinds = [Kind::Broadcast, Kind::Scatter, Kind::Gather, Kind::AllGather, Kind::AllToAll];
    for (transfer, class) in
        [(Transfer::Read, Class::Read), (Transfer::Write, Class::Write), (Transfer::Ldm, Class::LdmRead)]
    {
        for (kind, faulty) in kinds.into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
            let mut bench =
                Bench::with(tree(), if faulty { lossy(4) } else { Config::default() }, |spec| spec.window = 20);
            let (tap, params) = (bench.tap(), CollectiveParams { transfer, root: 4, ..params(kind, 3_000) });
            bench.post_all(params);
            bench.expect_right(params);
            assert!(
                tap.lock()
                    .unwrap()
                    .iter()
                    .any(|(_, packet)| Packet::new(packet).is_ok_and(|packet| packet.class() == class))
            );
            assert_eq!(bench.counters().retransmissions > 0, faulty);
        }
    }
}

#[test]
fn p22_members_find_their_accelerator_whether_or_not_switches_replicate() {
    for (replicate, kind) in [true, false].into_iter().flat_map(|replicate| KINDS.map(|kind| (replicate, kind))) {
        let mut bench = Bench::with(tree(), Config { replicate, ..Config::default() }, |spec| spec.encapsulate = true);
        let tap = bench.tap();
        let wrapped = || {
            tap.lock()
                .unwrap()
                .drain(..)
                .filter(|(_, packet)| Packet::new(packet).unwrap().class() == Class::Encap)
                .count()
        };
        for first in [true, false] {
            bench.post_all(params(kind, 100));
            bench.expect_right(params(kind, 100));
            assert_eq!(wrapped() > 0, first);
        }
    }
}

/// A neighbour that sends nonsense with good CRCs may spoil its group's results, but must not bring a node down.
#[test]
fn no_packet_from_a_neighbour_causes_a_panic_or_a_hang() {
    for seed in 0..150 {
        let (mut bench, mut rng) = (Bench::patient("tree:2x2"), Rng::new(seed));
        let tap = bench.tap();
        let mut given = CollectiveParams { root: 1, ..params(KINDS[seed as usize % 9], 100) };
        if seed % 2 == 1 && given.reduces() {
            (given.skew, given.quorum) = (genz_wire::collective::Skew::TwoPhase, 2);
        }
        bench.post_all_but(&[3], given);
        bench.run_for(Span::from_us(100));
        let seen: Vec<_> = tap.lock().unwrap().iter().filter(|(to, _)| !to.starts_with('s')).cloned().collect();
        for _ in 0..200 {
            let (to, packet) = &seen[rng.below(seen.len() as u64) as usize];
            let mut packet = packet.clone();
            for _ in 0..=rng.below(3) {
                let at = 10 + rng.below(packet.len().min(72) as u64 - 10) as usize;
                packet[at] ^= if rng.below(4) == 0 { 0xff } else { 1 << rng.below(8) };
            }
            if let Ok(parsed) = Packet::new(&packet).and_then(Collective::parse) {
                let (mut space, descriptor, cause) = ([0; MAX_PACKET], parsed.descriptor(), parsed.cause());
                let len = parsed.head.encode(descriptor.as_ref(), cause.as_ref(), parsed.payload, &mut space);
                bench.inject(to, &space[..len]);
            }
        }
        bench.post(3, given);
        bench.run_for(crate::harness::TIMEOUT + Span::from_ms(1));
        (0..4).for_each(|rank| assert_eq!(bench.take(rank).len(), 1, "seed {seed}"));
    }
}
