//! Text to token ids, through Hugging Face's `tokenizers`.
//!
//! That library's own loader holds a vocabulary several times over as JSON. So `folder` and `gguf` read the pieces
//! and merges straight into its tables, which halves the peak of memory, and it parses only the small rest.

pub(crate) mod folder;
pub(crate) mod gguf;
mod splitting;

use std::{borrow::Cow, collections::BTreeMap, path::Path};

use aho_corasick::AhoCorasick;
use serde_json::{Map, Value, json};
use tokenizers::{
    EncodeOptions,
    models::bpe::{BPE, BpeConfig},
    normalizers::{NFC, NFKC, Replace},
    pipeline::{Model, Normalizer, NormalizerChain, PieceNormalizer, PostProcessor},
    vocab::{self, AddedVocabulary},
};

use crate::{
    Error, Vocabulary,
    reply::TAGS,
    vocabulary::{AddedToken, MOST_TOKENS},
};

/// Put inside a control token's spelling, this keeps it from being matched. It is removed before the text is split,
/// so the ids are those of the plain text. Unicode reserves both characters for such internal use, and having two
/// lets a break in a user's own text be kept too, by breaking it.
pub(crate) const BREAK: &str = "\u{fdd0}\u{fdd1}";

/// What a checkpoint says about its text, wherever that is stored.
#[derive(Default)]
pub(crate) struct Description {
    pub bpe: BpeConfig,
    pub added: Vec<AddedToken>,
    /// These two are as in `tokenizer.json`.
    pub normalizer: Value,
    pub pre_tokenizer: Value,
    pub template: Option<String>,
    /// Takes the place of `template` when there are tools.
    pub tool_template: Option<String>,
    /// What templates know as `bos_token`, `eos_token` and so on.
    pub named_tokens: Map<String, Value>,
}

/// A byte-pair tokenizer.
pub struct Tokenizer {
    pipeline: tokenizers::Tokenizer,
    vocabulary: Vocabulary,
    /// Finds the spellings of control tokens, and breaks.
    markup: AhoCorasick,
    controls: Vec<u32>,
    longest_piece: usize,
}

fn fault(cause: impl ToString) -> Error {
    Error::Tokenizer(cause.to_string().escape_debug().to_string())
}

impl Tokenizer {
    /// Reads a folder's `tokenizer.json`, or its `vocab.json` and `merges.txt`. It needs no chat template.
    pub fn from_folder(folder: &Path) -> Result<Self, Error> {
        Self::new(folder::describe(folder)?.ok_or_else(|| fault("its folder has no tokenizer.json or vocab.json"))?)
    }

    pub(crate) fn new(description: Description) -> Result<Self, Error> {
        let Description { mut bpe, added, normalizer, pre_tokenizer, template, tool_template, .. } = description;
        let mut ids = bpe.vocab.values().chain(added.iter().map(|token| &token.id));
        if bpe.vocab.is_empty() || ids.any(|&id| id >= MOST_TOKENS) {
            return Err(fault(format_args!("it must have tokens, with ids below {MOST_TOKENS}")));
        }

        let model = json!({"type": "BPE", "vocab": {"a": 0}, "merges": []});
        let mut outline = json!({"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "model": model});
        tokenizers::canonicalize_value(&mut outline).map_err(fault)?;
        bpe.byte_level = outline["model"]["byte_level"] == true;
        // The cache of words takes megabytes, and saves nothing next to running a model on them.
        bpe.cache_capacity = 0;
        let outline = tokenizers::from_json(&outline.to_string()).map_err(fault)?;
        let normalizers = copy_normalizers(&outline)?;

        // Qwen's `<tool_response>` is not marked special. Nor is Gemma's `<table>`, which is only text.
        let is_control = |token: &AddedToken| {
            let in_template =
                [&template, &tool_template].into_iter().flatten().any(|text| text.contains(&token.content));
            !token.is_text()
                || TAGS.contains(&token.content.as_str())
                || in_template && token.content.starts_with(['<', '['])
        };
        let controls: Vec<_> =
            added.iter().filter(|token| token.content.chars().count() > 1 && is_control(token)).collect();
        let ids: BTreeMap<_, _> = added.iter().map(|token| (token.content.as_str(), token.id)).collect();
        let tokens = added.iter().map(|token| {
            vocab::AddedToken::from(&token.content, token.special)
                // Matched after normalising, a control token would no longer have its break.
                .normalized(token.normalized && !is_control(token))
                .single_word(token.single_word)
                .lstrip(token.lstrip)
                .rstrip(token.rstrip)
        });
        let mut added_vocabulary = AddedVocabulary::new();
        added_vocabulary
            .add_tokens(tokens, bpe.vocab.len(), |text| ids.get(text).copied(), Some(&NormalizerChain(&normalizers)))
            .map_err(fault)?;

        let pieces = || bpe.vocab.iter().map(|(piece, &id)| (piece.as_str(), id));
        let tokenizer = Self {
            vocabulary: Vocabulary::new(pieces(), bpe.byte_level, &added),
            longest_piece: pieces()
                .map(|(piece, _)| piece)
                .chain(ids.keys().copied())
                .map(str::len)
                .fold(1, usize::max),
            markup: AhoCorasick::new(controls.iter().map(|token| token.content.as_str()).chain([BREAK]))
                .map_err(fault)?,
            controls: controls.iter().map(|token| token.id).collect(),
            pipeline: tokenizers::Tokenizer::from_parts(
                added_vocabulary,
                normalizers,
                copy_piece_normalizer(&outline)?,
                outline.get_pre_tokenizer().clone(),
                Model::BPE(BPE::from_config(bpe).map_err(fault)?),
                PostProcessor::default(),
                None,
                BTreeMap::new(),
                None,
                None,
            ),
        };
        return_free_memory();
        Ok(tokenizer)
    }

    /// The ids of plain text. Nothing in it becomes a control token, and none is added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.encode_markup(&self.escape(text))
    }

    /// The ids of text in which the spelling of a control token means that token.
    pub fn encode_markup(&self, text: &str) -> Result<Vec<u32>, Error> {
        let encodings = self.pipeline.encode(text, &EncodeOptions::no_specials()).wait().map_err(fault)?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    /// Plain text as markup.
    pub(crate) fn escape<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let mut cuts: Vec<_> =
            self.markup.find_overlapping_iter(text).map(|found| text.ceil_char_boundary(found.start() + 1)).collect();
        if cuts.is_empty() {
            return text.into();
        }
        cuts.sort_unstable();
        cuts.dedup();
        let mut escaped = String::new();
        let mut start = 0;
        for cut in cuts {
            escaped.extend([&text[start..cut], BREAK]);
            start = cut;
        }
        (escaped + &text[start..]).into()
    }

    /// The bytes of each token.
    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// The id of the token that is spelled `piece`.
    pub(crate) fn id(&self, piece: &str) -> Option<u32> {
        self.pipeline.token_to_id(piece)
    }

    pub(crate) fn controls(&self) -> &[u32] {
        &self.controls
    }

    /// A lower bound on the tokens in this many bytes of text.
    pub(crate) fn fewest_tokens(&self, bytes: usize) -> usize {
        bytes / self.longest_piece
    }

    /// Whether a text's first word gets a space before it, as in most SentencePiece models.
    pub(crate) fn adds_space(&self) -> bool {
        self.encode("a").is_ok_and(|ids| ids.first().is_some_and(|&id| self.vocabulary.bytes(id).starts_with(b" ")))
    }
}

/// Building a tokenizer or a trie frees a small string for every piece. glibc would keep their pages, which are more
/// than what was built takes.
#[allow(unsafe_code)]
pub(crate) fn return_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: It has no preconditions, locks each arena, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The normalisers of `outline`, after one that removes breaks.
fn copy_normalizers(outline: &tokenizers::Tokenizer) -> Result<Vec<Normalizer>, Error> {
    let copies = outline.get_normalizers().iter().map(|normalizer| match normalizer {
        Normalizer::NFC(_) => Ok(Normalizer::NFC(NFC)),
        Normalizer::NFKC(_) => Ok(Normalizer::NFKC(NFKC)),
        Normalizer::Prepend(prepend) => Ok(Normalizer::Prepend(prepend.clone())),
        Normalizer::Replace(replace) => Ok(Normalizer::Replace(replace.clone())),
        other => Err(fault(format_args!("the normalizer {other:.80?} is not supported"))),
    });
    [Replace::new(BREAK, "").map(Normalizer::Replace).map_err(fault)].into_iter().chain(copies).collect()
}

fn copy_piece_normalizer(outline: &tokenizers::Tokenizer) -> Result<Option<PieceNormalizer>, Error> {
    let copy = outline.get_piece_normalizer().map(|normalizer| match normalizer {
        PieceNormalizer::Metaspace(metaspace) => Ok(PieceNormalizer::Metaspace(metaspace.clone())),
        PieceNormalizer::PrefixSpace(_) => Ok(PieceNormalizer::PrefixSpace(Default::default())),
        other => Err(fault(format_args!("the pre-tokenizer {other:?} is not supported"))),
    });
    copy.transpose()
}

/// A merge in its older spelling: two pieces with a space between.
fn split_merge(merge: &str) -> Result<(String, String), Error> {
    let (left, right) = merge.split_once(' ').ok_or_else(|| fault(format_args!("the merge {merge} has one part")))?;
    Ok((left.into(), right.into()))
}
