//! Schedules, the host [`algorithms`] that make them, [`custom`] ones, and [`goal`] files. Start at [`Schedule`].

pub mod algorithms;
pub mod custom;
pub mod goal;
mod schedule;

pub use schedule::{Action, Area, Invalid, Region, Schedule, Step, StepId};
