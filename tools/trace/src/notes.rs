//! What a reader of a trace's times should know was ignored or assumed.

use std::collections::BTreeMap;

/// Something that a trace does not say, or says in a way that cannot be followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "the notes describe them")]
pub enum Assumption {
    AbsentDependency,
    ControlDependency,
    UnknownNode,
    MemoryNode,
    HostWrapper,
    NoPeer,
    TimedByRates,
    NoDuration,
    NoRoot,
    EvenRow,
    Alone,
    MovedPeer,
    Buffered,
}

/// How often each assumption was made.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Notes(BTreeMap<Assumption, u64>);

impl Notes {
    /// Counts an assumption so many times.
    pub fn add(&mut self, assumption: Assumption, times: usize) {
        if times > 0 {
            *self.0.entry(assumption).or_default() += times as u64;
        }
    }

    /// How often one was made.
    #[cfg(test)]
    pub(crate) fn count(&self, assumption: Assumption) -> u64 {
        self.0.get(&assumption).copied().unwrap_or(0)
    }

    /// A sentence for each.
    pub fn sentences(&self) -> Vec<String> {
        let words = |assumption| match assumption {
            Assumption::AbsentDependency => "dependencies on nodes that are not in the file were ignored",
            Assumption::ControlDependency => {
                "control dependencies were ignored, since they make cycles and name absent nodes"
            }
            Assumption::UnknownNode => "nodes of an unknown type took no time",
            Assumption::MemoryNode => "loads and stores were taken as computation",
            Assumption::HostWrapper => "collectives with no comm_type were taken as the host's computation",
            Assumption::NoPeer => "sends and receives that name no peer took no time",
            Assumption::TimedByRates => "computations with no duration were timed by `flops` and `memory-rate`",
            Assumption::NoDuration => "computations with no duration and no num_ops took no time",
            Assumption::NoRoot => "collectives that name no root were rooted at their group's first member",
            Assumption::EvenRow => "in all-to-alls whose members differ in size, each sent the same to all",
            Assumption::Alone => "collectives in a group of one, and messages to oneself, took no time",
            Assumption::MovedPeer => "the peers of messages were moved along with the rank",
            Assumption::Buffered => "long sends were buffered, since waiting for their receives would deadlock",
        };
        self.0.iter().map(|(&assumption, times)| format!("{} ({times} in all)", words(assumption))).collect()
    }
}
