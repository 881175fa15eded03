//! A member's control messages: those that it must answer, and those that it may send.

use genz_collective::CollectiveParams;
use genz_wire::ack::reason;
use genz_wire::collective::{Cause, CauseCode, Field, Flow, Kind};

use super::parent::Style;
use super::stream::Exchange;
use crate::conform::Rule;
use crate::conform::live::outcome::{Stop, TestResult, carries, equal, needs, same};
use crate::conform::live::pdu::{Pdu, bitmap};
use crate::conform::live::tester::Tester;

/// A cause that concerns another member, where there is one.
fn cause(tester: &mut Tester<'_>, code: CauseCode) -> Cause {
    let other = (tester.member().rank + 1) % tester.size();
    tester.cause(code, other)
}

fn own_cause(tester: &mut Tester<'_>, code: CauseCode) -> Cause {
    let rank = tester.member().rank;
    tester.cause(code, rank)
}

/// The tree root's word that a post is ended.
pub fn abort(tester: &mut Tester<'_>, index: usize) -> Pdu {
    Pdu::control(0, Kind::Abort, tester.member().number(index), cause(tester, CauseCode::Requested))
}

/// Sends a control message twice. The member answers for itself alone, both times.
pub fn tell(tester: &mut Tester<'_>, message: &Pdu) -> TestResult<Pdu> {
    let counts_one = |response: &Pdu| match message.head.kind {
        // No node reads the count in the response to a ping.
        Kind::Ping => Ok(()),
        _ => same(response, "responders", response.head.responders, 1),
    };
    let response = tester.ask(message)?;
    counts_one(&response)?;
    // A program that has come to its end may have gone.
    let program = tester.member();
    if program.current() < program.posts.len() {
        let again = tester.ask(message).map_err(|stop| stop.after("the same control message twice"))?;
        counts_one(&again)?;
    }
    Ok(response)
}

pub fn answers_pings(tester: &mut Tester<'_>) -> TestResult {
    let (index, Exchange { request, .. }) = tester.hold_any(0)?;
    let (collective, params) = (request.head.collective, tester.member().posts[index].params);
    let mut described = Pdu::describing(Kind::Ping, collective, &params);
    described.head.responders = cause(tester, CauseCode::Requested).rank + 1;
    let mut pings = vec![Pdu::new(0, Kind::Ping, Flow::Notice, collective.wrapping_add(7)), described, tester.ping()];
    for (phase, code) in [(1, Some(CauseCode::Timeout)), (2, None), (3, Some(CauseCode::Unreachable))] {
        let mut ping =
            Pdu { cause: code.map(|code| cause(tester, code)), ..Pdu::new(0, Kind::Ping, Flow::Notice, collective) };
        ping.head.phase = phase;
        pings.push(ping);
    }
    pings.iter().try_for_each(|ping| tell(tester, ping).map(drop))
}

/// Asks who is missing from a post, and checks what the member says of itself. Gives its response.
fn call_the_roll(tester: &mut Tester<'_>, code: CauseCode, asked: usize) -> TestResult<Pdu> {
    let (index, Exchange { request, .. }) = tester.hold_any(0)?;
    let mut call = Pdu::control(0, Kind::RollCall, tester.member().number(index + asked), cause(tester, code));
    call.head.phase = tester.ping().head.phase;
    let response = tell(tester, &call)?;
    let Cause { first, second, .. } = response.cause.unwrap_or_default();
    let oldest = tester.plan.first_collective + index as u64;
    same(&response, "first", first, oldest)?;
    // P16: all ones says that its data has moved lately.
    let program = tester.member();
    let posted = program.life.entered.last().map_or(index, |last| index.max(*last)) - index + 1;
    let most = if program.is_known { program.posts.len() - index } else { 1 << 12 };
    if (code, second) != (CauseCode::Timeout, u64::MAX) {
        same(&response, "second", second, second.clamp(oldest + posted as u64, oldest + most.max(posted) as u64))?;
    }
    match tester.still_waits(&request) {
        Err(stop @ Stop::Broken(..)) => Err(stop.after("a roll call")),
        _ => Ok(response),
    }
}

pub fn answers_a_roll_call(tester: &mut Tester<'_>) -> TestResult {
    carries(&call_the_roll(tester, CauseCode::Requested, 0)?, &[])
}

pub fn says_whether_it_has_entered(tester: &mut Tester<'_>) -> TestResult {
    const BEYOND_ANY_PROGRAM: usize = 2000;
    // If the answer to any roll call is wrong, that is not this rule's doing.
    tester.rests_on(Rule::P14)?;
    carries(&call_the_roll(tester, CauseCode::Timeout, 0)?, &[])?;
    let rank = tester.member().rank;
    carries(&call_the_roll(tester, CauseCode::Timeout, BEYOND_ANY_PROGRAM)?, &bitmap([rank]))
}

/// Ends a post, and checks that the member leaves it and goes on.
fn end(tester: &mut Tester<'_>, index: usize, message: &Pdu) -> TestResult {
    let after = |stop: Stop| stop.after(format_args!("the {message}"));
    tester.is_spoiled |= tester.starts_node;
    tester.member().life.bait = Some(tester.rule);
    tell(tester, message)?;
    let is_its = |pdu: &Pdu| pdu.is_poll() && pdu.head.collective == message.head.collective;
    tester.is_silent_about(is_its).map_err(after)?;
    if index + 1 < tester.member().posts.len().min(tester.member().reach) {
        tester.play(index + 1, Style::InOrder).map_err(after)?;
    }
    Ok(())
}

pub fn ends_an_aborted_collective(tester: &mut Tester<'_>) -> TestResult {
    let (index, _) = tester.hold_any(1)?;
    let message = abort(tester, index);
    end(tester, index, &message)?;
    if tester.starts_node {
        // After a timeout it also names the missing.
        let (index, _) = tester.hold_any(1)?;
        let timeout = cause(tester, CauseCode::Timeout);
        let message = Pdu::control(0, Kind::Abort, tester.member().number(index), timeout);
        end(tester, index, &Pdu { payload: bitmap([timeout.rank]), ..message })?;
    }
    Ok(())
}

pub fn ends_at_an_all_abort(tester: &mut Tester<'_>) -> TestResult {
    tester.rests_on(Rule::P13)?;
    let (index, _) = tester.hold_any(1)?;
    let cause = Cause { first: 1, ..cause(tester, CauseCode::Requested) };
    let message = Pdu::control(0, Kind::AllAbort, tester.member().number(index), cause);
    end(tester, index, &message)
}

/// A straggling abort is of no concern, and one for the next collective waits for it.
pub fn ends_only_that_collective(tester: &mut Tester<'_>) -> TestResult {
    let (index, Exchange { request, .. }) = tester.hold_any(2)?;
    tester.is_spoiled |= tester.starts_node;
    let program = tester.member();
    needs(
        program.are_plain(index..index + 3) && index + 2 < program.reach,
        "the program posts no three waiting collectives in a row",
    )?;
    let next = abort(tester, index + 1);
    tester.member().life.bait = Some(Rule::P13);
    tell(tester, &next)?;
    let after = |stop: Stop| stop.after(format_args!("the {next}"));
    tester.still_waits(&request).map_err(after)?;
    tester.play(index, Style::InOrder).map_err(after)?;
    // A member that begins it all the same is refused, as by its accelerator.
    let has_gone_on = tester.until(None, |tester| {
        for poll in tester.take_all(|pdu| pdu.is_poll() && pdu.head.collective == next.head.collective) {
            tester.send(&poll.acknowledgment(reason::PKT_EXE_ABORT));
        }
        tester.member().life.entered.contains(&(index + 2))
    });
    if !has_gone_on {
        return Err(after("the member did not go on to the collective after that one".to_owned().into()));
    }
    tell(tester, &next)?;
    tester.play(index + 2, Style::InOrder).map_err(|stop| stop.after("a late copy of an earlier collective's abort"))
}

/// Waits for the member's own abort, which it must repeat until it is answered.
fn own_abort(tester: &mut Tester<'_>, first: Pdu) -> TestResult<Pdu> {
    tester.is_spoiled = true;
    tester.request(&first).map_err(|stop| stop.after("an abort that got no answer"))?;
    tester.send(&first.response(1, first.payload.clone()));
    Ok(first)
}

fn is_abort(pdu: &Pdu) -> bool {
    pdu.is_request() && matches!(pdu.head.kind, Kind::Abort | Kind::AllAbort)
}

pub fn asks_for_an_abort(tester: &mut Tester<'_>) -> TestResult {
    if !tester.member().asks_for_abort {
        return needs(false, "an abort that the member asks for, which needs an `abort` of its rank in --scenario");
    }
    needs(tester.restart_member(), "the member's own abort is seen only with --start")?;
    tester.answers_control = |pdu| !is_abort(pdu);
    let first = tester.expect("the scenario's abort", is_abort)?;
    let (found, mut cause) = (own_abort(tester, first)?, own_cause(tester, CauseCode::Requested));
    let is_all = found.head.kind == Kind::AllAbort;
    cause.first = is_all.into();
    let collective = if is_all { found.head.collective } else { tester.member().number(0) };
    let mut due = Pdu::control(0, found.head.kind, collective, cause);
    (due.head.phase, due.head.segment) = if is_all { (1, cause.rank) } else { (0, 0) };
    equal(&found, &due)
}

pub fn refuses_what_has_ended(tester: &mut Tester<'_>) -> TestResult {
    let (index, stream, _) =
        tester.hold("collective with data from another member", 1, |it| !it.inbound().is_empty())?;
    tester.is_spoiled |= tester.starts_node;
    let (message, request) = (abort(tester, index), stream.inbound().swap_remove(0).request);
    tester.send(&message);
    tester.settle();
    tester.send(&request);
    let answer = tester.sign("the answer to a request of an ended collective", |pdu| pdu.replies_to(&request))?;
    same(&answer, "reason", answer.reason, Some(reason::PKT_EXE_ABORT))
}

pub fn reports_a_mismatch(tester: &mut Tester<'_>) -> TestResult {
    let (index, stream, _) = tester.hold("collective with data", 0, |it| it.count > 0 && it.post.counts.is_none())?;
    let (ours, other) = (stream.post.params, cause(tester, CauseCode::Mismatch).rank);
    let mut ping = Pdu::describing(Kind::Ping, stream.collective, &CollectiveParams { count: ours.count + 1, ..ours });
    ping.head.responders = other + 1;
    tester.member().life.may_abort = true;
    tester.answers_control = |pdu| !is_abort(pdu);
    tester.send(&ping);
    let first = tester.sign("an abort, after a ping with another count", is_abort)?;
    let found = own_abort(tester, first)?;
    let Cause { code, field, first, second, .. } = found.cause.unwrap_or_default();
    same(&found, "collective", found.head.collective, tester.member().number(index))?;
    same(&found, "cause` and `field", (code, field), (CauseCode::Mismatch, Field::Count))?;
    same(
        &found,
        "first` and `second",
        [first.min(second), first.max(second)],
        [ours.count, ours.count + 1].map(u64::from),
    )
}

pub fn pings_while_it_waits(tester: &mut Tester<'_>) -> TestResult {
    let (interval, slack) = tester.needs_timer("give_up / 4", tester.plan.give_up_ns.map(|give_up| give_up / 4))?;
    tester.is_spoiled |= tester.starts_node;
    let (index, Exchange { request, .. }) = tester.hold_any(0)?;
    let is_ping = |pdu: &Pdu| pdu.is_request() && (pdu.head.kind, pdu.head.phase) == (Kind::Ping, 0);
    tester.take_all(is_ping);
    tester.answers_control = |_| false;
    // The tester's own pings may have taken the place of its first.
    let ping = tester.find(Some(interval * 2 + slack), is_ping);
    let ping =
        ping.ok_or_else(|| Stop::Unseen(format!("no ping came while the member waited for {:?}", interval * 2)))?;
    let mut due = Pdu::describing(Kind::Ping, request.head.collective, &tester.member().posts[index].params);
    due.head.responders = tester.member().rank + 1;
    let bare = Pdu::new(0, Kind::Ping, Flow::Notice, request.head.collective);
    equal(&ping, if ping.descriptor.is_some() { &due } else { &bare })?;
    let again = tester.find(Some(interval / 2 + slack), |pdu| pdu.is_copy(&ping));
    again.ok_or_else(|| ping.seen.blame(&ping, "it was not repeated, though it got no answer"))?;
    tester.send(&ping.response(1, Vec::new()));
    Ok(())
}

pub fn times_out(tester: &mut Tester<'_>) -> TestResult {
    let (timeout, slack) = tester.needs_timer("timeout", tester.plan.timeout_ns)?;
    needs(tester.starts_node, "a collective's clock is known only with --start")?;
    let began = tester.now();
    tester.is_spoiled = true;
    let (index, Exchange { request, .. }) = tester.hold_any(0)?;
    tester.is_spoiled = true;
    let found =
        tester.find(Some(timeout + slack), |pdu| is_abort(pdu) && pdu.head.phase == 1 && pdu.head.kind == Kind::Abort);
    let found =
        found.ok_or_else(|| Stop::Unseen(format!("the member did not ask to end the {request} within {timeout:?}")))?;
    let waited = tester.now() - began;
    if waited < timeout * 3 / 4 {
        return Err(found
            .seen
            .blame(&found, format_args!("it came after {waited:?}, expected just before {timeout:?}"))
            .into());
    }
    equal(&found, &Pdu::control(0, Kind::Abort, tester.member().number(index), own_cause(tester, CauseCode::Timeout)))
}

pub fn fails_with_its_group(tester: &mut Tester<'_>) -> TestResult {
    tester.rests_on(Rule::P13).and(tester.rests_on(Rule::P14))?;
    let (index, _) = tester.hold_any(1)?;
    tester.is_spoiled = true;
    let dead = cause(tester, CauseCode::Unreachable);
    let message =
        Pdu { payload: bitmap([dead.rank]), ..Pdu::control(0, Kind::AllAbort, tester.member().number(index), dead) };
    let response = tester.ask(&message)?;
    same(&response, "responders", response.head.responders, 1)?;
    // What it had open must stop. A program that posts again is not answered, which does no harm.
    let is_its = |pdu: &Pdu| pdu.is_poll() && pdu.head.collective == message.head.collective;
    tester.is_silent_about(is_its).map_err(|stop| stop.after("the news of a death"))
}
