//! `genz mpirun` under Open MPI and MPICH, with C, Fortran, mpi4py and HPC Challenge.

#[path = "../common/mod.rs"]
mod common;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::{expect, genz, have, namespaces, skip, write_script};
use tempfile::TempDir;

/// What Open MPI needs to run many ranks as any user on any machine.
const OPEN_MPI: [&str; 5] = ["--allow-run-as-root", "--oversubscribe", "--mca", "mpi_yield_when_idle", "1"];

fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/mpi").join(name)
}

/// `genz mpirun` on `tree:2x2`, up to its `--`.
fn mpirun(launcher: &str, flags: &[&str]) -> Command {
    let mut command = genz();
    command.args(["mpirun", "--topology", "tree:2x2", "--mpirun", launcher]).args(flags);
    command.args(if flags.contains(&"--timeout") { &["--"][..] } else { &["--timeout", "60s", "--"] });
    command.env("XDG_CACHE_HOME", Path::new(env!("CARGO_TARGET_TMPDIR")).join("a cache"));
    command
}

/// A test program, built for one MPI in the folder that it also runs in.
struct Program {
    mpi: &'static str,
    folder: TempDir,
}

impl Program {
    /// Builds `./program` from these sources and flags, or skips the test.
    fn build(mpi: &'static str, sources: &[&str]) -> Option<Self> {
        let has_fortran = sources.iter().any(|name| name.ends_with(".f90"));
        let compiler = format!("{}.{mpi}", if has_fortran { "mpif90" } else { "mpicc" });
        if !(have(&compiler) && (!has_fortran || have("gfortran")) && have(&format!("mpirun.{mpi}")) && namespaces()) {
            return None;
        }
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new(compiler);
        let word = |name: &&str| if name.starts_with('-') { PathBuf::from(name) } else { source(name) };
        command.args(sources.iter().map(word)).args(["-pthread", "-o", "program"]);
        expect(command.current_dir(folder.path()), 0);
        Some(Self { mpi, folder })
    }

    fn for_each_mpi(sources: &[&str]) -> impl Iterator<Item = Self> {
        ["openmpi", "mpich"].into_iter().filter_map(|mpi| Self::build(mpi, sources))
    }

    fn launcher(&self) -> String {
        format!("mpirun.{}", self.mpi)
    }

    /// Gives standard error, with single spaces between its words.
    #[track_caller]
    fn launch(&self, mut launcher: Command, job: &str, status: i32) -> String {
        launcher.args(if self.mpi == "openmpi" { &OPEN_MPI[..] } else { &[] }).args(job.split(' '));
        let (_, err) = expect(launcher.current_dir(self.folder.path()), status);
        err.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n").collect()
    }

    /// Runs it off the fabric and on it, and compares the ranks' files. Gives the summary.
    #[track_caller]
    fn writes_the_same(&self, flags: &[&str], job: &str) -> String {
        let [(off, _), (on, err)] = [Command::new(self.launcher()), mpirun(&self.launcher(), flags)].map(|launcher| {
            let err = self.launch(launcher, job, 0);
            let results = |rank| fs::read_to_string(self.folder.path().join(format!("rank-{rank}"))).unwrap();
            ((0..4).map(results).collect::<String>(), err)
        });
        assert!(!on.is_empty() && on.lines().count() == off.lines().count());
        on.lines().zip(off.lines()).for_each(|(on, off)| assert_eq!(on, off, "{} {job}", self.mpi));
        err
    }

    #[track_caller]
    fn says(&self, flags: &[&str], job: &str, status: i32, wanted: &str) {
        let err = self.launch(mpirun(&self.launcher(), flags), job, status);
        assert!(err.contains(wanted) && !err.contains("wrong result"), "{}: no {wanted:?} in:\n{err}", self.mpi);
    }
}

fn compare(mpi: &'static str, flags: &[&str]) {
    let Some(program) = Program::build(mpi, &["compare.c"]) else { return };
    let err = program.writes_the_same(flags, "-n 4 ./program");
    for wanted in [
        "MPI_Alltoall 24 offloaded",
        "MPI_Allreduce 4 not offloaded: a user-defined operator",
        "MPI_Allreduce 4 not offloaded: the fabric lacks this operator for this type",
        "MPI_Barrier 4 not offloaded: an inter-communicator",
        "MPI_Scan 4 not offloaded: not a collective that the fabric takes",
    ] {
        assert!(err.lines().any(|line| line == wanted), "no {wanted:?} in:\n{err}");
    }
    assert!(err.contains("offloaded and 16 not"), "{err}");
}

/// Runs a program with and without the fabric, in folders of their own, and checks what `verdict` makes of each.
fn agrees(program: &[&str], prepare: impl Fn(&Path), verdict: impl Fn(&Path, String) -> String) -> String {
    let [off, on] =
        [Command::new("mpirun.openmpi"), mpirun("mpirun.openmpi", &["--capture", "mpi.pcapng"])].map(|mut command| {
            let folder = tempfile::tempdir().unwrap();
            prepare(folder.path());
            let (out, err) =
                expect(command.args(OPEN_MPI).args(["-np", "4"]).args(program).current_dir(folder.path()), 0);
            (verdict(folder.path(), out), err, folder)
        });
    assert!(on.0 == off.0 && !on.0.is_empty(), "on the fabric:\n{}\noff it:\n{}", on.0, off.0);
    let (packets, _) = expect(genz().args(["decode", "--kind", "all-reduce"]).arg(on.2.path().join("mpi.pcapng")), 0);
    assert!(packets.contains("all-reduce"), "no all-reduce was captured");
    on.1
}

#[test]
fn open_mpi_gets_the_same_results_on_the_fabric() {
    compare("openmpi", &[]);
}

#[test]
fn mpich_gets_the_same_results_on_the_fabric() {
    compare("mpich", &["--algorithm", "ring"]);
}

#[test]
fn a_spawned_job_keeps_off_its_parents_endpoints() {
    // Debian's MPICH is built on UCX, and cannot spawn.
    let Some(program) = Program::build("openmpi", &["jobs.c"]) else { return };
    program.says(&[], "-n 2 ./program steps 1 spawn", 0, "120 not offloaded: a communicator that comes of spawning");
}

#[test]
fn communicators_that_come_of_connecting_stay_with_the_real_mpi() {
    let Some(program) = Program::build("openmpi", &["paths.c"]) else { return };
    program.says(&[], "-n 4 ./program connect", 0, "MPI_Allreduce 8 not offloaded: a communicator that comes of");
}

#[test]
fn jobs_that_a_script_starts_have_groups_of_their_own() {
    for program in Program::for_each_mpi(&["jobs.c"]) {
        let (script, job) = (program.folder.path().join("script"), format!("{} \"$@\"", program.launcher()));
        // Two of Open MPI's launchers can fail if they make the same session folder at once.
        let pair = |steps| format!("TMPDIR=$PWD {job} {steps} 1 &\n{job} {steps} 5000\nwait $!\n");
        write_script(&script, &format!("#!/bin/sh -e\n{}{}", pair("first"), pair("second")));
        let launcher = mpirun(script.to_str().unwrap(), &["--mpicc", &format!("mpicc.{}", program.mpi)]);
        let err = program.launch(launcher, "-n 2 ./program", 0);
        assert!(err.contains("480 calls offloaded and 0 not"), "{err}");
    }
}

#[test]
fn ranks_may_reach_one_call_through_different_bindings() {
    for program in Program::for_each_mpi(&["bindings.c", "bindings.f90"]) {
        program.says(&[], "-n 1 ./program fortran : -n 3 ./program", 0, "32 calls offloaded and 0 not");
    }
}

#[test]
fn one_rank_without_the_shim_keeps_its_job_on_the_real_mpi() {
    for program in Program::for_each_mpi(&["paths.c"]) {
        let job = "-n 3 ./program late : -n 1 env -u LD_PRELOAD ./program late";
        program.says(&[], job, 0, "MPI_Bcast 9 not offloaded: a rank started MPI without the shim");
    }
}

#[test]
fn twin_communicators_are_told_apart_when_threads_race() {
    for program in Program::for_each_mpi(&["communicators.c"]) {
        program.says(&[], "-n 4 ./program", 0, "104 calls offloaded and 0 not");
    }
}

#[test]
fn a_seeded_mix_of_calls_gives_the_same_on_the_fabric() {
    for (program, seed) in Program::for_each_mpi(&["seeded.c", "bindings.f90"]).zip(1..) {
        let flags = [&["--loss", "0.1%"], &["--algorithm", "best"]][seed - 1];
        let err = program.writes_the_same(flags, &format!("-n 4 ./program {seed}"));
        assert!(err.contains("1600 calls offloaded and 0 not"), "{err}");
    }
}

#[test]
fn unusual_calls_behave_as_without_the_fabric() {
    for program in Program::for_each_mpi(&["unusual.c"]) {
        for (how, said) in [
            ("short-gather", "MPI_Gather 3 not offloaded: another rank declined it"),
            ("rejected", "4 calls offloaded and 8 not"),
            ("device", "MPI_Allreduce 5 not offloaded: a buffer that the processor cannot read"),
            ("callbacks", "1204 calls offloaded and 0 not"),
            ("overlap", "6008 calls offloaded and 0 not"),
        ] {
            program.says(&[], &format!("-n 4 ./program {how}"), 0, said);
        }
    }
}

#[test]
fn a_communicator_needs_no_descriptor_of_its_own() {
    for program in Program::for_each_mpi(&["paths.c"]) {
        program.says(&[], "-n 4 ./program no-descriptors", 0, "16 calls offloaded and 0 not");
    }
}

#[test]
fn ranks_that_take_different_paths_retreat_together_or_end_with_an_error() {
    for program in Program::for_each_mpi(&["paths.c"]) {
        program.says(&[], "-n 4 ./program own-operator", 0, "MPI_Reduce 3 not offloaded: another rank declined it");
        for how in ["own-operator-started", "skips"] {
            program.says(&[], &format!("-n 4 ./program {how}"), 1, "ranks took different paths in collective 1 ");
        }
    }
}

#[test]
fn the_shim_survives_the_launchers_flags_and_the_shells_limits() {
    let Some(program) = Program::build("openmpi", &["unusual.c", "-fsanitize=address"]) else { return };
    let mut launcher = Command::new("sh");
    launcher.args(["-c", "ulimit -f 1000000 && exec \"$@\"", "sh"]).arg(genz().get_program()).args([
        "mpirun",
        "--mpirun",
        "mpirun.openmpi",
        "--",
    ]);
    launcher.env("ASAN_OPTIONS", "detect_leaks=0").env("XDG_CACHE_HOME", program.folder.path());
    let err = program.launch(launcher, "--host localhost:3 -x LD_PRELOAD=libm.so.6 ./program nothing -n 1000000", 0);
    assert!(err.contains("3 calls offloaded and 0 not"), "{err}");
}

#[test]
fn a_late_rank_is_not_taken_for_one_on_another_path() {
    for program in Program::for_each_mpi(&["paths.c"]) {
        for algorithm in ["ring", "best"] {
            program.says(&["--algorithm", algorithm], "-n 4 ./program late", 0, "16 calls offloaded and 12 not");
        }
    }
}

#[test]
fn the_collectives_inside_mpi_io_are_offloaded() {
    let Some(program) = Program::build("mpich", &["paths.c"]) else { return };
    let err = program.launch(mpirun("mpirun.mpich", &[]), "-n 4 ./program file", 0);
    assert!(err.lines().any(|line| line.starts_with("MPI_Allreduce") && line.ends_with(" offloaded")), "{err}");
}

#[test]
fn a_rank_absent_from_the_first_collective_is_named() {
    for program in Program::for_each_mpi(&["paths.c"]) {
        program.says(&["--timeout", "2s"], "-n 4 ./program absent", 1, "timed out waiting for rank 3");
    }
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
fn a_program_goes_on_when_its_accelerators_die() {
    let Some(program) = Program::build("mpich", &["paths.c"]) else { return };
    let flags = ["--recover", "--kill", "a0@1s", "--kill", "a1@1200ms", "--kill", "a2@1400ms"];
    program.says(&flags, "-n 4 ./program steady", 0, "offloaded and 0 not");
}

#[test]
fn the_folder_of_a_killed_job_goes_with_the_next() {
    if !have("mpirun.mpich") || !namespaces() {
        return;
    }
    let temporary = tempfile::tempdir_in("/tmp").unwrap();
    let folders = || {
        fs::read_dir(&temporary)
            .unwrap()
            .flatten()
            .filter(|entry| entry.file_name().to_string_lossy().starts_with("genz-"))
            .count()
    };
    let launcher = temporary.path().join("launcher");
    write_script(&launcher, "#!/bin/sh\nkill -KILL $PPID\n");
    let mut killed = mpirun(launcher.to_str().unwrap(), &["--mpicc", "mpicc.mpich"]);
    assert!(!killed.args(["-n", "1", "true"]).env("TMPDIR", temporary.path()).status().unwrap().success());
    assert_eq!(folders(), 1);
    expect(mpirun("mpirun.mpich", &[]).args(["-n", "1", "true"]).env("TMPDIR", temporary.path()), 0);
    assert_eq!(folders(), 0);
}

#[test]
fn a_launcher_that_is_deaf_to_sigterm_is_killed() {
    if have("mpirun.mpich") && namespaces() {
        let folder = tempfile::tempdir().unwrap();
        let launcher = folder.path().join("launcher");
        write_script(&launcher, "#!/bin/sh\ntrap '' TERM\nkill -TERM $PPID\nexec sleep 120\n");
        let (_, err) =
            expect(mpirun(launcher.to_str().unwrap(), &["--mpicc", "mpicc.mpich"]).args(["-n", "1", "true"]), 1);
        assert!(err.contains("mpirun failed (signal: 9"), "{err}");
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

#[test]
fn a_recording_replays_with_every_message_and_names_what_it_lacks() {
    for program in Program::for_each_mpi(&["recorded.c"]) {
        let err = program.launch(mpirun(&program.launcher(), &["--record", "trace"]), "-n 4 ./program", 0);
        let lacking = Vec::from_iter(err.lines().filter_map(|line| line.strip_suffix(" 4 not recorded")));
        assert_eq!(lacking, ["MPI_Cart_create", "MPI_Comm_split", "MPI_Neighbor_allgather", "MPI_Scan"], "{err}");
        assert!(!err.contains("one end"), "{err}");

        let report = common::report(&format!("sim {}", program.folder.path().join("trace").display()), 0);
        let kinds = report["workloads"][0]["trace"]["kinds"].as_array().unwrap().iter();
        let kinds =
            Vec::from_iter(kinds.map(|kind| format!("{} {}", kind["kind"].as_str().unwrap(), kind["operations"])));
        assert_eq!(kinds, ["all 8", "2 ranks 2", "messages 40"], "{}", program.mpi);
        let computed = |rank: usize| report["ranks"][rank]["compute_ns"].as_u64().unwrap();
        assert!(computed(1) < computed(2) && report["workloads"][0]["trace"]["waited_for"][0]["rank"] == 2, "{report}");
        assert!(report["notes"].to_string().contains("own operator ran on hosts"), "{}", report["notes"]);
    }
}
