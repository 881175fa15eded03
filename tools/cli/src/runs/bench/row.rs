//! One row of results, from the runs of one setting.

use genz_collective::CollectiveParams;
use genz_fabric::driver::Progress;
use genz_lab::report::{Status, Workload};
use genz_lab::scenario::{Driver, Model};
use genz_lab::{DataType, Error, Kind, Op, Scenario, Skew};
use genz_runtime::RunOptions;
use serde::Serialize;

use super::sweep::{Point, Setting, Sweep};

/// A row of the JSON and of the CSV. Times are for one collective, and bandwidths are in GB/s.
#[derive(Debug, Default, Serialize)]
pub struct Row {
    pub series: String,
    pub driver: Driver,
    /// Or `trace`, or `goal`.
    pub collective: &'static str,
    pub topology: String,
    pub ranks: u64,
    pub algorithm: String,
    pub skew: Skew,
    pub lateness: String,
    pub varied: String,
    pub size: u64,
    pub count: u64,
    #[serde(rename = "type")]
    pub data_type: Option<DataType>,
    pub op: Option<Op>,
    pub time_ns: u64,
    pub algbw: f64,
    pub busbw: f64,
    /// `None` if results were not checked.
    pub wrong: Option<u64>,
    pub median_ns: u64,
    pub p99_ns: u64,
    pub after_last_ns: u64,
    pub to_partial_ns: Option<u64>,
    pub busiest_link: String,
    pub busiest_link_bytes: u64,
    pub retransmissions: u64,
    pub seeds: u64,
    pub iterations: u64,
    pub status: Status,
    /// The algorithm that ran, and why that is not the one asked for.
    pub path: String,
    pub fallback: Option<String>,
    pub error: Option<String>,
    #[serde(skip)]
    pub notes: Vec<String>,
    pub model: Model,
    /// For a trace, the ranks' means.
    pub compute_ns: Option<u64>,
    pub exposed_ns: Option<u64>,
    #[serde(skip)]
    pub is_job: bool,
    #[serde(skip)]
    pub settings: Vec<Setting>,
}

/// What is kept of one run.
pub struct Sample {
    seed: u64,
    workload: Workload,
    status: Status,
    busiest: (u64, String),
    retransmissions: u64,
    error: Option<String>,
    notes: Vec<String>,
}

impl Sample {
    pub fn take(scenario: &Scenario, progress: Option<Progress>) -> Result<Self, Error> {
        let mut report = genz_lab::run_with(scenario, RunOptions { progress, ..RunOptions::default() })?;
        let workload = report.workloads.swap_remove(0);
        let busiest = report.links.into_iter().rev().max_by_key(|link| link.bytes).unwrap_or_default();
        Ok(Self {
            seed: scenario.seed,
            status: report.status,
            busiest: (busiest.bytes / workload.iterations.max(1), busiest.link),
            retransmissions: report.retransmissions,
            error: report.errors.into_iter().next(),
            notes: report.notes,
            workload,
        })
    }
}

impl Row {
    /// `samples` has one for each seed, in any order.
    pub fn new(sweep: &Sweep, point: &Point, mut samples: Vec<Sample>) -> Self {
        samples.sort_by_key(|sample| sample.seed);
        let (series, first, seeds) = (&sweep.series[point.series], &samples[0], samples.len() as u64);
        let (asked, size) = (series.workload(), series.bytes(point.count));
        let each = |figure: fn(&Sample) -> u64| samples.iter().map(figure);
        let mean = |figure| (each(figure).map(u128::from).sum::<u128>() / u128::from(seeds)) as u64;
        let time_ns = mean(|sample| sample.workload.time_ns);
        let of_trace = |figure| samples.iter().all(|sample| sample.workload.trace.is_some()).then(|| mean(figure));
        let is_job = asked.is_from_file();
        let algbw = if time_ns == 0 { 0.0 } else { size as f64 / time_ns as f64 };
        let (busiest_link_bytes, busiest_link) =
            samples.iter().map(|sample| &sample.busiest).max().cloned().unwrap_or_default();
        Self {
            series: series.name.clone(),
            driver: series.scenario.driver,
            model: series.scenario.model,
            collective: asked.what(),
            compute_ns: of_trace(|sample| sample.workload.trace.as_ref().map_or(0, |times| times.compute_ns)),
            exposed_ns: of_trace(|sample| sample.workload.trace.as_ref().map_or(0, |times| times.exposed_ns)),
            is_job,
            settings: series.settings.clone(),
            topology: series.scenario.topology.clone(),
            ranks: series.ranks,
            algorithm: asked.algorithm_name().into(),
            skew: asked.skew,
            lateness: series.lateness.clone(),
            varied: series.varied.clone(),
            size,
            count: if is_job { 0 } else { point.count },
            data_type: (asked.collective != Kind::Barrier && !is_job).then_some(asked.data_type),
            op: (CollectiveParams::new(asked.collective, 0).reduces() && !is_job).then_some(asked.op),
            time_ns,
            algbw,
            busbw: algbw * bus_factor(asked.collective, series.ranks as f64),
            wrong: (series.scenario.verify
                && !is_job
                && !series.scenario.timing_only
                && series.scenario.model == Model::Packet)
                .then(|| each(|sample| sample.workload.wrong).sum()),
            median_ns: percentile(each(|sample| sample.workload.duration.median_ns), 50),
            p99_ns: percentile(each(|sample| sample.workload.duration.p99_ns), 99),
            after_last_ns: mean(|sample| sample.workload.after_last.mean_ns),
            to_partial_ns: (first.workload.to_partial)
                .map(|_| mean(|sample| sample.workload.to_partial.unwrap_or_default().mean_ns)),
            busiest_link,
            busiest_link_bytes,
            retransmissions: each(|sample| sample.retransmissions).sum(),
            seeds,
            iterations: first.workload.iterations,
            status: samples.iter().map(|sample| sample.status).max().unwrap_or_default(),
            path: first.workload.path.clone(),
            fallback: first.workload.fallback.clone(),
            error: samples.iter().find_map(|sample| Some(format!("seed {}: {}", sample.seed, sample.error.as_ref()?))),
            notes: first.notes.clone(),
        }
    }

    pub fn is_good(&self) -> bool {
        self.status == Status::Ok
    }
}

/// The factor of nccl-tests from algorithm bandwidth to bus bandwidth: what the best point-to-point algorithm would
/// put on a rank's link. Accelerators put less, so their bus bandwidth can exceed the link's rate.
fn bus_factor(kind: Kind, ranks: f64) -> f64 {
    match kind {
        _ if kind.is_all_reduce() => 2.0 * (ranks - 1.0) / ranks,
        _ if kind.has_blocks() => (ranks - 1.0) / ranks,
        _ => 1.0,
    }
}

/// By nearest rank. There must be a value.
fn percentile(values: impl Iterator<Item = u64>, percent: usize) -> u64 {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable();
    values[(values.len() * percent).div_ceil(100) - 1]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_go_by_nearest_rank() {
        assert_eq!([50, 99].map(|percent| percentile((1..=200).rev(), percent)), [100, 198]);
        assert_eq!([50, 99].map(|percent| percentile([7].into_iter(), percent)), [7, 7]);
    }
}
