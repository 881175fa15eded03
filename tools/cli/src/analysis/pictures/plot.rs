//! Charts: bars, and the curves of a sweep.

use super::svg::{self, Anchor, FAINT, Figure, INK, MUTED, PALETTE, WIDTH};

/// One measured size of one curve.
#[derive(Clone, Debug)]
pub struct SweepPoint {
    /// The curve's name: the algorithm, and whatever else varies.
    pub series: String,
    /// The size of the collective.
    pub bytes: u64,
    /// The median time.
    pub time_ns: f64,
    /// The 99th percentile.
    pub p99_ns: f64,
    /// In GB/s.
    pub bus_bandwidth: f64,
}

/// A bar's name, its length, and that length in words.
pub type Bar = (String, f64, String);

pub fn bars(bars: impl Iterator<Item = Bar>) -> Figure {
    let bars: Vec<_> = bars.collect();
    let left = 16.0 + 6.6 * bars.iter().map(|(name, ..)| name.chars().count().min(50)).max().unwrap_or(0) as f64;
    let longest = bars.iter().map(|bar| bar.1).fold(f64::MIN_POSITIVE, f64::max);
    let mut figure = Figure::default();
    for (name, value, words) in &bars {
        let (y, length) = (figure.height, (value / longest * (WIDTH - left - 220.0)).max(1.0));
        figure.text((left - 8.0, y + 11.0), Anchor::End, INK, svg::clipped(name, 50));
        figure.rect((left, y + 3.0), (length, 16.0), PALETTE[0], name);
        figure.text((left + length + 6.0, y + 11.0), Anchor::Start, INK, words);
        figure.height += 22.0;
    }
    figure
}

/// Time against size, on logarithmic axes.
pub fn time_curves(points: &[SweepPoint]) -> Figure {
    let decades = |ns: f64| ns.max(1.0).log10();
    let low = points.iter().map(|point| decades(point.time_ns)).fold(18.0, f64::min).floor();
    let high = points.iter().map(|point| decades(point.p99_ns.max(point.time_ns))).fold(low + 1.0, f64::max).ceil();
    let share = |ns| (decades(ns) - low) / (high - low);
    let ticks = (low as i32..=high as i32).map(|power| 10f64.powi(power)).map(|ns| (share(ns), svg::time(ns)));
    let mut figure = curves(points, ticks, |point| (share(point.time_ns), share(point.p99_ns.max(point.time_ns))));
    if points.iter().any(|point| point.p99_ns > point.time_ns) {
        figure.note(LEFT, "A point is the median; its whisker reaches the 99th percentile.");
    }
    figure
}

/// Bus bandwidth against size.
pub fn bandwidth_curves(points: &[SweepPoint]) -> Figure {
    let most =
        points.iter().map(|point| point.bus_bandwidth).filter(|rate| rate.is_finite()).fold(1e-6, f64::max) * 1.05;
    let share = |rate: f64| if rate.is_finite() { rate / most } else { 1.0 };
    let ticks = svg::ticks(most, 7.0).map(|rate| (share(rate), format!("{} GB/s", svg::number(rate))));
    curves(points, ticks, |point| (share(point.bus_bandwidth), share(point.bus_bandwidth)))
}

const LEFT: f64 = 84.0;
const RIGHT: f64 = WIDTH - 40.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 330.0;

/// `heights` gives a point's place and its whisker's end, as shares of the vertical axis.
fn curves(
    points: &[SweepPoint],
    ticks: impl Iterator<Item = (f64, String)>,
    heights: impl Fn(&SweepPoint) -> (f64, f64),
) -> Figure {
    let mut figure = Figure::default();
    let y = |share: f64| BOTTOM - share * (BOTTOM - TOP);
    for (share, label) in ticks {
        figure.line(&[(LEFT, y(share)), (RIGHT, y(share))], 1.0, FAINT, "");
        figure.text((LEFT - 10.0, y(share)), Anchor::End, MUTED, label);
    }
    let x = size_axis(&mut figure, points);
    let mut names: Vec<&str> = Vec::new();
    for point in points {
        if !names.contains(&&*point.series) {
            names.push(&point.series);
        }
    }
    let mut keys = Vec::new();
    for (nth, name) in names.into_iter().enumerate() {
        let (colour, lap) = (PALETTE[nth % PALETTE.len()], nth / PALETTE.len());
        let (dashes, style) = [("none", ""), ("7 4", " (dashed)"), ("2 3", " (dotted)")][lap % 3];
        let mut own: Vec<_> = points.iter().filter(|point| point.series == name).collect();
        own.sort_by_key(|point| point.bytes);
        let curve: Vec<_> = own.iter().map(|point| (x(point.bytes), y(heights(point).0))).collect();
        let stroke = format_args!(r#"stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}""#);
        figure.path(&format!("M {}", svg::coordinates(&curve)), stroke, name);
        for point in own {
            let (x, (middle, whisker)) = (x(point.bytes), heights(point));
            let (size, time, rate) =
                (svg::size(point.bytes as f64), svg::time(point.time_ns), svg::number(point.bus_bandwidth));
            figure.line(&[(x, y(middle)), (x, y(whisker))], 1.0, colour, "");
            figure.dot((x, y(middle)), 3.5, colour, format_args!("{name}, {size}: {time}, {rate} GB/s"));
        }
        keys.push((colour, format!("{name}{style}")));
    }
    figure.legend(LEFT, keys);
    figure
}

/// Draws sizes in powers of two, and returns where a size lies.
fn size_axis(figure: &mut Figure, points: &[SweepPoint]) -> impl Fn(u64) -> f64 + use<> {
    let doublings = |bytes: u64| (bytes.max(1) as f64).log2();
    let low = points.iter().map(|point| doublings(point.bytes)).fold(62.0, f64::min).floor();
    let high = points.iter().map(|point| doublings(point.bytes)).fold(low + 1.0, f64::max).ceil().min(63.0);
    let x = move |bytes| LEFT + (doublings(bytes) - low) / (high - low) * (RIGHT - LEFT);
    for bytes in (low as u32..=high as u32).step_by((high - low) as usize / 13 + 1).map(|power| 1 << power) {
        figure.line(&[(x(bytes), TOP), (x(bytes), BOTTOM)], 1.0, FAINT, "");
        figure.text((x(bytes), BOTTOM + 14.0), Anchor::Middle, MUTED, svg::size(bytes as f64));
    }
    figure.height = BOTTOM + 30.0;
    x
}
