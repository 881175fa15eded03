//! One node's place in a group, picked out of an exported plan so that a test bench needs no JSON parser.

use genz_wire::GlobalId;
use serde::Deserialize;

/// What one node needs to know of a group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields without a comment are named as in the plan")]
pub struct Join {
    pub group: u32,
    pub epoch: u16,
    pub akey: u8,
    pub window: u32,
    pub lanes: u32,
    /// Its low 32 bits, as on the wire.
    pub first_collective: u32,
    pub poll_ns: u64,
    pub give_up_ns: u64,
    pub timeout_ns: u64,
    /// The number of members.
    pub size: u32,
    /// `None` for an accelerator.
    pub rank: Option<u32>,
    /// The node's own id on the wire.
    pub address: GlobalId,
    /// The group's context on the node.
    pub context: u32,
    /// `None` at the tree root.
    pub parent: Option<Neighbour>,
    /// In the order in which their data is combined.
    pub children: Vec<Neighbour>,
}

/// A node's parent or child.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Neighbour {
    /// Its id on the wire.
    pub address: GlobalId,
    /// The group's context there.
    pub context: u32,
}

#[derive(Deserialize)]
struct Plans {
    groups: Vec<Group>,
}

#[derive(Deserialize)]
struct Group {
    id: u32,
    epoch: u16,
    akey: u8,
    window: u32,
    lanes: u32,
    first_collective: u64,
    poll_ns: u64,
    give_up_ns: u64,
    timeout_ns: u64,
    members: Vec<Vertex>,
    accelerators: Vec<Vertex>,
}

#[derive(Deserialize)]
struct Vertex {
    node: String,
    rank: Option<u32>,
    sid: u16,
    cid: u16,
    context: u32,
    parent: Option<String>,
    children: Vec<String>,
}

impl Join {
    /// The node's place in each group that it is in.
    pub(super) fn all(plans: &serde_json::Value, node: &str) -> Result<Vec<Self>, String> {
        let plans = Plans::deserialize(plans).map_err(|error| error.to_string())?;
        plans.groups.iter().filter_map(|group| Some(group.join(group.find(node)?))).collect()
    }
}

impl Group {
    fn find(&self, node: &str) -> Option<&Vertex> {
        self.members.iter().chain(&self.accelerators).find(|vertex| vertex.node.eq_ignore_ascii_case(node))
    }

    fn join(&self, own: &Vertex) -> Result<Join, String> {
        let neighbour = |name: &String| match self.find(name) {
            Some(&Vertex { sid, cid, context, .. }) => Ok(Neighbour { address: GlobalId::new(sid, cid), context }),
            None => Err(format!("{name:?} is a parent or a child, but not a member or an accelerator")),
        };
        Ok(Join {
            group: self.id,
            epoch: self.epoch,
            akey: self.akey,
            window: self.window,
            lanes: self.lanes,
            first_collective: self.first_collective as u32,
            poll_ns: self.poll_ns,
            give_up_ns: self.give_up_ns,
            timeout_ns: self.timeout_ns,
            size: self.members.len() as u32,
            rank: own.rank,
            address: GlobalId::new(own.sid, own.cid),
            context: own.context,
            parent: own.parent.as_ref().map(neighbour).transpose()?,
            children: own.children.iter().map(neighbour).collect::<Result<_, _>>()?,
        })
    }
}
