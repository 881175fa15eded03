//! A timeline's axis.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::analysis::pictures::svg::{self, Anchor, FAINT, Figure, INK, MUTED, WIDTH};

pub const LEFT: f64 = 124.0;
pub const RIGHT: f64 = WIDTH - 36.0;
/// The axis has a column for each pixel.
pub const COLUMNS: usize = (RIGHT - LEFT) as usize;
const FOLD_WIDTH: f64 = 72.0;
const MOST_FOLDS: usize = 5;

/// A time axis that folds away long stretches in which everyone waits. Without that, a rank that is
/// milliseconds late would leave the collective itself less than a pixel.
pub struct TimeAxis {
    /// The stretches that are drawn to scale: their first and last times, and where they start.
    pieces: Vec<(u64, u64, f64)>,
    pixels_per_ns: f64,
}

impl TimeAxis {
    pub fn new(times: impl Iterator<Item = u64>, work: impl Iterator<Item = (u64, u64)>) -> Self {
        let times: Vec<_> = times.collect::<BTreeSet<_>>().into_iter().collect();
        let (first, last) = (times.first().map_or(0, |&t| t), times.last().map_or(0, |&t| t));
        // On namespaces the first entry is a moment after 0, which is still the better origin.
        let first = if first < last / 20 { 0 } else { first };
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

    pub fn x(&self, ns: u64) -> f64 {
        let nth = self.pieces.partition_point(|piece| piece.0 <= ns).saturating_sub(1);
        let (from, to, x) = self.pieces[nth];
        let fold = self.pieces.get(nth + 1).map(|next| ns.saturating_sub(to) as f64 / (next.0 - to) as f64);
        x + (ns.clamp(from, to) - from) as f64 * self.pixels_per_ns + fold.unwrap_or(0.0) * FOLD_WIDTH
    }

    /// The columns that a time touches, and how much of each it covers.
    pub fn cover(&self, from_ns: u64, to_ns: u64) -> impl Iterator<Item = (usize, f64)> {
        let [from, to] = [from_ns, to_ns].map(|ns| self.x(ns) - LEFT);
        let columns = from as usize..(to as usize + 1).min(COLUMNS);
        columns.map(move |column| (column, (to.min(column as f64 + 1.0) - from.max(column as f64)).max(0.0)))
    }

    /// Draws the grid down to `bottom`, and the labels under it. After a fold, ticks count from the fold's end.
    pub fn draw(&self, figure: &mut Figure, bottom: f64) {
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
        figure.height = bottom + if self.pieces.len() > 1 { 56.0 } else { 42.0 };
        figure.text(((LEFT + RIGHT) / 2.0, figure.height - 12.0), Anchor::Middle, INK, "Time");
    }

    /// Tears the picture at each fold, and says how much is left out.
    pub fn mark_folds(&self, figure: &mut Figure, (top, bottom): (f64, f64)) {
        for (&(_, from, _), &(to, _, right)) in self.pieces.iter().zip(&self.pieces[1..]) {
            let middle = right - FOLD_WIDTH / 2.0;
            let tear: Vec<_> = (top as u32 / 6..=bottom as u32 / 6 + 1)
                .map(|nth| (middle + f64::from(nth % 2) * 6.0 - 3.0, f64::from(nth * 6)))
                .collect();
            figure.line(&tear, 9.0, MUTED, "");
            figure.line(&tear, 7.0, "white", "");
            let folded = svg::time((to - from) as f64);
            figure.text((middle, bottom + 27.0), Anchor::Middle, INK, format_args!("{folded} folded"));
        }
    }
}
