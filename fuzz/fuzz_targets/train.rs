//! Any bytes as a frame's packets: runs and trains show what the parser of one packet at a time does.
#![no_main]

use genz_wire::collective::{Collective, Head, Route};
use genz_wire::frame::Packets;
use genz_wire::message::WriteMsg;
use genz_wire::train::{Run, Train};
use genz_wire::{GlobalId, Header, MAX_PACKET, MAX_PAYLOAD, Packet, Result};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check(input);
    // A fuzzer would seldom build a train, so the input is also read as changes to a good one.
    if let Some((&shape, changes)) = input.split_first_chunk() {
        check(&changed_train(shape, changes));
    }
});

fn check(bytes: &[u8]) {
    let (mut packets, mut whole, mut checked) = (Packets::new(bytes), Vec::new(), Vec::new());
    while let Some(run) = packets.next_run() {
        match run {
            Ok(run) => {
                check_run(run);
                whole.extend(run.packets().map(Ok));
                run.trains().for_each(|train| train.check(|train| note(train, &mut checked)));
            }
            Err(error) => {
                whole.push(Err(error));
                checked.push(Err(error));
            }
        }
    }
    assert_eq!(whole, Packets::new(bytes).collect::<Vec<_>>());
    let one_by_one = Packets::new(bytes).map(|packet| packet.and_then(|packet| packet.check_ecrc().map(|()| packet)));
    assert_eq!(checked, one_by_one.collect::<Vec<_>>());
}

fn note<'a>(train: Result<Train<'a>>, checked: &mut Vec<Result<Packet<'a>>>) {
    match train {
        Ok(train) => checked.extend(train.run().packets().map(Ok)),
        Err(error) => checked.push(Err(error)),
    }
}

fn check_run(run: Run<'_>) {
    let route = |packet: Packet<'_>| {
        let Header { src, dst, akey, vc, .. } = packet.header();
        (src, dst, akey, vc, packet.operation())
    };
    assert!(run.packets().all(|packet| route(packet) == route(run.first())));
    assert_eq!(run.count(), run.packets().count());
    run.trains().for_each(check_train);
}

fn check_train(train: Train<'_>) {
    let run = train.run();
    let Ok(first) = Collective::parse(run.first()) else {
        // The only other packets that form trains are those of a message.
        if run.count() > 1 {
            let parsed = run.packets().map(|packet| WriteMsg::parse(packet).unwrap().payload);
            assert!(train.payloads().map(|payload| &payload[..]).eq(parsed));
        }
        return;
    };
    let mut parsed: Vec<_> = run.packets().map(|packet| Collective::parse(packet).unwrap()).collect();
    // A train shows its first packet's tag in every packet.
    parsed.iter_mut().for_each(|packet| packet.head.header.tag = first.head.header.tag);
    let mut shown = Vec::new();
    train.for_each(&first, |packet| shown.push(*packet));
    assert_eq!(shown, parsed);
    if run.count() > 1 {
        assert!(train.payloads().map(|payload| &payload[..]).eq(parsed.iter().map(|packet| packet.payload)));
    }
}

/// Up to 64 full packets. Each change is a packet, a place in it, the bits to flip, and whether to mend its CRCs.
fn changed_train([options, count, segment]: [u8; 3], changes: &[u8]) -> Vec<u8> {
    let header = Header::new(GlobalId(7), GlobalId::new((options & 1).into(), 9));
    let route = (options & 2 != 0).then_some(Route { target: 3, origin: 9 });
    // A negative number makes `segment` wrap.
    let first = i32::from(segment.cast_signed()).cast_unsigned();
    let encode = |n: u8| {
        let header = Header { tag: n.into(), ..header };
        let head = Head { header, route, segment: first.wrapping_add(n.into()), ..Head::default() };
        let mut space = [0; MAX_PACKET];
        let length = head.encode(None, None, &[n; MAX_PAYLOAD], &mut space);
        space[..length].to_vec()
    };
    let mut packets: Vec<_> = (0..=count % 64).map(encode).collect();
    for &[which, low, high, bits, mend] in changes.as_chunks().0 {
        let packet = &mut packets[usize::from(which % (count % 64 + 1))];
        let at = usize::from(u16::from_le_bytes([low, high])) % packet.len();
        packet[at] ^= bits;
        if mend & 1 == 1 {
            *packet = genz_fuzz::sealed(packet);
        }
    }
    packets.concat()
}
