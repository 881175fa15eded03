//! What happened in a capture, collective by collective, worked out from its packets alone.
//!
//! [`Explainer::add`] files each packet under its collective. A collective is summed up when thousands of newer ones
//! have begun, or at the end, so a long capture costs little more than its summaries.

mod explainer;
mod explanation;
mod nodes;
mod observe;

pub use self::explainer::Explainer;
pub use self::explanation::*;
