//! Timelines in the JSON Trace Event format, which Perfetto and Chrome's trace viewer open.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::{Value, json};

use super::timeline::{Activity, GAUGES, Interval, Phase, Timeline};

/// A slice at the top of its thread, with the phases that nest in it.
struct Slice {
    name: String,
    from_ns: u64,
    to_ns: u64,
    args: Value,
    phases: Vec<Phase>,
}

/// Writes each timeline as a process, with a thread for each rank, one for the critical path, and counters.
pub fn write(out: &mut dyn Write, timelines: &[(&str, &Timeline)]) -> io::Result<()> {
    out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    let mut separator = "";
    for (process, (name, timeline)) in (1..).zip(timelines) {
        let mut emit = |mut event: Value| {
            event["pid"] = json!(process);
            write!(out, "{}\n{event}", std::mem::replace(&mut separator, ","))
        };
        emit(json!({"ph": "M", "name": "process_name", "args": {"name": name}}))?;
        let mut threads = 0;
        for (row, slices) in slices(timeline) {
            let name = timeline.rows.get(row).map_or("critical path", String::as_str);
            threads += write_row(&mut emit, name, threads, slices)?;
        }
        for mark in &timeline.marks {
            emit(json!({"ph": "i", "s": "p", "name": mark.words, "tid": 1, "ts": microseconds(mark.at_ns)}))?;
        }
        for gauge in GAUGES.iter().filter(|gauge| gauge.peak(timeline).is_some()) {
            for (at_ns, levels) in &timeline.levels {
                let args = json!({"value": (gauge.read)(levels)});
                emit(json!({"ph": "C", "name": gauge.name, "ts": microseconds(*at_ns), "args": args}))?;
            }
        }
    }
    out.write_all(b"\n]}\n")
}

/// By row. The critical path comes after the last.
fn slices(timeline: &Timeline) -> BTreeMap<usize, Vec<Slice>> {
    let mut rows = BTreeMap::<usize, Vec<Slice>>::new();
    let mut add = |row, name: &str, (from_ns, to_ns), args, phases| {
        rows.entry(row).or_default().push(Slice { name: name.into(), from_ns, to_ns, args, phases });
    };
    for band in &timeline.bands {
        for (stay, phases) in band.stays.iter().zip(band.phases()) {
            let args = json!({"retries": stay.retries});
            add(stay.row, &band.collectives[stay.collective], (stay.entered_ns, stay.done_ns), args, phases);
            if let Some((activity, from_ns, to_ns)) = stay.computation().filter(|_| band.summary.is_empty()) {
                add(stay.row, activity.name(), (from_ns, to_ns), json!({}), Vec::new());
            }
        }
        for &Interval { row, activity, from_ns, to_ns, share, .. } in &band.summary {
            let name = if activity == Activity::Running { "exposed communication" } else { activity.name() };
            add(row, name, (from_ns, to_ns), json!({"share of this time": share}), Vec::new());
        }
        for leg in &band.path {
            add(timeline.rows.len(), &timeline.rows[leg.row], (leg.from_ns, leg.to_ns), json!({}), Vec::new());
        }
    }
    rows
}

/// Slices on one thread must nest, so those that are open at once get a thread each. Gives how many that took.
fn write_row(
    emit: &mut impl FnMut(Value) -> io::Result<()>,
    row: &str,
    threads_before: usize,
    mut slices: Vec<Slice>,
) -> io::Result<usize> {
    slices.sort_by_key(|slice| (slice.from_ns, slice.to_ns));
    let mut busy_until: Vec<u64> = Vec::new();
    for Slice { name, from_ns, to_ns, args, phases } in slices {
        let track = busy_until.iter().position(|&until| until <= from_ns).unwrap_or(busy_until.len());
        let thread = threads_before + track + 1;
        if track == busy_until.len() {
            busy_until.push(0);
            emit(json!({"ph": "M", "name": "thread_name", "tid": thread, "args": {"name": row}}))?;
        }
        busy_until[track] = to_ns;
        let event = |name: &str, from_ns: u64, to_ns: u64| {
            let [start, length] = [from_ns, to_ns.saturating_sub(from_ns)].map(microseconds);
            json!({"ph": "X", "name": name, "tid": thread, "ts": start, "dur": length})
        };
        let mut whole = event(&name, from_ns, to_ns);
        whole["args"] = args;
        emit(whole)?;
        phases.iter().try_for_each(|&(activity, from_ns, to_ns)| emit(event(activity.name(), from_ns, to_ns)))?;
    }
    Ok(busy_until.len())
}

/// Perfetto multiplies `ts` and `dur` by 1,000 and truncates each. The nearest float may be just short, and so lose a
/// nanosecond, after which a slice ends outside its parent. Two floats further up it cannot be short, even for
/// a JSON reader that does not round exactly.
fn microseconds(ns: u64) -> f64 {
    let nearest = ns as f64 / 1e3;
    if ns.is_multiple_of(125) { nearest } else { f64::from_bits(nearest.to_bits() + 2) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_survive_truncation_whether_read_whole_in_two_parts_or_roughly() {
        for ns in [0, 133_380_000, 86_400_000_000_000].into_iter().flat_map(|from| from..from + 20_000) {
            let text = json!(microseconds(ns)).to_string();
            let truncated = |text: &str| (text.parse::<f64>().unwrap() * 1e3) as u64;
            let (whole, fraction) = text.split_at(text.find('.').unwrap());
            let roughly = (serde_json::from_str::<f64>(&text).unwrap() * 1e3) as u64;
            assert_eq!([truncated(&text), truncated(whole) + truncated(fraction), roughly], [ns; 3], "{text}");
        }
    }
}
