//! An accelerator's fan-ins: what it combines, what it must leave out, and how it mends a loss.

use genz_collective::CollectiveParams;
use genz_reduce::Reduction;
use genz_wire::ack::reason;
use genz_wire::collective::{DataType, Kind, Op, Route};
use genz_wire::multicast::Encap;
use genz_wire::{GlobalId, Header, MAX_PACKET};

use super::play::{all_reduce, at_segment, poisoned, sum};
use crate::conform::Rule;
use crate::conform::live::forgery::{FORGERIES, Forgery, set_reserved_bits};
use crate::conform::live::outcome::{Stop, TestResult, carries, equal, needs, same};
use crate::conform::live::pdu::Pdu;
use crate::conform::live::tester::{Oddity, Tester};

pub fn counts_a_barrier(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let requests = tester.requests(collective, &CollectiveParams::new(Kind::Barrier, 0), 1, |_| Vec::new());
    tester.judge_fan_in(Rule::S3, &requests, &[]).map(drop)
}

fn words(child: usize, count: u32) -> Vec<u32> {
    (0..count).map(|element| (child as u32 * 64 + element + 1).wrapping_mul(0x9e37_79b9)).collect()
}

fn bytes(words: Vec<u32>) -> Vec<u8> {
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}

/// A full segment, and then a short one. The sums wrap.
pub fn sums(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    for (segment, count) in [(0, 64), (1, 7)] {
        let requests =
            tester.requests(collective, &all_reduce(DataType::U32, Op::Sum, 71), 2, |child| bytes(words(child, count)));
        let is_right = tester.judge_fan_in(Rule::S3, &at_segment(&requests, segment), &sum(&requests))?;
        needs(is_right, "what rests on a sum")?;
    }
    Ok(())
}

pub fn waits_for_every_child(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    for (n, late) in [(0, 0), (1, tester.children - 1)] {
        let mut requests = tester.ones(collective.wrapping_add(n));
        let last = requests.remove(late);
        tester.send_all(&requests);
        let why = format!("{} has yet to send that segment", tester.name(late));
        tester.forbid(&why, |pdu| pdu.is_like(&last) && pdu.reason.is_none() && !pdu.head.poll)?;
        tester.send(&last);
        requests.push(last);
        tester.results(&requests)?;
    }
    Ok(())
}

pub fn has_max_and_xor(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    type Combine = fn(u32, u32) -> u32;
    let max: Combine = |a, b| a.cast_signed().max(b.cast_signed()).cast_unsigned();
    for (n, data_type, op, combine) in [(0, DataType::I32, Op::Max, max), (1, DataType::U32, Op::Xor, |a, b| a ^ b)] {
        let requests =
            tester.requests(collective.wrapping_add(n), &all_reduce(data_type, op, 64), 1, |it| bytes(words(it, 64)));
        let each = (0..tester.children).map(|child| words(child, 64));
        let due = each.reduce(|all, next| all.into_iter().zip(next).map(|(a, b)| combine(a, b)).collect());
        let combined = tester.fan_in(&requests)?.combined;
        carries(&combined, &bytes(due.unwrap_or_default()))
            .map_err(|stop| stop.after(format_args!("{op} of {data_type}")))?;
    }
    Ok(())
}

pub fn has_every_operator(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let pairs = DataType::ALL.iter().flat_map(|&data_type| Op::ALL.iter().map(move |&op| (data_type, op)));
    // The first three together are the sign of the feature.
    let signs = [(DataType::U8, Op::Product), (DataType::I64, Op::Min), (DataType::F16, Op::Sum)];
    for (n, (data_type, op)) in (0..).zip(signs.into_iter().chain(pairs)) {
        let Ok(reduction) = Reduction::new(data_type, op, None) else { continue };
        let count = 256 / reduction.carried_size();
        let carried = |child: usize| {
            let (mut input, mut carried) =
                (vec![0; count * reduction.input_size()], vec![0; count * reduction.carried_size()]);
            genz_reduce::fill_seeded(data_type, n.into(), child as u32, &mut input);
            reduction.lift(child as u32, &input, &mut carried);
            carried
        };
        let requests =
            tester.requests(collective.wrapping_add(n), &all_reduce(data_type, op, count as u32), 1, carried);
        let mut due = carried(0);
        (1..tester.children).for_each(|child| _ = reduction.combine(&mut due, &carried(child)));
        tester.send_all(&requests);
        let what = format!("{op} of {data_type}");
        if n < 3 {
            let first = tester.sign(&what, |pdu| pdu.is_like(&requests[0]) && !pdu.head.poll)?;
            tester.inbox.push_front(first);
        }
        match tester.results(&requests).and_then(|results| carries(&results.combined, &due)) {
            Err(Stop::Broken(_, why)) if n < 3 => return Err(Stop::Unseen(format!("after {what}, {why}"))),
            other => other.map_err(|stop| stop.after(what))?,
        }
    }
    Ok(())
}

/// As in an all-gather, where only one child has each piece.
pub fn passes_over_empty_payloads(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let (params, size) =
        (CollectiveParams { data_type: DataType::U8, ..CollectiveParams::new(Kind::AllGather, 5) }, tester.size());
    for segment in 0..size.min(8) {
        let piece = |child: usize| {
            if tester.neighbours[child].ranks.contains(&segment) { vec![segment as u8 + 1; 5] } else { Vec::new() }
        };
        let requests = at_segment(&tester.requests(collective, &params, size, piece), segment);
        let due = Vec::from_iter(requests.iter().flat_map(|request| request.payload.clone()));
        carries(&tester.fan_in(&requests)?.combined, &due)?;
    }
    Ok(())
}

pub fn routes_a_result(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    tester.rests_on(Rule::P6)?;
    for (n, owner) in [(0, 0), (1, tester.children - 1)] {
        let root = tester.neighbours[owner].ranks[0];
        let params = CollectiveParams { kind: Kind::Reduce, root, ..all_reduce(DataType::U32, Op::Sum, 3) };
        let mut requests = tester.requests(collective.wrapping_add(n), &params, 1, |child| bytes(words(child, 3)));
        requests.iter_mut().for_each(|request| request.head.route = Some(Route { target: root, origin: root }));
        let results = tester.fan_in(&requests)?;
        let result = results.from_parent.map_or(sum(&requests), |response| response.payload);
        for response in &results.responses {
            match carries(response, if response.peer == owner { &result } else { &[] }) {
                Err(Stop::Broken(_, why)) if n == 0 && response.payload == result => return Err(Stop::Unseen(why)),
                other => other?,
            }
        }
    }
    Ok(())
}

/// Sets a flag in one child's request, and then in none.
fn passes_on(tester: &mut Tester<'_>, collective: u32, name: &str, flag: fn(&mut Pdu) -> &mut bool) -> TestResult {
    for (n, child) in (0..).zip([Some(0), Some(tester.children - 1), None]) {
        let mut requests = tester.ones(collective.wrapping_add(n * tester.plan.lanes));
        child.into_iter().for_each(|child| *flag(&mut requests[child]) = true);
        let results = tester.fan_in(&requests)?;
        for mut pdu in [results.combined].into_iter().chain(results.responses) {
            let is_set = *flag(&mut pdu);
            match same(&pdu, name, u8::from(is_set), child.is_some().into()) {
                Err(Stop::Broken(_, why)) if name == "overflow" && n == 0 => return Err(Stop::Unseen(why)),
                other => other?,
            }
        }
    }
    Ok(())
}

pub fn passes_on_flags(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    passes_on(tester, collective, "overflow", |pdu| &mut pdu.head.overflow)?;
    passes_on(tester, collective.wrapping_add(3 * tester.plan.lanes), "invalid", |pdu| &mut pdu.head.invalid)
}

pub fn passes_on_ch(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    passes_on(tester, collective, "ch", |pdu| &mut pdu.head.ch)
}

pub fn echoes_a_mark(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let requests = tester.ones(collective);
    tester.note_sent(&requests[0]);
    tester.send_frame(&tester.encode(&requests[0], |head| head.header.ecn = true));
    tester.send_all(&requests[1..]);
    // Below the tree root the mark goes up, and comes back with the result.
    let marked = tester.results(&requests)?.combined;
    same(&marked, "ecn", u8::from(marked.head.header.ecn), 1).map_err(Stop::unseen)?;
    let plain = tester.fan_in(&tester.ones(collective.wrapping_add(tester.plan.lanes)))?.combined;
    same(&plain, "ecn", u8::from(plain.head.header.ecn), 0)
}

pub fn counts_a_child_once(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let requests = tester.ones(collective);
    (0..tester.children).for_each(|_| tester.send(&requests[0]));
    tester.send_all(&requests[1..]);
    let first = tester.is_summed(&requests).map_err(|stop| stop.after("one request and copies of it"))?;
    // The copies may have been answered too.
    tester.settle();
    tester.take_all(|pdu| pdu.answers(&requests[0]));
    let again = tester.ask(&requests[0]).and_then(|again| equal(&again, &first.responses[0]));
    again.map_err(|stop| stop.after("a request that had been answered"))
}

pub fn adds_floats_in_order(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    // In the children's order these add up to 1. In reverse the 1 is rounded away.
    let value = |child: usize| [1e9_f32, -1e9, 1.0].get(child).unwrap_or(&0.0).to_le_bytes().to_vec();
    let mut requests = tester.requests(collective, &all_reduce(DataType::F32, Op::Sum, 1), 1, value);
    requests.reverse();
    carries(&tester.fan_in(&requests)?.combined, &1f32.to_le_bytes())
        .map_err(|stop| stop.after("1e9, -1e9 and 1, sent last to first"))
}

/// In a segment of its own, each forgery comes as a child's request, and as the parent's response if there is one.
fn ignores(tester: &mut Tester<'_>, collective: u32, forgeries: &[Forgery], what: &str) -> TestResult {
    let whole = tester.long_ones(collective, forgeries.len() as u32);
    for (segment, &(field, forge)) in (0..).zip(forgeries) {
        let requests = at_segment(&whole, segment);
        let after = |kind: &'static str| move |stop: Stop| stop.after(format_args!("a {kind} {what} {field}"));
        tester.oddity = Some(Oddity::Forged(field));
        // The other children go first, so that the slot is in use.
        tester.send_all(&requests[1..]);
        tester.send_frame(&tester.encode(&poisoned(&requests[0]), forge));
        tester.send(&requests[0]);
        let Some(parent) = tester.parent() else {
            tester.is_summed(&requests).map_err(after("request"))?;
            continue;
        };
        let upward = tester.request(&requests[0].with_peer(parent)).map_err(after("request"))?;
        carries(&upward, &sum(&requests)).map_err(after("request"))?;
        let result = tester.result_for(&requests[0], &upward);
        tester.send_frame(&tester.encode(&poisoned(&result), forge));
        tester.send(&result);
        for request in &requests {
            let response = tester.answer(request).map_err(after("response"))?;
            if response.payload == poisoned(&result).payload {
                carries(&response, &result.payload).map_err(after("response"))?;
            }
        }
    }
    Ok(())
}

pub fn ignores_strangers(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    for (field, forge) in FORGERIES {
        let ping = tester.ping();
        tester.oddity = Some(Oddity::Forged(field));
        tester.send_frame(&tester.encode(&ping, forge));
        tester.settle();
    }
    ignores(tester, collective, &FORGERIES, "with a wrong")
}

pub fn matches_the_whole_identity(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    // The straggler is of a collective that used this lane, and has the new one's tag.
    let (earlier, later) = (tester.ones(collective), tester.ones(collective.wrapping_add(64 * tester.plan.lanes)));
    tester.fan_in(&earlier)?;
    tester.send_all(&later[1..]);
    tester.send(&poisoned(&earlier[0]));
    tester.send(&later[0]);
    tester.is_summed(&later).map_err(|stop| stop.after("a straggler of an earlier collective, with the same tag"))?;

    let requests = tester.ones(collective.wrapping_add(65 * tester.plan.lanes));
    for request in &requests {
        tester.note_sent(request);
        tester.send_frame(&tester.encode(request, |head| head.header.tag ^= 0x555 + request.peer as u16 % 8));
    }
    tester.oddity = Some(Oddity::Harmless);
    tester.is_summed(&requests).map(drop).map_err(|stop| stop.after("requests with other tags"))
}

/// Every lane has several segments open at once, and they come in no order.
pub fn keeps_segments_and_lanes_apart(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let (lanes, segments) = (tester.plan.lanes.min(4), tester.plan.window.min(5));
    let mut all = Vec::new();
    for (lane, segment) in (0..lanes).flat_map(|lane| (0..segments).map(move |segment| (lane, segment))) {
        let params = all_reduce(DataType::U32, Op::Sum, 64 * segments);
        let payload = |child| bytes(words(child + 16 * (lane * segments + segment) as usize, 64));
        all.push(at_segment(&tester.requests(collective.wrapping_add(lane), &params, segments, payload), segment));
    }
    all.iter().for_each(|requests| tester.send(&requests[0]));
    all.iter().rev().for_each(|requests| tester.send_all(&requests[1..]));
    all.iter().try_for_each(|requests| {
        tester.is_summed(requests).map(drop).map_err(|stop| stop.after("segments out of order"))
    })
}

pub fn ignores_damage(tester: &mut Tester<'_>, collective: u32, crc: &str, spoil: fn(&mut [u8])) -> TestResult {
    let requests = tester.ones(collective);
    let mut damaged = tester.encode(&poisoned(&requests[0]), |_| {});
    spoil(&mut damaged);
    tester.send_frame(&damaged);
    tester.send_all(&requests);
    tester.is_summed(&requests).map(drop).map_err(|stop| stop.after(format_args!("a request with a wrong {crc}")))
}

pub fn ignores_reserved_bits(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let requests = tester.ones(collective);
    tester.oddity = Some(Oddity::Harmless);
    for request in &requests {
        let mut packet = tester.encode(request, |_| {});
        set_reserved_bits(&mut packet);
        tester.note_sent(request);
        tester.send_frame(&packet);
    }
    tester.is_summed(&requests).map(drop).map_err(|stop| stop.after("requests with their reserved bits set"))
}

pub fn reads_a_bundle(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    tester.needs_frames_of(3)?;
    let requests = tester.ones(collective);
    tester.send_behind_damage(&requests, 2);
    tester.results(&requests).map(drop).map_err(|stop| stop.after("a damaged packet and good ones in one frame"))
}

pub fn outlasts_its_window(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let segments = 2 * tester.plan.window + 2;
    for segment in 0..segments {
        let params = all_reduce(DataType::U32, Op::Sum, 64 * segments);
        let requests =
            tester.requests(collective, &params, segments, |child| bytes(words(child + segment as usize, 64)));
        let requests = at_segment(&requests, segment);
        tester.send_all(&requests);
        tester.is_summed(&requests)?;
    }
    Ok(())
}

pub fn answers_polls(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let segments = tester.plan.window.min(12);
    let whole = tester.long_ones(collective, segments);
    let own = |segment| at_segment(&whole, segment).swap_remove(0);
    // The acknowledgment names the poll's segment, which need not be 0.
    for request in [0, 3].into_iter().filter(|&segment| segment < segments).map(own) {
        let poll = request.poll(&[0]);
        tester.send_all(&[request, poll.clone()]);
        let answer = tester.expect(format_args!("the answer to the {poll}"), |pdu| pdu.replies_to(&poll))?;
        same(&answer, "reason", answer.reason, Some(reason::RESP_NOT_READY_0))?;
    }
    let held = own(0).poll(&[0]);
    // Another child's request does not count for this one.
    let lost = whole[1].poll(&[0]);
    carries(&tester.ask(&lost)?, &lost.payload)?;
    if segments == 12 {
        let poll = own(1).poll(&[0, 2, 10]);
        carries(&tester.ask(&poll)?, &poll.lost([1, 11]).payload)?;
    }
    tester.send_all(&whole[1..]);
    tester.results(&whole)?;
    // A response may have been lost, so a segment that has been answered is no longer held.
    let reply = tester.ask(&held).map_err(|stop| stop.after("a poll for a segment that has been answered"))?;
    carries(&reply, &held.payload)
}

/// Has the node send its parent a request, and gives that unanswered.
fn unanswered(tester: &mut Tester<'_>, collective: u32) -> TestResult<Pdu> {
    let parent = tester.parent().ok_or(Stop::NotChecked("the node needs a parent".into()))?;
    let requests = tester.ones(collective);
    tester.send_all(&requests);
    tester.request(&requests[0].with_peer(parent))
}

pub fn polls_its_parent(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    if tester.parent().is_none() {
        return Ok(());
    }
    let upward = unanswered(tester, collective)?;
    polls_for(tester, &upward)?;
    tester.send(&upward.response(tester.size(), upward.payload.clone()));
    Ok(())
}

/// The node polls for a request, sends it again only when told that it was lost, and does so unchanged.
pub fn polls_for(tester: &mut Tester<'_>, request: &Pdu) -> TestResult {
    let next_poll = |tester: &mut Tester<'_>| {
        let found = tester
            .expect(format_args!("a poll for the {request}"), |pdu| pdu.asks_about(request) || pdu.is_copy(request))?;
        let unasked = "it was sent again, though no reply to a poll said that it was lost";
        if found.head.poll { Ok(found) } else { Err(Stop::from(found.seen.blame(&found, unasked))) }
    };
    let poll = next_poll(tester)?;
    tester.send(&poll.acknowledgment(reason::RESP_NOT_READY_0));
    tester.settle();
    tester.take_all(Pdu::is_poll);
    let poll = next_poll(tester).map_err(|stop| stop.after("RespNotReady0"))?;
    tester.send(&poll.lost([request.head.segment]));
    equal(&tester.request(request).map_err(|stop| stop.after("a reply that said that it was lost"))?, request)
}

pub fn paces_its_polls(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let upward = unanswered(tester, collective)?;
    tester.check_pace(&upward)?;
    tester.send(&upward.response(tester.size(), upward.payload.clone()));
    Ok(())
}

pub fn answers_in_order(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let whole = tester.long_ones(collective, 2);
    needs(tester.plan.window > 1, "the plan's window is 1")?;
    tester.fan_in(&whole)?;
    let (again, poll) = (&whole[0], at_segment(&whole, 1)[0].poll(&[0]));
    tester.send_all(&[again.clone(), poll.clone()]);
    let first = tester.find(None, |pdu| pdu.answers(again) || pdu.replies_to(&poll));
    let second = tester.find(None, |pdu| pdu.answers(again) || pdu.replies_to(&poll));
    let first = first.filter(|_| second.is_some()).ok_or(Stop::NotChecked("P5 or P10 is broken".into()))?;
    if first.answers(again) {
        Ok(())
    } else {
        Err(first.seen.blame(&first, "it has overtaken an earlier answer").into())
    }
}

pub fn takes_an_encapsulated_request(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    needs(tester.plan.encapsulate, "the plan's group does not encapsulate")?;
    let is_member = |peer: &usize| tester.neighbours[*peer].vertex.children.is_empty();
    let member =
        (0..tester.children).find(is_member).ok_or(Stop::NotChecked("the node needs a member as a child".into()))?;
    let (mut requests, group) = (tester.ones(collective), GlobalId(tester.plan.multicast));
    requests.swap(0, member);
    let inner = tester.encode(&requests[0], |head| (head.header.dst, head.rspctxid) = (group, 0));
    let header = Header { akey: tester.plan.akey, ..Header::new(tester.neighbours[member].vertex.address(), group) };
    let mut space = [0; MAX_PACKET];
    let length = Encap { header, reliable: false, inner: &inner }.encode(&mut space);
    tester.note_sent(&requests[0]);
    tester.send_frame(&space[..length]);
    tester.send_all(&requests[1..]);
    tester.is_summed(&requests).map(drop).map_err(|stop| stop.after("an encapsulated request"))
}
