//! The command line.

use std::{fmt::Debug, path::PathBuf, str::FromStr, time::Duration, time::Instant};

use antiphon::{DEFAULT_TRANSCRIPTION_MODEL, Device, Engine, Precision, Timestamps, TranscribeOptions, Transcriber};
use clap::{
    Args, Parser, Subcommand,
    builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser},
};
use serde_json::{Value, json};
use strum::VariantNames;

use crate::{chat, format::Format, log, progress, speak};

/// Fast local speech to text, language models and text to speech, on CPUs and GPUs.
#[derive(Parser)]
#[command(name = "antiphon", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write down what is said in recordings
    #[command(after_help = "Examples:
  antiphon transcribe talk.m4a
  antiphon transcribe film.mp4 -o film.srt
  antiphon transcribe interviews/ -m moonshine-tiny --format jsonl
  cat call.ogg | antiphon transcribe - --language de --translate")]
    Transcribe(TranscribeArgs),
    /// Talk to a language model
    #[command(after_help = "Examples:
  antiphon chat
  antiphon chat \"Why is the sky blue?\" --think
  git diff | antiphon chat \"Write a commit message for this.\"
  antiphon chat -m model.gguf --json-schema city.json \"Describe Oslo in JSON.\"")]
    Chat(Box<chat::args::ChatArgs>),
    /// Say text aloud, or write the speech to a file
    #[command(after_help = "Examples:
  antiphon speak \"Hello there.\" -o hello.wav
  antiphon speak --input chapter.md --voice serena -o chapter.mp3
  antiphon chat \"Tell me a story.\" | antiphon speak
  antiphon speak \"This is my voice.\" -m csm-1b --voice me.m4a")]
    Speak(Box<speak::args::SpeakArgs>),
    /// Turn audio into a few integers for each 80 ms, and back
    #[command(
        subcommand,
        after_help = "Examples:
  antiphon codec encode talk.m4a -o talk.safetensors --codebooks 8
  antiphon codec decode talk.safetensors -o talk.wav"
    )]
    Codec(crate::codec::CodecCommand),
    /// Time a job, warm, and print one line of JSON
    #[command(subcommand)]
    Bench(Bench),
    /// Download a model, or update it, and print its path
    Pull {
        /// An alias or a Hub id
        model: String,
    },
    /// List the models that have aliases
    Models,
    /// List the devices of this machine, and what is missing for the others
    Devices,
    /// Describe a model, and check its tensors against its config
    Inspect {
        /// An alias, a Hub id, a folder or a GGUF file
        model: String,
        /// List every tensor
        #[arg(long)]
        tensors: bool,
    },
}

#[derive(Subcommand)]
pub enum Bench {
    /// Time speech to text, from decoded samples to text
    Transcribe(BenchArgs),
    /// Time a language model on a long prompt, and on steps of one token
    Chat(chat::args::BenchArgs),
    /// Time text to speech, from a sentence to its samples
    Speak(speak::args::BenchArgs),
    /// Time a codec in both directions, whole and frame by frame
    Codec(crate::bench::codec::BenchArgs),
}

#[derive(Args)]
pub struct TranscribeArgs {
    /// Audio or video files, folders of them, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    pub inputs: Vec<PathBuf>,
    /// How to write the result [default: by the extension of --output, or text]
    #[arg(short, long)]
    pub format: Option<Format>,
    /// A file for the result, or a folder (existing, or ending in /) for one result per recording
    #[arg(short, long, value_name = "PATH")]
    pub output: Option<PathBuf>,
    /// Give each word's time too, in json and jsonl
    #[arg(long)]
    pub word_timestamps: bool,
    #[command(flatten)]
    pub task: Task,
    #[command(flatten)]
    pub job: Job,
}

#[derive(Args)]
pub struct BenchArgs {
    /// Audio files or folders [default: 10 s of noise, decoded to 32 tokens]
    #[arg(value_name = "FILE")]
    pub inputs: Vec<PathBuf>,
    /// Make up the weights, so that the model needs only its configs; implies --tokens 32
    #[arg(long)]
    pub random_weights: bool,
    /// Decode exactly this many tokens for each piece
    #[arg(long, value_name = "N", value_parser = count(1 << 20))]
    pub tokens: Option<usize>,
    /// Timed runs [default: as many as start within 3 s]
    #[arg(long, value_name = "N", value_parser = count(1 << 20))]
    pub runs: Option<usize>,
    #[command(flatten)]
    pub task: Task,
    #[command(flatten)]
    pub job: Job,
}

#[derive(Args)]
pub struct Task {
    /// The spoken language, such as en or de [default: detected]
    #[arg(short, long, value_name = "CODE")]
    language: Option<String>,
    /// Write English, whatever is spoken
    #[arg(long)]
    translate: bool,
    /// Give the model each recording whole (30 s at most), without voice detection or guards
    #[arg(long)]
    whole: bool,
    /// Pieces to decode at once; bench repeats its inputs to have this many [default: by device and model]
    #[arg(long, value_name = "N", value_parser = count(antiphon::MAX_BATCH))]
    batch: Option<usize>,
}

impl Task {
    pub fn options(&self, timestamps: Timestamps) -> TranscribeOptions {
        let mut options = TranscribeOptions::default();
        options.language = self.language.clone();
        options.translate = self.translate;
        options.timestamps = timestamps;
        options.whole = self.whole;
        options.batch = self.batch;
        options
    }
}

#[derive(Args)]
#[command(next_help_heading = "Model and device")]
pub struct Job {
    /// An alias (see `antiphon models`), a Hub id, a folder or a GGUF file
    #[arg(short, long, default_value = DEFAULT_TRANSCRIPTION_MODEL)]
    pub model: String,
    /// Where to run it
    #[arg(long, default_value_t, value_parser = named::<Device>())]
    device: Device,
    /// The number format of its weights
    #[arg(long, default_value_t, value_parser = named::<Precision>())]
    precision: Precision,
    /// CPU threads [default: one per core, up to 16]
    #[arg(long, value_name = "N", value_parser = count(antiphon::MAX_THREADS))]
    threads: Option<usize>,
    /// End standard error with a line of JSON that says where the time went
    #[arg(long)]
    timings: bool,
}

impl Job {
    pub fn engine(&self, random_weights: bool) -> Engine {
        let engine = engine().device(self.device).precision(self.precision).random_weights(random_weights);
        self.threads.into_iter().fold(engine, Engine::threads)
    }

    /// The speech-to-text model, and how long it took to load.
    pub fn load(&self, random_weights: bool) -> Result<(Transcriber, Duration), antiphon::Error> {
        let start = Instant::now();
        Ok((self.engine(random_weights).transcriber(&self.model)?, start.elapsed()))
    }

    /// `objects` hold the job's own fields.
    pub fn report_timings(&self, load: Duration, run: Duration, objects: impl IntoIterator<Item = Value>) {
        if self.timings {
            log(join([json!({"load_s": seconds(load), "run_s": seconds(run)})].into_iter().chain(objects)));
        }
    }
}

/// One JSON object with the fields of all of these.
pub fn join(objects: impl IntoIterator<Item = Value>) -> Value {
    objects.into_iter().filter_map(|object| object.as_object().cloned()).flatten().collect()
}

/// Per second, to a tenth.
pub fn rate(count: usize, time: Duration) -> Option<f64> {
    (!time.is_zero()).then(|| (count as f64 / time.as_secs_f64() * 10.0).round() / 10.0)
}

/// To the microsecond.
pub fn seconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e6
}

/// An engine that shows its downloads.
pub fn engine() -> Engine {
    Engine::default().on_download(progress::downloads())
}

pub fn count(most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most as u64)
}

pub fn named<T: VariantNames + FromStr<Err: Debug> + Clone + Send + Sync + 'static>() -> impl TypedValueParser<Value = T>
{
    PossibleValuesParser::new(T::VARIANTS).map(|name| name.parse::<T>().expect("each variant's name parses"))
}
