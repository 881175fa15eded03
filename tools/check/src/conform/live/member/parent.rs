//! The tester as a member's parent, and as all the members behind it: it carries the program's collectives through.

use genz_wire::collective::{Flow, Skew};

use super::program::Post;
use super::stream::{Exchange, Stream};
use super::watch::{Life, Program};
use super::{memory, skew};
use crate::conform::Rule;
use crate::conform::live::pdu::Pdu;
use crate::conform::live::tester::{Stop, TestResult, Tester, needs};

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

    /// Starts the member afresh, and says whether the tester can.
    pub fn restart_member(&mut self) -> bool {
        let has_started = self.restart();
        if has_started {
            self.member().life = Life::default();
        }
        has_started
    }

    /// Brings the member to a post that `fits`, and gives its index. `what` says which, if there is none.
    ///
    /// It prefers one that `followers` more come after, and has had none of its answers.
    pub fn reach(&mut self, what: &str, followers: usize, fits: impl Fn(&Program, usize) -> bool) -> TestResult<usize> {
        self.member().life.bait = None;
        // A life that has lasted long may soon time out.
        let age = self.heard_at.map(|heard| (self.now() - heard).as_nanos());
        let is_old = age > self.plan.timeout_ns.map(|timeout| u128::from(timeout) / 4).or(Some(u128::MAX));
        let choose = |program: &Program, from: usize| {
            let all = || (from..program.posts.len().min(program.reach)).filter(|&index| fits(program, index));
            all().find(|index| index + followers < program.posts.len().min(program.reach)).ok_or_else(|| all().next())
        };
        let current = self.member().current();
        if self.is_spoiled || is_old || choose(self.member(), current).is_err() {
            let has_any = choose(self.member(), 0) != Err(None) || self.frames == 0;
            needs(has_any || !self.starts_node, &format!("the program posts no {what} that it can finish"))?;
            needs(self.restart_member() || !self.is_spoiled, "without --start, nothing follows a failure")?;
        }
        let current = self.member().current();
        if !self.member().is_known && current >= self.member().posts.len() {
            let posted = self.await_post(current);
            needs(posted.is_ok() || current < 2, "without --start, the program must post more collectives")?;
            posted?;
        }
        let index = choose(self.member(), current).or_else(|any| any.ok_or(()));
        let index = index.map_err(|()| Stop::NotChecked(format!("it needs --start and --scenario, and a {what}")))?;
        (current..index).try_for_each(|earlier| self.play(earlier, Style::InOrder))?;
        self.await_post(index)?;
        Ok(index)
    }

    /// Waits until the member has sent something of a post, and the tester knows what it is.
    pub fn await_post(&mut self, index: usize) -> TestResult {
        let has_come = self.until(None, |tester| {
            tester.recover_unseen();
            tester.member().life.entered.contains(&index) && index < tester.member().posts.len()
        });
        let (number, frames) = (self.member().number(index), self.frames);
        if has_come {
            Ok(())
        } else {
            Err(format!("no request of collective {number} came (after frame {frames})").into())
        }
    }

    /// Carries one post to its end, with every member on time.
    pub fn play(&mut self, index: usize, style: Style) -> TestResult {
        if self.member().life.over.contains(&index) {
            return Ok(());
        }
        let post: Option<Post> = self.member().posts.get(index).cloned();
        if post.as_ref().is_none_or(|post| post.params.skew != Skew::Solo) {
            self.await_post(index)?;
        }
        let stream = self.member().stream(index);
        match stream.post.params.skew {
            Skew::Wait if stream.post.is_by_reference() => memory::play(self, index, |_, _| Ok(())),
            Skew::Wait => self.finish_stream(index, &stream, style),
            _ => skew::play(self, index, None),
        }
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
            Style::Together => {
                let mut damaged = self.encode(first, |head| head.group ^= 1);
                damaged[9] ^= 1;
                pdus.chunks(3).for_each(|some| self.send_together(some, &damaged));
            }
        }
    }

    /// Asks again for the requests that were sent before the tester listened, which the member's polls name.
    fn recover_unseen(&mut self) {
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
