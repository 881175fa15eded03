//! The commands of `genz`. This crate is internal: only the binary and the Python package use it as a library.

mod analysis;
mod checks;
pub mod embed;
mod failure;
mod invocation;
mod live;
mod output;
mod packets;
mod runs;
mod schedules;

use clap::{CommandFactory, Parser, Subcommand};
use failure::{Failure, Status};
pub use invocation::Invocation;

/// A Gen-Z fabric emulator for collective operations.
///
/// The packet header and CRCs are Gen-Z 1.1. The collective bodies are this project's own.
#[derive(Parser)]
#[command(name = "genz", version, after_help = "Examples:\n  genz demo\n  genz sim all-reduce --topology tree:4x8")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
#[allow(clippy::large_enum_variant, reason = "one value exists, for the life of the process")]
enum Command {
    #[command(flatten)]
    Runs(runs::Command),
    #[command(flatten)]
    Packets(packets::Command),
    Explain(analysis::explain::ExplainArgs),
    Campaign(checks::campaign::Campaign),
    Conform(checks::conform::Conform),
    Coverage(checks::coverage::Args),
    Schedule(schedules::Args),
    #[command(flatten)]
    Live(live::Command),
    /// Print a completion script for a shell
    #[command(after_help = "Examples:\n  genz completions bash > ~/.local/share/bash-completion/completions/genz")]
    Completions {
        /// The shell that will read the script
        shell: clap_complete::Shell,
    },
}

/// Runs a command line, and gives the exit status. The process must have one thread.
pub fn main(invocation: &Invocation) -> u8 {
    let outcome = match Cli::parse_from([&"genz".into()].into_iter().chain(&invocation.arguments)).command {
        Command::Runs(command) => runs::run(command),
        Command::Packets(command) => packets::run(command, &packets::Streams::standard()),
        Command::Explain(args) => args.run(),
        Command::Campaign(args) => args.run(),
        Command::Conform(args) => args.run(),
        Command::Coverage(args) => args.run(),
        Command::Schedule(args) => schedules::run(&args),
        Command::Live(command) => live::run(command, invocation),
        Command::Completions { shell } => completions(shell),
    };
    let (code, message) = match outcome {
        Ok(Status::Success) | Err(Failure::ClosedPipe) => return 0,
        Ok(Status::Failed) => return 1,
        Err(Failure::Run(message)) => (1, message),
        Err(Failure::Usage(message)) => (2, message),
    };
    output::note(format_args!("error: {message}"));
    code
}

fn completions(shell: clap_complete::Shell) -> Result<Status, Failure> {
    // `generate` panics on a write error, so it writes to memory first.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "genz", &mut script);
    output::print(|out| out.write_all(&script)).map(|()| Status::Success)
}
