//! Timelines in the JSON Trace Event format, which Perfetto and Chrome's trace viewer open.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::timeline::{Timeline, TimelineEntry};

/// Writes each timeline as a process, with a thread for each rank. A collective is a slice, and its phases nest in it.
pub fn write(out: &mut dyn Write, timelines: &[(&str, &Timeline)]) -> io::Result<()> {
    out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    let mut separator = "";
    let mut emit = |event: Value| write!(out, "{}\n{event}", std::mem::replace(&mut separator, ","));
    for (process, (name, timeline)) in (1..).zip(timelines) {
        emit(json!({"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}))?;
        let mut stays: Vec<_> = timeline.stays.iter().zip(timeline.parts()).collect();
        stays.sort_by_key(|(stay, _)| (stay.row, stay.entered_ns));
        let mut threads = 0;
        for stays in stays.chunk_by(|a, b| a.0.row == b.0.row) {
            // Slices on one thread must nest, so collectives that are open at once get a thread each.
            let mut busy_until: Vec<u64> = Vec::new();
            for (stay, parts) in stays {
                let track = busy_until.iter().position(|&until| until <= stay.entered_ns).unwrap_or(busy_until.len());
                let thread = threads + track + 1;
                if track == busy_until.len() {
                    busy_until.push(0);
                    let args = json!({"name": timeline.rows[stay.row]});
                    emit(json!({"ph": "M", "name": "thread_name", "pid": process, "tid": thread, "args": args}))?;
                }
                busy_until[track] = stay.done_ns;
                let slice = |name: &str, from: u64, to: u64| {
                    let (start_us, length_us) = (from as f64 / 1e3, to.saturating_sub(from) as f64 / 1e3);
                    json!({"ph": "X", "name": name, "pid": process, "tid": thread, "ts": start_us, "dur": length_us})
                };
                let TimelineEntry { collective, entered_ns, done_ns, retries, .. } = **stay;
                let mut whole = slice(&timeline.collectives[collective], entered_ns, done_ns);
                whole["args"] = json!({"retries": retries});
                emit(whole)?;
                parts.iter().try_for_each(|&(phase, from, to)| emit(slice(phase.name(), from, to)))?;
            }
            threads += busy_until.len();
        }
    }
    out.write_all(b"\n]}\n")
}
