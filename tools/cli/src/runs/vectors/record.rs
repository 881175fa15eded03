//! What happens at one node, as records.

use std::collections::BTreeMap;
use std::sync::Arc;

use genz_capture::to_hex;
use genz_collective::{CollectiveParams, GroupPlan};
use genz_endpoint::Buffer;
use genz_fabric::Time;
use genz_fabric::topology::Topology;
use genz_runtime::plan;
use genz_runtime::tap::Seen;
use serde_json::{Value, json};

pub struct Record {
    pub at: Time,
    pub event: Event,
}

pub enum Event {
    /// With the plan as it is exported, and the node's vertex in it.
    Join {
        exported: Value,
        plan: Arc<GroupPlan>,
        vertex: u32,
    },
    Leave {
        group: u32,
    },
    Stimulus(Vec<u8>),
    Expected(Vec<u8>),
    Post {
        group: u32,
        collective: u32,
        params: CollectiveParams,
        ch: bool,
        input: Vec<u8>,
    },
    /// A result has its responder count.
    Done {
        group: u32,
        collective: u32,
        result: Result<(u32, Vec<u8>), String>,
    },
}

pub struct Recorder {
    pub records: Vec<Record>,
    topology: Arc<Topology>,
    /// By group.
    next_collective: BTreeMap<u32, u32>,
    /// The number of each open collective, by its token.
    open: BTreeMap<u64, u32>,
}

impl Recorder {
    pub fn new(topology: Arc<Topology>) -> Self {
        Self { records: Vec::new(), topology, next_collective: BTreeMap::new(), open: BTreeMap::new() }
    }

    pub fn take(&mut self, at: Time, seen: Seen<'_>) {
        let event = match seen {
            Seen::Joined(plan, vertex) => {
                // After a recovery the numbers go on.
                self.next_collective.entry(plan.id).or_insert(plan.first_collective as u32);
                let exported = plan::document(None, None, vec![plan::group(&self.topology, None, plan)]);
                Event::Join { exported, plan: Arc::clone(plan), vertex }
            }
            Seen::Left(group) => {
                self.next_collective.remove(&group);
                Event::Leave { group }
            }
            Seen::Received(packet) => Event::Stimulus(packet.to_vec()),
            Seen::Sent(packet) => Event::Expected(packet.to_vec()),
            Seen::Posted(post) => {
                let next = self.next_collective.entry(post.group).or_default();
                let collective = std::mem::replace(next, next.wrapping_add(1));
                self.open.insert(post.token, collective);
                Event::Post {
                    group: post.group,
                    collective,
                    params: post.params,
                    ch: post.ch,
                    input: bytes(&post.input),
                }
            }
            Seen::Completed(end) => {
                let Some(collective) = self.open.remove(&end.token) else { return };
                let result = end.result.as_ref().map(|outcome| (outcome.responders, bytes(&end.output)));
                Event::Done { group: end.group, collective, result: result.map_err(ToString::to_string) }
            }
        };
        self.records.push(Record { at, event });
    }
}

impl Event {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Join { .. } => "plan",
            Self::Leave { .. } => "leave",
            Self::Stimulus(_) => "stimulus",
            Self::Expected(_) => "expected",
            Self::Post { .. } => "post",
            Self::Done { .. } => "done",
        }
    }
}

impl Record {
    pub fn json(&self) -> Value {
        let own = match &self.event {
            Event::Join { exported, plan, vertex } => {
                json!({ "version": 1, "node": plan.name(*vertex), "plan": exported })
            }
            Event::Leave { group } => json!({ "group": group }),
            Event::Stimulus(packet) | Event::Expected(packet) => json!({ "hex": to_hex(packet) }),
            Event::Post { group, collective, params, ch, input } => json!({
                "group": group,
                "collective": collective,
                "kind": params.kind,
                "type": params.data_type,
                "op": params.op,
                "filter": params.filter.map(|(filter, _)| filter),
                "reference": params.filter.map(|(_, reference)| to_hex(&reference)),
                "root": params.root,
                "count": params.count,
                "algorithm": params.algorithm,
                "transfer": params.transfer,
                "skew": params.skew,
                "ch": ch,
                "input": to_hex(input),
            }),
            Event::Done { group, collective, result: Ok((responders, output)) } => {
                json!({ "group": group, "collective": collective, "responders": responders, "output": to_hex(output) })
            }
            Event::Done { group, collective, result: Err(error) } => {
                json!({ "group": group, "collective": collective, "error": error })
            }
        };
        let mut json = json!({ "record": self.event.name(), "time_ps": self.at.as_ps() });
        own.as_object().into_iter().flatten().for_each(|(key, value)| json[key] = value.clone());
        json
    }
}

/// Without data, a buffer is all zeros.
fn bytes(buffer: &Buffer) -> Vec<u8> {
    buffer.bytes().map_or_else(|| vec![0; buffer.len()], <[u8]>::to_vec)
}
