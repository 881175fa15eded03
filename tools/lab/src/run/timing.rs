//! How skewed one workload's iterations were and how long they took, in memory that does not grow with their number.

use std::collections::BTreeMap;

use genz_fabric::{Span, Time};
use genz_runtime::workload::log::Record;
use hdrhistogram::Histogram;

use crate::report::{self, Straggler, Summary};

/// How many of the ranks that came last are named.
const STRAGGLERS: usize = 8;

#[derive(Default)]
pub(super) struct Timing {
    /// Iterations that some members have yet to report.
    pending: BTreeMap<u64, Vec<Interval>>,
    span: Option<(Time, Time)>,
    /// How many iterations any member has ended.
    pub iterations: u64,
    /// The time in which some iteration was open, and when the latest to be closed ended.
    busy: (Span, Time),
    duration: Spread,
    arrival_skew: Spread,
    punctual_wait: Spread,
    to_partial: Spread,
    after_last: Spread,
    last: BTreeMap<u32, u64>,
}

#[derive(Clone, Copy)]
struct Interval {
    rank: u32,
    /// When the computation before it began.
    began: Time,
    entered: Time,
    partial: Option<Time>,
    done: Time,
}

#[derive(Default)]
struct Spread {
    /// In nanoseconds. It is made on first use, since a scenario may have thousands of workloads.
    histogram: Option<Histogram<u64>>,
    sum_ps: u128,
    range_ns: Option<(u64, u64)>,
}

impl Timing {
    pub fn add(&mut self, rank: u32, record: &Record, members: usize) {
        let Record { iteration, computed, entered, partial, done, .. } = *record;
        let began = Time::ZERO + (entered - Time::ZERO - computed);
        self.span = Some(self.span.map_or((began, done), |(first, last)| (first.min(began), last.max(done))));
        self.iterations = self.iterations.max(iteration + 1);
        let intervals = self.pending.entry(iteration).or_default();
        intervals.push(Interval { rank, began, entered, partial, done });
        if intervals.len() == members {
            let intervals = self.pending.remove(&iteration).unwrap_or_default();
            self.close(&intervals);
        }
    }

    /// From the start of the first computation to the last completion.
    pub fn span(&self) -> Option<(Time, Time)> {
        self.span
    }

    /// Fills in the workload's times. Iterations that dead members never reported count as the living saw them.
    ///
    /// A workload that `takes_turns` with others is not charged for the time between its iterations.
    pub fn finish(mut self, workload: &mut report::Workload, takes_turns: bool) {
        for intervals in std::mem::take(&mut self.pending).values() {
            self.close(intervals);
        }
        let whole = self.span.map_or(Span::ZERO, |(first, last)| last - first);
        workload.time_ns = ((if takes_turns { self.busy.0 } else { whole }) / self.iterations.max(1)).as_ns();
        workload.duration = self.duration.summary().unwrap_or_default();
        workload.arrival_skew = self.arrival_skew.summary().unwrap_or_default();
        workload.punctual_wait = self.punctual_wait.summary().unwrap_or_default();
        workload.to_partial = self.to_partial.summary();
        workload.after_last = self.after_last.summary().unwrap_or_default();
        workload.last = self.last.into_iter().map(|(rank, times)| Straggler { rank, times }).collect();
        workload.last.sort_by_key(|straggler| std::cmp::Reverse(straggler.times));
        workload.last.truncate(STRAGGLERS);
    }

    fn close(&mut self, intervals: &[Interval]) -> Option<()> {
        let first = intervals.iter().map(|interval| interval.entered).min()?;
        let last = intervals.iter().max_by_key(|interval| (interval.entered, interval.rank))?;
        let done = intervals.iter().map(|interval| interval.done).max()?;
        let skew = last.entered - first;
        let began = intervals.iter().map(|interval| interval.began).min()?;
        self.busy = (self.busy.0 + (done - began.max(self.busy.1)), done.max(self.busy.1));
        self.duration.add(done - first);
        self.arrival_skew.add(skew);
        self.after_last.add(done - last.entered);
        if skew > Span::ZERO {
            *self.last.entry(last.rank).or_default() += 1;
        }
        let punctual = || intervals.iter().filter(|interval| interval.entered <= first + skew / 2);
        let waited: u128 = punctual().map(|interval| u128::from((interval.done - interval.entered).as_ps())).sum();
        self.punctual_wait.add(Span::from_ps((waited / punctual().count() as u128) as u64));
        self.to_partial.add(punctual().filter_map(|interval| interval.partial).max()? - first);
        Some(())
    }
}

impl Spread {
    fn add(&mut self, span: Span) {
        let ns = span.as_ns();
        let histogram = self.histogram.get_or_insert_with(|| Histogram::new(2).expect("2 digits are within 0 to 5"));
        // It grows to hold any value.
        let _ = histogram.record(ns);
        self.sum_ps += u128::from(span.as_ps());
        self.range_ns = Some(self.range_ns.map_or((ns, ns), |(least, most)| (least.min(ns), most.max(ns))));
    }

    fn summary(&self) -> Option<Summary> {
        let (histogram, (least, max_ns)) = self.histogram.as_ref().zip(self.range_ns)?;
        // Keeping to the true range makes a time that never varies exact.
        let at = |quantile| histogram.value_at_quantile(quantile).clamp(least, max_ns);
        let mean_ns = (self.sum_ps / u128::from(histogram.len()) / 1000) as u64;
        Some(Summary { mean_ns, median_ns: at(0.5), p99_ns: at(0.99), max_ns })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Status;

    #[test]
    fn a_rare_straggler_shows_in_the_tail_and_by_name() {
        let mut timing = Timing::default();
        for (rank, iteration) in (0..3).flat_map(|rank| (0..100).map(move |iteration| (rank, iteration))) {
            let at = |us: u64| Time::ZERO + Span::from_us(iteration * 1000 + us);
            let late = if iteration < 2 { 500 } else { 0 };
            let (entered, partial) = if rank == 1 { (at(late), None) } else { (at(0), Some(at(4))) };
            let (done, status) = (at(late + 10), Status::Ok);
            timing.add(
                rank,
                &Record { job: 0, iteration, computed: Span::ZERO, entered, partial, done, retransmissions: 0, status },
                3,
            );
        }
        assert!(timing.pending.is_empty());
        let mut workload = report::Workload { iterations: 100, ..Default::default() };
        timing.finish(&mut workload, true);
        assert_eq!(workload.time_ns, 20_000);
        assert_eq!(workload.arrival_skew, Summary { mean_ns: 10_000, median_ns: 0, p99_ns: 500_000, max_ns: 500_000 });
        assert_eq!((workload.punctual_wait.mean_ns, workload.after_last.p99_ns), (20_000, 10_000));
        assert_eq!(workload.to_partial.map(|summary| summary.median_ns), Some(4000));
        assert_eq!(workload.last, [Straggler { rank: 1, times: 2 }]);
    }
}
