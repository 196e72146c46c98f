//! From a conversation to the tokens of its prompt.

use std::path::Path;

use antiphon_weights::Metadata;
use serde_json::{Map, Value, json};

use crate::{
    CallStyle, Error, Message, ReplyParser, Thinking, Tokenizer, Tool,
    reply::{CALL_START, THINK_END, THINK_START},
    template::Template,
    tokenizer::{self, BREAK, Description},
};

/// What a message costs a template besides its text, in bytes of input.
const MESSAGE_OVERHEAD: usize = 64;
const TURN_ENDS: [&str; 4] = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>"];

/// A conversation that awaits the model's turn.
#[derive(Debug, Clone, Copy)]
pub struct Request<'a> {
    /// The turns so far.
    pub messages: &'a [Message],
    /// What the model may call.
    pub tools: &'a [Tool],
    /// Whether it should think first. `None` leaves that to its template.
    pub thinking: Option<bool>,
    /// Whether a schema will bind the answer. The model then gets no choice about thinking.
    pub constrained: bool,
    /// The most tokens of the prompt and its reply.
    pub context: usize,
}

/// A conversation as the model reads it.
#[derive(Debug, Clone)]
pub struct Prompt {
    /// Its tokens: at least one, and fewer than the context.
    pub tokens: Vec<u32>,
    /// How many of them will also begin the prompt of the user's next turn. Templates that drop earlier thinking
    /// rewrite the rest.
    pub lasting: usize,
    /// How the reply begins.
    pub thinking: Thinking,
}

/// A model's tokenizer and chat template.
pub struct ChatFormat {
    tokenizer: Tokenizer,
    template: Option<Template>,
    tool_template: Option<Template>,
    named_tokens: Map<String, Value>,
    thinks: bool,
    call_style: Option<CallStyle>,
}

/// How many tokens `a` and `b` begin with alike.
pub fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl ChatFormat {
    /// Reads `tokenizer.json` (or `vocab.json` and `merges.txt`), `tokenizer_config.json` and `chat_template.jinja`.
    /// `None` if the folder has no tokenizer.
    pub fn from_folder(folder: &Path) -> Result<Option<Self>, Error> {
        tokenizer::folder::describe(folder)?.map(Self::new).transpose()
    }

    /// Reads a GGUF file's `tokenizer` keys. `None` if it has no tokenizer.
    pub fn from_gguf(metadata: &Metadata) -> Result<Option<Self>, Error> {
        tokenizer::gguf::describe(metadata)?.map(Self::new).transpose()
    }

    fn new(description: Description) -> Result<Self, Error> {
        let (template, tool_template) = (description.template.as_deref(), description.tool_template.as_deref());
        let call_style = match tool_template.or(template).unwrap_or_default() {
            source if source.contains(CALL_START) => Some(CallStyle::Tagged),
            source if source.contains(r#""parameters": "#) => Some(CallStyle::Bare),
            _ => None,
        };
        Ok(Self {
            call_style,
            thinks: template.is_some_and(|source| source.contains(THINK_START) || source.contains(THINK_END)),
            template: template.map(Template::new).transpose()?,
            tool_template: tool_template.map(Template::new).transpose()?,
            named_tokens: description.named_tokens.clone(),
            tokenizer: Tokenizer::new(description)?,
        })
    }

    /// Its tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The control tokens that end a turn. Configs often name only the end of a document.
    pub fn end_tokens(&self) -> Vec<u32> {
        let named = self.named_tokens.get("eos_token").and_then(Value::as_str);
        let spellings = named.into_iter().chain(TURN_ENDS.into_iter().filter(|&end| Some(end) != named));
        spellings
            .filter_map(|piece| self.tokenizer.id(piece))
            .filter(|id| self.tokenizer.controls().contains(id))
            .collect()
    }

    /// The prompt as text, which equals that of transformers' `apply_chat_template`.
    pub fn render(&self, request: &Request) -> Result<String, Error> {
        Ok(self.markup(request)?.0.replace(BREAK, ""))
    }

    /// The prompt as tokens.
    pub fn prompt(&self, request: &Request) -> Result<Prompt, Error> {
        let (markup, thinking) = self.markup(request)?;
        let tokens = self.tokenizer.encode_markup(&markup)?;
        if tokens.len() >= request.context {
            return Err(Error::TooLong { tokens: tokens.len(), exact: true, context: request.context });
        } else if tokens.is_empty() {
            return Err(Error::Template("it wrote nothing".into()));
        }
        // A template that refuses the made-up turns costs only some reuse.
        let next = self.apply(request, &[Message::assistant("A"), Message::user("B")]);
        let next = next.and_then(|markup| self.tokenizer.encode_markup(&markup));
        Ok(Prompt { lasting: next.map_or(tokens.len(), |next| common_prefix(&tokens, &next)), tokens, thinking })
    }

    /// A parser for the reply to `prompt`.
    pub fn parser(&self, prompt: &Prompt, tools: &[Tool], stop: &[String]) -> ReplyParser {
        let parser = ReplyParser::new(prompt.thinking, self.call_style.unwrap_or(CallStyle::Tagged), tools, stop);
        if self.tokenizer.adds_space() { parser.without_first_space() } else { parser }
    }

    fn markup(&self, request: &Request) -> Result<(String, Thinking), Error> {
        let refuse = |cause: &str| Err(Error::Request(cause.into()));
        if request.messages.is_empty() {
            return refuse("there are no messages to reply to");
        }
        let markup = self.apply(request, &[])?;
        if request.thinking == Some(true) && !self.thinks {
            return refuse("this model cannot think: its chat template has no place for it");
        }
        if !request.tools.is_empty() {
            if self.apply(&Request { tools: &[], ..*request }, &[]).is_ok_and(|without| without == markup) {
                return refuse("this model cannot use tools: its chat template ignores them");
            } else if self.call_style.is_none() {
                return refuse("this model calls tools in a form that is not supported");
            }
        }
        let (opened, closed) = (markup.trim_end().ends_with(THINK_START), markup.trim_end().ends_with(THINK_END));
        // Not every template reads `enable_thinking`, so the choice is enforced by writing the tags for it.
        let (ending, thinking) = match request.thinking {
            _ if closed || !self.thinks => (String::new(), Thinking::Off),
            Some(false) if opened => (format!("\n{THINK_END}\n\n"), Thinking::Off),
            _ if opened => (String::new(), Thinking::Opened),
            Some(false) => (format!("{THINK_START}\n\n{THINK_END}\n\n"), Thinking::Off),
            _ if request.constrained => (format!("{THINK_START}\n"), Thinking::Opened),
            _ => (String::new(), Thinking::Possible),
        };
        Ok((markup + &ending, thinking))
    }

    /// Runs the template on the request's messages and then `more`.
    fn apply(&self, request: &Request, more: &[Message]) -> Result<String, Error> {
        let template = self.tool_template.as_ref().filter(|_| !request.tools.is_empty()).or(self.template.as_ref());
        let template =
            template.ok_or_else(|| Error::Template("it has none; use the model's instruct version".into()))?;
        let text_bytes = request.messages.iter().map(|message| message.text.trim().len()).sum();
        let fewest = self.tokenizer.fewest_tokens(text_bytes).max(request.messages.len());
        if fewest >= request.context {
            return Err(Error::TooLong { tokens: fewest, exact: false, context: request.context });
        }

        let messages = request.messages.iter().chain(more).map(Message::for_template).collect();
        let tools = request.tools.iter().map(Tool::for_template).collect();
        let mut input_bytes = MESSAGE_OVERHEAD * request.messages.len();
        let mut variables = json!({"tools": null, "documents": null, "add_generation_prompt": true});
        variables["messages"] = self.escape(messages, &mut input_bytes);
        if !request.tools.is_empty() {
            variables["tools"] = self.escape(tools, &mut input_bytes);
        }
        if let Some(thinking) = request.thinking {
            variables["enable_thinking"] = thinking.into();
        }
        for (name, token) in &self.named_tokens {
            variables[name] = token.clone();
        }
        template.render(&variables, input_bytes)
    }

    /// Escapes every string in `value`, keys included, and adds their lengths to `bytes`.
    fn escape(&self, value: Value, bytes: &mut usize) -> Value {
        let escape_text = |text: &str, bytes: &mut usize| {
            *bytes += text.len();
            self.tokenizer.escape(text).into_owned()
        };
        *bytes += 1;
        match value {
            Value::String(text) => escape_text(&text, bytes).into(),
            Value::Array(items) => items.into_iter().map(|item| self.escape(item, bytes)).collect(),
            Value::Object(fields) => {
                fields.into_iter().map(|(key, item)| (escape_text(&key, bytes), self.escape(item, bytes))).collect()
            }
            other => other,
        }
    }
}
