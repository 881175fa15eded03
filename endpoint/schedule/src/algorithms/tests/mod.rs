//! Every generator against a plain computation, and the shapes that the algorithms' speed rests on.

mod executor;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use executor::{Rank, execute};
use genz_collective::{RankSet, Timers};
use genz_fabric::Span;
use genz_fabric::rng::Rng;
use genz_fabric::routes::Routes;
use genz_fabric::topology::{Placement, Topology};
use genz_manager::{GroupSpec, Planner};
use genz_reduce::{Reduction, fill_seeded};
use genz_wire::collective::{DataType, Op};

use super::multitree::{Forest, Operation};
use super::ring_order::RingOrder;
use super::*;
use crate::{Action, goal};

const ELEMENT: usize = 4;

/// A group on its fabric.
struct Placed {
    topology: Arc<Topology>,
    plan: Arc<GroupPlan>,
}

impl Deref for Placed {
    type Target = GroupPlan;

    fn deref(&self) -> &GroupPlan {
        &self.plan
    }
}

fn placed(shape: &str, ranks: Option<usize>, placement: &Placement) -> Placed {
    let topology = Arc::new(Topology::parse(shape).unwrap());
    let spec = GroupSpec::new(topology.place(ranks, placement, 7).unwrap(), Timers::new(Span::ZERO, Span::ZERO));
    Placed { plan: Planner::new(Arc::clone(&topology), None).create(&spec).unwrap().plan, topology }
}

fn group(shape: &str) -> Placed {
    placed(shape, None, &Placement::Packed)
}

/// Every size from 1 to 13, and each kind of graph with ranks scattered over it.
fn groups() -> impl Iterator<Item = Placed> {
    let scattered = [
        ("tree:3x4", 11),
        ("fat-tree:4", 16),
        ("mesh:3x3", 9),
        ("torus:4x4", 14),
        ("ring:7", 4),
        ("rail:3x4", 10),
        ("rail:4x2x2x2", 8),
    ];
    let stars = (1..=13).map(|size| placed("star:13", Some(size), &Placement::Packed));
    stars.chain(scattered.map(|(shape, ranks)| placed(shape, Some(ranks), &Placement::Random)))
}

fn schedules(plan: &Placed, params: &CollectiveParams, phase: Option<&Phase>) -> Vec<Schedule> {
    let job = |rank| Job {
        topology: &plan.topology,
        plan,
        params,
        algorithm: params.algorithm,
        element_size: ELEMENT,
        rank,
        phase,
        counts: None,
        leg: None,
    };
    (0..plan.size()).map(|rank| generate(&job(rank))).collect()
}

fn seeded(data_type: DataType, rank: u32, elements: usize) -> Vec<u8> {
    let mut bytes = vec![0; elements * ELEMENT];
    fill_seeded(data_type, 1, rank, &mut bytes);
    bytes
}

fn sum<'a>(vectors: impl IntoIterator<Item = &'a Vec<u8>>) -> Vec<u8> {
    let add = |left: Vec<u8>, right: Vec<u8>| {
        let pairs = left.as_chunks().0.iter().zip(right.as_chunks().0);
        pairs.flat_map(|(&a, &b)| u32::from_le_bytes(a).wrapping_add(u32::from_le_bytes(b)).to_le_bytes()).collect()
    };
    vectors.into_iter().cloned().reduce(add).unwrap_or_default()
}

/// Gives the inputs and the outputs.
fn run(plan: &Placed, params: &CollectiveParams, rng: &mut Rng) -> (Vec<Vec<u8>>, Vec<Vec<u8>>) {
    let elements = |blocks: u32| (blocks * params.count) as usize;
    let rank = |(rank, schedule)| {
        let (given, taken) = params.blocks(rank, plan.size());
        let input = seeded(params.data_type, rank, elements(given));
        Rank { schedule, input, partial: Vec::new(), output_bytes: elements(taken) * ELEMENT }
    };
    let ranks: Vec<Rank> = (0..).zip(schedules(plan, params, None)).map(rank).collect();
    let inputs = ranks.iter().map(|rank| rank.input.clone()).collect();
    (inputs, execute(ranks, Reduction::new(params.data_type, Op::Sum, None).unwrap(), rng))
}

fn expected(params: &CollectiveParams, inputs: &[Vec<u8>], rank: usize) -> Vec<u8> {
    let (root, bytes) = (params.root as usize, params.count as usize * ELEMENT);
    let block = |vector: &Vec<u8>| vector[rank * bytes..][..bytes].to_vec();
    match params.kind {
        Kind::Gather | Kind::Reduce if rank != root => Vec::new(),
        Kind::Broadcast => inputs[root].clone(),
        Kind::Scatter => block(&inputs[root]),
        Kind::Gather | Kind::AllGather => inputs.concat(),
        Kind::ReduceScatter => block(&sum(inputs)),
        Kind::AllToAll => inputs.iter().flat_map(block).collect(),
        _ => sum(inputs),
    }
}

/// The share of a vector of `bytes` that the busiest link carries, a wide link counting as several.
fn busiest_link(plan: &Placed, schedules: &[Schedule], bytes: usize) -> f64 {
    let (routes, mut loads) = (Routes::new(Arc::clone(&plan.topology)), BTreeMap::new());
    for (sender, schedule) in plan.members.iter().zip(schedules) {
        for step in &schedule.steps {
            let Action::Send { to, from, .. } = step.action else { continue };
            for port in routes.path(sender.node, plan.members[to as usize].node).unwrap() {
                let width = f64::from(plan.topology.link(port.link).width);
                *loads.entry((port.link, port.side)).or_insert(0.0) += from.len as f64 / width;
            }
        }
    }
    loads.into_values().fold(0.0, f64::max) / bytes as f64
}

#[test]
fn every_algorithm_gives_the_plain_result_in_any_order() {
    use Kind::*;
    let mut rng = Rng::new(1);
    for plan in groups() {
        for kind in [Barrier, Broadcast, Scatter, Gather, AllGather, Reduce, AllReduce, ReduceScatter, AllToAll] {
            assert!(on_hosts(kind).any(|algorithm| algorithm == fallback(kind, 8, plan.size())));
            for algorithm in on_hosts(kind) {
                for (count, tiles) in [(0, 0), (1, 4), (5, 0), (37, 5)] {
                    let root = rng.below(plan.size().into()) as u32;
                    let params = CollectiveParams {
                        algorithm,
                        root,
                        tiles,
                        data_type: DataType::U32,
                        ..CollectiveParams::new(kind, count)
                    };
                    let (inputs, outputs) = run(&plan, &params, &mut rng);
                    for (rank, output) in outputs.iter().enumerate() {
                        assert_eq!(
                            *output,
                            expected(&params, &inputs, rank),
                            "rank {rank} of {}: {params:?}",
                            plan.size()
                        );
                    }
                }
            }
        }
    }
}

#[test]
fn float_sums_have_the_same_bits_at_every_rank_and_in_every_order() {
    let mut rng = Rng::new(2);
    for plan in groups() {
        for algorithm in on_hosts(Kind::AllReduce) {
            let params = CollectiveParams { algorithm, ..CollectiveParams::new(Kind::AllReduce, 600) };
            let outputs = [run(&plan, &params, &mut rng).1, run(&plan, &params, &mut rng).1].concat();
            assert!(outputs.iter().all(|output| *output == outputs[0]), "{algorithm} among {}", plan.size());
        }
    }
}

#[test]
fn nobody_leaves_a_barrier_that_one_rank_has_not_entered() {
    for plan in groups().filter(|plan| plan.size() > 1) {
        for algorithm in on_hosts(Kind::Barrier) {
            let schedules =
                schedules(&plan, &CollectiveParams { algorithm, ..CollectiveParams::new(Kind::Barrier, 0) }, None);
            for absent in 0..plan.size() {
                assert_eq!(held_up_by(&schedules, absent), RankSet::all(plan.size()), "{algorithm}");
            }
        }
    }
}

/// The ranks with a step that depends, through any number of messages, on `absent`.
fn held_up_by(schedules: &[Schedule], absent: u32) -> RankSet {
    let mut stuck: Vec<(u32, usize)> = (0..schedules[absent as usize].steps.len()).map(|step| (absent, step)).collect();
    let mut next = 0;
    while let Some(&(rank, id)) = stuck.get(next) {
        next += 1;
        let action = schedules[rank as usize].steps[id].action;
        for (other, schedule) in (0..).zip(schedules) {
            for (other_id, step) in schedule.steps.iter().enumerate() {
                let receives_it = matches!((action, step.action), (Action::Send { to, tag, .. }, Action::Recv { from, tag: wanted, .. })
                    if (to, Some(rank), Some(tag)) == (other, from, wanted));
                let follows_it = other == rank && step.all.contains(&(id as u32));
                if (receives_it || follows_it) && !stuck.contains(&(other, other_id)) {
                    stuck.push((other, other_id));
                }
            }
        }
    }
    stuck.into_iter().map(|(rank, _)| rank).collect()
}

#[test]
fn any_algorithm_runs_any_phase() {
    let mut rng = Rng::new(3);
    for plan in groups() {
        for algorithm in on_hosts(Kind::AllReduce) {
            for count in [0, 1, 3, 41, 41, 41, 41, 97] {
                let mut some = |of: &RankSet| {
                    let chance = *rng.pick(&[0.0, 0.15, 0.5, 0.9, 1.0]);
                    of.iter().filter(|_| rng.chance(chance)).collect::<RankSet>()
                };
                let all = RankSet::all(plan.size());
                let holders = some(&all);
                let contributors = some(&all.without(&holders)).union(&some(&holders).iter().take(1).collect());
                let members = holders.union(&contributors).union(&some(&all));
                let phase = Phase { index: 1, members, contributors, holders, last: false };
                let params = CollectiveParams { algorithm, tiles: 90, ..CollectiveParams::new(Kind::AllReduce, count) };
                if !(phase.holders.is_empty() && phase.contributors.is_empty()) {
                    check_phase(&plan, &params, &phase, &mut rng);
                }
            }
        }
    }
}

fn check_phase(plan: &Placed, params: &CollectiveParams, phase: &Phase, rng: &mut Rng) {
    let elements = (params.count * params.blocks(0, plan.size()).0) as usize;
    let vector = |seed: u32, has: bool| if has { seeded(DataType::U32, seed, elements) } else { Vec::new() };
    let rank = |(rank, schedule)| Rank {
        schedule,
        input: vector(rank, phase.contributors.contains(rank)),
        partial: vector(999, phase.holders.contains(rank)),
        output_bytes: elements * ELEMENT,
    };
    let ranks = (0..).zip(schedules(plan, params, Some(phase))).map(rank).collect();
    let outputs = execute(ranks, Reduction::new(DataType::U32, Op::Sum, None).unwrap(), rng);
    let seeds = phase.contributors.iter().chain(phase.holders.first().map(|_| 999));
    let whole = sum(&seeds.map(|seed| vector(seed, true)).collect::<Vec<_>>());
    for rank in phase.members.iter().map(|rank| rank as usize) {
        assert_eq!(outputs[rank], whole, "rank {rank} by {} in {phase:?}", params.algorithm);
    }
}

#[test]
fn a_phase_of_a_reduce_scatter_gives_everyone_the_whole_vector() {
    let (plan, all) = (group("tree:2x3"), RankSet::all(6));
    for algorithm in on_hosts(Kind::ReduceScatter) {
        let phase = Phase { members: all.clone(), contributors: all.clone(), ..Phase::default() };
        check_phase(
            &plan,
            &CollectiveParams { algorithm, ..CollectiveParams::new(Kind::ReduceScatter, 5) },
            &phase,
            &mut Rng::new(4),
        );
    }
}

#[test]
fn a_first_phase_with_everyone_in_it_is_the_ordinary_all_reduce() {
    let (plan, all) = (group("torus:3x3"), RankSet::all(9));
    let phase = Phase { members: all.clone(), contributors: all, last: true, ..Phase::default() };
    let kind = Kind::AllReduce;
    for params in on_hosts(kind).map(|algorithm| CollectiveParams { algorithm, ..CollectiveParams::new(kind, 1000) }) {
        assert_eq!(schedules(&plan, &params, Some(&phase)), schedules(&plan, &params, None));
    }
}

#[test]
fn a_late_phase_spreads_its_load_over_every_link() {
    let load = |plan: &Placed, algorithm, late: &[u32]| {
        let (members, contributors) = (RankSet::all(plan.size()), late.iter().copied().collect());
        let phase = Phase { index: 1, holders: members.without(&contributors), members, contributors, last: true };
        let params = CollectiveParams { algorithm, ..CollectiveParams::new(Kind::AllReduce, 1 << 20) };
        busiest_link(plan, &schedules(plan, &params, Some(&phase)), ELEMENT << 20)
    };
    let (star, torus) = (group("star:16"), group("torus:4x4"));
    for late in 0..16 {
        assert_eq!(load(&star, Algorithm::Ring, &[late]), 1.0);
        assert!(load(&torus, Algorithm::MultiTree, &[late]) < 0.251, "the trees from rank {late} share a link");
    }
    assert!(load(&star, Algorithm::Ring, &[1, 6, 7, 12]) < 15.0 / 12.0 + 0.01);
    let many = [0, 1, 2, 3, 4, 5, 6, 9];
    assert!(load(&star, Algorithm::Ring, &many) <= 2.0 && load(&torus, Algorithm::MultiTree, &many) <= 10.0 / 16.0);
    for (plan, late, most) in
        [(&torus, &[3, 9][..], 0.34), (&torus, &[1, 6, 7, 12], 0.44), (&group("torus:8x8"), &[9], 0.34)]
    {
        let load = load(plan, Algorithm::MultiTree, late);
        assert!(load < most, "{load} with {late:?} late");
    }
}

#[test]
fn a_ring_uses_no_link_twice_wherever_the_ranks_are() {
    for shape in ["tree:4x4", "tree:2x3x2", "ring:9", "mesh:4x4", "mesh:5x6", "torus:3x3", "torus:8x8", "mesh:16x16"] {
        let plan = placed(shape, None, &Placement::Random);
        let (ring, routes) = (RingOrder::ring(&plan.topology, &plan, None), Routes::new(Arc::clone(&plan.topology)));
        let node = |rank: u32| plan.members[rank as usize].node;
        let hops = ring.ranks.iter().flat_map(|&rank| routes.path(node(rank), node(ring.after(rank, 1))).unwrap());
        let mut ports: Vec<_> = hops.map(|port| (port.link, port.side)).collect();
        ports.sort_unstable();
        assert!(ports.windows(2).all(|pair| pair[0] != pair[1]), "{shape}");
    }
}

#[test]
fn multitree_needs_few_steps_and_shares_no_link_within_one() {
    for (shape, most) in [("mesh:2x2", 2), ("mesh:4x4", 8), ("torus:4x4", 5), ("torus:8x8", 17), ("tree:2x4", 20)] {
        let plan = group(shape);
        let (forest, routes) = (Forest::of(&plan.topology, &plan, None), Routes::new(Arc::clone(&plan.topology)));
        assert!(forest.steps() <= most, "{shape} takes {} steps", forest.steps());
        let mut uses = BTreeMap::new();
        for (step, parent, child) in forest.ranks().iter().flat_map(|&root| forest.tree(root)) {
            for port in routes.path(plan.members[parent as usize].node, plan.members[child as usize].node).unwrap() {
                let uses = uses.entry((step, port.link, port.side)).or_insert(0);
                *uses += 1;
                assert!(*uses <= plan.topology.link(port.link).width, "{shape}, step {step}");
            }
        }
    }
}

#[test]
fn a_multitree_table_lists_what_the_schedule_sends() {
    let plan = group("mesh:3x3");
    let params = CollectiveParams { algorithm: Algorithm::MultiTree, ..CollectiveParams::new(Kind::AllReduce, 100) };
    for (rank, schedule) in (0..).zip(schedules(&plan, &params, None)) {
        let mut listed = Vec::new();
        for row in Forest::of(&plan.topology, &plan, None).table(rank, 100, ELEMENT) {
            let peers = if row.operation == Operation::Reduce { Vec::from_iter(row.parent) } else { row.children };
            listed.extend(peers.into_iter().map(|to| (to, row.offset, row.size)));
        }
        let sends = schedule.steps.iter().filter_map(|step| match step.action {
            Action::Send { to, from, .. } => Some((to, from.offset, from.len)),
            _ => None,
        });
        let mut sent: Vec<_> = sends.collect();
        sent.sort_unstable();
        listed.sort_unstable();
        assert_eq!(sent, listed);
    }
}

#[test]
fn every_algorithm_can_be_written_as_goal_and_read_back() {
    let plan = group("mesh:3x2");
    for &kind in Kind::ALL {
        for algorithm in on_hosts(kind) {
            let mut text = Vec::new();
            goal::write_header(&mut text, plan.size()).unwrap();
            let written = schedules(&plan, &CollectiveParams { algorithm, ..CollectiveParams::new(kind, 2000) }, None);
            (0..).zip(&written).for_each(|(rank, schedule)| goal::write_rank(&mut text, rank, schedule).unwrap());
            let read = goal::parse(&text).unwrap().schedules;
            assert_eq!(busiest_link(&plan, &read, 1), busiest_link(&plan, &written, 1), "{kind} by {algorithm}");
        }
    }
}

#[test]
fn a_refusal_says_what_to_do_instead() {
    let refusal = |algorithm, kind, ranks, count| check(algorithm, kind, ranks, count).map_err(|it| it.to_string());
    assert_eq!(
        refusal(Algorithm::Ring, Kind::AllToAll, 4, 1).unwrap_err(),
        "the ring algorithm does not offer all-to-all; these do: accelerator, direct, best"
    );
    assert_eq!(refusal(Algorithm::MultiTree, Kind::AllReduce, 1024, 1), Ok(()));
    assert!(refusal(Algorithm::MultiTree, Kind::AllReduce, 1025, 1).unwrap_err().contains("another algorithm"));
    for kind in Kind::ALL.iter().copied().filter(|&kind| offers(Algorithm::Binomial, kind)) {
        for bytes in [8, 1 << 20] {
            assert_eq!(refusal(fallback(kind, bytes, 1 << 16), kind, 1 << 16, bytes as u32), Ok(()));
        }
    }
}
