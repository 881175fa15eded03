//! The shape of a transformer, and the file that gives it.

use std::path::Path;

use genz_fabric::text;
use genz_scenario::{Error, Result};
use serde::Deserialize;

/// The built-in models, each with the text of its file.
pub const PRESETS: [(&str, &str); 3] = [
    ("llama-8b", include_str!("../../models/llama-8b.toml")),
    ("llama-70b", include_str!("../../models/llama-70b.toml")),
    ("mixtral-8x7b", include_str!("../../models/mixtral-8x7b.toml")),
];

/// Activations, parameters and gradients are all `bf16`.
pub(super) const VALUE_BYTES: u64 = 2;

/// The greatest number in a model file. Products of four of them then fit in the arithmetic.
const LARGEST: u32 = 1 << 22;

/// A decoder with gated feed-forward layers, whose embedding and output have weights of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Model {
    /// Each has attention and then a feed-forward network.
    pub layers: u32,
    /// The values that stand for one token.
    pub hidden: u32,
    /// The inner width of a feed-forward network, or of one expert.
    pub feed_forward: u32,
    /// Of attention.
    pub heads: u32,
    /// The heads that have keys and values. `None` is all.
    pub kv_heads: Option<u32>,
    /// How many different tokens there are.
    pub vocabulary: u32,
    /// Tokens in one sequence.
    pub sequence: u32,
    /// Feed-forward networks in each layer.
    #[serde(default = "one")]
    pub experts: u32,
    /// How many of them a token goes through.
    #[serde(default = "one")]
    pub experts_per_token: u32,
}

fn one() -> u32 {
    1
}

impl Model {
    /// A preset, or else a file.
    pub fn load(name: &Path) -> Result<Self> {
        let shown = name.to_string_lossy();
        let file = match PRESETS.iter().find(|(preset, _)| preset.eq_ignore_ascii_case(&shown)) {
            Some((_, file)) => (*file).to_owned(),
            None if name.exists() || name.extension().is_some() => genz_scenario::read_text(name)?,
            None => return Err(Error::Input(genz_scenario::unknown("model", &shown, PRESETS.iter().map(|it| it.0)))),
        };
        Self::parse(&file).map_err(|why| Error::input(format_args!("{shown}: {why}")))
    }

    fn parse(file: &str) -> Result<Self> {
        let model: Self = text::from_toml(file).map_err(Error::input)?;
        let Self { layers, hidden, feed_forward, heads, kv_heads, vocabulary, sequence, experts, experts_per_token } =
            model;
        let numbers = [
            layers,
            hidden,
            feed_forward,
            heads,
            kv_heads.unwrap_or(1),
            vocabulary,
            sequence,
            experts,
            experts_per_token,
        ];
        let widest = u128::from(hidden.max(feed_forward));
        Error::refuse_first([
            (
                numbers.iter().any(|number| !(1..=LARGEST).contains(number)),
                &format!("every number must be from 1 to {LARGEST}"),
            ),
            (!hidden.is_multiple_of(heads), "`heads` must divide `hidden`"),
            (kv_heads > Some(heads), "`kv-heads` is more than `heads`"),
            (experts_per_token > experts, "`experts-per-token` is more than `experts`"),
            (
                u128::from(layers) * u128::from(experts) * u128::from(hidden) * widest > 1 << 50,
                "it has over 10^15 parameters",
            ),
        ])?;
        Ok(model)
    }

    /// All of its weights, but for the few of the norms and the routers.
    pub fn parameters(&self) -> u64 {
        let layer = self.attention_parameters() + u64::from(self.experts) * self.expert_parameters();
        u64::from(self.layers) * layer + 2 * self.embedding_parameters()
    }

    pub(super) fn attention_parameters(&self) -> u64 {
        let kv_width = self.hidden / self.heads * self.kv_heads.unwrap_or(self.heads);
        2 * u64::from(self.hidden) * u64::from(self.hidden + kv_width)
    }

    pub(super) fn expert_parameters(&self) -> u64 {
        3 * u64::from(self.hidden) * u64::from(self.feed_forward)
    }

    pub(super) fn embedding_parameters(&self) -> u64 {
        u64::from(self.hidden) * u64::from(self.vocabulary)
    }
}
