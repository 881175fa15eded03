//! The pictures of one run, sweep or capture, gathered for the page, the SVG file and the trace.

use std::fmt::Display;

use super::map::{Heat, Map};
use super::page::Page;
use super::svg::Figure;
use super::timeline::Timeline;
use super::{nodes, tiers};

/// What goes into each of the three files.
pub struct Pictures {
    pub page: Page,
    pub plots: Vec<(String, Figure)>,
    pub timelines: Vec<(String, Timeline)>,
}

impl Pictures {
    pub fn new(title: impl Display) -> Self {
        Self { page: Page::new(title), plots: Vec::new(), timelines: Vec::new() }
    }

    /// Adds a figure to both the page and the SVG file.
    pub fn plot(&mut self, heading: &str, figure: Figure) {
        self.page.figure(heading, &figure);
        self.plots.push((heading.into(), figure));
    }

    pub fn timeline(&mut self, heading: &str, timeline: Timeline) {
        if !timeline.bands.is_empty() {
            let (ranks, levels) = timeline.figures();
            self.plot(heading, ranks);
            levels.into_iter().for_each(|levels| self.plot("Queues, credits and slots", levels));
            self.timelines.push((heading.into(), timeline));
        }
    }

    /// Takes each group's name, and its tree as pairs of child and parent.
    pub fn trees(&mut self, map: &Map, mut trees: impl ExactSizeIterator<Item = (String, Vec<[usize; 2]>)>) {
        const MOST_TREES: usize = 4;
        let draw = if map.is_large() { tiers::tree } else { nodes::tree };
        for (group, edges) in trees.by_ref().take(MOST_TREES) {
            self.page.figure(format_args!("Aggregation tree of group {group}"), &draw(map, &edges));
        }
        if trees.len() > 0 {
            self.page.note(format_args!("The trees of {} more groups are left out.", trees.len()));
        }
    }

    /// `whose` follows each heading.
    pub fn loads(&mut self, whose: &str, map: &Map, heat: &Heat) {
        if map.links.iter().any(|link| link.bytes != [0, 0]) {
            let draw = if map.is_large() { tiers::loads } else { nodes::loads };
            self.page.figure(format_args!("Load on each link{whose}"), &draw(map, heat));
            self.page.figure(format_args!("Busiest links{whose}"), &map.busiest());
        }
    }
}
