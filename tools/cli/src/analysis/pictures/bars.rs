//! Bar charts.

use super::svg::{self, Anchor, Figure, INK, PALETTE, WIDTH};

/// A bar's name, its length, and that length in words.
pub type Bar = (String, f64, String);

pub fn bars(bars: impl Iterator<Item = Bar>) -> Figure {
    let bars: Vec<_> = bars.collect();
    let left = 16.0 + bars.iter().map(|(name, ..)| svg::width(&svg::clipped(name, 50))).fold(0.0, f64::max);
    let longest = bars.iter().map(|bar| bar.1).fold(f64::MIN_POSITIVE, f64::max);
    let mut figure = Figure::default();
    for (name, value, words) in &bars {
        let (y, length) = (figure.height, (value / longest * (WIDTH - left - 260.0)).max(1.0));
        figure.text((left - 8.0, y + 11.0), Anchor::End, INK, svg::clipped(name, 50));
        figure.rect((left, y + 3.0), (length, 16.0), PALETTE[0], name);
        figure.text((left + length + 6.0, y + 11.0), Anchor::Start, INK, words);
        figure.height += 22.0;
    }
    figure
}
