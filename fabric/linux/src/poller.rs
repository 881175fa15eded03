//! Waiting for descriptors, and the hook by which a node adds its own.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use genz_fabric::{Node, Time};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::clock::{Alarm, Clock};

/// A node that can live in a process of its own: its messages can cross a socket, and it may watch descriptors.
///
/// Messages are encoded by `postcard`, which does not describe itself: serde's `flatten`, `tag`, `untagged` and
/// `skip_serializing_if` do not survive it.
pub trait LinuxNode: Node<Control: Serialize + DeserializeOwned, Event: Serialize + DeserializeOwned> {
    /// Called once, in the node's process and namespace, before the fabric starts. An error stops the start.
    fn start(&mut self, _watcher: Watcher) -> io::Result<()> {
        Ok(())
    }

    /// The descriptor watched under `token` is ready or has hung up. It is called for as long as that lasts.
    fn handle_ready(&mut self, _now: Time, _token: u32) {}
}

/// Adds descriptors to those that a node's loop waits for.
#[derive(Clone, Debug)]
pub struct Watcher(Arc<Epoll>, Arc<AtomicBool>);

impl Watcher {
    /// Asks for [`LinuxNode::handle_ready`] whenever `fd` can be read. Closing its last copy ends that too.
    pub fn watch(&self, fd: impl AsFd, token: u32) -> io::Result<()> {
        self.1.store(true, Ordering::Relaxed);
        Ok(self.0.add(fd, Wakeup::Node(token).event(EpollFlags::EPOLLIN))?)
    }

    /// Also asks, or stops asking, for a call whenever the watched `fd` can be written.
    pub fn watch_writes(&self, fd: impl AsFd, token: u32, wanted: bool) -> io::Result<()> {
        Ok(self.0.modify(fd, &mut Wakeup::Node(token).event(interest(wanted)))?)
    }

    /// Stops watching `fd`.
    pub fn unwatch(&self, fd: impl AsFd) -> io::Result<()> {
        Ok(self.0.delete(fd)?)
    }
}

/// What a wake-up is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wakeup {
    Alarm,
    Channel(u32),
    Device(u32),
    Node(u32),
}

impl Wakeup {
    fn event(self, flags: EpollFlags) -> EpollEvent {
        let (kind, index) = match self {
            Self::Alarm => (0, 0),
            Self::Channel(index) => (1, index),
            Self::Device(index) => (2, index),
            Self::Node(token) => (3, token),
        };
        EpollEvent::new(flags, kind << 32 | u64::from(index))
    }

    fn of(event: &EpollEvent) -> Self {
        let index = event.data() as u32;
        match event.data() >> 32 {
            0 => Self::Alarm,
            1 => Self::Channel(index),
            2 => Self::Device(index),
            _ => Self::Node(index),
        }
    }
}

fn interest(writes: bool) -> EpollFlags {
    if writes { EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT } else { EpollFlags::EPOLLIN }
}

/// An epoll set with an alarm in it.
pub(crate) struct Poller {
    epoll: Arc<Epoll>,
    alarm: Alarm,
    /// Whether the node has ever added a descriptor.
    shared: Arc<AtomicBool>,
    /// Room for everything added, so that one wait misses nothing, and for some of a node's own.
    events: Vec<EpollEvent>,
}

impl Poller {
    pub fn new(clock: Clock) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let alarm = Alarm::new(clock)?;
        epoll.add(&alarm, Wakeup::Alarm.event(EpollFlags::EPOLLIN | EpollFlags::EPOLLET))?;
        Ok(Self { epoll: Arc::new(epoll), alarm, shared: Arc::default(), events: vec![EpollEvent::empty(); 16] })
    }

    pub fn watcher(&self) -> Watcher {
        Watcher(self.epoll.clone(), self.shared.clone())
    }

    /// Whether the node may be waiting for descriptors of its own.
    pub fn is_shared(&self) -> bool {
        self.shared.load(Ordering::Relaxed)
    }

    pub fn add(&mut self, fd: impl AsFd, source: Wakeup) -> io::Result<()> {
        self.events.push(EpollEvent::empty());
        Ok(self.epoll.add(fd, source.event(EpollFlags::EPOLLIN))?)
    }

    pub fn set_writes(&self, fd: impl AsFd, source: Wakeup, wanted: bool) -> io::Result<()> {
        Ok(self.epoll.modify(fd, &mut source.event(interest(wanted)))?)
    }

    pub fn remove(&self, fd: impl AsFd) -> io::Result<()> {
        Ok(self.epoll.delete(fd)?)
    }

    /// Replaces `ready` by what is ready. Without a `deadline` it does not sleep, and with one it may wake early.
    pub fn wait(&mut self, deadline: Option<Time>, ready: &mut Vec<Wakeup>) -> io::Result<()> {
        deadline.map_or(Ok(()), |deadline| self.alarm.ring_by(deadline))?;
        let timeout = if deadline.is_some() { EpollTimeout::NONE } else { EpollTimeout::ZERO };
        let count = match self.epoll.wait(&mut self.events, timeout) {
            Err(Errno::EINTR) => 0,
            other => other?,
        };
        ready.clear();
        ready.extend(self.events[..count].iter().map(Wakeup::of));
        if ready.contains(&Wakeup::Alarm) {
            self.alarm.rang();
        }
        Ok(())
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}
