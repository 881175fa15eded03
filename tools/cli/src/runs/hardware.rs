//! `genz hardware`: lists the presets, or prints one.

use clap::builder::PossibleValuesParser;
use genz_scenario::hardware::{self, PRESETS};

use crate::failure::{Failure, Status};
use crate::output::print;

#[derive(clap::Args)]
pub struct Args {
    /// The preset to print
    #[arg(value_parser = names(), ignore_case = true)]
    name: Option<String>,
}

pub fn names() -> PossibleValuesParser {
    PossibleValuesParser::new(PRESETS.map(|(name, _)| name))
}

pub fn run(args: &Args) -> Result<Status, Failure> {
    print(|out| match args.name.as_deref().and_then(hardware::file) {
        Some(file) => out.write_all(file.as_bytes()),
        None => PRESETS.iter().try_for_each(|(name, _)| writeln!(out, "{name}")),
    })
    .map(|()| Status::Success)
}
