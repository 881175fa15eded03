//! The topology, with the load on its links or an aggregation tree.

use std::collections::{BTreeMap, BTreeSet};
use std::f64::consts::TAU;

use super::plot::{self, Bar};
use super::svg::{self, Anchor, FAINT, Figure, INK, MUTED, PALETTE, Point, WIDTH};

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

impl Map {
    /// Colours each link by its busier direction.
    pub fn loads(&self) -> Figure {
        let layout = MapLayout::new(self);
        let most = self.links.iter().map(MapLink::load).max().unwrap_or(0).max(1) as f64;
        let colour = |load: u64| {
            if load == 0 { FAINT } else { HEAT[((load as f64 / most * 5.0).ceil() as usize).clamp(1, 5) - 1] }
        };
        let mut figure = Figure::default();
        let mut links: Vec<_> = self.links.iter().filter(|link| !layout.is_bundled(self, link.ends)).collect();
        links.sort_by_key(|link| link.load());
        let hidden = links.len().saturating_sub(MOST_LINKS);
        for link in &links[hidden..] {
            let width = layout.stroke * (1.0 + 1.5 * link.load() as f64 / most);
            layout.join(&mut figure, link.ends, width, colour(link.load()), &self.describe(link));
        }
        for (&switch, leaves) in &layout.bundles {
            let links = leaves.iter().map(|&(_, link)| &self.links[link]);
            let busiest = links.max_by_key(|link| link.load()).expect("a bundle has a link");
            let tip = format!("{} endpoints; the busiest is {}", leaves.len(), self.describe(busiest));
            layout.wedge(&mut figure, switch, colour(busiest.load()), &tip);
        }
        layout.draw_nodes(&mut figure, self, |_| true);
        let steps = (1..=5).map(|step| format!("up to {}", svg::size(most * f64::from(step) / 5.0)));
        figure.legend(MARGIN, [(FAINT, "idle".to_owned())].into_iter().chain(HEAT.into_iter().zip(steps)));
        figure.note(MARGIN, "A link has the colour of its busier direction. Squares are switches.");
        if !layout.bundles.is_empty() {
            figure.note(MARGIN, "A wedge stands for all the endpoints of a switch, and has the colour of the busiest.");
        }
        if hidden > 0 {
            figure.note(MARGIN, format_args!("The {hidden} least loaded links are left out."));
        }
        figure
    }

    /// Draws a tree, given as pairs of child and parent, over the bare topology.
    pub fn tree(&self, edges: &[[usize; 2]]) -> Figure {
        let layout = MapLayout::new(self);
        let mut figure = Figure::default();
        let links: Vec<_> = self.links.iter().filter(|link| !layout.is_bundled(self, link.ends)).collect();
        if links.len() <= MOST_LINKS {
            links.iter().for_each(|link| layout.join(&mut figure, link.ends, layout.stroke, FAINT, ""));
        }
        let on_tree: BTreeSet<_> = edges.iter().flatten().copied().collect();
        for (&switch, leaves) in &layout.bundles {
            let members = leaves.iter().filter(|(leaf, _)| on_tree.contains(leaf)).count();
            let colour = if members > 0 { PALETTE[5] } else { FAINT };
            layout.wedge(&mut figure, switch, colour, &format!("{members} members"));
        }
        for &ends in edges.iter().filter(|&&ends| !layout.is_bundled(self, ends)) {
            let [child, parent] = ends.map(|node| &self.nodes[node].name);
            layout.join(&mut figure, ends, (layout.stroke * 2.0).max(1.0), PALETTE[0], &format!("{child} → {parent}"));
        }
        let children: BTreeSet<_> = edges.iter().map(|&[child, _]| child).collect();
        for &root in on_tree.difference(&children) {
            figure.dot(layout.points[root], layout.radii[root] * 1.5 + 4.0, PALETTE[1], "the tree root");
        }
        layout.draw_nodes(&mut figure, self, |node| on_tree.contains(&node));
        figure.legend(
            MARGIN,
            [(PALETTE[0], "the tree"), (PALETTE[1], "its root"), (PALE, "not on it, or only relaying")],
        );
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
        plot::bars(directions.iter().take(8).map(bar))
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
const PALE: &str = "#b8c2cc";
const MARGIN: f64 = 24.0;
const INNER: f64 = WIDTH - 2.0 * MARGIN;
const MOST_LINKS: usize = 4000;
/// More endpoints than this in a row are drawn as one wedge for each switch.
const MOST_LEAVES: usize = 128;

/// Where everything goes.
struct MapLayout {
    points: Vec<Point>,
    radii: Vec<f64>,
    height: f64,
    stroke: f64,
    /// Whether a long link must bend to clear the nodes between its ends. It is the length of a short one.
    pitch: Option<f64>,
    /// The endpoints, with their links, of each switch that is drawn with a wedge.
    bundles: Leaves,
}

/// For each switch, the nodes that hang from it and their links.
type Leaves = BTreeMap<usize, Vec<(usize, usize)>>;

impl MapLayout {
    fn new(map: &Map) -> Self {
        let mut leaves = Leaves::new();
        for (index, link) in map.links.iter().enumerate() {
            match link.ends.map(|node| (node, map.nodes[node].is_switch)) {
                [(leaf, false), (switch, true)] | [(switch, true), (leaf, false)] => {
                    leaves.entry(switch).or_default().push((leaf, index))
                }
                _ => {}
            }
        }
        let switches: Vec<_> = (0..map.nodes.len()).filter(|&node| map.nodes[node].is_switch).collect();
        let (points, radii) = (vec![(MARGIN, MARGIN); map.nodes.len()], vec![0.0; map.nodes.len()]);
        let stroke = (24.0 / (map.links.len() as f64).sqrt()).clamp(0.4, 1.6);
        let mut layout = Self { points, radii, height: 0.0, stroke, pitch: None, bundles: Leaves::new() };
        match map.columns {
            Some(columns) => layout.in_grid(&switches, &leaves, columns),
            None if switches.len() > 2 && leaves.len() == switches.len() => layout.in_circle(&switches, &leaves),
            None => layout.in_layers(map, leaves),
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
            for &(leaf, _) in leaves.get(&switch).into_iter().flatten() {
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
            for (place, &(leaf, _)) in leaves[switch].iter().enumerate() {
                let turns = (nth as f64 - 0.5) * share + (place as f64 + 0.5) * each;
                self.put(leaf, at(turns, outer), outer * TAU * each * 0.4);
            }
        }
        self.height = 2.0 * (outer + MARGIN);
    }

    /// Endpoints at the bottom, and each switch as far up as it is from the nearest.
    fn in_layers(&mut self, map: &Map, leaves: Leaves) {
        let mut layers = vec![
            leaves.values().flatten().map(|&(leaf, _)| leaf).collect::<Vec<_>>(),
            leaves.keys().copied().collect(),
        ];
        let mut neighbours = vec![Vec::new(); map.nodes.len()];
        for &MapLink { ends: [a, b], .. } in &map.links {
            neighbours[a].push(b);
            neighbours[b].push(a);
        }
        let mut unplaced: BTreeSet<_> = (0..map.nodes.len()).collect();
        layers.iter().flatten().for_each(|node| _ = unplaced.remove(node));
        while !unplaced.is_empty() {
            let next = layers[layers.len() - 1].iter().flat_map(|&node| &neighbours[node]).copied();
            let mut layer: Vec<_> = next.filter(|node| unplaced.remove(node)).collect();
            if layer.is_empty() {
                layer.extend(std::mem::take(&mut unplaced));
            }
            layer.sort_unstable();
            layers.push(layer);
        }
        layers.retain(|layer| !layer.is_empty());
        let gap = (700.0 / layers.len() as f64).min(100.0);
        for (level, layer) in layers.iter().rev().enumerate() {
            let pitch = INNER / layer.len() as f64;
            for (nth, &node) in layer.iter().enumerate() {
                self.put(node, (MARGIN + (nth as f64 + 0.5) * pitch, MARGIN + 6.0 + level as f64 * gap), pitch * 0.42);
            }
        }
        self.height = 2.0 * MARGIN + 6.0 + layers.len().saturating_sub(1) as f64 * gap;
        if leaves.values().map(Vec::len).sum::<usize>() > MOST_LEAVES {
            self.bundles = leaves;
        }
    }

    fn put(&mut self, node: usize, point: Point, room: f64) {
        (self.points[node], self.radii[node]) = (point, room.clamp(0.8, 14.0));
    }

    fn is_bundled(&self, map: &Map, ends: [usize; 2]) -> bool {
        !self.bundles.is_empty() && ends.iter().any(|&node| !map.nodes[node].is_switch)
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

    fn wedge(&self, figure: &mut Figure, switch: usize, colour: &str, tip: &str) {
        let leaves = &self.bundles[&switch];
        let [(left, y), (right, _)] = [leaves[0], leaves[leaves.len() - 1]].map(|(leaf, _)| self.points[leaf]);
        figure.polygon(&[self.points[switch], (left - 0.3, y), (right + 0.3, y)], colour, tip);
    }

    fn draw_nodes(&self, figure: &mut Figure, map: &Map, strong: impl Fn(usize) -> bool) {
        for (node, place) in
            map.nodes.iter().enumerate().filter(|(_, place)| place.is_switch || self.bundles.is_empty())
        {
            let ((x, y), radius) = (self.points[node], self.radii[node]);
            if place.is_switch {
                let colour = if strong(node) { INK } else { PALE };
                figure.rect((x - radius, y - radius), (2.0 * radius, 2.0 * radius), colour, &place.name);
            } else {
                figure.dot((x, y), radius, if strong(node) { MUTED } else { PALE }, &place.name);
            }
            if radius >= 11.0 && place.name.chars().count() <= 4 {
                figure.text((x, y), Anchor::Middle, "white", &place.name);
            } else if radius >= 14.0 {
                figure.text((x, y + 22.0), Anchor::Middle, INK, svg::clipped(&place.name, 12));
            }
        }
        figure.height = self.height + 8.0;
    }
}
