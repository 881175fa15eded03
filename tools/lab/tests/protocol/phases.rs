//! Skewed collectives: who decides a phase, what it carries, and how far a member may fall behind.

use genz_collective::{CollectiveParams, RankSet};
use genz_endpoint::{Command, Event, Post};
use genz_fabric::Span;
use genz_fabric::driver::Config;
use genz_fabric::topology::Topology;
use genz_wire::collective::{Kind, Skew, Trigger};

use crate::harness::{Bench, KINDS, bytes, ended, lossy, params, sum, tree};

fn skewed(skew: Skew, kind: Kind, quorum: u32) -> CollectiveParams {
    CollectiveParams { skew, quorum, ..params(kind, 200) }
}

#[test]
fn p18_all_members_act_on_one_bitmap_of_several_packets() {
    let (mut bench, late) = (Bench::patient("tree:3x700"), [0, 2_048, 2_099]);
    let params = CollectiveParams { count: 2, ..skewed(Skew::TwoPhase, Kind::AllReduce, 2_097) };
    bench.post_all_but(&late, params);
    bench.run_for(Span::from_ms(1));
    late.into_iter().for_each(|rank| bench.post(rank, params));
    let first = RankSet::all(2_100).without(&late.into_iter().collect());
    assert!(
        bench.expect_right(params).into_iter().all(|done| done.result.unwrap().contributors.as_ref() == Some(&first))
    );
}

#[test]
fn p19_each_input_counts_once_however_the_late_come() {
    let kinds = [Kind::AllReduce, Kind::Reduce, Kind::ReduceScatter];
    for (seed, (kind, trigger)) in
        (0..).zip(kinds.into_iter().flat_map(|kind| [(kind, Trigger::All), (kind, Trigger::Any)]))
    {
        let mut bench = Bench::with(tree(), lossy(seed), |spec| spec.window = 2);
        let params = CollectiveParams { trigger, ..skewed(Skew::TwoPhase, kind, 3) };
        bench.post_all_but(&[0, 3, 4], params);
        for rank in [4, 0, 3] {
            bench.run_for(Span::from_ms(100));
            bench.post(rank, params);
        }
        bench.expect_right(params);
        let partials = bench.others.iter().filter_map(|(_, event)| match event {
            Event::Partial { output, .. } => output.bytes(),
            _ => None,
        });
        let partials: Vec<_> = partials.collect();
        assert_eq!(partials.len(), 3);
        assert!(kind != Kind::AllReduce || partials.iter().all(|&partial| partial == bytes(&sum([1, 2, 5], 200))));
    }
}

#[test]
fn p20_a_member_falls_as_many_collectives_behind_as_there_are_lanes() {
    let mut bench = Bench::with(Topology::parse("star:4").unwrap(), Config::default(), |spec| spec.lanes = 3);
    let params = CollectiveParams { grace: Span::from_us(20), ..skewed(Skew::Quorum, Kind::AllReduce, 3) };
    (0..5).for_each(|_| bench.post_all_but(&[0], params));
    bench.run_for(Span::from_ms(10));
    assert_eq!(bench.take(1).len(), 3);
    for _ in 0..5 {
        bench.post(0, params);
        bench.run_for(Span::from_ms(1));
    }
    bench.settle();
    let late = bench.take(0);
    assert_eq!((late.len(), bench.take(1).len()), (5, 2));
    for completion in late {
        assert_eq!(completion.result.unwrap().contributors, Some((1..4).collect()));
        assert_eq!(completion.output.into_vec(), bytes(&sum(1..4, 200)));
    }
}

#[test]
fn p20_a_skewed_collective_does_not_overwrite_a_result_that_is_still_owed() {
    let mut bench = Bench::with(Topology::parse("star:3").unwrap(), Config::default(), |spec| spec.lanes = 1);
    bench.lose_one("e2", |head| head.response);
    bench.post_all(params(Kind::AllReduce, 1));
    bench.post_all(skewed(Skew::Quorum, Kind::AllReduce, 2));
    bench.settle();
    let results: Vec<_> = bench.take(2).into_iter().map(|completion| completion.output.into_vec()).collect();
    assert_eq!(results, [bytes(&sum(0..3, 1)), bytes(&sum(0..2, 200))]);
}

#[test]
fn a_late_member_that_disagrees_with_a_finished_quorum_alone_gets_the_error() {
    let (mut bench, params) = (Bench::new("star:3"), skewed(Skew::Quorum, Kind::AllReduce, 2));
    bench.post_all_but(&[2], params);
    bench.run_for(Span::from_ms(1));
    bench.post(2, CollectiveParams { count: 7, ..params });
    bench.settle();
    assert!(bench.take_one(0).result.is_ok());
    assert_eq!(ended(&bench.take_one(2)).1, "members disagree on the count: rank 2 has 7, and rank 0 has 200");
}

#[test]
fn a_solo_collective_runs_on_what_was_posted_ahead() {
    for kind in KINDS {
        let (mut bench, params) = (Bench::new("tree:2x3"), skewed(Skew::Solo, kind, 0));
        let group = bench.plan.id;
        for rank in 0..6 {
            bench.submit(rank, Post { ahead: true, ..bench.post_of(rank, params) });
        }
        for ranks in [&[][..], &[2, 4], &[0, 1, 3, 5]] {
            ranks.iter().for_each(|&rank| bench.tell(rank, Command::Enter { group, token: 0 }));
            bench.run_for(Span::from_ms(1));
        }
        let done: Vec<_> =
            bench.expect_right(params).iter().map(|completion| completion.done.as_ns() / 1_000_000).collect();
        assert_eq!(done, [2, 2, 1, 2, 1, 2], "{kind}");
    }
}
