//! A program's open operations, and who is waiting for each.

use std::collections::BTreeMap;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use genz_fabric::Time;

use super::Error;
use super::connection::Connection;
use super::protocol::{Call, Reply, Verb};

/// A reply, and the bytes of its result.
pub type Answer = (Reply, Vec<u8>);

/// One program's dealings with its endpoint.
pub struct Session {
    pub rank: u32,
    pub size: u32,
    pub transport: Transport,
    state: Mutex<State>,
}

pub enum Transport {
    Socket(Arc<Connection>),
    /// The simulator takes each rank's calls with their input, and sets the time.
    Virtual {
        calls: Sender<(u32, Call, Vec<u8>)>,
        now: Arc<Mutex<Time>>,
    },
}

/// An operation's place in its session, for as long as anyone wants its answer.
pub struct Ticket {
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
    pub fn new(rank: u32, size: u32, transport: Transport) -> Arc<Self> {
        Arc::new(Self { rank, size, transport, state: Mutex::default() })
    }

    pub fn now(&self) -> Time {
        match &self.transport {
            Transport::Socket(connection) => connection.now(),
            Transport::Virtual { now, .. } => *lock(now),
        }
    }

    /// Posts an operation. If that fails, the failure is its answer.
    pub fn call(self: &Arc<Self>, verb: Verb, input: Vec<u8>) -> Ticket {
        let mut state = lock(&self.state);
        state.last_token += 1;
        let (token, lost) = (state.last_token, state.lost.clone());
        state.open.insert(token, Slot::default());
        drop(state);
        if let Some(error) = lost.or_else(|| self.transmit(Call { token, verb }, input).err()) {
            self.deliver(token, (Reply::Failed(error), Vec::new()));
        }
        Ticket { session: Arc::clone(self), token }
    }

    /// Sends a call that has no answer. If the endpoint has gone, the operations that it concerns say so.
    pub fn tell(&self, token: u64, verb: Verb) {
        let _ = self.transmit(Call { token, verb }, Vec::new());
    }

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

    /// Refuses to block where nothing could end the wait.
    pub fn check_blocking(&self) -> Result<(), Error> {
        match &self.transport {
            Transport::Virtual { .. } => Err(Error::refused("blocking would stop virtual time; use `.await`")),
            Transport::Socket(connection) if connection.is_reader() => {
                Err(Error::refused("a completion handler must not wait; give the request a handler of its own"))
            }
            Transport::Socket(_) => Ok(()),
        }
    }

    fn transmit(&self, call: Call, input: Vec<u8>) -> Result<(), Error> {
        match &self.transport {
            Transport::Socket(connection) => connection.transmit(call, &input),
            Transport::Virtual { calls, .. } => {
                calls.send((self.rank, call, input)).map_err(|_| Error::disconnected("the simulation has ended"))
            }
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Transport::Socket(connection) = &self.transport {
            connection.close();
        }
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
