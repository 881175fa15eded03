//! The attach socket, spoken to without the client library.

use std::fs::File;
use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::thread;

use genz_lab::program::Member;
use genz_lab::scenario::Driver;
use genz_lab::{Scenario, Span};
use genz_runtime::attach::JobFabric;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr, sockopt};
use nix::sys::time::TimeVal;

use crate::machine;

#[test]
fn an_endpoint_refuses_bad_records_and_goes_on_serving() {
    if !machine::has_namespaces() {
        return;
    }
    let fabric = fabric("star:1");
    let path = &fabric.sockets()[0];
    let memory = unsealed_memory();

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

#[test]
fn calls_outlive_a_program_that_leaves_its_replies_unread() {
    if !machine::has_namespaces() {
        return;
    }
    let mut fabric = fabric("star:2");
    let paths = fabric.sockets();
    let memory = unsealed_memory();
    fcntl(&memory, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK)).unwrap();
    let group = (1 << 31) + 1;
    // The replies to 2,000 calls are more than a socket holds, so the endpoint has some left to send.
    let leave_after = |unread: u64| {
        let [sender, receiver] = [0, 1].map(|rank| Raw::connect(&paths[rank]));
        for raw in [&sender, &receiver] {
            assert_eq!(raw.call(&[0, 0, 1], Some(&memory)), "reply 0");
            raw.send(&[1, 1, unread, 30_000_000_000, 2, 0, 1], None);
        }
        assert_eq!([sender.reply(), receiver.reply()], ["reply 2"; 2]);
        (0..unread).for_each(|token| sender.send(&[8, 1_000 + token, 0, 0], None));
        socket::recv(sender.0.as_raw_fd(), &mut [0], MsgFlags::MSG_PEEK).unwrap();
        (0..100).for_each(|tag| sender.send(&[6, 2 + tag, group, 0, 0, 0, 1, tag], None));
        drop(sender);
        (0..100).for_each(|tag| assert_eq!(receiver.call(&[7, 2, group, 0, 0, 0, 0, tag], None), "reply 5", "{tag}"));
    };
    thread::scope(|scope| {
        let programs = scope.spawn(|| [1, 2_000].repeat(5).into_iter().for_each(leave_after));
        fabric.serve(|| programs.is_finished()).unwrap();
    });
}

fn fabric(topology: &str) -> JobFabric {
    let mut scenario = Scenario::new(topology);
    scenario.driver = Driver::Veth;
    JobFabric::open(&scenario).unwrap()
}

fn unsealed_memory() -> File {
    let memory = File::from(memfd_create("test", MFdFlags::MFD_ALLOW_SEALING).unwrap());
    memory.set_len(4096).unwrap();
    memory
}

/// A client that sends whatever words it is given, by the tables of `docs/programs.md`.
struct Raw(OwnedFd);

impl Raw {
    fn connect(path: &Path) -> Self {
        let socket = socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None).unwrap();
        socket::connect(socket.as_raw_fd(), &UnixAddr::new(path).unwrap()).unwrap();
        socket::setsockopt(&socket, sockopt::ReceiveTimeout, &TimeVal::new(30, 0)).unwrap();
        Self(socket)
    }

    fn call(&self, words: &[u64], memory: Option<&File>) -> String {
        self.send(words, memory);
        self.reply()
    }

    fn send(&self, words: &[u64], memory: Option<&File>) {
        let record: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let descriptor = memory.map(|file| [file.as_raw_fd()]);
        let rights: Vec<_> = descriptor.iter().map(|descriptor| ControlMessage::ScmRights(descriptor)).collect();
        socket::sendmsg::<()>(self.0.as_raw_fd(), &[IoSlice::new(&record)], &rights, MsgFlags::empty(), None).unwrap();
    }

    /// Gives a failure's text, or else the reply's code.
    fn reply(&self) -> String {
        let mut reply = [0; 512];
        let len = socket::recv(self.0.as_raw_fd(), &mut reply, MsgFlags::empty()).expect("no reply came");
        match reply[..len][0] {
            1 => String::from_utf8_lossy(&reply[40..len]).into_owned(),
            code => format!("reply {code}"),
        }
    }
}
