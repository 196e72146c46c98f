//! `antiphon bench speak`: one sentence from text to samples, for a fixed number of frames.

use std::{
    io::{self, Write},
    ops::ControlFlow,
    process::ExitCode,
    time::{Duration, Instant},
};

use antiphon::SpeakOptions;
use anyhow::{Result, bail};
use serde_json::json;

use super::Times;
use crate::{
    Usage,
    args::{join, seconds},
    speak::{args::BenchArgs, describe},
};

const SENTENCE: &str = "The old lighthouse keeper climbed the stairs each evening to watch the ships come home.";
/// Enough for the codec to meet each size of chunk.
const WARMING_FRAMES: usize = 15;

pub fn run(args: BenchArgs) -> Result<ExitCode> {
    let (mut speaker, load) = args.model.load(args.random_weights)?;
    let (start, texts, mut options) = (Instant::now(), vec![SENTENCE; args.batch], SpeakOptions::default());
    options.seed = Some(0);
    let mut pass = |frames: usize| {
        options.exact_frames = Some(frames);
        let start = Instant::now();
        // The last stream is the last to be served.
        let report = speaker.stream_all(&texts, &options, |_, _| ControlFlow::Continue(()))?.remove(args.batch - 1);
        if report.frames < frames {
            bail!(Usage(format!("this model's context holds only {} frames", report.frames)));
        }
        Ok((start.elapsed(), report))
    };
    pass(WARMING_FRAMES.min(args.frames))?;
    let mut passes = Vec::new();
    let times = Times::measure(args.runs, || {
        let (time, report) = pass(args.frames)?;
        passes.push((time, report));
        Ok(time)
    })?;
    passes.sort_by_key(|(time, _)| *time);
    let (_, middle) = &passes[(passes.len() - 1) / 2];

    let each = |time: Duration, count: usize| (count > 0).then(|| (time.as_micros() / count as u128) as f64 / 1e3);
    let audio = (args.batch * middle.samples) as f64 / f64::from(speaker.rate());
    let results = json!({
        "job": "speak",
        "model": args.model.job.model,
        "random_weights": args.random_weights,
        "batch": args.batch,
        "frames": args.frames,
        "prompt_rows": middle.longest_prompt,
        "ms_per_frame": each(times.median(), args.frames),
        "model_ms_per_frame": each(middle.frame_time, args.frames - 1),
        "codec_ms_per_frame": each(middle.codec_time, args.frames),
        "first_audio_ms": middle.first_audio.and_then(|time| each(time, 1)),
        "times_real_time": (audio / times.median().as_secs_f64() * 100.0).round() / 100.0,
        "median_s": seconds(times.median()),
        "min_s": seconds(times.min()),
        "runs": times.runs(),
        "load_s": seconds(load),
    });
    writeln!(io::stdout(), "{}", join([results, describe(&speaker)]))?;
    args.model.job.report_timings(load, start.elapsed(), [describe(&speaker)]);
    Ok(ExitCode::SUCCESS)
}
