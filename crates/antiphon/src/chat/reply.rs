//! What comes back from a language model, as it is written and at the end.

use std::time::Duration;

use antiphon_text::{Message, Part, ToolCall};
use strum::Display;

use super::SamplingOptions;

/// News of a reply that is being written. Text comes in whole characters.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum ChatEvent<'a> {
    /// More of the prompt has been read.
    Prompt {
        /// Tokens so far, reused ones included.
        done: usize,
        /// Tokens in all.
        total: usize,
    },
    /// A token was chosen. Its text follows, once that is certain.
    Token {
        /// Its id.
        id: u32,
        /// The natural log of its probability, after penalties and a schema but before the temperature.
        log_probability: f32,
    },
    /// More thinking.
    Thinking(&'a str),
    /// More of the answer. A tool call that is malformed, cut off or to an unknown tool comes as this.
    Text(&'a str),
    /// A whole tool call.
    ToolCall(&'a ToolCall),
}

impl<'a> ChatEvent<'a> {
    pub(super) fn of(part: &'a Part) -> Self {
        match part {
            Part::Thinking(text) => Self::Thinking(text),
            Part::Text(text) => Self::Text(text),
            Part::Call(call) => Self::ToolCall(call),
        }
    }
}

/// Why a reply ended. It prints as its name in snake case.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// The model had finished.
    End,
    /// The model had finished, and awaits the results of its calls.
    ToolCalls,
    /// It wrote a stop string.
    Stop,
    /// It reached the most tokens, or the end of the context.
    Length,
    /// The caller stopped it.
    Cancelled,
}

/// A model's turn.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Reply {
    /// Its answer, thinking and tool calls. Add this to the conversation to go on.
    pub message: Message,
    /// Why it ended.
    pub finish: Finish,
    /// The tokens that were written, with the one that ended the reply.
    pub tokens: Vec<u32>,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How much of the prompt was not computed, because the previous call began the same way.
    pub reused_tokens: usize,
    /// The time to read the prompt and choose the first token.
    pub prompt_time: Duration,
    /// The time for the other tokens.
    pub reply_time: Duration,
    /// The sampling, with the model's defaults filled in. Those still `None` were off.
    pub sampling: SamplingOptions,
    /// The seed that gives this reply again.
    pub seed: u64,
}
