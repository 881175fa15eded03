//! Running one async program on every rank, in virtual time or on namespaces.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::{panic, thread};

use genz_client::protocol::{Call, Verb};
use genz_client::session::{Session, Transport, lock};
use genz_client::{ErrorKind, Member};
use genz_collective::RankSet;
use genz_fabric::driver::{self, Driver as _};
use genz_fabric::{Span, Time};
use genz_runtime::attach::{self, AttachEvent, JobFabric};
use genz_runtime::node::{Control, Event};
use genz_runtime::setup;
use genz_scenario::{Driver, Error, Result, Scenario};
use genz_sim::Sim;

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
    let mut fabric = JobFabric::open(scenario)?;
    let members =
        fabric.sockets().into_iter().map(Member::attach_to).collect::<Result<Vec<_>, _>>().map_err(Error::run)?;
    let has_failed = AtomicBool::new(false);
    let run_rank = |member: Member| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let run = panic::AssertUnwindSafe(|| runtime.map(|runtime| runtime.block_on(program(member))));
        let outcome = panic::catch_unwind(run);
        has_failed.fetch_or(!matches!(outcome, Ok(Ok(_))), Ordering::Relaxed);
        outcome
    };
    thread::scope(|scope| {
        let threads: Vec<_> = members.into_iter().map(|member| scope.spawn(move || run_rank(member))).collect();
        let is_over = || has_failed.load(Ordering::Relaxed) || threads.iter().all(|thread| thread.is_finished());
        // Either way the fabric ends here, which frees any program that still waits on it.
        let served = fabric.serve(is_over).and_then(|()| fabric.close());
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
    let config = setup::driver_config(scenario);
    let mut runner = attach::start(scenario, None, |topology, make| Ok(Sim::new(topology.clone(), config, make)?))?;
    let placement = runner.manager.placement().to_vec();
    let size = placement.len() as u32;
    let ((calls, posted), now) = (mpsc::channel(), Arc::new(Mutex::new(Time::ZERO)));
    let session = |rank| Session::new(rank, size, Arc::new(Simulated { rank, calls: calls.clone(), now: now.clone() }));
    let sessions: BTreeMap<_, _> = placement.iter().copied().zip((0..size).map(session)).collect();
    let mut tasks = Tasks::new(placement.iter().map(|node| program(Member::new(Arc::clone(&sessions[node])))));
    // Every operation but a receive ends within its span or its timeout. A channel to a dead peer polls for ever, so
    // the simulator running dry cannot be the sign of a stall.
    let mut longest_wait = Span::ZERO;
    loop {
        tasks.poll_woken();
        for (rank, call, input) in posted.try_iter() {
            if let Verb::Join { timeout: span, .. } | Verb::Sleep { span, .. } = call.verb {
                longest_wait = longest_wait.max(span * 4);
            }
            runner.driver.control(placement[rank as usize], Control::Host((call, input.into())))?;
        }
        if tasks.running.is_empty() {
            runner.driver.finish()?;
            return Ok(tasks.results.into_values().collect());
        }
        let event = runner.step(runner.driver.now() + longest_wait + Span::from_ms(1))?;
        *lock(&now) = runner.driver.now();
        match event {
            Some(driver::Event::Node(node, Event::Host(AttachEvent::Reply(answer)))) => {
                sessions[&node].deliver(answer.token, (answer.reply, answer.output.into_vec()))
            }
            Some(driver::Event::Unreachable(node)) => {
                let error = genz_client::Error::new(ErrorKind::Disconnected, "this member's endpoint was killed");
                sessions.get(&node).into_iter().for_each(|session| session.lose(&error));
            }
            Some(_) => {}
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

/// A rank's way to its endpoint in the simulator, which takes the calls and sets the time.
struct Simulated {
    rank: u32,
    calls: mpsc::Sender<(u32, Call, Vec<u8>)>,
    now: Arc<Mutex<Time>>,
}

impl Transport for Simulated {
    fn now(&self) -> Time {
        *lock(&self.now)
    }

    fn transmit(&self, call: Call, input: Cow<[u8]>) -> Result<(), genz_client::Error> {
        let ended = |_| genz_client::Error::new(ErrorKind::Disconnected, "the simulation has ended");
        self.calls.send((self.rank, call, input.into_owned())).map_err(ended)
    }

    fn check_blocking(&self) -> Result<(), genz_client::Error> {
        Err(genz_client::Error::refused("blocking would stop virtual time; use `.await`"))
    }
}

/// The simulated programs, which are polled in the order of their ranks.
struct Tasks<F: Future> {
    running: BTreeMap<u32, (Pin<Box<F>>, Waker)>,
    results: BTreeMap<u32, F::Output>,
    woken: Arc<Mutex<BTreeSet<u32>>>,
}

struct TaskWaker {
    rank: u32,
    woken: Arc<Mutex<BTreeSet<u32>>>,
}

impl<F: Future> Tasks<F> {
    fn new(programs: impl Iterator<Item = F>) -> Self {
        let woken = Arc::new(Mutex::new(BTreeSet::new()));
        let waker = |rank| Waker::from(Arc::new(TaskWaker { rank, woken: Arc::clone(&woken) }));
        let running: BTreeMap<_, _> =
            (0..).zip(programs).map(|(rank, program)| (rank, (Box::pin(program), waker(rank)))).collect();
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

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        lock(&self.woken).insert(self.rank);
    }
}
