//! Host algorithms against theory, against accelerators and against LogGOPSim.

use std::fmt::Write;

use genz_lab::{Algorithm, Kind, Report};
use genz_schedule::algorithms::on_hosts;

use crate::{FAST, FAULTS, TIMING_ONLY, link_time_ns, run, run_goal, time_ns};

#[test]
fn every_algorithm_is_right_for_all_that_it_offers_with_and_without_faults() {
    let shapes = ["star:5", "tree:3x2 placement=random", "mesh:3x2", "torus:3x3 ranks=7", "star:1"];
    let mut cases = shapes.iter().cycle().zip([65, 0, 700, 1].iter().cycle()).zip(0..);
    for &kind in Kind::ALL {
        for algorithm in on_hosts(kind) {
            for faults in ["", FAULTS] {
                let ((shape, count), seed) = cases.next().unwrap();
                let filter = if kind.name().contains("map") { "filter=gt:0" } else { "" };
                let line = format!("{kind} algorithm={algorithm} topology={shape} count={count} seed={seed} {filter}");
                let report = run(&format!("{line} {faults}"));
                assert_eq!(report.workloads[0].path, algorithm.name());
                assert!(!faults.is_empty() || report.retransmissions == 0, "{line}");
            }
        }
    }
}

#[test]
fn a_tiled_ring_broadcast_takes_the_time_that_theory_gives() {
    for (ranks, tiles) in [(8, 1), (8, 16), (5, 64)] {
        let line =
            format!("broadcast algorithm=ring topology=star:{ranks} tiles={tiles} {FAST} {TIMING_ONLY} count=262144");
        let theory = link_time_ns(1 << 20, 100) * f64::from(tiles + ranks - 2) / f64::from(tiles);
        let ratio = time_ns(&line) / theory;
        assert!((0.97..1.03).contains(&ratio), "{ratio} times the theory: {line}");
    }
}

#[test]
fn a_multicast_chain_takes_no_longer_in_a_larger_group() {
    let time = |ranks| time_ns(&format!("broadcast algorithm=multicast-chain topology=star:{ranks} count=64"));
    assert_eq!(time(8), time(64));
}

#[test]
fn multitree_is_three_times_a_ring_on_a_torus() {
    let time =
        |name| time_ns(&format!("all-reduce algorithm={name} topology=torus:8x8 {FAST} {TIMING_ONLY} count=131072"));
    let gain = time("ring") / time("multitree");
    assert!(gain >= 3.0, "{gain}");
}

#[test]
fn accelerators_keep_a_link_busy_and_halve_a_rings_time() {
    let time = |name| time_ns(&format!("all-reduce algorithm={name} topology=star:16 {TIMING_ONLY} count=4194304"));
    let accelerated = time("accelerator");
    let (share, gain) = (link_time_ns(16 << 20, 100) / accelerated, time("ring") / accelerated);
    assert!((0.95..=1.0).contains(&share), "{share}");
    assert!(gain >= 1.75, "{gain}");
}

#[test]
fn accelerators_beat_every_host_algorithm_on_eight_bytes() {
    let time =
        |name| time_ns(&format!("all-reduce algorithm={name} topology=tree:8x16 count=2 delay=500ns overhead=1us"));
    let accelerated = time(Algorithm::Accelerator);
    for algorithm in on_hosts(Kind::AllReduce) {
        let gain = time(algorithm) / accelerated;
        assert!(gain > 2.1, "{gain} times {algorithm}");
    }
}

#[test]
fn accelerators_spare_endpoints_packets_and_switches_bytes() {
    let load = |name| {
        let Report { ranks, links, .. } = run(&format!("all-reduce algorithm={name} topology=tree:4x8 count=16384"));
        let trunks = links.iter().filter(|link| link.from.starts_with('s') && link.to.starts_with('s'));
        (ranks.iter().map(|rank| rank.packets).max().unwrap(), trunks.map(|link| link.bytes).sum::<u64>())
    };
    let (accelerated, ring) = (load("accelerator"), load("ring"));
    assert_eq!(accelerated.0, 2 * 256, "one packet each way for each segment");
    assert!(10 * ring.0 > 19 * accelerated.0 && 10 * ring.1 > 18 * accelerated.1, "{ring:?} and {accelerated:?}");
}

/// The times are those that LogGOPSim gives for the same patterns, as its Schedgen makes them.
#[test]
fn goal_schedules_end_when_loggopsim_says() {
    let powers = || (0..4).map(|bit| 1_u32 << bit);
    let children = move |rank, ranks| {
        powers().filter(move |&step| step > rank && rank + step < ranks).map(move |step| rank + step)
    };
    let parent = |rank: u32| rank.checked_ilog2().map(|bit| rank - (1 << bit));

    let broadcast = |rank| vec![(parent(rank).into_iter().collect(), children(rank, 16).collect())];
    let reduce = |rank| vec![(children(rank, 8).collect(), parent(rank).into_iter().collect())];
    let shifts = |rank: u32, ranks: u32, steps: Vec<u32>| {
        let from = [None].into_iter().chain(steps.iter().map(|step| Some((rank + ranks - step) % ranks)));
        let to = steps.iter().map(|step| Some((rank + step) % ranks)).chain([None]);
        from.zip(to).map(|(from, to)| (Vec::from_iter(from), Vec::from_iter(to))).collect()
    };
    check_goal(16, 8, 22_168.0, broadcast);
    check_goal(8, 1024, 34_914.0, reduce);
    check_goal(16, 8, 22_168.0, |rank| shifts(rank, 16, powers().collect()));
    check_goal(8, 4096, 420_980.0, |rank| shifts(rank, 8, vec![1; 14]));
}

/// In each of its `rounds` a rank receives from some ranks, and then sends to some.
fn check_goal(ranks: u32, bytes: u32, expected_ns: f64, rounds: impl Fn(u32) -> Vec<(Vec<u32>, Vec<u32>)>) {
    let mut text = format!("num_ranks {ranks}\n");
    for rank in 0..ranks {
        writeln!(text, "rank {rank} {{").unwrap();
        for (round, (senders, receivers)) in rounds(rank).iter().enumerate() {
            senders.iter().for_each(|from| writeln!(text, "r{round}_{from}: recv {bytes}b from {from}").unwrap());
            for to in receivers {
                writeln!(text, "s{round}_{to}: send {bytes}b to {to}").unwrap();
                senders.iter().for_each(|from| writeln!(text, "s{round}_{to} requires r{round}_{from}").unwrap());
            }
        }
        writeln!(text, "}}").unwrap();
    }
    let line = format!("barrier topology=star:{ranks} loggp=L=2500,o=1500,g=1000,G=6");
    let time_ns = run_goal(&line, &text).time_ns as f64;
    assert!((time_ns / expected_ns - 1.0).abs() <= 0.05, "{time_ns} ns against {expected_ns}");
}
