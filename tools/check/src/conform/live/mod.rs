//! A live member or accelerator, tested by playing all of its neighbours on its one link.

mod accelerator;
mod feature;
mod forgery;
mod inspect;
mod lockstep;
mod member;
mod outcome;
mod pdu;
mod port;
mod tester;

pub use self::feature::Feature;
pub use self::lockstep::LockstepPort;
pub use self::member::Post;
pub use self::port::{InterfacePort, TestPort};
use self::tester::Tester;
pub use self::tester::{Options, Recording};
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
