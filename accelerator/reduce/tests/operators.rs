//! What each operator and filter gives, at the edges of each type.

use genz_reduce::DataType::{self, *};
use genz_reduce::Op::{self, *};
use genz_reduce::{Filter, Flags, NO_RANK, Reduction, fill_seeded, format_value, parse_value};

const FLOATS: [DataType; 5] = [F16, Bf16, F32, F64, F128];
const EIGHT_BIT_FLOATS: [DataType; 2] = [F8E4M3, F8E5M2];
const CLEAN: Flags = Flags { overflow: false, invalid: false };
const OVERFLOW: Flags = Flags { overflow: true, invalid: false };
const INVALID: Flags = Flags { overflow: false, invalid: true };

fn bytes(data_type: DataType, text: &str) -> Vec<u8> {
    parse_value(data_type, text).unwrap()[..data_type.size()].to_vec()
}

fn lifted(reduction: &Reduction, rank: usize, input: &[u8]) -> Vec<u8> {
    let mut carried = vec![0xa5; input.len() / reduction.input_size() * reduction.carried_size()];
    reduction.lift(rank as u32, input, &mut carried);
    carried
}

fn reduce(reduction: &Reduction, inputs: &[Vec<u8>]) -> (Vec<u8>, Flags) {
    let mut acc = lifted(reduction, 0, &inputs[0]);
    let mut flags = CLEAN;
    for (rank, input) in inputs.iter().enumerate().skip(1) {
        flags |= reduction.combine(&mut acc, &lifted(reduction, rank, input));
    }
    let mut output = vec![0xa5; acc.len() / reduction.carried_size() * reduction.output_size()];
    flags |= reduction.finish(1, &acc, &mut output);
    (output, flags)
}

/// Reduces one value a rank, alone and in vectors long enough for the vector loop. `minloc` is written `value@rank`.
#[track_caller]
fn check(data_type: DataType, op: Op, filter: Option<(Filter, &str)>, values: &str, expected: &str, flags: Flags) {
    let filter = filter.map(|(filter, text)| (filter, parse_value(data_type, text).unwrap()));
    let reduction = Reduction::new(data_type, op, filter).unwrap();
    let element = match expected.split_once('@') {
        Some((value, rank)) => [bytes(data_type, value), bytes(U32, rank)].concat(),
        None => bytes(if op == Count { U64 } else { data_type }, expected),
    };
    for count in [1, 256, 259] {
        let inputs: Vec<_> = values.split(' ').map(|text| bytes(data_type, text).repeat(count)).collect();
        assert_eq!(reduce(&reduction, &inputs), (element.repeat(count), flags), "{op} of {data_type} {values}");
    }
}

fn reductions() -> impl Iterator<Item = (DataType, Reduction)> {
    DataType::ALL
        .iter()
        .flat_map(|&t| Op::ALL.iter().filter_map(move |&op| Some((t, Reduction::new(t, op, None).ok()?))))
}

fn seeded(data_type: DataType, reduction: &Reduction, rank: usize) -> Vec<u8> {
    let mut input = vec![0; 300 * reduction.input_size()];
    fill_seeded(data_type, 7, rank as u32, &mut input);
    lifted(reduction, rank, &input)
}

fn combined(reduction: &Reduction, a: &[u8], b: &[u8]) -> Vec<u8> {
    let mut acc = a.to_vec();
    reduction.combine(&mut acc, b);
    acc
}

#[test]
fn every_type_does_ordinary_arithmetic() {
    for &data_type in DataType::ALL.iter() {
        for (op, expected) in [(Sum, "14"), (Product, "84"), (Min, "2"), (Max, "7"), (Count, "4"), (MinLoc, "2@1")] {
            check(data_type, op, None, "3 2 7 2", expected, CLEAN);
        }
        check(data_type, MaxLoc, None, "3 7 2 7", "7@1", CLEAN);
    }
}

#[test]
fn integers_wrap_without_a_flag() {
    check(U8, Sum, None, "200 100", "44", CLEAN);
    check(I8, Sum, None, "127 1", "-128", CLEAN);
    check(I16, Product, None, "-32768 -1", "-32768", CLEAN);
    check(U256, Sum, None, &format!("0x{} 2", "f".repeat(64)), "1", CLEAN);
    check(U256, Sum, None, &format!("0x{} 1", "f".repeat(32)), &format!("0x1{}", "0".repeat(32)), CLEAN);
    check(I256, Min, None, "1 -1", "-1", CLEAN);
}

#[test]
fn logical_operators_give_zero_or_one() {
    for (op, expected) in [(And, "0"), (Or, "774"), (Xor, "258"), (Land, "1"), (Lor, "1"), (Lxor, "1")] {
        check(I32, op, None, "516 768 6", expected, CLEAN);
    }
    check(U64, Land, None, "5 0", "0", CLEAN);
    check(U64, Lxor, None, "5 8", "0", CLEAN);
    check(U64, Lor, None, "9", "1", CLEAN);
}

#[test]
fn floats_define_nan_zeros_and_infinities() {
    for data_type in FLOATS {
        check(data_type, Sum, None, "-0 -0", "-0", CLEAN);
        check(data_type, Sum, None, "-0 0", "0", CLEAN);
        check(data_type, Sum, None, "inf 1", "inf", CLEAN);
        check(data_type, Sum, None, "inf -inf 1", "nan", INVALID);
        check(data_type, Product, None, "0 inf", "nan", INVALID);
        for op in [Sum, Product, Min, Max] {
            check(data_type, op, None, "1 nan -inf", "nan", CLEAN);
        }
        check(data_type, Min, None, "0 -0 0", "-0", CLEAN);
        check(data_type, Max, None, "-0 0 -0", "0", CLEAN);
        check(data_type, Min, None, "-1 -2 3", "-2", CLEAN);
        check(data_type, MinLoc, None, "-inf nan nan", "nan@1", CLEAN);
    }
    for (data_type, large) in FLOATS.into_iter().zip(["6e4", "3e38", "3e38", "1e308", "1e4932"]) {
        check(data_type, Sum, None, &format!("{large} {large}"), "inf", OVERFLOW);
        check(data_type, Product, None, &format!("{large} -2"), "-inf", OVERFLOW);
    }
}

#[test]
fn any_nan_becomes_the_same_nan() {
    let inputs = [0xffc0_1234u32, 0x7f80_0001].map(|bits| bits.to_le_bytes().to_vec());
    for op in [Sum, Product, Min, Max, ReproSum] {
        assert_eq!(reduce(&Reduction::new(F32, op, None).unwrap(), &inputs), (bytes(F32, "nan"), CLEAN));
    }
}

#[test]
fn eight_bit_floats_round_to_even_and_overflow_as_their_formats_say() {
    check(F8E4M3, Sum, None, "16 1", "16", CLEAN);
    check(F8E4M3, Sum, None, "18 1", "20", CLEAN);
    check(F8E4M3, Sum, None, "416 32", "448", CLEAN);
    check(F8E4M3, Sum, None, "448 32", "nan", OVERFLOW);
    check(F8E5M2, Sum, None, "57344 8192", "inf", OVERFLOW);
    assert_eq!([bytes(F8E4M3, "448"), bytes(F8E4M3, "0.001953125"), bytes(F8E5M2, "57344")], [[0x7e], [1], [0x7b]]);
}

#[test]
fn an_average_divides_once_at_the_end() {
    for (data_type, sum, average) in [(F32, "7", "1.75"), (I32, "-7", "-1"), (U8, "255", "63"), (F8E5M2, "6", "1.5")] {
        let mut output = vec![0; data_type.size()];
        Reduction::new(data_type, Avg, None).unwrap().finish(4, &bytes(data_type, sum), &mut output);
        assert_eq!(output, bytes(data_type, average), "{data_type}");
    }
}

#[test]
fn filters_compare_by_value() {
    use Filter::*;
    for (filter, sum, zeros) in
        [(Eq, "5", "2"), (Ne, "13", "1"), (Lt, "4", "0"), (Le, "9", "2"), (Gt, "9", "0"), (Ge, "14", "2")]
    {
        for &data_type in DataType::ALL.iter().filter(|data_type| !EIGHT_BIT_FLOATS.contains(data_type)) {
            check(data_type, Sum, Some((filter, "5")), "4 5 9", sum, CLEAN);
        }
        FLOATS.iter().for_each(|&data_type| check(data_type, Count, Some((filter, "0")), "0 -0 nan", zeros, CLEAN));
    }
    EIGHT_BIT_FLOATS.iter().for_each(|&data_type| check(data_type, Sum, Some((Gt, "1")), "1 2 4", "6", CLEAN));
    check(I8, Count, Some((Lt, "0")), "-1 1 -128", "2", CLEAN);
}

#[test]
fn nothing_passing_gives_the_identity() {
    let none = Some((Filter::Gt, "100"));
    let nowhere = format!("127@{NO_RANK}");
    for (op, identity) in
        [(Sum, "0"), (Product, "1"), (Min, "127"), (Max, "-128"), (And, "-1"), (Land, "1"), (MinLoc, &nowhere)]
    {
        check(I8, op, none, "1 2", identity, CLEAN);
    }
    for (op, identity) in [(Sum, "0"), (ReproSum, "0"), (Product, "1"), (Min, "inf"), (Max, "-inf"), (Count, "0")] {
        check(F32, op, none, "-1 nan", identity, CLEAN);
    }
    check(I8, MinLoc, none, "1 127", "127@1", CLEAN);
    check(F32, Sum, Some((Filter::Le, "0")), "-0 -0", "0", CLEAN);
}

#[test]
fn senseless_pairs_are_refused_by_name() {
    let refusal = |data_type, op| Reduction::new(data_type, op, None).unwrap_err().to_string();
    assert_eq!(refusal(F32, Xor), "`xor` makes no sense for f32: it takes integer types");
    assert!(refusal(F16, ReproSum).starts_with("`repro-sum` makes no sense for f16: it takes f32 or f64"));
    assert_eq!(reductions().count(), 12 * 14 + 7 * 8 + 2);
}

#[test]
fn operators_commute_have_an_identity_and_mostly_associate() {
    for (data_type, reduction) in reductions() {
        let [a, b, c] = [0, 1, 2].map(|rank| seeded(data_type, &reduction, rank));
        let with = |a: &[u8], b: &[u8]| combined(&reduction, a, b);
        // An average takes no filter, and is carried as a sum.
        let op = if reduction.op() == Avg { Sum } else { reduction.op() };
        let nonzero = Reduction::new(data_type, op, Some((Filter::Ne, [0; 32]))).unwrap();
        let identity = lifted(&nonzero, 0, &vec![0; a.len() / reduction.carried_size() * reduction.input_size()]);
        assert_eq!(with(&identity, &a), a, "{reduction:?}");
        assert_eq!(with(&a, &b), with(&b, &a), "{reduction:?}");
        assert_eq!(with(&with(&a, &b), &c) != with(&a, &with(&b, &c)), reduction.order_matters(), "{reduction:?}");
    }
}

#[test]
fn any_bytes_of_any_length_are_safe_to_combine() {
    for (_, reduction) in reductions() {
        let (mut acc, mut other) = (vec![0; 4096], vec![0; 4001]);
        fill_seeded(U8, 1, 0, &mut acc);
        fill_seeded(U8, 1, 1, &mut other);
        let after = combined(&reduction, &acc, &other[1..]);
        assert_eq!(after[4000..], acc[4000..]);
        let count = 4096 / reduction.carried_size();
        reduction.finish(1, &after[..count * reduction.carried_size()], &mut vec![0; count * reduction.output_size()]);
    }
}

#[test]
fn repro_sum_rounds_once() {
    check(F32, ReproSum, None, "3e38 1e-45 3e38 -3e38 -3e38", "1e-45", CLEAN);
    check(F32, ReproSum, None, "16777216 1", "16777216", CLEAN);
    check(F32, ReproSum, None, "16777218 1", "16777220", CLEAN);
    check(F32, ReproSum, None, "-16777216 -1 -1e-40", "-16777218", CLEAN);
    check(F64, ReproSum, None, "1e300 0.1 -1e300", "0.1", CLEAN);
    check(F64, ReproSum, None, "1 -5e-324", "1", CLEAN);
    check(F64, ReproSum, None, "-0 -0", "0", CLEAN);
    check(F64, ReproSum, None, "1e308 1e308", "inf", OVERFLOW);
    check(F64, ReproSum, None, "-inf 1e308 1e308", "-inf", CLEAN);
    check(F64, ReproSum, None, "inf 1 -inf", "nan", INVALID);
}

#[test]
fn repro_sum_of_two_is_the_hardware_sum() {
    for data_type in [F32, F64] {
        for bits in [U8, data_type] {
            let inputs = [0, 1].map(|rank| {
                let mut input = vec![0; 80_000];
                fill_seeded(bits, 3, rank, &mut input);
                input
            });
            let by = |op| reduce(&Reduction::new(data_type, op, None).unwrap(), &inputs);
            assert!(by(ReproSum) == by(Sum), "{data_type}");
        }
    }
}

#[test]
fn repro_sum_ignores_order_even_when_it_drops_bins() {
    let reduction = Reduction::new(F64, ReproSum, None).unwrap();
    let parts: Vec<_> = (0..12)
        .map(|rank| {
            let mut any_exponent = vec![0; 4000];
            fill_seeded(U8, 5, rank, &mut any_exponent);
            lifted(&reduction, 0, &any_exponent)
        })
        .collect();
    let chain = |parts: &mut dyn Iterator<Item = Vec<u8>>| parts.reduce(|a, b| combined(&reduction, &a, &b)).unwrap();
    let forward = chain(&mut parts.iter().cloned());
    assert!(forward == chain(&mut parts.iter().rev().cloned()));
    assert!(forward == chain(&mut parts.chunks(3).map(|three| chain(&mut three.iter().cloned()))));
}

#[test]
fn repro_sum_holds_two_million_members() {
    let reduction = Reduction::new(F64, ReproSum, None).unwrap();
    let value = -(2.0 - f64::EPSILON);
    let sum = (0..21).fold(lifted(&reduction, 0, &value.to_le_bytes()), |sum, _| combined(&reduction, &sum, &sum));
    let mut output = [0; 8];
    reduction.finish(1, &sum, &mut output);
    assert_eq!(f64::from_le_bytes(output), value * f64::from(1 << 21));
}

#[test]
fn values_read_as_people_write_them() {
    for (data_type, text, shown) in [
        (I8, "-128", "-128"),
        (U16, " 0xFF_FF ", "65535"),
        (I256, "-1", "-1"),
        (F16, "0.1", "0.1"),
        (F32, "+5", "5"),
        (F32, "1500", "1500"),
        (F32, "-0.0", "-0"),
        (F64, "-Infinity", "-inf"),
        (F128, ".1", "0.1"),
        (Bf16, "NaN", "nan"),
    ] {
        assert_eq!(format_value(data_type, &bytes(data_type, text)), shown);
    }
    for (data_type, text) in [(I8, "128"), (U8, "-1"), (U8, ""), (I32, "1.5"), (I32, "-+1"), (F16, "1e5"), (F32, "e")] {
        assert!(parse_value(data_type, text).is_err(), "{data_type} {text}");
    }
    assert!(parse_value(F128, "1e99999999999999999999").is_err());
    let refusal = parse_value(U8, "256").unwrap_err().to_string();
    assert_eq!(refusal, "`256` is not a value of u8: give a whole number from 0 to 255");
}
