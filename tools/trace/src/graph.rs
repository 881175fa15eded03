//! One rank's part in a job, before it has been matched with the others'.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use genz_fabric::Span;
use genz_wire::collective::{DataType, Kind, Op};

/// What one rank does, and what must come before what.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    /// Where their dependencies leave a choice, earlier ones go first.
    pub nodes: Vec<Node>,
    /// The process groups that the rank knows of.
    pub groups: Vec<GroupDefinition>,
}

/// One thing to do.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// What its file calls it.
    pub id: u64,
    /// What people call it.
    pub name: Arc<str>,
    /// What it is.
    pub work: Work,
    /// The nodes that must have ended first, by their places in the graph.
    pub after: Vec<u32>,
}

/// What a node does.
#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    /// It only passes its dependencies on.
    Nothing,
    /// A rank runs one computation on its device and one on its host at a time.
    Compute {
        /// How long it takes.
        span: Span,
        /// Whether it is the host's.
        on_host: bool,
    },
    /// The nth send to a peer with a tag pairs with that peer's nth receive from this rank with that tag.
    Send(Message),
    /// It gets as many bytes as were sent.
    Receive(Message),
    /// The members of a group pair their collectives in order.
    Collective(Box<Call>),
}

/// One end of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// The rank at the other end.
    pub peer: u32,
    /// What both ends call it.
    pub tag: u64,
    /// Its length.
    pub bytes: u64,
}

/// A collective, as one member calls it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Call {
    /// The group's name. `None` is everyone.
    pub group: Option<String>,
    /// Which collective.
    pub kind: Kind,
    /// The length of this member's input.
    pub bytes: u64,
    /// A place in the group.
    pub root: Option<u32>,
    /// The type of an element, if it is known.
    pub data_type: Option<DataType>,
    /// The operator, if it is known.
    pub op: Option<Op>,
    /// Whether its operator is the program's own, which no accelerator could run.
    pub has_user_op: bool,
    /// Where blocks differ in length: the bytes of this member's own or, in an all-to-all, of the one for each member.
    pub counts: Vec<u64>,
}

/// A process group, as a file defines it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GroupDefinition {
    /// What collectives call it.
    pub name: String,
    /// What it is for, such as `dp`.
    pub kind: Option<String>,
    /// Its members, in order. Empty is everyone.
    pub ranks: Vec<u32>,
}

impl Graph {
    /// Adds a node that comes after these, and gives its place.
    pub fn add(&mut self, name: impl Into<Arc<str>>, work: Work, after: impl IntoIterator<Item = u32>) -> u32 {
        let place = self.nodes.len() as u32;
        self.nodes.push(Node { id: place.into(), name: name.into(), work, after: after.into_iter().collect() });
        place
    }

    /// The nodes in an order that keeps their dependencies. The error is a cycle, in which each waits for the next.
    pub(crate) fn order(&self) -> Result<Vec<u32>, Vec<u32>> {
        let mut waits = Vec::from_iter(self.nodes.iter().map(|node| node.after.len()));
        let mut next = vec![Vec::new(); self.nodes.len()];
        for (place, node) in (0..).zip(&self.nodes) {
            node.after.iter().for_each(|&earlier| next[earlier as usize].push(place));
        }
        let mut ready = BinaryHeap::from_iter(
            (0u32..).zip(&waits).filter(|(_, waits)| **waits == 0).map(|(place, _)| Reverse(place)),
        );
        let mut order = Vec::with_capacity(self.nodes.len());
        while let Some(Reverse(place)) = ready.pop() {
            order.push(place);
            for &later in &next[place as usize] {
                waits[later as usize] -= 1;
                ready.extend((waits[later as usize] == 0).then_some(Reverse(later)));
            }
        }
        let Some(stuck) = waits.iter().position(|&waits| waits > 0) else { return Ok(order) };
        let awaited = |&place: &u32| {
            let mut after = self.nodes[place as usize].after.iter().copied();
            after.find(|&earlier| waits[earlier as usize] > 0).expect("a node that is stuck waits for another")
        };
        Err(find_cycle(stuck as u32, awaited))
    }
}

/// The cycle that one comes to by following `next` from `start`.
pub(crate) fn find_cycle<T: Copy + Ord>(start: T, next: impl Fn(&T) -> T) -> Vec<T> {
    let (mut seen, mut path, mut at) = (std::collections::BTreeSet::new(), Vec::new(), start);
    while seen.insert(at) {
        path.push(at);
        at = next(&at);
    }
    path.split_off(path.iter().position(|&earlier| earlier == at).expect("it has been seen"))
}

/// A node in a message to the user.
pub(crate) fn describe(id: u64, name: &str) -> String {
    match String::from_iter(name.chars().take(60)) {
        name if name.is_empty() => format!("node {id}"),
        name => format!("node {id} {name:?}"),
    }
}

/// A cycle in words. Of a long one it gives the beginning.
pub(crate) fn describe_cycle(cycle: impl ExactSizeIterator<Item = String>) -> String {
    const SHOWN: usize = 8;
    let (len, mut words) = (cycle.len(), Vec::from_iter(cycle.take(SHOWN)));
    words.push(if len > SHOWN {
        format!("{} more, and the last for the first", len - SHOWN)
    } else {
        "the first".into()
    });
    let (first, rest) = words.split_first().expect("one was just added");
    format!("{first} waits for {}", rest.join(", which waits for "))
}
