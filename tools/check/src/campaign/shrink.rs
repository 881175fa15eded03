//! Makes a failing scenario smaller, for as long as it breaks the same rule.

use genz_lab::scenario::Workload;
use genz_lab::{Algorithm, DataType, Op, Scenario, Skew, Span, Transfer};

use super::checkers::check;
use super::rule::{Rule, Violation};
use super::subject::Subject;

const OF_SCENARIO: &[fn(&mut Scenario)] = &[
    |scenario| scenario.faults.clear(),
    |scenario| scenario.faults.iter_mut().for_each(|fault| fault.loss = 0.0),
    |scenario| scenario.faults.iter_mut().for_each(|fault| fault.duplicate = 0.0),
    |scenario| scenario.faults.iter_mut().for_each(|fault| fault.reorder = 0.0),
    |scenario| scenario.faults.iter_mut().for_each(|fault| fault.corrupt = 0.0),
    |scenario| scenario.recover = false,
    |scenario| (scenario.buffer, scenario.flow_control) = Default::default(),
    |scenario| (scenario.ecn, scenario.routing, scenario.local_rate, scenario.slot_fallback) = Default::default(),
    |scenario| scenario.trees = None,
    |scenario| scenario.train_size = None,
    |scenario| scenario.window = None,
    |scenario| scenario.slots = None,
    |scenario| scenario.accelerators = None,
    |scenario| scenario.replicate = true,
    |scenario| scenario.placement = "packed".into(),
    |scenario| scenario.execute = None,
    |scenario| (scenario.overhead, scenario.switch_latency, scenario.accelerator_latency) = Default::default(),
    |scenario| scenario.groups.iter_mut().for_each(|group| (group.encapsulate, group.tenant) = (false, 0)),
    |scenario| scenario.groups.iter_mut().for_each(|group| group.first_collective = 0),
    |scenario| scenario.groups.retain(|group| scenario.workloads.iter().any(|workload| workload.group == group.name)),
];

const OF_WORKLOAD: &[fn(&mut Workload)] = &[
    |workload| workload.iterations = (workload.iterations - 1).max(1),
    |workload| workload.outstanding = 1,
    |workload| workload.concurrent = false,
    |workload| workload.late.clear(),
    |workload| drop(workload.late.pop()),
    |workload| workload.aborts.clear(),
    |workload| _ = workload.aborts.pop(),
    |workload| workload.dissent.clear(),
    |workload| workload.skew = Skew::Wait,
    |workload| workload.quorum = None,
    |workload| workload.grace = Span::ZERO,
    |workload| workload.transfer = Transfer::Inline,
    |workload| (workload.algorithm, workload.tiles) = (Algorithm::Accelerator, None),
    |workload| workload.ch = false,
    |workload| workload.counts = None,
    |workload| {
        // A dissent names a value that differs, and must go on differing.
        if workload.dissent.is_empty() {
            (workload.data_type, workload.op) = (DataType::F32, Op::Sum);
        }
    },
    |workload| workload.count = workload.count.div_ceil(2),
];

/// The smallest scenario found that still breaks the rule that `violation` is of, and how that one breaks it.
pub fn shrink(mut scenario: Scenario, subject: &Subject, mut violation: Violation) -> (Scenario, Violation) {
    // Any refusal breaks this rule, and a smaller scenario may earn one of its own.
    let alike =
        |found: &Violation, known: &Violation| found.rule == known.rule && (found.rule != Rule::Runs || found == known);
    loop {
        let fails = |smaller: Scenario| {
            let found = check(&smaller, subject).violation.filter(|found| alike(found, &violation))?;
            Some((smaller, found))
        };
        match simpler(&scenario).into_iter().filter(|smaller| *smaller != scenario).find_map(fails) {
            Some(smaller) => (scenario, violation) = smaller,
            None => return (scenario, violation),
        }
    }
}

fn simpler(scenario: &Scenario) -> Vec<Scenario> {
    let with = |change: &dyn Fn(&mut Scenario)| {
        let mut changed = scenario.clone();
        change(&mut changed);
        changed
    };
    let workloads = 0..scenario.workloads.len();
    let fewer = workloads.clone().map(|nth| with(&|scenario| drop(scenario.workloads.remove(nth))));
    let plainer = workloads
        .flat_map(|nth| OF_WORKLOAD.iter().map(move |change| with(&|scenario| change(&mut scenario.workloads[nth]))));
    let faults = (0..scenario.faults.len()).map(|nth| with(&|scenario| drop(scenario.faults.remove(nth))));
    let kills = (0..scenario.kills.len()).map(|nth| with(&|scenario| drop(scenario.kills.remove(nth))));
    fewer.chain(faults).chain(kills).chain(OF_SCENARIO.iter().map(|change| with(change))).chain(plainer).collect()
}
