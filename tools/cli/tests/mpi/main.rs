//! `genz mpirun` under Open MPI and MPICH, with C, mpi4py and HPC Challenge.

#[path = "../common/mod.rs"]
mod common;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::{expect, genz, have, namespaces, skip};

/// What Open MPI needs to run four ranks as any user on any machine.
const OPEN_MPI: [&str; 7] = ["--allow-run-as-root", "--oversubscribe", "--mca", "mpi_yield_when_idle", "1", "-np", "4"];

fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/mpi").join(name)
}

/// `genz mpirun` on `tree:2x2`, up to its `--`.
fn mpirun(launcher: &str, flags: &[&str]) -> Command {
    let mut command = genz();
    command.args(["mpirun", "--topology", "tree:2x2", "--timeout", "60s", "--mpirun", launcher]).args(flags).arg("--");
    command.env("XDG_CACHE_HOME", Path::new(env!("CARGO_TARGET_TMPDIR")).join("a cache"));
    command
}

fn compare(mpi: &str, flags: &[&str], arguments: &[&str]) {
    let (mpicc, launcher) = (format!("mpicc.{mpi}"), format!("mpirun.{mpi}"));
    if !(have(&mpicc) && have(&launcher) && namespaces()) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("compare");
    expect(Command::new(mpicc).arg(source("compare.c")).args(["-pthread", "-o"]).arg(&program), 0);
    let (out, err) = expect(mpirun(&launcher, flags).args(arguments).arg(&program), 0);
    assert_eq!(out, "all agree\n");
    let lines: Vec<_> = err.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for wanted in [
        "MPI_Alltoall 24 offloaded",
        "MPI_Allreduce 4 not offloaded: a user-defined operator",
        "MPI_Allreduce 4 not offloaded: the fabric lacks this operator for this type",
        "MPI_Barrier 4 not offloaded: an inter-communicator",
        "MPI_Scan 4 not offloaded: not a collective that the fabric takes",
    ] {
        assert!(lines.iter().any(|line| line == wanted), "no {wanted:?} in:\n{err}");
    }
    assert!(err.contains("offloaded and 16 not"), "{err}");
}

/// Runs a program with and without the fabric, in folders of their own, and checks what `verdict` makes of each.
fn agrees(program: &[&str], prepare: impl Fn(&Path), verdict: impl Fn(&Path, String) -> String) -> String {
    let [off, on] =
        [Command::new("mpirun.openmpi"), mpirun("mpirun.openmpi", &["--capture", "mpi.pcapng"])].map(|mut command| {
            let folder = tempfile::tempdir().unwrap();
            prepare(folder.path());
            let (out, err) = expect(command.args(OPEN_MPI).args(program).current_dir(folder.path()), 0);
            (verdict(folder.path(), out), err, folder)
        });
    assert!(on.0 == off.0 && !on.0.is_empty(), "on the fabric:\n{}\noff it:\n{}", on.0, off.0);
    let (packets, _) = expect(genz().args(["decode", "--kind", "all-reduce"]).arg(on.2.path().join("mpi.pcapng")), 0);
    assert!(packets.contains("all-reduce"), "no all-reduce was captured");
    on.1
}

#[test]
fn open_mpi_gets_the_same_results_on_the_fabric() {
    compare("openmpi", &[], &OPEN_MPI);
}

#[test]
fn mpich_gets_the_same_results_on_the_fabric() {
    compare("mpich", &["--algorithm", "ring"], &["-n", "4"]);
}

#[test]
fn mpi4py_agrees_and_the_late_rank_is_named() {
    let has_mpi4py =
        |python: &&str| Command::new(python).args(["-c", "import mpi4py"]).output().is_ok_and(|o| o.status.success());
    let Some(python) = ["python3", "/usr/bin/python3"].into_iter().find(has_mpi4py) else {
        return skip("mpi4py is not installed");
    };
    if have("mpirun.openmpi") && namespaces() {
        let err = agrees(&[python, source("collectives.py").to_str().unwrap()], |_| {}, |_, out| out);
        assert!(err.contains("rank 2 was most often last"), "{err}");
    }
}

#[test]
fn hpc_challenge_gives_the_same_verdicts() {
    let Ok(example) = fs::read_to_string("/usr/share/doc/hpcc/examples/_hpccinf.txt") else {
        return skip("Debian's hpcc is not installed");
    };
    let prepare =
        |folder: &Path| fs::write(folder.join("hpccinf.txt"), example.replace("1000         Ns", "100 Ns")).unwrap();
    let verdicts = |folder: &Path, _| {
        let report = fs::read_to_string(folder.join("hpccoutf.txt")).unwrap();
        assert!(report.contains("\nSuccess=1"), "{report}");
        let is_verdict = |line: &&str| {
            ["tests completed", "with error", "(passed)", "(failed)"].iter().any(|mark| line.contains(mark))
        };
        report.lines().filter(is_verdict).collect::<Vec<_>>().join("\n")
    };
    if have("hpcc") && have("mpirun.openmpi") && namespaces() {
        agrees(&["hpcc"], prepare, verdicts);
    }
}

#[test]
fn a_failing_program_gives_status_1() {
    if have("mpirun.mpich") && namespaces() {
        let (_, err) = expect(mpirun("mpirun.mpich", &[]).args(["-n", "1", "false"]), 1);
        assert!(err.contains("mpirun failed") && err.contains("no collective calls"), "{err}");
    }
}

#[test]
fn a_missing_mpi_or_a_small_fabric_says_what_to_do() {
    let (_, err) = expect(mpirun("mpirun", &[]).args(["-np", "2", "true"]).env("PATH", ""), 2);
    assert!(err.contains("cannot find mpirun") && err.contains("libopenmpi-dev"), "{err}");
    let (_, err) = expect(mpirun("mpirun", &[]).args(["-np", "5", "true"]), 2);
    assert!(err.contains("5 ranks") && err.contains("--topology"), "{err}");
}
