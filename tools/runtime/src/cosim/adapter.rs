//! A co-simulated node as the simulator runs it. A member keeps its built-in workload, which posts and checks as usual.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use genz_collective::{AbortReason, CollectiveParams, Counters, GroupPlan, NO_NODE, NO_RANK, RankSet};
use genz_endpoint::{AbortTarget, Buffer, Command, Outcome, Sizes};
use genz_fabric::time::earliest;
use genz_fabric::topology::Topology;
use genz_fabric::{Node, Time};
use genz_scenario::{Error, Result};
use genz_wire::collective::{Cause, Skew};

use super::{Completion, Input, Lockstep, Post};
use crate::node::{Control, Event, Host, Inspection};
use crate::plan;
use crate::workload::{Nic, WorkloadControl, WorkloadDriver, WorkloadEvent};

/// Joins a [`Lockstep`] to the fabric.
pub(crate) struct Adapter {
    /// `None` once it has failed.
    lockstep: Option<Lockstep>,
    topology: Arc<Topology>,
    /// An accelerator's is never started.
    host: WorkloadDriver,
    queue: CommandQueue,
    groups: BTreeMap<u32, Membership>,
    /// By group and collective, with when each was entered and the length of its result.
    open: BTreeMap<(u32, u32), (genz_endpoint::Post, Time, usize)>,
    /// The port of its latest tree.
    port: usize,
    events: VecDeque<Event<WorkloadEvent>>,
}

struct Membership {
    plan: Arc<GroupPlan>,
    vertex: u32,
    next_collective: u32,
}

/// What the host sees in the place of an endpoint.
#[derive(Default)]
struct CommandQueue {
    commands: VecDeque<Command>,
    counters: Counters,
}

impl Nic for CommandQueue {
    fn command(&mut self, _: Time, command: Command) {
        self.commands.push_back(command);
    }

    fn counters(&self) -> Counters {
        self.counters
    }

    fn waits(&self) -> Vec<String> {
        Vec::new()
    }
}

impl Adapter {
    pub fn new(lockstep: Lockstep, topology: Arc<Topology>, host: WorkloadDriver) -> Self {
        let (queue, groups, open, events) = Default::default();
        Self { lockstep: Some(lockstep), topology, host, queue, groups, open, port: 0, events }
    }

    /// Does `work`, and then all that follows from it between the host and the node. An error ends the run.
    fn drive(&mut self, now: Time, work: impl FnOnce(&mut Self, &mut Lockstep) -> Result<()>) {
        let Some(mut lockstep) = self.lockstep.take() else { return };
        match work(self, &mut lockstep).and_then(|()| self.serve(now, &mut lockstep)) {
            Ok(()) => self.lockstep = Some(lockstep),
            Err(Error::Input(why)) => self.events.push_back(Event::Refused(why)),
            Err(error) => self.events.push_back(Event::Broken(error.to_string())),
        }
    }

    fn serve(&mut self, now: Time, lockstep: &mut Lockstep) -> Result<()> {
        loop {
            if let Some((_, completion)) = lockstep.poll_completion() {
                self.complete(now, completion).map_err(|why| lockstep.blame(why))?;
            } else if let Some(command) = self.queue.commands.pop_front() {
                self.command(now, command, lockstep)?;
            } else {
                return Ok(());
            }
        }
    }

    fn control(&mut self, now: Time, control: Control<WorkloadControl>, lockstep: &mut Lockstep) -> Result<()> {
        match control {
            Control::Join(plan, vertex) => {
                let group = plan::group(&self.topology, None, &plan);
                lockstep.join(now, &plan::document(None, None, vec![group]).to_string())?;
                self.port = plan.vertex(vertex).port.into();
                self.events.push_back(Event::Confirmed(plan.id));
                self.groups.insert(plan.id, Membership { next_collective: plan.first_collective as u32, plan, vertex });
            }
            Control::Leave(group) => {
                lockstep.handle(now, Input::Leave(group))?;
                self.groups.remove(&group);
                self.events.push_back(Event::Confirmed(group));
            }
            Control::Inspect => {
                // A clock may run for ever, so a deadline is no sign of work. What else it holds cannot be seen.
                let idle = self.open.is_empty() && lockstep.is_drained();
                let inspection = Inspection { counters: self.queue.counters, idle, ..Inspection::default() };
                self.events.push_back(Event::Inspected(Box::new(inspection)));
            }
            Control::Endpoint(command) => self.queue.commands.push_back(command),
            Control::Host(control) => self.host.handle_control(now, control, &mut self.queue),
            Control::Answer(..) | Control::Flows(_) => {}
        }
        Ok(())
    }

    fn command(&mut self, now: Time, command: Command, lockstep: &mut Lockstep) -> Result<()> {
        match command {
            Command::Post(post) => self.post(now, *post, lockstep),
            Command::Abort { group, target: AbortTarget::All } => lockstep.handle(now, Input::AllAbort(group)),
            Command::Abort { group, .. } => lockstep.handle(now, Input::Abort(group)),
            Command::Compute { .. } | Command::Health(_) | Command::Fail { .. } => Ok(()),
            _ => Err(Error::input("a co-simulated member takes no part in messages or in recovery")),
        }
    }

    fn post(&mut self, now: Time, post: genz_endpoint::Post, lockstep: &mut Lockstep) -> Result<()> {
        let CollectiveParams { kind, data_type, op, filter, root, count, algorithm, transfer, skew, .. } = post.params;
        Error::refuse_first([
            (skew != Skew::Wait, "a co-simulated member has only the skew mode wait"),
            (post.counts.is_some(), "a co-simulated member takes no --counts"),
            (post.schedule.is_some(), "a co-simulated member takes no schedule"),
        ])?;
        let member = self.groups.get_mut(&post.group).expect("a workload posts only in the groups made for it");
        let sizes = Sizes::of(&post.params, None, member.vertex, member.plan.size()).map_err(Error::input)?;
        let (group, collective, ch, output_bytes) = (post.group, member.next_collective, post.ch, sizes.output);
        member.next_collective = collective.wrapping_add(1);
        let input = post.input.bytes().map_or_else(|| vec![0; post.input.len()], <[u8]>::to_vec);
        self.open.insert((group, collective), (post, now, output_bytes));
        #[rustfmt::skip]
        let post = Post {
            group, collective, kind, data_type, op, filter, root, count, algorithm, transfer, ch, input, output_bytes,
        };
        lockstep.handle(now, Input::Post(&post))
    }

    fn complete(&mut self, now: Time, completion: Completion) -> Result<(), String> {
        let Completion { group, collective, responders, ch, overflow, invalid, output, cause, rank, all } = completion;
        let name = format_args!("collective {collective} of group {group}");
        let (post, entered, due) =
            self.open.remove(&(group, collective)).ok_or_else(|| format!("it ended {name}, which is not open"))?;
        let result = match cause {
            None if output.len() != due => return Err(format!("{name} gave {} bytes, not {due}", output.len())),
            None => Ok(Outcome { responders, contributors: None, overflow, invalid, call_handler: ch }),
            Some(code) => {
                let cause = Cause { code, rank: rank.unwrap_or(NO_RANK), node: NO_NODE, ..Cause::default() };
                let reason = AbortReason { all, cause, missing: RankSet::new() };
                Err(genz_endpoint::Error::Ended { reason, diagnosis: Box::default() })
            }
        };
        let genz_endpoint::Post { token, input, .. } = post;
        let output = if input.is_absent() { Buffer::zeroed(due, true) } else { output.into() };
        let completion = genz_endpoint::Completion { group, token, entered, done: now, result, input, output };
        self.host.handle_event(now, genz_endpoint::Event::Completed(Box::new(completion)), &mut self.queue);
        Ok(())
    }
}

impl Node for Adapter {
    type Control = Control<WorkloadControl>;
    type Event = Event<WorkloadEvent>;

    fn handle_packet(&mut self, now: Time, packet: &[u8]) {
        self.queue.counters.received += 1;
        self.drive(now, |_, lockstep| lockstep.handle(now, Input::Packet(packet)));
    }

    fn handle_control(&mut self, now: Time, control: Self::Control) {
        self.drive(now, |this, lockstep| this.control(now, control, lockstep));
    }

    fn handle_timeout(&mut self, now: Time) {
        self.drive(now, |this, lockstep| {
            this.host.handle_timeout(now, &mut this.queue);
            lockstep.advance(now)
        });
    }

    fn poll_transmit(&mut self, now: Time, space: &mut [u8]) -> Option<usize> {
        self.poll_transmit_on(now, 0, space)
    }

    fn poll_transmit_on(&mut self, _: Time, port: usize, space: &mut [u8]) -> Option<usize> {
        let (_, packet) = self.lockstep.as_mut().filter(|_| port == self.port)?.poll_transmit()?;
        space[..packet.len()].copy_from_slice(&packet);
        self.queue.counters.sent += 1;
        Some(packet.len())
    }

    fn poll_event(&mut self) -> Option<Self::Event> {
        self.events.pop_front().or_else(|| Host::<CommandQueue>::poll_event(&mut self.host))
    }

    fn poll_deadline(&self) -> Option<Time> {
        earliest(self.lockstep.as_ref()?.poll_deadline(), Host::<CommandQueue>::poll_deadline(&self.host))
    }
}
