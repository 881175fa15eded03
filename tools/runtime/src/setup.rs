//! From a scenario's settings to those of the topology, the driver and the nodes.

use std::sync::Arc;

use genz_accelerator::{Accelerator, Defect};
use genz_collective::{MessageTuning, POLL_SPAN, Timers};
use genz_endpoint::EAGER_LIMIT;
use genz_fabric::driver::{Config, Costs};
use genz_fabric::topology::{LinkId, Placement, Spec, Topology};
use genz_fabric::units::{Duration, Rate, Size};
use genz_fabric::{NodeId, Span, limits, text};
use genz_linux::{LinkKind, Linux, LinuxNode, Options};
use genz_manager::{GroupSpec, Policy, SplitSpec};
use genz_scenario::{Driver, Error, Execute, Fault, FlowControl, LogGp, Model, Result, Routing, Scenario, Workload};
use genz_wire::collective::Transfer;

/// Full packets in a frame of the Linux driver's own MTU.
const FRAME_PACKETS: usize = 219;
/// Frames in flight from all of a group's members, on namespaces. More only spill out of the caches.
const GROUP_FRAMES: usize = 16;
/// With more open collectives than this, added up over their members, polls at the usual pace can swamp a busy machine.
const CROWD: u64 = 256;

/// Builds the scenario's topology, with its link settings. Every fabric starts here, whatever is to run on it.
pub fn topology(scenario: &Scenario) -> Result<Arc<Topology>> {
    Error::refuse_first([
        (scenario.window == Some(0), "the window must be at least 1"),
        (scenario.trees == Some(0), "trees must be at least 1"),
        (scenario.packets_per_frame == Some(0), "packets-per-frame must be at least 1"),
        (
            scenario.train_size.is_some_and(|size| !(1 << 10..=1 << 20).contains(&size)),
            "train-size must be from 1KiB to 1MiB",
        ),
        (scenario.loggp.is_some() && has_credits(scenario), "a LogGP machine has no buffers; leave out `flow-control`"),
        (scenario.retry == Some(Span::ZERO), "the retry timer must be longer than 0"),
    ])?;
    limits::WINDOW.check(scenario.window.unwrap_or(0).into()).map_err(Error::input)?;
    limits::TREES.check(scenario.trees.unwrap_or(0).into()).map_err(Error::input)?;
    let mut spec = spec(scenario)?;
    spec.rate = scenario.rate.map(Rate::from_bps).or(spec.rate);
    spec.delay = scenario.delay.map(Duration).or(spec.delay);
    spec.local_rate = scenario.local_rate.map(Rate::from_bps).or(spec.local_rate);
    spec.local_delay = scenario.local_delay.map(Duration).or(spec.local_delay);
    spec.buffer = scenario.buffer.map(Size).or(spec.buffer);
    if let Some(which) = &scenario.accelerators {
        spec.accelerators = which.parse().map_err(Error::input)?;
    }
    if let Some(machine) = scenario.loggp {
        if scenario.rate.is_some() || scenario.delay.is_some() {
            return Err(Error::input("loggp sets the links' rate and delay; leave out `rate` and `delay`"));
        }
        spec.delay = Some(Duration(machine.latency / 2));
        spec.rate = Some(Rate::from_bps(8_000_000_000_000 / machine.gap_per_byte.as_ps().max(1)));
    }
    let mut topology = spec.build().map_err(Error::input)?;
    if has_credits(scenario) && spec.buffer.is_none() {
        // A link stays busy if its buffer covers the round trip of a credit. This has as much again to spare.
        let links = topology.links().iter().filter(|link| !link.internal);
        let enough = links.map(|link| link.rate.bytes_in((link.crossing_time() + scenario.switch_latency) * 4)).max();
        spec.buffer = Some(Size(enough.unwrap_or(0).max(64 << 10)));
        topology = spec.build().map_err(Error::input)?;
    }
    if scenario.model == Model::Flow {
        check_flow_model(scenario, &topology)?;
    }
    if scenario.loggp.is_some() && topology.switches().len() != 1 {
        return Err(Error::input(format_args!("loggp needs a star, such as star:16, and {topology} is not one")));
    }
    Ok(Arc::new(topology))
}

/// Refuses what happens to single packets, since flows have none.
fn check_flow_model(scenario: &Scenario, topology: &Topology) -> Result<()> {
    let fault = |chance: fn(&Fault) -> f64| scenario.faults.iter().any(|fault| chance(fault) > 0.0);
    let workload = |has: fn(&Workload) -> bool| scenario.workloads.iter().any(has);
    let unmodelled = [
        (scenario.driver != Driver::Sim, "namespaces"),
        (fault(|fault| fault.loss), "`loss`"),
        (fault(|fault| fault.duplicate), "`duplicate`"),
        (fault(|fault| fault.reorder), "`reorder`"),
        (fault(|fault| fault.corrupt), "`corrupt`"),
        (scenario.capture.is_some(), "`capture`"),
        (has_credits(scenario), "`flow-control` by credit"),
        (topology.links().iter().any(|link| link.buffer.is_some()), "finite `buffer`"),
        (scenario.ecn.is_some(), "`ecn`"),
        (scenario.routing == Routing::Adaptive, "adaptive `routing`"),
        (scenario.train_size.is_some(), "`train-size`"),
        (!scenario.flows.is_empty(), "background TCP `flow`"),
        (workload(|workload| workload.input.is_some()), "payloads, so no `input`"),
        (workload(|workload| workload.output.is_some()), "payloads, so no `output`"),
        (workload(|workload| workload.transfer != Transfer::Inline), "`transfer` but inline"),
    ];
    let refusal = |(_, what)| {
        Err(Error::input(format_args!("the flow model has no {what}; leave that out, or use `--model packet`")))
    };
    unmodelled.into_iter().find(|&(is_asked, _)| is_asked).map_or(Ok(()), refusal)
}

/// The endpoint of each rank.
pub fn placement(scenario: &Scenario, topology: &Topology) -> Result<Vec<NodeId>> {
    let placement: Placement = scenario.placement.parse().map_err(Error::input)?;
    topology.place(scenario.ranks.map(|ranks| ranks as usize), &placement, scenario.seed).map_err(Error::input)
}

/// How to run the topology. Faults are left out, since they have their times.
pub fn driver_config(scenario: &Scenario) -> Config {
    Config {
        seed: scenario.seed,
        costs: Costs {
            switch_latency: scenario.switch_latency,
            accelerator_latency: scenario.accelerator_latency,
            accelerator_rate: scenario.accelerator_rate.map(Rate::from_bps),
            loggp: scenario.loggp.is_some(),
        },
        capture: scenario.capture.clone(),
        mtu: scenario.mtu,
        packets_per_frame: scenario.packets_per_frame,
        train_bytes: scenario
            .train_size
            .filter(|_| scenario.loggp.is_none() && !has_credits(scenario))
            .map(|size| size as u32),
        replicate: scenario.replicate,
        ecn_bytes: scenario.ecn,
        credit: has_credits(scenario),
        flows: scenario.model == Model::Flow,
        // About a round trip, which on namespaces is mostly the wait for a processor.
        adaptive: (scenario.routing == Routing::Adaptive).then_some(if scenario.driver == Driver::Sim {
            Span::from_us(2)
        } else {
            Span::from_ms(1)
        }),
        ..Config::default()
    }
}

/// The Linux driver's own settings.
pub fn linux_options(scenario: &Scenario) -> Options {
    Options { link: if scenario.driver == Driver::Tap { LinkKind::Tap } else { LinkKind::Veth }, ..Options::default() }
}

/// Starts the topology on namespaces.
pub fn linux<N: LinuxNode>(
    scenario: &Scenario,
    topology: &Arc<Topology>,
    options: Options,
    make: impl FnMut(NodeId) -> N,
) -> Result<Linux<N>> {
    Linux::new(Arc::clone(topology), driver_config(scenario), options, make).map_err(linux_error)
}

/// The Linux driver's error, as one of the machine, the input or the run.
pub(crate) fn linux_error(error: genz_linux::Error) -> Error {
    match error {
        _ if error.is_forbidden() => Error::Host(error.to_string()),
        _ if error.is_bad_input() => Error::input(error),
        _ => Error::run(error),
    }
}

/// An accelerator for built-in workloads. It does without payloads if nothing will look at them.
pub fn accelerator(scenario: &Scenario, defect: Option<Defect>) -> Accelerator {
    // Members swap references to their memory as payloads.
    let is_inline = |workload: &Workload| workload.transfer == Transfer::Inline && workload.dissent.is_empty();
    let is_unseen = scenario.capture.is_none() && scenario.train_size.is_none() && defect.is_none();
    match has_no_data(scenario)
        && scenario.driver == Driver::Sim
        && is_unseen
        && scenario.workloads.iter().all(is_inline)
    {
        true => Accelerator::timing_only(),
        false => Accelerator::with_defect(defect),
    }
}

/// What an endpoint's work costs.
pub(crate) fn endpoint_config(scenario: &Scenario) -> genz_endpoint::Config {
    let loggp = scenario.loggp.map(|LogGp { latency, gap, gap_per_byte, overhead_per_byte, eager_limit, .. }| {
        let eager_limit = eager_limit.map_or(EAGER_LIMIT, |bytes| bytes as usize);
        genz_endpoint::LogGp { latency, gap, gap_per_byte, overhead_per_byte, eager_limit }
    });
    let is_on_host = execute(scenario) == Execute::Host;
    let costs = genz_endpoint::Costs {
        overhead: overhead(scenario),
        matching: scenario.match_time,
        reduce_rate: scenario.host_reduce_rate.map(Rate::from_bps),
        execute: if is_on_host { genz_endpoint::Execute::Host } else { genz_endpoint::Execute::Offload },
        loggp,
    };
    let flows = scenario.model == Model::Flow;
    genz_endpoint::Config { costs, timing_only: has_no_data(scenario) || flows, flows }
}

/// A group of these endpoints, with a window and timers that suit the fabric. `window_limit` is the driver's.
pub(crate) fn group_spec(
    scenario: &Scenario,
    topology: &Topology,
    members: Vec<NodeId>,
    timeout: Span,
    window_limit: Option<u32>,
) -> GroupSpec {
    let round_trip = round_trip(scenario, topology);
    let ports = members.iter().flat_map(|&member| topology.ports(member));
    let fastest = ports.map(|port| topology.link(port.link).rate).max();
    let in_flight = fastest.map_or(0, |rate| rate.bytes_in(round_trip));
    // The tree of a group that spans servers is on their uplinks.
    let spans_servers = members.iter().any(|&member| topology.server_of(member) != topology.server_of(members[0]));
    let uplinks = members.iter().map(|&member| topology.link(topology.uplink(member).link).rate).max();
    let in_tree = uplinks.filter(|_| spans_servers).map_or(in_flight, |rate| rate.bytes_in(round_trip));
    let is_simulated = scenario.driver == Driver::Sim;
    // A loss takes two more round trips to repair, through which the window must keep the link busy.
    let is_lossy = scenario.faults.iter().any(|fault| fault.loss + fault.corrupt > 0.0);
    let packets = |bytes: u64| {
        ((bytes / genz_wire::MAX_PAYLOAD as u64).max(64) << u8::from(is_lossy)).min(limits::WINDOW.max / 2) as u32
    };
    // The first poll comes after four idle round trips. A simulated window is one round trip's packets. On namespaces
    // it is one to four frames or, where links have a delay, as much as one poll covers.
    let polling_trip = round_trip + credit_waits(scenario, topology);
    let (window, poll) = match scenario.driver {
        // Where nothing can be lost, polls during a long flow would be most of its cost.
        Driver::Sim if scenario.model == Model::Flow && scenario.faults.is_empty() && scenario.kills.is_empty() => {
            (packets(in_tree), (polling_trip * 4).max(timeout / 256))
        }
        Driver::Sim => (packets(in_tree), polling_trip * 4),
        _ => {
            // Here a round trip is mostly the wait for a processor, which grows with the processes and with the open
            // collectives. Each poll timer wakes a process, so they are slower still unless packets are meant to be lost.
            let scheduling = Span::from_us(1000 + 50 * topology.len() as u64 + 4 * open_at_once(scenario, topology));
            let is_lossy = !scenario.faults.is_empty() || scenario.buffer.is_some();
            let shaped = topology.links().iter().any(|link| link.delay_given);
            let window = if shaped {
                POLL_SPAN
            } else {
                (FRAME_PACKETS * (GROUP_FRAMES / members.len().max(1)).clamp(1, 4)) as u32
            };
            let longest = scheduling * if is_lossy { 1 } else { 16 };
            (window, polling_trip * 4 + (timeout / 1024).clamp(scheduling, longest))
        }
    };
    let suited = window.min(window_limit.unwrap_or(u32::MAX));
    // Nodes of release 0.1 may take part on namespaces, and know of no wider window.
    let window = scenario.window.unwrap_or(suited).min(if is_simulated { u32::MAX } else { POLL_SPAN });
    // An endpoint in a pipeline pays for a receive and a send.
    let message_cost = overhead(scenario) * 2 + scenario.match_time;
    let message_window = match (scenario.window, window_limit) {
        (Some(_), _) => window,
        // A message crosses the whole fabric, where a segment goes half way, and only some packets are acknowledged.
        _ if is_simulated => 2 * packets(in_flight),
        // Most algorithms send to one peer at a time, but a receiver's buffer must have room for all of them at once.
        (_, limit) => {
            (limit.unwrap_or(u32::MAX) / members.len().max(1) as u32).min(4 * FRAME_PACKETS as u32).max(window)
        }
    };
    let messages = MessageTuning {
        window: Some(message_window),
        eager_scale: if is_simulated { in_flight.div_ceil(EAGER_LIMIT as u64).min(1 << 12) as u32 } else { 1 },
        cost_bytes: fastest.map_or(0, |rate| rate.bytes_in(message_cost)).min(u32::MAX.into()) as u32,
        carries_all_to_all: false,
        is_adaptive: scenario.routing == Routing::Adaptive,
    };
    let is_roomy = has_credits(scenario) && scenario.buffer.is_none();
    let backs_off = !is_roomy && topology.links().iter().any(|link| link.buffer.is_some());
    let is_lossless =
        is_simulated && !backs_off && scenario.faults.is_empty() && (scenario.kills.is_empty() || !scenario.recover);
    let is_crowded = !is_simulated && open_at_once(scenario, topology) > CROWD;
    let timers = Timers { backs_off, is_lossless, is_crowded, ..Timers::new(scenario.retry.unwrap_or(poll), timeout) };
    let Scenario { recover, slot_fallback, .. } = *scenario;
    let accelerator_rate = scenario.accelerator_rate.map(Rate::from_bps);
    // A vector that fills half a window or less is bound by latency. Loss widens the window, and must not change the tree.
    let usual_window = window >> u8::from(is_lossy && is_simulated && scenario.window.is_none());
    let least_bytes = if scenario.trees.is_some() { 1 } else { usual_window as usize / 2 * genz_wire::MAX_PAYLOAD };
    let split = SplitSpec { least_bytes, rails: spans_servers, trees: scenario.trees.or(Some(1)), accelerator_rate };
    GroupSpec { window, messages, split, recover, slot_fallback, ..GroupSpec::new(members, timers) }
}

/// How the manager acts on failures. With recovery it `reroutes` in any case.
pub(crate) fn policy(scenario: &Scenario, reroutes: bool) -> Policy {
    // On namespaces everything takes its own time, and a process may have to wait for a processor.
    let (reaction, hold_down, sweep_interval) = match scenario.driver {
        Driver::Sim => (scenario.detect + scenario.replan, Span::from_ms(10), Span::ZERO),
        _ => (Span::ZERO, Span::from_ms(1_000), Span::from_ms(50)),
    };
    match scenario.recover {
        true => Policy { reroutes: true, reaction, hold_down: hold_down.max(reaction * 100), sweep_interval },
        false if reroutes => Policy { reroutes, sweep_interval, ..Policy::default() },
        false => Policy { reaction, sweep_interval, ..Policy::default() },
    }
}

/// What runs schedules. In LogGP, the processor that computes is the one that pays for messages.
pub fn execute(scenario: &Scenario) -> Execute {
    scenario.execute.unwrap_or(if scenario.loggp.is_some() { Execute::Host } else { Execute::Offload })
}

/// The most collectives that are open at one time, added up over their members.
fn open_at_once(scenario: &Scenario, topology: &Topology) -> u64 {
    let members = |name: &str| {
        let group =
            scenario.groups.iter().find(|group| group.name.eq_ignore_ascii_case(name) && !group.ranks.is_empty());
        group.map_or(topology.endpoints().len(), |group| group.ranks.len()) as u64
    };
    let stages = scenario.workloads.chunk_by(|_, next| next.concurrent);
    let open = |stage: &[Workload]| stage.iter().map(|work| u64::from(work.outstanding) * members(&work.group)).sum();
    stages.map(open).max().unwrap_or(0)
}

/// Whether every payload is zeros.
fn has_no_data(scenario: &Scenario) -> bool {
    let are_traces = scenario.workloads.iter().all(|workload| workload.trace.is_some());
    scenario.timing_only || (are_traces && !scenario.workloads.is_empty())
}

fn has_credits(scenario: &Scenario) -> bool {
    scenario.flow_control == FlowControl::Credit
}

fn overhead(scenario: &Scenario) -> Span {
    scenario.loggp.map_or(scenario.overhead, |machine| machine.overhead)
}

/// An upper bound on a request's way to the root of an idle tree and its answer's way back.
fn round_trip(scenario: &Scenario, topology: &Topology) -> Span {
    let combining = scenario.accelerator_rate.map(|rate| Rate::from_bps(rate).time_for(genz_wire::MAX_PACKET as u64));
    let hop = scenario.switch_latency + scenario.accelerator_latency + combining.unwrap_or_default();
    let ends = overhead(scenario) + scenario.match_time;
    (topology.diameter_time() + hop * topology.diameter_hops().into() + ends) * 2
}

/// What a round trip adds where buffers are so small that a link waits for credit. Without it, polls could fill the link.
fn credit_waits(scenario: &Scenario, topology: &Topology) -> Span {
    // The shortest packet has this many bytes, and a link may always have one on its way.
    const SHORTEST: u64 = 40;
    let buffer = scenario.buffer.filter(|_| has_credits(scenario));
    buffer.map_or(Span::ZERO, |buffer| {
        topology.diameter_time() * (4 * genz_wire::MAX_PACKET as u64 / buffer.max(SHORTEST))
    })
}

fn spec(scenario: &Scenario) -> Result<Spec> {
    if let Some(path) = scenario.topology_file() {
        let spec = Spec::from_toml(&genz_scenario::read_text(path)?);
        return spec.map_err(|error| Error::input(format_args!("{}: {error}", path.display())));
    }
    if !scenario.topology.contains('\n') {
        return scenario.topology.parse().map_err(Error::input);
    }
    // The table was written out afresh, so its line numbers would mislead.
    let spec = genz_fabric::text::from_toml(&scenario.topology);
    spec.map_err(|error| Error::input(format_args!("in [topology]: {}", error.message)))
}

/// The link with this name, whichever end comes first. Users have no say over those inside a switch.
pub(crate) fn link(topology: &Topology, name: &str) -> Result<LinkId> {
    match topology.find_link(name) {
        Some(link) if topology.link(link).internal => {
            Err(Error::input(format_args!("the link {name:?} is inside a switch; name the accelerator instead")))
        }
        Some(link) => Ok(link),
        None => {
            let names: Vec<_> = (0..topology.links().len() as u32).map(|id| topology.link_name(LinkId(id))).collect();
            let (example, hint) = (&names[0], text::suggestion(name, names.iter().map(String::as_str)));
            Err(Error::input(format_args!("the topology has no link {name:?} (links are named as {example}){hint}")))
        }
    }
}

/// Refuses the chances of a link's faults unless each is one.
pub(crate) fn chances(all: [f64; 4]) -> Result<()> {
    let is_wrong = !all.iter().all(|chance| (0.0..=1.0).contains(chance));
    Error::refuse_first([(is_wrong, "a fault's chance must be from 0 to 1")])
}
