//! `antiphon transcribe`.

use std::{
    ops::ControlFlow,
    process::ExitCode,
    time::{Duration, Instant},
};

use antiphon::{Event, Timestamps, Transcriber};
use anyhow::{Result, bail};
use serde_json::json;

use crate::{
    Usage,
    args::{Job, TranscribeArgs, seconds},
    format::Format,
    inputs::{self, Input},
    log,
    output::Output,
    progress::Progress,
};

fn minutes(seconds: f64) -> String {
    format!("{}:{:02}", seconds as u64 / 60, seconds as u64 % 60)
}

pub fn run(args: TranscribeArgs) -> Result<ExitCode> {
    let format = args.format.or(args.output.as_deref().and_then(Format::of_path)).unwrap_or(Format::Text);
    let timestamps = match (format, args.word_timestamps) {
        (Format::Json | Format::Jsonl, true) => Timestamps::Words,
        (_, true) => bail!(Usage("--word-timestamps needs --format json or jsonl".into())),
        (Format::Text, false) => Timestamps::Pieces,
        (_, false) => Timestamps::Segments,
    };
    let inputs = inputs::expand(&args.inputs)?;
    let many = args.inputs.len() > 1 || args.inputs[0].is_dir();
    let mut output = Output::new(args.output.as_deref(), format, &inputs, many)?;
    // A mistyped name should not cost a download.
    if let [Input { path, .. }] = &inputs[..]
        && let (false, Err(cause)) = (inputs[0].is_stdin(), path.metadata())
    {
        bail!("{}: {cause}", path.display());
    }

    let (mut transcriber, load) = args.job.load(false)?;
    let (start, mut progress) = (Instant::now(), Progress::new());
    let (mut audio_s, mut status, mut written) = (0.0, ExitCode::SUCCESS, Ok(()));
    let ran = transcriber.transcribe_all(inputs.iter().map(Input::audio), &args.task.options(timestamps), |event| {
        match event {
            Event::Progress { input, done, total } => {
                let fraction = total.map_or(0.0, |total| (done / total).min(1.0));
                let message = || format!("{} at {}", inputs[input].path.display(), minutes(done));
                progress.set((input as f64 + fraction) / inputs.len() as f64, message);
            }
            Event::Finished { input, result } => progress.suspend(|| {
                let name = inputs[input].path.display();
                match result {
                    Ok(transcript) => {
                        transcript.warnings.iter().for_each(|warning| log(format_args!("warning: {name}: {warning}")));
                        audio_s += transcript.duration;
                        written = output.write(input, &inputs[input], &transcript);
                    }
                    Err(error) => {
                        log(format_args!("error: {name}: {error}"));
                        status = ExitCode::FAILURE;
                    }
                }
            }),
            _ => {}
        }
        if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    drop(progress);
    written?;
    ran?;
    output.finish()?;
    report_timings(&args.job, &transcriber, load, start.elapsed(), audio_s);
    Ok(status)
}

pub fn report_timings(job: &Job, transcriber: &Transcriber, load: Duration, run: Duration, audio_s: f64) {
    let stages = transcriber.stages().map(|(name, time)| (format!("{name}_s"), json!(seconds(time))));
    let fields = json!({
        "audio_s": seconds(Duration::from_secs_f64(audio_s)),
        "stages": stages.collect::<serde_json::Map<_, _>>(),
        "device": transcriber.device().device.to_string(),
        "precision": transcriber.precision().to_string(),
        "threads": transcriber.threads(),
    });
    job.report_timings(load, run, [fields]);
}
