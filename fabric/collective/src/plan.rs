//! A group as every one of its nodes knows it.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use genz_fabric::NodeId;
use genz_fabric::topology::Topology;
use genz_wire::collective::{Acked, Cause, CauseCode, Head};
use genz_wire::{GlobalId, Header};
use serde::{Deserialize, Serialize};

use crate::handover::{Handover, Resumption};
use crate::{NO_RANK, RankSet, Timers};

/// A group: its members, the tree that spans them, and what they have agreed to use.
///
/// The tree's vertices are numbered: first the members by rank, then the accelerators. Without accelerators the
/// members themselves form the tree, which then carries only control messages.
#[derive(Debug, Serialize, Deserialize)]
pub struct GroupPlan {
    /// The Collective Group ID.
    pub id: u32,
    /// Tells this group from an earlier one with the same id, and from itself before a recovery.
    pub epoch: u16,
    /// The access key of all its packets.
    pub akey: u8,
    /// Its multicast address.
    pub multicast: GlobalId,
    /// By rank.
    pub members: Vec<Vertex>,
    /// The tree root first.
    pub accelerators: Vec<Vertex>,
    /// The name of each vertex's node, for reports and logs.
    pub names: Vec<String>,
    /// Segments of one collective that may be unanswered at once.
    pub window: u32,
    /// Collectives that run at once, which is also how far a member may fall behind a skewed collective.
    pub lanes: u32,
    /// Whether the accelerators hold a second set of lanes, for skewed collectives.
    pub skewed: bool,
    /// Whether members start out not knowing their accelerator, and reach it by multicast encapsulation.
    pub encapsulate: bool,
    /// The number of the group's first collective.
    pub first_collective: u64,
    /// When to poll, and when to give up.
    pub timers: Timers,
    /// How its members send messages to each other.
    pub messages: MessageTuning,
    /// How many sets of lanes hold slots: one for waiting collectives, one for skewed ones, or none.
    pub banks: u32,
    /// Whether its slots are so few that a host algorithm would be faster.
    pub is_starved: bool,
    /// Its subgroups, if its all-reduces can use several trees.
    pub split: Option<Arc<Split>>,
    /// Whether it is one of those. Its collectives then have the numbers of the whole group's, and no program posts them.
    pub is_subgroup: bool,
    /// Why it has fewer accelerators or slots than it asked for.
    pub shortfall: Option<String>,
    /// Whether members keep what they need to finish their collectives under another plan (P24).
    pub recover: bool,
    /// What it takes over, if it replaces an earlier plan of the same group.
    pub handover: Option<Handover>,
    /// What one rank has worked out from the plan and the others can use.
    #[serde(skip)]
    pub shared: PlanCache,
}

/// How an all-reduce is shared among several trees (P27).
///
/// The vector is cut into a share for each subgroup. Each team sums share `j` at its member `j % len`, and those members
/// are subgroup `j`. Teams are servers, or else single members, whose subgroups then differ only in their trees.
#[derive(Debug, Serialize, Deserialize)]
pub struct Split {
    /// Ranks.
    pub teams: Vec<Vec<u32>>,
    /// As they were first planned.
    pub subgroups: Vec<Arc<GroupPlan>>,
    /// With teams of one, the shortest vector that is shared out.
    pub striped_bytes: Option<usize>,
}

/// What suits a group's messages, and its other traffic that takes no slots, to the fabric.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct MessageTuning {
    /// Packets that may be unanswered at once, if not as many as the group's window.
    pub window: Option<u32>,
    /// How many times the eager limit an algorithm's message may send unasked, so as to fill a long, fast link.
    pub eager_scale: u32,
    /// How many bytes a member's link carries in the time that one message costs it. Pipelines size their tiles by it.
    pub cost_bytes: u32,
    /// Whether a long all-to-all goes as messages, which take every path, and not along the one tree.
    pub carries_all_to_all: bool,
    /// Whether to tell the switches when a flow has nothing in flight, so that they may move it.
    pub is_adaptive: bool,
}

/// A member or an accelerator, and its place in the tree.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vertex {
    /// The node that plays it.
    pub node: NodeId,
    /// That node's id on the wire.
    pub address: GlobalId,
    /// The group's context on that node.
    pub context: u32,
    /// The node's port that the tree uses.
    pub port: u8,
    /// None at the tree root.
    pub parent: Option<u32>,
    /// In the order in which their data is combined, which is also the order of their addresses.
    pub children: Vec<u32>,
}

/// A small cache of values made from a plan, keyed by value and type.
#[derive(Debug, Default)]
pub struct PlanCache {
    values: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
    ranks: OnceLock<BTreeMap<GlobalId, u32>>,
}

impl GroupPlan {
    /// The number of members.
    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    /// Whether accelerators serve it.
    pub fn is_accelerated(&self) -> bool {
        !self.accelerators.is_empty()
    }

    /// Its subgroups, as they were first planned.
    pub fn subgroups(&self) -> impl Iterator<Item = &Arc<GroupPlan>> {
        self.split.iter().flat_map(|split| &split.subgroups)
    }

    /// Slots that it holds on each of its accelerators.
    pub fn slots(&self) -> u32 {
        self.window.saturating_mul(self.lanes * self.banks)
    }

    /// The window of traffic that takes no slots.
    #[inline]
    pub fn message_window(&self) -> u32 {
        self.messages.window.unwrap_or(self.window)
    }

    /// Members, then accelerators, each with its number.
    pub fn vertices(&self) -> impl Iterator<Item = (u32, &Vertex)> {
        (0..).zip(self.members.iter().chain(&self.accelerators))
    }

    /// The vertex with this number.
    #[inline]
    pub fn vertex(&self, vertex: u32) -> &Vertex {
        let index = vertex as usize;
        self.members.get(index).unwrap_or_else(|| &self.accelerators[index - self.members.len()])
    }

    /// The name of the node that plays `vertex`.
    pub fn name(&self, vertex: u32) -> &str {
        &self.names[vertex as usize]
    }

    /// The rank of the member with this address. The index is made on first use, and shared within a process.
    pub fn rank_at(&self, address: GlobalId) -> Option<u32> {
        let index = || self.members.iter().map(|member| member.address).zip(0..).collect();
        self.shared.ranks.get_or_init(index).get(&address).copied()
    }

    /// A set of its ranks. The members of a large group make it once for each `key`, and share its memory.
    pub fn shared_set<K>(&self, key: impl FnOnce() -> K, make: impl FnOnce() -> RankSet) -> RankSet
    where
        K: PartialEq + Send + Sync + 'static,
    {
        if self.size() <= 1024 { make() } else { RankSet::clone(&self.shared.get(key(), || make().into_shared())) }
    }

    /// The neighbour of `vertex` that has this address.
    #[inline]
    pub fn neighbour(&self, vertex: u32, address: GlobalId) -> Option<Peer> {
        let Vertex { parent, children, .. } = self.vertex(vertex);
        match children.binary_search_by_key(&address, |&child| self.vertex(child).address) {
            Ok(position) => Some(Peer::Child(position as u32)),
            Err(_) => parent.filter(|&parent| self.vertex(parent).address == address).map(|_| Peer::Parent),
        }
    }

    /// Every neighbour of `vertex`: its children, then its parent.
    pub fn neighbours(&self, vertex: u32) -> impl Iterator<Item = Peer> + use<> {
        let Vertex { parent, children, .. } = self.vertex(vertex);
        (0..children.len() as u32).map(Peer::Child).chain(parent.map(|_| Peer::Parent))
    }

    /// The number of the vertex that is `peer` to `vertex`. The tree root stands for its own parent.
    #[inline]
    pub fn peer(&self, vertex: u32, peer: Peer) -> u32 {
        match peer {
            Peer::Parent => self.vertex(vertex).parent.unwrap_or(vertex),
            Peer::Child(position) => self.vertex(vertex).children[position as usize],
        }
    }

    /// How a collective that was begun under an earlier plan goes on.
    pub fn resumption(&self, collective: u64) -> Option<&Resumption> {
        self.handover.as_ref()?.resumed.get(&collective)
    }

    /// The first member at or below `vertex`.
    pub fn member_below(&self, mut vertex: u32) -> u32 {
        while vertex >= self.size() {
            vertex = self.vertex(vertex).children[0];
        }
        vertex
    }

    /// The neighbour of `vertex` on the way to another member.
    pub fn towards(&self, vertex: u32, rank: u32) -> Peer {
        let mut below = self.vertex(rank);
        while let Some(parent) = below.parent {
            if parent == vertex {
                return self.neighbour(vertex, below.address).unwrap_or(Peer::Parent);
            }
            below = self.vertex(parent);
        }
        Peer::Parent
    }

    /// A cause that concerns `vertex`.
    pub fn cause(&self, code: CauseCode, vertex: u32) -> Cause {
        let rank = if vertex < self.size() { vertex } else { NO_RANK };
        Cause { code, rank, node: self.vertex(vertex).address, ..Cause::default() }
    }

    /// One line of a status report: for which vertices `collective` waits.
    pub fn describe_wait(&self, collective: u64, vertices: impl IntoIterator<Item = u32>) -> String {
        const NAMED: usize = 8;
        let name = |vertex: u32| match self.name(vertex) {
            name if vertex < self.size() => format!("rank {vertex} ({name})"),
            name => name.to_owned(),
        };
        let mut vertices = vertices.into_iter();
        let mut names: Vec<String> = vertices.by_ref().take(NAMED).map(name).collect();
        names.extend(Some(vertices.count()).filter(|&more| more > 0).map(|more| format!("{more} more")));
        format!("collective {collective} of group {} waits for {}", self.id, names.join(", "))
    }

    /// Makes `head` a packet of this group from `vertex` to `peer`.
    #[inline]
    pub fn address(&self, head: &mut Head, vertex: u32, peer: Peer) {
        let (from, to) = (self.vertex(vertex), self.vertex(self.peer(vertex, peer)));
        // The tag is only the low bits of the packet's identity; nothing is matched on it (P2).
        let tag = (head.segment.wrapping_add(head.collective << 6) & 0xfff) as u16;
        head.header = Header { akey: self.akey, tag, ecn: head.header.ecn, ..Header::new(from.address, to.address) };
        (head.reqctxid, head.rspctxid) =
            if head.response { (to.context, from.context) } else { (from.context, to.context) };
        (head.group, head.epoch) = (self.id, self.epoch);
    }

    /// The neighbour that sent `head` to `vertex`, if its source, contexts, group, epoch and key are all right (P1).
    #[inline]
    pub fn admit(&self, head: &Head, vertex: u32) -> Option<Peer> {
        let peer = self.neighbour(vertex, head.header.src)?;
        let (here, there) = (self.vertex(vertex), self.vertex(self.peer(vertex, peer)));
        let contexts = if head.response { (head.reqctxid, head.rspctxid) } else { (head.rspctxid, head.reqctxid) };
        let right = contexts == (here.context, there.context)
            && (head.group, head.epoch, head.header.akey) == (self.id, self.epoch, self.akey)
            && head.header.dst == here.address
            && head.route.is_none_or(|route| route.target < self.size() && route.origin < self.size());
        right.then_some(peer)
    }

    /// The neighbour that sent an acknowledgment to `vertex`, if it belongs to this group (P1).
    pub fn admit_ack(&self, header: &Header, acked: &Acked, vertex: u32) -> Option<Peer> {
        let right = (acked.group, acked.epoch, header.akey) == (self.id, self.epoch, self.akey);
        self.neighbour(vertex, header.src).filter(|_| right)
    }
}

impl Vertex {
    /// The switch at its port.
    pub fn switch(&self, topology: &Topology) -> NodeId {
        topology.ports(self.node)[usize::from(self.port)].peer
    }
}

/// A neighbour in a group's tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    /// By its position among the children.
    Child(u32),
    /// The next vertex towards the tree root.
    Parent,
}

/// The context that a collective packet is for.
#[inline]
pub fn destination_context(head: &Head) -> u32 {
    if head.response { head.reqctxid } else { head.rspctxid }
}

/// The full number of a collective, from the 32 bits on the wire and a number known to be near it (P2).
#[inline]
pub fn unwrap_collective(wire: u32, near: u64) -> Option<u64> {
    near.checked_add_signed(wire.wrapping_sub(near as u32).cast_signed().into())
}

impl PlanCache {
    /// Values kept; the oldest goes first.
    const CAPACITY: usize = 32;

    /// The value for `key`, made now unless it is remembered.
    pub fn get<K, V>(&self, key: K, make: impl FnOnce() -> V) -> Arc<V>
    where
        K: PartialEq + Send + Sync + 'static,
        V: Send + Sync + 'static,
    {
        let entries = || self.values.lock().unwrap_or_else(PoisonError::into_inner);
        let found = entries().iter().find_map(|entry| match entry.downcast_ref::<(K, Arc<V>)>() {
            Some((known, value)) if *known == key => Some(Arc::clone(value)),
            _ => None,
        });
        // The lock is not held here, so `make` may use the cache too.
        found.unwrap_or_else(|| {
            let value = Arc::new(make());
            let mut entries = entries();
            if entries.len() == Self::CAPACITY {
                entries.remove(0);
            }
            entries.push(Arc::new((key, Arc::clone(&value))));
            value
        })
    }
}
