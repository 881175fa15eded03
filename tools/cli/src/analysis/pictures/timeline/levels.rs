//! Queue depth, credit stalls and slots in use, over a timeline's own axis.

use genz_lab::history::Levels;
use genz_wire::MAX_PACKET;

use super::axis::{COLUMNS, LEFT, RIGHT, TimeAxis};
use super::marks;
use super::model::Timeline;
use crate::analysis::pictures::svg::{self, Anchor, FAINT, Figure, INK, MUTED, PALETTE};

const HEIGHT: f64 = 56.0;

/// One of the levels.
pub struct Gauge {
    pub name: &'static str,
    pub read: fn(&Levels) -> u64,
    words: fn(f64) -> String,
    /// If it never passes this, there is nothing to see.
    floor: u64,
}

pub const GAUGES: [Gauge; 3] = [
    Gauge {
        name: "Queue depth at the fullest switch port",
        read: |levels| levels.queue_bytes,
        words: svg::size,
        floor: 4 * MAX_PACKET as u64,
    },
    Gauge { name: "Ports stalled for credit", read: |levels| levels.stalled_ports, words: svg::number, floor: 0 },
    Gauge {
        name: "Slots in use at the fullest accelerator",
        read: |levels| levels.slots,
        words: svg::number,
        floor: 0,
    },
];

impl Gauge {
    /// Its highest value, unless it has nothing to show.
    pub fn peak(&self, timeline: &Timeline) -> Option<u64> {
        timeline.levels.iter().map(|(_, levels)| (self.read)(levels)).max().filter(|&peak| peak > self.floor)
    }
}

/// A panel for each level that has something to show.
pub fn figure(timeline: &Timeline, axis: &TimeAxis) -> Option<Figure> {
    let panels = Vec::from_iter(GAUGES.iter().filter_map(|gauge| Some((gauge, gauge.peak(timeline)? as f64))));
    let (mut figure, bottom) = (Figure::default(), panels.len() as f64 * (HEIGHT + 32.0));
    axis.draw(&mut figure, bottom);
    for (nth, &(gauge, peak)) in panels.iter().enumerate() {
        let top = nth as f64 * (HEIGHT + 32.0) + 32.0;
        let mut columns = vec![0.0_f64; COLUMNS];
        let ends = timeline.levels.iter().skip(1).map(|&(at_ns, _)| at_ns).chain([u64::MAX]);
        for ((from_ns, levels), to_ns) in timeline.levels.iter().zip(ends) {
            let share = (gauge.read)(levels) as f64 / peak;
            axis.cover(*from_ns, to_ns).for_each(|(column, _)| columns[column] = columns[column].max(share));
        }
        for (y, value) in [(top, peak), (top + HEIGHT, 0.0)] {
            figure.line(&[(LEFT, y), (RIGHT, y)], 1.0, FAINT, "");
            figure.text((LEFT - 8.0, y), Anchor::End, MUTED, (gauge.words)(value));
        }
        figure.area((LEFT, top + HEIGHT), HEIGHT, &columns, PALETTE[0], gauge.name);
    }
    marks::draw_lines(&mut figure, axis, &timeline.marks, (0.0, bottom));
    axis.mark_folds(&mut figure, (0.0, bottom));
    for (nth, (gauge, _)) in panels.iter().enumerate() {
        figure.heading((LEFT, nth as f64 * (HEIGHT + 32.0) + 20.0), INK, gauge.name);
    }
    figure.note(LEFT, "Each column shows the peak in its stretch of time.");
    (!panels.is_empty()).then_some(figure)
}
