//! A fabric split between two machines, which here are two network namespaces joined at MTU 1500.

use std::fs;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::common::{expect, genz, have, namespaces, root, write_script};
use crate::processes::{Running, eventually};

const SPLIT: &str = "version = 1\nshape = 'tree:2x2'\nhosts = { alpha = ['s0', 's1'], beta = ['s2'] }";

/// Each machine has `eth0`, with the address 192.0.2.1 or 192.0.2.2.
struct Hosts {
    holders: [Running; 2],
    folder: TempDir,
}

impl Hosts {
    fn new() -> Option<Self> {
        if !(namespaces() && have("unshare") && have("nsenter") && have("ip")) {
            return None;
        }
        // `cat` holds a namespace open for as long as the test holds its input.
        let hold = |command: &mut Command| {
            let holder = Running::start(command.arg("cat"));
            let name = format!("/proc/{}/comm", holder.pid());
            eventually("a host to start", || fs::read_to_string(&name).ok().filter(|name| name == "cat\n"));
            holder
        };
        let alpha = hold(Command::new("unshare").arg("-Urn"));
        let beta = hold(inside(&alpha).args(["unshare", "-n"]));
        let ip = |host, words: String| expect(inside(host).arg("ip").args(words.split(' ')), 0);
        ip(&alpha, format!("link add eth0 mtu 1500 type veth peer name eth0 mtu 1500 netns {}", beta.pid()));
        for (host, number) in [(&alpha, 1), (&beta, 2)] {
            ip(host, format!("address add 192.0.2.{number}/24 dev eth0"));
            ip(host, "link set eth0 up".into());
        }
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("split.toml"), SPLIT).unwrap();
        Some(Self { holders: [alpha, beta], folder })
    }

    /// `genz node` on a host, as the process of that rank in a job.
    fn node(&self, host: usize, words: &str) -> Command {
        let mut command = inside(&self.holders[host]);
        command.arg(genz().get_program()).arg("node").args(words.split(' ')).current_dir(self.folder.path());
        command.env("SLURM_PROCID", host.to_string()).stderr(Stdio::piped());
        command
    }

    /// Runs `genz mpirun` on the first host, with two ranks on each. Gives standard error.
    fn mpirun(&self, mpi: &str, flags: &str, program: &str, status: i32) -> String {
        // In place of ssh. A host has a name and a temporary folder of its own.
        let (agent, beta) = (self.folder.path().join("ssh"), self.holders[1].pid());
        let remote =
            format!("env -i PATH=$PATH HOME=$PWD TMPDIR=$PWD nsenter --net --target {beta} unshare --uts sh -c");
        let script = format!(
            "#!/bin/sh\nwhile [ $1 != 192.0.2.2 ]; do shift; done\nshift\nexec {remote} \"hostname beta; $*\"\n"
        );
        write_script(&agent, &script);
        self.holders.iter().for_each(|host| _ = expect(inside(host).args(["ip", "link", "set", "lo", "up"]), 0));
        let own = match mpi {
            "openmpi" => {
                "--allow-run-as-root --bind-to none --mca mpi_yield_when_idle 1 --mca btl tcp,self --mca plm_rsh_agent"
            }
            _ => "-iface eth0 -genv UCX_TLS tcp,self -launcher ssh -launcher-exec",
        };
        let mut command = inside(&self.holders[0]);
        let line = format!("mpirun --mpirun mpirun.{mpi} --listen 192.0.2.1 --timeout 60s {flags} -- {own}");
        command.arg(genz().get_program()).args(line.split(' ')).arg(agent).args(["-host", "192.0.2.1:2,192.0.2.2:2"]);
        command.args(program.split(' ')).current_dir(self.folder.path()).env("XDG_CACHE_HOME", self.folder.path());
        // In a user namespace Open MPI takes anyone for root, and would want the real root's temporary folder.
        expect(command.env("TMPDIR", self.folder.path()), status).1
    }

    /// Runs a command on each machine at once, and gives their reports.
    fn run(&self, words: [&str; 2]) -> [Value; 2] {
        let started =
            [0, 1].map(|host| Running::start(self.node(host, words[host]).args(["--json", "--timeout", "20s"])));
        started.map(Running::finish).map(|output| {
            let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
            assert!(output.status.success(), "{out}{err}");
            serde_json::from_str(&out).unwrap()
        })
    }
}

fn inside(host: &Running) -> Command {
    let mut command = Command::new("nsenter");
    command.args(["--user", "--net", "--preserve-credentials", "--target", &host.pid().to_string()]);
    command
}

/// The ranks of a report, each with its responder count, after checking that every result was checked.
fn ranks(report: &Value) -> Vec<(u64, u64)> {
    let rows = report["ranks"].as_array().unwrap();
    assert_eq!((&report["status"], &report["workloads"][0]["checked"]), (&"ok".into(), &rows.len().into()));
    rows.iter().map(|row| (row["rank"].as_u64().unwrap(), row["responders"].as_u64().unwrap())).collect()
}

#[test]
fn an_all_reduce_spans_two_hosts_on_ethernet_and_on_vxlan() {
    let Some(hosts) = Hosts::new() else { return };
    for link in ["--interface s0-s2=eth0", "--vxlan alpha=192.0.2.1 --vxlan beta=192.0.2.2"] {
        let words = format!("auto all-reduce --topology split.toml --count 50000 {link}");
        let [alpha, beta] = hosts.run([&words, &words]);
        assert_eq!((ranks(&alpha), ranks(&beta)), (vec![(0, 4), (1, 4)], vec![(2, 4), (3, 4)]));
        assert_eq!([&alpha["counters"]["kernel_drops"], &beta["counters"]["refused_by_switches"]], [0, 0]);
    }
}

#[test]
fn hpc_challenge_spans_two_hosts_and_its_recording_replays() {
    let Some(hosts) = Hosts::new().filter(|_| have("hpcc") && have("mpirun.openmpi")) else { return };
    let example = fs::read_to_string("/usr/share/doc/hpcc/examples/_hpccinf.txt").unwrap();
    fs::write(hosts.folder.path().join("hpccinf.txt"), example.replace("1000         Ns", "100 Ns")).unwrap();
    let said = hosts.mpirun("openmpi", "--topology split.toml --record trace", "hpcc", 0);
    assert!(said.contains("recorded 4 ranks") && !said.contains(" 0 calls offloaded"), "{said}");
    assert!(fs::read_to_string(hosts.folder.path().join("hpccoutf.txt")).unwrap().contains("\nSuccess=1"));
    let (out, _) = expect(genz().args(["sim", "trace", "--model", "flow"]).current_dir(hosts.folder.path()), 0);
    assert!(out.contains("critical path"), "{out}");
}

#[test]
fn one_manager_takes_two_hosts_through_a_failure_and_reports_a_rank_that_fails() {
    let Some(hosts) = Hosts::new().filter(|_| have("mpicc.mpich")) else { return };
    let source = root().join("tools/cli/tests/mpi/paths.c");
    expect(Command::new("mpicc.mpich").arg(source).current_dir(hosts.folder.path()), 0);
    let said = hosts.mpirun("mpich", "--topology tree:2x2 --recover --kill a2@1500ms", "./a.out steady", 0);
    assert!(said.contains("offloaded and 0 not") && said.contains("recovered: a2"), "{said}");
    assert!(hosts.mpirun("mpich", "--link veth", "false", 1).contains("mpirun failed"));
}

#[test]
fn an_interface_takes_no_frames_of_other_vlans() {
    let Some(hosts) = Hosts::new().filter(|_| have("python3")) else { return };
    let flags = "barrier --topology split.toml --interface s0-s2=eth0 --timeout 2s --json";
    // Each is of our EtherType and holds no packet, so the switch counts those that reach it.
    let send = "import socket, sys, time\nlink = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)\nlink.bind(('eth0', 0))\n\
        while True: link.send(bytes.fromhex('02' * 12 + sys.argv[1] + 'ff' * 50)); time.sleep(0.02)";
    for (tag, is_taken) in [("81000005", false), ("8100e000", true), ("", true)] {
        let header = format!("{tag}{:04x}", genz_wire::frame::ETHERTYPE);
        let _sender = Running::start(inside(&hosts.holders[1]).args(["python3", "-c", send, &header]));
        let (out, _) = expect(&mut hosts.node(0, &format!("alpha {flags}")), 1);
        let report: Value = serde_json::from_str(&out).unwrap();
        assert_eq!(report["counters"]["refused_by_switches"] != 0, is_taken, "{tag}");
    }
}

#[test]
fn a_container_without_network_rights_gets_a_user_namespace() {
    if namespaces() && have("unshare") && have("setpriv") {
        let mut command = Command::new("unshare");
        command.args(["-Ur", "setpriv", "--bounding-set", "-net_admin"]).arg(genz().get_program());
        expect(command.args(["run", "barrier", "--topology", "star:2"]), 0);
    }
}

#[test]
fn an_external_accelerator_is_left_to_whoever_is_on_its_link() {
    let Some(hosts) = Hosts::new() else { return };
    let theirs = "version = 1\nshape = 'star:3'\nlinks = [{ ends = ['a0', 's0'] }]\n";
    fs::write(hosts.folder.path().join("theirs.toml"), theirs).unwrap();
    fs::write(hosts.folder.path().join("ours.toml"), format!("{theirs}external = ['a0']")).unwrap();
    let [ours, _] = hosts.run([
        "s0,e0,e1,e2 all-reduce --topology ours.toml --interface a0-s0=eth0",
        "a0 all-reduce --topology theirs.toml --interface a0-s0=eth0",
    ]);
    assert_eq!((ranks(&ours), &ours["workloads"][0]["path"]), (vec![(0, 3), (1, 3), (2, 3)], &"accelerator".into()));
    let from_it = ours["links"].as_array().unwrap().iter().find(|link| link["from"] == "a0").unwrap();
    let note = format!("from it {}, with a bad CRC 0", from_it["packets"]);
    assert!(from_it["packets"].as_u64() >= Some(3) && ours["notes"].to_string().contains(&note), "{ours}");
}

#[test]
fn an_external_node_whose_crcs_are_all_bad_is_told_so() {
    let Some(hosts) = Hosts::new().filter(|_| have("python3")) else { return };
    let ours = "version = 1\nshape = 'star:2'\nexternal = ['e1']";
    fs::write(hosts.folder.path().join("ours.toml"), ours).unwrap();
    let send = "import socket, sys, time\nlink = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)\nlink.bind(('eth0', 0))\n\
        while True: link.send(bytes.fromhex('02' * 12 + '88b55a01' + sys.argv[1])); time.sleep(0.02)";
    for (packet, is_bad) in [
        ("8000001c 00000000 00000000 00a8691b", false),
        ("8000001c 00000000 00000000 00a8691c", true),
        ("80000018 00000000 00000000 00a8691b", true),
    ] {
        let _sender = Running::start(inside(&hosts.holders[1]).args(["python3", "-c", send, packet]));
        let words = "s0,e0 barrier --topology ours.toml --interface e1-s0=eth0 --timeout 2s";
        let (out, err) = expect(&mut hosts.node(0, words), 1);
        let said = if is_bad { "every packet from e1 had a bad CRC" } else { "with a bad CRC 0" };
        assert!(format!("{out}{err}").contains(said), "{packet}: {out}{err}");
    }
}

#[test]
fn a_missing_link_interface_or_peer_is_named() {
    let Some(hosts) = Hosts::new() else { return };
    for (words, status, said) in [
        ("e0 barrier --topology star:2", 2, "--interface e0-s0=NAME"),
        ("e0 barrier --topology star:2 --interface e0-s0=eth9", 2, "`ip link` lists"),
        ("e0 barrier --topology star:2 --interface e0-s0=lo", 2, "it is down"),
        ("gamma barrier --topology split.toml", 2, "its hosts are alpha, beta"),
        ("alpha barrier --topology split.toml --interface s0-s2=eth0 --timeout 300ms", 1, "a2 does not answer"),
    ] {
        let (out, err) = expect(&mut hosts.node(0, words), status);
        assert!(format!("{out}{err}").contains(said), "{words}: {out}{err}");
    }
}
