//! `genz._native`: the Rust crates as the Python package needs them. `genz/_native.pyi` describes it.

#![cfg(feature = "extension")]

mod algorithm;
mod commands;
mod errors;
mod fabric;
mod group;
mod recorder;
mod request;
mod simulation;
mod waiting;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::algorithm::{Region, ScheduleBuilder, custom_name};
    #[pymodule_export]
    use crate::commands::{Outcome, Pipe, end_with_parent, execute, forks, keywords, main};
    #[pymodule_export]
    use crate::fabric::{serve, simulate};
    #[pymodule_export]
    use crate::group::{Group, Member};
    #[pymodule_export]
    use crate::request::Request;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
