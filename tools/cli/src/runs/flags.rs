//! The flags that change a scenario. They are made from the tables that scenario files are read by.

use std::marker::PhantomData;

use clap::{Arg, ArgAction, ArgMatches, Command};
use genz_lab::scenario::{Driver, Workload};
use genz_lab::{Kind, Scenario};
use genz_scenario::hardware;
use genz_scenario::settings::{COSTS, FABRIC, FAULTS, RUN, SKEW, Setting, TRACE, WORKLOAD};
use serde_json::Value;

use crate::failure::Failure;

const HARDWARE: &str = "hardware";

/// The topology, its links, the seed, the capture and the faults.
pub type FabricFlags = Flags<OfFabric>;
/// Every flag of `run` and `sim` that is a setting.
pub type RunFlags = Flags<OfRun>;

/// The settings that were given on the command line.
pub struct Flags<S> {
    given: Vec<(&'static str, String)>,
    set: PhantomData<S>,
}

/// What joins network namespaces.
#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Link {
    /// veth pairs, with raw Ethernet sockets
    #[default]
    Veth,
    /// TAP interfaces
    Tap,
}

impl From<Link> for Driver {
    fn from(link: Link) -> Self {
        match link {
            Link::Veth => Self::Veth,
            Link::Tap => Self::Tap,
        }
    }
}

/// Which settings a command takes.
pub trait Set {
    fn args() -> Vec<(&'static str, Arg)>;
}

pub struct OfFabric;
/// A fabric for programs, in either driver.
pub struct OfPrograms;
pub struct OfRun;

impl Set for OfFabric {
    fn args() -> Vec<(&'static str, Arg)> {
        let scenario = Scenario::default();
        args("Fabric", FABRIC, &scenario).chain(args("Faults", FAULTS, &scenario)).collect()
    }
}

impl Set for OfPrograms {
    fn args() -> Vec<(&'static str, Arg)> {
        let preset = Arg::new(HARDWARE)
            .long(HARDWARE)
            .value_name("NAME")
            .value_parser(super::hardware::names())
            .ignore_case(true);
        let preset =
            preset.help("A preset of topology, rates and costs, which other flags override").help_heading("Fabric");
        let costs = Vec::from_iter(args("Costs in the simulator", COSTS, &Scenario::default()));
        // The preset comes first, so that the others are applied after it.
        [(HARDWARE, preset)].into_iter().chain(OfFabric::args()).chain(costs).collect()
    }
}

impl Set for OfRun {
    fn args() -> Vec<(&'static str, Arg)> {
        let (scenario, workload) = (Scenario::default(), Workload::new(Kind::AllReduce));
        let own = args("Workload", WORKLOAD, &workload).chain(args("Workload", RUN, &scenario));
        let own = own.chain(args("Late members", SKEW, &workload)).chain(args("Traces", TRACE, &workload));
        let mut all = OfPrograms::args();
        all.splice(1..1, own);
        all
    }
}

impl<S> Flags<S> {
    /// Overrides the scenario, and every workload that it has by now.
    pub fn apply(&self, scenario: &mut Scenario) -> Result<(), Failure> {
        let mut set = |(key, value): &(&str, String)| scenario.set(key, value);
        self.given.iter().try_for_each(&mut set).map_err(|error| Failure::usage(format_args!("--{error}")))
    }

    /// Whether the flag for this setting was given.
    pub fn has(&self, key: &str) -> bool {
        self.given.iter().any(|&(given, _)| given == key)
    }
}

impl<S: Set> clap::Args for Flags<S> {
    fn augment_args(command: Command) -> Command {
        command.args(S::args().into_iter().map(|(_, arg)| arg)).args_override_self(true)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<S: Set> clap::FromArgMatches for Flags<S> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Vec::new();
        for (key, arg) in S::args() {
            let Some(values) = matches.get_many::<String>(arg.get_id().as_str()) else { continue };
            if key == HARDWARE {
                given.extend(values.filter_map(|name| hardware::file(name)).flat_map(hardware::settings));
                continue;
            }
            if matches!(arg.get_action(), ArgAction::Append) {
                // A list on the command line replaces the file's.
                given.push((key, "none".into()));
            }
            given.extend(values.map(|value| (key, value.clone())));
        }
        Ok(Self { given, set: PhantomData })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| self.given.extend(flags.given))
    }
}

fn args<T>(
    heading: &'static str,
    settings: &'static [Setting<T>],
    defaults: &T,
) -> impl Iterator<Item = (&'static str, Arg)> {
    settings.iter().map(move |setting| (setting.key, arg(setting, (setting.get)(defaults)).help_heading(heading)))
}

fn arg<T>(setting: &Setting<T>, default: Value) -> Arg {
    let Setting { key, value, help, .. } = *setting;
    let switch = |name: String, to| Arg::new(key).long(name).num_args(0).default_missing_value(to);
    let valued = Arg::new(key).long(key).value_name(value).allow_negative_numbers(true);
    match default {
        Value::Bool(false) => switch(key.into(), "true").action(ArgAction::Set).help(help),
        Value::Bool(true) => {
            let help = format!("Do not {}{}", help[..1].to_lowercase(), &help[1..]);
            switch(format!("no-{key}"), "false").action(ArgAction::Set).help(help)
        }
        _ if setting.repeats => valued.action(ArgAction::Append).help(format!("{help}. Repeatable")),
        Value::Null => valued.help(help),
        Value::String(default) => valued.help(format!("{help} [default: {default}]")),
        number => valued.help(format!("{help} [default: {number}]")),
    }
}
