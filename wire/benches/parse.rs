//! Parsing and checking a full collective packet, beside the `crc` crate's 16-way table on the CRC alone.

use std::hint::black_box;
use std::time::Instant;

use crc::{Algorithm, Crc, Table};
use genz_wire::collective::{Collective, DataType, Head, Kind, Op};
use genz_wire::{GlobalId, Header, MAX_PACKET, MAX_PAYLOAD, Packet};

const ECRC: Algorithm<u32> = Algorithm {
    width: 24,
    poly: 0x5b_c4f5,
    init: 0xff_ffff,
    refin: true,
    refout: true,
    xorout: 0xff_ffff,
    check: 0xd9_0980,
    residue: 0,
};
static TABLE: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&ECRC);

/// Different packets, few enough to stay in the first-level cache beside the table.
const PACKETS: usize = 32;

fn main() {
    let payload: Vec<u8> = (0..MAX_PAYLOAD).map(|n| (n * 37) as u8).collect();
    let mut space = [0; MAX_PACKET];
    let mut encode = |n: usize| {
        let length = black_box(head(n)).encode(None, None, black_box(&payload), &mut space);
        space[..length].to_vec()
    };
    let packets: Vec<Vec<u8>> = (0..PACKETS).map(&mut encode).collect();
    let covered = packets[0].len() - 3;
    assert_eq!(TABLE.checksum(&packets[0][..covered]), genz_wire::crc::ecrc(&packets[0][..covered]));

    // The cases take turns, and each keeps its best round, so that a busy moment favours none.
    let mut best = [f64::MAX; 4];
    for _ in 0..200 {
        let round = [
            time(|n| TABLE.checksum(black_box(&packets[n][..covered]))),
            time(|n| genz_wire::crc::ecrc(black_box(&packets[n][..covered]))),
            time(|n| parse_and_check(black_box(&packets[n]))),
            time(|n| black_box(head(n)).encode(None, None, black_box(&payload), black_box(&mut space))),
        ];
        best = std::array::from_fn(|case| best[case].min(round[case]));
    }
    let names = ["crc crate, 16-way table", "ecrc", "parse and check", "encode"];
    for (name, ns) in names.iter().zip(best) {
        println!("{name:<24}{ns:6.1} ns for {} bytes", packets[0].len());
    }
    println!("ratio {:.2}", best[0] / best[2]);
}

fn head(n: usize) -> Head {
    Head {
        header: Header::new(GlobalId(3), GlobalId(9)),
        kind: Kind::AllReduce,
        segment: n as u32,
        data_type: Some(DataType::F32),
        op: Some(Op::Sum),
        ..Head::default()
    }
}

fn parse_and_check(bytes: &[u8]) -> Collective<'_> {
    let packet = Packet::new(bytes).expect("a whole packet");
    packet.check_ecrc().expect("an intact packet");
    Collective::parse(packet).expect("a collective packet")
}

/// Nanoseconds a call.
fn time<T>(mut work: impl FnMut(usize) -> T) -> f64 {
    const CALLS: usize = 10_000;
    let start = Instant::now();
    for call in 0..CALLS {
        black_box(&work(call % PACKETS));
    }
    start.elapsed().as_secs_f64() * 1e9 / CALLS as f64
}
