//! How a campaign, and other commands that judge, tell of a failure.

use tempfile::TempDir;

use crate::common::{expect, genz};
use crate::run;

#[test]
fn a_reader_that_leaves_early_hides_no_failure() {
    for line in [
        "campaign --seeds 60 --plant no-duplicate-check",
        "bench barrier --kill e1@0ms --late 1=1ms --timeout 5ms --json",
        "sim barrier --late 5=1s --abort 2@1ms",
    ] {
        let (_, closed) = std::io::pipe().unwrap();
        expect(genz().args(line.split(' ')).stdout(closed), 1);
    }
}

#[test]
fn a_campaign_prints_a_command_that_replays_its_failure() {
    let folder = TempDir::new().unwrap();
    let (text, _) = run(&folder, "campaign --seeds 60 --plant no-duplicate-check", 1);
    let replay = text.lines().find_map(|line| line.strip_prefix("  replay: genz ")).unwrap();
    assert!(run(&folder, replay, 1).0.contains("Seeds that failed: 1."));
    assert!(run(&folder, &format!("{replay} --json"), 1).0.starts_with(r#"{"version":1,"seeds":1,"#));
    let (scenario, _) = run(&folder, &format!("{replay} --scenario"), 0);
    assert!(scenario.starts_with("# Breaks ") && scenario.contains("[[workload]]"), "{scenario}");
}
