//! Commands that judge: conformance, and the fault campaign.

pub mod campaign;
pub mod conform;
pub mod coverage;
