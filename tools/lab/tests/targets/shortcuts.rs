//! What the simulator does to be quick changes no time.

use crate::{FAULTS, TIMING_ONLY, run};

const CASES: [&str; 5] = [
    "all-reduce topology=clos:4x4x2 count=8K",
    "all-reduce topology=torus:3x3 count=8K algorithm=ring overhead=300ns",
    "all-reduce topology=tree:3x3 count=4K skew=two-phase late=2=30us",
    "broadcast topology=fat-tree:4 count=4K late=0=20us switch-latency=100ns",
    "all-to-all topology=rail:2x4 count=1K",
];

/// When each rank ended, and what each link carried.
fn outcome(line: &str) -> (Vec<Option<u64>>, Vec<u64>) {
    let report = run(line);
    (report.ranks.iter().map(|rank| rank.done_ns).collect(), report.links.iter().map(|link| link.bytes).collect())
}

#[test]
fn leaving_out_payloads() {
    for line in CASES.into_iter().flat_map(|case| [case.to_owned(), format!("{case} {FAULTS}")]) {
        assert_eq!(outcome(&format!("{line} {TIMING_ONLY}")), outcome(&line), "{line}");
    }
}

/// A capture makes the simulator keep one order of time for the whole fabric.
#[test]
fn running_one_place_ahead() {
    let folder = tempfile::tempdir().unwrap();
    for line in CASES {
        let capture = folder.path().join("run.pcapng");
        assert_eq!(outcome(&format!("{line} capture={}", capture.display())), outcome(line), "{line}");
    }
}
