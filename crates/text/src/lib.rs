//! Everything between text and a language model's tokens.
//!
//! On the way in, a [`ChatFormat`] lays out [`Message`]s with the checkpoint's own template and encodes them as a
//! [`Prompt`]. On the way out, a [`Vocabulary`] gives each token's bytes, and a [`ReplyParser`] sorts those into
//! thinking, the answer and tool calls. A [`Constraint`] says which tokens keep an answer within a JSON schema.
//!
//! For a voice, a [`Splitter`] cuts text into the pieces that it says one at a time.

mod format;
mod message;
mod python_json;
mod reply;
mod schema;
mod speech;
mod template;
mod tokenizer;
mod vocabulary;

pub use format::{ChatFormat, Prompt, Request, common_prefix};
pub use message::{Message, Role, Tool, ToolCall};
pub use reply::{CallStyle, Part, ReplyParser, Thinking};
pub use schema::{Constraint, SchemaCompiler};
pub use speech::{Splitter, spoken_length};
pub use tokenizer::Tokenizer;
pub use vocabulary::{VOCABULARY_FILES, Vocabulary};

/// Why text could not be turned into tokens.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// One of the model's files is missing or damaged.
    #[error(transparent)]
    File(#[from] antiphon_weights::Error),
    /// The model's tokenizer is inconsistent, or of a kind that is not implemented.
    #[error("cannot use the model's tokenizer: {0}")]
    Tokenizer(String),
    /// The model's chat template is missing or faulty.
    #[error("cannot use the model's chat template: {0}")]
    Template(String),
    /// The messages, tools or schema are invalid, or ask for something that the model cannot do.
    #[error("{0}")]
    Request(String),
    /// The prompt leaves no room for a reply.
    #[error("the prompt has {}{tokens} tokens, but the context holds {context} with the reply; shorten it",
            if *.exact { "" } else { "at least " })]
    TooLong {
        /// Its length.
        tokens: usize,
        /// False if it was too long to be worth counting, and `tokens` is a lower bound.
        exact: bool,
        /// The most tokens of a prompt and its reply.
        context: usize,
    },
}
