//! A fabric that stays up.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use genz_lab::Op;
use genz_lab::program::Member;
use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::common::{expect, genz_in, have, namespaces, skip, tcpdump_captures};
use crate::processes::{Running, await_end, descendants, eventually, lives, send};

/// A runtime folder of the test's own. Whatever is up in it goes down when the test ends.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        Self(tempfile::tempdir_in("/tmp").unwrap())
    }

    fn up(flags: &str) -> Option<Self> {
        let site = namespaces().then(Self::new)?;
        site.ok(&format!("up {flags}"));
        Some(site)
    }

    /// One whose endpoints have IP interfaces.
    fn with_ip(flags: &str) -> Option<Self> {
        let site = Self::up(flags)?;
        site.status()["no_ip"].as_str().inspect(|why| skip(why)).is_none().then_some(site)
    }

    fn genz(&self, words: &str) -> Command {
        let mut command = genz_in(&self.0, words);
        command.env("GENZ_RUNTIME_DIR", self.path("run")).env_remove("GENZ_FABRIC");
        command
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    #[track_caller]
    fn ok(&self, words: &str) -> String {
        expect(&mut self.genz(words), 0).0
    }

    #[track_caller]
    fn fails(&self, words: &str, status: i32, said: &str) {
        let (out, err) = expect(&mut self.genz(words), status);
        assert!(format!("{out}{err}").contains(said), "{words}: {out}{err}");
    }

    fn status(&self) -> Value {
        serde_json::from_slice(&self.genz("status --json").output().unwrap().stdout).unwrap()
    }

    fn node(&self, name: &str) -> Value {
        self.status()["nodes"].as_array().unwrap().iter().find(|node| node["name"] == name).unwrap().clone()
    }

    fn is_empty(&self) -> bool {
        fs::read_dir(self.path("run")).unwrap().next().is_none()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let _ = self.genz("down --all").output();
    }
}

fn pid(of: &Value) -> i32 {
    of["pid"].as_i64().unwrap() as i32
}

#[test]
fn named_fabrics_live_side_by_side() {
    let Some(site) = Site::up("--topology star:2") else { return };
    site.ok("up --name other --topology tree:2x2");
    site.fails("up", 2, "already up");
    assert_eq!(site.ok("status --all").lines().count(), 2);
    assert!(site.ok("exec --name other s0 -- cat /proc/net/dev").contains("s0-s2"));
    assert!(!site.ok("exec s0 -- cat /proc/net/dev").contains("s0-s2"));
    site.ok("down");
    site.fails("status", 2, "--name can be other");
    assert!(site.ok("status --name other").contains("e3"));
    site.ok("down --name other");
    assert!(site.ok("down").contains("was not up") && site.is_empty());
}

/// These come from the structs of internal crates, where a rename would go unnoticed.
#[test]
fn status_keeps_the_names_of_its_counters() {
    let Some(site) = Site::up("--topology star:1") else { return };
    let (node, link) = (site.node("e0"), &site.status()["links"][0]);
    for (object, names) in [
        (&node["counters"], "sent received retransmissions polls duplicates damaged rejected"),
        (&link["faults"], "loss duplicate reorder corrupt down"),
        (&link["ends"][0], "packets bytes dropped expired ecn_marked peak_queue_bytes lost duplicated reordered"),
        (&link["ends"][0], "corrupted refused kernel_drops"),
    ] {
        assert!(names.split(' ').all(|name| object.get(name).is_some()), "{object}");
    }
}

#[test]
fn exec_passes_on_the_environment_the_status_and_signals() {
    let Some(site) = Site::up("--topology star:2") else { return };
    let shell = |script: &str| {
        let mut command = site.genz("exec E1 -- sh -c");
        command.arg(script);
        command
    };
    assert_eq!(
        expect(&mut shell(r#"test -S "$GENZ_SOCKET" && echo "$GENZ_NODE $GENZ_FABRIC"; exit 7"#), 7).0,
        "e1 default\n"
    );
    let sleeper = Running::start(&mut shell("touch started; exec sleep 60"));
    eventually("the command to start", || site.path("started").exists().then_some(()));
    send(sleeper.pid(), Signal::SIGTERM);
    assert_eq!(sleeper.finish().status.code(), Some(128 + 15));
    site.fails("exec e1 -- no-such-program", 2, "cannot run no-such-program");
    site.fails("exec e2 -- true", 2, "no node named");
}

#[test]
fn ping_and_tcp_cross_three_switches() {
    let Some(site) = Site::with_ip("--topology tree:2x2").filter(|_| have("ping") && have("python3")) else { return };
    site.ok("capture ip.pcapng");
    assert!(site.ok("exec e0 -- ping -c 2 -i 0.2 -s 4000 -w 30 10.64.0.4").contains(" 2 received"));
    site.ok("capture --stop");
    let packets = site.ok("decode --json --strict ip.pcapng");
    for link in ["e0-s1", "s0-s1", "s0-s2", "e3-s2"] {
        assert!(packets.lines().any(|line| line.contains(link) && line.contains("UnrelWriteMSG")), "{link}");
    }
    let time = |line| serde_json::from_str::<Value>(line).unwrap()["time_ns"].as_f64().unwrap();
    assert!(packets.lines().map(time).is_sorted());

    site.ok("fault --loss 0.02% --reorder 0.1%");
    let python = |node: &str, code: &str| {
        let mut command = site.genz(&format!("exec {node} -- python3 -c"));
        command.arg(format!("import socket; data = bytes(range(251)) * 20000; {code}"));
        command
    };
    let serve = "s = socket.create_server(('10.64.0.4', 5001)); open('ready', 'w'); print(s.accept()[0].makefile('rb').read() == data)";
    let server = Running::start(&mut python("e3", serve));
    eventually("the server to listen", || site.path("ready").exists().then_some(()));
    expect(&mut python("e0", "socket.create_connection(('10.64.0.4', 5001), 30).sendall(data)"), 0);
    assert_eq!(server.finish().stdout, b"True\n");
}

#[test]
fn a_link_goes_down_and_comes_back_while_tcpdump_watches() {
    let Some(site) = Site::with_ip("--topology tree:2x1").filter(|_| have("ping") && tcpdump_captures()) else {
        return;
    };
    site.ok("fault --link s1-s0 --down");
    site.fails("exec e0 -- ping -c 1 -W 0.3 10.64.0.2", 1, "0 received");
    assert!(site.ok("status").lines().any(|line| line.contains("s0-s1") && line.contains("down")));
    site.ok("fault --clear");
    let mut tcpdump = site.genz("exec s0 -- tcpdump -Z root --immediate-mode -i s0-s2 -c 4 -w trunk.pcap");
    let tcpdump = Running::start(tcpdump.stderr(Stdio::null()));
    let _ping = Running::start(&mut site.genz("exec e1 -- ping -q -i 0.2 -w 60 10.64.0.1"));
    assert!(tcpdump.finish().status.success());
    assert!(site.ok("decode --json --strict trunk.pcap").contains("UnrelWriteMSG"));
}

#[test]
fn status_says_whom_an_open_collective_waits_for() {
    let Some(site) = Site::up("--topology star:3") else { return };
    let socket = |rank| site.ok(&format!("exec e{rank} -- printenv GENZ_SOCKET"));
    let members = [0, 1, 2].map(|rank| Member::attach_to(socket(rank).trim()).unwrap());
    let worlds = members.each_ref().map(Member::world).map(|world| world.wait().unwrap());
    let early = [worlds[0].barrier(), worlds[1].barrier()];
    eventually("a0 to wait for e2 alone", || {
        let waits = site.node("a0")["waits"].to_string();
        (waits.contains("e2") && !waits.contains("e1") && !waits.contains("e0")).then_some(())
    });
    assert!(site.ok("status").contains("members e0 e1 e2; accelerators a0"));
    worlds[2].barrier().wait().unwrap();
    assert!(early.into_iter().all(|barrier| barrier.wait().is_ok()));
}

#[test]
fn a_crashed_a_killed_and_a_stopped_node_are_reported_and_down_ends_them_all() {
    let Some(site) = Site::up("--topology tree:2x2") else { return };
    let mut family = descendants(pid(&site.status()));
    let visitor = Running::start(&mut site.genz("exec e3 -- sleep 600"));
    family.extend(eventually("the command to start", || {
        Some(descendants(visitor.pid())).filter(|found| !found.is_empty())
    }));
    send(pid(&site.node("e0")), Signal::SIGKILL);
    eventually("the crash to be seen", || (site.node("e0")["state"] == "crashed").then_some(()));
    site.fails("status", 1, "crashed: it was killed by SIGKILL");
    site.fails("exec e0 -- true", 2, "e0 has crashed");
    site.ok("fault --kill s2");
    send(pid(&site.node("e1")), Signal::SIGSTOP);
    assert_eq!(
        ["e1", "s2", "a2", "s1"].map(|name| site.node(name)["state"].clone()),
        ["silent", "killed", "killed", "up"]
    );
    site.ok("down");
    assert!(family.iter().all(|&(pid, _)| !lives(pid)) && site.is_empty());
}

#[test]
fn a_program_sees_only_a_delay_when_a_spine_crashes_and_a_link_goes_silent() {
    let Some(site) = Site::up("--topology clos:2x1x3 --recover") else { return };
    let socket = |rank| site.ok(&format!("exec e{rank} -- printenv GENZ_SOCKET"));
    let members = [0, 1].map(|rank| Member::attach_to(socket(rank).trim()).unwrap());
    let worlds = members.each_ref().map(Member::world).map(|world| world.wait().unwrap());
    let troubles: [&dyn Fn(); 2] =
        [&|| send(pid(&site.node("s2")), Signal::SIGKILL), &|| drop(site.ok("fault --link s0-s3 --loss 100%"))];
    for trouble in troubles {
        let early = worlds[0].all_reduce(&[1; 999], Op::Sum);
        trouble();
        assert_eq!(*worlds[1].all_reduce(&[2; 999], Op::Sum).wait().unwrap(), [3; 999]);
        assert_eq!(*early.wait().unwrap(), [3; 999]);
    }
}

#[test]
fn status_does_not_wait_for_a_stopped_supervisor() {
    let Some(site) = Site::up("--topology star:1") else { return };
    send(pid(&site.status()), Signal::SIGSTOP);
    site.fails("status", 1, "stopped");
    site.ok("down");
    assert!(site.is_empty());
}

#[test]
fn a_killed_supervisor_takes_its_nodes_along_and_frees_the_name() {
    let Some(site) = Site::up("--topology star:2") else { return };
    for next in ["up --topology star:1", "down"] {
        let supervisor = pid(&site.status());
        let family = descendants(supervisor);
        send(supervisor, Signal::SIGKILL);
        await_end(&family);
        site.fails("status", 1, "has died");
        site.ok(next);
    }
    assert!(site.is_empty());
}

#[test]
fn in_the_foreground_ctrl_c_completes_the_capture_and_cleans_up() {
    let Some(site) = namespaces().then(Site::new) else { return };
    let fabric = Running::start(site.genz("up --foreground --topology star:2 --capture all.pcapng").process_group(0));
    eventually("the fabric to start", || site.genz("status").output().unwrap().status.success().then_some(()));
    send(-fabric.pid(), Signal::SIGINT);
    assert!(fabric.finish().status.success() && site.is_empty());
    site.ok("decode --strict all.pcapng");
}

#[test]
fn the_control_socket_is_its_owners_and_outlasts_bad_clients() {
    let Some(site) = Site::up("--topology star:1") else { return };
    let control = site.path("run/default/control");
    let mode = |path: &str| fs::metadata(site.path(path)).unwrap().permissions().mode() & 0o777;
    assert_eq!(["run", "run/default", "run/default/control"].map(mode), [0o700, 0o700, 0o600]);
    let _silent = UnixStream::connect(&control).unwrap();
    let (mut client, mut answer) = (UnixStream::connect(&control).unwrap(), String::new());
    client.write_all(b"{\"version\": 99, \"request\": \"down\"}\n").unwrap();
    client.read_to_string(&mut answer).unwrap();
    assert!(answer.contains("does not understand"), "{answer}");
    site.fails("fault --link e0-s7 --down", 2, "no link");
    site.fails("capture no/such/folder.pcapng", 2, "cannot write the capture");
    site.fails("capture --stop", 2, "no capture is in progress");
    assert_eq!(site.node("e0")["state"], "up");
}

#[test]
fn a_bad_name_topology_or_folder_starts_nothing() {
    let site = Site::new();
    site.fails("up --name ../elsewhere", 2, "cannot name a fabric");
    site.fails("up --topology star:0", 2, "star:0");
    site.fails("up --retry 0", 2, "longer than 0");
    site.fails("status", 2, "`genz up` starts one");
    assert!(site.is_empty());

    fs::create_dir(site.path("run/mine")).unwrap();
    fs::set_permissions(site.path("run/mine"), Permissions::from_mode(0o755)).unwrap();
    fs::write(site.path("run/mine/notes.txt"), "keep me").unwrap();
    site.fails("up --name mine", 2, "not a fabric's");
    site.ok("down --all");
    assert!(site.path("run/mine/notes.txt").exists());

    fs::set_permissions(site.path("run"), Permissions::from_mode(0o777)).unwrap();
    site.fails("up", 2, "nobody else can write to");
}
