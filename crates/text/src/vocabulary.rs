//! The bytes of each token.
//!
//! Transcription never encodes text, and word timing needs each token's own bytes. So a vocabulary can be read
//! alone, in a fraction of the time and memory that building a whole tokenizer takes.

use std::{collections::HashMap, path::Path};

use antiphon_weights::read_json;
use serde::Deserialize;

use crate::{Error, reply::TAGS};

/// The files that can hold a vocabulary. The first that exists is used.
pub const VOCABULARY_FILES: [&str; 2] = ["tokenizer.json", "vocab.json"];
/// Ids from here up belong to no model.
pub(crate) const MOST_TOKENS: u32 = 1 << 20;

#[derive(Deserialize)]
struct Tokenizer {
    model: Model,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
}

#[derive(Deserialize)]
struct Model {
    vocab: HashMap<Box<str>, u32>,
    #[serde(default)]
    byte_fallback: bool,
}

/// A token that is matched in text as a whole, before the rest is split.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct AddedToken {
    pub id: u32,
    pub content: String,
    pub special: bool,
    pub normalized: bool,
    pub single_word: bool,
    pub lstrip: bool,
    pub rstrip: bool,
}

impl AddedToken {
    /// Whisper's timestamps and some of Qwen's markers are not marked special, though they are no text either.
    pub fn is_text(&self) -> bool {
        !self.special && !self.content.starts_with("<|")
    }
}

/// Token ids to bytes. Control tokens and unknown ids have none.
#[derive(Default)]
pub struct Vocabulary {
    bytes: Vec<u8>,
    ranges: Vec<(u32, u32)>,
}

impl Vocabulary {
    /// Reads the vocabulary in a model's folder.
    pub fn read(folder: &Path) -> Result<Self, Error> {
        let tokenizer = match VOCABULARY_FILES.map(|name| folder.join(name)) {
            [whole, bare] if !whole.exists() && bare.exists() => {
                Tokenizer { model: Model { vocab: read_json(&bare)?, byte_fallback: false }, added_tokens: Vec::new() }
            }
            [whole, _] => read_json(&whole)?,
        };
        let pieces = tokenizer.model.vocab.iter().map(|(piece, &id)| (&**piece, id));
        Ok(Self::new(pieces, !tokenizer.model.byte_fallback, &tokenizer.added_tokens))
    }

    pub(crate) fn new<'a>(
        pieces: impl Iterator<Item = (&'a str, u32)>,
        is_byte_level: bool,
        added: &[AddedToken],
    ) -> Self {
        let spell = if is_byte_level { byte_level } else { sentence_piece };
        let mut vocabulary = Self::default();
        for (piece, id) in pieces {
            vocabulary.insert(id, |bytes| spell(piece, bytes));
        }
        for token in added {
            // A reply's parser has to see its tags, however they are marked.
            let is_spelled = token.is_text() || TAGS.contains(&token.content.as_str());
            vocabulary.insert(token.id, |bytes| bytes.extend(token.content.bytes().filter(|_| is_spelled)));
        }
        vocabulary
    }

    fn insert(&mut self, id: u32, write: impl FnOnce(&mut Vec<u8>)) {
        if id < MOST_TOKENS {
            let start = self.bytes.len() as u32;
            write(&mut self.bytes);
            self.ranges.resize(self.ranges.len().max(id as usize + 1), (0, 0));
            self.ranges[id as usize] = (start, self.bytes.len() as u32);
        }
    }

    /// The bytes of `token`, which may be part of a character.
    pub fn bytes(&self, token: u32) -> &[u8] {
        self.ranges.get(token as usize).map_or(&[], |&(start, end)| &self.bytes[start as usize..end as usize])
    }
}

/// SentencePiece writes a space as `▁`, and a lone byte as `<0xAB>`.
fn sentence_piece(piece: &str, bytes: &mut Vec<u8>) {
    let hex = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
        Some(byte) => bytes.push(byte),
        None => bytes.extend(piece.replace('▁', " ").bytes()),
    }
}

/// Byte-level BPE writes a printable byte as itself, and the others, in order, as the characters from U+0100.
fn byte_level(piece: &str, bytes: &mut Vec<u8>) {
    bytes.extend(piece.chars().map(|character| match u32::from(character) {
        code @ 0x100..=0x120 => (code - 0x100) as u8,
        code @ 0x121..=0x142 => (code - 0x121 + 0x7f) as u8,
        0x143 => 0xad,
        code => code as u8,
    }));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(file: &str, json: &str, tokens: &[u32]) -> String {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(file), json).unwrap();
        let vocabulary = Vocabulary::read(folder.path()).unwrap();
        String::from_utf8(tokens.iter().flat_map(|&token| vocabulary.bytes(token)).copied().collect()).unwrap()
    }

    #[test]
    fn both_spellings_give_bytes_and_control_tokens_give_none() {
        let sentence_piece = r#"{"model": {"byte_fallback": true, "vocab": {"<s>": 0, "▁caf": 1, "<0xC3>": 2, "<0xA9>": 3}},
            "added_tokens": [{"id": 0, "content": "<s>", "special": true}, {"id": 4, "content": "<|0.00|>", "special": false}]}"#;
        assert_eq!(decode("tokenizer.json", sentence_piece, &[0, 1, 2, 3, 4, 99]), " café");
        assert_eq!(
            decode("vocab.json", r#"{"Ġs": 0, "ÃŃ": 1, "ä¸": 2, "Ģ": 3, "Ċ": 4, "Ãł": 5}"#, &[0, 1, 2, 3, 4, 5]),
            " sí一\nà"
        );
    }
}
