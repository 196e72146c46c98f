//! What the library needs to know of any encoder-decoder that turns speech into text.

use std::borrow::Cow;

use antiphon_audio::LogMel;
use antiphon_graph::{Builder, Graph, ProgramId, Value};

use crate::blocks::Cross;

/// Samples between two frames of Whisper's spectrogram.
pub(crate) const MEL_HOP: usize = 160;

/// A speech-to-text model.
pub struct Recognizer {
    /// Its ops and weights.
    pub graph: Graph,
    /// The runnable parts of the graph.
    pub programs: Programs,
    /// How 16 kHz samples become the encoder's input.
    pub front_end: FrontEnd,
    /// The most samples that it can hear at once.
    pub max_samples: usize,
    /// The most tokens in a transcript, counting the prompt.
    pub max_positions: usize,
    /// The first token of every prompt.
    pub start: u32,
    /// The token that ends a transcript.
    pub end: u32,
    /// Tokens that cannot begin a transcript.
    pub banned_first: [Option<u32>; 2],
    /// The rest of the prompt, for a model that has one.
    pub prompts: Option<Prompts>,
    /// How to read the results of [`Programs::align`].
    pub alignment: Alignment,
}

/// The programs of a [`Recognizer`].
#[derive(Debug, Clone, Copy)]
pub struct Programs {
    /// Takes features and fills the slot's cross-attention caches.
    pub encode: ProgramId,
    /// Takes features and gives the encoder's output, for comparing with references.
    pub hidden: ProgramId,
    /// Takes tokens and chooses the next.
    pub decode: ProgramId,
    /// Takes tokens and gives the logits of the next.
    pub logits: ProgramId,
    /// Takes tokens and gives, for each of several heads, where in the audio each token looks.
    pub align: ProgramId,
}

impl Programs {
    /// `heads` are (layer, head) pairs. If none of them exists, all heads of the later half of the layers serve.
    pub(crate) fn new<'b>(
        builder: &Builder,
        (hidden, logits): (Value<'b>, Value<'b>),
        crosses: &[Cross<'b>],
        suppressed: &[u32],
        heads: &[(usize, usize)],
        span: usize,
    ) -> (Self, bool) {
        let all = crosses.iter().enumerate().flat_map(|(layer, cross)| (0..cross.heads).map(move |head| (layer, head)));
        let listed = all.clone().any(|pair| heads.contains(&pair));
        let chosen = all.filter(|pair| if listed { heads.contains(pair) } else { pair.0 >= crosses.len() / 2 });
        let weights: Vec<_> = chosen.map(|(layer, head)| crosses[layer].weights(head, span)).collect();
        let programs = Self {
            encode: builder.program("encode", &crosses.iter().map(|cross| cross.store).collect::<Vec<_>>()),
            hidden: builder.program("hidden", &[hidden]),
            decode: builder.program("decode", &[logits.choose(suppressed)]),
            logits: builder.program("logits", &[logits]),
            align: builder.program("align", &weights),
        };
        (programs, listed)
    }
}

/// The layout of cross-attention weights.
#[derive(Debug, Clone, Copy)]
pub struct Alignment {
    /// Values in each row.
    pub span: usize,
    /// Samples per value.
    pub hop: usize,
    /// Whether the model's makers picked these heads for following the audio.
    pub curated: bool,
}

/// Whisper's control tokens.
#[derive(Debug, Clone)]
pub struct Prompts {
    /// Language codes and their tokens. An English-only model has none.
    pub languages: Vec<(String, u32)>,
    /// Follows the language to transcribe.
    pub transcribe: Option<u32>,
    /// Follows the language to translate into English.
    pub translate: Option<u32>,
    /// Ends the prompt.
    pub no_timestamps: u32,
    /// Predicted after the start token when nobody speaks.
    pub no_speech: u32,
}

/// The encoder's input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FrontEnd {
    /// The samples themselves, with zeros added up to a least length.
    Waveform {
        /// The samples that make one encoder row.
        least: usize,
    },
    /// A log-mel spectrogram of fixed length.
    LogMel {
        /// Values per frame.
        bins: usize,
        /// Frames, however short the audio.
        frames: usize,
    },
}

impl FrontEnd {
    /// Values per input row.
    pub fn width(self) -> usize {
        match self {
            Self::Waveform { .. } => 1,
            Self::LogMel { bins, .. } => bins,
        }
    }

    /// What makes its rows from samples.
    pub fn extractor(self) -> Extractor {
        Extractor { front_end: self, mel: None }
    }
}

/// A [`FrontEnd`] with the tables that it keeps between clips.
pub struct Extractor {
    front_end: FrontEnd,
    mel: Option<LogMel>,
}

impl Extractor {
    /// The encoder's input for `samples`. It borrows them if they are that already.
    pub fn rows<'a>(&mut self, samples: &'a [f32]) -> Cow<'a, [f32]> {
        let mut rows = Vec::new();
        match self.front_end {
            FrontEnd::Waveform { least } if samples.len() >= least => return samples.into(),
            FrontEnd::Waveform { least } => {
                rows.extend_from_slice(samples);
                rows.resize(least, 0.0);
            }
            FrontEnd::LogMel { bins, frames } => {
                self.mel.get_or_insert_with(|| LogMel::whisper(bins)).compute(samples, frames, &mut rows);
            }
        }
        rows.into()
    }
}
