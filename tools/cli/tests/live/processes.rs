//! Watching the processes that a test starts. Every wait is bounded.

use std::fs;
use std::io::Read;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// A child that is killed if the test ends first.
pub struct Running(Child);

impl Running {
    /// Its standard output is kept, and its standard input stays open.
    pub fn start(command: &mut Command) -> Self {
        Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    pub fn pid(&self) -> i32 {
        self.0.id() as i32
    }

    /// Waits for its end. What it writes must fit in a pipe.
    pub fn finish(mut self) -> Output {
        let status = eventually("a process to end", || self.0.try_wait().unwrap());
        Output { status, stdout: drain(self.0.stdout.take()), stderr: drain(self.0.stderr.take()) }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Asks until there is an answer, for up to a minute.
#[track_caller]
pub fn eventually<T>(what: &str, mut answer: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(answer) = answer() {
            return answer;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn send(pid: i32, signal: Signal) {
    kill(Pid::from_raw(pid), signal).unwrap();
}

/// The id and name of every living process below `root`.
pub fn descendants(root: i32) -> Vec<(i32, String)> {
    let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let all: Vec<(i32, (String, i32))> = pids.filter_map(|pid| Some((pid, name_and_parent(pid)?))).collect();
    let (mut found, mut parents) = (Vec::new(), vec![root]);
    while let Some(next) = parents.pop() {
        for (pid, (name, _)) in all.iter().filter(|(_, (_, parent))| *parent == next) {
            found.push((*pid, name.clone()));
            parents.push(*pid);
        }
    }
    found
}

pub fn lives(pid: i32) -> bool {
    name_and_parent(pid).is_some()
}

#[track_caller]
pub fn await_end(family: &[(i32, String)]) {
    eventually("every process to end", || family.iter().all(|&(pid, _)| !lives(pid)).then_some(()));
}

/// A zombie holds nothing, and counts as gone.
fn name_and_parent(pid: i32) -> Option<(String, i32)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let mut fields = rest.split(' ');
    fields.next().filter(|&state| state != "Z")?;
    Some((name.to_owned(), fields.next()?.parse().ok()?))
}

fn drain(pipe: Option<impl Read>) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Some(mut pipe) = pipe {
        pipe.read_to_end(&mut bytes).unwrap();
    }
    bytes
}
