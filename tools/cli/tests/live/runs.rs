//! `genz run` as a citizen of its host: what it needs, whom it meets, and what it leaves behind.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;

use crate::common::{expect, genz, have, namespaces, report, skip, taps, tcpdump_captures};
use crate::processes::{Running, await_end, descendants, eventually, lives, send};

/// A run of seven nodes that stays busy for a minute, and the processes that it has started: keeper, init and nodes.
fn long_run(flags: &str) -> (Running, Vec<(i32, String)>) {
    let mut command = genz();
    command.args("run all-reduce --topology tree:2x2 --iterations 6000 --compute 10ms".split(' '));
    let run = Running::start(command.args(flags.split_whitespace()).process_group(0).stderr(Stdio::piped()));
    let family = eventually("the nodes to start", || {
        Some(descendants(run.pid())).filter(|family| family.iter().any(|(_, name)| name == "genz:s2"))
    });
    (run, family)
}

fn pid_of(family: &[(i32, String)], name: &str) -> i32 {
    family.iter().find(|(_, found)| found == name).unwrap().0
}

/// Waits until the warm-up is over.
fn await_packets(family: &[(i32, String)]) {
    let switch = format!("/proc/{}/net/dev", pid_of(family, "genz:s0"));
    let frames = |line: &str| line.split_whitespace().nth(2)?.parse::<u64>().ok().filter(|_| line.contains("s0-s1"));
    eventually("packets to flow", || {
        fs::read_to_string(&switch).unwrap().lines().find_map(frames).filter(|&count| count > 12)
    });
}

#[test]
fn nothing_is_left_after_ctrl_c_or_sigkill() {
    if !namespaces() {
        return;
    }
    // The terminal signals the whole process group.
    for (signal, sign) in [(Signal::SIGINT, -1), (Signal::SIGKILL, 1), (Signal::SIGKILL, -1)] {
        let folder = tempfile::tempdir().unwrap();
        let (run, family) = long_run(&format!("--capture {}/run.pcapng", folder.path().display()));
        await_packets(&family);
        assert_eq!(family.len(), 9, "{family:?}");
        // Only their processes hold the namespaces, and only those hold the interfaces.
        assert!(!fs::read_to_string("/proc/self/net/dev").unwrap().contains("s0-s1"));
        send(sign * run.pid(), signal);
        assert!(!run.finish().status.success());
        await_end(&family);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), usize::from(signal == Signal::SIGINT));
    }
}

#[test]
fn nothing_is_left_after_success_or_failure() {
    if !namespaces() {
        return;
    }
    for (flags, status) in [("--iterations 30", 0), ("--kill e1@300ms --timeout 200ms", 1)] {
        let (run, family) = long_run(flags);
        assert_eq!(run.finish().status.code(), Some(status));
        assert!(family.iter().all(|&(pid, _)| !lives(pid)));
    }
}

#[test]
fn a_crash_a_stopped_node_or_a_signal_ends_the_run_with_its_report_and_its_capture() {
    if !namespaces() {
        return;
    }
    for (node, signal, said) in [
        (Some("genz:e2"), Signal::SIGKILL, "e2 crashed: it was killed by SIGKILL"),
        (Some("genz:e2"), Signal::SIGSTOP, "e2 was stopped"),
        (None, Signal::SIGTERM, "interrupted"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let capture = folder.path().join("run.pcapng");
        let (run, family) = long_run(&format!("--timeout 2s --json --capture {}", capture.display()));
        await_packets(&family);
        send(node.map_or(run.pid(), |name| pid_of(&family, name)), signal);
        let output = run.finish();
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(!output.status.success() && report["errors"].to_string().contains(said), "{}", report["errors"]);
        assert_eq!(report["missing"], serde_json::json!(Vec::from_iter(node.map(|_| 2))), "{signal}");
        assert!(expect(genz().arg("explain").arg(capture), 0).0.contains("all-reduce"));
        await_end(&family);
    }
}

#[test]
fn collectives_recover_on_namespaces() {
    if !namespaces() {
        return;
    }
    for (failure, cause) in [("--kill s4", "s4"), ("--kill a1", "a1"), ("--fail-link s0-s4", "s0-s4")] {
        for work in ["all-reduce", "all-gather --algorithm direct", "reduce --skew two-phase --late 1=9ms"] {
            let line = format!("run {work} --topology clos:4x2x2 --count 4000 --iterations 12 --compute 5ms");
            let report = report(&format!("{line} --recover {failure}@20ms"), 0);
            assert_eq!(report["recoveries"][0]["cause"], cause, "{line}");
        }
    }
}

#[test]
fn nodes_may_log_to_a_terminal_that_stops_background_writers() {
    if !namespaces() || !have("script") {
        return;
    }
    let program = genz().get_program().to_owned();
    let line = "stty tostop; timeout --foreground 20 \"$GENZ\" run barrier --topology star:2 --log debug";
    let (said, _) = expect(Command::new("script").args(["-qec", line, "/dev/null"]).env("GENZ", program), 0);
    assert!(said.contains("posted"), "{said}");
}

#[test]
fn two_runs_at_once_do_not_meet() {
    if !namespaces() {
        return;
    }
    // The same names, addresses and groups, with other data.
    let _other = long_run("--seed 2");
    let report = report("run all-reduce --topology tree:2x2 --iterations 10 --compute 10ms", 0);
    assert_eq!((&report["status"], &report["counters"]["rejected"]), (&"ok".into(), &0.into()));
}

#[test]
fn it_needs_no_root_and_no_other_program() {
    if !namespaces() || !have("cp") {
        return;
    }
    // The build folder may be closed to others. `cp` writes the copy so that no child of ours inherits it open.
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(folder.path(), Permissions::from_mode(0o755)).unwrap();
    expect(Command::new("cp").arg(genz().get_program()).arg(folder.path()), 0);
    let mut command = Command::new(folder.path().join("genz"));
    // So many ports would spread one socket's capped buffer too thin, so each gets its own.
    command.args("run all-reduce --topology star:24 --count 10000".split(' ')).env_clear().current_dir("/");
    if nix::unistd::geteuid().is_root() {
        command.uid(65534).gid(65534);
    }
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    if output.status.code() == Some(2) && said.contains("sysctl") {
        return skip(&said);
    }
    assert!(output.status.success(), "{said}");
}

#[test]
fn where_namespaces_are_forbidden_run_says_why_and_demo_simulates() {
    if !namespaces() || !have("unshare") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    // The limit belongs to the new user namespace, so the host's stays as it is.
    let forbidden = |words: &str| {
        let mut command = Command::new("unshare");
        command.args(["-Ur", "sh", "-c", r#"echo 0 > /proc/sys/user/max_net_namespaces && exec "$0" "$@""#]);
        command.arg(genz().get_program()).args(words.split(' ')).current_dir(folder.path());
        command
    };
    let (out, err) = expect(&mut forbidden("run barrier"), 2);
    assert!(out.is_empty() && err.lines().count() == 1, "{out}{err}");
    assert!(err.contains("sysctl -w user.max_net_namespaces=") && err.contains("genz sim"), "{err}");
    let (out, err) = expect(&mut forbidden("demo"), 0);
    assert!(format!("{out}{err}").contains("user.max_net_namespaces") && out.contains("imulator"), "{out}{err}");
}

#[test]
fn tcpdump_sees_a_link_of_a_run_and_decode_reads_its_file() {
    if !namespaces() || !tcpdump_captures() || !have("nsenter") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("trunk.pcap");
    let (_run, family) = long_run("");
    let mut tcpdump = Command::new("nsenter");
    tcpdump.args(["--net", "--target", &pid_of(&family, "genz:s0").to_string()]);
    tcpdump.args("tcpdump -Z root --immediate-mode -i s0-s1 -c 10 -w".split(' ')).arg(&file);
    assert!(Running::start(tcpdump.stderr(Stdio::null())).finish().status.success());
    let (decoded, _) = expect(genz().args(["decode", "--json", "--strict"]).arg(&file), 0);
    assert!(decoded.contains("CollectiveReq") && decoded.contains("all-reduce"), "{decoded}");
}

#[test]
fn long_vectors_move_as_trains_whatever_the_frames_and_the_faults() {
    if !taps() {
        return;
    }
    let links = ["", "--link tap", "--mtu 1500", "--packets-per-frame 3", "--window 50", "--loss 2% --corrupt 1%"];
    let works = ["all-reduce", "broadcast --root 3", "reduce --root 1", "all-reduce --skew two-phase --late 2=30ms"];
    for (link, work) in links.iter().flat_map(|link| works.map(|work| (link, work))) {
        let line = format!("run {work} --topology tree:2x3 --count 40001 {link}");
        let report = report(&line, 0);
        assert!(
            report["workloads"][0]["checked"].as_u64() >= Some(1) && report["workloads"][0]["wrong"] == 0,
            "{line}"
        );
        assert!(link.contains("loss") || report["retransmissions"] == 0, "{line}");
    }
}
