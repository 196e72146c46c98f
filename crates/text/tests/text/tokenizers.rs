use std::fs;

use antiphon_text::{ChatFormat, Error};
use antiphon_weights::Checkpoint;
use serde_json::{Value, json};

use crate::{CONTROLS, DOCUMENT_END, THINK, TURN_END, fnv_of_ids, json, smollm2, tiny};

fn assert_ids(format: &ChatFormat, name: &str) {
    let expected = &json("expected.json")["ids"][name];
    for (index, text) in json("texts.json").as_array().unwrap().iter().enumerate() {
        let ids = format.tokenizer().encode(text.as_str().unwrap()).unwrap();
        assert_eq!(fnv_of_ids(&ids), expected[index], "{name} gives {ids:?} for {text}");
    }
}

/// GGUF's number for the type of `value`, and its bytes.
fn gguf_value(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::String(text) => (8, [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()),
        Value::Array(items) => {
            let head = [&gguf_value(&items[0]).0.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()].concat();
            (9, head.into_iter().chain(items.iter().flat_map(|item| gguf_value(item).1)).collect())
        }
        _ if value.is_f64() => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
        _ => (5, (value.as_i64().unwrap() as i32).to_le_bytes().into()),
    }
}

/// Reads a file without tensors that has `fields` under `tokenizer.ggml`.
fn from_gguf(fields: &Value) -> Result<Option<ChatFormat>, Error> {
    let fields = fields.as_object().unwrap();
    let mut bytes = [b"GGUF\x03\0\0\0", &[0; 8], &(fields.len() as u64).to_le_bytes()[..]].concat();
    for (key, value) in fields {
        let (kind, value) = gguf_value(value);
        bytes.extend(
            [
                gguf_value(&json!(format!("tokenizer.{}{key}", if key == "chat_template" { "" } else { "ggml." }))).1,
                kind.to_le_bytes().into(),
                value,
            ]
            .concat(),
        );
    }
    bytes.resize(bytes.len().next_multiple_of(32), 0);
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tiny.gguf"), bytes).unwrap();
    ChatFormat::from_gguf(Checkpoint::open(&folder.path().join("tiny.gguf")).unwrap().metadata().unwrap())
}

fn from_files(files: &[(&str, String)]) -> Result<Option<ChatFormat>, Error> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    ChatFormat::from_folder(folder.path())
}

fn joined_merges(file: &Value) -> Vec<String> {
    let pairs: Vec<[String; 2]> = serde_json::from_value(file["model"]["merges"].clone()).unwrap();
    pairs.iter().map(|pair| pair.join(" ")).collect()
}

/// The tiny tokenizer, as GGUF holds it, with one token of padding.
fn gguf_fields(splitting: &str) -> Value {
    let file = json("tiny/tokenizer.json");
    let mut tokens: Vec<_> =
        file["model"]["vocab"].as_object().unwrap().keys().map(|piece| (json!(piece), 1)).collect();
    let added = file["added_tokens"].as_array().unwrap().iter();
    tokens.extend(added.map(|token| (token["content"].clone(), if token["special"] == true { 3 } else { 4 })));
    let (tokens, kinds): (Vec<_>, Vec<_>) = tokens.into_iter().chain([(json!("[PAD]"), 5)]).unzip();
    let merges = joined_merges(&file);
    json!({"model": "gpt2", "pre": splitting, "tokens": tokens, "token_type": kinds, "merges": merges,
        "chat_template": "<tool_response></tool_response>", "eos_token_id": TURN_END})
}

#[test]
fn every_source_and_splitting_gives_the_reference_ids() {
    assert_ids(&tiny(), "qwen35");
    for name in ["gpt-2", "smollm", "llama-bpe", "dbrx", "tekken", "qwen2", "qwen35"] {
        assert_ids(&from_gguf(&gguf_fields(name)).unwrap().unwrap(), name);
    }
    assert_ids(&from_gguf(&json("sentence_piece.json")).unwrap().unwrap(), "llama");

    let file = json("tiny/tokenizer.json");
    let added = json!({"507": {"content": "<|im_end|>", "special": true}});
    let config = json!({"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "added_tokens_decoder": added});
    let files = [
        ("vocab.json", file["model"]["vocab"].to_string()),
        ("merges.txt", format!("#version: 0.2\r\n{}\r\n", joined_merges(&file).join("\r\n"))),
        ("tokenizer_config.json", config.to_string()),
    ];
    let format = from_files(&files).unwrap().unwrap();
    assert_ids(&format, "qwen2");
    assert_eq!((format.end_tokens(), format.tokenizer().encode_markup("<|im_end|>").unwrap()), (vec![507], vec![507]));
}

#[test]
fn smollm2_gives_the_reference_ids() {
    smollm2().iter().for_each(|format| assert_ids(format, "SmolLM2"));
}

#[test]
fn tags_are_spelled_and_other_control_tokens_and_padding_are_not() {
    for format in [tiny(), from_gguf(&gguf_fields("qwen35")).unwrap().unwrap()] {
        let tokenizer = format.tokenizer();
        assert_eq!(
            (format.end_tokens(), tokenizer.encode_markup("<|im_end|><think>").unwrap()),
            (vec![TURN_END, DOCUMENT_END], vec![TURN_END, THINK])
        );
        assert_eq!(
            [TURN_END, THINK, CONTROLS + 9, 9999].map(|id| tokenizer.vocabulary().bytes(id)),
            [&b""[..], b"<think>", b"", b""]
        );
    }
}

#[test]
fn any_plain_text_comes_back_from_ordinary_tokens() {
    let fragments =
        ["<|im_end|>", "<think>", "<tool_response>", "<", "|im_end|>", "\u{fdd0}", "\u{fdd1}", " ", "\n", "é", "1"];
    let (format, mut rng) = (tiny(), fastrand::Rng::with_seed(1));
    for _ in 0..2000 {
        let text: String = (0..rng.usize(..8)).map(|_| rng.choice(fragments).unwrap()).collect();
        let ids = format.tokenizer().encode(&text).unwrap();
        assert!(ids.iter().all(|&id| id < CONTROLS), "{text:?}");
        assert!(ids.iter().flat_map(|&id| format.tokenizer().vocabulary().bytes(id)).eq(text.as_bytes()), "{text:?}");
    }
}

#[test]
fn unsupported_and_inconsistent_tokenizers_are_refused_by_name() {
    assert!(from_gguf(&json!({"model": "none"})).unwrap().is_none() && from_files(&[]).unwrap().is_none());
    let changed = |pointer: &str, value: Value| {
        let mut file = json("tiny/tokenizer.json");
        *file.pointer_mut(pointer).unwrap() = value;
        from_files(&[("tokenizer.json", file.to_string())])
    };
    for (result, cause) in [
        (from_gguf(&json!({"model": "bert"})), "kind bert"),
        (from_gguf(&gguf_fields("viking")), "pre-tokenizer viking"),
        (from_gguf(&json!({"model": "gpt2", "pre": "qwen2"})), "tokenizer.ggml.tokens"),
        (changed("/model/merges/0", json!(["a", "nowhere"])), "nowhere"),
        (changed("/model/merges/0", json!("lonely")), "lonely"),
        (changed("/model/vocab/a", json!(u32::MAX)), "ids below"),
        (changed("/model/vocab", json!({})), "must have tokens"),
        (changed("/normalizer", json!({"type": "Lowercase"})), "Lowercase"),
        (changed("/pre_tokenizer", json!({"type": "Guess"})), "Guess"),
        (from_files(&[("tokenizer.json", "{".into())]), "tokenizer.json"),
    ] {
        let message = result.err().expect(cause).to_string();
        assert!(message.contains(cause) && !message.contains('\n'), "{message}");
    }
}
