//! The codecs against each other, against a second decoder, and against the manual.

mod manual;
mod properties;
mod second_decoder;
mod typed;

use genz_wire::Operation;
use genz_wire::format::{Draft, Field, Format, Style, UNKNOWN_FLAGS, Value};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

/// Runs `check` on `cases` valid packets of each format, the same ones every time.
fn for_packets(cases: u32, check: impl Fn(&'static Format, &[u8])) {
    for (seed, format) in Format::all().iter().enumerate() {
        let config =
            Config { cases, rng_seed: RngSeed::Fixed(seed as u64), failure_persistence: None, ..Config::default() };
        let sizes = prop_oneof![0..=256_usize, Just(0), Just(256)];
        let inputs = (prop::collection::vec(any::<u128>(), format.fields().len()), sizes);
        let outcome = TestRunner::new(config).run(&inputs, |(noise, size)| {
            check(format, &packet(format, &noise, size));
            Ok(())
        });
        outcome.unwrap_or_else(|failure| panic!("{}: {failure}", format.name()));
    }
}

/// A valid packet whose fields, reserved bits included, come from `noise`.
fn packet(format: &'static Format, noise: &[u128], size: usize) -> Vec<u8> {
    const WORKED_OUT: [&str; 7] = ["len", "padcnt", "pcrc", "ecrc", "ocl", "opcode", "padding"];
    let filler: Vec<u8> = noise.iter().flat_map(|number| number.to_le_bytes()).cycle().take(512).collect();
    let mut draft = Draft::new(Operation::named(format.name()).unwrap(), format);
    let mut raised: Vec<&str> = Vec::new();
    for (n, (field, &noise)) in format.fields().iter().zip(noise).enumerate() {
        let name = field.name.as_str();
        let is_absent = format.sections()[field.slices[0].0].option.is_some_and(|(_, flag)| !raised.contains(&flag));
        if is_absent || WORKED_OUT.contains(&name) || UNKNOWN_FLAGS.contains(&name) {
            continue;
        }
        let value = value(field, noise, &filler[n..], size);
        if value == Value::Number(1) {
            raised.push(name);
        }
        draft.set(name, value).unwrap();
    }
    draft.encode().unwrap().0
}

fn value<'a>(field: &Field, noise: u128, filler: &'a [u8], size: usize) -> Value<'a> {
    match (field.style, field.width) {
        (Style::Bytes, 0) if field.name == "packet" => Value::Bytes(&filler[..size & !3]),
        (Style::Bytes, 0) => Value::Bytes(&filler[..size]),
        (Style::Bytes, width) => Value::Bytes(&filler[..width as usize / 8]),
        (Style::Words(words), _) => {
            Value::Number(words.get(noise as usize % (words.len() + 1)).map_or(0, |w| w.0.into()))
        }
        (_, width) => Value::Number(noise & ((1 << width) - 1)),
    }
}
