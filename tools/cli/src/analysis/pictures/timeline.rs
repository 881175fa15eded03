//! What each rank was doing, and when.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::svg::{self, Anchor, FAINT, Figure, INK, MUTED, PALETTE, WIDTH};

/// Every rank's stays in collectives.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    /// The name of each row.
    pub rows: Vec<String>,
    /// The name of each collective.
    pub collectives: Vec<String>,
    pub stays: Vec<TimelineEntry>,
}

/// One row's time in one collective.
#[derive(Clone, Copy, Debug)]
pub struct TimelineEntry {
    pub row: usize,
    pub collective: usize,
    pub entered_ns: u64,
    pub partial_ns: Option<u64>,
    pub done_ns: u64,
    pub retries: u64,
    /// Whether it ended with a result.
    pub succeeded: bool,
}

/// What a rank is doing during part of a stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Waiting,
    /// All the work of a collective that has no phases.
    Running,
    First,
    WaitingWithPartial,
    Second,
    Failed,
}

/// A phase, from one time to another.
pub type Interval = (Activity, u64, u64);

impl Activity {
    pub fn name(self) -> &'static str {
        ["waiting", "running", "first phase", "waiting, with the partial result", "second phase", "no result"]
            [self as usize]
    }

    fn is_work(self) -> bool {
        matches!(self, Self::Running | Self::First | Self::Second)
    }

    fn colour(self) -> &'static str {
        ["#b8c2cc", PALETTE[0], PALETTE[0], "#a9d6f0", PALETTE[2], PALETTE[3]][self as usize]
    }
}

impl Timeline {
    /// Cuts each stay into phases. Nobody records when a phase starts, so it is taken to be at the last entry before
    /// the phase's first result.
    pub fn parts(&self) -> Vec<Vec<Interval>> {
        let mut first_result = vec![u64::MAX; self.collectives.len()];
        let mut phased = vec![false; self.collectives.len()];
        for stay in &self.stays {
            first_result[stay.collective] = first_result[stay.collective].min(stay.partial_ns.unwrap_or(stay.done_ns));
            phased[stay.collective] |= stay.partial_ns.is_some();
        }
        let mut starts = vec![(0, 0); self.collectives.len()];
        for stay in &self.stays {
            let (first, second) = &mut starts[stay.collective];
            let start = if stay.entered_ns <= first_result[stay.collective] { first } else { second };
            *start = stay.entered_ns.max(*start);
        }
        self.stays.iter().map(|stay| stay.parts(starts[stay.collective], phased[stay.collective])).collect()
    }

    /// A row for each rank. Of many ranks, it shows those that stand out and an even sample of the rest.
    pub fn figure(&self) -> Figure {
        let shown = self.shown_collectives();
        let stays: Vec<_> =
            self.stays.iter().zip(self.parts()).filter(|(stay, _)| shown.contains(&stay.collective)).collect();
        let rows = self.shown_rows(&stays);
        let row_height = if rows.len() <= 16 { 20.0 } else { 13.0 };
        let scale = TimeAxis::new(
            stays.iter().flat_map(|(stay, _)| [Some(stay.entered_ns), stay.partial_ns, Some(stay.done_ns)]).flatten(),
            stays.iter().flat_map(|(_, parts)| parts).filter(|part| part.0.is_work()).map(|&(_, from, to)| (from, to)),
        );
        let mut figure = Figure::default();
        let top = if rows.len() < self.rows.len() { CENSUS_HEIGHT + 24.0 } else { 4.0 };
        let bottom = top + rows.len() as f64 * row_height;
        scale.draw(&mut figure, bottom);
        if rows.len() < self.rows.len() {
            self.draw_census(&mut figure, &scale, &stays);
        }
        for (&row, &place) in &rows {
            let y = top + (place as f64 + 0.5) * row_height;
            figure.text((LEFT - 8.0, y), Anchor::End, INK, svg::clipped(&self.rows[row], 17));
        }
        for (stay, parts) in &stays {
            if let Some(&place) = rows.get(&stay.row) {
                let band = (top + place as f64 * row_height + 1.5, row_height - 3.0);
                self.draw_stay(&mut figure, &scale, band, stay, parts);
            }
        }
        scale.mark_folds(&mut figure, bottom);
        let phases: BTreeSet<_> = stays.iter().flat_map(|(_, parts)| parts).map(|part| part.0).collect();
        let retried = stays.iter().any(|(stay, _)| stay.retries > 0).then_some((PALETTE[1], "retries"));
        figure.legend(LEFT, phases.iter().map(|phase| (phase.colour(), phase.name())).chain(retried));
        if rows.len() < self.rows.len() {
            let (shown, all) = (rows.len(), self.rows.len());
            let chosen = "those that stand out, and an even sample";
            figure.note(LEFT, format_args!("The top counts all {all} ranks. The {shown} rows are {chosen}."));
        }
        if shown.len() < self.collectives.len() {
            figure.note(LEFT, format_args!("Only the first {} collectives are drawn; --trace has more.", shown.len()));
        }
        figure
    }

    fn shown_collectives(&self) -> BTreeSet<usize> {
        let mut entries: Vec<_> = self.stays.iter().map(|stay| (stay.entered_ns, stay.collective)).collect();
        entries.sort_unstable();
        let mut shown = BTreeSet::new();
        for (_, collective) in entries {
            if shown.len() < MOST_COLLECTIVES {
                shown.insert(collective);
            }
        }
        shown
    }

    /// The place of each row that is drawn.
    fn shown_rows(&self, stays: &[(&TimelineEntry, Vec<Interval>)]) -> BTreeMap<usize, usize> {
        let mut rows: BTreeSet<_> = (0..self.rows.len()).collect();
        if rows.len() > MOST_ROWS {
            // A rank that never entered has no stay, and is the latest of all.
            let mut marks = vec![[u64::MAX, 0, 0]; self.rows.len()];
            for (stay, _) in stays.iter().rev() {
                let [entered, retries, done] = &mut marks[stay.row];
                (*entered, *retries, *done) =
                    (stay.entered_ns.min(*entered), *retries + stay.retries, stay.done_ns.max(*done));
            }
            rows = (0..SAMPLED_ROWS).map(|nth| nth * (self.rows.len() - 1) / (SAMPLED_ROWS - 1)).collect();
            for (mark, most) in [(0, 8), (1, 4), (2, 4)] {
                let mut worst: Vec<_> = (0..marks.len()).collect();
                worst.sort_by_key(|&row| Reverse(marks[row][mark]));
                let usual = marks[worst[worst.len() / 2]][mark];
                rows.extend(worst.into_iter().take(most).filter(|&row| marks[row][mark] > usual));
            }
        }
        rows.into_iter().zip(0..).collect()
    }

    fn draw_stay(
        &self,
        figure: &mut Figure,
        scale: &TimeAxis,
        (y, height): (f64, f64),
        stay: &TimelineEntry,
        parts: &[Interval],
    ) {
        let who = format!("{}, {}", self.rows[stay.row], self.collectives[stay.collective]);
        for &(phase, from, to) in parts {
            let tip = format!("{who}: {} for {}", phase.name(), svg::time((to - from) as f64));
            let width = (scale.x(to) - scale.x(from) - 0.5).max(1.5);
            figure.rect((scale.x(from), y), (width, height), phase.colour(), tip);
        }
        if stay.retries > 0 {
            let at = (scale.x(stay.done_ns) - 5.0, y + height / 2.0);
            figure.dot(at, 3.5, PALETTE[1], format_args!("{who}: {} retries", stay.retries));
        }
    }

    /// Stacks up how many stays are in each phase, pixel by pixel.
    fn draw_census(&self, figure: &mut Figure, scale: &TimeAxis, stays: &[(&TimelineEntry, Vec<Interval>)]) {
        let mut counts: BTreeMap<Activity, Vec<i64>> = BTreeMap::new();
        for &(phase, from, to) in stays.iter().flat_map(|(_, parts)| parts) {
            let changes = counts.entry(phase).or_insert_with(|| vec![0; WIDTH as usize]);
            changes[scale.x(from) as usize] += 1;
            changes[scale.x(to) as usize] -= 1;
        }
        let mut below = vec![0; WIDTH as usize];
        for changes in counts.values_mut() {
            let mut count = 0;
            for (change, below) in changes.iter_mut().zip(&mut below) {
                count += *change;
                *below += count;
                *change = *below;
            }
        }
        let most = below.into_iter().fold(self.rows.len() as i64, i64::max);
        let y = |count: i64| 8.0 + CENSUS_HEIGHT * (1.0 - count as f64 / most as f64);
        for (phase, totals) in counts.iter().rev() {
            let steps = totals.windows(2).zip(1..).filter(|(pair, _)| pair[0] != pair[1]);
            let outline: Vec<_> =
                steps.flat_map(|(pair, x)| [(f64::from(x), y(pair[0])), (f64::from(x), y(pair[1]))]).collect();
            figure.polygon(&outline, phase.colour(), phase.name());
        }
        figure.text((LEFT - 8.0, y(most)), Anchor::End, MUTED, format_args!("{most} ranks"));
        figure.text((LEFT - 8.0, y(0)), Anchor::End, MUTED, 0);
    }
}

const LEFT: f64 = 124.0;
const RIGHT: f64 = WIDTH - 36.0;
const CENSUS_HEIGHT: f64 = 70.0;
const MOST_COLLECTIVES: usize = 12;
const MOST_ROWS: usize = 40;
const SAMPLED_ROWS: usize = 16;

impl TimelineEntry {
    fn parts(&self, (first_start, second_start): (u64, u64), phased: bool) -> Vec<Interval> {
        let ends = match self.partial_ns {
            _ if !self.succeeded => vec![(Activity::Failed, self.done_ns)],
            _ if phased && self.entered_ns > first_start => {
                vec![(Activity::Waiting, second_start), (Activity::Second, self.done_ns)]
            }
            Some(partial) => vec![
                (Activity::Waiting, first_start),
                (Activity::First, partial),
                (Activity::WaitingWithPartial, second_start),
                (Activity::Second, self.done_ns),
            ],
            None => {
                vec![
                    (Activity::Waiting, first_start),
                    (if phased { Activity::First } else { Activity::Running }, self.done_ns),
                ]
            }
        };
        let (mut from, mut parts) = (self.entered_ns, Vec::new());
        for &(phase, end) in &ends {
            let to = end.min(self.done_ns).max(from);
            if to > from || (parts.is_empty() && Some(&(phase, end)) == ends.last()) {
                parts.push((phase, from, to));
            }
            from = to;
        }
        parts
    }
}

/// A time axis that folds away long stretches in which everyone waits. Without that, a rank that is
/// milliseconds late would leave the collective itself less than a pixel.
struct TimeAxis {
    /// The stretches that are drawn to scale: their first and last times, and where they start.
    pieces: Vec<(u64, u64, f64)>,
    pixels_per_ns: f64,
}

const FOLD_WIDTH: f64 = 72.0;
const MOST_FOLDS: usize = 5;

impl TimeAxis {
    fn new(times: impl Iterator<Item = u64>, work: impl Iterator<Item = (u64, u64)>) -> Self {
        let times: Vec<_> = times.collect::<BTreeSet<_>>().into_iter().collect();
        let (first, last) = (times.first().map_or(0, |&t| t), times.last().map_or(0, |&t| t));
        let (mut work, mut busy_until) = (work.collect::<BTreeSet<_>>().into_iter().peekable(), 0);
        let is_idle = |&(from, to): &(u64, u64)| {
            while let Some((_, end)) = work.next_if(|&(start, _)| start < to) {
                busy_until = busy_until.max(end);
            }
            busy_until <= from
        };
        let mut gaps: Vec<_> = times.windows(2).map(|pair| (pair[0], pair[1])).filter(is_idle).collect();
        gaps.sort_by_key(|&(from, to)| Reverse(to - from));
        let unfolded = |folds: usize| last - first - gaps[..folds].iter().map(|(from, to)| to - from).sum::<u64>();
        // The fewest folds that leave the rest legible: each hides far more than all that is left.
        let pays =
            |&folds: &usize| unfolded(folds) > 0 && (gaps[folds - 1].1 - gaps[folds - 1].0) / 8 > unfolded(folds);
        let folds = (1..=MOST_FOLDS.min(gaps.len())).find(pays).unwrap_or(0);
        let pixels_per_ns = (RIGHT - LEFT - folds as f64 * FOLD_WIDTH) / unfolded(folds).max(1) as f64;
        gaps.truncate(folds);
        gaps.sort_unstable();
        let (mut pieces, mut from, mut x) = (Vec::new(), first, LEFT);
        for (to, next) in gaps.into_iter().chain([(last, last)]) {
            pieces.push((from, to, x));
            (from, x) = (next, x + (to - from) as f64 * pixels_per_ns + FOLD_WIDTH);
        }
        Self { pieces, pixels_per_ns }
    }

    fn x(&self, ns: u64) -> f64 {
        let (from, to, x) = self.pieces[self.pieces.partition_point(|piece| piece.0 <= ns).saturating_sub(1)];
        x + (ns.clamp(from, to) - from) as f64 * self.pixels_per_ns
    }

    /// Draws the grid down to `bottom`, and the labels under it. After a fold, ticks count from the fold's end.
    fn draw(&self, figure: &mut Figure, bottom: f64) {
        let span = (RIGHT - LEFT) / self.pixels_per_ns;
        for &(from, to, left) in &self.pieces {
            for ns in svg::ticks(span.max(9.0), 9.0).take_while(|&ns| ns <= (to - from) as f64) {
                let x = left + ns * self.pixels_per_ns;
                let label = match ns {
                    0.0 => svg::time(from as f64),
                    _ => format!("{}{}", if from > 0 { "+" } else { "" }, svg::time(ns)),
                };
                figure.line(&[(x, 0.0), (x, bottom + 4.0)], 1.0, FAINT, "");
                figure.text((x, bottom + 13.0), Anchor::Middle, if ns == 0.0 { INK } else { MUTED }, label);
            }
        }
        figure.height = bottom + if self.pieces.len() > 1 { 40.0 } else { 26.0 };
    }

    /// Tears the picture at each fold, and says how much is left out.
    fn mark_folds(&self, figure: &mut Figure, bottom: f64) {
        for (&(_, from, _), &(to, _, right)) in self.pieces.iter().zip(&self.pieces[1..]) {
            let middle = right - FOLD_WIDTH / 2.0;
            let tear: Vec<_> = (0..=bottom as u32 / 6 + 1)
                .map(|nth| (middle + f64::from(nth % 2) * 6.0 - 3.0, f64::from(nth * 6)))
                .collect();
            figure.line(&tear, 9.0, MUTED, "");
            figure.line(&tear, 7.0, "white", "");
            let folded = svg::time((to - from) as f64);
            figure.text((middle, bottom + 27.0), Anchor::Middle, INK, format_args!("{folded} folded"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Activity::*;
    use super::*;

    fn timeline(times: impl IntoIterator<Item = (u64, Option<u64>, u64)>) -> Timeline {
        let stay = |(row, (entered_ns, partial_ns, done_ns))| TimelineEntry {
            row,
            collective: 0,
            entered_ns,
            partial_ns,
            done_ns,
            retries: 0,
            succeeded: true,
        };
        let stays: Vec<_> = times.into_iter().enumerate().map(stay).collect();
        Timeline {
            rows: (0..stays.len()).map(|row| format!("rank {row}")).collect(),
            collectives: vec!["c".into()],
            stays,
        }
    }

    #[test]
    fn a_stay_is_cut_where_its_phases_start() {
        assert_eq!(
            timeline([(0, None, 9), (5, None, 9)]).parts(),
            [vec![(Waiting, 0, 5), (Running, 5, 9)], vec![(Running, 5, 9)]]
        );
        let parts = timeline([(0, Some(4), 60), (2, Some(4), 60), (50, None, 58)]).parts();
        assert_eq!(parts[0], [(Waiting, 0, 2), (First, 2, 4), (WaitingWithPartial, 4, 50), (Second, 50, 60)]);
        assert_eq!(parts[2], [(Second, 50, 58)]);
    }

    #[test]
    fn work_is_never_folded() {
        let text = timeline((0..100).map(|rank| (0, None, 5_000 + rank / 10))).figure().to_string();
        assert!(!text.contains("folded"));
    }

    #[test]
    fn one_late_rank_among_thousands_gets_a_row_and_the_wait_is_folded() {
        let figure =
            timeline((0..4096).map(|rank| (if rank == 1234 { 2_000_000 } else { 0 }, None, 2_005_000))).figure();
        let text = figure.to_string();
        assert!(text.contains(">rank 1234<") && text.contains("2 ms folded") && figure.height < 600.0);
    }
}
