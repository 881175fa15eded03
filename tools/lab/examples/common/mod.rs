//! What the examples share: choosing the driver.

use std::process::ExitCode;

use genz_lab::scenario::Driver;

type Example = fn(Driver) -> Result<(), Box<dyn std::error::Error>>;

/// Runs an example under the driver that the first argument names.
pub fn main(example: Example) -> ExitCode {
    let outcome = match std::env::args().nth(1).as_deref() {
        None | Some("sim") => example(Driver::Sim),
        Some("veth") => example(Driver::Veth),
        Some("tap") => example(Driver::Tap),
        Some(other) => Err(format!("unknown driver {other:?}; the choices are sim, veth and tap").into()),
    };
    outcome.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Runs an example in virtual time, and on namespaces where the machine allows them.
#[cfg(test)]
pub fn test(example: Example) {
    example(Driver::Sim).unwrap();
    if machine::has_namespaces() {
        example(Driver::Veth).unwrap();
    }
}

#[cfg(test)]
#[path = "../../tests/machine/mod.rs"]
mod machine;
