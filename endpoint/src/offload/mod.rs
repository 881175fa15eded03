//! The offload engine: it runs schedules and carries tagged messages, with no help from the program.
//!
//! From the top down: [`run`] starts steps when the counters of [`graph`] trigger them and charges [`costs`];
//! [`outbox`] and [`inbox`] turn messages into packets and back, with [`matching`]; [`channel`] makes the packets
//! to and from one peer reliable, with [`window`]. A program's own send or receive is a run of one step.

mod channel;
mod costs;
mod graph;
mod inbox;
mod matching;
mod outbox;
#[doc(hidden)]
pub mod packet;
mod run;
#[cfg(test)]
mod tests;
mod window;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;

use genz_collective::{GroupPlan, unwrap_collective};
use genz_fabric::time::earliest;
use genz_fabric::{Span, Time};
use genz_reduce::{Flags, Reduction};
use genz_schedule::{Action, Area, Region, Schedule};
use genz_wire::GlobalId;
use slab::Slab;

use self::channel::Channel;
use self::costs::Processors;
pub use self::costs::{Costs, Execute, Gaps};
use self::inbox::{Arriving, Incoming};
use self::matching::Matcher;
use self::outbox::{Outgoing, Turn};
use self::packet::Scope;
use self::run::{Active, Interface, Purpose, Task, Work};
use self::window::Copies;
use crate::Buffer;

/// One phase of one collective, with the buffers that it owns until it finishes.
///
/// Several may be posted ahead. Each takes only the messages of its own collective and phase.
#[derive(Debug)]
pub struct Run {
    pub context: u32,
    pub collective: u64,
    pub phase: u16,
    /// A digest of what the members must agree on.
    pub signature: u32,
    pub schedule: Arc<Schedule>,
    /// Whether a message must be as long as its receive. One that is not is then a mismatch, and otherwise cut to fit.
    pub exact: bool,
    pub reduction: Option<Reduction>,
    pub input: Buffer,
    pub output: Buffer,
    pub partial: Buffer,
}

/// What the engine reports.
#[derive(Debug)]
pub enum Event {
    /// A run is over. `flags` includes those of every message it took. It has `failed` if a step did not fit its
    /// buffers or its group.
    Finished { run: Run, flags: Flags, failed: bool },
    /// `rank` sent a message of this run with another signature, or of the wrong length. The run goes on waiting.
    Mismatch { context: u32, collective: u64, rank: u32, signature: u32 },
    /// A peer has long left its polls unanswered. No collective need be open, so nothing else may be watching it.
    Silence { context: u32, rank: u32, lasted: Span },
    /// The last packet of a program's message has left.
    Sent { context: u32, token: u64, buffer: Buffer },
    /// A program's message has come. It was cut to fit if `len` exceeds the buffer's.
    Received { context: u32, token: u64, from: u32, tag: u32, len: usize, buffer: Buffer },
}

/// What it took to be reliable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub retransmissions: u64,
    pub polls: u64,
}

/// An endpoint's offload engine.
#[derive(Debug, Default)]
pub struct Offload {
    costs: Costs,
    counters: Counters,
    events: VecDeque<Event>,
    contexts: Vec<Context>,

    runs: Slab<Active>,
    /// Work to do now, and work that waits for its time; ties go in the order of booking.
    agenda: VecDeque<Work>,
    booked: BinaryHeap<Reverse<(Time, u64, Work)>>,
    bookings: u64,
    host: Processors,
    engine: Processors,
    interfaces: Vec<Interface>,

    incoming: Slab<Incoming>,
    multicasts: VecDeque<(u32, Outgoing)>,
    next_multicast: u32,

    channels: Slab<Channel>,
    /// Channels by our context and the peer's address.
    directory: BTreeMap<(u32, GlobalId), usize>,
    copies: Copies,
    /// Channels that owe an acknowledgment, a report or a poll, which go before any data.
    urgent: VecDeque<usize>,
    turns: VecDeque<Turn>,
    poll_timers: BinaryHeap<Reverse<(Time, usize)>>,
}

/// This endpoint's place in one group.
#[derive(Debug)]
struct Context {
    id: u32,
    plan: Arc<GroupPlan>,
    rank: u32,
    ranks: Option<Arc<BTreeMap<GlobalId, u32>>>,
    /// Receives, and indices into [`Offload::incoming`].
    matcher: Matcher<Task, usize>,
    /// Indices into [`Offload::runs`].
    running: BTreeMap<Scope, usize>,
    /// The collective near which the 32-bit numbers on the wire are taken to lie.
    latest: u64,
    retired_below: u64,
    cancelled: BTreeSet<u64>,
    /// The multicast now coming from each rank.
    arriving: BTreeMap<u32, Arriving>,
}

impl Offload {
    pub fn new(costs: Costs) -> Self {
        Self { costs, ..Self::default() }
    }

    /// Takes `rank`'s place in a group, in place of any that the context had.
    pub fn join(&mut self, context: u32, plan: Arc<GroupPlan>, rank: u32) {
        self.leave(context);
        self.contexts.reserve_exact(1);
        self.contexts.push(Context {
            id: context,
            latest: plan.first_collective,
            plan,
            rank,
            ranks: None,
            matcher: Matcher::new(),
            running: BTreeMap::new(),
            retired_below: 0,
            cancelled: BTreeSet::new(),
            arriving: BTreeMap::new(),
        });
    }

    /// Forgets a context, with its runs and its messages, delivered or not. Nothing is reported of them.
    pub fn leave(&mut self, context: u32) {
        let runs: Vec<_> =
            self.runs.iter().filter(|(_, active)| active.run.context == context).map(|(slot, _)| slot).collect();
        for slot in runs {
            self.remove_run(slot);
        }
        self.close_channels(context);
        self.contexts.retain(|other| other.id != context);
    }

    /// Starts a run, which from then on needs nothing from its caller.
    pub fn start(&mut self, now: Time, run: Run) {
        let scope = Scope::Run { collective: run.collective, phase: run.phase };
        let Some(context) = self.context(run.context).filter(|context| !context.running.contains_key(&scope)) else {
            return self.events.push_back(Event::Finished { run, flags: Flags::default(), failed: true });
        };
        context.latest = run.collective;
        self.launch(now, run, Purpose::Collective);
    }

    /// Stops a collective and drops its messages, now and later. Gives back the run of its last phase.
    pub fn cancel(&mut self, context: u32, collective: u64) -> Option<Run> {
        let scopes = phases_of(collective);
        let state = self.context(context)?;
        if collective >= state.retired_below {
            state.cancelled.insert(collective);
        }
        let slots: Vec<_> = state.running.range(scopes.clone()).map(|(_, &slot)| slot).collect();
        self.decline_unexpected(context, scopes);
        slots.into_iter().fold(None, |_, slot| Some(self.remove_run(slot).run))
    }

    /// Drops the messages, now and later, of all collectives before `below`, none of which may be running.
    pub fn retire(&mut self, context: u32, below: u64) {
        let Some(state) = self.context(context).filter(|state| below > state.retired_below) else { return };
        (state.retired_below, state.latest) = (below, state.latest.max(below));
        while state.cancelled.first().is_some_and(|&collective| collective < below) {
            state.cancelled.pop_first();
        }
        if !self.incoming.is_empty() {
            let last = Scope::Run { collective: below - 1, phase: u16::MAX };
            self.decline_unexpected(context, Scope::Run { collective: 0, phase: 0 }..=last);
        }
    }

    /// Sends a program's own message. The context must be joined, and `to` a rank of its group.
    pub fn send(&mut self, now: Time, context: u32, token: u64, to: u32, tag: u32, buffer: Buffer) {
        let action = Action::Send { to, tag, from: Region::new(Area::Input, 0, buffer.len()) };
        self.launch(now, Run { input: buffer, ..Run::single(context, action) }, Purpose::Send { token });
    }

    /// Receives a program's own message; `None` takes any sender or tag.
    pub fn receive(&mut self, now: Time, context: u32, token: u64, from: Option<u32>, tag: Option<u32>, into: Buffer) {
        let action = Action::Recv { from, tag, into: Region::new(Area::Output, 0, into.len()) };
        self.launch(now, Run { output: into, ..Run::single(context, action) }, Purpose::Receive { token });
    }

    /// The program computes until then, which delays whatever else the host's processor has to do.
    pub fn host_busy(&mut self, now: Time, until: Time) {
        self.host.book(0, now, until - now);
    }

    pub fn handle_timeout(&mut self, now: Time) {
        self.expire_poll_timers(now);
        self.do_booked_work(now);
    }

    #[inline]
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    #[inline]
    pub fn poll_deadline(&self) -> Option<Time> {
        let poll = self.poll_timers.peek().filter(|_| !self.copies.is_empty()).map(|&Reverse((at, _))| at);
        earliest(poll, self.booked.peek().map(|&Reverse((at, ..))| at))
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// The ranks that a collective's started receives and unfinished sends wait for.
    pub fn waits_for(&self, context: u32, collective: u64) -> BTreeSet<u32> {
        let mut ranks = BTreeSet::new();
        let Some(state) = self.contexts.iter().find(|state| state.id == context) else { return ranks };
        for (&scope, &run) in state.running.range(phases_of(collective)) {
            let receiving = self.incoming.iter().filter(|(_, message)| message.is_for(run));
            ranks.extend(state.matcher.awaited(scope));
            ranks.extend(receiving.map(|(_, message)| self.channels[message.channel].rank));
            ranks.extend(self.channels.iter().filter(|(_, channel)| channel.outbox.holds(run)).map(|(_, to)| to.rank));
        }
        ranks
    }

    /// Whether nothing is running, waiting to be received, to be sent or to be acknowledged.
    pub fn is_idle(&self) -> bool {
        let sending = !self.urgent.is_empty() || self.channels.iter().any(|(_, channel)| !channel.outbox.is_empty());
        self.runs.is_empty() && self.incoming.is_empty() && self.copies.is_empty() && !sending
    }

    fn context(&mut self, id: u32) -> Option<&mut Context> {
        self.contexts.iter_mut().find(|context| context.id == id)
    }
}

impl Context {
    /// The member with this address.
    fn rank_at(&mut self, address: GlobalId) -> Option<u32> {
        let Self { plan, ranks, .. } = self;
        ranks.get_or_insert_with(|| plan.ranks_by_address()).get(&address).copied()
    }

    /// Widens the scope of a message from the wire; `None` if its collective is over.
    fn locate(&self, scope: Scope) -> Option<Scope> {
        let Scope::Run { collective, phase } = scope else { return Some(scope) };
        let collective = unwrap_collective(collective as u32, self.latest)?;
        let over = collective < self.retired_below || self.cancelled.contains(&collective);
        (!over).then_some(Scope::Run { collective, phase })
    }
}

fn phases_of(collective: u64) -> RangeInclusive<Scope> {
    Scope::Run { collective, phase: 0 }..=Scope::Run { collective, phase: u16::MAX }
}
