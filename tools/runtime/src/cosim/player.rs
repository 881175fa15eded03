//! Who plays a co-simulated node: a command, or code in this process.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::CosimNode;
use super::process::Process;

/// Who plays one node of a fabric. Each run starts it afresh.
#[derive(Clone)]
pub struct Cosim {
    node: String,
    player: Player,
}

#[derive(Clone)]
enum Player {
    Command(String),
    InProcess(Arc<dyn Fn() -> Box<dyn CosimNode> + Send + Sync>),
}

impl Cosim {
    /// The node with this name is whatever `make` gives.
    pub fn new<N: CosimNode + 'static>(node: &str, make: impl Fn() -> N + Send + Sync + 'static) -> Self {
        Self { node: node.to_owned(), player: Player::InProcess(Arc::new(move || Box::new(make()))) }
    }

    /// The node with this name is played by a shell command.
    pub fn command(node: &str, command: &str) -> Self {
        Self { node: node.to_owned(), player: Player::Command(command.to_owned()) }
    }

    /// The node's name.
    pub fn node(&self) -> &str {
        &self.node
    }

    pub(super) fn start(&self) -> Result<Box<dyn CosimNode>, String> {
        match &self.player {
            Player::Command(command) => Ok(Box::new(Process::start(&self.node, command)?)),
            Player::InProcess(make) => Ok(make()),
        }
    }
}

impl FromStr for Cosim {
    type Err = String;

    /// Reads `NODE=COMMAND`.
    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = |node: &str| !node.is_empty() && !node.contains(char::is_whitespace);
        match text.split_once('=') {
            Some((node, command)) if is_name(node) && !command.trim().is_empty() => Ok(Self::command(node, command)),
            _ => Err("give a node and the command that plays it, as in a0=./bench".into()),
        }
    }
}

impl fmt::Display for Cosim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.player {
            Player::Command(command) => write!(f, "{}={command}", self.node),
            Player::InProcess(_) => f.write_str(&self.node),
        }
    }
}

impl fmt::Debug for Cosim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cosim({self})")
    }
}
