//! Commands that judge: conformance, and the fault campaign.

mod campaign;
mod conform;

use crate::failure::{Failure, Status};

#[derive(clap::Subcommand)]
pub enum Command {
    Campaign(campaign::Campaign),
    Conform(Box<conform::Conform>),
}

pub fn run(command: Command) -> Result<Status, Failure> {
    match command {
        Command::Campaign(campaign) => campaign.run(),
        Command::Conform(conform) => conform.run(),
    }
}
