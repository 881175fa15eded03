//! The checks of a live member, whose program posts at least two waiting all-reduces or barriers.
//!
//! The tester is its parent, and holds back the answer to its very first request. While the member goes on polling for
//! that, it has not taken anything else for the answer.

use genz_wire::ack::reason;
use genz_wire::collective::{Flow, Head};

use super::tester::{FORGERIES, Pdu, TestResult, Tester, same};
use crate::conform::Rule;

pub fn check(tester: &mut Tester<'_>) {
    let collective = tester.plan.first_collective as u32;
    let mut first = None;
    tester.run(Rule::P2, |tester| request(tester, collective, 0).map(|request| first = Some(request)));
    let Some(first) = &first else { return };
    let result = first.response(tester.plan.members.len() as u32, first.payload.clone());

    tester.run(Rule::S2, |_| same("contributors", first.head.responders, 1));
    tester.run(Rule::S6, |_| {
        same("the descriptor's subject", first.descriptor.map(|d| d.subject), Some(first.head.kind))
    });
    tester.run(Rule::P17, |tester| tester.ping(collective));
    tester.run(Rule::P10, |tester| resends_only_what_is_lost(tester, first));
    tester.run(Rule::P3, |tester| keeps_within_its_window(tester, first));
    let mut waiting = true;
    let mut must_ignore = |tester: &mut Tester<'_>, rule, what: &str, packet: Vec<u8>| match waiting {
        true => tester.run(rule, |tester| {
            tester.send_frame(&packet);
            still_waits(tester, first)
                .map(drop)
                .inspect_err(|_| waiting = false)
                .map_err(|why| format!("after {what}, {why}"))
        }),
        false => tester.report.skip(rule, "what follows once the member has taken a false response"),
    };
    for (what, forge) in FORGERIES {
        must_ignore(tester, Rule::P1, &format!("a response with a wrong {what}"), tester.encode(&result, forge));
    }
    let stale = tester.encode(&result, |head| head.collective = collective.wrapping_sub(64));
    must_ignore(tester, Rule::P2, "a response to another collective, with the same tag", stale);
    let mut damaged = tester.encode(&result, |_| {});
    damaged[9] ^= 1;
    must_ignore(tester, Rule::W4, "a response with a wrong ecrc", damaged);

    tester.run(Rule::P2, |tester| goes_on_to_the_next(tester, first, &result));
    tester.run(Rule::P13, |tester| answers_an_abort(tester, collective.wrapping_add(1)));
}

/// Waits for one request. The member may have sent it before the tester listened, and then it polls instead.
fn request(tester: &mut Tester<'_>, collective: u32, segment: u32) -> TestResult<Pdu> {
    let about = Pdu { head: Head { collective, segment, ..Head::default() }, ..Pdu::default() };
    let is_it = |pdu: &Pdu| {
        pdu.is_request() && (pdu.head.flow, pdu.head.collective, pdu.head.segment) == (Flow::FanIn, collective, segment)
    };
    let what = format!("the fan-in request for segment {segment} of collective {collective}");
    let pdu = tester.expect(&what, |pdu| is_it(pdu) || pdu.asks_about(&about))?;
    if !pdu.head.poll {
        return Ok(pdu);
    }
    tester.send(&lost(&pdu, segment));
    tester.expect(&what, is_it)
}

/// The reply to a poll that says that one segment was lost.
fn lost(poll: &Pdu, segment: u32) -> Pdu {
    let bit = segment.wrapping_sub(poll.head.segment) as usize;
    let mut bitmap = vec![0; bit / 8 + 1];
    bitmap[bit / 8] = 1 << (bit % 8);
    poll.response(0, bitmap)
}

/// Waits for a poll about `request` that the member made after all that it has been sent.
fn still_waits(tester: &mut Tester<'_>, request: &Pdu) -> TestResult<Pdu> {
    tester.ping(request.head.collective)?;
    tester.take_all(|pdu| pdu.head.poll);
    // The first poll may have been queued before the ping came.
    let mut poll = || tester.expect("a further poll for the unanswered segment", |pdu| pdu.asks_about(request));
    poll().and_then(|_| poll())
}

fn resends_only_what_is_lost(tester: &mut Tester<'_>, first: &Pdu) -> TestResult {
    let is_copy = |pdu: &Pdu| pdu.is_request() && pdu.is_like(first);
    let poll = still_waits(tester, first)?;
    tester.send(&poll.acknowledgment(reason::RESP_NOT_READY_0));
    let poll = still_waits(tester, first)?;
    if !tester.take_all(is_copy).is_empty() {
        return Err("the request was sent again, though no reply to a poll said that it was lost".to_owned());
    }
    tester.send(&lost(&poll, 0));
    let again = tester.expect("the segment that the poll showed to be lost", is_copy)?;
    same("the payload that was sent again", &again.payload, &first.payload)
}

fn keeps_within_its_window(tester: &mut Tester<'_>, first: &Pdu) -> TestResult {
    let (window, lanes) = (tester.plan.window, tester.plan.lanes);
    let is_beyond = |pdu: &Pdu| {
        let ahead = pdu.head.collective.wrapping_sub(first.head.collective);
        pdu.is_request() && pdu.head.flow == Flow::FanIn && (pdu.head.segment >= window || ahead >= lanes)
    };
    match tester.take_all(is_beyond).first() {
        Some(Pdu { head, .. }) => Err(format!(
            "segment {} of collective {} came while the very first was unanswered, with a window of {window} and {lanes} lanes",
            head.segment, head.collective
        )),
        None => Ok(()),
    }
}

fn goes_on_to_the_next(tester: &mut Tester<'_>, first: &Pdu, result: &Pdu) -> TestResult {
    const MOST_SEGMENTS: u32 = 1 << 16;
    let (collective, segments) = (first.head.collective, first.descriptor.map_or(1, |descriptor| descriptor.segments));
    if segments > MOST_SEGMENTS {
        return Err(format!("the collective has {segments} segments; for this test post at most {MOST_SEGMENTS}"));
    }
    tester.send(result);
    for segment in 1..segments {
        tester.take_all(|pdu| pdu.head.poll);
        let request = request(tester, collective, segment)?;
        tester.send(&request.response(result.head.responders, request.payload.clone()));
    }
    request(tester, collective.wrapping_add(1), 0)
        .map(drop)
        .map_err(|why| format!("{why}; the member must post two collectives"))
}

fn answers_an_abort(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let abort = tester.abort(collective);
    tester.send(&abort);
    let response = tester.expect("the response to an abort", |pdu| pdu.answers(&abort))?;
    same("its responders", response.head.responders, 1)
}
