//! What a reader of a report should know: which costs were free, and which settings were ignored or changed.

use std::collections::BTreeSet;

use genz_collective::POLL_SPAN;
use genz_fabric::Span;
use genz_fabric::driver::{PortStats, Stats};
use genz_fabric::topology::Topology;
use genz_runtime::CheckedScenario;
use genz_scenario::{Driver, FlowControl, Model, Routing, Scenario, Workload};
use genz_wire::collective::{Algorithm, Kind, Skew};

use crate::report::{self, Report, Status};

/// The most notes of one kind.
const SPELLED_OUT: usize = 16;

pub(super) fn notes(checked: &CheckedScenario, report: &Report) -> Vec<String> {
    let scenario = checked.scenario;
    let costs = [
        ("relaying", scenario.switch_latency == Span::ZERO),
        ("accelerators' work", scenario.accelerator_latency == Span::ZERO && scenario.accelerator_rate.is_none()),
        ("combining on hosts", scenario.host_reduce_rate.is_none()),
        ("endpoints' overhead", scenario.overhead == Span::ZERO && scenario.loggp.is_none()),
    ];
    let free: Vec<_> = costs.iter().filter(|(_, free)| *free).map(|&(what, _)| what).collect();
    let mut notes = Vec::new();
    if scenario.driver != Driver::Sim {
        notes.push("these times describe this machine, not a fabric".into());
        if free.len() < costs.len() {
            notes.push("only the simulator charges for switches and accelerators".into());
        }
    } else if !free.is_empty() {
        notes.push(format!("free in this simulation: {}", free.join(", ")));
    }
    if scenario.model == Model::Flow {
        notes.push("flow model: long vectors went as flows with no payloads, and no result was checked".into());
    } else if scenario.timing_only {
        notes.push("timing only: payloads were left out, and no result was checked".into());
    }
    notes.extend(of_fabric(checked, report).into_iter().filter(|&(holds, _)| holds).map(|(_, note)| note.to_owned()));
    let used: BTreeSet<_> = report.workloads.iter().map(|workload| &workload.group).collect();
    let unused = scenario.groups.iter().filter(|group| !used.contains(&group.name));
    notes.extend(unused.take(SPELLED_OUT).map(|group| format!("no workload uses the group {:?}", group.name)));
    for ((given, job), ran) in scenario.workloads.iter().zip(&checked.job_set.jobs).zip(&report.workloads) {
        if !given.aborts.is_empty() && ran.aborted == 0 && ran.status == Status::Ok {
            notes.push(format!("{} was over before its abort could end anything", ran.name));
        }
        notes.extend(job.trace.iter().flat_map(|job| &job.trace.notes).map(|note| format!("{}: {note}", ran.name)));
        let is_cold = given.warmup.is_some_and(|warmup| warmup > job.warmup());
        let all = of_workload(scenario, given, ran)
            .into_iter()
            .chain([(is_cold, "warmup is ignored after a regroup, when the clock is running")]);
        notes.extend(all.filter(|&(holds, _)| holds).map(|(_, note)| format!("{}: {note}", ran.name)));
    }
    notes
}

/// What came from each external node that has a neighbour here, warm-up included.
pub(super) fn external_nodes(topology: &Topology, stats: &Stats) -> Vec<String> {
    let notes = topology.nodes().iter().filter(|&&node| topology.is_external(node)).filter_map(|&node| {
        let (name, mut sent, mut offered) = (topology.name(node), PortStats::default(), 0);
        for port in topology.ports(node) {
            let ends = stats.links[port.link.0 as usize];
            sent += ends[usize::from(port.side)];
            offered += ends[usize::from(1 - port.side)].packets;
        }
        let PortStats { packets, bad_crcs, .. } = sent;
        let counts =
            || format!("{name} is external: packets to it {offered}, from it {packets}, with a bad CRC {bad_crcs}");
        (packets + offered > 0).then(|| sent.crc_warning(name).unwrap_or_else(counts))
    });
    notes.take(SPELLED_OUT).collect()
}

/// Each note, with whether it holds.
fn of_fabric(checked: &CheckedScenario, report: &Report) -> [(bool, &'static str); 14] {
    let (CheckedScenario { scenario, topology, nodes, .. }, usual) = (checked, Scenario::default());
    let (is_simulated, has_credits) = (scenario.driver == Driver::Sim, scenario.flow_control == FlowControl::Credit);
    let is_shaped = checked.has_rates();
    let has_servers = topology.endpoints().iter().any(|&endpoint| topology.server_of(endpoint).is_some());
    let is_local_given = topology.spec().local_rate.is_some() || topology.spec().local_delay.is_some();
    let has_trees = report.workloads.iter().any(|workload| workload.trees > 0);
    [
        (is_simulated && scenario.mtu.is_some(), "mtu is ignored: the simulator moves packets, not Ethernet frames"),
        (
            is_simulated && scenario.packets_per_frame.is_some(),
            "packets-per-frame is ignored: the simulator has no Ethernet frames",
        ),
        (!is_simulated && scenario.train_size.is_some(), "train-size is ignored: on namespaces the MTU decides"),
        (
            scenario.train_size.is_some() && (has_credits || scenario.loggp.is_some()),
            "train-size is ignored: with credits or loggp, packets go one by one",
        ),
        (
            !is_simulated && (scenario.detect, scenario.replan) != (usual.detect, usual.replan),
            "detect and replan are ignored: on namespaces they take their own time",
        ),
        (!is_simulated && scenario.window > Some(POLL_SPAN), "the window was cut to 2048, the most on namespaces"),
        (
            !is_shaped && !has_credits && (scenario.buffer.is_some() || scenario.ecn.is_some()),
            "buffer and ecn are ignored: a link without a rate has no queue",
        ),
        (
            has_credits && scenario.buffer.is_none(),
            "no buffer was given, so each input port holds enough to keep its link busy",
        ),
        (
            scenario.loggp.is_some() && scenario.overhead > Span::ZERO,
            "overhead is ignored: the o of loggp takes its place",
        ),
        (
            is_local_given && !has_servers,
            "local-rate and local-delay are ignored: the topology has no servers, as rail:8x4 does",
        ),
        (
            scenario.routing == Routing::Adaptive && !topology.has_many_paths(nodes),
            "adaptive routing changes nothing: there is one path between any two ranks",
        ),
        (
            scenario.trees > Some(1) && report.workloads.iter().all(|workload| workload.trees < 2),
            "trees is ignored: only an all-reduce on accelerators, in one phase, is spread over several",
        ),
        (
            !has_trees && (scenario.accelerator_rate.is_some() || scenario.accelerator_latency > Span::ZERO),
            "accelerator-rate and accelerator-latency cost no data anything: none went through accelerators",
        ),
        (report.flows.iter().any(|flow| flow.bytes == 0), "a background flow delivered nothing before the run ended"),
    ]
}

fn of_workload(scenario: &Scenario, given: &Workload, ran: &report::Workload) -> [(bool, &'static str); 11] {
    let (usual, is_goal) = (Workload::new(given.collective), given.goal.is_some());
    let is_phased = matches!(given.skew, Skew::TwoPhase | Skew::Quorum);
    let is_trace = given.trace.is_some();
    let computes = given.is_from_file() || given.drawn_compute.is_some() || given.compute + given.overlap > Span::ZERO;
    let of_trace = |it: &Workload| (it.groups.is_some(), it.in_group.len(), it.flops, it.memory_rate);
    let data = |it: &Workload| (it.data_type, it.op, it.count, it.algorithm, it.transfer, it.counts.is_some());
    let by = ran.path.parse().unwrap_or(Algorithm::Accelerator);
    let has_tiles = match by {
        Algorithm::Ring => !matches!(given.collective, Kind::Scatter | Kind::Gather),
        Algorithm::MultiTree => {
            is_phased || matches!(given.collective, Kind::Broadcast | Kind::Reduce | Kind::MapReduce)
        }
        other => matches!(other, Algorithm::DoubleTree | Algorithm::MulticastChain),
    };
    [
        (ran.is_starved, "its slots are so few that a host algorithm would be faster; slot-fallback takes that path"),
        (
            is_goal && scenario.host_reduce_rate.is_some(),
            "host-reduce-rate is ignored: a GOAL file combines nothing, and says what it computes with calc",
        ),
        (
            is_goal && data(given) != data(&usual),
            "type, op, count, algorithm and transfer are ignored: the GOAL file is the whole schedule",
        ),
        (
            given.skew == Skew::Wait && given.quorum.is_some() && given.in_group.is_empty(),
            "a quorum matters only when the skew mode is two-phase or quorum",
        ),
        (
            !is_phased && (given.grace, given.late_trigger) != (usual.grace, usual.late_trigger),
            "grace and late-trigger matter only when the skew mode is two-phase or quorum",
        ),
        (
            given.skew != Skew::Solo && (given.activate, given.ahead) != (usual.activate, usual.ahead),
            "activate and ahead matter only when the skew mode is solo",
        ),
        (
            is_trace && (given.count, given.root, given.counts.is_some()) != (usual.count, None, false),
            "count, counts and root are ignored: the trace gives them",
        ),
        (
            !is_trace && of_trace(given) != of_trace(&usual),
            "groups, in-group, flops and memory-rate matter only for a trace",
        ),
        (
            !computes && (!given.slow.is_empty() || given.compute_scale != 1.0),
            "slow and compute-scale change nothing, since it has no computation; give compute",
        ),
        (given.tiles.is_some() && !has_tiles && !is_trace, "tiles is ignored: its algorithm has no pipeline"),
        (given.counts.is_some() && given.count != usual.count, "count is ignored: counts takes its place"),
    ]
}
