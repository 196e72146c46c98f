//! Text to speech. A `narration` holds one request's state: it cuts the text into pieces, has `prompt` give each the
//! same voice, and has a `guard` end those that run away. The `runner` steps narrations through the model and its
//! codec. `cloning` makes a voice of a `sample`.

mod cloning;
mod guard;
mod narration;
mod options;
mod prompt;
mod report;
mod runner;
mod sample;

use std::{
    ops::ControlFlow,
    panic::resume_unwind,
    path::{Path, PathBuf},
    thread,
};

use antiphon_graph::{Plan, Session};
use antiphon_models::{CODEC_FOLDER, CodecModel, Family, VoiceModel};
use antiphon_text::Tokenizer;
use antiphon_weights::Checkpoint;
use narration::{Narration, Text};
pub use options::{SpeakOptions, Turn, Voice};
use prompt::Models;
pub use report::{Cut, SpeakEvent, Speech, SpeechReport, Voices};
use runner::Runner;

use crate::{DeviceInfo, Engine, Error, Job, Precision, codec};

/// The most texts that [`Speaker::stream_all`] takes.
pub const MAX_TEXTS: usize = 256;

/// A text-to-speech model with its codec, loaded on a device. Make one with [`Engine::speaker`].
///
/// ```no_run
/// use antiphon::{DEFAULT_SPEECH_MODEL, Engine, SpeakOptions};
///
/// let mut speaker = Engine::default().speaker(DEFAULT_SPEECH_MODEL)?;
/// let speech = speaker.speak("Hello there.", &SpeakOptions::default())?;
/// println!("{} samples at {} Hz", speech.samples.len(), speaker.rate());
/// # Ok::<(), antiphon::Error>(())
/// ```
pub struct Speaker {
    models: Models,
    runner: Runner,
    /// Loaded for the first sample.
    encoders: Option<cloning::Encoders>,
    folder: PathBuf,
    engine: Engine,
    device: DeviceInfo,
}

impl Engine {
    /// Loads a text-to-speech model, downloading it first if need be.
    pub fn speaker(&self, model: &str) -> Result<Speaker, Error> {
        let (device, folder) = self.prepare(model, Job::Speak)?;
        let model = VoiceModel::describe(&folder, &self.checkpoint(&folder)?)?;
        let codec_folder = codec_folder(&model, &folder);
        let codec = CodecModel::read(&codec_folder)?;
        if model.codebooks > codec.codebooks {
            return Err(Error::Model(format!("{}: its codec has too few codebooks", folder.display())));
        }
        let (tokenizer, runner) = thread::scope(|scope| {
            let tokenizer = scope.spawn(|| (!self.random_weights).then(|| Tokenizer::from_folder(&folder)).transpose());
            let backend = device.load(&Plan::new(&model.graph), self.precision, self.threads)?;
            let decoder = codec::Decoder::load(self, &device, &codec, &self.checkpoint(&codec_folder)?)?;
            let runner = Runner::new(Session::new(&model.graph, backend), decoder, device.most_rows());
            Ok::<_, Error>((tokenizer.join().unwrap_or_else(|panic| resume_unwind(panic))?, runner))
        })?;
        Ok(Speaker {
            models: Models { voice: model, codec, tokenizer },
            runner,
            encoders: None,
            folder,
            engine: self.clone(),
            device,
        })
    }

    /// How a text-to-speech model can be told to sound. It downloads only the model's configs.
    pub fn voices(&self, model: &str) -> Result<Voices, Error> {
        let (_, folder) = self.clone().random_weights(true).prepare(model, Job::Speak)?;
        Ok(Voices::of(&VoiceModel::describe(&folder, &Checkpoint::random(0))?))
    }
}

fn codec_folder(model: &VoiceModel, folder: &Path) -> PathBuf {
    if model.family == Family::Csm { folder.into() } else { folder.join(CODEC_FOLDER) }
}

impl Speaker {
    /// Says all of `text`.
    pub fn speak(&mut self, text: &str, options: &SpeakOptions) -> Result<Speech, Error> {
        let mut samples = Vec::new();
        let report = self.stream([text], options, |event| {
            if let SpeakEvent::Audio(block) = event {
                samples.extend(block);
            }
            ControlFlow::Continue(())
        })?;
        Ok(Speech { samples, report })
    }

    /// Says a text of any length in constant memory, and tells `report` as it goes. Return [`ControlFlow::Break`] to
    /// stop.
    ///
    /// `text` gives it in parts of any size, and is asked for more only when all before has been said, so it may be
    /// a channel's receiver. Where the parts end does not change the sound.
    pub fn stream(
        &mut self,
        text: impl IntoIterator<Item: Into<String>>,
        options: &SpeakOptions,
        mut report: impl FnMut(SpeakEvent) -> ControlFlow<()>,
    ) -> Result<SpeechReport, Error> {
        let text = Box::new(text.into_iter().map(Into::into));
        Ok(self.narrate(vec![text], options, &mut |_, event| report(event))?.remove(0))
    }

    /// Says up to [`MAX_TEXTS`] texts at once, each as it would be alone. `report` is told which text an event is of,
    /// and a break stops only that one.
    pub fn stream_all(
        &mut self,
        texts: &[&str],
        options: &SpeakOptions,
        mut report: impl FnMut(usize, SpeakEvent) -> ControlFlow<()>,
    ) -> Result<Vec<SpeechReport>, Error> {
        if texts.len() > MAX_TEXTS {
            return Err(Error::Options(format!("there can be {MAX_TEXTS} texts at once, not {}", texts.len())));
        }
        let texts = texts.iter().map(|&text| Box::new([text.into()].into_iter()) as Text).collect();
        self.narrate(texts, options, &mut report)
    }

    /// Samples per second.
    pub fn rate(&self) -> u32 {
        self.models.codec.rate
    }

    /// The device that it runs on.
    pub fn device(&self) -> &DeviceInfo {
        &self.device
    }

    /// The precision of the model's weights. Never [`Precision::Auto`].
    pub fn precision(&self) -> Precision {
        self.device.resolve(self.engine.precision)
    }

    /// Its CPU threads.
    pub fn threads(&self) -> usize {
        self.engine.threads
    }

    fn narrate(
        &mut self,
        texts: Vec<Text>,
        options: &SpeakOptions,
        report: &mut dyn FnMut(usize, SpeakEvent) -> ControlFlow<()>,
    ) -> Result<Vec<SpeechReport>, Error> {
        options.check()?;
        let narrations = texts.into_iter().map(|text| Narration::new(&self.models, options, text));
        self.runner.narrate(&self.models.voice, narrations.collect::<Result<_, _>>()?, report)
    }
}
