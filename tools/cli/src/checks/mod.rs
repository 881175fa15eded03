//! Commands that judge: conformance, the fault campaign, and coverage.

pub mod campaign;
pub mod conform;
pub mod coverage;
