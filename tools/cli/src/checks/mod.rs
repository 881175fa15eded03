//! The checks commands.

mod campaign;

use crate::failure::{Failure, Status};

#[derive(clap::Subcommand)]
pub enum Command {
    Campaign(campaign::Campaign),
}

pub fn run(command: Command) -> Result<Status, Failure> {
    match command {
        Command::Campaign(campaign) => campaign.run(),
    }
}
