//! `genz decode` and `genz encode`.

use std::io::Read;
use std::process::Stdio;

use crate::common::{expect, genz, have};
use crate::{can_make_links, case_packets, decoded, json_lines, on_a_link, pipe, pipe_text, sample};

#[test]
fn decode_then_encode_gives_the_same_bytes_even_of_damaged_packets() {
    let packets = case_packets();
    let (again, warnings) = pipe("encode", pipe("decode - --json", &packets, 0).0, 0);
    assert_eq!(String::from_utf8(again).unwrap(), packets);
    assert!(warnings.contains("ecrc is") && warnings.contains("--recompute"));
}

#[test]
fn a_capture_survives_a_trip_through_json() {
    let lines = pipe("decode - --json", std::fs::read(sample("loss")).unwrap(), 0).0;
    assert_eq!(pipe("decode - --json", pipe("encode --capture -", &lines, 0).0, 0).0, lines);
}

#[test]
fn encode_mends_on_request_and_takes_what_jq_prints() {
    let wrong =
        "[\r\n {\"format\": \"core64 read\",\r\n  \"fields\": {\"len\": 9, \"ecrc\": 1, \"rkey\": \"0x10\"}}\r\n]\r\n";
    let kept = &json_lines(&pipe_text("decode - --json", pipe("encode", wrong, 0).0, 0))[0];
    assert!(kept["errors"][0].as_str().unwrap().starts_with("truncated"));
    let mended = &json_lines(&pipe_text("decode - --json --strict", pipe("encode --recompute", wrong, 0).0, 0))[0];
    assert_eq!([&mended["fields"]["len"], &mended["fields"]["rk"], &mended["fields"]["rkey"]], [7, 1, 16]);
}

#[test]
fn encode_names_the_line_and_the_cause_and_keeps_the_old_capture() {
    let folder = tempfile::tempdir().unwrap();
    let capture = folder.path().join("old");
    std::fs::write(&capture, "old").unwrap();
    for (fields, cause) in [
        (r#"{"dcid": 4096}"#, "dcid has 12 bits"),
        (r#"{"dcid": -1}"#, "dcid: expected a whole number"),
        (r#"{"dcid": null}"#, "dcid: null is no value"),
        (r#"{"payload": null}"#, "payload: null is no value"),
        (r#"{"adr": null}"#, "has no field \"adr\""),
        (r#"{"adr": 1}"#, "has no field \"adr\""),
        (r#"{"gc": 0, "dsid": 1}"#, "dsid is given, but gc is 0"),
        (r#"{"opcode": 5}"#, "in Core64 Write it is 4"),
        (r#"{"nexthdr": "00"}"#, "exactly 16 bytes"),
        ("{", "never closed"),
    ] {
        let lines =
            format!("{{\"format\": \"Core64 Read\"}}\n{{\"format\": \"Core64 Write\", \"fields\": {fields}}}\n");
        let message = pipe(&format!("encode --capture {}", capture.display()), lines, 2).1;
        assert!(message.contains("line 2") && message.contains(cause), "{message}");
    }
    assert_eq!(std::fs::read(capture).unwrap(), b"old");
}

#[test]
fn the_status_tells_damage_from_a_cut_file_from_an_unusable_one() {
    let damaged = std::fs::read(sample("damaged")).unwrap();
    let whole = pipe_text("decode -", &damaged, 0);
    assert_eq!(pipe_text("decode - --strict", &damaged, 1), whole);
    assert_eq!(pipe_text("decode -", &damaged[..damaged.len() - 5], 1).lines().count(), whole.lines().count() - 1);
    assert!(pipe("decode -", "not hex", 2).1.contains("line 1"));
    assert!(pipe("decode no-such-file", "", 2).1.contains("no-such-file"));
}

#[test]
fn filters_choose_packets_without_changing_them() {
    let all = decoded("late-member", "");
    let only =
        |keep: fn(&serde_json::Value) -> bool| all.iter().filter(|packet| keep(packet)).cloned().collect::<Vec<_>>();
    assert_eq!(decoded("late-member", "--link S0-e1"), only(|packet| packet["link"] == "e1-s0"));
    assert_eq!(decoded("late-member", "--component 0x1"), decoded("late-member", "--link e1"));
    assert_eq!(decoded("late-member", "--kind allreduce,barrier --group 1 --collective 0"), all);
    assert!(all.iter().any(|packet| packet["format"] == "Core64 StandaloneAck"));
    for flags in ["--kind barrier", "--group 2", "--collective 1", "--component 1:1"] {
        assert!(decoded("late-member", flags).is_empty(), "{flags}");
    }
}

#[test]
fn a_response_is_paired_with_its_request_and_not_with_the_polls_between() {
    let packets = decoded("late-member", "--link e0");
    let (request, response) = (&packets[0], packets.last().unwrap());
    assert_eq!(response["request_frame"], request["frame"]);
    assert_eq!(response["delay_ns"], response["time_ns"].as_u64().unwrap() - request["time_ns"].as_u64().unwrap());
    assert!(decoded("loss", "").iter().any(|packet| packet["repeats_frame"].is_u64()));
}

#[test]
fn payloads_show_as_values_and_a_links_name_stays_text() {
    let line = r#"{"link": "=a,\"b", "format": "CtxId CollectiveRsp", "fields": {"type": "i16", "op": "minloc", "payload": "feff07000000"}}"#;
    let capture = pipe("encode --capture -", line, 0).0;
    let table = pipe_text("decode - --csv", &capture, 0);
    assert!(table.contains(r#",0,"'=a,""b",,project,"#) && table.contains(",[-2@7],"), "{table}");
    assert!(pipe_text("decode - --tree", &capture, 0).contains("288-335           payload      -2@7"));
    let write = pipe("encode", r#"{"format": "Core64 Write", "fields": {"payload": "0000c03f"}}"#, 0).0;
    assert!(pipe_text("decode - --type float", write, 0).ends_with("[1.5]\n"));
}

#[test]
fn a_line_shows_the_epoch_and_the_contexts_only_when_they_are_unusual() {
    let line = |fields: &str| {
        let object =
            format!(r#"{{"format": "CtxId CollectiveReq", "fields": {{"kind": "barrier", "group": 3, {fields}}}}}"#);
        pipe_text("decode -", pipe("encode", object, 0).0, 0)
    };
    assert!(line(r#""epoch": 1, "reqctxid": 3, "rspctxid": 3"#).ends_with("group 3 #0 seg 0\n"));
    assert!(line(r#""epoch": 7, "reqctxid": 3, "rspctxid": 3"#).ends_with("group 3 epoch 7 #0 seg 0\n"));
    assert!(line(r#""epoch": 1, "reqctxid": 3, "rspctxid": 9"#).ends_with("seg 0 reqctxid 3 rspctxid 9\n"));
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let input = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&input, case_packets().repeat(8)).unwrap();
    let mut command = genz();
    let mut child = command
        .args(["decode", "--tree"])
        .arg(input.path())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &[][..]));
}

#[test]
fn tcpdumps_own_hex_is_read() {
    if !have("tcpdump") {
        return;
    }
    let fields =
        |packets: Vec<serde_json::Value>| packets.iter().map(|packet| packet["fields"].clone()).collect::<Vec<_>>();
    for flag in ["-x", "-xx", "-XX", "-e"] {
        let capture = std::fs::File::open(sample("all-reduce")).unwrap();
        let dump = expect(std::process::Command::new("tcpdump").args(["-nn", flag, "-r", "-"]).stdin(capture), 0).0;
        assert_eq!(
            fields(json_lines(&pipe_text("decode - --json", dump, 0))),
            fields(decoded("all-reduce", "")),
            "{flag}"
        );
    }
}

#[test]
fn frames_are_read_from_an_interface() {
    if !can_make_links() {
        return;
    }
    let send = "import socket, time\nlink = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)\nlink.bind(('far', 0))\n\
                frame = bytes(12) + bytes.fromhex('88b55a01 8000001c 00000000 00000000 00a8691b')\n\
                while link.send(frame): time.sleep(0.01)";
    let script = r#"{ python3 -c "$1" & "$0" decode --interface near --count 2 --duration 60s; }"#;
    let (lines, _) = expect(on_a_link(script).arg(send), 0);
    assert_eq!(lines.matches("near 0>0 Core64 StandaloneAck NoError").count(), 2, "{lines}");
}
