//! Runs a scenario: checks it, starts the fabric, makes the groups, conducts the players, and reports.

mod counting;
mod flows;
mod judge;
mod seating;
mod share;
mod tally;
mod timing;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use genz_accelerator::Defect;
use genz_capture::AtomicFile;
use genz_collective::GroupPlan;
use genz_fabric::driver::Driver;
use genz_fabric::topology::Topology;
use genz_fabric::{NodeId, Span, Time, limits};
use genz_linux::Linux;
use genz_sim::Sim;

use self::counting::Reading;
use self::judge::Judge;
pub use self::judge::Observed;
pub use self::share::run_share;
use self::tally::Tally;
use crate::assembly::{self, Assembly, Control, Inspection, Mishaps, Notice, Station};
use crate::ip::{self, Ip};
use crate::workload::Script;
use crate::workload::player::{Order, Part, Player, Word};
use crate::{Error, Report, Result, Scenario, memory, scenario, setup};

/// Runs a scenario to its end. A collective that fails or is aborted is no error: the report's status says so.
///
/// ```
/// use genz_lab::report::Status;
/// use genz_lab::scenario::Workload;
/// use genz_lab::{Kind, Scenario};
///
/// let mut scenario = Scenario::new("tree:2x4").with(Workload::new(Kind::AllReduce));
/// scenario.set("late", "3=2ms")?;
/// let report = genz_lab::run(&scenario)?;
/// assert_eq!((report.status, report.workloads[0].last[0].rank), (Status::Ok, 3));
/// # Ok::<(), genz_lab::Error>(())
/// ```
pub fn run(scenario: &Scenario) -> Result<Report> {
    Checked::new(scenario)?.ready(false)?.run(None, None)
}

/// Runs a scenario with a bug planted in its accelerators, if one is given, and shows the observer every end.
pub fn run_observed(scenario: &Scenario, defect: Option<Defect>, observer: &mut dyn FnMut(Observed)) -> Result<Report> {
    Checked::new(scenario)?.ready(true)?.run(defect, Some(observer))
}

/// The groups that a run would start with, each with its name.
pub fn plans(scenario: &Scenario) -> Result<Vec<(String, Arc<GroupPlan>)>> {
    let checked = Checked::new(scenario)?;
    let mut manager = assembly::manager(&checked.topology, scenario.slots);
    let tables = checked.tables(checked.acts().swap_remove(0), &|_| true, None);
    let plan = |table: seating::Table| {
        let name = checked.script.groups[checked.script.jobs[table.jobs[0]].group].name.clone();
        Ok((name, manager.create(&table.spec).map_err(Error::input)?.plan))
    };
    tables.into_iter().map(plan).collect()
}

/// A scenario in which nothing is left to be refused.
struct Checked<'a> {
    scenario: &'a Scenario,
    topology: Arc<Topology>,
    /// By rank.
    nodes: Vec<NodeId>,
    script: Arc<Script>,
    mishaps: Mishaps,
    flows: Vec<ip::Flow>,
    /// This machine's part, if others run the rest.
    share: Option<genz_linux::Options>,
    /// The first group's window and retry timer, once it has been made.
    tuning: OnceCell<(u32, Span)>,
}

impl<'a> Checked<'a> {
    fn new(scenario: &'a Scenario) -> Result<Self> {
        let topology = setup::topology(scenario)?;
        let nodes = setup::placement(scenario, &topology)?;
        let script = Arc::new(Script::new(scenario, nodes.len() as u32)?);
        let mishaps = Mishaps::new(scenario, &topology)?;
        let flows = flows::resolve(scenario, &topology)?;
        Ok(Self { scenario, topology, nodes, script, mishaps, flows, share: None, tuning: OnceCell::new() })
    }

    /// Makes sure of the memory, the inputs and the places for outputs.
    fn ready(mut self, report_all: bool) -> Result<Self> {
        if let Some(&node) =
            self.topology.nodes().iter().find(|&&node| self.topology.is_external(node) && self.share.is_none())
        {
            let name = self.topology.name(node);
            return Err(Error::input(format_args!("{name} is external, so nothing here plays it; see `genz node`")));
        }
        if self.scenario.driver != scenario::Driver::Sim {
            let processes = self.topology.endpoints().len() + self.topology.switches().len();
            let within = limits::PROCESSES.check(processes as u64);
            within.map_err(|error| Error::input(format_args!("{error}; use `genz sim`")))?;
        }
        memory::check(&self.script, &self.topology)?;
        let script = Arc::get_mut(&mut self.script).expect("no node has the script yet");
        script.report_all = report_all;
        script.read_inputs()?;
        let unwritable = |path: &Path, error| Error::input(format_args!("cannot write {}: {error}", path.display()));
        for folder in (0..script.jobs.len()).filter_map(|job| script.output_folder(job)) {
            let tried = std::fs::create_dir_all(&folder).and_then(|()| AtomicFile::create(folder.join("0.bin")));
            tried.map_err(|error| unwritable(&folder, error))?;
        }
        // Opening a pipe only to close it would end its reader.
        let capture = self.scenario.capture.as_ref();
        if let Some(path) = capture.filter(|path| !path.exists() || path.is_file() || path.is_dir()) {
            AtomicFile::create(path).map_err(|error| unwritable(path, error))?;
        }
        Ok(self)
    }

    fn run(&self, defect: Option<Defect>, observer: Option<&mut dyn FnMut(Observed)>) -> Result<Report> {
        let Self { scenario, topology, .. } = self;
        let ranks: BTreeMap<_, _> = self.nodes.iter().copied().zip(0..).collect();
        let make = |node| {
            let player = Player::new(Arc::clone(&self.script), ranks.get(&node).copied().unwrap_or(0));
            Station::new(scenario, topology, node, player).with_defect(defect).with_ip(Ip::flows(
                topology,
                node,
                &self.flows,
            ))
        };
        let tally = Tally::new(self, observer.map(|observer| observer as _));
        let (topology, config) = (Arc::clone(topology), setup::driver_config(scenario));
        match scenario.driver {
            scenario::Driver::Sim => Conductor::new(self, Sim::new(topology, config, make)?, &ranks, tally).conduct(),
            _ => {
                let options = self.share.clone().unwrap_or_else(|| setup::linux_options(scenario));
                let driver = Linux::new(topology, config, options, make)?;
                Conductor::new(self, driver, &ranks, tally).conduct()
            }
        }
    }
}

/// The supervisor of one run.
struct Conductor<'a, D> {
    checked: &'a Checked<'a>,
    fabric: Assembly<Player, D>,
    ranks: &'a BTreeMap<NodeId, u32>,
    tally: Tally<'a>,
    /// The counters when the clock started, once it has.
    baseline: Option<Reading>,
    dead: BTreeSet<u32>,
}

impl<'a, D: Driver<Station<Player>>> Conductor<'a, D> {
    fn new(checked: &'a Checked, driver: D, ranks: &'a BTreeMap<NodeId, u32>, tally: Tally<'a>) -> Self {
        let fabric = Assembly::new(driver, checked.scenario.slots);
        Self { checked, fabric, ranks, tally, baseline: None, dead: BTreeSet::new() }
    }

    fn conduct(mut self) -> Result<Report> {
        for act in self.checked.acts() {
            let players = self.seat(act)?;
            let at = self.start(&players)?;
            let origin = self.tally.origin;
            self.perform(&players, || Order::Start { at, origin })?;
            self.collect(&players)?;
        }
        self.run_flows(None)?;
        self.linger()?;
        let nodes = self.settle()?;
        let after = Reading { nodes, links: self.fabric.driver.finish()? };
        let dead: Vec<_> = self.dead.into_iter().collect();
        Ok(self.tally.finish(&self.baseline.unwrap_or_default(), &after, &dead))
    }

    /// Makes an act's groups among the survivors, has its players make their buffers, and gives their endpoints.
    fn seat(&mut self, act: Range<usize>) -> Result<Vec<NodeId>> {
        let Checked { topology, nodes, script, mishaps, .. } = self.checked;
        let mut survivors = None;
        if self.baseline.is_some() {
            let (dead, down) = mishaps.failed(self.fabric.driver.now() - self.tally.origin);
            self.fabric.clear(&dead, &down)?;
            survivors = Some(seating::survivors(topology, nodes, &dead, &down));
        }
        let present = |rank: u32| survivors.as_ref().is_none_or(|alive| alive.contains(&nodes[rank as usize]));
        self.tally.judges.extend(act.clone().map(|job| Judge::new(script, job, Vec::new(), None)));
        let mut parts = BTreeMap::<NodeId, Vec<Part>>::new();
        // Machines that share a run must come to the same plans, whatever their buffers, and may start far apart.
        let is_shared = self.checked.share.is_some();
        for mut table in self.checked.tables(act, &present, self.fabric.driver.window_limit().filter(|_| !is_shared)) {
            if is_shared {
                table.spec.timers.give_up = table.spec.timers.timeout;
            }
            let plan = self.fabric.create(&table.spec)?;
            tracing::info!(
                group = plan.id,
                members = plan.size(),
                window = plan.window,
                lanes = plan.lanes,
                "group made"
            );
            self.checked.tuning.get_or_init(|| (plan.window, plan.timers.poll));
            for job in table.jobs {
                let judge = Judge::new(script, job, table.members.clone(), Some(&plan));
                let part =
                    Part { job: job as u32, group: plan.id, place: 0, members: plan.size(), params: judge.params };
                for (place, member) in (0..).zip(&plan.members) {
                    parts.entry(member.node).or_insert_with(|| Vec::with_capacity(1)).push(Part { place, ..part });
                }
                self.tally.judges[job] = judge;
            }
        }
        let players: Vec<_> = parts.keys().copied().collect();
        parts.values_mut().for_each(|parts| parts.sort_by_key(|part| part.job));
        self.order(parts.into_iter().map(|(node, parts)| (node, Order::Prepare(parts))))?;
        Ok(players)
    }

    /// Gives the moment at which an act starts. Before the first, warms up and starts the clock.
    fn start(&mut self, players: &[NodeId]) -> Result<Time> {
        if self.baseline.is_some() {
            return Ok(self.soon());
        }
        let mut baseline = Reading::default();
        if self.checked.script.jobs.iter().any(|job| job.warmup() > 0) {
            self.perform(players, || Order::WarmUp)?;
            baseline = Reading { nodes: self.settle()?, links: self.fabric.driver.stats()? };
        }
        self.baseline = Some(baseline);
        self.tally.origin = self.soon();
        self.fabric.suffer(&self.checked.mishaps, self.tally.origin)?;
        self.run_flows(Some(self.tally.origin))?;
        tracing::info!(at = %self.tally.origin, "the workloads start");
        Ok(self.tally.origin)
    }

    fn run_flows(&mut self, origin: Option<Time>) -> Result<()> {
        // Receivers first, so that none misses the packet that opens its flow.
        let flows = &self.checked.flows;
        let mut ends = flows.iter().map(|flow| flow.to).chain(flows.iter().map(|flow| flow.from));
        Ok(ends.try_for_each(|node| self.fabric.driver.control(node, Control::Flows(origin)))?)
    }

    /// A moment by which every node can have been told of it, so that all start together.
    fn soon(&self) -> Time {
        let telling = Span::from_us(2000 + 100 * self.checked.topology.len() as u64);
        self.fabric.driver.now() + if self.is_simulated() { Span::ZERO } else { telling }
    }

    fn is_simulated(&self) -> bool {
        self.checked.scenario.driver == scenario::Driver::Sim
    }

    fn perform(&mut self, players: &[NodeId], order: impl Fn() -> Order) -> Result<()> {
        let mut stuck = self.order(players.iter().map(|&node| (node, order())))?;
        if !stuck.is_empty() {
            stuck.sort_unstable();
            self.tally.stall(&stuck, &self.fabric.inspect()?);
        }
        Ok(())
    }

    /// Takes the rest of the players' logs, a few at a time, so that long results are not all held twice.
    fn collect(&mut self, players: &[NodeId]) -> Result<()> {
        self.order(players.iter().map(|&node| (node, Order::Release)))?;
        let longest = self.checked.script.jobs.iter().map(|job| job.bytes).max().unwrap_or(0);
        for some in players.chunks(((16 << 20) / longest.max(1)).clamp(1, 1024) as usize) {
            self.dead.extend(some.iter().filter(|&&node| self.fabric.is_dead(node)).map(|node| self.ranks[node]));
            self.order(some.iter().map(|&node| (node, Order::Collect)))?;
        }
        Ok(())
    }

    /// Gives players their orders and takes their logs until they are done. Returns the ranks that never will be.
    fn order(&mut self, orders: impl Iterator<Item = (NodeId, Order)>) -> Result<Vec<u32>> {
        let mut stuck = Vec::new();
        let silent = self.fabric.ask(orders.map(|(node, order)| (node, Control::Guest(order))), |node, notice| {
            let Notice::Guest(word) = notice else { return Ok(false) };
            match word {
                Word::Log(log) => return self.tally.take(self.ranks[&node], *log).map(|()| false),
                Word::Stalled => stuck.push(self.ranks[&node]),
                Word::Finished => {}
            }
            Ok(true)
        })?;
        stuck.extend(silent.iter().map(|node| self.ranks[node]));
        Ok(stuck)
    }

    /// Lets the last acknowledgments and notices arrive, for a bounded time, and gives the nodes' state then.
    fn settle(&mut self) -> Result<BTreeMap<NodeId, Inspection>> {
        let timeout = self.checked.script.jobs.iter().map(|job| job.workload.timeout).max().unwrap_or_default();
        let patience = match (self.is_simulated(), self.tally.has_failed()) {
            (true, _) => timeout,
            (false, true) => Span::from_ms(100),
            (false, false) => Span::from_ms(2000),
        };
        let end = self.fabric.driver.now() + patience;
        let mut pause = self.checked.tuning.get().map_or(patience, |&(_, poll)| poll);
        loop {
            let nodes = self.fabric.inspect()?;
            let now = self.fabric.driver.now();
            if now >= end || nodes.values().all(|state| state.idle) {
                return Ok(nodes);
            }
            self.fabric.idle_until(end.min(now + pause))?;
            pause = pause * 2;
        }
    }
}
