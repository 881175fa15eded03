//! What other tools make of a capture, made by those tools: every form gives the same packets, or is named.

use std::process::Command;

use serde_json::Value;

use crate::common::{expect, have};
use crate::{decoded, json_lines, pipe, pipe_text, sample};

/// What a shell script writes to the file `out`. `$0` is a sample capture, and `frame` holds its first frame.
fn made_by(script: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let script = format!("editcap -F pcap -r \"$0\" one 1 && tail -c +41 one > frame && {{ {script}; }} > out");
    let mut shell = Command::new("sh");
    expect(shell.args(["-c", &script]).arg(sample("all-reduce")).current_dir(&folder).env("HOME", folder.path()), 0);
    std::fs::read(folder.path().join("out")).unwrap()
}

fn fields(packets: &[Value]) -> Vec<&Value> {
    packets.iter().map(|packet| &packet["fields"]).collect()
}

#[track_caller]
fn gives(script: &str, due: &[Value]) {
    let packets = json_lines(&pipe_text("decode - --json --strict", made_by(script), 0));
    assert_eq!(fields(&packets), fields(due), "{script}");
}

#[test]
fn tsharks_text_is_read_with_or_without_summaries_and_trees() {
    if !have("tshark") {
        return;
    }
    let (all, genz) = (decoded("all-reduce", ""), env!("CARGO_BIN_EXE_genz"));
    for flags in ["-x", "-P -x", "-PV --hexdump delimit", "-V", "-T json -x", "-T ek -x", "-T fields -e data"] {
        gives(&format!("tshark -n -r \"$0\" {flags}"), &all);
    }
    gives(&format!("{genz} dissector > genz.lua && tshark -n -X lua_script:genz.lua -r \"$0\" -PVx"), &all);
    gives("editcap -F k12text \"$0\" -", &all);
    assert!(pipe("decode -", made_by("tshark -n -r \"$0\""), 2).1.contains("add -x"));
}

#[test]
fn xxds_forms_are_read() {
    if !(have("editcap") && have("xxd")) {
        return;
    }
    let first = &decoded("all-reduce", "")[0];
    for flags in ["", "-a", "-d", "-e", "-i", "-i -C", "-i <", "-p", "-u -g 4", "-g 0", "-g 1 -c 8", "-g 1 -c 32"] {
        gives(&format!("xxd {flags} frame; xxd {flags} frame"), &[first.clone(), first.clone()]);
    }
    assert!(pipe("decode -", made_by("xxd \"$0\""), 2).1.contains("xxd -r"));
}

#[test]
fn zstd_and_lz4_are_read_whole_and_in_joined_parts() {
    if !(have("editcap") && have("zstd") && have("lz4")) {
        return;
    }
    let all = decoded("all-reduce", "");
    for packer in ["zstd", "zstd -19 --no-check", "lz4", "lz4 -BD -BX"] {
        gives(&format!("{packer} -c \"$0\""), &all);
        gives(&format!("head -c 700 \"$0\" | {packer}; tail -c +701 \"$0\" | {packer}"), &all);
    }
    gives("pzstd -c \"$0\"", &all);
    gives("lz4 -l -c \"$0\"", &all);
}

#[test]
fn other_formats_are_named() {
    if !have("editcap") {
        return;
    }
    for (format, name) in [
        ("nokiapcap", "Nokia pcap"),
        ("rh6_1pcap", "Red Hat 6.1 pcap"),
        ("suse6_3pcap", "SuSE 6.3 pcap"),
        ("snoop", "Sun snoop"),
        ("netmon2", "Microsoft NetMon"),
    ] {
        for frames in ["1", "1-12"] {
            let (out, message) =
                pipe("decode -", made_by(&format!("editcap -r -F {format} \"$0\" it {frames}; cat it")), 2);
            assert!(out.is_empty() && message.contains(name) && message.contains("editcap"), "{message}");
        }
    }
    gives("editcap -F modpcap \"$0\" -", &decoded("all-reduce", ""));
}
