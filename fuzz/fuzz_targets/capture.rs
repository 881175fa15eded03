//! pcap and pcapng, compressed or not, with every link header.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // Text has targets of its own.
    if matches!(input.first(), Some(0x02 | 0x04 | 0x0a | 0x1f | 0x28 | 0x34 | 0x4d | 0xa1 | 0xd4)) {
        genz_fuzz::read_all(input);
    }
});
