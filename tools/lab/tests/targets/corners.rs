//! Awkward cases that show only in a whole run: a death, a disagreement, or a route that leaves the tree.

use genz_lab::report::Status;

use crate::{run_toml, scenario};

#[test]
fn nobody_goes_on_polling_a_member_that_died_after_its_last_message_was_sent() {
    for at_ns in (0..6_000).step_by(400) {
        let line = format!("reduce-scatter algorithm=binomial topology=star:5 count=1 timeout=40ms kill=e4@{at_ns}ns");
        assert_eq!(genz_lab::run(&scenario(&line)).unwrap().leftover, [""; 0], "{line}");
    }
}

#[test]
fn two_roots_that_wait_in_silence_learn_that_they_disagree() {
    let line = "gather algorithm=direct topology=tree:2x2 count=1 root=1 dissent=3:root=3 timeout=40ms";
    let errors = genz_lab::run(&scenario(line)).unwrap().errors;
    assert!(!errors.is_empty() && errors.iter().all(|error| error.contains("root")), "{errors:?}");
}

#[test]
fn a_host_collective_can_be_ended_after_others_have_gone_on_to_the_accelerators() {
    let text = "topology = 'star:4'\ntimeout = '40ms'\ncount = 1\nwarmup = 0\n\
        [[workload]]\ncollective = 'gather'\nalgorithm = 'direct'\nroot = 3\niterations = 2\nlate = '3=1ms'\n\
        dissent = '1:type=u32'\n\
        [[workload]]\ncollective = 'barrier'";
    let errors = run_toml(text).errors;
    assert!(!errors.is_empty() && errors.iter().all(|error| error.contains("on the type")), "{errors:?}");
}

#[test]
fn an_encapsulated_request_keeps_to_the_tree_where_switches_do_not_replicate() {
    let text = "topology = 'torus:3x3'\nranks = 7\naccelerators = 's1,s2,s5'\nreplicate = false\ncollective = 'barrier'\n\
        [[group]]\nname = 'all'\nencapsulate = true";
    let report = run_toml(text);
    assert_eq!((report.status, report.polls), (Status::Ok, 0));
}
