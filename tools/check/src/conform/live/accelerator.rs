//! The checks of a live accelerator.
//!
//! Each uses collectives of its own and judges only its own rule, so that one fault does not fail them all. Where
//! something must be ignored it carries poison, which shows in the result: that needs no wait for silence.

use genz_wire::ack::reason;
use genz_wire::collective::{Cause, CauseCode, DataType, Descriptor, Field, Flow, Head, Kind, Op, Route};

use super::tester::{FORGERIES, Pdu, TestResult, Tester, same};
use crate::conform::Rule;

const POISON: [u8; 4] = 0x0bad_0000_u32.to_le_bytes();

type Check = fn(&mut Tester<'_>, u32) -> TestResult;

/// `bundles` says that the node takes several packets in a frame.
pub fn check(tester: &mut Tester<'_>, bundles: bool) {
    let needs = |children: usize| (tester.children < children).then(|| format!("the node needs {children} children"));
    let one_neighbour = (tester.neighbours.len() < 2).then(|| "the node needs 2 neighbours".to_owned());
    let checks: [(Rule, Check, Option<String>); 17] = [
        (Rule::S2, counts_a_barrier, None),
        (Rule::S3, combines_payloads, None),
        (Rule::P8, passes_on_ch, None),
        (Rule::P5, counts_a_child_once, needs(2)),
        (Rule::P6, adds_floats_in_order, needs(3)),
        (Rule::P1, ignores_strangers, None),
        (Rule::P2, ignores_an_earlier_collective, None),
        (Rule::W4, ignores_damage, None),
        (Rule::W12, reads_a_bundle, (!bundles).then(|| "the plan limits the packets in a frame".to_owned())),
        (Rule::P7, outlasts_its_window, None),
        (Rule::P10, answers_polls, needs(2)),
        (Rule::P10, polls_a_silent_neighbour, one_neighbour.clone()),
        (Rule::S4, repeats_a_fan_out, one_neighbour.clone()),
        (Rule::S5, relays_an_addressed_request, one_neighbour),
        (Rule::P17, |tester, collective| tester.ping(collective), None),
        (Rule::P13, carries_an_abort, None),
        (Rule::P15, reports_a_mismatch, needs(2)),
    ];
    // Numbers are skipped, so that each check has a lane's worth to itself whatever the last one left open.
    let (mut collective, stride) = (tester.plan.first_collective as u32, tester.plan.lanes.wrapping_mul(4));
    for (rule, check, obstacle) in checks {
        match obstacle {
            Some(why) => tester.report.skip(rule, &why),
            None => tester.run(rule, |tester| check(tester, collective)),
        }
        collective = collective.wrapping_add(stride);
    }
}

fn counts_a_barrier(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let requests = empty_fan_in(tester, collective, Kind::Barrier);
    let (combined, results) = fan_in(tester, &requests)?;
    let sum = requests.iter().map(|request| request.head.responders).sum();
    same("the children's count", combined.head.responders, sum)?;
    results.iter().try_for_each(|result| same("responders", result.head.responders, tester.plan.members.len() as u32))
}

fn combines_payloads(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    type Combine = fn(u32, u32) -> u32;
    let cases: [(DataType, Op, Combine); 3] = [
        (DataType::U32, Op::Sum, u32::wrapping_add),
        (DataType::I32, Op::Max, |a, b| a.cast_signed().max(b.cast_signed()).cast_unsigned()),
        (DataType::U32, Op::Xor, |a, b| a ^ b),
    ];
    let value = |child: usize, element: u32| (child as u32 * 64 + element + 1).wrapping_mul(0x9e37_79b9);
    for (n, (data_type, op, combine)) in (0..).zip(cases) {
        let vector = |child| (0..64).flat_map(|element| value(child, element).to_le_bytes()).collect();
        let requests = reduction(tester, collective.wrapping_add(n), data_type, op, vector);
        let column = |element| (0..tester.children).map(|child| value(child, element)).reduce(combine).unwrap_or(0);
        let due: Vec<u8> = (0..64).flat_map(|element| column(element).to_le_bytes()).collect();
        if fan_in(tester, &requests)?.0.payload != due {
            return Err(format!("the {op} of 64 {data_type} elements is wrong"));
        }
    }
    Ok(())
}

fn passes_on_ch(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    for (n, ch) in [(0, true), (1, false)] {
        let mut requests = empty_fan_in(tester, collective.wrapping_add(n), Kind::Barrier);
        requests[tester.children / 2].head.ch = ch;
        fan_in(tester, &requests)?.1.iter().try_for_each(|result| same("ch", result.head.ch, ch))?;
    }
    Ok(())
}

fn counts_a_child_once(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let requests = ones(tester, collective);
    tester.send(&requests[0]);
    let (combined, results) = fan_in(tester, &requests)?;
    is_sum_of_ones(tester, &combined, "with one request sent twice")?;
    tester.send(&requests[0]);
    let again = tester.expect("the answer to a repeated request", |pdu| pdu.answers(&requests[0]))?;
    let first = &results[0];
    same("the repeated answer", (again.head.responders, &again.payload), (first.head.responders, &first.payload))
}

fn adds_floats_in_order(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    // In the children's order these add up to 1. In reverse the 1 is rounded away.
    let value = |child: usize| [1e9_f32, -1e9, 1.0].get(child).unwrap_or(&0.0).to_le_bytes().to_vec();
    let mut requests = reduction(tester, collective, DataType::F32, Op::Sum, value);
    requests.reverse();
    let sum = fan_in(tester, &requests)?.0.payload.try_into().map(f32::from_le_bytes);
    same("1e9 + -1e9 + 1, sent last to first,", sum.unwrap_or(f32::NAN), 1.0)
}

fn ignores_strangers(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let mut requests = ones(tester, collective);
    set_segments(&mut requests, FORGERIES.len() as u32);
    for (what, forge) in FORGERIES {
        tester.send_frame(&tester.encode(&poisoned(&requests[0]), forge));
        let combined = fan_in(tester, &requests)?.0;
        is_sum_of_ones(tester, &combined, &format!("after a request with a wrong {what}"))?;
        next_segment(&mut requests);
    }
    Ok(())
}

fn ignores_an_earlier_collective(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let earlier = ones(tester, collective);
    fan_in(tester, &earlier)?;
    let later = collective.wrapping_add(tester.plan.lanes);
    let mut requests = ones(tester, later);
    // The last child goes first, so that the slot is in use, and the straggler has the new collective's tag.
    requests.reverse();
    if tester.children > 1 {
        tester.send(&requests[0]);
    }
    tester.send_frame(&tester.encode(&poisoned(&earlier[0]), |head| head.header.tag = (later << 6) as u16 & 0xfff));
    requests[usize::from(tester.children > 1)..].iter().for_each(|request| tester.send(request));
    let combined = results(tester, &requests)?.0;
    is_sum_of_ones(tester, &combined, "after a straggler of an earlier collective")
}

fn ignores_damage(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let requests = ones(tester, collective);
    let mut damaged = tester.encode(&requests[0], |_| {});
    // The last byte of the payload.
    let at = damaged.len() - 5;
    damaged[at] ^= 0x40;
    tester.send_frame(&damaged);
    let combined = fan_in(tester, &requests)?.0;
    is_sum_of_ones(tester, &combined, "after a request with a wrong ecrc")
}

fn reads_a_bundle(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let requests = ones(tester, collective);
    let mut frame = tester.encode(&requests[0], |head| head.group ^= 1);
    frame[9] ^= 1;
    requests.iter().take(2).for_each(|request| frame.extend(tester.encode(request, |_| {})));
    tester.send_frame(&[frame, vec![0; 20]].concat());
    requests.iter().skip(2).for_each(|request| tester.send(request));
    results(tester, &requests)
        .map(drop)
        .map_err(|why| format!("with a damaged packet and good ones in one frame, {why}"))
}

fn outlasts_its_window(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let (mut requests, segments) = (ones(tester, collective), tester.plan.window + 2);
    set_segments(&mut requests, segments);
    for segment in 0..segments {
        let combined = fan_in(tester, &requests).map_err(|why| format!("in segment {segment}, {why}"))?.0;
        is_sum_of_ones(tester, &combined, &format!("in segment {segment}"))?;
        next_segment(&mut requests);
    }
    Ok(())
}

fn answers_polls(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let requests = ones(tester, collective);
    let (held, lost) = (requests[0].poll(1), requests[1].poll(1));
    [&requests[0], &held, &lost].into_iter().for_each(|pdu| tester.send(pdu));
    let answer = tester.expect("the answer to a poll", |pdu| pdu.peer == held.peer && pdu.is_like(&held))?;
    same("the reason given to a poll for a segment that is held", answer.reason, Some(reason::RESP_NOT_READY_0))?;
    let reply = tester.expect("the response to a poll for a segment never sent", |pdu| pdu.answers(&lost))?;
    same("the bitmap of lost segments", reply.payload.first(), Some(&1))?;
    requests[1..].iter().for_each(|request| tester.send(request));
    results(tester, &requests).map(drop)
}

fn polls_a_silent_neighbour(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let request = broadcast(tester, collective);
    tester.send(&request);
    let copies = copies(tester, &request)?;
    let (silent, others) = (&copies[0], &copies[1..]);
    others.iter().for_each(|copy| tester.send(&copy.response(1, Vec::new())));
    let is_copy = |pdu: &Pdu| pdu.peer == silent.peer && pdu.is_request() && pdu.is_like(silent);
    let poll = tester.expect("a poll of the silent neighbour", |pdu| pdu.asks_about(silent) || is_copy(pdu))?;
    if !poll.head.poll {
        return Err("the timer sent the data again, and not a poll".to_owned());
    }
    tester.send(&poll.response(0, poll.payload.clone()));
    let again = tester.expect("the segment that the poll showed to be lost", is_copy)?;
    tester.send(&again.response(1, Vec::new()));
    same("the payload that was sent again", &again.payload, &request.payload)
}

fn repeats_a_fan_out(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let request = broadcast(tester, collective);
    tester.send(&request);
    for copy in copies(tester, &request)? {
        same("a copy's payload", &copy.payload, &request.payload)?;
        tester.report.record(Rule::S6, same("a copy's descriptor", copy.descriptor, request.descriptor));
        tester.send(&copy.response(tester.neighbours[copy.peer].members, Vec::new()));
    }
    let response = tester.expect("the response to the fan-out", |pdu| pdu.answers(&request))?;
    let due = tester.neighbours[1..].iter().map(|neighbour| neighbour.members).sum();
    tester.report.record(Rule::S2, same("a fan-out's responders", response.head.responders, due));
    if !tester.take_all(|pdu| pdu.peer == 0 && pdu.is_request() && pdu.is_like(&request)).is_empty() {
        return Err("the request was sent back to its source".to_owned());
    }
    close(tester, &request);
    Ok(())
}

fn relays_an_addressed_request(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let mut request = broadcast(tester, collective);
    let route = Some(Route { origin: tester.neighbours[0].rank, target: tester.neighbours[1].rank });
    request.head = Head { kind: Kind::Scatter, flow: Flow::Addressed, route, ..request.head };
    request.descriptor.iter_mut().for_each(|descriptor| descriptor.subject = Kind::Scatter);
    tester.send(&request);
    let relayed = tester.expect("the relayed request", |pdu| pdu.is_request() && pdu.is_like(&request))?;
    same("the neighbour that got it", tester.name(relayed.peer), tester.name(1))?;
    same("its route and payload", (relayed.head.route, &relayed.payload), (route, &request.payload))?;
    tester.send(&relayed.response(1, Vec::new()));
    let response = tester.expect("the relayed response", |pdu| pdu.answers(&request))?;
    close(tester, &request);
    same("its responders", response.head.responders, 1)
}

fn carries_an_abort(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let waiting = ones(tester, collective).pop().filter(|_| tester.children > 1);
    waiting.iter().for_each(|request| tester.send(request));
    let abort = tester.abort(collective);
    tester.send(&abort);
    tester.expect("the response to an abort", |pdu| pdu.answers(&abort))?;
    same("the abort's cause", abort_cause(tester, collective)?, abort.cause.unwrap_or_default())?;
    if let Some(request) = waiting {
        let is_answer = |pdu: &Pdu| pdu.peer == request.peer && pdu.is_like(&request);
        let given = tester.expect("the answer to a request that an abort ended", is_answer).map(|answer| answer.reason);
        tester.report.record(Rule::P9, given.and_then(|given| same("its reason", given, Some(reason::PKT_EXE_ABORT))));
    }
    Ok(())
}

fn reports_a_mismatch(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let mut requests = ones(tester, collective);
    requests[1].descriptor.iter_mut().for_each(|descriptor| descriptor.count = 2);
    requests[1].payload.extend(POISON);
    requests[..2].iter().for_each(|request| tester.send(request));
    let Cause { code, field, first, second, .. } = abort_cause(tester, collective)?;
    same("the cause", (code, field, first.min(second), first.max(second)), (CauseCode::Mismatch, Field::Count, 1, 2))
}

/// Every child's request in an all-reduce of one segment.
fn reduction(
    tester: &Tester<'_>,
    collective: u32,
    data_type: DataType,
    op: Op,
    vector: impl Fn(usize) -> Vec<u8>,
) -> Vec<Pdu> {
    let mut requests = empty_fan_in(tester, collective, Kind::AllReduce);
    for request in &mut requests {
        request.payload = vector(request.peer);
        (request.head.data_type, request.head.op) = (Some(data_type), Some(op));
        let count = (request.payload.len() / data_type.size()) as u32;
        request.descriptor.iter_mut().for_each(|descriptor| descriptor.count = count);
    }
    requests
}

fn empty_fan_in(tester: &Tester<'_>, collective: u32, kind: Kind) -> Vec<Pdu> {
    let descriptor = Some(one_segment(kind));
    let head = |peer: usize| Head { kind, collective, responders: tester.neighbours[peer].members, ..Head::default() };
    (0..tester.children).map(|peer| Pdu { peer, head: head(peer), descriptor, ..Pdu::default() }).collect()
}

fn one_segment(subject: Kind) -> Descriptor {
    let mut descriptor = Descriptor::default();
    (descriptor.subject, descriptor.last, descriptor.segments) = (subject, true, 1);
    descriptor
}

fn ones(tester: &Tester<'_>, collective: u32) -> Vec<Pdu> {
    reduction(tester, collective, DataType::U32, Op::Sum, |_| 1_u32.to_le_bytes().to_vec())
}

/// Makes a sum of ones as long as `segments` full segments.
fn set_segments(requests: &mut [Pdu], segments: u32) {
    for request in requests {
        request.payload = request.payload.repeat(64);
        if let Some(descriptor) = &mut request.descriptor {
            (descriptor.segments, descriptor.count) = (segments, 64 * segments);
        }
    }
}

fn next_segment(requests: &mut [Pdu]) {
    for request in requests {
        (request.head.segment, request.descriptor) = (request.head.segment + 1, None);
    }
}

fn is_sum_of_ones(tester: &Tester<'_>, combined: &Pdu, when: &str) -> TestResult {
    let first = combined.payload.first_chunk().map_or(0, |&bytes| u32::from_le_bytes(bytes));
    same(&format!("{when}, the sum"), first, tester.children as u32)
}

fn poisoned(request: &Pdu) -> Pdu {
    Pdu { payload: POISON.repeat(request.payload.len() / 4), ..request.clone() }
}

fn fan_in(tester: &mut Tester<'_>, requests: &[Pdu]) -> TestResult<(Pdu, Vec<Pdu>)> {
    requests.iter().for_each(|request| tester.send(request));
    results(tester, requests)
}

/// What the node made of its children's requests, and the response that each then got. A parent just echoes it.
fn results(tester: &mut Tester<'_>, requests: &[Pdu]) -> TestResult<(Pdu, Vec<Pdu>)> {
    let mut combined = None;
    if let Some(parent) = tester.parent() {
        let is_upward = |pdu: &Pdu| pdu.peer == parent && pdu.is_request() && pdu.is_like(&requests[0]);
        let upward = tester.expect(&format!("the combined request to {}", tester.name(parent)), is_upward)?;
        tester.send(&upward.response(tester.plan.members.len() as u32, upward.payload.clone()));
        combined = Some(upward);
    }
    let wait = |request: &Pdu| {
        tester.expect(&format!("the response to {}", tester.name(request.peer)), |m| m.answers(request))
    };
    let results = requests.iter().map(wait).collect::<TestResult<Vec<_>>>()?;
    let combined = combined.unwrap_or_else(|| results[0].clone());
    if results.iter().any(|result| result.payload != combined.payload) {
        tester.report.fail(Rule::P6, "the children did not all get the result's bits");
    }
    Ok((combined, results))
}

/// A broadcast of one segment, from the first child's side.
fn broadcast(tester: &Tester<'_>, collective: u32) -> Pdu {
    let (kind, root) = (Kind::Broadcast, tester.neighbours[0].rank);
    let head = Head { kind, flow: Flow::FanOut, collective, data_type: Some(DataType::U8), ..Head::default() };
    let mut descriptor = one_segment(kind);
    (descriptor.root, descriptor.count) = (root, 5);
    Pdu { head, descriptor: Some(descriptor), payload: b"hello".to_vec(), ..Pdu::default() }
}

fn copies(tester: &mut Tester<'_>, request: &Pdu) -> TestResult<Vec<Pdu>> {
    let peers = 1..tester.neighbours.len();
    let wait = |peer| {
        let is_copy = |pdu: &Pdu| pdu.peer == peer && pdu.is_request() && pdu.is_like(request);
        tester.expect(&format!("the copy for {}", tester.name(peer)), is_copy)
    };
    peers.map(wait).collect()
}

/// Ends the collective of `request` with its empty fan-in.
fn close(tester: &mut Tester<'_>, request: &Pdu) {
    let mut requests = empty_fan_in(tester, request.head.collective, request.head.kind);
    for closing in &mut requests {
        (closing.head.data_type, closing.descriptor) = (request.head.data_type, request.descriptor);
    }
    let outcome = fan_in(tester, &requests).map(drop);
    tester.report.record(Rule::P4, outcome);
}

/// Waits for an abort to reach every child, playing the tree root if the node is not, and gives its cause.
fn abort_cause(tester: &mut Tester<'_>, collective: u32) -> TestResult<Cause> {
    let is_abort = |pdu: &Pdu, peer: usize| {
        pdu.peer == peer && pdu.is_request() && (pdu.head.kind, pdu.head.collective) == (Kind::Abort, collective)
    };
    if let Some(parent) = tester.parent() {
        let upward = tester.expect("the abort for the parent", |pdu| is_abort(pdu, parent))?;
        tester.send(&upward);
    }
    let mut cause = None;
    for child in 0..tester.children {
        cause = tester.expect(&format!("the abort for {}", tester.name(child)), |pdu| is_abort(pdu, child))?.cause;
    }
    cause.ok_or_else(|| "the abort has no cause".to_owned())
}
