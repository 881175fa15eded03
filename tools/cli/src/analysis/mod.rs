//! The analysis commands.

mod pictures;

pub use self::pictures::{PictureFlags, SweepPoint};
use crate::failure::{Failure, Status};

#[derive(clap::Subcommand)]
pub enum Command {}

pub fn run(command: Command) -> Result<Status, Failure> {
    match command {}
}
