//! Speaks text that another thread is still writing, into a file.
//!
//! `cargo run --release --example speak -- [MODEL]`

use std::{ops::ControlFlow, sync::mpsc, thread};

use antiphon::{AudioFormat, AudioWriter, DEFAULT_SPEECH_MODEL, Engine, SpeakEvent, SpeakOptions};

const TEXT: &str = "Hello, and welcome. Everything you hear is turned into text, right here on your own computer.";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args().nth(1).unwrap_or(DEFAULT_SPEECH_MODEL.into());
    let mut speaker = Engine::default().speaker(&name)?;
    let mut file = AudioWriter::create("speech.flac".as_ref(), AudioFormat::Flac, speaker.rate())?;

    let (sender, words) = mpsc::channel();
    thread::spawn(move || TEXT.split_inclusive(' ').try_for_each(|word| sender.send(word)));
    let mut written = Ok(());
    let report = speaker.stream(words, &SpeakOptions::default(), |event| {
        match event {
            SpeakEvent::Text(piece) => println!("{piece}"),
            SpeakEvent::Audio(samples) => written = file.write(samples),
            SpeakEvent::Cut(_, cut) => eprintln!("that was cut: {cut}"),
            _ => {}
        }
        if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    written.and_then(|()| file.finish())?;
    println!(
        "wrote speech.flac with seed {}; it began after {:?}",
        report.seed,
        report.first_audio.unwrap_or_default()
    );
    Ok(())
}
