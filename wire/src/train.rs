//! Packets in bulk. Internal to genz.
//!
//! A long vector is thousands of packets with nearly the same header. Here the first of them is parsed or encoded in
//! full, and the rest are compared with it or copied from it. The bytes are exactly those of one packet at a time.

use crate::collective::Collective;
use crate::format::section::{get, pack, put_words, words};
use crate::format::table::{COLLECTIVE_BODY as BODY, HEADER, MESSAGE_BODY};
use crate::message::WriteMsg;
use crate::{Class, MAX_PACKET, MAX_PAYLOAD, Packet, Result, crc};

/// Packets that lie back to back, and have the same length, opcode and route. A switch decides once for all of them.
#[derive(Clone, Copy, Debug)]
pub struct Run<'a> {
    first: Packet<'a>,
    bytes: &'a [u8],
}

/// Any one packet, or full packets that differ only in payload, in `tag`, and in counting up. Collective packets count
/// `segment`, and those of a reliable Write MSG count `woff` and the first word of `rcvtag`.
#[derive(Clone, Copy, Debug)]
pub struct Train<'a>(Run<'a>);

/// The most words before the payload of a packet in a train: the header, `SUBNETS`, the body and `ROUTE`.
const HEAD_WORDS: usize = 12;
/// What follows those words: the payload and the last word.
const TAIL_BYTES: usize = MAX_PAYLOAD + 4;

impl<'a> Run<'a> {
    /// The longest run at the start of `bytes`, where `first` is.
    #[inline]
    pub(crate) fn behind(first: Packet<'a>, bytes: &'a [u8]) -> Self {
        let (size, lead) = (first.bytes().len(), first.first_words());
        let [_, second, third] =
            pack!(HEADER, "akey" = u8::MAX, "scid" = u16::MAX, "ocl" = u8::MAX, "opcode" = u8::MAX, "gc" = true);
        let subnets = if get!(HEADER, lead, "gc") == 1 { !0 } else { 0 };
        // The first word holds the length, the channel and their check.
        let pattern = MaskedBytes::<16>::new(bytes, [!0, second, third, subnets]);
        let followers = bytes[size..].chunks_exact(size).take_while(|next| pattern.fits(next)).count();
        Self { first, bytes: &bytes[..size * (1 + followers)] }
    }

    /// The packet that stands for all.
    #[inline]
    pub fn first(&self) -> Packet<'a> {
        self.first
    }

    /// All of its packets' bytes.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The length of each packet.
    #[inline]
    pub fn size(&self) -> usize {
        self.first.bytes().len()
    }

    /// How many packets it has.
    #[inline]
    pub fn count(&self) -> usize {
        if self.bytes.len() == self.size() { 1 } else { self.bytes.len() / self.size() }
    }

    /// Each packet.
    #[inline]
    pub fn packets(&self) -> impl Iterator<Item = Packet<'a>> + use<'a> {
        self.bytes.chunks_exact(self.size()).map(Packet::trusted)
    }

    /// Its packets in the fewest trains.
    #[inline]
    pub fn trains(&self) -> impl Iterator<Item = Train<'a>> + use<'a> {
        let (size, mut rest) = (self.size(), self.bytes);
        std::iter::from_fn(move || {
            let first = Packet::trusted(rest.get(..size)?);
            let layout = (rest.len() > size).then(|| HeadLayout::of(first)).flatten();
            let followers = layout.map_or(0, |layout| layout.followers(first, &rest[size..]));
            let bytes = rest.split_off(..size * (1 + followers))?;
            Some(Train(Run { first, bytes }))
        })
    }
}

impl<'a> Train<'a> {
    /// Its packets.
    #[inline]
    pub fn run(&self) -> Run<'a> {
        self.0
    }

    /// Checks every `ecrc`, and shows `take` the whole train or, if one is wrong, each packet or its error.
    #[inline]
    pub fn check(self, mut take: impl FnMut(Result<Self>)) {
        if self.is_sound() {
            return take(Ok(self));
        }
        self.0.packets().for_each(|packet| take(packet.check_ecrc().map(|()| packet.into())));
    }

    #[inline]
    fn is_sound(&self) -> bool {
        match self.0.count() {
            1 => self.0.first.check_ecrc().is_ok(),
            _ => crc::are_sound(self.0.bytes, self.0.size()),
        }
    }

    /// The payloads of a train that has several packets.
    #[inline]
    pub fn payloads(&self) -> impl Iterator<Item = &'a [u8; MAX_PAYLOAD]> + use<'a> {
        self.0.packets().filter_map(|packet| packet.bytes().last_chunk::<TAIL_BYTES>()?.first_chunk())
    }

    /// Shows each packet to `take`, given the first as it was parsed. All have the first one's `tag`.
    #[inline]
    pub fn for_each(&self, first: &Collective<'a>, mut take: impl FnMut(&Collective<'a>)) {
        let (mut packet, mut rest) = (*first, &self.0.bytes[self.0.size()..]);
        loop {
            take(&packet);
            let Some(next) = rest.split_off(..self.0.size()) else { return };
            packet.head.segment += 1;
            packet.payload = &next[next.len() - TAIL_BYTES..][..MAX_PAYLOAD];
        }
    }
}

impl<'a> From<Packet<'a>> for Train<'a> {
    #[inline]
    fn from(first: Packet<'a>) -> Self {
        Self(Run { first, bytes: first.bytes() })
    }
}

/// How many packets there are in what an encoder wrote: one, or a train.
#[inline]
pub fn count(written: &[u8]) -> usize {
    if written.len() <= MAX_PACKET {
        1
    } else {
        Packet::new(written).map_or(1, |first| written.len() / first.bytes().len())
    }
}

/// Makes a train of the packet of `size` bytes at the start of `space`, and gives its length.
///
/// It takes a payload for each follower that fits, and none if that packet cannot lead a train.
#[inline]
pub fn extend<'a>(space: &mut [u8], size: usize, payloads: impl Iterator<Item = &'a [u8; MAX_PAYLOAD]>) -> usize {
    let (first, rest) = space.split_at_mut(size);
    let first = Packet::trusted(first);
    let Some(layout) = (rest.len() >= size).then(|| HeadLayout::of(first)).flatten() else { return size };
    let (head, flags) = (words::<HEAD_WORDS>(first.bytes()), first.bytes()[size - 4]);
    let (tag, firsts) = (get!(HEADER, head, "tag") as u32, layout.counters.map(|(word, _)| head[word]));
    let mut payloads = payloads.zip(1..);
    size + crc::seal_each(
        rest,
        size,
        #[inline(always)]
        |packet| {
            let Some((payload, ahead)) = payloads.next() else { return false };
            let size = packet.len();
            put_words(packet, head);
            put_words(&mut packet[4..], [head[1] & !tag_word(!0) | tag_word(tag + ahead)]);
            for ((word, unit), first) in layout.counters.into_iter().zip(firsts) {
                put_words(&mut packet[4 * word..], [first.wrapping_add(ahead * unit)]);
            }
            packet[size - TAIL_BYTES..][..MAX_PAYLOAD].copy_from_slice(payload);
            packet[size - 4] = flags;
            true
        },
    )
}

/// Turns a train into the one that `first` would lead with the same payloads. Its length and `tag` must be as before.
///
/// A CRC is linear, so what changes in the first packet changes in every one, and nothing is summed again.
#[inline]
pub fn readdress(train: &mut [u8], first: &[u8]) {
    let size = first.len();
    let (head, end) = (difference::<HEAD_WORDS>(train, first), difference::<1>(&train[size - 4..], &first[size - 4..]));
    for packet in train.chunks_exact_mut(size) {
        flip(packet, head);
        flip(&mut packet[size - 4..], end);
    }
}

/// The header's second word, with only `tag` in it.
#[inline(always)]
fn tag_word(tag: u32) -> u32 {
    pack!(HEADER, "tag" = tag)[1]
}

/// Where the fields of a packet that can lead a train lie.
struct HeadLayout {
    /// The words that count up, each with its step. They may be the same one.
    counters: [(usize, u32); 2],
    /// How many packets can follow before one of them wraps.
    most: u32,
    head_words: usize,
}

impl HeadLayout {
    #[inline]
    fn of(packet: Packet<'_>) -> Option<Self> {
        let (size, lead) = (packet.bytes().len(), packet.first_words());
        if get!(HEADER, lead, "nh") == 1 || !(TAIL_BYTES..=TAIL_BYTES + 4 * HEAD_WORDS).contains(&size) {
            return None;
        }
        let body = const { HEADER.words() } + get!(HEADER, lead, "gc") as usize;
        let counter = |one: &[u32]| one.iter().position(|&word| word != 0).map(|word| (body + word, one[word]));
        let (payload, counters, most) = match packet.class() {
            Class::Collective => {
                let Collective { head, payload, .. } = Collective::parse(packet).ok()?;
                (payload, [counter(&pack!(BODY, "segment" = 1u32))?; 2], !head.segment)
            }
            Class::WriteMsg => {
                let write = WriteMsg::parse(packet).ok().filter(|write| !write.unreliable)?;
                let ([number], offset) = (words(&write.rcvtag?), counter(&pack!(MESSAGE_BODY, "woff" = 1u16))?);
                (
                    write.payload,
                    [offset, (body + MESSAGE_BODY.words(), 1)],
                    (!number).min(0x7ff - u32::from(write.woff)),
                )
            }
            _ => return None,
        };
        (payload.len() == MAX_PAYLOAD).then_some(Self { counters, most, head_words: (size - TAIL_BYTES) / 4 })
    }

    /// How many packets at the start of `rest` follow `first`.
    #[inline]
    fn followers(&self, first: Packet<'_>, rest: &[u8]) -> usize {
        let (size, head) = (first.bytes().len(), words::<HEAD_WORDS>(first.bytes()));
        let mut mask = [0; HEAD_WORDS];
        mask[..self.head_words].fill(!0);
        (mask[1], mask[self.counters[0].0], mask[self.counters[1].0]) = (!tag_word(!0), 0, 0);
        let pattern = MaskedBytes::<{ 4 * HEAD_WORDS }>::new(first.bytes(), mask);
        let flags = first.bytes()[size - 4];
        let follows = |&(next, before): &(&[u8], u32)| {
            let counts = |&(word, unit): &(usize, u32)| words(&next[4 * word..]) == [head[word] + (before + 1) * unit];
            pattern.fits(next) && self.counters.iter().all(counts) && next[size - 4] == flags
        };
        rest.chunks_exact(size).zip(0..self.most).take_while(follows).count()
    }
}

/// Some bits of a packet's first `N` bytes. They are compared eight bytes at a time.
struct MaskedBytes<const N: usize> {
    bytes: [u8; N],
    mask: [u8; N],
}

impl<const N: usize> MaskedBytes<N> {
    #[inline(always)]
    fn new<const WORDS: usize>(packet: &[u8], mask: [u32; WORDS]) -> Self {
        let mut this = Self { bytes: [0; N], mask: [0; N] };
        this.bytes.copy_from_slice(&packet[..N]);
        put_words(&mut this.mask, mask);
        this
    }

    #[inline(always)]
    fn fits(&self, packet: &[u8]) -> bool {
        let part = |bytes: &[u8], index: usize| u64::from_ne_bytes(bytes[..N].as_chunks().0[index]);
        (0..N / 8).fold(0, |differs, at| differs | (part(packet, at) ^ part(&self.bytes, at)) & part(&self.mask, at))
            == 0
    }
}

#[inline(always)]
fn difference<const N: usize>(a: &[u8], b: &[u8]) -> [u32; N] {
    let (a, b) = (words::<N>(a), words::<N>(b));
    std::array::from_fn(|word| a[word] ^ b[word])
}

#[inline(always)]
fn flip<const N: usize>(bytes: &mut [u8], by: [u32; N]) {
    let old = words::<N>(bytes);
    put_words(bytes, std::array::from_fn::<_, N, _>(|word| old[word] ^ by[word]));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collective::{DataType, Head, Route};
    use crate::frame::Packets;
    use crate::{GlobalId, Header};

    const PAYLOADS: [[u8; MAX_PAYLOAD]; 4] =
        [[1; MAX_PAYLOAD], [2; MAX_PAYLOAD], [0xf3; MAX_PAYLOAD], [4; MAX_PAYLOAD]];

    /// With and without each optional part, and with a tag that wraps.
    fn heads(to: u32) -> impl Iterator<Item = Head> {
        let routes = [None, Some(Route { target: 3, origin: 9 })];
        [0, 5 << 12].into_iter().flat_map(move |subnet| {
            let header = Header { tag: 0xffe, ..Header::new(GlobalId(7), GlobalId(subnet + to)) };
            let head = Head { header, segment: 41, reqctxid: to, data_type: Some(DataType::F32), ..Head::default() };
            routes.map(|route| Head { route, overflow: true, ..head })
        })
    }

    fn one_by_one(mut head: Head) -> Vec<u8> {
        let mut encode = |payload: &[u8; MAX_PAYLOAD]| {
            let mut space = [0; MAX_PACKET];
            let len = head.encode(None, None, payload, &mut space);
            (head.segment, head.header.tag) = (head.segment + 1, head.header.tag + 1);
            space[..len].to_vec()
        };
        PAYLOADS.iter().flat_map(&mut encode).collect()
    }

    fn runs(bytes: &[u8]) -> impl Iterator<Item = Run<'_>> {
        let mut packets = Packets::new(bytes);
        std::iter::from_fn(move || packets.next_run()?.ok())
    }

    fn lengths(bytes: &[u8]) -> Vec<usize> {
        runs(bytes).flat_map(|run| run.trains()).map(|train| train.run().count()).collect()
    }

    #[test]
    fn a_train_has_the_bytes_of_its_packets_encoded_one_by_one() {
        for (head, other) in heads(1).zip(heads(0xabc)) {
            let mut space = [0xaa; 2000];
            let size = head.encode(None, None, &PAYLOADS[0], &mut space);
            let len = extend(&mut space, size, PAYLOADS[1..].iter());
            assert_eq!(space[..len], one_by_one(head));
            assert_eq!(extend(&mut space[..3 * size - 1], size, PAYLOADS[1..].iter()), 2 * size);
            readdress(&mut space[..len], &one_by_one(other)[..size]);
            assert_eq!(space[..len], one_by_one(other));
        }
    }

    #[test]
    fn a_message_makes_trains_as_far_as_its_numbers_do_not_wrap() {
        let encode = |woff: u16, number: u32, subnet: u32| {
            let packets = PAYLOADS.iter().zip(0..).flat_map(|(payload, ahead): (_, u16)| {
                let header = Header { tag: ahead, ..Header::new(GlobalId(7), GlobalId(subnet + 1)) };
                let (mut rcvtag, mut space) = ([9; 12], [0; MAX_PACKET]);
                put_words(&mut rcvtag, [number.wrapping_add(ahead.into())]);
                let write =
                    WriteMsg { header, woff: woff + ahead, rcvtag: Some(rcvtag), payload, ..WriteMsg::default() };
                let len = write.encode(&mut space);
                space[..len].to_vec()
            });
            Vec::from_iter(packets)
        };
        for (woff, subnet) in (0..0x7fc).zip([0, 5 << 12].into_iter().cycle()) {
            let (good, mut space) = (encode(woff, 77, subnet), [0; 2000]);
            let size = good.len() / PAYLOADS.len();
            space[..size].copy_from_slice(&good[..size]);
            let len = extend(&mut space, size, PAYLOADS[1..].iter());
            assert_eq!((&space[..len], lengths(&good)), (&good[..], vec![4]), "woff {woff}");
        }
        assert_eq!([lengths(&encode(0x7fe, 0, 0)), lengths(&encode(0, u32::MAX, 0))], [[2, 2], [1, 3]]);
    }

    #[test]
    fn no_flipped_bit_passes_for_part_of_a_train_unless_the_packet_parses_the_same() {
        for head in heads(1) {
            let good = one_by_one(head);
            let size = good.len() / PAYLOADS.len();
            assert_eq!(lengths(&good), [4]);
            for bit in 8 * size..16 * size {
                let mut bytes = good.clone();
                bytes[bit / 8] ^= 1 << (bit % 8);
                let train = runs(&bytes).next().unwrap().trains().next().unwrap();
                let mut packets = train.run().packets().map(|packet| Packet::new(packet.bytes()).unwrap());
                train.for_each(&Collective::parse(train.run().first()).unwrap(), |predicted| {
                    let mut parsed = Collective::parse(packets.next().unwrap()).unwrap();
                    parsed.head.header.tag = predicted.head.header.tag;
                    assert_eq!(&parsed, predicted, "bit {bit}");
                });
                let mut results = Vec::new();
                train.check(|checked| results.push(checked.is_ok()));
                assert!(
                    results == [true] && train.run().count() == 1 || results == [true, false, true, true],
                    "bit {bit}"
                );
            }
        }
    }

    #[test]
    fn a_run_ends_where_the_route_changes() {
        let [ours, theirs] = [1, 2].map(|to| one_by_one(heads(to).next().unwrap()));
        let bytes = [&ours[..], &ours, &theirs].concat();
        assert_eq!((runs(&bytes).next().unwrap().count(), lengths(&bytes)), (8, vec![4, 4, 4]));
    }
}
