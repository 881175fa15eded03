//! The few routing-netlink requests that a fabric needs, so that the `ip` program is not one of its dependencies.
//!
//! The layouts are those of `linux/rtnetlink.h`, `linux/if_link.h` and `linux/veth.h`.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{
    IFLA_ADDRESS, IFLA_IFNAME, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINKINFO, IFLA_MTU, IFLA_NET_NS_FD,
    IFLA_NUM_RX_QUEUES, IFLA_NUM_TX_QUEUES, IFLA_STATS64,
};
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

const VETH_INFO_PEER: u16 = 1;
const IFLA_VXLAN_ID: u16 = 1;
const IFLA_VXLAN_GROUP: u16 = 2;
const IFLA_VXLAN_LEARNING: u16 = 7;
const IFLA_VXLAN_PORT: u16 = 15;
const IFLA_VXLAN_GROUP6: u16 = 16;

/// A TAP's queue, long enough for any window that a socket's buffer allows.
const QUEUE_FRAMES: u32 = 8192;

const HEADER: usize = size_of::<libc::nlmsghdr>();
/// The size of `struct ifinfomsg`.
const LINK_HEADER: usize = 16;
const CREATE: i32 = libc::NLM_F_ACK | libc::NLM_F_CREATE | libc::NLM_F_EXCL;

/// A connection to the network namespace in which it was opened, wherever the process goes afterwards.
pub struct Netlink(File);

/// What the kernel says of an interface.
#[derive(Clone, Copy, Debug, Default)]
pub struct InterfaceInfo {
    /// Its index in its namespace.
    pub index: i32,
    /// The most bytes that a frame may carry after its Ethernet header.
    pub mtu: usize,
    /// Whether it has been brought up.
    pub up: bool,
    /// Whether it is up, has a carrier, and has had its queue started.
    pub running: bool,
    /// Frames that it was given to send and dropped.
    pub transmit_drops: u64,
}

/// One end of a veth pair that is about to be made.
#[derive(Clone, Copy)]
pub(crate) struct VethEnd<'a> {
    pub namespace: BorrowedFd<'a>,
    pub mac: [u8; 6],
}

impl Netlink {
    /// Connects to the calling thread's network namespace.
    pub fn open() -> io::Result<Self> {
        let fd = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute)?;
        Ok(Self(fd.into()))
    }

    /// Looks an interface up by name.
    pub fn interface(&self, name: &str) -> io::Result<InterfaceInfo> {
        if name.is_empty() || name.len() >= libc::IFNAMSIZ {
            return Err(io::Error::from_raw_os_error(libc::ENODEV));
        }
        let answer = self.ask(NetlinkRequest::new(libc::RTM_GETLINK, 0).link(0).name(name))?;
        parse_interface(&answer).ok_or_else(|| ErrorKind::InvalidData.into())
    }

    /// Brings an interface up as it is.
    pub fn set_up(&self, name: &str) -> io::Result<()> {
        self.ask(NetlinkRequest::new(libc::RTM_SETLINK, libc::NLM_F_ACK).link(libc::IFF_UP).name(name)).map(drop)
    }

    /// Gives an interface its MTU and Ethernet address, and brings it up.
    pub fn configure(&self, name: &str, mtu: usize, mac: [u8; 6]) -> io::Result<()> {
        let request = NetlinkRequest::new(libc::RTM_SETLINK, libc::NLM_F_ACK).link(libc::IFF_UP).name(name);
        let request = request.number(IFLA_MTU, mtu as u32).number(libc::IFLA_TXQLEN, QUEUE_FRAMES);
        self.ask(request.attribute(IFLA_ADDRESS, &mac)).map(drop)
    }

    /// Gives an interface an IP address, and with it a route to its network.
    pub fn add_address(&self, name: &str, address: IpAddr, prefix_bits: u8) -> io::Result<()> {
        let family = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        let request = NetlinkRequest::new(libc::RTM_NEWADDR, CREATE)
            .raw(&[family as u8, prefix_bits, 0, 0])
            .raw(&self.interface(name)?.index.to_ne_bytes());
        self.ask(request.address(libc::IFA_LOCAL, address).address(libc::IFA_ADDRESS, address)).map(drop)
    }

    /// Makes a veth pair whose ends have the same name, each in its own namespace.
    pub(crate) fn add_veth(&self, name: &str, mtu: usize, [near, far]: [VethEnd; 2]) -> io::Result<()> {
        // By default each end would get a pair of queues for every processor.
        let describe = |request: NetlinkRequest, end: VethEnd| {
            let request = request.link(0).name(name).number(IFLA_MTU, mtu as u32).attribute(IFLA_ADDRESS, &end.mac);
            request.namespace(end.namespace).number(IFLA_NUM_TX_QUEUES, 1).number(IFLA_NUM_RX_QUEUES, 1)
        };
        let request = describe(NetlinkRequest::new(libc::RTM_NEWLINK, CREATE), near);
        self.ask(request.kind("veth", |data| data.nest(VETH_INFO_PEER, |peer| describe(peer, far)))).map(drop)
    }

    /// Makes a point-to-point VXLAN interface in `namespace`, whose UDP socket stays in this connection's namespace.
    pub(crate) fn add_vxlan(&self, name: &str, namespace: BorrowedFd, remote: SocketAddr, vni: u32) -> io::Result<()> {
        let request = NetlinkRequest::new(libc::RTM_NEWLINK, CREATE).link(0).name(name).namespace(namespace);
        let request = request.kind("vxlan", |data| {
            data.number(IFLA_VXLAN_ID, vni)
                .address(if remote.is_ipv4() { IFLA_VXLAN_GROUP } else { IFLA_VXLAN_GROUP6 }, remote.ip())
                .attribute(IFLA_VXLAN_PORT, &remote.port().to_be_bytes())
                .attribute(IFLA_VXLAN_LEARNING, &[0])
        });
        self.ask(request).map(drop)
    }

    /// Every request here has exactly one answer: an acknowledgment, an error, or the thing asked for.
    fn ask(&self, NetlinkRequest(mut request): NetlinkRequest) -> io::Result<Vec<u8>> {
        let length = request.len() as u32;
        request[..4].copy_from_slice(&length.to_ne_bytes());
        (&self.0).write_all(&request)?;
        let mut answer = vec![0; 8192];
        let length = (&self.0).read(&mut answer)?;
        answer.truncate(length);
        let is_status = field(&answer, 4).map(u16::from_ne_bytes) == Some(libc::NLMSG_ERROR as u16);
        match field(&answer, HEADER).map(i32::from_ne_bytes) {
            Some(status) if is_status && status < 0 => Err(io::Error::from_raw_os_error(-status)),
            _ => Ok(answer),
        }
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

fn parse_interface(answer: &[u8]) -> Option<InterfaceInfo> {
    let flags = i32::from_ne_bytes(field(answer, HEADER + 8)?);
    let mut interface = InterfaceInfo {
        index: i32::from_ne_bytes(field(answer, HEADER + 4)?),
        up: flags & libc::IFF_UP != 0,
        running: flags & libc::IFF_RUNNING != 0,
        ..InterfaceInfo::default()
    };
    let mut at = HEADER + LINK_HEADER;
    while let Some(length) = field(answer, at).map(u16::from_ne_bytes).filter(|&length| length >= 4) {
        match u16::from_ne_bytes(field(answer, at + 2)?) {
            IFLA_MTU => interface.mtu = u32::from_ne_bytes(field(answer, at + 4)?) as usize,
            // `tx_dropped` is the eighth counter of `struct rtnl_link_stats64`.
            IFLA_STATS64 => interface.transmit_drops = u64::from_ne_bytes(field(answer, at + 4 + 7 * 8)?),
            _ => {}
        }
        at += usize::from(length).next_multiple_of(4);
    }
    Some(interface)
}

/// A message being built. Its length is filled in when it is sent.
struct NetlinkRequest(Vec<u8>);

impl NetlinkRequest {
    fn new(kind: u16, flags: i32) -> Self {
        let flags = (libc::NLM_F_REQUEST | flags) as u16;
        Self(vec![0; 4]).raw(&kind.to_ne_bytes()).raw(&flags.to_ne_bytes()).raw(&[0; 8])
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// A `struct ifinfomsg` that sets `flags` and leaves the others alone.
    fn link(self, flags: i32) -> Self {
        self.raw(&[0; 8]).raw(&flags.to_ne_bytes()).raw(&flags.to_ne_bytes())
    }

    fn nest(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        let start = self.0.len();
        let Self(mut bytes) = fill(self.raw(&[0; 2]).raw(&kind.to_ne_bytes()));
        let length = (bytes.len() - start) as u16;
        bytes[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        Self(bytes)
    }

    fn attribute(self, kind: u16, value: &[u8]) -> Self {
        self.nest(kind, |request| request.raw(value))
    }

    fn number(self, kind: u16, value: u32) -> Self {
        self.attribute(kind, &value.to_ne_bytes())
    }

    fn address(self, kind: u16, address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => self.attribute(kind, &address.octets()),
            IpAddr::V6(address) => self.attribute(kind, &address.octets()),
        }
    }

    fn name(self, name: &str) -> Self {
        self.nest(IFLA_IFNAME, |request| request.raw(name.as_bytes()).raw(&[0]))
    }

    fn namespace(self, namespace: BorrowedFd) -> Self {
        self.number(IFLA_NET_NS_FD, namespace.as_raw_fd() as u32)
    }

    fn kind(self, kind: &str, data: impl FnOnce(Self) -> Self) -> Self {
        self.nest(IFLA_LINKINFO, |info| info.attribute(IFLA_INFO_KIND, kind.as_bytes()).nest(IFLA_INFO_DATA, data))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_found_and_a_missing_interface_is_not() {
        let netlink = Netlink::open().unwrap();
        let loopback = netlink.interface("lo").unwrap();
        assert!(loopback.index == 1 && loopback.mtu >= 1280, "{loopback:?}");
        for name in ["genz-missing", "", "a-name-that-is-far-too-long"] {
            assert_eq!(netlink.interface(name).unwrap_err().raw_os_error(), Some(libc::ENODEV));
        }
    }
}
