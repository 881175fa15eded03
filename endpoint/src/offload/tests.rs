//! Engines on a scripted star, where a test says what happens to each packet.

use genz_collective::{Timers, Vertex};
use genz_fabric::Span;
use genz_fabric::rng::Rng;
use genz_fabric::topology::Topology;
use genz_reduce::{Flags, Reduction};
use genz_schedule::{Schedule, Step};
use genz_wire::collective::{DataType, Op};
use genz_wire::message::WriteMsg;
use genz_wire::{GlobalId, MAX_PACKET};

use super::outbox::CREDIT;
use super::packet::Label;
use super::*;

const CONTEXT: u32 = 7;
const WINDOW: u32 = 32;
const DELAY: Span = Span::from_ns(100);
/// A packet's time on a link, whatever its length.
const PACKET_TIME: Span = Span::from_ns(10);

/// How much longer than usual each copy of a packet takes; no copy means that it is lost.
type Fate = Box<dyn FnMut(&mut Vec<u8>) -> Vec<Span>>;

struct Star {
    plan: Arc<GroupPlan>,
    engines: Vec<Offload>,
    now: Time,
    /// When each engine's link is free, outward and inward.
    free_at: Vec<[Time; 2]>,
    flying: BTreeMap<(Time, usize), (usize, Vec<u8>)>,
    sent: Vec<Vec<u8>>,
    fate: Fate,
    events: Vec<(usize, Time, Event)>,
}

impl Star {
    fn new(ranks: u32, costs: Costs) -> Self {
        let topology = Topology::parse(&format!("star:{ranks}")).unwrap();
        let member = |&node| Vertex {
            node,
            address: topology.address(node),
            context: CONTEXT,
            port: 0,
            parent: None,
            children: vec![],
        };
        let plan = Arc::new(GroupPlan {
            id: 1,
            epoch: 3,
            akey: 5,
            multicast: GlobalId(1),
            members: topology.endpoints().iter().map(member).collect(),
            names: vec![],
            accelerators: vec![],
            window: WINDOW,
            lanes: 1,
            skewed: false,
            encapsulate: false,
            first_collective: 0,
            timers: Timers::new(Span::from_us(1), Span::from_ms(1_000)),
            messages: Default::default(),
            banks: 0,
            is_starved: false,
            split: None,
            is_subgroup: false,
            shortfall: None,
            recover: false,
            handover: None,
            shared: Default::default(),
        });
        let mut engines: Vec<_> = (0..ranks).map(|_| Offload::new(costs)).collect();
        (0..).zip(&mut engines).for_each(|(rank, engine)| engine.join(CONTEXT, Arc::clone(&plan), rank));
        let (free_at, fate) = (vec![[Time::ZERO; 2]; engines.len()], Box::new(|_: &mut _| vec![Span::ZERO]));
        Self { plan, engines, now: Time::ZERO, free_at, flying: BTreeMap::new(), sent: vec![], fate, events: vec![] }
    }

    fn send(&mut self, from: usize, to: u32, tag: u32, bytes: &[u8]) {
        self.engines[from].send(self.now, CONTEXT, 0, to, tag, bytes.to_vec().into());
    }

    fn receive(&mut self, at: usize, from: Option<u32>, tag: Option<u32>, room: usize) {
        self.engines[at].receive(self.now, CONTEXT, 0, from, tag, vec![0; room].into());
    }

    fn start(&mut self, rank: usize, run: Run) {
        self.engines[rank].start(self.now, run);
    }

    /// Runs until nothing is left to happen, or for 5 ms.
    fn settle(&mut self) {
        let end = self.now + Span::from_ms(5);
        while self.now < end {
            (0..self.engines.len()).for_each(|rank| self.serve(rank));
            let ports = self.free_at.iter().map(|&[out, _]| out).filter(|&at| at > self.now);
            let arrival = self.flying.keys().next().map(|&(at, _)| at);
            let deadlines = self.engines.iter().filter_map(Offload::poll_deadline);
            let Some(next) = ports.chain(arrival).chain(deadlines).min() else { return };
            self.now = self.now.max(next);
            while let Some(entry) = self.flying.first_entry().filter(|entry| entry.key().0 <= next) {
                let (rank, packet) = entry.remove();
                self.engines[rank].handle_packet(next, Packet::new(&packet).unwrap());
            }
        }
    }

    fn serve(&mut self, rank: usize) {
        let (engine, mut space) = (&mut self.engines[rank], [0xaa; MAX_PACKET]);
        engine.handle_timeout(self.now);
        let len = (self.free_at[rank][0] <= self.now).then(|| engine.poll_transmit(self.now, 0, &mut space)).flatten();
        self.events.extend(std::iter::from_fn(|| engine.poll_event()).map(|event| (rank, self.now, event)));
        let Some(len) = len else { return };
        self.free_at[rank][0] = self.now + PACKET_TIME;
        let packet = Packet::new(&space[..len]).unwrap();
        self.sent.push(packet.bytes().to_vec());
        for (to, member) in self.plan.members.iter().enumerate() {
            if if packet.is_multicast() { to != rank } else { member.address == packet.dst() } {
                let arrival = (self.now + DELAY).max(self.free_at[to][1]);
                self.free_at[to][1] = arrival + PACKET_TIME;
                let mut copy = packet.bytes().to_vec();
                for extra in (self.fate)(&mut copy) {
                    self.flying.insert((arrival + extra, self.sent.len() << 16 | to), (to, copy.clone()));
                }
            }
        }
    }

    /// The sender, tag, length and bytes of each message that programs have received.
    fn received(&self) -> Vec<(u32, u32, usize, &[u8])> {
        let received = self.events.iter().filter_map(|(.., event)| match event {
            Event::Received { from, tag, len, buffer, .. } => Some((*from, *tag, *len, buffer.bytes()?)),
            _ => None,
        });
        received.collect()
    }

    /// The time in ns, the run and the flags of each of a rank's finished runs.
    fn finished(&self, rank: usize) -> Vec<(u64, &Run, Flags)> {
        let finished = self.events.iter().filter_map(|(at, time, event)| match event {
            Event::Finished { run, flags, failed: false } if *at == rank => Some((time.as_ns(), run, *flags)),
            _ => None,
        });
        finished.collect()
    }

    fn retransmissions(&self) -> u64 {
        self.engines.iter().map(|engine| engine.counters().retransmissions).sum()
    }

    fn assert_idle(&self) {
        assert!(self.engines.iter().all(Offload::is_idle), "state is left at {}", self.now);
    }
}

fn label(packet: &[u8]) -> Option<Label> {
    Label::parse(WriteMsg::parse(Packet::new(packet).ok()?).ok()?.rcvtag?)
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index * 31 + index / 251 + len) as u8).collect()
}

fn send(to: u32, len: usize) -> Action {
    Action::Send { to, tag: 0, from: Region::new(Area::Input, 0, len) }
}

fn recv(from: u32, len: usize) -> Action {
    Action::Recv { from: Some(from), tag: Some(0), into: Region::new(Area::Output, 0, len) }
}

fn after(all: &[u32], action: Action) -> Step {
    Step { all: all.into(), ..Step::new(action) }
}

/// A run whose buffers fit its steps, with a pattern as input.
fn run(collective: u64, steps: Vec<Step>) -> Run {
    let extent = |area| {
        let regions = steps.iter().flat_map(|step| [step.action.reads(), step.action.writes()]).flatten();
        regions.filter(|region| region.buffer == area).map(Region::end).max().unwrap_or(0)
    };
    let (input, output) = (pattern(extent(Area::Input)).into(), vec![0; extent(Area::Output)].into());
    let schedule = Arc::new(Schedule { scratch_bytes: extent(Area::Scratch), steps, is_continued: false });
    Run { context: CONTEXT, collective, schedule, exact: true, input, output, ..Run::default() }
}

fn one(collective: u64, action: Action) -> Run {
    run(collective, vec![Step::new(action)])
}

#[test]
fn messages_of_every_length_arrive_expected_or_not() {
    for len in [0, 1, 256, 257, EAGER_LIMIT, EAGER_LIMIT + 1, 700_001] {
        for (to, expected) in [(1, true), (1, false), (0, true), (0, false)] {
            let mut star = Star::new(2, Costs::default());
            star.send(0, to, 9, &pattern(len));
            if !expected {
                star.settle();
                assert_eq!(star.events.len(), usize::from(len <= EAGER_LIMIT), "only an eager send ends unreceived");
            }
            star.receive(to as usize, None, None, len);
            star.settle();
            assert!(star.received() == [(0, 9, len, &pattern(len)[..])], "{len} bytes to {to}");
            assert_eq!((star.retransmissions(), star.sent.is_empty()), (0, to == 0));
            star.assert_idle();
        }
    }
}

#[test]
fn a_long_message_is_cut_to_fit_and_the_rest_is_never_sent() {
    let mut star = Star::new(2, Costs::default());
    star.send(0, 1, 0, &pattern(1 << 20));
    star.receive(1, None, None, 10);
    star.settle();
    assert_eq!(star.received(), [(0, 0, 1 << 20, &pattern(1 << 20)[..10])]);
    assert!(star.sent.len() < 300);
    star.assert_idle();
}

#[test]
fn unexpected_bytes_are_bounded_and_order_is_kept() {
    let mut star = Star::new(2, Costs::default());
    (0..40).for_each(|tag| star.send(0, 1, tag, &pattern(50_000)));
    star.settle();
    assert!(star.sent.iter().map(Vec::len).sum::<usize>() < CREDIT * 5 / 4);
    (0..40).for_each(|_| star.receive(1, Some(0), None, 50_000));
    star.settle();
    assert!(
        star.received()
            .iter()
            .map(|&(_, tag, _, bytes)| (tag, bytes == pattern(50_000)))
            .eq((0..40).map(|tag| (tag, true)))
    );
    assert_eq!(star.retransmissions(), 0);
    star.assert_idle();
}

#[test]
fn many_to_one_queues_and_polls_but_resends_nothing() {
    let mut star = Star::new(33, Costs::default());
    for rank in 1..33 {
        star.send(rank, 0, 0, &pattern(20_000));
        star.receive(0, None, None, 20_000);
    }
    star.settle();
    assert!(star.engines[32].counters().polls > 0);
    assert_eq!((star.received().len(), star.retransmissions()), (32, 0));
    star.assert_idle();
}

#[test]
fn one_lost_packet_is_resent_once_wherever_it_is() {
    for victim in 0..5 {
        let mut star = Star::new(2, Costs::default());
        let mut pending = true;
        star.fate = Box::new(move |packet| {
            let hit = label(packet).is_some_and(|label| label.sequence == victim) && std::mem::take(&mut pending);
            if hit { vec![] } else { vec![Span::ZERO] }
        });
        star.send(0, 1, 0, &pattern(1_200));
        star.receive(1, None, None, 1_200);
        star.settle();
        assert_eq!((star.received()[0].3, star.retransmissions()), (&pattern(1_200)[..], 1));
        star.assert_idle();
    }
}

#[test]
fn a_silent_peer_gets_one_window_and_then_ever_rarer_polls() {
    let mut star = Star::new(2, Costs::default());
    star.fate = Box::new(|_| vec![]);
    star.send(0, 1, 0, &pattern(60_000));
    star.settle();
    let polls = star.engines[0].counters().polls as usize;
    assert_eq!(star.sent.len(), WINDOW as usize + polls);
    assert!((20..200).contains(&polls), "{polls} polls in 5,000 first intervals");
    star.engines[0].leave(CONTEXT);
    star.assert_idle();
}

#[test]
fn everything_arrives_through_loss_duplication_and_reordering() {
    const LENGTHS: [usize; 4] = [0, 300, 9_000, 70_000];
    for seed in 0..8 {
        let (mut star, mut rng) = (Star::new(3, Costs::default()), Rng::new(seed));
        star.fate = Box::new(move |_| match rng.below(10) {
            0..=2 => vec![],
            3 => vec![Span::ZERO, Span::from_ns(rng.below(3_000) + 1)],
            4 => vec![Span::from_ns(rng.below(3_000))],
            _ => vec![Span::ZERO],
        });
        for (rank, len) in (0..3).flat_map(|rank| LENGTHS.map(|len| (rank, len))) {
            star.send(rank, (rank as u32 + 1) % 3, 0, &pattern(len));
            star.receive(rank, None, None, len);
        }
        star.settle();
        assert_eq!(star.received().iter().filter(|&&(_, _, len, bytes)| bytes == pattern(len)).count(), 12);
        star.assert_idle();
    }
}

#[test]
fn a_packet_with_a_wrong_source_context_key_or_epoch_changes_nothing() {
    let changes: [fn(&mut WriteMsg); 6] = [
        |write| write.header.src = GlobalId(99),
        |write| write.reqctxid += 1,
        |write| write.rspctxid += 1,
        |write| write.header.akey += 1,
        |write| write.rcvtag.as_mut().unwrap()[4] += 1,
        |write| write.rcvtag = None,
    ];
    for change in changes {
        let mut star = Star::new(2, Costs::default());
        star.fate = Box::new(move |packet| {
            let (mut write, mut space) = (WriteMsg::parse(Packet::new(packet).unwrap()).unwrap(), [0; MAX_PACKET]);
            change(&mut write);
            let len = write.encode(&mut space);
            *packet = space[..len].to_vec();
            vec![Span::ZERO]
        });
        star.send(0, 1, 0, b"hello");
        star.settle();
        assert!(star.engines[1].is_idle() && !star.engines[0].is_idle());
    }
}

#[test]
fn a_member_that_sends_nonsense_causes_no_panic() {
    for seed in 0..20 {
        let (mut star, mut rng) = (Star::new(2, Costs::default()), Rng::new(seed));
        star.fate = Box::new(move |packet| {
            let at = 12 + rng.below(packet.len() as u64 - 12) as usize;
            packet[at.min(12 + rng.below(24) as usize)] ^= u8::from(rng.below(30) == 0) << rng.below(8);
            vec![Span::ZERO]
        });
        for rank in 0..2 {
            let both = [send(1 - rank, 70_000), recv(1 - rank, 70_000)];
            star.start(rank as usize, run(0, both.map(Step::new).into()));
        }
        star.settle();
        star.engines.iter_mut().for_each(|engine| engine.leave(CONTEXT));
        star.assert_idle();
    }
}

#[test]
fn sends_to_different_peers_interleave_and_those_to_one_do_not() {
    let mut star = Star::new(3, Costs::default());
    [1, 1, 2].into_iter().for_each(|to| star.send(0, to, 0, &pattern(512)));
    star.settle();
    let writes = star.sent.iter().filter_map(|packet| WriteMsg::parse(Packet::new(packet).unwrap()).ok());
    let rank = |write: &WriteMsg| star.plan.members.iter().position(|member| member.address == write.header.dst);
    let order: Vec<_> = writes.map(|write| (rank(&write).unwrap(), write.msgid, write.woff)).collect();
    assert_eq!(order, [(1, 0, 0), (2, 0, 0), (1, 0, 1), (2, 0, 1), (1, 1, 0), (1, 1, 1)]);
}

#[test]
fn steps_wait_for_all_for_any_and_for_a_start() {
    let calc = |cpu, ns| Step { cpu, ..Step::new(Action::Calc(Span::from_ns(ns))) };
    let finish = |last: Step| {
        let mut star = Star::new(2, Costs::default());
        let optional = |step| Step { optional: true, ..step };
        star.start(0, run(0, vec![optional(calc(0, 30)), optional(calc(0, 5)), optional(calc(1, 20)), last]));
        star.settle();
        star.assert_idle();
        star.finished(0)[0].0
    };
    assert_eq!(finish(Step { all: vec![1, 2].into(), ..calc(2, 1) }), 36);
    assert_eq!(finish(Step { any: vec![1, 2].into(), ..calc(2, 1) }), 21);
    assert_eq!(finish(Step { started: vec![1].into(), ..calc(2, 1) }), 31);
}

#[test]
fn versions_posted_ahead_are_used_in_order_each_with_its_own_buffer() {
    let mut star = Star::new(2, Costs::default());
    // The numbers on the wire wrap on the way.
    let first = u64::from(u32::MAX) - 1;
    star.engines.iter_mut().for_each(|engine| engine.retire(CONTEXT, first));
    (0..4).for_each(|version| star.start(1, one(first + version, recv(0, 1))));
    for version in 0..4 {
        star.start(0, Run { input: vec![version as u8].into(), ..one(first + version, send(1, 1)) });
        star.settle();
        let (_, run, _) = star.finished(1)[version as usize];
        assert_eq!((run.collective, run.output.bytes()), (first + version, Some(&[version as u8][..])));
    }
}

#[test]
fn an_overflow_reaches_the_rank_that_only_receives_the_sum() {
    let mut star = Star::new(2, Costs { reduce_rate: "4GB/s".parse().ok(), ..Costs::default() });
    let (input, sum) = (Region::new(Area::Input, 0, 4), Region::new(Area::Scratch, 0, 4));
    let steps = vec![
        Step::new(Action::Copy { into: sum, from: input }),
        after(&[0], Action::Combine { into: sum, from: input }),
        after(&[1], Action::Send { to: 1, tag: 0, from: sum }),
    ];
    let reduction = Reduction::new(DataType::F32, Op::Sum, None).ok();
    star.start(0, Run { reduction, input: f32::MAX.to_le_bytes().to_vec().into(), ..run(0, steps) });
    star.start(1, one(0, recv(0, 4)));
    star.settle();
    let (ns, run, flags) = star.finished(1)[0];
    assert_eq!((ns, run.output.bytes(), flags.overflow), (101, Some(&f32::INFINITY.to_le_bytes()[..]), true));
}

#[test]
fn a_message_that_disagrees_is_reported_and_never_matched() {
    for (signature, len, early) in [(1, 8, false), (1, 8, true), (0, 9, false), (0, 9, true)] {
        let mut star = Star::new(2, Costs::default());
        star.start(0, Run { signature, ..one(0, send(1, len)) });
        if early {
            star.settle();
        }
        star.start(1, one(0, recv(0, 8)));
        star.settle();
        assert!(
            matches!(star.events[1..], [(1, _, Event::Mismatch { rank: 0, signature: theirs, .. })] if theirs == signature)
        );
        assert!(star.engines[1].cancel(CONTEXT, 0).is_some());
        star.assert_idle();
    }
}

#[test]
fn messages_of_a_collective_that_is_over_are_dropped_and_free_their_senders() {
    let endings: [fn(&mut Offload); 2] = [|engine| drop(engine.cancel(CONTEXT, 0)), |engine| engine.retire(CONTEXT, 1)];
    for (end, early) in endings.into_iter().flat_map(|end| [(end, false), (end, true)]) {
        let mut star = Star::new(2, Costs::default());
        star.start(0, one(0, send(1, 100_000)));
        if early {
            star.settle();
        }
        end(&mut star.engines[1]);
        star.settle();
        assert_eq!(star.finished(0).len(), 1);
        star.assert_idle();
    }
}

#[test]
fn a_stalled_run_names_its_peers() {
    let mut star = Star::new(4, Costs::default());
    star.start(0, run(0, vec![Step::new(recv(1, 8)), Step::new(send(2, 100_000)), after(&[0], recv(3, 8))]));
    star.settle();
    assert_eq!(star.engines[0].waits_for(CONTEXT, 0), [1, 2].into());
}

#[test]
fn a_run_that_does_not_fit_its_buffers_fails() {
    let mut star = Star::new(2, Costs::default());
    star.start(0, Run { input: Buffer::default(), ..one(0, send(1, 8)) });
    star.settle();
    assert!(matches!(star.events[..], [(0, _, Event::Finished { failed: true, .. })]));
    star.assert_idle();
}

#[test]
fn a_multicast_is_received_whole_or_not_at_all() {
    let mut star = Star::new(3, Costs::default());
    let mut copies = 0;
    star.fate = Box::new(move |_| {
        copies += 1;
        if copies == 4 { vec![] } else { vec![Span::ZERO, PACKET_TIME] }
    });
    let into = Region::new(Area::Output, 0, 1_000);
    (1..3).for_each(|rank| star.start(rank, one(0, Action::RecvMulticast { from: 0, tag: 4, into })));
    star.start(0, one(0, Action::Multicast { tag: 4, from: Region::new(Area::Input, 0, 1_000) }));
    star.settle();
    assert_eq!(star.finished(1)[0].1.output.bytes(), Some(&pattern(1_000)[..]));
    assert_eq!((star.finished(2).len(), star.sent.len()), (0, 4));
}

#[test]
fn loggp_spaces_messages_by_the_gap_and_charges_both_ends() {
    let machine =
        LogGp { gap: Span::from_ns(400), gap_per_byte: Span::from_ns(2), eager_limit: 11, ..LogGp::default() };
    let costs = Costs { overhead: Span::from_ns(150), loggp: Some(machine), ..Costs::default() };
    let mut star = Star::new(3, Costs { matching: Span::from_ns(7), ..costs });
    star.start(0, run(0, vec![Step::new(send(1, 11)), Step::new(send(2, 11))]));
    (1..3).for_each(|rank| star.start(rank, one(0, recv(0, 11))));
    star.settle();
    // These links take their time, which a LogGOPS machine's do not: the offer, the request and the data each cross one.
    let trip = 150 + 3 * 100 + 10 * 2;
    assert_eq!([0, 1, 2].map(|rank| star.finished(rank)[0].0), [420 + 150, trip, 420 + trip]);
}

#[test]
fn computation_delays_a_schedule_on_the_host_and_not_an_offloaded_one() {
    for (execute, ns) in [(Execute::Offload, 200), (Execute::Host, 5_100)] {
        let mut star = Star::new(3, Costs { execute, ..Costs::default() });
        star.engines[1].host_busy(Time::ZERO, Time::ZERO + Span::from_us(5));
        star.start(0, one(0, send(1, 8)));
        star.start(1, run(0, vec![Step::new(recv(0, 8)), after(&[0], send(2, 8))]));
        star.start(2, one(0, recv(1, 8)));
        star.settle();
        assert!((ns..=ns + 10).contains(&star.finished(2)[0].0), "{execute:?}");
    }
}
