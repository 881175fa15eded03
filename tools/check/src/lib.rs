//! Internal to genz: protocol rules, conformance, capture analysis and the fault campaign.

pub mod explain;
pub mod campaign;
