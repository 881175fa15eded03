//! A generated step against the closed formulas.

use std::path::Path;

use genz_wire::collective::Kind;

use super::*;
use crate::{Action, Linker, Trace};

const PLAIN: Parallelism = Parallelism {
    tp: 2,
    pp: 4,
    dp: 4,
    ep: 1,
    micro_batches: 6,
    micro_batch_size: 1,
    bucket_bytes: 256 << 20,
    is_sharded: false,
    imbalance: 1.0,
    flops: 1_000_000_000_000,
};

fn generate(name: &str, plan: Parallelism) -> (Model, Trace) {
    let model = Model::load(Path::new(name)).unwrap();
    let step = TrainingStep::new(model, plan).unwrap();
    let mut linker = Linker::new(step.ranks(), Vec::new());
    (0..step.ranks()).for_each(|rank| linker.add(&step.graph(rank)).unwrap());
    let trace = linker.finish().unwrap();
    assert_eq!(trace.notes, [""; 0]);
    (model, trace)
}

fn actions(trace: &Trace) -> impl Iterator<Item = Action> {
    trace.programs.iter().flat_map(|program| &program.steps).map(|step| step.action)
}

/// Over all ranks. A nanosecond is a thousand operations.
fn operations(trace: &Trace) -> f64 {
    actions(trace).map(|it| if let Action::Compute { span, .. } = it { span.as_ps() as f64 } else { 0.0 }).sum()
}

/// The bytes of one member's block, or of all the counts, over all groups of a kind.
fn bytes(trace: &Trace, group_kind: &str, kind: Kind) -> u64 {
    let all = trace.groups.iter().filter(|group| group.kind == group_kind).flat_map(|group| &group.collectives);
    all.filter(|it| it.kind == kind)
        .map(|it| if it.counts.is_empty() { it.block_bytes } else { it.counts.iter().sum() })
        .sum()
}

#[track_caller]
fn assert_near(found: f64, wanted: f64) {
    assert!((found / wanted - 1.0).abs() < 1e-4, "{found}, not {wanted}");
}

#[test]
fn the_presets_have_their_published_sizes() {
    for (name, billions) in [("llama-8b", 8.03), ("llama-70b", 70.55), ("mixtral-8x7b", 46.70)] {
        assert!((Model::load(Path::new(name)).unwrap().parameters() as f64 / 1e9 - billions).abs() < 0.01, "{name}");
    }
}

#[test]
fn a_dense_step_has_the_operations_and_bytes_of_the_formulas() {
    let (model, trace) = generate("llama-8b", PLAIN);
    let (weights, layers, hidden, sequence, batches) = (model.parameters(), 32, 4096, 8192, 4 * 6);
    // Six for each weight and token, but for the embedding's, and twelve for each pair of tokens and value.
    let each_token = 6 * (weights - 128_256 * hidden) + 12 * layers * sequence * hidden;
    assert_near(operations(&trace), (each_token * sequence * batches) as f64);
    let activations = 2 * sequence * hidden;
    assert_eq!(bytes(&trace, "tp", Kind::AllReduce), (4 * layers + 2) * activations * batches);
    assert_eq!(bytes(&trace, "dp", Kind::AllReduce), 2 * weights);
    let sent: u64 = actions(&trace).map(|it| if let Action::Send { bytes, .. } = it { bytes } else { 0 }).sum();
    assert_eq!(sent, 2 * (4 - 1) * 2 * activations * batches);
    assert!(trace.groups.iter().flat_map(|group| &group.collectives).all(|it| it.block_bytes <= PLAIN.bucket_bytes));
}

#[test]
fn a_sharded_step_gathers_and_scatters_every_weight_once() {
    let (model, trace) = generate("llama-8b", Parallelism { is_sharded: true, ..PLAIN });
    let moved = [Kind::AllReduce, Kind::AllGather, Kind::ReduceScatter].map(|kind| 4 * bytes(&trace, "dp", kind));
    assert_eq!(moved, [0, 2 * model.parameters(), 2 * model.parameters()]);
}

#[test]
fn uneven_experts_move_the_same_tokens_and_take_longer() {
    let plan = Parallelism { pp: 1, dp: 8, ep: 4, ..PLAIN };
    let [(_, even), (model, uneven)] =
        [1.0, 2.0].map(|imbalance| generate("mixtral-8x7b", Parallelism { imbalance, ..plan }));
    assert_near(operations(&uneven), operations(&even));
    // Four exchanges in each layer, of two copies of every token, at both ranks of a tensor group.
    let routed = 4 * 32 * (2 * 4096 * 4096 * 2) * 2 * (8 * 6);
    assert_eq!([4 * 4 * bytes(&even, "ep", Kind::AllToAll), bytes(&uneven, "ep", Kind::AllToAll)], [routed; 2]);
    assert!(uneven.computing.as_ps() as f64 > 1.5 * even.computing.as_ps() as f64);
    assert_eq!(
        bytes(&uneven, "dp", Kind::AllReduce) + bytes(&uneven, "expert-dp", Kind::AllReduce),
        2 * model.parameters()
    );
}

#[test]
fn a_pipeline_has_the_bubble_of_one_forward_one_backward() {
    let model = Model { vocabulary: 1, ..Model::load(Path::new("llama-8b")).unwrap() };
    let step = TrainingStep::new(model, Parallelism { tp: 1, dp: 1, ..PLAIN }).unwrap();
    let mut linker = Linker::new(4, Vec::new());
    (0..4).for_each(|rank| linker.add(&step.graph(rank)).unwrap());
    let trace = linker.finish().unwrap();
    assert_near(trace.computing.as_ps() as f64, operations(&trace) / 4.0 * (6.0 + 4.0 - 1.0) / 6.0);
    let sends =
        step.graph(1).nodes.into_iter().filter_map(|node| Some(node.name.strip_prefix("send ")?[..1].to_owned()));
    assert_eq!(sends.collect::<String>(), "aaagagagaggg");
}

#[test]
fn what_cannot_be_spread_is_refused() {
    let model = Model::load(Path::new("mixtral-8x7b")).unwrap();
    for (plan, wanted) in [
        (Parallelism { tp: 3, ..PLAIN }, "32 heads"),
        (Parallelism { pp: 33, ..PLAIN }, "32 layers"),
        (Parallelism { ep: 8, ..PLAIN }, "--dp 4"),
        (Parallelism { dp: 0, ..PLAIN }, "at least 1"),
        (Parallelism { imbalance: f64::NAN, ..PLAIN }, "--imbalance"),
        (Parallelism { dp: u32::MAX, ..PLAIN }, "endpoints"),
        (Parallelism { micro_batches: u32::MAX, ..PLAIN }, "nodes in a trace"),
        (Parallelism { micro_batch_size: u32::MAX, ..PLAIN }, "bytes in one rank's vector"),
    ] {
        let error = TrainingStep::new(model, plan).unwrap_err().to_string();
        assert!(error.contains(wanted), "{error}");
    }
}
