//! The endpoint's end of the attach socket.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, Permissions};
use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use genz_client::memory::SharedMemory;
use genz_client::protocol::{BufferRange, Call, MAX_RECORD_BYTES, Reply, VERSION, Verb};
use genz_client::{Error, read_record};
use genz_endpoint::Buffer;
use genz_fabric::Time;
use genz_linux::Watcher;
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, Backlog, ControlMessageOwned, MsgFlags, SockFlag, SockType, UnixAddr};

use super::sessions::{SessionReply, SessionTable};

/// The watcher's token for the listening socket. A session's is its number.
const LISTENER: u32 = 0;
/// Session numbers stay below the token of the endpoint's TAP interface.
const SESSION_NUMBERS: u32 = 1 << 31;
/// Replies that a program may leave unread before it is cut off.
const MAX_UNREAD: usize = 1 << 20;

/// A listening socket, and the programs that have attached to it.
pub struct Server {
    listener: OwnedFd,
    watcher: Watcher,
    rank: u32,
    size: u32,
    clients: BTreeMap<u32, Client>,
    last_session: u32,
    record: Vec<u8>,
}

struct Client {
    socket: OwnedFd,
    /// It comes with the hello.
    memory: Option<SharedMemory>,
    /// Each open operation's place and its span, by token.
    places: BTreeMap<u64, (BufferRange, usize)>,
    unsent: VecDeque<Vec<u8>>,
}

impl Server {
    pub fn listen(path: &Path, watcher: Watcher, rank: u32, size: u32) -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let listener = socket::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?;
        let bound = UnixAddr::new(path).and_then(|address| socket::bind(listener.as_raw_fd(), &address));
        bound.map_err(|cause| io::Error::other(format!("cannot listen at {}: {cause}", path.display())))?;
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        socket::listen(&listener, Backlog::MAXCONN)?;
        watcher.watch(&listener, LISTENER)?;
        let record = vec![0; MAX_RECORD_BYTES];
        Ok(Self { listener, watcher, rank, size, clients: BTreeMap::new(), last_session: LISTENER, record })
    }

    /// Takes one connection or one call. The driver calls again for as long as there are more.
    pub fn handle_ready(&mut self, now: Time, token: u32, sessions: &mut SessionTable) {
        if token == LISTENER {
            // A program that cannot be taken on sees its socket close.
            let _ = self.accept();
        } else if !matches!(self.serve(now, token, sessions), Ok(()) | Err(Errno::EAGAIN | Errno::EINTR)) {
            self.clients.remove(&token);
            sessions.close_session(token);
        }
    }

    /// Sends a reply, with its result in the program's memory.
    pub fn deliver(&mut self, SessionReply { session, token, reply, output }: SessionReply) {
        let Some(client) = self.clients.get_mut(&session) else { return };
        if let Some((memory, &(place, span))) = client.memory.as_mut().zip(client.places.get(&token)) {
            if let Buffer::Owned(bytes) = output {
                let len = bytes.len().min(place.output_len);
                memory.lease(place.output_offset(!reply.is_last()), len).as_mut().copy_from_slice(&bytes[..len]);
            }
            if reply.is_last() {
                memory.release(place.offset..place.offset + span);
                client.places.remove(&token);
            }
        }
        client.send(reply.encode(token), &self.watcher, session);
    }

    fn accept(&mut self) -> io::Result<()> {
        let descriptor = socket::accept4(self.listener.as_raw_fd(), SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK)?;
        let socket = own(descriptor);
        self.last_session = self.last_session % (SESSION_NUMBERS - 1) + 1;
        self.watcher.watch(&socket, self.last_session)?;
        let client = Client { socket, memory: None, places: BTreeMap::new(), unsent: VecDeque::new() };
        self.clients.insert(self.last_session, client);
        Ok(())
    }

    /// An error ends the session, unless it only says that there is nothing to read.
    fn serve(&mut self, now: Time, session: u32, sessions: &mut SessionTable) -> nix::Result<()> {
        let Some(client) = self.clients.get_mut(&session) else { return Ok(()) };
        if !client.unsent.is_empty() {
            client.flush(&self.watcher, session)?;
        }
        if client.memory.is_none() {
            let welcome = Reply::Welcome { version: VERSION, rank: self.rank, size: self.size, now };
            let reply = client.greet(&mut self.record)?.map_or_else(Reply::Failed, |()| welcome);
            client.send(reply.encode(0), &self.watcher, session);
            return client.memory.as_ref().map(drop).ok_or(Errno::EPROTO);
        }
        let len = read_record(&client.socket, &mut self.record)?;
        let record = &self.record[..len];
        // An empty record is the end of the connection.
        let token =
            record.get(8..16).and_then(|word| word.try_into().ok()).map(u64::from_le_bytes).ok_or(Errno::EPROTO)?;
        match client.admit(record) {
            Ok((call, input, output)) => sessions.handle_call(now, session, call, input, output),
            Err(why) => client.send(Reply::Failed(Error::refused(why)).encode(token), &self.watcher, session),
        }
        Ok(())
    }
}

impl Client {
    /// Reads the hello, and maps the memory that comes with it.
    fn greet(&mut self, record: &mut [u8]) -> nix::Result<Result<(), Error>> {
        // Room for as many descriptors as Linux passes at once, so that all that come are seen and closed.
        let (mut parts, mut space) = ([IoSliceMut::new(record)], nix::cmsg_space!([RawFd; 253]));
        let message =
            socket::recvmsg::<()>(self.socket.as_raw_fd(), &mut parts, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
        let mut descriptors = Vec::new();
        for control in message.cmsgs()? {
            if let ControlMessageOwned::ScmRights(rights) = control {
                descriptors.extend(rights.into_iter().map(own));
            }
        }
        let len = message.bytes;
        let memory = match (Call::parse(&record[..len]).map(|call| call.verb), &descriptors[..]) {
            (Some(Verb::Hello { version }), _) if version != VERSION => Err(format!(
                "the program speaks version {version} of the attach protocol and this fabric speaks {VERSION}; \
                 build both from one release of genz"
            )),
            (Some(Verb::Hello { .. }), [descriptor]) => {
                SharedMemory::open(descriptor).map_err(|cause| format!("cannot map the program's memory: {cause}"))
            }
            _ => Err("the first record must be a hello, with one descriptor".to_owned()),
        };
        Ok(memory.map(|memory| self.memory = Some(memory)).map_err(Error::refused))
    }

    /// Reads a call, and lends it its input and its output.
    fn admit(&mut self, record: &[u8]) -> Result<(Call, Buffer, Buffer), &'static str> {
        let mut call = Call::parse(record).ok_or("the call is cut short, or has an unknown code")?;
        if call.verb.is_answered() && self.places.contains_key(&call.token) {
            return Err("another open operation has this token");
        }
        let Some(((&mut place, span), memory)) = call.verb.place().zip(self.memory.as_mut()) else {
            // Its token is taken too, or its reply would end the claim of a later call that reused it.
            self.places.extend(call.verb.is_answered().then_some((call.token, (BufferRange::default(), 0))));
            return Ok((call, Buffer::default(), Buffer::default()));
        };
        if !memory.claim(place.offset..place.offset + span) {
            return Err("the buffers lie outside the shared memory, or overlap those of an open operation");
        }
        self.places.insert(call.token, (place, span));
        let lend = |offset, len| Buffer::Lent(Box::new(memory.lease(offset, len)));
        Ok((call, lend(place.offset, place.input_len), lend(place.output_offset(false), place.output_len)))
    }

    /// A failure is left for the hang-up, which the watcher reports.
    fn send(&mut self, record: Vec<u8>, watcher: &Watcher, session: u32) {
        if self.unsent.len() == MAX_UNREAD {
            let _ = socket::shutdown(self.socket.as_raw_fd(), socket::Shutdown::Both);
        } else if !self.unsent.is_empty() {
            self.unsent.push_back(record);
        } else if socket::send(self.socket.as_raw_fd(), &record, MsgFlags::MSG_NOSIGNAL) == Err(Errno::EAGAIN) {
            self.unsent.push_back(record);
            let _ = watcher.watch_writes(&self.socket, session, true);
        }
    }

    fn flush(&mut self, watcher: &Watcher, session: u32) -> nix::Result<()> {
        while let Some(record) = self.unsent.front() {
            match socket::send(self.socket.as_raw_fd(), record, MsgFlags::MSG_NOSIGNAL) {
                Ok(_) => drop(self.unsent.pop_front()),
                Err(Errno::EAGAIN) => return Ok(()),
                // The program has gone, and its last calls are still to be read.
                Err(Errno::EPIPE | Errno::ECONNRESET) => self.unsent.clear(),
                Err(other) => return Err(other),
            }
        }
        watcher.watch_writes(&self.socket, session, false).map_err(|_| Errno::EIO)
    }
}

fn own(descriptor: RawFd) -> OwnedFd {
    // SAFETY: the kernel has just made this descriptor for the caller, and nothing else knows of it.
    unsafe { OwnedFd::from_raw_fd(descriptor) }
}
