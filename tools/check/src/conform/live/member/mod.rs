//! The tests of a live member.
//!
//! Whichever test runs, [`Program`] compares each request with the one that the member's program should give. A test
//! then adds one thing that a fabric may do to it. Most hold back an answer: while the member goes on polling for that,
//! it has not taken anything else for it.

mod control;
mod memory;
mod parent;
mod program;
mod progress;
mod retry;
mod skew;
mod stream;
mod watch;

use genz_reduce::Reduction;
use genz_runtime::cosim::Completion;
use genz_wire::ack::reason;
use genz_wire::collective::{Flow, Head};

use self::parent::Style;
pub use self::program::Post;
use self::stream::{Exchange, Stream};
pub use self::watch::Program;
use super::Feature;
use super::forgery::{FORGERIES, Forgery, mend_ecrc, set_reserved_bits, spoil_ecrc, spoil_pcrc};
use super::outcome::{Stop, TestResult, needs};
use super::pdu::{Difference, Pdu};
use super::tester::{Oddity, Tester};
use crate::conform::Rule;

type Test = fn(&mut Tester<'_>) -> TestResult;

/// Those that leave a collective open come first, so that a member that has only one life gets through most of them.
const TESTS: [(Rule, Option<Feature>, Test); 33] = [
    (Rule::P22, None, encapsulates_until_it_hears),
    (Rule::P3, None, keeps_within_its_window),
    (Rule::P17, None, control::answers_pings),
    (Rule::P10, None, retry::polls_and_resends),
    (Rule::P12, None, retry::paces_its_polls),
    (Rule::P1, None, ignores_strangers),
    (Rule::P2, None, matches_the_whole_identity),
    (Rule::W3, None, |tester| ignores_damage(tester, "pcrc", spoil_pcrc)),
    (Rule::W4, None, |tester| ignores_damage(tester, "ecrc", spoil_ecrc)),
    (Rule::W7, None, ignores_other_opcodes),
    (Rule::P14, None, control::answers_a_roll_call),
    (Rule::P16, None, control::says_whether_it_has_entered),
    (Rule::P2, None, |tester| takes_an_odd_response(tester, false)),
    (Rule::P13, None, control::ends_an_aborted_collective),
    (Rule::W8, None, |tester| takes_an_odd_response(tester, true)),
    (Rule::P5, None, retry::counts_an_answer_once),
    (Rule::P10, None, retry::polls_for_what_is_left),
    (Rule::P10, None, retry::answers_polls_and_repeats),
    (Rule::P2, None, |tester| runs_its_program(tester, Style::Backwards)),
    (Rule::W12, None, |tester| tester.needs_frames_of(4).and_then(|()| runs_its_program(tester, Style::Together))),
    (Rule::P2, None, |tester| runs_its_program(tester, Style::AmongStragglers)),
    (Rule::P12, None, |tester| runs_its_program(tester, Style::Early)),
    (Rule::P13, None, control::ends_only_that_collective),
    (Rule::P13, None, control::asks_for_an_abort),
    (Rule::P14, None, control::ends_at_an_all_abort),
    (Rule::P9, Some(Feature::Refusal), control::refuses_what_has_ended),
    (Rule::P12, Some(Feature::Early), retry::keeps_early_requests),
    (Rule::P15, Some(Feature::Mismatch), control::reports_a_mismatch),
    (Rule::P17, Some(Feature::Pings), control::pings_while_it_waits),
    (Rule::P16, Some(Feature::Timeout), control::times_out),
    (Rule::P17, None, control::fails_with_its_group),
    (Rule::P19, None, skew::runs_in_phases),
    (Rule::P21, None, memory::guards_its_memory),
];

pub fn check(tester: &mut Tester<'_>) {
    // A plain pass shows how far the member gets, so that no later test blames its own rule for what stops it there.
    let can_repeat = tester.restart_member();
    if can_repeat {
        let has_passed = tester.run(Rule::P2, None, |tester| runs_its_program(tester, Style::InOrder));
        let program = tester.member();
        program.reach = if has_passed { program.posts.len() } else { program.current().saturating_sub(1) };
    }
    for (rule, feature, test) in TESTS {
        tester.run(rule, feature, test);
    }
    let (is_virtual, program) = (tester.port.is_virtual(), tester.member());
    let (has_input, has_output) =
        (program.posts.iter().all(|it| it.input.is_some()), program.posts.iter().any(|it| it.output.is_some()));
    for (rule, is_seen, why) in [
        (Rule::S7, has_input, "the bytes of payloads, which need --scenario with an `input`"),
        (Rule::S6, program.is_known, "whether descriptors say what was posted, which needs --scenario"),
        (Rule::S8, is_virtual || has_output && can_repeat, "it needs --start, and --scenario with an `output`"),
    ] {
        if !is_seen {
            tester.report.skip(rule, why);
        }
    }
    let plans_for =
        [(Rule::S4, "broadcast"), (Rule::S5, "scatter, gather or all-to-all"), (Rule::P8, "collective with `ch`")];
    for (rule, what) in
        plans_for.into_iter().filter(|(rule, _)| tester.report.finding(*rule).is_none()).collect::<Vec<_>>()
    {
        tester.report.skip(rule, &format!("no {what} from another member was played; put one in --scenario"));
    }
}

impl Tester<'_> {
    /// Brings the member to a plain collective that `fits`. Gives its stream, and the requests that wait for answers.
    fn hold(
        &mut self,
        what: &str,
        followers: usize,
        fits: fn(&Stream) -> bool,
    ) -> TestResult<(usize, Stream, Vec<Exchange>)> {
        let index =
            self.reach(what, followers, |program, at| program.posts[at].is_plain() && fits(&program.stream(at)))?;
        let stream = self.member().stream(index);
        self.waiting(&stream)?;
        self.settle();
        let waiting = self.waiting(&stream)?;
        Ok((index, stream, waiting))
    }

    /// The same for any plain collective. Gives its first unanswered request.
    fn hold_any(&mut self, followers: usize) -> TestResult<(usize, Exchange)> {
        let (index, _, mut waiting) = self.hold("collective that waits", followers, |_| true)?;
        Ok((index, waiting.swap_remove(0)))
    }

    /// Waits for a poll about `request` that the member made after all that it has been sent.
    fn still_waits(&mut self, request: &Pdu) -> TestResult<Pdu> {
        if self.rule != Rule::P10 {
            self.rests_on(Rule::P10)?;
        }
        self.settle();
        self.take_all(Pdu::is_poll);
        self.expect(format_args!("a poll for the unanswered {request}"), |pdu| pdu.asks_about(request))
    }

    /// Sends a packet that must change nothing and get no answer.
    fn must_ignore(&mut self, what: &str, packet: &[u8], held: &Pdu) -> TestResult {
        self.member().life.bait = Some(self.rule);
        self.send_frame(packet);
        self.still_waits(held).map(drop).map_err(|stop| stop.after(what))
    }
}

/// Plays every post, and then reads the results that the program has written.
fn runs_its_program(tester: &mut Tester<'_>, style: Style) -> TestResult {
    needs(tester.starts_node, "a second pass through the program needs --start")?;
    let posts = tester.member().posts.clone();
    // These styles show their own rule's breach only in the results.
    let rule = if matches!(style, Style::Early | Style::AmongStragglers) { tester.rule } else { Rule::S8 };
    if rule != Rule::S8 {
        tester.rests_on(Rule::S8).and(tester.rests_on(Rule::P2))?;
        let program = tester.member();
        let receives = (0..posts.len()).any(|at| posts[at].is_plain() && !program.stream(at).inbound().is_empty());
        needs(receives, "data that comes at the wrong time, which needs another member's broadcast in --scenario")?;
    }
    // They are the scenario's own outputs, which the program is about to replace.
    posts.iter().filter_map(|post| post.output.as_ref()).for_each(|stale| drop(std::fs::remove_file(stale)));
    if tester.frames > 0 {
        tester.restart_member();
    }
    let program = tester.member();
    let (is_whole, known) = (program.reach >= posts.len(), if program.is_known { posts.len() } else { 2 });
    let reach = known.min(program.reach);
    needs(reach > 0, "the member does not finish its first collective")?;
    for index in 0..reach {
        let are_plain = posts.get(index..index + 2).is_some_and(|two| two.iter().all(Post::is_plain));
        if style == Style::Early && are_plain && index + 1 < reach {
            tester.await_post(index)?;
            let next = tester.member().stream(index + 1);
            next.inbound().iter().take(2.min(next.window as usize)).for_each(|early| tester.send(&early.request));
        }
        tester.play(index, style)?;
    }
    tester.is_spoiled = true;
    if reach < known {
        return tester.await_post(reach);
    }
    (0..posts.len()).filter(|&at| is_whole && posts[at].is_plain()).for_each(|at| check_result(tester, at, rule));
    Ok(())
}

/// Compares what the program got from a post with what the member was sent, if the tester can see that.
fn check_result(tester: &mut Tester<'_>, index: usize, rule: Rule) {
    let stream = tester.member().stream(index);
    let Stream { post, collective, .. } = &stream;
    let record = |tester: &mut Tester<'_>, rule, difference: Option<Difference>| {
        let why = difference.map(|difference| format!("in the {} {collective}, {difference}", post.params.kind));
        tester.report.record(rule, why.map_or(Ok(()), Err));
    };
    let is_copied = Reduction::new(post.params.data_type, post.params.op, None).is_ok_and(|it| it.is_plain());
    let is_seen = tester.port.is_virtual() || post.output.is_some();
    if let Some(due) = stream.result().filter(|due| is_copied && is_seen && !due.is_empty()) {
        let differs = |tester: &mut Tester<'_>| {
            let written = || std::fs::read(post.output.as_ref()?).ok();
            let given = tester.port.completion(*collective).map(|ended| ended.output.clone());
            Difference::of_bytes("result", &given.or_else(written).unwrap_or_default(), &due)
        };
        tester.until(tester.report.is_broken(rule).then(|| tester.poll_time()), |tester| differs(tester).is_none());
        let difference = differs(tester);
        record(tester, rule, difference);
    }
    if let Some(&Completion { responders, ch, .. }) = tester.port.completion(*collective) {
        let is_due_ch = stream.outbound().iter().any(|exchange| exchange.response.head.ch);
        let fields =
            [(Rule::S2, "responders", responders, stream.responders), (Rule::P8, "ch", ch.into(), is_due_ch.into())];
        for (rule, field, found, due) in fields.into_iter().filter(|(.., found, due)| found != due) {
            record(tester, rule, Some(Difference::new(field, format_args!("{found} in its `done` line"), due)));
        }
    }
}

fn encapsulates_until_it_hears(tester: &mut Tester<'_>) -> TestResult {
    needs(tester.plan.encapsulate, "the plan's group does not encapsulate")?;
    needs(tester.restart_member(), "the first packets are seen only with --start")?;
    tester.await_post(0)?;
    let first = tester.member().life.seen.values().next().cloned().or_else(|| tester.inbox.front().cloned());
    if let Some(first) = first.filter(|first| !first.seen.is_encapsulated) {
        return Err(first.seen.blame(&first, "it is not encapsulated, and no accelerator has spoken yet").into());
    }
    tester.settle();
    tester.take_all(|_| true);
    tester.pause(tester.poll_time() * 3);
    tester.forbid("it is still encapsulated after its accelerator has spoken", |pdu| pdu.seen.is_encapsulated)
}

/// The watch on every request finds what is beyond the window. This gives the member the chance to go there.
fn keeps_within_its_window(tester: &mut Tester<'_>) -> TestResult {
    let is_long = |stream: &Stream| {
        stream
            .outbound()
            .iter()
            .any(|it| it.request.head.flow != Flow::Addressed && it.request.head.segment >= stream.window)
    };
    let (index, ..) = tester.hold("vector longer than the window", 0, is_long)?;
    needs(tester.starts_node || index > 0, "the first burst is seen only with --start")
}

/// Sends `PktExeAbort` for a request, spoiled so that it must be ignored. An acknowledgment has no contexts to spoil.
fn refuse(tester: &mut Tester<'_>, request: &Pdu, forge: fn(&mut Head)) {
    let refusal = request.acknowledgment(reason::PKT_EXE_ABORT);
    let forged = tester.encode(&refusal, forge);
    if forged != tester.encode(&refusal, |_| {}) {
        tester.send_frame(&forged);
    }
}

fn ignores_strangers(tester: &mut Tester<'_>) -> TestResult {
    for (what, forge) in FORGERIES {
        let (index, Exchange { request, response, .. }) = tester.hold_any(0)?;
        let (abort, ping) = (control::abort(tester, index), tester.ping());
        tester.oddity = Some(Oddity::Forged(what));
        [&ping, &abort].into_iter().for_each(|control| tester.send_frame(&tester.encode(control, forge)));
        refuse(tester, &request, forge);
        let what = format!("a response, a refusal, a ping and an abort with a wrong {what}");
        tester.must_ignore(&what, &tester.encode(&response, forge), &request)?;
    }
    Ok(())
}

fn matches_the_whole_identity(tester: &mut Tester<'_>) -> TestResult {
    let others: [Forgery; 7] = [
        ("the collective before", |head| head.collective = head.collective.wrapping_sub(1)),
        ("an earlier collective with the same tag", |head| head.collective = head.collective.wrapping_sub(64)),
        ("a later collective with the same tag", |head| head.collective = head.collective.wrapping_add(1 << 16)),
        ("another phase", |head| head.phase += 1),
        ("another flow", |head| head.flow = if head.flow == Flow::FanIn { Flow::FanOut } else { Flow::FanIn }),
        ("a segment with the same tag", |head| head.segment += 1 << 16),
        ("a segment far beyond the vector", |head| head.segment += 1 << 31),
    ];
    for (what, change) in others {
        let (_, Exchange { request, response, .. }) = tester.hold_any(0)?;
        // A refusal is about the whole collective, whichever segment it names.
        if what.contains("collective") {
            refuse(tester, &request, change);
        }
        tester.must_ignore(&format!("an answer to {what}"), &tester.encode(&response, change), &request)?;
    }
    Ok(())
}

fn ignores_damage(tester: &mut Tester<'_>, crc: &str, spoil: fn(&mut [u8])) -> TestResult {
    let (_, Exchange { request, response, .. }) = tester.hold_any(0)?;
    let mut damaged = tester.encode(&response, |_| {});
    spoil(&mut damaged);
    tester.must_ignore(&format!("a response with a wrong {crc}"), &damaged, &request)
}

fn ignores_other_opcodes(tester: &mut Tester<'_>) -> TestResult {
    for (field, byte, bit) in [("opcode", 3, 0x02), ("ocl", 4, 0x08)] {
        let (_, Exchange { request, response, .. }) = tester.hold_any(0)?;
        let mut other = tester.encode(&response, |_| {});
        other[byte] ^= bit;
        mend_ecrc(&mut other);
        tester.must_ignore(&format!("a response's body under another `{field}`"), &other, &request)?;
    }
    Ok(())
}

/// Neither a tag nor a reserved bit decides whether a response counts.
fn takes_an_odd_response(tester: &mut Tester<'_>, sets_reserved_bits: bool) -> TestResult {
    let (index, Exchange { request, response, .. }) = tester.hold_any(1)?;
    let mut odd = tester.encode(&response, |head| head.header.tag ^= if sets_reserved_bits { 0 } else { 0x555 });
    if sets_reserved_bits {
        set_reserved_bits(&mut odd);
    }
    let stream = tester.member().stream(index);
    // A member that stayed in the collective for want of its other data would prove nothing.
    needs(
        stream.inbound().is_empty() || request.head.flow != Flow::FanIn,
        "the program posts no reduction or barrier first",
    )?;
    tester.note_sent(&response);
    tester.send_frame(&odd);
    if tester.member().unanswered(stream.collective, 0).next().is_none() {
        tester.member().life.over.insert(index);
    }
    let what = if sets_reserved_bits { "its reserved bits set" } else { "another tag" };
    let after = |stop: Stop| stop.after(format_args!("a response with {what}"));
    tester.is_silent_about(|pdu| pdu.asks_about(&request)).map_err(after)?;
    tester.play(index, Style::InOrder).map_err(after)
}
