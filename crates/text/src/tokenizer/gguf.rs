//! The tokenizer and chat template in a GGUF file's metadata.

use antiphon_weights::Metadata;
use serde_json::json;
use tokenizers::models::bpe::{Merges, Vocab};

use super::{Description, fault, split_merge, splitting};
use crate::{Error, vocabulary::AddedToken};

// GGUF's kinds of token. The others are ordinary pieces.
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;

/// What templates call a token, and what GGUF's keys do.
const NAMED_TOKENS: [(&str, &str); 4] =
    [("bos_token", "bos"), ("eos_token", "eos"), ("unk_token", "unknown"), ("pad_token", "padding")];

fn missing(key: &str) -> Error {
    fault(format_args!("the file has no tokenizer.ggml.{key}"))
}

/// `None` if the file has no tokenizer.
pub(crate) fn describe(metadata: &Metadata) -> Result<Option<Description>, Error> {
    let mut description = Description::default();
    match metadata.string("tokenizer.ggml.model") {
        None | Some("none" | "no_vocab") => return Ok(None),
        Some("gpt2") => {
            splitting::apply(metadata.string("tokenizer.ggml.pre").ok_or_else(|| missing("pre"))?, &mut description)?;
            read_tokens(metadata, &mut description)?;
            let merges = metadata.strings("tokenizer.ggml.merges").ok_or_else(|| missing("merges"))?;
            description.bpe.merges = merges.map(|merge| split_merge(&merge)).collect::<Result<_, _>>()?;
        }
        Some("llama") => {
            read_tokens(metadata, &mut description)?;
            let scores: Vec<_> = metadata.floats("tokenizer.ggml.scores").ok_or_else(|| missing("scores"))?.collect();
            description.bpe.merges = merges_by_score(&description.bpe.vocab, &scores);
            description.bpe.byte_fallback = true;
            let prefix = if metadata.flag("tokenizer.ggml.add_space_prefix") == Some(false) { "" } else { "▁" };
            description.normalizer = json!({"type": "Sequence", "normalizers": [
                {"type": "Prepend", "prepend": prefix},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ]});
        }
        Some(other) => return Err(fault(format_args!("the kind {other} is not supported; gpt2 and llama are"))),
    }
    description.template = metadata.string("tokenizer.chat_template").map(String::from);
    description.tool_template = metadata.string("tokenizer.chat_template.tool_use").map(String::from);
    Ok(Some(description))
}

fn read_tokens(metadata: &Metadata, description: &mut Description) -> Result<(), Error> {
    let pieces = metadata.strings("tokenizer.ggml.tokens").ok_or_else(|| missing("tokens"))?;
    let mut kinds = metadata.integers("tokenizer.ggml.token_type").into_iter().flatten();
    let named = NAMED_TOKENS.map(|(name, key)| (name, metadata.integer(&format!("tokenizer.ggml.{key}_token_id"))));
    description.bpe.vocab.reserve(pieces.len());
    for (id, piece) in (0..).zip(pieces) {
        for (name, _) in named.iter().filter(|(_, named)| *named == Some(id)) {
            description.named_tokens.insert((*name).into(), json!(piece));
        }
        match kinds.next() {
            Some(UNUSED) => continue,
            Some(kind @ (UNKNOWN | CONTROL | USER_DEFINED)) => {
                let special = kind != USER_DEFINED;
                description.added.push(AddedToken { id, content: piece.to_string(), special, ..AddedToken::default() });
            }
            _ => {}
        }
        description.bpe.vocab.entry(piece.into_owned()).or_insert(id);
    }
    Ok(())
}

/// SentencePiece joins the two neighbours that make the piece with the highest score.
fn merges_by_score(pieces: &Vocab, scores: &[f32]) -> Merges {
    let mut merges = Vec::new();
    for (piece, &id) in pieces {
        let halves = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
        let known = halves.filter(|(left, right)| pieces.contains_key(*left) && pieces.contains_key(*right));
        merges.extend(known.map(|halves| (scores.get(id as usize).copied().unwrap_or(f32::MIN), id, halves)));
    }
    merges.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)).then(b.2.cmp(&a.2)));
    merges.into_iter().map(|(.., (left, right))| (left.into(), right.into())).collect()
}
