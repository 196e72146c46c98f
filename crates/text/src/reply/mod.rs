//! Sorts the bytes of a reply, as they come, into thinking, the answer and tool calls.
//!
//! The parser takes one character at a time, so the way that the bytes were cut into tokens cannot matter. It holds
//! back only text that may yet turn out to be a tag, a stop string, or the space around a tag.

mod calls;

use std::mem::take;

use crate::{Tool, ToolCall};

pub(crate) const THINK_START: &str = "<think>";
pub(crate) const THINK_END: &str = "</think>";
pub(crate) const CALL_START: &str = "<tool_call>";
const CALL_END: &str = "</tool_call>";
pub(crate) const TAGS: [&str; 4] = [THINK_START, THINK_END, CALL_START, CALL_END];

/// How a reply begins.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Thinking {
    /// With the answer.
    Off,
    /// With `<think>` if the model so chooses.
    Possible,
    /// With thinking, because the prompt ended in `<think>`.
    Opened,
}

/// How a model writes a tool call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallStyle {
    /// In `<tool_call>` tags, as Qwen3.5's `<function=...>` or as the JSON of Qwen3 and Hermes.
    Tagged,
    /// As JSON that is the whole answer, like Llama 3.
    Bare,
}

/// The next part of a reply.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Part {
    /// More thinking.
    Thinking(String),
    /// More of the answer. A call that is malformed, cut off or to an unknown tool comes as this, whole.
    Text(String),
    /// A whole tool call.
    Call(ToolCall),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Nothing but space and perhaps the start of `<think>` has come.
    Opening,
    Thinking,
    Answer,
    TaggedCall,
    BareCall,
    Stopped,
}

/// The state of one reply's text.
pub struct ReplyParser {
    state: State,
    call_style: CallStyle,
    tools: Vec<Tool>,
    stop: Vec<String>,
    /// The first bytes of a character.
    unfinished: Vec<u8>,
    held: String,
    /// Space after a tag is layout.
    after_tag: bool,
    drops_space: bool,
    has_answered: bool,
    parts: Vec<Part>,
}

impl ReplyParser {
    /// Calls are recognised only if there are `tools`. The strings in `stop` end the answer and are left out of it.
    /// They do not apply to thinking or within a call.
    pub fn new(thinking: Thinking, call_style: CallStyle, tools: &[Tool], stop: &[String]) -> Self {
        Self {
            state: match thinking {
                Thinking::Off => State::Answer,
                Thinking::Possible => State::Opening,
                Thinking::Opened => State::Thinking,
            },
            call_style,
            tools: tools.into(),
            stop: stop.into(),
            unfinished: Vec::new(),
            held: String::new(),
            after_tag: thinking == Thinking::Opened,
            drops_space: false,
            has_answered: false,
            parts: Vec::new(),
        }
    }

    /// Drops the space that a SentencePiece model puts before its first word.
    pub(crate) fn without_first_space(self) -> Self {
        Self { drops_space: true, ..self }
    }

    /// Whether it is within `<think>`.
    pub fn is_thinking(&self) -> bool {
        self.state == State::Thinking
    }

    /// Whether a stop string has come. Later bytes are ignored.
    pub fn is_stopped(&self) -> bool {
        self.state == State::Stopped
    }

    /// Takes more bytes, and returns what is now certain. Bytes that are not UTF-8 become U+FFFD.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<Part> {
        let bytes = [&take(&mut self.unfinished), bytes].concat();
        let mut chunks = bytes.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            chunk.valid().chars().for_each(|character| self.read(character));
            match str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(error) if error.error_len().is_none() && chunks.peek().is_none() => {
                    self.unfinished = chunk.invalid().into();
                }
                Err(_) => self.read(char::REPLACEMENT_CHARACTER),
            }
        }
        take(&mut self.parts)
    }

    /// Ends the reply, and returns what was held back. Half a character is dropped.
    pub fn finish(&mut self) -> Vec<Part> {
        if self.state == State::Opening {
            self.begin_answer();
        }
        if matches!(self.state, State::TaggedCall | State::BareCall) {
            self.end_call();
        }
        self.release(if self.is_thinking() { self.held.trim_end().len() } else { self.held.len() });
        self.held.clear();
        take(&mut self.parts)
    }

    fn read(&mut self, character: char) {
        let is_layout = take(&mut self.drops_space) && character == ' ' || self.after_tag && character.is_whitespace();
        if is_layout || self.is_stopped() {
            return;
        }
        self.after_tag = false;
        self.held.push(character);
        match self.state {
            State::Opening if self.held.trim_start() == THINK_START => self.pass_tag(State::Thinking),
            State::Opening if !THINK_START.starts_with(self.held.trim_start()) => self.begin_answer(),
            State::Thinking => {
                self.release(self.held[..start_of_partial(&self.held, THINK_END)].trim_end().len());
                if self.held.ends_with(THINK_END) {
                    self.pass_tag(State::Answer);
                }
            }
            State::Answer => self.read_answer(character),
            State::TaggedCall if self.held.ends_with(CALL_END) => self.end_call(),
            _ => {}
        }
    }

    fn read_answer(&mut self, character: char) {
        let expects = |style| self.call_style == style && !self.tools.is_empty();
        let stops = self.stop.iter().filter_map(|stop| self.held.strip_suffix(stop.as_str()));
        if let Some(end) = stops.map(str::len).min() {
            self.release(end);
            return self.pass_tag(State::Stopped);
        }
        let is_first = !self.has_answered && self.held.trim_start().len() <= character.len_utf8();
        let mut certain =
            self.stop.iter().map(|stop| start_of_partial(&self.held, stop)).fold(self.held.len(), usize::min);
        if expects(CallStyle::Tagged) {
            let before_call = self.held[..start_of_partial(&self.held, CALL_START)].trim_end().len();
            certain = certain.min(before_call);
            if self.held.ends_with(CALL_START) {
                (certain, self.state) = (before_call, State::TaggedCall);
            }
        } else if expects(CallStyle::Bare) && is_first && (character == '{' || character.is_whitespace()) {
            (certain, self.state) = (0, if character == '{' { State::BareCall } else { State::Answer });
        }
        self.release(certain);
    }

    /// What was held as a possible `<think>` is the start of the answer.
    fn begin_answer(&mut self) {
        self.state = State::Answer;
        take(&mut self.held).chars().for_each(|character| self.read(character));
    }

    fn end_call(&mut self) {
        let body = self.held.trim_start();
        let body = body.strip_prefix(CALL_START).unwrap_or(body);
        if let Some(call) = calls::parse(body.strip_suffix(CALL_END).unwrap_or(body), &self.tools) {
            self.parts.push(Part::Call(call));
            self.pass_tag(State::Answer);
        } else {
            self.state = State::Answer;
            self.release(self.held.len());
        }
    }

    fn pass_tag(&mut self, state: State) {
        self.held.clear();
        (self.state, self.after_tag) = (state, true);
    }

    /// Gives out the first `len` bytes that are held.
    fn release(&mut self, len: usize) {
        if len == 0 {
            return;
        }
        let is_thinking = self.is_thinking();
        self.has_answered |= !is_thinking;
        let text = self.held.drain(..len);
        match (self.parts.last_mut(), is_thinking) {
            (Some(Part::Thinking(last)), true) | (Some(Part::Text(last)), false) => last.extend(text),
            (_, true) => self.parts.push(Part::Thinking(text.collect())),
            (_, false) => self.parts.push(Part::Text(text.collect())),
        }
    }
}

/// Where the longest ending of `text` that begins `marker` starts: the length of `text` if there is none.
fn start_of_partial(text: &str, marker: &str) -> usize {
    let earliest = text.len().saturating_sub(marker.len());
    (earliest..text.len()).find(|&at| text.get(at..).is_some_and(|end| marker.starts_with(end))).unwrap_or(text.len())
}
