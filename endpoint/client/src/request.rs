//! The handle of a posted operation.

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use genz_endpoint::AbortTarget;

use crate::protocol::Verb;
use crate::session::{Answer, Session, Ticket, lock};
use crate::{Error, Output};

type Pending<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// An operation that has been posted, and goes on whether or not anyone waits for it.
///
/// It is a future on any executor. Dropping it gives up the result and nothing else.
#[must_use = "a request's error shows only when it is awaited"]
pub struct Request<T> {
    session: Arc<Session>,
    pending: Pending<Result<T, Error>>,
    result: Option<Box<Result<T, Error>>>,
    /// Its result may since have been awaited through a reference.
    has_ended: bool,
    collective: Option<Collective<T>>,
}

/// What the request of a collective has besides its result.
pub(crate) struct Collective<T> {
    pub group: u32,
    pub ticket: Arc<Ticket>,
    pub decode: fn(Answer) -> Result<T, Error>,
}

impl<T: Send + 'static> Request<T> {
    /// Blocks the thread until the operation ends.
    ///
    /// In virtual time, and in a completion handler, nothing could end that wait: there it gives
    /// [`Refused`](crate::ErrorKind::Refused) unless the operation has ended already.
    pub fn wait(mut self) -> Result<T, Error> {
        if !self.is_done() {
            self.session.transport.check_blocking()?;
        }
        block_on(self)
    }

    /// Whether the operation has ended, so that waiting for it would take no time.
    pub fn is_done(&mut self) -> bool {
        self.advance(&mut Context::from_waker(Waker::noop()));
        self.has_ended
    }

    /// Calls `handler` once, when the operation ends. It runs on the thread that hears from the endpoint, or on this
    /// one if the operation has ended already.
    pub fn on_completion(self, handler: impl FnOnce(Result<T, Error>) + Send + 'static) {
        Arc::new(Handler(Mutex::new(Some(Box::pin(async { handler(self.await) }))))).wake();
    }

    pub(crate) fn new(session: &Arc<Session>, result: impl Future<Output = Result<T, Error>> + Send + 'static) -> Self {
        Self {
            session: Arc::clone(session),
            pending: Box::pin(result),
            result: None,
            has_ended: false,
            collective: None,
        }
    }

    pub(crate) fn of_collective(self, collective: Collective<T>) -> Self {
        Self { collective: Some(collective), ..self }
    }
}

impl<T: Send + 'static> Request<Output<T>> {
    /// The first phase's result of a two-phase collective, once. `None` if the collective ends without giving this
    /// member one: because it was late itself, or because of a failure.
    pub async fn partial(&mut self) -> Option<Output<T>> {
        let Collective { ticket, decode, .. } = self.collective.as_ref()?;
        let (decode, ticket) = (*decode, Arc::clone(ticket));
        let answer =
            if self.has_ended { ticket.take_partial() } else { poll_fn(|context| ticket.poll_partial(context)).await };
        decode(answer?).ok()
    }

    /// Blocks the thread for [`partial`](Self::partial), where [`wait`](Self::wait) would.
    pub fn wait_partial(&mut self) -> Result<Option<Output<T>>, Error> {
        if !self.is_done() {
            self.session.transport.check_blocking()?;
        }
        Ok(block_on(self.partial()))
    }

    /// Enters a collective that was posted [`ahead`](crate::Options::ahead).
    pub fn enter(&self) {
        self.tell(|group, _| Verb::Enter { group });
    }

    /// Ends the collective at every member, unless it completes first.
    pub fn abort(&self) {
        self.tell(|group, token| Verb::Abort { group, target: AbortTarget::Token(token) });
    }

    fn tell(&self, verb: impl FnOnce(u32, u64) -> Verb) {
        if let Some(Collective { group, ticket, .. }) = &self.collective {
            self.session.tell(ticket.token, verb(*group, ticket.token));
        }
    }
}

impl<T> Future for Request<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        assert!(!self.has_ended || self.result.is_some(), "a request gives its result once");
        self.advance(context);
        self.result.take().map_or(Poll::Pending, |result| Poll::Ready(*result))
    }
}

impl<T> Request<T> {
    fn advance(&mut self, context: &mut Context) {
        if !self.has_ended
            && let Poll::Ready(result) = self.pending.as_mut().poll(context)
        {
            (self.result, self.has_ended) = (Some(Box::new(result)), true);
        }
    }
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

/// A future that is polled by whoever wakes it.
struct Handler(Mutex<Option<Pending<()>>>);

impl Wake for Handler {
    fn wake(self: Arc<Self>) {
        let waker = Waker::from(Arc::clone(&self));
        lock(&self.0).take_if(|future| future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready());
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::park(),
        }
    }
}
