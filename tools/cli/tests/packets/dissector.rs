//! The Wireshark dissector, run by tshark, against `genz decode`.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use genz_wire::collective::Acked;
use genz_wire::format::{Format, Style};
use serde_json::{Value, json};

use crate::common::{expect, genz, have};
use crate::{case_packets, decoded, json_lines, pipe, pipe_text, sample};

fn tshark(folder: &Path, capture: &Path, arguments: &[&str]) -> String {
    let script = folder.join("genz.lua");
    expect(genz().args(["dissector", "--output"]).arg(&script), 0);
    let mut tshark = Command::new("tshark");
    tshark.env("HOME", folder).args(["-n", "-X", &format!("lua_script:{}", script.display()), "-r"]).arg(capture);
    let (out, messages) = expect(tshark.args(arguments), 0);
    assert!(!messages.contains("Lua") && !out.contains("Lua Error"), "{messages}");
    out
}

/// A value of ours as tshark prints it.
fn printed(name: &str, value: &Value) -> String {
    let style = Format::all().iter().find_map(|format| format.field(name)).map(|field| (field.style, field.width));
    match (value, style) {
        (Value::Null, _) => String::new(),
        (Value::String(word), Some((Style::Words(words), _))) => {
            words.iter().find(|w| w.1 == word).unwrap().0.to_string()
        }
        (Value::String(hex), Some((Style::Wide, ..=64))) => format!("0x{:0>16}", &hex[2..]),
        (Value::String(text), _) => text.clone(),
        (number, _) => number.to_string(),
    }
}

/// The fields that an acknowledgment takes from the collective request that it names.
fn acked(packet: &Value) -> Option<Value> {
    let next = packet["fields"]["nexthdr"].as_str().filter(|_| packet["format"] == "Core64 StandaloneAck")?;
    let Acked { group, phase, collective, segment, epoch, kind, flow } =
        Acked::from_next(&genz_capture::from_hex(next).unwrap().try_into().unwrap())?;
    Some(json!({"group": group, "phase": phase, "collective": collective, "segment": segment, "epoch": epoch,
                "kind": kind.name(), "flow": flow.name()}))
}

#[test]
fn tshark_and_decode_agree_on_every_field_of_every_case() {
    if !have("tshark") {
        return;
    }
    // Fewer than 16 bytes are not a packet to a frame.
    let packets: String =
        case_packets().lines().filter(|hex| hex.len() >= 32).map(|hex| format!("{{\"raw\":\"{hex}\"}}\n")).collect();
    let (folder, capture) = (tempfile::tempdir().unwrap(), pipe("encode --capture -", packets, 0).0);
    let path = folder.path().join("cases.pcapng");
    std::fs::write(&path, &capture).unwrap();
    let ours = json_lines(&pipe_text("decode - --json", &capture, 0));

    let fields: BTreeSet<&str> =
        ours.iter().flat_map(|p| p["fields"].as_object().unwrap().keys().map(String::as_str)).collect();
    let names: Vec<&str> = ["format", "layout", "error"].into_iter().chain(fields).collect();
    let columns: Vec<String> = names.iter().map(|name| format!("-egenz.{name}")).collect();
    let arguments: Vec<&str> =
        ["-Tfields", "-Eoccurrence=f"].into_iter().chain(columns.iter().map(String::as_str)).collect();
    let theirs = tshark(folder.path(), &path, &arguments);

    assert_eq!(theirs.lines().count(), ours.len());
    for (row, packet) in theirs.lines().zip(&ours) {
        let error = packet["errors"][0].as_str().and_then(|error| error.split(':').next()).unwrap_or_default();
        let acked = acked(packet).unwrap_or_default();
        for (&name, cell) in names.iter().zip(row.split('\t')) {
            let due = match name {
                "format" | "layout" => printed(name, &packet[name]),
                "error" if !error.is_empty() => error.to_owned(),
                // tshark also shows the fields and the errors of an encapsulated packet.
                _ if packet["fields"].get(name).is_none() && packet["fields"]["packet"].is_string() => continue,
                _ => printed(name, acked.get(name).unwrap_or(&packet["fields"][name])),
            };
            assert_eq!(cell, due, "{name} of {packet}");
        }
    }
}

#[test]
fn display_filters_see_words_verdicts_and_every_packet_of_a_frame() {
    if !have("tshark") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let filter = r#"genz.kind == "barrier" && genz.ecrc.status == "Bad""#;
    let columns = ["-Tfields", "-eframe.time_epoch", "-egenz.pcrc.status", "-egenz.ecrc.status", "-Y", filter];
    assert_eq!(tshark(folder.path(), &sample("damaged"), &columns), "1.500000000\t1,1,1\t1,0,1\n");
}

#[test]
fn a_filter_on_a_collective_keeps_its_acknowledgments_and_a_poll_says_that_it_is_one() {
    if !have("tshark") {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let filter = r#"genz.group == 1 && genz.collective == 0 && genz.kind == "all-reduce""#;
    let summaries = tshark(folder.path(), &sample("loss"), &["-Tfields", "-e_ws.col.Info", "-Y", filter]);
    let packets = decoded("loss", "");
    assert_eq!(summaries.lines().count(), packets.len());
    for (summary, packet) in summaries.lines().zip(packets) {
        assert_eq!(summary.contains(" poll"), packet["fields"]["poll"] == 1, "{summary}");
    }
    assert!(summaries.contains("StandaloneAck RespNotReady0 to all-reduce fan-in group 1 #0 seg 2\n"), "{summaries}");
}
