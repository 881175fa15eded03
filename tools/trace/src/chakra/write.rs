//! From a graph to a Chakra file.

use prost::Message as _;

use super::records::{Attribute, Metadata, NodeRecord, Operands, Uint64List, Value, node_type};
use super::{GROUPS_NODE, KINDS, ListedGroup, USER_OP};
use crate::{Call, Graph, GroupDefinition, Message, Work};

/// The file of one rank's graph.
pub fn write(graph: &Graph) -> Vec<u8> {
    let mut bytes = Metadata { version: "0.0.4".into() }.encode_length_delimited_to_vec();
    let nodes = graph.nodes.iter().map(|node| {
        let data_dependencies = node.after.iter().map(|&place| graph.nodes[place as usize].id).collect();
        NodeRecord { id: node.id, name: node.name.to_string(), data_dependencies, ..record(&node.work) }
    });
    let unused_id = graph.nodes.iter().map(|node| node.id + 1).max().unwrap_or(0);
    for record in (!graph.groups.is_empty()).then(|| groups(unused_id, &graph.groups)).into_iter().chain(nodes) {
        record.encode_length_delimited(&mut bytes).expect("a vector has room");
    }
    bytes
}

fn groups(id: u64, groups: &[GroupDefinition]) -> NodeRecord {
    let listed = groups.iter().cloned().map(|it| ListedGroup { pg_name: it.name, pg_desc: it.kind, ranks: it.ranks });
    let list = serde_json::to_string(&Vec::from_iter(listed)).expect("names and numbers are JSON");
    let inputs = Some(Operands { values: format!("['{list}']") });
    NodeRecord { id, name: format!("## {GROUPS_NODE} ##"), inputs, ..record(&Work::Nothing) }
}

fn record(work: &Work) -> NodeRecord {
    let message = |peer_name, &Message { peer, tag, bytes }| {
        let size = Value::Int64(bytes as i64);
        vec![(peer_name, Value::Int32(peer as i32)), ("comm_tag", Value::Int32(tag as i32)), ("comm_size", size)]
    };
    let (node_type, mut attributes, duration_us) = match work {
        Work::Nothing => (node_type::METADATA, Vec::new(), 0),
        Work::Compute { span, .. } => {
            (node_type::COMPUTE, vec![("genz_duration_ns", Value::Uint64(span.as_ns()))], (span.as_ns() + 500) / 1000)
        }
        Work::Send(end) => (node_type::SEND, message("comm_dst", end), 0),
        Work::Receive(end) => (node_type::RECEIVE, message("comm_src", end), 0),
        Work::Collective(call) => (node_type::COLLECTIVE, collective(call), 0),
    };
    attributes.push(("is_cpu_op", Value::Bool(matches!(work, Work::Compute { on_host: true, .. }))));
    let attributes =
        attributes.into_iter().map(|(name, value)| Attribute { name: name.into(), value: Some(value) }).collect();
    NodeRecord { node_type, duration_us, attributes, ..NodeRecord::default() }
}

fn collective(call: &Call) -> Vec<(&'static str, Value)> {
    let code = KINDS.iter().position(|&kind| kind == call.kind).expect("a graph has only Chakra's collectives");
    let op = if call.has_user_op { Some(USER_OP) } else { call.op.map(|op| op.name()) };
    let values = [
        ("comm_type", Some(Value::Int64(code as i64))),
        ("comm_size", Some(Value::Int64(call.bytes as i64))),
        ("pg_name", call.group.clone().map(Value::Text)),
        ("genz_root", call.root.map(Value::Uint32)),
        ("genz_type", call.data_type.map(|data_type| Value::Text(data_type.name().into()))),
        ("genz_op", op.map(|op| Value::Text(op.into()))),
        (
            "genz_counts",
            (!call.counts.is_empty()).then(|| Value::Uint64List(Uint64List { values: call.counts.clone() })),
        ),
    ];
    values.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}
