//! The link to the node under test, and the node's process.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use genz_capture::Interface;
use genz_runtime::cosim::{ChildGroup, Completion};
use genz_wire::collective::Kind;

use super::Post;

/// The link to the node under test.
pub trait TestPort {
    /// Sends one Ethernet frame.
    fn send(&mut self, frame: &[u8]) -> io::Result<()>;

    /// The next frame, unless none has come by `until`.
    fn receive(&mut self, until: Duration) -> io::Result<Option<Vec<u8>>>;

    /// The time since the port was opened.
    fn now(&self) -> Duration;

    /// Starts the node afresh. False if the port cannot, so that the node has one life, which has already begun.
    fn restart(&mut self) -> io::Result<bool>;

    /// How the node's process ended, if it has.
    fn ending(&mut self) -> Option<String> {
        None
    }

    /// Whether its time is virtual, so that waiting costs nothing and packets come without frames.
    fn is_virtual(&self) -> bool;

    /// Gives a member in virtual time its program: each post with its number and the length of its result.
    fn load(&mut self, _group: u32, _posts: &[(u32, Post, usize)]) -> Result<(), String> {
        Ok(())
    }

    /// The kinds of collective that such a member has said that it runs.
    fn offered_kinds(&self) -> Vec<Kind> {
        Vec::new()
    }

    /// How such a member has said that a collective ended.
    fn completion(&self, _collective: u32) -> Option<&Completion> {
        None
    }
}

/// A network interface as a port.
pub struct InterfacePort {
    interface: Interface,
    opened: Instant,
    command: Option<String>,
    node: Option<(Child, ChildGroup)>,
}

impl InterfacePort {
    /// Opens an interface by its name. `command` is a shell command that runs the node at its other end.
    pub fn open(name: &str, command: Option<String>) -> io::Result<Self> {
        let interface = Interface::open(name, Duration::from_millis(5))?;
        Ok(Self { interface, opened: Instant::now(), command, node: None })
    }

    fn stop(&mut self) {
        if let Some((mut node, group)) = self.node.take() {
            drop(group);
            let _ = node.kill().and_then(|()| node.wait());
        }
    }
}

impl TestPort for InterfacePort {
    fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        self.interface.send(frame)
    }

    fn receive(&mut self, until: Duration) -> io::Result<Option<Vec<u8>>> {
        while self.now() < until {
            if let Some(frame) = self.interface.receive()? {
                return Ok(Some(frame.to_vec()));
            }
        }
        Ok(None)
    }

    fn now(&self) -> Duration {
        self.opened.elapsed()
    }

    fn restart(&mut self) -> io::Result<bool> {
        let Some(line) = self.command.clone() else { return Ok(false) };
        self.stop();
        // What its last life sent is no part of the next.
        let give_up = self.now() + Duration::from_secs(1);
        while self.now() < give_up && self.receive(self.now() + Duration::from_millis(20))?.is_some() {}
        let (mut command, group) = (Command::new("sh"), ChildGroup::new()?);
        command.args(["-c", &line]).stdin(Stdio::null()).stdout(Stdio::null()).process_group(group.id());
        self.node = Some((command.spawn()?, group));
        Ok(true)
    }

    fn ending(&mut self) -> Option<String> {
        // A command that ends well may have left the node running in the background.
        let status = self.node.as_mut()?.0.try_wait().ok()?.filter(|status| !status.success())?;
        Some(format!("the command of --start has ended ({status})"))
    }

    fn is_virtual(&self) -> bool {
        false
    }
}

impl Drop for InterfacePort {
    fn drop(&mut self) {
        self.stop();
    }
}
