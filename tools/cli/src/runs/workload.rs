//! `genz workload`: writes a training step as a trace.

use std::path::PathBuf;

use genz_fabric::units::parse_size;
use genz_trace::Files;
use genz_trace::training::{Model, Parallelism, TrainingStep};

use crate::failure::{Failure, Status};
use crate::output::{counted, plain, print};

/// Write one training step of a transformer as Chakra files, for `genz sim` and `genz bench`
#[derive(clap::Args)]
#[command(after_help = "Examples:
  genz workload llama-70b --tp 8 --pp 2 --dp 64 --output step
  genz workload mixtral-8x7b --dp 16 --ep 8 --imbalance 1.5 --sharded --output experts")]
pub struct Args {
    /// llama-8b, llama-70b, mixtral-8x7b, or a model file (.toml)
    model: PathBuf,
    /// The folder to write step.RANK.et in
    #[arg(long, short, value_name = "FOLDER")]
    output: PathBuf,
    /// Tensor parallelism: the ranks that share each layer
    #[arg(long, value_name = "N", default_value_t = 1)]
    tp: u32,
    /// Pipeline parallelism: the stages
    #[arg(long, value_name = "N", default_value_t = 1)]
    pp: u32,
    /// Data parallelism: the copies of the model
    #[arg(long, value_name = "N", default_value_t = 1)]
    dp: u32,
    /// Expert parallelism: how many of those copies share one set of experts
    #[arg(long, value_name = "N", default_value_t = 1)]
    ep: u32,
    /// For each copy [default: 1, or twice the stages of a pipeline]
    #[arg(long, value_name = "N")]
    micro_batches: Option<u32>,
    /// Sequences in a micro-batch
    #[arg(long, value_name = "N", default_value_t = 1)]
    micro_batch_size: u32,
    /// The gradients that one collective carries
    #[arg(long, alias = "bucket-size", value_name = "SIZE", default_value = "256MiB", value_parser = parse_size)]
    bucket: u64,
    /// Shard the parameters over the copies: gather them going forwards, and scatter the gradients' sums going back
    #[arg(long)]
    sharded: bool,
    /// The tokens that the busiest rank's experts get, over the mean
    #[arg(long, value_name = "X", default_value_t = 1.0)]
    imbalance: f64,
    /// What a device achieves, and not its peak
    #[arg(long, value_name = "RATE", default_value = "400TFLOP/s", value_parser = genz_scenario::parse_flops)]
    flops: u64,
}

pub fn run(args: &Args) -> Result<Status, Failure> {
    let Args { tp, pp, dp, ep, micro_batch_size, bucket: bucket_bytes, sharded: is_sharded, imbalance, flops, .. } =
        *args;
    let micro_batches = args.micro_batches.unwrap_or(if pp > 1 { pp.saturating_mul(2) } else { 1 });
    let plan =
        Parallelism { tp, pp, dp, ep, micro_batches, micro_batch_size, bucket_bytes, is_sharded, imbalance, flops };
    let model = Model::load(&args.model)?;
    let step = TrainingStep::new(model, plan)?;
    Files::write(&args.output, "step", (0..step.ranks()).map(|rank| step.graph(rank)))?;
    let (billions, tokens) =
        (model.parameters() as f64 / 1e9, step.tokens() * u64::from(micro_batches) * u64::from(dp));
    let (ranks, folder) = (counted(step.ranks().into(), "rank"), args.output.to_string_lossy());
    print(|out| {
        writeln!(out, "wrote {}: {billions:.2} billion parameters and {tokens} tokens, on {ranks}", plain(&folder))
    })?;
    Ok(Status::Success)
}
