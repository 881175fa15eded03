//! Co-simulation: a node that is played by someone else's code, in lockstep with virtual time.
//!
//! A [`CosimNode`] is that code, in this process or behind a command. A [`Lockstep`] drives one, for a tester or for the
//! simulator. `docs/rtl.md` has the protocol that a command speaks.

mod adapter;
mod join;
mod lines;
mod lockstep;
mod node;
mod offer;
mod player;
mod process;
mod start;

pub(crate) use adapter::Adapter;
pub use join::{Join, Neighbour};
pub use lockstep::Lockstep;
pub use node::{Completion, CosimNode, Input, Output, Post};
pub use offer::{Feature, Offer};
pub use player::Cosim;
pub use process::ChildGroup;
pub use start::start_all;
