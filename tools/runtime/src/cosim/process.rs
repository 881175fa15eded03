//! A node that a command plays, over its standard input and output.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use genz_fabric::Time;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::lines::{self, Answer};
use super::{CosimNode, Input, Offer, Output};

/// How often a silent command is looked at, in case it has died and left its output open in a child.
const LOOK_INTERVAL_MS: u8 = 100;
/// After this much silence the user gets one hint. The wait goes on.
const HINT_AFTER: Duration = Duration::from_secs(10);
/// How long a command has to end by itself, and write out its waveforms, once the run is over.
const GRACE: Duration = Duration::from_secs(10);
/// The longest line, not counting the hex of a member's result.
const LINE_BYTES: usize = 1 << 16;
/// The most lines in one answer.
const ANSWER_LINES: usize = 1 << 20;

/// A running command.
pub(super) struct Process {
    command: String,
    child: Child,
    answers: BufReader<ChildStdout>,
    offer: Offer,
    longest_line: usize,
    /// Whether it has answered all that it was told, and so deserves its [`GRACE`].
    is_in_step: bool,
    has_hinted: bool,
    _group: ChildGroup,
}

/// A process group that does not outlive this process, however that ends: its leader kills it when a pipe closes.
pub struct ChildGroup(Child);

impl Process {
    /// Starts the command, and takes its offer.
    pub fn start(node: &str, command: &str) -> Result<Self, String> {
        let cannot_start = |error| format!("cannot start a shell: {error}");
        let group = ChildGroup::new().map_err(cannot_start)?;
        let mut child =
            shell(command).stdout(Stdio::piped()).process_group(group.id()).spawn().map_err(cannot_start)?;
        let mut process = Self {
            command: command.to_owned(),
            answers: BufReader::new(child.stdout.take().expect("it is piped")),
            child,
            offer: Offer::default(),
            longest_line: LINE_BYTES,
            is_in_step: false,
            has_hinted: false,
            _group: group,
        };
        process.exchange(&lines::start(node), None)?;
        Ok(process)
    }

    /// Tells it one line, and reads its answer. Only the answer to `start` has no `output`.
    fn exchange(&mut self, told: &str, mut output: Option<&mut Output>) -> Result<(), String> {
        self.is_in_step = false;
        let word = told.split(' ').next().unwrap_or_default();
        if !self.answers.buffer().is_empty() {
            self.pass_comments()?;
        }
        // If it has gone, what it wrote before that says more than the broken pipe does.
        let _ = self.child.stdin.as_mut().expect("it is open until the end").write_all(told.as_bytes());
        for _ in 0..ANSWER_LINES {
            let line =
                self.read_line().map_err(|why| format!("`{}` {why} before it answered `{word}`", self.command))?;
            if is_comment(&line) {
                continue;
            }
            match (lines::parse(&line).map_err(|why| self.refuse(&line, &why))?, output.as_deref_mut()) {
                (Answer::Offer(offer), None) => self.offer = offer,
                (Answer::Packet(packet), Some(output)) => output.packets.push(packet),
                (Answer::Done(completion), Some(output)) => output.completions.push(completion),
                (Answer::Wait(wake), output) => {
                    output.into_iter().for_each(|output| output.wake = wake);
                    self.is_in_step = true;
                    return Ok(());
                }
                _ => return Err(self.refuse(&line, &format!("that is no answer to `{word}`"))),
            }
        }
        Err(format!("`{}` answered `{word}` with over {ANSWER_LINES} lines and no `wait`", self.command))
    }

    /// Only comments may follow a `wait`. Anything else would be taken for the answer to the next line.
    fn pass_comments(&mut self) -> Result<(), String> {
        while let Some(end) = self.answers.buffer().iter().position(|&byte| byte == b'\n') {
            let line = String::from_utf8_lossy(&self.answers.buffer()[..end]).into_owned();
            self.answers.consume(end + 1);
            if !is_comment(&line) {
                return Err(self.refuse(&line, "its answer had already ended with `wait`"));
            }
        }
        Ok(())
    }

    fn refuse(&self, line: &str, why: &str) -> String {
        let shown = &line[..line.floor_char_boundary(80)];
        format!("`{}` wrote {shown:?}{}: {why}", self.command, if shown.len() < line.len() { "..." } else { "" })
    }

    fn read_line(&mut self) -> Result<String, String> {
        let mut line = Vec::new();
        while line.len() <= self.longest_line {
            if self.answers.buffer().is_empty() {
                self.await_output()?;
            }
            let bytes = self.answers.fill_buf().map_err(|error| format!("could not be read ({error})"))?;
            if bytes.is_empty() {
                return Err(self.await_exit(Duration::from_secs(1)).unwrap_or("closed its standard output".into()));
            }
            let end = bytes.iter().position(|&byte| byte == b'\n');
            line.extend(&bytes[..end.unwrap_or(bytes.len())]);
            let taken = end.map_or(bytes.len(), |end| end + 1);
            self.answers.consume(taken);
            if end.is_some() {
                return Ok(String::from_utf8_lossy(&line).into_owned());
            }
        }
        Err(format!("wrote a line of over {} bytes", self.longest_line))
    }

    /// Waits for as long as the command lives.
    fn await_output(&mut self) -> Result<(), String> {
        let began = Instant::now();
        while !self.is_readable(LOOK_INTERVAL_MS) {
            if let Some(ending) = self.await_exit(Duration::ZERO).filter(|_| !self.is_readable(0)) {
                return Err(ending);
            }
            if began.elapsed() >= HINT_AFTER && !std::mem::replace(&mut self.has_hinted, true) {
                let hint = "each answer must end with `wait`, and be flushed";
                let _ = writeln!(io::stderr(), "note: still waiting for `{}`; {hint}", self.command);
            }
        }
        Ok(())
    }

    fn is_readable(&self, within_ms: u8) -> bool {
        poll(&mut [PollFd::new(self.answers.get_ref().as_fd(), PollFlags::POLLIN)], within_ms) == Ok(1)
    }

    /// How it ended, if it does within this time.
    fn await_exit(&mut self, within: Duration) -> Option<String> {
        let began = Instant::now();
        loop {
            match self.child.try_wait() {
                Ok(Some(status)) => return Some(format!("ended ({status})")),
                Ok(None) if began.elapsed() < within => std::thread::sleep(Duration::from_millis(1)),
                _ => return None,
            }
        }
    }
}

impl CosimNode for Process {
    fn offer(&self) -> Offer {
        self.offer.clone()
    }

    fn step(&mut self, now: Time, input: Input<'_>, output: &mut Output) -> Result<(), String> {
        if let Input::Post(post) = input {
            self.longest_line = self.longest_line.max(LINE_BYTES + 2 * post.output_bytes);
        }
        self.exchange(&lines::encode(now, input), Some(output))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.child.stdin.take());
        if self.is_in_step {
            self.await_exit(GRACE);
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl ChildGroup {
    /// Starts its leader.
    pub fn new() -> io::Result<Self> {
        shell("read -r _; kill -s KILL 0")
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map(Self)
    }

    /// What a command is given, to be in it.
    pub fn id(&self) -> i32 {
        self.0.id().cast_signed()
    }
}

impl Drop for ChildGroup {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.id()), Signal::SIGKILL);
        let _ = self.0.wait();
    }
}

fn shell(command: &str) -> Command {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", command]).stdin(Stdio::piped());
    shell
}

/// Passes a comment on to standard error, and says whether the line was one, or blank.
fn is_comment(line: &str) -> bool {
    if line.starts_with('#') {
        let _ = writeln!(io::stderr(), "{line}");
    }
    line.starts_with('#') || line.trim().is_empty()
}
