//! `genz explain`, and the pictures that it shares with `run`, `sim` and `bench`.

mod explain;
mod pictures;

pub use self::pictures::{PictureFlags, SweepPoint};
use crate::failure::{Failure, Status};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Say what happened in a capture: who was late, what was retried, what was never answered
    #[command(after_help = "Examples:
  genz sim all-reduce --topology tree:3x4 --late 11=2ms --capture run.pcapng
  genz explain run.pcapng
  genz explain run.pcapng --report run.html --trace run.json")]
    Explain(explain::Explain),
}

pub fn run(command: Command) -> Result<Status, Failure> {
    match command {
        Command::Explain(explain) => explain.run(),
    }
}
