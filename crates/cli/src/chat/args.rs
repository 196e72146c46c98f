//! The options of `antiphon chat` and `antiphon bench chat`.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use antiphon::{Adapter, ChatModel, ChatOptions, DEFAULT_CHAT_MODEL};
use anyhow::Result;
use clap::{Args, ValueEnum};

use super::input;
use crate::args::{Job, count};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// The answer as it is written, and a line of JSON for each tool call
    Text,
    /// One line for each reply, with its thinking, tool calls and token counts
    Json,
}

#[derive(Args)]
pub struct ChatArgs {
    /// What to say, after any text that is piped in [default: a conversation, on a terminal]
    pub prompt: Option<String>,
    /// Instructions for the whole conversation
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// How to write a reply
    #[arg(short, long, default_value = "text")]
    pub format: Format,
    /// The most tokens of a reply, thinking included [default: as many as the context holds]
    #[arg(long, value_name = "N", value_parser = count(u32::MAX as usize))]
    pub max_tokens: Option<usize>,
    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Think first, on standard error [default: as the model's template says]
    #[arg(long, overrides_with = "no_think")]
    think: bool,
    /// Answer at once
    #[arg(long)]
    no_think: bool,
    /// A JSON array of functions that the model may call, in OpenAI's form
    #[arg(long, value_name = "FILE")]
    tools: Option<PathBuf>,
    /// A JSON schema that the answer must fit
    #[arg(long, value_name = "FILE", conflicts_with = "tools")]
    json_schema: Option<PathBuf>,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    pub model: ModelArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Sampling (by default, as the model's makers advise)")]
struct Sampling {
    /// Higher is more varied; 0 always takes the likeliest token
    #[arg(short, long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Draw from this many of the likeliest tokens; 0 for all
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Draw from the likeliest tokens whose probabilities add up to this
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Draw from the tokens with at least this share of the largest probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Lower the logits of tokens that the reply has, from -2 to 2
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// The same, for each time that it has them
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Scale down the logits of tokens in the prompt or the reply; 1 for none
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// Fix the draws, so that a run can be repeated [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl ChatArgs {
    pub fn options(&self) -> Result<ChatOptions> {
        let mut options = ChatOptions::default();
        options.max_tokens = self.max_tokens;
        options.stop = self.stop.clone();
        options.thinking = (self.think || self.no_think).then_some(self.think);
        options.tools = self.tools.as_deref().map(input::tools).transpose()?.unwrap_or_default();
        options.json_schema = self.json_schema.as_deref().map(input::json).transpose()?;
        options.seed = self.sampling.seed;
        options.sampling.temperature = self.sampling.temperature;
        options.sampling.top_k = self.sampling.top_k;
        options.sampling.top_p = self.sampling.top_p;
        options.sampling.min_p = self.sampling.min_p;
        options.sampling.presence_penalty = self.sampling.presence_penalty;
        options.sampling.frequency_penalty = self.sampling.frequency_penalty;
        options.sampling.repetition_penalty = self.sampling.repetition_penalty;
        options.check()?;
        Ok(options)
    }
}

#[derive(Args)]
pub struct BenchArgs {
    /// Tokens of the timed prompt; 0 leaves it out
    #[arg(short, long, value_name = "N", default_value_t = 512)]
    pub prompt_tokens: u32,
    /// Timed steps of one token; 0 leaves them out
    #[arg(short = 'n', long, value_name = "N", default_value_t = 128)]
    pub steps: u32,
    /// Streams at once; the rates count them all
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(antiphon::MAX_PROMPTS))]
    pub batch: usize,
    /// Make up the weights, so that the model needs only its configs
    #[arg(long)]
    pub random_weights: bool,
    /// Timed runs of each [default: as many as start within 3 s]
    #[arg(long, value_name = "N", value_parser = count(1 << 20))]
    pub runs: Option<usize>,
    #[command(flatten)]
    pub model: ModelArgs,
}

#[derive(Args)]
#[command(mut_arg("model", |model| model.default_value(DEFAULT_CHAT_MODEL)))]
pub struct ModelArgs {
    #[command(flatten)]
    pub job: Job,
    /// A PEFT adapter: a folder or a Hub id
    #[arg(long, value_name = "PATH")]
    pub lora: Option<String>,
    /// The most memory to use, such as 4G or 512MiB; experts that do not fit are read as needed [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| parse_size::parse_size(text))]
    memory_budget: Option<u64>,
    /// The most tokens of a prompt and its reply [default: the model's own, or what fits in memory]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
}

impl ModelArgs {
    /// The model, its adapter, and how long they took to load.
    pub fn load(&self, random_weights: bool) -> Result<(ChatModel, Option<Adapter>, Duration)> {
        let (start, mut engine) = (Instant::now(), self.job.engine(random_weights));
        if let Some(bytes) = self.memory_budget {
            engine = engine.memory_budget(bytes);
        }
        if let Some(tokens) = self.context {
            engine = engine.context(tokens);
        }
        let mut model = engine.chat_model(&self.job.model)?;
        let adapter = self.lora.as_deref().map(|name| model.load_adapter(name)).transpose()?;
        Ok((model, adapter, start.elapsed()))
    }
}
