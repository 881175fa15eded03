//! OHB traces.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // A first line that starts a packet makes whatever follows a trace.
    genz_fuzz::read_all(&[b"time: 0x1 data: 0x1 0 0 0 0 0 0 0 0x1c000080 first\n", input].concat());
});
