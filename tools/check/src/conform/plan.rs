//! A group as `genz plan` exports it. Conformance reads the promised JSON, as someone else's node would.

use std::collections::BTreeSet;

use genz_wire::GlobalId;
use genz_wire::frame::Mac;
use serde::Deserialize;

/// The groups of one fabric.
#[derive(Clone, Debug, Deserialize)]
pub struct Plans {
    version: u32,
    /// The most packets that a node takes in one frame, if that is limited.
    #[serde(default)]
    pub packets_per_frame: Option<u32>,
    /// In the order of the scenario.
    pub groups: Vec<ExportedGroup>,
}

/// One group.
#[derive(Clone, Debug, Deserialize)]
#[allow(missing_docs, reason = "docs/protocol.md defines the plan's fields")]
pub struct ExportedGroup {
    #[serde(default)]
    pub name: Option<String>,
    pub id: u32,
    pub epoch: u16,
    pub akey: u8,
    pub window: u32,
    pub lanes: u32,
    pub first_collective: u64,
    pub poll_ns: u64,
    pub give_up_ns: Option<u64>,
    pub timeout_ns: Option<u64>,
    #[serde(default)]
    pub multicast: u32,
    #[serde(default)]
    pub skewed: bool,
    #[serde(default)]
    pub encapsulate: bool,
    pub members: Vec<ExportedVertex>,
    pub accelerators: Vec<ExportedVertex>,
}

/// A member or an accelerator. Neighbours are named by node.
#[derive(Clone, Debug, Deserialize)]
#[allow(missing_docs, reason = "docs/protocol.md defines the plan's fields")]
pub struct ExportedVertex {
    pub node: String,
    pub sid: u16,
    pub cid: u16,
    #[serde(deserialize_with = "mac")]
    pub mac: Mac,
    #[serde(deserialize_with = "mac")]
    pub switch_mac: Mac,
    pub context: u32,
    pub parent: Option<String>,
    pub children: Vec<String>,
}

impl Plans {
    /// Reads and checks the output of `genz plan`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let plans: Self =
            serde_json::from_str(text).map_err(|error| format!("it is not what `genz plan` writes: {error}"))?;
        if plans.version != 1 {
            return Err(format!("it is a plan of version {}, and this program reads version 1", plans.version));
        }
        plans.groups.iter().try_for_each(|plan| plan.check().map_err(|why| format!("group {}: {why}", plan.id)))?;
        Ok(plans)
    }
}

impl ExportedGroup {
    /// Members by rank, then accelerators.
    pub fn vertices(&self) -> impl Iterator<Item = &ExportedVertex> {
        self.members.iter().chain(&self.accelerators)
    }

    /// The vertex that this node plays, in any case.
    pub fn find(&self, node: &str) -> Option<&ExportedVertex> {
        self.vertices().find(|vertex| vertex.node.eq_ignore_ascii_case(node))
    }

    /// The names of `vertex` and of all below it, each once even if the plan has a cycle.
    pub fn subtree<'a>(&'a self, vertex: &'a ExportedVertex) -> BTreeSet<&'a str> {
        let (mut seen, mut pending) = (BTreeSet::new(), vec![vertex.node.as_str()]);
        while let Some(node) = pending.pop() {
            if let (true, Some(inner)) = (seen.insert(node), self.accelerators.iter().find(|inner| inner.node == node))
            {
                pending.extend(inner.children.iter().map(String::as_str));
            }
        }
        seen
    }

    fn check(&self) -> Result<(), String> {
        let names: BTreeSet<&String> = self.vertices().map(|vertex| &vertex.node).collect();
        let mut named = self.vertices().flat_map(|vertex| vertex.parent.iter().chain(&vertex.children));
        match named.find(|name| !names.contains(name)) {
            Some(name) => Err(format!("{name:?} is a parent or a child, but not a member or an accelerator")),
            None if !(1..=2048).contains(&self.window) || self.lanes == 0 => {
                Err("its window must be from 1 to 2048, and it needs a lane".to_owned())
            }
            None => Ok(()),
        }
    }
}

impl ExportedVertex {
    /// Its id on the wire.
    pub fn address(&self) -> GlobalId {
        GlobalId::new(self.sid, self.cid)
    }
}

fn mac<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Mac, D::Error> {
    let bytes = genz_capture::from_hex(&String::deserialize(deserializer)?).ok();
    bytes
        .and_then(|bytes| bytes.try_into().ok())
        .ok_or_else(|| serde::de::Error::custom("a MAC address is six bytes of hex"))
}
