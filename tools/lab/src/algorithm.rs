//! Your own host algorithms.
//!
//! A [`CustomAlgorithm`] is a function that lists one rank's steps on a [`ScheduleBuilder`]. Before a run, the steps of
//! all ranks are followed on symbols, and [`run`](crate::run()) refuses an algorithm that would deadlock, leave out a
//! rank's data or count it twice. It then runs on real data, as the built-in algorithms do.
//!
//! ```
//! use genz_lab::algorithm::{CustomAlgorithm, Mistake, ScheduleBuilder};
//! use genz_lab::scenario::Workload;
//! use genz_lab::{Kind, Scenario};
//!
//! /// Each rank sends its vector to every other.
//! fn exchange(s: &mut ScheduleBuilder) -> Result<(), Mistake> {
//!     s.copy(s.output(), s.input())?;
//!     for hop in 1..s.size() {
//!         let theirs = s.scratch(s.input().len())?;
//!         s.send((s.rank() + hop) % s.size(), s.input())?;
//!         s.receive((s.rank() + s.size() - hop) % s.size(), theirs)?;
//!         s.combine(s.output(), theirs)?;
//!     }
//!     Ok(())
//! }
//!
//! let mut workload = Workload::new(Kind::AllReduce);
//! workload.custom = Some(CustomAlgorithm::new("exchange", exchange));
//! let mut scenario = Scenario::new("star:4").with(workload);
//! scenario.set("type", "i32")?;
//! let ran = &genz_lab::run(&scenario)?.workloads[0];
//! assert_eq!((&*ran.path, ran.checked, ran.wrong), ("exchange", 4, 0));
//! # Ok::<(), genz_lab::Error>(())
//! ```

pub use genz_schedule::custom::{CustomAlgorithm, Mistake, Region, ScheduleBuilder};
