//! Llama, Qwen3 and Qwen3.5, dense or with experts: an embedding, a [`Decoder`] and a head.
//!
//! The model knows its tensors by the names that transformers gives a text-only checkpoint. A folder and a GGUF file
//! each supply a [`Config`], and a view of their checkpoint under those names.

mod adapter;
mod folder;
mod gguf;
mod peft;

use std::path::Path;

use antiphon_graph::{Adapter, Bias, Builder, Graph, Index, Pairing, ProgramId, Rope};
use antiphon_weights::Checkpoint;
pub(crate) use folder::plain_decoder;
pub use peft::ADAPTER_FILES;

use crate::{
    Error, Family,
    blocks::{Decoder, Hidden},
    settings::Settings,
};

// Bounds on sizes, far above any released model's, so that a damaged config cannot exhaust memory.
const MOST_CHANNELS: usize = 1 << 20;
const MOST_POSITIONS: usize = 1 << 26;
const MOST_LAYERS: usize = 256;
const MOST_HEADS: usize = 256;
const MOST_HEAD_DIM: usize = 1024;
const MOST_EXPERTS: usize = 1024;
const MOST_TAPS: usize = 16;

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

/// A model that predicts the next token.
pub struct LanguageModel {
    /// Its ops and weights.
    pub graph: Graph,
    /// The runnable parts of the graph.
    pub programs: LanguagePrograms,
    /// Its architecture.
    pub family: Family,
    /// The channels of its hidden states.
    pub width: usize,
    /// The number of logits, which may exceed the tokenizer's tokens.
    pub vocabulary: usize,
    /// The most tokens in a stream.
    pub context: usize,
    /// The tokens that end a reply according to its configs. Its tokenizer may name another.
    pub end_tokens: Vec<u32>,
    config: Config,
    checkpoint: Checkpoint,
}

/// The programs of a [`LanguageModel`]. Each takes tokens.
#[derive(Debug, Clone, Copy)]
pub struct LanguagePrograms {
    /// Chooses the next token.
    pub generate: ProgramId,
    /// Gives the logits of the next token.
    pub logits: ProgramId,
    /// Gives the logits after each token.
    pub all_logits: ProgramId,
    /// Chooses the next token, and gives every token's [routes](antiphon_graph::Routes::value) in each layer of
    /// experts.
    pub trace: ProgramId,
}

struct Config {
    family: Family,
    width: usize,
    vocabulary: usize,
    context: usize,
    /// The module whose weight is the head's: the embedding, if they are tied.
    head: &'static str,
    end_tokens: Vec<u32>,
    decoder: Decoder,
}

impl LanguageModel {
    /// Describes the model in a folder or GGUF file, over the weights of `checkpoint`.
    pub fn describe(path: &Path, checkpoint: &Checkpoint) -> Result<Self, Error> {
        let (config, checkpoint) = match checkpoint.metadata() {
            Some(metadata) => gguf::read(path, metadata, checkpoint)?,
            None => folder::read(path, checkpoint)?,
        };
        let builder = Builder::new(&checkpoint);
        let programs = config.programs(&builder);
        let graph = builder.finish()?;
        gguf::check_all_read(path, &checkpoint, &config)?;

        let Config { family, width, vocabulary, context, .. } = config;
        let mut end_tokens = config.end_tokens.clone();
        end_tokens.retain(|&token| (token as usize) < vocabulary);
        end_tokens.sort_unstable();
        end_tokens.dedup();
        Ok(Self { graph, programs, family, width, vocabulary, context, end_tokens, config, checkpoint })
    }

    /// Reads the LoRA adapter that PEFT saved in `folder`. One that could not be applied whole is refused.
    pub fn adapter(&self, folder: &Path) -> Result<Adapter, Error> {
        adapter::fit(&peft::Lora::open(folder)?, &self.config, &self.checkpoint)
    }
}

impl Config {
    fn programs(&self, builder: &Builder) -> LanguagePrograms {
        let (root, decoder) = (builder.root(), &self.decoder);
        let (model, head) = (root.at("model"), |rows| root.at(self.head).linear(rows, self.vocabulary, Bias::No));
        let embedding = root.at(EMBEDDING).tensor("weight", &[self.vocabulary, self.width]);
        let mixed = decoder.mix(&model, builder.tokens().lookup(&[(embedding, Index::Token)]));

        let logits = head(decoder.finish(&model, Hidden { rows: mixed.rows.last(), routes: Vec::new() }).rows);
        let generate = builder.program("generate", &[logits.choose(&[])]);
        let all = decoder.finish(&model, mixed);
        let mut traced: Vec<_> = all.routes.iter().map(|routes| routes.value()).collect();
        LanguagePrograms {
            generate,
            logits: builder.program("logits", &[logits]),
            all_logits: builder.program("all_logits", &[head(all.rows)]),
            trace: if traced.is_empty() {
                generate
            } else {
                traced.push(head(all.rows.last()).choose(&[]));
                builder.program("trace", &traced)
            },
        }
    }
}

/// Rotary positions over the first `dims` channels of heads of `head_dim`.
fn rope(settings: &Settings, pairing: Pairing, dims: usize, head_dim: usize, theta: f32) -> Result<Rope, Error> {
    if (2..=head_dim).contains(&dims) && dims.is_multiple_of(2) {
        Ok(Rope::new(pairing, dims, theta))
    } else {
        Err(settings.error(format!("rotary positions cannot turn {dims} of a head's {head_dim} channels")))
    }
}
