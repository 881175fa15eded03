//! Chakra files, read and then linked as the file of every rank.
#![no_main]

use genz_trace::Linker;
use genz_trace::chakra::{self, Device};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut linker = Linker::new(4, Vec::new());
    let device = Device { flops: 1 << 40, memory_rate: 1 << 40 };
    if let Ok(graph) = chakra::read(input, device, &mut linker.notes) {
        _ = linker.add_copies(0, &graph).and_then(|()| linker.finish());
    }
});
