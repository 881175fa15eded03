//! Running one async program on every rank, in virtual time or on namespaces.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::{panic, thread};

use genz_collective::RankSet;
use genz_fabric::driver::Driver as _;
use genz_fabric::{Span, Time};

use super::protocol::Verb;
use super::session::{Session, Transport, lock};
use super::stage::{News, Stage, Venue};
use super::{Member, host};
use crate::assembly::Control;
use crate::scenario::Driver;
use crate::{Error, Result, Scenario};

/// Makes the scenario's fabric, runs `program` on each of its ranks, and gives what they return, by rank.
///
/// The scenario gives the driver, the topology, the costs, the faults and the capture; not workloads or flows.
///
/// - In the simulator the programs take turns on this thread, in a fixed order, so one seed gives one run. They may
///   await only what their [`Member`] gives them, and computing takes no time unless they say so with
///   [`Member::compute`]. If all that are left wait for what can never come, the error names them.
/// - On namespaces each has a thread with a tokio runtime.
///
/// # Panics
/// If a program does.
pub fn launch<T, F>(scenario: &Scenario, program: impl Fn(Member) -> F + Sync) -> Result<Vec<T>>
where
    T: Send,
    F: Future<Output = T>,
{
    if scenario.driver == Driver::Sim { in_virtual_time(scenario, program) } else { on_namespaces(scenario, program) }
}

fn on_namespaces<T, F>(scenario: &Scenario, program: impl Fn(Member) -> F + Sync) -> Result<Vec<T>>
where
    T: Send,
    F: Future<Output = T>,
{
    let mut venue = Venue::open(scenario)?;
    let members =
        venue.sockets().into_iter().map(Member::attach_to).collect::<Result<Vec<_>, _>>().map_err(Error::run)?;
    let has_failed = AtomicBool::new(false);
    let play = |member: Member| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let run = panic::AssertUnwindSafe(|| runtime.map(|runtime| runtime.block_on(program(member))));
        let outcome = panic::catch_unwind(run);
        has_failed.fetch_or(!matches!(outcome, Ok(Ok(_))), Ordering::Relaxed);
        outcome
    };
    thread::scope(|scope| {
        let threads: Vec<_> = members.into_iter().map(|member| scope.spawn(move || play(member))).collect();
        let is_over = || has_failed.load(Ordering::Relaxed) || threads.iter().all(|thread| thread.is_finished());
        // Either way the fabric ends here, which frees any program that still waits on it.
        let served = venue.serve(is_over).and_then(|()| venue.close());
        let outcomes = threads.into_iter().map(|thread| thread.join().and_then(|outcome| outcome));
        let results: Vec<_> =
            outcomes.map(|outcome| outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))).collect();
        served?;
        results
            .into_iter()
            .collect::<Result<_, _>>()
            .map_err(|cause| Error::run(format_args!("cannot start tokio: {cause}")))
    })
}

fn in_virtual_time<T, F: Future<Output = T>>(scenario: &Scenario, program: impl Fn(Member) -> F) -> Result<Vec<T>> {
    let mut stage = Stage::simulate(scenario)?;
    let size = stage.placement.len() as u32;
    let ((calls, posted), now) = (mpsc::channel(), Arc::new(Mutex::new(Time::ZERO)));
    let session = |rank| Session::new(rank, size, Transport::Virtual { calls: calls.clone(), now: Arc::clone(&now) });
    let sessions: BTreeMap<_, _> = stage.placement.iter().copied().zip((0..size).map(session)).collect();
    let mut tasks = Tasks::new(stage.placement.iter().map(|node| program(Member::new(Arc::clone(&sessions[node])))));
    // Every operation but a receive ends within its span or its timeout. A channel to a dead peer polls for ever, so
    // the simulator running dry cannot be the sign of a stall.
    let mut patience = Span::ZERO;
    loop {
        tasks.poll_woken();
        for (rank, call, input) in posted.try_iter() {
            if let Verb::Join { timeout: span, .. } | Verb::Sleep { span, .. } = call.verb {
                patience = patience.max(span * 4);
            }
            let control = Control::Guest(host::Control::Call(call, input.into()));
            stage.driver.control(stage.placement[rank as usize], control)?;
        }
        if tasks.running.is_empty() {
            stage.driver.finish()?;
            return Ok(tasks.results.into_values().collect());
        }
        let news = stage.step(stage.driver.now() + patience + Span::from_ms(1))?;
        *lock(&now) = stage.driver.now();
        match news {
            Some(News::Letter(node, letter)) => {
                sessions[&node].deliver(letter.token, (letter.reply, letter.output.into_vec()))
            }
            Some(News::Dead(nodes)) => {
                let error = super::Error::disconnected("this member's endpoint was killed");
                nodes.iter().filter_map(|node| sessions.get(node)).for_each(|session| session.lose(&error));
            }
            None => {
                let stuck: RankSet = tasks.running.keys().copied().collect();
                return Err(Error::run(format_args!(
                    "the simulation has stalled with these ranks unfinished: {stuck}. They wait for a message that nobody \
                     sends, for a send that nobody receives, or for something outside the fabric"
                )));
            }
        }
    }
}

/// The simulated programs, which are polled in the order of their ranks.
struct Tasks<F: Future> {
    running: BTreeMap<u32, (Pin<Box<F>>, Waker)>,
    results: BTreeMap<u32, F::Output>,
    woken: Arc<Mutex<BTreeSet<u32>>>,
}

struct Bell {
    rank: u32,
    woken: Arc<Mutex<BTreeSet<u32>>>,
}

impl<F: Future> Tasks<F> {
    fn new(programs: impl Iterator<Item = F>) -> Self {
        let woken = Arc::new(Mutex::new(BTreeSet::new()));
        let bell = |rank| Waker::from(Arc::new(Bell { rank, woken: Arc::clone(&woken) }));
        let running: BTreeMap<_, _> =
            (0..).zip(programs).map(|(rank, program)| (rank, (Box::pin(program), bell(rank)))).collect();
        lock(&woken).extend(running.keys());
        Self { running, results: BTreeMap::new(), woken }
    }

    fn poll_woken(&mut self) {
        // The closure lets go of the lock before a program runs.
        for rank in std::iter::from_fn(|| lock(&self.woken).pop_first()) {
            if let Some((program, waker)) = self.running.get_mut(&rank)
                && let Poll::Ready(result) = program.as_mut().poll(&mut Context::from_waker(waker))
            {
                self.running.remove(&rank);
                self.results.insert(rank, result);
            }
        }
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        lock(&self.woken).insert(self.rank);
    }
}
