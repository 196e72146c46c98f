//! Speech to text. `feed` decodes recordings and cuts them into pieces, and `scheduler` hands those to a `batch`
//! that runs many through the model at once. `outcome` then keeps or retries each one's text, on the evidence of
//! `align` and the rules of `review`, and `words` and `transcript` turn tokens into timed sentences.

mod align;
mod batch;
mod feed;
mod language;
mod outcome;
mod review;
mod scheduler;
mod transcript;
mod words;

use std::{ops::ControlFlow, time::Duration};

use antiphon_graph::{Plan, Session};
use antiphon_models::Recognizer;
use antiphon_text::Vocabulary;
pub(crate) use language::language_codes;
pub use transcript::{Segment, Transcript, Word};

use crate::{Audio, Device, DeviceInfo, Error, Precision};

/// The most pieces that can be decoded at once.
pub const MAX_BATCH: usize = 256;

/// How finely a transcript is timed. The text is the same in every case.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Timestamps {
    /// A segment for each piece that the model heard at once, of up to 30 s. This is a little faster.
    Pieces,
    /// A segment for each sentence, or for as much of one as fits a subtitle.
    #[default]
    Segments,
    /// Those segments, with the time of each word.
    Words,
}

/// What to do with a recording. Start from the default and set the fields that you need.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct TranscribeOptions {
    /// The spoken language, as a code such as `en` or `de`. By default it is detected.
    pub language: Option<String>,
    /// Write English, whatever is spoken. It needs a multilingual Whisper.
    pub translate: bool,
    /// How finely to time the text.
    pub timestamps: Timestamps,
    /// Give each recording to the model whole, as its reference implementation does: no voice detection, and no
    /// guard against loops or lost speech. A recording longer than the model's 30 s is then an error.
    pub whole: bool,
    /// Pieces to decode at once, from 1 to [`MAX_BATCH`]. More is faster and takes more memory. The default suits
    /// the device and the model.
    pub batch: Option<usize>,
    /// For benchmarks: decode exactly this many tokens for each piece.
    pub exact_tokens: Option<usize>,
}

/// News from [`Transcriber::transcribe_all`]. `input` counts the recordings from zero.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// More of a recording has been transcribed.
    Progress {
        /// Which recording.
        input: usize,
        /// Seconds of it.
        done: f64,
        /// Its length in seconds, if its header gives one.
        total: Option<f64>,
    },
    /// A recording is finished, or could not be read. These come in the order of the inputs.
    Finished {
        /// Which recording.
        input: usize,
        /// Its text, or why there is none.
        result: Result<Transcript, Error>,
    },
}

/// A speech-to-text model, loaded on a device. Make one with [`Engine::transcriber`](crate::Engine::transcriber).
pub struct Transcriber {
    model: Recognizer,
    vocabulary: Vocabulary,
    session: Session,
    device: DeviceInfo,
    precision: Precision,
    threads: usize,
}

impl Transcriber {
    pub(crate) fn new(
        model: Recognizer,
        vocabulary: Vocabulary,
        device: DeviceInfo,
        precision: Precision,
        threads: usize,
    ) -> Result<Self, Error> {
        let session = Session::new(&model.graph, device.load(&Plan::new(&model.graph), precision, threads)?);
        Ok(Self { precision: device.resolve(precision), model, vocabulary, session, device, threads })
    }

    /// Transcribes one recording of any length.
    pub fn transcribe(&mut self, audio: Audio, options: &TranscribeOptions) -> Result<Transcript, Error> {
        let mut finished = None;
        self.transcribe_all([audio], options, |event| {
            if let Event::Finished { result, .. } = event {
                finished = Some(result);
            }
            ControlFlow::Continue(())
        })?;
        finished.expect("every input finishes")
    }

    /// Transcribes several recordings, faster than one after another, and tells `report` as it goes. A recording
    /// that cannot be read fails alone; the call fails only for bad options or a failing model or device. Return
    /// [`ControlFlow::Break`] from `report` to stop early.
    pub fn transcribe_all(
        &mut self,
        inputs: impl IntoIterator<Item = Audio>,
        options: &TranscribeOptions,
        mut report: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        scheduler::Scheduler::new(self, inputs.into_iter().collect(), options)?.run(&mut report)
    }

    /// The device that it runs on.
    pub fn device(&self) -> &DeviceInfo {
        &self.device
    }

    /// The precision that it runs in. Never [`Precision::Auto`].
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// Its CPU threads.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The time that each stage of the model has taken since loading. A GPU encodes in the background, so most of
    /// that time appears in the next stage.
    pub fn stages(&self) -> impl Iterator<Item = (&str, Duration)> {
        self.session.timings().filter(|(_, elapsed)| !elapsed.is_zero())
    }

    fn on_cpu(&self) -> bool {
        self.device.device == Device::Cpu
    }
}
