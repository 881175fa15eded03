//! What a sweep runs: every combination of its axes, at every size.

use std::num::NonZeroUsize;
use std::path::Path;
use std::str::FromStr;

use clap::ArgAction;
use genz_fabric::limits;
use genz_fabric::units::{Size, parse_count, parse_size};
use genz_lab::algorithm::CustomAlgorithm;
use genz_lab::scenario::{Driver, Model, Workload};
use genz_lab::{Algorithm, Error, Kind, Scenario};
use genz_runtime::setup;
use genz_schedule::algorithms;

use crate::failure::Failure;
use crate::runs::flags::{Flags, OfRun, Set};
use crate::runs::scenarios;

/// The flags of `run` and `sim`, without those that a sweep has its own form of, and those that name one run's files.
pub(super) struct OfBench;

impl Set for OfBench {
    fn args() -> Vec<(&'static str, clap::Arg)> {
        const LEFT_OUT: [&str; 8] = ["topology", "algorithm", "skew", "count", "counts", "capture", "input", "output"];
        OfRun::args().into_iter().filter(|(key, _)| !LEFT_OUT.contains(key)).collect()
    }
}

/// What varies. Each flag takes a list, separated by commas.
#[derive(clap::Args)]
#[command(next_help_heading = "Sweep")]
pub struct Axes {
    /// Sizes and ranges of them. As in nccl-tests, a size is the longest vector that one rank gives or gets
    #[arg(long, alias = "size", value_name = "LIST", value_delimiter = ',', default_value = "8..1MiB")]
    sizes: Vec<Sizes>,
    /// From one size of a range to the next
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u64).range(2..))]
    factor: u64,
    /// Elements for each rank, in place of sizes
    #[arg(long, alias = "counts", value_name = "LIST", value_delimiter = ',', value_parser = parse_count)]
    #[arg(conflicts_with = "sizes")]
    count: Vec<u64>,
    /// Algorithms, or `all` that offer the collective
    #[arg(long, alias = "algorithms", value_name = "LIST", value_delimiter = ',', default_value = "accelerator")]
    algorithm: Vec<String>,
    /// Topologies, such as star:16, tree:4x8, clos:32x16x8, fat-tree:4, torus:8x8 or a .toml file
    #[arg(long, alias = "topologies", value_name = "LIST", value_delimiter = ',')]
    topology: Vec<String>,
    /// Each is `none`, a time by which the last rank is late, or values of --late joined by +: 3=1ms+5=2ms
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "none")]
    lateness: Vec<String>,
    /// Skew modes: wait, two-phase, quorum, solo
    #[arg(long, alias = "skews", value_name = "LIST", value_delimiter = ',', default_value = "wait")]
    skew: Vec<String>,
    /// Any other setting: loss=0,0.01 or rate=25Gb/s,100Gb/s. Repeatable
    #[arg(long, value_name = "KEY=LIST", action = ArgAction::Append)]
    vary: Vec<String>,
    /// Runs for each row, with seeds that count up from --seed
    #[arg(long, value_name = "N", default_value = "1")]
    seeds: NonZeroUsize,
    /// Run only part I of N. Parts may be numbered from 0 or from 1
    #[arg(long, value_name = "I/N", default_value = "1/1")]
    shard: Shard,
}

/// Every run of this shard.
pub struct Sweep {
    /// What every run has in common.
    pub base: Scenario,
    pub series: Vec<Series>,
    pub points: Vec<Point>,
    /// Runs for each point.
    pub seeds: usize,
}

/// One value of every axis but the size.
pub struct Series {
    /// Its values on the axes that have several.
    pub name: String,
    /// The same, one by one.
    pub settings: Vec<Setting>,
    pub scenario: Scenario,
    pub ranks: u64,
    pub lateness: String,
    /// Its values of `--vary`, as `key=value`.
    pub varied: String,
}

/// One value of one axis.
#[derive(Clone, Debug)]
pub struct Setting {
    pub key: String,
    pub value: String,
    /// As it stands in a series' name.
    pub label: String,
}

/// One row.
#[derive(Clone, Copy)]
pub struct Point {
    pub series: usize,
    pub count: u64,
}

impl Sweep {
    pub(super) fn new(
        what: &Path,
        driver: Driver,
        axes: &Axes,
        settings: &Flags<OfBench>,
        customs: &[CustomAlgorithm],
    ) -> Result<Self, Failure> {
        if what.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")) {
            return Err(Failure::usage("a sweep takes a collective, a trace or a schedule, and not a scenario file"));
        }
        let mut base = scenarios::named(what, settings)?;
        base.driver = driver;
        let workload = &mut base.workloads[0];
        let (is_job, own_count) = (workload.is_from_file(), workload.count);
        if driver != Driver::Sim && !is_job && !settings.has("iterations") {
            workload.iterations = 20;
        }

        let dimensions = axes.dimensions(&base)?;
        // A job has its own sizes.
        let given_counts = if is_job { vec![own_count] } else { axes.count.clone() };
        let sizes: Vec<u64> = axes.sizes.iter().flat_map(|sizes| sizes.steps(axes.factor)).collect();
        let product = |start: usize| dimensions.iter().fold(start, |all, axis| all.saturating_mul(axis.values.len()));
        let rows = if given_counts.is_empty() { sizes.len() } else { given_counts.len() };
        limits::SWEEP_RUNS.check(product(rows.saturating_mul(axes.seeds.get())) as u64).map_err(Failure::usage)?;

        let series = (0..product(1)).map(|index| Series::new(&base, &dimensions, index, customs));
        let series = series.collect::<Result<Vec<_>, _>>()?;
        let points = series.iter().enumerate().flat_map(|(index, series)| {
            let counts = if given_counts.is_empty() { series.counts(&sizes) } else { given_counts.clone() };
            counts.into_iter().map(move |count| Point { series: index, count })
        });
        let points = points.skip(axes.shard.index).step_by(axes.shard.of).collect();
        Ok(Self { base, series, points, seeds: axes.seeds.get() })
    }

    pub fn runs(&self) -> usize {
        self.points.len() * self.seeds
    }

    /// Run `run` is one seed of point `run / seeds`.
    pub fn scenario(&self, run: usize) -> Scenario {
        let point = self.points[run / self.seeds];
        let mut scenario = self.series[point.series].scenario.clone();
        scenario.seed = scenario.seed.wrapping_add((run % self.seeds) as u64);
        scenario.workloads[0].count = point.count;
        scenario
    }

    pub fn title(&self) -> String {
        let times = match (self.base.driver, self.base.model) {
            (Driver::Sim, Model::Flow) => "virtual time, flow model",
            (Driver::Sim, _) => "virtual time",
            _ => "this machine's time",
        };
        let mut topologies = self.series.iter().map(|series| &series.scenario.topology);
        let only = topologies.next().filter(|first| topologies.all(|other| other == *first));
        let on = only.map_or(String::new(), |topology| format!(" on {topology}"));
        format!("{}{on}, driver {} ({times})", self.base.workloads[0].what(), self.base.driver)
    }

    pub fn describe(&self, point: &Point) -> String {
        let series = &self.series[point.series];
        let size = format!(" at {}", Size(series.bytes(point.count)));
        format!("{}{}", series.name, if series.workload().is_from_file() { "" } else { &size })
    }
}

impl Series {
    /// Combination number `index`, with the last axis changing fastest.
    fn new(
        base: &Scenario,
        dimensions: &[Axis],
        mut index: usize,
        customs: &[CustomAlgorithm],
    ) -> Result<Self, Failure> {
        let mut chosen = Vec::new();
        for axis in dimensions.iter().rev() {
            chosen.insert(0, (axis, axis.values[index % axis.values.len()].trim()));
            index /= axis.values.len();
        }
        let (mut scenario, mut lateness) = (base.clone(), "none");
        for &(axis, value) in &chosen {
            let custom = customs.iter().find(|custom| custom.name() == value);
            match axis.key.as_str() {
                LATENESS => lateness = value,
                "algorithm" if custom.is_some() => scenario.workloads[0].custom = custom.cloned(),
                key => scenario.set(key, value)?,
            }
        }
        let topology = setup::topology(&scenario)?;
        let ranks = setup::placement(&scenario, &topology)?.len() as u64;
        add_lateness(&mut scenario, lateness, ranks)?;

        let list = |wanted: fn(&Axis) -> bool| {
            let kept = chosen.iter().filter(|(axis, _)| wanted(axis));
            Vec::from_iter(kept.map(|&(axis, value)| Setting {
                key: axis.key.clone(),
                value: value.into(),
                label: axis.label(value),
            }))
        };
        let join = |settings: &[Setting]| Vec::from_iter(settings.iter().map(|it| &*it.label)).join(", ");
        let settings = list(|axis| axis.values.len() > 1 || axis.key == "algorithm");
        let (name, varied) = (join(&settings), join(&list(|axis| axis.extra)));
        Ok(Self { name, settings, scenario, ranks, lateness: lateness.to_owned(), varied })
    }

    pub fn workload(&self) -> &Workload {
        &self.scenario.workloads[0]
    }

    /// The size of a collective of `count` elements.
    pub fn bytes(&self, count: u64) -> u64 {
        let shares = match self.workload().collective {
            _ if self.workload().is_from_file() => 0,
            Kind::Barrier => 0,
            kind if kind.has_blocks() => self.ranks,
            _ => 1,
        };
        count.saturating_mul(shares * self.workload().data_type.size() as u64)
    }

    /// The count nearest below each size. Only a size of 0 gets no element at all.
    fn counts(&self, sizes: &[u64]) -> Vec<u64> {
        let count = |&size: &u64| size.checked_div(self.bytes(1)).map_or(0, |count| count.max(size.min(1)));
        let mut counts: Vec<_> = sizes.iter().map(count).collect();
        counts.dedup();
        counts
    }
}

pub const LATENESS: &str = "lateness";

struct Axis {
    key: String,
    values: Vec<String>,
    /// It came from `--vary`.
    extra: bool,
}

impl Axis {
    fn label(&self, value: &str) -> String {
        match self.key.as_str() {
            key if self.extra => format!("{key}={value}"),
            LATENESS => format!("late {value}"),
            _ => value.to_owned(),
        }
    }
}

impl Axes {
    fn dimensions(&self, base: &Scenario) -> Result<Vec<Axis>, Failure> {
        let topologies = if self.topology.is_empty() { vec![base.topology.clone()] } else { self.topology.clone() };
        // A trace takes the algorithms of its commonest collective.
        let kind = if base.workloads[0].is_from_file() { Kind::AllReduce } else { base.workloads[0].collective };
        let axis = |key: &str, values: Vec<String>| Axis { key: key.to_owned(), values, extra: false };
        let expand = |name: &String| match name.trim().eq_ignore_ascii_case("all") {
            true => algorithms::offering(kind).iter().map(Algorithm::to_string).collect(),
            false => vec![name.clone()],
        };
        let mut dimensions = vec![
            axis("topology", topologies),
            axis("algorithm", self.algorithm.iter().flat_map(expand).collect()),
            axis("skew", self.skew.clone()),
            axis(LATENESS, self.lateness.clone()),
        ];
        for text in &self.vary {
            let form = || Failure::usage(format_args!("--vary {text:?} is not like loss=0,0.01"));
            let (key, values) = text.split_once('=').ok_or_else(form)?;
            let key = key.trim().trim_start_matches('-').to_lowercase();
            if ["count", "capture", "output"].contains(&&*key) || dimensions.iter().any(|axis| axis.key == key) {
                return Err(Failure::usage(format_args!("--vary cannot take {key}, which the sweep sets itself")));
            }
            dimensions.push(Axis { key, values: values.split(',').map(str::to_owned).collect(), extra: true });
        }
        Ok(dimensions)
    }
}

fn add_lateness(scenario: &mut Scenario, lateness: &str, ranks: u64) -> Result<(), Error> {
    lateness.split('+').filter(|part| !part.eq_ignore_ascii_case("none")).try_for_each(|part| {
        let whom = if part.contains('=') { String::new() } else { format!("{}=", ranks - 1) };
        scenario.set("late", &(whom + part))
    })
}

/// One size, or a range with both ends included.
#[derive(Clone, Copy)]
struct Sizes {
    first: u64,
    last: u64,
}

impl Sizes {
    fn steps(self, factor: u64) -> impl Iterator<Item = u64> {
        let next = move |&size: &u64| (size < self.last).then(|| size.saturating_mul(factor).clamp(1, self.last));
        std::iter::successors(Some(self.first), next)
    }
}

impl FromStr for Sizes {
    type Err = Box<dyn std::error::Error + Send + Sync>;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (first, last) = text.split_once("..").or_else(|| text.split_once(':')).unwrap_or((text, text));
        let (first, last) = (parse_size(first)?, parse_size(last)?);
        limits::VECTOR_BYTES.check(last)?;
        if first <= last { Ok(Self { first, last }) } else { Err("a range rises, as in 8..1MiB".into()) }
    }
}

/// Every `of`-th row, from row `index`.
#[derive(Clone, Copy)]
struct Shard {
    index: usize,
    of: usize,
}

impl FromStr for Shard {
    type Err = &'static str;

    /// Part 0 is part N, so that arrays numbered from 0 and from 1 both cover the sweep exactly.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text.split_once('/').and_then(|(i, n)| Some((i.trim().parse().ok()?, n.trim().parse().ok()?)));
        match numbers {
            Some((part, of @ 1..)) if part <= of => {
                Ok(Self { index: usize::checked_sub(part, 1).unwrap_or(of - 1), of })
            }
            _ => Err("write I/N with N at least 1 and I at most N, as in 3/8"),
        }
    }
}
