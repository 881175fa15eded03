//! The tester as a member's parent, and as all the members behind it: it carries one stream through.

use genz_wire::collective::Flow;

use super::stream::{Exchange, Stream};
use super::watch::Program;
use crate::conform::Rule;
use crate::conform::live::outcome::{Stop, TestResult, needs};
use crate::conform::live::pdu::Pdu;
use crate::conform::live::tester::Tester;

/// How the tester's packets come.
#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    InOrder,
    /// Last to first, with a pause before the first.
    Backwards,
    /// Several in a frame, behind a damaged one.
    Together,
    /// Other members' data comes before the program has posted, and again only if it gets no response.
    Early,
    /// Other members' data comes between stragglers of an earlier collective.
    AmongStragglers,
}

impl Tester<'_> {
    pub fn member(&mut self) -> &mut Program {
        self.program.as_mut().expect("only a member's tests are run on a member")
    }

    /// Carries a post's last stream to its end.
    pub fn finish_stream(&mut self, index: usize, stream: &Stream, style: Style) -> TestResult {
        self.carry(stream, style)?;
        self.member().life.over.insert(index);
        Ok(())
    }

    /// Plays every other member of a stream. Gives the member's responses to them.
    pub fn carry(&mut self, stream: &Stream, style: Style) -> TestResult<Vec<Pdu>> {
        self.member().begin(stream);
        self.answer_requests(stream, style, |flow| flow != Flow::FanIn)?;
        // Only a member that has sent its fan-in has surely posted.
        self.waiting(stream)?;
        let mut responses = Vec::new();
        for batch in stream.inbound().chunks(stream.window.min(32) as usize) {
            let mut requests = Vec::from_iter(batch.iter().map(|exchange| exchange.request.clone()));
            if style == Style::Early {
                self.settle();
                requests.retain(|request| !self.inbox.iter().any(|pdu| pdu.answers(request)));
            }
            self.deliver(requests, style);
            batch
                .iter()
                .try_for_each(|exchange| self.take_response(exchange).map(|response| responses.push(response)))?;
        }
        self.answer_requests(stream, style, |_| true).map(|()| responses)
    }

    /// Judges the member's response to another member's request.
    pub fn take_response(&mut self, Exchange { request, response, is_known, .. }: &Exchange) -> TestResult<Pdu> {
        let rule = if request.head.flow == Flow::FanOut { Rule::S4 } else { Rule::S5 };
        let (found, mut due) = (self.answer(request).map_err(|stop| self.blame_stream(stop, rule))?, response.clone());
        // What it repeats of the request has been judged already.
        (due.head, due.cause) = (found.head, found.cause);
        due.head.responders = 1;
        if !is_known && due.payload.len() == found.payload.len() {
            due.payload.clone_from(&found.payload);
        }
        self.judge(rule, &found, &due);
        Ok(found)
    }

    /// The stream's unanswered requests that have come, once there is one.
    pub fn waiting(&mut self, stream: &Stream) -> TestResult<Vec<Exchange>> {
        let (collective, phase) = (stream.collective, stream.phase);
        self.until(None, |tester| {
            tester.recover_unseen();
            tester.member().waiting(collective, phase).next().is_some()
        });
        let (frames, program) = (self.frames, self.member());
        let waiting = Vec::from_iter(program.waiting(collective, phase).cloned());
        // A stream's other flow goes before its fan-in.
        let first = program.unanswered(collective, phase).min_by_key(|key| key.2 == Flow::FanIn.code());
        match first.map(|key| program.life.due[key].request.clone()).filter(|_| waiting.is_empty()) {
            Some(due) => {
                let is_closing = due.head.flow == Flow::FanIn && stream.has_closing_fan_in();
                let stop = Stop::from(format!("the {due} did not come (after frame {frames})"));
                Err(self.blame_stream(stop, if is_closing { Rule::P4 } else { Rule::S7 }))
            }
            None => Ok(waiting),
        }
    }

    /// In the plain pass a missing packet breaks its stream's rule. In any other test, what the test did is the cause.
    fn blame_stream(&self, stop: Stop, rule: Rule) -> Stop {
        if self.rule == Rule::P2 && self.program.as_ref().is_some_and(|it| it.reach == usize::MAX) {
            stop.under(rule)
        } else {
            stop
        }
    }

    fn answer_requests(&mut self, stream: &Stream, style: Style, is_meant: fn(Flow) -> bool) -> TestResult {
        let is_open = |program: &Program| {
            program
                .unanswered(stream.collective, stream.phase)
                .any(|key| is_meant(program.life.due[key].request.head.flow))
        };
        let mut styles = std::iter::repeat_n(style, 4);
        while is_open(self.member()) {
            let style = styles.next().unwrap_or(Style::InOrder);
            if matches!(style, Style::Backwards | Style::Together) {
                self.waiting(stream)?;
                self.settle();
            }
            let responses = self.waiting(stream)?.into_iter().map(|exchange| exchange.response);
            let responses = Vec::from_iter(responses.filter(|response| is_meant(response.head.flow)));
            if responses.is_empty() {
                // Its fan-in has come too early, which has been noted.
                let count = self.member().life.seen.len();
                needs(self.until(None, |tester| tester.member().life.seen.len() > count), "the member has stopped")?;
            }
            self.deliver(responses, style);
        }
        Ok(())
    }

    fn deliver(&mut self, pdus: Vec<Pdu>, style: Style) {
        let Some((first, rest)) = pdus.split_first() else { return };
        match style {
            Style::AmongStragglers if !first.head.response => {
                let mut straggler = Pdu { payload: first.payload.iter().map(|byte| !byte).collect(), ..first.clone() };
                straggler.head.collective = first.head.collective.wrapping_sub(64 * self.plan.lanes);
                [&straggler].into_iter().chain(&pdus).chain([&straggler]).for_each(|pdu| self.send(pdu));
            }
            Style::InOrder | Style::Early | Style::AmongStragglers => pdus.iter().for_each(|pdu| self.send(pdu)),
            Style::Backwards => {
                rest.iter().rev().for_each(|pdu| self.send(pdu));
                self.settle();
                self.send(first);
            }
            Style::Together => self.send_behind_damage(&pdus, 3),
        }
    }

    /// Asks again for the requests that were sent before the tester listened, which the member's polls name.
    pub fn recover_unseen(&mut self) {
        if self.starts_node {
            return;
        }
        for poll in self.take_all(Pdu::is_poll).into_iter().rev().take(1) {
            let unseen = Vec::from_iter(poll.named().filter(|key| !self.member().life.seen.contains_key(key)));
            // Segment 0 goes first, since the others cannot be judged without its descriptor.
            let is_learnt = self.member().life.due.contains_key(&poll.key());
            let unseen = Vec::from_iter(unseen.iter().map(|key| key.5).take(if is_learnt { usize::MAX } else { 1 }));
            if !unseen.is_empty() {
                self.send(&poll.lost(unseen));
            }
        }
    }
}
