//! `genz vectors`: one node's stimulus and expected output, for a bench that has no link to this program.

mod readmemh;
mod record;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use genz_fabric::topology::NodeKind;
use genz_lab::scenario::{Driver, Model};
use genz_runtime::tap::Tap;
use genz_runtime::{RunOptions, setup};

use self::record::Recorder;
use super::flags::RunFlags;
use super::scenarios;
use crate::failure::{Failure, Status};
use crate::output::{note, plain, print_or_write};

/// Simulate a run, and write one node's plan, its stimulus and its expected output
#[derive(clap::Args)]
#[command(after_help = "Examples:
  genz vectors all-reduce --topology star:4 --type u32 --count 100 --node a0
  genz vectors barrier --loss 5% --node e1 --as readmemh -o e1.hex")]
pub struct Args {
    /// A collective or a scenario (.toml), as for `genz sim`
    #[arg(default_value = "all-reduce")]
    what: PathBuf,
    /// The accelerator or the endpoint
    #[arg(long, value_name = "NAME")]
    node: String,
    /// The form
    #[arg(long = "as", value_enum, ignore_case = true, default_value = "jsonl")]
    form: Form,
    /// Write the vectors to this file [default: standard output]
    #[arg(short = 'o', long, value_name = "FILE")]
    to: Option<PathBuf>,
    #[command(flatten)]
    flags: RunFlags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Form {
    /// A line of JSON for each record
    #[value(alias = "json")]
    Jsonl,
    /// Words of 32 bits, for $readmemh
    Readmemh,
}

pub fn run(args: &Args) -> Result<Status, Failure> {
    let mut scenario = scenarios::named(&args.what, &args.flags)?;
    scenario.driver = Driver::Sim;
    let topology = setup::topology(&scenario)?;
    let node = topology.require(&args.node).map_err(|error| Failure::usage(format_args!("--node: {error}")))?;
    let name = topology.name(node).to_owned();
    if topology.kind(node) == NodeKind::Switch {
        return Err(Failure::usage(format_args!("--node: {name} is a switch; name an accelerator or an endpoint")));
    } else if scenario.model == Model::Flow {
        return Err(Failure::usage("vectors are packets; use `--model packet`"));
    }
    let recorder = Arc::new(Mutex::new(Recorder::new(topology)));
    let shared = Arc::clone(&recorder);
    let tap = Tap {
        nodes: vec![name.clone()],
        watch: Arc::new(move |_, now, seen| shared.lock().unwrap_or_else(PoisonError::into_inner).take(now, seen)),
    };
    let report = genz_lab::run_with(&scenario, RunOptions { tap: Some(tap), ..RunOptions::default() })?;
    let records = &recorder.lock().unwrap_or_else(PoisonError::into_inner).records;
    if records.is_empty() {
        return Err(Failure::usage(format_args!("{name} is in no group of this run; `genz plan` shows who is")));
    }
    // The vectors of an abort or a failure are as good as any others.
    report.errors.iter().take(1).for_each(|error| note(format_args!("note: in this run, {}", plain(error))));
    let text = match args.form {
        Form::Jsonl => records.iter().map(|record| format!("{}\n", record.json())).collect(),
        Form::Readmemh => readmemh::text(&name, records),
    };
    print_or_write(args.to.as_deref(), &text).map(|()| Status::Success)
}
