//! The runs commands.

pub mod flags;

use crate::failure::{Failure, Status};

#[derive(clap::Subcommand)]
pub enum Command {}

pub fn run(command: Command) -> Result<Status, Failure> {
    match command {}
}
