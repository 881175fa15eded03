//! The tests of a live accelerator.
//!
//! Each uses collectives of its own and judges only its own rule, so that one fault does not fail them all. Where
//! something must be ignored it carries poison, which shows in the result.

mod control;
mod fan_in;
mod fan_out;
mod play;
mod skew;

use std::time::Duration;

use super::Feature;
use super::forgery::{spoil_ecrc, spoil_pcrc};
use super::outcome::{TestResult, needs};
use super::tester::Tester;
use crate::conform::Rule;

/// It is given a collective's number. It may use the next `NUMBERS` times `lanes`.
type Test = fn(&mut Tester<'_>, u32) -> TestResult;

const NUMBERS: u32 = 512;

/// All the others rest on these.
const FOUNDATIONS: [(Rule, Test); 2] = [(Rule::S2, fan_in::counts_a_barrier), (Rule::S3, fan_in::sums)];

/// Each with the neighbours and the children that it needs. A feature's first test is the one that finds it.
const TESTS: [(Rule, Option<Feature>, [usize; 2], Test); 42] = {
    use Feature::*;
    use Rule::*;
    [
        (S2, None, [2, 2], fan_in::waits_for_every_child),
        (S3, Some(Operators), [1, 1], fan_in::has_max_and_xor),
        (S3, Some(AllTypes), [2, 2], fan_in::has_every_operator),
        (S3, Some(FanOut), [2, 2], fan_in::passes_over_empty_payloads),
        (S3, Some(Routes), [2, 2], fan_in::routes_a_result),
        (S3, Some(Flags), [1, 1], fan_in::passes_on_flags),
        (P8, None, [1, 1], fan_in::passes_on_ch),
        (P26, Some(Ecn), [1, 1], fan_in::echoes_a_mark),
        (P5, None, [2, 2], fan_in::counts_a_child_once),
        (P6, Some(Floats), [3, 3], fan_in::adds_floats_in_order),
        (P1, None, [1, 1], fan_in::ignores_strangers),
        (P2, None, [1, 1], fan_in::matches_the_whole_identity),
        (P2, None, [2, 2], fan_in::keeps_segments_and_lanes_apart),
        (W3, None, [1, 1], |tester, collective| fan_in::ignores_damage(tester, collective, "pcrc", spoil_pcrc)),
        (W4, None, [1, 1], |tester, collective| fan_in::ignores_damage(tester, collective, "ecrc", spoil_ecrc)),
        (W8, None, [1, 1], fan_in::ignores_reserved_bits),
        (W12, None, [1, 1], fan_in::reads_a_bundle),
        (P7, None, [1, 1], fan_in::outlasts_its_window),
        (P10, None, [2, 2], fan_in::answers_polls),
        (P10, None, [1, 1], fan_in::polls_its_parent),
        (P11, None, [1, 1], fan_in::answers_in_order),
        (P22, None, [1, 1], fan_in::takes_an_encapsulated_request),
        (S4, Some(FanOut), [2, 1], fan_out::repeats_a_fan_out),
        (P5, Some(FanOut), [3, 1], fan_out::counts_a_response_once),
        (P10, Some(FanOut), [2, 1], fan_out::polls_a_silent_neighbour),
        (S5, Some(Addressed), [2, 1], fan_out::relays_addressed_requests),
        (P17, None, [1, 1], control::answers_pings),
        (P13, Some(Abort), [1, 1], control::carries_an_abort),
        (P15, Some(Mismatch), [2, 2], control::reports_a_mismatch),
        (P14, Some(RollCall), [1, 1], control::carries_an_all_abort),
        (P16, Some(RollCall), [1, 1], control::names_the_missing),
        (P13, Some(RollCall), [1, 1], control::repeats_and_adds_up),
        (P13, Some(RollCall), [1, 1], control::refuses_a_late_abort),
        (P15, Some(RollCall), [2, 2], control::compares_every_field),
        (P18, Some(Skew), [2, 2], skew::starts_phases),
        (P19, Some(Skew), [2, 2], skew::sums_a_phase),
        (P20, Some(Skew), [2, 2], skew::holds_back_the_punctual),
        (P17, Some(Pings), [2, 1], control::passes_pings_on),
        (P25, Some(Pings), [2, 1], control::keeps_news_of_a_recovery),
        (P12, None, [2, 1], fan_in::paces_its_polls),
        (P9, Some(Abort), [2, 2], control::refuses_what_has_ended),
        (P17, Some(Pings), [2, 1], control::reports_a_death),
    ]
};

pub fn check(tester: &mut Tester<'_>) {
    // Numbers are skipped, so that each test has its lanes to itself whatever the last one left open.
    let (first, stride) = (tester.plan.first_collective as u32, tester.plan.lanes.wrapping_mul(NUMBERS));
    let mut numbers = (0u32..).map(|nth| first.wrapping_add(nth.wrapping_mul(stride)));
    let mut run = |tester: &mut Tester<'_>, rule, feature, obstacle: TestResult, test: Test| {
        let collective = numbers.next().unwrap_or(first);
        tester.run(rule, feature, |tester| {
            obstacle?;
            if tester.is_spoiled && tester.restart() {
                await_start(tester);
            }
            test(tester, collective)
        })
    };
    let shaky = FOUNDATIONS.into_iter().find(|&(rule, test)| !run(tester, rule, None, Ok(()), test));
    for (rule, feature, [neighbours, children], test) in TESTS {
        let has_place = tester.neighbours.len() >= neighbours && tester.children >= children;
        let obstacle = needs(shaky.is_none(), "it needs a barrier and a sum that work").and(needs(
            has_place,
            &format!("the node needs {neighbours} neighbours, of which {children} are children"),
        ));
        run(tester, rule, feature, obstacle, test);
    }
}

/// An accelerator says nothing until it is spoken to.
fn await_start(tester: &mut Tester<'_>) {
    let mut asked_at = None;
    tester.until(None, |tester| {
        if asked_at.is_none_or(|at| tester.now() >= at + Duration::from_millis(10)) {
            let mut poll = tester.ones(tester.plan.first_collective as u32).swap_remove(0).poll(&[0]);
            poll.head.segment = 1;
            let ping = tester.ping();
            tester.send(&ping);
            tester.send(&poll);
            asked_at = Some(tester.now());
        }
        tester.pause(Duration::from_millis(5));
        tester.heard_at.is_some()
    });
    tester.settle();
    tester.take_all(|_| true);
}
