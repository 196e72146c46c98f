//! Prints each sentence of a recording with its times.
//!
//! `cargo run --release --example transcribe -- samples/welcome.m4a [MODEL]`

use antiphon::{Audio, DEFAULT_TRANSCRIPTION_MODEL, Engine, TranscribeOptions};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let file = arguments.next().ok_or("usage: transcribe FILE [MODEL]")?;
    let model = arguments.next().unwrap_or(DEFAULT_TRANSCRIPTION_MODEL.into());

    let mut transcriber = Engine::default().transcriber(&model)?;
    let transcript = transcriber.transcribe(Audio::file(file), &TranscribeOptions::default())?;
    for segment in &transcript.segments {
        println!("{:6.2} {:6.2}  {}", segment.start, segment.end, segment.text);
    }
    Ok(())
}
