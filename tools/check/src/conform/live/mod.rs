//! A live member or accelerator, tested by playing all of its neighbours on its one link.

mod accelerator;
mod member;
mod port;
mod tester;

use std::time::Duration;

pub use self::port::{InterfacePort, TestPort};
use self::tester::Tester;
use super::Report;
use super::plan::Plans;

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
/// `timeout` is the longest wait for any one packet.
pub fn check(port: &mut dyn TestPort, plans: &Plans, node: &str, timeout: Duration) -> Result<Report, Error> {
    let Some((plan, vertex)) = plans.groups.iter().find_map(|plan| Some((plan, plan.find(node)?))) else {
        let some =
            plans.groups.iter().flat_map(|plan| plan.accelerators.iter().take(4).chain(plan.members.iter().take(4)));
        let some: Vec<&str> = some.take(8).map(|vertex| vertex.node.as_str()).collect();
        return Err(Error::Plan(format!("the plan has no node {node:?}; among its nodes are {}", some.join(", "))));
    };
    let is_member = plan.members.iter().any(|member| member.node == vertex.node);
    let mut tester = Tester::new(port, plan, vertex, is_member, timeout).map_err(Error::Plan)?;
    if is_member {
        member::check(&mut tester);
    } else {
        accelerator::check(&mut tester, plans.packets_per_frame.is_none_or(|most| most >= 3));
    }
    tester.finish().map_err(Error::Link)
}

#[cfg(test)]
mod tests;
