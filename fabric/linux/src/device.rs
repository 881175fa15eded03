//! The two ways in which frames enter and leave a process: a raw packet socket, and the file end of a TAP interface.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::mem::zeroed;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::ptr;

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, getsockopt, setsockopt, socket, sockopt};
use socket2::{SockFilter, SockRef};

/// The EtherType of our frames, in network order.
const PROTOCOL: u16 = genz_wire::frame::ETHERTYPE.to_be();
/// Destination, source and EtherType, which an MTU does not count.
pub(crate) const ETHERNET_HEADER: usize = 14;
/// The receive buffer asked for each port. It is a limit: only frames that wait take memory.
pub(crate) const PORT_BUFFER_BYTES: usize = 8 << 20;
/// Frames lie a multiple of this apart.
pub(crate) const CACHE_LINE: usize = 64;
/// Room for a frame of the largest MTU that an interface can have.
const FRAME_SPACE: usize = 1025 * CACHE_LINE;
/// The most frames that one system call takes in. The more there are, the fewer reach an accelerator out of order.
const RECEIVE_BATCH: usize = 16;
/// The most frames that one system call sends.
pub(crate) const SEND_BATCH: usize = 64;

/// Where the first frame goes in `space`, so that what follows its Ethernet header starts a cache line.
///
/// The kernel keeps that part in pages of its own. On AMD's Zen 3 it copies three times as slowly to a place that is
/// only a few bytes further into its page, which is where `malloc` puts a large block.
pub(crate) fn first_frame(space: &[u8]) -> usize {
    (space.as_ptr().addr() + ETHERNET_HEADER).wrapping_neg() % CACHE_LINE
}

/// The file end of a TAP interface, which lasts as long as this does. It never blocks.
#[derive(Debug)]
pub struct Tap(File);

impl Tap {
    /// Makes the interface, down, in the calling thread's network namespace.
    pub fn create(name: &str) -> io::Result<Self> {
        let file = OpenOptions::new().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
        // SAFETY: `ifreq` is plain data, for which all zeros is a value.
        let mut request: libc::ifreq = unsafe { zeroed() };
        for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
            *to = from as libc::c_char;
        }
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as libc::c_short;
        // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
        Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
        Ok(Self(file))
    }

    /// Takes the next frame that the interface sent, and gives its length. An error means that it is gone.
    pub fn receive(&self, space: &mut [u8]) -> io::Result<Option<usize>> {
        match (&self.0).read(space) {
            Ok(length) => Ok(Some(length.min(space.len()))),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Has the interface receive a frame.
    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        (&self.0).write(frame).map(drop)
    }

    pub(crate) fn receive_batch(&self, batch: &mut ReceiveBatch) -> io::Result<()> {
        batch.count = 0;
        for (space, header) in batch.space[batch.first..].chunks_exact_mut(FRAME_SPACE).zip(&mut batch.headers) {
            let Some(length) = self.receive(space)? else { break };
            header.msg_len = length as u32;
            batch.count += 1;
        }
        Ok(())
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A raw socket for our EtherType, tied to the network namespace in which it was opened.
#[derive(Debug)]
pub(crate) struct PacketSocket(OwnedFd);

impl PacketSocket {
    /// Opens one that receives nothing until it is bound, and asks for `buffer_bytes` of receive buffer.
    ///
    /// Binding a socket that already receives would make the kernel wait out an RCU grace period.
    pub fn open(buffer_bytes: usize) -> io::Result<Self> {
        let fd = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)?;
        // The kernel doubles what it is asked for, and lets only the machine's root pass net.core.rmem_max.
        let half = buffer_bytes.min(i32::MAX as usize) / 2;
        setsockopt(&fd, sockopt::RcvBufForce, &half).or_else(|_| setsockopt(&fd, sockopt::RcvBuf, &half))?;
        setsockopt(&fd, sockopt::SndBufForce, &half).or_else(|_| setsockopt(&fd, sockopt::SndBuf, &half))?;
        Ok(Self(fd))
    }

    /// The receive buffer that the kernel granted, which may be far less than was asked for.
    pub fn buffer_bytes(&self) -> io::Result<usize> {
        Ok(getsockopt(&self.0, sockopt::RcvBuf)?)
    }

    /// Starts receiving from one interface, or with `None` from all in the namespace.
    pub fn bind(&self, interface: Option<i32>) -> io::Result<()> {
        self.bind_to(link_address(interface.unwrap_or(0)))
    }

    fn bind_to(&self, address: libc::sockaddr_ll) -> io::Result<()> {
        // SAFETY: the pointer and the length describe `address`.
        Errno::result(unsafe { libc::bind(self.0.as_raw_fd(), (&raw const address).cast(), ADDRESS_BYTES) })?;
        Ok(())
    }

    /// Starts receiving from a real interface, which passes on frames for any address until the socket closes.
    ///
    /// Those of other VLANs are left out. The kernel drops a tag before it looks at the EtherType, so only a socket for
    /// all EtherTypes can see it, and that also gets what is sent.
    pub fn bind_shared(&self, interface: i32) -> io::Result<()> {
        use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET};
        let step = |code: u32, value: u32, [yes, no]: [u8; 2]| SockFilter::new(code as u16, yes, no, value);
        let load = |fact: i32| step(BPF_LD | BPF_ABS, (libc::SKF_AD_OFF + fact) as u32, [0, 0]);
        SockRef::from(&self.0).attach_filter(&[
            load(libc::SKF_AD_PROTOCOL),
            step(BPF_JMP | BPF_JEQ, genz_wire::frame::ETHERTYPE.into(), [0, 7]),
            load(libc::SKF_AD_PKTTYPE),
            step(BPF_JMP | BPF_JEQ, libc::PACKET_OUTGOING.into(), [5, 0]),
            load(libc::SKF_AD_VLAN_TAG_PRESENT),
            step(BPF_JMP | BPF_JEQ, 0, [2, 0]),
            // VLAN 0 is only a priority.
            load(libc::SKF_AD_VLAN_TAG),
            step(BPF_JMP | BPF_JSET, 0xfff, [1, 0]),
            step(BPF_RET, u32::MAX, [0, 0]),
            step(BPF_RET, 0, [0, 0]),
        ])?;
        self.bind_to(libc::sockaddr_ll { sll_protocol: (libc::ETH_P_ALL as u16).to_be(), ..link_address(interface) })?;
        let mr_type = libc::PACKET_MR_PROMISC as u16;
        let request = libc::packet_mreq { mr_ifindex: interface, mr_type, mr_alen: 0, mr_address: [0; 8] };
        let (value, length) = ((&raw const request).cast(), size_of_val(&request) as libc::socklen_t);
        // SAFETY: the pointer and the length describe `request`.
        Errno::result(unsafe {
            libc::setsockopt(self.0.as_raw_fd(), libc::SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, value, length)
        })?;
        Ok(())
    }

    /// Frames dropped for want of receive buffer since the last call.
    pub fn take_drops(&self) -> u64 {
        let mut counts = libc::tpacket_stats { tp_packets: 0, tp_drops: 0 };
        let mut length = size_of_val(&counts) as libc::socklen_t;
        let value = (&raw mut counts).cast();
        // SAFETY: the pointer and the length describe `counts`. On failure it is left at zero.
        unsafe {
            libc::getsockopt(self.0.as_raw_fd(), libc::SOL_PACKET, libc::PACKET_STATISTICS, value, &raw mut length)
        };
        counts.tp_drops.into()
    }

    /// Takes in what is waiting, in one system call.
    pub fn receive_batch(&self, batch: &mut ReceiveBatch) {
        let (headers, flags) = (batch.headers.as_mut_ptr(), libc::MSG_DONTWAIT as _);
        // SAFETY: there are `RECEIVE_BATCH` headers, each pointing into allocations that `batch` owns and never resizes.
        let count = unsafe { libc::recvmmsg(self.0.as_raw_fd(), headers, RECEIVE_BATCH as _, flags, ptr::null_mut()) };
        // The only other error than "nothing yet" says, once, that an interface went down.
        batch.count = count.max(0) as usize;
    }

    /// Takes in one frame, if any is waiting, which is cheaper than a batch of one.
    pub fn receive_one(&self, batch: &mut ReceiveBatch) {
        let (space, address) = (batch.vectors[0].iov_base, batch.headers[0].msg_hdr.msg_name.cast());
        let mut address_bytes = ADDRESS_BYTES;
        // SAFETY: both pointers are to the first entries of allocations that `batch` owns, which have these lengths.
        let length = unsafe {
            libc::recvfrom(self.0.as_raw_fd(), space, FRAME_SPACE, libc::MSG_DONTWAIT, address, &raw mut address_bytes)
        };
        (batch.count, batch.headers[0].msg_len) = (usize::from(length >= 0), length.max(0) as u32);
    }

    /// Sends up to [`SEND_BATCH`] frames, each from its interface, and gives how many the kernel had no room for.
    pub fn send<'a>(&self, frames: impl Iterator<Item = (i32, &'a [u8])>, scratch: &mut SendBatch) -> u64 {
        let mut count = 0;
        for (index, (interface, frame)) in frames.enumerate() {
            scratch.addresses[index] = link_address(interface);
            scratch.vectors[index] = libc::iovec { iov_base: frame.as_ptr().cast_mut().cast(), iov_len: frame.len() };
            scratch.headers[index] = header(&raw mut scratch.addresses[index], &raw mut scratch.vectors[index]);
            count += 1;
        }
        let (mut next, mut dropped, fd, flags) = (0, 0, self.0.as_raw_fd(), libc::MSG_DONTWAIT);
        while next < count {
            let rest = &mut scratch.headers[next..count];
            // SAFETY: the headers were just pointed at `scratch` and at frames that outlive this call, and are only read.
            let sent = unsafe {
                if count == 1 {
                    let (frame, address) = (scratch.vectors[0], rest[0].msg_hdr.msg_name.cast());
                    libc::sendto(fd, frame.iov_base, frame.iov_len, flags, address, ADDRESS_BYTES).min(1) as _
                } else {
                    libc::sendmmsg(fd, rest.as_mut_ptr(), rest.len() as _, flags as _)
                }
            };
            // A frame that is refused is lost, as on any link. So are those to a dead neighbour, whose interface is gone.
            dropped += u64::from(sent < 0 && matches!(Errno::last(), Errno::ENOBUFS | Errno::EAGAIN | Errno::EMSGSIZE));
            next += sent.max(1) as usize;
        }
        dropped
    }
}

impl AsFd for PacketSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

const ADDRESS_BYTES: libc::socklen_t = size_of::<libc::sockaddr_ll>() as libc::socklen_t;

fn link_address(interface: i32) -> libc::sockaddr_ll {
    libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: PROTOCOL,
        sll_ifindex: interface,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 6,
        sll_addr: [0; 8],
    }
}

fn header(address: *mut libc::sockaddr_ll, vector: *mut libc::iovec) -> libc::mmsghdr {
    // SAFETY: `mmsghdr` is plain data, for which all zeros is a value.
    let mut header: libc::mmsghdr = unsafe { zeroed() };
    header.msg_hdr.msg_name = address.cast();
    header.msg_hdr.msg_namelen = ADDRESS_BYTES;
    header.msg_hdr.msg_iov = vector;
    header.msg_hdr.msg_iovlen = 1;
    header
}

/// The arrays that `sendmmsg` reads.
pub(crate) struct SendBatch {
    addresses: Vec<libc::sockaddr_ll>,
    vectors: Vec<libc::iovec>,
    headers: Vec<libc::mmsghdr>,
}

impl SendBatch {
    pub fn new() -> Self {
        Self {
            addresses: vec![link_address(0); SEND_BATCH],
            vectors: vec![libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 }; SEND_BATCH],
            headers: vec![header(ptr::null_mut(), ptr::null_mut()); SEND_BATCH],
        }
    }
}

/// Frames that were received together. Its pages cost nothing until a frame has reached into them.
pub(crate) struct ReceiveBatch {
    space: Vec<u8>,
    first: usize,
    addresses: Vec<libc::sockaddr_ll>,
    vectors: Vec<libc::iovec>,
    headers: Vec<libc::mmsghdr>,
    count: usize,
}

impl ReceiveBatch {
    pub fn new() -> Self {
        let mut space = vec![0_u8; RECEIVE_BATCH * FRAME_SPACE + CACHE_LINE];
        let first = first_frame(&space);
        let mut addresses = vec![link_address(0); RECEIVE_BATCH];
        let mut vectors: Vec<_> = (0..RECEIVE_BATCH)
            .map(|index| space.as_mut_ptr().wrapping_add(first + index * FRAME_SPACE))
            .map(|start| libc::iovec { iov_base: start.cast(), iov_len: FRAME_SPACE })
            .collect();
        let headers = (0..RECEIVE_BATCH)
            .map(|index| header(addresses.as_mut_ptr().wrapping_add(index), vectors.as_mut_ptr().wrapping_add(index)))
            .collect();
        Self { space, first, addresses, vectors, headers, count: 0 }
    }

    pub fn clear(&mut self) {
        self.count = 0;
    }

    pub fn is_full(&self) -> bool {
        self.count == RECEIVE_BATCH
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Each frame, after the index of the interface on which a socket received it.
    ///
    /// They come interface by interface. An accelerator combines floats in that order, and must copy what comes early.
    pub fn frames(&self) -> impl Iterator<Item = (i32, &[u8])> {
        let mut order: [u8; RECEIVE_BATCH] = std::array::from_fn(|index| index as u8);
        order[..self.count].sort_by_key(|&index| self.addresses[usize::from(index)].sll_ifindex);
        order.into_iter().take(self.count).map(usize::from).map(|index| {
            let frame = &self.space[self.first + index * FRAME_SPACE..][..self.headers[index].msg_len as usize];
            (self.addresses[index].sll_ifindex, frame)
        })
    }
}
