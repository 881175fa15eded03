//! Conformance: whether a codec, a capture or a live node keeps the rules of the format and the protocol.
//!
//! Each of the three gives a [`Report`] by [`Rule`]. `docs/conformance.md` describes them for users.

pub mod capture;
pub mod cases;
pub mod codec;
pub mod live;
pub mod plan;
mod report;
mod rules;

pub use report::{Finding, Report};
pub use rules::Rule;
