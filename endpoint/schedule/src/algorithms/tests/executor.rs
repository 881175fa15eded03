//! Runs a group's schedules with no network and no time, taking whatever can happen next in a random order.

use std::collections::{BTreeMap, VecDeque};

use genz_fabric::rng::Rng;
use genz_reduce::Reduction;

use crate::{Action, Area, Region, Schedule};

/// One rank's schedule and buffers.
pub struct Rank {
    pub schedule: Schedule,
    pub input: Vec<u8>,
    pub partial: Vec<u8>,
    pub output_bytes: usize,
}

/// Gives each rank's output. Panics if the schedules deadlock, leave a message over, or break a promise.
pub fn execute(ranks: Vec<Rank>, reduction: Reduction, rng: &mut Rng) -> Vec<Vec<u8>> {
    let size = ranks.len();
    let mut machines: Vec<Machine> = ranks.into_iter().map(|rank| Machine::new(rank, size)).collect();
    // A step is taken from here once to start it and once to complete it, and again if its message has come.
    let mut agenda: Vec<(usize, usize)> = Vec::new();
    for (rank, machine) in machines.iter().enumerate() {
        agenda.extend((0..machine.states.len()).map(|step| (rank, step)));
    }
    let mut mail: BTreeMap<Envelope, VecDeque<Vec<u8>>> = BTreeMap::new();
    let mut posted: BTreeMap<Envelope, usize> = BTreeMap::new();
    while !agenda.is_empty() {
        let (rank, step) = agenda.swap_remove(rng.below(agenda.len() as u64) as usize);
        let machine = &mut machines[rank];
        let action = machine.schedule.steps[step].action;
        match machine.states[step] {
            State::Waiting if machine.is_ready(step) => {
                machine.start(step);
                if let Some(envelope) = Envelope::wanted(rank, action) {
                    assert_eq!(posted.insert(envelope, step), None, "rank {rank} has two receives alike");
                }
                agenda.push((rank, step));
            }
            State::Started => {
                let message = match Envelope::wanted(rank, action) {
                    Some(envelope) => mail.get_mut(&envelope).and_then(VecDeque::pop_front),
                    None => Some(Vec::new()),
                };
                let Some(message) = message else { continue };
                let sent = machine.complete(step, message, reduction);
                for envelope in Envelope::sent(rank, action, size) {
                    if !envelope.multicast || rng.chance(0.6) {
                        mail.entry(envelope).or_default().push_back(sent.clone());
                        agenda.extend(posted.get(&envelope).map(|&receive| (envelope.to, receive)));
                    }
                }
            }
            _ => continue,
        }
        agenda.extend(machine.dependants[step].iter().map(|&other| (rank, other)));
    }
    assert!(mail.iter().all(|(envelope, left)| envelope.multicast || left.is_empty()), "a message was never received");
    machines.into_iter().map(Machine::finish).collect()
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Envelope {
    from: usize,
    to: usize,
    tag: u32,
    multicast: bool,
}

impl Envelope {
    fn wanted(to: usize, action: Action) -> Option<Self> {
        match action {
            Action::Recv { from, tag, .. } => Some(Self { from: from? as usize, to, tag: tag?, multicast: false }),
            Action::RecvMulticast { from, tag, .. } => Some(Self { from: from as usize, to, tag, multicast: true }),
            _ => None,
        }
    }

    fn sent(from: usize, action: Action, size: usize) -> Vec<Self> {
        match action {
            Action::Send { to, tag, .. } => vec![Self { from, to: to as usize, tag, multicast: false }],
            Action::Multicast { tag, .. } => (0..size).map(|to| Self { from, to, tag, multicast: true }).collect(),
            _ => Vec::new(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Waiting,
    Started,
    Completed,
}

struct Machine {
    schedule: Schedule,
    /// Indexed by [`Area`].
    buffers: [Vec<u8>; 4],
    states: Vec<State>,
    dependants: Vec<Vec<usize>>,
    /// What each started step's source held when it started.
    operands: Vec<Vec<u8>>,
}

impl Machine {
    fn new(Rank { schedule, input, partial, output_bytes }: Rank, size: usize) -> Self {
        schedule.validate(size as u32).unwrap();
        let steps = schedule.steps.len();
        let mut dependants = vec![Vec::new(); steps];
        for (id, step) in schedule.steps.iter().enumerate() {
            step.dependencies().for_each(|other| dependants[other as usize].push(id));
        }
        let buffers = [input, vec![0xa5; output_bytes], vec![0x5a; schedule.scratch_bytes], partial];
        Self { schedule, buffers, states: vec![State::Waiting; steps], dependants, operands: vec![Vec::new(); steps] }
    }

    fn is_ready(&self, step: usize) -> bool {
        let step = &self.schedule.steps[step];
        let completed = |&other: &u32| self.states[other as usize] == State::Completed;
        step.all.iter().all(completed)
            && (step.any.is_empty() || step.any.iter().any(completed))
            && step.started.iter().all(|&other| self.states[other as usize] != State::Waiting)
    }

    fn start(&mut self, step: usize) {
        self.states[step] = State::Started;
        self.operands[step] = self.source(step);
    }

    /// Gives the bytes that the step read.
    fn complete(&mut self, step: usize, message: Vec<u8>, reduction: Reduction) -> Vec<u8> {
        self.states[step] = State::Completed;
        let source = self.source(step);
        assert_eq!(source, self.operands[step], "step {step}'s source changed under it");
        match self.schedule.steps[step].action {
            Action::Combine { into, .. } => _ = reduction.combine(self.bytes(into), &source),
            Action::Copy { into, .. } => self.bytes(into).copy_from_slice(&source),
            Action::Recv { into, .. } | Action::RecvMulticast { into, .. } => {
                self.bytes(into).copy_from_slice(&message)
            }
            _ => {}
        }
        source
    }

    fn source(&mut self, step: usize) -> Vec<u8> {
        self.schedule.steps[step].action.reads().map(|region| self.bytes(region).to_vec()).unwrap_or_default()
    }

    fn bytes(&mut self, region: Region) -> &mut [u8] {
        &mut self.buffers[region.buffer as usize][region.range()]
    }

    fn finish(mut self) -> Vec<u8> {
        let done = |(step, &state): (&crate::Step, _)| step.optional || state == State::Completed;
        assert!(self.schedule.steps.iter().zip(&self.states).all(done), "the schedules deadlock");
        std::mem::take(&mut self.buffers[Area::Output as usize])
    }
}
