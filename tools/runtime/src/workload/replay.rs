//! One rank running one iteration of a trace.
//!
//! A step begins once all that it depends on have ended. Computations then wait their turn for the device or the host,
//! lowest step first, and collectives wait for their turn in their group. Messages wait for nothing.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use genz_endpoint::{Buffer, Command, Post, Sizes};
use genz_fabric::Time;
use genz_trace::{Action, Program, StepId};
use serde::{Deserialize, Serialize};

use super::log::StepTime;
use super::{Job, Nic, TraceJob};

/// A rank's place in a group on the fabric.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Membership {
    /// The id of the group on the fabric.
    pub group: u32,
    /// The rank's place in it.
    pub member: u32,
}

/// What a replay needs from its driver.
pub(super) struct ReplayEnv<'a> {
    pub now: Time,
    pub job: &'a Job,
    /// The scenario's rank.
    pub rank: u32,
    /// Added to a step, this makes its token.
    pub token_base: u64,
    pub endpoint: &'a mut dyn Nic,
}

pub(super) struct Replay {
    /// In the group that carries the messages.
    world: Membership,
    /// For each step, how many that it depends on have yet to end.
    needs: Vec<u32>,
    pub times: Vec<StepTime>,
    unfinished: usize,
    /// Steps that have ended, and whose successors have yet to hear of it.
    ended: Vec<StepId>,
    /// The device, and then the host.
    processors: [Processor; 2],
    /// By process group.
    queues: BTreeMap<u32, CollectiveQueue>,
}

#[derive(Default)]
struct Processor {
    waiting: BinaryHeap<Reverse<StepId>>,
    running: Option<(StepId, Time)>,
}

/// How many of a group's collectives have reached each stage.
struct CollectiveQueue {
    place: Membership,
    posted: usize,
    entered: usize,
    finished: usize,
}

impl Replay {
    /// Begins the steps that depend on nothing. `groups` are the rank's process groups.
    pub fn start(world: Membership, groups: &[(u32, Membership)], env: &mut ReplayEnv) -> Self {
        let steps = &env.program(world).steps;
        let queue = |&(number, place)| (number, CollectiveQueue { place, posted: 0, entered: 0, finished: 0 });
        let mut replay = Self {
            world,
            needs: steps.iter().map(|step| step.needs).collect(),
            times: vec![StepTime { began: env.now, ended: Time::NEVER, cause: None }; steps.len()],
            unfinished: steps.len(),
            ended: Vec::new(),
            processors: Default::default(),
            queues: groups.iter().map(queue).collect(),
        };
        (0..).zip(steps).filter(|(_, step)| step.needs == 0).for_each(|(step, _)| replay.release(step, None, env));
        groups.iter().for_each(|&(number, _)| replay.advance_group(number, None, env));
        replay
    }

    /// Whether every step has ended.
    pub fn is_over(&self) -> bool {
        self.unfinished == 0
    }

    /// Notes that the endpoint has finished a step.
    pub fn handle_end(&mut self, step: StepId) {
        self.ended.push(step);
    }

    /// Does all that can be done now, and says when the next computation ends.
    pub fn advance(&mut self, env: &mut ReplayEnv) -> Option<Time> {
        let mut cause = None;
        loop {
            for processor in &mut self.processors {
                self.ended.extend(processor.running.take_if(|(_, end)| *end <= env.now).map(|(step, _)| step));
            }
            while let Some(step) = self.ended.pop() {
                self.end(step, env);
                cause = Some(step);
            }
            if ![false, true].map(|on_host| self.compute(on_host, cause, env)).contains(&true) {
                return self.processors.iter().filter_map(|processor| Some(processor.running?.1)).min();
            }
        }
    }

    fn end(&mut self, step: StepId, env: &mut ReplayEnv) {
        (self.times[step as usize].ended, self.unfinished) = (env.now, self.unfinished - 1);
        let program = env.program(self.world);
        for &next in program.successors(step) {
            self.needs[next as usize] -= 1;
            if self.needs[next as usize] == 0 {
                self.release(next, Some(step), env);
            }
        }
        if let Action::Collective { group, .. } = program.steps[step as usize].action {
            self.queues.get_mut(&group).expect("a rank is in the groups of its steps").finished += 1;
            self.advance_group(group, Some(step), env);
        }
    }

    /// Takes a step that depends on nothing more.
    fn release(&mut self, step: StepId, cause: Option<StepId>, env: &mut ReplayEnv) {
        self.times[step as usize] = StepTime { began: env.now, ended: Time::NEVER, cause };
        let (group, token) = (self.world.group, env.token_base + u64::from(step));
        // A message's tag is the step that receives it.
        match env.program(self.world).steps[step as usize].action {
            Action::Nothing => self.ended.push(step),
            Action::Compute { on_host, .. } => self.processors[usize::from(on_host)].waiting.push(Reverse(step)),
            Action::Collective { group, .. } => self.advance_group(group, cause, env),
            Action::Send { to, receive, bytes, is_buffered } => {
                self.ended.extend(is_buffered.then_some(step));
                // Nothing waits for its completion, so its token is no job's.
                let token = if is_buffered { u64::MAX } else { token };
                env.command(Command::Send { group, token, to, tag: receive, buffer: Buffer::Absent(bytes as usize) });
            }
            Action::Receive { from, bytes, .. } => {
                let (from, tag, buffer) = (Some(from), Some(step), Buffer::Absent(bytes as usize));
                env.command(Command::Receive { group, token, from, tag, buffer });
            }
        }
    }

    /// Gives an idle processor its next computation, and says whether there was one.
    fn compute(&mut self, on_host: bool, cause: Option<StepId>, env: &mut ReplayEnv) -> bool {
        let processor = &mut self.processors[usize::from(on_host)];
        let Some(Reverse(step)) = processor.running.is_none().then(|| processor.waiting.pop()).flatten() else {
            return false;
        };
        let Action::Compute { span, .. } = env.program(self.world).steps[step as usize].action else {
            unreachable!("only computations wait for a processor")
        };
        let (until, time) = (env.now + env.job.stretch(env.rank, span), &mut self.times[step as usize]);
        processor.running = Some((step, until));
        if time.began < env.now {
            (time.began, time.cause) = (env.now, cause);
        }
        if on_host && until > env.now {
            env.command(Command::Compute { until });
        }
        true
    }

    /// Posts and enters the group's collectives whose turn has come.
    fn advance_group(&mut self, number: u32, cause: Option<StepId>, env: &mut ReplayEnv) {
        let (job, queue) = (env.trace(), self.queues.get_mut(&number).expect("a rank is in the groups of its steps"));
        let (settings, members) = (&job.groups[number as usize], &job.trace.groups[number as usize]);
        let (Membership { group, member }, token_base) = (queue.place, env.token_base);
        let steps = &members.steps[member as usize];
        let post = |serial: usize, ahead| {
            let posting = &settings.postings[serial];
            let sizes =
                Sizes::of(&posting.params, posting.table().map(AsRef::as_ref), member, members.ranks.len() as u32);
            let Sizes { input, output, .. } = sizes.expect("the postings have been checked");
            let post = Post::new(group, token_base + u64::from(steps[serial]), posting.params, Buffer::Absent(input));
            Command::Post(Box::new(Post {
                output: Buffer::Absent(output),
                ahead,
                counts: posting.table().cloned(),
                ..post
            }))
        };
        while queue.posted < steps.len().min(queue.finished + settings.ahead as usize) {
            env.command(post(queue.posted, true));
            queue.posted += 1;
        }
        while let Some(&step) = steps.get(queue.entered).filter(|&&step| self.needs[step as usize] == 0)
            && queue.entered < queue.finished + settings.outstanding as usize
        {
            self.times[step as usize] = StepTime { began: env.now, ended: Time::NEVER, cause };
            let enter = Command::Enter { group, token: token_base + u64::from(step) };
            env.command(if queue.entered < queue.posted { enter } else { post(queue.entered, false) });
            queue.entered += 1;
            queue.posted = queue.posted.max(queue.entered);
        }
    }
}

impl<'a> ReplayEnv<'a> {
    fn trace(&self) -> &'a TraceJob {
        self.job.trace.as_ref().expect("only a trace is replayed")
    }

    fn program(&self, world: Membership) -> &'a Program {
        &self.trace().trace.programs[world.member as usize]
    }

    fn command(&mut self, command: Command) {
        self.endpoint.command(self.now, command);
    }
}
