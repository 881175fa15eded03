//! The attach socket, spoken to without the client library.

use std::fs::File;
use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use genz_lab::program::Member;
use genz_lab::scenario::Driver;
use genz_lab::{Scenario, Span};
use genz_runtime::attach::JobFabric;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr};

use crate::machine;

#[test]
fn an_endpoint_refuses_bad_records_and_goes_on_serving() {
    if !machine::has_namespaces() {
        return;
    }
    let mut scenario = Scenario::new("star:1");
    scenario.driver = Driver::Veth;
    let fabric = JobFabric::open(&scenario).unwrap();
    let path = &fabric.sockets()[0];
    let memory = File::from(memfd_create("test", MFdFlags::MFD_ALLOW_SEALING).unwrap());
    memory.set_len(4096).unwrap();

    assert!(Raw::connect(path).call(&[0, 0, 2], Some(&memory)).contains("version 2"));
    assert!(Raw::connect(path).call(&[0, 0, 1], None).contains("one descriptor"));
    assert!(Raw::connect(path).call(&[0, 0, 1], Some(&memory)).contains("F_SEAL_SHRINK"));
    fcntl(&memory, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK)).unwrap();
    let raw = Raw::connect(path);
    assert_eq!(raw.call(&[0, 0, 1], Some(&memory)), "reply 0");
    assert!(raw.call(&[99, 1], None).contains("unknown code"));
    assert!(raw.call(&[6, 1, 1, 4090, 8, 0, 0, 0], None).contains("outside the shared memory"));
    assert!(raw.call(&[6, 1, 1, 0, 8, 0, 0, 0], None).contains("not in group 1"));
    assert_eq!(raw.call(&[8, 1, 1_000, 0], None), "reply 6");
    assert_eq!(Member::attach_to(path).unwrap().sleep(Span::ZERO).wait(), Ok(()));
}

/// A client that sends whatever words it is given, by the tables of `docs/programs.md`.
struct Raw(OwnedFd);

impl Raw {
    fn connect(path: &Path) -> Self {
        let socket = socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None).unwrap();
        socket::connect(socket.as_raw_fd(), &UnixAddr::new(path).unwrap()).unwrap();
        Self(socket)
    }

    /// Gives a failure's text, or else the reply's code.
    fn call(&self, words: &[u64], memory: Option<&File>) -> String {
        let record: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let descriptor = memory.map(|file| [file.as_raw_fd()]);
        let rights: Vec<_> = descriptor.iter().map(|descriptor| ControlMessage::ScmRights(descriptor)).collect();
        socket::sendmsg::<()>(self.0.as_raw_fd(), &[IoSlice::new(&record)], &rights, MsgFlags::empty(), None).unwrap();
        let mut reply = [0; 512];
        let len = socket::recv(self.0.as_raw_fd(), &mut reply, MsgFlags::empty()).unwrap();
        match reply[..len][0] {
            1 => String::from_utf8_lossy(&reply[40..len]).into_owned(),
            code => format!("reply {code}"),
        }
    }
}
