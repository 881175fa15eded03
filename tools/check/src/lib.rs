//! Internal to genz: protocol rules, conformance, capture analysis and the fault campaign.

pub mod campaign;
pub mod conform;
pub mod explain;
