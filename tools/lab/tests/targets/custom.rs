//! Algorithms that users write: right ones run as the built-in ones do, and wrong ones are refused with the reason.

use genz_lab::algorithm::{CustomAlgorithm, Mistake, ScheduleBuilder};
use genz_lab::report::Status;
use genz_lab::{Error, Kind, Report};

use crate::{FAULTS, scenario, time_ns};

type Steps = Result<(), Mistake>;

fn run(line: &str, build: impl Fn(&mut ScheduleBuilder) -> Steps + Send + Sync + 'static) -> Result<Report, Error> {
    let mut scenario = scenario(line);
    scenario.workloads[0].custom = Some(CustomAlgorithm::new("mine", build));
    genz_lab::run(&scenario)
}

#[track_caller]
fn passes(line: &str, build: fn(&mut ScheduleBuilder) -> Steps) -> Report {
    let report = run(line, build).unwrap();
    let ran = &report.workloads[0];
    assert_eq!((report.status, &*ran.path, ran.wrong), (Status::Ok, "mine", 0), "{line}: {:?}", report.errors);
    assert_eq!((ran.checked, &report.settings["workload"][0]["algorithm"]), (ran.completed, &"mine".into()), "{line}");
    report
}

fn ring(s: &mut ScheduleBuilder) -> Steps {
    let (rank, size, pieces) = (s.rank(), s.size(), s.output().split(s.size()));
    let piece = |turn: u32| pieces[((rank + 2 * size - turn) % size) as usize];
    s.copy(s.output(), s.input())?;
    for turn in 0..2 * (size - 1) {
        s.send((rank + 1) % size, piece(turn))?;
        let into = if turn < size - 1 { s.scratch(piece(turn + 1).len())? } else { piece(turn + 1) };
        s.receive((rank + size - 1) % size, into)?;
        if turn < size - 1 {
            s.combine(piece(turn + 1), into)?;
        }
    }
    Ok(())
}

/// Right for a power of two ranks. With others, some data comes round twice.
fn dissemination(s: &mut ScheduleBuilder) -> Steps {
    s.copy(s.output(), s.input())?;
    for hop in (0..s.size().next_power_of_two().ilog2()).map(|round| 1 << round) {
        let theirs = s.scratch(s.output().len())?;
        s.send((s.rank() + hop) % s.size(), s.output())?;
        s.receive((s.rank() + s.size() - hop) % s.size(), theirs)?;
        s.combine(s.output(), theirs)?;
    }
    Ok(())
}

/// Any collective, with each block sent straight to the rank that needs it.
fn straight(s: &mut ScheduleBuilder) -> Steps {
    let (kind, size, root, me) = (s.collective(), s.size(), s.root(), s.rank());
    let gives = |rank| rank == root || !matches!(kind, Kind::Broadcast | Kind::Scatter);
    let gets = |rank| rank == root || !matches!(kind, Kind::Gather | Kind::Reduce);
    for to in (0..size).filter(|&to| gives(me) && gets(to)) {
        let is_cut = matches!(kind, Kind::Scatter | Kind::ReduceScatter | Kind::AllToAll);
        s.send(to, if is_cut { s.input().split(size)[to as usize] } else { s.input() })?;
    }
    for from in (0..size).filter(|&from| gives(from) && gets(me)) {
        match kind {
            Kind::Gather | Kind::AllGather | Kind::AllToAll => {
                s.receive(from, s.output().split(size)[from as usize])?
            }
            Kind::Broadcast | Kind::Scatter => s.receive(from, s.output())?,
            _ if from == 0 => s.receive(from, s.output())?,
            _ => {
                let theirs = s.scratch(s.output().len())?;
                s.receive(from, theirs)?;
                s.combine(s.output(), theirs)?;
            }
        }
    }
    Ok(())
}

#[test]
fn every_collective_and_operator_runs_on_real_data() {
    for kind in "barrier broadcast scatter gather all-gather reduce all-reduce reduce-scatter all-to-all".split(' ') {
        passes(&format!("{kind} topology=tree:2x3 count=333 root=4 iterations=3 {FAULTS}"), straight);
    }
    for how in ["op=avg", "op=minloc", "op=repro-sum", "type=u8 op=count", "count=3", "count=0", "count=100000"] {
        passes(&format!("all-reduce topology=star:5 {how}"), ring);
    }
    passes("all-map-reduce topology=star:3 filter=gt:0", ring);
    passes("all-reduce topology=clos:2x2x2 count=100000 recover=true kill=s2@10us", ring);
}

#[test]
fn a_ring_of_ones_own_is_as_fast_as_the_built_in_one() {
    for model in ["packet", "flow"] {
        let line = format!("all-reduce topology=star:8 count=262144 model={model}");
        let ratio = run(&line, ring).unwrap().time_ns as f64 / time_ns(&format!("{line} algorithm=ring tiles=1"));
        assert!((0.95..1.05).contains(&ratio), "{model}: {ratio}");
    }
}

#[test]
fn a_barrier_holds_everyone_and_may_hear_of_a_rank_twice() {
    let report = passes("barrier topology=star:5 late=3=1ms", dissemination);
    assert!(report.ranks.iter().all(|rank| rank.done_ns > Some(1_000_000)));
    passes("all-reduce topology=star:5 op=max", dissemination);
}

#[test]
fn a_wrong_one_is_refused_with_the_rank_whose_data_is_wrong() {
    type Build = fn(&mut ScheduleBuilder) -> Steps;
    fn neighbour(s: &mut ScheduleBuilder) -> Steps {
        s.send((s.rank() + 1) % s.size(), s.input())?;
        s.receive((s.rank() + s.size() - 1) % s.size(), s.output())?;
        s.combine(s.output(), s.input())
    }
    let cases: [(&str, Build, &str); 13] = [
        ("all-reduce", dissemination, "rank 0's output[0:6] has the data of rank 0 counted twice"),
        ("all-reduce", neighbour, "rank 0's output[0:6] is missing the data of rank 1"),
        ("barrier", neighbour, "rank 0's output[0:1] is missing the data of rank 1"),
        ("broadcast", |_| Ok(()), "rank 0's output[0:6] is never written, and so is missing the data of rank 0"),
        (
            "all-to-all",
            |s| s.copy(s.output(), s.input()),
            "rank 0's output[6:12] is missing the data of rank 1, and has rank 0's input[6:12], which belongs elsewhere",
        ),
        ("all-reduce", |s| s.combine(s.output(), s.input()), "has not written all that it reads"),
        ("all-reduce", |s| s.send(1, s.input()), "rank 0 is to send input[0:6] to rank 1, which never receives it"),
        ("all-reduce", |s| s.receive(1, s.output()), "from rank 1, which never sends it"),
        ("all-reduce", |s| s.send(s.rank(), s.input()).and(s.receive(s.rank(), s.output().slice(1..6)?)), "lengths"),
        (
            "all-reduce",
            |s| s.send((s.rank() + 1) % 3, s.input()).and(s.wait()).and(s.receive((s.rank() + 2) % 3, s.output())),
            "its receive has started: rank 0 waits to send input[0:6] to rank 1; rank 1 waits",
        ),
        ("all-reduce", |s| s.send(3, s.input()), "rank 0 cannot send input[0:6] to rank 3: the last rank is 2"),
        ("all-reduce", |s| s.copy(s.input(), s.output()), "the input is read-only"),
        ("all-reduce skew=quorum", ring, "no skew mode but wait"),
    ];
    for (line, build, expected) in cases {
        let refused = run(&format!("{line} topology=star:3 count=6"), build).map(drop);
        assert!(matches!(&refused, Err(Error::Input(why)) if why.contains(expected)), "{refused:?}");
    }
}
