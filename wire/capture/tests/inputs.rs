//! Every form of input gives the same packets, and every kind of damage its own name.

use std::io::Write;

use genz_capture::{Pairing, ReadError, Reader, Relation, Writer, to_hex};
use genz_wire::ack::Ack;
use genz_wire::collective::Head;
use genz_wire::memory::Write as MemoryWrite;
use genz_wire::{GlobalId, Header, MAX_PACKET, frame};

/// What was read of one packet.
#[derive(Debug, Default, PartialEq)]
struct Seen {
    bytes: Vec<u8>,
    error: Option<&'static str>,
    time_ns: Option<u64>,
    link: Option<String>,
    relation: Option<Relation>,
    echo: bool,
    format: &'static str,
}

fn read(input: &[u8]) -> (Vec<Seen>, Option<ReadError>) {
    let (mut seen, mut pairing) = (Vec::new(), Pairing::default());
    let outcome = Reader::new(input).and_then(|mut reader| {
        while let Some(frame) = reader.next_frame()? {
            seen.extend(frame.packets().map(|found| Seen {
                bytes: found.bytes.to_vec(),
                error: found.error(&found.dissect()).map(|error| error.kind()),
                time_ns: frame.time_ns,
                link: frame.link.map(str::to_owned),
                relation: found.packet.ok().and_then(|packet| pairing.relate(&frame, packet)),
                echo: frame.echo,
                format: found.dissect().format().name(),
            }));
        }
        Ok(())
    });
    (seen, outcome.err())
}

#[track_caller]
fn read_well(input: impl AsRef<[u8]>) -> Vec<Seen> {
    let (seen, error) = read(input.as_ref());
    assert!(error.is_none(), "{error:?}");
    seen
}

#[track_caller]
fn gives_the_pair(form: &str, input: impl AsRef<[u8]>) {
    let seen: Vec<_> = read_well(input).into_iter().map(|seen| (seen.bytes, seen.error)).collect();
    assert_eq!(seen, pair().map(|bytes| (bytes, None)), "{form}");
}

fn encoded(encode: impl Fn(&mut [u8]) -> usize) -> Vec<u8> {
    let mut space = [0; MAX_PACKET];
    let length = encode(&mut space);
    space[..length].to_vec()
}

/// A write of 76 bytes, with text that looks like hex and a run of zeros, and its acknowledgment.
fn pair() -> [Vec<u8>; 2] {
    let header = Header { tag: 7, ..Header::new(GlobalId(1), GlobalId(2)) };
    let payload = [&b"be ef cafe f"[..], &[0; 40]].concat();
    let write = MemoryWrite { header, payload: &payload, ..Default::default() };
    [
        encoded(|space| write.encode(space)),
        encoded(|space| Ack { header: header.reply(), ..Ack::default() }.encode(space)),
    ]
}

fn framed(packets: &[u8]) -> Vec<u8> {
    [&frame::header([2; 6], [4; 6]), packets].concat()
}

fn frames(change: impl Fn(Vec<u8>) -> Vec<u8>) -> Vec<Vec<u8>> {
    pair().iter().map(|packet| change(framed(packet))).collect()
}

fn words(big_endian: bool, words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| if big_endian { word.to_be_bytes() } else { word.to_le_bytes() }).collect()
}

fn halves(big_endian: bool, first: u32, second: u32) -> u32 {
    if big_endian { first << 16 | second } else { second << 16 | first }
}

fn pcap(big_endian: bool, link_type: u32, snap: usize, frames: &[Vec<u8>]) -> Vec<u8> {
    let mut file = words(big_endian, &[0xa1b2_c3d4, halves(big_endian, 2, 4), 0, 0, snap as u32, link_type]);
    for frame in frames {
        let kept = &frame[..frame.len().min(snap)];
        file.extend(words(big_endian, &[3, 5, kept.len() as u32, frame.len() as u32]).iter().chain(kept));
    }
    file
}

fn block(big_endian: bool, kind: u32, head: &[u32], data: &[u8]) -> Vec<u8> {
    let size = (12 + 4 * head.len() + data.len().next_multiple_of(4)) as u32;
    let padding = vec![0; data.len().wrapping_neg() % 4];
    [words(big_endian, &[kind, size]), words(big_endian, head), data.to_vec(), padding, words(big_endian, &[size])]
        .concat()
}

/// A section header, and one interface whose clock has this resolution and starts 10 s late.
fn section(big_endian: bool, resolution: u8) -> Vec<u8> {
    let resolution = if big_endian { u32::from(resolution) << 24 } else { resolution.into() };
    let offset = if big_endian { [0, 10] } else { [10, 0] };
    let two = |first, second| halves(big_endian, first, second);
    let interface = [two(1, 0), 0, two(9, 1), resolution, two(14, 8), offset[0], offset[1], 0];
    [block(big_endian, 0x0a0d_0d0a, &[0x1a2b_3c4d, two(1, 0), !0, !0], &[]), block(big_endian, 1, &interface, &[])]
        .concat()
}

fn enhanced(big_endian: bool, ticks: u64, frame: &[u8]) -> Vec<u8> {
    let length = frame.len() as u32;
    block(big_endian, 6, &[0, (ticks >> 32) as u32, ticks as u32, length, length], frame)
}

fn sll2(interface: u8, kind: u8, frame: &[u8]) -> Vec<u8> {
    [&frame[12..14], &[0, 0, 0, 0, 0, interface, 3, 4, kind, 6], &[0; 8], &frame[14..]].concat()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    ruzstd::encoding::compress_to_vec(bytes, ruzstd::encoding::CompressionLevel::Fastest)
}

fn lz4(bytes: &[u8]) -> Vec<u8> {
    let layout = lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max64KB);
    let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(layout.content_checksum(true), Vec::new());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// A dump of each record, with `row` writing 16 bytes at an offset.
fn dump(records: &[Vec<u8>], title: &str, row: impl Fn(usize, &[u8], String) -> String) -> String {
    let text = |bytes: &[u8]| bytes.iter().map(|&b| if (32..127).contains(&b) { char::from(b) } else { '.' }).collect();
    let rows = |record: &Vec<u8>| {
        record.chunks(16).enumerate().map(|(n, b)| row(16 * n, b, text(b)) + "\n").collect::<String>()
    };
    records.iter().map(|record| format!("{title}{}", rows(record))).collect()
}

fn groups(bytes: &[u8], size: usize, between: &str) -> String {
    bytes.chunks(size).map(to_hex).collect::<Vec<_>>().join(between)
}

fn trace(packet: &[u8], interface: &str) -> Vec<String> {
    let lines = packet.chunks(32).enumerate().map(|(n, part)| {
        let mut bytes = [0xee; 32];
        bytes[..part.len()].copy_from_slice(part);
        let words: Vec<_> =
            bytes.as_chunks().0.iter().rev().map(|&word| format!("{:#010x}", u32::from_le_bytes(word))).collect();
        let (first, last) =
            (if n == 0 { " first" } else { "" }, if 32 * (n + 1) >= packet.len() { "last " } else { "" });
        format!("time: {:#x} {last}data: {interface}{}{first}\n", 100 + n, words.join(" "))
    });
    lines.collect()
}

#[test]
fn every_form_of_capture_gives_the_same_packets() {
    let plain = frames(|frame| frame);
    let ethernet = |frames: &[Vec<u8>]| pcap(false, 1, 9999, frames);
    gives_the_pair("big-endian pcap", pcap(true, 1, 9999, &plain));
    gives_the_pair("one frame", ethernet(&[framed(&pair().concat())]));
    gives_the_pair(
        "padding and FCS",
        ethernet(&frames(|f| [&f[..], &vec![0; 60_usize.saturating_sub(f.len())], b"FCS!"].concat())),
    );
    gives_the_pair(
        "two VLAN tags",
        ethernet(&frames(|f| [&f[..12], &[0x88, 0xa8, 0, 1, 0x81, 0, 0, 2], &f[12..]].concat())),
    );
    gives_the_pair("SLL", pcap(false, 113, 9999, &frames(|f| [&[0, 0, 3, 4, 0, 6], &[0; 8][..], &f[12..]].concat())));
    gives_the_pair("SLL2", pcap(false, 276, 9999, &frames(|f| sll2(2, 0, &f))));
    gives_the_pair("other protocols", ethernet(&[vec![0x86; 90], plain[0].clone(), vec![], plain[1].clone()]));
    let sections = [
        section(true, 6),
        block(true, 0xbad, &[], &vec![0; 3 << 20]),
        enhanced(true, 0, &plain[0]),
        section(false, 9),
        block(false, 3, &[plain[1].len() as u32], &plain[1]),
    ];
    gives_the_pair("two sections, a huge block and a simple one", sections.concat());
    for (name, pack) in [("gzip", gzip as fn(&[u8]) -> _), ("zstd", zstd), ("lz4", lz4)] {
        gives_the_pair(name, sections.each_ref().map(|part| pack(part)).concat());
    }
}

#[test]
fn a_compressed_file_that_is_cut_or_damaged_gives_what_came_before() {
    let file = pcap(false, 1, 999, &vec![framed(&pair()[0]); 3000]);
    for mut packed in [zstd(&file), lz4(&file)] {
        let (seen, error) = read(&packed[..packed.len() - 20]);
        assert!(seen.len() > 2400 && matches!(error, Some(ReadError::EndsEarly)), "{}: {error:?}", seen.len());
        assert!(
            (8..packed.len()).step_by(97).all(|length| matches!(read(&packed[..length]).1, Some(ReadError::EndsEarly)))
        );
        *packed.last_mut().unwrap() ^= 1;
        assert!(matches!(read(&packed), (seen, Some(ReadError::Compression(_))) if seen.len() == 3000));
    }
}

#[test]
fn blocks_that_wireshark_lists_take_a_frame_number() {
    // As tshark 4.0 numbers them: custom blocks, a journal entry and a sysdig event, but not names or statistics.
    for (kind, number) in [(0xbad, 2), (0x4000_0bad, 2), (9, 2), (0x204, 2), (4, 1), (5, 1), (0x8000_0001, 1)] {
        let file =
            [section(false, 9), block(false, kind, &[0; 8], &[]), enhanced(false, 0, &framed(&pair()[1]))].concat();
        let mut reader = Reader::new(&file[..]).unwrap();
        let ours =
            std::iter::from_fn(|| reader.next_frame().unwrap().map(|frame| (frame.number, frame.packets().count())));
        assert_eq!(ours.last(), Some((number, 1)), "block {kind:#x}");
    }
}

#[test]
fn wiresharks_exports_give_the_same_packets() {
    let [write, ack] = pair().map(|packet| framed(&packet));
    let ipv6 = [&[0x33; 12][..], b"\x86\xdd\x60 */ }; text"].concat();
    let rows = |bytes: &[u8]| {
        dump(&[bytes.to_vec()], "", |at, b, text| format!("{at:04x}  {:47}   {text}", groups(b, 1, " ")))
    };
    gives_the_pair("other protocols, with no summary", [&write, &ipv6, &ack].map(|frame| rows(frame)).join("\n"));
    let printed = [&write, &ipv6, &ack].map(|frame| {
        let summary =
            "No.  Time      Source Destination Protocol Length Info\n  1 0.000000  a      b           0x88b5   92\n";
        let tree = "Frame 1: 92 bytes on wire (736 bits)\nGen-Z\n    ca: 10\n    0000  01 02\n";
        format!(
            "{summary}\n{tree}\nFrame (92 bytes):\n{}Reassembled TCP (92 bytes):\n{}\n\x0c",
            rows(frame),
            rows(&write)
        )
    });
    gives_the_pair("plain text", printed.concat());

    let array = |name: &str, bytes: &[u8]| {
        let rows = dump(&[bytes.to_vec()], "", |_, b, text| format!("0x{}, /* {text} */", groups(b, 1, ", 0x")));
        format!("/* Frame */\nstatic const unsigned char {name}[{}] = {{\n{rows}}};\n\n", bytes.len())
    };
    let arrays = [array("pkt1", &write), array("pkt2", &ipv6), array("pkt2_1", &write), array("pkt3", &ack)];
    gives_the_pair("C arrays", arrays.concat());
    let decimal = pair()
        .map(|bytes| format!("uint8_t bytes[] = // one\n{{ {} }};\n", &format!("{bytes:?}").replace(['[', ']'], "")));
    gives_the_pair("C arrays in decimal", format!("/*\n * Two packets.\n */\n{}", decimal.concat()));
}

#[test]
fn every_form_of_hex_gives_the_same_packets() {
    let (packets, frames) = (pair(), frames(|frame| frame));
    let lines = |line: &dyn Fn(&[u8]) -> String| packets.iter().map(|packet| line(packet)).collect::<String>();
    gives_the_pair(
        "BOM, CRLF, comments",
        "\u{feff}# two\r\n\r\n".to_owned() + &lines(&|p| to_hex(p).to_uppercase() + " // one\r\n"),
    );
    gives_the_pair("colons, old Mac lines", lines(&|p| groups(p, 1, ":") + "\r"));
    gives_the_pair("0x and commas", lines(&|p| format!("0x{}\n", groups(p, 1, ", 0x"))));
    gives_the_pair("escapes", lines(&|p| format!("\"\\x{}\"\n", groups(p, 1, "\\x"))));
    for (name, unit) in [("UTF-16LE", u16::to_le_bytes as fn(u16) -> [u8; 2]), ("UTF-16BE", u16::to_be_bytes)] {
        let text = format!("\u{feff}{}", lines(&|p| to_hex(p) + "\n"));
        gives_the_pair(name, text.encode_utf16().flat_map(unit).collect::<Vec<_>>());
    }
    gives_the_pair("a comment in Latin-1", [b"# caf\xe9\n", lines(&|p| to_hex(p) + "\n").as_bytes()].concat());
    gives_the_pair("whole frames", lines(&|p| to_hex(&framed(p)) + "\n"));
    gives_the_pair("xxd -p", groups(&packets.concat(), 30, "\n"));
    gives_the_pair("xxd -p of frames", lines(&|p| groups(&framed(p), 30, "\n") + "\n"));
    gives_the_pair("xxd -p of one frame", groups(&framed(&packets.concat()), 12, "\n"));
    gives_the_pair("xxd", dump(&packets, "", |at, b, text| format!("{at:08x}: {:40} {text}", groups(b, 2, " "))));
    gives_the_pair(
        "Wireshark",
        dump(&frames, "\n", |at, b, text| format!("{at:04x}  {:47}   {text}", groups(b, 1, " "))),
    );
    let title = "12:00:00.000000 04:04:04:04:04:04 > 02:02:02:02:02:02, ethertype Unknown (0x88b5), length 92:\n";
    let tcpdump = |records: &[Vec<u8>]| dump(records, title, |at, b, _| format!("\t{at:#06x}:  {}", groups(b, 2, " ")));
    gives_the_pair(
        "tcpdump -xx",
        format!("reading from file a\n{}2 packets captured\n", tcpdump(&[&frames[..], &[vec![0x33; 70]]].concat())),
    );
    gives_the_pair("tcpdump -x", tcpdump(&frames.iter().map(|frame| frame[14..].to_vec()).collect::<Vec<_>>()));
    let hexdump = dump(&[packets.concat()], "", |at, b, text| match at {
        0x30 => "*".to_owned(),
        _ => format!("{at:08x}  {}  {:23}  |{text}|", groups(&b[..8], 1, " "), groups(&b[8..], 1, " ")),
    });
    gives_the_pair("hexdump -C", hexdump + "0000005c\n");
}

#[test]
fn cut_packets_on_lines_of_hex_stay_apart() {
    let packet = &pair()[0];
    let lines: String = (1..=packet.len()).map(|length| to_hex(&packet[..length]) + "\n").collect();
    let errors: Vec<_> = read_well(lines).iter().map(|seen| seen.error).collect();
    assert_eq!(errors, [vec![Some("truncated"); packet.len() - 1], vec![None]].concat());
}

#[test]
fn a_trace_is_read_by_interface_and_its_bodies_are_not_taken_for_ours() {
    let [write, ack] = pair();
    let (write, ack) = (trace(&write, "0x1001 "), trace(&ack, ""));
    let whole =
        format!("OHB capture\n{}{}{}Starting Req ZMMU Table Dump\n{}", write[2], write.concat(), ack[0], ack[0]);
    gives_the_pair("trace", &whole);
    let mixed = read_well([&*write[0], &ack[0], &write[1], &write[2]].concat());
    assert_eq!((mixed[1].error, mixed[1].time_ns, mixed[1].link.as_deref()), (None, Some(250), Some("if1")));

    let collective = encoded(|space| Head::default().encode(None, None, &[], space));
    assert_eq!(read_well(trace(&collective, "").concat())[0].format, "raw");
    let (seen, error) = read(write[..2].concat().as_bytes());
    assert!(seen[0].error == Some("truncated") && matches!(error, Some(ReadError::EndsEarly)));
}

#[test]
fn times_are_right_in_every_resolution_and_byte_order() {
    let frame = framed(&pair()[1]);
    for (resolution, ticks) in [(1, 15), (6, 1_500_000), (12, 1_500_000_000_000), (0x80 | 1, 3), (0x80 | 40, 3 << 39)] {
        for big_endian in [false, true] {
            let file = [section(big_endian, resolution), enhanced(big_endian, ticks, &frame)].concat();
            assert_eq!(read_well(file)[0].time_ns, Some(11_500_000_000), "resolution {resolution}");
        }
    }
    assert_eq!(read_well(pcap(true, 1, 99, &[frame]))[0].time_ns, Some(3_000_005_000));
}

#[test]
fn a_snap_length_gives_truncated_packets_but_cut_padding_does_not() {
    let errors = |snap, frame: &[u8]| {
        read_well(pcap(false, 1, snap, &[frame.to_vec()])).iter().map(|s| s.error).collect::<Vec<_>>()
    };
    let both = framed(&pair().concat());
    for snap in 14..both.len() {
        assert_eq!(errors(snap, &both), [None, Some("truncated")][usize::from(snap < 92)..], "snap {snap}");
    }
    let padded = [framed(&pair()[1]), vec![0; 28]].concat();
    assert!((32..60).all(|snap| errors(snap, &padded) == [None]));
}

#[test]
fn a_file_cut_anywhere_gives_its_whole_frames() {
    let plain = frames(|frame| frame);
    let pcapng = [section(false, 9), enhanced(false, 0, &plain[0]), enhanced(false, 0, &plain[1])].concat();
    for file in [pcap(false, 1, 999, &plain), pcapng] {
        for length in 12..file.len() {
            let (seen, error) = read(&file[..length]);
            assert!(seen.len() < 2 && seen.iter().all(|seen| seen.error.is_none()));
            assert!(
                matches!(error, Some(ReadError::EndsEarly)) || length % 4 == 0 && error.is_none(),
                "{length}: {error:?}"
            );
        }
        let packed = gzip(&file);
        assert!(matches!(read(&packed[..packed.len() - 3]), (seen, Some(ReadError::EndsEarly)) if seen.len() == 2));
    }
}

#[test]
fn unusable_input_is_refused_with_its_cause() {
    let message = |input: &[u8]| read(input).1.unwrap().to_string();
    let huge = [pcap(false, 1, 999, &[]), words(false, &[0, 0, u32::MAX, u32::MAX])].concat();
    assert!(message(&huge).contains("damaged at byte 24"));
    assert!(message(&[section(false, 6), words(false, &[6, 0, 0])].concat()).contains("block length"));
    assert!(message(&pcap(false, 105, 999, &[])).contains("link type is 105"));
    assert!(message(b"\xfd7zXZ\0....").contains("xz"));
    assert!(message(&zstd(&gzip(b"00"))).contains("twice-compressed"));
    assert!(message(b"\xa1\xb2\xcd\x34\0\x02\0\x04").contains("big-endian modified pcap"));
    assert!(message(b"char a[3] = {1, 2};").contains("a has 2 bytes, and not 3"));
    assert!(message(b"char a[] = {\n0x100};").starts_with("line 2: \"0x100\" is not a byte"));
    assert!(message(b"0000  01 02\n0002  zz 04\n0004  05 06  ..\n\n0000  01\n").starts_with("line 2"));
    assert!(message(b"\x7fELF\x02\x01\0\0\0\0\0\0").contains("not pcap"));
    assert!(message(b"# one\n8000 01c\n").starts_with("line 2: \"01c\" has an odd"));
    assert!(message(&vec![b'0'; 3 << 20]).contains("longer than 1 MiB"));
    let later = frames(|frame| [&frame[..15], &[2], &frame[16..]].concat());
    assert_eq!(read_well(pcap(false, 1, 999, &later))[0].error, Some("unsupported"));
}

#[test]
fn a_frame_seen_on_two_interfaces_is_not_a_retry() {
    let [write, ack] = pair().map(|packet| framed(&packet));
    let sightings = [sll2(2, 4, &write), sll2(3, 0, &write), sll2(2, 4, &write), sll2(3, 0, &write), sll2(3, 4, &ack)];
    let seen: Vec<_> =
        read_well(pcap(false, 276, 999, &sightings)).iter().map(|seen| (seen.echo, seen.relation)).collect();
    let (repeats, answers) = (Relation::Repeats { frame: 1 }, Relation::Answers { frame: 3, delay_ns: Some(0) });
    assert_eq!(seen, [(false, None), (true, None), (false, Some(repeats)), (true, None), (false, Some(answers))]);
}

#[test]
fn what_lies_past_a_cooked_headers_address_does_not_make_a_retry_an_echo() {
    let write = framed(&pair()[0]);
    let sll = |stale: u8, kind| [&[0, kind, 0, 1, 0, 6], &write[6..12], &[stale; 2], &write[12..]].concat();
    let sll2 = |stale: u8, kind| [&sll2(2 + kind, kind, &write)[..18], &[stale; 2], &write[14..]].concat();
    for (link_type, cook) in [(113, &sll as &dyn Fn(u8, u8) -> Vec<u8>), (276, &sll2)] {
        let sightings: Vec<_> = (0..100).flat_map(|sent| [cook(2 * sent, 4), cook(2 * sent + 1, 0)]).collect();
        let echoes: Vec<_> = read_well(pcap(false, link_type, 999, &sightings)).iter().map(|seen| seen.echo).collect();
        assert_eq!(echoes, [false, true].repeat(100), "link type {link_type}");
    }
}

#[test]
fn what_the_writer_records_is_read_back() {
    let mut writer = Writer::new(Vec::new());
    let links = ["s0-s1", "e3-s1"].map(|name| writer.add_link(name));
    for (n, frame) in frames(|frame| [frame, vec![0]].concat()).iter().enumerate() {
        writer.write(links[1], 2_500_999 * n as u64, n == 0, frame).unwrap();
    }
    let file = writer.finish().unwrap();
    assert_eq!(read_well(&file)[1].relation, Some(Relation::Answers { frame: 1, delay_ns: Some(2_500) }));
    let mut reader = Reader::new(&file[..]).unwrap();
    assert_eq!(reader.next_frame().unwrap().unwrap().ends(), Some(("e3", "s1")));
    assert_eq!(reader.next_frame().unwrap().unwrap().ends(), Some(("s1", "e3")));
}
