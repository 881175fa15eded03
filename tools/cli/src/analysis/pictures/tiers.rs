//! A fabric that is too large to draw node by node, as a strip for each tier of nodes and for the links between tiers.

use std::collections::{BTreeMap, BTreeSet};

use super::map::{Heat, Map, PALE, TREE_KEYS};
use super::svg::{self, Anchor, Figure, INK, Key, MUTED, PALETTE, WIDTH};

const LEFT: f64 = 64.0;
const RIGHT: f64 = WIDTH - 24.0;
/// In a longer strip, a cell stands for several nodes or links.
const MOST_CELLS: usize = 256;

/// One direction of a link: its bytes, its sender and its receiver.
type Direction = (u64, usize, usize);

/// Each direction of each link, between the tiers that it joins.
pub fn loads(map: &Map, heat: &Heat) -> Figure {
    let (tiers, mut tier_of) = (map.tiers(), vec![0; map.nodes.len()]);
    for (tier, nodes) in tiers.iter().enumerate() {
        nodes.iter().for_each(|&node| tier_of[node] = tier);
    }
    let mut strips = BTreeMap::<_, Vec<Direction>>::new();
    for link in &map.links {
        let [a, b] = link.ends;
        for (bytes, from, to) in [(link.bytes[0], a, b), (link.bytes[1], b, a)] {
            strips.entry((tier_of[from], tier_of[to])).or_default().push((bytes, from, to));
        }
    }
    let mut figure = Figure::default();
    for (tier, nodes) in tiers.iter().enumerate().rev() {
        draw_tier(&mut figure, describe(map, tier, nodes));
        let below = tier.wrapping_sub(1);
        for (name, way) in [("across", (tier, tier)), ("down", (tier, below)), ("up", (below, tier))] {
            let Some(directions) = strips.get_mut(&way) else { continue };
            // By the upper end, so that one switch's links lie together.
            directions.sort_by_key(|&(_, from, to)| if way.0 < way.1 { (to, from) } else { (from, to) });
            draw_links(&mut figure, map, heat, name, directions);
        }
    }
    figure.legend(LEFT, heat.keys());
    figure.note(
        LEFT,
        "Links are in the order of their upper ends. A cell that holds several has the colour of the busiest.",
    );
    figure
}

/// Which nodes of each tier are on a tree, given as pairs of child and parent.
pub fn tree(map: &Map, edges: &[[usize; 2]]) -> Figure {
    let on_tree = BTreeSet::from_iter(edges.iter().flatten().copied());
    let mut roots = on_tree.clone();
    let mut fan_ins = BTreeMap::<usize, usize>::new();
    for &[child, parent] in edges {
        roots.remove(&child);
        *fan_ins.entry(parent).or_default() += 1;
    }
    let mut figure = Figure::default();
    for (tier, nodes) in map.tiers().iter().enumerate().rev() {
        draw_tier(&mut figure, describe(map, tier, nodes));
        draw_strip(&mut figure, "", nodes, |cell| {
            let node =
                *cell.iter().max_by_key(|node| (roots.contains(node), on_tree.contains(node))).unwrap_or(&cell[0]);
            let colour =
                [(&roots, PALETTE[1]), (&on_tree, PALETTE[0])].into_iter().find(|(set, _)| set.contains(&node));
            (colour.map_or(PALE, |(_, colour)| colour), map.nodes[node].name.clone())
        });
        let mut words = format!("{} on the tree", nodes.iter().filter(|node| on_tree.contains(node)).count());
        if let Some(most) = nodes.iter().filter_map(|node| fan_ins.get(node)).max() {
            words += &format!(", with up to {most} children");
        }
        if let Some(&root) = nodes.iter().find(|node| roots.contains(node)) {
            words += &format!("; the root is {}", svg::clipped(&map.nodes[root].name, 20));
        }
        figure.note(LEFT, words);
    }
    figure.legend(LEFT, TREE_KEYS.map(|(colour, name)| (Key::Fill(colour), name)));
    figure
}

fn describe(map: &Map, tier: usize, nodes: &[usize]) -> String {
    let [first, last] = [nodes.iter().min(), nodes.iter().max()]
        .map(|node| svg::clipped(&map.nodes[node.map_or(0, |&it| it)].name, 20));
    match (tier, nodes.len()) {
        (0, count) => format!("{count} endpoints, {first} to {last}"),
        (_, 1) => format!("Tier {tier}: 1 switch, {first}"),
        (_, count) => format!("Tier {tier}: {count} switches, {first} to {last}"),
    }
}

fn draw_tier(figure: &mut Figure, words: String) {
    figure.rect((LEFT, figure.height + 6.0), (RIGHT - LEFT, 22.0), INK, "");
    figure.text(((LEFT + RIGHT) / 2.0, figure.height + 17.0), Anchor::Middle, "white", words);
    figure.height += 32.0;
}

fn draw_links(figure: &mut Figure, map: &Map, heat: &Heat, name: &str, directions: &[Direction]) {
    let busiest = |some: &[Direction]| some.iter().rev().max_by_key(|it| it.0).copied().unwrap_or_default();
    let words = |(bytes, from, to): Direction| {
        let [from, to] = [from, to].map(|node| svg::clipped(&map.nodes[node].name, 16));
        format!("{from} → {to}, {}", svg::size(bytes as f64))
    };
    draw_strip(figure, name, directions, |cell| (heat.colour(busiest(cell).0), words(busiest(cell))));
    let (all, used) = (directions.len(), directions.iter().filter(|it| it.0 > 0).count());
    let mean = directions.iter().map(|it| it.0 as f64).sum::<f64>() / used.max(1) as f64;
    match used {
        0 => figure.note(LEFT, format_args!("All {all} are idle")),
        _ => figure.note(
            LEFT,
            format_args!(
                "{used} of {all} in use, {} on average; the busiest is {}",
                svg::size(mean),
                words(busiest(directions))
            ),
        ),
    }
}

/// `style` gives a cell's colour and its words.
fn draw_strip<T>(figure: &mut Figure, name: &str, items: &[T], style: impl Fn(&[T]) -> (&'static str, String)) {
    let (top, each) = (figure.height + 2.0, items.len().div_ceil(MOST_CELLS).max(1));
    let pitch = (RIGHT - LEFT) / items.len() as f64;
    for (nth, cell) in items.chunks(each).enumerate() {
        let ((colour, tip), width) = (style(cell), pitch * cell.len() as f64);
        // Narrow cells overlap a little, or their edges would show as stripes.
        let width = if width >= 6.0 { width - 1.0 } else { width + 0.6 };
        figure.rect((LEFT + (nth * each) as f64 * pitch, top), (width, 20.0), colour, tip);
    }
    if !name.is_empty() {
        figure.text((LEFT - 8.0, top + 10.0), Anchor::End, MUTED, name);
    }
    figure.height += 24.0;
}
