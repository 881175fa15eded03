//! Internal to genz: the endpoint, its offload engine and the host algorithms.

pub mod schedule;
