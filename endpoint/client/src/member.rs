//! A program's place on the fabric.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use genz_fabric::{Span, Time};

use crate::protocol::Verb;
use crate::session::{Session, lock};
use crate::{Error, Group, Request, connection};

/// One program on one endpoint. Clones are the same member.
#[derive(Clone)]
pub struct Member {
    session: Arc<Session>,
    timeout: Span,
}

impl Member {
    /// How long a member stays in one collective, or waits for a group to form, unless told otherwise.
    pub const DEFAULT_TIMEOUT: Span = Span::from_ms(30_000);

    /// Joins the fabric at the endpoint that `genz exec` names in `GENZ_SOCKET`.
    pub fn attach() -> Result<Self, Error> {
        let unset =
            || Error::disconnected("GENZ_SOCKET is not set; start this program with `genz exec NODE -- PROGRAM`");
        Self::attach_to(std::env::var_os("GENZ_SOCKET").ok_or_else(unset)?)
    }

    /// Joins the fabric at the endpoint that listens on this socket.
    pub fn attach_to(socket: impl AsRef<Path>) -> Result<Self, Error> {
        connection::connect(socket.as_ref()).map(Self::new)
    }

    /// Its rank among all the fabric's members.
    pub fn rank(&self) -> u32 {
        self.session.rank
    }

    /// How many ranks the fabric has.
    pub fn size(&self) -> u32 {
        self.session.size
    }

    /// The same member, with another timeout for the groups that it makes from now on.
    #[must_use]
    pub fn with_timeout(&self, timeout: Span) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// Makes a new group of every rank, each of which must call this.
    pub fn world(&self) -> Request<Group> {
        // A simulation has all its members in one process, and they share one list.
        static WORLD: Mutex<Option<Arc<[u32]>>> = Mutex::new(None);
        let mut world = lock(&WORLD);
        world.take_if(|ranks| ranks.len() != self.size() as usize);
        let ranks = Arc::clone(world.get_or_insert_with(|| (0..self.size()).collect()));
        Group::join(&self.session, self.timeout, 0, ranks)
    }

    /// Makes a group of these ranks of the fabric, in this order. Each of them must call this with the same list.
    pub fn group(&self, ranks: &[u32]) -> Request<Group> {
        Group::join(&self.session, self.timeout, 0, ranks.into())
    }

    /// The fabric's time, virtual or real, since it started.
    pub fn now(&self) -> Span {
        self.session.transport.now() - Time::ZERO
    }

    /// Lets the fabric's time pass.
    pub fn sleep(&self, span: Span) -> Request<()> {
        self.pause(span, false)
    }

    /// Stands for computation that takes this long. Unlike a sleep, it holds up schedules that run on the host.
    pub fn compute(&self, span: Span) -> Request<()> {
        self.pause(span, true)
    }

    #[doc(hidden)]
    pub fn new(session: Arc<Session>) -> Self {
        Self { session, timeout: Self::DEFAULT_TIMEOUT }
    }

    fn pause(&self, span: Span, computing: bool) -> Request<()> {
        let ticket = self.session.call(Verb::Sleep { span, computing }, Default::default());
        Request::new(&self.session, async move { ticket.answer().await.map(drop) })
    }
}

impl fmt::Debug for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Member").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}
