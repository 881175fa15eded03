//! Failures and recoveries, as lines across a timeline with labels above it.

use super::axis::TimeAxis;
use crate::analysis::pictures::svg::{self, Anchor, Figure, INK, WIDTH};

/// The most rows of labels. A mark that finds no room in them has its words under the pointer.
const MOST_ROWS: usize = 4;
const ROW_HEIGHT: f64 = 16.0;
const MOST_LINES: usize = 200;

/// Something that happened at one moment.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    pub at_ns: u64,
    pub is_recovery: bool,
    pub words: String,
}

impl Mark {
    pub fn failure(at_ns: u64, words: String) -> Self {
        Self { at_ns, is_recovery: false, words }
    }

    pub fn cause_of(recovery: &genz_lab::report::Recovery) -> Self {
        Self::failure(recovery.failed_ns, format!("{} fails", recovery.cause))
    }

    pub fn recovery(recovery: &genz_lab::report::Recovery) -> Self {
        Self { at_ns: recovery.resumed_ns, is_recovery: true, words: format!("recovered from {}", recovery.cause) }
    }

    fn label(&self) -> String {
        format!("{} at {}", svg::clipped(&self.words, 40), svg::time(self.at_ns as f64))
    }
}

/// Writes the labels at the figure's top, and gives the height that they take.
pub fn draw_labels(figure: &mut Figure, axis: &TimeAxis, marks: &[Mark]) -> f64 {
    let mut rows: Vec<f64> = Vec::new();
    for mark in marks {
        let (label, x) = (mark.label(), axis.x(mark.at_ns));
        let width = svg::width(&label);
        let left = (x - width / 2.0).clamp(0.0, WIDTH - width);
        let row = rows.iter().position(|&taken| taken + 8.0 < left).unwrap_or(rows.len());
        if row < MOST_ROWS {
            rows.resize(rows.len().max(row + 1), 0.0);
            rows[row] = left + width;
            figure.text((left + width / 2.0, 8.0 + row as f64 * ROW_HEIGHT), Anchor::Middle, INK, label);
        }
    }
    rows.len() as f64 * ROW_HEIGHT
}

/// A failure is a solid line under a cross, and a recovery a dashed line under a dot.
pub fn draw_lines(figure: &mut Figure, axis: &TimeAxis, marks: &[Mark], (top, bottom): (f64, f64)) {
    for mark in marks.iter().take(MOST_LINES) {
        let (x, head) = (axis.x(mark.at_ns), top + 6.0);
        let (colour, dashes) = if mark.is_recovery { ("#00684c", "5 3") } else { (svg::ALARM, "none") };
        figure.line(&[(x, head), (x, bottom)], 3.5, "white", "");
        let stroke = format_args!(r#"stroke="{colour}" stroke-width="1.5" stroke-dasharray="{dashes}""#);
        figure.path(&format!("M{x:.1},{head}V{bottom}"), stroke, mark.label());
        figure.marker((x, head), if mark.is_recovery { svg::DOT } else { svg::CROSS }, colour, mark.label());
    }
}
