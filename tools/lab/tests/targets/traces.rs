//! Whole jobs: dependencies, overlap, stragglers and failures, with times that can be worked out by hand.

use std::path::Path;

use genz_fabric::rng::Rng;
use genz_lab::report::{Status, TraceTimes};
use genz_lab::scenario::Workload;
use genz_lab::{Kind, Report, Scenario, Span};
use genz_trace::training::{Model, Parallelism, TrainingStep};
use genz_trace::{Call, Files, Graph, GroupDefinition, Message, Work};
use tempfile::TempDir;

use crate::{FAULTS, time_ns};

fn compute(us: u64) -> Work {
    Work::Compute { span: Span::from_us(us), on_host: false }
}

fn all_reduce(bytes: u64) -> Work {
    Work::Collective(Box::new(Call { kind: Kind::AllReduce, bytes, ..Call::default() }))
}

fn save(ranks: u32, graph: impl FnMut(u32) -> Graph) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    Files::write(folder.path(), "job", (0..ranks).map(graph)).unwrap();
    folder
}

/// Computes for 100 µs, sums a mebibyte, and computes for `after` more, beside the sum or behind it.
fn three_steps(after: u64, overlaps: bool) -> TempDir {
    save(4, |_| {
        let mut graph = Graph::default();
        let first = graph.add("before", compute(100), None);
        let sum = graph.add("sum", all_reduce(1 << 20), [first]);
        graph.add("after", compute(after), [if overlaps { first } else { sum }]);
        graph
    })
}

/// A small transformer on 16 ranks, with every kind of parallelism.
pub fn training_step(is_sharded: bool) -> TempDir {
    let mixtral = Model::load(Path::new("mixtral-8x7b")).unwrap();
    let model = Model { layers: 2, hidden: 64, feed_forward: 64, vocabulary: 64, sequence: 32, experts: 2, ..mixtral };
    let (micro_batches, micro_batch_size, bucket_bytes, imbalance, flops) = (3, 1, 8 << 10, 1.5, 100_000_000_000);
    let plan = Parallelism {
        tp: 2,
        pp: 2,
        dp: 4,
        ep: 2,
        micro_batches,
        micro_batch_size,
        bucket_bytes,
        is_sharded,
        imbalance,
        flops,
    };
    let step = TrainingStep::new(model, plan).unwrap();
    save(16, |rank| step.graph(rank))
}

fn try_replay(folder: &TempDir, settings: &str) -> Result<Report, genz_lab::Error> {
    let mut workload = Workload::new(Kind::default());
    workload.trace = Some(folder.path().into());
    let mut scenario = Scenario::new("star:4").with(workload);
    settings
        .split_whitespace()
        .filter_map(|word| word.split_once('='))
        .try_for_each(|(key, value)| scenario.set(key, value))?;
    genz_lab::run(&scenario)
}

/// Also checks that the parts of each rank's time, and of the critical path, add up.
#[track_caller]
fn replay(folder: &TempDir, settings: &str) -> Report {
    let report = try_replay(folder, settings).unwrap();
    assert_eq!((report.status, &report.leftover[..]), (Status::Ok, &[][..]), "{settings}: {:?}", report.errors);
    if report.workloads[0].iterations == 1 {
        for rank in &report.ranks {
            let (own, exposed) = (rank.done_ns.unwrap() - rank.entered_ns.unwrap(), rank.exposed_ns.unwrap());
            assert!((rank.compute_ns.unwrap() + exposed).abs_diff(own) <= 2, "{settings}: {rank:?}");
            assert!(rank.exposed_by_kind.values().sum::<u64>().abs_diff(exposed) <= 8, "{settings}: {rank:?}");
        }
        let (TraceTimes { critical_path: legs, kinds, .. }, time) = (times(&report), report.time_ns);
        assert!(legs.array_windows().all(|[one, next]| one.end_ns == next.start_ns), "{settings}: {legs:?}");
        let parts = legs.iter().map(|leg| leg.compute_ns).chain(kinds.iter().map(|kind| kind.critical_ns));
        assert!((legs[0].start_ns + parts.sum::<u64>()).abs_diff(time) <= legs.len() as u64 + 8, "{settings}");
    }
    report
}

fn times(report: &Report) -> &TraceTimes {
    report.workloads[0].trace.as_ref().unwrap()
}

#[test]
fn communication_is_exposed_unless_computation_covers_it() {
    for settings in ["model=packet", "model=flow", "model=flow algorithm=ring"] {
        let alone = time_ns(&format!("all-reduce topology=star:4 count=256K timing-only=true {settings}")) as u64;
        for (after, overlaps, exposed) in [(30, false, alone), (30, true, alone - 30_000), (500, true, 0)] {
            let report = replay(&three_steps(after, overlaps), settings);
            let computed = 100_000 + 1000 * after;
            assert!(report.time_ns.abs_diff(computed + exposed) <= 1, "{settings}: {}", report.time_ns);
            assert_eq!(times(&report).compute_ns, computed);
        }
    }
}

#[test]
fn a_slow_rank_delays_everyone_and_is_named() {
    let job = three_steps(30, false);
    let (usual, slow) = (replay(&job, "model=flow"), replay(&job, "model=flow slow=2=1.5"));
    assert!((slow.time_ns - usual.time_ns).abs_diff(65_000) < 1500, "{} and {}", slow.time_ns, usual.time_ns);
    let TraceTimes { waited_for, critical_path, .. } = times(&slow);
    assert_eq!(
        (waited_for[0].rank, waited_for[0].waited_ns, critical_path.len(), critical_path[0].rank),
        (2, 50_000, 1, 2)
    );
    assert_eq!(replay(&job, "model=flow compute-scale=0").time_ns, usual.time_ns - 130_000);
    assert!(replay(&job, "model=flow iterations=3").time_ns.abs_diff(usual.time_ns) < 100);
}

#[test]
fn the_critical_path_follows_a_message() {
    let job = save(4, |rank| {
        let (mut graph, message) = (Graph::default(), |peer| Message { peer, tag: 0, bytes: 1 << 17 });
        let received = (rank > 0).then(|| graph.add("receive", Work::Receive(message(rank - 1)), None));
        let computed = graph.add("compute", compute(10), received);
        (rank < 3).then(|| graph.add("send", Work::Send(message(rank + 1)), [computed]));
        graph
    });
    let report = replay(&job, "");
    let legs = Vec::from_iter(times(&report).critical_path.iter().map(|leg| (leg.rank, leg.compute_ns, &*leg.step)));
    assert_eq!(legs, [(0, 10_000, "compute"), (1, 10_000, "receive"), (2, 10_000, "receive"), (3, 10_000, "receive")]);
}

#[test]
fn a_computation_longer_than_the_timeout_is_waited_for() {
    assert!(replay(&three_steps(30, false), "model=flow timeout=1ms slow=1=1000").time_ns > 130_000_000);
}

#[test]
fn a_training_step_runs_with_any_algorithm_skew_mode_and_fault() {
    for (is_sharded, settings) in [
        (false, "algorithm=ring"),
        (true, "algorithm=best"),
        (true, "algorithm=hierarchical-accelerator topology=rail:4x4"),
        (false, "algorithm=nvls model=flow"),
        (true, "skew=two-phase slow=5=2"),
        (false, "skew=quorum slow=25%=2 algorithm=ring"),
        (true, "skew=solo slow=5=2"),
        (true, "outstanding=3 slots=16 execute=host overhead=1us"),
        (true, FAULTS),
        (false, "kill=s4@100us recover=true"),
        (true, "fail-link=s0-s5@100us recover=true algorithm=ring"),
    ] {
        let report = replay(&training_step(is_sharded), &format!("topology=clos:4x4x2 {settings}"));
        assert_eq!(report.recoveries.len(), usize::from(settings.contains("recover")), "{settings}");
    }
}

#[test]
fn each_kind_of_group_can_have_its_own_algorithm() {
    let job = training_step(false);
    let report = replay(&job, "topology=star:16 in-group=dp:algorithm=ring in-group=TP:algorithm=binomial");
    let mut paths =
        Vec::from_iter(times(&report).kinds.iter().map(|kind| format!("{} {}", kind.kind, kind.paths.concat())));
    paths.sort();
    assert_eq!(paths, ["dp ring", "ep accelerator", "expert-dp accelerator", "messages ", "tp binomial"]);
    for (setting, wanted) in
        [("pd:algorithm=ring", "group"), ("dp:count=5", "setting of a group"), ("dp:outstanding=0", "at least 1")]
    {
        let error = try_replay(&job, &format!("topology=star:16 in-group={setting}")).unwrap_err().to_string();
        assert!(error.contains(wanted), "{error}");
    }
}

#[test]
fn a_death_ends_the_job_and_is_blamed() {
    for settings in ["", "model=flow", "algorithm=ring"] {
        let report =
            try_replay(&training_step(false), &format!("topology=clos:4x4x2 timeout=20ms kill=e9@100us {settings}"))
                .unwrap();
        assert_eq!(
            (report.status, &report.missing[..], report.stalled),
            (Status::Failed, &[9][..], false),
            "{:?}",
            report.errors
        );
    }
}

/// Every rank takes the same operations in the same order, each after a random few of its earlier ones.
fn random_job(seed: u64) -> TempDir {
    use Kind::*;
    let groups = [vec![], vec![0, 2, 4], vec![5, 1], vec![3, 2, 1, 0]];
    let define = |(number, ranks): (usize, &Vec<u32>)| GroupDefinition {
        name: number.to_string(),
        kind: None,
        ranks: ranks.clone(),
    };
    save(6, |rank| {
        let (mut shared, mut own) = (Rng::new(seed), Rng::stream(seed, rank.into()));
        let mut graph = Graph { groups: groups.iter().enumerate().map(define).collect(), ..Graph::default() };
        for _ in 0..30 {
            let (bytes, tag, group) = (*shared.pick(&[0, 24, 4800, 72_000]), shared.below(2), shared.below(4) as usize);
            let kind = *shared.pick(&[
                Barrier,
                Broadcast,
                Scatter,
                Gather,
                AllGather,
                Reduce,
                AllReduce,
                ReduceScatter,
                AllToAll,
            ]);
            let ([from, to], root) = ([(); 2].map(|()| shared.below(6) as u32), Some(shared.below(2) as u32));
            let work = match shared.below(3) {
                0 => Work::Compute { span: Span::from_ns(own.below(20_000)), on_host: own.chance(0.3) },
                1 if rank == from => Work::Send(Message { peer: to, tag, bytes }),
                1 if rank == to => Work::Receive(Message { peer: from, tag, bytes }),
                2 if group == 0 || groups[group].contains(&rank) => Work::Collective(Box::new(Call {
                    group: Some(group.to_string()),
                    kind,
                    bytes,
                    root,
                    ..Call::default()
                })),
                _ => Work::Nothing,
            };
            let after = Vec::from_iter((0..graph.nodes.len() as u32).rev().take(4).filter(|_| own.chance(0.4)));
            graph.add("", work, after);
        }
        graph
    })
}

#[test]
fn random_jobs_end_and_their_times_add_up() {
    let choices = [
        "",
        "algorithm=ring",
        "model=flow",
        "skew=solo",
        "skew=two-phase",
        "skew=quorum algorithm=direct",
        "outstanding=2",
        "loss=2%",
    ];
    for seed in 0..48 {
        replay(&random_job(seed), &format!("topology=tree:2x3 seed={seed} {}", choices[seed as usize % choices.len()]));
    }
}

#[test]
fn computation_is_drawn_scaled_and_slowed_in_a_plain_workload() {
    let extra = |settings: &str| {
        time_ns(&format!("barrier iterations=200 ranks=2 {settings}")) - time_ns("barrier iterations=200 ranks=2")
    };
    assert!((extra("compute=10us slow=all=1.5 compute-scale=2") - 30_000.0).abs() < 20.0);
    assert!((extra("compute=10us slow=1=1.5") - 15_000.0).abs() < 50.0);
    // The later of two uniform draws lies two thirds of the way along.
    assert!((extra("compute=uniform:0..30us") - 20_000.0).abs() < 1500.0);
}
