//! A switch relaying full frames, beside a bare receive-and-send loop on the same veths.
//!
//! The fabric is `star:2`. Its endpoints are paused, and this process sends and receives in their place. For the bare
//! loop the switch is paused too, and a thread stands in for it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Arc;
use std::time::Instant;

use genz_fabric::driver::Config;
use genz_fabric::topology::Topology;
use genz_linux::{DEFAULT_MTU, Idle, Linux, Netlink, Options, enter_node};
use genz_wire::message::WriteMsg;
use genz_wire::{Header, MAX_PACKET, frame};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::time::TimeVal;
use nix::unistd::Pid;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const FRAMES: usize = 5_000;
const ROUNDS: usize = 9;
/// Frames in flight: as many as the smallest usual receive buffer holds.
const WINDOW: usize = 5;

fn main() -> Result<()> {
    let topology = Arc::new(Topology::parse("star:2")?);
    let frame = full_frame(&topology);
    let mut rates = Vec::new();
    let fabric = Linux::new(topology.clone(), Config::default(), Options::default(), |_| Idle)?;
    let [e0, e1, s0] = ["e0", "e1", "s0"].map(|name| topology.find(name).and_then(|node| fabric.pid(node)).unwrap());
    let signal = |pid: u32, signal| kill(Pid::from_raw(pid as i32), signal);
    signal(e0, Signal::SIGSTOP)?;
    signal(e1, Signal::SIGSTOP)?;
    let (source, sink) = (socket(e0, "e0-s0")?, socket(e1, "e1-s0")?);

    // The two take turns, so that whatever else the machine is doing weighs on both.
    let (mut relayed, mut bare) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        relayed.push(pump(&source, &sink, &frame)?);
        signal(s0, Signal::SIGSTOP)?;
        let (from, to) = (socket(s0, "e0-s0")?, socket(s0, "e1-s0")?);
        let bare_loop = std::thread::spawn(move || relay(from, to));
        bare.push(pump(&source, &sink, &frame)?);
        bare_loop.join().expect("the loop does not panic")?;
        // The switch wakes to a buffer full of old frames, and relays them.
        signal(s0, Signal::SIGCONT)?;
        while (&sink).read(&mut [0]).is_ok() {}
    }

    for (name, mut rounds) in [("switch", relayed), ("bare loop", bare)] {
        rounds.sort_by(f64::total_cmp);
        let rate = rounds[ROUNDS / 2];
        println!("{name:10} {rate:8.0} frames/s of {} B, {:.2} GB/s", frame.len(), rate * frame.len() as f64 / 1e9);
        rates.push(rate);
    }
    println!("ratio {:.2}", rates[0] / rates[1]);
    Ok(())
}

fn full_frame(topology: &Topology) -> Vec<u8> {
    let (from, to) = (topology.endpoints()[0], topology.endpoints()[1]);
    let header = Header::new(topology.address(from), topology.address(to));
    let mut packet = [0; MAX_PACKET];
    let length = WriteMsg { header, payload: &[7; 256], ..WriteMsg::default() }.encode(&mut packet);
    let header = frame::header(topology.mac(topology.switch_of(from)), topology.mac(from));
    [&header[..], &packet[..length].repeat((DEFAULT_MTU as usize - 2) / length)].concat()
}

fn relay(mut from: File, mut to: File) -> std::io::Result<()> {
    let mut space = vec![0; 1 << 16];
    (0..FRAMES).try_for_each(|_| from.read(&mut space).and_then(|length| to.write_all(&space[..length])))
}

/// Keeps a window of frames in flight, and gives how many arrive a second.
fn pump(mut source: &File, mut sink: &File, frame: &[u8]) -> Result<f64> {
    let mut space = vec![0; 1 << 16];
    let (mut sent, mut received_bytes) = (0, 0);
    let packet_bytes = frame.len() - frame::HEADER_LEN;
    let began = Instant::now();
    while received_bytes < FRAMES * packet_bytes {
        while sent < FRAMES.min(received_bytes / packet_bytes + WINDOW) {
            source.write_all(frame)?;
            sent += 1;
        }
        received_bytes += sink.read(&mut space)? - frame::HEADER_LEN;
    }
    Ok(FRAMES as f64 / began.elapsed().as_secs_f64())
}

/// A blocking raw socket on an interface of a node.
fn socket(pid: u32, interface: &str) -> Result<File> {
    enter_node(pid, false)?;
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: frame::ETHERTYPE.to_be(),
        sll_ifindex: Netlink::open()?.interface(interface)?.index,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the call takes no pointers.
    let fd = nix::errno::Errno::result(unsafe { libc::socket(libc::AF_PACKET, libc::SOCK_RAW, 0) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    let file = unsafe { File::from_raw_fd(fd) };
    let length = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the pointer and the length describe `address`.
    nix::errno::Errno::result(unsafe { libc::bind(file.as_raw_fd(), (&raw const address).cast(), length) })?;
    setsockopt(&file, sockopt::RcvBuf, &(4 << 20))?;
    // A lost frame ends the benchmark with an error, where it would otherwise hang.
    setsockopt(&file, sockopt::ReceiveTimeout, &TimeVal::new(0, 300_000))?;
    Ok(file)
}
