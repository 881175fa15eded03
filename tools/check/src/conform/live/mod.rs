//! A live member or accelerator, tested by playing all of its neighbours on its one link.

mod accelerator;
mod member;
mod tester;

use std::io;
use std::time::{Duration, Instant};

use genz_capture::Interface;
use tester::Tester;

use super::Report;
use super::plan::Plans;

/// The link to the node under test.
pub trait Port {
    /// Sends one Ethernet frame.
    fn send(&mut self, frame: &[u8]) -> io::Result<()>;

    /// The next frame, unless none has come by `until`.
    fn receive(&mut self, until: Duration) -> io::Result<Option<Vec<u8>>>;

    /// The time since the port was opened.
    fn now(&self) -> Duration;
}

/// A network interface as a port.
pub struct Wire {
    interface: Interface,
    opened: Instant,
}

/// Why no test could be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The plan does not suit.
    #[error("{0}")]
    Plan(String),
    /// The link failed, or nothing is at its other end.
    #[error("{0}")]
    Link(String),
}

/// Tests `node`, which has just joined the first group of `plans` that names it.
///
/// `patience` is the longest wait for any one packet.
pub fn check(port: &mut dyn Port, plans: &Plans, node: &str, patience: Duration) -> Result<Report, Error> {
    let Some((plan, vertex)) = plans.groups.iter().find_map(|plan| Some((plan, plan.find(node)?))) else {
        let some =
            plans.groups.iter().flat_map(|plan| plan.accelerators.iter().take(4).chain(plan.members.iter().take(4)));
        let some: Vec<&str> = some.take(8).map(|vertex| vertex.node.as_str()).collect();
        return Err(Error::Plan(format!("the plan has no node {node:?}; among its nodes are {}", some.join(", "))));
    };
    let is_member = plan.members.iter().any(|member| member.node == vertex.node);
    let mut tester = Tester::new(port, plan, vertex, is_member, patience).map_err(Error::Plan)?;
    if is_member {
        member::check(&mut tester);
    } else {
        accelerator::check(&mut tester, plans.packets_per_frame.is_none_or(|most| most >= 3));
    }
    tester.finish().map_err(Error::Link)
}

impl Wire {
    /// Opens an interface by its name.
    pub fn open(name: &str) -> io::Result<Self> {
        Ok(Self { interface: Interface::open(name, Duration::from_millis(5))?, opened: Instant::now() })
    }
}

impl Port for Wire {
    fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        self.interface.send(frame)
    }

    fn receive(&mut self, until: Duration) -> io::Result<Option<Vec<u8>>> {
        while self.now() < until {
            if let Some(frame) = self.interface.receive()? {
                return Ok(Some(frame.to_vec()));
            }
        }
        Ok(None)
    }

    fn now(&self) -> Duration {
        self.opened.elapsed()
    }
}

#[cfg(test)]
mod tests;
