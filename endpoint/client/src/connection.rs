//! The program's end of the attach socket.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::{self, ThreadId};
use std::time::Instant;

use genz_fabric::{Span, Time};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::socket::{self, AddressFamily, ControlMessage, MsgFlags, Shutdown, SockFlag, SockType, UnixAddr};

use crate::Error;
use crate::memory::SharedMemory;
use crate::protocol::{BufferRange, Call, MAX_RECORD_BYTES, Reply, VERSION, Verb};
use crate::session::{Answer, Session, Transport, lock};

/// Address space for the buffers of all of a program's open operations. Only what is used takes memory.
const SHARED_BYTES: u64 = 64 << 30;

/// A socket to an endpoint, and the memory shared with it.
struct Connection {
    socket: OwnedFd,
    buffers: Mutex<Buffers>,
    /// One moment, on both clocks.
    welcomed: (Instant, Time),
    /// The thread that runs completion handlers.
    reader: OnceLock<ThreadId>,
    /// The process that attached. A forked child shares its socket, and must leave that alone.
    owner: u32,
}

struct Buffers {
    memory: SharedMemory,
    /// Each open operation's place and its span, by token.
    places: BTreeMap<u64, (BufferRange, usize)>,
}

/// Attaches to the endpoint that listens at `path`, and starts the thread that hears from it.
pub fn connect(path: &Path) -> Result<Arc<Session>, Error> {
    let failed = |cause| Error::disconnected(format_args!("cannot attach to {}: {cause}", path.display()));
    let (socket, memory, welcome) = greet(path).map_err(|cause| failed(format!("{cause}; is the fabric up?")))?;
    let (rank, size, now) = match welcome {
        Reply::Welcome { rank, size, now, .. } => (rank, size, now),
        Reply::Failed(error) => return Err(failed(error.to_string())),
        _ => return Err(failed("that is not an endpoint's socket".into())),
    };
    let buffers = Mutex::new(Buffers { memory, places: BTreeMap::new() });
    let connection = Arc::new(Connection {
        socket,
        buffers,
        welcomed: (Instant::now(), now),
        reader: OnceLock::new(),
        owner: process::id(),
    });
    let session = Session::new(rank, size, connection.clone());
    let weak = Arc::downgrade(&session);
    let reader = thread::Builder::new().name("genz-reader".into()).spawn(move || connection.listen(&weak));
    reader.map_err(|cause| failed(cause.to_string()))?;
    Ok(session)
}

impl Transport for Connection {
    fn now(&self) -> Time {
        self.welcomed.1 + Span::from_ns(self.welcomed.0.elapsed().as_nanos() as u64)
    }

    fn check_blocking(&self) -> Result<(), Error> {
        if self.reader.get() == Some(&thread::current().id()) {
            return Err(Error::refused("a completion handler must not wait; give the request a handler of its own"));
        }
        Ok(())
    }

    fn transmit(&self, mut call: Call, input: Cow<[u8]>) -> Result<(), Error> {
        if process::id() != self.owner {
            return Err(Error::disconnected(
                "a forked process cannot use its parent's member; it must attach for itself",
            ));
        }
        if let Some((place, span)) = call.verb.place() {
            let mut buffers = lock(&self.buffers);
            let full = || Error::refused(format_args!("open operations may hold {} GiB in all", SHARED_BYTES >> 30));
            place.offset = buffers.memory.allocate(span).ok_or_else(full)?;
            buffers.memory.lease(place.offset, input.len()).as_mut().copy_from_slice(&input);
            buffers.places.insert(call.token, (*place, span));
        }
        let record = call.encode();
        let sent = retry(|| socket::send(self.socket.as_raw_fd(), &record, MsgFlags::MSG_NOSIGNAL));
        sent.map(drop).map_err(|_| gone())
    }

    fn close(&self) {
        if process::id() == self.owner {
            let _ = socket::shutdown(self.socket.as_raw_fd(), Shutdown::Both);
        }
    }
}

impl Connection {
    fn listen(&self, session: &Weak<Session>) {
        self.reader.get_or_init(|| thread::current().id());
        let mut record = vec![0; MAX_RECORD_BYTES];
        while let Ok((token, reply)) = receive(&self.socket, &mut record)
            && let Some(session) = session.upgrade()
        {
            let answer = self.collect(token, reply);
            // A handler's panic has been printed, and must not leave every other request waiting.
            let _ = catch_unwind(AssertUnwindSafe(|| session.deliver(token, answer)));
        }
        if let Some(session) = session.upgrade() {
            session.lose(&gone());
        }
    }

    /// Copies a reply's result out of shared memory.
    fn collect(&self, token: u64, reply: Reply) -> Answer {
        let mut buffers = lock(&self.buffers);
        let Some(&(place, span)) = buffers.places.get(&token) else { return (reply, Vec::new()) };
        let len = match reply {
            Reply::Completed(_) | Reply::Partial(_) => place.output_len,
            Reply::Received(envelope) => envelope.len.min(place.output_len),
            _ => 0,
        };
        let bytes = buffers.memory.lease(place.output_offset(!reply.is_last()), len).as_ref().to_vec();
        if reply.is_last() {
            buffers.places.remove(&token);
            buffers.memory.release(place.offset..place.offset + span);
        }
        (reply, bytes)
    }
}

fn greet(path: &Path) -> io::Result<(OwnedFd, SharedMemory, Reply)> {
    let socket = socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)?;
    let address = UnixAddr::new(path)?;
    retry(|| socket::connect(socket.as_raw_fd(), &address))?;
    // A file past `ulimit -f` would kill the process.
    let (memory, descriptor) = SharedMemory::create(SHARED_BYTES.min(getrlimit(Resource::RLIMIT_FSIZE)?.0))?;
    let hello = Call { token: 0, verb: Verb::Hello { version: VERSION } }.encode();
    let (parts, rights) = ([IoSlice::new(&hello)], [descriptor.as_raw_fd()]);
    let rights = [ControlMessage::ScmRights(&rights)];
    retry(|| socket::sendmsg::<()>(socket.as_raw_fd(), &parts, &rights, MsgFlags::MSG_NOSIGNAL, None))?;
    let (_, welcome) = receive(&socket, &mut vec![0; MAX_RECORD_BYTES])?;
    Ok((socket, memory, welcome))
}

/// Reads one record at either end of an attach socket, and gives its length, or 0 once all that was sent has been read.
pub fn read_record(socket: &OwnedFd, record: &mut [u8]) -> nix::Result<usize> {
    let mut read = || retry(|| socket::recv(socket.as_raw_fd(), record, MsgFlags::empty()));
    match read() {
        // The peer has closed with records unread. Linux says so once, ahead of the records that the peer had sent.
        Err(Errno::ECONNRESET) => read(),
        other => other,
    }
}

fn receive(socket: &OwnedFd, record: &mut [u8]) -> io::Result<(u64, Reply)> {
    let len = read_record(socket, record)?;
    Reply::parse(&record[..len]).ok_or_else(|| io::Error::other("the endpoint hung up"))
}

fn retry<T>(mut call: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    loop {
        match call() {
            Err(Errno::EINTR) => {}
            other => return other,
        }
    }
}

fn gone() -> Error {
    Error::disconnected("this member's endpoint has gone: it was killed, or the fabric was taken down")
}
