//! Models that turn text into frames of codes: a backbone that runs once a frame, and a [`Depth`] decoder.
//!
//! A row of input is a text token, then a code for each codebook, then the channels of a speaker's vector if the model
//! takes one. All are floats, and -1 stands for no token or code. An [`Utterance`] makes the rows.

mod csm;
mod qwen3_tts;
mod request;
mod utterance;

use std::path::Path;

use antiphon_graph::{Builder, Graph, Module, ProgramId, Value};
use antiphon_weights::Checkpoint;
pub use request::{Draw, TextLayout, Tokenize, Turn, VoiceRequest, VoiceSampling};
pub use utterance::Utterance;

use crate::{
    CONFIG_FILE, Error, Family, GENERATION_FILE,
    blocks::{Decoder, Depth, DepthPrograms, Hidden},
    settings::Settings,
};

// Bounds on sizes, far above any released model's, so that a damaged config cannot exhaust memory.
const MOST_CHANNELS: usize = 1 << 16;
const MOST_CODEBOOKS: usize = 64;
const MOST_CODES: usize = 1 << 16;
const MOST_TOKENS: usize = 1 << 20;
const MOST_POSITIONS: usize = 1 << 20;

/// The subfolder in which Qwen3-TTS has its codec. CSM has Mimi in its own files.
pub const CODEC_FOLDER: &str = "speech_tokenizer";

/// CSM or Qwen3-TTS, without its codec.
pub struct VoiceModel {
    /// Its ops and weights.
    pub graph: Graph,
    /// The runnable parts of the graph.
    pub programs: VoicePrograms,
    /// Its architecture.
    pub family: Family,
    /// The codes in a frame.
    pub codebooks: usize,
    /// The values in a row of input.
    pub row_width: usize,
    /// The most rows in a stream: its prompt and its frames.
    pub context: usize,
    /// How its makers sample.
    pub sampling: VoiceSampling,
    /// What a request may ask of it.
    pub abilities: Abilities,
    text_tokens: usize,
    /// Those of each codebook that stand for sound.
    entries: usize,
    prompter: Prompter,
}

/// The programs of a [`VoiceModel`]. Each takes rows of [`row_width`](VoiceModel::row_width) values.
#[derive(Debug, Clone, Copy)]
pub struct VoicePrograms {
    /// Runs the backbone alone, for all but the last chunk of a long prompt. It gives the last row's state.
    pub read: ProgramId,
    /// Draws every code of the next frame, with two settings for each segment.
    pub frame: ProgramId,
}

/// The ways in which a [`VoiceModel`] can be told how to sound.
#[derive(Debug, Clone, Default)]
pub struct Abilities {
    /// Its preset voices, in lower case, the default first.
    pub speakers: Vec<String>,
    /// The languages and dialects that can be named, in lower case.
    pub languages: Vec<String>,
    /// Whether it follows an instruction, or a description of a voice.
    pub instructions: bool,
    /// Whether it was trained to go on in the voice of earlier [`Turn`]s.
    pub clones: bool,
    /// The channels of a speaker's vector, if it has a speaker encoder.
    pub speaker_vector: Option<usize>,
}

/// The depth decoder of a [`VoiceModel`] alone, with the backbone's head, to run one codebook at a time.
pub struct DepthModel {
    /// Its ops and weights.
    pub graph: Graph,
    /// The runnable parts of the graph.
    pub programs: DepthPrograms,
    /// The channels of the backbone's state and input.
    pub width: usize,
    /// For each codebook, how many logits it has, and those that the model's own sampling never draws.
    pub codebooks: Vec<(usize, Vec<u32>)>,
}

type EmbedText = dyn for<'b> Fn(&Module<'b>, Value<'b>) -> Value<'b>;

enum Prompter {
    Csm(csm::Prompter),
    Qwen3Tts(Box<qwen3_tts::Prompter>),
}

/// What a family reads from its configs and checkpoint.
struct Parts {
    /// The backbone's module.
    path: &'static str,
    backbone: Decoder,
    width: usize,
    context: usize,
    text_tokens: usize,
    entries: usize,
    /// Takes the root module and the channel of text tokens.
    embed_text: Box<EmbedText>,
    depth: Depth,
    sampling: VoiceSampling,
    abilities: Abilities,
    prompter: Prompter,
}

impl Parts {
    fn read(folder: &Path, checkpoint: &Checkpoint, root: &Module) -> Result<(Family, Self), Error> {
        let (family, config) = (Family::of(folder)?, || Settings::read(folder.join(CONFIG_FILE)));
        let generation = || Settings::read_or_empty(folder.join(GENERATION_FILE));
        let parts = match family {
            Family::Csm => csm::read(&config()?, &generation()?, checkpoint, root)?,
            Family::Qwen3Tts => qwen3_tts::read(&config()?, &generation()?, root)?,
            _ => return Err(family.wrong_job(folder, "speak")),
        };
        Ok((family, parts))
    }
}

impl VoiceModel {
    /// Describes the model that the configs in `folder` define, over the weights of `checkpoint`.
    pub fn describe(folder: &Path, checkpoint: &Checkpoint) -> Result<Self, Error> {
        let builder = Builder::new(checkpoint);
        let root = builder.root();
        let (family, parts) = Parts::read(folder, checkpoint, &root)?;
        let Parts { path, backbone, depth, context, text_tokens, entries, sampling, abilities, prompter, .. } = parts;
        let codebooks = depth.heads.len();
        let row_width = 1 + codebooks + abilities.speaker_vector.unwrap_or(0);

        let rows = builder.input(row_width);
        let mut embeddings = (parts.embed_text)(&root, rows.channels(0..1));
        if abilities.speaker_vector.is_some() {
            embeddings = rows.channels(1 + codebooks..row_width) + embeddings;
        }
        let embeddings = depth.feedback.sum(rows.channels(1..1 + codebooks), Some(embeddings));
        let last = backbone.mix(&root.at(path), embeddings).rows.last();
        let state = backbone.finish(&root.at(path), Hidden { rows: last, routes: Vec::new() }).rows;
        let programs = VoicePrograms {
            read: builder.program("read", &[state]),
            frame: builder.program("frame", &depth.frame(&builder, state, None)),
        };
        let graph = builder.finish()?;
        Ok(Self {
            graph,
            programs,
            family,
            codebooks,
            row_width,
            context,
            sampling,
            abilities,
            text_tokens,
            entries,
            prompter,
        })
    }
}

impl DepthModel {
    /// Describes the depth decoder of the model in `folder`. It asks `checkpoint` for nothing else.
    pub fn describe(folder: &Path, checkpoint: &Checkpoint) -> Result<Self, Error> {
        let builder = Builder::new(checkpoint);
        let (_, Parts { depth, width, .. }) = Parts::read(folder, checkpoint, &builder.root())?;
        let programs = depth.programs(&builder, width);
        let codebooks = depth.heads.into_iter().map(|head| (head.matrix.rows(), head.suppressed)).collect();
        Ok(Self { graph: builder.finish()?, programs, width, codebooks })
    }
}

/// An id from a config, which must be below `limit`.
fn id_below(settings: &Settings, key: &str, limit: usize) -> Result<u32, Error> {
    let id: u32 = settings.need(key)?;
    if (id as usize) < limit { Ok(id) } else { Err(settings.error(format!("{key} is {id}, not below {limit}"))) }
}
