//! Audio codecs: from samples to a few integers for each frame, and back.

mod codes;
mod decoder;
mod encoder;
mod runner;
mod speaker;

use antiphon_models::CodecModel;
use antiphon_weights::Checkpoint;
pub use codes::Codes;
pub use decoder::Decoder;
pub use encoder::{Encoded, Encoder};
pub(crate) use speaker::Speaker;

use crate::{DeviceInfo, Engine, Error, Job};

/// A codec whose files have been found. Each direction has weights of its own, and is loaded when it is asked for.
///
/// ```no_run
/// use antiphon::{Audio, DEFAULT_CODEC_MODEL, Engine};
///
/// let codec = Engine::default().codec(DEFAULT_CODEC_MODEL)?;
/// let codes = codec.encoder(8)?.encode(Audio::file("talk.m4a"))?.codes;
/// let (mut decoder, mut samples) = (codec.decoder()?, Vec::new());
/// for frame in codes.values().chunks(8) {
///     decoder.push(frame, 8, &mut samples)?;
/// }
/// # Ok::<(), antiphon::Error>(())
/// ```
pub struct Codec {
    engine: Engine,
    device: DeviceInfo,
    model: CodecModel,
    checkpoint: Checkpoint,
}

impl Engine {
    /// Finds a codec, downloading it first if need be: Mimi, also as the one safetensors file that Moshi ships, or
    /// the `speech_tokenizer` folder of Qwen3-TTS.
    pub fn codec(&self, model: &str) -> Result<Codec, Error> {
        let is_file = model.ends_with(".safetensors");
        let (device, path) =
            if is_file { (self.find_device()?, model.into()) } else { self.prepare(model, Job::Codec)? };
        let checkpoint = if is_file { Checkpoint::safetensors([path.clone()])? } else { self.checkpoint(&path)? };
        Ok(Codec { engine: self.clone(), device, model: CodecModel::read(&path)?, checkpoint })
    }
}

impl Codec {
    /// Loads the encoder, to write the first `codebooks` codes of each frame. Fewer take less room and sound worse.
    pub fn encoder(&self, codebooks: usize) -> Result<Encoder, Error> {
        Encoder::load(&self.engine, &self.device, &self.model, &self.checkpoint, codebooks)
    }

    /// Loads the decoder, which takes any number of codebooks.
    pub fn decoder(&self) -> Result<Decoder, Error> {
        Decoder::load(&self.engine, &self.device, &self.model, &self.checkpoint)
    }

    /// The most codes in a frame.
    pub fn codebooks(&self) -> usize {
        self.model.codebooks
    }

    /// Every code is below this.
    pub fn entries(&self) -> usize {
        self.model.entries
    }

    /// The samples in a frame.
    pub fn frame_samples(&self) -> usize {
        self.model.frame_samples
    }

    /// Samples per second.
    pub fn rate(&self) -> u32 {
        self.model.rate
    }

    /// Where it runs.
    pub fn device(&self) -> &DeviceInfo {
        &self.device
    }

    /// The CPU threads that each direction uses.
    pub fn threads(&self) -> usize {
        self.engine.threads
    }
}
