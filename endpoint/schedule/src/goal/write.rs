//! Schedules as GOAL text, a rank at a time so that a large group need not be held in memory.

use std::io::{self, Write};

use crate::{Action, Schedule, Step};

/// Writes the line with which a file begins.
pub fn write_header(out: &mut impl Write, ranks: u32) -> io::Result<()> {
    writeln!(out, "num_ranks {ranks}")
}

/// Writes one rank's block.
///
/// What GOAL cannot say becomes `calc 0` with a comment, so that dependencies through it survive: combining, copying
/// and multicast. It has no OR either, so a step waits for the first alternative that is sure to complete.
pub fn write_rank(out: &mut impl Write, rank: u32, schedule: &Schedule) -> io::Result<()> {
    writeln!(out, "\nrank {rank} {{")?;
    for (label, step) in (1..).zip(&schedule.steps) {
        write_operation(out, label, step)?;
    }
    for (label, step) in (1..).zip(&schedule.steps) {
        let certain = step.any.iter().find(|&&other| !schedule.steps[other as usize].optional);
        for other in step.all.iter().chain(certain) {
            writeln!(out, "l{label} requires l{}", other + 1)?;
        }
        for other in &step.started {
            writeln!(out, "l{label} irequires l{}", other + 1)?;
        }
    }
    writeln!(out, "}}")
}

fn write_operation(out: &mut impl Write, label: usize, step: &Step) -> io::Result<()> {
    let or_any = |value: Option<u32>| value.map_or(-1, i64::from);
    // LogGOPSim takes a comment only between two statements.
    let mut stand_in = |what: &str, len: usize| writeln!(out, "// {what} {len}b\nl{label}: calc 0");
    match step.action {
        Action::Combine { into, .. } => return stand_in("combine", into.len),
        Action::Copy { into, .. } => return stand_in("copy", into.len),
        Action::AllReduce { into, .. } => return stand_in("all-reduce on accelerators", into.len),
        Action::Multicast { from, .. } => return stand_in("multicast", from.len),
        Action::RecvMulticast { into, .. } => return stand_in("receive a multicast of", into.len),
        Action::Send { to, tag, from } => write!(out, "l{label}: send {}b to {to} tag {tag}", from.len)?,
        Action::Recv { from, tag, into } => {
            write!(out, "l{label}: recv {}b from {} tag {}", into.len, or_any(from), or_any(tag))?
        }
        Action::Calc(span) => write!(out, "l{label}: calc {}", span.as_ns())?,
    }
    let nic = if matches!(step.action, Action::Calc(_)) { 0 } else { step.nic };
    for (name, value) in [("cpu", step.cpu), ("nic", nic)] {
        if value != 0 {
            write!(out, " {name} {value}")?;
        }
    }
    writeln!(out)
}
