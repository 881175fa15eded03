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
        write!(out, "l{label}: ")?;
        write_operation(out, step)?;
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

fn write_operation(out: &mut impl Write, step: &Step) -> io::Result<()> {
    let or_any = |value: Option<u32>| value.map_or(-1, i64::from);
    match step.action {
        Action::Send { to, tag, from } => write!(out, "send {}b to {to} tag {tag}", from.len)?,
        Action::Recv { from, tag, into } => {
            write!(out, "recv {}b from {} tag {}", into.len, or_any(from), or_any(tag))?
        }
        Action::Calc(span) => write!(out, "calc {}", span.as_ns())?,
        Action::Combine { into, .. } => return writeln!(out, "calc 0 // combine {}b", into.len),
        Action::Copy { into, .. } => return writeln!(out, "calc 0 // copy {}b", into.len),
        Action::Multicast { from, .. } => return writeln!(out, "calc 0 // multicast {}b", from.len),
        Action::RecvMulticast { into, .. } => return writeln!(out, "calc 0 // receive a multicast of {}b", into.len),
    }
    for (name, value) in [("cpu", step.cpu), ("nic", step.nic)] {
        if value != 0 {
            write!(out, " {name} {value}")?;
        }
    }
    writeln!(out)
}
