//! A way onto a network interface through `pnet`, which shares no code with the fabric's own links.

use std::io::{self, ErrorKind};
use std::time::Duration;

use pnet_datalink::{Channel, Config, DataLinkReceiver, DataLinkSender};

/// A raw Ethernet socket on one interface, in promiscuous mode.
pub struct Interface {
    name: String,
    sender: Box<dyn DataLinkSender>,
    receiver: Box<dyn DataLinkReceiver>,
}

impl Interface {
    /// Opens an interface. [`Interface::receive`] will wait for at most `timeout`, in whole milliseconds.
    pub fn open(name: &str, timeout: Duration) -> io::Result<Self> {
        const LONGEST_FRAME: usize = 1 << 17;
        let all = pnet_datalink::interfaces();
        let Some(interface) = all.iter().find(|interface| interface.name == name) else {
            let names: Vec<&str> = all.iter().map(|interface| interface.name.as_str()).collect();
            let message = format!("there is no interface {name:?} here; there are: {}", names.join(", "));
            return Err(io::Error::new(ErrorKind::NotFound, message));
        };
        if !interface.is_up() {
            return Err(io::Error::other(format!("{name} is down; bring it up with `ip link set {name} up`")));
        }
        let config = Config { read_buffer_size: LONGEST_FRAME, read_timeout: Some(timeout), ..Config::default() };
        match pnet_datalink::channel(interface, config) {
            Ok(Channel::Ethernet(sender, receiver)) => Ok(Self { name: name.to_owned(), sender, receiver }),
            Ok(_) => Err(io::Error::other(format!("{name} is not an Ethernet interface"))),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(io::Error::new(
                error.kind(),
                format!("opening {name} needs CAP_NET_RAW: run as root, or inside a fabric with `genz exec`"),
            )),
            Err(error) => Err(io::Error::new(error.kind(), format!("cannot open {name}: {error}"))),
        }
    }

    /// The interface's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Sends one Ethernet frame.
    pub fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        self.sender.send_to(frame, None).unwrap_or_else(|| Err(io::Error::other("the frame is too long to send")))
    }

    /// The next frame in either direction, other than those sent through this value. `None` if none comes in time.
    pub fn receive(&mut self) -> io::Result<Option<&[u8]>> {
        match self.receiver.next() {
            Ok(frame) => Ok(Some(frame)),
            Err(error) if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Interrupted) => Ok(None),
            Err(error) => Err(io::Error::new(error.kind(), format!("{} went down or away ({error})", self.name))),
        }
    }
}
