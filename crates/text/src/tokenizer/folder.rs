//! The tokenizer and chat template of a folder that transformers saved.

use std::{collections::BTreeMap, fs, path::Path};

use antiphon_weights::read_json;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::models::bpe::Vocab;

use super::{Description, fault, split_merge, splitting};
use crate::{Error, VOCABULARY_FILES, vocabulary::AddedToken};

#[derive(Deserialize)]
struct TokenizerFile {
    model: Model,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
}

#[derive(Deserialize)]
struct Model {
    vocab: Vocab,
    merges: Vec<Merge>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    #[serde(default)]
    fuse_unk: bool,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Pair(String, String),
    Joined(String),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    tokenizer_class: Option<String>,
    added_tokens_decoder: BTreeMap<String, AddedToken>,
    /// One template, or a list of `{name, template}`.
    chat_template: Value,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Config {
    fn template(&self, name: &str) -> Option<String> {
        let template = match &self.chat_template {
            Value::Array(templates) => &templates.iter().find(|template| template["name"] == name)?["template"],
            only => Some(only).filter(|_| name == "default")?,
        };
        template.as_str().map(String::from)
    }
}

fn read_text(path: &Path) -> Result<String, Error> {
    let text = fs::read_to_string(path).map_err(|cause| antiphon_weights::Error::Io { path: path.into(), cause })?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// `None` if the folder has no tokenizer.
pub(crate) fn describe(folder: &Path) -> Result<Option<Description>, Error> {
    let existing = |name: &str| Some(folder.join(name)).filter(|path| path.exists());
    let config: Config =
        existing("tokenizer_config.json").map(|path| read_json(&path)).transpose()?.unwrap_or_default();
    let mut description = match VOCABULARY_FILES.map(existing) {
        [Some(whole), _] => from_tokenizer_file(read_json(&whole)?)?,
        [None, Some(pieces)] => from_pieces(read_json(&pieces)?, &read_text(&folder.join("merges.txt"))?, &config)?,
        [None, None] => return Ok(None),
    };

    let template_file = existing("chat_template.jinja").map(|path| read_text(&path)).transpose()?;
    description.template = template_file.or_else(|| config.template("default"));
    description.tool_template = config.template("tool_use");
    for (id, token) in config.added_tokens_decoder {
        let id = id.parse().map_err(|_| fault(format_args!("an added token has the id {id}")))?;
        if description.added.iter().all(|known| known.id != id) {
            description.added.push(AddedToken { id, ..token });
        }
    }
    for (name, token) in config.rest.into_iter().filter(|(name, _)| name.ends_with("_token")) {
        if let Some(text) = token.get("content").unwrap_or(&token).as_str() {
            description.named_tokens.insert(name, text.into());
        }
    }
    Ok(Some(description))
}

fn from_tokenizer_file(file: TokenizerFile) -> Result<Description, Error> {
    let TokenizerFile { model, added_tokens: added, normalizer, pre_tokenizer } = file;
    let mut description = Description { added, normalizer, pre_tokenizer, ..Description::default() };
    let pairs = model.merges.into_iter().map(|merge| match merge {
        Merge::Pair(left, right) => Ok((left, right)),
        Merge::Joined(merge) => split_merge(&merge),
    });
    let bpe = &mut description.bpe;
    bpe.merges = pairs.collect::<Result<_, _>>()?;
    bpe.vocab = model.vocab;
    bpe.unk_token = model.unk_token;
    bpe.continuing_subword_prefix = model.continuing_subword_prefix;
    bpe.end_of_word_suffix = model.end_of_word_suffix;
    bpe.fuse_unk = model.fuse_unk;
    bpe.byte_fallback = model.byte_fallback;
    bpe.ignore_merges = model.ignore_merges;
    Ok(description)
}

/// These files leave the splitting to the Python class.
fn from_pieces(pieces: Vocab, merges: &str, config: &Config) -> Result<Description, Error> {
    let name = match config.tokenizer_class.as_deref().unwrap_or("(none)").trim_end_matches("Fast") {
        "GPT2Tokenizer" => "gpt-2",
        "Qwen2Tokenizer" => "qwen2",
        "Qwen3_5Tokenizer" => "qwen35",
        other => return Err(fault(format_args!("the tokenizer_class {other} needs a tokenizer.json"))),
    };
    let mut description = Description::default();
    splitting::apply(name, &mut description)?;
    let lines = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
    description.bpe.merges = lines.map(split_merge).collect::<Result<_, _>>()?;
    description.bpe.vocab = pieces;
    Ok(description)
}
