//! `genz formats`: the JSON finds each part of a real packet, and the C header and the package must then read the fields
//! that its conformance case has.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use genz_capture::{from_hex, to_hex};
use serde_json::Value;

use crate::common::{expect, genz, have, root};
use crate::json_lines;

/// A case's packet, cut into its parts of a fixed size.
struct Cut {
    format: String,
    bytes: Vec<u8>,
    parts: Vec<Part>,
}

struct Part {
    name: String,
    /// In bytes. A lead starts where the header does.
    start: usize,
    first_bit: usize,
    bits: usize,
    /// Those of up to 64 bits.
    fields: Vec<Field>,
}

struct Field {
    name: String,
    /// Those of its bits that lie in this part.
    value: u64,
    /// The name of its constant, if it is coded.
    constant: Option<String>,
    /// The shift and the width of each slice.
    slices: Vec<(u64, u64)>,
}

fn export(language: &str) -> String {
    expect(genz().args(["formats", "--as", language]), 0).0
}

fn cuts() -> Vec<Cut> {
    let description: Value = serde_json::from_str(&export("json")).unwrap();
    let formats = description["formats"].as_array().unwrap();
    let read = |name| fs::read_to_string(root().join("tools/check/cases").join(name)).unwrap();
    let cases = json_lines(&["genz-1.1.jsonl", "project.jsonl"].map(read).concat());
    let cut =
        |case: &Value| Some(cut(case, formats.iter().find(|it| it["name"] == case["format"])?, &description["codes"]));
    let cuts = Vec::from_iter(cases.iter().filter(|case| case["fields"].is_object()).filter_map(cut));
    assert!(formats.iter().all(|format| cuts.iter().any(|cut| format["name"] == cut.format)), "a format has no case");
    cuts
}

fn cut(case: &Value, format: &Value, codes: &Value) -> Cut {
    let (bytes, fields) = (from_hex(case["hex"].as_str().unwrap()).unwrap(), &case["fields"]);
    let is_present = |part: &&Value| part["flag"].as_str().is_none_or(|flag| fields[flag] == 1);
    let present = Vec::from_iter(format["parts"].as_array().unwrap().iter().filter(is_present));
    let payload_bits = 8 * bytes.len() - present.iter().filter_map(|part| part["bits"].as_u64()).sum::<u64>() as usize;
    let (mut at, mut parts) = (0, Vec::new());
    for part in present {
        let (first_bit, bits) =
            (part["first_bit"].as_u64().unwrap() as usize, part["bits"].as_u64().map(|it| it as usize));
        let own =
            part["fields"].as_object().unwrap().iter().filter_map(|(name, slices)| field(name, slices, fields, codes));
        let (name, start) = (part["name"].as_str().unwrap().to_owned(), (at - first_bit) / 8);
        parts.extend(bits.map(|bits| Part { name, start, first_bit, bits, fields: own.collect() }));
        at += bits.unwrap_or(payload_bits);
    }
    Cut { format: format["name"].as_str().unwrap().to_owned(), bytes, parts }
}

fn field(name: &str, slices: &Value, given: &Value, codes: &Value) -> Option<Field> {
    let slices =
        slices.as_array().unwrap().iter().map(|it| (it["shift"].as_u64().unwrap(), it["width"].as_u64().unwrap()));
    let slices = Some(Vec::from_iter(slices)).filter(|all| all.iter().all(|(shift, width)| shift + width <= 64))?;
    let in_multicast = BTreeMap::from([("dcid", "mgid"), ("dsid", "gmcp")]);
    let given =
        given.get(name).or_else(|| given.get(in_multicast.get(name)?)).filter(|_| !name.starts_with("reserved"))?;
    let table = if name == "subject" { "kind" } else { name };
    let (value, constant) = match given.as_str().map(|word| (word, word.strip_prefix("0x"))) {
        None => (given.as_u64().unwrap_or(0), None),
        Some((_, Some(hex))) => (u64::from_str_radix(hex, 16).unwrap(), None),
        Some((word, None)) => match codes[table][word].as_u64() {
            Some(code) => (code, Some(format!("{table}_{}", word.replace('-', "_")).to_uppercase())),
            None => (0, None),
        },
    };
    let mask = slices.iter().fold(0, |mask, (shift, width)| mask | u64::MAX >> (64 - width) << shift);
    Some(Field { name: name.to_owned(), value: value & mask, constant, slices })
}

/// Reads every field, overwrites it with ones and sets it again, and then seals the packet afresh.
fn c_checks(cut: &Cut) -> String {
    let bytes = Vec::from_iter(cut.bytes.iter().map(u8::to_string)).join(",");
    let mut text = format!("{{ // {}\nconst uint8_t real[] = {{{bytes}}};\nuint8_t p[] = {{{bytes}}};\n", cut.format);
    for Part { name: part, start, fields, .. } in &cut.parts {
        for Field { name, value, constant, .. } in fields {
            let value = constant.as_ref().map_or(format!("{value}u"), |constant| format!("GENZ_{constant}"));
            text += &format!("assert(genz_{part}_{name}(real + {start}) == {value});\n");
            text += &format!(
                "genz_{part}_set_{name}(p + {start}, UINT64_MAX); genz_{part}_set_{name}(p + {start}, {value});\n"
            );
        }
    }
    text + "genz_header_set_len(p, 0); genz_header_set_pcrc(p, 0); memset(p + sizeof p - 3, 0, 3);\n\
            genz_seal(p, sizeof p);\nassert(memcmp(p, real, sizeof p) == 0);\n}\n"
}

#[test]
fn the_c_header_reads_and_writes_real_packets() {
    if !have("gcc") || !have("g++") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let checks = String::from_iter(cuts().iter().map(c_checks));
    assert!(checks.matches("assert(").count() > 5000);
    let includes = "#include <assert.h>\n#include <string.h>\n#include \"genz.h\"";
    fs::write(folder.path().join("check.c"), format!("{includes}\nint main(void) {{\n{checks}}}\n")).unwrap();
    fs::write(folder.path().join("genz.h"), export("c")).unwrap();
    let strict = "-Wall -Wextra -Wconversion -pedantic -Werror";
    let script = format!("gcc -std=c99 {strict} check.c && ./a.out && g++ {strict} -fsyntax-only -x c++ genz.h");
    expect(Command::new("sh").args(["-c", &script]).current_dir(&folder), 0);
}

/// Conditions on constants, which Verilator works out as it elaborates.
fn systemverilog_checks(cut: &Cut) -> String {
    let (size, reversed) = (cut.bytes.len(), Vec::from_iter(cut.bytes.iter().rev().copied()));
    let mut text = format!("localparam logic [{}:0] P = {}'h{};\n", 8 * size - 1, 8 * size, to_hex(&reversed));
    let mut conditions = vec![
        "pcrc_of(header.vc, header_len(header)) == header.pcrc".to_owned(),
        "header_set_len(header_set_len(header, '1), header_len(header)) == header".to_owned(),
        format!("ecrc_of(4032'(P), {}) == P[{}+:24]", size / 4, 8 * size - 24),
    ];
    for Part { name: part, start, first_bit, bits, fields } in &cut.parts {
        text += &format!("localparam {part}_t {part} = P[{}+:{bits}];\n", 8 * start + first_bit);
        for Field { name, value, constant, slices } in fields {
            let keyword = if ["type", "event"].contains(&&**name) { "_" } else { "" };
            let read = match slices[..] {
                [(0, _)] => format!("{part}.{name}{keyword}"),
                [(shift, width)] => format!("64'({part}.{name}_{}_{shift}) << {shift}", shift + width - 1),
                _ => format!("{part}_{name}({part})"),
            };
            let value = constant.clone().unwrap_or(format!("64'd{value}"));
            conditions.push(format!("64'({read}) == 64'({value})"));
        }
    }
    text.extend(conditions.iter().map(|it| format!("if (!({it})) $error(\"{}: {it}\");\n", cut.format)));
    text
}

#[test]
fn the_package_reads_real_packets() {
    const ECRC_OF: &str = "function automatic logic [23:0] ecrc_of(logic [4031:0] packet, int words);
        logic [23:0] state = ECRC_START;
        for (int n = 0; n < words - 1; n++) state = ecrc_word(state, packet[32*n+:32]);
        return ecrc_end(state, packet[32*(words-1)+:8]);
    endfunction";
    if !have("verilator") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("genz_pkg.sv"), export("systemverilog")).unwrap();
    let lint = |cuts: &[Cut], status| {
        let block = |(nth, cut)| format!("if (1) begin : packet{nth}\n{}end\n", systemverilog_checks(cut));
        let blocks = String::from_iter(cuts.iter().enumerate().map(block));
        let module = format!("module check;\nimport genz_pkg::*;\n{ECRC_OF}\n{blocks}endmodule\n");
        fs::write(folder.path().join("check.sv"), module).unwrap();
        expect(Command::new("verilator").args(["--lint-only", "genz_pkg.sv", "check.sv"]).current_dir(&folder), status)
            .1
    };
    // Of each format, the last case with each set of parts.
    let shape = |cut: Cut| (Vec::from_iter(cut.parts.iter().map(|part| part.name.clone())), cut);
    let mut cuts = Vec::from_iter(BTreeMap::from_iter(cuts().into_iter().map(shape)).into_values());
    lint(&cuts, 0);
    cuts[0].bytes[5] ^= 1;
    let complaints = lint(&cuts[..1], 1);
    assert!(complaints.contains("header.tag") && complaints.contains("ecrc_of"), "{complaints}");
}
