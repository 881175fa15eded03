//! Draws a timeline: a band for each workload, and in it a row for each rank.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::axis::{COLUMNS, LEFT, TimeAxis};
use super::marks;
use super::model::{Activity, Band, Interval, Stay, Timeline};
use crate::analysis::pictures::svg::{self, Anchor, Figure, INK, Key, MUTED, PALETTE};

const HEADING_HEIGHT: f64 = 26.0;
const CENSUS_HEIGHT: f64 = 48.0;
/// A row with more intervals than this is drawn column by column, each divided among its activities.
const MOST_BARS: usize = 160;
/// A longer path is not joined up from row to row, which would hide the rows.
const MOST_JOINED_LEGS: usize = 100;

/// For each activity, how much of each column of the picture it fills.
type Shares = BTreeMap<Activity, Vec<f64>>;

/// A band, and where its parts go.
struct BandLayout<'a> {
    band: &'a Band,
    intervals: BTreeMap<usize, Vec<Interval>>,
    top: f64,
    /// The rows that are drawn, in order.
    shown: Vec<usize>,
    row_height: f64,
}

pub fn figure(timeline: &Timeline, axis: &TimeAxis) -> Figure {
    let mut figure = Figure::default();
    let top = marks::draw_labels(&mut figure, axis, &timeline.marks);
    let (mut bottom, mut layouts) = (top, Vec::new());
    for band in &timeline.bands {
        let layout = BandLayout::new(band, bottom, timeline.bands.len());
        bottom = layout.bottom();
        layouts.push(layout);
    }
    axis.draw(&mut figure, bottom);
    layouts.iter().for_each(|layout| layout.draw(&mut figure, axis, &timeline.rows));
    marks::draw_lines(&mut figure, axis, &timeline.marks, (top, bottom));
    axis.mark_folds(&mut figure, (top, bottom));
    for layout in &layouts {
        figure.heading((LEFT + 8.0, layout.top + HEADING_HEIGHT - 10.0), INK, svg::clipped(&layout.band.label, 96));
    }
    explain(&mut figure, timeline, &layouts);
    figure
}

/// Adds the legend, and the small print that applies.
fn explain(figure: &mut Figure, timeline: &Timeline, layouts: &[BandLayout]) {
    let all = layouts.iter().flat_map(|layout| layout.intervals.values().flatten());
    let activities = BTreeSet::from_iter(all.map(|interval| interval.activity));
    let mut keys = Vec::from_iter(activities.iter().map(|it| (Key::Fill(it.colour()), it.legend())));
    let any = |holds: fn(&BandLayout) -> bool| layouts.iter().any(holds);
    keys.extend(any(|it| it.retries().next().is_some()).then_some((Key::Marker(svg::DIAMOND, PALETTE[1]), "retries")));
    keys.extend(any(|it| !it.band.path.is_empty()).then_some((Key::Line("black"), "critical path")));
    figure.legend(LEFT, keys);
    if layouts.iter().any(BandLayout::is_sampled) {
        figure.note(
            LEFT,
            "A band's top strip counts all its ranks. Its rows are those that stand out, and an even sample.",
        );
    }
    if any(|it| it.intervals.values().any(|intervals| is_dense(intervals))) {
        figure.note(LEFT, "Where much falls within one pixel, a row's height is divided as the time was.");
    }
    timeline.notes.iter().for_each(|note| figure.note(LEFT, note));
}

impl<'a> BandLayout<'a> {
    /// The more `bands` there are, the fewer rows each gets.
    fn new(band: &'a Band, top: f64, bands: usize) -> Self {
        let mut intervals = BTreeMap::from_iter(band.rows.iter().map(|&row| (row, Vec::new())));
        band.intervals().into_iter().for_each(|interval| intervals.entry(interval.row).or_default().push(interval));
        let (most, sampled) = match bands {
            1 => (40, 12),
            2..=4 => (16, 4),
            5..=24 => (8, 2),
            _ => (1, 0),
        };
        let mut this = Self { band, shown: intervals.keys().copied().collect(), intervals, top, row_height: 14.0 };
        if this.shown.len() > most {
            this.shown = this.sample(sampled);
        } else if this.shown.len() * bands <= 16 {
            this.row_height = 20.0;
        }
        this
    }

    /// An even sample of `count` rows, and as many again that stand out.
    fn sample(&self, count: usize) -> Vec<usize> {
        let rows = &self.shown;
        let (mut on_path, mut retries) = (BTreeMap::<usize, u64>::new(), BTreeMap::<usize, u64>::new());
        self.band.path.iter().for_each(|leg| *on_path.entry(leg.row).or_default() += leg.to_ns - leg.from_ns);
        self.band.stays.iter().for_each(|stay| *retries.entry(stay.row).or_default() += stay.retries);
        let start_ns = self.intervals.values().flatten().map(|it| it.from_ns).min().unwrap_or(0);
        let measures = Vec::from_iter(self.intervals.iter().map(|(row, own)| {
            let computing = own.iter().filter(|it| it.activity == Activity::Computing).map(Interval::filled_ns);
            // A rank that never entered is the latest of all.
            let began_ns = own.iter().map(|it| it.from_ns).min().unwrap_or(u64::MAX);
            let [on_path, retries] = [&on_path, &retries].map(|by_row| by_row.get(row).copied().unwrap_or(0));
            [on_path, began_ns - start_ns, computing.sum(), retries]
        }));
        let mut outliers = Vec::new();
        for values in (0..4).map(|measure| Vec::from_iter(measures.iter().map(|row| row[measure]))) {
            let mut worst = Vec::from_iter(0..rows.len());
            worst.sort_by_key(|&nth| Reverse(values[nth]));
            let median = values[worst[worst.len() / 2]];
            let usual = median.saturating_add(median / 50);
            outliers.extend(worst.into_iter().take(count).filter(|&nth| values[nth] > usual).zip(0..));
        }
        outliers.sort_by_key(|&(_, place)| place);
        let mut chosen = BTreeSet::new();
        for (nth, _) in outliers {
            chosen.extend((chosen.len() < count).then_some(nth));
        }
        chosen.extend((0..count).map(|nth| nth * (rows.len() - 1) / (count - 1)));
        chosen.into_iter().map(|nth| rows[nth]).collect()
    }

    fn is_sampled(&self) -> bool {
        self.shown.len() < self.intervals.len()
    }

    /// Whether the path crosses rows that are not drawn. It then has one more row, for them all.
    fn has_other_row(&self) -> bool {
        self.band.path.iter().any(|leg| self.shown.binary_search(&leg.row).is_err())
    }

    /// The middle of a row.
    fn y(&self, row: usize) -> f64 {
        let census = if self.is_sampled() { CENSUS_HEIGHT + 14.0 } else { 0.0 };
        let place = self.shown.binary_search(&row).unwrap_or(self.shown.len());
        self.top + HEADING_HEIGHT + census + (place as f64 + 0.5) * self.row_height
    }

    fn bottom(&self) -> f64 {
        self.y(usize::MAX) + self.row_height * if self.has_other_row() { 0.5 } else { -0.5 } + 4.0
    }

    fn retries(&self) -> impl Iterator<Item = &Stay> {
        let stays = self.band.stays.iter().filter(|stay| stay.retries > 0 && self.band.summary.is_empty());
        stays.filter(|stay| self.shown.binary_search(&stay.row).is_ok())
    }

    fn draw(&self, figure: &mut Figure, axis: &TimeAxis, names: &[String]) {
        if self.is_sampled() {
            self.draw_census(figure, axis);
        }
        for &row in &self.shown {
            let (intervals, height) = (&self.intervals[&row], self.row_height - 3.0);
            let top = self.y(row) - height / 2.0;
            figure.text((LEFT - 8.0, self.y(row)), Anchor::End, INK, svg::clipped(&names[row], 15));
            if is_dense(intervals) {
                let mut shares = Shares::new();
                add_shares(&mut shares, axis, intervals, 1.0);
                stack(figure, top, height, shares);
                continue;
            }
            // Computation goes over the communication that it hides.
            let (computing, rest): (Vec<&Interval>, _) =
                intervals.iter().partition(|it| it.activity == Activity::Computing);
            for &Interval { activity, from_ns, to_ns, collective, .. } in rest.into_iter().chain(computing) {
                let within = collective.map(|nth| format!(", {}", self.band.collectives[nth])).unwrap_or_default();
                let tip =
                    format!("{}{within}: {} for {}", names[row], activity.name(), svg::time((to_ns - from_ns) as f64));
                let width = (axis.x(to_ns) - axis.x(from_ns) - 0.5).max(1.0);
                figure.rect((axis.x(from_ns), top), (width, height), activity.colour(), tip);
            }
        }
        self.draw_path(figure, axis);
        let mut marked = BTreeSet::new();
        for stay in self.retries().filter(|stay| marked.insert((stay.row, axis.x(stay.done_ns) as u32 / 12))) {
            let tip =
                format!("{}, {}: {} retries", names[stay.row], self.band.collectives[stay.collective], stay.retries);
            figure.marker(((axis.x(stay.done_ns) - 6.0).max(LEFT), self.y(stay.row)), svg::DIAMOND, PALETTE[1], tip);
        }
    }

    /// Stacks up how many ranks are at each activity.
    fn draw_census(&self, figure: &mut Figure, axis: &TimeAxis) {
        let (mut shares, top, rows) = (Shares::new(), self.top + HEADING_HEIGHT + 2.0, self.intervals.len());
        self.intervals.values().for_each(|intervals| add_shares(&mut shares, axis, intervals, 1.0 / rows as f64));
        stack(figure, top, CENSUS_HEIGHT, shares);
        figure.text((LEFT - 8.0, top + 4.0), Anchor::End, MUTED, format_args!("{rows} ranks"));
        figure.text((LEFT - 8.0, top + CENSUS_HEIGHT - 4.0), Anchor::End, MUTED, 0);
    }

    fn draw_path(&self, figure: &mut Figure, axis: &TimeAxis) {
        if self.has_other_row() {
            figure.text((LEFT - 8.0, self.y(usize::MAX)), Anchor::End, MUTED, "other ranks");
        }
        let (mut data, mut reached_ns) = (String::new(), None);
        for leg in &self.band.path {
            let is_joined = reached_ns == Some(leg.from_ns) && self.band.path.len() <= MOST_JOINED_LEGS;
            let (from, to, y) = (axis.x(leg.from_ns), axis.x(leg.to_ns), self.y(leg.row));
            data += &format!("{}{from:.1},{y:.1}H{to:.1}", if is_joined { 'L' } else { 'M' });
            reached_ns = Some(leg.to_ns);
        }
        if !data.is_empty() {
            figure.path(&data, r#"stroke="white" stroke-width="3.4""#, "");
            figure.path(&data, r#"stroke="black" stroke-width="1.6""#, "the critical path");
        }
    }
}

fn is_dense(intervals: &[Interval]) -> bool {
    intervals.len() > MOST_BARS || intervals.iter().any(|interval| interval.share < 1.0)
}

/// Adds one row's intervals, of which no column takes more than `weight`. Computation is served first, since what
/// overlaps it is not exposed.
fn add_shares(shares: &mut Shares, axis: &TimeAxis, intervals: &[Interval], weight: f64) {
    let mut room = vec![1.0_f64; COLUMNS];
    let mut intervals = Vec::from_iter(intervals);
    intervals.sort_by_key(|interval| interval.activity);
    for interval in intervals {
        let columns = shares.entry(interval.activity).or_insert_with(|| vec![0.0; COLUMNS]);
        for (column, part) in axis.cover(interval.from_ns, interval.to_ns) {
            let taken = (part * interval.share).min(room[column]);
            room[column] -= taken;
            columns[column] += taken * weight;
        }
    }
}

fn stack(figure: &mut Figure, top: f64, height: f64, mut shares: Shares) {
    let mut below = vec![0.0; COLUMNS];
    for columns in shares.values_mut().rev() {
        columns
            .iter_mut()
            .zip(&mut below)
            .for_each(|(share, below)| (*share, *below) = (*share + *below, *share + *below));
    }
    for (activity, columns) in shares {
        figure.area((LEFT, top + height), height, &columns, activity.colour(), activity.name());
    }
}
