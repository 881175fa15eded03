//! The Linux driver: a process in a network namespace of its own for each endpoint and switch, joined by veth or TAP.
//!
//! Start with [`Linux`], the supervisor's handle. `event_loop.rs` is the loop that each process runs, and `process.rs`
//! says how a fabric leaves nothing behind.
//!
//! This crate is internal to genz and may change in any release; programs depend on `genz-lab`.

mod affinity;
mod busy_poll;
mod capture;
mod clock;
mod credit;
mod device;
mod driver;
mod enter;
mod error;
mod event_loop;
mod external;
mod ipc;
mod launch;
mod layout;
mod message;
mod meter;
mod netlink;
mod poller;
mod ports;
mod process;
mod relay;
mod remote;
mod shaper;
mod wiring;

use std::sync::Arc;

pub use clock::Clock;
pub use device::Tap;
pub use driver::Linux;
pub use enter::{enter_node, run_in_node};
pub use error::Error;
use genz_fabric::driver::Config;
use genz_fabric::topology::Topology;
use genz_fabric::{Node, Time};
pub use layout::{DEFAULT_MTU, LinkKind, Options, Uplink, interface_name};
pub use netlink::{InterfaceInfo, Netlink};
pub use poller::{LinuxNode, Watcher};
pub use process::is_stopped;
pub use remote::RemotePart;

/// Finds out whether this machine can run a fabric, by running the smallest one.
///
/// Nothing less will do: Ubuntu lets a user namespace be made, and then denies the rights that it should bring.
pub fn probe(link: LinkKind) -> Result<(), Error> {
    let topology = Arc::new(Topology::parse("star:1").map_err(Error::new)?);
    Linux::new(topology, Config::default(), Options { link, ..Options::default() }, |_| Idle).map(drop)
}

/// A node that does nothing, for a fabric whose links and switches are all that is wanted.
pub struct Idle;

impl LinuxNode for Idle {}

impl Node for Idle {
    type Control = ();
    type Event = ();

    fn handle_packet(&mut self, _: Time, _: &[u8]) {}

    fn handle_control(&mut self, _: Time, (): ()) {}

    fn handle_timeout(&mut self, _: Time) {}

    fn poll_transmit(&mut self, _: Time, _: &mut [u8]) -> Option<usize> {
        None
    }

    fn poll_event(&mut self) -> Option<()> {
        None
    }

    fn poll_deadline(&self) -> Option<Time> {
        None
    }
}
