//! Tokenizers and prompts against transformers and llama.cpp (see `../data/make_expected.py`), and the properties of
//! replies and schemas. Two sets of tests say when they skip:
//!
//! - Qwen3.5's templates are read from `../shared/models/qwen3.5`.
//! - `ANTIPHON_TEST_SMOLLM2_TEXT` names SmolLM2-135M-Instruct's folder or GGUF files, separated as in `PATH`.

mod prompts;
mod replies;
mod schemas;
mod speech;
mod tokenizers;

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use antiphon_text::ChatFormat;
use antiphon_weights::{Checkpoint, read_json};
use serde_json::Value;

/// The ids of the tiny tokenizer's control tokens start here.
const CONTROLS: u32 = 450;
const DOCUMENT_END: u32 = CONTROLS;
const TURN_END: u32 = CONTROLS + 2;
const THINK: u32 = CONTROLS + 3;

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

fn json(name: &str) -> Value {
    read_json(&data(name)).unwrap()
}

fn fnv(bytes: impl IntoIterator<Item = u8>) -> u32 {
    bytes.into_iter().fold(0x811c_9dc5, |state, byte| (state ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

fn fnv_of_ids(ids: &[u32]) -> u32 {
    fnv(ids.iter().flat_map(|id| id.to_le_bytes()))
}

fn tiny() -> ChatFormat {
    ChatFormat::from_folder(&data("tiny")).unwrap().unwrap()
}

/// The tiny tokenizer with another template.
fn tiny_with(template: &str) -> ChatFormat {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(data("tiny/tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    ChatFormat::from_folder(folder.path()).unwrap().unwrap()
}

fn smollm2() -> Vec<ChatFormat> {
    let Some(paths) = env::var_os("ANTIPHON_TEST_SMOLLM2_TEXT") else {
        println!("skipped: ANTIPHON_TEST_SMOLLM2_TEXT is not set");
        return Vec::new();
    };
    let read = |path: PathBuf| match path.is_dir() {
        true => ChatFormat::from_folder(&path),
        false => ChatFormat::from_gguf(Checkpoint::open(&path).unwrap().metadata().unwrap()),
    };
    env::split_paths(&paths).map(|path| read(path).unwrap().unwrap()).collect()
}
