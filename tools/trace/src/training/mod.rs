//! One training step of a transformer, under tensor, pipeline, data and expert parallelism.
//!
//! `docs/traces.md` has the formulas, and what is left out.

mod model;
mod stage;
#[cfg(test)]
mod tests;

use genz_fabric::limits;
use genz_scenario::{Error, Result};

use self::model::VALUE_BYTES;
pub use self::model::{Model, PRESETS};

/// How a model is spread over ranks, and how much one step does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Parallelism {
    /// Ranks that share each layer. They are neighbours.
    pub tp: u32,
    /// Stages of the pipeline. They lie furthest apart.
    pub pp: u32,
    /// Copies of the model.
    pub dp: u32,
    /// How many of those copies share one set of experts.
    pub ep: u32,
    /// For each copy, in one step.
    pub micro_batches: u32,
    /// Sequences in each.
    pub micro_batch_size: u32,
    /// The most that one collective over the copies carries.
    pub bucket_bytes: u64,
    /// Whether each copy keeps only a shard of the parameters between steps.
    pub is_sharded: bool,
    /// The tokens that the busiest rank's experts get, over the mean.
    pub imbalance: f64,
    /// The operations that a device achieves in a second.
    pub flops: u64,
}

/// A step that can be generated.
#[derive(Clone, Copy, Debug)]
pub struct TrainingStep {
    model: Model,
    plan: Parallelism,
}

impl TrainingStep {
    /// Refuses a model that cannot be spread in this way.
    pub fn new(model: Model, plan: Parallelism) -> Result<Self> {
        let Parallelism { tp, pp, dp, ep, micro_batches, micro_batch_size, bucket_bytes, imbalance, flops, .. } = plan;
        let Model { layers, heads, experts, .. } = model;
        let counts = [tp, pp, dp, ep, micro_batches, micro_batch_size];
        Error::refuse_first([
            (
                counts.contains(&0) || flops == 0,
                "--tp, --pp, --dp, --ep, the micro-batches and --flops must be at least 1",
            ),
            (!heads.is_multiple_of(tp), &format!("--tp {tp} must divide the model's {heads} heads")),
            (pp > layers, &format!("--pp {pp} is more than the model's {layers} layers")),
            (
                !experts.is_multiple_of(ep),
                &format!("--ep {ep} must divide the model's experts, of which it has {experts}"),
            ),
            (!dp.is_multiple_of(ep), &format!("--ep {ep} must divide --dp {dp}, whose copies share the experts")),
            (!(1.0..=ep.into()).contains(&imbalance), &format!("--imbalance must be from 1 to --ep, which is {ep}")),
            (bucket_bytes < 1 << 10, "--bucket must be at least 1KiB"),
        ])?;
        let step = Self { model, plan };
        let ranks = u64::from(tp).saturating_mul(u64::from(pp) * u64::from(dp));
        let activations =
            step.tokens().saturating_mul(u64::from(model.experts_per_token) * u64::from(model.hidden) * VALUE_BYTES);
        limits::ENDPOINTS
            .check(ranks)
            .and(limits::VECTOR_BYTES.check(activations.max(bucket_bytes)))
            .map_err(Error::input)?;
        // A bound from below, so that nothing is made of a step that could not be run.
        let buckets =
            if dp > 1 { model.parameters() / u64::from(tp * pp * ep) * VALUE_BYTES / bucket_bytes } else { 0 };
        let nodes = 4 * u64::from(layers / pp) * u64::from(micro_batches) + buckets;
        limits::TRACE_NODES.check(nodes.saturating_mul(ranks)).map_err(Error::input)?;
        Ok(step)
    }

    /// How many ranks take part.
    pub fn ranks(&self) -> u32 {
        self.plan.tp * self.plan.pp * self.plan.dp
    }

    /// The tokens in one micro-batch.
    pub fn tokens(&self) -> u64 {
        u64::from(self.model.sequence) * u64::from(self.plan.micro_batch_size)
    }
}
