//! An accelerator's control messages: aborts, roll calls and pings, as the tree root or below it.

use genz_collective::CollectiveParams;
use genz_wire::ack::reason;
use genz_wire::collective::{Cause, CauseCode, DataType, Field, Flow, Kind, Op};

use super::play::{all_reduce, request};
use crate::conform::Rule;
use crate::conform::live::outcome::{Stop, TestResult, carries, equal, needs, same};
use crate::conform::live::pdu::{Pdu, bitmap};
use crate::conform::live::tester::Tester;

/// From the lowest member on the first neighbour's side.
fn asking(tester: &Tester<'_>, kind: Kind, collective: u32, code: CauseCode) -> Pdu {
    Pdu::control(0, kind, collective, tester.cause(code, tester.neighbours[0].ranks[0]))
}

fn is(kind: Kind, collective: u32, peer: usize) -> impl Fn(&Pdu) -> bool {
    move |pdu| pdu.is_request() && (pdu.head.kind, pdu.head.collective, pdu.peer) == (kind, collective, peer)
}

/// Waits for the node to tell every child, and gives each copy.
pub fn at_children(tester: &mut Tester<'_>, kind: Kind, collective: u32) -> TestResult<Vec<Pdu>> {
    let children = 0..tester.children;
    let copy =
        |child| tester.expect(format_args!("the {kind} for {}", tester.name(child)), is(kind, collective, child));
    children.map(copy).collect()
}

/// Waits for an abort to reach every child, playing the tree root if the node is not. Gives the last copy.
fn abort_reason(tester: &mut Tester<'_>, collective: u32) -> TestResult<Pdu> {
    if let Some(parent) = tester.parent() {
        let upward = tester.expect("the abort for the parent", is(Kind::Abort, collective, parent))?;
        tester.send(&upward);
    }
    Ok(at_children(tester, Kind::Abort, collective)?.swap_remove(tester.children - 1))
}

pub fn answers_pings(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    for peer in 0..tester.neighbours.len() {
        tester.ask(&Pdu::new(peer, Kind::Ping, Flow::Notice, collective))?;
    }
    Ok(())
}

pub fn carries_an_abort(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let mut requests = tester.ones(collective);
    let waiting = requests.split_off(1);
    tester.send_all(&waiting);
    let abort = asking(tester, Kind::Abort, collective, CauseCode::Requested);
    tester.ask(&abort)?;
    equal(&abort_reason(tester, collective)?, &abort)?;
    tester.send(&requests[0]);
    let is_result = |pdu: &Pdu| pdu.is_like(&requests[0]) && pdu.reason.is_none() && !pdu.head.poll;
    tester.forbid("its collective has been ended", is_result)?;
    let next = tester.ones(collective.wrapping_add(tester.plan.lanes));
    tester.send_all(&next);
    tester.is_summed(&next).map(drop).map_err(|stop| stop.after("an abort of the collective before"))
}

/// A request that was waiting is refused, and so is one that comes later.
pub fn refuses_what_has_ended(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let requests = tester.ones(collective);
    tester.send(&requests[1]);
    tester.send(&asking(tester, Kind::Abort, collective, CauseCode::Requested));
    abort_reason(tester, collective).map_err(|_| Stop::NotChecked("P13 is broken".into()))?;
    tester.send(&requests[0]);
    requests[..2].iter().try_for_each(|request| {
        let answer = tester.expect(format_args!("the answer to {}'s {request}", tester.name(request.peer)), |pdu| {
            pdu.replies_to(request)
        })?;
        same(&answer, "reason", answer.reason, Some(reason::PKT_EXE_ABORT))
    })
}

fn disagrees(
    tester: &mut Tester<'_>,
    collective: u32,
    [ours, theirs]: [CollectiveParams; 2],
    field: Field,
    values: [u64; 2],
) -> TestResult {
    tester.rests_on(Rule::P13)?;
    for (peer, params) in [(0, ours), (1, theirs)] {
        let mut pdu = request(peer, collective, &params, 1);
        (pdu.head.responders, pdu.payload) = (tester.members(peer), vec![1; params.count as usize * 4]);
        tester.send(&pdu);
    }
    let found = abort_reason(tester, collective)
        .map_err(|stop| stop.after(format_args!("two descriptors whose {field} differs")))?;
    let Cause { code, field: named, first, second, .. } = found.cause.unwrap_or_default();
    same(&found, "cause", code.name(), CauseCode::Mismatch.name())?;
    same(&found, "field", named.name(), field.name())?;
    same(&found, "first` and `second", [first.min(second), first.max(second)], values)
}

pub fn reports_a_mismatch(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    disagrees(tester, collective, [1, 2].map(|count| all_reduce(DataType::U32, Op::Sum, count)), Field::Count, [1, 2])
}

pub fn compares_every_field(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let ours = CollectiveParams { kind: Kind::Reduce, ..all_reduce(DataType::U32, Op::Sum, 1) };
    let others = [
        (
            CollectiveParams { kind: Kind::AllReduce, ..ours },
            Field::Kind,
            [Kind::Reduce.code(), Kind::AllReduce.code()],
        ),
        (
            CollectiveParams { data_type: DataType::I32, ..ours },
            Field::Type,
            [DataType::U32.code(), DataType::I32.code()],
        ),
        (CollectiveParams { op: Op::Xor, ..ours }, Field::Op, [Op::Sum.code(), Op::Xor.code()]),
        (CollectiveParams { root: 1, ..ours }, Field::Root, [0, 1]),
    ];
    (0..).zip(others).try_for_each(|(n, (theirs, field, values))| {
        disagrees(tester, collective.wrapping_add(n), [ours, theirs], field, values.map(u64::from))
    })
}

/// Takes a request up through the node, and the roll call that follows down. The last child's lowest member is missing,
/// and each child has other collectives open. Gives that member.
fn call_the_roll(tester: &mut Tester<'_>, asked: &Pdu) -> TestResult<u32> {
    let (collective, open) = (
        asked.head.collective,
        tester.plan.first_collective
            + u64::from(asked.head.collective.wrapping_sub(tester.plan.first_collective as u32)),
    );
    tester.answers_control = |pdu| pdu.head.kind != Kind::RollCall;
    tester.send(asked);
    let mut call = Pdu {
        head: genz_wire::collective::Head {
            kind: Kind::RollCall,
            phase: 1 + (collective % 4000) as u16,
            segment: 0,
            ..asked.head
        },
        ..asked.clone()
    };
    if let Some(parent) = tester.parent() {
        equal(
            &tester.sign(format_args!("the {asked} for the parent"), is(asked.head.kind, collective, parent))?,
            asked,
        )?;
        call.peer = parent;
        tester.send(&call);
    }
    let first = tester.sign("the roll call", is(Kind::RollCall, collective, 0))?;
    tester.inbox.push_front(first);
    let (is_timeout, missing) = (asked.head.kind == Kind::Abort, tester.neighbours[tester.children - 1].ranks[0]);
    for copy in at_children(tester, Kind::RollCall, collective)? {
        same(&copy, "cause", copy.cause, asked.cause)?;
        let is_last = copy.peer == tester.children - 1;
        let mut response = copy.response(tester.members(copy.peer), bitmap((is_last && is_timeout).then_some(missing)));
        let (first, second) = (open + u64::from(copy.peer > 0), open + if is_last { 3 } else { 2 });
        response.cause = copy.cause.map(|cause| Cause { first, second, ..cause });
        tester.send(&response);
    }
    if tester.parent().is_some() {
        let mut due = call.response(tester.size() - tester.members(call.peer), bitmap(is_timeout.then_some(missing)));
        due.cause = call.cause.map(|cause| Cause { first: open, second: open + 3, ..cause });
        equal(&tester.answer(&call)?, &due)?;
    }
    Ok(missing)
}

pub fn carries_an_all_abort(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let mut asked = asking(tester, Kind::AllAbort, collective, CauseCode::Requested);
    asked.cause.iter_mut().for_each(|cause| (cause.first, asked.head.segment) = (1, cause.rank));
    asked.head.phase = 1;
    call_the_roll(tester, &asked)?;
    for ended in (0..3).map(|n| collective.wrapping_add(n)) {
        let reason = Pdu::control(tester.children, Kind::AllAbort, ended, asked.cause.unwrap_or_default());
        tester.parent().into_iter().for_each(|_| tester.send(&reason));
        at_children(tester, Kind::AllAbort, ended)?.iter().try_for_each(|copy| equal(copy, &reason))?;
    }
    tester.settle();
    tester.take_all(|pdu| pdu.head.kind == Kind::RollCall);
    tester.ask(&asked)?;
    let is_root = tester.parent().is_none();
    tester.forbid("it follows a straggling copy of an All-Abort", |pdu| is_root && pdu.head.kind == Kind::RollCall)
}

pub fn names_the_missing(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let asked = asking(tester, Kind::Abort, collective, CauseCode::Timeout);
    let missing = bitmap([call_the_roll(tester, &asked)?]);
    tester
        .parent()
        .into_iter()
        .for_each(|parent| tester.send(&Pdu { payload: missing.clone(), ..asked.with_peer(parent) }));
    at_children(tester, Kind::Abort, collective)?.iter().try_for_each(|copy| carries(copy, &missing))
}

/// A control message is sent again until it is answered, and one from above is answered when all below have been.
pub fn repeats_and_adds_up(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let abort = asking(tester, Kind::Abort, collective, CauseCode::Requested).with_peer(tester.parent().unwrap_or(0));
    tester.answers_control = |pdu| pdu.head.kind != Kind::Abort;
    tester.send(&abort);
    let copies = at_children(tester, Kind::Abort, collective)?;
    tester.request(&copies[0]).map_err(|stop| stop.after("an abort that got no answer"))?;
    copies[1..].iter().for_each(|copy| tester.send(&copy.response(tester.members(copy.peer), Vec::new())));
    let has_parent = tester.parent().is_some();
    tester.forbid("a child has yet to answer", |pdu| has_parent && pdu.answers(&abort))?;
    tester.send(&copies[0].response(tester.members(0), Vec::new()));
    let response = tester.answer(&abort)?;
    let due = if has_parent { tester.size() - tester.members(abort.peer) } else { 1 };
    same(&response, "responders", response.head.responders, due)
}

pub fn refuses_a_late_abort(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    if tester.parent().is_some() {
        return Ok(());
    }
    let requests = tester.ones(collective);
    let first = tester.fan_in(&requests)?.responses.swap_remove(0);
    tester.ask(&asking(tester, Kind::Abort, collective, CauseCode::Requested))?;
    tester.forbid("the collective's last result had left the tree root", is(Kind::Abort, collective, 0))?;
    equal(&tester.ask(&requests[0])?, &first)
}

/// A last call is passed on whatever other pings have been.
pub fn passes_pings_on(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let ping = asking(tester, Kind::Ping, collective, CauseCode::Timeout);
    tester.send(&ping);
    let is_copy = |peer| move |pdu: &Pdu| is(Kind::Ping, collective, peer)(pdu) && pdu.head.phase == 1;
    equal(&tester.sign("the ping for another neighbour", is_copy(1))?, &ping)?;
    (2..tester.neighbours.len()).try_for_each(|peer| tester.request(&ping.with_peer(peer)).map(drop))?;
    tester.forbid("that is where it came from", is_copy(0))
}

pub fn keeps_news_of_a_recovery(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let ping = asking(tester, Kind::Ping, collective, CauseCode::Unreachable);
    tester.ask(&ping)?;
    tester.forbid("a ping with `phase` = 3 is not passed on", |pdu| pdu.is_request() && pdu.is_like(&ping))
}

/// The last child stays silent. This fails the group, so it is the last test.
pub fn reports_a_death(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    needs(tester.children > 1, "the node needs 2 children")?;
    let (give_up, slack) = tester.needs_timer("give_up", tester.plan.give_up_ns)?;
    let began = tester.now();
    tester.is_spoiled = true;
    tester.answers_control = |pdu| pdu.peer != 1;
    tester.send(&asking(tester, Kind::Abort, collective, CauseCode::Requested).with_peer(tester.parent().unwrap_or(0)));
    let is_news = |pdu: &Pdu| pdu.is_request() && pdu.cause.is_some_and(|cause| cause.code == CauseCode::Unreachable);
    let news = tester.find(Some(give_up + give_up / 8 + slack), is_news);
    let news =
        news.ok_or_else(|| format!("{} was silent for {give_up:?}, and the node told nobody", tester.name(1)))?;
    if tester.now() - began < give_up {
        return Err(news.seen.blame(&news, format_args!("it came before `give_up`, which is {give_up:?}")).into());
    }
    same(&news, "node", news.cause.map(|cause| cause.node.0), Some(tester.neighbours[1].vertex.address().0))
}
