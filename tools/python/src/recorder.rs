//! Writes a rank's log for `genz launch --record`. `recording.rs` in the command line's crate describes its lines.
//!
//! The whole process is one thread of the log. PyTorch waits for futures where nobody can see it, so another thread's
//! wait must hold up the program's too. That may add a dependency, and never leaves one out.

use std::collections::HashMap;
use std::fmt::Arguments;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use genz_client::session::lock;
use genz_collective::{CollectiveParams, Counts};
use genz_fabric::rng::mix;
use genz_lab::Kind;
use nix::time::ClockId;

/// One member's log.
pub struct Recorder {
    file: File,
    /// The CPU time of the thread that attached, and what it read at the last line.
    clock: ClockId,
    mark: Duration,
    operations: u64,
    /// How many groups there have been of each list of ranks.
    groups: HashMap<Vec<u32>, u64>,
}

/// A group's lines in the log.
pub struct GroupLog {
    recorder: Arc<Mutex<Recorder>>,
    id: u64,
    size: u32,
}

/// An operation whose end is not yet in the log.
pub struct Logged(Arc<Mutex<Recorder>>, u64);

impl Recorder {
    /// Each time that the ranks attach is a job of its own.
    pub fn create(folder: &Path, rank: u32, clock: i32) -> io::Result<Self> {
        let mut attempts = (0u32..).map(|job| File::create_new(folder.join(format!("{job:08x}.{rank}.log"))));
        let file = attempts.find(|file| !matches!(file, Err(error) if error.kind() == ErrorKind::AlreadyExists));
        let (file, clock) = (file.expect("the numbers do not run out")?, ClockId::from_raw(clock));
        Ok(Self { file, clock, mark: clock.now()?.into(), operations: 0, groups: HashMap::new() })
    }

    /// The computation since the last call. A thread that has ended has done none.
    fn lap(&mut self) -> Duration {
        let now = self.clock.now().map_or(self.mark, Duration::from);
        now.saturating_sub(std::mem::replace(&mut self.mark, now))
    }

    fn write(&mut self, line: Arguments) -> io::Result<()> {
        let computed = self.lap().as_nanos();
        self.file.write_all(format!("1 c {computed}\n1 {line}\n").as_bytes())
    }
}

impl GroupLog {
    pub fn new(shared: &Arc<Mutex<Recorder>>, ranks: &[u32]) -> io::Result<Self> {
        let mut recorder = lock(shared);
        let nth = *recorder.groups.entry(ranks.into()).and_modify(|count| *count += 1).or_default();
        let id = ranks.iter().fold(mix(nth), |id, &rank| mix(!id ^ u64::from(rank)));
        recorder.write(format_args!("g {id}{}", words(ranks.iter())))?;
        Ok(Self { recorder: Arc::clone(shared), id, size: ranks.len() as u32 })
    }

    pub fn collective(
        &self,
        params: &CollectiveParams,
        counts: Option<&Counts>,
        rank: u32,
        input_bytes: usize,
    ) -> io::Result<Logged> {
        let CollectiveParams { kind, root, data_type, op, .. } = *params;
        let blocks = params.layout(counts, data_type.size());
        let sent = |to| blocks.between(rank, to).map_or(0, |(block, _)| block.len());
        let sizes = match (counts, kind) {
            (None, _) => vec![input_bytes],
            (_, Kind::AllToAll) => [0].into_iter().chain((0..self.size).map(sent)).collect(),
            _ => vec![0, blocks.of(rank).len()],
        };
        let plain = match kind {
            Kind::MapReduce => Kind::Reduce,
            Kind::AllMapReduce => Kind::AllReduce,
            other => other,
        };
        let (id, code, data_type, op, sizes) =
            (self.id, plain.code(), data_type.code(), op.code(), words(sizes.iter()));
        self.begin('k', format_args!("{kind} {id} {code} {root} {data_type} {op}{sizes}"))
    }

    /// A send's letter is `s`, and a receive's `r`.
    pub fn message(&self, letter: char, peer: Option<u32>, tag: Option<u32>, bytes: usize) -> io::Result<Logged> {
        let [peer, tag] = [peer, tag].map(|given| given.map_or(-1, i64::from));
        self.begin(letter, format_args!("{} {peer} {tag} {bytes}", self.id))
    }

    fn begin(&self, letter: char, rest: Arguments) -> io::Result<Logged> {
        let mut recorder = lock(&self.recorder);
        recorder.operations += 1;
        let operation = recorder.operations;
        recorder.write(format_args!("{letter} {operation} {rest}"))?;
        Ok(Logged(Arc::clone(&self.recorder), operation))
    }
}

impl Logged {
    /// Leaves out of the computation the time that posting took.
    pub fn resume(&self) {
        lock(&self.0).lap();
    }

    /// A receive's end has its sender and its tag.
    pub fn end(self, envelope: Option<(u32, u32)>) -> io::Result<()> {
        lock(&self.0).write(format_args!("w {}{}", self.1, words(envelope.into_iter().flat_map(<[u32; 2]>::from))))
    }
}

fn words(numbers: impl Iterator<Item = impl std::fmt::Display>) -> String {
    numbers.map(|number| format!(" {number}")).collect()
}
