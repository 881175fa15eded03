//! The curves of a sweep, against whichever setting was swept.

use super::svg::{self, Anchor, FAINT, Figure, INK, Key, MUTED, PALETTE, WIDTH};

const LEFT: f64 = 104.0;
const RIGHT: f64 = WIDTH - 24.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 330.0;
/// Keeps the first and last points, and their labels, inside the frame.
const INSET: f64 = 36.0;
/// Values that span this factor get a logarithmic axis.
const WIDE: f64 = 10.0;

/// The results of a sweep.
pub struct Curves {
    /// The name of the setting on the horizontal axis.
    pub setting: String,
    pub points: Vec<SweepPoint>,
}

/// One measurement.
#[derive(Clone, Debug)]
pub struct SweepPoint {
    /// The curve's name: the algorithm, and whatever else varies.
    pub series: String,
    /// The setting's value in words, and as a number if it is one.
    pub value: String,
    pub number: Option<f64>,
    /// The median time.
    pub time_ns: f64,
    /// The 99th percentile.
    pub p99_ns: f64,
    /// In GB/s.
    pub bus_bandwidth: f64,
}

/// How values become places on an axis.
#[derive(Clone, Copy, PartialEq)]
enum Scale {
    Linear,
    Logarithmic,
    /// Numbers that neither of those would keep apart, as 0, 0.001 and 0.1: in order, at equal steps.
    Steps,
    /// Not numbers, so no line joins their points.
    Names,
}

impl Curves {
    pub fn time(&self) -> Figure {
        let highest = |point: &SweepPoint| point.p99_ns.max(point.time_ns);
        let least = self.points.iter().map(|point| point.time_ns).fold(1e18, f64::min).max(1.0);
        let most = self.points.iter().map(highest).fold(least, f64::max);
        let mut figure = if most / least >= WIDE {
            let (low, high) = (least.log10().floor(), most.log10().ceil());
            let share = |ns: f64| (ns.max(1.0).log10() - low) / (high - low);
            let ticks = (low as i32..=high as i32).map(|power| 10f64.powi(power)).map(|ns| (share(ns), svg::time(ns)));
            self.draw("Time (log scale)", ticks, |it| (share(it.time_ns), share(highest(it))))
        } else {
            let top = most * 1.08;
            let ticks = svg::ticks(top, 7.0).map(|ns| (ns / top, svg::time(ns)));
            self.draw("Time", ticks, |it| (it.time_ns / top, highest(it) / top))
        };
        if self.points.iter().any(|point| point.p99_ns > point.time_ns) {
            figure.note(LEFT, "A point is the median; its whisker reaches the 99th percentile.");
        }
        figure
    }

    /// `None` if nothing has a size, as with a barrier or a trace.
    pub fn bandwidth(&self) -> Option<Figure> {
        let top = self.points.iter().map(|point| point.bus_bandwidth).fold(0.0, f64::max) * 1.08;
        (top > 0.0).then(|| {
            let ticks = svg::ticks(top, 7.0).map(|rate| (rate / top, svg::number(rate)));
            self.draw("Bus bandwidth (GB/s)", ticks, |it| (it.bus_bandwidth / top, it.bus_bandwidth / top))
        })
    }

    /// `heights` gives a point's place and its whisker's end, as shares of the vertical axis.
    fn draw(
        &self,
        title: &str,
        ticks: impl Iterator<Item = (f64, String)>,
        heights: impl Fn(&SweepPoint) -> (f64, f64),
    ) -> Figure {
        let mut figure = Figure::default();
        let y = |share: f64| BOTTOM - share * (BOTTOM - TOP);
        for (share, label) in ticks {
            figure.line(&[(LEFT, y(share)), (RIGHT, y(share))], 1.0, FAINT, "");
            figure.text((LEFT - 8.0, y(share)), Anchor::End, MUTED, label);
        }
        figure.upright((16.0, y(0.5)), title);
        let (scale, places) = self.places();
        self.draw_axis(&mut figure, scale, &places);
        let (names, mut keys) = (distinct(self.points.iter().map(|point| &*point.series)), Vec::new());
        for (nth, &name) in names.iter().enumerate() {
            // The three lists' lengths share no factor, so a style is slow to come round again.
            let (colour, marker) = (PALETTE[nth % PALETTE.len()], svg::MARKERS[nth % svg::MARKERS.len()]);
            let dashes = ["none", "8 4", "2 3", "10 3 2 3", "4 4"][nth % 5];
            let aside = (nth as f64 - (names.len() - 1) as f64 / 2.0) * (60.0 / names.len() as f64).min(12.0);
            let aside = if scale == Scale::Names { aside } else { 0.0 };
            let mut own = Vec::from_iter(places.iter().zip(&self.points).filter(|(_, point)| point.series == name));
            own.sort_by(|a, b| a.0.total_cmp(b.0));
            if scale != Scale::Names {
                figure.curve(&Vec::from_iter(own.iter().map(|&(&x, it)| (x, y(heights(it).0)))), colour, dashes, name);
            }
            for (x, point) in own {
                let (x, (middle, whisker)) = (x + aside, heights(point));
                let (value, time, rate) = (&point.value, svg::time(point.time_ns), svg::number(point.bus_bandwidth));
                figure.line(&[(x, y(middle)), (x, y(whisker))], 1.0, colour, "");
                figure.marker((x, y(middle)), marker, colour, format_args!("{name}, {value}: {time}, {rate} GB/s"));
            }
            keys.push((
                if scale == Scale::Names { Key::Marker(marker, colour) } else { Key::Curve(marker, colour, dashes) },
                name,
            ));
        }
        figure.legend(LEFT, keys);
        figure
    }

    /// Where each point lies from left to right.
    fn places(&self) -> (Scale, Vec<f64>) {
        let numbers: Option<Vec<f64>> = self.points.iter().map(|point| point.number).collect();
        let mut sorted = numbers.clone().unwrap_or_default();
        sorted.sort_by(f64::total_cmp);
        sorted.dedup();
        let least_above_zero = sorted.iter().find(|&&number| number > 0.0);
        let spread = least_above_zero.zip(sorted.last()).map_or(1.0, |(least, most)| most / least);
        let (scale, raw) = match numbers {
            Some(numbers) if spread >= WIDE && sorted[0] > 0.0 && sorted.len() > 1 => {
                (Scale::Logarithmic, Vec::from_iter(numbers.into_iter().map(f64::ln)))
            }
            Some(numbers) if spread > 2.0 * WIDE => {
                (Scale::Steps, numbers.iter().map(|number| sorted.partition_point(|it| it < number) as f64).collect())
            }
            Some(numbers) => (Scale::Linear, numbers),
            None => {
                let values = distinct(self.points.iter().map(|point| &*point.value));
                let place =
                    |point: &SweepPoint| values.iter().take_while(|&&value| value != point.value).count() as f64;
                (Scale::Names, self.points.iter().map(place).collect())
            }
        };
        let (low, high) = raw.iter().fold((f64::MAX, f64::MIN), |(low, high), &it| (low.min(it), high.max(it)));
        let inset = if scale == Scale::Names { (RIGHT - LEFT) / (high + 1.0) / 2.0 } else { INSET };
        let share = |it: f64| if high > low { (it - low) / (high - low) } else { 0.5 };
        (scale, raw.into_iter().map(|it| LEFT + inset + share(it) * (RIGHT - LEFT - 2.0 * inset)).collect())
    }

    /// Labels the values that were measured, as many as have room.
    fn draw_axis(&self, figure: &mut Figure, scale: Scale, places: &[f64]) {
        let mut ticks = Vec::from_iter(places.iter().zip(&self.points).map(|(&x, point)| (x, &*point.value)));
        ticks.sort_by(|a, b| a.0.total_cmp(&b.0));
        ticks.dedup_by_key(|tick| tick.0);
        // A name cannot be guessed from its neighbours, so names take turns in two lines and are cut to fit.
        let room = (2.0 * (RIGHT - LEFT) / ticks.len().max(1) as f64 / 8.0).clamp(5.0, 28.0) as usize;
        let labels = Vec::from_iter(
            ticks.iter().map(|(_, value)| svg::clipped(value, if scale == Scale::Names { room } else { 18 })),
        );
        let pitch = labels.iter().map(|label| svg::width(label)).fold(0.0, f64::max) + 4.0;
        let lines = if scale == Scale::Names && pitch * ticks.len() as f64 > RIGHT - LEFT { 2 } else { 1 };
        let mut taken = vec![f64::MIN; lines];
        for (&(x, _), label) in ticks.iter().zip(labels) {
            let middle = x.min(WIDTH - svg::width(&label) / 2.0);
            let Some(line) = taken.iter().position(|&last| last + pitch <= middle) else { continue };
            taken[line] = middle;
            figure.line(&[(x, TOP), (x, BOTTOM + 4.0)], 1.0, FAINT, "");
            figure.text((middle, BOTTOM + 14.0 + 15.0 * line as f64), Anchor::Middle, MUTED, label);
        }
        figure.line(&[(LEFT, TOP), (LEFT, BOTTOM), (RIGHT, BOTTOM)], 1.0, MUTED, "");
        let remark = match scale {
            Scale::Logarithmic => " (log scale)",
            Scale::Steps => " (not to scale)",
            Scale::Linear | Scale::Names => "",
        };
        figure.height = BOTTOM + 32.0 + 15.0 * lines as f64;
        let title = format!("{}{remark}", svg::clipped(&self.setting, 60));
        figure.text(((LEFT + RIGHT) / 2.0, figure.height - 13.0), Anchor::Middle, INK, title);
    }
}

/// In the order in which they first come.
fn distinct<'a>(words: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = std::collections::BTreeSet::new();
    words.filter(|&word| seen.insert(word)).collect()
}
