//! An accelerator's fan-outs, and the requests that it only relays.

use genz_collective::CollectiveParams;
use genz_wire::collective::{DataType, Flow, Kind, Route};

use super::fan_in::polls_for;
use super::play::request;
use crate::conform::Rule;
use crate::conform::live::outcome::{TestResult, equal, same};
use crate::conform::live::pdu::Pdu;
use crate::conform::live::tester::Tester;

fn params(tester: &Tester<'_>, kind: Kind, source: usize) -> CollectiveParams {
    let root = tester.neighbours[source].ranks.first().copied().unwrap_or(0);
    CollectiveParams { data_type: DataType::U8, root, ..CollectiveParams::new(kind, 5) }
}

/// A broadcast of one segment, from a neighbour's side.
fn broadcast(tester: &Tester<'_>, collective: u32, source: usize) -> Pdu {
    let mut pdu = request(source, collective, &params(tester, Kind::Broadcast, source), 1);
    (pdu.head.flow, pdu.payload) = (Flow::FanOut, b"hello".into());
    pdu
}

fn copies(tester: &mut Tester<'_>, request: &Pdu) -> TestResult<Vec<Pdu>> {
    tester.send(request);
    let others = (0..tester.neighbours.len()).filter(|&peer| peer != request.peer);
    others.map(|peer| tester.request(&request.with_peer(peer))).collect()
}

fn respond(tester: &mut Tester<'_>, copy: &Pdu) {
    tester.send(&copy.response(tester.members(copy.peer), Vec::new()));
}

/// P4: ends the collective with its empty fan-in.
fn close(tester: &mut Tester<'_>, collective: u32, params: &CollectiveParams) {
    let requests = tester.requests(collective, params, 1, |_| Vec::new());
    tester.run(Rule::P4, None, |tester| tester.fan_in(&requests).map(drop));
}

pub fn repeats_a_fan_out(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    for (n, source) in [(0, 0), (1, tester.neighbours.len() - 1)] {
        let mut request = broadcast(tester, collective.wrapping_add(n * tester.plan.lanes), source);
        request.head.ch = n == 0;
        let copies = copies(tester, &request)?;
        for copy in &copies {
            tester.judge(
                Rule::S4,
                copy,
                &Pdu {
                    head: genz_wire::collective::Head { responders: copy.head.responders, ..request.head },
                    ..request.clone()
                },
            );
        }
        copies[1..].iter().for_each(|copy| respond(tester, copy));
        tester.forbid("a neighbour has yet to answer", |pdu| pdu.answers(&request))?;
        respond(tester, &copies[0]);
        let (response, due) = (tester.answer(&request)?, tester.size() - tester.members(source));
        tester.run(Rule::S2, None, |_| same(&response, "responders", response.head.responders, due));
        tester.forbid("that is where it came from", |pdu| pdu.is_copy(&request))?;
        close(tester, request.head.collective, &params(tester, Kind::Broadcast, source));
    }
    Ok(())
}

pub fn counts_a_response_once(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    tester.rests_on(Rule::S4)?;
    let request = broadcast(tester, collective, 0);
    let copies = copies(tester, &request)?;
    (0..copies.len()).for_each(|_| respond(tester, &copies[0]));
    tester.forbid("one neighbour has answered many times, and the others not at all", |pdu| pdu.answers(&request))?;
    copies[1..].iter().for_each(|copy| respond(tester, copy));
    let first = tester.answer(&request)?;
    equal(&tester.ask(&request).map_err(|stop| stop.after("a request that had been answered"))?, &first)
}

pub fn polls_a_silent_neighbour(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let request = broadcast(tester, collective, 0);
    let copies = copies(tester, &request)?;
    copies[1..].iter().for_each(|copy| respond(tester, copy));
    polls_for(tester, &copies[0])?;
    respond(tester, &copies[0]);
    tester.answer(&request).map(drop)
}

/// From the first neighbour to each other, and back. A poll is relayed like any request.
pub fn relays_addressed_requests(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let params = params(tester, Kind::Gather, 0);
    let first = request(0, collective, &params, 1);
    for peer in 1..tester.neighbours.len().min(4) {
        let Some(&target) = tester.neighbours[peer].ranks.last() else { continue };
        let mut request = first.clone();
        (request.head.flow, request.head.route) = (Flow::Addressed, Some(Route { origin: params.root, target }));
        for (asked, answer) in [(request.poll(&[0]), vec![1]), (request, b"hello".to_vec())] {
            tester.send(&asked);
            let relayed =
                tester.expect(format_args!("the relayed {asked}"), |pdu| !pdu.head.response && pdu.is_like(&asked))?;
            same(&relayed, "dcid", tester.name(relayed.peer), tester.name(peer))?;
            tester.judge(Rule::S5, &relayed, &asked);
            let response = asked.with_peer(peer).response((!asked.head.poll).into(), answer);
            tester.send(&response);
            let back = tester.answer(&asked)?;
            tester.judge(Rule::S5, &back, &response);
        }
    }
    close(tester, collective, &params);
    Ok(())
}
