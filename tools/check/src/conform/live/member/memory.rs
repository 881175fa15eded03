//! A member's data by reference: the blocks that it moves, and the buffer that it opens to others (P21).

use std::collections::BTreeSet;
use std::ops::Range;

use genz_wire::ack::{Ack, reason};
use genz_wire::collective::Kind;
use genz_wire::memory::{LdmRead, LdmReadResponse, Read, ReadResponse, Write};
use genz_wire::{Class, GlobalId, Header, MAX_PACKET, MAX_PAYLOAD, Packet};

use super::parent::Style;
use super::stream::Stream;
use crate::conform::Rule;
use crate::conform::live::outcome::{Stop, TestResult, needs};
use crate::conform::live::pdu::{Difference, Sighting};
use crate::conform::live::tester::Tester;

/// An address and its R-Key.
#[derive(Clone, Copy)]
pub struct Reference(u64, u32);

/// A member that asks this often in a row for nothing new will never finish. In virtual time no clock would say so.
const MOST_FRUITLESS: u32 = 4096;

/// Plays a post. `meanwhile` gets the member's reference, if it has given one, while its buffer is open.
pub fn play(
    tester: &mut Tester<'_>,
    index: usize,
    meanwhile: impl FnOnce(&mut Tester<'_>, Option<Reference>) -> TestResult,
) -> TestResult {
    let whole = tester.member().stream(index);
    let first = whole.references();
    let responses = tester.carry(&first, Style::InOrder)?;
    // It sends its own in a request or, where the root pulls them, in a response.
    let sent = tester.member().life.seen.values().filter(|pdu| pdu.head.collective == first.collective).cloned();
    let own = Vec::from_iter(sent).into_iter().chain(responses).find_map(|pdu| reference(&pdu.payload));
    let barrier = Stream { phase: 1, pattern: Kind::Barrier, count: 0, ..whole.clone() };

    // What is left to move of each peer's buffer, by the byte.
    let block = |peer| match whole.writes() {
        true => whole.blocks().between(whole.rank, peer),
        false => whole.blocks().between(peer, whole.rank).map(|(there, here)| (here, there)),
    };
    let gives_its_own = |peer| first.blocks().between(peer, whole.rank).is_some();
    let peers = Vec::from_iter((0..whole.size).filter(|&peer| peer != whole.rank && gives_its_own(peer)));
    let mut left = BTreeSet::from_iter(
        peers.iter().flat_map(|&peer| block(peer).into_iter().flat_map(|(_, there)| there).map(move |at| (peer, at))),
    );
    let (mut progress_at, mut fruitless) = (tester.now(), 0);
    while !left.is_empty() {
        let is_stuck =
            fruitless > MOST_FRUITLESS || fruitless > 0 && tester.now() > progress_at + tester.longest_wait();
        if is_stuck || !tester.until(None, |tester| !tester.others.is_empty()) {
            let (peer, at) = left.first().copied().unwrap_or_default();
            return Err(Stop::Broken(
                Some(Rule::P21),
                format!("byte {at} of rank {peer}'s buffer was never asked for"),
            ));
        }
        let seen = tester.others.pop_front().unwrap_or_default();
        let served = serve(tester, &whole, &first, &seen, &block);
        let (peer, bytes) =
            served.map_err(|why| Stop::Broken(Some(Rule::P21), seen.blame("a request for memory", why)))?;
        let is_progress = bytes.filter(|&at| left.remove(&(peer, at))).count() > 0;
        (progress_at, fruitless) = if is_progress { (tester.now(), 0) } else { (progress_at, fruitless + 1) };
    }
    tester.member().begin(&barrier);
    tester.waiting(&barrier)?;
    meanwhile(tester, own)?;
    tester.finish_stream(index, &barrier, Style::InOrder)
}

/// Answers a Read, a Write or an LDM Read. Gives whose buffer it reached, and which bytes.
fn serve(
    tester: &mut Tester<'_>,
    whole: &Stream,
    first: &Stream,
    seen: &Sighting,
    block: &dyn Fn(u32) -> Option<(Range<usize>, Range<usize>)>,
) -> Result<(u32, Range<usize>), String> {
    let packet = Packet::new(&seen.bytes).map_err(|error| error.to_string())?;
    let asked = match packet.class() {
        Class::Write => Write::parse(packet).map(|it| (it.rkey, it.addr, it.payload.len(), it.next, Some(it.payload))),
        Class::LdmRead => LdmRead::parse(packet).map(|it| (it.rkey, it.addr, it.size as usize, it.next, None)),
        _ => Read::parse(packet).map(|it| (it.rkey, it.addr, it.size.into(), it.next, None)),
    };
    let (rkey, address, len, next, written) = asked.map_err(|error| error.to_string())?;
    let peer = tester.plan.members.iter().position(|member| member.address() == packet.dst()).map(|peer| peer as u32);
    let (peer, (here, there)) =
        peer.and_then(|peer| Some((peer, block(peer)?))).ok_or("no block moves between those two")?;
    let place = first.blocks().between(peer, whole.rank).map_or(0..0, |(_, place)| place);
    let Reference(base, key) = reference(&first.filler(place)).ok_or("that member has given it no reference")?;
    let start = address.wrapping_sub(base) as usize;
    let is_within = len == 0 || there.start <= start && start.saturating_add(len) <= there.end;
    let wrong = match written.zip(whole.source.as_ref()) {
        _ if rkey != Some(key) => Some(Difference::new("rkey", rkey.unwrap_or(0), key)),
        _ if packet.header().akey != tester.plan.akey => {
            Some(Difference::new("akey", packet.header().akey, tester.plan.akey))
        }
        _ if !is_within => {
            Some(Difference::new("addr", format_args!("{address:#x}"), format_args!("bytes {there:?} from {base:#x}")))
        }
        _ if len > 0 && written.is_some() != whole.writes() => {
            Some(Difference::new("opcode", packet.operation(), "the other way"))
        }
        // A request for no bytes may have any address.
        Some((bytes, source)) if len > 0 => {
            Difference::of_bytes("payload", bytes, &source[here.start + start - there.start..][..len])
        }
        _ => None,
    };
    wrong.map_or(Ok(()), |difference| Err(difference.to_string()))?;
    tester.report.record(Rule::P21, Ok(()));

    let (header, mut space, data) = (packet.header().reply(), [0; MAX_PACKET], whole.filler(0..len));
    for offset in (0..len.max(1)).step_by(MAX_PAYLOAD) {
        let payload = &data[offset..len.min(offset + MAX_PAYLOAD)];
        let length = match packet.class() {
            Class::Write => Ack { header, reason: reason::NO_ERROR, next }.encode(&mut space),
            Class::LdmRead => LdmReadResponse { header, offset: offset as u32, payload, next }.encode(&mut space),
            _ => ReadResponse { header, reason: 0, payload, next }.encode(&mut space),
        };
        tester.send_frame(&space[..length]);
    }
    Ok((peer, if len == 0 { 0..0 } else { start..start + len }))
}

pub fn guards_its_memory(tester: &mut Tester<'_>) -> TestResult {
    let index = tester.reach("collective by reference in which others reach its buffer", 1, |program, at| {
        let (stream, me) = (program.stream(at), program.rank);
        let first = stream.references();
        stream.post.is_by_reference()
            && stream.count > 0
            && (0..stream.size).any(|to| to != me && first.blocks().between(me, to).is_some())
    })?;
    let stream = tester.member().stream(index);
    let (given, got) = stream.blocks().lengths(stream.rank, stream.size);
    let (is_open_to_writes, mut opened) = (stream.writes(), None);
    let (len, other) = (
        if is_open_to_writes { got } else { given } as u64,
        tester.plan.members[(stream.rank as usize + 1) % stream.size as usize].address(),
    );
    let header = Header { akey: tester.plan.akey, ..Header::new(other, tester.node.address()) };
    play(tester, index, |tester, own| {
        let Reference(base, key) = own.ok_or("the member gave no reference".to_owned())?;
        let stranger = Header { src: GlobalId(other.0 ^ 0x800), ..header };
        for (what, header, reference, writes, due) in [
            (
                "a request for its last byte",
                header,
                Reference(base + len - 1, key),
                is_open_to_writes,
                reason::NO_ERROR,
            ),
            ("a wrong R-Key", header, Reference(base, key ^ 1), is_open_to_writes, reason::INV_ACC_PERM),
            ("a right that it did not give", header, Reference(base, key), !is_open_to_writes, reason::INV_ACC_PERM),
            ("a source that is no member", stranger, Reference(base, key), is_open_to_writes, reason::INV_ACC_PERM),
            (
                "a wrong access key",
                Header { akey: header.akey ^ 1, ..header },
                Reference(base, key),
                is_open_to_writes,
                reason::INV_ACC_KEY,
            ),
            (
                "the byte after the buffer",
                header,
                Reference(base + len, key),
                is_open_to_writes,
                reason::UNSUP_SERV_ADDR_RES,
            ),
        ] {
            let last =
                stream.source.as_ref().and_then(|source| source.last().copied()).filter(|_| due == reason::NO_ERROR);
            access(tester, header, reference, writes, (due, last)).map_err(|stop| stop.after(what))?;
        }
        opened = own;
        Ok(())
    })?;
    needs(index + 1 < tester.member().posts.len(), "whether it closes its buffer, which needs a later collective")?;
    tester.await_post(index + 1)?;
    let closed =
        opened.map_or(Ok(()), |it| access(tester, header, it, is_open_to_writes, (reason::INV_ACC_PERM, None)));
    closed.map_err(|stop| stop.after("the collective's end"))
}

/// Reads or writes one byte. The answer must have the reason that is due and, if it is known, the byte.
fn access(
    tester: &mut Tester<'_>,
    header: Header,
    Reference(addr, key): Reference,
    writes: bool,
    due: (u8, Option<u8>),
) -> TestResult {
    let (mut space, mut next) = ([0; MAX_PACKET], [0; 16]);
    next[4..12].copy_from_slice(&(tester.frames as u64).to_le_bytes());
    next[15] = 0xfe;
    let (rkey, next) = (Some(key), Some(next));
    let length = match writes {
        true => Write { header, rkey, addr, payload: &[0], next }.encode(&mut space),
        false => Read { header, rkey, addr, size: 1, next }.encode(&mut space),
    };
    tester.others.clear();
    tester.send_frame(&space[..length]);
    let answer = |seen: &Sighting| {
        let packet = Packet::new(&seen.bytes).ok().filter(|packet| packet.dst() == header.src)?;
        match packet.class() {
            Class::Ack => Ack::parse(packet).ok().filter(|ack| ack.next == next).map(|ack| (ack.reason, Vec::new())),
            _ => {
                ReadResponse::parse(packet).ok().filter(|it| it.next == next).map(|it| (it.reason, it.payload.to_vec()))
            }
        }
    };
    tester.until(None, |tester| tester.others.iter().any(|seen| answer(seen).is_some()));
    let found = tester.others.iter().find_map(|seen| Some((seen, answer(seen)?)));
    let (seen, (reason, data)) = found.ok_or("no answer came that repeats the request's `nexthdr`".to_owned())?;
    let wrong = match due {
        (due, _) if due != reason => {
            Some(Difference::new("reason", format_args!("{reason:#04x}"), format_args!("{due:#04x}")))
        }
        (_, Some(byte)) if !writes => Difference::of_bytes("payload", &data, &[byte]),
        _ => None,
    };
    wrong.map_or(Ok(()), |difference| Err(seen.blame("the answer", difference).into()))
}

fn reference(bytes: &[u8]) -> Option<Reference> {
    let both = u128::from_le_bytes(bytes.try_into().ok()?);
    Some(Reference(both as u64, (both >> 64) as u32))
}
