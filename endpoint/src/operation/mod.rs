//! The life of one collective at one member.
//!
//! An operation comes into being when the program posts it, or earlier, when a packet, an activation or a verdict names
//! it: the engine is awake even while the program is late. It is gone once the program has its completion and the
//! engine has nothing left to do for it.

mod by_reference;
mod phases;
mod work;

use std::collections::BTreeMap;
use std::sync::Arc;

use genz_collective::retry::acknowledge;
use genz_collective::{AbortReason, COLLECTED, CollectiveParams, GroupPlan, NO_NODE, Peer, RankSet, Segments};
use genz_fabric::time::earliest;
use genz_fabric::{Span, Time};
use genz_wire::MAX_PACKET;
use genz_wire::ack::reason;
use genz_wire::collective::{Activate, Algorithm, Cause, Collective, Flow, Head, Skew};
use genz_wire::train::Train;
use phases::Phases;
pub use work::Work;

use crate::endpoint::Shared;
use crate::{Completion, Error, Event, Execute, Outcome, Path, Post, Sizes};

/// What an operation works with.
pub struct Scene<'a> {
    pub now: Time,
    pub plan: &'a Arc<GroupPlan>,
    pub rank: u32,
    pub collective: u64,
    pub shared: &'a mut Shared,
}

/// What an operation needs its context to tell the rest of the group.
pub enum Appeal {
    Ready(Box<CollectiveParams>),
    Done(u16),
    Watch(Option<Box<CollectiveParams>>),
    LastCall,
    Overdue,
    Mismatch(Cause),
    /// The timeout has passed and no verdict has come.
    GiveUp,
}

#[derive(Default)]
pub struct Operation {
    /// The first activation's, or else as posted.
    agreed: Option<Agreed>,
    /// From the posting to the completion.
    posted: Option<Posted>,
    delivered: bool,
    pub work: Work,
    /// Of a transfer by reference.
    reference: Option<Box<by_reference::ByReference>>,
    phases: Option<Box<Phases>>,
    /// With the time from which it may be delivered.
    result: Option<(Time, Result<Outcome, Error>)>,
    /// Whether the engine has nothing left to do.
    finished: bool,
    ended: bool,
    /// What the top has been told: that this member is ready, that it disagrees, and that it has its result.
    announced: bool,
    objected: bool,
    signed_off: bool,
    /// Requests that came before their stream began, by phase, origin and segment.
    early: BTreeMap<(u16, u32, u32), (Head, Vec<u8>)>,
    clock: Option<Clock>,
    /// The next moment at which `advance` has something to do.
    wake: Option<Time>,
}

#[derive(Clone, Copy)]
struct Agreed {
    params: CollectiveParams,
    sizes: Sizes,
    path: Path,
}

struct Posted {
    post: Box<Post>,
    entered: Option<Time>,
    /// Whether the engine can do this member's whole part before the program enters.
    unattended: bool,
}

/// Runs while a program or the engine waits on the group.
#[derive(Clone, Copy)]
struct Clock {
    since: Time,
    next_watch: Time,
    /// How many of the steps towards the timeout have been taken.
    alarms: usize,
}

impl Operation {
    /// Takes a post whose parameters are normalised and whose buffers have the lengths in `sizes`.
    pub fn post(&mut self, scene: &Scene<'_>, post: Box<Post>, sizes: Sizes) {
        let params = post.params;
        let path =
            self.agreed.get_or_insert_with(|| Agreed { params, sizes, path: Path::of(scene.plan, &params) }).path;
        let must_start_it = params.activate == Activate::Root && params.root == scene.rank;
        let on_host = scene.shared.config.costs.execute == Execute::Host && path.algorithm != Algorithm::Accelerator;
        let unattended = params.skew == Skew::Solo && !must_start_it && !on_host;
        self.posted = Some(Posted { entered: (!post.ahead).then_some(scene.now), unattended, post });
        self.clock = None;
    }

    pub fn enter(&mut self, now: Time) {
        if let Some(posted) = self.posted.as_mut().filter(|posted| posted.entered.is_none()) {
            (posted.entered, self.clock) = (Some(now), None);
        }
    }

    /// The program's name for it, while the program waits for it.
    pub fn token(&self) -> Option<u64> {
        self.posted.as_ref().map(|posted| posted.post.token)
    }

    /// The parameters that this member posted.
    pub fn params(&self) -> Option<&CollectiveParams> {
        self.posted.as_ref().map(|posted| &posted.post.params)
    }

    /// Its parameters, if this member has finished it by a host algorithm, which says nothing of how far the others are.
    pub fn left_early(&self) -> Option<&CollectiveParams> {
        let agreed = self.agreed.as_ref().filter(|_| self.delivered && !self.ended)?;
        (agreed.path.algorithm != Algorithm::Accelerator).then_some(&agreed.params)
    }

    /// Whether nobody can be waiting for this member's program.
    pub fn is_present(&self) -> bool {
        let has_result = matches!(self.result, Some((_, Ok(_))));
        self.delivered
            || self.posted.as_ref().is_some_and(|posted| posted.entered.is_some() || posted.unattended || has_result)
    }

    /// Whether it holds nothing but, perhaps, an ending for a program that has yet to come.
    pub fn is_idle(&self) -> bool {
        self.finished && self.posted.is_none()
    }

    pub fn is_over(&self) -> bool {
        self.delivered && self.finished
    }

    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        earliest(self.wake, self.work.deadline())
    }

    pub fn activate(&mut self, scene: &Scene<'_>, phase: u16, params: CollectiveParams, members: RankSet) {
        let Ok(sizes) = Sizes::of(&params, scene.rank, scene.plan.size()) else { return };
        if self.phases.is_none() && matches!(self.work, Work::Idle) && self.reference.is_none() {
            self.agreed = Some(Agreed { params, sizes, path: Path::of(scene.plan, &params) });
        }
        self.phases.get_or_insert_default().activate(phase, members);
    }

    /// Ends it without a result, unless it has one already.
    pub fn end(&mut self, scene: &mut Scene<'_>, error: Error) {
        self.cancel(scene);
        for (head, _) in std::mem::take(&mut self.early).into_values() {
            scene.refuse(&head, reason::PKT_EXE_ABORT);
        }
        self.result.get_or_insert((scene.now, Err(error)));
        (self.finished, self.ended) = (true, true);
    }

    /// Takes a train of this collective from the accelerator.
    #[inline]
    pub fn handle_train<'a>(&mut self, scene: &mut Scene<'_>, first: &Collective<'a>, train: Train<'a>) {
        let head = &first.head;
        if let Work::Stream(stream) = &mut self.work
            && (stream.task.phase, true) == (head.phase, head.response)
            && stream.results(scene.now, scene.plan, head, train)
        {
            return;
        }
        train.for_each(first, |packet| self.handle_packet(scene, &packet.head, packet.payload));
    }

    #[inline]
    fn handle_packet(&mut self, scene: &mut Scene<'_>, head: &Head, payload: &[u8]) {
        match &mut self.work {
            Work::Stream(stream) if stream.task.phase == head.phase && head.response => {
                stream.response(scene.now, scene.plan, head, payload, &mut scene.shared.counters);
            }
            Work::Stream(stream) if stream.task.phase == head.phase => stream.request(head, payload),
            _ if head.response || self.finished || self.reference.is_some() => scene.shared.counters.duplicates += 1,
            _ => self.hold(scene, head, payload),
        }
    }

    pub fn handle_timeout(&mut self, now: Time, plan: &GroupPlan) {
        match &mut self.work {
            Work::Stream(stream) => stream.handle_timeout(now, plan),
            Work::Remote(remote) => remote.handle_timeout(now, plan),
            Work::Idle | Work::Schedule => {}
        }
    }

    /// Does whatever can be done now. Only an operation within the group's lanes is `active`; one beyond them can do no
    /// more than report that it was ended.
    pub fn advance(&mut self, scene: &mut Scene<'_>, active: bool) {
        self.wake = None;
        if active {
            self.announce(scene);
            while self.reap(scene) || self.start(scene) {}
        }
        self.deliver(scene);
        if active {
            self.keep_time(scene);
        }
        let skewed = self.agreed.is_some_and(|agreed| agreed.params.skew != Skew::Wait);
        if skewed && self.is_over() && !self.ended && !std::mem::replace(&mut self.signed_off, true) {
            scene.appeal(Appeal::Done(COLLECTED));
        }
    }

    /// Keeps a request until its stream begins, so that it can be answered at that moment.
    fn hold(&mut self, scene: &mut Scene<'_>, head: &Head, payload: &[u8]) {
        let key = |segment: u32| (head.phase, head.route.map_or(0, |route| route.origin), segment);
        if !head.poll {
            // Each origin spreads one window over its targets.
            if self.early.len() < 2 * (scene.plan.window + scene.plan.size()) as usize {
                self.early.insert(key(head.segment), (*head, payload.to_vec()));
            }
            return;
        }
        let lost = Segments::not_held(head, payload, |segment| self.early.contains_key(&key(segment)));
        // An acknowledgment has no route, so it could not be relayed to an addressed poll's origin.
        if lost.offsets.is_empty() && head.flow != Flow::Addressed {
            scene.refuse(head, reason::RESP_NOT_READY_0);
        } else {
            scene.send(head, |response, space| response.encode(None, None, lost.bitmap(), space));
        }
    }

    /// How this member's parameters differ from those that were activated.
    fn dissent(&self, scene: &Scene<'_>) -> Option<Cause> {
        self.agreed.as_ref()?.params.disagreement(self.params()?, scene.rank, NO_NODE)
    }

    /// When the engine may act for a program that has entered: after the cost of posting.
    fn start_time(&mut self, scene: &Scene<'_>) -> Option<Time> {
        let at = self.posted.as_ref()?.entered? + self.overhead(scene);
        if at > scene.now {
            self.wake = earliest(self.wake, Some(at));
        }
        (at <= scene.now).then_some(at)
    }

    /// Schedules pay for each of their messages instead.
    fn overhead(&self, scene: &Scene<'_>) -> Span {
        let accelerated = self.agreed.is_some_and(|agreed| agreed.path.algorithm == Algorithm::Accelerator);
        let own_schedule = self.posted.as_ref().is_some_and(|posted| posted.post.schedule.is_some());
        if accelerated && !own_schedule { scene.shared.config.costs.overhead } else { Span::ZERO }
    }

    /// Tells the top that this member has entered a skewed collective, or that it disagrees with it.
    fn announce(&mut self, scene: &mut Scene<'_>) {
        let Some(&params) = self.params().filter(|_| !self.ended) else { return };
        if let Some(cause) = self.dissent(scene) {
            if !std::mem::replace(&mut self.objected, true) {
                scene.appeal(Appeal::Mismatch(cause));
            }
            return;
        }
        let has_a_say = match params.skew {
            Skew::TwoPhase => true,
            Skew::Quorum => self.phases.is_none(),
            Skew::Solo => self.phases.is_none() && (params.activate == Activate::Any || params.root == scene.rank),
            _ => false,
        };
        if has_a_say && !self.announced && self.start_time(scene).is_some() {
            self.announced = true;
            scene.appeal(Appeal::Ready(Box::new(params)));
        }
    }

    /// Starts the next piece of work if it can, and says whether it did.
    fn start(&mut self, scene: &mut Scene<'_>) -> bool {
        let Some(agreed) = self.agreed.filter(|_| !self.finished && matches!(self.work, Work::Idle)) else {
            return false;
        };
        if agreed.params.is_phased() {
            return self.start_phase(scene, &agreed);
        }
        let ready = match agreed.params.skew {
            Skew::Solo => self.phases.is_some() && self.posted.is_some() && self.dissent(scene).is_none(),
            _ => self.start_time(scene).is_some(),
        };
        if ready {
            self.start_whole(scene, &agreed);
        }
        ready
    }

    fn succeed(&mut self, scene: &Scene<'_>, outcome: Outcome) {
        self.result.get_or_insert((scene.now + self.overhead(scene), Ok(outcome)));
    }

    fn deliver(&mut self, scene: &mut Scene<'_>) {
        let entered = self.posted.as_ref().and_then(|posted| posted.entered);
        let Some((entered, (at, _))) = entered.zip(self.result.as_ref()) else { return };
        if *at > scene.now {
            self.wake = earliest(self.wake, Some(*at));
            return;
        }
        self.take_share(scene);
        let dissent = self.dissent(scene);
        let Some((Posted { post, .. }, (_, mut result))) = self.posted.take().zip(self.result.take()) else { return };
        if let Some(cause) = dissent.filter(|_| result.is_ok()) {
            // The others finished without this member, and with other parameters.
            result =
                Err(Error::ended(&scene.shared.topology, AbortReason { all: false, cause, missing: RankSet::new() }));
        }
        let Post { group, token, input, output, .. } = *post;
        tracing::debug!(group, collective = scene.collective, ok = result.is_ok(), "completed");
        let completion = Completion { group, token, entered, done: scene.now, result, input, output };
        scene.shared.events.push_back(Event::Completed(Box::new(completion)));
        self.delivered = true;
    }

    /// Has the group checked for dead nodes now and then, and ends the wait at the timeout.
    fn keep_time(&mut self, scene: &mut Scene<'_>) {
        let program_waits =
            self.result.is_none() && self.posted.as_ref().is_some_and(|posted| posted.entered.is_some());
        let engine_waits = !self.finished && (self.delivered || !matches!(self.work, Work::Idle));
        if !program_waits && !engine_waits {
            self.clock = None;
            return;
        }
        let (now, timers) = (scene.now, scene.plan.timers);
        let params = self.params().copied();
        let clock = self.clock.get_or_insert(Clock { since: now, next_watch: now + timers.ping_interval(), alarms: 0 });
        // An engine that works on its own has nobody to report a timeout to, and stops watching by then.
        if !program_waits && now >= clock.since + timers.timeout {
            return;
        }
        if now >= clock.next_watch {
            clock.next_watch = now + timers.ping_interval();
            scene.appeal(Appeal::Watch(params.map(Box::new)));
        }
        self.wake = earliest(self.wake, Some(clock.next_watch));
        if !program_waits {
            return;
        }
        let alarms = [
            (timers.last_call(), Appeal::LastCall),
            (timers.overdue(), Appeal::Overdue),
            (timers.timeout, Appeal::GiveUp),
        ];
        for (after, appeal) in alarms.into_iter().skip(clock.alarms) {
            if now < clock.since + after {
                self.wake = earliest(self.wake, Some(clock.since + after));
                break;
            }
            clock.alarms += 1;
            scene.appeal(appeal);
        }
    }
}

impl Scene<'_> {
    fn appeal(&mut self, appeal: Appeal) {
        self.shared.appeals.push_back((self.collective, appeal));
    }

    fn context(&self) -> u32 {
        self.plan.vertex(self.rank).context
    }

    /// Answers a request with a Standalone Acknowledgment.
    pub fn refuse(&mut self, request: &Head, reason: u8) {
        self.send(request, |response, space| acknowledge(response, reason, space));
    }

    fn send(&mut self, request: &Head, encode: impl FnOnce(&Head, &mut [u8]) -> usize) {
        let (mut response, mut space) = (Head { response: true, responders: 0, ..*request }, [0; MAX_PACKET]);
        self.plan.address(&mut response, self.rank, Peer::Parent);
        let len = encode(&response, &mut space);
        self.shared.encoded.push_back(space[..len].into());
    }
}
