//! Algorithms that users write: a function that lists one rank's steps, made into schedules and checked.

mod builder;
mod check;
mod compile;
mod intervals;

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

pub use builder::{Mistake, Region, ScheduleBuilder};
use genz_collective::CollectiveParams;
use genz_fabric::limits;
use genz_wire::collective::Algorithm;

use crate::Schedule;

type Build = dyn Fn(&mut ScheduleBuilder) -> Result<(), Mistake> + Send + Sync;

/// A host algorithm of your own. Clones are the same algorithm.
#[derive(Clone)]
pub struct CustomAlgorithm {
    name: String,
    build: Arc<AssertUnwindSafe<Box<Build>>>,
}

impl CustomAlgorithm {
    /// `build` is called once for each rank, before a run. The name of a built-in algorithm gets `custom-` in front.
    pub fn new(
        name: &str,
        build: impl Fn(&mut ScheduleBuilder) -> Result<(), Mistake> + Send + Sync + 'static,
    ) -> Self {
        let is_taken = name.parse::<Algorithm>().is_ok() || name.trim().eq_ignore_ascii_case("all");
        let name = if is_taken { format!("custom-{name}") } else { name.to_owned() };
        Self { name, build: Arc::new(AssertUnwindSafe(Box::new(build))) }
    }

    /// What reports call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Each rank's schedule, if together they compute the collective. An element is `element_size` bytes as carried.
    #[doc(hidden)]
    pub fn schedules(
        &self,
        params: &CollectiveParams,
        size: u32,
        element_size: usize,
    ) -> Result<Vec<Schedule>, String> {
        let wrong = |why: &dyn fmt::Display| format!("the algorithm {:?}: {why}", self.name);
        let (mut ranks, mut steps) = (Vec::new(), 0);
        for rank in 0..size {
            let mut builder = ScheduleBuilder::new(params, rank, size);
            (self.build.0)(&mut builder).map_err(|mistake| wrong(&mistake))?;
            steps += builder.steps.len() as u64;
            limits::CUSTOM_STEPS.check(steps).map_err(|exceeded| wrong(&exceeded))?;
            let scratch_bytes = (builder.scratch_len as u64).saturating_mul(element_size as u64);
            limits::VECTOR_BYTES.check(scratch_bytes).map_err(|exceeded| wrong(&exceeded))?;
            ranks.push(builder);
        }
        let schedules = Vec::from_iter(ranks.iter().map(|rank| compile::compile(rank, element_size)));
        check::check(params, &ranks, &schedules).map_err(|why| wrong(&why))?;
        Ok(schedules)
    }
}

impl PartialEq for CustomAlgorithm {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.build, &other.build)
    }
}

impl fmt::Debug for CustomAlgorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CustomAlgorithm").field(&self.name).finish()
    }
}
