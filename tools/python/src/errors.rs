//! Each error of the Rust crates, as the exception that stands for it.

use std::fmt::Display;

use genz_cli::embed::Failure;
use pyo3::{PyErr, import_exception};

import_exception!(genz._errors, InputError);
import_exception!(genz._errors, RunError);
import_exception!(genz._errors, FabricError);

pub fn input(why: impl Display) -> PyErr {
    InputError::new_err(why.to_string())
}

pub fn run(why: impl Display) -> PyErr {
    RunError::new_err(why.to_string())
}

pub fn of_command(failure: impl Into<Failure>) -> PyErr {
    match failure.into() {
        Failure::Usage(why) => input(why),
        other => run(other),
    }
}

pub fn of_operation(error: &genz_client::Error) -> PyErr {
    match error.kind() {
        genz_client::ErrorKind::Refused => input(error),
        kind => {
            let kind = format!("{kind:?}").to_lowercase();
            FabricError::new_err((error.to_string(), kind, error.rank(), error.missing().to_vec()))
        }
    }
}
