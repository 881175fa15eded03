//! The campaign passes on the real code, reaches every kind of trouble, and catches planted bugs.

use genz_check::campaign::{self, Defect, Rule, Subject};

#[test]
fn some_hundred_seeds_break_no_promise_and_reach_every_path() {
    let findings = campaign::run(0..800, &Subject::default(), 2.try_into().unwrap(), |_, _| {});
    if let Some((seed, violation)) = findings.failures.first_key_value() {
        panic!("seed {seed} breaks {violation}\nreplay: genz campaign --seed {seed} --seeds 1");
    }
    let by = |what: &str| ["accelerators", "hosts"].map(|by| format!("{what} by {by}"));
    let both_ways = (genz_lab::Kind::ALL
        .iter()
        .filter(|kind| !kind.is_control())
        .map(|kind| format!("collective {kind}")))
    .chain(genz_lab::Skew::ALL.iter().map(|skew| format!("skew {skew}")))
    .chain(genz_lab::Skew::ALL.iter().map(|skew| format!("recovery of skew {skew}")))
    .chain(["requested", "requested for all", "timeout", "mismatch", "unreachable"].map(|end| format!("end {end}")));
    let paths = (both_ways.flat_map(|what| by(&what)))
        .chain(genz_lab::Algorithm::ALL.iter().map(|algorithm| format!("algorithm {algorithm}")))
        .chain(genz_lab::Transfer::ALL.iter().map(|transfer| format!("transfer {transfer}")))
        .chain(
            [
                "model flow",
                "counted retransmissions",
                "counted trains_received",
                "counted trains_combined",
                "end success after regrouping",
                "end abort too late",
                "recovery from a switch",
                "recovery from an accelerator",
                "recovery from a link",
                "recovery from a silent link",
            ]
            .map(String::from),
        );
    let missed: Vec<_> = paths.filter(|path| !findings.paths.contains_key(path)).collect();
    assert!(missed.is_empty(), "no seed reached {missed:?}");
}

#[test]
fn flows_agree_with_packets() {
    let error =
        |seed| campaign::compare_models(&campaign::flow_scenario(seed)).unwrap_or_else(|why| panic!("{seed}: {why}"));
    let mut errors = Vec::from_iter((0..100).map(error));
    errors.sort_by(f64::total_cmp);
    assert!(errors[50] <= 0.02 && errors[94] <= 0.05, "{errors:?}");
}

#[test]
fn planted_bugs_are_caught_and_shrunk() {
    for (defect, rule) in [(Defect::NoDuplicateCheck, Rule::Right), (Defect::FloatsOnArrival, Rule::TreeOrder)] {
        let caught = |seed| {
            let scenario = campaign::scenario(seed);
            campaign::check(&scenario, &Subject::planted(defect))
                .violation
                .filter(|found| found.rule == rule)
                .map(|found| (scenario, found))
        };
        let (scenario, violation) = (0..400).find_map(caught).unwrap_or_else(|| panic!("{defect:?} was not caught"));
        assert_eq!(campaign::check(&scenario, &Subject::default()).violation, None);
        let (smaller, violation) = campaign::shrink(scenario, &Subject::planted(defect), violation);
        assert_eq!((smaller.workloads.len(), violation.rule), (1, rule));
    }
}

#[test]
fn a_recovery_that_accepts_the_old_epoch_is_caught() {
    let mut racing = (0..20_000)
        .map(campaign::scenario)
        .filter(|scenario| scenario.recover && scenario.detect == genz_lab::Span::ZERO);
    let caught =
        racing.find(|scenario| campaign::check(scenario, &Subject::planted(Defect::OldEpoch)).violation.is_some());
    assert_eq!(campaign::check(&caught.expect("no seed caught it"), &Subject::default()).violation, None);
}

#[test]
fn every_scenario_can_be_saved_and_replayed() {
    for scenario in (0..200).map(campaign::scenario) {
        let text = scenario.to_toml();
        assert_eq!(genz_lab::Scenario::from_toml(&text).map_err(|error| error.to_string()), Ok(scenario), "{text}");
    }
}
