//! A member's skewed collectives, with the tester as the tree root that decides their phases.

use genz_collective::COLLECTED;
use genz_wire::collective::{Activate, Flow, Kind, Skew};

use super::control::tell;
use super::parent::Style;
use super::stream::Stream;
use crate::conform::Rule;
use crate::conform::live::outcome::TestResult;
use crate::conform::live::pdu::{Pdu, bitmap};
use crate::conform::live::tester::Tester;

/// Plays a post in which this rank, if any, is too late for the first phase.
pub fn play(tester: &mut Tester<'_>, index: usize, late: Option<u32>) -> TestResult {
    let whole = tester.member().stream(index);
    let (params, me, all) = (whole.post.params, whole.rank, Vec::from_iter(0..whole.size));
    if params.activate == Activate::Any || params.root == me {
        expect(
            tester,
            Rule::P18,
            &Pdu { payload: bitmap([me]), ..Pdu::describing(Kind::Probe, whole.collective, &params) },
        )?;
    }
    // The watch finds data that comes before its activation.
    tester.settle();
    let Some(late) = late else {
        activate(tester, &whole, &all)?;
        tester.finish_stream(index, &whole, Style::InOrder)?;
        return done(tester, &whole, Rule::P20, COLLECTED);
    };

    // P19: a phase is an all-reduce of the whole vector.
    let is_quorum = params.skew == Skew::Quorum;
    let count = whole.count * if params.kind == Kind::ReduceScatter { all.len() } else { 1 };
    let punctual = Vec::from_iter(all.iter().copied().filter(|&rank| rank != late));
    let first = Stream { pattern: Kind::AllReduce, count, last: is_quorum, responders: whole.size - 1, ..whole };
    activate(tester, &first, &punctual)?;
    if me != late {
        tester.carry(&first, Style::InOrder)?;
        done(tester, &first, Rule::P18, 0)?;
    }
    let (source, contributors) = match me {
        _ if me == punctual[0] => (Some(first.filler(0..count * first.unit)), first.responders),
        _ if me == late && !is_quorum => (first.source.clone(), 1),
        _ => (Some(Vec::new()), 0),
    };
    let responders = first.responders + u32::from(!is_quorum);
    let second = Stream { phase: 1, last: true, source, contributors, responders, ..first };
    let members = if is_quorum { vec![punctual[0], late] } else { all };
    // It may go on to its next collective as soon as it has this one's result.
    if !members.contains(&me) {
        tester.member().life.over.insert(index);
    }
    activate(tester, &second, &members)?;
    if members.contains(&me) {
        tester.finish_stream(index, &second, Style::InOrder)?;
    }
    done(tester, &second, Rule::P20, COLLECTED)
}

/// Each phased post is played with another member late, and with this one late.
pub fn runs_in_phases(tester: &mut Tester<'_>) -> TestResult {
    let (me, size) = (tester.member().rank, tester.size());
    let mut has_played = false;
    for skew in [Skew::TwoPhase, Skew::Quorum] {
        let fits = |program: &super::Program, at: usize| program.posts[at].params.skew == skew && size > 1;
        if (0..tester.member().posts.len()).any(|at| fits(tester.member(), at)) || !has_played && skew == Skew::Quorum {
            // Leaving out the lowest other rank makes the member the one that holds the result, if it is rank 0 or 1.
            for late in [u32::from(me == 0), me, size - 1 - u32::from(me == size - 1 && size > 1)] {
                let index = tester.reach("two-phase or quorum reduction", 0, fits)?;
                play(tester, index, Some(late))?;
                has_played = true;
            }
        }
    }
    Ok(())
}

fn activate(tester: &mut Tester<'_>, stream: &Stream, members: &[u32]) -> TestResult {
    if members.contains(&stream.rank) {
        tester.member().begin(stream);
    }
    let mut message = Pdu::describing(Kind::Activate, stream.collective, &stream.post.params);
    (message.head.phase, message.payload) = (stream.phase, bitmap(members.iter().copied()));
    tell(tester, &message).map(drop).map_err(|stop| stop.under(Rule::P18))
}

fn done(tester: &mut Tester<'_>, stream: &Stream, rule: Rule, phase: u16) -> TestResult {
    let mut due = Pdu { payload: bitmap([stream.rank]), ..Pdu::new(0, Kind::Done, Flow::Notice, stream.collective) };
    due.head.phase = phase;
    expect(tester, rule, &due)
}

fn expect(tester: &mut Tester<'_>, rule: Rule, due: &Pdu) -> TestResult {
    let found = tester.request(due).map_err(|stop| stop.under(rule))?;
    tester.judge(rule, &found, due);
    Ok(())
}
