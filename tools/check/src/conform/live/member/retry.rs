//! A member's polls, and its answers to those of others.

use genz_wire::ack::reason;
use genz_wire::collective::Flow;

use super::parent::Style;
use super::stream::{Exchange, Stream};
use crate::conform::Rule;
use crate::conform::live::outcome::{Stop, TestResult, carries, needs, same};
use crate::conform::live::pdu::Pdu;
use crate::conform::live::tester::Tester;

impl Tester<'_> {
    /// Fails if the member goes on sending what `fits`, once it has had time to stop.
    pub(super) fn is_silent_about(&mut self, fits: impl Fn(&Pdu) -> bool) -> TestResult {
        self.settle();
        self.take_all(&fits);
        // P12: a member that has waited for long pauses for longer.
        let waited = self.heard_at.map(|heard| self.now() - heard).unwrap_or_default();
        let longest = std::time::Duration::from_nanos(self.plan.give_up_ns.unwrap_or(0) / 256);
        self.pause(self.poll_time().max(longest.min(waited / 16)) * 3);
        self.forbid("the member should have stopped sending these", fits)
    }
}

/// Replies to a poll that a request was lost, and waits for that to come again.
fn resends(tester: &mut Tester<'_>, poll: &Pdu, lost: &Pdu) -> TestResult {
    tester.send(&poll.lost([lost.head.segment]));
    if !tester.until(None, |tester| !tester.member().is_owed_again(&lost.key())) {
        return Err(format!("the {lost} was not sent again, though a reply to a poll said that it was lost").into());
    }
    Ok(())
}

pub fn polls_and_resends(tester: &mut Tester<'_>) -> TestResult {
    let (_, _, waiting) = tester.hold("collective that waits", 0, |_| true)?;
    let first = &waiting[0].request;
    tester.member().life.bait = Some(tester.rule);
    let poll = tester.still_waits(first)?;
    let owed = waiting.iter().filter(|other| other.request.key().3 == first.key().3);
    carries(&poll, &poll.lost(owed.map(|other| other.request.head.segment)).payload)?;
    same(&poll, "kind", poll.head.kind, first.head.kind)?;
    tester.send(&poll.acknowledgment(reason::RESP_NOT_READY_0));
    let mut poll = tester.still_waits(first).map_err(|stop| stop.after("RespNotReady0"))?;
    // The watch finds a segment that is sent again unasked, or with a change. A second loss must be mended too.
    let last = waiting.iter().rfind(|other| other.request.key().3 == first.key().3).map_or(first, |it| &it.request);
    for lost in [first, last, last] {
        resends(tester, &poll, lost)?;
        poll = tester.still_waits(first).map_err(|stop| stop.after("a reply to a poll"))?;
    }
    Ok(())
}

pub fn paces_its_polls(tester: &mut Tester<'_>) -> TestResult {
    let (_, Exchange { request, .. }) = tester.hold_any(0)?;
    tester.check_pace(&request)
}

fn has_several(stream: &Stream) -> bool {
    let all = stream.outbound();
    all.iter().filter(|it| it.request.head.flow == Flow::FanIn).count() == all.len()
        && all.len() >= 3
        && stream.window >= 3
}

pub fn counts_an_answer_once(tester: &mut Tester<'_>) -> TestResult {
    let (index, stream, waiting) = tester.hold("fan-in of three segments", 1, has_several)?;
    let (held, repeated) = (&waiting[waiting.len() - 1], &waiting[0].response);
    needs(waiting.len() > 1, "the member sends one segment at a time")?;
    let copies = tester.member().unanswered(stream.collective, 0).count().min(256);
    tester.member().life.bait = Some(tester.rule);
    (0..=copies).for_each(|_| tester.send(repeated));
    let after = |stop: Stop| stop.after(format_args!("copies of the {repeated}"));
    tester.still_waits(&held.request).map_err(after)?;
    tester.play(index, Style::InOrder).map_err(after)
}

/// Its bitmap counts from the poll's own segment, which here is not 0.
pub fn polls_for_what_is_left(tester: &mut Tester<'_>) -> TestResult {
    tester.rests_on(Rule::P10)?;
    let (index, stream, waiting) = tester.hold("fan-in of three segments", 1, has_several)?;
    needs(waiting.len() > 2, "the member sends few segments at a time")?;
    waiting.iter().step_by(2).for_each(|exchange| tester.send(&exchange.response));
    tester.still_waits(&waiting[1].request)?;
    let poll = tester.still_waits(&waiting[1].request)?;
    let left = Vec::from_iter(tester.member().waiting(stream.collective, 0).map(|it| it.request.head.segment));
    carries(&poll, &poll.lost(left.iter().copied()).payload)?;
    let lost = &tester.waiting(&stream)?.pop().unwrap_or_else(|| waiting[1].clone()).request;
    resends(tester, &poll, lost)?;
    tester.play(index, Style::InOrder)
}

/// A member holds no request: it answers at once, so every segment that a poll names is one that it does not hold.
pub fn answers_polls_and_repeats(tester: &mut Tester<'_>) -> TestResult {
    let (index, stream, _) =
        tester.hold("collective with data from another member", 1, |it| !it.inbound().is_empty())?;
    let inbound = stream.inbound();
    let from_one = Vec::from_iter(inbound.iter().filter(|it| it.request.head.route == inbound[0].request.head.route));
    let first = from_one[from_one.len().min(2) - 1];
    for _ in 0..2 {
        tester.send(&first.request);
        tester.take_response(first).map_err(|stop| stop.after("the same request twice").under(Rule::P5))?;
    }
    let room = (from_one.len() as u32 - first.request.head.segment).min(stream.window);
    let poll = first.request.poll(&Vec::from_iter([0, 2, 9].into_iter().filter(|&distance| distance < room)));
    carries(&tester.ask(&poll)?, &poll.payload)?;
    tester.play(index, Style::InOrder)
}

pub fn keeps_early_requests(tester: &mut Tester<'_>) -> TestResult {
    let what = "collective with data from another member, after one that waits";
    let before = tester
        .reach(what, 1, |program, at| program.are_plain(at..at + 2) && !program.stream(at + 1).inbound().is_empty())?;
    let early = tester.member().stream(before + 1).inbound().swap_remove(0);
    tester.send(&early.request);
    tester.settle();
    tester.play(before, Style::InOrder)?;
    tester.await_post(before + 1)?;
    tester.sign("the response to a request that came before the program", |pdu| pdu.answers(&early.request)).map(drop)
}
