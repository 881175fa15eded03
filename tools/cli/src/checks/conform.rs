//! `genz conform`.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use genz_capture::{ReadError, Reader};
use genz_check::conform::capture::{Checker, MOST_REQUESTS, Options};
use genz_check::conform::codec::{LineCodec, ShellCommand, own_decoder, own_encoder};
use genz_check::conform::plan::Plans;
use genz_check::conform::{Report, Rule, cases, codec, live};
use genz_fabric::units;

use crate::failure::{Failure, Status, cannot_write};
use crate::output::{create, print};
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
  genz conform --interface eth1 --plan plan.json --node a0")]
pub struct Conform {
    /// A capture to check against the protocol; `-` is standard input
    #[arg(group = "captured", conflicts_with_all = ["codecs", "cases", "interface"])]
    file: Option<PathBuf>,
    /// The same as giving FILE
    #[arg(long, value_name = "FILE", group = "captured", conflicts_with_all = ["codecs", "cases", "interface"])]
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
    #[arg(long, value_name = "FILE", help_heading = "A codec", conflicts_with = "interface")]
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
    #[arg(long, value_name = "NAME", help_heading = "A live node", requires_all = ["plan", "node"], conflicts_with = "codecs")]
    interface: Option<String>,
    /// What `genz plan` wrote, which the node has just been started with
    #[arg(long, value_name = "FILE", help_heading = "A live node", conflicts_with_all = ["codecs", "cases"])]
    plan: Option<PathBuf>,
    /// The node's name in the plan: an accelerator such as a0, or a member that posts two all-reduces
    #[arg(long, value_name = "NAME", help_heading = "A live node", requires = "interface")]
    node: Option<String>,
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
        let (report, stopped) =
            match (self.file.as_ref().or(self.capture.as_ref()), self.interface.as_ref().zip(self.node.as_ref())) {
                (Some(path), _) => self.check_capture(path)?,
                (None, Some((interface, node))) => (self.check_node(interface, node)?, None),
                (None, None) if self.plan.is_some() => {
                    return Err(Failure::usage("--plan goes with a capture, or with --interface"));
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

    fn check_node(&self, interface: &str, node: &str) -> Result<Report, Failure> {
        let plans = self.plans()?.ok_or_else(|| Failure::usage("--interface needs --plan"))?;
        let mut wire = live::InterfacePort::open(interface).map_err(Failure::usage)?;
        live::check(&mut wire, &plans, node, self.timeout_or(2)).map_err(|error| match error {
            live::Error::Plan(why) => Failure::Usage(why),
            live::Error::Link(why) => Failure::Run(why),
        })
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
