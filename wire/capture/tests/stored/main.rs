//! What earlier releases wrote: a capture, and its lines from `genz decode --json`.
//!
//! Unlike `pcap-samples`, these files are never remade. A release that writes either differently adds a pair.

use genz_capture::{Reader, json};
use serde_json::{Map, Value};

fn check(capture: &[u8], lines: &str) {
    let mut lines = lines.lines().map(|line| serde_json::from_str::<Map<String, Value>>(line).unwrap());
    let mut reader = Reader::new(capture).unwrap();
    while let Some(frame) = reader.next_frame().unwrap() {
        for found in frame.packets() {
            let (line, read) = (lines.next().unwrap(), found.dissect());
            assert_eq!(found.error(&read), None);
            assert_eq!((line["frame"].as_u64(), line["time_ns"].as_u64()), (Some(frame.number), frame.time_ns));
            assert_eq!((line["link"].as_str(), line["from"].as_str()), (frame.link, frame.ends().map(|ends| ends.0)));
            assert_eq!(line["format"], json::format_name(&read));
            let fields = json::fields(&read);
            for (name, value) in line["fields"].as_object().unwrap() {
                assert_eq!(fields.get(name), Some(value), "{name} in frame {}", frame.number);
            }
            assert_eq!(json::encode(&line, false).unwrap().bytes, found.bytes);
        }
    }
    assert_eq!(lines.next(), None);
}

#[test]
fn the_files_of_release_0_1_0_still_mean_the_same() {
    check(include_bytes!("0.1.0.pcapng"), include_str!("0.1.0.jsonl"));
}
