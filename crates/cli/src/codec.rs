//! `antiphon codec`: from a recording to a file of codes, and back.

use std::{
    fs::File,
    io::{self, IsTerminal, Read, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    time::{Duration, Instant},
};

use antiphon::{Codec, Codes, DEFAULT_CODEC_MODEL, Precision, check_writable, replace_file};
use anyhow::{Context, Result, bail};
use clap::{Args, Subcommand};
use serde_json::json;

use crate::{
    Usage,
    args::{Job, count, seconds},
    inputs::{Input, is_recording},
    log,
    output::refuse_overwriting,
    progress::Progress,
    sound::OutputArgs,
};

/// About 90 hours with 32 codebooks.
const MAX_CODES_BYTES: u64 = 1 << 30;

#[derive(Subcommand)]
pub enum CodecCommand {
    /// Turn a recording into a safetensors file of codes
    Encode(EncodeArgs),
    /// Turn a file of codes back into audio
    Decode(DecodeArgs),
}

#[derive(Args)]
pub struct EncodeArgs {
    /// An audio or video file, or - for standard input
    #[arg(value_name = "FILE")]
    input: PathBuf,
    /// The file for the codes, or - for standard output
    #[arg(short, long, value_name = "CODES")]
    output: PathBuf,
    /// Codes in each frame; fewer take less room and sound worse [default: all, which is 32 for Mimi]
    #[arg(long, value_name = "N", value_parser = count(256))]
    codebooks: Option<usize>,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Args)]
pub struct DecodeArgs {
    /// A safetensors file with an integer tensor `codes` of codebooks by frames, or - for standard input
    #[arg(value_name = "CODES")]
    input: PathBuf,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Args)]
#[command(mut_arg("model", |model| model.default_value(DEFAULT_CODEC_MODEL)
    .help("An alias (see `antiphon models`), a Hub id, a folder or Moshi's safetensors file of Mimi")))]
pub struct ModelArgs {
    #[command(flatten)]
    pub job: Job,
}

impl ModelArgs {
    pub fn find(&self, random_weights: bool) -> Result<Codec> {
        Ok(self.job.engine(random_weights).codec(&self.job.model)?)
    }

    /// `stages` are the directions that ran, each with the time in its model.
    pub fn report_timings(
        &self,
        codec: &Codec,
        [load, run]: [Duration; 2],
        frames: usize,
        precision: Precision,
        stages: &[(&str, Duration)],
    ) {
        let stages = stages.iter().map(|(name, time)| (format!("{name}_s"), json!(seconds(*time))));
        let fields = json!({
            "audio_s": seconds(duration(codec, frames)),
            "frames": frames,
            "stages": stages.collect::<serde_json::Map<_, _>>(),
            "device": codec.device().device.to_string(),
            "precision": precision.to_string(),
            "threads": codec.threads(),
        });
        self.job.report_timings(load, run, [fields]);
    }
}

pub fn duration(codec: &Codec, frames: usize) -> Duration {
    Duration::from_secs_f64((frames * codec.frame_samples()) as f64 / f64::from(codec.rate()))
}

pub fn run(command: CodecCommand) -> Result<ExitCode> {
    match command {
        CodecCommand::Encode(args) => encode(&args),
        CodecCommand::Decode(args) => decode(&args),
    }
    .map(|()| ExitCode::SUCCESS)
}

fn is_dash(path: &Path) -> bool {
    path == Path::new("-")
}

fn encode(args: &EncodeArgs) -> Result<()> {
    let (name, output) = (args.input.display(), &args.output);
    let cannot_write = || format!("cannot write {}", output.display());
    refuse_overwriting(&args.input, output)?;
    if is_recording(output) {
        bail!(Usage(format!("{} names a recording; codes go in a file such as codes.safetensors", output.display())));
    } else if !is_dash(output) {
        check_writable(output).with_context(cannot_write)?;
    } else if io::stdout().is_terminal() {
        bail!(Usage("a terminal cannot show codes; pipe them to a program, or name a file with -o".into()));
    }
    // A mistyped name should not cost a download.
    if !is_dash(&args.input) {
        args.input.metadata().with_context(|| name.to_string())?;
    }

    let start = Instant::now();
    let codec = args.model.find(false)?;
    let mut encoder = codec.encoder(args.codebooks.unwrap_or(codec.codebooks()))?;
    let load = start.elapsed();
    let input = Input { path: args.input.clone(), relative: PathBuf::new() };
    let encoded = encoder.encode(input.audio()).with_context(|| name.to_string())?;
    encoded.warnings.iter().for_each(|warning| log(format_args!("warning: {name}: {warning}")));
    let bytes = encoded.codes.to_safetensors();
    if is_dash(output) {
        io::stdout()
            .write_all(&bytes)
            .and_then(|()| io::stdout().flush())
            .context("cannot write to standard output")?;
    } else {
        replace_file(output, bytes.as_slice()).with_context(cannot_write)?;
    }
    let (times, stages) = ([load, start.elapsed() - load], [("encode", encoder.elapsed())]);
    args.model.report_timings(&codec, times, encoded.codes.frames(), encoder.precision(), &stages);
    Ok(())
}

fn read_codes(path: &Path) -> Result<Codes> {
    let source: Box<dyn Read> = if is_dash(path) { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let (is_large, mut bytes) = (path.metadata().is_ok_and(|file| file.len() >= MAX_CODES_BYTES), Vec::new());
    if is_large || source.take(MAX_CODES_BYTES).read_to_end(&mut bytes)? as u64 == MAX_CODES_BYTES {
        bail!("a file of codes must be smaller than 1 GiB");
    }
    Ok(Codes::from_safetensors(&bytes)?)
}

fn decode(args: &DecodeArgs) -> Result<()> {
    let name = || args.input.display().to_string();
    args.output.output.iter().try_for_each(|output| refuse_overwriting(&args.input, output))?;
    args.output.check()?;
    let codes = read_codes(&args.input).with_context(name)?;

    let start = Instant::now();
    let codec = args.model.find(false)?;
    let mut decoder = codec.decoder()?;
    let load = start.elapsed();
    decoder.check(&codes).with_context(name)?;
    let (mut sound, mut progress, mut done) = (args.output.open(codec.rate())?, Progress::new(), 0);
    decoder.decode(&codes, |samples| {
        done += samples.len() / codec.frame_samples();
        progress.set(done as f64 / codes.frames() as f64, name);
        sound.write(samples)
    })?;
    drop(progress);
    sound.finish()?;
    let (times, stages) = ([load, start.elapsed() - load], [("decode", decoder.elapsed())]);
    args.model.report_timings(&codec, times, codes.frames(), decoder.precision(), &stages);
    Ok(())
}
