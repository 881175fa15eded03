//! From the logs that the ranks of `genz mpirun` and `genz launch` leave under `--record`, to a trace.
//!
//! A line is a thread's number, a letter, and then the words below. Peers and roots are places in the communicator.
//!
//! | Letter | Words | Says |
//! |---|---|---|
//! | `c` | nanoseconds | The thread has computed |
//! | `g` | communicator, ranks | Who is in it |
//! | `k` | operation, function, communicator, kind, root, type, operator, bytes, counts | A collective begins |
//! | `s`, `r` | operation, communicator, peer, tag, bytes | A send or a receive begins |
//! | `w` | operation; for a receive, its sender and its tag | The thread has waited for it |
//! | `u` | function | A call was not recorded |

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::str::SplitAsciiWhitespace;

use genz_collective::CollectiveParams;
use genz_lab::{DataType, Kind, Op, Span};
use genz_trace::{Call, Files, Graph, GroupDefinition, Message, Work};

use crate::failure::Failure;
use crate::output::{counted, plain};

/// What the ranks of one job share.
#[derive(Default)]
struct Recording {
    /// Chakra's short names for communicators, and for pairs of a communicator and a tag.
    groups: HashMap<u64, usize>,
    tags: HashMap<(u64, i64), u64>,
    unrecorded: BTreeMap<String, u64>,
}

/// One rank's log as it is read.
#[derive(Default)]
struct RankLog {
    graph: Graph,
    members: HashMap<u64, Vec<u32>>,
    /// Each open operation's node and communicator.
    open: HashMap<u64, (u32, u64)>,
    threads: HashMap<u32, Thread>,
}

#[derive(Default)]
struct Thread {
    /// The nodes that its next must wait for.
    after: Vec<u32>,
    /// The computation that has no node yet. That between a loop's polls is added up.
    computed: Span,
}

/// Writes a trace for each job that left logs in `logs`, and says what was done.
pub fn save(logs: &Path, folder: &Path, name: &str) -> Result<String, Failure> {
    let mut jobs = BTreeMap::<String, BTreeMap<u32, PathBuf>>::new();
    for path in fs::read_dir(logs).map_err(Failure::run)?.flatten().map(|entry| entry.path()) {
        let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".log")?.split_once('.'));
        if let Some((job, Ok(rank))) = name.map(|(job, rank)| (job.to_owned(), rank.parse())) {
            jobs.entry(job).or_default().insert(rank, path);
        }
    }
    if jobs.is_empty() {
        return Err(Failure::run(
            "nothing was recorded: no job started MPI with the shim at all its ranks, or used the genz package",
        ));
    }
    let mut said = String::new();
    for (number, paths) in jobs.values().enumerate() {
        let (mut recording, name) =
            (Recording::default(), if jobs.len() > 1 { format!("{name}-{}", number + 1) } else { name.into() });
        let graphs = (0..).zip(paths).map(|(wanted, (&rank, path))| {
            let read = if rank == wanted { recording.read(path) } else { Err(io::Error::other("it left no log")) };
            read.map_err(|error| Failure::run(format_args!("cannot read the recording of rank {wanted}: {error}")))
        });
        let mut graphs = graphs.collect::<Result<Vec<_>, _>>()?;
        let unpaired = drop_unpaired(&mut graphs);
        recording.unrecorded.extend((unpaired > 0).then(|| ("messages with one end".into(), unpaired)));
        Files::write(folder, &name, graphs.into_iter())?;
        let path = if jobs.len() > 1 { folder.join(format!("{name}.0.et")) } else { folder.into() };
        let _ = writeln!(
            said,
            "genz: recorded {}; replay with: genz sim {}",
            counted(paths.len() as u64, "rank"),
            plain(&path.to_string_lossy())
        );
        recording
            .unrecorded
            .iter()
            .for_each(|(function, calls)| _ = writeln!(said, "  {function:<26}{calls:>10}  not recorded"));
    }
    Ok(said)
}

impl Recording {
    fn read(&mut self, path: &Path) -> io::Result<Graph> {
        let mut log = RankLog::default();
        for line in BufReader::new(File::open(path)?).lines() {
            let line = line?;
            self.add(&mut log, line.split_ascii_whitespace())
                .ok_or_else(|| io::Error::other(format!("it has the line {line:?}")))?;
        }
        BTreeMap::from_iter(log.threads).values_mut().for_each(|thread| thread.settle(&mut log.graph));
        Ok(log.graph)
    }

    fn add(&mut self, log: &mut RankLog, mut words: SplitAsciiWhitespace) -> Option<()> {
        let (thread, letter) = (log.threads.entry(words.next()?.parse().ok()?).or_default(), words.next()?);
        let mut number = || words.next()?.parse::<i128>().ok();
        match letter {
            "c" => thread.computed = thread.computed + Span::from_ns(number()? as u64),
            "u" => *self.unrecorded.entry(words.next()?.into()).or_default() += 1,
            "g" => _ = log.members.insert(number()? as u64, words.map_while(|word| word.parse().ok()).collect()),
            "k" => {
                let (operation, function) = (number()? as u64, words.next()?);
                let numbers = Vec::from_iter(words.map_while(|word| word.parse().ok()));
                let (&communicator, numbers) = numbers.split_first()?;
                let count = self.groups.len();
                let name = self.groups.entry(communicator).or_insert(count + 1).to_string();
                if log.graph.groups.iter().rev().all(|group| group.name != name) {
                    log.graph.groups.push(GroupDefinition {
                        name: name.clone(),
                        kind: None,
                        ranks: log.members.get(&communicator)?.clone(),
                    });
                }
                let work = Work::Collective(Box::new(call(name, numbers)?));
                log.open.insert(operation, (thread.begin(&mut log.graph, function, work), communicator));
            }
            "s" | "r" => {
                let [operation, communicator, peer, tag, bytes] =
                    [number()?, number()?, number()?, number()?, number()?];
                // A receive does nothing unless it ends, and only then is its sender known.
                let (name, work) =
                    match self.message(log.members.get(&(communicator as u64))?, communicator as u64, [peer, tag]) {
                        Some(message) if letter == "s" => {
                            ("send", Work::Send(Message { bytes: bytes as u64, ..message }))
                        }
                        _ => ("receive", Work::Nothing),
                    };
                log.open.insert(operation as u64, (thread.begin(&mut log.graph, name, work), communicator as u64));
            }
            "w" => {
                let (node, communicator) = log.open.remove(&(number()? as u64))?;
                let envelope = number().zip(number());
                if let Some(message) =
                    envelope.and_then(|it| self.message(&log.members[&communicator], communicator, it.into()))
                {
                    log.graph.nodes[node as usize].work = Work::Receive(message);
                }
                thread.settle(&mut log.graph);
                thread.after.push(node);
            }
            _ => return None,
        }
        Some(())
    }

    fn message(&mut self, members: &[u32], communicator: u64, [peer, tag]: [i128; 2]) -> Option<Message> {
        let (peer, count) = (*members.get(usize::try_from(peer).ok()?)?, self.tags.len() as u64);
        Some(Message { peer, tag: *self.tags.entry((communicator, tag as i64)).or_insert(count), bytes: 0 })
    }
}

impl Thread {
    /// Gives the computation so far a node, for which all that follows waits.
    fn settle(&mut self, graph: &mut Graph) {
        if self.computed > Span::ZERO {
            let work = Work::Compute { span: std::mem::take(&mut self.computed), on_host: true };
            self.after = vec![graph.add("compute", work, self.after.drain(..))];
        }
    }

    /// Adds an operation. The thread goes on without it, until it waits.
    fn begin(&mut self, graph: &mut Graph, name: &str, work: Work) -> u32 {
        self.settle(graph);
        graph.add(name, work, self.after.iter().copied())
    }
}

fn call(group: String, numbers: &[u64]) -> Option<Call> {
    let (&[kind, root, data_type, op, bytes], counts) = numbers.split_first_chunk()?;
    let params = CollectiveParams::new(Kind::from_code(kind as u8)?, 0);
    Some(Call {
        group: Some(group),
        kind: params.kind,
        bytes: bytes + counts.iter().sum::<u64>(),
        root: params.is_rooted().then_some(root as u32),
        data_type: DataType::from_code(data_type as u8),
        op: Op::from_code(op as u8).filter(|_| params.reduces() && op != 0),
        has_user_op: op == 0,
        counts: counts.to_vec(),
    })
}

/// A send that was cancelled, or whose other end was not recorded, would never end. Gives how many such there were.
fn drop_unpaired(graphs: &mut [Graph]) -> u64 {
    let mut channels = HashMap::<_, [Vec<(usize, usize)>; 2]>::new();
    for (rank, graph) in graphs.iter().enumerate() {
        for (place, node) in graph.nodes.iter().enumerate() {
            match node.work {
                Work::Send(Message { peer, tag, .. }) => {
                    channels.entry((rank, peer as usize, tag)).or_default()[0].push((rank, place))
                }
                Work::Receive(Message { peer, tag, .. }) => {
                    channels.entry((peer as usize, rank, tag)).or_default()[1].push((rank, place))
                }
                _ => {}
            }
        }
    }
    let mut dropped = 0;
    for [sends, receives] in channels.into_values() {
        for (&(rank, place), &(peer, theirs)) in sends.iter().zip(&receives) {
            // Other readers of Chakra expect a receive to have its message's length.
            if let (Work::Send(Message { bytes, .. }), Work::Receive(message)) =
                (graphs[rank].nodes[place].work.clone(), &mut graphs[peer].nodes[theirs].work)
            {
                message.bytes = bytes;
            }
        }
        for &(rank, place) in sends.iter().skip(receives.len()).chain(receives.iter().skip(sends.len())) {
            (graphs[rank].nodes[place].work, dropped) = (Work::Nothing, dropped + 1);
        }
    }
    dropped
}
