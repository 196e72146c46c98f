//! Keeps an answer within a JSON schema, through llguidance.

use std::sync::Arc;

use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::{Value, json};

use crate::{Error, Tokenizer, tokenizer::return_free_memory};

/// Enough for any 64-bit number. A schema seldom bounds its numbers, and a small model may write digits without end.
const MOST_DIGITS: usize = 20;

/// Compiles schemas for one model. It holds a trie of the whole vocabulary, so make it when it is first needed.
pub struct SchemaCompiler {
    factory: ParserFactory,
    size: usize,
}

/// One answer's progress through a schema.
pub struct Constraint {
    matcher: Matcher,
    mask: Vec<u32>,
    environment: TokEnv,
    place: Place,
}

/// Where in JSON the text so far ends.
#[derive(Clone, Copy)]
enum Place {
    /// Outside any string, after this many digits in a row.
    Digits(usize),
    String,
    Escape,
}

impl Place {
    fn after(self, byte: &u8) -> Self {
        match (self, byte) {
            (Self::Digits(count), b'0'..=b'9') => Self::Digits(count + 1),
            (Self::String, b'\\') => Self::Escape,
            (Self::Digits(_), b'"') | (Self::Escape, _) => Self::String,
            (Self::Digits(_), _) | (Self::String, b'"') => Self::Digits(0),
            (Self::String, _) => Self::String,
        }
    }
}

/// llguidance follows its cause with a dump of the grammar, and precedes it with a place in that.
fn fault(cause: impl ToString) -> Error {
    let cause = cause.to_string();
    let line = cause.lines().next().unwrap_or_default();
    let line = line.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).map_or(line, |(_, cause)| cause);
    Error::Request(format!("cannot follow the JSON schema: {line}"))
}

impl SchemaCompiler {
    /// `size` is the number of the model's logits, and any of `end_tokens` may end a complete answer.
    pub fn new(tokenizer: &Tokenizer, size: usize, end_tokens: &[u32]) -> Result<Self, Error> {
        let ends: Vec<_> = end_tokens.iter().copied().filter(|&token| (token as usize) < size).collect();
        let &end = ends.first().ok_or_else(|| fault("the model has no token that ends a reply"))?;
        let mut words: Vec<_> = (0..size as u32).map(|token| tokenizer.vocabulary().bytes(token).to_vec()).collect();
        // A token without bytes is never allowed.
        for &token in tokenizer.controls().iter().chain(&ends) {
            words.get_mut(token as usize).into_iter().for_each(Vec::clear);
        }
        let trie = TokTrie::from(&TokRxInfo::new(size as u32, end), &words).with_eos_tokens(&ends);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        // llguidance's slices of the vocabulary would speed up masks within strings, but each is one more trie.
        let mut factory = ParserFactory::new(&environment, InferenceCapabilities::default(), &[]).map_err(fault)?;
        factory.quiet();
        drop(words);
        return_free_memory();
        Ok(Self { factory, size })
    }

    /// The start of an answer. `after_thinking` allows the blank line that models put after `</think>`.
    pub fn compile(&self, schema: &Value, after_thinking: bool) -> Result<Constraint, Error> {
        let mut schema = match schema {
            Value::Object(_) => schema.clone(),
            Value::Bool(true) => json!({}),
            _ => return Err(fault("it must be a JSON object")),
        };
        // Where any space is allowed, a model that would rather say something else writes space without end.
        schema["x-guidance"] = json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"});
        let grammar =
            format!("start: {} answer\nanswer: %json {schema}", if after_thinking { r#""\n\n"?"# } else { "" });
        let parser = self.factory.create_parser(TopLevelGrammar::from_lark(grammar)).map_err(fault)?;
        let mut constraint = Constraint {
            matcher: Matcher::new(Ok(parser)),
            mask: vec![0; self.size.div_ceil(32)],
            environment: self.factory.tok_env().clone(),
            place: Place::Digits(0),
        };
        constraint.update_mask()?;
        Ok(constraint)
    }
}

impl Constraint {
    /// The tokens that may come next: bit `token % 32` of word `token / 32`.
    pub fn allowed(&self) -> &[u32] {
        &self.mask
    }

    /// Moves past an allowed token other than an end token.
    pub fn advance(&mut self, token: u32) -> Result<(), Error> {
        self.matcher.consume_token(token).map_err(fault)?;
        self.place = self.environment.tok_trie().token(token).iter().fold(self.place, Place::after);
        self.update_mask()
    }

    /// Whether the answer is whole and nothing can follow it.
    pub fn is_complete(&self) -> bool {
        self.matcher.is_stopped()
    }

    fn update_mask(&mut self) -> Result<(), Error> {
        let mut mask = self.matcher.compute_mask_or_eos().map_err(fault)?;
        if let Place::Digits(MOST_DIGITS..) = self.place {
            let (trie, mut others) = (self.environment.tok_trie(), mask.clone());
            let is_digit = |token: &u32| trie.token(*token).first().is_some_and(u8::is_ascii_digit);
            mask.iter().filter(is_digit).for_each(|token| others.disallow_token(token));
            // The schema may demand a longer number.
            if !others.is_zero() {
                mask = others;
            }
        }
        let words = self.mask.len();
        self.mask.copy_from_slice(&mask.as_slice()[..words]);
        Ok(())
    }
}
