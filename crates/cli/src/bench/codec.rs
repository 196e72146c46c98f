//! `antiphon bench codec`: both directions, whole and frame by frame.

use std::{
    hint::black_box,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use antiphon::Error;
use anyhow::{Context, Result, bail};
use clap::Args;
use serde_json::{Value, json};

use super::Times;
use crate::{
    args::{count, seconds},
    codec::{ModelArgs, duration},
    inputs,
};

const NOISE_SECONDS: usize = 10;

#[derive(Args)]
pub struct BenchArgs {
    /// Audio files or folders, joined into one recording [default: 10 s of noise]
    #[arg(value_name = "FILE")]
    inputs: Vec<PathBuf>,
    /// Codes in each frame
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = count(256))]
    codebooks: usize,
    /// Streams to decode together, frame by frame
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(antiphon::MAX_BATCH))]
    batch: usize,
    /// Make up the weights, so that the model needs only its config
    #[arg(long)]
    random_weights: bool,
    /// Timed runs of each direction [default: as many as start within 3 s]
    #[arg(long, value_name = "N", value_parser = count(1 << 20))]
    runs: Option<usize>,
    #[command(flatten)]
    model: ModelArgs,
}

impl BenchArgs {
    fn samples(&self, rate: u32) -> Result<Vec<f32>> {
        if self.inputs.is_empty() {
            let mut rng = fastrand::Rng::with_seed(0);
            return Ok((0..NOISE_SECONDS * rate as usize).map(|_| (rng.f32() - 0.5) * 0.2).collect());
        }
        let mut samples = Vec::new();
        for input in inputs::expand(&self.inputs)? {
            samples.extend(input.audio().into_samples_at(rate).with_context(|| input.path.display().to_string())?);
        }
        if samples.is_empty() {
            bail!("the recordings hold no samples to time");
        }
        Ok(samples)
    }

    /// Times `pass` over `frames`, after running it once.
    fn time(&self, frames: usize, mut pass: impl FnMut() -> Result<(), Error>) -> Result<Value> {
        pass()?;
        let times = Times::measure(self.runs, || {
            let start = Instant::now();
            pass()?;
            Ok(start.elapsed())
        })?;
        let per_frame: Duration = times.median() / frames as u32;
        Ok(json!({
            "ms_per_frame": per_frame.as_micros() as f64 / 1e3,
            "median_s": seconds(times.median()),
            "min_s": seconds(times.min()),
            "runs": times.runs(),
        }))
    }
}

pub fn run(args: BenchArgs) -> Result<ExitCode> {
    let start = Instant::now();
    let codec = args.model.find(args.random_weights)?;
    let (mut encoder, mut decoder) = (codec.encoder(args.codebooks)?, codec.decoder()?);
    let load = start.elapsed();
    let samples = args.samples(codec.rate())?;
    let (frames, mut codes) = (samples.len().div_ceil(codec.frame_samples()), Vec::new());

    let mut time_encoder = |chunk| {
        args.time(frames, || {
            codes.clear();
            samples.chunks(chunk).try_for_each(|samples| encoder.push(samples, &mut codes))?;
            encoder.finish(&mut codes)
        })
    };
    let (encode, encode_stream) = (time_encoder(samples.len())?, time_encoder(codec.frame_samples())?);
    let mut time_decoder = |chunk, streams| {
        args.time(frames, || {
            (0..streams).for_each(|stream| decoder.reset_stream(stream));
            codes.chunks(chunk).try_for_each(|codes| {
                let streams: Vec<_> = (0..streams).map(|stream| (stream, codes)).collect();
                decoder.push_streams(&streams, args.codebooks, |_, samples| _ = black_box(samples))
            })
        })
    };
    let (decode, decode_stream) = (time_decoder(codes.len(), 1)?, time_decoder(args.codebooks, args.batch)?);

    let line = json!({
        "job": "codec",
        "model": args.model.job.model,
        "device": codec.device().device.to_string(),
        "device_name": codec.device().name,
        "precision": decoder.precision().to_string(),
        "encoder_precision": encoder.precision().to_string(),
        "threads": codec.threads(),
        "random_weights": args.random_weights,
        "codebooks": args.codebooks,
        "batch": args.batch,
        "frames": frames,
        "audio_s": seconds(duration(&codec, frames)),
        "load_s": seconds(load),
        "ms_per_frame": decode_stream["ms_per_frame"],
        "decode_stream": decode_stream,
        "decode": decode,
        "encode_stream": encode_stream,
        "encode": encode,
    });
    writeln!(io::stdout(), "{line}")?;
    let stages = [("encode", encoder.elapsed()), ("decode", decoder.elapsed())];
    args.model.report_timings(&codec, [load, start.elapsed() - load], frames, decoder.precision(), &stages);
    Ok(ExitCode::SUCCESS)
}
