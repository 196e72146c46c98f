//! The options of `antiphon speak` and `antiphon bench speak`.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use antiphon::{DEFAULT_SPEECH_MODEL, SpeakOptions, Speaker};
use anyhow::Result;
use clap::Args;

use crate::{
    args::{Job, count},
    sound::OutputArgs,
};

#[derive(Args)]
pub struct SpeakArgs {
    /// What to say, as plain text or Markdown [default: standard input, as it arrives]
    pub text: Option<String>,
    /// Say the text in this file
    #[arg(short, long, value_name = "FILE", conflicts_with = "text")]
    pub input: Option<PathBuf>,
    #[command(flatten)]
    pub sound: OutputArgs,
    #[command(flatten)]
    pub voice: VoiceArgs,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    pub model: ModelArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Voice")]
pub struct VoiceArgs {
    /// A preset voice, the number of a speaker in --context, or a recording of a voice to clone
    #[arg(short, long, value_name = "NAME|FILE")]
    pub voice: Option<PathBuf>,
    /// What is said in that recording [default: it is transcribed]
    #[arg(long, value_name = "TEXT", requires = "voice", allow_hyphen_values = true)]
    pub transcript: Option<String>,
    /// The text's language, such as de or german [default: the model goes by the text]
    #[arg(short, long, value_name = "LANGUAGE")]
    language: Option<String>,
    /// How to speak, or for voice design what the voice is like
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    instruction: Option<String>,
    /// For CSM: an earlier turn, as a speaker's number, a recording and perhaps its words; may be repeated
    #[arg(long, value_name = "N=FILE[=TEXT]", value_parser = turn)]
    pub context: Vec<TurnArg>,
    /// List the model's voices and languages, and say nothing
    #[arg(long)]
    pub list_voices: bool,
}

#[derive(Clone)]
pub struct TurnArg {
    pub speaker: u32,
    pub recording: PathBuf,
    pub transcript: Option<String>,
}

fn turn(text: &str) -> Result<TurnArg, &'static str> {
    let mut parts = text.splitn(3, '=');
    let (speaker, recording) = (parts.next().and_then(|number| number.parse().ok()), parts.next());
    let (speaker, recording) = speaker.zip(recording).ok_or("write it as 1=question.wav or \"1=question.wav=Why?\"")?;
    Ok(TurnArg { speaker, recording: recording.into(), transcript: parts.next().map(String::from) })
}

impl VoiceArgs {
    /// `--voice`, if it is a file's name. No preset has a point or a slash, and a file without needs `./`.
    pub fn sample(&self) -> Option<&Path> {
        self.voice.as_deref().filter(|path| path.extension().is_some() || path.components().count() > 1)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Sampling (by default, as the model's makers advise)")]
struct Sampling {
    /// Higher is more varied; 0 always takes the likeliest codes
    #[arg(short, long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Draw from this many of the likeliest codes; 0 for all
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Draw from the likeliest codes whose probabilities add up to this
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Fix the draws, so that the same audio can be made again [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl SpeakArgs {
    /// All but the voice and the context, which need the model.
    pub fn options(&self) -> Result<SpeakOptions> {
        let mut options = SpeakOptions::default();
        options.language = self.voice.language.clone();
        options.instruction = self.voice.instruction.clone();
        options.seed = self.sampling.seed;
        options.temperature = self.sampling.temperature;
        options.top_k = self.sampling.top_k;
        options.top_p = self.sampling.top_p;
        options.check()?;
        Ok(options)
    }
}

#[derive(Args)]
pub struct BenchArgs {
    /// Frames to make, whether or not the model ends its speech
    #[arg(short = 'n', long, value_name = "N", default_value_t = 125, value_parser = count(1 << 20))]
    pub frames: usize,
    /// Streams at once; the times are of a frame of all of them
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(antiphon::MAX_TEXTS))]
    pub batch: usize,
    /// Make up the weights, so that the model needs only its configs
    #[arg(long)]
    pub random_weights: bool,
    /// Timed runs [default: as many as start within 3 s]
    #[arg(long, value_name = "N", value_parser = count(1 << 20))]
    pub runs: Option<usize>,
    #[command(flatten)]
    pub model: ModelArgs,
}

#[derive(Args)]
#[command(mut_arg("model", |model| model.default_value(DEFAULT_SPEECH_MODEL)))]
pub struct ModelArgs {
    #[command(flatten)]
    pub job: Job,
}

impl ModelArgs {
    /// The model, and how long it took to load.
    pub fn load(&self, random_weights: bool) -> Result<(Speaker, Duration)> {
        let start = Instant::now();
        Ok((self.job.engine(random_weights).speaker(&self.job.model)?, start.elapsed()))
    }
}
