//! `genz schedule`.

mod common;

use common::{expect, genz, report};

fn schedule(flags: &str, status: i32) -> (String, String) {
    expect(genz().arg("schedule").args(flags.split_whitespace()), status)
}

#[test]
fn a_ring_is_drawn_as_chains() {
    let (out, _) = schedule("all-reduce --algorithm ring --topology star:3 --count 3", 0);
    assert!(out.contains("tree 0: 4 bytes in 1 piece\n  reduce   0 < 2 < 1\n  forward  0 > 1 > 2\n"), "{out}");
}

#[test]
fn multitree_shows_its_trees_and_every_table() {
    let (out, _) = schedule("--algorithm multitree --topology mesh:2x2 --count 4", 0);
    assert!(out.contains("2 steps in each"), "{out}");
    assert_eq!((out.matches("\ntree ").count(), out.matches("\ntable of rank ").count()), (4, 4));
    let json = report("schedule --algorithm multitree --topology torus:4x4", 0);
    assert_eq!(json["phases"][0]["multitree"]["steps"], 5);
}

#[test]
fn late_ranks_give_a_set_of_trees_for_each_phase() {
    let line = "--algorithm ring --topology star:5 --count 8 --late 2=1ms";
    let (out, _) = schedule(line, 0);
    assert!(out.contains("phase 1, among 0-1,3-4, adds the data of 0-1,3-4"), "{out}");
    assert!(out.ends_with("  reduce   3 < 2\n  forward  3 > 4 > 0 > 1 > 2\n"), "{out}");
    for (flags, phases) in [("", 2), ("--late-trigger any", 3), ("--skew quorum", 2), ("--skew wait", 1)] {
        let json = report(&format!("schedule {line} --late 0=2ms {flags}"), 0);
        assert_eq!(json["phases"].as_array().unwrap().len(), phases, "{flags}");
    }
    assert_eq!(schedule(&format!("{line} --late all=1ms"), 0).0, out, "lateness adds up, as in a run");
    let (out, _) = schedule("--topology tree:2x2 --late 2-3=1ms", 0);
    assert_eq!(out.matches("\ntree ").count(), 2, "{out}");
}

#[test]
fn a_request_that_cannot_be_met_says_what_to_change() {
    for (flags, hint) in [
        ("all-to-all --algorithm ring", "these do: accelerator, direct"),
        ("ping", "unknown collective"),
        ("broadcast --algorithm ring --count 4e9 --tiles 4e9", "tiles"),
        ("--goal", "--algorithm"),
        ("--goal --algorithm ring --late 1=1ms", "--phase"),
        ("--algorithm ring --phase 2", "1 to 1"),
        ("broadcast --topology star:4 --root 4", "0 to 3"),
        ("--topology star:4 --late 4=1ms", "0 to 3"),
        ("reduce --algorithm ring --topology star:1025 --count 4096 --skew two-phase", "over the limit"),
        ("--algorithm multitree --topology torus:64x64", "another algorithm"),
    ] {
        let (_, err) = schedule(flags, 2);
        assert!(err.contains(hint), "{flags}: {err}");
    }
}
