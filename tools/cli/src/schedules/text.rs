//! Trees and tables for people to read.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io::{self, Write};

use genz_scenario::rank_list;
use genz_schedule::algorithms::multitree::{Operation, Row};

use super::subject::Subject;
use super::trees::{Description, MultiTree, Tree};
use crate::output::counted;

pub fn write(out: &mut dyn Write, subject: &Subject, phases: &[Description]) -> io::Result<()> {
    let (params, ranks) = (&subject.params, subject.plan.size());
    writeln!(out, "{} by {} among {}", params.kind, params.algorithm, counted(ranks.into(), "rank"))?;
    for description in phases {
        writeln!(out)?;
        if let Some(number) = description.phase {
            let brings = match &description.contributors[..] {
                [] => "hands on the result".to_owned(),
                ranks => format!("adds the data of {}", rank_list(ranks)),
            };
            writeln!(out, "phase {number}, among {}, {brings}", rank_list(&description.members))?;
        }
        if !description.accelerator_tree.is_empty() {
            // Members are ranks; the rest are accelerators.
            let links = description.accelerator_tree.iter().map(|(parent, child)| (parent, child));
            writeln!(out, "tree  {}", nested(&links.collect::<Vec<_>>(), "-").unwrap_or_default())?;
        }
        match &description.multitree {
            Some(multitree) => write_multitree(out, &description.members, multitree)?,
            None => (0..).zip(&description.trees).try_for_each(|(index, tree)| write_tree(out, index, tree))?,
        }
    }
    Ok(())
}

fn write_tree(out: &mut dyn Write, index: usize, tree: &Tree) -> io::Result<()> {
    writeln!(out, "tree {index}: {} bytes in {}", tree.bytes, counted(tree.pieces.into(), "piece"))?;
    for (name, links, inward_first) in [("reduce", &tree.reduce, true), ("forward", &tree.forward, false)] {
        let inward = || nested(&links.iter().map(|&(from, to)| (to, from)).collect::<Vec<_>>(), "<");
        let outward = || nested(links, ">");
        let drawn = if inward_first { inward() } else { outward().or_else(inward) };
        if !links.is_empty() {
            writeln!(out, "  {name:<8} {}", drawn.unwrap_or_else(|| pairs(links.iter().copied())))?;
        }
    }
    Ok(())
}

fn write_multitree(out: &mut dyn Write, members: &[u32], multitree: &MultiTree) -> io::Result<()> {
    writeln!(out, "{} in each of the reduce-scatter and the all-gather", counted(multitree.steps.into(), "step"))?;
    for (root, links) in members.iter().zip(&multitree.trees) {
        writeln!(out, "tree {root}")?;
        for step in links.chunk_by(|a, b| a.0 == b.0) {
            writeln!(out, "  step {:<3} {}", step[0].0, pairs(step.iter().map(|&(_, parent, child)| (parent, child))))?;
        }
    }
    for (rank, table) in members.iter().zip(&multitree.tables) {
        writeln!(out, "\ntable of rank {rank}")?;
        write_cells(out, ["op", "flow", "parent", "children", "step", "offset", "size"].map(String::from))?;
        table.iter().try_for_each(|row| write_cells(out, cells(row)))?;
    }
    Ok(())
}

fn cells(row: &Row) -> [String; 7] {
    let operation = match row.operation {
        Operation::Reduce => "reduce",
        Operation::Gather => "gather",
        Operation::Idle => "idle",
    };
    let or_dash = |text: Option<String>| text.filter(|text| !text.is_empty()).unwrap_or_else(|| "-".into());
    let rank = |rank: Option<u32>| or_dash(rank.map(|rank| rank.to_string()));
    let bytes = |bytes: usize| or_dash(row.flow.map(|_| bytes.to_string()));
    let children = or_dash(Some(row.children.iter().map(u32::to_string).collect::<Vec<_>>().join(",")));
    let step = row.step.to_string();
    [operation.into(), rank(row.flow), rank(row.parent), children, step, bytes(row.offset), bytes(row.size)]
}

fn write_cells(out: &mut dyn Write, [op, flow, parent, children, step, offset, size]: [String; 7]) -> io::Result<()> {
    writeln!(out, "  {op:<6} {flow:>5} {parent:>7}  {children:<12} {step:>5} {offset:>10} {size:>10}")
}

fn pairs(links: impl Iterator<Item = (u32, u32)>) -> String {
    links.map(|(from, to)| format!("{from}>{to}")).collect::<Vec<_>>().join(" ")
}

/// Parents and children as `0 > (1 > 3, 2)`, if they form one tree.
fn nested<T: Ord + Copy + Display>(links: &[(T, T)], arrow: &str) -> Option<String> {
    let mut children: BTreeMap<T, Vec<T>> = BTreeMap::new();
    links.iter().for_each(|&(parent, child)| children.entry(parent).or_default().push(child));
    let below: BTreeSet<T> = links.iter().map(|&(_, child)| child).collect();
    let tree_roots: Vec<T> = children.keys().copied().filter(|node| !below.contains(node)).collect();
    let (&[tree_root], true) = (&tree_roots[..], below.len() == links.len()) else { return None };
    Some(draw(tree_root, &children, arrow))
}

fn draw<T: Ord + Copy + Display>(mut node: T, children: &BTreeMap<T, Vec<T>>, arrow: &str) -> String {
    let mut text = node.to_string();
    // A chain is followed in a loop, since it can be as long as the group.
    while let Some(&[only]) = children.get(&node).map(Vec::as_slice) {
        text += &format!(" {arrow} {only}");
        node = only;
    }
    if let Some(several) = children.get(&node) {
        let branches: Vec<String> = several.iter().map(|&child| draw(child, children, arrow)).collect();
        text += &format!(" {arrow} ({})", branches.join(", "));
    }
    text
}
