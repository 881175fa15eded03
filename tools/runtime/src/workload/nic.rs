//! What a workload needs of the member that it runs on.

use genz_collective::Counters;
use genz_endpoint::{Command, Endpoint};
use genz_fabric::{Node, Time};

/// This project's endpoint, or a co-simulated member.
pub trait Nic {
    /// Takes one of the program's commands.
    fn command(&mut self, now: Time, command: Command);

    /// What it has done so far.
    fn counters(&self) -> Counters;

    /// Whom each of its open collectives waits for, in words.
    fn waits(&self) -> Vec<String>;
}

impl Nic for Endpoint {
    fn command(&mut self, now: Time, command: Command) {
        self.handle_control(now, command);
    }

    fn counters(&self) -> Counters {
        Endpoint::counters(self)
    }

    fn waits(&self) -> Vec<String> {
        Endpoint::waits(self)
    }
}
