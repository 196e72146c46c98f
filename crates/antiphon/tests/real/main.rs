//! Tests with trained weights. Each says when it skips, which it does unless its inputs are named:
//!
//! - `ANTIPHON_TEST_MOONSHINE`: a folder with Moonshine Tiny.
//! - `ANTIPHON_TEST_WHISPER`: Whisper tiny, by alias, Hub id or folder.
//! - `ANTIPHON_TEST_CHAT`: SmolLM2-135M-Instruct, by alias, Hub id or folder.
//! - `ANTIPHON_TEST_MIMI`: kyutai/mimi, by alias, Hub id or folder.
//! - `ANTIPHON_TEST_SPEECH`: a folder of LibriSpeech clips and reference transcripts; by default `../shared/speech`.

mod accuracy;
mod chat;
mod codec;
mod devices;
mod faults;

use std::{
    collections::BTreeMap,
    env, fs,
    ops::ControlFlow,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use antiphon::{Audio, Device, Engine, Event, Precision, SPEECH_RATE, TranscribeOptions, Transcriber, Transcript};

const SECOND: usize = SPEECH_RATE as usize;
const SAMPLE_TEXT: &str = "The quick brown fox jumps over the lazy dog, and then it takes a nap in the garden.";

fn root() -> PathBuf {
    // Where the source is gone, as on another machine, the tests run from the repository's root.
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize().unwrap_or_default()
}

/// Each test uses every core, so they take turns.
fn turn() -> MutexGuard<'static, ()> {
    static CORES: Mutex<()> = Mutex::new(());
    CORES.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Model {
    /// As the reference transcripts name it.
    name: &'static str,
    location: String,
    /// Of transformers in f32 on the clips, in percent.
    reference_error_rate: f64,
}

impl Model {
    fn load(&self, precision: Precision) -> Transcriber {
        Engine::default().device(Device::Cpu).precision(precision).transcriber(&self.location).unwrap()
    }
}

fn models() -> Vec<Model> {
    let wanted =
        [("ANTIPHON_TEST_MOONSHINE", "moonshine-tiny", 9.44), ("ANTIPHON_TEST_WHISPER", "whisper-tiny", 14.34)];
    let find = |(variable, name, reference_error_rate)| {
        let location =
            env::var(variable).inspect_err(|_| println!("skipped for {name}: {variable} is not set")).ok()?;
        Some(Model { name, location, reference_error_rate })
    };
    wanted.into_iter().filter_map(find).collect()
}

struct Clip {
    id: String,
    samples: Vec<f32>,
    text: String,
}

struct Speech {
    folder: PathBuf,
    clips: Vec<Clip>,
}

impl Speech {
    fn find() -> Option<Self> {
        let folder = env::var_os("ANTIPHON_TEST_SPEECH").map_or(root().join("../shared/speech"), PathBuf::from);
        if !folder.exists() {
            println!("skipped: there are no recordings in {}", folder.display());
            return None;
        }
        let clip = |(id, text)| Clip {
            samples: Audio::file(folder.join(format!("librispeech/{id}.flac"))).into_samples().unwrap(),
            id,
            text,
        };
        let clips = table(&folder.join("librispeech/transcripts.tsv")).into_iter().map(clip).collect();
        Some(Self { folder, clips })
    }

    fn transcribe(&self, transcriber: &mut Transcriber, options: &TranscribeOptions) -> Vec<Transcript> {
        transcribe_all(transcriber, self.clips.iter().map(|clip| clip.samples.clone()), options)
    }

    /// In percent, of a transcript for each clip.
    fn error_rate(&self, transcripts: &[Transcript]) -> f64 {
        let edits: usize =
            self.clips.iter().zip(transcripts).map(|(clip, found)| word_edits(&found.text, &clip.text)).sum();
        100.0 * edits as f64 / self.clips.iter().map(|clip| words(&clip.text).len()).sum::<usize>() as f64
    }
}

fn table(path: &Path) -> BTreeMap<String, String> {
    let text = fs::read_to_string(path).unwrap();
    text.lines().filter_map(|line| line.split_once('\t')).map(|(id, text)| (id.into(), text.trim().into())).collect()
}

fn sample() -> Vec<f32> {
    Audio::file(root().join("samples/hello.flac")).into_samples().unwrap()
}

fn transcribe_all(
    transcriber: &mut Transcriber,
    clips: impl IntoIterator<Item = Vec<f32>>,
    options: &TranscribeOptions,
) -> Vec<Transcript> {
    let (inputs, mut transcripts) = (clips.into_iter().map(|samples| Audio::samples(samples, SPEECH_RATE)), Vec::new());
    let collect = |event| {
        if let Event::Finished { input, result } = event {
            assert_eq!(input, transcripts.len());
            transcripts.push(result.unwrap());
        }
        ControlFlow::Continue(())
    };
    transcriber.transcribe_all(inputs, options, collect).unwrap();
    transcripts
}

fn words(text: &str) -> Vec<String> {
    let text = text.to_lowercase();
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '\'')
        .filter(|word| !word.is_empty())
        .map(String::from)
        .collect()
}

fn word_edits(found: &str, expected: &str) -> usize {
    strsim::generic_levenshtein(&words(found), &words(expected))
}
