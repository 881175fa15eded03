//! The fabric on a real host: its processes, its named instances, its IP side, and its links to other machines.

#[path = "../common/mod.rs"]
mod common;
mod flows;
mod hosts;
mod processes;
mod runs;
mod up;
