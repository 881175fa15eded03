//! A topology as its pictures need it: nodes, links, and the load on each link.

use std::collections::BTreeSet;

use super::bars::{Bar, bars};
use super::svg::{self, FAINT, Figure, Key, PALETTE};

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
    pub most: f64,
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
    /// A grid's links are short and do not cross, so it stays legible for longer.
    pub fn is_large(&self) -> bool {
        match self.columns {
            Some(_) => self.links.len() > MOST_GRID_LINKS,
            None => {
                self.links.len() > MOST_LINKS || self.nodes.iter().filter(|it| !it.is_switch).count() > MOST_ENDPOINTS
            }
        }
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
}

impl MapLink {
    pub fn load(&self) -> u64 {
        self.bytes[0].max(self.bytes[1])
    }
}

const HEAT: [&str; 5] = ["#fdd49e", "#fdae6b", "#f16913", "#cb2b1d", "#7f0000"];
pub const PALE: &str = "#b8c2cc";
pub const TREE_KEYS: [(&str, &str); 3] =
    [(PALETTE[0], "the tree"), (PALETTE[1], "its root"), (PALE, "not on it, or only relaying")];
/// A fabric with more than these is drawn by tier.
const MOST_ENDPOINTS: usize = 128;
const MOST_LINKS: usize = 512;
const MOST_GRID_LINKS: usize = 4000;
