//! Lines and dumps of hex, in every encoding.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| genz_fuzz::read_all(input));
