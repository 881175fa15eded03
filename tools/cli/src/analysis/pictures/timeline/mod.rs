//! A timeline, and its figures.

mod axis;
mod critical_path;
mod draw;
mod levels;
mod marks;
mod model;

use self::axis::TimeAxis;
pub use self::critical_path::trace as trace_critical_path;
pub use self::levels::GAUGES;
pub use self::marks::Mark;
pub use self::model::{Activity, Band, Interval, Leg, Phase, Stay, Timeline};
use super::svg::Figure;

impl Timeline {
    /// The ranks' activities and then, if they have anything to show, the fabric's levels over the same axis.
    pub fn figures(&self) -> (Figure, Option<Figure>) {
        let intervals = Vec::from_iter(self.bands.iter().flat_map(Band::intervals));
        let times = intervals.iter().flat_map(|it| [it.from_ns, it.to_ns]).chain(self.marks.iter().map(|it| it.at_ns));
        let work = intervals.iter().filter(|it| !it.may_be_folded()).map(|it| (it.from_ns, it.to_ns));
        let axis = TimeAxis::new(times, work);
        (draw::figure(self, &axis), levels::figure(self, &axis))
    }
}

#[cfg(test)]
mod tests {
    use super::Activity::*;
    use super::*;

    fn band(times: impl IntoIterator<Item = (u64, Option<u64>, u64)>) -> Band {
        let stay =
            |(row, (entered_ns, partial_ns, done_ns))| Stay { row, entered_ns, partial_ns, done_ns, ..Stay::default() };
        Band {
            collectives: vec!["c".into()],
            stays: times.into_iter().enumerate().map(stay).collect(),
            ..Band::default()
        }
    }

    fn figure(band: Band) -> Figure {
        let rows = (0..band.stays.len()).map(|row| format!("rank {row}")).collect();
        Timeline { rows, bands: vec![band], ..Timeline::default() }.figures().0
    }

    #[test]
    fn a_stay_is_cut_where_its_phases_start() {
        assert_eq!(
            band([(0, None, 9), (5, None, 9)]).phases(),
            [vec![(Waiting, 0, 5), (Running, 5, 9)], vec![(Running, 5, 9)]]
        );
        let phases = band([(0, Some(4), 60), (2, Some(4), 60), (50, None, 58)]).phases();
        assert_eq!(phases[0], [(Waiting, 0, 2), (First, 2, 4), (WaitingWithPartial, 4, 50), (Second, 50, 60)]);
        assert_eq!(phases[2], [(Second, 50, 58)]);
    }

    #[test]
    fn work_is_never_folded() {
        assert!(!figure(band((0..100).map(|rank| (0, None, 5_000 + rank / 10)))).to_string().contains("folded"));
    }

    #[test]
    fn one_late_rank_among_thousands_gets_a_row_and_the_wait_is_folded() {
        let figure = figure(band((0..4096).map(|rank| (if rank == 1234 { 2_000_000 } else { 0 }, None, 2_005_000))));
        let text = figure.to_string();
        assert!(text.contains(">rank 1234<") && text.contains("2 ms folded") && figure.height < 600.0);
    }
}
