//! Mimi, and Qwen3-TTS's codec and speaker encoder. The expectations come from `tools/codec_expectations.py`.
//!
//! - `ANTIPHON_PARITY_CODEC`: a folder of full-size fixtures for `values::` to check instead of the tiny ones.
//! - `ANTIPHON_TEST_MIMI`: kyutai/mimi, by alias, Hub id or folder. Without it `real::` skips.

mod library;
mod real;
mod streams;
mod values;

use std::{collections::BTreeMap, env, fs, path::Path};

use antiphon_graph::{Call, Input, ProgramId, Segment, Session};
use antiphon_models::{CONFIG_FILE, CodecModel, Coder};
use antiphon_weights::{Checkpoint, SINGLE_FILE, Tensor};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use crate::fixture::{Edit, Shapes, Thinned, Written, seeded_values, write_tensors};

const TINY: [(&str, &str); 4] = [
    ("mimi", include_str!("../data/codec/mimi.json")),
    ("qwen3-tts", include_str!("../data/codec/qwen3-tts.json")),
    ("outliers", include_str!("../data/codec/outliers.json")),
    ("speaker", include_str!("../data/codec/speaker.json")),
];
const CODECS: [&str; 2] = ["mimi", "qwen3-tts"];

#[derive(Deserialize)]
struct Fixture<Expected> {
    #[serde(skip)]
    is_tiny: bool,
    seed: u64,
    config: Value,
    edits: Vec<Edit>,
    tensors: Shapes,
    #[serde(flatten)]
    expected: Expected,
}

#[derive(Deserialize)]
struct RoundTrip {
    /// By frame.
    codes: Vec<Vec<u32>>,
    samples: Thinned,
    /// From only the first three codebooks.
    from_few: Option<Thinned>,
    #[serde(default)]
    rounding_errors: BTreeMap<String, f64>,
}

impl<Expected: DeserializeOwned> Fixture<Expected> {
    fn tiny(name: &str) -> Self {
        let text = TINY.iter().find(|fixture| fixture.0 == name).unwrap().1;
        Self { is_tiny: true, ..serde_json::from_str(text).unwrap() }
    }

    /// The full-size fixture of that name if there is one, and otherwise the tiny one.
    fn chosen(name: &str) -> Self {
        let path = env::var("ANTIPHON_PARITY_CODEC").map(|folder| Path::new(&folder).join(format!("{name}.json")));
        match path.ok().filter(|path| path.exists()) {
            Some(path) => serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap(),
            None => Self::tiny(name),
        }
    }

    fn write(&self) -> Written {
        self.write_as(&self.config, "")
    }

    /// Under another config, with `prefix` before the name of each tensor.
    fn write_as(&self, config: &Value, prefix: &str) -> Written {
        Written::new("", |folder| {
            fs::write(folder.join(CONFIG_FILE), config.to_string()).unwrap();
            let tensors = self
                .tensors
                .iter()
                .map(|(name, shape)| (format!("{prefix}{name}"), seeded_values(self.seed, name, shape, &self.edits)));
            write_tensors(&folder.join(SINGLE_FILE), &tensors.collect());
        })
    }

    fn noise(&self, samples: usize) -> Vec<f32> {
        Tensor::seeded(self.seed, "audio.bias", &[samples]).to_vec()
    }
}

/// The encoder, for all codebooks, and the decoder.
fn coders(folder: &Path) -> [Coder; 2] {
    let (model, checkpoint) = (CodecModel::read(folder).unwrap(), Checkpoint::open(folder).unwrap());
    [model.encoder(&checkpoint, model.codebooks).unwrap(), model.decoder(&checkpoint).unwrap()]
}

/// Runs `program` on `(slot, position, rows)` triples of `width` channels, with scratch memory poisoned.
fn run(session: &mut Session, program: ProgramId, width: usize, streams: &[(usize, usize, &[f32])]) -> Vec<Vec<f32>> {
    let segments: Vec<_> =
        streams.iter().map(|&(slot, position, rows)| Segment { slot, position, len: rows.len() / width }).collect();
    let rows: Vec<f32> = streams.iter().flat_map(|(_, _, rows)| *rows).copied().collect();
    session.poison().unwrap();
    session.run(&Call::new(program, &segments, Input::Values(&rows))).unwrap().values.clone()
}

/// A program's results side by side, row by row.
fn interleaved(results: &[Vec<f32>]) -> Vec<f32> {
    (0..results[0].len()).flat_map(|row| results.iter().map(move |result| result[row])).collect()
}

/// The codes of each frame.
fn encode(session: &mut Session, encoder: &Coder, samples: &[f32]) -> Vec<Vec<u32>> {
    let codes = interleaved(&run(session, encoder.program, 1, &[(0, 0, samples)]));
    codes.chunks(encoder.codebooks).map(|frame| frame.iter().map(|&code| code as u32).collect()).collect()
}

/// A decoder's input for only the first `codebooks` of `codes`.
fn rows(codes: &[Vec<u32>], codebooks: usize) -> Vec<f32> {
    let code = |(codebook, &code): (usize, &u32)| if codebook < codebooks { code as f32 } else { -1.0 };
    codes.iter().flat_map(|frame| frame.iter().enumerate().map(code)).collect()
}

fn decode(session: &mut Session, decoder: &Coder, codes: &[Vec<u32>], codebooks: usize) -> Vec<f32> {
    let samples = run(session, decoder.program, decoder.codebooks, &[(0, 0, &rows(codes, codebooks))]).remove(0);
    samples.into_iter().map(|sample| sample.clamp(-decoder.peak, decoder.peak)).collect()
}
