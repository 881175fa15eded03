//! The rate of each sum kernel beside `memcpy` of the same bytes, in cache.
//!
//!     cargo bench -p genz-reduce

use std::hint::black_box;
use std::time::Instant;

use genz_reduce::{DataType, Op, Reduction, fill_seeded, instruction_set};

fn main() {
    println!("kernels: {}", instruction_set());
    println!("{:<5} {:>7} {:>10} {:>12} {:>6}", "type", "bytes", "sum GB/s", "memcpy GB/s", "ratio");
    for data_type in [DataType::F32, DataType::I32] {
        let sum = Reduction::new(data_type, Op::Sum, None).expect("every type has a sum");
        for len in [256, 4 << 10, 16 << 10, 256 << 10] {
            let (mut acc, mut other) = (vec![0; len], vec![0; len]);
            fill_seeded(data_type, 1, 0, &mut other);
            let (mut summed, mut copied) = (0f64, 0f64);
            // The best of many short turns, taken alternately, is what other load disturbs least.
            for _ in 0..200 {
                copied = copied.max(rate(len, || black_box(&mut acc[..]).copy_from_slice(black_box(&other))));
                summed = summed.max(rate(len, || _ = black_box(sum.combine(black_box(&mut acc), black_box(&other)))));
            }
            println!("{:<5} {len:>7} {summed:>10.1} {copied:>12.1} {:>6.2}", data_type.name(), summed / copied);
        }
    }
}

/// Gigabytes a second of `work`, which handles `len` bytes.
fn rate(len: usize, mut work: impl FnMut()) -> f64 {
    let rounds = (16 << 20) / len;
    let start = Instant::now();
    (0..rounds).for_each(|_| work());
    (rounds * len) as f64 / start.elapsed().as_secs_f64() / 1e9
}
