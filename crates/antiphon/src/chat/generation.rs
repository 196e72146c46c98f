//! The state of one reply. It says what to run next and takes what was chosen, and never touches the model, so any
//! number of them can share a call.

use std::{
    ops::ControlFlow,
    time::{Duration, Instant},
};

use antiphon_graph::{Choice, Sampling, Segment};
use antiphon_text::{Constraint, Message, Part, ReplyParser, Vocabulary};

use super::{ChatEvent, Finish, Reply, SamplingOptions, penalties::Penalties};
use crate::Error;

/// What a reply is asked to be, with every default filled in.
pub(super) struct Order {
    pub prompt: Vec<u32>,
    /// Where in the prompt recurrent state should be saved, for a later turn to go on from.
    pub snapshot: Option<usize>,
    pub max_tokens: usize,
    pub end_tokens: Vec<u32>,
    pub forced_tokens: Vec<u32>,
    pub sampling: SamplingOptions,
    pub seed: u64,
    pub parser: ReplyParser,
    pub constraint: Option<Constraint>,
}

pub(super) struct Generation {
    order: Order,
    /// The prompt, and then the reply.
    tokens: Vec<u32>,
    /// How many of them the model's state has taken in.
    position: usize,
    reused: usize,
    penalties: Penalties,
    message: Message,
    finish: Option<Finish>,
    start: Instant,
    prompt_time: Duration,
    reply_time: Duration,
}

impl Generation {
    /// The model's state already has the first `reused` tokens of the prompt, which are not all of them.
    pub fn new(order: Order, reused: usize) -> Self {
        Self {
            tokens: order.prompt.clone(),
            position: reused,
            reused,
            penalties: Penalties::new(&order.sampling, &order.prompt),
            message: Message::assistant(""),
            finish: None,
            start: Instant::now(),
            prompt_time: Duration::ZERO,
            reply_time: Duration::ZERO,
            order,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.finish.is_some()
    }

    /// The tokens that the model's state has taken in.
    pub fn processed(&self) -> &[u32] {
        &self.tokens[..self.position]
    }

    /// Whether the model's recurrent state should be saved now.
    pub fn is_at_snapshot(&self) -> bool {
        self.order.snapshot == Some(self.position)
    }

    /// The next step: up to `most_rows` of the prompt, or the last token of the reply.
    pub fn step(&self, slot: usize, most_rows: usize) -> (Segment, &[u32], Sampling<'_>) {
        let Order { snapshot, sampling, seed, parser, constraint, end_tokens, .. } = &self.order;
        let end = snapshot.filter(|&at| at > self.position).unwrap_or(self.tokens.len()).min(self.position + most_rows);
        let mut choice = Sampling::default();
        if end == self.tokens.len() {
            choice = Sampling {
                temperature: sampling.temperature.unwrap_or(choice.temperature),
                top_k: sampling.top_k.unwrap_or(choice.top_k),
                top_p: sampling.top_p.unwrap_or(choice.top_p),
                min_p: sampling.min_p.unwrap_or(choice.min_p),
                seed: *seed,
                adjustments: self.penalties.adjustments(),
                ..choice
            };
            match constraint {
                // An answer is owed, so thinking must not end the reply.
                Some(_) if parser.is_thinking() => choice.banned = [0, 1].map(|index| end_tokens.get(index).copied()),
                Some(constraint) => choice.allowed = Some(constraint.allowed()),
                None => {}
            }
        }
        (Segment { slot, position: self.position, len: end - self.position }, &self.tokens[self.position..end], choice)
    }

    /// Takes the result of a [`step`](Self::step) of `rows`, and tells `report` what is new.
    pub fn advance(
        &mut self,
        rows: usize,
        choice: Choice,
        vocabulary: &Vocabulary,
        report: &mut dyn FnMut(ChatEvent) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        self.position += rows;
        let (total, mut flow) = (self.order.prompt.len(), ControlFlow::Continue(()));
        if self.position <= total {
            self.prompt_time = self.start.elapsed();
            flow = report(ChatEvent::Prompt { done: self.position, total });
        } else {
            self.reply_time = self.start.elapsed() - self.prompt_time;
        }
        if flow.is_continue() && self.position == self.tokens.len() {
            let id = self.order.forced_tokens.get(self.position - total).copied().unwrap_or(choice.token);
            let parts = self.accept(id, vocabulary)?;
            parts.iter().for_each(|part| self.record(part));
            let token = ChatEvent::Token { id, log_probability: choice.log_probability };
            flow = [token].into_iter().chain(parts.iter().map(ChatEvent::of)).try_for_each(report);
        }
        if flow.is_break() && !self.is_finished() {
            self.finish = Some(Finish::Cancelled);
            self.order.parser.finish().iter().for_each(|part| self.record(part));
        }
        Ok(())
    }

    /// Adds a token to the reply, and returns the parts that it completes.
    fn accept(&mut self, token: u32, vocabulary: &Vocabulary) -> Result<Vec<Part>, Error> {
        self.tokens.push(token);
        self.penalties.add(token);
        let Order { parser, constraint, end_tokens, prompt, max_tokens, .. } = &mut self.order;
        let (is_end, bytes, mut parts) = (end_tokens.contains(&token), vocabulary.bytes(token), Vec::new());
        match constraint {
            _ if is_end => {}
            // The schema has not seen this token, so nothing after `</think>` in it may reach the answer.
            Some(_) if parser.is_thinking() => {
                for &byte in bytes {
                    if parser.is_thinking() {
                        parts.extend(parser.push(&[byte]));
                    }
                }
            }
            Some(constraint) => {
                constraint.advance(token)?;
                parts = parser.push(bytes);
            }
            None => parts = parser.push(bytes),
        }
        self.finish = if parser.is_stopped() {
            Some(Finish::Stop)
        } else if is_end || constraint.as_ref().is_some_and(Constraint::is_complete) {
            Some(Finish::End)
        } else {
            (self.tokens.len() - prompt.len() >= *max_tokens).then_some(Finish::Length)
        };
        if self.finish.is_some() {
            parts.extend(parser.finish());
        }
        Ok(parts)
    }

    fn record(&mut self, part: &Part) {
        match part {
            Part::Thinking(text) => self.message.thinking.push_str(text),
            Part::Text(text) => self.message.text.push_str(text),
            Part::Call(call) => self.message.tool_calls.push(call.clone()),
        }
    }

    pub fn into_reply(mut self) -> Reply {
        Reply {
            finish: match self.finish.unwrap_or(Finish::Cancelled) {
                Finish::End if !self.message.tool_calls.is_empty() => Finish::ToolCalls,
                finish => finish,
            },
            message: self.message,
            tokens: self.tokens.split_off(self.order.prompt.len()),
            prompt_tokens: self.order.prompt.len(),
            reused_tokens: self.reused,
            prompt_time: self.prompt_time,
            reply_time: self.reply_time,
            sampling: self.order.sampling,
            seed: self.order.seed,
        }
    }
}
