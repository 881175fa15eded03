//! The live commands.

mod fabric;
mod mpi;
mod show;

use crate::failure::{Failure, Status};

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(flatten)]
    Fabric(Box<fabric::Command>),
    Mpirun(Box<mpi::Args>),
    #[command(hide = true)]
    Rank(mpi::rank::Args),
}

pub fn run(command: Command) -> Result<Status, Failure> {
    match command {
        Command::Fabric(command) => fabric::run(*command),
        Command::Mpirun(args) => mpi::run(*args),
        Command::Rank(args) => mpi::rank::run(args),
    }
}
