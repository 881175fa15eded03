//! Joins the ranks' graphs: each send to its receive, and each collective to all its members.

use std::collections::{BTreeMap, HashMap};

use genz_fabric::limits;
use genz_wire::collective::Kind;

use crate::graph::{describe, describe_cycle};
use crate::groups::GroupTable;
use crate::{
    Action, Assumption, Call, Collective, Graph, GroupDefinition, Message, Notes, Program, Step, StepId, Trace, Work,
};

/// A send of up to this many bytes does not wait for its receive, as in MPI and in the offload engine.
const EAGER_BYTES: u64 = 65_535;

/// Takes the graphs one at a time, so that only one need be in memory.
#[derive(Default)]
pub struct Linker {
    /// What has been ignored or assumed so far.
    pub notes: Notes,
    programs: Vec<Program>,
    table: GroupTable,
    /// By group and serial number.
    meetings: Vec<Vec<Meeting>>,
    /// By sender, receiver and tag: the steps that send, and those that receive.
    channels: BTreeMap<(u32, u32, u64), [Vec<StepId>; 2]>,
    nodes: u64,
}

/// One collective, as the members so far have called it.
struct Meeting {
    /// The first of them, its step and its call.
    first: (u32, StepId, Call),
    /// Of those that have a block: the length of a member's input.
    bytes: u64,
    /// By member, for those whose lengths differ from the first's: the length of its input, and its counts.
    uneven: BTreeMap<u32, (u64, Vec<u64>)>,
}

impl Linker {
    /// For a job of so many ranks, with these groups besides those that its graphs define.
    pub fn new(ranks: u32, groups: Vec<GroupDefinition>) -> Self {
        let mut linker = Self::default();
        linker.table.ranks = ranks;
        linker.table.given = groups.into_iter().map(|group| (group.name.clone(), group)).collect();
        linker
    }

    /// Every rank runs the graph of this one. Its peers and its groups move along with the rank.
    pub fn add_copies(&mut self, model_rank: u32, graph: &Graph) -> Result<(), String> {
        let all = graph.nodes.len() as u64 * u64::from(self.table.ranks);
        limits::TRACE_NODES.check(all).map_err(|error| error.to_string())?;
        self.table.model_rank = Some(model_rank);
        (0..self.table.ranks).try_for_each(|_| self.add(graph))
    }

    /// Adds the next rank's graph.
    pub fn add(&mut self, graph: &Graph) -> Result<(), String> {
        self.nodes += graph.nodes.len() as u64;
        limits::TRACE_NODES.check(self.nodes).map_err(|error| error.to_string())?;
        let words = |place: u32| describe(graph.nodes[place as usize].id, &graph.nodes[place as usize].name);
        let order =
            graph.order().map_err(|cycle| format!("a cycle: {}", describe_cycle(cycle.into_iter().map(words))))?;
        let rank = self.programs.len() as u32;
        self.programs.push(unlinked(graph, &order));
        let own: HashMap<_, _> = graph.groups.iter().map(|group| (&*group.name, group)).collect();
        let mut known = HashMap::new();
        for (step, &place) in (0..).zip(&order) {
            let action = match &graph.nodes[place as usize].work {
                Work::Nothing => Ok(Action::Nothing),
                &Work::Compute { span, on_host } => Ok(Action::Compute { span, on_host }),
                Work::Send(message) => self.add_end(rank, step, message, true),
                Work::Receive(message) => self.add_end(rank, step, message, false),
                Work::Collective(call) => {
                    let name = call.group.as_deref();
                    let find = || self.table.find(rank, name, name.and_then(|name| own.get(name).copied()));
                    let found = known.entry(name).or_insert_with(find).clone();
                    found.and_then(|(group, member)| self.add_call(group, member, (rank, step), call))
                }
            };
            let action = action.map_err(|why| format!("{}: {why}", words(place)))?;
            self.programs[rank as usize].steps[step as usize].action = action;
        }
        Ok(())
    }

    /// Makes sure that nothing is left without its partner, and that the job can run to its end.
    pub fn finish(mut self) -> Result<Trace, String> {
        let mut trace = Trace { programs: self.programs, groups: self.table.groups, ..Trace::default() };
        for ((from, to, tag), [sends, receives]) in self.channels {
            if let Some(&send) = sends.get(receives.len()) {
                return Err(format!(
                    "{} sends to rank {to} with tag {tag}, and is never received",
                    trace.describe(from, send)
                ));
            } else if let Some(&receive) = receives.get(sends.len()) {
                return Err(format!(
                    "{} receives from rank {from} with tag {tag}, and nothing is sent",
                    trace.describe(to, receive)
                ));
            }
            for (send, receive) in sends.into_iter().zip(receives) {
                let sending = &mut trace.programs[from as usize].steps[send as usize].action;
                let Action::Send { bytes, is_buffered, .. } = *sending else {
                    unreachable!("a channel's sends are sends")
                };
                *sending = Action::Send { to, receive, bytes, is_buffered };
                trace.programs[to as usize].steps[receive as usize].action = Action::Receive { from, send, bytes };
            }
        }
        for (number, meetings) in self.meetings.into_iter().enumerate() {
            let group = &trace.groups[number];
            if let Some((rank, steps)) =
                group.ranks.iter().zip(&group.steps).find(|(_, steps)| steps.len() < meetings.len())
            {
                let (other, step, call) = &meetings[steps.len()].first;
                let (node, name, number) = (trace.describe(*other, *step), &group.name, steps.len() + 1);
                return Err(format!(
                    "rank {rank} never enters collective {number} of group {name:?}, the {} of {node}",
                    call.kind
                ));
            }
            let size = group.ranks.len() as u32;
            trace.groups[number].collectives =
                meetings.into_iter().map(|meeting| meeting.agreed(size, &mut self.notes)).collect();
        }
        drop_idle_groups(&mut trace);
        trace.computing = crate::deadlock::rehearse(&mut trace, &mut self.notes)?;
        trace.notes = self.notes.sentences();
        Ok(trace)
    }

    /// The action has no partner until [`Linker::finish`] gives it one.
    fn add_end(&mut self, rank: u32, step: StepId, message: &Message, is_send: bool) -> Result<Action, String> {
        let (Message { mut peer, tag, bytes }, ranks) = (*message, self.table.ranks);
        if let Some(model) = self.table.model_rank {
            peer = (i64::from(peer) - i64::from(model) + i64::from(rank)).rem_euclid(ranks.into()) as u32;
            self.notes.add(Assumption::MovedPeer, 1);
        }
        limits::VECTOR_BYTES.check(bytes).map_err(|error| error.to_string())?;
        if peer >= ranks {
            return Err(format!("its peer is rank {peer}, and there is no file for that rank"));
        } else if peer == rank {
            self.notes.add(Assumption::Alone, usize::from(is_send));
            return Ok(Action::Nothing);
        }
        let channel = if is_send { (rank, peer, tag) } else { (peer, rank, tag) };
        self.channels.entry(channel).or_default()[usize::from(!is_send)].push(step);
        Ok(if is_send {
            Action::Send { to: peer, receive: 0, bytes, is_buffered: bytes <= EAGER_BYTES }
        } else {
            Action::Nothing
        })
    }

    fn add_call(
        &mut self,
        number: u32,
        member: u32,
        (rank, step): (u32, StepId),
        call: &Call,
    ) -> Result<Action, String> {
        self.meetings.resize_with(self.table.groups.len(), Vec::new);
        let (group, meetings) = (&mut self.table.groups[number as usize], &mut self.meetings[number as usize]);
        let size = group.ranks.len();
        let counts = match call.kind {
            Kind::AllToAll => size,
            Kind::Scatter | Kind::Gather | Kind::AllGather | Kind::ReduceScatter => 1,
            _ => 0,
        };
        if !call.counts.is_empty() && call.counts.len() != counts {
            return Err(format!("it has {} counts, and this {} takes {counts}", call.counts.len(), call.kind));
        } else if let Some(root) = call.root.filter(|&root| root as usize >= size) {
            return Err(format!("its root is member {root}, and group {:?} has {size}", group.name));
        } else if size == 1 {
            self.notes.add(Assumption::Alone, 1);
            return Ok(Action::Nothing);
        }
        let serial = group.steps[member as usize].len();
        group.steps[member as usize].push(step);
        if serial == meetings.len() {
            meetings.push(Meeting { first: (rank, step, call.clone()), bytes: call.bytes, uneven: BTreeMap::new() });
        } else if !meetings[serial].admit(member, call) {
            let (other, step, theirs) = &meetings[serial].first;
            let Step { id, name, .. } = &self.programs[*other as usize].steps[*step as usize];
            let (ours, theirs, node) = (summary(call), summary(theirs), describe(*id, name));
            return Err(format!(
                "ranks enter the collectives of group {:?} in different orders, or disagree: number {} is {ours} at rank \
                 {rank}, and {theirs} at rank {other}, in its {node}",
                group.name,
                serial + 1
            ));
        }
        Ok(Action::Collective { group: number, serial: serial as u32 })
    }
}

impl Meeting {
    /// Takes another member's call, if it is the same collective.
    fn admit(&mut self, member: u32, call: &Call) -> bool {
        let first = &self.first.2;
        let form = |call: &Call| (call.kind, call.root, call.data_type, call.op, call.has_user_op, call.counts.len());
        let is_rooted_source = matches!(call.kind, Kind::Broadcast | Kind::Scatter);
        let sizes_agree = match call.kind {
            _ if call.kind == Kind::AllToAll || !call.counts.is_empty() => {
                if (call.bytes, &call.counts) != (first.bytes, &first.counts) {
                    self.uneven.insert(member, (call.bytes, call.counts.clone()));
                }
                true
            }
            Kind::Barrier => true,
            // Only the root has an input, though the others may state its length.
            _ => call.bytes == self.bytes || (is_rooted_source && call.bytes.min(self.bytes) == 0),
        };
        self.bytes = self.bytes.max(call.bytes);
        sizes_agree && form(call) == form(first)
    }

    fn agreed(self, size: u32, notes: &mut Notes) -> Collective {
        let Call { kind, root, data_type, op, has_user_op, bytes, counts, .. } = self.first.2;
        let is_rooted = matches!(kind, Kind::Broadcast | Kind::Scatter | Kind::Gather | Kind::Reduce);
        notes.add(Assumption::NoRoot, usize::from(is_rooted && root.is_none()));
        notes.add(Assumption::EvenRow, usize::from(counts.is_empty() && !self.uneven.is_empty()));
        let first = (bytes, counts);
        let row = |member| match self.uneven.get(&member).unwrap_or(&first) {
            (bytes, counts) if counts.is_empty() => vec![bytes.div_ceil(size.into()); size as usize],
            (_, counts) => counts.clone(),
        };
        let is_even = self.uneven.is_empty() && first.1.iter().all(|count| *count == first.1[0]);
        let block_bytes = match (kind, first.1.first()) {
            (_, Some(&count)) => count,
            (Kind::Scatter | Kind::ReduceScatter | Kind::AllToAll, None) => self.bytes.div_ceil(size.into()),
            _ => self.bytes,
        };
        let counts = if is_even { Vec::new() } else { (0..size).flat_map(row).collect() };
        Collective { kind, block_bytes, counts, root: root.unwrap_or(0), data_type, op, has_user_op }
    }
}

/// A graph's nodes in this order, with their dependencies and no actions yet.
fn unlinked(graph: &Graph, order: &[u32]) -> Program {
    let mut steps_of = vec![0; order.len()];
    (0..).zip(order).for_each(|(step, &place)| steps_of[place as usize] = step);
    let mut edges = Vec::new();
    for (node, &step) in graph.nodes.iter().zip(&steps_of) {
        edges.extend(node.after.iter().map(|&earlier| (steps_of[earlier as usize], step)));
    }
    edges.sort_unstable();
    let edge_at = |step: StepId| edges.partition_point(|&(from, _)| from < step) as u32;
    let step = |(step, &place): (StepId, &u32)| {
        let node = &graph.nodes[place as usize];
        let (needs, successors) = (node.after.len() as u32, edge_at(step)..edge_at(step + 1));
        Step { id: node.id, name: node.name.clone(), action: Action::Nothing, needs, successors }
    };
    Program { steps: (0..).zip(order).map(step).collect(), successors: edges.iter().map(|&(_, to)| to).collect() }
}

/// Groups of one have no collectives, and need nothing of the fabric.
fn drop_idle_groups(trace: &mut Trace) {
    trace.groups.retain(|group| !group.collectives.is_empty());
    for (number, group) in (0..).zip(&trace.groups) {
        for (&rank, steps) in group.ranks.iter().zip(&group.steps) {
            for (serial, &step) in (0..).zip(steps) {
                trace.programs[rank as usize].steps[step as usize].action =
                    Action::Collective { group: number, serial };
            }
        }
    }
}

fn summary(call: &Call) -> String {
    let root = call.root.map(|root| format!(" with root {root}"));
    let element = call.data_type.map(|data_type| format!(" of {data_type}"));
    let op = call.op.map(|op| format!(" by {op}"));
    let details: String = [element, op, root].into_iter().flatten().collect();
    format!("{} of {} bytes{details}", call.kind, call.bytes)
}
