//! A live member or accelerator, tested by playing all of its neighbours on its one link.

mod accelerator;
mod feature;
mod inspect;
mod lockstep;
mod member;
mod pdu;
mod port;
mod tester;

use std::collections::BTreeSet;
use std::time::Duration;

use genz_lab::Scenario;

pub use self::feature::Feature;
pub use self::lockstep::LockstepPort;
pub use self::member::Post;
pub use self::port::{InterfacePort, TestPort};
pub use self::tester::Recording;
use self::tester::Tester;
use super::Report;
use super::plan::Plans;

/// Why no test could be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The plan or the scenario does not suit.
    #[error("{0}")]
    Plan(String),
    /// The link failed, or nothing is at its other end.
    #[error("{0}")]
    Link(String),
}

/// What is known of the node besides its plan.
pub struct Options<'a> {
    /// Its name. It has joined the first group that has it.
    pub node: &'a str,
    /// The longest wait for any one packet.
    pub timeout: Duration,
    /// What a member's program posts.
    pub scenario: Option<&'a Scenario>,
    /// What it does beyond the basic level. `None` leaves that to be found out.
    pub offers: Option<BTreeSet<Feature>>,
}

/// Tests a node. Gives the report, and every frame that crossed the link.
pub fn check(port: &mut dyn TestPort, plans: &Plans, options: &Options) -> Result<(Report, Recording), Error> {
    let node = options.node;
    let Some((plan, vertex)) = plans.groups.iter().find_map(|plan| Some((plan, plan.find(node)?))) else {
        let some =
            plans.groups.iter().flat_map(|plan| plan.accelerators.iter().take(4).chain(plan.members.iter().take(4)));
        let some: Vec<&str> = some.take(8).map(|vertex| vertex.node.as_str()).collect();
        return Err(Error::Plan(format!("the plan has no node {node:?}; among its nodes are {}", some.join(", "))));
    };
    let rank = plan.members.iter().position(|member| member.node == vertex.node);
    let program = rank.map(|rank| member::Program::new(plan, rank as u32, options.scenario, port));
    let program = program.transpose().map_err(Error::Plan)?;
    let mut tester = Tester::new(port, plans, plan, vertex, program, options).map_err(Error::Plan)?;
    if rank.is_some() {
        member::check(&mut tester)
    } else {
        accelerator::check(&mut tester)
    }
    tester.finish().map_err(Error::Link)
}

/// Writes the frames of a test as pcapng, under the numbers that its report gives them.
pub fn write_capture<W: std::io::Write>(out: W, node: &str, recording: &Recording) -> std::io::Result<W> {
    let mut writer = genz_capture::Writer::new(out);
    let link = writer.add_link(&format!("{node}-tester"));
    for (time, is_nodes, frame) in recording {
        writer.write_ns(link, time.as_nanos() as u64, Some(*is_nodes), frame)?;
    }
    writer.finish()
}

#[cfg(test)]
mod tests;
