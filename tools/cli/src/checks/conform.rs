//! `genz conform`.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use genz_capture::{AtomicFile, ReadError, Reader};
use genz_check::campaign::{Coverage, Traffic};
use genz_check::conform::capture::{Checker, MOST_REQUESTS, Options};
use genz_check::conform::codec::{LineCodec, ShellCommand, own_decoder, own_encoder};
use genz_check::conform::live::{Feature, TestPort};
use genz_check::conform::plan::Plans;
use genz_check::conform::{Report, Rule, cases, codec, live};
use genz_fabric::units;
use genz_lab::Scenario;
use genz_runtime::cosim::Cosim;

use super::coverage;
use crate::failure::{Failure, Status, cannot_write};
use crate::output::{create, note, print};
use crate::packets::read_failure;

/// Check a codec, a capture or a live node against the rules of the format and the protocol
///
/// With no arguments it checks this program's own codec. The report has a line for each rule, and the exit status is 1
/// if any is broken. Rules about collectives are this project's own, not Gen-Z's.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  genz conform
  genz conform --decoder './my-codec decode' --encoder './my-codec encode' --junit codec.xml
  genz conform run.pcapng
  genz plan --topology star:3 --link veth > plan.json
  genz conform --interface eth1 --plan plan.json --node a0
  genz conform --interface eth1 --plan plan.json --node e1 --scenario posts.toml --start './member eth1 plan.json'
  genz conform --plan plan.json --cosim a0=./bench")]
pub struct Conform {
    /// A capture to check against the protocol; `-` is standard input
    #[arg(group = "captured", conflicts_with_all = ["codecs", "cases", "live"])]
    file: Option<PathBuf>,
    /// The same as giving FILE
    #[arg(long, value_name = "FILE", group = "captured", conflicts_with_all = ["codecs", "cases", "live"])]
    capture: Option<PathBuf>,
    /// Write the report as JUnit XML too
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// The longest wait for a codec's batch of lines, or for a live node's packet [default: 30s and 2s]
    #[arg(long, value_name = "TIME")]
    timeout: Option<units::Duration>,
    /// List the rules, and check nothing
    #[arg(long, exclusive = true)]
    list: bool,
    #[command(flatten)]
    codecs: Codecs,
    /// Run the cases in this file, and not the built-in ones. Repeatable
    #[arg(long, value_name = "FILE", help_heading = "A codec", conflicts_with = "live")]
    cases: Vec<PathBuf>,
    /// Links damaged packets on purpose, so a bad CRC breaks no rule
    #[arg(long, help_heading = "A capture", requires = "captured")]
    faults: bool,
    /// It lacks some links, or the start or the end of the run
    #[arg(long, help_heading = "A capture", requires = "captured")]
    partial: bool,
    /// The members of each group [default: from --plan, or the nodes that take part]
    #[arg(long, value_name = "N", help_heading = "A capture", requires = "captured")]
    size: Option<u32>,
    /// The interface whose other end is the node
    #[arg(long, value_name = "NAME", help_heading = "A live node", requires_all = ["plan", "node"], group = "live", conflicts_with = "codecs")]
    interface: Option<String>,
    /// A shell command that starts the node there. It is run afresh for each test that needs that
    #[arg(long, value_name = "COMMAND", help_heading = "A live node", requires = "interface")]
    start: Option<String>,
    /// In place of an interface: a command that plays the node in lockstep with virtual time
    #[arg(
        long,
        value_name = "NODE=COMMAND",
        help_heading = "A live node",
        requires = "plan",
        group = "live",
        conflicts_with = "codecs"
    )]
    cosim: Option<Cosim>,
    /// What `genz plan` wrote, and the node is started with
    #[arg(long, value_name = "FILE", help_heading = "A live node", conflicts_with_all = ["codecs", "cases"])]
    plan: Option<PathBuf>,
    /// The node's name in the plan: an accelerator such as a0, or a member such as e1
    #[arg(long, value_name = "NAME", help_heading = "A live node", requires = "live")]
    node: Option<String>,
    /// What a member's program posts, with its `input`, and where it writes its results
    #[arg(long, value_name = "FILE", help_heading = "A live node", requires = "live")]
    scenario: Option<PathBuf>,
    /// What the node must do beyond the basic level: basic, all, or a list of features [default: find out]
    #[arg(long, value_name = "LIST", help_heading = "A live node", requires = "live", value_parser = parse_features)]
    offers: Option<BTreeSet<Feature>>,
    /// Save all that crossed the link here [default: genz-conform.pcapng, if a rule is broken]
    #[arg(long, value_name = "FILE", help_heading = "A live node", requires = "live")]
    save: Option<PathBuf>,
    /// Add the paths that the tests reach to this file, for `genz coverage`
    #[arg(long, value_name = "FILE", help_heading = "A live node", requires = "live")]
    coverage: Option<PathBuf>,
}

#[derive(clap::Args)]
#[group(id = "codecs", multiple = true)]
struct Codecs {
    /// A program that works like genz: it is run as `COMMAND decode - --json` and `COMMAND encode`
    #[arg(long, value_name = "COMMAND", help_heading = "A codec", conflicts_with_all = ["decoder", "encoder"])]
    codec: Option<String>,
    /// A shell command that reads lines of hex and writes lines of JSON
    #[arg(long, value_name = "COMMAND", help_heading = "A codec")]
    decoder: Option<String>,
    /// A shell command that reads lines of JSON and writes lines of hex
    #[arg(long, value_name = "COMMAND", help_heading = "A codec")]
    encoder: Option<String>,
}

impl Conform {
    pub fn run(&self) -> Result<Status, Failure> {
        if self.list {
            let listed = print(|out| Rule::ALL.iter().try_for_each(|rule| writeln!(out, "{rule:<4} {}", rule.text())));
            return Status::Success.after(listed);
        }
        let junit = self.junit.as_deref().map(create).transpose()?;
        let node = self.cosim.as_ref().map(Cosim::node).or(self.node.as_deref());
        let (report, stopped) = match (self.file.as_ref().or(self.capture.as_ref()), node) {
            (Some(path), _) => self.check_capture(path)?,
            (None, Some(node)) => (self.check_node(node)?, None),
            (None, None) if self.plan.is_some() => {
                return Err(Failure::usage("--plan goes with a capture, with --interface or with --cosim"));
            }
            (None, None) => (self.check_codec()?, None),
        };
        if let Some((path, mut file)) = self.junit.as_deref().zip(junit) {
            let written = file.write_all(report.junit().as_bytes()).and_then(|()| file.commit());
            written.map_err(|error| Failure::Usage(cannot_write(path, &error)))?;
        }
        let status = Status::of(report.broken().is_empty()).after(print(|out| write!(out, "{report}")))?;
        stopped.map_or(Ok(status), Err)
    }

    fn check_codec(&self) -> Result<Report, Failure> {
        let mut all = if self.cases.is_empty() { cases::built_in() } else { Vec::new() };
        for path in &self.cases {
            let read =
                File::open(path).map_err(ReadError::Io).and_then(|file| cases::read(&path.to_string_lossy(), file));
            all.extend(read.map_err(|error| read_failure(path, &error))?);
        }
        if all.is_empty() {
            return Err(Failure::usage("the files given with --cases hold no case"));
        }
        let Codecs { codec, decoder, encoder } = &self.codecs;
        let program = |own: &Option<String>, verb: &str| {
            let command = own.clone().or(codec.as_ref().map(|codec| format!("{codec} {verb}")))?;
            Some(ShellCommand { command, timeout: self.timeout_or(30) })
        };
        let programs = [program(decoder, "decode - --json"), program(encoder, "encode")];
        let commands: Vec<String> = programs.iter().flatten().map(|program| format!("`{}`", program.command)).collect();
        let [decoder, encoder] =
            programs.each_ref().map(|program| program.as_ref().map(|program| program as &dyn LineCodec));
        Ok(match commands.is_empty() {
            true => codec::check("this program's codec", &all, Some(&own_decoder), Some(&own_encoder)),
            false => codec::check(&commands.join(" and "), &all, decoder, encoder),
        })
    }

    /// A file that breaks off is judged as a partial capture, and its failure is given too.
    fn check_capture(&self, path: &Path) -> Result<(Report, Option<Failure>), Failure> {
        let groups = self.plans()?.map(|plans| plans.groups).unwrap_or_default();
        let sizes = groups.iter().map(|plan| (plan.id, plan.members.len() as u32)).collect();
        let options = Options { faults: self.faults, partial: self.partial, size: self.size, sizes };
        let mut checker = Checker::new(&path.to_string_lossy(), options);
        let mut reader = Reader::open(path).map_err(|error| read_failure(path, &error))?;
        let too_long = format!("the capture has over {MOST_REQUESTS} requests; check a shorter run");
        let stopped = loop {
            match reader.next_frame() {
                Ok(Some(frame)) if checker.add(&frame) => {}
                Ok(Some(_)) => return Err(Failure::Usage(too_long)),
                Ok(None) => break None,
                Err(error) if error.broke_off() => break Some(read_failure(path, &error)),
                Err(error) => return Err(read_failure(path, &error)),
            }
        };
        match checker.finish(stopped.is_some()) {
            Some(report) => Ok((report, stopped)),
            None => Err(stopped.unwrap_or_else(|| Failure::usage(format!("{} has no Gen-Z packets", path.display())))),
        }
    }

    fn check_node(&self, node: &str) -> Result<Report, Failure> {
        let (path, plans) =
            self.plan.as_ref().zip(self.plans()?).ok_or_else(|| Failure::usage("a live node needs --plan"))?;
        let scenario = self.scenario.as_ref().map(Scenario::load).transpose()?;
        self.save.as_deref().map(create).transpose()?;
        coverage::prepare(self.coverage.as_deref())?;
        let mut options = live::Options {
            node,
            timeout: self.timeout_or(2),
            scenario: scenario.as_ref(),
            offers: self.offers.clone(),
        };
        let mut port: Box<dyn TestPort> = match (&self.cosim, self.interface.as_deref()) {
            (Some(cosim), _) => {
                let port = live::LockstepPort::open(cosim.clone(), genz_scenario::read_text(path)?)?;
                options.offers = options.offers.or_else(|| port.features());
                Box::new(port)
            }
            (_, name) => Box::new(
                live::InterfacePort::open(name.unwrap_or_default(), self.start.clone()).map_err(Failure::usage)?,
            ),
        };
        let (report, recording) = live::check(&mut *port, &plans, &options).map_err(|error| match error {
            live::Error::Plan(why) => Failure::Usage(why),
            live::Error::Link(why) => Failure::Run(why),
        })?;
        if let Some(file) = &self.coverage {
            let traffic = Traffic::default();
            let frames = recording.iter().filter_map(|(_, _, frame)| genz_wire::frame::packets(frame).ok()?);
            frames.flatten().flatten().for_each(|packet| traffic.observe(0, packet.bytes()));
            Coverage::of_run(traffic.paths()).add_to(file)?;
        }
        if let Some(path) =
            self.save.as_deref().or((!report.broken().is_empty()).then_some("genz-conform.pcapng".as_ref()))
        {
            // The report is worth having without it.
            match AtomicFile::create(path).and_then(|file| live::write_capture(file, node, &recording)?.commit()) {
                Ok(()) => note(format_args!("The frames on the link are saved in {}.", path.display())),
                Err(error) => note(cannot_write(path, &error)),
            }
        }
        Ok(report)
    }

    fn plans(&self) -> Result<Option<Plans>, Failure> {
        let Some(path) = &self.plan else { return Ok(None) };
        let text = genz_scenario::read_text(path)?;
        Plans::parse(&text).map(Some).map_err(|why| Failure::usage(format!("cannot use {}: {why}", path.display())))
    }

    fn timeout_or(&self, seconds: u64) -> Duration {
        self.timeout.map_or(Duration::from_secs(seconds), |timeout| Duration::from_nanos(timeout.0.as_ns()))
    }
}

fn parse_features(text: &str) -> Result<BTreeSet<Feature>, String> {
    match text.trim().to_lowercase().as_str() {
        "basic" => Ok(BTreeSet::new()),
        "all" => Ok(Feature::ALL.iter().copied().collect()),
        list => list.split(',').map(str::parse).collect(),
    }
}
