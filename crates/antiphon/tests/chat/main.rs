//! The chat API, on tiny models. No test reaches the network.

mod replies;
mod state;
mod tiny;
mod tokens;

use std::path::Path;

use antiphon::{ChatModel, ChatOptions, Device, Engine, Message, Precision};

/// One with caches alone, and one with recurrent state too.
const FAMILIES: [&str; 2] = ["llama", "qwen3_5"];

fn engine() -> Engine {
    Engine::default().device(Device::Cpu).precision(Precision::F32).threads(2)
}

/// The model that `write` puts in a folder.
fn load(engine: Engine, write: impl FnOnce(&Path)) -> ChatModel {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path());
    engine.chat_model(folder.path().to_str().unwrap()).unwrap()
}

fn random(family: &str) -> ChatModel {
    load(engine(), |folder| tiny::random(folder, family))
}

/// Options for exactly this many tokens, drawn with a fixed seed.
fn exactly(tokens: usize) -> ChatOptions {
    let mut options = ChatOptions::default();
    (options.max_tokens, options.ignore_end, options.seed) = (Some(tokens), true, Some(7));
    options
}

fn hello() -> Vec<Message> {
    vec![Message::user("Hello, world!")]
}
