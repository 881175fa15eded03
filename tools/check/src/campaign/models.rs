//! The `models-agree` rule: a long collective takes about as long as flows as it does as packets.

use genz_fabric::rng::Rng;
use genz_lab::report::Status;
use genz_lab::scenario::{Late, Model, Workload};
use genz_lab::{Algorithm, Kind, Scenario, Span};
use genz_schedule::algorithms::offers;

use super::rule::{Rule, Violation, require};

/// One seed in this many is such a pair. Each takes as long as a hundred others.
pub(super) const PAIRED: u64 = 256;

/// The most by which any pair may differ.
const TOLERANCE: f64 = 0.15;

/// A scenario for the flow model, with a vector of 1 to 4 MiB.
pub fn flow_scenario(seed: u64) -> Scenario {
    const SHAPES: [(&str, u64); 6] =
        [("star:8", 8), ("tree:3x4", 12), ("clos:4x4x2", 16), ("fat-tree:4", 16), ("torus:3x3", 9), ("rail:4x4", 16)];
    const KINDS: [Kind; 6] =
        [Kind::AllReduce, Kind::Broadcast, Kind::Reduce, Kind::AllGather, Kind::ReduceScatter, Kind::AllToAll];
    const ALGORITHMS: [Algorithm; 5] =
        [Algorithm::Accelerator, Algorithm::Nvls, Algorithm::Ring, Algorithm::Binomial, Algorithm::Direct];
    let mut random = Rng::new(seed);
    let (&(shape, ranks), &kind) = (random.pick(&SHAPES), random.pick(&KINDS));
    let mut workload = Workload::new(kind);
    let blocks = if matches!(kind, Kind::AllReduce | Kind::Broadcast | Kind::Reduce) { 1 } else { ranks };
    workload.count = ((1 << 18) + random.below(3 << 18)) / blocks;
    workload.algorithm = *random.pick(&Vec::from_iter(ALGORITHMS.into_iter().filter(|&it| offers(it, kind))));
    let mut scenario = Scenario::new(shape);
    (scenario.seed, scenario.model) = (seed, Model::Flow);
    scenario.rate = Some(*random.pick(&[100, 400]) * 1_000_000_000);
    match random.below(4) {
        0 => (scenario.overhead, scenario.switch_latency) = (Span::from_us(1), Span::from_ns(200)),
        1 => workload.late = vec![Late::fixed(1, Span::from_us(50))],
        2 => scenario.slots = Some(64),
        _ => {}
    }
    scenario.with(workload)
}

/// Runs a scenario in both models, and gives the flow model's error as a part of the packet model's time.
pub fn compare_models(scenario: &Scenario) -> Result<f64, Violation> {
    let time = |model| {
        let mut scenario = scenario.clone();
        (scenario.model, scenario.timing_only) = (model, true);
        let report = genz_lab::run(&scenario)?;
        require!(report.status == Status::Ok, Ends, "{}", report.errors.join("; "));
        require!(report.leftover.is_empty(), NoStateLeft, "{} still holds something", report.leftover[0]);
        Ok(report.time_ns as f64)
    };
    let (flows, packets) = (time(Model::Flow)?, time(Model::Packet)?);
    let error = (flows / packets - 1.0).abs();
    let agree = error <= TOLERANCE;
    require!(agree, ModelsAgree, "it takes {flows} ns as flows, and {packets} ns as packets");
    Ok(error)
}
