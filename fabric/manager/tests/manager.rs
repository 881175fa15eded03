//! The manager, driven by hand.

use std::sync::Arc;

use genz_collective::{RankSet, Timers};
use genz_fabric::switch::SwitchControl;
use genz_fabric::topology::Topology;
use genz_fabric::{NodeId, Span, Time};
use genz_manager::{GroupSpec, JoinError, Manager, Output, Planner, Policy, Request};

const TIMEOUT: Span = Span::from_ms(10);

fn manager(shape: &str, reroutes: bool) -> (Manager, Arc<Topology>) {
    let topology = Arc::new(Topology::parse(shape).unwrap());
    let tune = |members, timeout| GroupSpec::new(members, Timers::new(Span::from_us(50), timeout));
    let policy = Policy { reroutes, ..Policy::default() };
    (Manager::new(Planner::new(topology.clone(), None), topology.endpoints().to_vec(), policy, tune), topology)
}

fn ask(manager: &mut Manager, rank: u32, ranks: &[u32]) {
    let request = Request::Join { ticket: 7, key: 0, timeout: TIMEOUT, ranks: ranks.into() };
    manager.handle_request(Time::ZERO, NodeId(rank), request);
}

/// Plays nodes that confirm everything, but for the silent ones, and gives the answers to programs.
fn answers(manager: &mut Manager, silent: &[NodeId]) -> Vec<Result<u32, JoinError>> {
    let mut answers = Vec::new();
    while let Some((node, output)) = manager.poll_output() {
        match output {
            _ if silent.contains(&node) => {}
            Output::Join(plan, _) => manager.handle_confirmation(node, plan.id),
            Output::Leave(group) => manager.handle_confirmation(node, group),
            Output::Answer(_, answer) => answers.push(answer),
            _ => {}
        }
    }
    answers
}

/// For each switch that is given routes, how many links they avoid.
fn avoided(manager: &mut Manager) -> Vec<usize> {
    let links = |(_, output)| match output {
        Output::Configure(SwitchControl::Avoid(failures)) => Some(failures.links.len()),
        _ => None,
    };
    std::iter::from_fn(|| manager.poll_output()).filter_map(links).collect()
}

#[test]
fn a_group_forms_when_all_have_asked_and_lasts_until_all_have_released_it_or_died() {
    let (mut manager, _) = manager("star:3", true);
    ask(&mut manager, 0, &[2, 0]);
    assert_eq!(answers(&mut manager, &[]), []);
    ask(&mut manager, 2, &[2, 0]);
    assert_eq!(answers(&mut manager, &[]), [Ok(1), Ok(1)]);
    manager.handle_request(Time::ZERO, NodeId(0), Request::Release { group: 1 });
    assert_eq!((manager.groups().count(), manager.poll_deadline()), (1, None));
    manager.handle_unreachable(Time::ZERO, NodeId(2));
    answers(&mut manager, &[]);
    assert_eq!((manager.groups().count(), manager.unconfirmed(1).count()), (0, 0));
}

#[test]
fn a_group_that_cannot_form_names_the_absent_the_dead_or_the_silent() {
    let (mut manager, topology) = manager("star:3", true);
    let (second, accelerator) = (RankSet::from_iter([1]), topology.find("a0").unwrap());
    ask(&mut manager, 0, &[0, 2]);
    assert_eq!(manager.poll_deadline(), Some(Time::ZERO + TIMEOUT));
    manager.handle_timeout(Time::ZERO + TIMEOUT);
    assert_eq!(answers(&mut manager, &[]), [Err(JoinError::Missing(second.clone()))]);

    ask(&mut manager, 0, &[0, 2]);
    manager.handle_unreachable(Time::ZERO, NodeId(2));
    ask(&mut manager, 1, &[1, 2]);
    assert_eq!(answers(&mut manager, &[]), vec![Err(JoinError::Dead(second)); 2]);

    ask(&mut manager, 0, &[0]);
    assert_eq!(answers(&mut manager, &[accelerator]), []);
    manager.handle_timeout(Time::ZERO + TIMEOUT);
    assert_eq!(answers(&mut manager, &[]), [Err(JoinError::Unconfirmed("a0".into()))]);
    assert_eq!(manager.groups().count(), 0);
}

#[test]
fn a_link_that_comes_back_is_used_again() {
    let (mut manager, topology) = manager("tree:2x1", true);
    let link = [topology.find_link("s0-s1").unwrap()];
    for (is_up, links) in [(false, 1), (true, 0)] {
        // Both ends report it.
        (0..2).for_each(|_| manager.handle_carrier(Time::ZERO, &link, is_up));
        assert_eq!(avoided(&mut manager), [links; 3]);
        (0..2).for_each(|rank| ask(&mut manager, rank, &[0, 1]));
        assert_eq!(answers(&mut manager, &[]).iter().map(Result::is_ok).collect::<Vec<_>>(), [is_up; 2]);
    }
}

#[test]
fn held_routes_wait_for_the_request_and_the_larger_part_of_a_split_fabric_survives() {
    let (mut manager, topology) = manager("tree:3x2", false);
    manager.handle_carrier(Time::ZERO, &[topology.find_link("s0-s1").unwrap()], false);
    manager.handle_unreachable(Time::ZERO, topology.find("e5").unwrap());
    assert_eq!(avoided(&mut manager), [0; 0]);
    manager.reroute(Time::ZERO);
    assert_eq!(avoided(&mut manager), [1; 4]);
    assert_eq!(manager.survivors().iter().map(|&node| topology.name(node)).collect::<Vec<_>>(), ["e2", "e3", "e4"]);
}
