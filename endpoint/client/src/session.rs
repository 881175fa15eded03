//! A program's open operations, and who is waiting for each.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::panic::RefUnwindSafe;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use genz_fabric::Time;

use crate::Error;
use crate::protocol::{Call, Reply, Verb};

/// A reply, and the bytes of its result.
pub type Answer = (Reply, Vec<u8>);

/// One program's dealings with its endpoint.
pub struct Session {
    pub(crate) rank: u32,
    pub(crate) size: u32,
    pub(crate) transport: Arc<dyn Transport>,
    state: Mutex<State>,
}

/// How calls reach the endpoint: by its socket, or through the simulator. Answers come back by [`Session::deliver`].
pub trait Transport: Send + Sync + RefUnwindSafe {
    /// The fabric's time.
    fn now(&self) -> Time;

    /// Sends a call with its input.
    fn transmit(&self, call: Call, input: Cow<[u8]>) -> Result<(), Error>;

    /// Refuses to block where nothing could end the wait.
    fn check_blocking(&self) -> Result<(), Error>;

    /// Ends the session at the endpoint.
    fn close(&self) {}
}

/// An operation's place in its session, for as long as anyone wants its answer.
pub(crate) struct Ticket {
    pub session: Arc<Session>,
    pub token: u64,
}

#[derive(Default)]
struct State {
    last_token: u64,
    open: BTreeMap<u64, Slot>,
    lost: Option<Error>,
}

#[derive(Default)]
struct Slot {
    partial: Option<Answer>,
    last: Option<Answer>,
    waker: Option<Waker>,
}

/// Locks a mutex whose contents stay sound even if a holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Session {
    /// The session of `rank`, among `size`.
    pub fn new(rank: u32, size: u32, transport: Arc<dyn Transport>) -> Arc<Self> {
        Arc::new(Self { rank, size, transport, state: Mutex::default() })
    }

    /// Posts an operation. If that fails, the failure is its answer.
    pub(crate) fn call(self: &Arc<Self>, verb: Verb, input: Cow<[u8]>) -> Ticket {
        let mut state = lock(&self.state);
        state.last_token += 1;
        let (token, lost) = (state.last_token, state.lost.clone());
        state.open.insert(token, Slot::default());
        drop(state);
        if let Some(error) = lost.or_else(|| self.transport.transmit(Call { token, verb }, input).err()) {
            self.deliver(token, (Reply::Failed(error), Vec::new()));
        }
        Ticket { session: Arc::clone(self), token }
    }

    /// Sends a call that has no answer. If the endpoint has gone, the operations that it concerns say so.
    pub(crate) fn tell(&self, token: u64, verb: Verb) {
        let _ = self.transport.transmit(Call { token, verb }, Cow::default());
    }

    /// Takes an answer, and wakes whoever waits for it.
    pub fn deliver(&self, token: u64, answer: Answer) {
        let waker = lock(&self.state).open.get_mut(&token).and_then(|slot| {
            if answer.0.is_last() { &mut slot.last } else { &mut slot.partial }.get_or_insert(answer);
            slot.waker.take()
        });
        // A handler may run inside `wake`, and post; so the lock has been let go.
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Fails every operation, open or to come.
    pub fn lose(&self, error: &Error) {
        let mut state = lock(&self.state);
        state.lost = Some(error.clone());
        let tokens: Vec<u64> = state.open.keys().copied().collect();
        drop(state);
        tokens.into_iter().for_each(|token| self.deliver(token, (Reply::Failed(error.clone()), Vec::new())));
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.transport.close();
    }
}

impl Ticket {
    /// The last answer, with a failure as the error.
    pub async fn answer(&self) -> Result<Answer, Error> {
        match std::future::poll_fn(|context| self.poll(context, |slot| slot.last.take())).await {
            (Reply::Failed(error), _) => Err(error),
            answer => Ok(answer),
        }
    }

    /// The partial answer, or `None` once it is clear that none will come.
    pub fn poll_partial(&self, context: &mut Context) -> Poll<Option<Answer>> {
        self.poll(context, |slot| (slot.partial.is_some() || slot.last.is_some()).then(|| slot.partial.take()))
    }

    pub fn take_partial(&self) -> Option<Answer> {
        lock(&self.session.state).open.get_mut(&self.token)?.partial.take()
    }

    fn poll<T>(&self, context: &mut Context, take: impl FnOnce(&mut Slot) -> Option<T>) -> Poll<T> {
        let mut state = lock(&self.session.state);
        let slot = state.open.entry(self.token).or_default();
        let Some(taken) = take(slot) else {
            slot.waker = Some(context.waker().clone());
            return Poll::Pending;
        };
        Poll::Ready(taken)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        // The slot's waker may own other tickets, so it is dropped after the lock.
        let slot = lock(&self.session.state).open.remove(&self.token);
        drop(slot);
    }
}
