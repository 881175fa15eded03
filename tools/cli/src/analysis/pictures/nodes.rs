//! A fabric drawn node by node, with the load on its links or an aggregation tree.

use std::collections::{BTreeMap, BTreeSet};
use std::f64::consts::TAU;

use super::map::{Heat, Map, MapLink, PALE, TREE_KEYS};
use super::svg::{self, Anchor, FAINT, Figure, INK, Key, MUTED, PALETTE, Point, WIDTH};

const MARGIN: f64 = 24.0;
const INNER: f64 = WIDTH - 2.0 * MARGIN;
/// Among so few, there is room to write a name under its node.
const FEW_NODES: usize = 14;

/// Colours each link by its busier direction.
pub fn loads(map: &Map, heat: &Heat) -> Figure {
    let (layout, mut figure) = (MapLayout::new(map), Figure::default());
    let mut links = Vec::from_iter(&map.links);
    links.sort_by_key(|link| link.load());
    for link in links {
        let width = layout.stroke * (1.0 + 1.5 * link.load() as f64 / heat.most);
        layout.join(&mut figure, link.ends, width, heat.colour(link.load()), &describe(map, link));
    }
    layout.draw_nodes(&mut figure, map, |_| true);
    figure.legend(MARGIN, heat.keys());
    figure.note(MARGIN, "A link has the colour of its busier direction. Squares are switches.");
    figure
}

/// Draws a tree, given as pairs of child and parent, over the bare topology.
pub fn tree(map: &Map, edges: &[[usize; 2]]) -> Figure {
    let (layout, mut figure) = (MapLayout::new(map), Figure::default());
    map.links.iter().for_each(|link| layout.join(&mut figure, link.ends, layout.stroke, FAINT, ""));
    let on_tree: BTreeSet<_> = edges.iter().flatten().copied().collect();
    for &ends in edges {
        let [child, parent] = ends.map(|node| &map.nodes[node].name);
        layout.join(&mut figure, ends, (layout.stroke * 2.0).max(1.0), PALETTE[0], &format!("{child} → {parent}"));
    }
    let children: BTreeSet<_> = edges.iter().map(|&[child, _]| child).collect();
    for &root in on_tree.difference(&children) {
        figure.dot(layout.points[root], layout.radii[root] * 1.5 + 4.0, PALETTE[1], "the tree root");
    }
    layout.draw_nodes(&mut figure, map, |node| on_tree.contains(&node));
    figure.legend(MARGIN, TREE_KEYS.map(|(colour, name)| (Key::Fill(colour), name)));
    figure
}

fn describe(map: &Map, link: &MapLink) -> String {
    let ([a, b], [there, back]) =
        (link.ends.map(|node| &map.nodes[node].name), link.bytes.map(|bytes| svg::size(bytes as f64)));
    format!("{a} → {b}: {there}, and {back} back")
}

/// Where everything goes.
struct MapLayout {
    points: Vec<Point>,
    radii: Vec<f64>,
    height: f64,
    stroke: f64,
    /// Whether a long link must bend to clear the nodes between its ends. It is the length of a short one.
    pitch: Option<f64>,
}

/// For each switch, the nodes that hang from it.
type Leaves = BTreeMap<usize, Vec<usize>>;

impl MapLayout {
    fn new(map: &Map) -> Self {
        let mut leaves = Leaves::new();
        for link in &map.links {
            match link.ends.map(|node| (node, map.nodes[node].is_switch)) {
                [(leaf, false), (switch, true)] | [(switch, true), (leaf, false)] => {
                    leaves.entry(switch).or_default().push(leaf)
                }
                _ => {}
            }
        }
        let switches: Vec<_> = (0..map.nodes.len()).filter(|&node| map.nodes[node].is_switch).collect();
        let (points, radii) = (vec![(MARGIN, MARGIN); map.nodes.len()], vec![0.0; map.nodes.len()]);
        let stroke = (24.0 / (map.links.len() as f64).sqrt()).clamp(0.4, 1.6);
        let mut layout = Self { points, radii, height: 0.0, stroke, pitch: None };
        let is_multihomed = leaves.values().map(Vec::len).sum::<usize>() > map.nodes.len() - switches.len();
        match map.columns {
            Some(columns) => layout.in_grid(&switches, &leaves, columns),
            None if switches.len() > 2 && leaves.len() == switches.len() && !is_multihomed => {
                layout.in_circle(&switches, &leaves)
            }
            None => layout.in_tiers(&map.tiers()),
        }
        layout
    }

    fn in_grid(&mut self, switches: &[usize], leaves: &Leaves, columns: usize) {
        let rows = switches.len().div_ceil(columns);
        let pitch = (INNER / columns as f64).min(760.0 / rows as f64).min(110.0);
        let left = (WIDTH - pitch * (columns as f64 - 0.65)) / 2.0;
        for (nth, &switch) in switches.iter().enumerate() {
            let (x, y) = (left + (nth % columns) as f64 * pitch, MARGIN + (nth / columns) as f64 * pitch);
            self.put(switch, (x, y), pitch * 0.15);
            for &leaf in leaves.get(&switch).into_iter().flatten() {
                self.put(leaf, (x + pitch * 0.4, y + pitch * 0.4), pitch * 0.13);
            }
        }
        (self.height, self.pitch) = (2.0 * MARGIN + (rows as f64 - 0.5) * pitch, Some(pitch));
    }

    fn in_circle(&mut self, switches: &[usize], leaves: &Leaves) {
        let outer = (60.0 + 14.0 * switches.len() as f64).clamp(150.0, 330.0);
        let at = |turns: f64, radius: f64| {
            (WIDTH / 2.0 + radius * (turns * TAU).sin(), MARGIN + outer - radius * (turns * TAU).cos())
        };
        let share = 1.0 / switches.len() as f64;
        for (nth, switch) in switches.iter().enumerate() {
            self.put(*switch, at(nth as f64 * share, outer - 55.0), (outer - 55.0) * TAU * share * 0.3);
            let each = share / leaves[switch].len() as f64;
            for (place, &leaf) in leaves[switch].iter().enumerate() {
                let turns = (nth as f64 - 0.5) * share + (place as f64 + 0.5) * each;
                self.put(leaf, at(turns, outer), outer * TAU * each * 0.4);
            }
        }
        self.height = 2.0 * (outer + MARGIN);
    }

    fn in_tiers(&mut self, tiers: &[Vec<usize>]) {
        let gap = (700.0 / tiers.len() as f64).min(100.0);
        for (level, tier) in tiers.iter().rev().enumerate() {
            let pitch = INNER / tier.len() as f64;
            for (nth, &node) in tier.iter().enumerate() {
                let point = (MARGIN + (nth as f64 + 0.5) * pitch, MARGIN + 6.0 + level as f64 * gap);
                self.put(node, point, pitch.min(gap) * 0.42);
            }
        }
        self.height = 2.0 * MARGIN + 6.0 + tiers.len().saturating_sub(1) as f64 * gap;
    }

    fn put(&mut self, node: usize, point: Point, room: f64) {
        (self.points[node], self.radii[node]) = (point, room.clamp(0.8, 14.0));
    }

    fn join(&self, figure: &mut Figure, ends: [usize; 2], width: f64, colour: &str, tip: &str) {
        let [(x, y), (to_x, to_y)] = ends.map(|node| self.points[node]);
        let bend = match self.pitch {
            Some(pitch) if (to_x - x).hypot(to_y - y) > 1.5 * pitch => (pitch * 0.5).min(40.0),
            None if y == to_y => 40.0,
            _ => return figure.line(&[(x, y), (to_x, to_y)], width, colour, tip),
        };
        let (via_x, via_y) =
            if y == to_y { ((x + to_x) / 2.0, y - bend) } else { ((x + to_x) / 2.0 - bend, (y + to_y) / 2.0) };
        let data = format!("M{x:.1},{y:.1} Q{via_x:.1},{via_y:.1} {to_x:.1},{to_y:.1}");
        figure.path(&data, format_args!(r#"stroke="{colour}" stroke-width="{width:.1}""#), tip);
    }

    fn draw_nodes(&self, figure: &mut Figure, map: &Map, strong: impl Fn(usize) -> bool) {
        for (node, place) in map.nodes.iter().enumerate() {
            let ((x, y), radius) = (self.points[node], self.radii[node]);
            if place.is_switch {
                let colour = if strong(node) { INK } else { PALE };
                figure.rect((x - radius, y - radius), (2.0 * radius, 2.0 * radius), colour, &place.name);
            } else {
                figure.dot((x, y), radius, if strong(node) { MUTED } else { PALE }, &place.name);
            }
            // Any other name is under the pointer.
            if svg::width(&place.name) <= 2.0 * radius {
                figure.text((x, y), Anchor::Middle, "white", &place.name);
            } else if radius >= 14.0 && map.nodes.len() <= FEW_NODES {
                figure.text((x, y + 22.0), Anchor::Middle, INK, svg::clipped(&place.name, 8));
            }
        }
        figure.height = self.height + 8.0;
    }
}
