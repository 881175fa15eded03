//! The tester as an accelerator's children and parent: the requests that it makes, and what it expects of them.

use genz_collective::CollectiveParams;
use genz_wire::collective::{DataType, Flow, Kind, Op};

use crate::conform::Rule;
use crate::conform::live::outcome::{TestResult, carries};
use crate::conform::live::pdu::Pdu;
use crate::conform::live::tester::Tester;

/// A segment of a collective with `segments`, from a neighbour.
pub fn request(peer: usize, collective: u32, params: &CollectiveParams, segments: u32) -> Pdu {
    let mut descriptor = params.descriptor();
    (descriptor.last, descriptor.segments) = (true, segments);
    let mut pdu = Pdu { descriptor: Some(descriptor), ..Pdu::new(peer, params.kind, Flow::FanIn, collective) };
    params.stamp(&mut pdu.head);
    pdu
}

pub fn all_reduce(data_type: DataType, op: Op, count: u32) -> CollectiveParams {
    CollectiveParams { data_type, op, ..CollectiveParams::new(Kind::AllReduce, count) }
}

/// The same requests for another segment, which has no descriptor.
pub fn at_segment(requests: &[Pdu], segment: u32) -> Vec<Pdu> {
    let mut moved = requests.to_vec();
    for request in &mut moved {
        (request.head.segment, request.descriptor) = (segment, request.descriptor.filter(|_| segment == 0));
    }
    moved
}

pub fn poisoned(request: &Pdu) -> Pdu {
    Pdu { payload: 0x0bad_0000_u32.to_le_bytes().repeat(request.payload.len() / 4), ..request.clone() }
}

/// The element-wise sum of payloads of `u32`.
pub fn sum(requests: &[Pdu]) -> Vec<u8> {
    let words = requests.iter().map(|request| request.payload.len() / 4).max().unwrap_or(0);
    let word =
        |request: &Pdu, at: usize| request.payload.as_chunks().0.get(at).map_or(0, |&bytes| u32::from_le_bytes(bytes));
    let column = |at| requests.iter().fold(0u32, |sum, request| sum.wrapping_add(word(request, at)));
    (0..words).flat_map(|at| column(at).to_le_bytes()).collect()
}

/// What came of a fan-in.
pub struct Results {
    /// What the node made of its children's requests: its own request, or at the tree root its first response.
    pub combined: Pdu,
    /// The parent's response, if it has one.
    pub from_parent: Option<Pdu>,
    /// The response to each request.
    pub responses: Vec<Pdu>,
}

impl Tester<'_> {
    /// Every child's request for segment 0.
    pub(super) fn requests(
        &self,
        collective: u32,
        params: &CollectiveParams,
        segments: u32,
        payload: impl Fn(usize) -> Vec<u8>,
    ) -> Vec<Pdu> {
        let mut all = Vec::from_iter((0..self.children).map(|peer| request(peer, collective, params, segments)));
        all.iter_mut().for_each(|pdu| (pdu.head.responders, pdu.payload) = (self.members(pdu.peer), payload(pdu.peer)));
        all
    }

    /// A sum of one `u32`, in which each child has a bit of its own.
    pub(super) fn ones(&self, collective: u32) -> Vec<Pdu> {
        self.requests(collective, &all_reduce(DataType::U32, Op::Sum, 1), 1, |peer| {
            (1u32 << (peer % 16)).to_le_bytes().into()
        })
    }

    /// The same in full segments.
    pub(super) fn long_ones(&self, collective: u32, segments: u32) -> Vec<Pdu> {
        let payload = |peer: usize| (1u32 << (peer % 16)).to_le_bytes().repeat(64);
        self.requests(collective, &all_reduce(DataType::U32, Op::Sum, 64 * segments), segments, payload)
    }

    pub(super) fn send_all(&mut self, pdus: &[Pdu]) {
        pdus.iter().for_each(|pdu| self.send(pdu));
    }

    pub(super) fn fan_in(&mut self, requests: &[Pdu]) -> TestResult<Results> {
        self.send_all(requests);
        self.results(requests)
    }

    /// Plays the parent, whose result is not what it was sent, and waits for every child's response.
    pub(super) fn results(&mut self, requests: &[Pdu]) -> TestResult<Results> {
        let upward = self.parent().map(|parent| self.request(&requests[0].with_peer(parent))).transpose()?;
        let from_parent = upward.as_ref().map(|upward| self.result_for(&requests[0], upward));
        from_parent.iter().for_each(|response| self.send(response));
        let responses = requests.iter().map(|request| self.answer(request)).collect::<TestResult<Vec<_>>>()?;
        Ok(Results { combined: upward.unwrap_or_else(|| responses[0].clone()), from_parent, responses })
    }

    /// The parent's response to the node's request, which stands for `request`.
    pub(super) fn result_for(&self, request: &Pdu, upward: &Pdu) -> Pdu {
        let mut result = request
            .with_peer(upward.peer)
            .response(self.size(), upward.payload.iter().map(|byte| byte ^ 0x15).collect());
        (result.head.ch, result.head.overflow, result.head.invalid) =
            (upward.head.ch, upward.head.overflow, upward.head.invalid);
        result
    }

    /// Passes if the node has combined these requests, and nothing else.
    pub(super) fn is_summed(&mut self, requests: &[Pdu]) -> TestResult<Results> {
        let results = self.results(requests)?;
        carries(&results.combined, &sum(requests)).map(|()| results)
    }

    /// Runs a fan-in, and judges every field of all that the node sends. Gives whether `rule` was kept.
    pub(super) fn judge_fan_in(&mut self, rule: Rule, requests: &[Pdu], combined: &[u8]) -> TestResult<bool> {
        let results = self.fan_in(requests)?;
        let mut due = Pdu { payload: combined.into(), ..requests[0].clone() };
        due.head.responders = requests.iter().map(|request| request.head.responders).sum();
        let (mut is_kept, result) = match results.from_parent {
            Some(result) => (self.judge(rule, &results.combined, &due), result),
            None => (true, due.response(due.head.responders, combined.into())),
        };
        for response in &results.responses {
            // What it repeats of the request has been judged already.
            let mut due = Pdu { payload: result.payload.clone(), ..response.clone() };
            (due.head.responders, due.head.ch, due.descriptor) = (result.head.responders, result.head.ch, None);
            let is_first = self.parent().is_none() && response.payload == results.combined.payload;
            is_kept &= self.judge(if is_first { rule } else { Rule::P6 }, response, &due) || !is_first;
        }
        Ok(is_kept)
    }
}
