//! A running fabric's status as text.

use std::io::{self, Write};

use genz_fabric::Span;
use genz_fabric::driver::{Faults, PortStats};
use genz_runtime::daemon::{LinkStatus, NodeStatus, State, Status};
use genz_runtime::ip::{INTERFACE, PREFIX_BITS};

use crate::output::table;

pub fn headline(out: &mut dyn Write, status: &Status) -> io::Result<()> {
    let Status { name, topology, driver, pid, .. } = status;
    let uptime = Span::from_ms(status.uptime_ns / 1_000_000);
    writeln!(out, "{name}: {topology} on {driver}, up for {uptime}, supervised by process {pid}")
}

/// What to say of a fabric that has just come up.
pub fn greeting(out: &mut dyn Write, status: &Status) -> io::Result<()> {
    let Status { name, topology, driver, .. } = status;
    writeln!(out, "{name} is up: {topology} on {driver}")?;
    let flag = if name == "default" { String::new() } else { format!(" --name {name}") };
    let mut addressed = status.nodes.iter().filter_map(|node| Some((node, node.ip?)));
    let first = addressed.clone().find(|(node, _)| node.state == State::Up);
    if let Some(((node, ip), (_, last))) = first.zip(addressed.next_back()) {
        writeln!(out, "each endpoint has the interface {INTERFACE}; {} is {ip}/{PREFIX_BITS}", node.name)?;
        writeln!(out, "  genz exec{flag} {} -- ping {last}", node.name)?;
    }
    no_ip(out, status)?;
    writeln!(out, "  genz status{flag}\n  genz down{flag}")
}

pub fn status(out: &mut dyn Write, status: &Status) -> io::Result<()> {
    headline(out, status)?;
    no_ip(out, status)?;
    if let Some(path) = &status.capture {
        writeln!(out, "capturing to {}", path.display())?;
    }
    let heading = ["node", "state", "ip", "rank", "pid", "sent", "received", "resent", "polls"];
    writeln!(out)?;
    table(out, 3, &heading, status.nodes.iter().map(node_row))?;
    let heading =
        ["link", "faults", "packets >", "packets <", "bytes", "lost", "queue drops", "kernel drops", "refused"];
    writeln!(out)?;
    table(out, 2, &heading, status.links.iter().map(link_row))?;
    let senders = status.links.iter().flat_map(|link| link.name.split('-').zip(&link.ends));
    senders.filter_map(|(node, sent)| sent.crc_warning(node)).try_for_each(|warning| writeln!(out, "{warning}"))?;

    writeln!(out, "{}", if status.groups.is_empty() { "\nno groups" } else { "" })?;
    for group in &status.groups {
        let accelerators = if group.accelerators.is_empty() { "none".to_owned() } else { group.accelerators.join(" ") };
        writeln!(out, "group {}: members {}; accelerators {accelerators}", group.id, group.members.join(" "))?;
    }
    status.recoveries.iter().try_for_each(|recovery| writeln!(out, "recovered: {recovery}"))?;
    status
        .nodes
        .iter()
        .try_for_each(|node| node.waits.iter().try_for_each(|wait| writeln!(out, "{}: {wait}", node.name)))
}

fn no_ip(out: &mut dyn Write, status: &Status) -> io::Result<()> {
    status.no_ip.iter().try_for_each(|why| writeln!(out, "endpoints have no IP interface: {why}"))
}

fn node_row(node: &NodeStatus) -> Vec<String> {
    let state = match node.state {
        State::Up => "up".to_owned(),
        State::Silent => "silent".to_owned(),
        State::Killed => "killed".to_owned(),
        State::Crashed => format!("crashed: {}", node.cause.as_deref().unwrap_or_default()),
        State::Elsewhere => "elsewhere".to_owned(),
    };
    let counts =
        node.counters.map(|counters| [counters.sent, counters.received, counters.retransmissions, counters.polls]);
    let [sent, received, resent, polls] = [0, 1, 2, 3].map(|at| cell(counts.map(|counts| counts[at])));
    vec![node.name.clone(), state, cell(node.ip), cell(node.rank), cell(node.pid), sent, received, resent, polls]
}

fn link_row(link: &LinkStatus) -> Vec<String> {
    let [forth, back] = link.ends;
    let mut both = forth;
    both += back;
    let PortStats { bytes, lost, dropped, kernel_drops, refused, .. } = both;
    let [forth, back, bytes, lost, dropped, kernel_drops, refused] =
        [forth.packets, back.packets, bytes, lost, dropped, kernel_drops, refused].map(|count| count.to_string());
    vec![link.name.clone(), faults(&link.faults), forth, back, bytes, lost, dropped, kernel_drops, refused]
}

fn faults(&Faults { loss, duplicate, reorder, corrupt, down }: &Faults) -> String {
    let chances = [("loss", loss), ("duplicate", duplicate), ("reorder", reorder), ("corrupt", corrupt)];
    let chances =
        chances.into_iter().filter(|&(_, chance)| chance > 0.0).map(|(name, chance)| format!("{name} {chance}"));
    let words: Vec<_> = down.then(|| "down".to_owned()).into_iter().chain(chances).collect();
    cell((!words.is_empty()).then(|| words.join(", ")))
}

fn cell(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}
