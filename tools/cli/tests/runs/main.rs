//! Running workloads from the command line.

mod bench;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod cosim;
mod manual;
mod traces;
