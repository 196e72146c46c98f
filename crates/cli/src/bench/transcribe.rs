//! `antiphon bench transcribe`: the path of `antiphon transcribe`, from decoded samples to text.

use std::{
    io::{self, Write},
    ops::ControlFlow,
    process::ExitCode,
    time::{Duration, Instant},
};

use antiphon::{Audio, Event, SPEECH_RATE, Timestamps, Transcript};
use anyhow::{Context, Result};
use serde_json::json;

use super::Times;
use crate::{
    args::{BenchArgs, seconds},
    inputs,
    transcribe::report_timings,
};

const NOISE_SECONDS: usize = 10;
/// About what is said in that time.
const NOISE_TOKENS: usize = 32;

pub fn run(args: BenchArgs) -> Result<ExitCode> {
    let mut options = args.task.options(Timestamps::Pieces);
    let read = |input: inputs::Input| input.audio().into_samples().with_context(|| input.path.display().to_string());
    let mut clips = inputs::expand(&args.inputs)?.into_iter().map(read).collect::<Result<Vec<_>>>()?;
    options.exact_tokens = args.tokens.or((clips.is_empty() || args.random_weights).then_some(NOISE_TOKENS));
    if clips.is_empty() {
        let mut rng = fastrand::Rng::with_seed(0);
        clips.push((0..NOISE_SECONDS * SPEECH_RATE as usize).map(|_| (rng.f32() - 0.5) * 0.2).collect());
        // The voice detector would leave nothing to time.
        options.whole = true;
    }
    let count = clips.len().max(options.batch.unwrap_or(1));

    let (mut transcriber, load) = args.job.load(args.random_weights)?;
    let mut pass = || -> Result<(Duration, Vec<Transcript>)> {
        let inputs: Vec<_> =
            clips.iter().cycle().take(count).map(|clip| Audio::samples(clip.clone(), SPEECH_RATE)).collect();
        let (start, mut results) = (Instant::now(), Vec::new());
        transcriber.transcribe_all(inputs, &options, |event| {
            if let Event::Finished { result, .. } = event {
                results.push(result);
            }
            ControlFlow::Continue(())
        })?;
        Ok((start.elapsed(), results.into_iter().collect::<Result<_, _>>()?))
    };
    let (first, transcripts) = pass()?;
    let start = Instant::now();
    let times = Times::measure(args.runs, || Ok(pass()?.0))?;

    let median = times.median();
    let audio_s: f64 = transcripts.iter().map(|transcript| transcript.duration).sum();
    let line = json!({
        "job": "transcribe",
        "model": args.job.model,
        "device": transcriber.device().device.to_string(),
        "device_name": transcriber.device().name,
        "precision": transcriber.precision().to_string(),
        "threads": transcriber.threads(),
        "random_weights": args.random_weights,
        "clips": count,
        "load_s": seconds(load),
        "first_s": seconds(first),
        "median_s": seconds(median),
        "min_s": seconds(times.min()),
        "runs": times.runs(),
        "audio_s": seconds(Duration::from_secs_f64(audio_s)),
        "times_realtime": (audio_s / median.as_secs_f64() * 10.0).round() / 10.0,
        "tokens": transcripts.iter().map(|transcript| transcript.tokens).sum::<usize>(),
        "texts": transcripts.iter().take(clips.len()).map(|transcript| &transcript.text).collect::<Vec<_>>(),
    });
    writeln!(io::stdout(), "{line}")?;
    report_timings(&args.job, &transcriber, load, first + start.elapsed(), audio_s * (times.runs() + 1) as f64);
    Ok(ExitCode::SUCCESS)
}
