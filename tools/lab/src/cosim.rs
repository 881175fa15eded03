//! Puts an accelerator or a member of your own into a simulated fabric.
//!
//! Implement [`CosimNode`], and give it to [`run`]. This accelerator serves barriers as a tree root, on links that lose
//! nothing:
//!
//! ```
//! use genz_lab::cosim::{self, Cosim, CosimNode, Input, Output, Time};
//! use genz_lab::{Kind, Scenario, report::Status, scenario::Workload};
//! use genz_wire::collective::{Collective, Head};
//! use genz_wire::{MAX_PACKET, Packet};
//!
//! #[derive(Default)]
//! struct Barriers {
//!     children: usize,
//!     waiting: Vec<Head>,
//! }
//!
//! impl CosimNode for Barriers {
//!     fn step(&mut self, _now: Time, input: Input<'_>, output: &mut Output) -> Result<(), String> {
//!         match input {
//!             Input::Join(join) => self.children = join.children.len(),
//!             Input::Packet(bytes) => {
//!                 let request = Packet::new(bytes).and_then(Collective::parse).map_err(|error| error.to_string())?;
//!                 self.waiting.push(request.head);
//!             }
//!             _ => {}
//!         }
//!         if self.waiting.len() == self.children {
//!             for request in self.waiting.drain(..) {
//!                 let (header, responders) = (request.header.reply(), self.children as u32);
//!                 let mut space = [0; MAX_PACKET];
//!                 let len = Head { header, response: true, responders, ..request }.encode(None, None, &[], &mut space);
//!                 output.packets.push(space[..len].to_vec());
//!             }
//!         }
//!         Ok(())
//!     }
//! }
//!
//! let scenario = Scenario::new("star:4").with(Workload::new(Kind::Barrier));
//! let report = cosim::run(&scenario, &[Cosim::new("a0", Barriers::default)])?;
//! assert_eq!(report.status, Status::Ok);
//! # Ok::<(), genz_lab::Error>(())
//! ```

pub use genz_fabric::Time;
use genz_runtime::RunOptions;
pub use genz_runtime::cosim::{Completion, Cosim, CosimNode, Feature, Input, Join, Neighbour, Offer, Output, Post};

use crate::{Report, Result, Scenario};

/// [`run`](crate::run()) in the simulator, with these in the place of this project's nodes.
pub fn run(scenario: &Scenario, cosims: &[Cosim]) -> Result<Report> {
    crate::run_with(scenario, RunOptions { cosims, ..RunOptions::default() })
}
