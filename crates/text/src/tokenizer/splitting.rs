//! How byte-level tokenizers split text into words, for the sources that give only a name for it.

use serde_json::{Value, json};

use super::{Description, fault};
use crate::Error;

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Sets the splitting that GGUF knows as `name`.
pub(super) fn apply(name: &str, description: &mut Description) -> Result<(), Error> {
    let byte_level =
        |gpt2_words: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "use_regex": gpt2_words});
    let split = |pattern: &str| {
        vec![
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}),
            byte_level(false),
        ]
    };
    // The steps, whether text is composed (NFC) first, and whether a word that is a token needs no merges.
    let (steps, composes, ignores_merges) = match name {
        "gpt-2" => (vec![byte_level(true)], false, false),
        "smollm" | "starcoder" | "refact" => {
            (vec![json!({"type": "Digits", "individual_digits": true}), byte_level(true)], false, false)
        }
        "llama-bpe" | "llama3" | "llama-v3" | "lfm2" => (split(LLAMA3), false, true),
        "dbrx" | "smaug-bpe" => (split(LLAMA3), false, false),
        "qwen2" | "deepseek-r1-qwen" => (split(QWEN2), true, false),
        "qwen35" => (split(QWEN35), true, false),
        "tekken" => (split(TEKKEN), false, true),
        _ => return Err(fault(format_args!("the pre-tokenizer {name} is not supported"))),
    };
    description.pre_tokenizer = json!({"type": "Sequence", "pretokenizers": steps});
    description.normalizer = if composes { json!({"type": "NFC"}) } else { Value::Null };
    description.bpe.ignore_merges = ignores_merges;
    Ok(())
}
