//! `genz rank`: what the launcher starts in the place of each rank of a job that spans machines.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::process::Command;

use genz_runtime::attach::RemoteRank;

use super::launcher::find_program;
use super::shim::Shim;
use crate::failure::{Failure, Status};
use crate::live::process::{Job, exit_like};

/// Holds the run's secret, which a command line would show to other users. MPICH and Slurm pass the whole environment to
/// other machines, and Open MPI the names that begin like this.
pub const SECRET_VARIABLE: &str = "OMPI_GENZ_SECRET";

/// Run one rank's program for `genz mpirun --listen`
#[derive(clap::Args)]
pub struct Args {
    /// The manager's address
    manager: SocketAddr,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub fn run(Args { manager, command: words }: Args) -> Result<Status, Failure> {
    let secret = std::env::var(SECRET_VARIABLE)
        .map_err(|_| Failure::usage(format_args!("the launcher must pass {SECRET_VARIABLE} on to the ranks")))?;
    let name = words[0].display();
    let program =
        find_program(&words[0]).ok_or_else(|| Failure::usage(format_args!("cannot find {name} on this machine")))?;
    let (rank, shim): (_, Shim) = RemoteRank::join(manager, &secret)?;
    let mut command = Command::new(program);
    command.args(&words[1..]).env_remove(SECRET_VARIABLE).env("GENZ_MPI_SPANS", "1").env("GENZ_SOCKET", &rank.socket);
    let installed = shim.install(rank.folder(), [(rank.rank, &rank.socket)], &mut command);
    let status = installed.and_then(|_| Job::start(&mut command)?.wait());
    let status = status.map_err(|cause| Failure::run(format_args!("cannot run {name}: {cause}")))?;
    let sent = rank.finish(&["calls", "log"], !status.success());
    if status.success() {
        return sent
            .map(|()| Status::Success)
            .map_err(|cause| Failure::run(format_args!("cannot reach the manager: {cause}")));
    }
    exit_like(status)
}
