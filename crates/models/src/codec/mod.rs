//! Audio codecs, which turn each frame of samples into a code from each of several codebooks, and back.

mod layers;
mod mimi;
mod moshi;
mod quantiser;
mod qwen3_tts;
mod transformer;

use std::path::Path;

use antiphon_graph::{Builder, Graph, ProgramId};
use antiphon_weights::{Checkpoint, read_json};
use serde::Deserialize;

use self::moshi::Layout;
use crate::{CONFIG_FILE, Error, config::unsupported};

/// A frame's samples all pass through memory at once, in many channels.
const MAX_FRAME_SAMPLES: usize = 1 << 14;

/// One direction of a codec. Its program takes whole frames, and goes on from where the slot's stream ended.
pub struct Coder {
    /// Its ops and weights.
    pub graph: Graph,
    /// An encoder takes a row for each sample, and has a result for each codebook, with a row for each frame. A
    /// decoder takes a row of codes for each frame, with -1 for a codebook that is left out, and gives samples.
    pub program: ProgramId,
    /// The codes in a frame.
    pub codebooks: usize,
    /// Every code is below this.
    pub entries: usize,
    /// The samples in a frame.
    pub frame_samples: usize,
    /// Samples per second.
    pub rate: u32,
    /// A decoder's caller must clamp its samples to this, which may be infinite.
    pub peak: f32,
}

/// A codec's sizes, from which either direction can be built.
#[derive(Clone)]
pub struct CodecModel {
    /// The most codes in a frame.
    pub codebooks: usize,
    /// Every code is below this.
    pub entries: usize,
    /// The samples in a frame.
    pub frame_samples: usize,
    /// Samples per second.
    pub rate: u32,
    mimi: mimi::Config,
    layout: Layout,
    /// The module that holds Mimi.
    prefix: &'static str,
    /// Takes the place of Mimi's decoder.
    qwen3_tts: Option<qwen3_tts::Config>,
}

#[derive(Deserialize)]
#[serde(tag = "model_type", rename_all = "lowercase")]
enum Config {
    Mimi(mimi::Config),
    Csm {
        codec_config: mimi::Config,
    },
    #[serde(rename = "qwen3_tts_tokenizer_12hz")]
    Qwen3Tts {
        encoder_config: mimi::Config,
        decoder_config: Box<qwen3_tts::Config>,
    },
}

impl CodecModel {
    /// The codec in a folder of Mimi, of CSM or of Qwen3-TTS's speech tokenizer, or in one safetensors file of Mimi.
    pub fn read(path: &Path) -> Result<Self, Error> {
        if path.is_file() {
            let layout = Layout::of(&Checkpoint::safetensors([path.into()])?);
            return Ok(Self { layout, ..Self::moshi() });
        }
        let (mimi, prefix, qwen3_tts) = match read_json(&path.join(CONFIG_FILE))? {
            Config::Mimi(mimi) => (mimi, "", None),
            Config::Csm { codec_config } => (codec_config, "codec_model", None),
            Config::Qwen3Tts { encoder_config, decoder_config } => (encoder_config, "encoder", Some(*decoder_config)),
        };
        let fault = mimi.fault().or_else(|| qwen3_tts.as_ref()?.fault(&mimi));
        fault.map_or_else(|| Ok(Self::new(mimi, prefix, qwen3_tts)), |cause| Err(unsupported(path, cause)))
    }

    /// Mimi as the moshi package stores it, which is without a config.
    pub fn moshi() -> Self {
        Self { layout: Layout::Moshi, ..Self::new(mimi::Config::default(), "", None) }
    }

    fn new(mimi: mimi::Config, prefix: &'static str, qwen3_tts: Option<qwen3_tts::Config>) -> Self {
        let quantiser = qwen3_tts.as_ref().map_or_else(|| mimi.quantiser(), qwen3_tts::Config::quantiser);
        Self {
            codebooks: quantiser.codebooks,
            entries: quantiser.entries,
            frame_samples: mimi.frame_samples(),
            rate: mimi.rate(),
            mimi,
            layout: Layout::Transformers,
            prefix,
            qwen3_tts,
        }
    }

    /// From samples to the first `codebooks` codes of each frame.
    ///
    /// # Panics
    /// Unless `codebooks` is from 1 to [its own](Self::codebooks).
    pub fn encoder(&self, checkpoint: &Checkpoint, codebooks: usize) -> Result<Coder, Error> {
        assert!((1..=self.codebooks).contains(&codebooks));
        let checkpoint = self.layout.view(checkpoint);
        let builder = Builder::new(&checkpoint);
        let codes = self.mimi.encode(&builder.root().at(self.prefix), self.layout, builder.input(1), codebooks);
        let program = builder.program("encode", &codes);
        Ok(Coder { codebooks, ..self.coder(builder.finish()?, program) })
    }

    /// From codes to samples.
    pub fn decoder(&self, checkpoint: &Checkpoint) -> Result<Coder, Error> {
        let checkpoint = match self.qwen3_tts {
            Some(_) => checkpoint.renamed(moshi::quantiser_name),
            None => self.layout.view(checkpoint),
        };
        let builder = Builder::new(&checkpoint);
        let (root, codes) = (builder.root(), builder.input(self.codebooks));
        let (samples, peak) = match &self.qwen3_tts {
            Some(config) => (config.decode(&root.at("decoder"), codes), 1.0),
            None => (self.mimi.decode(&root.at(self.prefix), self.layout, codes), f32::INFINITY),
        };
        let program = builder.program("decode", &[samples]);
        Ok(Coder { peak, ..self.coder(builder.finish()?, program) })
    }

    fn coder(&self, graph: Graph, program: ProgramId) -> Coder {
        let Self { codebooks, entries, frame_samples, rate, .. } = *self;
        Coder { graph, program, codebooks, entries, frame_samples, rate, peak: f32::INFINITY }
    }
}

/// The product of `factors`, or the largest number if that is more.
fn product(factors: impl IntoIterator<Item = usize>) -> usize {
    factors.into_iter().fold(1, usize::saturating_mul)
}
