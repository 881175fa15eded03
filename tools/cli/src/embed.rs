//! The commands as functions, for the Python package.
//!
//! Keyword arguments become a command line and go through the same parser, so both have the same flags and messages.

use std::ffi::OsString;
use std::io::{self, Read, Write};

use clap::{ArgAction, CommandFactory, FromArgMatches, Parser};
use genz_fabric::driver::Progress;
use genz_lab::Scenario;
use genz_lab::algorithm::CustomAlgorithm;
use genz_lab::report::Status;
use genz_lab::scenario::Driver;
use genz_runtime::{RunOptions, setup};

use crate::analysis::{Pictures, explain, pictures};
pub use crate::failure::Failure;
use crate::packets::{self, Streams};
use crate::runs::flags::{Flags, OfPrograms};
use crate::runs::{self, bench, single};
use crate::{Cli, Command, failure};

/// Flags that only choose what a terminal shows.
const FOR_TERMINALS: [&str; 5] = ["help", "json", "log", "print-scenario", "tree"];

/// A command, with its one positional argument and its flags.
#[allow(missing_docs, reason = "the type describes its fields")]
pub struct Call {
    pub command: String,
    pub subject: OsString,
    pub flags: Vec<(String, Value)>,
}

/// The value of a keyword argument.
pub enum Value {
    /// For a flag that takes no value.
    Switch(bool),
    /// Several are a list, or the flag given again.
    Words(Vec<String>),
}

/// What a command has found.
pub struct Outcome {
    /// What `--json` prints.
    pub json: String,
    /// What would have made the command exit with an error after printing that.
    pub warnings: Vec<String>,
    /// What a terminal shows.
    pub text: String,
    draw: Box<dyn Fn() -> Pictures + Send + Sync>,
}

impl Outcome {
    /// The body of the page of `--report`, with a style that touches nothing outside it.
    pub fn html(&self) -> String {
        (self.draw)().page.fragment()
    }
}

impl Call {
    /// Whether it forks nodes, which only a process with one thread may do.
    pub fn forks(&self) -> Result<bool, Failure> {
        Ok(match self.parse(&[])? {
            Command::Runs(runs::Command::Run { .. }) => true,
            Command::Runs(runs::Command::Bench(args)) => args.driver != Driver::Sim,
            _ => false,
        })
    }

    /// Does `sim`, `run`, `bench` or `explain`. A sweep names `customs` among its algorithms, and a run takes the first.
    pub fn execute(&self, customs: &[CustomAlgorithm], progress: Progress) -> Result<Outcome, Failure> {
        match self.parse(&[])? {
            Command::Runs(runs::Command::Sim(args)) => run(Driver::Sim, &args, customs.first(), progress),
            Command::Runs(runs::Command::Run { link, args }) => run(link.into(), &args, customs.first(), progress),
            Command::Runs(runs::Command::Bench(args)) => {
                let mut text = String::new();
                let swept = args.execute(customs, Some(progress), &mut |lines| {
                    text.push_str(lines);
                    Ok(())
                })?;
                let errors =
                    swept.rows.iter().filter_map(|row| Some(format!("{}: {}", row.series, row.error.as_ref()?)));
                let warnings = swept.refusal().into_iter().chain(errors.take(1)).collect();
                Ok(Outcome { json: swept.json().to_string(), warnings, text, draw: Box::new(move || swept.pictures()) })
            }
            Command::Explain(args) => {
                let (explanation, broke_off) = args.execute(Some(&progress))?;
                Ok(Outcome {
                    json: serde_json::to_string(&explanation).map_err(Failure::run)?,
                    warnings: broke_off.iter().map(ToString::to_string).collect(),
                    text: text_of(|out| explain::tell(out, &explanation, args.all))?,
                    draw: Box::new(move || pictures::of_capture(&args.file.to_string_lossy(), &explanation)),
                })
            }
            _ => Err(Failure::usage(format_args!("{} gives no report", self.command))),
        }
    }

    /// Does `decode --json` or `encode`, with these in the place of the standard streams. Gives whether it succeeded.
    pub fn pipe(
        &self,
        input: impl Read + 'static,
        output: impl Write + 'static,
        notes: impl Fn(String) + 'static,
    ) -> Result<bool, Failure> {
        let Command::Packets(command) = self.parse(if self.command == "decode" { &["--json"] } else { &[] })? else {
            return Err(Failure::usage(format_args!("{} gives no packets", self.command)));
        };
        Ok(packets::run(command, &Streams::new(input, output, notes))? == failure::Status::Success)
    }

    fn parse(&self, more: &[&str]) -> Result<Command, Failure> {
        let cli = Cli::command();
        let command = cli.find_subcommand(&self.command).ok_or_else(|| Failure::usage("there is no such command"))?;
        let mut words = vec!["genz".into(), OsString::from(&self.command)];
        words.extend(words_of(command, &self.flags)?.into_iter().chain(more.iter().map(Into::into)));
        words.extend(["--".into(), self.subject.clone()].into_iter().filter(|_| !self.subject.is_empty()));
        Ok(Cli::from_arg_matches(&cli.try_get_matches_from(words).map_err(refusal)?).map_err(refusal)?.command)
    }
}

/// The scenario of a fabric for programs, from `driver` and the flags of its topology, faults and costs.
pub fn fabric(flags: &[(String, Value)]) -> Result<Scenario, Failure> {
    #[derive(Parser)]
    struct Args {
        #[arg(long, default_value = "sim", value_parser = bench::parse_driver)]
        driver: Driver,
        #[command(flatten)]
        flags: Flags<OfPrograms>,
    }
    let words = words_of(&Args::command(), flags)?;
    let (args, mut scenario) =
        (Args::try_parse_from(["genz".into()].into_iter().chain(words)).map_err(refusal)?, Scenario::default());
    args.flags.apply(&mut scenario)?;
    scenario.driver = args.driver;
    Ok(scenario)
}

/// Each keyword argument of a command, with its help.
pub fn keywords(command: &str) -> Vec<(String, String)> {
    let keyword = |arg: &clap::Arg| Some((arg.get_long()?.to_owned(), arg.get_help()?.to_string()));
    let cli = Cli::command();
    let all = cli.find_subcommand(command).into_iter().flat_map(clap::Command::get_arguments).filter_map(keyword);
    all.filter(|(flag, _)| !FOR_TERMINALS.contains(&&**flag))
        .map(|(flag, help)| (flag.replace('-', "_"), help))
        .collect()
}

fn run(
    driver: Driver,
    args: &single::Args,
    custom: Option<&CustomAlgorithm>,
    progress: Progress,
) -> Result<Outcome, Failure> {
    let mut scenario = args.scenario(driver)?;
    scenario.workloads.iter_mut().for_each(|workload| workload.custom = custom.cloned());
    // Nobody knows yet whether the report will be drawn, and a run cannot be had again.
    let options =
        RunOptions { signal: Some(Default::default()), progress: Some(progress), draws: true, ..RunOptions::default() };
    let (report, topology) = (args.execute(&scenario, options)?, setup::topology(&scenario)?);
    args.draw(&scenario, &report)?;
    let label = args.what.to_string_lossy().into_owned();
    Ok(Outcome {
        json: serde_json::to_string(&report).map_err(Failure::run)?,
        warnings: report.errors.iter().filter(|_| report.status == Status::Failed).take(1).cloned().collect(),
        text: text_of(|out| runs::show::report(out, &report))?,
        draw: Box::new(move || pictures::of_runs(&topology, &[(&label, &report)])),
    })
}

fn words_of(command: &clap::Command, flags: &[(String, Value)]) -> Result<Vec<OsString>, Failure> {
    let find = |flag: &str| command.get_arguments().find(|arg| arg.get_long() == Some(flag));
    let mut words = Vec::new();
    for (keyword, value) in flags {
        let flag = keyword.replace('_', "-");
        let prints = matches!(value, Value::Words(words) if *words == ["-"]) || matches!(value, Value::Switch(true));
        if FOR_TERMINALS.contains(&&*flag) || prints && matches!(&*flag, "csv" | "capture") {
            return Err(Failure::usage(format_args!(
                "{keyword} is for a terminal; here the result holds all there is"
            )));
        }
        let (arg, opposite) = (find(&flag), find(&format!("no-{flag}")));
        match value {
            Value::Switch(false) if opposite.is_some() => words.push(format!("--no-{flag}")),
            Value::Switch(true) if opposite.is_some() => {}
            Value::Switch(false) if arg.is_some() => {}
            Value::Switch(_) => words.push(format!("--{flag}")),
            Value::Words(values) if arg.is_some_and(|arg| matches!(arg.get_action(), ArgAction::Append)) => {
                words.extend(values.iter().map(|value| format!("--{flag}={value}")))
            }
            Value::Words(values) => words.push(format!("--{flag}={}", values.join(","))),
        }
    }
    Ok(words.into_iter().map(Into::into).collect())
}

/// The parser's message, without its advice on using a shell.
fn refusal(error: clap::Error) -> Failure {
    let text = error.to_string();
    let is_advice =
        |line: &str| ["Usage:", "For more information", "tip: to pass"].iter().any(|it| line.starts_with(it));
    let lines = text.trim_start_matches("error: ").lines().map(str::trim).take_while(|line| !is_advice(line));
    Failure::Usage(Vec::from_iter(lines.filter(|line| !line.is_empty())).join("\n"))
}

fn text_of(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<String, Failure> {
    let mut text = Vec::new();
    write(&mut text).map_err(Failure::run)?;
    String::from_utf8(text).map_err(Failure::run)
}
