//! The commands that put other programs on a fabric: `up` and those that act on it, `node`, `mpirun` and `launch`.

mod fabric;
mod job;
mod launch;
mod mpi;
mod process;
mod recording;
mod show;

use crate::failure::{Failure, Status};
use crate::invocation::Invocation;

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(flatten)]
    Fabric(Box<fabric::Command>),
    Mpirun(Box<mpi::Args>),
    Launch(Box<launch::Args>),
    #[command(hide = true)]
    Rank(mpi::rank::Args),
}

pub fn run(command: Command, invocation: &Invocation) -> Result<Status, Failure> {
    match command {
        Command::Fabric(command) => fabric::run(*command, invocation),
        Command::Mpirun(args) => mpi::run(&args, invocation),
        Command::Launch(args) => launch::run(&args),
        Command::Rank(args) => mpi::rank::run(args),
    }
}
