//! Built-in workloads: a scenario checked and made ready, and the driver that runs it at each endpoint.

mod arrivals;
mod check;
mod counts;
mod driver;
mod jobs;
pub mod log;

pub use driver::{Assignment, WorkloadControl, WorkloadDriver, WorkloadEvent};
pub use jobs::{Job, JobSet, Posting};
