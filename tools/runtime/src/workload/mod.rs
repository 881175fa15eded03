//! Built-in workloads: a scenario checked and made ready, and the driver that runs it at each endpoint.

mod arrivals;
mod check;
mod counts;
mod driver;
mod job_state;
mod jobs;
pub mod log;
mod nic;
mod posting;
mod replay;
mod trace_job;

pub use driver::{WorkloadControl, WorkloadDriver, WorkloadEvent};
pub use job_state::Assignment;
pub use jobs::{Job, JobSet};
pub use nic::Nic;
pub use posting::Posting;
pub use replay::Membership;
pub use trace_job::TraceJob;
