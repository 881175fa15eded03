//! Messages between the supervisor and a node's process.
//!
//! Neither end ever blocks: what the socket will not take waits in memory. So two ends that send each other large
//! messages at once cannot deadlock, and a node keeps serving its links meanwhile.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::Socket;

use crate::poller::{Poller, Wakeup};

/// Each message follows its length, a little-endian `u64`.
const PREFIX: usize = 8;
/// A buffer that a large message grew past this is given back once it is empty.
const KEPT_BYTES: usize = 256 << 10;
/// The most that one call reads, so that a long message does not starve the links.
const TURN_BYTES: u64 = 1 << 20;

pub(crate) struct IpcChannel {
    stream: Socket,
    outbox: Queue,
    inbox: Queue,
    watching_writes: bool,
}

impl IpcChannel {
    pub fn new(stream: impl Into<Socket>) -> io::Result<Self> {
        let stream = stream.into();
        stream.set_nonblocking(true)?;
        Ok(Self { stream, outbox: Queue::default(), inbox: Queue::default(), watching_writes: false })
    }

    /// Queues a message for [`IpcChannel::flush`].
    pub fn push(&mut self, message: &impl Serialize) -> io::Result<()> {
        let bytes = &mut self.outbox.bytes;
        let start = bytes.len();
        bytes.extend([0; PREFIX]);
        if let Err(error) = postcard::to_io(message, &mut *bytes) {
            bytes.truncate(start);
            return Err(io::Error::new(ErrorKind::InvalidInput, error));
        }
        let length = (bytes.len() - start - PREFIX) as u64;
        bytes[start..start + PREFIX].copy_from_slice(&length.to_le_bytes());
        Ok(())
    }

    /// Whether anything waits to be sent.
    pub fn is_backed_up(&self) -> bool {
        !self.outbox.waiting().is_empty()
    }

    /// Sends what the socket will take, and has `poller` wake for the rest.
    #[inline]
    pub fn flush(&mut self, poller: &Poller, source: Wakeup) -> io::Result<()> {
        while self.is_backed_up() {
            match self.stream.send_with_flags(self.outbox.waiting(), libc::MSG_NOSIGNAL) {
                Ok(sent) => self.outbox.consume(sent),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                // The other end has gone. Its last messages are still to be read, and `fill` reports the end.
                Err(_) => self.outbox = Queue::default(),
            }
        }
        if self.watching_writes != self.is_backed_up() {
            self.watching_writes = self.is_backed_up();
            poller.set_writes(&self.stream, source, self.watching_writes)?;
        }
        Ok(())
    }

    /// Sends everything, however long it takes: for a process's last messages.
    pub fn drain(&mut self) -> io::Result<()> {
        self.stream.set_nonblocking(false)?;
        self.stream.write_all(std::mem::take(&mut self.outbox).waiting())
    }

    pub fn stream(&self) -> &Socket {
        &self.stream
    }

    /// Reads what has come. Gives `false` once the other end has gone.
    pub fn fill(&mut self) -> bool {
        match (&self.stream).take(TURN_BYTES).read_to_end(&mut self.inbox.bytes) {
            Ok(read) => read as u64 == TURN_BYTES,
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        }
    }

    /// The next whole message that [`IpcChannel::fill`] has read.
    pub fn pop<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some((prefix, rest)) = self.inbox.waiting().split_first_chunk::<PREFIX>() else { return Ok(None) };
        let Some(body) = rest.get(..u64::from_le_bytes(*prefix) as usize) else { return Ok(None) };
        let message = postcard::from_bytes(body).map_err(|error| io::Error::new(ErrorKind::InvalidData, error));
        self.inbox.consume(PREFIX + body.len());
        message.map(Some)
    }
}

impl AsFd for IpcChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

/// Bytes that are added at the back and consumed from the front.
#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    consumed: usize,
}

impl Queue {
    fn waiting(&self) -> &[u8] {
        &self.bytes[self.consumed..]
    }

    fn consume(&mut self, count: usize) {
        self.consumed += count;
        // Moving the rest only when it is the smaller part keeps the cost linear.
        if self.consumed * 2 >= self.bytes.len() {
            self.bytes.drain(..self.consumed);
            self.consumed = 0;
            if self.bytes.is_empty() {
                self.bytes.shrink_to(KEPT_BYTES);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use serde_bytes::ByteBuf;

    use super::*;
    use crate::Clock;

    #[test]
    fn large_messages_cross_in_both_directions_at_once() {
        let mut poller = Poller::new(Clock::start()).unwrap();
        let mut ends = <[_; 2]>::from(UnixStream::pair().unwrap()).map(|stream| IpcChannel::new(stream).unwrap());
        let messages = [ByteBuf::from(vec![7; 3 << 20]), ByteBuf::new(), ByteBuf::from(vec![1, 2, 3])];
        let mut received = [Vec::new(), Vec::new()];
        for end in &mut ends {
            poller.add(&*end, Wakeup::Channel(0)).unwrap();
            messages.iter().for_each(|message| end.push(message).unwrap());
        }
        for _ in 0..1_000 {
            for (end, received) in ends.iter_mut().zip(&mut received) {
                end.flush(&poller, Wakeup::Channel(0)).unwrap();
                assert!(end.fill());
                received.extend(std::iter::from_fn(|| end.pop::<ByteBuf>().unwrap()));
            }
        }
        assert!(received.iter().all(|received| *received == messages));
    }

    #[test]
    fn last_messages_are_read_with_the_end() {
        let [mut near, mut far] = <[_; 2]>::from(UnixStream::pair().unwrap()).map(|end| IpcChannel::new(end).unwrap());
        far.push(&5u32).unwrap();
        far.drain().unwrap();
        drop(far);
        assert!(!near.fill());
        assert_eq!(near.pop().unwrap(), Some(5u32));
    }
}
