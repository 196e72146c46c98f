//! The speech API, on tiny models. No test reaches the network.

mod runaway;
mod streams;
mod tiny;
mod voices;

use std::ops::ControlFlow;

use antiphon::{Cut, Device, Engine, Precision, SpeakEvent, SpeakOptions, Speaker, SpeechReport};
use tempfile::TempDir;
use tiny::Habit;

const FAMILIES: [&str; 4] = ["csm", "qwen3-tts-base", "qwen3-tts-custom", "qwen3-tts-design"];
const SENTENCE: &str = "This is a sentence to be said. ";

fn engine() -> Engine {
    Engine::default().device(Device::Cpu).precision(Precision::F32).threads(1)
}

/// The folder must outlive the speaker, which loads its encoders late.
fn load(family: &str, habit: Habit) -> (Speaker, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    tiny::write(folder.path(), family, habit);
    (engine().speaker(folder.path().to_str().unwrap()).unwrap(), folder)
}

fn seeded(seed: u64) -> SpeakOptions {
    let mut options = SpeakOptions::default();
    options.seed = Some(seed);
    options
}

fn exactly(frames: usize) -> SpeakOptions {
    let mut options = seeded(1);
    options.exact_frames = Some(frames);
    options
}

/// Everything that a stream told.
#[derive(Default)]
struct Heard {
    pieces: Vec<String>,
    chunks: Vec<Vec<f32>>,
    cuts: Vec<Cut>,
    report: SpeechReport,
}

fn listen<'a>(speaker: &mut Speaker, text: impl IntoIterator<Item = &'a str>, options: &SpeakOptions) -> Heard {
    let mut heard = Heard::default();
    let report = speaker.stream(text, options, |event| {
        match event {
            SpeakEvent::Text(piece) => heard.pieces.push(piece.into()),
            SpeakEvent::Audio(samples) => heard.chunks.push(samples.into()),
            SpeakEvent::Cut(_, cut) => heard.cuts.push(cut),
            _ => {}
        }
        ControlFlow::Continue(())
    });
    Heard { report: report.unwrap(), ..heard }
}

/// As a share of the largest sample.
fn difference(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    let largest = |values: &mut dyn Iterator<Item = f32>| values.map(f32::abs).max_by(f32::total_cmp).unwrap();
    largest(&mut a.iter().zip(b).map(|(a, b)| a - b)) / largest(&mut a.iter().copied())
}
