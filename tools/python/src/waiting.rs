//! How Python's threads wait for Rust: without the GIL, and with an ear for Ctrl-C.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use genz_client::session::lock;
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;

use crate::errors;

/// Between two looks for a signal.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// How long interrupted work gets to remove its unfinished files, before it is left to end by itself.
const CLEAN_UP: Duration = Duration::from_millis(500);

/// The next message, or `None` once the sender has gone.
pub fn receive<T: Send>(py: Python<'_>, messages: &Mutex<Receiver<T>>) -> PyResult<Option<T>> {
    loop {
        match py.detach(|| lock(messages).recv_timeout(SIGNAL_CHECK)) {
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            other => return Ok(other.ok()),
        }
    }
}

/// Starts a thread with as much stack as a command has.
pub fn spawn(work: impl FnOnce() + Send + 'static) -> PyResult<()> {
    thread::Builder::new().name("genz".into()).stack_size(8 << 20).spawn(work).map(drop).map_err(errors::run)
}

/// Does `work` on another thread. If a signal raises an exception meanwhile, `cancel` is to make it end soon.
pub fn in_background<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
    cancel: impl FnOnce(),
) -> PyResult<T> {
    let (sender, result) = mpsc::channel();
    spawn(move || drop(sender.send(work())))?;
    let result = Mutex::new(result);
    let received = receive(py, &result).inspect_err(|_| {
        cancel();
        py.detach(|| drop(lock(&result).recv_timeout(CLEAN_UP)));
    });
    received?.ok_or_else(|| errors::run("genz has panicked, which is a bug; standard error says where"))
}

/// Wakes the threads that wait for one member's requests.
///
/// In the simulator it also makes them take turns with it, so that virtual time stands still while a program runs.
#[derive(Default)]
pub struct Waiter {
    state: Mutex<State>,
    changed: Condvar,
    is_ended: AtomicBool,
}

#[derive(Default)]
struct State {
    wakings: u64,
    /// In the simulator: how to ask for a turn, and whether the program has one.
    simulator: Option<Waker>,
    has_turn: bool,
}

impl Waiter {
    /// The waiter of a simulated program, which runs only inside [`Self::give_turn`].
    pub fn simulated() -> Self {
        Self {
            state: Mutex::new(State { simulator: Some(Waker::noop().clone()), ..State::default() }),
            ..Self::default()
        }
    }

    /// Polls until there is a result. `None` waits for ever.
    pub fn wait<T: Send>(
        self: &Arc<Self>,
        py: Python<'_>,
        timeout: Option<Duration>,
        mut poll: impl FnMut(&mut Context) -> Poll<T> + Send,
    ) -> PyResult<T> {
        let (waker, began) = (Waker::from(Arc::clone(self)), Instant::now());
        loop {
            self.check_open()?;
            let seen = lock(&self.state).wakings;
            if let Poll::Ready(result) = poll(&mut Context::from_waker(&waker)) {
                return Ok(result);
            }
            let left = timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(began.elapsed()));
            if left.is_zero() {
                return Err(PyTimeoutError::new_err("the operation has not ended"));
            }
            py.detach(|| self.sleep(seen, left.min(SIGNAL_CHECK)));
            py.check_signals()?;
        }
    }

    /// Refuses to go on in a simulation that is over.
    pub fn check_open(&self) -> PyResult<()> {
        if self.is_ended() { Err(errors::run("the simulation has ended")) } else { Ok(()) }
    }

    /// Blocks a simulated program until its first turn.
    pub fn await_turn(&self) {
        drop(self.until(lock(&self.state), |state| state.has_turn));
    }

    /// Lets the program run until it waits or ends.
    pub fn give_turn(&self, context: &Context) -> Poll<()> {
        let mut state = lock(&self.state);
        (state.simulator, state.has_turn) = (Some(context.waker().clone()), true);
        self.changed.notify_all();
        drop(self.until(state, |state| !state.has_turn));
        if self.is_ended() { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Ends a simulated program's turns for good.
    pub fn end(self: &Arc<Self>) {
        self.is_ended.store(true, Ordering::Relaxed);
        self.wake_by_ref();
        self.changed.notify_all();
    }

    fn is_ended(&self) -> bool {
        self.is_ended.load(Ordering::Relaxed)
    }

    fn sleep(&self, seen: u64, longest: Duration) {
        let mut state = lock(&self.state);
        if state.simulator.is_none() {
            return drop(self.changed.wait_timeout_while(state, longest, |state| state.wakings == seen));
        }
        state.has_turn = false;
        self.changed.notify_all();
        drop(self.until(state, |state| state.has_turn));
    }

    fn until<'a>(&self, state: MutexGuard<'a, State>, holds: impl Fn(&State) -> bool) -> impl Sized + 'a {
        self.changed.wait_while(state, |state| !holds(state) && !self.is_ended())
    }
}

impl Wake for Waiter {
    fn wake(self: Arc<Self>) {
        let mut state = lock(&self.state);
        state.wakings += 1;
        let simulator = state.simulator.clone();
        drop(state);
        simulator.map_or_else(|| self.changed.notify_all(), Waker::wake);
    }
}
