//! `antiphon speak`.

pub mod args;

use std::{
    fs::{self, File},
    io::{self, BufReader, IsTerminal},
    iter,
    ops::ControlFlow,
    path::Path,
    process::ExitCode,
    time::Instant,
};

use antiphon::{Audio, SpeakEvent, SpeakOptions, Speaker, SpeechReport, Voice};
use anyhow::{Context, Result, bail};
use args::{SpeakArgs, VoiceArgs};
use serde_json::{Value, json};

use crate::{
    Usage, args::seconds, chat::peak_mebibytes, log, output::refuse_overwriting, sound::Sound, terminal, text,
};

/// How much of a piece a warning quotes.
const QUOTED: usize = 60;

type Text = Box<dyn Iterator<Item = Result<String>>>;

pub fn run(args: SpeakArgs) -> Result<ExitCode> {
    if args.voice.list_voices {
        return list_voices(&args);
    }
    let mut options = args.options()?;
    check_files(&args)?;
    args.sound.check()?;
    let text = open_text(&args)?;

    let (mut speaker, load) = args.model.load(false)?;
    let start = Instant::now();
    choose_voice(&args.voice, &mut speaker, &mut options)?;
    let (voice_time, sound) = (start.elapsed(), args.sound.open(speaker.rate())?);
    let report = say(text, &mut speaker, &options, sound)?;
    if report.pieces == 0 {
        log("warning: the text has no words, so there is no sound");
    }

    let fields = json!({
        "stages": {
            "voice_s": seconds(voice_time),
            "prompt_s": seconds(report.prompt_time),
            "frames_s": seconds(report.frame_time),
            "codec_s": seconds(report.codec_time),
        },
        "first_audio_s": report.first_audio.map(seconds),
        "audio_s": report.samples as f64 / f64::from(speaker.rate()),
        "frames": report.frames,
        "pieces": report.pieces,
        "cuts": report.cuts,
        "seed": report.seed,
    });
    args.model.job.report_timings(load, start.elapsed(), [fields, describe(&speaker)]);
    Ok(ExitCode::SUCCESS)
}

fn say(text: Text, speaker: &mut Speaker, options: &SpeakOptions, mut sound: Sound) -> Result<SpeechReport> {
    let (mut read, mut written) = (Ok(()), Ok(()));
    let parts = text.map_while(|part| part.map_err(|error| read = Err(error)).ok());
    let report = speaker.stream(parts, options, |event| {
        match event {
            SpeakEvent::Audio(samples) => written = sound.write(samples),
            SpeakEvent::Cut(piece, cut) => {
                let (start, more) = piece.split_at(piece.floor_char_boundary(QUOTED));
                let dots = if more.is_empty() { "" } else { "…" };
                log(format_args!("warning: the speech of \"{start}{dots}\" was cut: {cut}; try another --seed"));
            }
            _ => {}
        }
        if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    read.and(written)?;
    sound.finish()?;
    Ok(report)
}

/// Every file to be read must exist, and none may be the one to be written.
fn check_files(args: &SpeakArgs) -> Result<()> {
    let SpeakArgs { voice, input, sound, .. } = args;
    if voice.transcript.is_some() && voice.sample().is_none() {
        bail!(Usage("--transcript goes with a recording, and --voice names none".into()));
    }
    let recordings = voice.sample().into_iter().chain(voice.context.iter().map(|turn| turn.recording.as_path()));
    for path in recordings.chain(input.as_deref()) {
        fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
        sound.output.iter().try_for_each(|output| refuse_overwriting(path, output))?;
    }
    Ok(())
}

fn open_text(args: &SpeakArgs) -> Result<Text> {
    fn named(parts: impl Iterator<Item = Result<String>> + 'static, name: String) -> Text {
        Box::new(parts.map(move |part| part.with_context(|| name.clone())))
    }
    Ok(match (args.text.as_deref(), &args.input) {
        (Some(text), _) if text != "-" => {
            if Path::new(text).is_file() {
                log(format_args!("warning: saying the name {text}; for what the file holds, use --input"));
            }
            Box::new(iter::once(Ok(text.into())))
        }
        (_, Some(path)) => {
            let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
            named(text::parts(BufReader::new(file)), path.display().to_string())
        }
        _ if io::stdin().is_terminal() => {
            log("type what to say, a line at a time; Ctrl-D ends");
            // A typed line is whole, whatever it ends in.
            Box::new(io::stdin().lines().map(|line| Ok(line.context("standard input")? + "\n\n")))
        }
        // Not waiting for it here lets the model load while a program before this one thinks.
        _ => named(text::parts(io::stdin().lock()), "standard input".into()),
    })
}

fn choose_voice(args: &VoiceArgs, speaker: &mut Speaker, options: &mut SpeakOptions) -> Result<()> {
    let mut hear = |path: &Path, transcript: &Option<String>| {
        speaker.hear(Audio::file(path), transcript.as_deref()).with_context(|| path.display().to_string())
    };
    options.voice = match args.sample() {
        Some(path) => Some(Voice::Sample(hear(path, &args.transcript)?)),
        None => args.voice.as_ref().map(|name| Voice::Named(name.to_string_lossy().into())),
    };
    for turn in &args.context {
        options.context.push((turn.speaker, hear(&turn.recording, &turn.transcript)?));
    }
    Ok(())
}

/// The names go to standard output, and the rest to standard error.
fn list_voices(args: &SpeakArgs) -> Result<ExitCode> {
    let voices = args.model.job.engine(false).voices(&args.model.job.model)?;
    terminal::write(io::stdout(), &String::from_iter(voices.names.iter().map(|name| format!("{name}\n"))))?;
    let notes = [
        (voices.names.is_empty(), "This model has no preset voices, so it makes one up by the seed.".into()),
        (voices.clones, "It clones the voice of a recording: --voice FILE".into()),
        (voices.instructions, "It follows a description: --instruction TEXT".into()),
        (voices.context, "It goes on from a conversation: --context N=FILE".into()),
        (!voices.languages.is_empty(), format!("Its languages are {}.", voices.languages.join(", "))),
    ];
    notes.into_iter().filter(|(holds, _)| *holds).for_each(|(_, note)| log(note));
    Ok(ExitCode::SUCCESS)
}

/// Where a model runs, and what it has taken so far.
pub fn describe(speaker: &Speaker) -> Value {
    json!({
        "device": speaker.device().device.to_string(),
        "device_name": speaker.device().name,
        "precision": speaker.precision().to_string(),
        "threads": speaker.threads(),
        "peak_rss_mb": peak_mebibytes(),
    })
}
