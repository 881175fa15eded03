//! The Linux driver: a process in a network namespace of its own for each endpoint and switch, joined by veth or TAP.
//!
//! Start with [`Linux`], the supervisor's handle. `station.rs` is the loop that each process runs, and `process.rs`
//! says how a fabric leaves nothing behind.
//!
//! This crate is internal to genz and may change in any release; programs depend on `genz-lab`.

mod channel;
mod clock;
mod courtesy;
mod device;
mod driver;
mod error;
mod home;
mod launch;
mod links;
mod message;
mod netlink;
mod plan;
mod poller;
mod ports;
mod process;
mod recording;
mod relay;
mod station;
mod visit;
mod wiring;

use std::sync::Arc;

pub use clock::Clock;
pub use device::Tap;
pub use driver::Linux;
pub use error::Error;
use genz_fabric::driver::Config;
use genz_fabric::topology::Topology;
use genz_fabric::{Node, Time};
pub use netlink::{Interface, Netlink};
pub use plan::{DEFAULT_MTU, Options, interface_name};
pub use poller::{LinuxNode, Watcher};
pub use visit::{enter_node, run_in_node};
pub use wiring::{LinkKind, Uplink};

/// Finds out whether this host can run a fabric, by running the smallest one.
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
