//! The algorithms that accelerators are compared with, against their textbook formulas and against each other.

use genz_fabric::rng::mix;
use genz_lab::{Algorithm, Kind};
use genz_schedule::algorithms::on_hosts;

use crate::{FAULTS, TIMING_ONLY, link_time_ns, run, time_ns};

/// The endpoints in each server of a rail topology.
const SERVER: f64 = 4.0;

/// An algorithm's time among `k` ranks is so many one-way trips, plus so many times the vector's time on one link.
fn textbook(algorithm: Algorithm, k: f64) -> (f64, f64) {
    let (log, ring) = (k.log2(), 2.0 * (k - 1.0) / k);
    let servers = k / SERVER;
    match algorithm {
        Algorithm::Accelerator => (1.0, 1.0),
        // A member that has nothing to add to a segment still sends its header.
        Algorithm::Nvls => (2.0, 1.0 + 1.0 / k + (1.0 - 1.0 / k) * 40.0 / 296.0),
        Algorithm::Ring => (2.0 * (k - 1.0), ring),
        // On a star, each of MultiTree's trees has one level.
        Algorithm::Direct | Algorithm::MultiTree => (2.0, ring),
        Algorithm::Rabenseifner => (2.0 * log, ring),
        Algorithm::RecursiveDoubling => (log, log),
        Algorithm::Binomial => (2.0 * log, 2.0 * log),
        Algorithm::DoubleTree => (2.0 * log, 2.0),
        Algorithm::Hierarchical => (2.0 * (SERVER - 1.0) + 2.0 * (servers - 1.0), ring),
        Algorithm::HierarchicalAccelerator => (2.0 * (SERVER - 1.0) + 1.0, (2.0 * (SERVER - 1.0) + 1.0) / SERVER),
        Algorithm::Dissemination => (log, 0.0),
        Algorithm::MulticastChain => (2.0, 2.0),
        other => panic!("{other} has no formula"),
    }
}

#[test]
fn every_algorithm_keeps_to_its_textbook_latency_and_bandwidth() {
    let mut draws = (0..).map(mix);
    let mut draw = |choices: &[u32]| choices[draws.next().unwrap() as usize % choices.len()];
    for &algorithm in Algorithm::ALL.iter().filter(|&&algorithm| algorithm != Algorithm::Best) {
        let kind = match algorithm {
            Algorithm::Dissemination => Kind::Barrier,
            Algorithm::MulticastChain => Kind::Broadcast,
            _ => Kind::AllReduce,
        };
        let has_servers = matches!(algorithm, Algorithm::Hierarchical | Algorithm::HierarchicalAccelerator);
        for _ in 0..2 {
            let ranks = draw(if has_servers { &[8, 16] } else { &[4, 8, 16] });
            let (gbps, delay_ns, count) = (draw(&[25, 100, 400]), draw(&[2_000, 7_000]), draw(&[800_000, 1 << 20]));
            let shape = if has_servers { format!("rail:{}x{SERVER}", ranks / 4) } else { format!("star:{ranks}") };
            let (trips, vectors) = textbook(algorithm, ranks.into());
            let check = |count: u32, delay_ns: u32| {
                let links =
                    format!("rate={gbps}Gb/s local-rate={gbps}Gb/s delay={delay_ns}ns local-delay={delay_ns}ns");
                let line = format!("{kind} algorithm={algorithm} topology={shape} {links} count={count} {TIMING_ONLY}");
                let vector_ns = link_time_ns(4 * u64::from(count), gbps);
                let ratio = time_ns(&line) / (trips * 2.0 * f64::from(delay_ns) + vectors * vector_ns);
                assert!((0.9..=1.1).contains(&ratio), "{ratio} times the formula: {line}");
            };
            check(ranks, delay_ns);
            if kind != Kind::Barrier {
                check(count, 10);
            }
        }
    }
}

#[test]
fn best_is_as_fast_as_any_host_algorithm() {
    for case in ["topology=tree:3x4 count=2", "topology=torus:3x3 count=30000", "topology=rail:3x4 count=50000"] {
        let time = |algorithm| time_ns(&format!("all-reduce algorithm={algorithm} {case} overhead=300ns"));
        assert_eq!(time(Algorithm::Best), on_hosts(Kind::AllReduce).map(time).fold(f64::MAX, f64::min), "{case}");
    }
}

#[test]
fn the_algorithms_for_servers_are_right_at_any_size_under_faults() {
    let shapes = ["rail:3x4", "rail:3x4 ranks=7", "rail:4x2x2x2 placement=random ranks=5", "star:7", "rail:1x3"];
    for algorithm in ["hierarchical", "hierarchical-accelerator", "nvls", "ring"] {
        for (shape, count) in shapes.into_iter().zip([3001, 700, 1, 1000, 0]) {
            let report = run(&format!("all-reduce algorithm={algorithm} topology={shape} count={count} {FAULTS}"));
            assert_eq!(report.workloads[0].checked, u64::from(report.workloads[0].members), "{algorithm} on {shape}");
        }
    }
}

#[test]
fn fast_links_inside_servers_shorten_an_all_reduce() {
    let line = format!("all-reduce topology=rail:8x8 rate=400Gb/s local-rate=450GB/s count=256K {TIMING_ONLY}");
    let time = |algorithm| time_ns(&format!("{line} algorithm={algorithm}"));
    assert!(time("hierarchical-accelerator") < time("hierarchical"));
    assert!(2.0 * time("hierarchical") < time("ring"));
}

#[test]
fn a_ring_uses_every_rail() {
    let report = run(&format!("all-reduce algorithm=ring topology=rail:2x4 count=256K {TIMING_ONLY}"));
    let onto_rails = report.links.iter().filter(|link| link.from.starts_with('e') && link.to.as_str() >= "s2");
    let loads = Vec::from_iter(onto_rails.map(|link| link.bytes));
    assert!(loads.len() == 8 && loads.iter().all(|&bytes| bytes > 400_000), "{loads:?}");
}

#[test]
fn a_ring_may_be_longer_than_a_thousand_ranks_and_than_one_leg() {
    run(&format!("all-reduce algorithm=ring topology=star:1030 count=3 {TIMING_ONLY}"));
    for kind in ["all-reduce count=7000", "reduce-scatter count=30", "all-gather count=3"] {
        assert_eq!(run(&format!("{kind} algorithm=ring topology=star:70 type=i32")).workloads[0].checked, 70);
    }
}

#[test]
fn uneven_counts_work_with_every_algorithm() {
    for kind in [Kind::Scatter, Kind::Gather, Kind::AllGather, Kind::ReduceScatter, Kind::AllToAll] {
        let counts = if kind == Kind::AllToAll { "1,0,200;70,0,3;0,129,64" } else { "300,0,65" };
        for algorithm in on_hosts(kind).chain([Algorithm::Accelerator]) {
            let report = run(&format!("{kind} algorithm={algorithm} topology=star:3 counts={counts} {FAULTS}"));
            assert!(report.workloads[0].checked > 0, "{kind} by {algorithm}");
        }
    }
}

#[test]
fn averages_and_eight_bit_floats_agree_with_the_plain_model() {
    for algorithm in ["accelerator", "nvls", "ring", "rabenseifner", "hierarchical-accelerator"] {
        for what in
            ["op=avg", "op=avg type=i32", "type=f8e4m3", "type=f8e5m2 op=avg", "op=avg skew=two-phase late=1=1ms"]
        {
            let report = run(&format!("all-reduce algorithm={algorithm} topology=rail:2x3 count=777 {what}"));
            assert!(report.workloads[0].checked >= 6, "{what} by {algorithm}");
        }
    }
}
