//! `genz formats`: the one description of the packet formats, for other languages.

mod c;
mod json;
mod shared;
mod systemverilog;

use std::path::PathBuf;

use crate::failure::{Failure, Status};
use crate::output::print_or_write;

/// Write the packets' field positions, codes and CRCs as a C header, a SystemVerilog package or JSON
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  genz formats --as c > genz.h\n  genz formats --as systemverilog --output genz_pkg.sv"
)]
pub struct Args {
    /// The language
    #[arg(long = "as", value_enum, ignore_case = true, default_value = "json")]
    language: Language,
    /// Write it to this file [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Language {
    /// A header for C99 or C++, with accessors
    C,
    /// A synthesizable package of packed structs, genz_pkg
    #[value(alias = "sv")]
    Systemverilog,
    /// For your own generator
    Json,
}

impl Args {
    pub fn run(&self) -> Result<Status, Failure> {
        let text = match self.language {
            Language::C => c::header(),
            Language::Systemverilog => systemverilog::package(),
            Language::Json => format!("{:#}\n", json::description()),
        };
        print_or_write(self.output.as_deref(), &text).map(|()| Status::Success)
    }
}
