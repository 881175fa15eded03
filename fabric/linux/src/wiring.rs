//! Making the namespaces, and the interfaces that join them to each other and to other machines.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, RawFd};

use nix::errno::Errno;

use crate::device::{PORT_BUFFER_BYTES, PacketSocket, Tap};
use crate::error::{Error, Explain, Needs};
use crate::layout::{CableEnd, FarEnd, Layout, LinkKind, Uplink};
use crate::netlink::{Netlink, VethEnd};
use crate::process::Namespace;

/// How a process reaches one of its links.
pub(crate) struct Attachment {
    pub port: usize,
    pub mtu: usize,
    pub access: LinkAccess,
}

pub(crate) enum LinkAccess {
    /// An interface in the process's own namespace.
    Interface { name: String, is_tap: bool },
    /// The file end of a TAP interface.
    File(Tap),
    /// A socket that was opened in the machine's namespace.
    Uplink { socket: PacketSocket, interface: i32 },
}

impl Attachment {
    /// The descriptor that the process must keep for it.
    pub fn fd(&self) -> Option<RawFd> {
        match &self.access {
            LinkAccess::Interface { .. } => None,
            LinkAccess::File(tap) => Some(tap.as_fd().as_raw_fd()),
            LinkAccess::Uplink { socket, .. } => Some(socket.as_fd().as_raw_fd()),
        }
    }
}

/// The wiring, part done: what needs the machine's own namespace and rights.
pub(crate) struct Wiring<'a> {
    layout: &'a Layout,
    machine: Netlink,
    attachments: Vec<Vec<Attachment>>,
}

impl<'a> Wiring<'a> {
    /// To be called before leaving the machine's namespaces.
    pub fn begin(layout: &'a Layout) -> Result<Self, Error> {
        let machine = Netlink::open().needing(Needs::Namespaces, "open a netlink socket")?;
        let mut attachments: Vec<_> = layout.nodes.iter().map(|_| Vec::new()).collect();
        for cable in &layout.cables {
            let FarEnd::Elsewhere(uplink) = &cable.far else { continue };
            let opened = match uplink {
                Uplink::Interface(name) => open_uplink(&machine, name),
                Uplink::Vxlan { remote, .. } => vxlan_mtu(*remote)
                    .map(|mtu| (mtu, LinkAccess::Interface { name: cable.name.clone(), is_tap: false })),
            };
            let (mtu, access) = opened.needing(Needs::Uplink, format_args!("use {uplink} for {}", cable.name))?;
            let CableEnd { process, port, .. } = cable.near;
            attachments[process].push(Attachment { port, mtu: mtu.min(layout.mtu), access });
        }
        Ok(Self { layout, machine, attachments })
    }

    /// Makes a namespace for each process, with its interfaces up.
    pub fn finish(mut self) -> Result<Vec<(Namespace, Vec<Attachment>)>, Error> {
        let spaces = self.layout.nodes.iter().map(|_| Namespace::create()).collect::<Result<Vec<_>, _>>()?;
        for cable in &self.layout.cables {
            let (name, near) = (&cable.name, &spaces[cable.near.process]);
            match (&cable.far, self.layout.kind) {
                (FarEnd::Here(far), LinkKind::Veth) => self.add_veth(name, [cable.near, *far], &spaces)?,
                (FarEnd::Here(far), LinkKind::Tap) => self.add_tap(name, [cable.near, *far], near)?,
                (FarEnd::Elsewhere(Uplink::Interface(_)), _) => {}
                (FarEnd::Elsewhere(uplink @ Uplink::Vxlan { remote, vni }), _) => {
                    // Its own address must differ from the node's: VXLAN takes a frame from itself for a loop.
                    let mac = [0x06, 0, 0, 0, 0, 1];
                    self.machine
                        .add_vxlan(name, near.as_fd(), *remote, *vni)
                        .and_then(|()| near.netlink.configure(name, MAX_VXLAN_MTU, mac))
                        .needing(Needs::Uplink, format_args!("make {uplink} for {name}"))?;
                }
            }
        }
        Ok(spaces.into_iter().zip(self.attachments).collect())
    }

    fn add_veth(&mut self, name: &str, ends: [CableEnd; 2], spaces: &[Namespace]) -> Result<(), Error> {
        let pair = ends.map(|end| VethEnd { namespace: spaces[end.process].as_fd(), mac: end.mac });
        let netlink = |end: CableEnd| &spaces[end.process].netlink;
        netlink(ends[0])
            .add_veth(name, self.layout.mtu, pair)
            .and_then(|()| ends.into_iter().try_for_each(|end| netlink(end).set_up(name)))
            .needing(Needs::Veth, format_args!("make the veth pair {name}"))?;
        for end in ends {
            self.attach(end, LinkAccess::Interface { name: name.to_owned(), is_tap: false });
        }
        Ok(())
    }

    fn add_tap(&mut self, name: &str, [near, far]: [CableEnd; 2], space: &Namespace) -> Result<(), Error> {
        space.enter()?;
        let tap = Tap::create(name)
            .and_then(|tap| space.netlink.configure(name, self.layout.mtu, near.mac).map(|()| tap))
            .needing(Needs::Tap, "make a TAP interface")?;
        self.attach(near, LinkAccess::Interface { name: name.to_owned(), is_tap: true });
        self.attach(far, LinkAccess::File(tap));
        Ok(())
    }

    fn attach(&mut self, end: CableEnd, access: LinkAccess) {
        self.attachments[end.process].push(Attachment { port: end.port, mtu: self.layout.mtu, access });
    }
}

/// What a VXLAN interface will take. What we send is held to the path's MTU.
const MAX_VXLAN_MTU: usize = 65_000;

fn open_uplink(machine: &Netlink, name: &str) -> io::Result<(usize, LinkAccess)> {
    let interface = machine.interface(name)?;
    if !interface.up {
        return Err(io::Error::other(format!("it is down. `ip link set {name} up` brings it up")));
    }
    let socket = PacketSocket::open(PORT_BUFFER_BYTES)?;
    socket.bind_shared(interface.index)?;
    Ok((interface.mtu, LinkAccess::Uplink { socket, interface: interface.index }))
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
