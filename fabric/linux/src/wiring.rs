//! Making the namespaces, and the interfaces that join them to each other and to other hosts.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::{fmt, io};

use nix::errno::Errno;

use crate::device::{PacketSocket, Tap};
use crate::error::{Context, Error, Needs};
use crate::netlink::{Netlink, VethEnd};
use crate::ports::PORT_BUFFER_BYTES;
use crate::process::Namespace;

/// What the links between this host's nodes are made of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkKind {
    /// A veth pair, with a raw socket at each end.
    #[default]
    Veth,
    /// A TAP interface with a raw socket at the switch's end. The other end holds its file, as a virtual machine does.
    Tap,
}

impl LinkKind {
    /// `veth` or `tap`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Veth => "veth",
            Self::Tap => "tap",
        }
    }
}

/// What carries a link to a node that is not on this host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Uplink {
    /// An Ethernet interface of the host, used at its own MTU and left as it was.
    Interface(String),
    /// The kernel's VXLAN. The interface lives in the node's namespace, so it goes when the node does.
    Vxlan {
        /// The other host, and the UDP port that both use.
        remote: SocketAddr,
        /// Tells this link from others between the same hosts.
        vni: u32,
    },
}

impl fmt::Display for Uplink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Interface(name) => write!(f, "interface {name}"),
            Self::Vxlan { remote, vni } => write!(f, "VXLAN {vni} to {remote}"),
        }
    }
}

/// The interfaces to make. Processes are known here by their index.
pub(crate) struct Layout {
    pub processes: usize,
    pub kind: LinkKind,
    pub mtu: usize,
    pub cables: Vec<Cable>,
}

/// One link that has an end in one of our processes.
pub(crate) struct Cable {
    /// The name of its interfaces.
    pub name: String,
    /// The end that has the interface of a TAP link.
    pub near: End,
    pub far: Far,
}

#[derive(Clone, Copy)]
pub(crate) struct End {
    pub process: usize,
    /// The link's index among the ports of that process's node.
    pub port: usize,
    pub mac: [u8; 6],
}

pub(crate) enum Far {
    Here(End),
    Elsewhere(Uplink),
}

/// How a process reaches one of its links.
pub(crate) struct Attachment {
    pub port: usize,
    pub mtu: usize,
    pub access: Access,
}

pub(crate) enum Access {
    /// An interface in the process's own namespace.
    Interface {
        name: String,
        is_tap: bool,
    },
    File(Tap),
    /// A socket that was opened in the host's namespace.
    Host {
        socket: PacketSocket,
        interface: i32,
    },
}

impl Attachment {
    /// The descriptor that the process must keep for it.
    pub fn fd(&self) -> Option<RawFd> {
        match &self.access {
            Access::Interface { .. } => None,
            Access::File(tap) => Some(tap.as_fd().as_raw_fd()),
            Access::Host { socket, .. } => Some(socket.as_fd().as_raw_fd()),
        }
    }
}

/// The wiring, part done: what needs the host's own namespace and rights.
pub(crate) struct Wiring<'a> {
    layout: &'a Layout,
    host: Netlink,
    attachments: Vec<Vec<Attachment>>,
}

impl<'a> Wiring<'a> {
    /// To be called before leaving the host's namespaces.
    pub fn begin(layout: &'a Layout) -> Result<Self, Error> {
        let host = Netlink::open().needing(Needs::Namespaces, "open a netlink socket")?;
        let mut attachments: Vec<_> = std::iter::repeat_with(Vec::new).take(layout.processes).collect();
        for cable in &layout.cables {
            let Far::Elsewhere(uplink) = &cable.far else { continue };
            let opened = match uplink {
                Uplink::Interface(name) => open_host_interface(&host, name),
                Uplink::Vxlan { remote, .. } => {
                    vxlan_mtu(*remote).map(|mtu| (mtu, Access::Interface { name: cable.name.clone(), is_tap: false }))
                }
            };
            let (mtu, access) = opened.needing(Needs::HostNetwork, format_args!("use {uplink} for {}", cable.name))?;
            attachments[cable.near.process].push(Attachment {
                port: cable.near.port,
                mtu: mtu.min(layout.mtu),
                access,
            });
        }
        Ok(Self { layout, host, attachments })
    }

    /// Makes a namespace for each process, with its interfaces up.
    pub fn finish(mut self) -> Result<Vec<(Namespace, Vec<Attachment>)>, Error> {
        let spaces = (0..self.layout.processes).map(|_| Namespace::create()).collect::<Result<Vec<_>, _>>()?;
        for cable in &self.layout.cables {
            let (name, near) = (&cable.name, &spaces[cable.near.process]);
            match (&cable.far, self.layout.kind) {
                (Far::Here(far), LinkKind::Veth) => self.add_veth(name, [cable.near, *far], &spaces)?,
                (Far::Here(far), LinkKind::Tap) => self.add_tap(name, [cable.near, *far], near)?,
                (Far::Elsewhere(Uplink::Interface(_)), _) => {}
                (Far::Elsewhere(uplink @ Uplink::Vxlan { remote, vni }), _) => {
                    // Its own address must differ from the node's: VXLAN takes a frame from itself for a loop.
                    let mac = [0x06, 0, 0, 0, 0, 1];
                    self.host
                        .add_vxlan(name, near.as_fd(), *remote, *vni)
                        .and_then(|()| near.netlink.configure(name, MAX_VXLAN_MTU, mac))
                        .needing(Needs::HostNetwork, format_args!("make {uplink} for {name}"))?;
                }
            }
        }
        Ok(spaces.into_iter().zip(self.attachments).collect())
    }

    fn add_veth(&mut self, name: &str, ends: [End; 2], spaces: &[Namespace]) -> Result<(), Error> {
        let pair = ends.map(|end| VethEnd { namespace: spaces[end.process].as_fd(), mac: end.mac });
        let netlink = |end: End| &spaces[end.process].netlink;
        netlink(ends[0])
            .add_veth(name, self.layout.mtu, pair)
            .and_then(|()| ends.into_iter().try_for_each(|end| netlink(end).set_up(name)))
            .needing(Needs::Veth, format_args!("make the veth pair {name}"))?;
        for end in ends {
            self.attach(end, Access::Interface { name: name.to_owned(), is_tap: false });
        }
        Ok(())
    }

    fn add_tap(&mut self, name: &str, [near, far]: [End; 2], space: &Namespace) -> Result<(), Error> {
        space.enter()?;
        let tap = Tap::create(name)
            .and_then(|tap| space.netlink.configure(name, self.layout.mtu, near.mac).map(|()| tap))
            .needing(Needs::Tap, "make a TAP interface")?;
        self.attach(near, Access::Interface { name: name.to_owned(), is_tap: true });
        self.attach(far, Access::File(tap));
        Ok(())
    }

    fn attach(&mut self, end: End, access: Access) {
        self.attachments[end.process].push(Attachment { port: end.port, mtu: self.layout.mtu, access });
    }
}

/// What a VXLAN interface will take. What we send is held to the path's MTU.
const MAX_VXLAN_MTU: usize = 65_000;

fn open_host_interface(host: &Netlink, name: &str) -> io::Result<(usize, Access)> {
    let interface = host.interface(name)?;
    if !interface.up {
        return Err(io::Error::other(format!("it is down. `ip link set {name} up` brings it up")));
    }
    let socket = PacketSocket::open(PORT_BUFFER_BYTES)?;
    socket.listen_to_all(interface.index)?;
    socket.bind(Some(interface.index))?;
    Ok((interface.mtu, Access::Host { socket, interface: interface.index }))
}

/// The largest inner MTU that crosses the route to `remote` in one piece. Nothing is sent to find it.
fn vxlan_mtu(remote: SocketAddr) -> io::Result<usize> {
    /// UDP, VXLAN and the inner Ethernet header.
    const WRAPPING: usize = 8 + 8 + 14;
    let (socket, level, option, ip_header) = match remote {
        SocketAddr::V4(_) => (UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?, libc::IPPROTO_IP, libc::IP_MTU, 20),
        SocketAddr::V6(_) => (UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?, libc::IPPROTO_IPV6, libc::IPV6_MTU, 40),
    };
    socket.connect(remote)?;
    let mut mtu: libc::c_int = 0;
    let mut length = size_of_val(&mtu) as libc::socklen_t;
    // SAFETY: the pointer and the length describe `mtu`.
    Errno::result(unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, (&raw mut mtu).cast(), &raw mut length)
    })?;
    Ok((mtu as usize).saturating_sub(ip_header + WRAPPING))
}
