//! An accelerator's skewed collectives. In each, all the members behind its last child are late.

use genz_collective::{COLLECTED, CollectiveParams};
use genz_wire::collective::{DataType, Flow, Kind, Op, Skew};

use super::control::at_children;
use super::play::all_reduce;
use crate::conform::Rule;
use crate::conform::live::outcome::{TestResult, equal, needs};
use crate::conform::live::pdu::{Pdu, bitmap};
use crate::conform::live::tester::Tester;

/// One two-phase sum.
struct Phased {
    collective: u32,
    params: CollectiveParams,
    late: usize,
}

impl Phased {
    fn new(tester: &Tester<'_>, collective: u32) -> TestResult<Self> {
        needs(tester.plan.skewed, "the plan has no slots for skew; give `genz plan` --skew two-phase")?;
        let late = tester.children - 1;
        let (skew, quorum) = (Skew::TwoPhase, tester.size() - tester.members(late));
        Ok(Self {
            collective,
            params: CollectiveParams { skew, quorum, ..all_reduce(DataType::U32, Op::Sum, 1) },
            late,
        })
    }

    /// These children's members say `kind`. A node that is not the tree root must pass every rank on.
    fn report(&self, tester: &mut Tester<'_>, kind: Kind, phase: u16, children: std::ops::Range<usize>) -> TestResult {
        for child in children {
            let mut message = match kind {
                Kind::Probe => Pdu::describing(kind, self.collective, &self.params).with_peer(child),
                _ => Pdu::new(child, kind, Flow::Notice, self.collective),
            };
            (message.head.phase, message.payload) = (phase, bitmap(tester.neighbours[child].ranks.iter().copied()));
            tester.send(&message);
            if let Some(parent) = tester.parent() {
                let has_ranks = |pdu: &Pdu| message.bits().iter().all(|rank| pdu.bits().contains(rank));
                tester.sign(format_args!("the {message} for the parent"), |pdu| {
                    pdu.is_copy(&message.with_peer(parent)) && has_ranks(pdu)
                })?;
            }
            equal(&tester.answer(&message)?, &message.response(1, message.payload.clone()))?;
        }
        Ok(())
    }

    /// Waits for a phase to be announced to every child, and first announces it if the node is not the tree root.
    fn activation(&self, tester: &mut Tester<'_>, phase: u16) -> TestResult {
        let members = (0..tester.size()).filter(|rank| phase > 0 || !tester.neighbours[self.late].ranks.contains(rank));
        let mut due =
            Pdu { payload: bitmap(members), ..Pdu::describing(Kind::Activate, self.collective, &self.params) };
        due.head.phase = phase;
        tester.parent().into_iter().for_each(|parent| tester.send(&due.with_peer(parent)));
        let first = tester.sign(format_args!("the {due}"), |pdu| pdu.is_copy(&due))?;
        tester.inbox.push_front(first);
        at_children(tester, Kind::Activate, self.collective)?.iter().try_for_each(|copy| equal(copy, &due))
    }

    fn forbid_activation(&self, tester: &mut Tester<'_>, why: &str) -> TestResult {
        tester.forbid(why, |pdu| {
            pdu.is_request() && (pdu.head.kind, pdu.head.collective) == (Kind::Activate, self.collective)
        })
    }

    /// Both phases, to the end of the second. `sums` says that data moves too.
    fn run(&self, tester: &mut Tester<'_>, sums: bool) -> TestResult {
        let (punctual, late) = (0..self.late, self.late..self.late + 1);
        let mut requests =
            tester.requests(self.collective, &self.params, 1, |child| (1u32 << (child % 16)).to_le_bytes().into());
        self.report(tester, Kind::Probe, 0, 1..self.late)?;
        self.forbid_activation(tester, "the quorum has not been reached")?;
        self.report(tester, Kind::Probe, 0, 0..1)?;
        self.activation(tester, 0)?;
        if sums {
            let mut first = requests[punctual.clone()].to_vec();
            first.iter_mut().flat_map(|request| &mut request.descriptor).for_each(|descriptor| descriptor.last = false);
            tester.send_all(&first);
            tester.is_summed(&first)?;
        }
        self.report(tester, Kind::Probe, 0, late)?;
        tester.take_all(|pdu| pdu.head.kind == Kind::Activate && pdu.head.phase == 0);
        self.forbid_activation(tester, "the first phase's members are not done")?;
        self.report(tester, Kind::Done, 0, punctual)?;
        self.activation(tester, 1)?;
        if sums {
            // The first child holds the result, and the other punctual ones bring nothing.
            requests[1..self.late]
                .iter_mut()
                .for_each(|request| (request.head.responders, request.payload) = (0, Vec::new()));
            requests.iter_mut().for_each(|request| request.head.phase = 1);
            tester.send_all(&requests);
            tester.is_summed(&requests)?;
        }
        Ok(())
    }

    fn collect(&self, tester: &mut Tester<'_>) -> TestResult {
        self.report(tester, Kind::Done, COLLECTED, 0..tester.children)
    }
}

pub fn starts_phases(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    let phased = Phased::new(tester, collective)?;
    phased.run(tester, false)?;
    phased.collect(tester)
}

pub fn sums_a_phase(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    tester.rests_on(Rule::P18)?;
    let phased = Phased::new(tester, collective)?;
    phased.run(tester, true)?;
    phased.collect(tester)
}

pub fn holds_back_the_punctual(tester: &mut Tester<'_>, collective: u32) -> TestResult {
    tester.rests_on(Rule::P18)?;
    needs(tester.parent().is_none(), "only the tree root holds members back")?;
    let (behind, ahead) =
        (Phased::new(tester, collective)?, Phased::new(tester, collective.wrapping_add(tester.plan.lanes))?);
    behind.run(tester, false)?;
    ahead.report(tester, Kind::Probe, 0, 0..ahead.late)?;
    ahead.forbid_activation(tester, "a member has yet to collect the collective `lanes` before")?;
    behind.collect(tester)?;
    ahead.activation(tester, 0)?;
    ahead.collect(tester)
}
