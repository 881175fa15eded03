//! From a Chakra file to a graph.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read};
use std::str::FromStr;
use std::sync::Arc;

use flate2::bufread::MultiGzDecoder;
use genz_fabric::{Span, limits};
use prost::Message as _;

use super::records::{Metadata, NodeRecord, Value, node_type};
use super::{GROUPS_NODE, KINDS, ListedGroup, USER_OP};
use crate::graph::describe;
use crate::{Assumption, Call, Graph, GroupDefinition, Message, Node, Notes, Work};

/// The rates that time a computation which has no duration. It takes the longer of the two times.
#[derive(Clone, Copy, Debug)]
pub struct Device {
    /// Operations a second, for `num_ops`.
    pub flops: u64,
    /// Bits a second, for `tensor_size`.
    pub memory_rate: u64,
}

/// A node whose dependencies are still ids.
struct Unresolved {
    node: Node,
    offset: u64,
    control: Vec<u64>,
    data: Vec<u64>,
}

/// Reads one rank's file, gzipped or not. An error says at which byte, counted after unpacking.
pub fn read(input: impl Read, device: Device, notes: &mut Notes) -> Result<Graph, String> {
    let mut input = BufReader::new(input);
    let is_gzipped = input.fill_buf().map_err(|error| error.to_string())?.starts_with(&[0x1f, 0x8b]);
    let mut input: Box<dyn BufRead> =
        if is_gzipped { Box::new(BufReader::new(MultiGzDecoder::new(input))) } else { Box::new(input) };
    let (mut nodes, mut groups, mut names) = (Vec::new(), Vec::new(), HashSet::<Arc<str>>::new());
    let (mut bytes, mut offset) = (Vec::new(), 0);
    loop {
        let at = move |why: String| format!("at offset {offset}: {why}");
        let Some(len) = next_record(&mut input, &mut bytes).map_err(|error| at(error.to_string()))? else { break };
        let record = NodeRecord::decode(&bytes[..]);
        // The metadata comes first, where there is any. It has no field that a node's type could be read from.
        if offset > 0
            || record.as_ref().is_ok_and(|record| record.node_type != 0)
            || Metadata::decode(&bytes[..]).is_err()
        {
            let record = record.map_err(|error| at(format!("the record is damaged, or not Chakra's: {error}")))?;
            let about = |why| at(format!("{}: {why}", describe(record.id, &record.name)));
            limits::TRACE_NODES.check(nodes.len() as u64 + 1).map_err(|error| at(error.to_string()))?;
            if record.name.contains(GROUPS_NODE) {
                groups.extend(listed_groups(&record).map_err(about)?);
            }
            let work = work(&record, device, notes).map_err(about)?;
            let name = names.get(&*record.name).cloned().unwrap_or_else(|| record.name.into());
            names.insert(Arc::clone(&name));
            let node = Node { id: record.id, name, work, after: Vec::new() };
            nodes.push(Unresolved {
                node,
                offset,
                control: record.control_dependencies,
                data: record.data_dependencies,
            });
        }
        offset += len;
    }
    if offset == 0 {
        return Err("at offset 0: the file is empty".into());
    }
    Ok(Graph { groups, ..resolve(nodes, notes)? })
}

/// Fills `bytes` with the next record, and gives how many bytes of the file that took.
fn next_record(input: &mut dyn BufRead, bytes: &mut Vec<u8>) -> io::Result<Option<u64>> {
    bytes.clear();
    while bytes.last().is_none_or(|byte| byte & 0x80 != 0) && bytes.len() < 10 && input.take(1).read_to_end(bytes)? > 0
    {
    }
    if bytes.is_empty() {
        return Ok(None);
    }
    let prefix = bytes.len() as u64;
    let len = prost::encoding::decode_varint(&mut &bytes[..])
        .map_err(|_| io::Error::other("a record's length is cut short or damaged"))?;
    limits::TRACE_RECORD_BYTES.check(len).map_err(|error| io::Error::other(format!("the file is damaged: {error}")))?;
    bytes.clear();
    // The buffer grows with the bytes that come, and not with the length that is claimed.
    match input.take(len).read_to_end(bytes)? as u64 {
        found if found < len => {
            Err(io::Error::other(format!("the file is cut short: a record of {len} bytes has only {found}")))
        }
        _ => Ok(Some(prefix + len)),
    }
}

fn listed_groups(record: &NodeRecord) -> Result<Vec<GroupDefinition>, String> {
    // The list is JSON, inside Python's way of printing a list of one string.
    let values = record.inputs.as_ref().map_or("", |inputs| &inputs.values);
    let Some(list) = values.get(2..values.len().saturating_sub(2)) else { return Ok(Vec::new()) };
    let listed: Vec<ListedGroup> =
        serde_json::from_str(list).map_err(|error| format!("its list of groups cannot be read: {error}"))?;
    let kind = |description: Option<String>| description.filter(|it| !["", "undefined", "default_pg"].contains(&&**it));
    Ok(listed
        .into_iter()
        .map(|it| GroupDefinition { name: it.pg_name, kind: kind(it.pg_desc), ranks: it.ranks })
        .collect())
}

fn work(record: &NodeRecord, device: Device, notes: &mut Notes) -> Result<Work, String> {
    let mut assume = |assumption, work| {
        notes.add(assumption, 1);
        Ok(work)
    };
    let message = |peer| -> Result<Option<Message>, String> {
        let (tag, bytes) =
            (record.number::<i128>("comm_tag")?.unwrap_or(0) as u64, record.number("comm_size")?.unwrap_or(0));
        Ok(record.number(peer)?.map(|peer| Message { peer, tag, bytes }))
    };
    let on_host = record.number::<u8>("is_cpu_op")?.is_some_and(|flag| flag != 0);
    let given = record.number("genz_duration_ns")?.unwrap_or(record.duration_us.saturating_mul(1000));
    let given = Span::from_ps(given.saturating_mul(1000));
    match (record.node_type, record.number::<usize>("comm_type")) {
        (node_type::METADATA, _) => Ok(Work::Nothing),
        (node_type::COMPUTE, _) if given > Span::ZERO || on_host => Ok(Work::Compute { span: given, on_host }),
        (node_type::COMPUTE, _) => match by_rates(record, device)? {
            Span::ZERO => assume(Assumption::NoDuration, Work::Nothing),
            span => assume(Assumption::TimedByRates, Work::Compute { span, on_host }),
        },
        (node_type::LOAD | node_type::STORE, _) => {
            let span = if given > Span::ZERO { given } else { by_rates(record, device)? };
            assume(Assumption::MemoryNode, Work::Compute { span, on_host })
        }
        (node_type::SEND, _) => {
            message("comm_dst")?.map_or_else(|| assume(Assumption::NoPeer, Work::Nothing), |it| Ok(Work::Send(it)))
        }
        (node_type::RECEIVE, _) => {
            message("comm_src")?.map_or_else(|| assume(Assumption::NoPeer, Work::Nothing), |it| Ok(Work::Receive(it)))
        }
        (node_type::COLLECTIVE, code) => match code? {
            Some(code) => Ok(Work::Collective(Box::new(call(record, code)?))),
            None => assume(Assumption::HostWrapper, Work::Compute { span: given, on_host: true }),
        },
        _ => assume(Assumption::UnknownNode, Work::Nothing),
    }
}

fn by_rates(record: &NodeRecord, Device { flops, memory_rate }: Device) -> Result<Span, String> {
    let amount = |name| record.number::<u64>(name).map(|amount| amount.unwrap_or(0) as f64);
    let seconds = (amount("num_ops")? / flops as f64).max(amount("tensor_size")? * 8.0 / memory_rate as f64);
    Ok(Span::from_ps((seconds * 1e12).round() as u64))
}

fn call(record: &NodeRecord, code: usize) -> Result<Call, String> {
    fn parse<T: FromStr<Err: ToString>>(word: Option<String>) -> Result<Option<T>, String> {
        word.map(|word| word.parse().map_err(|error: T::Err| error.to_string())).transpose()
    }
    let op = record.text("genz_op")?;
    Ok(Call {
        group: record.text("pg_name")?.or(record.text("comm_group")?),
        kind: *KINDS.get(code).ok_or_else(|| format!("its comm_type of {code} is no collective"))?,
        bytes: record.number("comm_size")?.unwrap_or(0),
        root: record.number("genz_root")?,
        data_type: parse(record.text("genz_type")?)?,
        has_user_op: op.as_deref() == Some(USER_OP),
        op: parse(op.filter(|op| op != USER_OP))?,
        counts: if let Some(Value::Uint64List(list)) = record.value("genz_counts") {
            list.values.clone()
        } else {
            Vec::new()
        },
    })
}

/// Puts the nodes in order of id, and turns their dependencies into places.
///
/// In a trace from PyTorch, a control dependency is the call that a node was made in, and says nothing of order. Such
/// dependencies are known by their cycles and their absent nodes.
fn resolve(mut nodes: Vec<Unresolved>, notes: &mut Notes) -> Result<Graph, String> {
    nodes.sort_by_key(|it| it.node.id);
    if let Some([_, twin]) = nodes.array_windows().find(|[one, other]| one.node.id == other.node.id) {
        return Err(format!("at offset {}: a second node has the id {}", twin.offset, twin.node.id));
    }
    let ids = Vec::from_iter(nodes.iter().map(|it| it.node.id));
    let places =
        |wanted: &[u64]| Vec::from_iter(wanted.iter().filter_map(|id| Some(ids.binary_search(id).ok()? as u32)));
    let (mut graph, mut data_counts, mut given) = (Graph::default(), Vec::new(), [0; 2]);
    for Unresolved { node, control, data, .. } in nodes {
        let mut after = places(&data);
        data_counts.push(after.len());
        after.extend(places(&control));
        graph.nodes.push(Node { after, ..node });
        given = [given[0] + control.len(), given[1] + data.len()];
    }
    let ([control, data], found_data) = (given, data_counts.iter().sum::<usize>());
    let absent_control = control + found_data - graph.nodes.iter().map(|node| node.after.len()).sum::<usize>();
    notes.add(Assumption::AbsentDependency, data - found_data);
    if control > 0 && data > 0 && absent_control > 0 && graph.order().is_err() {
        graph.nodes.iter_mut().zip(data_counts).for_each(|(node, count)| node.after.truncate(count));
        notes.add(Assumption::ControlDependency, control);
    } else {
        notes.add(Assumption::AbsentDependency, absent_control);
    }
    Ok(graph)
}
