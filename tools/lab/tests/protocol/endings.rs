//! Aborts, mismatches, timeouts and deaths.

use genz_collective::{CollectiveParams, RankSet};
use genz_endpoint::{AbortTarget, Command, Error};
use genz_fabric::driver::{Config, Driver};
use genz_fabric::topology::Topology;
use genz_fabric::{Span, Time};
use genz_wire::ack::{Ack, reason};
use genz_wire::collective::{Algorithm, DataType, Field, Kind, Op};
use genz_wire::{Class, Packet};

use crate::harness::{Bench, KINDS, TIMEOUT, ended, head, lossy, params, tree};

fn abort(bench: &mut Bench, rank: u32, target: AbortTarget) {
    bench.tell(rank, Command::Abort { group: bench.plan.id, target });
}

/// The same shape with accelerators, and with the members as the tree.
fn both(shape: &str) -> [Bench; 2] {
    let bare = Topology::from_toml(&format!("version = 1\nshape = \"{shape}\"\naccelerators = \"none\"")).unwrap();
    [Bench::new(shape), Bench::with(bare, Config::default(), |_| {})]
}

fn works_afterwards(bench: &mut Bench) {
    for _ in 0..=bench.plan.lanes {
        bench.post_all(params(Kind::AllReduce, 100));
        bench.expect_right(params(Kind::AllReduce, 100));
    }
}

#[test]
fn p9_an_abort_answers_every_request_that_was_held() {
    let mut bench = Bench::new("star:3");
    let tap = bench.tap();
    bench.post_all_but(&[2], params(Kind::AllReduce, 640));
    bench.run_for(Span::from_us(10));
    abort(&mut bench, 0, AbortTarget::Oldest);
    bench.settle();
    let refusal = |packet: &[u8]| {
        let packet = Packet::new(packet).unwrap();
        packet.class() == Class::Ack && Ack::parse(packet).unwrap().reason == reason::PKT_EXE_ABORT
    };
    assert_eq!(tap.lock().unwrap().iter().filter(|(to, packet)| to == "e1" && refusal(packet)).count(), 10);
}

#[test]
fn p13_whenever_an_abort_comes_all_members_end_alike() {
    for kind in KINDS {
        let mut outcomes = [0, 0];
        for step in 0..24 {
            let config = if step % 2 == 0 { Config::default() } else { lossy(step) };
            let mut bench = Bench::with(tree(), config, |_| {});
            bench.post_all_but(&[5], params(kind, 300));
            bench.run_for(Span::from_us(3));
            if step < 2 {
                abort(&mut bench, 1, AbortTarget::Token(0));
                bench.run_for(Span::from_ns(1));
            }
            bench.post(5, params(kind, 300));
            bench.run_for(Span::from_ns(step * 400));
            abort(&mut bench, 1, AbortTarget::Token(0));
            bench.settle();
            let right = (0..6).filter(|&rank| bench.take_one(rank).result.is_ok()).count();
            assert!(right == 0 || right == 6, "{kind}, step {step}: {right} have a result");
            outcomes[right / 6] += 1;
            bench.post_all(params(kind, 300));
            bench.expect_right(params(kind, 300));
        }
        assert!(outcomes[0] > 0 && outcomes[1] > 0, "{kind} never raced: {outcomes:?}");
    }
}

#[test]
fn p13_a_late_member_learns_of_the_abort_and_another_group_does_not() {
    for mut bench in both("tree:2x3") {
        bench.post_all_but(&[5], params(Kind::AllReduce, 300));
        let bystander = bench.regroup(0..6);
        bench.post_all_but(&[5], params(Kind::AllReduce, 300));
        abort(&mut bench, 2, AbortTarget::Oldest);
        bench.run_for(Span::from_ms(1));
        bench.post(5, params(Kind::AllReduce, 300));
        bench.run_for(Span::ZERO);
        (0..6).for_each(|rank| assert_eq!(ended(&bench.take_one(rank)).1, "rank 2 aborted the collective"));
        let aborted = std::mem::replace(&mut bench.plan, bystander);
        bench.post(5, params(Kind::AllReduce, 300));
        bench.expect_right(params(Kind::AllReduce, 300));
        bench.plan = aborted;
        works_afterwards(&mut bench);
    }
}

#[test]
fn p14_all_abort_ends_what_anyone_has_posted_and_a_copy_of_it_ends_nothing() {
    for mut bench in both("tree:2x3") {
        let tap = bench.tap();
        (0..12).for_each(|_| bench.post_all_but(&[4], params(Kind::AllReduce, 10)));
        abort(&mut bench, 4, AbortTarget::All);
        bench.run_for(Span::from_ms(1));
        (0..12).for_each(|_| bench.post(4, params(Kind::AllReduce, 10)));
        bench.settle();
        for rank in 0..6 {
            assert_eq!(bench.take(rank).iter().filter(|completion| ended(completion).0.all).count(), 12);
        }
        bench.post_all_but(&[4], params(Kind::AllReduce, 10));
        let old: Vec<_> = tap
            .lock()
            .unwrap()
            .iter()
            .filter(|(to, packet)| !to.starts_with('s') && head(packet).is_some())
            .cloned()
            .collect();
        old.iter().for_each(|(to, packet)| bench.inject(to, packet));
        bench.run_for(Span::from_ms(1));
        bench.post(4, params(Kind::AllReduce, 10));
        bench.expect_right(params(Kind::AllReduce, 10));
    }
}

#[test]
fn p15_a_mismatch_is_named_to_everyone_and_the_group_goes_on() {
    for kind in [Kind::AllReduce, Kind::Reduce, Kind::Broadcast, Kind::Scatter, Kind::Gather] {
        let ours = params(kind, 100);
        let theirs = [
            (Field::Kind, CollectiveParams { kind: Kind::AllGather, ..ours }),
            (Field::Type, CollectiveParams { data_type: DataType::I32, ..ours }),
            (Field::Op, CollectiveParams { op: Op::Max, ..ours }),
            (Field::Root, CollectiveParams { root: 4, ..ours }),
            (Field::Root, CollectiveParams { root: 2, ..ours }),
            (Field::Count, CollectiveParams { count: 1_000, ..ours }),
            (Field::Algorithm, CollectiveParams { algorithm: Algorithm::Direct, ..ours }),
        ];
        for (field, theirs) in theirs.into_iter().filter(|(_, theirs)| theirs.normalised() != ours.normalised()) {
            let mut bench = Bench::patient("tree:2x3");
            bench.post_all_but(&[4], ours);
            bench.post(4, theirs);
            bench.run_for(TIMEOUT);
            // A schedule that only sends is over before anyone can object.
            for rank in (0..6).filter(|&rank| rank != 4 || field != Field::Algorithm) {
                let completion = bench.take_one(rank);
                assert!(
                    field == Field::Algorithm || ended(&completion).0.cause.field == field,
                    "{kind}: {completion:?}"
                );
                assert!(completion.result.is_err());
            }
            bench.take(4);
            works_afterwards(&mut bench);
        }
    }
}

#[test]
fn p16_a_timeout_names_the_absent_and_the_group_goes_on() {
    for mut bench in both("tree:2x10") {
        bench.post_all_but(&[1, 18], params(Kind::AllReduce, 300));
        bench.run_for(TIMEOUT);
        [1, 18].into_iter().for_each(|rank| bench.post(rank, params(Kind::AllReduce, 300)));
        bench.run_for(Span::ZERO);
        (0..20).for_each(|rank| assert_eq!(ended(&bench.take_one(rank)).1, "timed out waiting for ranks 1, 18"));
        works_afterwards(&mut bench);
    }
}

#[test]
fn p16_a_member_that_comes_just_in_time_is_waited_for() {
    let mut bench = Bench::new("tree:2x3");
    bench.post_all_but(&[4], params(Kind::AllReduce, 300));
    bench.run_for(TIMEOUT / 100 * 99);
    bench.post(4, params(Kind::AllReduce, 300));
    bench.expect_right(params(Kind::AllReduce, 300));
}

#[test]
fn p16_the_missing_are_named_when_their_bitmap_takes_several_packets() {
    let (mut bench, late) = (Bench::patient("tree:3x700"), [5, 2_047, 2_048, 2_099]);
    bench.post_all_but(&late, params(Kind::Barrier, 0));
    bench.run_for(TIMEOUT);
    assert_eq!(ended(&bench.take_one(0)).0.missing, late.into_iter().collect::<RankSet>());
}

#[test]
fn p17_dead_members_are_named_within_the_timeout_whenever_they_die() {
    for died in [Span::ZERO, TIMEOUT / 10 * 9] {
        for mut bench in both("tree:2x3") {
            ["e2", "e5"].into_iter().for_each(|name| bench.sim.kill(bench.node(name), Time::ZERO + died).unwrap());
            bench.post_all_but(&[2, 5], params(Kind::AllReduce, 300));
            bench.run_for(TIMEOUT);
            for rank in [0, 1, 3, 4] {
                assert_eq!(ended(&bench.take_one(rank)).0.missing, [2, 5].into_iter().collect::<RankSet>());
            }
            bench.post(0, params(Kind::Barrier, 0));
            bench.run_for(Span::ZERO);
            assert!(matches!(bench.take_one(0).result, Err(Error::Ended { .. })));
        }
    }
}

#[test]
fn p17_a_dead_accelerator_is_named_on_both_sides_and_a_new_group_avoids_it() {
    for name in ["a0", "a1"] {
        let mut bench = Bench::new("tree:2x3");
        let dead = bench.node(name);
        bench.sim.kill(dead, Time::ZERO + Span::from_us(5)).unwrap();
        bench.post_all(params(Kind::AllReduce, 100_000));
        bench.settle();
        (0..6).for_each(|rank| assert_eq!(ended(&bench.take_one(rank)).1, format!("{name} does not answer")));
        bench.manager.handle_unreachable(bench.sim.now(), dead);
        bench.regroup(0..6);
        assert!(bench.plan.is_accelerated());
        works_afterwards(&mut bench);
    }
}
