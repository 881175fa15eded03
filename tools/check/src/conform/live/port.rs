//! The link to the node under test.

use std::io;
use std::time::{Duration, Instant};

use genz_capture::Interface;

/// The link to the node under test.
pub trait TestPort {
    /// Sends one Ethernet frame.
    fn send(&mut self, frame: &[u8]) -> io::Result<()>;

    /// The next frame, unless none has come by `until`.
    fn receive(&mut self, until: Duration) -> io::Result<Option<Vec<u8>>>;

    /// The time since the port was opened.
    fn now(&self) -> Duration;
}

/// A network interface as a port.
pub struct InterfacePort {
    interface: Interface,
    opened: Instant,
}

impl InterfacePort {
    /// Opens an interface by its name.
    pub fn open(name: &str) -> io::Result<Self> {
        Ok(Self { interface: Interface::open(name, Duration::from_millis(5))?, opened: Instant::now() })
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
}
