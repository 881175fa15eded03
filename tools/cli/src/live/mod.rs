//! The live commands.

mod mpi;

use crate::failure::{Failure, Status};

#[derive(clap::Subcommand)]
pub enum Command {
    Mpirun(mpi::Args),
}

pub fn run(command: Command) -> Result<Status, Failure> {
    match command {
        Command::Mpirun(args) => mpi::run(args),
    }
}
