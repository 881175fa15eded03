//! The topology, with the load on its links or an aggregation tree.

use std::collections::{BTreeMap, BTreeSet};
use std::f64::consts::TAU;

use super::bars::{Bar, bars};
use super::svg::{self, Anchor, FAINT, Figure, INK, Key, MUTED, PALETTE, Point, WIDTH};
use super::tiers;

/// Switches, what hangs from them, and the bytes that crossed each link.
#[derive(Clone, Debug, Default)]
pub struct Map {
    pub nodes: Vec<MapNode>,
    pub links: Vec<MapLink>,
    /// If the switches form a mesh or a torus, how many are in a row.
    pub columns: Option<usize>,
}

/// A node. An accelerator inside its switch is not one of its own.
#[derive(Clone, Debug)]
pub struct MapNode {
    pub name: String,
    pub is_switch: bool,
}

/// A link.
#[derive(Clone, Copy, Debug)]
pub struct MapLink {
    pub ends: [usize; 2],
    /// Sent from each end.
    pub bytes: [u64; 2],
}

/// Colours for loads, in five steps up to the highest. They darken, so that they keep their order in grey.
pub struct Heat {
    most: f64,
}

impl Heat {
    /// One scale for all these maps, so that they can be compared.
    pub fn of<'a>(maps: impl IntoIterator<Item = &'a Map>) -> Self {
        Self { most: maps.into_iter().flat_map(|map| &map.links).map(MapLink::load).fold(1, u64::max) as f64 }
    }

    pub fn colour(&self, load: u64) -> &'static str {
        if load == 0 { FAINT } else { HEAT[((load as f64 / self.most * 5.0).ceil() as usize).clamp(1, 5) - 1] }
    }

    pub fn keys(&self) -> impl Iterator<Item = (Key, String)> {
        let steps = (1..=5).map(|step| format!("up to {}", svg::size(self.most * f64::from(step) / 5.0)));
        [(Key::Fill(FAINT), "idle".to_owned())].into_iter().chain(HEAT.map(Key::Fill).into_iter().zip(steps))
    }
}

impl Map {
    /// Colours each link by its busier direction.
    pub fn loads(&self, heat: &Heat) -> Figure {
        if self.is_large() {
            return tiers::loads(self, heat);
        }
        let (layout, mut figure) = (MapLayout::new(self), Figure::default());
        let mut links = Vec::from_iter(&self.links);
        links.sort_by_key(|link| link.load());
        for link in links {
            let width = layout.stroke * (1.0 + 1.5 * link.load() as f64 / heat.most);
            layout.join(&mut figure, link.ends, width, heat.colour(link.load()), &self.describe(link));
        }
        layout.draw_nodes(&mut figure, self, |_| true);
        figure.legend(MARGIN, heat.keys());
        figure.note(MARGIN, "A link has the colour of its busier direction. Squares are switches.");
        figure
    }

    /// Draws a tree, given as pairs of child and parent, over the bare topology.
    pub fn tree(&self, edges: &[[usize; 2]]) -> Figure {
        if self.is_large() {
            return tiers::tree(self, edges);
        }
        let (layout, mut figure) = (MapLayout::new(self), Figure::default());
        self.links.iter().for_each(|link| layout.join(&mut figure, link.ends, layout.stroke, FAINT, ""));
        let on_tree: BTreeSet<_> = edges.iter().flatten().copied().collect();
        for &ends in edges {
            let [child, parent] = ends.map(|node| &self.nodes[node].name);
            layout.join(&mut figure, ends, (layout.stroke * 2.0).max(1.0), PALETTE[0], &format!("{child} → {parent}"));
        }
        let children: BTreeSet<_> = edges.iter().map(|&[child, _]| child).collect();
        for &root in on_tree.difference(&children) {
            figure.dot(layout.points[root], layout.radii[root] * 1.5 + 4.0, PALETTE[1], "the tree root");
        }
        layout.draw_nodes(&mut figure, self, |node| on_tree.contains(&node));
        figure.legend(MARGIN, TREE_KEYS.map(|(colour, name)| (Key::Fill(colour), name)));
        figure
    }

    /// The directions that carried most.
    pub fn busiest(&self) -> Figure {
        let both = |&MapLink { ends: [a, b], bytes }: &MapLink| [(bytes[0], a, b), (bytes[1], b, a)];
        let mut directions: Vec<_> = self.links.iter().flat_map(both).filter(|&(bytes, ..)| bytes > 0).collect();
        directions.sort_by_key(|&(bytes, ..)| std::cmp::Reverse(bytes));
        let bar = |&(bytes, from, to): &(u64, usize, usize)| -> Bar {
            (format!("{} → {}", self.nodes[from].name, self.nodes[to].name), bytes as f64, svg::size(bytes as f64))
        };
        bars(directions.iter().take(8).map(bar))
    }

    /// Endpoints first, and then each switch as far up as it is from the nearest.
    pub fn tiers(&self) -> Vec<Vec<usize>> {
        let mut neighbours = vec![Vec::new(); self.nodes.len()];
        for &MapLink { ends: [a, b], .. } in &self.links {
            neighbours[a].push(b);
            neighbours[b].push(a);
        }
        let (mut unplaced, mut tier): (BTreeSet<_>, BTreeSet<_>) =
            (0..self.nodes.len()).partition(|&node| self.nodes[node].is_switch);
        let mut tiers = Vec::new();
        while !(tier.is_empty() && unplaced.is_empty()) {
            if tier.is_empty() {
                tier = std::mem::take(&mut unplaced);
            }
            let next =
                tier.iter().flat_map(|&node| &neighbours[node]).copied().filter(|node| unplaced.remove(node)).collect();
            tiers.push(Vec::from_iter(std::mem::replace(&mut tier, next)));
        }
        // Each endpoint goes under its first switch.
        tiers.iter_mut().take(1).for_each(|ends| ends.sort_by_key(|&node| neighbours[node].iter().min()));
        tiers
    }

    /// A grid's links are short and do not cross, so it stays legible for longer.
    fn is_large(&self) -> bool {
        match self.columns {
            Some(_) => self.links.len() > MOST_GRID_LINKS,
            None => {
                self.links.len() > MOST_LINKS || self.nodes.iter().filter(|it| !it.is_switch).count() > MOST_ENDPOINTS
            }
        }
    }

    fn describe(&self, link: &MapLink) -> String {
        let ([a, b], [there, back]) =
            (link.ends.map(|node| &self.nodes[node].name), link.bytes.map(|bytes| svg::size(bytes as f64)));
        format!("{a} → {b}: {there}, and {back} back")
    }
}

impl MapLink {
    fn load(&self) -> u64 {
        self.bytes[0].max(self.bytes[1])
    }
}

const HEAT: [&str; 5] = ["#fdd49e", "#fdae6b", "#f16913", "#cb2b1d", "#7f0000"];
pub const PALE: &str = "#b8c2cc";
pub const TREE_KEYS: [(&str, &str); 3] =
    [(PALETTE[0], "the tree"), (PALETTE[1], "its root"), (PALE, "not on it, or only relaying")];
const MARGIN: f64 = 24.0;
const INNER: f64 = WIDTH - 2.0 * MARGIN;
/// Among so few, there is room to write a name under its node.
const FEW_NODES: usize = 14;
/// A fabric with more than these is drawn by tier.
const MOST_ENDPOINTS: usize = 128;
const MOST_LINKS: usize = 512;
const MOST_GRID_LINKS: usize = 4000;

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
