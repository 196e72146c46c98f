//! What a caller asks of a reply, and the sampling that a model gets unless told otherwise.

use std::{ops::RangeInclusive, path::Path};

use antiphon_models::{Family, GENERATION_FILE, LanguageModel};
use antiphon_text::Tool;
use antiphon_weights::{Metadata, read_json};
use serde_json::Value;

use super::Adapter;
use crate::Error;

/// Every character of an answer is compared with every stop string.
const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 256;
/// The hidden size of Qwen3.5-0.8B, for which its makers' advice differs.
const SMALLEST_QWEN_WIDTH: usize = 1024;

/// How tokens are drawn. Each `None` takes the value in the checkpoint, or else what its makers advise.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct SamplingOptions {
    /// Divides the logits, from 0 to 100. At 0 the likeliest token is taken.
    pub temperature: Option<f32>,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: Option<u32>,
    /// Keeps the fewest likeliest tokens whose probabilities add up to this, from 0 to 1.
    pub top_p: Option<f32>,
    /// Keeps the tokens that have at least this share of the largest probability, from 0 to 1.
    pub min_p: Option<f32>,
    /// Taken from the logit of each token that the reply already has, from -2 to 2.
    pub presence_penalty: Option<f32>,
    /// Taken from a token's logit for each time that the reply has it, from -2 to 2.
    pub frequency_penalty: Option<f32>,
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the reply. From 0.01
    /// to 100; 1 does nothing.
    pub repetition_penalty: Option<f32>,
}

/// How to reply. Start from the default and set the fields that you need.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct ChatOptions {
    /// The most tokens to write, thinking included. By default only the context limits them.
    pub max_tokens: Option<usize>,
    /// How tokens are drawn.
    pub sampling: SamplingOptions,
    /// Fixes the draws. By default each reply has a new one.
    pub seed: Option<u64>,
    /// Strings that end the answer, and are left out of it. Up to 64, of up to 256 bytes each.
    pub stop: Vec<String>,
    /// Whether the model thinks before it answers. By default its chat template decides.
    pub thinking: Option<bool>,
    /// Functions that the model may call.
    pub tools: Vec<Tool>,
    /// A JSON schema that the answer must fit. Thinking stays free. The model does not see the schema, so describe
    /// it in the prompt too.
    pub json_schema: Option<Value>,
    /// An adapter that this model has loaded.
    pub adapter: Option<Adapter>,
    /// For tests: go on past the tokens that end a reply.
    pub ignore_end: bool,
    /// For benchmarks: each token is chosen as usual, but the reply is made of these instead.
    pub forced_tokens: Vec<u32>,
}

impl ChatOptions {
    /// Finds the faults that do not depend on the model, so that they need not wait for it to load.
    pub fn check(&self) -> Result<(), Error> {
        self.sampling.check()?;
        let is_repeated =
            |(index, tool): (usize, &Tool)| self.tools[..index].iter().any(|other| other.name() == tool.name());
        let fault = if self.max_tokens == Some(0) {
            "the most tokens must be at least 1".into()
        } else if self.stop.len() > MOST_STOPS || self.stop.iter().any(|stop| !(1..=LONGEST_STOP).contains(&stop.len()))
        {
            format!("there can be {MOST_STOPS} stop strings, of 1 to {LONGEST_STOP} bytes each")
        } else if self.json_schema.is_some() && !self.tools.is_empty() {
            "a JSON schema leaves no way to call tools; give one or the other".into()
        } else if self.json_schema.is_some() && (self.ignore_end || !self.forced_tokens.is_empty()) {
            "a JSON schema decides a reply's tokens and where it ends".into()
        } else if let Some((_, tool)) = self.tools.iter().enumerate().find(|&tool| is_repeated(tool)) {
            format!("two tools are named {:?}", tool.name())
        } else {
            return Ok(());
        };
        Err(Error::Options(fault))
    }
}

impl SamplingOptions {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let within = |name: &str, value: Option<f32>, range: RangeInclusive<f32>| match value {
            Some(value) if !range.contains(&value) => {
                Err(Error::Options(format!("{name} must be from {} to {}, not {value}", range.start(), range.end())))
            }
            _ => Ok(()),
        };
        within("the temperature", self.temperature, 0.0..=100.0)?;
        within("top-p", self.top_p, 0.0..=1.0)?;
        within("min-p", self.min_p, 0.0..=1.0)?;
        within("the presence penalty", self.presence_penalty, -2.0..=2.0)?;
        within("the frequency penalty", self.frequency_penalty, -2.0..=2.0)?;
        within("the repetition penalty", self.repetition_penalty, 0.01..=100.0)
    }

    /// Those that a checkpoint holds, in GGUF's metadata or a folder's `generation_config.json`.
    pub(super) fn stored(path: &Path, metadata: Option<&Metadata>) -> Result<Self, Error> {
        let fields: Value = match (metadata, path.join(GENERATION_FILE)) {
            (Some(metadata), _) => metadata.section("general.sampling.").into(),
            (None, file) if file.exists() => read_json(&file)?,
            (None, _) => Value::Null,
        };
        let number = |keys: &[&str]| keys.iter().find_map(|&key| fields[key].as_f64()).map(|value| value as f32);
        Ok(Self {
            temperature: if fields["do_sample"] == false { Some(0.0) } else { number(&["temperature", "temp"]) },
            // Some write -1 for no limit, which saturates to 0.
            top_k: number(&["top_k"]).map(|count| count as u32),
            top_p: number(&["top_p"]),
            min_p: number(&["min_p"]),
            presence_penalty: number(&["presence_penalty"]),
            frequency_penalty: number(&["frequency_penalty"]),
            repetition_penalty: number(&["repetition_penalty", "penalty_repeat"]),
        })
    }

    /// Fills the gaps from `stored`, and then from the advice for `model`.
    pub(super) fn or_defaults(self, stored: Self, model: &LanguageModel, thinks: bool) -> Self {
        let (temperature, top_k, top_p, presence_penalty) = match model.family {
            Family::Qwen35 | Family::Qwen35Moe if thinks => (1.0, 20, 0.95, 1.5),
            Family::Qwen35 if model.width <= SMALLEST_QWEN_WIDTH => (1.0, 20, 1.0, 2.0),
            Family::Qwen35 | Family::Qwen35Moe => (0.7, 20, 0.8, 1.5),
            _ => (0.7, 50, 0.9, 0.0),
        };
        let temperature = self.temperature.or(stored.temperature).unwrap_or(temperature);
        // The advice is for sampling. Greedy decoding is expected to match other engines'.
        let advised_penalty = (temperature > 0.0).then_some(presence_penalty);
        Self {
            temperature: Some(temperature),
            top_k: self.top_k.or(stored.top_k).or(Some(top_k)),
            top_p: self.top_p.or(stored.top_p).or(Some(top_p)),
            min_p: self.min_p.or(stored.min_p),
            presence_penalty: self.presence_penalty.or(stored.presence_penalty).or(advised_penalty),
            frequency_penalty: self.frequency_penalty.or(stored.frequency_penalty),
            repetition_penalty: self.repetition_penalty.or(stored.repetition_penalty),
        }
    }
}
